"""Any X as plain numbers, for comparing its columns with each other."""

from typing import Any

import numpy as np
from scipy.stats import rankdata

from permimp._data.table import Table
from permimp._utils.arrays import Array, slices

_MOST_LEVELS = 30
_RANKED_AT_ONCE = 2**16  # values


def column_numbers(table: Table, j: int) -> Array | None:
    """Return a column as floats with NaN for what is missing, or None if it holds labels."""
    values = table.column(j)
    if table.levels(j) is not None or values.dtype.kind in "US":
        return None
    present = ~table.is_missing(j)
    if values.dtype == object and any(isinstance(value, str) for value in values.flat):
        return None
    numbers = np.full(values.shape, np.nan)
    try:
        numbers[present] = values[present].astype(float)
    except (TypeError, ValueError):
        return None
    return numbers


def _standardised(numbers: Array) -> Array:
    """Centre and scale each column, with 0 for whatever is not finite."""
    known = np.isfinite(numbers)
    counts = np.maximum(known.sum(axis=0), 1)
    centred = np.where(known, numbers - np.sum(numbers, axis=0, where=known) / counts, 0)
    std = np.sqrt(np.square(centred).mean(axis=0))
    return centred / np.where(np.ptp(centred, axis=0) > 0, std, np.inf)


def standardised_ranks(numbers: Array) -> Array:
    """Rank each column. A missing value takes the middle rank."""
    return _standardised(rankdata(numbers, axis=0, nan_policy="omit"))


def column_ranks(table: Table) -> Array:
    """Return standardised ranks, which are 0 in a column that is constant or holds labels."""
    ranks = np.zeros((table.n_rows, table.n_columns), order="F")
    for j in range(table.n_columns):
        if (numbers := column_numbers(table, j)) is not None:
            ranks[:, j] = numbers.reshape(table.n_rows, -1).mean(axis=1)
    for part in slices(table.n_columns, max(1, _RANKED_AT_ONCE // table.n_rows)):
        ranks[:, part] = standardised_ranks(ranks[:, part])
    return ranks


def rank_correlations(table: Table) -> Array:
    """Return Spearman's correlations. A column that is constant or holds labels has none."""
    ranks = column_ranks(table)
    return np.clip(ranks.T @ ranks / table.n_rows, -1, 1)


class Encoding:
    """Numbers standardised, gaps flagged, and the commonest labels one-hot encoded."""

    def __init__(self, table: Table) -> None:
        if table.is_sparse:
            self._matrix = table.numeric()
            self._sources = np.arange(table.n_columns)
            return
        blocks = [self._encode(table, j) for j in range(table.n_columns)]
        self._matrix = np.hstack(blocks)
        self._sources = np.repeat(np.arange(len(blocks)), [block.shape[1] for block in blocks])

    @staticmethod
    def _encode(table: Table, j: int) -> Array:
        numbers = column_numbers(table, j)
        if numbers is None:
            codes = table.codes(np.array([j]))
            first_rows = np.unique(codes, return_index=True)[1]  # the same in any container
            commonest = np.lexsort([first_rows, -np.bincount(codes)])[:_MOST_LEVELS]
            return (codes[:, None] == commonest).astype(float)
        numbers = numbers.reshape(table.n_rows, -1)
        gaps = ~np.isfinite(numbers)
        return np.hstack([_standardised(numbers), gaps[:, gaps.any(axis=0)]])

    def separate(self, columns: Array) -> tuple[Array, Any]:
        """Return what stands for these columns, as an array, and what stands for the others."""
        inside = np.isin(self._sources, columns)
        own = self._matrix[:, np.flatnonzero(inside)]
        others = self._matrix[:, np.flatnonzero(~inside)]
        return own if isinstance(own, np.ndarray) else own.toarray(), others
