"""How closely any two columns go together, whether they hold numbers or categories."""

import numpy as np
from scipy import sparse

from permimp._data.encoding import column_numbers, column_ranks, standardised_ranks
from permimp._data.table import Table
from permimp._utils.arrays import Array

MOST_COLUMNS = 2000  # time and memory grow with its square


def associations(table: Table) -> Array:
    """Return columns × columns values from 0 to 1. The diagonal has no meaning."""
    if table.is_sparse:
        return np.abs(_sparse_correlations(table)).clip(0, 1)
    n_rows = table.n_rows
    ranks = column_ranks(table)
    categories = {}
    for j in np.flatnonzero(~ranks.any(axis=0)).tolist():
        codes = table.codes(np.array([j]))
        # A column with under two rows for each level is an identifier, and is left out.
        if 1 < codes.max() + 1 <= n_rows / 2 and column_numbers(table, j) is None:
            categories[j] = _indicators(codes)
    found = np.abs(ranks.T @ ranks) / n_rows
    for j, levels in categories.items():
        found[j] = found[:, j] = _correlation_ratios(levels, ranks)
    if categories:
        found[np.ix_([*categories], [*categories])] = _cramers_v([*categories.values()])
    return found.clip(0, 1)


def _sparse_correlations(table: Table) -> Array:
    """Subtract the rank of 0 from the ranks, which leaves them as sparse as X."""
    columns = []
    for j in range(table.n_columns):
        values = table.column(j).astype(float)
        ranks = standardised_ranks(values)
        columns.append(sparse.csr_array((ranks - ranks[np.argmax(values == 0)])[None]))
    shifted = sparse.vstack(columns)
    means = np.ravel(shifted.mean(axis=1))
    return (shifted @ shifted.T).toarray() / table.n_rows - np.outer(means, means)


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
