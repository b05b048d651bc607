"""Several results in one chart."""

from collections.abc import Sequence
from datetime import date
from math import ceil
from numbers import Real
from typing import Any

import numpy as np

from permimp._results.charts import canvas
from permimp._results.charts.bars import add_bars
from permimp._results.charts.canvas import PLAIN
from permimp._results.charts.heatmap import draw_cells
from permimp._results.tables import Ranking
from permimp._results.text import capitalised, counted, number_style, shorten
from permimp._utils.arrays import Array

Rankings = dict[Any, Ranking]

_LEAST_WIDTH = 5  # inches
_LEAST_HEIGHT = 3
_WIDEST_MAP = 24
_CLUSTER_HEIGHT = 0.8  # of one group's bars together, in rows
_RANGE_INCHES = 0.3  # the height of a row
_LONGEST_BEST = 50  # letters of its name
_MOST_TICKS = 24
_MOST_NUMBER_TICKS = 13  # with more numbers as keys, matplotlib chooses round ones


def draw_side_by_side(results: Rankings, kind: str, top: int | None, ax: Any) -> Any:
    """Draw bars, lines or a heat map, with one panel for each metric."""
    by_metric: dict[str, Rankings] = {}
    for key, ranking in results.items():
        by_metric.setdefault(ranking.label, {})[key] = ranking
    names = _ranked_names([*by_metric.values()])
    shown = names[: canvas.count_shown(names, top)]
    if kind == "heatmap" and set(shown) <= set(results):  # a matrix of columns against columns
        shown = [key for key in results if key in shown]

    n_panels = len(by_metric)
    ax = canvas.new_axes(ax, _figure_size(kind, list(by_metric.values()), shown))
    panels = canvas.divide(ax, n_panels, n_columns=1 if kind == "heatmap" else n_panels)
    keys = list(results) if kind == "bar" else shown  # each has a colour of its own
    colours = dict(zip(keys, canvas.palette(len(keys)), strict=True))
    handles: dict[Any, Any] = {}
    for panel, (label, rankings) in zip(panels, by_metric.items(), strict=True):
        if kind == "bar":
            handles |= _bars(panel, label, rankings, shown, colours)
            panel.tick_params(axis="y", labelleft=panel is ax)
        elif kind == "line":
            handles |= _lines(panel, label, rankings, shown, colours)
        else:
            draw_cells(panel, _grid(rankings, shown)[0], list(map(str, rankings)), shown)
            panel.set_title(label, loc="left", **PLAIN)
    if handles:
        canvas.add_legend(panels[-1], [handles[key] for key in keys], list(map(str, keys)))
    canvas.say_hidden(panels[-1], len(shown), len(names))
    return ax


def _figure_size(kind: str, by_metric: list[Rankings], names: list[str]) -> tuple[float, float]:
    """Return inches: room for the edges, for the texts, and for each panel, bar or cell."""
    n_panels = len(by_metric)
    n_results = max(map(len, by_metric))
    for_names = canvas.name_inches(names)
    for_titles = canvas.name_inches([str(key) for rankings in by_metric for key in rankings])
    if kind == "bar":
        width = 2.4 + for_names + for_titles + 3.6 * n_panels
        height = 1.7 + (0.1 + 0.17 * n_results) * len(names)
    elif kind == "line":
        width = 1.8 + for_names + 5.2 * n_panels
        height = 4.4
    else:
        width = 2.6 + for_titles + min(_WIDEST_MAP, 0.6 * len(names))
        height = for_names + n_panels * (1.2 + 0.36 * n_results)
    return max(width, _LEAST_WIDTH), max(height, _LEAST_HEIGHT)


def _ranked_names(by_metric: list[Rankings]) -> list[str]:
    """Rank by the largest importance, as a share of the largest under the same metric."""
    largest: dict[str, float] = {}
    for rankings in by_metric:
        means = [np.nan_to_num(ranking.means, posinf=0) for ranking in rankings.values()]
        unit = np.abs(np.concatenate(means)).max() or 1
        for ranking, values in zip(rankings.values(), means, strict=True):
            for name, mean in zip(ranking.names, values / unit, strict=True):
                largest[name] = max(largest.get(name, -np.inf), mean)
    return sorted(largest, key=lambda name: -largest[name])


def _grid(rankings: Rankings, names: Sequence[str]) -> Array:
    """Return means, lower ends and upper ends, each as results × names, with NaN where absent."""
    grid = np.full((3, len(rankings), len(names)), np.nan)
    for k, ranking in enumerate(rankings.values()):
        shown, places = _matched(ranking, names)
        grid[:, k, places] = np.vstack([ranking.means, ranking.whiskers[0].T])[:, shown]
    return canvas.finite(grid)


def _matched(ranking: Ranking, names: Sequence[str]) -> tuple[Array, Array]:
    """Return the positions of the names that both have, in the ranking and in ``names``."""
    place_of = {name: k for k, name in enumerate(names)}
    pairs = [(k, place_of[name]) for k, name in enumerate(ranking.names) if name in place_of]
    shown, places = np.array(pairs, dtype=int).reshape(-1, 2).T
    return shown, places


def _whisker_legend(rankings: Rankings, marks: str) -> str:
    meanings = {key: ranking.whiskers[1] for key, ranking in rankings.items()}
    if len(set(meanings.values())) == 1:
        meaning = next(iter(meanings.values()))
        return f"{marks}: {meaning}" if meaning else ""
    return "\n".join(
        f"{shorten(str(key), canvas.LONGEST_LABEL)}: {meaning or f'no {marks}'}"
        for key, meaning in meanings.items()
    )


def _bars(ax: Any, label: str, rankings: Rankings, names: list[str], colours: Any) -> dict:
    """Return what stands for each result in the key."""
    canvas.named_rows(names, top=None, ax=ax, inches=0)
    style = number_style(_grid(rankings, names)[0], digits=3)
    height = _CLUSTER_HEIGHT / len(rankings)
    handles = {}
    texts = []
    all_ends = []
    all_places = []
    for k, (key, ranking) in enumerate(rankings.items()):
        shown, places = _matched(ranking, names)
        places = places - _CLUSTER_HEIGHT / 2 + (k + 0.5) * height
        all_ends.append(add_bars(ax, ranking, shown, places, height=height, color=colours[key]))
        all_places.append(places)
        texts += canvas.value_texts(ranking.means[shown], ranking.whiskers[0][shown], style)
        handles[key] = ax.containers[-1]
    canvas.write_values(ax, texts, np.concatenate(all_ends), np.concatenate(all_places))
    if len(rankings) == 1:
        canvas.subtitle(ax, capitalised(", ".join(ranking.facts[:2])) + "\n")
    canvas.finish_rows(ax, label, _whisker_legend(rankings, "lines"), len(names))
    return handles


def _lines(ax: Any, label: str, rankings: Rankings, names: list[str], colours: Any) -> dict:
    """Return what stands for each group in the key."""
    keys = list(rankings)
    are_numbers = all(isinstance(key, Real) and not isinstance(key, bool) for key in keys)
    are_dates = all(isinstance(key, date | np.datetime64) for key in keys)
    x = np.array(keys) if are_numbers or are_dates else np.arange(len(keys))
    order = np.argsort(x, kind="stable")
    grid = _grid(rankings, names)[:, order]
    handles = {}
    for k, name in enumerate(names):
        means, low, high = grid[..., k]
        (handles[name],) = ax.plot(x[order], means, marker=".", color=colours[name])
        ax.fill_between(x[order], low, high, color=colours[name], alpha=0.18, linewidth=0)

    if are_dates:
        ax.tick_params(axis="x", rotation=30)
    elif not are_numbers or len(keys) <= _MOST_NUMBER_TICKS:
        step = ceil(len(keys) / _MOST_TICKS)
        texts = [f"{key:g}" if are_numbers else str(key) for key in keys[::step]]
        canvas.name_columns(ax, x[::step], texts)
    legend = _whisker_legend(rankings, "bands")
    ax.set_ylabel(label + (f"\n({legend})" if legend else ""), **PLAIN)
    ax.axhline(0, color=canvas.ink(ax), linewidth=0.8)
    ax.spines[["top", "right"]].set_visible(False)
    return handles


def draw_ranges(
    values: Array, names: list[str], label: str | None, *, best: Any, top: int | None, ax: Any
) -> Any:
    """Take results × names, which are ranks if there is no label. A ``best`` result is first."""
    ax, count = canvas.named_rows(names, top, ax, _RANGE_INCHES)
    values = canvas.finite(values[:, :count])
    places = np.arange(count)
    lowest = np.fmin.reduce(values)
    highest = np.fmax.reduce(values)
    ax.use_sticky_edges = False
    ax.barh(places, highest - lowest, left=lowest, height=0.6, color="C0", alpha=0.3)
    ax.scatter(values.ravel(), np.tile(places, len(values)), s=14, color="C0", zorder=3)
    legend = "dots: one for each result"
    if best is not None:
        ax.scatter(values[0], places, s=30, color="C1", marker="D", zorder=4)
        legend = f"diamonds: the best, {shorten(best, _LONGEST_BEST)}"

    style = number_style(values, digits=3)
    origin = 0
    if label is None:
        label = "Rank, since the units differ"
        style = ".0f"
        origin = 1
        ax.locator_params(axis="x", integer=True)
    texts = [f"{low:{style}} to {high:{style}}" for low, high in zip(lowest, highest, strict=True)]
    canvas.write_values(ax, texts, np.fmax(highest, origin), places, points_away=8)
    noun = "result" if best is None else "candidate"
    canvas.subtitle(ax, f"Range over {counted(len(values), noun)}")
    return canvas.finish_rows(ax, label, legend, count, origin)
