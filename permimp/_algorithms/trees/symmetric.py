"""The compiled walks over symmetric trees, in which all the nodes of a level make the same test.

Each test gives one bit of the leaf's number, so there is no path to follow. A shuffle flips the
bits of its own group's tests and leaves the others. All loops run along the rows, and vectorise.
"""

from typing import NamedTuple

import numpy as np

from permimp._algorithms.trees.compiled import Walker
from permimp._algorithms.trees.format import LEAF, Packed
from permimp._utils.arrays import Array
from permimp._utils.compiler import compiled
from permimp._utils.memory import Share, items_per_chunk

BLOCK = 256  # rows; the sums and the donors of one group then stay in the nearest cache


class Levels(NamedTuple):
    """The tests of all trees, in the order of the trees. A row that goes right has the bit set."""

    tree: Array
    column: Array
    threshold: Array
    bit: Array
    first_leaf: Array  # of each tree, among the ``leaves``
    leaves: Array  # sums × leaves


class Schedule(NamedTuple):
    """The tests and the columns, in the order of their groups."""

    owner: Array  # each column's group
    tests: Array
    test_edges: Array  # of the runs of tests that have one group and one tree
    columns: Array
    column_edges: Array  # of the groups
    place: Array  # of each column among those of its group


class SymmetricWalker(Walker):
    def __init__(self, trees: Packed) -> None:
        super().__init__(trees)
        self._levels = _levels(trees)

    def add_own_leaves(self, values: Array, sums: Array, span: slice) -> None:
        add_own_leaves(values, self._levels, sums, span.start, span.stop)

    def sweep(self, owner: Array, rows: Array, donors: Array, raw: Array, sums: Array) -> None:
        values, schedule = self.trees.values, _schedule(self._levels, owner, sums.shape[1])
        n_places = schedule.place.max() + 1
        block = min(BLOCK, items_per_chunk(4 * n_places * donors.shape[1], Share.BLOCK))
        given = np.empty((n_places, donors.shape[1], block), np.float32)
        sums[:] = raw[:, None, None]
        sweep(values, values.take(rows, axis=1), self._levels, schedule, donors, given, sums)


def _schedule(levels: Levels, owner: Array, n_groups: int) -> Schedule:
    group = owner[levels.column].astype(np.int64)
    tests = np.argsort(group, kind="stable")[: np.sum(group < n_groups)]
    runs = group[tests] << 32 | levels.tree[tests]
    columns = np.unique(levels.column[tests])
    columns = columns[np.argsort(owner[columns], kind="stable")]
    column_edges = owner[columns].searchsorted(np.arange(n_groups + 1))
    place = np.zeros(len(owner), dtype=np.intp)
    place[columns] = np.arange(len(columns)) - column_edges[owner[columns]]
    test_edges = np.flatnonzero(np.diff(runs, prepend=-1, append=-1))
    return Schedule(owner, tests, test_edges, columns, column_edges, place)


def _levels(trees: Packed) -> Levels:
    """Read the tests off the leftmost path of each tree."""
    splits, path = trees.splits.reshape(-1, 4), [trees.roots]
    while (inner := path[-1] < LEAF).any():
        path.append(path[-1].copy())
        path[-1][inner] = splits[path[-1][inner] // 4, 2]
    links = np.column_stack(path)
    tree, level = np.nonzero(links < LEAF)
    tests = splits[links[tree, level] // 4]
    return Levels(
        tree.astype(np.uint32),
        tests[:, 0].copy(),
        tests[:, 1].copy().view(np.float32),
        (1 << (np.bincount(tree)[tree] - 1 - level)).astype(np.uint32),
        ((path[-1] - LEAF) // trees.leaf_width).astype(np.uint32),
        trees.leaves.reshape(-1, trees.leaf_width).T.copy(),
    )


@compiled(_nrt=False)
def _find_leaves(values: Array, levels: Levels, start: int, size: int, own: Array) -> None:
    """Fill ``own``, which is trees × rows, for the rows from ``start``."""
    for tree in range(len(own)):
        own[tree, :size] = levels.first_leaf[tree]
    for k in range(len(levels.tree)):
        leaf, x = own[levels.tree[k]], values[levels.column[k], start : start + size]
        threshold, bit = levels.threshold[k], levels.bit[k]
        for i in range(size):
            leaf[i] += np.uint32(0) if x[i] <= threshold else bit


@compiled()
def add_own_leaves(values: Array, levels: Levels, sums: Array, first: int, stop: int) -> None:
    """Add the leaves of the rows from ``first`` to ``stop`` to ``sums``, which is sums × rows."""
    own = np.empty((len(levels.first_leaf), BLOCK), np.uint32)
    for start in range(first, stop, BLOCK):
        size = min(BLOCK, stop - start)
        _find_leaves(values, levels, start, size, own)
        for s in range(len(sums)):
            total, leaves = sums[s, start : start + size], levels.leaves[s]
            for tree in range(len(own)):
                for i in range(size):
                    total[i] += leaves[own[tree, i]]


@compiled()
def sweep(
    values: Array,
    own_values: Array,
    levels: Levels,
    schedule: Schedule,
    donors: Array,
    given: Array,
    sums: Array,
) -> None:
    """Add each donor's change to ``sums``. ``given`` is room for one group's donors' values."""
    owner, order, edges, columns, column_edges, place = schedule
    n_repeats, block = given.shape[1:]
    own = np.empty((len(levels.first_leaf), block), np.uint32)
    numbers, changes = np.empty((2, block), np.uint32), np.empty((2, block))
    for start in range(0, sums.shape[3], block):
        size, loaded = min(block, sums.shape[3] - start), -1
        _find_leaves(own_values, levels, start, size, own)
        for run in range(len(edges) - 1):
            tests = order[edges[run] : edges[run + 1]]
            group = owner[levels.column[tests[0]]]
            if group != loaded:
                loaded, drawn = group, donors[group if len(donors) > 1 else 0]
                for j in columns[column_edges[group] : column_edges[group + 1]]:
                    for r in range(n_repeats):
                        source, target, at = values[j], given[place[j], r], drawn[r, start:]
                        for i in range(size):
                            target[i] = source[np.uint32(at[i])]
            leaf = own[levels.tree[tests[0]], :size]
            _flip(levels, tests, leaf, given, place, numbers, changes, sums, group, start)


@compiled(_nrt=False)
def _flip(
    levels: Levels,
    tests: Array,
    own: Array,
    given: Array,
    place: Array,
    numbers: Array,
    changes: Array,
    sums: Array,
    group: int,
    start: int,
) -> None:
    """Add the changes of one tree, in which one group has these tests."""
    first, kept = levels.first_leaf[levels.tree[tests[0]]], np.uint32(2**32 - 1)
    for k in tests:
        kept ^= levels.bit[k]
    lowest, new, left, right = numbers[0], numbers[1], changes[0], changes[1]
    for i in range(len(own)):
        lowest[i] = first + (own[i] - first & kept)
    for s in range(len(sums)):
        leaves = levels.leaves[s]
        if len(tests) == 1:  # there are only two leaves to choose from
            k = tests[0]
            threshold, bit = levels.threshold[k], levels.bit[k]
            for i in range(len(own)):
                step = leaves[lowest[i] + bit] - leaves[lowest[i]]
                right[i] = step if own[i] == lowest[i] else 0.0
                left[i] = right[i] - step
            for r in range(given.shape[1]):
                x, total = given[place[levels.column[k]], r], sums[s, group, r, start:]
                for i in range(len(own)):
                    low, high = left[i], right[i]
                    total[i] += low if x[i] <= threshold else high
            continue
        for i in range(len(own)):
            left[i] = leaves[own[i]]
        for r in range(given.shape[1]):
            for i in range(len(own)):
                new[i] = lowest[i]
            for k in tests:
                x = given[place[levels.column[k]], r]
                threshold, bit = levels.threshold[k], levels.bit[k]
                for i in range(len(own)):
                    new[i] += np.uint32(0) if x[i] <= threshold else bit
            total = sums[s, group, r, start:]
            for i in range(len(own)):
                total[i] += leaves[new[i]] - left[i]
