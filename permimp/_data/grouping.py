"""Finding the columns that belong together: by their association, or by their names."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import special
from scipy.cluster.hierarchy import fcluster, linkage

from permimp._data.association import Associations
from permimp._data.dataset import Dataset, as_table
from permimp._data.groups import Groups
from permimp._data.table import Table
from permimp._utils.arrays import Array, slices
from permimp._utils.checks import check_choice, check_share

ROUNDING = 1e-12  # so that an association of exactly the threshold counts
NEAR_COPY = 0.9  # an association that counts however few the rows are

_PAIRS_AT_ONCE = 2**20
_ENOUGH_ROWS = 2000  # they give an association to within about 0.04
_MOST_COLUMNS = 5000  # in one search for clusters, whose time and memory grow with its square
_TIGHT = 0.7  # a looser cluster must stand apart from its surroundings
_CONTRAST = 1.8  # its mean association, over that at which it joins the next cluster
_GROWTH = 1.15  # so that a few stray columns do not count as the next cluster
_CHANCE = 0.05  # that a given column seems to go with any of the others, if it goes with none


def association_tree(
    table: Table, groups: Sequence[Array] | None = None, *, categories: bool = True
) -> Array:
    """Return SciPy's average linkage on one minus the association of the columns.

    With ``groups``, these are the leaves, and two are as close as their closest columns.
    """
    n_leaves = table.n_columns if groups is None else len(groups)
    if n_leaves == 1:
        return np.zeros((0, 4))
    return linkage(_distances(Associations(table, categories=categories), table, groups), "average")


def _distances(associations: Associations, table: Table, groups: Sequence[Array] | None) -> Array:
    """Fill in SciPy's condensed form directly, since the square would take twice the memory."""
    leaves = list(np.arange(table.n_columns)[:, None]) if groups is None else groups
    columns = np.concatenate(leaves)
    starts = np.cumsum([0, *map(len, leaves)])
    distances = np.empty(len(leaves) * (len(leaves) - 1) // 2)
    filled = 0
    for part in slices(len(leaves), max(1, _PAIRS_AT_ONCE // len(columns))):
        first = starts[part.start]
        closeness = associations.of(columns[first : starts[part.stop]], columns[first:])
        if len(columns) > len(leaves):
            closeness = np.maximum.reduceat(closeness, starts[part.start : -1] - first, axis=1)
            closeness = np.maximum.reduceat(closeness, starts[part] - first, axis=0)
        for leaf, row in enumerate(closeness):
            later = row[leaf + 1 :]
            distances[filled : filled + len(later)] = 1 - later
            filled += len(later)
    return distances


def cut_tree(tree: Array, threshold: float) -> list[list[int]]:
    """Return the leaves of each cluster at this association, in the order of their first leaves."""
    labels = fcluster(tree, 1 - threshold + ROUNDING, "distance") if len(tree) else [0]
    clusters: dict[int, list[int]] = {}
    for leaf, label in enumerate(labels):
        clusters.setdefault(label, []).append(leaf)
    return list(clusters.values())


def find_clusters(
    table: Table, groups: Groups, *, least: float = 0.5, n_labels: int | None = None
) -> list[list[str]]:
    """Gather the groups whose association is beyond chance, and at least ``least``.

    A loose cluster must also stand apart from the others. Every name is in one cluster, perhaps
    alone. ``n_labels`` counts the independent units, if rows are not such. To keep this cheap, a
    long table is judged by a fixed sample of its rows, and a very wide one is searched in
    stretches of columns.
    """
    if table.n_rows > _ENOUGH_ROWS and len(groups) > 1:
        rows = np.random.default_rng(0).choice(table.n_rows, _ENOUGH_ROWS, replace=False)
        table = table.take(np.sort(rows))
    chance = _chance_association(min(n_labels or table.n_rows, table.n_rows), table.n_columns)
    clusters = []
    for part in slices(len(groups), _MOST_COLUMNS):
        names = list(groups)[part]
        leaves = [groups[name] for name in names]
        stretch = table
        if len(names) < len(groups):
            columns = np.unique(np.concatenate(leaves))
            stretch = as_table(table.select(columns))
            leaves = [columns.searchsorted(leaf) for leaf in leaves]
        tree = association_tree(stretch, leaves)
        tree[:, 2] = ~_is_in_cluster(tree, chance, least)  # a height of 1 parts the two sides
        clusters += [[names[k] for k in cluster] for cluster in cut_tree(tree, 0.5)]
    return clusters


def _chance_association(n_rows: int, n_columns: int) -> float:
    """Return the association that a column seldom has with any of so many unrelated ones."""
    dof = max(n_rows - 2, 1)
    t = -special.stdtrit(dof, _CHANCE / 2 / n_columns)
    return min(float(t / np.sqrt(dof + t**2)), NEAR_COPY)


def _is_in_cluster(tree: Array, chance: float, least: float) -> Array:
    """Mark the joins that make a cluster, or lie within one."""
    n_leaves = len(tree) + 1
    sides = tree[:, :2].astype(int)
    joins = 1 - tree[:, 2] + ROUNDING
    counts = np.append(np.ones(n_leaves), tree[:, 3])
    sums = [1.0] * n_leaves  # of the associations within each node, with those on the diagonal
    across = 2 * counts[sides].prod(axis=1) * joins
    for (left, right), added in zip(sides.tolist(), across.tolist(), strict=True):
        sums.append(sums[left] + sums[right] + added)

    # A join is a mean over pairs, so chance moves it only as far as the means of its two sides.
    variances = np.array(sums) / counts**2
    is_beyond_chance = joins >= np.maximum(least, chance * np.sqrt(variances[sides].prod(axis=1)))

    # Where all columns go together somewhat, any loose cut is arbitrary, and mixes good and bad.
    within = (sums - counts)[n_leaves:] / (counts * (counts - 1))[n_leaves:]
    is_distinct = (joins >= _TIGHT) | (within >= _CONTRAST * _next_joins(tree))

    is_inside = np.append(np.zeros(n_leaves, dtype=bool), is_beyond_chance & is_distinct)
    for node in reversed(range(len(tree))):
        if is_inside[n_leaves + node]:
            is_inside[sides[node]] = True
    return is_inside[n_leaves:]


def _next_joins(tree: Array) -> Array:
    """Return the association at which each node joins more than a few strays, or else 0."""
    n_leaves = len(tree) + 1
    parents = np.full(2 * n_leaves, len(tree))  # as rows of the tree; the root's is past the end
    parents[tree[:, :2].astype(int)] = np.arange(len(tree))[:, None]
    counts = np.append(tree[:, 3], np.inf)
    above = np.arange(len(tree))
    while (is_small := counts[above] < _GROWTH * tree[:, 3]).any():
        above[is_small] = parents[n_leaves + above[is_small]]
    return np.append(1 - tree[:, 2], 0)[above]


def correlated_groups(
    X: Any, threshold: float = 0.7, *, categories: bool = False
) -> list[list[Any]]:
    """Gather the columns that rise and fall together.

    Columns are clustered by average linkage on one minus the absolute Spearman correlation.
    Pass the outcome as ``feature_groups``, or pass this function itself.

    Parameters
    ----------
    X : array, data frame or sparse matrix
        Constant columns stay alone.
    threshold : float, default=0.7
        The least mean correlation at which two clusters join.
    categories : bool, default=False
        Let columns of text or categories join groups too, as a label joins its code. Two of them
        are compared by Cramér's V, and one with a number by the correlation ratio of the number's
        ranks. Both are corrected for the number of levels, and a column with under two rows for
        each level, such as an identifier, joins nothing.

    Returns
    -------
    list of lists
        Every column once: by name for a frame, and else by position.

    Examples
    --------
    >>> from permimp import correlated_groups
    >>> correlated_groups([[1, 9, 2], [2, 1, 4], [3, 8, 5], [4, 5, 9]])
    [[0, 2], [1]]
    """
    check_share("threshold", threshold, ends=True)
    check_choice("categories", categories, (True, False))
    table = Dataset.check(X).table
    columns = range(table.n_columns) if table.labels is None else table.names
    clusters = cut_tree(association_tree(table, categories=categories), threshold)
    return [[columns[j] for j in cluster] for cluster in clusters]


def prefix_groups(X: Any, separator: str = "_") -> dict[str, list[str]]:
    """Gather dummy columns by the part of their name before the last separator.

    Pass the outcome as ``feature_groups``, or pass this function itself.

    Parameters
    ----------
    X : data frame
    separator : str, default="_"

    Returns
    -------
    dict
        From prefix to column names. A column that shares its prefix with none keeps its name.

    Examples
    --------
    >>> import pandas as pd
    >>> from permimp import prefix_groups
    >>> prefix_groups(pd.DataFrame(columns=["body_mass", "sex_f", "sex_m"]))
    {'body_mass': ['body_mass'], 'sex': ['sex_f', 'sex_m']}
    """
    if not isinstance(separator, str) or not separator:
        raise ValueError(f"separator must be a string that is not empty; got {separator!r}.")
    table = as_table(X)
    if table.labels is None:
        raise TypeError(
            f"prefix_groups needs column names, and X is a {type(X).__name__}. Pass a data frame."
        )
    by_prefix: dict[str, list[str]] = {}
    for name in table.names:
        by_prefix.setdefault(name.rpartition(separator)[0] or name, []).append(name)
    groups: dict[str, list[str]] = {}
    for prefix, names in by_prefix.items():
        groups.setdefault(prefix if len(names) > 1 else names[0], []).extend(names)
    return groups


correlated_groups.__module__ = prefix_groups.__module__ = "permimp"
