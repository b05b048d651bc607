"""The one tree format. Readers fill in an ``Ensemble``, and compiled code walks a ``Packed``.

Packing has two steps. ``link`` needs only the model, and ``pack_values`` adds the data.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from permimp._algorithms.links import Links
from permimp._data import Table
from permimp._utils.arrays import Array, slices
from permimp._utils.errors import Declined
from permimp._utils.memory import Share, items_per_chunk

COLUMN, THRESHOLD, LEFT, RIGHT = range(4)  # the words of a packed split
SPLIT_WORDS = 4
LEAF = 1 << 31  # marks a link to a leaf
SMALL_TREE = 256  # nodes
_NARROW_LEAF = 16  # values

SET_BITS = 22  # hold the position of a set
SET = 0x1FF << SET_BITS  # as a float32 this is a NaN, so no real threshold looks like it
WORD_BITS = 64

_LARGEST_CODE = 2**31 - 1
_EXACT_BITS = 51  # a float64 has 53, which leaves room for differences of sums
_FLOAT32_ROUNDING = 1e-9  # a relative rounding above this means that the model computes in float32
_SAFETY = 4  # a factor on estimates of rounding errors


@dataclass(frozen=True)
class CategorySplits:
    """The nodes that split on a column of category codes. A negative code goes right."""

    nodes: Array
    # From some positions in ``nodes``, all on one column, and distinct codes from 0, to a mask
    # of splits × codes.
    goes_left: Callable[[Array, Array], Array]


def listed_categories(left_codes: Mapping[int, Array]) -> CategorySplits | None:
    """Describe splits that are given by their node and the codes that go left."""
    if not left_codes:
        return None
    lists = list(left_codes.values())

    def goes_left(splits: Array, codes: Array) -> Array:
        chosen = [lists[k] for k in splits.tolist()]
        members = np.concatenate(chosen, dtype=np.intp)
        # The answer gets a spare last column, for the members that are not among the codes.
        place = np.full(members.max(initial=0) + 1, len(codes))
        listed = np.flatnonzero(codes < len(place))
        place[codes[listed]] = listed
        left = np.zeros((len(chosen), len(codes) + 1), dtype=bool)
        left[np.repeat(np.arange(len(chosen)), [*map(len, chosen)]), place[members]] = True
        return left[:, :-1]

    return CategorySplits(np.array(list(left_codes)), goes_left)


@dataclass(frozen=True)
class Ensemble:
    """Trees laid end to end, and the data as they see it.

    A row goes left if ``value <= threshold``, or if ``categories`` says so. NaN goes by
    ``missing_left``. A leaf has a negative ``left``.
    """

    values: Array  # rows × columns, as float32 or float64, whichever the library compares
    sizes: Array  # of the trees, in nodes; each starts with its root
    column: Array
    threshold: Array
    left: Array  # counted from the tree's root
    right: Array
    missing_left: Array
    leaf: Array  # leaves, in the order of the nodes, × sums; ``link`` rounds them in place
    base: Array  # the sums before any tree
    output_links: Links
    first_sum: Array | None = None  # that each tree adds to; by default 0
    categories: CategorySplits | None = None
    sources: Array | None = None  # of the columns of ``values`` in X, if they are reordered
    rounding: float = 2.0**-52  # of the model's own arithmetic
    symmetric: bool = False  # each level has one test, nodes go by level, and NaN goes right
    read_values: Callable[[Table], Array] | None = None  # gives ``values`` for any table like X


@dataclass(frozen=True)
class Linked:
    """The part of the packing that does not depend on the data. See ``Packed`` for the links."""

    column: Array  # of each split
    threshold: Array
    children: Array  # splits × 2: the left link and the right link
    missing_left: Array
    categories: CategorySplits | None
    by_category: Array  # the positions of those splits
    sizes: Array  # of the trees, in nodes
    symmetric: bool
    leaves: Array
    roots: Array
    first_sum: Array
    leaf_width: int
    base: Array
    boundary_tolerance: float


@dataclass(frozen=True)
class Packed:
    """Trees in which a row goes left if ``value <= threshold``, so NaN goes right.

    In a ``coded`` column the values number the categories from 0, with NaN as one of them. Each
    split there has a bit set of the numbers that go left. In place of a threshold, it holds ``SET``
    plus the position of that set in ``sets``.

    A link is the position of a split's first word, or ``LEAF`` plus the position of a leaf's first
    value. Leaves are multiples of one power of two, so sums of them are exact in any order.
    """

    values: Array  # columns × rows, float32, in either order
    splits: Array  # flat uint32: column, bits of the threshold, left link, right link
    sets: Array | None  # uint64; for None, the compiler leaves out the code that tests sets
    coded: Array  # for each column
    leaves: Array
    roots: Array
    first_sum: Array
    leaf_width: int
    base: Array
    boundary_tolerance: float  # how far the model's own sums may be from these
    symmetric: bool
    are_small: bool  # the walks of ``shallow.py`` suit them

    @cached_property
    def depth(self) -> int:
        """The most splits on any path. One that ``_send_missing_left`` added is not counted."""
        splits = self.splits.reshape(-1, SPLIT_WORDS)
        links = self.roots
        depth = 0
        while len(links := links[links < LEAF]):
            left = splits[links // SPLIT_WORDS, LEFT]
            right = splits[links // SPLIT_WORDS, RIGHT]
            inner = np.flatnonzero(right < LEAF)
            added = inner[splits[right[inner] // SPLIT_WORDS, RIGHT] == left[inner]]
            right[added] = splits[right[added] // SPLIT_WORDS, LEFT]
            links = np.append(left, right)
            depth += 1
        return depth


def link(ensemble: Ensemble) -> Linked:
    """Put the splits and the leaves into separate arrays, and join them by links."""
    is_leaf = ensemble.left < 0
    inner = np.flatnonzero(~is_leaf)
    outer = np.flatnonzero(is_leaf)
    width = ensemble.leaf.shape[1]
    most_splits = 2 * len(inner)  # each may get a child for missing values
    if max(SPLIT_WORDS * most_splits, width * len(outer)) >= LEAF:
        raise Declined("the trees are too large")
    links = np.empty(len(is_leaf), dtype=np.uint32)
    links[inner] = np.arange(0, SPLIT_WORDS * len(inner), SPLIT_WORDS, dtype=np.uint32)
    links[outer] = np.arange(LEAF, LEAF + width * len(outer), width, dtype=np.uint32)
    starts = np.cumsum(ensemble.sizes) - ensemble.sizes
    first_split = np.searchsorted(inner, starts)
    root_of = np.repeat(starts, np.diff(first_split, append=len(inner)))
    children = np.empty((len(inner), 2), dtype=np.uint32)
    children[:, 0] = links[ensemble.left[inner] + root_of]
    children[:, 1] = links[ensemble.right[inner] + root_of]

    categories = ensemble.categories
    by_category = np.searchsorted(inner, categories.nodes if categories else inner[:0])
    threshold = ensemble.threshold[inner]
    threshold[by_category] = 0
    if np.isnan(threshold).any():
        raise Declined("a threshold is not a number")
    leaves = np.ascontiguousarray(ensemble.leaf, dtype=float)
    base, boundary_tolerance = _round_to_grid(ensemble, leaves, np.searchsorted(outer, starts))
    first_sum = np.zeros(len(starts)) if ensemble.first_sum is None else ensemble.first_sum
    return Linked(
        column=ensemble.column[inner],
        threshold=threshold,
        children=children,
        missing_left=ensemble.missing_left[inner].astype(bool),
        categories=categories,
        by_category=by_category,
        sizes=ensemble.sizes,
        symmetric=ensemble.symmetric,
        leaves=leaves.ravel(),
        roots=links[starts],
        first_sum=first_sum.astype(np.uint32),
        leaf_width=width,
        base=base,
        boundary_tolerance=boundary_tolerance,
    )


def pack_values(trees: Linked, given: Array) -> Packed:
    """Rewrite the values (rows × columns) and the tests together, so that one rule serves all."""
    values, threshold = _as_float32(given, trees)
    splits = np.empty((len(threshold), SPLIT_WORDS), dtype=np.uint32)
    splits[:, COLUMN] = trees.column
    splits[:, THRESHOLD] = threshold.view(np.uint32)
    splits[:, LEFT] = trees.children[:, 0]
    splits[:, RIGHT] = trees.children[:, 1]

    sets = None
    coded = np.zeros(len(values), dtype=bool)
    if trees.categories is not None:
        at = trees.by_category
        coded[trees.column[at]] = True
        if coded[trees.column].sum() > len(at):
            raise Declined("a column is split both by categories and by thresholds")
        sets, splits[at, THRESHOLD] = _pack_sets(
            trees.categories, trees.column[at], trees.missing_left[at], given, values
        )
    splits, sent = _send_missing_left(splits, values, trees.missing_left)
    n_added = np.diff(sent.searchsorted(np.cumsum(trees.sizes // 2)), prepend=0)
    are_small = (trees.sizes + n_added).max() <= SMALL_TREE and trees.leaf_width <= _NARROW_LEAF
    return Packed(
        values=values,
        splits=splits.ravel(),
        sets=sets,
        coded=coded,
        leaves=trees.leaves,
        roots=trees.roots,
        first_sum=trees.first_sum,
        leaf_width=trees.leaf_width,
        base=trees.base,
        boundary_tolerance=trees.boundary_tolerance,
        symmetric=trees.symmetric,
        are_small=are_small and sets is None,
    )


def _pack_sets(
    splits: CategorySplits, column: Array, missing_left: Array, given: Array, values: Array
) -> tuple[Array, Array]:
    """Return the bit sets, and for each split what stands in place of its threshold.

    ``given`` has the codes, as rows × columns. Their new numbers are written into ``values``.
    """
    sets = []
    n_used = 0
    thresholds = np.empty(len(column), dtype=np.uint32)
    for j in np.unique(column):
        levels, values[j] = np.unique(given[:, j], return_inverse=True)
        valid = np.flatnonzero(levels >= 0)
        codes = np.minimum(levels[valid].astype(float), _LARGEST_CODE).astype(np.intp)
        own = np.flatnonzero(column == j)
        n_words = len(levels) // WORD_BITS + 1
        thresholds[own] = SET + n_used + n_words * np.arange(len(own))
        n_used += n_words * len(own)
        if n_used >= 2**SET_BITS:
            raise Declined("the sets of categories are too large")

        n_bits = WORD_BITS * n_words
        for part in slices(len(own), items_per_chunk(8 * n_bits, Share.BLOCK)):
            left = np.zeros((len(own[part]), n_bits), dtype=bool)
            left[:, valid] = splits.goes_left(own[part], codes)
            if np.isnan(levels[-1]):
                left[:, len(levels) - 1] = missing_left[own[part]]
            sets.append(np.packbits(left, bitorder="little").view("<u8"))
    return np.concatenate(sets), thresholds


def _send_missing_left(splits: Array, values: Array, missing_left: Array) -> tuple[Array, Array]:
    """Give each split that must send NaN left a new right child, which leads NaN back there.

    The child tests ``value <= infinity``, which only NaN fails. Return all the splits, and the
    positions of those that got such a child.
    """
    if not np.isnan(values.max()):
        return splits, np.arange(0)
    has_nan = np.isnan(values.max(axis=1))
    sent = np.flatnonzero(missing_left & has_nan[splits[:, COLUMN]])
    added = splits[sent][:, [COLUMN, THRESHOLD, RIGHT, LEFT]]
    added[:, THRESHOLD] = np.float32(np.inf).view(np.uint32)
    splits[sent, RIGHT] = SPLIT_WORDS * (len(splits) + np.arange(len(sent)))
    return np.vstack([splits, added]), sent


def _round_to_grid(ensemble: Ensemble, leaves: Array, first_leaf: Array) -> tuple[Array, float]:
    """Round the leaves, in place, to the finest grid on which all their sums are exact.

    Return the base on that grid, and how far the model's own sums may be from ours.
    """
    highest = np.maximum.reduceat(leaves, first_leaf)
    lowest = np.minimum.reduceat(leaves, first_leaf)
    largest_sum = np.maximum(highest, -lowest).sum(axis=0) + np.abs(ensemble.base).max()
    if not np.isfinite(largest_sum).all():
        raise Declined("a leaf is not finite")
    has_boundary = bool(ensemble.output_links.to_boundary)
    grid = 2.0 ** (np.frexp(largest_sum)[1] - _EXACT_BITS)
    base = np.rint(ensemble.base / grid) * grid
    # Whole votes add up exactly in the model too, and it breaks their ties by the same rule.
    whole_votes = has_boundary and not base.any() and _are_whole(leaves)
    leaves /= grid
    np.rint(leaves, out=leaves)
    leaves *= grid

    if (whole_votes or not has_boundary) and ensemble.rounding < _FLOAT32_ROUNDING:
        return base, 0.0
    n_trees = len(first_leaf)
    our_error = n_trees * grid.max()
    model_error = _SAFETY * np.sqrt(n_trees) * ensemble.rounding * largest_sum.max()
    return base, _SAFETY * (our_error + model_error)


def _are_whole(leaves: Array) -> bool:
    parts = slices(len(leaves), items_per_chunk(leaves[0].nbytes, Share.CACHE))
    return all((leaves[part] == np.rint(leaves[part])).all() for part in parts)


def _as_float32(values: Array, trees: Linked) -> tuple[Array, Array]:
    """Return the values, as columns × rows, and the threshold of each split.

    Symmetric trees are walked one column at a time. For others, a donor's values lie together.
    """
    column = trees.column
    threshold = trees.threshold
    narrow = np.empty(values.shape[::-1], np.float32, order="C" if trees.symmetric else "F")
    with np.errstate(over="ignore"):
        for rows in slices(len(values), items_per_chunk(values[:1].nbytes, Share.SMALL_CACHE)):
            narrow[:, rows] = values[rows].T
        rounded = threshold.astype(np.float32)
    if values.dtype == np.float32:  # take the largest float32 that is not above the threshold
        above = np.flatnonzero(rounded > threshold)
        rounded[above] = np.nextafter(rounded[above], np.float32(-np.inf))
        return narrow, rounded
    # Rounding keeps the order, but may make a value equal to a threshold that it was above.
    # In a column where the two meet, both are replaced by their rank among the thresholds.
    for j in np.unique(column[_occurs(rounded, column, narrow)]):
        own = column == j
        cuts, rounded[own] = np.unique(threshold[own], return_inverse=True)
        narrow[j] = np.where(np.isnan(narrow[j]), np.nan, cuts.searchsorted(values[:, j]))
    return narrow, rounded


def _occurs(sought: Array, column: Array, values: Array) -> Array:
    """Tell whether each number is among its column's values, by bisecting for all at once."""
    found = np.zeros(len(sought), dtype=bool)
    for rows in slices(values.shape[1], items_per_chunk(values[:, 0].nbytes, Share.BATCH)):
        ordered = values[:, rows].copy()
        ordered.sort(axis=1)
        n_left = ordered.shape[1]
        at = column.astype(np.intp) * n_left
        while n_left > 1:
            half = n_left // 2
            at += half * (ordered.take(at + half) <= sought)
            n_left -= half
        found |= ordered.take(at) == sought
    return found
