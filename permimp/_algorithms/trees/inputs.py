"""X as the numbers that a tree library sees."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from permimp._algorithms.numeric_input import dense
from permimp._data import Table, as_table
from permimp._utils.arrays import Array


def tree_values(
    table: Table,
    dtype: Any,
    levels: Mapping[int, Mapping[Any, int]] | None = None,
    absent: float = 0.0,
) -> Array:
    """Return X as ``dtype``, or as float32 if that is exact; it may be the caller's own array.

    A column in ``levels`` becomes the codes that are given there, and NaN for anything else.
    ``absent`` is the value of the entries that a sparse matrix does not store.
    """
    if levels:
        values = np.empty((table.n_rows, table.n_columns), dtype=dtype, order="F")
        plain = np.setdiff1d(np.arange(table.n_columns), [*levels])
        if len(plain):
            values[:, plain] = tree_values(as_table(table.select(plain)), dtype)
        for j, code_of in levels.items():
            values[:, j] = [code_of.get(level, np.nan) for level in table.column(j).tolist()]
        return values
    X = table.numeric()
    dtype = np.float32 if np.can_cast(X.dtype, np.float32) else dtype
    with np.errstate(over="ignore"):
        values = dense(X.astype(dtype, copy=False), np.dtype(dtype).itemsize + 4)
    if table.is_sparse and absent != 0:
        values[:] = absent
        values[np.repeat(np.arange(table.n_rows), np.diff(X.indptr)), X.indices] = X.data
    return values


def numbered(levels: Iterable[Any]) -> dict[Any, int]:
    return {level: code for code, level in enumerate(levels)}


def category_columns(table: Table) -> dict[int, Sequence[Any]]:
    """Return the levels of each column that has a category dtype."""
    found = ((j, table.levels(j)) for j in range(table.n_columns))
    return {j: levels for j, levels in found if levels is not None}


def as_codes(values: Array, columns: Any) -> Array:
    """Return a copy in which these columns are cut to whole numbers, as category codes are."""
    if not len(columns):
        return values
    values = values.copy()
    values[:, columns] = np.trunc(values[:, columns])
    return values


def set_bits(words: Any) -> Array:
    """List the members of a bit set that is stored in 32-bit words."""
    data = np.asarray(words, dtype="<u4").view(np.uint8)
    return np.flatnonzero(np.unpackbits(data, bitorder="little"))
