"""The cells within which conditional out-of-bag importance shuffles a group.

They are the grid that one tree's splits make on the columns that are associated with the group.
"""

import numpy as np
from scipy import stats

from permimp._data import Table, as_table, combine_codes, factorize, rank_correlations
from permimp._data.encoding import column_ranks
from permimp._models.bagging import Bag, Member
from permimp._models.tree_nodes import category_splits, nodes_of, sends_left, tree_input
from permimp._utils.arrays import Array
from permimp._utils.errors import Declined


def associated_columns(bag: Bag, member: Member, level: float) -> Array:
    """Mark the pairs of the ensemble's input columns whose test has 1 - p > level."""
    if bag.mixing or not hasattr(member.estimator, "tree_"):
        raise ValueError(
            f"conditional={level} needs members that are trees, with no Pipeline step before them "
            "that mixes columns. Use permutation_importance with samplers.Conditional()."
        )
    try:
        category_splits(nodes_of(member.estimator.tree_))
    except Declined as reason:
        raise ValueError(f"conditional={level} cannot read these trees: {reason}.") from None
    dof = bag.table.n_rows - 2
    t = stats.t.ppf((1 + level) / 2, dof)
    associated = np.abs(rank_correlations(bag.table)) > t / np.sqrt(dof + t**2)
    categories = bag.category_columns()
    if len(categories):
        found = 1 - _category_p_values(bag.table, categories) > level
        associated[categories] = found
        associated[:, categories] = found.T
    return associated


def _category_p_values(table: Table, categories: Array) -> Array:
    """Test some columns, whose levels have no order, against all the columns.

    Against numbers this is the test of Kruskal and Wallis, and against categories Pearson's.
    """
    ranks = column_ranks(table)
    codes = {j: table.codes(np.array([j])) for j in categories}
    p_values = np.ones((len(categories), table.n_columns))
    for found, own in zip(p_values, codes.values(), strict=True):
        counts = np.bincount(own)
        if len(counts) == 1:
            continue
        totals = np.array([np.bincount(own, weights=column) for column in ranks.T])
        explained = (totals**2 / counts).sum(axis=1) / table.n_rows
        found[:] = stats.chi2.sf((table.n_rows - 1) * explained, len(counts) - 1)
        for j, other in codes.items():
            found[j] = _pearson_p_value(own, other)
    return p_values


def _pearson_p_value(first: Array, second: Array) -> float:
    """Each row adds its cell's share, so no table of all pairs of levels is needed."""
    dof = int(first.max()) * int(second.max())
    if not dof:
        return 1.0
    cell = combine_codes([first, second], len(first))
    margins = np.bincount(first)[first] * np.bincount(second)[second]
    statistic = len(first) * (np.sum(np.bincount(cell)[cell] / margins) - 1)
    return float(stats.chi2.sf(statistic, dof))


def grid_cells(member: Member, table: Table, groups: list[Array], associated: Array) -> Array:
    """Number the cells of the member's rows in ``table``, as groups × rows."""
    nodes = nodes_of(member.estimator.tree_)
    values = as_table(tree_input(member.estimator, table.native))
    splits = nodes[nodes["left_child"] >= 0]
    parts = {
        j: _parts(splits[splits["feature"] == j], values.column(j))
        for j in np.unique(splits["feature"]).tolist()
    }
    associated = associated[np.ix_(member.features, member.features)]
    grids = []
    for group in groups:
        given = [j for j in parts if j not in group and associated[j, group].any()]
        grids.append(combine_codes((parts[j] for j in given), table.n_rows))
    return np.array(grids)


def _parts(splits: Array, values: Array) -> Array:
    """Give one number to the values of a column that none of its splits tells apart."""
    if not len(category_splits(splits)):
        return factorize(np.sort(splits["threshold"]).searchsorted(values))
    codes, code_of_row = np.unique(np.nan_to_num(values, nan=-1).astype(int), return_inverse=True)
    return factorize(sends_left(splits, codes).T)[code_of_row]
