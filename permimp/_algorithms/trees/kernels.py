"""The compiled walks over a ``Packed`` ensemble.

Shuffling a group changes a tree's output for a row only where the row's own path splits on that
group. So the path is walked once. At each split, the donors that would go the other way leave as
one item, which follows the row's own values from there and divides at each split on its group.

Trees branch unpredictably, so the rows and items of a block advance together, one level at a
time, and lists are filtered by arithmetic instead of by ``if``. An item is one 64-bit word::

    link (32 bits) | mask of donors (16) | group and row in the block (16)

All indices are unsigned, which spares numba's check for negative ones.
"""

import numpy as np

from permimp._algorithms.trees import format
from permimp._algorithms.trees.lanes import LANES, add_to_lanes, lanes_below
from permimp._common import Array
from permimp._jit import kernel

U = np.uint64
LEAF, WIDE, LOW16, LOW32 = U(format.LEAF), U(LANES), U(2**16 - 1), U(2**32 - 1)
ZERO, ONE, THRESHOLD, LEFT, RIGHT = U(0), U(1), U(1), U(2), U(3)
TO_MASK, TO_LINK, TO_LEAF_BIT = U(16), U(32), U(63)


@kernel()
def add_own_leaves(
    values: Array,
    splits: Array,
    leaves: Array,
    roots: Array,
    first_sum: Array,
    leaf_width: int,
    sums: Array,
) -> None:
    """Add each row's leaves to ``sums``, which is sums × rows."""
    thresholds, n_rows = splits.view(np.float32), values.shape[1]
    walk, own = np.empty(1024, U), np.empty(1024, np.uint32)
    for start in range(0, n_rows, len(walk)):
        size = min(len(walk), n_rows - start)
        for tree in range(len(roots)):
            count = _start_walk(walk, own, roots[tree], size)
            while count:
                kept = ZERO
                for k in range(count):
                    at, row = walk[k] >> TO_LINK, walk[k] & LOW16
                    right = U(not values[splits[at], U(start) + row] <= thresholds[at + THRESHOLD])
                    own[row] = child = splits[at + LEFT + right]
                    walk[kept] = U(child) << TO_LINK | row
                    kept += U(child < LEAF)
                count = kept
            for k in range(leaf_width):
                for row in range(size):
                    sums[U(first_sum[tree] + k), U(start + row)] += leaves[(own[row] ^ LEAF) + U(k)]


@kernel(inline="always")
def _start_walk(walk: Array, own: Array, root: int, size: int) -> np.uint64:
    for row in range(size):
        walk[U(row)], own[U(row)] = U(root) << TO_LINK | U(row), root
    return U(size) if root < LEAF else ZERO


@kernel()
def sweep(
    values: Array,
    splits: Array,
    leaves: Array,
    roots: Array,
    first_sum: Array,
    leaf_width: int,
    owner: Array,
    rows: Array,
    donors: Array,
    row_bits: int,
    lanes: Array,
    changes: Array,
    sums: Array,
) -> None:
    """Add the change that each donor makes to ``sums``, which is sums × groups × repeats × rows.

    ``owner`` gives each column's group, or the number of groups if it has none. ``lanes`` and
    ``changes`` are room for the donors' values and their sums, for ``2 ** row_bits`` rows.
    """
    width, n_groups, n_repeats, n_rows = sums.shape
    thresholds, bits, block = splits.view(np.float32), U(row_bits), 1 << row_bits
    row_of, everyone = U(block - 1), (ONE << U(n_repeats)) - ONE
    slot_of = owner.astype(np.uint32) << np.uint32(row_bits)
    x = np.empty(len(values) * block, np.float32)
    staying = np.zeros((n_groups + 1) * block, np.uint16)  # donors still on the row's own path
    staying[: n_groups * block] = everyone
    room = n_groups * block * n_repeats + 2
    items, divided, arrived = np.empty(room, U), np.empty(room, U), np.empty(room, U)
    walk, own = np.empty(block, U), np.empty(block, np.uint32)

    for start in range(0, n_rows, block):
        size = min(block, n_rows - start)
        for j in range(len(values)):
            for i in range(size):
                x[U(j * block + i)] = values[j, U(rows[U(start + i)])]
            if owner[j] < n_groups:
                drawn = donors[owner[j] if len(donors) > 1 else 0]
                for r in range(n_repeats):
                    for i in range(size):
                        lanes[U((j * block + i) * LANES + r)] = values[j, U(drawn[r, U(start + i)])]
        changes[:] = 0

        for tree in range(len(roots)):
            count, n_items = _start_walk(walk, own, roots[tree], size), ZERO
            while count:
                kept = ZERO
                for k in range(count):
                    at, row = walk[k] >> TO_LINK, walk[k] & LOW16
                    column, threshold = U(splits[at]), thresholds[at + THRESHOLD]
                    cell, slot = column << bits | row, slot_of[column] | row
                    right = U(not x[cell] <= threshold)
                    left_lanes = lanes_below(lanes, cell * WIDE, threshold)
                    leaving = (left_lanes ^ (right - ONE)) & staying[slot]
                    staying[slot] ^= leaving
                    other = U(splits[at + RIGHT - right])
                    divided[n_items] = other << TO_LINK | leaving << TO_MASK | slot
                    n_items += U(leaving != 0)
                    own[row] = child = splits[at + LEFT + right]
                    walk[kept] = U(child) << TO_LINK | row
                    kept += U(child < LEAF)
                count = kept

            n_arrived = ZERO
            for k in range(n_items):
                items[count] = arrived[n_arrived] = item = divided[k]
                staying[item & LOW16] = everyone
                count += ONE - (item >> TO_LEAF_BIT)
                n_arrived += item >> TO_LEAF_BIT

            while count:
                kept = ZERO
                for k in range(count):
                    item = items[k]
                    at, row = item >> TO_LINK, item & row_of
                    column, threshold = U(splits[at]), thresholds[at + THRESHOLD]
                    cell = column << bits | row
                    if slot_of[column] | row != item & LOW16:
                        child = splits[at + LEFT + U(not x[cell] <= threshold)]
                        item = U(child) << TO_LINK | item & LOW32
                        divided[kept] = arrived[n_arrived] = item
                        kept += ONE - (item >> TO_LEAF_BIT)
                        n_arrived += item >> TO_LEAF_BIT
                        continue
                    mask = item >> TO_MASK & LOW16
                    part = lanes_below(lanes, cell * WIDE, threshold) & mask
                    for side in range(2):
                        child = splits[at + LEFT + U(side)]
                        half = U(child) << TO_LINK | part << TO_MASK | item & LOW16
                        divided[kept] = arrived[n_arrived] = half
                        ended = U(part != 0) & half >> TO_LEAF_BIT
                        kept += U(part != 0) - ended
                        n_arrived += ended
                        part ^= mask
                items, divided, count = divided, items, kept

            for s in range(leaf_width):
                offset = U((first_sum[tree] + s) * n_groups * block)
                for k in range(n_arrived):
                    item = arrived[k]
                    new, old = (item >> TO_LINK ^ LEAF) + U(s), (own[item & row_of] ^ LEAF) + U(s)
                    at = (offset + (item & LOW16)) * WIDE
                    add_to_lanes(changes, at, item >> TO_MASK, leaves[new] - leaves[old])

        for s in range(width):
            for g in range(n_groups):
                first = (s * n_groups + g) * block
                for r in range(n_repeats):
                    for i in range(size):
                        sums[s, g, r, U(start + i)] += changes[U((first + i) * LANES + r)]


@kernel()
def sweep_ranges(
    ranks: Array,
    splits: Array,
    leaves: Array,
    roots: Array,
    first_sum: Array,
    leaf_width: int,
    starts: Array,
    stops: Array,
    steps: Array,
) -> None:
    """The sweep for every value of each column at once. A set of donors is then a range.

    Here a value is its rank among the column's kinds of donor, in ``ranks`` (rows × columns),
    and a split's threshold is the number of kinds that go left. The kinds of column j fill
    ``steps[:, :, starts[j]:stops[j]]``, each with its sum's step up from the kind before.
    """
    low, high = starts.copy(), stops.copy()
    stack = np.empty((steps.shape[2] + len(splits) // 4 + 1, 4), np.int64)
    for tree in range(len(roots)):
        for row in range(len(ranks)):
            rank, at, top = ranks[row], U(roots[tree]), 0
            while at < LEAF:
                j = splits[at]
                cut = min(max(starts[j] + splits[at + THRESHOLD], low[j]), high[j])
                right = rank[j] >= splits[at + THRESHOLD]
                first, last = (low[j], cut) if right else (cut, high[j])
                low[j], high[j] = (cut, high[j]) if right else (low[j], cut)
                other = splits[at + RIGHT - U(right)]
                stack[U(top), 0], stack[U(top), 1], stack[U(top), 2] = other, first, last
                stack[U(top), 3] = j
                top += first < last
                at = U(splits[at + LEFT + U(right)])
            old = at ^ LEAF
            while top:
                top -= 1
                at, first, last = U(stack[U(top), 0]), stack[U(top), 1], stack[U(top), 2]
                j = U(stack[U(top), 3])
                low[j], high[j] = starts[j], stops[j]
                while at < LEAF:
                    if splits[at] != j:
                        at = U(splits[at + LEFT + U(rank[splits[at]] >= splits[at + THRESHOLD])])
                        continue
                    cut = min(max(starts[j] + splits[at + THRESHOLD], first), last)
                    stack[U(top), 0], stack[U(top), 1] = splits[at + RIGHT], cut
                    stack[U(top), 2], stack[U(top), 3] = last, j
                    top += (first < cut) & (cut < last)
                    at = U(splits[at + LEFT + U(first == cut)])
                    last = last if first == cut else cut
                for s in range(leaf_width):
                    change = leaves[(at ^ LEAF) + U(s)] - leaves[old + U(s)]
                    steps[U(first_sum[tree] + s), row, U(first)] += change
                    steps[U(first_sum[tree] + s), row, U(last)] -= change
