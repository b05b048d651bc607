"""A matrix of importances, as coloured cells."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from permimp._results.charts import canvas
from permimp._results.charts.canvas import PLAIN
from permimp._results.tables import Ranking
from permimp._results.text import capitalised, number_style, shorten
from permimp._utils.arrays import Array

_CELL_INCHES = 0.5
_WIDEST = 16  # inches, of all the cells
_LINE_INCHES = 0.16  # the height of a small text
_DARK = 0.6  # from this share of the largest value, a cell needs white text


def draw_pairs(
    ranking: Ranking, pairs: Mapping[str, tuple[str, ...]], *, top: int | None, ax: Any
) -> Any:
    """Draw groups against groups, those of the strongest pairs first. Other cells stay empty."""
    groups = list(dict.fromkeys(group for name in ranking.names for group in pairs[name]))
    shown = groups[: canvas.count_shown(groups, top)]
    place_of = {group: place for place, group in enumerate(shown)}
    cells = np.full((len(shown), len(shown)), np.nan)
    for name, mean in zip(ranking.names, ranking.means, strict=True):
        a, b = pairs[name]
        if a in place_of and b in place_of and np.isfinite(mean):
            cells[place_of[a], place_of[b]] = mean
            cells[place_of[b], place_of[a]] = mean

    side = np.clip(_CELL_INCHES * len(shown), 3.2, _WIDEST)
    for_names = canvas.name_inches(shown)
    ax = canvas.new_axes(ax, (side + for_names + 1.6, 0.8 * (side + for_names) + 0.8))
    draw_cells(ax, cells, shown, shown)
    facts = capitalised(", ".join(ranking.facts))
    canvas.subtitle(ax, f"{ranking.label}\n{facts}")
    canvas.say_hidden(ax, len(shown), len(groups))
    return ax


def draw_cells(ax: Any, cells: Array, rows: Sequence[str], columns: Sequence[str]) -> None:
    """Colour the cells, blue above 0 and red below, and write their values if there is room."""
    known = np.nan_to_num(cells)
    largest = np.abs(known).max() or 1
    image = ax.imshow(cells, cmap="RdBu", vmin=-largest, vmax=largest, aspect="auto")
    key = ax.figure.colorbar(image, ax=ax, fraction=0.06, pad=0.02)
    key.ax.set_ylim(min(0, known.min()), largest)
    ax.set_yticks(range(len(rows)), [shorten(row, canvas.LONGEST_NAME) for row in rows], **PLAIN)
    canvas.name_columns(ax, range(len(columns)), columns)
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0)
    ax.grid(False)

    style = number_style(cells, digits=2)
    texts = {at: format(value, style) for at, value in np.ndenumerate(cells) if np.isfinite(value)}
    text_inches = canvas.LETTER_INCHES * max(map(len, texts.values()), default=0)
    width, height = canvas.inches_of(ax)
    if height / len(rows) > _LINE_INCHES and width / len(columns) > text_inches:
        for (row, column), text in texts.items():
            colour = "white" if abs(cells[row, column]) > _DARK * largest else "black"
            ax.text(column, row, text, ha="center", va="center", size="small", color=colour)
