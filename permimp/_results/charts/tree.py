"""A dendrogram beside the importances. Each node has a row, between the rows of its children."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from permimp._results.charts import canvas
from permimp._results.charts.bars import add_bars
from permimp._results.clusters import children_of
from permimp._results.tables import Ranking
from permimp._results.text import capitalised, number_style, shorten

_ROW_INCHES = 0.22
_WIDTH_INCHES = 8.5  # without the names
_LEAST_SHOWN = 0.005  # of the most important tip, if there is no room for all
_FORK_COLOUR = "C1"
_TIP_COLOUR = "C0"


def draw_tree(
    ranking: Ranking,
    parents: Mapping[str, str | None],
    groups: Mapping[str, list[int]],
    heights: Mapping[str, float],
    *,
    top: int | None,
    ax: Any,
) -> Any:
    """``parents`` has the root first, and each node before its children."""
    root = next(iter(parents))
    children = children_of(parents)
    positions = heights or _levels(children)
    means = np.nan_to_num(ranking.means, posinf=0, neginf=0)
    sizes = dict(zip(ranking.names, np.abs(means).tolist(), strict=True))
    tips = _choose_tips(children, sizes, positions, canvas.count_shown(groups[root], top))
    branches = _prune(children, tips)
    rows = _in_order(root, branches)

    size = _WIDTH_INCHES + canvas.name_inches(rows), 1.6 + _ROW_INCHES * len(rows)
    tree_ax, bar_ax = canvas.divide(canvas.new_axes(ax, size), 2, n_columns=2)
    _draw_branches(tree_ax, rows, branches, positions, groups)
    _name_heights(tree_ax, heights)
    n_shown = sum(len(groups[name]) for name in tips)
    if n_shown < len(groups[root]):
        canvas.subtitle(
            tree_ax, f"The {n_shown:,} of {len(groups[root]):,} columns that matter most"
        )
    _draw_bars(bar_ax, ranking, rows, branches)
    return tree_ax


def _levels(children: dict[str, list[str]]) -> dict[str, float]:
    levels: dict[str, float] = {}
    for name in reversed(children):
        levels[name] = 1 + max((levels[child] for child in children[name]), default=-1)
    return levels


def _choose_tips(
    children: dict[str, list[str]],
    sizes: dict[str, float],
    heights: Mapping[str, float],
    count: int,
) -> list[str]:
    """Take all leaves if they fit, and else the columns and clusters that matter most.

    A cluster stays closed if its importance, times its association, is more than its parts show.
    """
    leaves = [name for name, below in children.items() if not below]
    if len(leaves) <= count:
        return leaves
    tallest = max(1, *heights.values())
    shown: dict[str, float] = {}
    closed = set(leaves)
    for name in reversed(children):
        whole = sizes[name] * (1 - heights[name] / tallest)
        parts = sum(shown[child] for child in children[name])
        shown[name] = max(whole, parts)
        if whole > parts:
            closed.add(name)

    tips = []
    waiting = [next(iter(children))]
    for name in waiting:
        if name in closed:
            tips.append(name)
        else:
            waiting += children[name]
    tips.sort(key=sizes.__getitem__, reverse=True)
    return [name for name in tips[:count] if sizes[name] >= _LEAST_SHOWN * sizes[tips[0]]]


def _prune(children: dict[str, list[str]], tips: list[str]) -> dict[str, list[str]]:
    """Give the root, the tips, and the nodes at which their paths meet, the next such below."""
    branches: dict[str, list[str]] = {name: [] for name in tips}
    stand_in = {name: name for name in tips}
    root = next(iter(children))
    for name in reversed(children):
        below = [stand_in[child] for child in children[name] if child in stand_in]
        if len(below) > 1 or (below and name == root):
            branches[name] = below
            stand_in[name] = name
        elif below:
            stand_in[name] = below[0]
    return branches


def _in_order(root: str, branches: dict[str, list[str]]) -> list[str]:
    rows = [root]
    waiting = [root]
    while waiting:
        name = waiting.pop()
        below = branches[name]
        place = rows.index(name)
        half = len(below) // 2
        rows[place : place + 1] = [*below[:half], name, *below[half:]]
        waiting += below
    return rows


def _draw_branches(
    ax: Any,
    rows: list[str],
    branches: dict[str, list[str]],
    heights: Mapping[str, float],
    groups: Mapping[str, list[int]],
) -> None:
    row_of = {name: row for row, name in enumerate(rows)}
    for row, name in enumerate(rows):
        height = heights[name]
        for child in branches[name]:
            corner = [height, height, heights[child]], [row, row_of[child], row_of[child]]
            ax.plot(*corner, color=canvas.ink(ax), linewidth=1)
        if branches[name]:
            ax.plot([height, 0], [row, row], color=canvas.GREY, linewidth=0.6, linestyle=":")
            ax.plot(height, row, "o", color=_FORK_COLOUR, markersize=5, clip_on=False, zorder=3)
        elif len(groups[name]) > 1:  # a cluster whose columns have no rows
            ax.fill([height, 0, 0], [row, row - 0.4, row + 0.4], color=_TIP_COLOUR, alpha=0.5)
    ax.set_ylim(len(rows) - 1 + canvas.ROW_MARGIN, -canvas.ROW_MARGIN)
    ax.set_yticks([])
    ax.spines[["top", "right", "left"]].set_visible(False)


def _name_heights(ax: Any, heights: Mapping[str, float]) -> None:
    """The root is on the left."""
    if not heights:
        ax.set_xticks([])
        ax.spines["bottom"].set_visible(False)
    elif max(heights.values()) > 1:  # the caller's own linkage
        ax.set_xlabel("Distance")
    else:
        ticks = np.linspace(0, 1, 6)
        ax.set_xticks(ticks, [f"{1 - tick:.1f}" for tick in ticks])
        ax.set_xlabel("Association")
    ax.set_xlim(max(1, *ax.get_xlim()), 0)


def _draw_bars(ax: Any, ranking: Ranking, rows: list[str], branches: dict[str, list[str]]) -> None:
    rank_of = {name: rank for rank, name in enumerate(ranking.names)}
    shown = np.array([rank_of[name] for name in rows])
    places = np.arange(len(rows))
    colours = [_FORK_COLOUR if branches[name] else _TIP_COLOUR for name in rows]
    ends = add_bars(ax, ranking, shown=shown, places=places, height=0.7, color=colours)
    means = ranking.means[shown]
    style = number_style(means, digits=3)
    canvas.write_values(ax, [format(mean, style) for mean in means], ends, places)

    ax.set_yticks(places, [shorten(name, canvas.LONGEST_NAME) for name in rows], **canvas.PLAIN)
    for label, name in zip(ax.get_yticklabels(), rows, strict=True):
        if branches[name]:
            label.set(alpha=0.6, size="small", style="italic")
    canvas.subtitle(ax, capitalised(", ".join(ranking.facts)))
    _, meaning = ranking.whiskers
    canvas.finish_rows(ax, ranking.label, meaning and f"lines: {meaning}", len(rows))
