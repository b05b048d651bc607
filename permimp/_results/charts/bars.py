"""One result as ranked bars or boxes, and one explained row as a waterfall."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from permimp._results.charts import canvas
from permimp._results.charts.canvas import GREY, ink
from permimp._results.tables import Ranking
from permimp._results.text import capitalised, number_style
from permimp._utils.arrays import Array

_ROW_INCHES = 0.26
_STEP_INCHES = 0.32  # a row of the waterfall
_BAR_HEIGHT = 0.7  # in rows


def draw_ranking(ranking: Ranking, *, kind: str, top: int | None, threshold: Any, ax: Any) -> Any:
    if not isinstance(threshold, Real | None):
        raise TypeError(f"threshold must be a number or None; got {threshold!r}.")
    if kind == "box" and ranking.values.shape[1] == 1:
        raise ValueError('kind="box" needs several repeats, and this result has one. Use "bar".')
    ax, count = canvas.named_rows(ranking.names, top, ax, _ROW_INCHES)
    places = np.arange(count)
    means = ranking.means[:count]
    colours = ["C0" if threshold is None or mean > threshold else GREY for mean in means]
    if threshold is not None:
        ax.axvline(threshold, color="C3", linestyle="--", linewidth=1)

    if ranking.null is not None:
        _boxes(ax, ranking.null[:count], [GREY] * count)
        ax.scatter(means, places, c=colours, marker="D", zorder=3)
        legend = ["diamonds: observed", "boxes: with y shuffled"]
    elif kind == "box":
        _boxes(ax, ranking.values[:count], colours)
        legend = [f"boxes: {ranking.values.shape[1]} {ranking.column}s"]
    else:
        ends = add_bars(ax, ranking, shown=places, places=places, height=_BAR_HEIGHT, color=colours)
        whiskers, meaning = ranking.whiskers
        texts = canvas.value_texts(means, whiskers[:count], number_style(means, digits=3))
        canvas.write_values(ax, texts, ends, places)
        legend = [f"lines: {meaning}"] if meaning else []

    if threshold is not None:
        legend.append(f"dashed: threshold {threshold:g}")
    canvas.subtitle(ax, capitalised(", ".join(ranking.facts)))
    return canvas.finish_rows(ax, ranking.label, "; ".join(legend), count, ranking.origin)


def add_bars(ax: Any, ranking: Ranking, shown: Array, places: Array, **style: Any) -> Array:
    """Draw the ``shown`` bars with their whiskers, and return where each ends on the right."""
    ends, meaning = ranking.whiskers
    ends = canvas.finite(ends[shown])
    means = canvas.finite(ranking.means[shown])
    errors = np.abs(ends.T - means) if meaning else None
    ax.barh(places, means, xerr=errors, error_kw={"ecolor": ink(ax), "elinewidth": 1}, **style)
    return np.fmax(np.fmax(ends[:, 1], means), ranking.origin)


def _boxes(ax: Any, values: Array, colours: list[str]) -> None:
    from matplotlib import __version_info__ as version

    sideways = {"orientation": "horizontal"} if version >= (3, 10) else {"vert": False}
    drawn = ax.boxplot(
        list(values),
        positions=range(len(values)),
        widths=0.6,
        patch_artist=True,
        manage_ticks=False,
        medianprops={"color": ink(ax)},
        flierprops={"markersize": 3},
        **sideways,
    )
    for box, colour in zip(drawn["boxes"], colours, strict=True):
        box.set_facecolor(colour)


def draw_waterfall(
    names: Sequence[str], values: Array, *, base: float, label: str, top: int | None, ax: Any
) -> Any:
    """The largest step is on top and comes last, so that the output is read there."""
    order = np.argsort(-np.abs(values), kind="stable")
    count = canvas.count_shown(names, top)
    labels = [names[k] for k in order[:count]]
    steps = values[order[:count]]
    if count < len(names):
        labels.append(f"{len(names) - count} more")
        steps = np.append(steps, values[order[count:]].sum())
    stops = base + np.cumsum(steps[::-1])[::-1]
    starts = stops - steps
    places = np.arange(len(steps))
    style = number_style(steps, digits=3)

    ax, _ = canvas.named_rows(labels, top=None, ax=ax, inches=_STEP_INCHES)
    ax.use_sticky_edges = False
    colours = np.where(steps >= 0, "C0", "C1")
    ax.barh(places, steps, left=starts, height=_BAR_HEIGHT, color=colours)
    half = _BAR_HEIGHT / 2
    # Thin lines join the steps, and a thick one marks the output.
    ax.vlines(starts[:-1], places[:-1] + half, places[1:] - half, ink(ax), linewidth=0.6)
    ax.vlines(stops[0], -canvas.ROW_MARGIN, half, ink(ax), linewidth=1.5)
    texts = [format(step, f"+{style}") for step in steps]
    canvas.write_values(ax, texts, np.maximum(starts, stops), places)
    canvas.subtitle(ax, f"From the base value {base:{style}} to {stops[0]:{style}}")
    return canvas.finish_rows(ax, label, "", len(steps), origin=base)
