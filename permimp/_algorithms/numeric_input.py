"""X as numbers, for the algorithms that compute with it."""

from typing import Any

import numpy as np
from scipy import sparse

from permimp._data import Table
from permimp._utils.arrays import Array, slices
from permimp._utils.errors import Declined
from permimp._utils.memory import Share, budget, items_per_chunk

# Subtracting a term from a sum leaves an error in proportion to the term. So a term that is this
# many times the rest of the sum is "huge": 1e20 + 3 - 1e20 is 0. Such rows are left to the model.
HUGE_RATIO = 2**8
# How many times its rounding error a model may be off after the long sums of a layer or kernel.
LONG_SUM_ERROR = 2**10

_SPARSE_ENTRY_BYTES = 12
_DENSE_SHARE = 4  # of the budget, for a sparse X that is made dense
_SUM_COPIES = 8  # of the sums of all rows, which may be alive at once
_MODEL_SHARE = 2  # of the budget, for our copy of the model's parameters


def finite_numbers(table: Table) -> Any:
    X = table.numeric()
    values = X.data if sparse.issparse(X) else X
    if values.dtype.kind == "f" and not np.isfinite(values.sum(dtype=float)):
        raise Declined("X has missing or infinite values")
    return X


def dense(X: Any, itemsize: int = 8) -> Array:
    """Return X as an array, unless it is sparse and that would be large."""
    if not sparse.issparse(X):
        return X
    if X.shape[0] * X.shape[1] * itemsize > budget() / _DENSE_SHARE + _SPARSE_ENTRY_BYTES * X.nnz:
        raise Declined("X is sparse, and too large to be made dense")
    return X.toarray()


def check_room_for_sums(table: Table, n_sums: int) -> None:
    """Decline if so many sums for each row, as for many classes, would not fit in memory."""
    if _SUM_COPIES * 8 * (n_sums - 1) * table.n_rows > budget() + table.n_bytes:
        raise Declined(f"its {n_sums} sums for each row would not fit in the working memory")


def check_room_for_model(n_numbers: int) -> None:
    if 8 * n_numbers > budget() / _MODEL_SHARE:
        raise Declined("its copy of the model would not fit in the working memory")


def weighted_sums(X: Any, weights: Array) -> Array:
    """Return ``X @ weights``, without a copy of all of X in float64."""
    if sparse.issparse(X) or X.dtype == weights.dtype:
        return np.asarray(X @ weights)
    parts = slices(len(X), items_per_chunk(8 * X.shape[1], Share.CACHE))
    return np.concatenate([X[part] @ weights for part in parts])


def column_sizes(X: Any, rows: Array) -> Array:
    """Return each column's largest absolute value in the rows that a mask marks."""
    if sparse.issparse(X):
        sizes = np.zeros(X.shape[1])
        entries = X.tocoo(copy=False)
        np.maximum.at(sizes, entries.col, np.abs(entries.data * rows[entries.row], dtype=float))
        return sizes
    where = True if rows.all() else rows[:, None]
    highest = np.maximum.reduce(X, where=where, initial=0).astype(float)
    lowest = np.minimum.reduce(X, where=where, initial=0).astype(float)
    return np.maximum(highest, -lowest)


def rounding_of(*arrays: Any) -> float:
    """Return the relative rounding error of a model that computes with these arrays."""
    single = any(array.dtype in (np.float16, np.float32) for array in arrays)
    return float(np.finfo(np.float32 if single else np.float64).eps)
