"""How many random rows it takes to see what a column holds."""

import numpy as np

from permimp._data.table import Table, factorize
from permimp._utils.arrays import Array

_SAMPLED_ROWS = 1000  # on which a column's values are counted
_MOST_LEVELS = 32  # numbers with more values are taken by their size, and the rarer labels as one


def column_rarity(table: Table, j: int) -> float:
    """Return k if one row in k holds the rare values of a column, such as a flag that is set."""
    if not table.is_matrix:
        return 1.0
    values = table.column(j)
    if values.dtype.kind in "fiub" and table.levels(j) is None:
        return rarity(values)
    return _of_labels(table.codes(np.array([j])))


def rarity(values: Array) -> float:
    """The same for an array, such as y. If it has several columns, the rarest counts."""
    if values.dtype.names:  # survival times and their events
        return max(rarity(values[name]) for name in values.dtype.names)
    if values.ndim > 1:
        return max(map(rarity, values.reshape(len(values), -1).T))
    if values.dtype.kind not in "fiub":
        return _of_labels(factorize(values))

    numbers = values.astype(float)
    is_finite = np.isfinite(numbers)
    found = [1.0]
    if not is_finite.all():
        found.append(_of_labels(is_finite.astype(int)))
        numbers = numbers[is_finite]
    if len(numbers):
        found.append(_kurtosis(numbers) * len(values) / len(numbers))
    sample = numbers[:: 1 + len(numbers) // _SAMPLED_ROWS]
    if len(np.unique(sample)) <= _MOST_LEVELS:
        found.append(_of_labels(factorize(values)))
    return max(found)


def _kurtosis(numbers: Array) -> float:
    """This is about k if one number in k lies far from the others, and 3 for normal numbers."""
    distances = np.abs(numbers - numbers.mean())
    if not distances.any():
        return 1.0
    squares = np.square(distances / distances.max())
    return float(np.square(squares).mean() / squares.mean() ** 2)


def _of_labels(codes: Array) -> float:
    counts = np.sort(np.bincount(codes))[::-1]
    counts = np.append(counts[:_MOST_LEVELS], counts[_MOST_LEVELS:].sum())
    return len(codes) / counts[counts > 0].min()
