"""Results that leave Python: as plain data, or as one page."""

import math
from base64 import b64encode
from collections.abc import Callable, Mapping, Sequence
from html import escape
from io import BytesIO
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from permimp._results.tables import WrittenTable, as_html
from permimp._results.text import printable

Destination: TypeAlias = str | PathLike[str] | None

_DOTS_PER_INCH = 144  # sharp on a dense screen
_STYLE = """
body { font: 16px/1.45 system-ui, sans-serif; max-width: 66em; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.6em }
h2 { font-size: 1.2em; margin-top: 1.6em }
img { max-width: 100% }
section { overflow-x: auto; font-size: 0.9em }
td:first-child { min-width: 8em }
thead { border-bottom: 1px solid #888 }
tbody tr:nth-child(even) { background: #8881 }
dt { font-weight: bold; margin-top: 0.6em; overflow-wrap: anywhere }
dd { margin: 0 }
"""


def plain(value: Any) -> Any:
    """Turn NumPy's arrays and numbers into Python's. JSON has no NaN or infinity, so give None."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def as_records(columns: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return one dict of plain values for each row of a table."""
    rows = zip(*map(plain, columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]


def as_page(
    table: WrittenTable,
    draw: Callable[..., Any],
    about: Sequence[tuple[str, Sequence[str]]],
    path: Destination,
) -> str | None:
    """Return the page, or write it. ``about`` has each result's name, and sentences on it."""
    heading = escape(table.heading)
    described = "".join(
        f"<dt>{escape(printable(name))}</dt>"
        + "".join(f"<dd>{escape(printable(line))}</dd>" for line in lines)
        for name, lines in about
    )
    page = f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8"/>
<meta name="viewport" content="width=device-width, initial-scale=1"/>
<title>Feature importance: {heading}</title>
<style>{_STYLE}</style>
</head>
<body>
<h1>Feature importance</h1>
{_image(draw, heading)}
<section>{as_html(table)}</section>
<h2>What was measured</h2>
<dl>{described}</dl>
</body>
</html>
"""
    if path is None:
        return page
    Path(path).write_text(page, encoding="utf-8", errors="replace")
    return None


def _image(draw: Callable[..., Any], description: str) -> str:
    """Draw on a figure that pyplot does not know, so that no window or notebook shows it."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        return ""
    figure = Figure(layout="constrained")
    draw(ax=figure)
    png = BytesIO()
    figure.savefig(png, format="png", dpi=_DOTS_PER_INCH)
    source = f"data:image/png;base64,{b64encode(png.getvalue()).decode()}"
    return f'<p><img alt="Chart: {description}" src="{source}"/></p>'
