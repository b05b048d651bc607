"""The sweep for every value of a column at once, as ``n_repeats="exact"`` needs it.

Trees tell values apart only by their thresholds, so each value is replaced by its *rank* among
the values that they can tell apart. The donors that take one branch are then a range of ranks.
Say that ranks 3 to 7 reach a leaf that is 2 above the row's own. That is noted as a step of +2 at
3 and one of -2 at 8, however long the range. A running sum of the steps gives every output.

The walk is that of ``compiled.sweep``. Here an item is two words::

    link (32 bits) | column (24) | row in the block (8)        start (32) | stop (32)
"""

import numpy as np

from permimp._algorithms.trees import format
from permimp._algorithms.trees.compiled import (
    CACHED_TREES,
    LEAF,
    LEFT,
    LOW32,
    RIGHT,
    THRESHOLD,
    TO_LEAF_BIT,
    TO_LINK,
    ZERO,
    U,
    is_outside,
    is_set,
    start_walk,
)
from permimp._utils.arrays import Array
from permimp._utils.compiler import compiled

ROW = U(2**8 - 1)
TO_COLUMN = U(8)
TO_START = U(32)

# Rows in a block. See ``Walker._block_rows``.
_BLOCK_FOR_SMALL_TREES = 16
_BLOCK_FOR_LARGE_TREES = 256


class RankedTrees:
    """``ranks`` is rows × columns. A threshold becomes the number of ranks that go left."""

    def __init__(self, trees: format.Packed) -> None:
        self._trees = trees
        values = trees.values
        splits = trees.splits.reshape(-1, format.SPLIT_WORDS).copy()
        thresholds = splits[:, format.THRESHOLD].view(np.float32).copy()
        self.ranks = np.empty(values.shape[::-1], dtype=np.uint32)
        for j, own in enumerate(_splits_by_column(splits[:, format.COLUMN], len(values))):
            if trees.coded[j]:  # its splits keep their sets
                self.ranks[:, j] = values[j]
                continue
            cuts, cut_of = np.unique(thresholds[own], return_inverse=True)
            intervals = cuts.searchsorted(values[j])
            n_ranks_up_to = np.cumsum(np.bincount(intervals, minlength=len(cuts)) > 0)
            self.ranks[:, j] = n_ranks_up_to[intervals] - 1
            splits[own, format.THRESHOLD] = n_ranks_up_to[cut_of]
        self._splits = splits.ravel()

    def sums(self, rows: Array, raw: Array, columns: Array, edges: Array) -> Array:
        """Return ranks × rows × sums, given the unshuffled ``raw`` sums of these rows.

        The ranks of ``columns[k]`` are at ``edges[k]`` up to ``edges[k + 1]``.
        """
        trees = self._trees
        whole = np.zeros(self.ranks.shape[1], dtype=U)
        whole[columns] = edges[:-1].astype(U) << TO_START | edges[1:].astype(U)
        steps = np.zeros((raw.shape[1], len(rows), edges[-1] + 1))
        steps[..., 0] = raw.T
        are_small = self._splits.nbytes < CACHED_TREES
        _sweep_ranges(
            ranks=self.ranks[rows],
            splits=self._splits,
            sets=trees.sets,
            leaves=trees.leaves,
            roots=trees.roots,
            first_sum=trees.first_sum,
            leaf_width=trees.leaf_width,
            whole=whole,
            block=_BLOCK_FOR_SMALL_TREES if are_small else _BLOCK_FOR_LARGE_TREES,
            sums=steps,
        )
        return steps.T


def _splits_by_column(column: Array, n_columns: int) -> list[Array]:
    order = np.argsort(column.astype(np.min_scalar_type(n_columns)), kind="stable")
    return np.split(order, np.cumsum(np.bincount(column, minlength=n_columns))[:-1])


@compiled()
def _sweep_ranges(
    ranks: Array,
    splits: Array,
    sets: Array | None,
    leaves: Array,
    roots: Array,
    first_sum: Array,
    leaf_width: int,
    whole: Array,
    block: int,
    sums: Array,
) -> None:
    """``whole`` is each column's range in the last axis of ``sums``, and empty if not wanted."""
    n_rows, n_columns = ranks.shape
    starts = whole >> TO_START
    staying = np.empty((block, n_columns), U)  # the range that is still on the row's own path
    staying[:] = whole
    room = block * sums.shape[2] + 2
    items = np.empty((room, 2), U)
    divided = np.empty((room, 2), U)
    arrived = np.empty((room, 2), U)
    walk = np.empty(block, U)
    own = np.empty(block, np.uint32)
    for start in range(0, n_rows, block):
        rank = ranks[start : start + block]
        out = sums[:, start : start + block]
        for tree in range(len(roots)):
            # Walk the rows' own paths, and collect the ranges that leave them.
            count = start_walk(walk, own, roots[tree], len(rank))
            n_items = ZERO
            while count:
                kept = ZERO
                for k in range(count):
                    at = walk[k] >> TO_LINK
                    row = walk[k] & ROW
                    j = U(splits[at])
                    right = _goes_right(rank[row, j], splits, sets, at)
                    low, high = _cut(staying[row, j], starts[j] + splits[at + THRESHOLD])
                    leaving = low if right else high
                    staying[row, j] = high if right else low
                    other = U(splits[at + RIGHT - right])
                    divided[n_items, 0] = other << TO_LINK | j << TO_COLUMN | row
                    divided[n_items, 1] = leaving
                    n_items += _is_filled(leaving)
                    child = splits[at + LEFT + right]
                    own[row] = child
                    walk[kept] = U(child) << TO_LINK | row
                    kept += U(child < LEAF)
                count = kept

            # Some of those items are at a leaf already.
            n_arrived = ZERO
            for k in range(n_items):
                item = divided[k, 0]
                j = (item & LOW32) >> TO_COLUMN
                staying[item & ROW, j] = whole[j]
                count, n_arrived = _file(item, divided[k, 1], items, count, arrived, n_arrived)

            # Walk the others down.
            while count:
                kept = ZERO
                for k in range(count):
                    at = items[k, 0] >> TO_LINK
                    tag = items[k, 0] & LOW32  # the column and the row
                    span = items[k, 1]
                    j = U(splits[at])
                    if j != tag >> TO_COLUMN:
                        right = _goes_right(rank[tag & ROW, j], splits, sets, at)
                        item = U(splits[at + LEFT + right]) << TO_LINK | tag
                    else:
                        low, span = _cut(span, starts[j] + splits[at + THRESHOLD])
                        item = U(splits[at + LEFT]) << TO_LINK | tag
                        kept, n_arrived = _file(item, low, divided, kept, arrived, n_arrived)
                        item = U(splits[at + RIGHT]) << TO_LINK | tag
                    kept, n_arrived = _file(item, span, divided, kept, arrived, n_arrived)
                items, divided = divided, items
                count = kept

            # Note a step at each end of each range.
            for s in range(leaf_width):
                steps = out[first_sum[tree] + s]
                for k in range(n_arrived):
                    row = arrived[k, 0] & ROW
                    span = arrived[k, 1]
                    new = leaves[(arrived[k, 0] >> TO_LINK ^ LEAF) + U(s)]
                    old = leaves[(own[row] ^ LEAF) + U(s)]
                    steps[row, span >> TO_START] += new - old
                    steps[row, span & LOW32] -= new - old

        for s, row in np.ndindex(out.shape[:2]):
            total = 0.0
            for k in range(sums.shape[2]):
                total += sums[s, start + row, k]
                sums[s, start + row, k] = total


@compiled(_nrt=False)
def _goes_right(rank: int, splits: Array, sets: Array | None, at: np.uint64) -> np.uint64:
    test = splits[at + THRESHOLD]
    if sets is not None and is_set(test):
        return is_outside(U(rank), sets, test)
    return U(rank >= test)


@compiled()
def _cut(span: np.uint64, at: np.uint64) -> tuple[np.uint64, np.uint64]:
    """Return the part of a range that is below ``at``, and the rest."""
    start = span >> TO_START
    stop = span & LOW32
    at = min(max(at, start), stop)
    return start << TO_START | at, at << TO_START | stop


@compiled()
def _is_filled(span: np.uint64) -> np.uint64:
    return U(span >> TO_START != span & LOW32)


@compiled(_nrt=False)
def _file(
    item: np.uint64, span: np.uint64, going: Array, n_going: int, arrived: Array, n_arrived: int
) -> tuple[np.uint64, np.uint64]:
    """Put an item on the list where it belongs, if on any, and return the new lengths."""
    going[n_going, 0] = arrived[n_arrived, 0] = item
    going[n_going, 1] = arrived[n_arrived, 1] = span
    ended = _is_filled(span) & item >> TO_LEAF_BIT
    return n_going + _is_filled(span) - ended, n_arrived + ended
