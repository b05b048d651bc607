"""How many random rows it takes to see what a column holds.

The *rarity* of a column is k if one row in k holds its rare values, such as a flag that is set.
Where rows are drawn as whole ``labels``, values that lie in a few labels are rarer.
"""

import numpy as np

from permimp._data.table import Table, factorize
from permimp._utils.arrays import Array

_SAMPLED_ROWS = 1000  # on which a column's values are counted
_MOST_LEVELS = 32  # numbers with more values are taken by their size, and the rarer levels as one


def column_rarity(table: Table, j: int, labels: Array | None) -> float:
    if not table.is_matrix:
        return 1.0
    values = table.column(j)
    if values.dtype.kind in "fiub" and table.levels(j) is None:
        return rarity(values, labels)
    return _of_levels(table.codes(np.array([j])), labels)


def rarity(values: Array, labels: Array | None) -> float:
    """Take an array, such as y. If it has several columns, the rarest counts."""
    if values.dtype.names:  # survival times and their events
        return max(rarity(values[name], labels) for name in values.dtype.names)
    if values.ndim > 1:
        return max(rarity(column, labels) for column in values.reshape(len(values), -1).T)
    if values.dtype.kind not in "fiub":
        return _of_levels(factorize(values), labels)

    numbers = values.astype(float)
    is_finite = np.isfinite(numbers)
    found = [1.0]
    if not is_finite.all():
        found.append(_of_levels(is_finite.astype(int), labels))
        numbers[~is_finite] = numbers[is_finite].mean() if is_finite.any() else 0
    if len(np.unique(numbers[:: 1 + len(numbers) // _SAMPLED_ROWS])) <= _MOST_LEVELS:
        found.append(_of_levels(factorize(values), labels))
    numbers -= numbers.mean()
    if furthest := max(numbers.max(), -numbers.min()):
        numbers /= furthest
        # This is the kurtosis, which is 3 for normal numbers.
        found.append(concentration(np.square(numbers, out=numbers), labels))
    return max(found)


def concentration(amounts: Array, labels: Array | None = None) -> float:
    """Return about k if one row in k holds all of the amounts."""
    sums = amounts if labels is None else np.bincount(labels, amounts)
    shares = sums / sums.sum()
    return float(len(amounts) * np.einsum("i,i", shares, shares))


def _of_levels(codes: Array, labels: Array | None) -> float:
    ranks = np.argsort(np.argsort(-np.bincount(codes), kind="stable"))
    levels = ranks.clip(max=_MOST_LEVELS)[codes]
    counts = np.bincount(levels)
    if labels is None:
        return len(codes) / counts[counts > 0].min()
    return max(concentration(levels == level, labels) for level in np.flatnonzero(counts))
