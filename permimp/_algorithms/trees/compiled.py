"""The compiled walks over any ``Packed`` trees.

Shuffling a group changes a tree's output for a row only where the row's own path splits on that
group. So the path is walked once. At each split, the donors that would go the other way leave
together, as one *item*. From there the item follows the row's own values, and divides at each
further split on its group.

Trees branch unpredictably, and a wrongly guessed ``if`` is slow. So the rows and items of a block
advance together, one level at a time. To filter a list, the code writes every entry and adds 0 or
1 to the list's length. An item is one 64-bit word::

    link (32 bits) | mask of donors (16) | slot: the group and the row in the block (16)

All indices are unsigned, which spares numba's check for negative ones.
"""

from typing import NamedTuple

import numpy as np

from permimp._algorithms.trees import format
from permimp._utils.arrays import LANES, Array, aligned_zeros
from permimp._utils.compiler import compiled
from permimp._utils.memory import Share, items_per_chunk
from permimp._utils.vectors import QUAD, add_to_lanes, lanes_below

U = np.uint64  # numba gives a float if this meets a signed integer, so the constants have it too
ZERO = U(0)
ONE = U(1)
WIDE = U(LANES)

LEAF = U(format.LEAF)
THRESHOLD = U(format.THRESHOLD)
LEFT = U(format.LEFT)
RIGHT = U(format.RIGHT)

# Shifts and masks for the parts of an item.
TO_MASK = U(16)
TO_LINK = U(32)
TO_LEAF_BIT = U(63)
LOW16 = U(2**16 - 1)
LOW32 = U(2**32 - 1)

SET = U(format.SET)
SET_BITS = U(format.SET_BITS)
WORD_BITS = U(format.WORD_BITS)

CACHED_TREES = 2**20  # bytes of splits that stay in the processor's cache
_CACHED_DONORS = 2**19  # bytes
_FEWEST_BLOCK_ROWS = 32
_MOST_BLOCK_ROWS = 256
_PLAIN_BLOCK_ROWS = 1024  # for a walk without donors
_N_SLOTS = 2**16


class Values(NamedTuple):
    """An array of columns × rows in either order, so that one compiled function serves both."""

    flat: Array
    column_step: np.uint64
    row_step: np.uint64


def flat_values(values: Array) -> Values:
    column_step, row_step = (U(stride // values.itemsize) for stride in values.strides)
    return Values(values.ravel(order="K"), column_step, row_step)


class Walker:
    """Calls the walks that suit any trees. Subclasses have faster ones for some shapes."""

    def __init__(self, trees: format.Packed) -> None:
        self.trees = trees
        self._arguments = trees.sets, trees.leaves, trees.roots, trees.first_sum, trees.leaf_width

    def own_sums(self, values: Array) -> Array:
        """Walk each row of ``values``, which is columns × rows, and return sums × rows."""
        sums = np.repeat(self.trees.base[:, None], values.shape[1], axis=1)
        self._add_own_leaves(np.ascontiguousarray(values), sums)
        return sums

    def _add_own_leaves(self, values: Array, sums: Array) -> None:
        add_own_leaves(values, self.trees.splits, *self._arguments, sums)

    def sweep(self, owner: Array, rows: Array, donors: Array, raw: Array, sums: Array) -> None:
        """Fill ``sums``, which is sums × groups × repeats × rows, given the unshuffled ``raw``.

        ``owner`` gives each column's group, or the number of groups if it has none.
        """
        row_bits = int(np.log2(min(self._block_rows(sums), 2 * len(rows) - 1)))
        lanes, changes = self._buffers(sums, 1 << row_bits)
        sweep(
            flat_values(self.trees.values),
            self.trees.splits,
            *self._arguments,
            owner=owner,
            rows=rows,
            donors=donors,
            row_bits=row_bits,
            lanes=lanes,
            changes=changes,
            raw=raw,
            sums=sums,
        )

    def _block_rows(self, sums: Array) -> int:
        """Large trees are fetched from memory once per block, so they want many rows.

        Small trees stay in the cache anyway, and few rows let the donors stay there too.
        """
        row_bytes = self._row_bytes(sums)
        wanted = _MOST_BLOCK_ROWS
        if self.trees.splits.nbytes < CACHED_TREES:
            wanted = min(wanted, max(_FEWEST_BLOCK_ROWS, _CACHED_DONORS // row_bytes))
        n_groups = sums.shape[1]
        return min(wanted, items_per_chunk(row_bytes, Share.BUFFER), _N_SLOTS // (n_groups + 1))

    def _row_bytes(self, sums: Array) -> int:
        """Return the size of the ``_buffers`` for one row."""
        return LANES * (4 * len(self.trees.values) + 8 * sums.shape[0] * sums.shape[1])

    def _buffers(self, sums: Array, block: int) -> tuple[Array, Array]:
        """Return room for the donors' values and for the changes that they make, for a block."""
        n_sums, n_groups, n_repeats, _ = sums.shape
        size = block * int(count_lanes.py_func(n_repeats))
        # A test always reads ``LANES`` values.
        lanes = aligned_zeros(len(self.trees.values) * size + LANES, np.float32)
        return lanes, aligned_zeros(n_sums * n_groups * size)


@compiled(inline="always")
def count_lanes(n_repeats: int) -> np.uint64:
    """The donors of a row lie side by side, padded to whole vectors."""
    return U((n_repeats + QUAD - 1) // QUAD * QUAD)


@compiled(_nrt=False)  # it allocates nothing, and counting references would cost more than its work
def goes_right(value: float, splits: Array, sets: Array | None, at: np.uint64) -> np.uint64:
    test = splits[at + THRESHOLD]
    if sets is not None and is_set(test):
        return is_outside(U(np.int32(value)), sets, test)
    return U(not value <= np.uint32(test).view(np.float32))


@compiled(_nrt=False)
def _left_lanes(
    lanes: Array, entry: np.uint64, count: np.uint64, splits: Array, sets: Array | None, at: int
) -> np.uint64:
    """Return a mask of the donors that a split sends left. Bits from ``count`` on mean nothing."""
    start = entry * count
    test = splits[at + THRESHOLD]
    if sets is not None and is_set(test):
        outside = ZERO
        for k in range(count):
            outside |= is_outside(U(np.int32(lanes[start + k])), sets, test) << k
        return outside ^ LOW16
    return lanes_below(lanes, start, np.uint32(test).view(np.float32))


@compiled(inline="always")
def is_set(test: int) -> bool:
    return test >> SET_BITS == SET >> SET_BITS


@compiled(inline="always")
def is_outside(code: np.uint64, sets: Array, test: int) -> np.uint64:
    word = sets[(test ^ SET) + code // WORD_BITS]
    return ~word >> (code % WORD_BITS) & ONE


@compiled(inline="always")
def start_walk(walk: Array, own: Array, root: int, size: int) -> np.uint64:
    """Put the rows of a block at a root, and return how many have a split before them.

    ``walk`` lists the rows that are still on their way, and ``own`` has the link of each row.
    """
    for row in range(size):
        walk[U(row)] = U(root) << TO_LINK | U(row)
        own[U(row)] = root
    return U(size) if root < LEAF else ZERO


@compiled()
def add_own_leaves(
    values: Array,
    splits: Array,
    sets: Array | None,
    leaves: Array,
    roots: Array,
    first_sum: Array,
    leaf_width: int,
    sums: Array,
) -> None:
    n_rows = sums.shape[1]
    walk = np.empty(_PLAIN_BLOCK_ROWS, U)
    own = np.empty(_PLAIN_BLOCK_ROWS, np.uint32)
    for start in range(0, n_rows, len(walk)):
        size = min(len(walk), n_rows - start)
        for tree in range(len(roots)):
            count = start_walk(walk, own, roots[tree], size)
            while count:
                kept = ZERO
                for k in range(count):
                    at = walk[k] >> TO_LINK
                    row = walk[k] & LOW16
                    right = goes_right(values[splits[at], U(start) + row], splits, sets, at)
                    child = splits[at + LEFT + right]
                    own[row] = child
                    walk[kept] = U(child) << TO_LINK | row
                    kept += U(child < LEAF)
                count = kept
            for k in range(leaf_width):
                for row in range(size):
                    sums[U(first_sum[tree] + k), U(start + row)] += leaves[(own[row] ^ LEAF) + U(k)]


@compiled()
def sweep(
    values: Values,
    splits: Array,
    sets: Array | None,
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
    raw: Array,
    sums: Array,
) -> None:
    """See ``Walker.sweep``. A block has ``2 ** row_bits`` rows."""
    _, n_groups, n_repeats, n_rows = sums.shape
    n_lanes = count_lanes(n_repeats)
    bits = U(row_bits)
    block = 1 << row_bits
    row_mask = U(block - 1)
    everyone = (ONE << U(n_repeats)) - ONE
    slot_of = owner.astype(np.uint32) << np.uint32(row_bits)
    x = np.empty(len(owner) * block, np.float32)
    staying = np.zeros((n_groups + 1) * block, np.uint16)  # donors still on the row's own path
    staying[: n_groups * block] = everyone
    room = n_groups * block * n_repeats + 2  # an entry is written before it is known to count
    items = np.empty(room, U)  # at the present level
    divided = np.empty(room, U)  # for the next level
    arrived = np.empty(room, U)  # at a leaf
    walk = np.empty(block, U)
    own = np.empty(block, np.uint32)

    for start in range(0, n_rows, block):
        size = min(block, n_rows - start)
        load_block(values, owner, n_groups, rows, donors, start, block, x, lanes)
        for tree in range(len(roots)):
            # Walk the rows' own paths, and collect the donors that leave them.
            count = start_walk(walk, own, roots[tree], size)
            n_items = ZERO
            while count:
                kept = ZERO
                for k in range(count):
                    at = walk[k] >> TO_LINK
                    row = walk[k] & LOW16
                    column = U(splits[at])
                    entry = column << bits | row
                    slot = slot_of[column] | row
                    right = goes_right(x[entry], splits, sets, at)
                    left_lanes = _left_lanes(lanes, entry, n_lanes, splits, sets, at)
                    other_way = left_lanes ^ (right - ONE)  # flips the mask if the row goes left
                    leaving = other_way & staying[slot]
                    staying[slot] ^= leaving
                    other = U(splits[at + RIGHT - right])
                    divided[n_items] = other << TO_LINK | leaving << TO_MASK | slot
                    n_items += U(leaving != 0)
                    child = splits[at + LEFT + right]
                    own[row] = child
                    walk[kept] = U(child) << TO_LINK | row
                    kept += U(child < LEAF)
                count = kept

            # Some of those items are at a leaf already.
            n_arrived = ZERO
            for k in range(n_items):
                item = divided[k]
                items[count] = arrived[n_arrived] = item
                staying[item & LOW16] = everyone
                count += ONE - (item >> TO_LEAF_BIT)
                n_arrived += item >> TO_LEAF_BIT

            # Walk the others down.
            while count:
                kept = ZERO
                for k in range(count):
                    item = items[k]
                    at = item >> TO_LINK
                    row = item & row_mask
                    column = U(splits[at])
                    entry = column << bits | row
                    if slot_of[column] | row != item & LOW16:  # the split is on another group
                        child = splits[at + LEFT + goes_right(x[entry], splits, sets, at)]
                        item = U(child) << TO_LINK | item & LOW32
                        divided[kept] = arrived[n_arrived] = item
                        kept += ONE - (item >> TO_LEAF_BIT)
                        n_arrived += item >> TO_LEAF_BIT
                        continue
                    mask = item >> TO_MASK & LOW16
                    part = _left_lanes(lanes, entry, n_lanes, splits, sets, at) & mask
                    for side in range(2):
                        child = splits[at + LEFT + U(side)]
                        half = U(child) << TO_LINK | part << TO_MASK | item & LOW16
                        divided[kept] = arrived[n_arrived] = half
                        ended = U(part != 0) & half >> TO_LEAF_BIT
                        kept += U(part != 0) - ended
                        n_arrived += ended
                        part ^= mask
                items, divided = divided, items
                count = kept

            # Each item's donors get their leaf in place of the row's own.
            for s in range(leaf_width):
                offset = U((first_sum[tree] + s) * n_groups * block)
                for k in range(n_arrived):
                    item = arrived[k]
                    new = leaves[(item >> TO_LINK ^ LEAF) + U(s)]
                    old = leaves[(own[item & row_mask] ^ LEAF) + U(s)]
                    at = (offset + (item & LOW16)) * n_lanes
                    add_to_lanes(changes, at, n_lanes, item >> TO_MASK, new - old)

        store_block(changes, start, block, raw, sums)


@compiled(_nrt=False)
def load_block(
    values: Values,
    owner: Array,
    n_groups: int,
    rows: Array,
    donors: Array,
    start: int,
    block: int,
    x: Array,
    lanes: Array,
) -> None:
    """Copy a block's own values to ``x``, as columns × rows, and its donors' to ``lanes``."""
    size = min(block, len(rows) - start)
    n_lanes = count_lanes(donors.shape[1])
    for j in range(len(owner)):
        column = values.flat[U(j) * values.column_step :]
        for i in range(size):
            x[U(j * block + i)] = column[U(rows[U(start + i)]) * values.row_step]
        if owner[j] < n_groups:
            drawn = donors[owner[j] if len(donors) > 1 else 0]
            for r in range(len(drawn)):
                given = lanes[U(j * block) * n_lanes + U(r) :]
                for i in range(size):
                    given[U(i) * n_lanes] = column[U(drawn[r, U(start + i)]) * values.row_step]


@compiled(_nrt=False)
def store_block(changes: Array, start: int, block: int, raw: Array, sums: Array) -> None:
    """Write a block's unshuffled sums plus its ``changes`` to ``sums``, and clear the changes."""
    width, n_groups, n_repeats, n_rows = sums.shape
    n_lanes = count_lanes(n_repeats)
    for s in range(width):
        unshuffled = raw[s, start:]
        for g in range(n_groups):
            own = changes[U((s * n_groups + g) * block) * n_lanes :]
            for r in range(n_repeats):
                total = sums[s, g, r, start:]
                for i in range(min(block, n_rows - start)):
                    total[i] = unshuffled[i] + own[U(i) * n_lanes + U(r)]
            for k in range(U(block) * n_lanes):
                own[k] = 0
