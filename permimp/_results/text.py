"""Names and numbers as short text."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any
from unicodedata import combining, east_asian_width

import numpy as np

from permimp._utils.arrays import Array

_MISSING = ("nan", "None", "<NA>", "NaT")  # as each container writes it
_MOST_DECIMALS = 8
_MOST_ZEROS = 5  # after the last digit that counts
_MOST_DIGITS = 17  # that a float has
_LEAST_IN_THOUSANDS = 1e4  # so that a year stays as it is
_UNITS = {1e12: "T", 1e9: "B", 1e6: "M", 1e3: "k"}
_LARGEST_PLAIN = 1e15


def width_of(text: str) -> int:
    """Count the columns that a text takes in a terminal."""
    return sum(map(_character_width, text))


def _character_width(character: str) -> int:
    if east_asian_width(character) in ("W", "F"):
        return 2
    return 0 if combining(character) else 1


def printable(text: str) -> str:
    """Put a text on one line, with nothing that could steer a terminal."""
    return "".join(c if c.isprintable() else " " for c in text)


def shorten(name: str, width: int) -> str:
    """Put a name on one line, and cut its middle: both ends tell features apart."""
    name = printable(name)
    shown = name
    keep = min(len(name), width)
    while width_of(shown) > width:
        keep -= 1
        tail = keep // 3
        shown = name[: keep - tail] + "…" + name[len(name) - tail :]
    return shown


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def number_style(values: Array, digits: int) -> str:
    """Return one format for all the values, which gives the largest so many digits."""
    largest = np.abs(values[np.isfinite(values)]).max(initial=0) or 1
    decimals = digits - 1 - int(np.floor(np.log10(largest)))
    if -_MOST_ZEROS <= decimals <= _MOST_DECIMALS:
        return f"z.{max(decimals, 0)}f"
    return f"z.{digits - 1}e"


def is_missing(value: Any) -> bool:
    return not isinstance(value, str) and str(value) in _MISSING


def value_text(value: Any, digits: int = 4) -> str:
    """Write a value of X. A number keeps its whole part, and has at least so many digits."""
    if is_missing(value):
        return "missing"
    if isinstance(value, np.datetime64 | datetime):
        return _date_text(value)
    if isinstance(value, np.timedelta64):
        return f"{value_text(value / np.timedelta64(1, 'D'), digits)} days"
    if not isinstance(value, float | np.floating):
        return str(value)
    if 10 ** (digits - 1) <= abs(float(value)) < _LARGEST_PLAIN:
        return f"{value:.0f}"
    return f"{value:z.{digits}g}"


def _date_text(value: Any) -> str:
    if isinstance(value, np.datetime64):
        text = str(value.astype("datetime64[m]")).replace("T", " ")
    else:
        text = f"{value:%Y-%m-%d %H:%M}"
    return text.removesuffix(" 00:00")


def distinct_texts(values: Sequence[Any] | Array, digits: int) -> list[str]:
    """Write values of X, with more digits if that is needed to tell them apart."""
    for enough in range(digits, _MOST_DIGITS + 1):
        texts = [value_text(value, enough) for value in values]
        if len(set(texts)) == len(texts):
            break
    return texts


def tick_texts(numbers: Array) -> list[str]:
    """Write distinct numbers for an axis, such as "50k" and "100k"."""
    largest = np.abs(numbers).max(initial=0)
    least_step = np.diff(numbers).min(initial=np.inf)
    for unit, suffix in _UNITS.items():
        fits = max(unit, _LEAST_IN_THOUSANDS) <= largest < _LARGEST_PLAIN
        if fits and least_step >= unit / 100:
            texts = distinct_texts(numbers / unit, digits=3)
            return [text if text == "0" else text + suffix for text in texts]
    return distinct_texts(numbers, digits=4)
