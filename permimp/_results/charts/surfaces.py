"""The partial dependence of two columns, as a map for each pair and output."""

from collections.abc import Mapping
from itertools import product
from math import ceil
from typing import Any

import numpy as np

from permimp._results.charts import canvas
from permimp._results.charts.canvas import LONGEST_LABEL, PLAIN
from permimp._results.records import Meaning
from permimp._results.text import distinct_texts, shorten, tick_texts
from permimp._utils.arrays import Array

_PANEL_WIDTH = 4.8  # inches
_PANEL_HEIGHT = 3.9
_MOST_COLUMNS = 3
_MOST_OUTPUTS = 12
_MOST_LEVEL_TICKS = 25
_MOST_NUMBER_TICKS = 7
_LONGEST_LEVEL = 18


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
    n_columns = min(len(outputs) if len(outputs) > 1 else count, _MOST_COLUMNS)
    size = _PANEL_WIDTH * n_columns + 0.4, _PANEL_HEIGHT * ceil(count / n_columns) + 0.3
    ax = canvas.new_axes(ax, size)
    panels = canvas.divide(ax, count, n_columns)

    for panel, (name, output) in zip(panels, product(names, range(len(outputs))), strict=True):
        first, second, means = surfaces[name]
        cells = means.reshape(len(first), len(second), -1)[..., output]
        image = panel.imshow(cells.T, origin="lower", aspect="auto", interpolation="nearest")
        label = f"Mean {response}"
        if outputs[output]:
            label += f" of {shorten(outputs[output], LONGEST_LABEL)}"
        panel.figure.colorbar(image, ax=panel, pad=0.02).set_label(label, **PLAIN)

        canvas.name_columns(panel, *_ticks(first), size="small")
        panel.set_yticks(*_ticks(second), size="small", **PLAIN)
        first_name, second_name = meaning.pairs[name]
        panel.set_xlabel(shorten(first_name, LONGEST_LABEL), **PLAIN)
        panel.set_ylabel(shorten(second_name, LONGEST_LABEL), **PLAIN)
        panel.grid(False)

    heading = "Partial dependence"
    if len(names) < len(surfaces):
        heading += f": top {len(names)} of {len(surfaces)}"
    if len(outputs) < len(meaning.outputs):
        heading += f", first {len(outputs)} of {len(meaning.outputs)} outputs"
    heading += "\n(numbers by quantile; only the commonest levels)"
    ax.set_title(heading, loc="left", size="small")
    return ax


def _ticks(values: Array) -> tuple[Array, list[str]]:
    """Return the cells to label, and their texts. Levels are all named, if there is room."""
    is_level = values.dtype.kind in "OUSb" and not hasattr(values[0], "tzinfo")
    step = ceil(len(values) / (_MOST_LEVEL_TICKS if is_level else _MOST_NUMBER_TICKS))
    places = np.arange(0, len(values), step)
    if values.dtype.kind in "fiu":
        return places, tick_texts(values[places].astype(float))
    texts = distinct_texts(values[places], digits=4)
    return places, [shorten(text, _LONGEST_LEVEL) for text in texts]
