"""How many random rows it takes to see what a column holds.

The *rarity* of a column is k if one row in k holds its rare values, such as a flag that is set.
Where rows are drawn as whole ``labels``, values that lie in a few labels are rarer.
"""

import numpy as np

from permimp._data.table import Table, factorize
from permimp._utils.arrays import Array, slices
from permimp._utils.memory import Share, items_per_chunk

_SAMPLED_ROWS = 1000  # on which a column's values are counted
_MOST_LEVELS = 32  # numbers with more values are taken by their size, and the rarer levels as one


def column_rarities(table: Table, columns: Array, labels: Array | None) -> Array:
    rarities = np.full(table.n_columns, np.nan)
    native = table.native
    if labels is None and table.is_numeric and type(native) is np.ndarray:
        rarities = _of_amounts(native)
    for j in columns[np.isnan(rarities[columns])]:
        rarities[j] = _of_column(table, j, labels)
    return rarities[columns]


def _of_amounts(X: Array) -> Array:
    """Return the kurtosis of the columns that hold many finite numbers, and NaN for the others.

    It is what ``rarity`` finds, but an array is much sooner read by rows than column by column.
    """
    squares = np.zeros(X.shape[1])
    fourth_powers = np.zeros(X.shape[1])
    with np.errstate(all="ignore"):
        means = X.mean(axis=0, dtype=float)
        for rows in slices(len(X), items_per_chunk(8 * X.shape[1], Share.SMALL_CACHE)):
            piece = X[rows] - means
            piece *= piece
            squares += piece.sum(axis=0)
            fourth_powers += np.einsum("ij,ij->j", piece, piece)
        kurtosis = len(X) * fourth_powers / squares**2
    is_sound = np.isfinite(kurtosis) & (kurtosis >= 1)  # the powers may be too large or too small
    return np.where(is_sound & ~_has_few_values(X), kurtosis, np.nan)


def _has_few_values(numbers: Array) -> Array:
    """Tell it of each column, from a sample."""
    sample = np.sort(numbers[:: 1 + len(numbers) // _SAMPLED_ROWS], axis=0)
    return np.count_nonzero(sample[1:] != sample[:-1], axis=0) < _MOST_LEVELS


def _of_column(table: Table, j: int, labels: Array | None) -> float:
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
    if _has_few_values(numbers):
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
