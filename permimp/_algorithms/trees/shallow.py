r"""The compiled walks over small trees. A whole call on boosting gains over a quarter.

One instruction can test many rows. So it is cheaper to make *all* the tests of a small tree on a
block of 64 rows than to walk each row down its own path. Take this tree, whose leaves are 1, 4, 5
and 6. Nodes are numbered level by level, from the right. A row goes left if the test holds::

                    0: age <= 40
                   /            \
         2: pay <= 9            (1)
        /           \
      (4)       3: age <= 30
                /          \
              (6)          (5)

First, ``_fill_table`` makes the tests from the bottom up. For each row, it notes the leaf that
each split leads to. For a row with age 50 and pay 12, split 3 leads to leaf 5, and so does split 2.
Split 0 leads to leaf 1, which is the row's own.

Now shuffle age, and let a donor give that row an age of 25. It goes left at split 0. Split 2 tests
pay, which is still the row's own, so its outcome is the same for every donor and is in the table
already. The next test that needs the donor's value is split 3. We say that the donor *stops* there.
Had the row's pay been 7, it would stop at leaf 4.

So ``_send_donors`` moves donors straight from one split on their group to the next, and skips the
splits in between. Our donor ends at leaf 6, and the row's sum changes by leaf 6 minus leaf 1.
``plan.py`` lays out the table, and continues this example.

A set of rows is a 64-bit mask, and a set of donors a 16-bit mask.
"""

from typing import NamedTuple

import numpy as np

from permimp._algorithms.trees.compiled import (
    ONE,
    ZERO,
    U,
    Values,
    Walker,
    count_lanes,
    flat_values,
    load_block,
    store_block,
)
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
        x=np.zeros(n_columns * BLOCK, np.float32),
        table=np.arange(plan.n_lines).astype(np.uint8).repeat(BLOCK),
        own=np.zeros(BLOCK),
        left_rows=np.zeros(SMALL_TREE, U),
        own_rows=np.zeros(SMALL_TREE, U),
        waiting_rows=np.zeros(SMALL_TREE, U),
        waiting=np.zeros(SMALL_TREE * BLOCK, np.uint16),
    )


class ShallowWalker(Walker):
    """Uses the general sweep only if X is so wide that a block would not fit in memory."""

    def __init__(self, trees: Packed) -> None:
        super().__init__(trees)
        self._plain = make_plan(trees, np.zeros(len(trees.values), dtype=np.uint32), n_groups=0)
        self._latest = b"", self._plain  # a key and its plan, as one value since threads share it

    def _add_own_leaves(self, values: Array, sums: Array) -> None:
        add_own_leaves(values, self._plain, _room(self._plain, len(values)), sums)

    def sweep(self, owner: Array, rows: Array, donors: Array, raw: Array, sums: Array) -> None:
        if items_per_chunk(self._row_bytes(sums), Share.BUFFER) < BLOCK:
            super().sweep(owner, rows, donors, raw, sums)
            return
        plan = self._plan_for(owner, n_groups=sums.shape[1])
        room = _room(plan, len(owner))
        lanes, changes = self._buffers(sums, BLOCK)
        values = flat_values(self.trees.values)
        sweep(values, plan, room, owner, rows, donors, lanes, changes, raw, sums)

    def _plan_for(self, owner: Array, n_groups: int) -> Plan:
        key, plan = self._latest
        wanted = np.append(owner, n_groups).tobytes()
        if key != wanted:
            plan = make_plan(self.trees, owner, n_groups)
            self._latest = wanted, plan
        return plan


@compiled()
def add_own_leaves(values: Array, plan: Plan, room: _Room, sums: Array) -> None:
    """Add each row's leaves to ``sums``, which is sums × rows."""
    stop = sums.shape[1]
    for start in range(0, stop, BLOCK):
        size = min(BLOCK, stop - start)
        for j in range(len(values)):
            for i in range(size):
                room.x[U(j * BLOCK + i)] = values[j, U(start + i)]
        for tree in range(len(plan.first_sum)):
            line = _fill_table(plan, tree, room)
            for s in range(len(plan.amounts)):
                amounts = plan.amounts[s, plan.first_node[tree] :]
                total = sums[plan.first_sum[tree] + s, start:]
                for i in range(size):
                    total[i] += amounts[room.table[line + U(i)]]


@compiled(_nrt=False)
def _fill_table(plan: Plan, tree: int, room: _Room) -> np.uint64:
    """Make a tree's choices, and return the start of the line that has the rows' own leaves."""
    nodes = plan.nodes[plan.first_node[tree] :]
    line = U(SMALL_TREE) * ROWS
    for c in range(U(plan.first_choice[tree]), U(plan.first_choice[tree + 1])):
        k = plan.choices[c, 0]
        left = plan.choices[c, 1] * ROWS
        right = plan.choices[c, 2] * ROWS
        room.left_rows[k] = choose_bytes(
            room.table, line, left, right, room.x, nodes[k].column * ROWS, nodes[k].threshold
        )
        line += ROWS
    return U(SMALL_TREE + plan.n_splits[tree] - 1) * ROWS if plan.n_splits[tree] else ZERO


@compiled()
def sweep(
    values: Values,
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
    n_lanes = np.int64(count_lanes(n_repeats))
    for start in range(0, n_rows, BLOCK):
        size = min(BLOCK, n_rows - start)
        load_block(values, owner, n_groups, rows, donors, start, BLOCK, room.x, lanes)
        for tree in range(len(plan.first_sum)):
            line = _fill_table(plan, tree, room)
            for s in range(len(plan.amounts)):
                amounts = plan.amounts[s, plan.first_node[tree] : plan.first_node[tree + 1]]
                for i in range(BLOCK):
                    room.own[i] = amounts[room.table[line + U(i)]]
                for k in range(len(amounts)):
                    room.own_rows[k] = 0
                room.own_rows[0] = ~ZERO >> U(BLOCK - size)  # all rows start at the root
                totals = changes[(plan.first_sum[tree] + s) * n_groups * BLOCK * n_lanes :]
                _send_donors(plan, tree, room, amounts, n_groups, n_repeats, lanes, totals)
        store_block(changes, start, BLOCK, raw, sums)


@compiled(_nrt=False)
def _send_donors(
    plan: Plan,
    tree: int,
    room: _Room,
    amounts: Array,
    n_groups: int,
    n_repeats: int,
    lanes: Array,
    changes: Array,
) -> None:
    """Take the splits from the top. All donors start at the first split on their group."""
    everyone = (ONE << U(n_repeats)) - ONE
    n_lanes = count_lanes(n_repeats)
    nodes = plan.nodes[plan.first_node[tree] :]
    onward = plan.onward[plan.first_node[tree] :]
    for c in range(plan.n_splits[tree] - 1, -1, -1):
        k = U(plan.choices[U(plan.first_choice[tree] + c), 0])
        node = nodes[k]
        own_rows = room.own_rows[k]
        room.own_rows[node.left] |= own_rows & room.left_rows[k]
        room.own_rows[node.right] |= own_rows & ~room.left_rows[k]
        if node.group == n_groups:
            continue
        # Copies of the node's fields can stay in registers while the loop writes to arrays.
        is_first = node.is_first
        is_last = node.is_last
        threshold = node.threshold
        given = node.column * ROWS
        total = node.group * ROWS
        left_line = node.left_line * ROWS
        right_line = node.right_line * ROWS
        rows = own_rows if is_first else room.waiting_rows[k]
        room.waiting_rows[k] = 0
        while rows:
            i = lowest_bit(rows)
            rows &= rows - ONE
            donors = everyone
            if not is_first:
                donors = U(room.waiting[k * ROWS + i])
                room.waiting[k * ROWS + i] = 0
            left = lanes_below(lanes, (given + i) * n_lanes, threshold) & donors
            right = left ^ donors
            left_stop = U(room.table[left_line + i])
            right_stop = U(room.table[right_line + i])
            if not is_last:  # donors that stop at a split wait there, and have no leaf yet
                left ^= _wait(room, left_stop, i, left & onward[left_stop])
                right ^= _wait(room, right_stop, i, right & onward[right_stop])
            left_change = amounts[left_stop] - room.own[i]
            right_change = amounts[right_stop] - room.own[i]
            add_to_lanes(changes, (total + i) * n_lanes, n_lanes, left, left_change)
            add_to_lanes(changes, (total + i) * n_lanes, n_lanes, right, right_change)


@compiled(_nrt=False, forceinline=True)
def _wait(room: _Room, node: np.uint64, row: np.uint64, donors: np.uint64) -> np.uint64:
    room.waiting[node * ROWS + row] |= donors
    room.waiting_rows[node] |= U(donors != 0) << row
    return donors
