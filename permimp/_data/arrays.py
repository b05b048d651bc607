"""X as a NumPy array or a tensor, whose last axis holds the features."""

import sys
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from permimp._data.table import Mixer, Move, Table
from permimp._utils.arrays import Array, slices
from permimp._utils.memory import Share, items_per_chunk

_MANY_COPIES = 4  # of each row in one move; then each column of X stays in the cache
_SOME_ROWS = 1 / 16  # of X; the same for a single column, which the next move is likely to want too
_FEW_COLUMNS = 8  # under one column in so many, picking values beats copying whole rows
_LARGE_ARRAY = 2**17  # bytes


class ArrayTable(Table):
    def __init__(self, native: Array) -> None:
        self.native = native
        self.n_rows = native.shape[0]
        self.n_columns = native.shape[-1]
        self.is_matrix = native.ndim == 2
        self._last_column: tuple[int, Array] = -1, np.arange(0)

    @property
    def n_bytes(self) -> int:
        return self.native.nbytes

    @property
    def row_bytes(self) -> float:
        return max(8, self.native.itemsize) * self.native[0].size

    @property
    def is_numeric(self) -> bool:
        return self.is_matrix and self.native.dtype.kind in "fiub"

    def mix(self, moves: Sequence[Move]) -> Array:
        moves = [self._fewest_columns(move) for move in moves]
        mixed = self._gather(np.concatenate([move.rows for move in moves]))
        start = 0
        for columns, rows, donors in moves:
            part = mixed[start : start + len(rows)]
            start += len(rows)
            copies = _MANY_COPIES if len(columns) > 1 else _SOME_ROWS
            if self.is_matrix and len(rows) > copies * self.n_rows:
                for j in columns.tolist():
                    part[:, j] = self._compact_column(j).take(donors)
            elif len(columns):
                part[..., columns] = self._values(donors, columns)
        return mixed

    def _compact_column(self, j: int) -> Array:
        """Copy a column, so that its donors are read from the cache. The last one is kept."""
        kept, values = self._last_column
        if kept != j:
            values = self.native[:, j].copy()
            self._last_column = j, values
        return values

    def _fewest_columns(self, move: Move) -> Move:
        """If most columns come from the donor, start from the donor and move the others."""
        if 2 * len(move.columns) <= self.n_columns:
            return move
        return Move(np.delete(np.arange(self.n_columns), move.columns), move.donors, move.rows)

    def _gather(self, rows: Array) -> Array:
        # ``take`` is faster than indexing, but it first copies an array that is not contiguous.
        if self.is_matrix and self.native.flags.f_contiguous:
            return self.native.T.take(rows, 1).T
        return self.native.take(rows, 0) if self.native.flags.c_contiguous else self.native[rows]

    def _values(self, rows: Array, columns: Array) -> Array:
        if self.is_matrix and _FEW_COLUMNS * len(columns) < self.n_columns:
            return self.native[rows[:, None], columns]
        if len(columns) == 1:
            return self.native[rows, ..., columns[0], None]
        return self._gather(rows)[..., columns]

    def scramble(self, groups: Sequence[Array], donors: Array) -> Array:
        mixed = self._gather(donors[0])
        for columns, drawn in zip(groups, donors, strict=True):
            mixed[..., columns] = self._values(drawn, columns)
        return mixed

    def select(self, columns: Array) -> Array:
        return self.native[..., columns]

    def append(self, other: Self) -> Self:
        return type(self)(np.concatenate([self.native, other.native]))

    def column(self, j: int) -> Array:
        return self.native[..., j]

    def numeric(self) -> Array:
        if not self.is_matrix:
            raise ValueError("X has more than two dimensions")
        return self.native if self.native.dtype.kind in "fiub" else self.native.astype(float)

    def mixer(self, rows: Array) -> Mixer:
        plain = type(self.native) is np.ndarray and self.native.dtype.kind in "fiub"
        plain = plain and self.native.itemsize <= 8
        large = len(rows) * self.row_bytes > _LARGE_ARRAY
        return _OneCopy(self, rows) if plain and large else Mixer(self, rows)


class _OneCopy(Mixer):
    """Reuses one copy of X, and overwrites only the shuffled columns.

    Copying a large array for each shuffle can cost more than a cheap model does.
    """

    def __init__(self, table: Table, rows: Array) -> None:
        super().__init__(table, rows)
        self._copy = table.rows(rows)
        self._columns = np.arange(0)
        self._displaced = self._source = self._copy[..., :0]

    def mix(self, columns: Array, donors: Array) -> Array:
        if columns is not self._columns:
            # Put back what the copy held, so that ``is_intact`` sees if the model wrote to it.
            self._copy[..., self._columns] = self._displaced
            self._columns = columns
            self._displaced = self._copy[..., columns]
            self._source = self.table.select(columns)
        if len(columns):
            self._copy[..., columns] = self._source.take(donors, axis=0)
        return self._copy.view()

    def is_intact(self) -> bool:
        if not self._copy.flags.writeable:
            return False
        self._copy[..., self._columns] = self._displaced
        bits = f"u{self._copy.itemsize}"  # so that NaN equals NaN
        is_whole = np.array_equal(self.rows, np.arange(self.table.n_rows))
        for part in slices(len(self.rows), items_per_chunk(self.table.row_bytes, Share.CACHE)):
            original = self.table.native[part if is_whole else self.rows[part]]
            if not np.array_equal(self._copy[part].view(bits), original.view(bits)):
                return False
        return True


def is_tensor(values: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(values, torch.Tensor)


def tensor_to_array(tensor: Any) -> Array:
    if tensor.dtype == sys.modules["torch"].bfloat16:  # NumPy has no such type
        tensor = tensor.float()
    return tensor.numpy(force=True)


class TensorTable(Table):
    """A tensor with one dimension is one feature."""

    def __init__(self, native: Any) -> None:
        self.native = native
        values = tensor_to_array(native)
        self._array = ArrayTable(values[:, None] if values.ndim == 1 else values)
        self.n_rows = self._array.n_rows
        self.n_columns = self._array.n_columns
        self.is_matrix = values.ndim == 2

    def _as_tensor(self, values: Array) -> Any:
        """Return a tensor with the dtype, the device and the dimensions of X."""
        if self.native.ndim == 1 and values.shape[1] == 1:
            values = values[:, 0]
        tensor = sys.modules["torch"].from_numpy(values)
        return tensor.to(self.native.device, self.native.dtype).contiguous()

    @property
    def n_bytes(self) -> int:
        return self._array.n_bytes

    @property
    def row_bytes(self) -> float:
        return self._array.row_bytes

    def mix(self, moves: Sequence[Move]) -> Any:
        return self._as_tensor(self._array.mix(moves))

    def scramble(self, groups: Sequence[Array], donors: Array) -> Any:
        return self._as_tensor(self._array.scramble(groups, donors))

    def select(self, columns: Array) -> Any:
        return self._as_tensor(self._array.select(columns))

    def append(self, other: Self) -> Self:
        return type(self)(self._as_tensor(self._array.append(other._array).native))

    def column(self, j: int) -> Array:
        return self._array.column(j)

    def numeric(self) -> Array:
        return self._array.numeric()
