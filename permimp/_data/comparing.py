"""Comparing tables cell by cell, whatever they hold: numbers, labels or missing values."""

import math
from typing import Any

import numpy as np
from scipy import sparse

from permimp._data.dataset import as_table
from permimp._data.table import Table, one_row_per_code
from permimp._utils.arrays import Array, slices
from permimp._utils.memory import Share, items_per_chunk
from permimp._utils.rounding import TRANSFORMED_VALUES

_MISSING = -1.2345e300  # stands for NaN, which would differ from itself
_LARGEST_EXACT_INTEGER = 2**53  # in float64
_SAMPLED_ROWS = 256


class Comparer:
    """Compares tables that have the columns of a ``reference`` table.

    ``numbers`` turns each table into a matrix, dense or sparse, and ``differences`` compares two
    such matrices. If the reference is sparse, its empty columns are summed into one, which is the
    last. ``places`` gives the column in the matrix for each column of the table.
    """

    def __init__(self, reference: Table) -> None:
        self._n_columns = reference.n_columns
        self._label_columns = _label_columns(reference)
        self._label_codes: dict[Any, int] = {}
        self.places = _places(reference)
        self._is_sparse = reference.is_sparse
        self.width = int(self.places.max()) + 1
        self.reference = self.numbers(reference)
        self._tolerances = _tolerances(self.reference)

    def numbers(self, table: Table) -> Any:
        """Return the table as numbers. Equal labels get equal numbers, in all tables."""
        if table.n_columns != self._n_columns:
            raise ValueError(f"expected {self._n_columns} columns, but got {table.n_columns}")
        if self._is_sparse:
            stored = sparse.csr_array(table.numeric(), dtype=float, copy=True)
            stored.data[np.isnan(stored.data)] = _MISSING
            places = self.places[stored.indices]
            if self.width < self._n_columns:  # so that the summed values cannot cancel
                np.abs(stored.data, out=stored.data, where=places == self.width - 1)
            shape = table.n_rows, self.width
            stored = sparse.csr_array((stored.data, places, stored.indptr), shape=shape)
            stored.sum_duplicates()
            return stored
        if len(self._label_columns):
            values = self._with_coded_labels(table)
        else:
            values = table.numeric()
            values = (values.toarray() if table.is_sparse else values).astype(float)
        values[np.isnan(values)] = _MISSING
        return values

    def _with_coded_labels(self, table: Table) -> Array:
        values = np.empty((table.n_rows, table.n_columns), order="F")
        others = np.setdiff1d(np.arange(table.n_columns), self._label_columns)
        if len(others):
            values[:, others] = as_table(table.select(others)).numeric()
        # Reading labels is slow, so only one row is read for each.
        codes = {j: table.codes(np.array([j])) for j in self._label_columns}
        examples = {j: one_row_per_code(codes[j]) for j in self._label_columns}
        rows = np.unique(np.concatenate(list(examples.values())))
        few = table.take(rows)
        known = self._label_codes
        for j in self._label_columns:
            labels = few.column(j).astype(object)
            labels[few.is_missing(j)] = None
            labels = labels[rows.searchsorted(examples[j])]
            numbers = np.array([known.setdefault(label, len(known)) for label in labels])
            values[:, j] = numbers[codes[j]]
        return values

    def differences(self, first: Any, second: Any) -> Any:
        """Mark the cells that differ by more than rounding, in a dense or sparse matrix."""
        with np.errstate(invalid="ignore"):  # equal infinities give NaN, which is no difference
            change = first - second
        if not sparse.issparse(change):
            return np.abs(change, out=change) > self._tolerances
        change.data = np.abs(change.data) > self._tolerances[change.indices]
        change.eliminate_zeros()
        return change

    def differing_columns(self, first: Any, second: Any) -> Array:
        """Mark the columns in which some cell differs."""
        marks = self.differences(first, second)
        return marks.sum(axis=0) > 0 if sparse.issparse(marks) else marks.any(axis=0)

    def differing_rows(self, first: Any, second: Any) -> Array:
        """Return, for each column, a row in which it differs, or -1 if there is none."""
        marks = self.differences(first, second)
        if not sparse.issparse(marks):
            return np.where(marks.any(axis=0), marks.argmax(axis=0), -1)
        found = np.full(self.width, -1)
        rows, columns = marks.nonzero()
        found[columns] = rows
        return found


def same_values(first: Table, second: Table) -> bool:
    """Tell whether two tables hold the same values, up to rounding."""
    if (first.n_rows, first.n_columns) != (second.n_rows, second.n_columns):
        return False
    if first.is_numeric and second.is_numeric and np.array_equal(first.numeric(), second.numeric()):
        return True
    size = max(_SAMPLED_ROWS, items_per_chunk(first.row_bytes, Share.BLOCK))
    if first.n_rows > size:
        parts = np.array_split(np.arange(first.n_rows), math.ceil(first.n_rows / size))
        return all(same_values(first.take(rows), second.take(rows)) for rows in parts)
    comparer = Comparer(first)
    return not comparer.differing_columns(comparer.reference, comparer.numbers(second)).any()


def changed_columns(own: Table, shuffled: Table, n_groups: int) -> list[Array]:
    """Find the columns that each group changes. ``shuffled`` is groups × repeats × own rows."""
    comparer = Comparer(own)
    after = comparer.numbers(shuffled)
    group_rows = shuffled.n_rows // n_groups
    before = comparer.reference[np.arange(group_rows) % own.n_rows]
    return [
        np.flatnonzero(comparer.differing_columns(after[part], before)[comparer.places])
        for part in slices(shuffled.n_rows, group_rows)
    ]


def _places(table: Table) -> Array:
    if not table.is_sparse:
        return np.arange(table.n_columns)
    used = np.unique(table.numeric().indices)
    places = np.full(table.n_columns, len(used), dtype=np.int32)
    places[used] = np.arange(len(used))
    return places


def _label_columns(table: Table) -> list[int]:
    """Find the columns whose values a float cannot stand for."""
    if table.is_sparse:
        return []
    return [j for j in range(table.n_columns) if _holds_labels(table.column(j))]


def _holds_labels(values: Array) -> bool:
    if values.dtype.kind in "iu":
        return bool(np.abs(values).max() > _LARGEST_EXACT_INTEGER)
    return values.dtype.kind not in "fb"


def _tolerances(numbers: Any) -> Array:
    """Return by how much rounding may move each column's values.

    The spread is taken from the values near the median, so a few huge ones cannot widen it.
    """
    sample = numbers[:: 1 + numbers.shape[0] // _SAMPLED_ROWS]
    columns = np.arange(numbers.shape[1])
    if sparse.issparse(sample):  # a column that is mostly 0 has no spread near its median
        n_stored = np.bincount(sample.indices, minlength=len(columns))
        columns = np.flatnonzero(2 * n_stored > sample.shape[0])
        sample = sample[:, columns].toarray()
    sample = np.where(np.isfinite(sample) & (sample != _MISSING), sample, 0)
    medians = np.sort(sample, axis=0)[len(sample) // 2]
    spreads = np.sort(np.abs(sample - medians), axis=0)[len(sample) // 4]
    with np.errstate(over="ignore"):
        fits_float32 = (sample.astype(np.float32) == sample).all(axis=0)
    has_fractions = (sample != np.rint(sample)).any(axis=0)
    shares = np.where(
        fits_float32 & has_fractions, TRANSFORMED_VALUES.float32, TRANSFORMED_VALUES.float64
    )
    tolerances = np.zeros(numbers.shape[1])
    tolerances[columns] = shares * spreads
    return tolerances
