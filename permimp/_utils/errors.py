"""Warnings, lists in messages, and the exception that says a fast path does not apply."""

import inspect
import warnings
from collections.abc import Sequence


class Declined(Exception):
    """A fast path does not apply. The message says why, and a slower one takes over."""


def listing(items: Sequence[object], most: int = 5) -> str:
    """Quote the first few items, for a message."""
    shown = ", ".join(repr(item) for item in items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most} more"


def warn(message: str) -> None:
    """Warn, pointing at the first caller outside this package."""
    frame = inspect.currentframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").startswith("permimp."):
        frame = frame.f_back
        level += 1
    warnings.warn(message, UserWarning, stacklevel=level)
