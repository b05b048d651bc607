"""What the readers share. Above all, X as the numbers that a tree library sees."""

from collections.abc import Container, Iterable, Mapping, Sequence
from itertools import repeat
from typing import Any

import numpy as np

from permimp._algorithms.raw_scores import dense
from permimp._data import Table, as_table
from permimp._utils.arrays import Array
from permimp._utils.errors import Declined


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
            codes = map(code_of.get, table.column(j).tolist(), repeat(np.nan))
            values[:, j] = np.fromiter(codes, float, table.n_rows)
        return values
    X = table.numeric()
    dtype = np.float32 if np.can_cast(X.dtype, np.float32) else dtype
    with np.errstate(over="ignore"):
        with_packed_copy = np.dtype(dtype).itemsize + np.dtype(np.float32).itemsize
        values = dense(X.astype(dtype, copy=False), with_packed_copy)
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


def check_known(what: str, found: Iterable[Any], known: Container[Any]) -> None:
    """Decline a model that has something new, which may change how it predicts."""
    for name in found:
        if name not in known:
            raise Declined(f"it does not know the {what} {name}")


def set_bits(words: Any) -> Array:
    """List the members of a bit set that is stored in 32-bit words."""
    data = np.asarray(words, dtype="<u4").view(np.uint8)
    return np.flatnonzero(np.unpackbits(data, bitorder="little"))
