"""The distinct values of one column, in their order, for the axis of a curve."""

from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from permimp._data.association import column_numbers
from permimp._data.frames import FrameTable
from permimp._data.table import Table
from permimp._utils.arrays import Array


class ColumnValues:
    """A value's *rank* is its position among the distinct values. Missing values have none.

    Attributes
    ----------
    rows : for each rank, a row that has the value.
    shares : for each rank, the weight of those rows.
    numbers : for each rank, the value as a float. None if the column holds labels.
    missing_rows : the rows without a value.
    """

    def __init__(self, table: Table, j: int, weights: Array) -> None:
        self._series = _series_of(table, j)
        values = table.labelled_column(j)
        assert values is not None
        missing = table.is_missing(j)
        numbers = None if values.dtype == bool else column_numbers(table, j)
        if numbers is not None and values.dtype == object:
            values = numbers
        self._values = values

        present = np.flatnonzero(~missing)
        keys = values[present]
        levels = table.levels(j)
        if levels and nw.is_ordered_categorical(self._series):
            place_of = {level: place for place, level in enumerate(levels)}
            keys = np.array([place_of[level] for level in self._series[present].to_list()])
        try:
            _, first, ranks = np.unique(keys, return_index=True, return_inverse=True)
        except TypeError:  # labels of several types have no order
            texts = list(map(str, keys))
            _, first, ranks = np.unique(texts, return_index=True, return_inverse=True)
        self.rows = present[first]
        self.shares = np.bincount(ranks, weights[present])
        self.numbers = None if numbers is None else numbers[self.rows]
        self.missing_rows = np.flatnonzero(missing)

    def values_at(self, ranks: Array) -> Array:
        rows = self.rows[ranks]
        zoned = _zoned_dates(self._series, rows)
        return self._values[rows] if zoned is None else zoned

    def quantiles(self, levels: Array) -> Array:
        """Return the rank of the value at each of these levels from 0 to 1. None is infinite."""
        assert self.numbers is not None
        usable = np.flatnonzero(np.isfinite(self.numbers) & (self.shares > 0))
        if not len(usable):
            return usable
        below = np.cumsum(self.shares[usable])
        return usable[below.searchsorted(levels * below[-1])]

    def grid(self, size: int) -> Array:
        """Return at most so many ranks, in order: all, or quantiles, or the commonest labels."""
        if len(self.rows) <= size:
            return np.arange(len(self.rows))
        if self.numbers is None:
            return np.sort(np.argsort(-self.shares, kind="stable")[:size])
        return np.unique(self.quantiles(np.linspace(0, 1, size)))


def is_flat(table: Table, j: int) -> bool:
    """Tell whether a column has one value in each row, rather than a sequence."""
    return table.column(j).ndim == 1


def shown_values(table: Table, j: int, rows: Array) -> Array | None:
    """Copy some values of a column as a chart should show them, or None if it holds sequences."""
    values = table.labelled_column(j, int(rows.max()) + 1)
    if values is None:
        return None
    zoned = _zoned_dates(_series_of(table, j), rows) if values.dtype.kind == "M" else None
    return values[rows] if zoned is None else zoned


def _series_of(table: Table, j: int) -> Any:
    return table._series(j) if isinstance(table, FrameTable) else None


def _zoned_dates(series: Any, rows: Array) -> Array | None:
    """NumPy's dates have no zone, so dates with a zone become objects. Else return None."""
    if series is None or not getattr(series.dtype, "time_zone", None):
        return None
    return np.array(series[rows].to_list(), dtype=object)
