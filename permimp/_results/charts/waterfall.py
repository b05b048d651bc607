"""One explained row, as steps from the base value to the output."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from permimp._results.charts import canvas
from permimp._results.text import number_style
from permimp._utils.arrays import Array

_ROW_INCHES = 0.32
_BAR_HEIGHT = 0.7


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

    ax, _ = canvas.named_rows(labels, top=None, ax=ax, inches=_ROW_INCHES)
    ax.use_sticky_edges = False
    colours = np.where(steps >= 0, "C0", "C1")
    ax.barh(places, steps, left=starts, height=_BAR_HEIGHT, color=colours)
    half = _BAR_HEIGHT / 2
    # Thin lines join the steps, and a thick one marks the output.
    ax.vlines(starts[:-1], places[:-1] + half, places[1:] - half, canvas.ink(ax), linewidth=0.6)
    ax.vlines(stops[0], -canvas.ROW_MARGIN, half, canvas.ink(ax), linewidth=1.5)
    texts = [format(step, f"+{style}") for step in steps]
    canvas.write_values(ax, texts, np.maximum(starts, stops), places)
    title = f"From the base value {base:{style}} to {stops[0]:{style}}"
    ax.set_title(title, loc="left", size="small")
    return canvas.finish_rows(ax, label, "", len(steps), origin=base)
