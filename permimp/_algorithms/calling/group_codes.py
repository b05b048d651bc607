"""Numbering the values of many groups that share columns, as those of Shapley values do.

Each column is numbered once. A group's number then has one digit for each of its columns: flags
with the codes 1, 0 and 1 give the binary number 101. For sampled Shapley values of a cheap model
on a dozen flags, this is three times as fast as numbering the columns again for each group.
"""

import numpy as np

from permimp._data import Table, factorize
from permimp._utils.arrays import Array
from permimp._utils.memory import Share, items_per_chunk

_LARGEST_NUMBER = 2**62


class GroupCodes:
    def __init__(self, table: Table) -> None:
        self._table = table
        self._known: dict[int, tuple[Array, int]] = {}
        self._most_known = items_per_chunk(8 * table.n_rows, Share.BLOCK)

    def __call__(self, columns: Array) -> Array:
        """Number the rows from 0. Rows with one number have identical values in ``columns``."""
        if len(columns) < 2 or self._table.is_sparse:
            return self._table.codes(columns)
        numbers = np.zeros(self._table.n_rows, dtype=np.int64)
        n_possible = 1
        for j in columns.tolist():
            codes, n_codes = self._of_column(j)
            if n_possible * n_codes > _LARGEST_NUMBER:
                numbers = factorize(numbers)
                n_possible = len(numbers)
            numbers *= n_codes
            numbers += codes
            n_possible *= n_codes
        return factorize(numbers)

    def _of_column(self, j: int) -> tuple[Array, int]:
        """Return the codes of a column, and how many different ones it has."""
        if j in self._known:
            return self._known[j]
        codes = self._table.codes(np.array([j]))
        found = codes, int(codes.max()) + 1
        if len(self._known) < self._most_known:
            self._known[j] = found
        return found
