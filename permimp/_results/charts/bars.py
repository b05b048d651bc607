"""One result, as ranked bars or boxes."""

from numbers import Real
from typing import Any

import numpy as np

from permimp._results.charts.canvas import GREY, PLAIN, finish_rows, ink, named_rows, write_values
from permimp._results.tables import Ranking
from permimp._results.text import capitalised, number_style
from permimp._utils.arrays import Array

_ROW_INCHES = 0.26


def draw_ranking(ranking: Ranking, *, kind: str, top: int | None, threshold: Any, ax: Any) -> Any:
    if not isinstance(threshold, Real | None):
        raise TypeError(f"threshold must be a number or None; got {threshold!r}.")
    if kind == "box" and ranking.values.shape[1] == 1:
        raise ValueError('kind="box" needs several repeats, and this result has one. Use "bar".')
    ax, count = named_rows(ranking.names, top, ax, _ROW_INCHES)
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
        ends = add_bars(ax, ranking, shown=places, places=places, height=0.7, color=colours)
        style = number_style(means, digits=3)
        write_values(ax, [format(mean, style) for mean in means], ends, places)
        _, meaning = ranking.whiskers
        legend = [f"lines: {meaning}"] if meaning else []

    if threshold is not None:
        legend.append(f"dashed: threshold {threshold:g}")
    ax.set_title(capitalised(", ".join(ranking.facts)), loc="left", size="small", **PLAIN)
    return finish_rows(ax, ranking.label, "; ".join(legend), count, ranking.origin)


def add_bars(ax: Any, ranking: Ranking, shown: Array, places: Array, **style: Any) -> Array:
    """Draw the ``shown`` bars with their whiskers, and return where each ends on the right."""
    ends, meaning = ranking.whiskers
    means = ranking.means[shown]
    means = np.where(np.isfinite(means), means, np.nan)
    errors = np.abs(ends[shown].T - means) if meaning else None
    ax.barh(places, means, xerr=errors, error_kw={"ecolor": ink(ax), "elinewidth": 1}, **style)
    return np.fmax(np.fmax(ends[shown, 1], means), ranking.origin)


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
