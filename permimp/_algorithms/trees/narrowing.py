"""Values and thresholds in float32, which compare just as the library's own do."""

import numpy as np

from permimp._utils.arrays import Array, slices
from permimp._utils.memory import Share, items_per_chunk


def as_float32(values: Array, column: Array, threshold: Array) -> tuple[Array, Array]:
    """Return the values, as columns × rows, and the threshold of each split."""
    with np.errstate(over="ignore"):
        narrow = _transposed(values)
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


def _transposed(values: Array) -> Array:
    """Turn a few rows at a time, so that they stay in the cache."""
    narrow = np.empty(values.shape[::-1], dtype=np.float32)
    for rows in slices(len(values), items_per_chunk(values[:1].nbytes, Share.SMALL_CACHE)):
        narrow[:, rows] = values[rows].T
    return narrow


def _occurs(sought: Array, column: Array, values: Array) -> Array:
    """Tell whether each number is among its column's values, by bisecting for all at once."""
    ordered = np.sort(values, axis=1).ravel()
    n_left = values.shape[1]
    at = column.astype(np.intp) * n_left
    while n_left > 1:
        half = n_left // 2
        at += half * (ordered[at + half] <= sought)
        n_left -= half
    return ordered[at] == sought
