"""Type names for arrays, and ways to cut and lay them out."""

from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Outputs: TypeAlias = dict[str, Array]  # by the name of the model's method


LANES = 16  # numbers that compiled code handles at once
LINE = 8  # float64 values in a cache line
_LINE_BYTES = 64


def slices(length: int, step: int) -> Iterator[slice]:
    """Cut ``range(length)`` into pieces of ``step``."""
    for start in range(0, length, step):
        yield slice(start, min(start + step, length))


def ranges(starts: Array, stops: Array) -> Array:
    """Join ``range(start, stop)`` for each pair."""
    found = np.repeat(stops - np.cumsum(stops - starts), stops - starts)
    found += np.arange(len(found))
    return found


def distinct_rows(*parts: Array) -> Array:
    """Return the positions that are in any part, sorted. ``np.unique`` takes far longer."""
    return np.flatnonzero(np.bincount(np.concatenate(parts)))


def largest_by_row(values: Array) -> Array:
    """Return the largest value of each row. NumPy is ten times slower along short rows."""
    values = values.reshape(len(values), -1)
    return (np.asfortranarray(values) if values.shape[1] <= LANES else values).max(axis=1)


def aligned_zeros(size: int, dtype: Any = float) -> Array:
    """Return zeros that start on a cache line."""
    array = np.zeros(size + LANES, dtype=dtype)
    skip = -array.ctypes.data % _LINE_BYTES // array.itemsize
    return array[skip : skip + size]
