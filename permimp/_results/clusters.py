"""Results that are made of some groups of other results, such as a cut through a tree."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from permimp._data.grouping import ROUNDING
from permimp._utils.checks import check_share
from permimp._utils.errors import listing


def pick_groups(parts: Sequence[Any], groups: dict[str, list[int]]) -> Any:
    """Return one result with these groups, from results on the same rows.

    A group that is in no part gets an importance of 0, without error.
    """
    measured = [name for part in parts for name in part.names]
    place_of = {name: place for place, name in enumerate(measured)}
    places = np.array([place_of.get(name, -1) for name in groups])

    def pick(records: Sequence[Any], field: str) -> Any:
        arrays = [getattr(record, field) for record in records]
        if any(array is None for array in arrays):
            return None
        picked = np.concatenate(arrays)[places]
        picked[places < 0] = 1 if field.endswith("dof") else 0
        return picked

    by_part = [part._errors for part in parts]
    errors = max(by_part, key=lambda own: own.missing_because)
    arrays = [name for name, value in vars(errors).items() if isinstance(value, np.ndarray)]
    errors = replace(errors, **{name: pick(by_part, name) for name in arrays})
    by_fold = zip(*(part.folds for part in parts), strict=True)
    return replace(
        parts[0],
        names=list(groups),
        groups=groups,
        importances=pick(parts, "importances"),
        algorithm=", ".join(dict.fromkeys(part.algorithm for part in parts)),
        notes=list(dict.fromkeys(note for part in parts for note in part.notes)),
        folds=[pick_groups(fold, groups) for fold in by_fold],
        standard_error=errors.standard_error,
        n_rows=pick(parts, "n_rows"),
        _errors=errors,
    )


def children_of(parents: Mapping[str, str | None]) -> dict[str, list[str]]:
    children: dict[str, list[str]] = {name: [] for name in parents}
    for name, parent in parents.items():
        if parent is not None:
            children[parent].append(name)
    return children


def cut_result(result: Any, threshold: float) -> Any:
    """Return the largest nodes whose association is at least the threshold."""
    check_share("threshold", threshold, ends=True)
    if result.parents is None:
        raise ValueError("cut needs a result of cluster_importance.")
    heights = result._meaning.heights
    if not heights:
        raise ValueError(
            "cut needs the associations in a tree, and nested dicts have none. Read the nodes by "
            "name in to_frame(), or measure again with tree=None or a linkage matrix."
        )
    children = children_of(result.parents)
    too_loose = {name for name in result.names if heights[name] > 1 - threshold + ROUNDING}
    opened = {name for name in too_loose if children[name]}
    clusters = [
        name
        for name, parent in result.parents.items()
        if name not in opened and (parent is None or parent in opened)
    ]
    clusters.sort(key=lambda name: result.groups[name][0])

    cut = pick_groups([result], {name: list(result.groups[name]) for name in clusters})
    if whole := [name for name in clusters if name in too_loose]:
        cut.notes.append(
            f"These groups are looser than {threshold:g}, but were not opened, since their "
            f"importance is negligible: {listing(whole)}."
        )
    return replace(cut, parents=None, _meaning=replace(cut._meaning, heights={}))
