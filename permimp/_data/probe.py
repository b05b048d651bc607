"""The rows on which a fast path is compared with the model. All ways of picking them are here.

- ``rare_rows``: a fault often shows only at an extreme number, a missing value or a rare label.
- ``another_batch``: real rows in other company, for code that may look at its whole batch.
- ``probes``: small shuffles, for columns that are mixed up and values that are misread.
- ``draw_origins``: made-up rows, in which the rare values of different columns meet.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import narwhals.stable.v2 as nw
import numpy as np

from permimp._data.table import Move, Table
from permimp._utils.arrays import Array, slices

_ORDINARY_ROWS = 32
_REPEATED_ROWS = 7
_CATEGORY_COLUMNS = 8  # whose categories each get a row
_CATEGORIES = 16  # in each of those columns
_PIECES = 256  # of the rows, in the search for a column's extremes
_CACHED_VALUES = 2**19
_LEAST_WIDTH = 64  # NumPy is slow on shorter rows
_SHARE_OF_MISSING = 1 / 8
_SHARE_OF_ENDS = 1 / 4  # of the numbers drawn, at least these are a column's least or greatest

_known_rare_rows: WeakKeyDictionary[Table, Array] = WeakKeyDictionary()


def spaced_rows(n_rows: int, count: int) -> Array:
    """Return up to ``count`` rows, evenly spaced from the first to the last."""
    return np.linspace(0, n_rows - 1, min(n_rows, count)).astype(int)


def rare_rows(table: Table) -> Array:
    """Return rows with each column's least, greatest and a missing value, or its rarest label."""
    if table not in _known_rare_rows:
        if table.is_sparse:
            found = [_extreme_stored_rows(table.numeric().tocsc())]
        elif table.is_numeric:
            found = [extreme_rows(np.asarray(table.numeric()))]
        else:
            found = [_rare_rows_of_column(table, j) for j in range(table.n_columns)]
        _known_rare_rows[table] = np.unique(np.concatenate(found))
    return _known_rare_rows[table]


def _rare_rows_of_column(table: Table, j: int) -> Array:
    numbers = _as_numbers(table, j)
    if numbers is not None:
        return extreme_rows(numbers.reshape(table.n_rows, -1))
    codes = table.codes(np.array([j]))
    found = [np.argmax(codes == np.bincount(codes).argmin())]
    with suppress(TypeError, ValueError):  # as for cells that hold arrays
        found.append(table.is_missing(j).reshape(table.n_rows, -1).any(axis=1).argmax())
    return np.array(found)


def extreme_rows(values: Array) -> Array:
    """Return rows with each column's least number, greatest number and a NaN."""
    is_quick = values.flags.f_contiguous or values.size <= _CACHED_VALUES
    if is_quick and not np.isnan(values.max()):
        return np.union1d(values.argmin(axis=0), values.argmax(axis=0))
    n_rows, n_columns = values.shape
    n_joined = _LEAST_WIDTH // n_columns
    if values.flags.c_contiguous and n_joined > 1 and n_rows > _PIECES * n_joined:
        # Lay some rows side by side. The extremes of the longer rows leave a few to choose from.
        stop = n_rows - n_rows % n_joined
        starts = n_joined * _extremes_by_piece(values[:stop].reshape(-1, n_joined * n_columns))
        rows = np.append(starts[:, None] + np.arange(n_joined), np.arange(stop, n_rows))
        return rows[_extremes_by_piece(values[rows])]
    return _extremes_by_piece(values)


def _extremes_by_piece(values: Array) -> Array:
    # np.maximum gives NaN if the column has one, and else the greatest number.
    found = [_first_row_with(np.maximum, values), _first_row_with(np.fmin, values)]
    if np.isnan(values[found[0], np.arange(values.shape[1])]).any():
        found.append(_first_row_with(np.fmax, values))
    return np.unique(found)


def _first_row_with(extreme: np.ufunc, values: Array) -> Array:
    """Find each column's extreme value: first the piece of rows that has it, and then the row.

    ``argmax`` over the rows would transpose the whole array, which is several times slower.
    """
    size = min(len(values), max(_PIECES, len(values) // _PIECES))
    starts = np.arange(0, len(values), size)
    by_piece = np.array([extreme.reduce(values[start : start + size]) for start in starts])
    best = extreme.reduce(by_piece)

    def first_match(candidates: Array) -> Array:
        return ((candidates == best) | (np.isnan(candidates) & np.isnan(best))).argmax(axis=0)

    first = starts[first_match(by_piece)]
    rows = np.minimum(first + np.arange(size)[:, None], len(values) - 1)
    return first + first_match(values[rows, np.arange(values.shape[1])])


def _extreme_stored_rows(X: Any) -> Array:
    """Do the same for the stored entries of a CSC matrix."""
    if not X.nnz:
        return np.arange(0)
    counts = np.diff(X.indptr)
    starts = X.indptr[np.flatnonzero(counts)]
    found = []
    for extreme in (np.maximum, np.fmin, np.fmax):
        best = extreme.reduceat(X.data, starts).repeat(counts[counts > 0])
        hits = np.flatnonzero((X.data == best) | (np.isnan(X.data) & np.isnan(best)))
        found.append(X.indices[hits[hits.searchsorted(starts)]])
    return np.concatenate(found)


def rows_of_special_values(values: Array, is_category: Array) -> list[int]:
    """Find rows on which libraries of trees differ: missing or infinite values, and categories.

    ``values`` is columns × rows, as the trees read them. There, a code may have become NaN.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        not_finite = np.flatnonzero(~np.isfinite(values.sum(axis=1)))
    rows = []
    for is_special in (np.isnan, np.isinf):
        rows += sorted({int(is_special(values[j]).argmax()) for j in not_finite})[:_ORDINARY_ROWS]
    for j in np.flatnonzero(is_category)[:_CATEGORY_COLUMNS]:
        rows += np.unique(values[j], return_index=True)[1][-_CATEGORIES:].tolist()  # NaN is last
    return rows


def another_batch(table: Table, count: int) -> Array:
    """Return the rare rows and up to ``count`` others, in a random order and with a few repeats.

    Code that fills a missing value from its batch, or clips by it, then gives other outputs.
    """
    rng = np.random.default_rng(0)
    drawn = rng.choice(table.n_rows, min(table.n_rows, count), replace=False)
    rows = rng.permutation(np.union1d(drawn, rare_rows(table)))
    return np.append(rows, rng.choice(rows, _REPEATED_ROWS))


class Probe(NamedTuple):
    """Each group in turn takes its values in ``rows`` from ``donors``."""

    groups: list[Array]
    rows: Array
    donors: Array

    @property
    def moves(self) -> list[Move]:
        return [Move(columns, self.rows, self.donors) for columns in self.groups]


def probes(table: Table, extra_rows: Sequence[int] = (), brief: bool = False) -> list[Probe]:
    """Return one probe for columns that are mixed up, and one for values that are misread.

    If a like model has passed those on these rows, a ``brief`` one will do.
    """
    if brief:
        return [_probe_of_half(table)]
    odd_rows = np.union1d(rare_rows(table), extra_rows).astype(int)
    if not len(odd_rows):
        return [_probe_of_columns(table)]
    return [_probe_of_columns(table), _probe_of_values(table, odd_rows)]


def _probe_of_columns(table: Table) -> Probe:
    """Number the columns from 1, and move those whose number has a bit set, for each bit.

    So for any two columns, some group has the one without the other.
    """
    rows = spaced_rows(table.n_rows, _ORDINARY_ROWS)
    columns = _columns_in_use(table, rows)
    numbers = np.arange(1, len(columns) + 1)
    groups = [columns[numbers >> bit & 1 == 1] for bit in range(len(columns).bit_length())]
    return Probe(groups, rows, np.roll(rows, len(rows) // 2))


def _probe_of_half(table: Table) -> Probe:
    """Move half of the columns, picked at random."""
    rows = spaced_rows(table.n_rows, _ORDINARY_ROWS)
    columns = np.random.default_rng(0).permutation(_columns_in_use(table, rows))
    return Probe([np.sort(columns[::2])], rows, np.roll(rows, len(rows) // 2))


def _probe_of_values(table: Table, odd_rows: Array) -> Probe:
    """Swap every other column between each odd row and an ordinary one.

    So each odd value is once kept, once replaced, and once given to an ordinary row.
    """
    partners = (odd_rows + table.n_rows // 2) % table.n_rows
    is_ordinary = ~np.isin(partners, odd_rows)  # in a wide table, most rows are odd themselves
    rows = np.append(odd_rows, partners[is_ordinary])
    columns = _columns_in_use(table, rows)
    halves = [columns[first::2] for first in range(min(2, len(columns)))]
    return Probe(halves, rows, np.append(partners, odd_rows[is_ordinary]))


def _columns_in_use(table: Table, rows: Array) -> Array:
    """Leave out the columns in which these rows store nothing. A hasher has a million of them."""
    if not table.is_sparse:
        return np.arange(table.n_columns)
    return np.union1d(table.numeric()[rows].indices, [0])


def batches_of(samples: list[Probe], most_outputs: int) -> Iterator[list[Probe]]:
    """Yield all the probes together, or in pieces if they have too many outputs."""
    if sum(len(probe.groups) * len(probe.rows) for probe in samples) <= most_outputs:
        yield samples
        return
    for groups, rows, donors in samples:
        for part in slices(len(rows), max(1, most_outputs // len(groups))):
            yield [Probe(groups, rows[part], donors[part])]


def draw_origins(table: Table, n_sorted: int, n_odd: int, rng: np.random.RandomState) -> Array:
    """Return the origins of some sorted rows, followed by those of some odd rows.

    ``origins[j, i]`` is the row of the table that gives the made-up row i its value in column j.
    In the sorted rows, all columns rise together. In the odd rows, each cell is drawn on its own,
    and is often an extreme number, a missing value or a rare label. So the extremes of any three
    columns, each at either end, meet in about one row of 300.
    """
    origins = np.empty((table.n_columns, n_sorted + n_odd), dtype=np.int32)
    ranks = np.linspace(0, table.n_rows - 1, n_sorted).astype(int)
    for j in range(table.n_columns):
        numbers = _as_numbers(table, j)
        if numbers is None or numbers.ndim > 1:
            order, distinct = _sorted_rows(table.codes(np.array([j])))
            odd = rng.choice(distinct, n_odd)
        else:
            order, distinct = _sorted_rows(numbers)
            odd = _draw_odd_numbers(distinct, bool(np.isnan(numbers[order[-1]])), n_odd, rng)
        origins[j, :n_sorted] = order[ranks]
        origins[j, n_sorted:] = odd
    return origins


def rows_from(table: Table, origins: Array) -> Any:
    """Build the made-up rows, in a container like X."""
    return table.scramble(list(np.arange(table.n_columns)[:, None]), origins)


def without_index(X: Any) -> Any:
    """Number a pandas frame's rows afresh. Code that joins on the index fails if labels repeat."""
    return X.reset_index(drop=True) if nw.dependencies.is_pandas_dataframe(X) else X


def _as_numbers(table: Table, j: int) -> Array | None:
    """Return a column as floats with NaN for what is missing, or None if it holds labels."""
    if not table.holds_numbers(j):
        return None
    values = table.column(j)
    if values.dtype.kind in "fiub":
        return values.astype(float, copy=False)
    if values.dtype.kind in "US":
        return None
    with suppress(TypeError, ValueError):
        numbers = np.full(values.shape, np.nan)
        present = ~table.is_missing(j)
        numbers[present] = values[present].astype(float)
        return numbers
    return None


def _sorted_rows(values: Array) -> tuple[Array, Array]:
    """Return all rows by rising value, and one row for each value. NaN comes last."""
    order = np.argsort(values)
    rising = values[order]
    is_new = (rising[1:] != rising[:-1]) & (rising[:-1] == rising[:-1])
    return order, order[np.append(True, is_new)]


def _draw_odd_numbers(
    distinct: Array, has_missing: bool, count: int, rng: np.random.RandomState
) -> Array:
    """Draw rows, such that the 10 most extreme values come about as often as the next 90."""
    n_values = max(1, len(distinct) - has_missing)
    exponents = (rng.rand(count) - _SHARE_OF_ENDS).clip(0) / (1 - _SHARE_OF_ENDS)
    depths = (n_values**exponents).astype(int) - 1
    places = np.where(rng.rand(count) < 0.5, depths, n_values - 1 - depths)
    if has_missing:
        places[rng.rand(count) < _SHARE_OF_MISSING] = len(distinct) - 1
    return distinct[places]
