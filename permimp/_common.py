"""Type names and small helpers that every layer uses."""

import inspect
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from sklearn import get_config

Array: TypeAlias = NDArray[Any]
Outputs: TypeAlias = dict[str, Array]  # by the name of the model's method


LANES = 16  # numbers that a kernel handles at once
LINE = 8  # float64 values in a cache line


class Declined(Exception):
    """A fast path does not apply. The message says why, and a slower one takes over."""


def budget() -> int:
    """Return the bytes that one worker may use, besides copies of X."""
    return int(min(256, get_config()["working_memory"]) * 2**20)


def fitting(item_bytes: float, share: int, extra: int = 0) -> int:
    """Return how many items fit in ``1 / share`` of the budget plus ``extra``, and at least one."""
    return max(1, int((budget() + extra) / share / max(item_bytes, 1)))


def slices(length: int, step: int) -> Iterator[slice]:
    """Cut ``range(length)`` into pieces of ``step``."""
    for start in range(0, length, step):
        yield slice(start, min(start + step, length))


def aligned_zeros(size: int, dtype: Any = float) -> Array:
    """Return zeros that start on a cache line."""
    array = np.zeros(size + 16, dtype=dtype)
    skip = -array.ctypes.data % 64 // array.itemsize
    return array[skip : skip + size]


def kind_of(value: object) -> str:
    """Name an object's exact type as ``package.Class``, without importing the package."""
    return f"{type(value).__module__.partition('.')[0]}.{type(value).__qualname__}"


def listing(items: Sequence[object], most: int = 5) -> str:
    """Quote the first few items, for a message."""
    shown = ", ".join(repr(item) for item in items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most} more"


def warn(message: str) -> None:
    """Warn, pointing at the first caller outside this package."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("permimp."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, UserWarning, stacklevel=level)
