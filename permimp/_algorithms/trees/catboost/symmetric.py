"""The compiled walks over symmetric trees, in which all the nodes of a level make the same test.

Each test gives one bit of the leaf's number, so there is no path to follow. Say that a tree tests
age > 30, income > 5 and age > 60, and a row gets the bits 1, 1, 0. A shuffle of the income can
only lead it to leaf 100 or 110. So the bits of the other tests are found once for each row, and
only those of the shuffled group are found for each donor.

All inner loops run along the rows and have no branches, so the compiler vectorises them.
"""

from typing import NamedTuple

import numpy as np

from permimp._algorithms.trees.compiled import Walker
from permimp._algorithms.trees.format import COLUMN, LEAF, LEFT, SPLIT_WORDS, THRESHOLD, Packed
from permimp._utils.arrays import Array
from permimp._utils.compiler import compiled
from permimp._utils.memory import Share, items_per_chunk

BLOCK = 256  # rows; the sums and the donors of one group then stay in the nearest cache
_NO_BIT = np.uint32(0)


class Tests(NamedTuple):
    """The tests of all trees, tree by tree. A row that goes right has the test's bit set."""

    tree: Array
    column: Array
    threshold: Array
    bit: Array
    edges: Array  # the tests of tree t lie from edges[t] to edges[t + 1]
    first_leaf: Array  # of each tree, among the ``leaves``
    leaves: Array  # sums × leaves


class ByGroup(NamedTuple):
    """Items in the order of their groups. Those of group g lie from edges[g] to edges[g + 1]."""

    items: Array
    edges: Array


class Room(NamedTuple):
    """Working space for one block of rows and one group."""

    own_leaf: Array  # trees × rows
    is_found: Array  # whether each tree's own leaves are filled in yet
    place: Array  # of each column in ``given``
    given: Array  # the group's columns × repeats × rows: the donors' values
    common: Array  # sums × rows: the part of a new sum that is the same in all repeats
    varying: Array  # sums × repeats × rows: the rest of it
    kept_bits: Array  # for each row, its leaf in one tree without the bits of the group
    new_leaf: Array
    step: Array


class SymmetricWalker(Walker):
    def __init__(self, trees: Packed) -> None:
        super().__init__(trees)
        self._tests = _read_tests(trees)
        self._tested_columns = np.unique(self._tests.column)

    def _add_own_leaves(self, values: Array, sums: Array) -> None:
        add_own_leaves(values, self._tests, sums)

    def sweep(self, owner: Array, rows: Array, donors: Array, raw: Array, sums: Array) -> None:
        n_sums, n_groups, n_repeats, _ = sums.shape
        values = self.trees.values
        tests = _by_group(owner[self._tests.column], n_groups)
        order, edges = _by_group(owner[self._tested_columns], n_groups)
        columns = ByGroup(self._tested_columns[order], edges)
        n_places = np.diff(edges).max()
        n_trees = len(self._tests.first_leaf)
        row_bytes = 4 * n_trees + 4 * n_places * n_repeats + 8 * n_sums * (n_repeats + 1)
        block = min(BLOCK, items_per_chunk(row_bytes, Share.BLOCK))
        room = Room(
            own_leaf=np.empty((n_trees, block), np.uint32),
            is_found=np.empty(n_trees, bool),
            place=np.empty(len(owner), np.intp),
            given=np.empty((n_places, n_repeats, block), np.float32),
            common=np.empty((n_sums, block)),
            varying=np.empty((n_sums, n_repeats, block)),
            kept_bits=np.empty(block, np.uint32),
            new_leaf=np.empty(block, np.uint32),
            step=np.empty(block),
        )
        if (np.diff(rows) == 1).all():  # the usual case, which needs no copy
            own_values = values
            first_row = int(rows[0])
        else:
            own_values = values.take(rows, axis=1)
            first_row = 0
        sweep(values, own_values, first_row, self._tests, tests, columns, donors, room, raw, sums)


def _by_group(group: Array, n_groups: int) -> ByGroup:
    """Sort positions by their group. NumPy sorts small types the fastest."""
    order = np.argsort(group.astype(np.min_scalar_type(n_groups)), kind="stable")
    return ByGroup(order, group[order].searchsorted(np.arange(n_groups + 1, dtype=group.dtype)))


def _read_tests(trees: Packed) -> Tests:
    """Read the tests off the leftmost path of each tree."""
    splits = trees.splits.reshape(-1, SPLIT_WORDS)
    path = [trees.roots]
    while (is_split := path[-1] < LEAF).any():
        below = path[-1].copy()
        below[is_split] = splits[below[is_split] // SPLIT_WORDS, LEFT]
        path.append(below)
    links = np.column_stack(path)  # trees × levels
    tree, level = np.nonzero(links < LEAF)
    split = links[tree, level] // SPLIT_WORDS
    depths = np.bincount(tree, minlength=len(links))
    return Tests(
        tree=tree.astype(np.uint32),
        column=splits[split, COLUMN],
        threshold=splits[split, THRESHOLD].view(np.float32),
        bit=(1 << (depths[tree] - 1 - level)).astype(np.uint32),
        edges=np.append(0, np.cumsum(depths)),
        first_leaf=((path[-1] - LEAF) // trees.leaf_width).astype(np.uint32),
        leaves=trees.leaves.reshape(-1, trees.leaf_width).T.copy(),
    )


@compiled(inline="always")
def _add_bit(tests: Tests, test: int, x: Array, before: Array, after: Array) -> None:
    threshold = tests.threshold[test]
    bit = tests.bit[test]
    for i in range(len(after)):
        after[i] = before[i] | (_NO_BIT if x[i] <= threshold else bit)


@compiled(_nrt=False)
def _find_leaves(values: Array, start: int, tests: Tests, tree: int, leaf: Array) -> None:
    """Fill ``leaf`` with the number of each row's leaf in one tree, for the rows from ``start``."""
    for i in range(len(leaf)):
        leaf[i] = 0
    for test in range(tests.edges[tree], tests.edges[tree + 1]):
        _add_bit(tests, test, values[tests.column[test], start:], leaf, leaf)


@compiled()
def add_own_leaves(values: Array, tests: Tests, sums: Array) -> None:
    n_rows = sums.shape[1]
    leaf = np.empty(BLOCK, np.uint32)
    for start in range(0, n_rows, BLOCK):
        size = min(BLOCK, n_rows - start)
        for tree in range(len(tests.first_leaf)):
            _find_leaves(values, start, tests, tree, leaf[:size])
            for s in range(len(sums)):
                total = sums[s, start:]
                amounts = tests.leaves[s, tests.first_leaf[tree] :]
                for i in range(size):
                    total[i] += amounts[leaf[i]]


@compiled(_nrt=False)  # it allocates nothing, and counting references would slow it down
def sweep(
    values: Array,
    own_values: Array,
    first_row: int,
    tests: Tests,
    tests_by_group: ByGroup,
    columns_by_group: ByGroup,
    donors: Array,
    room: Room,
    raw: Array,
    sums: Array,
) -> None:
    """See ``Walker.sweep``. The rows' own values are those in ``own_values`` from ``first_row``."""
    _, n_groups, _, n_rows = sums.shape
    block = len(room.step)
    for start in range(0, n_rows, block):
        size = min(block, n_rows - start)
        room.is_found[:] = False
        for group in range(n_groups):
            drawn = donors[group if len(donors) > 1 else 0]
            _start_group(values, _items(columns_by_group, group), drawn, raw, start, size, room)
            pending = _items(tests_by_group, group)
            while len(pending):
                tree = tests.tree[pending[0]]
                count = 1  # of the group's tests in this tree
                while count < len(pending) and tests.tree[pending[count]] == tree:
                    count += 1
                own = room.own_leaf[tree, :size]
                if not room.is_found[tree]:
                    _find_leaves(own_values, first_row + start, tests, tree, own)
                    room.is_found[tree] = True
                if count == 1:
                    _repeat_one_test(tests, pending[0], own, room)
                else:
                    _repeat_tests(tests, pending[:count], own, room)
                pending = pending[count:]
            _finish_group(room, sums, group, start, size)


@compiled(inline="always")
def _items(by_group: ByGroup, group: int) -> Array:
    return by_group.items[by_group.edges[group] : by_group.edges[group + 1]]


@compiled(_nrt=False)
def _start_group(
    values: Array, columns: Array, donors: Array, raw: Array, start: int, size: int, room: Room
) -> None:
    """Fetch the donors' values, and start from the sums without a shuffle."""
    for place in range(len(columns)):
        room.place[columns[place]] = place
        source = values[columns[place]]
        for repeat in range(len(donors)):
            target = room.given[place, repeat]
            drawn = donors[repeat, start:]
            for i in range(size):
                target[i] = source[np.uint32(drawn[i])]
    for s in range(len(raw)):
        unshuffled = raw[s, start:]
        for i in range(size):
            room.common[s, i] = unshuffled[i]
        for repeat in range(len(donors)):
            for i in range(size):
                room.varying[s, repeat, i] = 0.0


@compiled(_nrt=False)
def _finish_group(room: Room, sums: Array, group: int, start: int, size: int) -> None:
    for s in range(len(sums)):
        for repeat in range(sums.shape[2]):
            total = sums[s, group, repeat, start:]
            for i in range(size):
                total[i] = room.common[s, i] + room.varying[s, repeat, i]


@compiled(_nrt=False)
def _repeat_tests(tests: Tests, repeated: Array, own: Array, room: Room) -> None:
    """For one tree, take each row's ``own`` leaf out of its sums, and put in each repeat's leaf."""
    size = len(own)
    group_bits = _NO_BIT
    for test in repeated:
        group_bits |= tests.bit[test]
    for i in range(size):
        room.kept_bits[i] = own[i] & ~group_bits
    first_leaf = tests.first_leaf[tests.tree[repeated[0]]]
    for s in range(len(room.common)):
        amounts = tests.leaves[s, first_leaf:]
        for i in range(size):
            room.common[s, i] -= amounts[own[i]]
    leaf = room.new_leaf[:size]
    for repeat in range(room.given.shape[1]):
        for k in range(len(repeated)):
            x = room.given[room.place[tests.column[repeated[k]]], repeat]
            if k == 0:
                _add_bit(tests, repeated[k], x, room.kept_bits, leaf)
            else:
                _add_bit(tests, repeated[k], x, leaf, leaf)
        for s in range(len(room.common)):
            amounts = tests.leaves[s, first_leaf:]
            total = room.varying[s, repeat]
            for i in range(size):
                total[i] += amounts[leaf[i]]


@compiled(_nrt=False)
def _repeat_one_test(tests: Tests, test: int, own: Array, room: Room) -> None:
    """Do the same for a tree in which the group has only one test.

    A row can then reach only two leaves. The step from the left one to the right one is fetched
    once, and each repeat adds it or not.
    """
    size = len(own)
    bit = tests.bit[test]
    threshold = tests.threshold[test]
    given = room.given[room.place[tests.column[test]]]
    step = room.step
    for s in range(len(room.common)):
        amounts = tests.leaves[s, tests.first_leaf[tests.tree[test]] :]
        for i in range(size):
            step[i] = amounts[np.uint32(own[i] | bit)] - amounts[np.uint32(own[i] & ~bit)]
        common = room.common[s]
        for i in range(size):
            amount = step[i]
            common[i] -= amount if own[i] & bit else 0.0
        for repeat in range(len(given)):
            x = given[repeat]
            total = room.varying[s, repeat]
            for i in range(size):
                amount = step[i]
                total[i] += 0.0 if x[i] <= threshold else amount
