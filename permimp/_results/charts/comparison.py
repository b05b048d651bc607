"""Several results in one chart."""

from collections.abc import Mapping, Sequence
from datetime import date
from math import ceil
from numbers import Real
from typing import Any

import numpy as np

from permimp._results.charts import canvas
from permimp._results.charts.bars import add_bars
from permimp._results.charts.canvas import PLAIN
from permimp._results.charts.heatmap import draw_cells
from permimp._results.importance import ImportanceResult
from permimp._results.tables import Ranking
from permimp._results.text import capitalised, number_style, shorten
from permimp._utils.arrays import Array
from permimp._utils.checks import check_choice

Rankings = dict[Any, Ranking]

_LEAST_WIDTH = 5  # inches
_LEAST_HEIGHT = 3
_WIDEST_MAP = 24
_CLUSTER_HEIGHT = 0.8  # of one group's bars together, in rows
_MOST_TICKS = 24
_MOST_NUMBER_TICKS = 13  # with more numbers as keys, matplotlib chooses round ones


def plot_comparison(
    results: Mapping[Any, ImportanceResult],
    kind: str = "bar",
    *,
    top: int | None = 30,
    ax: Any = None,
) -> Any:
    """Draw several results together, and return the matplotlib axes.

    If the metrics differ, each gets a panel with its own axis. The first is returned, and the
    others are in ``ax.figure.axes``.

    Parameters
    ----------
    results : dict
        From a title to a result, such as ``{"train": ..., "test": ...}`` or what
        ``segment_importance`` returns. Groups are matched by name, and ranked by their largest
        importance.
    kind : {"bar", "line", "heatmap"}
        Bars side by side; one line and band for each group, with the keys as the horizontal axis;
        or a grid of results × groups.
    top : int or None, default=30
        Draw only this many groups, and say how many are hidden.
    ax : matplotlib axes, optional
    """
    given = list(results.values()) if isinstance(results, Mapping) else []
    if not given or not all(isinstance(result, ImportanceResult) for result in given):
        raise TypeError(
            'results must be a dict from title to ImportanceResult, such as {"test": result}; '
            f"got a {type(results).__name__} that is empty or holds something else."
        )
    check_choice("kind", kind, ("bar", "line", "heatmap"))
    by_metric: dict[str, Rankings] = {}
    for key, result in results.items():
        by_metric.setdefault(result._label, {})[key] = result._ranking()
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
    """Return inches: room for margins, for the texts, and for each panel, bar or cell."""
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
    """Return means, lower ends and upper ends, each as results × names, with NaN for gaps."""
    grid = np.full((3, len(rankings), len(names)), np.nan)
    for k, ranking in enumerate(rankings.values()):
        shown, places = _matched(ranking, names)
        grid[:, k, places] = np.vstack([ranking.means, ranking.whiskers[0].T])[:, shown]
    return np.where(np.isfinite(grid), grid, np.nan)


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
        texts += [format(mean, style) for mean in ranking.means[shown]]
        handles[key] = ax.containers[-1]
    canvas.write_values(ax, texts, np.concatenate(all_ends), np.concatenate(all_places))
    if len(rankings) == 1:
        ax.set_title(capitalised(", ".join(ranking.facts[:2])), loc="left", size="small", **PLAIN)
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
