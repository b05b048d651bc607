"""Splits on categories: as a reader describes them, and as bit sets for compiled code.

Packing numbers the values that occur in a column from 0, with NaN as one of them. Each split gets
a bit set of the numbers that go left. In place of a threshold, it holds ``SET`` plus the position
of that set.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from permimp._utils.arrays import Array, slices
from permimp._utils.errors import Declined
from permimp._utils.memory import Share, items_per_chunk

SET_BITS = 22  # hold the position of a set
SET = 0x1FF << SET_BITS  # as a float32 this is a NaN, so no real threshold looks like it
WORD_BITS = 64

_LARGEST_CODE = 2**31 - 1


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


def pack_sets(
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
