"""From the ``tree_`` objects of scikit-learn, whichever ensemble holds them, to an ``Ensemble``."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from permimp._algorithms.links import Links
from permimp._algorithms.trees.categories import CategorySplits
from permimp._algorithms.trees.format import Ensemble
from permimp._algorithms.trees.inputs import numbered, tree_values
from permimp._data import Table
from permimp._models.tree_nodes import category_levels, category_splits, nodes_of, sends_left
from permimp._utils.arrays import Array
from permimp._utils.errors import Declined

_Levels = dict[int, list[Any]]  # of each column of X that is taken as categories


def join_trees(
    estimators: Sequence[Any],
    table: Table,
    leaf_values: Callable[[int, Array], Array],
    output_links: Links,
    *,
    forest: Any = None,
    columns: Sequence[Array] | None = None,
    base: Array | None = None,
    first_sum: Array | None = None,
) -> Ensemble:
    """Lay the trees of some estimators end to end.

    Parameters
    ----------
    leaf_values : callable
        From a tree's position, and the positions of its leaves, to leaves × sums.
    forest : estimator, optional
        What encodes the categories for all the trees. By default each tree does so itself.
    columns : list of arrays, optional
        The columns of X that each tree sees, if not all.
    """
    nodes = [nodes_of(estimator.tree_) for estimator in estimators]
    sizes = np.array([*map(len, nodes)])

    def joined(field: str, dtype: Any) -> Array:
        return np.concatenate([own[field] for own in nodes], dtype=dtype, casting="unsafe")

    left = joined("left_child", np.int32)
    leaf = _join_leaves(left < 0, sizes, leaf_values)
    column = joined("feature", np.int32)
    if columns is not None:
        tree_of = np.repeat(np.arange(len(nodes)), sizes)
        column = np.array(columns)[tree_of, column.clip(min=0)]

    levels = [category_levels(each) for each in (estimators if forest is None else [forest])]
    if columns is not None and any(levels):
        pairs = zip(levels, columns, strict=True)
        levels = [_by_column_of_table(own, seen) for own, seen in pairs]
    codes = _common_codes(levels)
    categories = _categories(nodes, column, levels, codes)
    n_category_splits = len(categories.nodes) if categories else 0
    if codes and np.isin(column[left >= 0], [*codes]).sum() > n_category_splits:
        raise Declined("a column is a category for some trees and a number for others")

    read_values = partial(tree_values, dtype=np.float32, levels=codes)
    return Ensemble(
        values=read_values(table),
        read_values=read_values,
        sizes=sizes,
        column=column,
        threshold=joined("threshold", float),
        left=left,
        right=joined("right_child", np.int32),
        missing_left=joined("missing_go_to_left", bool),
        leaf=leaf,
        base=np.zeros(leaf.shape[1]) if base is None else base,
        output_links=output_links,
        first_sum=first_sum,
        categories=categories,
    )


def _join_leaves(is_leaf: Array, sizes: Array, leaf_values: Callable[[int, Array], Array]) -> Array:
    """Fill one array, tree by tree. With many classes, a second copy would be large."""
    joined = np.empty(0)
    n_filled = 0
    for position, own in enumerate(np.split(is_leaf, np.cumsum(sizes)[:-1])):
        values = leaf_values(position, np.flatnonzero(own))
        if position == 0:
            joined = np.empty((np.count_nonzero(is_leaf), values.shape[1]))
        joined[n_filled : n_filled + len(values)] = values
        n_filled += len(values)
    return joined


def _by_column_of_table(levels: _Levels, seen: Array) -> _Levels:
    return {int(seen[j]): own for j, own in levels.items()}


def _common_codes(levels: list[_Levels]) -> dict[int, dict[Any, int]]:
    """Number all the levels that any tree knows, column by column."""
    known: dict[int, dict[Any, None]] = {}
    for own in levels:
        for j, column_levels in own.items():
            known.setdefault(j, {}).update(dict.fromkeys(column_levels))
    return {j: numbered(column_levels) for j, column_levels in known.items()}


def _categories(
    nodes: list[Array], column: Array, levels: list[_Levels], codes: dict[int, dict[Any, int]]
) -> CategorySplits | None:
    """``levels`` has one entry for each tree, or one for all. ``codes`` are the common ones."""
    found = [category_splits(own) for own in nodes]
    counts = [*map(len, found)]
    if not sum(counts):
        return None
    splits = np.concatenate([own[at] for own, at in zip(nodes, found, strict=True)])
    tree_of = np.repeat(np.arange(len(nodes)), counts)
    roots = np.cumsum([0, *map(len, nodes)])
    positions = roots[tree_of] + np.concatenate(found)
    split_column = column[positions]

    # Trees that met other levels in training have other codes. An unknown level is missing.
    own_codes = {}
    for j, code_of in codes.items() if len(levels) > 1 else ():
        own_codes[j] = np.full((len(levels), len(code_of)), -1)
        for tree, own in enumerate(levels):
            common = [code_of[level] for level in own.get(j, ())]
            own_codes[j][tree, common] = np.arange(len(common))

    def goes_left(some: Array, given: Array) -> Array:
        if own_codes:
            given = own_codes[split_column[some[0]]][np.ix_(tree_of[some], given)]
        return sends_left(splits[some], given)

    return CategorySplits(positions, goes_left)
