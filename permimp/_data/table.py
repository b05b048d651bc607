"""What the algorithms may ask of X, whatever its container."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse

from permimp._utils.arrays import Array


class Move(NamedTuple):
    """The ``rows`` of X, with the values in ``columns`` taken from the rows ``donors``."""

    columns: Array
    rows: Array
    donors: Array


class Table(ABC):
    """X, which is never written to. A model only ever gets copies, so it may write to them."""

    native: Any
    n_rows: int
    n_columns: int
    labels: list[Any] | None = None  # of the columns, if the container has any
    is_matrix = True  # rows by columns, rather than documents or sequences
    is_sparse = False

    @property
    def n_bytes(self) -> int:
        """The size of X itself, or less."""
        return 0

    @property
    def row_bytes(self) -> float:
        """Roughly what one row takes once a model has converted it."""
        return 8.0 * self.n_columns

    @property
    def is_numeric(self) -> bool:
        """True for a dense matrix of plain numbers, of which ``numeric`` is quick."""
        return False

    @property
    def names(self) -> list[str]:
        if self.labels is None:
            return [f"x{j}" for j in range(self.n_columns)]
        return [str(label) for label in self.labels]

    @abstractmethod
    def mix(self, moves: Sequence[Move]) -> Any:
        """Stack the moves in a new container like X."""

    @abstractmethod
    def select(self, columns: Array) -> Any:
        """Return these columns in a new container like X."""

    @abstractmethod
    def append(self, other: Self) -> Self:
        """Return this table with the rows of another below it."""

    @abstractmethod
    def column(self, j: int) -> Array:
        """Return the values of one column."""

    @abstractmethod
    def numeric(self) -> Any:
        """Return X as a 2-D array or CSR matrix of numbers, which must not be written to."""

    def levels(self, j: int) -> list[Any] | None:
        """Return the levels of a column that has a category dtype."""
        return None

    def is_missing(self, j: int) -> Array:
        values = self.column(j)
        missing = values != values
        if values.dtype == object:
            missing |= np.array([value is None for value in values.flat]).reshape(values.shape)
        return missing

    def codes(self, columns: Array) -> Array:
        """Number the rows from 0. Rows with one number have identical values in ``columns``."""
        return combine_codes((factorize(self.column(j)) for j in columns), self.n_rows)

    def holds_numbers(self, j: int) -> bool:
        """Tell whether a column may hold numbers, as far as the container knows."""
        return True

    def rows(self, rows: Array | None = None) -> Any:
        """Copy some or all rows into a new container like X."""
        rows = np.arange(self.n_rows) if rows is None else rows
        return self.mix([Move(np.arange(0), rows, rows)])

    def scramble(self, groups: Sequence[Array], donors: Array) -> Any:
        """Build rows like those of X, in which each group has its own row of ``donors``."""
        assert self.n_columns == 1
        return self.rows(donors[0])

    def labelled_column(self, j: int, n_rows: int | None = None) -> Array | None:
        """Copy the first values of a column, as objects if they are a category's levels."""
        values = self.column(j)[:n_rows]
        return np.array(values, object if self.levels(j) else None) if values.ndim == 1 else None

    def take(self, rows: Array) -> Self:
        return type(self)(self.rows(rows))  # type: ignore[call-arg]

    def head(self, n_rows: int) -> Self:
        """Keep the first rows, without a copy where the container allows."""
        rows = self.numeric() if self.is_sparse else getattr(self.native, "iloc", self.native)
        first = rows[:n_rows].asformat(self.native.format) if self.is_sparse else rows[:n_rows]
        return type(self)(first)  # type: ignore[call-arg]

    def with_shadows(self, donors: Array) -> Any:
        """Return X with a second copy of each column on its right, taken from the ``donors``."""
        X = self.numeric()
        return sparse.hstack([X, X[donors]], "csr") if self.is_sparse else np.hstack([X, X[donors]])

    def mixer(self, rows: Array) -> "Mixer":
        return Mixer(self, rows)


class Mixer:
    """Mixes the same rows many times. A subclass may hand out one copy again and again."""

    def __init__(self, table: Table, rows: Array) -> None:
        self.table = table
        self.rows = rows

    def mix(self, columns: Array, donors: Array) -> Any:
        return self.table.mix([Move(columns, self.rows, donors)])

    def is_intact(self) -> bool:
        """Tell, after the last mix, that the model has not written to a copy that was reused."""
        return True


def factorize(values: Array) -> Array:
    """Number the entries of an array from 0, so that only identical ones share a number."""
    if values.ndim > 1:
        return combine_codes(map(factorize, values.reshape(len(values), -1).T), len(values))
    if values.dtype.kind == "f" and values.itemsize <= 8:
        values = values.view(f"i{values.itemsize}")  # NaN equals NaN, and -0.0 is not 0.0
    if values.dtype != object:
        return np.unique(values, return_inverse=True)[1]
    items = values.tolist()
    keys = items if set(map(type, items)) == {str} else list(map(_key, items))
    codes = {key: code for code, key in enumerate(dict.fromkeys(keys))}
    return np.fromiter(map(codes.__getitem__, keys), np.intp, len(keys))


def _key(value: Any) -> Any:
    if isinstance(value, float):
        return value.hex(), None
    try:
        hash(value)
    except TypeError:
        return id(value)
    return type(value), value


def one_row_per_code(codes: Array) -> Array:
    """Return, for each code, one of the rows that have it."""
    rows = np.empty(codes.max() + 1, dtype=np.int32)
    rows[codes] = np.arange(len(codes))
    return rows


def combine_codes(codes: Iterable[Array], n_rows: int) -> Array:
    """Number the distinct combinations of several numberings."""
    combined = None
    for code in codes:
        combined = code if combined is None else factorize(combined * np.int64(n_rows) + code)
        if combined.max() == n_rows - 1:
            break
    return np.zeros(n_rows, dtype=np.intp) if combined is None else combined
