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
from permimp._utils.arrays import LANES, Array, aligned_zeros
from permimp._utils.compiler import compiled
from permimp._utils.memory import Share, items_per_chunk
from permimp._utils.vectors import add_to_lanes, lanes_below

U = np.uint64
LEAF, WIDE, LOW16, LOW32 = U(format.LEAF), U(LANES), U(2**16 - 1), U(2**32 - 1)
ZERO, ONE, THRESHOLD, LEFT, RIGHT = U(0), U(1), U(1), U(2), U(3)
TO_MASK, TO_LINK, TO_LEAF_BIT = U(16), U(32), U(63)
BYTE, TO_J = U(255), U(8)
SET, SET_BITS, TO_WORD, IN_WORD = U(format.SET), U(format.SET_BITS), U(6), U(63)


class Walker:
    """Calls the walks that suit any trees. Subclasses have faster ones for special shapes."""

    def __init__(self, trees: format.Packed) -> None:
        self.trees = trees
        self.arguments = trees.sets, trees.leaves, trees.roots, trees.first_sum, trees.leaf_width

    def add_own_leaves(self, values: Array, sums: Array, span: slice) -> None:
        """Add the leaves of some rows of ``values`` to ``sums``, which is sums × rows."""
        add_own_leaves(values, self.trees.splits, *self.arguments, sums, span.start, span.stop)

    def sweep(self, owner: Array, rows: Array, donors: Array, raw: Array, sums: Array) -> None:
        """Fill ``sums``, which is sums × groups × repeats × rows, given the unshuffled ``raw``.

        ``owner`` gives each column's group, or the number of groups if it has none.
        """
        trees, row_bytes = self.trees, self._row_bytes(sums)
        # Small trees stay in the cache anyway, and few rows let the donors stay there too.
        # Large trees are fetched once per block, so they want many rows.
        block = 2**19 // row_bytes if trees.splits.nbytes < 2**20 else 512
        most = min(256, items_per_chunk(row_bytes, Share.BUFFER), 2**16 // (sums.shape[1] + 1))
        bits = int(np.log2(min(max(block, 32), most, 2 * len(rows) - 1)))
        job = owner, rows, donors, bits, *self._buffers(sums, 1 << bits), raw, sums
        sweep(trees.values, trees.splits, *self.arguments, *job)

    def _row_bytes(self, sums: Array) -> int:
        return LANES * (4 * len(self.trees.values) + 8 * sums.shape[0] * sums.shape[1])

    def _buffers(self, sums: Array, block: int) -> tuple[Array, Array]:
        """Return room for the donors' values and for the changes that they make, for a block."""
        lanes = aligned_zeros(len(self.trees.values) * block * LANES, np.float32)
        return lanes, aligned_zeros(sums.shape[0] * sums.shape[1] * block * LANES)


@compiled(_nrt=False)  # it allocates nothing, and counting references would cost more than its work
def goes_right(value: float, splits: Array, sets: Array | None, at: np.uint64) -> np.uint64:
    test = splits[at + THRESHOLD]
    if sets is not None and _is_set(test):
        return _is_outside(U(np.int32(value)), sets, test)
    return U(not value <= np.uint32(test).view(np.float32))


@compiled(_nrt=False)
def _left_lanes(
    lanes: Array, start: np.uint64, splits: Array, sets: Array | None, at: np.uint64
) -> np.uint64:
    test = splits[at + THRESHOLD]
    if sets is not None and _is_set(test):
        outside = ZERO
        for k in range(WIDE):
            outside |= _is_outside(U(np.int32(lanes[start + k])), sets, test) << k
        return outside ^ LOW16
    return lanes_below(lanes, start, np.uint32(test).view(np.float32))


@compiled(_nrt=False)
def _rank_goes_right(rank: int, splits: Array, sets: Array | None, at: np.uint64) -> np.uint64:
    test = splits[at + THRESHOLD]
    if sets is not None and _is_set(test):
        return _is_outside(U(rank), sets, test)
    return U(rank >= test)


@compiled(inline="always")
def _is_set(test: int) -> bool:
    return test >> SET_BITS == SET >> SET_BITS


@compiled(inline="always")
def _is_outside(code: np.uint64, sets: Array, test: int) -> np.uint64:
    return ~sets[(test ^ SET) + (code >> TO_WORD)] >> (code & IN_WORD) & ONE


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
    first: int,
    stop: int,
) -> None:
    """Add the leaves of the rows from ``first`` to ``stop`` to ``sums``, which is sums × rows."""
    walk, own = np.empty(1024, U), np.empty(1024, np.uint32)
    for start in range(first, stop, len(walk)):
        size = min(len(walk), stop - start)
        for tree in range(len(roots)):
            count = _start_walk(walk, own, roots[tree], size)
            while count:
                kept = ZERO
                for k in range(count):
                    at, row = walk[k] >> TO_LINK, walk[k] & LOW16
                    right = goes_right(values[splits[at], U(start) + row], splits, sets, at)
                    own[row] = child = splits[at + LEFT + right]
                    walk[kept] = U(child) << TO_LINK | row
                    kept += U(child < LEAF)
                count = kept
            for k in range(leaf_width):
                for row in range(size):
                    sums[U(first_sum[tree] + k), U(start + row)] += leaves[(own[row] ^ LEAF) + U(k)]


@compiled(inline="always")
def _start_walk(walk: Array, own: Array, root: int, size: int) -> np.uint64:
    for row in range(size):
        walk[U(row)], own[U(row)] = U(root) << TO_LINK | U(row), root
    return U(size) if root < LEAF else ZERO


@compiled()
def sweep(
    values: Array,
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
    bits, block = U(row_bits), 1 << row_bits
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
        load_block(values, owner, n_groups, rows, donors, start, block, x, lanes)
        for tree in range(len(roots)):
            count, n_items = _start_walk(walk, own, roots[tree], size), ZERO
            while count:
                kept = ZERO
                for k in range(count):
                    at, row = walk[k] >> TO_LINK, walk[k] & LOW16
                    column = U(splits[at])
                    entry, slot = column << bits | row, slot_of[column] | row
                    right = goes_right(x[entry], splits, sets, at)
                    left_lanes = _left_lanes(lanes, entry * WIDE, splits, sets, at)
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
                    column = U(splits[at])
                    entry = column << bits | row
                    if slot_of[column] | row != item & LOW16:
                        child = splits[at + LEFT + goes_right(x[entry], splits, sets, at)]
                        item = U(child) << TO_LINK | item & LOW32
                        divided[kept] = arrived[n_arrived] = item
                        kept += ONE - (item >> TO_LEAF_BIT)
                        n_arrived += item >> TO_LEAF_BIT
                        continue
                    mask = item >> TO_MASK & LOW16
                    part = _left_lanes(lanes, entry * WIDE, splits, sets, at) & mask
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

        store_block(changes, start, block, raw, sums)


@compiled(_nrt=False)
def load_block(
    values: Array,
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
    for j in range(len(values)):
        for i in range(size):
            x[U(j * block + i)] = values[j, U(rows[U(start + i)])]
        if owner[j] < n_groups:
            drawn = donors[owner[j] if len(donors) > 1 else 0]
            for r in range(len(drawn)):
                for i in range(size):
                    lanes[U((j * block + i) * LANES + r)] = values[j, U(drawn[r, U(start + i)])]


@compiled(_nrt=False)
def store_block(changes: Array, start: int, block: int, raw: Array, sums: Array) -> None:
    """Write a block's unshuffled sums plus its ``changes`` to ``sums``, and clear the changes."""
    width, n_groups, n_repeats, n_rows = sums.shape
    for s in range(width):
        for g in range(n_groups):
            own = changes[(s * n_groups + g) * block * LANES :]
            for r in range(n_repeats):
                for i in range(min(block, n_rows - start)):
                    sums[s, g, r, U(start + i)] = raw[s, U(start + i)] + own[U(i * LANES + r)]
            for k in range(block * LANES):
                own[k] = 0


@compiled()
def sweep_ranges(
    ranks: Array,
    splits: Array,
    sets: Array | None,
    leaves: Array,
    roots: Array,
    first_sum: Array,
    leaf_width: int,
    starts: Array,
    stops: Array,
    block: int,
    sums: Array,
) -> None:
    """The sweep for every value of each column at once. A set of donors is then a range.

    Here a value is its rank among the column's kinds of donor, in ``ranks`` (rows × columns),
    and a split's threshold is the number of kinds that go left. The kinds of column j fill
    ``sums[:, :, starts[j]:stops[j]]``. A range is added as a step up and a step down, and the
    steps are summed at the end. An item is two words: its link and row, and its range.
    Coded columns keep their sets, and must have no kinds to fill.
    """
    n_rows, n_columns = ranks.shape
    whole = starts.astype(U) << TO_LINK | stops.astype(U)
    staying = np.empty((block, n_columns), U)
    staying[:] = whole
    room = block * sums.shape[2] + 2
    items, divided = np.empty((room, 2), U), np.empty((room, 2), U)
    arrived, walk, own = np.empty((room, 2), U), np.empty(block, U), np.empty(block, np.uint32)
    for start in range(0, n_rows, block):
        rank, out = ranks[start : start + block], sums[:, start : start + block]
        for tree in range(len(roots)):
            count, n_items = _start_walk(walk, own, roots[tree], len(rank)), ZERO
            while count:
                kept = ZERO
                for k in range(count):
                    at, row = walk[k] >> TO_LINK, walk[k] & BYTE
                    j = U(splits[at])
                    right = _rank_goes_right(rank[row, j], splits, sets, at)
                    low, high = _cut(staying[row, j], U(starts[j]) + splits[at + THRESHOLD])
                    leaving, staying[row, j] = (low, high) if right else (high, low)
                    divided[n_items, 0] = U(splits[at + RIGHT - right]) << TO_LINK | j << TO_J | row
                    divided[n_items, 1] = leaving
                    n_items += _is_filled(leaving)
                    own[row] = child = splits[at + LEFT + right]
                    walk[kept] = U(child) << TO_LINK | row
                    kept += U(child < LEAF)
                count = kept

            n_arrived = ZERO
            for k in range(n_items):
                item, span = divided[k, 0], divided[k, 1]
                staying[item & BYTE, (item & LOW32) >> TO_J] = whole[(item & LOW32) >> TO_J]
                count, n_arrived = _file(item, span, items, count, arrived, n_arrived)
            while count:
                kept = ZERO
                for k in range(count):
                    at, tag, span = items[k, 0] >> TO_LINK, items[k, 0] & LOW32, items[k, 1]
                    j = U(splits[at])
                    if j != tag >> TO_J:
                        right = _rank_goes_right(rank[tag & BYTE, j], splits, sets, at)
                        item = U(splits[at + LEFT + right]) << TO_LINK | tag
                    else:
                        low, span = _cut(span, U(starts[j]) + splits[at + THRESHOLD])
                        item = U(splits[at + LEFT]) << TO_LINK | tag
                        kept, n_arrived = _file(item, low, divided, kept, arrived, n_arrived)
                        item = U(splits[at + RIGHT]) << TO_LINK | tag
                    kept, n_arrived = _file(item, span, divided, kept, arrived, n_arrived)
                items, divided, count = divided, items, kept

            for s in range(leaf_width):
                steps = out[first_sum[tree] + s]
                for k in range(n_arrived):
                    row, span = arrived[k, 0] & BYTE, arrived[k, 1]
                    new, old = (arrived[k, 0] >> TO_LINK ^ LEAF) + U(s), (own[row] ^ LEAF) + U(s)
                    steps[row, span >> TO_LINK] += leaves[new] - leaves[old]
                    steps[row, span & LOW32] -= leaves[new] - leaves[old]

        for s, row in np.ndindex(out.shape[:2]):
            total = 0.0
            for k in range(sums.shape[2]):
                sums[s, start + row, k] = total = total + sums[s, start + row, k]


@compiled()
def _cut(span: np.uint64, at: np.uint64) -> tuple[np.uint64, np.uint64]:
    first, last = span >> TO_LINK, span & LOW32
    at = min(max(at, first), last)
    return first << TO_LINK | at, at << TO_LINK | last


@compiled()
def _is_filled(span: np.uint64) -> np.uint64:
    return U(span >> TO_LINK != span & LOW32)


@compiled(_nrt=False)
def _file(
    item: np.uint64, span: np.uint64, going: Array, n_going: int, arrived: Array, n_arrived: int
) -> tuple[np.uint64, np.uint64]:
    """Put an item on the list where it belongs, if on any, and return the new lengths."""
    going[n_going, 0] = arrived[n_arrived, 0] = item
    going[n_going, 1] = arrived[n_arrived, 1] = span
    ended = _is_filled(span) & item >> TO_LEAF_BIT
    return n_going + _is_filled(span) - ended, n_arrived + ended
