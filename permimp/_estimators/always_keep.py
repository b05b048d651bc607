"""The groups that a selector may not drop."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from permimp._data import Dataset, Groups, find_named_column
from permimp._refitting.rankers import qid_column


def set_apart(
    always_keep: Any, groups: Groups, estimator: Any, data: Dataset
) -> tuple[Groups, Groups]:
    """Return the groups that are always kept, and the candidates. No group is cut in two."""
    is_kept = np.zeros(data.table.n_columns, dtype=bool)
    for item in _items(always_keep):
        if isinstance(item, str) and item in groups:
            is_kept[groups[item]] = True
        else:
            is_kept[find_named_column(item, data, "always_keep")] = True
    qid = qid_column(estimator, data)
    if qid is not None:
        is_kept[qid] = True

    kept = {name: columns for name, columns in groups.items() if is_kept[columns].any()}
    candidates = {name: columns for name, columns in groups.items() if name not in kept}
    if not candidates:
        raise ValueError(
            "always_keep reaches every group of columns, so nothing is left to select from. "
            "Name fewer columns."
        )
    return kept, candidates


def _items(always_keep: Any) -> list[Any]:
    """List the names and positions. An inner tuple stays whole, as the label of a column."""
    if always_keep is None:
        return []
    if isinstance(always_keep, str) or not isinstance(always_keep, Iterable):
        return [always_keep]
    items: list[Any] = []
    for item in always_keep:
        items += [item] if isinstance(item, tuple | None) else _items(item)
    return items
