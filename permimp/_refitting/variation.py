"""What the held-out parts hide: one patient has one age, and one week has one season.

A shuffle inside such a part changes nothing, so the column needs donors from the other rows too.
An id must not get them. The model has learned noise for each level that it saw, so a training
row's level would harm a row whose own level is new.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import sparse

from permimp._data import Dataset, as_table, factorize
from permimp._data.association import column_numbers, column_ranks
from permimp._refitting.folds import Folds
from permimp._utils.arrays import Array

# The parts hide a column if they hold less than this share of its variation.
_LEAST_SHARE = 0.8
_LEAST_SHARE_IN_FEW_ROWS = 0.3
_CHANCE = 3  # over the root of the rows, how far that share falls short of 1 in random parts
_NEW_LEVELS = 0.9  # the share of an id's held-out rows whose level is in no other part

# All this is judged on a sample.
_MOST_PARTS = 50
_MOST_ROWS = 2000


@dataclass(frozen=True)
class PartSample:
    """Some rows of some held-out parts, and then some of the rows that are never held out."""

    rows: Array
    parts: Array  # the number of each row's part, for the first rows

    @classmethod
    def of(cls, folds: Folds, n_rows: int) -> Self:
        rng = np.random.default_rng(0)

        def some(rows: Array, count: int) -> Array:
            return rng.choice(rows, min(count, len(rows)), replace=False)

        chosen = some(np.arange(len(folds)), _MOST_PARTS)
        parts = [some(folds[number][1], _MOST_ROWS // len(chosen)) for number in chosen]
        rest = some(np.flatnonzero(_part_of_row(folds, n_rows) < 0), _MOST_ROWS // 2)
        numbers = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
        return cls(np.concatenate([*parts, rest]), numbers)

    def variances(self, values: Any) -> tuple[Array, Array]:
        """Return the variance of each column within the parts, and over all the rows."""
        n_held_out = len(self.parts)
        within = _pooled_variance(values[:n_held_out], self.parts)
        return within, _pooled_variance(values, np.zeros(len(self.rows), dtype=int))

    @property
    def least_share(self) -> float:
        n_free = max(len(self.parts) - self.parts[-1] - 1, 1)
        return np.clip(1 - _CHANCE / np.sqrt(n_free), _LEAST_SHARE_IN_FEW_ROWS, _LEAST_SHARE)


def _pooled_variance(values: Any, parts: Array) -> Array:
    """Take a dense or sparse matrix. Parts of one row have no variance."""
    sizes = np.bincount(parts)
    members = sparse.csr_array((sizes[parts] ** -0.5, (parts, np.arange(len(parts)))))
    sums = members @ values
    squares = (values * values).sum(axis=0) - (sums * sums).sum(axis=0)
    return np.ravel(squares) / max(len(parts) - len(sizes), 1)


def _part_of_row(folds: Folds, n_rows: int) -> Array:
    """Number the last part that holds each row out, or give -1."""
    parts = np.full(n_rows, -1)
    for number, (_, test) in enumerate(folds):
        parts[test] = number
    return parts


def hidden_columns(data: Dataset, folds: Folds, columns: Array) -> Array:
    """Return those of the columns that vary much less within the parts than in the table."""
    sample = PartSample.of(folds, data.table.n_rows)
    table = data.table.take(sample.rows)
    if len(columns) < table.n_columns:
        table = as_table(table.select(columns))
    if table.is_sparse:
        within, total = sample.variances(sparse.csr_array(table.numeric(), dtype=float))
        return columns[within < sample.least_share * total]

    ranks = column_ranks(table)
    within, total = sample.variances(ranks)
    for j in np.flatnonzero(~ranks.any(axis=0)):  # labels vary as their indicators do
        codes = table.codes(np.array([j]))
        if codes.any():
            indicators = sparse.csr_array((np.ones(len(codes)), (np.arange(len(codes)), codes)))
            within[j], total[j] = np.sum(sample.variances(indicators), axis=1)
    return columns[within < sample.least_share * total]


def id_columns(estimator: Any, data: Dataset, folds: Folds, columns: Array) -> Array:
    """Return those of the columns whose levels name things that only one part holds."""
    parts = _part_of_row(folds, data.table.n_rows)
    steps = estimator.get_params().values() if hasattr(estimator, "get_params") else ()
    encodes = any(type(step).__name__.endswith("Encoder") for step in steps)
    return columns[np.array([_is_id(data, j, parts, encodes) for j in columns], dtype=bool)]


def _is_id(data: Dataset, column: int, parts: Array, encodes: bool) -> bool:
    """Take a column of labels, one of an id's dummies, or the id as a number."""
    codes = data.table.codes(np.array([column]))
    counts = np.bincount(codes)
    if 2 * len(counts) > len(codes):  # such as texts, which are new in any split
        return False
    is_new = _lies_in_one(codes, parts) & (np.bincount(codes, parts < 0) == 0)
    if data.labels is not None and len(counts) == 2:
        is_new |= _lies_in_one(codes, data.labels.codes)
    rows = (codes != counts.argmax()) & ((parts >= 0) | is_new[codes])
    if not rows.any() or is_new[codes[rows]].mean() < _NEW_LEVELS:
        return False

    numbers = column_numbers(data.table, column)
    if numbers is None or len(counts) == 2:
        return True
    # A patient's age is new too, but the model reads it as an amount.
    if data.labels is not None and np.array_equal(numbers, data.labels.values):
        return True
    return encodes and bool((np.diff(np.unique(numbers)) == 1).all())


def _lies_in_one(levels: Array, units: Array) -> Array:
    """Mark the levels whose rows are all in one unit."""
    pairs = factorize(levels * np.int64(units.max() + 2) + units)
    first_rows = np.unique(pairs, return_index=True)[1]
    return np.bincount(levels[first_rows]) == 1
