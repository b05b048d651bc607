"""Checks of the scalar arguments that the entry points share."""

import math
from collections.abc import Collection, Iterable
from decimal import Decimal
from numbers import Integral, Real
from typing import Any

import numpy as np

_GIB = 2**30
_MOST_GIB = 4  # for a result
_LONGEST_FIGURE = 10**15  # from here on, a count is written as a power of ten


def is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def is_collection(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes)


def check_count(name: str, value: Any, least: int = 1, also: Collection[Any] = ()) -> None:
    """Require an integer of at least ``least``, or one of the values in ``also``."""
    if (is_integer(value) and value >= least) or _is_among(value, also):
        return
    others = "".join(f", or {other!r}" for other in also)
    raise ValueError(f"{name} must be an integer of at least {least}{others}; got {value!r}.")


def check_choice(name: str, value: object, choices: Collection[Any]) -> None:
    if not _is_among(value, choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")


def _is_among(value: object, choices: Collection[Any]) -> bool:
    return (value is None or np.isscalar(value)) and value in choices


def check_share(name: str, value: Any, *, ends: bool = False) -> None:
    """Require a number between 0 and 1; ``ends`` admits 0 and 1 themselves."""
    number = isinstance(value, Real) and not isinstance(value, bool)
    if not (number and (0 < value < 1 or (ends and value in (0, 1)))):
        interval = "[0, 1]" if ends else "(0, 1)"
        raise ValueError(f"{name} must be a number in {interval}; got {value!r}.")


def check_positive(name: str, value: Any) -> None:
    """Require a finite number above 0, or None."""
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if value is not None and not (is_number and 0 < value < math.inf):
        raise ValueError(f"{name} must be a number above 0, or None; got {value!r}.")


def check_size(what: str, *shape: int) -> None:
    """Refuse a table of floats that would not fit in memory."""
    size = 8 * math.prod(map(int, shape))
    if size > _MOST_GIB * _GIB:
        raise ValueError(
            f"The result would hold {' × '.join(map(figure, shape))} values "
            f"({figure(size // _GIB)} GiB; the limit on its size is {_MOST_GIB} GiB). "
            f"Lower {what}, or measure fewer feature_groups."
        )


def figure(count: int) -> str:
    return f"{count:,}" if count < _LONGEST_FIGURE else f"{Decimal(int(count)):.1e}"


def count_samples(max_samples: Any, n_rows: int) -> int:
    """Return how many of the rows ``max_samples`` asks for."""
    count = 0
    if is_integer(max_samples):
        count = max_samples
    elif isinstance(max_samples, float | np.floating) and 0 < max_samples <= 1:
        count = int(max_samples * n_rows)
    if not 2 <= count <= n_rows:
        raise ValueError(
            f"max_samples must be a count from 2 to the {n_rows} rows, or a share in (0, 1] "
            f"that leaves at least 2 of them; got {max_samples!r}."
        )
    return count
