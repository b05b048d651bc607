"""Made-up rows that bring the rare values of different columns together.

Such rows are given by their origins: ``origins[j, i]`` is the row of the table that gives the
made-up row i its value in column j.
"""

from contextlib import suppress
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from permimp._data.table import Table
from permimp._utils.arrays import Array

_SHARE_OF_GAPS = 1 / 8
_SHARE_OF_ENDS = 1 / 4  # of the numbers drawn, at least these are a column's least or greatest


def draw_origins(table: Table, n_sorted: int, n_odd: int, rng: np.random.RandomState) -> Array:
    """Return the origins of some sorted rows, followed by those of some odd rows.

    In the sorted rows, all columns rise together. In the odd rows, each cell is drawn on its own,
    and is often an extreme number, a gap or a rare label. So the extremes of any three columns,
    each at either end, meet in about one row of 300.
    """
    origins = np.empty((table.n_columns, n_sorted + n_odd), dtype=np.int32)
    ranks = np.linspace(0, table.n_rows - 1, n_sorted).astype(int)
    for j in range(table.n_columns):
        numbers = _as_numbers(table, j)
        if numbers is None:
            values = table.codes(np.array([j]))
            odd = rng.choice(np.unique(values, return_index=True)[1], n_odd)
        else:
            values = numbers
            odd = _draw_odd_numbers(numbers, n_odd, rng)
        origins[j, :n_sorted] = np.argsort(values)[ranks]
        origins[j, n_sorted:] = odd
    return origins


def rows_from(table: Table, origins: Array) -> Any:
    """Build the made-up rows, in a container like X."""
    return table.scramble(list(np.arange(table.n_columns)[:, None]), origins)


def without_index(X: Any) -> Any:
    """Number a pandas frame's rows afresh. Code that joins on the index fails if labels repeat."""
    return X.reset_index(drop=True) if nw.dependencies.is_pandas_dataframe(X) else X


def _as_numbers(table: Table, j: int) -> Array | None:
    """Return a column as floats with NaN for its gaps, or None if it holds labels."""
    values = table.column(j)
    if values.ndim > 1 or values.dtype.kind in "US":
        return None
    with suppress(TypeError, ValueError):
        numbers = np.full(len(values), np.nan)
        present = ~table.is_missing(j)
        numbers[present] = values[present].astype(float)
        return numbers
    return None


def _draw_odd_numbers(numbers: Array, count: int, rng: np.random.RandomState) -> Array:
    """Draw rows, such that the 10 most extreme values come about as often as the next 90."""
    distinct, rows = np.unique(numbers, return_index=True)  # NaN comes last
    has_gaps = np.isnan(distinct[-1])
    n_values = max(1, len(distinct) - has_gaps)
    exponents = (rng.rand(count) - _SHARE_OF_ENDS).clip(0) / (1 - _SHARE_OF_ENDS)
    depths = (n_values**exponents).astype(int) - 1
    places = np.where(rng.rand(count) < 0.5, depths, n_values - 1 - depths)
    if has_gaps:
        places[rng.rand(count) < _SHARE_OF_GAPS] = len(distinct) - 1
    return rows[places]
