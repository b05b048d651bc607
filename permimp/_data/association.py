"""How closely any two columns go together, whether they hold numbers or categories."""

from typing import Any

import numpy as np
from scipy import sparse
from scipy.stats import rankdata

from permimp._data.table import Table
from permimp._utils.arrays import Array, slices

_MOST_LEVELS = 30
_RANKED_AT_ONCE = 2**16  # values


def column_numbers(table: Table, j: int) -> Array | None:
    """Return a column as floats with NaN for what is missing, or None if it holds labels."""
    values = table.column(j)
    if table.levels(j) is not None or values.dtype.kind in "US":
        return None
    present = ~table.is_missing(j)
    if values.dtype == object and any(isinstance(value, str) for value in values.flat):
        return None
    numbers = np.full(values.shape, np.nan)
    try:
        numbers[present] = values[present].astype(float)
    except (TypeError, ValueError):
        return None
    return numbers


def _standardised(numbers: Array) -> Array:
    """Centre and scale each column, with 0 for whatever is not finite."""
    known = np.isfinite(numbers)
    counts = np.maximum(known.sum(axis=0), 1)
    centred = np.where(known, numbers - np.sum(numbers, axis=0, where=known) / counts, 0)
    std = np.sqrt(np.square(centred).mean(axis=0))
    return centred / np.where(np.ptp(centred, axis=0) > 0, std, np.inf)


def standardised_ranks(numbers: Array) -> Array:
    """Rank each column. A missing value takes the middle rank."""
    # Where all values differ, their order tells the ranks, and three times sooner.
    order = np.argsort(numbers, axis=0)
    rising = np.take_along_axis(numbers, order, axis=0)
    has_ties = ~(rising[1:] > rising[:-1]).all(axis=0)  # or a NaN
    ranks = np.empty_like(numbers, dtype=float)
    np.put_along_axis(ranks, order, _standardised(np.arange(len(numbers))[:, None]), axis=0)
    if has_ties.any():
        tied = rankdata(numbers[:, has_ties], axis=0, nan_policy="omit")
        ranks[:, has_ties] = _standardised(tied)
    return ranks


def column_ranks(table: Table) -> Array:
    """Return standardised ranks, which are 0 in a column that is constant or holds labels."""
    ranks = np.zeros((table.n_rows, table.n_columns), order="F")
    native = table.native
    if type(native) is np.ndarray and native.shape == ranks.shape and native.dtype.kind in "fiub":
        ranks[:] = native
    else:
        for j in range(table.n_columns):
            if (numbers := column_numbers(table, j)) is not None:
                ranks[:, j] = numbers.reshape(table.n_rows, -1).mean(axis=1)
    for part in slices(table.n_columns, max(1, _RANKED_AT_ONCE // table.n_rows)):
        ranks[:, part] = standardised_ranks(ranks[:, part])
    return ranks


def rank_correlations(table: Table) -> Array:
    """Return Spearman's correlations. A column that is constant or holds labels has none."""
    ranks = column_ranks(table)
    return np.clip(ranks.T @ ranks / table.n_rows, -1, 1)


class Encoding:
    """Numbers standardised, missing values flagged, and the commonest labels one-hot encoded."""

    def __init__(self, table: Table) -> None:
        if table.is_sparse:
            self._matrix = table.numeric()
            self._sources = np.arange(table.n_columns)
            return
        blocks = [self._encode(table, j) for j in range(table.n_columns)]
        self._matrix = np.hstack(blocks)
        self._sources = np.repeat(np.arange(len(blocks)), [block.shape[1] for block in blocks])

    @staticmethod
    def _encode(table: Table, j: int) -> Array:
        numbers = column_numbers(table, j)
        if numbers is None:
            codes = table.codes(np.array([j]))
            first_rows = np.unique(codes, return_index=True)[1]  # the same in any container
            commonest = np.lexsort([first_rows, -np.bincount(codes)])[:_MOST_LEVELS]
            return (codes[:, None] == commonest).astype(float)
        numbers = numbers.reshape(table.n_rows, -1)
        missing = ~np.isfinite(numbers)
        return np.hstack([_standardised(numbers), missing[:, missing.any(axis=0)]])

    def separate(self, columns: Array) -> tuple[Array, Any]:
        """Return what stands for these columns, as an array, and what stands for the others."""
        inside = np.isin(self._sources, columns)
        own = self._matrix[:, np.flatnonzero(inside)]
        others = self._matrix[:, np.flatnonzero(~inside)]
        return own if isinstance(own, np.ndarray) else own.toarray(), others


class Associations:
    """Values from 0 to 1 for pairs of columns. They come a few columns at a time, to save memory.

    Two numbers get the size of their Spearman correlation. Labels get 0, unless ``categories``.
    """

    def __init__(self, table: Table, *, categories: bool = True) -> None:
        self._n_rows = table.n_rows
        self._of_categories: dict[int, Array] = {}
        if table.is_sparse:
            self._ranks, self._means = _sparse_ranks(table.numeric())
            return
        self._ranks = column_ranks(table)
        if categories:
            self._of_categories = _compare_categories(table, self._ranks)

    def of(self, columns: Array, others: Array) -> Array:
        """Return columns × others. A column's value with itself has no meaning."""
        found = (self._ranks[:, columns].T / self._n_rows) @ self._ranks[:, others]
        if sparse.issparse(found):
            found = found.toarray() - np.outer(self._means[columns], self._means[others])
        for j, values in self._of_categories.items():
            found[:, others == j] = values[columns, None]
            found[columns == j] = values[others]
        np.abs(found, out=found)
        return np.minimum(found, 1, out=found)


def _sparse_ranks(matrix: Any) -> tuple[sparse.csc_array, Array]:
    """Return ranks of variance 1, and their means. They are as sparse as X, since 0 has rank 0."""
    ranks = sparse.csc_array(matrix, dtype=float, copy=True)
    ranks.eliminate_zeros()
    n_rows, n_columns = ranks.shape
    values = ranks.data
    n_stored = np.diff(ranks.indptr)
    column = np.repeat(np.arange(n_columns), n_stored)

    def count(entries: Array) -> Array:
        return np.bincount(column[entries], minlength=n_columns)[column]

    # One call ranks all columns, if the keys of each lie above those of the one before.
    keys = column * np.int64(len(values)) + np.unique(values, return_inverse=True)[1]
    n_zeros = n_rows - n_stored[column]
    found = rankdata(keys) - ranks.indptr[column] + n_zeros * (values > 0)
    is_missing = np.isnan(values)
    found = np.where(is_missing, (n_rows - count(is_missing) + 1) / 2, found)
    found -= count(values < 0) + (n_zeros + 1) / 2

    means = np.bincount(column, found, n_columns) / n_rows
    squares = np.bincount(column, np.square(found - means[column]), n_columns)
    std = np.sqrt((squares + (n_rows - n_stored) * means**2) / n_rows)
    std[std == 0] = np.inf
    ranks.data = found / std[column]
    return ranks, means / std


def _compare_categories(table: Table, ranks: Array) -> dict[int, Array]:
    """Give each column of labels its association with every column."""
    categories = {}
    for j in np.flatnonzero(~ranks.any(axis=0)).tolist():
        codes = table.codes(np.array([j]))
        # A column with under two rows for each level is an identifier, and is left out.
        if 1 < codes.max() + 1 <= table.n_rows / 2 and column_numbers(table, j) is None:
            categories[j] = _indicators(codes)
    if not categories:
        return {}
    found = np.array([_correlation_ratios(levels, ranks) for levels in categories.values()])
    found[:, list(categories)] = _cramers_v(list(categories.values()))
    return dict(zip(categories, found, strict=True))


def _indicators(codes: Array) -> sparse.csr_array:
    """Return levels × rows, which mark the rows of each level and have unit length."""
    return sparse.csr_array((np.bincount(codes)[codes] ** -0.5, (codes, np.arange(len(codes)))))


def _correlation_ratios(levels: sparse.csr_array, ranks: Array) -> Array:
    """Return the root of the R² of each column of ranks on a category, adjusted for its levels."""
    n_levels, n_rows = levels.shape
    explained = np.square(levels @ ranks).sum(axis=0) / n_rows
    return np.sqrt(np.maximum(1 - (1 - explained) * (n_rows - 1) / (n_rows - n_levels), 0))


def _cramers_v(categories: list[sparse.csr_array]) -> Array:
    """Return Cramér's V of each pair, with Bergsma's correction for bias."""
    sizes = np.array([levels.shape[0] for levels in categories])
    n_rows = categories[0].shape[1]
    everything = sparse.vstack(categories).T.tocsr()
    owners = np.repeat(range(len(sizes)), sizes)
    crossed = (levels @ everything for levels in categories)
    phi2 = np.array([np.bincount(owners[table.indices], table.data**2) - 1 for table in crossed])
    phi2 = np.maximum(phi2 - np.outer(sizes - 1, sizes - 1) / (n_rows - 1), 0)
    most = sizes - 1 - (sizes - 1) ** 2 / (n_rows - 1)
    return np.sqrt(phi2 / np.minimum.outer(most, most))
