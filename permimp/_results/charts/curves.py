"""Partial dependence, as a small panel for each curve, or a map for each pair of columns."""

from collections.abc import Mapping
from datetime import UTC
from itertools import product
from math import ceil
from typing import Any, NamedTuple

import numpy as np

from permimp._results.charts import canvas
from permimp._results.charts.canvas import PLAIN
from permimp._results.records import CurveDetails, Meaning
from permimp._results.text import distinct_texts, shorten, tick_texts
from permimp._utils.arrays import Array

_PANEL_WIDTH = 3.0  # inches
_PANEL_HEIGHT = 2.6
_MOST_LEVELS = 12
_MOST_DOTS = 12  # a number with no more values than this is drawn whole, with a dot at each
_LONGEST_LEVEL = 18
_MOST_TICKS = 5
_WORTH_CUTTING = 0.75  # if the central range takes more of the axis than this, all is drawn
_PADDING = 0.04  # as a share of the range that is drawn
_TO_MISSING = 0.27  # from the end of that range to the point for missing values
_LETTERS_ACROSS = 32  # that fit side by side under a panel

_MAP_WIDTH = 4.8  # inches
_MAP_HEIGHT = 3.9
_MOST_MAPS_ACROSS = 3
_MOST_OUTPUTS = 12
_MOST_LEVEL_TICKS = 25
_MOST_NUMBER_TICKS = 7


class _Axis(NamedTuple):
    """Where a curve goes in its panel."""

    points: Array  # the position of each value
    means: Array  # values × outputs
    low: float  # the range that is drawn
    high: float
    ticks: list[float]
    labels: list[str]
    remark: str  # on what is left out
    style: dict[str, Any]


def draw_curves(
    curves: Mapping[str, tuple[Array, Array]],
    meaning: Meaning,
    *,
    response: str,
    top: int | None,
    ax: Any,
) -> Any:
    """``curves`` are in the order in which to draw them."""
    count = canvas.count_shown(list(curves), top)
    n_columns = min(count, 3 if count <= 9 else 5)
    width = 1.2 + _PANEL_WIDTH * n_columns + (1 if len(meaning.outputs) > 1 else 0)
    ax = canvas.new_axes(ax, (width, 0.6 + _PANEL_HEIGHT * ceil(count / n_columns)))
    panels = canvas.divide(ax, count, n_columns, sharey=ax)

    label = f"Mean {response}"
    if len(meaning.outputs) == 1 and meaning.outputs[0]:
        label += f"\nof {shorten(meaning.outputs[0], canvas.LONGEST_LABEL)}"
    in_sight = []
    has_deciles = False
    for k, (panel, name) in enumerate(zip(panels, curves, strict=False)):
        details = meaning.curve_details.get(name, CurveDetails())
        has_deciles |= "deciles" in details
        lines, heights = _draw_curve(panel, *curves[name], details)
        in_sight.append(heights)
        panel.set_xlabel(shorten(name, canvas.LONGEST_LABEL), **PLAIN)
        panel.spines[["top", "right"]].set_visible(False)
        panel.tick_params(axis="y", labelleft=k % n_columns == 0)
        if k % n_columns == 0:
            panel.set_ylabel(label, **PLAIN)
    _fit_heights(ax, np.concatenate(in_sight))
    ax.figure.align_xlabels(panels)

    if len(lines) > 1:
        canvas.add_legend(panels[n_columns - 1], lines, meaning.outputs)
    heading = "Partial dependence"
    if count < len(curves):
        heading += f": top {count} of {len(curves)}"
    if has_deciles:
        heading += " (marks: deciles)"
    canvas.subtitle(ax, heading + "\n")  # above the panel's own remark
    return ax


def _draw_curve(
    ax: Any, values: Array, means: Array, details: CurveDetails
) -> tuple[list[Any], Array]:
    """Return a line for each output, and the heights that are in sight."""
    means = means.reshape(len(means), -1)
    is_number = "deciles" in details or values.dtype.kind in "fiuMm"
    axis = (_number_axis if is_number else _level_axis)(values, means, details)
    colours = canvas.palette(means.shape[1])
    span = axis.high - axis.low or 1
    padding = _PADDING * span if is_number else 0.5

    lines = []
    heights = [axis.means.ravel()]
    for output, colour in zip(axis.means.T, colours, strict=True):
        lines += ax.plot(axis.points, output, color=colour, **axis.style)
    if "deciles" in details:
        deciles = _positions(details["deciles"])
        ax.vlines(
            deciles, 0, 0.05, canvas.ink(ax), linewidth=0.8, transform=ax.get_xaxis_transform()
        )

    ticks = axis.ticks
    labels = axis.labels
    right = axis.high + padding
    if "at_missing" in details:
        place = axis.high + (_TO_MISSING * span if is_number else 1)
        at_missing = np.atleast_1d(details["at_missing"])
        ax.scatter(np.full(len(colours), place), at_missing, c=colours, marker="D", s=22)
        heights.append(at_missing)
        ticks = [*ticks, place]
        labels = [*labels, "missing"]
        right = place + padding

    _label_ticks(ax, ticks, labels)
    ax.set_xlim(axis.low - padding, right)
    ax.set_title(axis.remark, loc="right", size="small", **PLAIN)
    return lines, np.concatenate(heights)


def _level_axis(values: Array, means: Array, details: CurveDetails) -> _Axis:
    """Show the commonest levels, in the order of the curve."""
    shares = details.get("shares", np.ones(len(values)))
    shown = np.sort(np.argsort(-shares, kind="stable")[:_MOST_LEVELS])
    n_hidden = details.get("n_values", len(values)) - len(shown)
    which = "commonest" if "shares" in details else "first"
    places = np.arange(len(shown))
    return _Axis(
        points=places,
        means=means[shown],
        low=0,
        high=len(shown) - 1,
        ticks=[float(place) for place in places],
        labels=[shorten(text, _LONGEST_LEVEL) for text in distinct_texts(values[shown], digits=4)],
        remark=f"{len(shown)} {which} levels; {n_hidden:,} hidden" if n_hidden else "",
        style={"linestyle": "none", "marker": "o"},
    )


def _number_axis(values: Array, means: Array, details: CurveDetails) -> _Axis:
    """Show the central range, so that a few outliers do not take most of the panel."""
    points = _positions(values)
    finite = points[np.isfinite(points)]
    low = finite[0] if len(finite) else 0.0
    high = finite[-1] if len(finite) else 0.0
    remarks = []
    style = {"marker": "."} if details.get("n_values", len(values)) <= _MOST_DOTS else {}
    central = _positions(details.get("central_range", values[:0]))
    if not style and len(central) and 0 < central[1] - central[0] < _WORTH_CUTTING * (high - low):
        remarks.append("central 95% of the rows")
        low, high = central
        inside = np.unique(np.clip(points, low, high))
        means = np.column_stack([np.interp(inside, points, output) for output in means.T])
        points = inside

    if _are_dates(values):
        zone = getattr(values[0], "tzinfo", None)
        ticks, labels = _date_ticks(low, high, zone)
        remarks += [str(zone)] if zone else []
    else:
        ticks, labels = _number_ticks(low, high, whole=bool((finite % 1 == 0).all()))
        remarks += ["days"] if values.dtype.kind == "m" else []
    return _Axis(
        points=points,
        means=means,
        low=low,
        high=high,
        ticks=ticks,
        labels=labels,
        remark="; ".join(remarks),
        style=style,
    )


def _are_dates(values: Array) -> bool:
    """Among numbers and dates, only dates with a zone are objects."""
    return values.dtype.kind in "MO"


def _positions(values: Array) -> Array:
    """Return numbers as floats, and dates and durations in days."""
    from matplotlib.dates import date2num

    if _are_dates(values):
        return date2num(values)
    return values / np.timedelta64(1, "D") if values.dtype.kind == "m" else values.astype(float)


def _number_ticks(low: float, high: float, whole: bool) -> tuple[list[float], list[str]]:
    from matplotlib.ticker import MaxNLocator

    ticks = np.array([low])
    if low < high:
        locator = MaxNLocator(_MOST_TICKS, steps=[1, 2, 2.5, 5, 10], integer=whole)
        ticks = np.asarray(locator.tick_values(low, high))
        padding = _PADDING * (high - low)
        ticks = ticks[(low - padding <= ticks) & (ticks <= high + padding)]
    return ticks.tolist(), tick_texts(ticks)


def _date_ticks(low: float, high: float, zone: Any) -> tuple[list[float], list[str]]:
    from matplotlib.dates import AutoDateLocator, num2date

    zone = zone or UTC
    ticks = [low]
    if low < high:
        locator = AutoDateLocator(zone, minticks=2, maxticks=_MOST_TICKS + 2)
        found = locator.tick_values(num2date(low, zone), num2date(high, zone))
        ticks = [tick for tick in found if low <= tick <= high]
    moments = num2date(ticks, zone)
    # Leave out the parts that are only a start: "2020-03-01 00:00" is "2020-03".
    labels = [f"{moment:%Y-%m-%d %H:%M:%S}" for moment in moments]
    for start in (":00", " 00:00", "-01", "-01"):
        if not all(label.endswith(start) for label in labels):
            break
        labels = [label.removesuffix(start) for label in labels]
    return ticks, labels


def _label_ticks(ax: Any, ticks: list[float], labels: list[str]) -> None:
    longest = max((len(label) for label in labels if label != "missing"), default=0)
    style: dict[str, Any] = {}
    if len(labels) * (longest + 1) > _LETTERS_ACROSS:
        style = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    ax.set_xticks(ticks, labels, size="small", **style, **PLAIN)


def _fit_heights(ax: Any, heights: Array) -> None:
    """Fit the shared vertical axis to what is in sight, with room for the marks of the deciles."""
    heights = heights[np.isfinite(heights)]
    if len(heights) and (span := np.ptp(heights)):
        ax.set_ylim(heights.min() - 3 * _PADDING * span, heights.max() + _PADDING * span)


def draw_surfaces(
    surfaces: Mapping[str, tuple[Array, Array, Array]],
    meaning: Meaning,
    *,
    response: str,
    top: int | None,
    ax: Any,
) -> Any:
    """The cells are of one size. So where the values are quantiles, outliers take little room."""
    names = list(surfaces)[: canvas.count_shown(list(surfaces), top)]
    outputs = meaning.outputs[:_MOST_OUTPUTS]
    count = len(names) * len(outputs)
    n_columns = min(len(outputs) if len(outputs) > 1 else count, _MOST_MAPS_ACROSS)
    size = _MAP_WIDTH * n_columns + 0.4, _MAP_HEIGHT * ceil(count / n_columns) + 0.3
    ax = canvas.new_axes(ax, size)
    panels = canvas.divide(ax, count, n_columns)

    for panel, (name, output) in zip(panels, product(names, range(len(outputs))), strict=True):
        first, second, means = surfaces[name]
        cells = means.reshape(len(first), len(second), -1)[..., output]
        image = panel.imshow(cells.T, origin="lower", aspect="auto", interpolation="nearest")
        label = f"Mean {response}"
        if outputs[output]:
            label += f" of {shorten(outputs[output], canvas.LONGEST_LABEL)}"
        panel.figure.colorbar(image, ax=panel, pad=0.02).set_label(label, **PLAIN)

        canvas.name_columns(panel, *_cell_ticks(first), size="small")
        panel.set_yticks(*_cell_ticks(second), size="small", **PLAIN)
        first_name, second_name = meaning.pairs[name]
        panel.set_xlabel(shorten(first_name, canvas.LONGEST_LABEL), **PLAIN)
        panel.set_ylabel(shorten(second_name, canvas.LONGEST_LABEL), **PLAIN)
        panel.grid(False)

    heading = "Partial dependence"
    if len(names) < len(surfaces):
        heading += f": top {len(names)} of {len(surfaces)}"
    if len(outputs) < len(meaning.outputs):
        heading += f", first {len(outputs)} of {len(meaning.outputs)} outputs"
    heading += "\n(numbers by quantile; only the commonest levels)"
    canvas.subtitle(ax, heading)
    return ax


def _cell_ticks(values: Array) -> tuple[Array, list[str]]:
    """Return the cells to label, and their texts. Levels are all named, if there is room."""
    is_level = values.dtype.kind in "OUSb" and not hasattr(values[0], "tzinfo")
    step = ceil(len(values) / (_MOST_LEVEL_TICKS if is_level else _MOST_NUMBER_TICKS))
    places = np.arange(0, len(values), step)
    if values.dtype.kind in "fiu":
        return places, tick_texts(values[places].astype(float))
    texts = distinct_texts(values[places], digits=4)
    return places, [shorten(text, _LONGEST_LEVEL) for text in texts]
