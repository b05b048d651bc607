"""X as numbers, for the algorithms that compute with it."""

from typing import Any

import numpy as np
from scipy import sparse

from permimp._data import Table
from permimp._utils.arrays import Array
from permimp._utils.errors import Declined
from permimp._utils.memory import budget
from permimp._utils.rounding import scale_of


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
    if X.shape[0] * X.shape[1] * itemsize > budget() / 4 + 12 * X.nnz:
        raise Declined("X is sparse, and too large to be made dense")
    return X.toarray()


def swamping_size(sums: Array) -> float:
    """Return the size from which a term leaves too few digits of the others in its sum.

    Such a term, as from a code of 1e20 for a gap, cannot be taken out again by subtraction.
    """
    return 2**20 * scale_of(sums)


def column_sizes(X: Any, rows: Array) -> Array:
    """Return each column's largest absolute value in the rows that a mask marks."""
    if sparse.issparse(X):
        return abs(X[rows]).max(axis=0).toarray().ravel().astype(float)
    where = True if rows.all() else rows[:, None]
    ends = (ufunc.reduce(X, where=where, initial=0) for ufunc in (np.maximum, np.minimum))
    return np.abs(np.array([*ends], dtype=float)).max(axis=0)


def rounding_of(*arrays: Any) -> float:
    """Return the relative rounding error of a model that computes with these arrays."""
    single = any(array.dtype in (np.float16, np.float32) for array in arrays)
    return float(np.finfo(np.float32 if single else np.float64).eps)
