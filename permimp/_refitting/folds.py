"""Cutting the rows into folds."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
from sklearn.model_selection import GroupKFold, check_cv
from sklearn.utils.metadata_routing import get_routing_for_object

from permimp._data import Dataset, as_array, check_length
from permimp._refitting.fitting import is_classifier
from permimp._refitting.rankers import query_parameter
from permimp._utils.arrays import Array
from permimp._utils.checks import is_integer

Folds: TypeAlias = list[tuple[Array, Array]]  # the training rows and the held-out rows of each

DEFAULT_FOLDS = 5
LEAST_HELD_OUT = 2  # rows, so that they can exchange values


def is_count(cv: Any) -> bool:
    """Tell whether ``cv`` gives only the number of folds, and leaves the splitter to us."""
    return cv is None or np.isscalar(cv)


def split_target(data: Dataset) -> Array | None:
    """Return y as a splitter takes it."""
    return None if isinstance(data.y, Mapping | None) else as_array(data.y)


def as_splitter(cv: Any, estimator: Any, data: Dataset) -> Any:
    """Read ``cv`` as scikit-learn does, but keep a ranker's queries whole by default."""
    if np.isscalar(cv) and not (is_integer(cv) and cv >= 2):  # type: ignore[operator]
        raise ValueError(
            "cv must be None, a count of at least 2, a splitter or an iterable of splits, or "
            f'for PermutationImportance "prefit" or "oob"; got {cv!r}.'
        )
    if is_count(cv) and data.labels is not None and query_parameter(estimator):
        return GroupKFold(cv or DEFAULT_FOLDS)
    return check_cv(cv, split_target(data), classifier=is_classifier(estimator))


def split_rows(
    splitter: Any, data: Dataset, params: dict[str, Any]
) -> Iterator[tuple[Array, Array]]:
    """Call ``split``. Those of scikit-learn's splitters that ignore ``groups`` do not get them."""
    params = dict(params)
    if type(splitter).__module__.startswith("sklearn."):
        if not get_routing_for_object(splitter).consumes("split", ["groups"]):
            params.pop("groups", None)
        elif params.get("groups") is None and data.labels is not None:
            params["groups"] = data.labels.values
    return splitter.split(data.table.native, split_target(data), **params)


def make_folds(cv: Any, estimator: Any, data: Dataset, params: dict[str, Any]) -> Folds:
    """Cut the rows, and refuse a part that cannot be measured. ``params`` go to ``split``."""
    if params.get("groups") is not None:
        check_length("groups", params["groups"], data.table.n_rows)
    splitter = as_splitter(cv, estimator, data)
    name = f"cv={cv!r}" if is_count(cv) else f"cv ({type(cv).__name__})"
    all_rows = np.arange(data.table.n_rows)
    splits = split_rows(splitter, data, params)
    folds = []
    for train, test in splits:
        _check_held_out(all_rows[test], data, name)
        folds.append((all_rows[train], all_rows[test]))
    if not folds:
        raise ValueError(f"{name} gave no splits. If it is a generator, pass a list of them.")
    return folds


def _check_held_out(rows: Array, data: Dataset, name: str) -> None:
    if len(rows) < LEAST_HELD_OUT:
        problem = f"has {len(rows)} row"
    elif data.weights is not None and not data.weights[rows].any():
        problem = "has only weights of zero"
    else:
        return
    raise ValueError(
        f"A held-out part of {name} {problem}, so it cannot be measured. Use a splitter with "
        "larger or shuffled parts, such as KFold(5, shuffle=True)."
    )
