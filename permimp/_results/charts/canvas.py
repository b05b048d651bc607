"""Axes, colours and text that all charts share. They follow the style that is in force."""

import textwrap
from collections.abc import Sequence
from math import ceil
from typing import Any

import numpy as np

from permimp._results.text import shorten
from permimp._utils.arrays import Array
from permimp._utils.checks import check_count

GREY = "0.62"
PLAIN = {"parse_math": False, "usetex": False}  # names are text, whatever signs they hold
LONGEST_NAME = 45
LONGEST_LABEL = 30  # under a column
LETTER_INCHES = 0.08  # the usual width of a letter
WIDE_LETTER_INCHES = 0.1  # the same where texts must not touch
ROW_MARGIN = 0.6  # above the first row and below the last, in rows

_ROWS_IN_SIGHT = 60  # the foot of a longer chart needs scrolling
_LETTERS_ACROSS = 80  # in one line of the label under the rows
_KEY_ROWS = 20
_MOST_TEXT_SHARE = 0.4  # of the width, for the values beside the bars
_LEAST_SLANTED_INCHES = 0.2  # between slanted labels


def new_axes(ax: Any, size: tuple[float, float]) -> Any:
    """Return the caller's axes, or new ones of this size in inches, in ``ax`` if it is a figure."""
    if hasattr(ax, "set_size_inches"):
        ax.set_size_inches(size)
        return ax.add_subplot()
    if ax is not None:
        return ax
    try:
        import matplotlib.pyplot as plt
    except ImportError as error:
        raise ImportError(
            'Charts need matplotlib. Install it, or permimp with its "plot" extra.'
        ) from error
    return plt.subplots(figsize=size, layout="constrained")[1]


def divide(ax: Any, count: int, n_columns: int, **shared: Any) -> list[Any]:
    """Cut the place of ``ax`` into panels. It becomes the first of them."""
    if count == 1:
        return [ax]
    place = ax.get_subplotspec()
    shape = ceil(count / n_columns), n_columns
    if place is None:
        left, bottom, right, top = ax.get_position().extents
        grid = ax.figure.add_gridspec(*shape, left=left, bottom=bottom, right=right, top=top)
    else:
        grid = place.subgridspec(*shape)
    ax.set_subplotspec(grid[0])
    return [ax, *(ax.figure.add_subplot(grid[k], **shared) for k in range(1, count))]


def ink(ax: Any) -> Any:
    """Return the colour of text, which is light in a dark theme."""
    return ax.xaxis.label.get_color()


def palette(count: int) -> list[Any]:
    """Return distinct colours: those of the style if it has enough."""
    from matplotlib import colormaps, rcParams

    if count <= len(rcParams["axes.prop_cycle"]):
        return [f"C{k}" for k in range(count)]
    rainbow = colormaps["turbo"]
    rainbow = rainbow.resampled(max(rainbow.N, 2 * count))
    return list(rainbow(np.linspace(0.08, 0.95, count)))  # both ends are almost black


def count_shown(names: Sequence[Any], top: int | None) -> int:
    check_count("top", top, also=[None])
    return min(top or len(names), len(names))


def name_inches(names: Sequence[str]) -> float:
    return LETTER_INCHES * max(len(shorten(name, LONGEST_NAME)) for name in names)


def named_rows(names: Sequence[str], top: int | None, ax: Any, inches: float) -> tuple[Any, int]:
    """Return axes with the names down the side, and their count. A row is ``inches`` high."""
    count = count_shown(names, top)
    width = 6.8 + name_inches(names[:count])
    height = 1.5 + inches * count
    ax = new_axes(ax, (width, height))
    ax.set_yticks(range(count), [shorten(name, LONGEST_NAME) for name in names[:count]], **PLAIN)
    say_hidden(ax, count, len(names))
    return ax, count


def subtitle(ax: Any, text: str, side: str = "left") -> None:
    """Write above the axes, as large as the label of an axis."""
    ax.set_title(text, loc=side, size=ax.xaxis.label.get_size(), **PLAIN)


def say_hidden(ax: Any, count: int, total: int) -> None:
    if count < total:
        subtitle(ax, f"Top {count} of {total}; {total - count} hidden", "right")


def finish_rows(ax: Any, label: str, legend: str, count: int, origin: float = 0) -> Any:
    ax.axvline(origin, color=ink(ax), linewidth=0.8)
    label = textwrap.fill(label, _LETTERS_ACROSS)
    ax.set_xlabel(label + (f"\n({legend})" if legend else ""), **PLAIN)
    ax.set_ylim(count - 1 + ROW_MARGIN, -ROW_MARGIN)
    ax.spines[["top", "right", "left"]].set_visible(False)
    ax.tick_params(axis="y", length=0)
    if count > _ROWS_IN_SIGHT:
        ax.tick_params(axis="x", top=True, labeltop=True)
    return ax


def finite(values: Array) -> Array:
    """Put NaN, which is not drawn, in place of infinity."""
    return np.where(np.isfinite(values), values, np.nan)


def value_texts(means: Array, ends: Array, style: str) -> list[str]:
    """Write the means, and mark those whose interval has no bounds, since it cannot be drawn."""
    unbounded = np.isfinite(means) & np.isinf(ends).any(axis=1)
    return [
        format(mean, style) + (" ± ∞" if is_unbounded else "")
        for mean, is_unbounded in zip(means, unbounded, strict=True)
    ]


def write_values(
    ax: Any, texts: Sequence[str], ends: Array, places: Array, points_away: int = 4
) -> None:
    """Write each text to the right of its bar's end, and make room for them."""
    ends = np.where(np.isfinite(ends), ends, 0)
    style = {
        "xytext": (points_away, 0),
        "textcoords": "offset points",
        "va": "center",
        "size": "small",
    }
    for text, end, place in zip(texts, ends, places, strict=True):
        ax.annotate(text, (end, place), color=ink(ax), **style, **PLAIN)
    ax.autoscale(axis="x")
    low, high = ax.get_xlim()
    n_letters = max(map(len, texts), default=0) + 2  # with a space on each side
    text_share = min(_MOST_TEXT_SHARE, WIDE_LETTER_INCHES * n_letters / inches_of(ax)[0])
    longest_bar = ends.max(initial=low) - low
    ax.set_xlim(low, max(high, low + longest_bar / (1 - text_share)))


def inches_of(ax: Any) -> Array:
    """Return the width and the height of the axes."""
    return ax.get_position().size * ax.figure.get_size_inches()


def name_columns(ax: Any, places: Any, names: Sequence[str], **style: Any) -> None:
    """Write names along the foot, slanted or upright if they would touch."""
    labels = [shorten(name, LONGEST_LABEL) for name in names]
    inches = inches_of(ax)[0] / max(len(labels), 1)
    if inches < _LEAST_SLANTED_INCHES:
        style |= {"rotation": 90, "size": "x-small"}
    elif WIDE_LETTER_INCHES * max(map(len, labels), default=0) > inches:
        style |= {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
    ax.set_xticks(places, labels, **style, **PLAIN)


def add_legend(ax: Any, handles: Sequence[Any], titles: Sequence[str]) -> None:
    """Put a key beside the axes, where it hides nothing. A title may start with an underscore."""
    place = {"loc": "upper left", "bbox_to_anchor": (1.01, 1)}
    n_columns = ceil(len(titles) / _KEY_ROWS)
    key = ax.legend(handles, [""] * len(titles), ncols=n_columns, frameon=False, **place)
    for text, title in zip(key.get_texts(), titles, strict=True):
        text.set(text=shorten(title, LONGEST_NAME), **PLAIN)
