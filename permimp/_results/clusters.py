"""Results that are made of some groups of other results, such as a cut through a tree."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

import numpy as np

from permimp._data.grouping import ROUNDING
from permimp._utils.checks import check_share
from permimp._utils.errors import listing


def pick_groups(parts: Sequence[Any], groups: dict[str, list[int]]) -> Any:
    """Return one result with these groups. The parts must be results on the same rows."""
    measured = [name for part in parts for name in part.names]
    place_of = {name: place for place, name in enumerate(measured)}
    places = [place_of[name] for name in groups]

    by_part = [part._errors for part in parts]
    withheld = [errors for errors in by_part if errors.standard_error is None]
    errors = (withheld or by_part)[0]
    for field in fields(errors):
        values = [getattr(own, field.name) for own in by_part]
        if all(isinstance(value, np.ndarray) for value in values):
            errors = replace(errors, **{field.name: np.concatenate(values)[places]})
    return replace(
        parts[0],
        names=list(groups),
        groups=groups,
        importances=np.concatenate([part.importances for part in parts])[places],
        algorithm=", ".join(dict.fromkeys(part.algorithm for part in parts)),
        notes=list(dict.fromkeys(note for part in parts for note in part.notes)),
        standard_error=errors.standard_error,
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
