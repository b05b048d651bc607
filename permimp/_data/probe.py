"""Small shuffles on which to compare a fast path with the model."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np

from permimp._data.table import Move, Table
from permimp._utils.arrays import Array, slices

_ORDINARY_ROWS = 32

_SHARE_OF_GAPS = 1 / 8
_SHARE_OF_ENDS = 1 / 4  # of the numbers drawn, at least these are a column's least or greatest


class Probe(NamedTuple):
    """Each group in turn takes its values in ``rows`` from ``donors``."""

    groups: list[Array]
    rows: Array
    donors: Array

    @property
    def moves(self) -> list[Move]:
        return [Move(columns, self.rows, self.donors) for columns in self.groups]


def probes(table: Table, extra_rows: Sequence[int] = ()) -> list[Probe]:
    """Return one probe for columns that are mixed up, and one for values that are misread."""
    odd_rows = np.union1d(table.odd_rows, extra_rows).astype(int)
    if not len(odd_rows):
        return [_probe_of_columns(table)]
    return [_probe_of_columns(table), _probe_of_values(table, odd_rows)]


def _probe_of_columns(table: Table) -> Probe:
    """Number the columns from 1, and move those whose number has a bit set, for each bit.

    So for any two columns, some group has the one without the other.
    """
    rows = np.linspace(0, table.n_rows - 1, min(table.n_rows, _ORDINARY_ROWS)).astype(int)
    numbers = np.arange(1, table.n_columns + 1)
    groups = [np.flatnonzero(numbers >> bit & 1) for bit in range(table.n_columns.bit_length())]
    return Probe(groups, rows, np.roll(rows, len(rows) // 2))


def _probe_of_values(table: Table, odd_rows: Array) -> Probe:
    """Swap every other column between each odd row and an ordinary one.

    So each odd value is once kept, once replaced, and once given to an ordinary row.
    """
    partners = (odd_rows + table.n_rows // 2) % table.n_rows
    halves = [np.arange(first, table.n_columns, 2) for first in range(min(2, table.n_columns))]
    return Probe(halves, np.append(odd_rows, partners), np.append(partners, odd_rows))


def batches_of(samples: list[Probe], most_outputs: int) -> Iterator[list[Probe]]:
    """Yield all the probes together, or in pieces if they have too many outputs."""
    if sum(len(probe.groups) * len(probe.rows) for probe in samples) <= most_outputs:
        yield samples
        return
    for groups, rows, donors in samples:
        for part in slices(len(rows), max(1, most_outputs // len(groups))):
            yield [Probe(groups, rows[part], donors[part])]


# Made-up rows that bring the rare values of different columns together.
#
# Such rows are given by their origins: ``origins[j, i]`` is the row of the table that gives the
# made-up row i its value in column j.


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
