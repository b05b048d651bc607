"""The one tree format. Readers fill in an ``Ensemble``, and compiled code walks a ``Packed``."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from permimp._algorithms.heads import Head
from permimp._data import Table
from permimp._utils.arrays import Array, slices
from permimp._utils.errors import Declined
from permimp._utils.memory import Share, items_per_chunk

LEAF = 1 << 31  # marks a link to a leaf
SMALL_TREE = 256  # nodes
SET_BITS = 22
SET = 0x1FF << SET_BITS  # marks a threshold that stands for a set; as a float32, it is a NaN


@dataclass(frozen=True)
class Ensemble:
    """Trees laid end to end, and the data as they see it.

    A row goes left if ``value <= threshold``, or if its value is in the node's set in
    ``categories``. NaN goes by ``missing_left``. A leaf has a negative ``left``.
    """

    values: Array  # rows × columns, as float32 or float64, whichever the library compares
    sizes: Array  # of the trees, in nodes; each starts with its root
    column: Array
    threshold: Array
    left: Array  # counted from the tree's root
    right: Array
    missing_left: Array
    leaf: Array  # nodes × sums that a tree adds to
    base: Array  # the sums before any tree
    head: Head
    first_sum: Array | None = None  # that each tree adds to; by default 0
    categories: dict[int, Array] = field(default_factory=dict)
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
    categories: dict[int, Array]  # by the position of the split
    first_split: Array  # of each tree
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

    In a ``coded`` column the values number the categories from 0, and a threshold is ``SET`` plus
    the position in ``sets`` of a bit set: that of the categories which go left.

    A link is 4 × the position of a split, or ``LEAF`` plus the position of a leaf's first value.
    Leaves are multiples of one power of two, so sums of them are exact in any order.
    """

    values: Array  # columns × rows, float32
    splits: Array  # flat uint32: column, bits of the threshold, left link, right link
    sets: Array | None  # uint64; for None, the compiler leaves out the code that tests sets
    coded: Array  # for each column
    leaves: Array
    roots: Array
    first_sum: Array
    leaf_width: int
    base: Array
    boundary_tolerance: float  # how far the model's own sums may be from these
    shape: str  # "symmetric", "shallow" if no tree is above SMALL_TREE or has sets, or "any"

    @cached_property
    def depth(self) -> int:
        """The most splits on any path. One that ``_send_missing_left`` added is not counted."""
        splits, links, depth = self.splits.reshape(-1, 4), self.roots, 0
        while len(links := links[links < LEAF]):
            left, right = splits[links // 4, 2:].T
            inner = np.flatnonzero(right < LEAF)
            added = inner[splits[right[inner] // 4, 3] == left[inner]]
            right[added] = splits[right[added] // 4, 2]
            links, depth = np.append(left, right), depth + 1
        return depth


def link(ensemble: Ensemble) -> Linked:
    """Put the splits and the leaves into separate arrays, and join them by links."""
    is_leaf = ensemble.left < 0
    inner = np.flatnonzero(~is_leaf)
    outer = np.flatnonzero(is_leaf)
    width = ensemble.leaf.shape[1]
    if max(8 * len(inner), width * len(outer)) >= LEAF:
        raise Declined("the trees are too large")
    links = np.empty(len(is_leaf), dtype=np.uint32)
    links[inner] = np.arange(0, 4 * len(inner), 4, dtype=np.uint32)
    links[outer] = np.arange(LEAF, LEAF + width * len(outer), width, dtype=np.uint32)
    starts = np.cumsum(ensemble.sizes) - ensemble.sizes
    first_split = np.searchsorted(inner, starts)
    root_of = np.repeat(starts, np.diff(first_split, append=len(inner)))
    children = np.empty((len(inner), 2), dtype=np.uint32)
    children[:, 0] = links[ensemble.left[inner] + root_of]
    children[:, 1] = links[ensemble.right[inner] + root_of]

    by_set = np.searchsorted(inner, [*ensemble.categories])
    threshold = ensemble.threshold[inner]
    threshold[by_set] = 0
    if np.isnan(threshold).any():
        raise Declined("a threshold is not a number")
    first_leaf = np.searchsorted(outer, starts)
    leaves, base, boundary_tolerance = _on_grid(ensemble, ensemble.leaf[outer], first_leaf)
    first_sum = np.zeros(len(starts)) if ensemble.first_sum is None else ensemble.first_sum
    return Linked(
        column=ensemble.column[inner],
        threshold=threshold,
        children=children,
        missing_left=ensemble.missing_left[inner].astype(bool),
        categories=dict(zip(by_set.tolist(), ensemble.categories.values(), strict=True)),
        first_split=first_split,
        sizes=ensemble.sizes,
        symmetric=ensemble.symmetric,
        leaves=leaves.ravel(),
        roots=links[starts],
        first_sum=first_sum.astype(np.uint32),
        leaf_width=width,
        base=base,
        boundary_tolerance=boundary_tolerance,
    )


def pack(ensemble: Ensemble) -> Packed:
    return pack_values(link(ensemble), ensemble.values)


def pack_values(trees: Linked, given: Array) -> Packed:
    """Rewrite the values (rows × columns) and the tests together, so that one rule serves all."""
    by_set = np.array([*trees.categories], dtype=int)
    coded = np.zeros(given.shape[1], dtype=bool)
    coded[trees.column[by_set]] = True
    if len(by_set) and coded[trees.column].sum() > len(by_set):
        raise Declined("a column is split both by sets and by thresholds")
    values, threshold = _as_float32(given, trees.column, trees.threshold)
    splits = np.empty((len(threshold), 4), dtype=np.uint32)
    splits[:, 0] = trees.column
    splits[:, 1] = threshold.view(np.uint32)
    splits[:, 2:] = trees.children
    sets, splits[by_set, 1] = _code_categories(trees, given, values)
    splits, sent = _send_missing_left(splits, values, trees.missing_left)

    n_added = np.diff(np.searchsorted(sent, trees.first_split), append=len(sent))
    if trees.symmetric:
        shape = "symmetric"
    elif (trees.sizes + n_added).max() <= SMALL_TREE and not len(sets):
        shape = "shallow"
    else:
        shape = "any"
    return Packed(
        values=values,
        splits=splits.ravel(),
        sets=sets if len(sets) else None,
        coded=coded,
        leaves=trees.leaves,
        roots=trees.roots,
        first_sum=trees.first_sum,
        leaf_width=trees.leaf_width,
        base=trees.base,
        boundary_tolerance=trees.boundary_tolerance,
        shape=shape,
    )


def splits_by_column(column: Array, n_columns: int) -> list[Array]:
    order = np.argsort(column.astype(np.min_scalar_type(n_columns)), kind="stable")
    return np.split(order, np.cumsum(np.bincount(column, minlength=n_columns))[:-1])


def _as_float32(values: Array, column: Array, threshold: Array) -> tuple[Array, Array]:
    """Return values (transposed) and thresholds in float32 that compare as the given ones do."""
    with np.errstate(over="ignore"):
        narrow, rounded = values.T.astype(np.float32, order="C"), threshold.astype(np.float32)
    if values.dtype == np.float32:  # the largest float32 that is not above the threshold
        above = np.flatnonzero(rounded > threshold)
        rounded[above] = np.nextafter(rounded[above], np.float32(-np.inf))
        return narrow, rounded
    # Rounding keeps the order, but may make a value equal to a threshold that it was above.
    for j in np.unique(column[_occurs(rounded, column, narrow)]):
        own = column == j
        cuts, rounded[own] = np.unique(threshold[own], return_inverse=True)
        narrow[j] = np.where(np.isnan(narrow[j]), np.nan, cuts.searchsorted(values[:, j]))
    return narrow, rounded


def _occurs(sought: Array, column: Array, values: Array) -> Array:
    """Tell whether each number is among its column's values, by bisecting for all at once."""
    ordered, n_rows = np.sort(values, axis=1).ravel(), values.shape[1]
    at = column.astype(np.intp) * n_rows
    while n_rows > 1:
        half = n_rows // 2
        at += half * (ordered[at + half] <= sought)
        n_rows -= half
    return ordered[at] == sought


def _code_categories(trees: Linked, given: Array, values: Array) -> tuple[Array, Array]:
    """Number the categories in ``values``, in place. Return the bit sets and their thresholds."""
    nodes, members = np.array([*trees.categories], dtype=int), [*trees.categories.values()]
    sets, thresholds = [np.zeros(0, dtype=np.uint64)], np.empty(len(nodes), dtype=np.uint32)
    for j in np.unique(trees.column[nodes]):
        levels, values[j] = np.unique(given[:, j], return_inverse=True)
        own = np.flatnonzero(trees.column[nodes] == j)
        start, n_words = sum(map(len, sets)), len(levels) // 64 + 1
        if start + n_words * len(own) >= 2**SET_BITS:
            raise Declined("the sets of categories are too large")
        thresholds[own] = SET + start + n_words * np.arange(len(own))
        for part in slices(len(own), items_per_chunk(8 * 64 * n_words, Share.BLOCK)):
            left = np.zeros((part.stop - part.start, 64 * n_words), dtype=bool)
            left[:, : len(levels)] = _contains([members[k] for k in own[part]], levels)
            if np.isnan(levels[-1]):
                left[:, len(levels) - 1] = trees.missing_left[nodes[own[part]]]
            sets.append(np.packbits(left, bitorder="little").view("<u8"))
    return np.concatenate(sets), thresholds


def _contains(sets: list[Array], levels: Array) -> Array:
    """Return sets × levels, for sets of whole numbers from 0."""
    members = np.concatenate(sets, dtype=np.intp)
    place = np.full(members.max(initial=0) + 1, len(levels))  # a spare one, if it is not a level
    valid = np.flatnonzero((levels >= 0) & (levels < len(place)))
    place[levels[valid].astype(int)] = valid
    found = np.zeros((len(sets), len(levels) + 1), dtype=bool)
    starts = np.arange(0, found.size, found.shape[1])
    found.ravel()[np.repeat(starts, [*map(len, sets)]) + place[members]] = True
    return found[:, :-1]


def _send_missing_left(splits: Array, values: Array, missing_left: Array) -> tuple[Array, Array]:
    """Where NaN must go left, add a split on the right: there, only NaN is not below infinity.

    Return all the splits, and the positions of those that got such a child.
    """
    has_nan = np.isnan(values.max(axis=1))
    if not has_nan.any():
        return splits, np.arange(0)
    sent = np.flatnonzero(missing_left & has_nan[splits[:, 0]])
    checks = splits[sent][:, [0, 1, 3, 2]]
    checks[:, 1] = np.float32(np.inf).view(np.uint32)
    splits[sent, 3] = 4 * (len(splits) + np.arange(len(sent)))
    return np.vstack([splits, checks]), sent


def _on_grid(ensemble: Ensemble, leaves: Array, firsts: Array) -> tuple[Array, Array, float]:
    """Round the leaves and the base to the finest grid on which all their sums are exact."""
    leaves = leaves.astype(float, copy=False)
    bound = np.maximum.reduceat(np.abs(leaves), firsts).sum(axis=0) + np.abs(ensemble.base).max()
    if not np.isfinite(bound).all():
        raise Declined("a leaf is not finite")
    grid = 2.0 ** (np.frexp(bound)[1] - 51)  # leaves room for differences of sums
    rounded = np.rint(leaves / grid) * grid
    base = np.rint(ensemble.base / grid) * grid
    # Whole votes add up exactly in the model too, and it breaks their ties by the same rule.
    whole = not ensemble.head.margins or (not base.any() and (leaves == np.rint(leaves)).all())
    slack = len(firsts) * grid.max() + 4 * np.sqrt(len(firsts)) * ensemble.rounding * bound.max()
    return rounded, base, 0.0 if whole and ensemble.rounding < 1e-9 else 4 * slack
