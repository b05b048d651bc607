"""X as a sparse matrix or array. Stored entries move as they are, and nothing is made dense."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy import sparse

from permimp._data.table import Move, Table, combine_codes, factorize
from permimp._utils.arrays import Array, ranges

_FEW_STRETCHES = 8
_BYTES_PER_ROW = 16
_BYTES_PER_ENTRY = 24


class SparseTable(Table):
    is_sparse = True

    def __init__(self, native: Any) -> None:
        self.native = native
        self.n_rows, self.n_columns = native.shape
        self._csr = native.tocsr()
        if not self._csr.has_canonical_format:
            self._csr = self._csr.copy()
            self._csr.sum_duplicates()

    @cached_property
    def _csc(self) -> Any:
        return self._csr.tocsc()

    @cached_property
    def _addresses(self) -> Array:
        """Each stored entry's position in the dense form, in ascending order."""
        starts = np.arange(self.n_rows, dtype=np.int64) * self.n_columns
        return np.repeat(starts, np.diff(self._csr.indptr)) + self._csr.indices

    @property
    def n_bytes(self) -> int:
        return self._csr.data.nbytes + self._csr.indices.nbytes

    @property
    def row_bytes(self) -> float:
        return _BYTES_PER_ROW + _BYTES_PER_ENTRY * self._csr.nnz / self.n_rows

    def mix(self, moves: Sequence[Move]) -> Any:
        csr = self._csr
        edges = [_edges(move.columns, self.n_columns) for move in moves]
        if max(map(len, edges)) > _FEW_STRETCHES + csr.nnz / self.n_rows:
            entries, counts = map(np.concatenate, zip(*map(self._by_entry, moves), strict=True))
            indptr = np.append(0, np.cumsum(counts))
        else:
            entries, indptr = self._by_stretch(moves, edges)
        mixed = type(csr)(
            (csr.data.take(entries), csr.indices.take(entries), indptr.astype(csr.indptr.dtype)),
            shape=(len(indptr) - 1, self.n_columns),
        )
        return mixed.asformat(self.native.format)

    def _by_stretch(self, moves: Sequence[Move], all_edges: list[Array]) -> tuple[Array, Array]:
        """Return the stored entries of the mixed rows, and where each row starts among them.

        If columns 3 and 4 of 9 move, a row has three stretches: columns 0 to 2 from itself, 3 and
        4 from its donor, and 5 to 8 from itself.
        """
        bounds = []
        counts = []
        for (_, rows, donors), edges in zip(moves, all_edges, strict=True):
            odd = np.arange(len(edges) - 1) % 2 == 1
            origins = np.where(odd, donors[:, None], rows[:, None]) * np.int64(self.n_columns)
            bounds.append([(origins + edges[:-1]).ravel(), (origins + edges[1:]).ravel()])
            counts.append(np.full(len(rows), len(odd)))
        starts, stops = np.searchsorted(self._addresses, np.concatenate(bounds, axis=1))
        ends = np.cumsum(stops - starts)[np.cumsum(np.concatenate(counts)) - 1]
        return ranges(starts, stops), np.append(0, ends)

    def _by_entry(self, move: Move) -> tuple[Array, Array]:
        """Return the stored entries of the mixed rows, and how many each row has.

        This looks at each entry, which is faster when there are more stretches than entries.
        """
        csr = self._csr
        moved = np.zeros(self.n_columns, dtype=bool)
        moved[move.columns] = True
        sources = np.append(move.rows, move.donors)
        starts = csr.indptr[sources]
        stops = csr.indptr[sources + 1]
        entries = ranges(starts, stops)
        given, row = np.divmod(np.repeat(np.arange(len(sources)), stops - starts), len(move.rows))
        kept = moved[csr.indices[entries]] == given
        entries = entries[kept]
        row = row[kept]
        order = np.argsort(row * self.n_columns + csr.indices[entries], kind="stable")
        return entries[order], np.bincount(row, minlength=len(move.rows))

    def rows(self, rows: Array | None = None) -> Any:
        return (self._csr.copy() if rows is None else self._csr[rows]).asformat(self.native.format)

    def scramble(self, groups: Sequence[Array], donors: Array) -> Any:
        rest = np.setdiff1d(np.arange(self.n_columns), np.concatenate(groups))
        parts = zip([*groups, rest], [*donors, donors[0]], strict=True)
        joined = sparse.hstack([self._csc[:, c].tocsr()[drawn] for c, drawn in parts], "csc")
        return joined[:, np.argsort(np.concatenate([*groups, rest]))].asformat(self.native.format)

    def select(self, columns: Array) -> Any:
        return self._csc[:, columns].asformat(self.native.format)

    def append(self, other: Self) -> Self:
        return type(self)(sparse.vstack([self._csr, other._csr], format=other.native.format))

    def _stored(self, j: int) -> tuple[Array, Array]:
        entries = slice(self._csc.indptr[j], self._csc.indptr[j + 1])
        return self._csc.indices[entries], self._csc.data[entries]

    def column(self, j: int) -> Array:
        rows, stored = self._stored(j)
        values = np.zeros(self.n_rows, dtype=stored.dtype)
        values[rows] = stored
        return values

    def codes(self, columns: Array) -> Array:
        return combine_codes(map(self._column_codes, columns), self.n_rows)

    def _column_codes(self, j: int) -> Array:
        # A stored zero is not an absent entry: XGBoost takes only the second as missing.
        rows, stored = self._stored(j)
        codes = np.zeros(self.n_rows, dtype=np.intp)
        codes[rows] = factorize(stored) + (len(rows) < self.n_rows)
        return codes

    def numeric(self) -> Any:
        return self._csr


def _edges(columns: Array, n_columns: int) -> Array:
    """Return 0, the start and the stop of each run of adjacent columns, and ``n_columns``."""
    if len(columns) == 1:
        return np.array([0, columns[0], columns[0] + 1, n_columns])
    return np.concatenate([[0], np.setxor1d(columns, columns + 1), [n_columns]])
