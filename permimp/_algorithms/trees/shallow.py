"""The compiled walks over small trees, such as those of boosting.

A small tree can make all its tests on a block of 64 rows for less than it costs to walk them. That
fills a table, laid out by ``plan.py``, of where each row's own values lead from each branch. Donors
then jump from one split on their group to the next, and nothing in between is visited.

A set of rows is a 64-bit mask, and a set of donors a 16-bit mask.
"""

from typing import NamedTuple

import numpy as np

from permimp._algorithms.trees.compiled import ONE, WIDE, ZERO, U, Walker, load_block, store_block
from permimp._algorithms.trees.format import SMALL_TREE, Packed
from permimp._algorithms.trees.plan import Plan, make_plan
from permimp._utils.arrays import Array
from permimp._utils.compiler import compiled
from permimp._utils.memory import Share, items_per_chunk
from permimp._utils.vectors import add_to_lanes, choose_bytes, lanes_below, lowest_bit

BLOCK = 64
ROWS = U(BLOCK)


class _Room(NamedTuple):
    """What is known of one tree for one block of rows."""

    x: Array  # columns × rows
    table: Array  # lines × rows
    own: Array  # the amount of each row's own leaf
    left_rows: Array  # for each node, the rows that its test sends left
    own_rows: Array  # for each node, the rows whose own path it is on
    waiting_rows: Array  # for each node, the rows that have donors waiting there
    waiting: Array  # nodes × rows: those donors


def _room(plan: Plan, n_columns: int) -> _Room:
    return _Room(
        np.zeros(n_columns * BLOCK, np.float32),
        np.arange(plan.n_lines).astype(np.uint8).repeat(BLOCK),
        np.zeros(BLOCK),
        np.zeros(SMALL_TREE, U),
        np.zeros(SMALL_TREE, U),
        np.zeros(SMALL_TREE, U),
        np.zeros(SMALL_TREE * BLOCK, np.uint16),
    )


class ShallowWalker(Walker):
    """Leaves to the general walks the tables that are too wide for a block to fit in memory."""

    def __init__(self, trees: Packed) -> None:
        super().__init__(trees)
        self._plain = make_plan(trees, np.zeros(len(trees.values), dtype=np.uint32), 0)
        self._latest = b"", self._plain

    def add_own_leaves(self, values: Array, sums: Array, span: slice) -> None:
        room = _room(self._plain, len(values))
        add_own_leaves(values, self._plain, room, sums, span.start, span.stop)

    def sweep(self, owner: Array, rows: Array, donors: Array, raw: Array, sums: Array) -> None:
        if items_per_chunk(self._row_bytes(sums), Share.BUFFER) < BLOCK:
            super().sweep(owner, rows, donors, raw, sums)
            return
        key, plan = self._latest
        if key != (wanted := np.append(owner, sums.shape[1]).tobytes()):
            plan = make_plan(self.trees, owner, sums.shape[1])
            self._latest = wanted, plan
        room, buffers = _room(plan, len(owner)), self._buffers(sums, BLOCK)
        sweep(self.trees.values, plan, room, owner, rows, donors, *buffers, raw, sums)


@compiled()
def add_own_leaves(
    values: Array, plan: Plan, room: _Room, sums: Array, first: int, stop: int
) -> None:
    """Add the leaves of the rows from ``first`` to ``stop`` to ``sums``, which is sums × rows."""
    for start in range(first, stop, BLOCK):
        size = min(BLOCK, stop - start)
        for j in range(len(values)):
            for i in range(size):
                room.x[U(j * BLOCK + i)] = values[j, U(start + i)]
        for tree in range(len(plan.first_sum)):
            line = _fill_table(plan, tree, room)
            for s in range(len(plan.amounts)):
                amounts = plan.amounts[s, plan.starts[tree, 0] :]
                total = sums[plan.first_sum[tree] + s, start:]
                for i in range(size):
                    total[i] += amounts[room.table[line + U(i)]]


@compiled(_nrt=False)
def _fill_table(plan: Plan, tree: int, room: _Room) -> np.uint64:
    """Make a tree's choices, and return the start of the line that has the rows' own leaves."""
    nodes, line = plan.nodes[plan.starts[tree, 0] :], U(SMALL_TREE) * ROWS
    for c in range(U(plan.starts[tree, 1]), U(plan.starts[tree + 1, 1])):
        k, left, right = plan.choices[c, 0], plan.choices[c, 1] * ROWS, plan.choices[c, 2] * ROWS
        room.left_rows[k] = choose_bytes(
            room.table, line, left, right, room.x, nodes[k].column * ROWS, nodes[k].threshold
        )
        line += ROWS
    return U(SMALL_TREE + plan.n_splits[tree] - 1) * ROWS if plan.n_splits[tree] else ZERO


@compiled()
def sweep(
    values: Array,
    plan: Plan,
    room: _Room,
    owner: Array,
    rows: Array,
    donors: Array,
    lanes: Array,
    changes: Array,
    raw: Array,
    sums: Array,
) -> None:
    """Fill ``sums``, which is sums × groups × repeats × rows, as the general sweep does."""
    _, n_groups, n_repeats, n_rows = sums.shape
    everyone = (ONE << U(n_repeats)) - ONE
    for start in range(0, n_rows, BLOCK):
        size = min(BLOCK, n_rows - start)
        load_block(values, owner, n_groups, rows, donors, start, BLOCK, room.x, lanes)
        for tree in range(len(plan.first_sum)):
            line = _fill_table(plan, tree, room)
            for s in range(len(plan.amounts)):
                amounts = plan.amounts[s, plan.starts[tree, 0] : plan.starts[tree + 1, 0]]
                for i in range(BLOCK):
                    room.own[i] = amounts[room.table[line + U(i)]]
                for k in range(len(amounts)):
                    room.own_rows[k] = 0
                room.own_rows[0] = ~ZERO >> U(BLOCK - size)
                totals = changes[(plan.first_sum[tree] + s) * n_groups * BLOCK * np.int64(WIDE) :]
                _send_donors(plan, tree, room, amounts, n_groups, everyone, lanes, totals)
        store_block(changes, start, BLOCK, raw, sums)


@compiled(_nrt=False)
def _send_donors(
    plan: Plan,
    tree: int,
    room: _Room,
    amounts: Array,
    n_groups: int,
    everyone: np.uint64,
    lanes: Array,
    changes: Array,
) -> None:
    """Take the splits from the top. All donors start at the first split on their group."""
    nodes, onward = plan.nodes[plan.starts[tree, 0] :], plan.onward[plan.starts[tree, 0] :]
    for c in range(plan.n_splits[tree] - 1, -1, -1):
        k = U(plan.choices[U(plan.starts[tree, 1] + c), 0])
        node, own_rows = nodes[k], room.own_rows[k]
        room.own_rows[node.left] |= own_rows & room.left_rows[k]
        room.own_rows[node.right] |= own_rows & ~room.left_rows[k]
        if node.group == n_groups:
            continue
        is_first, is_last, threshold = node.is_first, node.is_last, node.threshold
        given, total = node.column * ROWS, node.group * ROWS
        left_line, right_line = node.left_line * ROWS, node.right_line * ROWS
        rows, room.waiting_rows[k] = own_rows if is_first else room.waiting_rows[k], 0
        while rows:
            i, donors = lowest_bit(rows), everyone
            rows &= rows - ONE
            if not is_first:
                donors, room.waiting[k * ROWS + i] = U(room.waiting[k * ROWS + i]), 0
            left = lanes_below(lanes, (given + i) * WIDE, threshold) & donors
            right = left ^ donors
            low, high = U(room.table[left_line + i]), U(room.table[right_line + i])
            if not is_last:
                left ^= _halt(room, low, i, left & onward[low])
                right ^= _halt(room, high, i, right & onward[high])
            to_low, to_high = amounts[low] - room.own[i], amounts[high] - room.own[i]
            add_to_lanes(changes, (total + i) * WIDE, left, to_low)
            add_to_lanes(changes, (total + i) * WIDE, right, to_high)


@compiled(_nrt=False, forceinline=True)
def _halt(room: _Room, node: np.uint64, row: np.uint64, donors: np.uint64) -> np.uint64:
    room.waiting[node * ROWS + row] |= donors
    room.waiting_rows[node] |= U(donors != 0) << row
    return donors
