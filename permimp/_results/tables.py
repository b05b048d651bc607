"""The ranked table, as text, as HTML and as a data frame."""

import textwrap
from dataclasses import dataclass
from html import escape
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from permimp._results.text import number_style, printable, shorten, width_of
from permimp._utils.arrays import Array
from permimp._utils.checks import check_choice

_WIDTH = 100
MOST_ROWS = 40  # that are printed
_BLUE = "#4c92d9"
_ORANGE = "#dd8452"


@dataclass(frozen=True, kw_only=True)
class WrittenTable:
    """The rows of a table that are shown, with their numbers written out."""

    heading: str
    names: list[str]
    n_hidden: int
    all_in: str  # the call that returns all the rows
    entries: dict[str, list[str]]  # by the heading of their column
    bars: Array | None  # rows × 2: where each starts and ends
    lines: Array | None  # the same for a thin line across the bar
    footnotes: list[str]
    notes: list[str]


@dataclass(frozen=True)
class Ranking:
    """The numbers of one result, from the top."""

    label: str  # what the values are
    facts: list[str]  # the baseline, and how much was measured
    column: str  # what a column of ``values`` is
    notes: list[str]
    names: list[str]
    means: Array
    values: Array
    intervals: Array | None
    p_values: Array | None
    null: Array | None  # the values with y shuffled
    origin: float = 0  # the value of a group that does not matter

    @property
    def stds(self) -> Array | None:
        return self.values.std(axis=1) if self.values.shape[1] > 1 else None

    @property
    def heading(self) -> str:
        return ", ".join([self.label, *self.facts])

    @property
    def whiskers(self) -> tuple[Array, str]:
        """The lower and upper ends for a chart, and what they mean."""
        if self.intervals is not None:
            return self.intervals, "95% interval"
        if self.stds is None:
            return np.column_stack([self.means, self.means]), ""
        ends = self.means[:, None] + np.outer(self.stds, [-1, 1])
        return ends, f"±1 standard deviation over {self.column}s"

    def columns(self) -> dict[str, Any]:
        unknown = np.full(len(self.names), np.nan)
        return {
            "feature": self.names,
            "importance": self.means,
            "std": self.values.std(axis=1),
            "lower": unknown if self.intervals is None else self.intervals[:, 0],
            "upper": unknown if self.intervals is None else self.intervals[:, 1],
            "p_value": unknown if self.p_values is None else self.p_values,
        }

    def written(self, most: int | None = MOST_ROWS) -> WrittenTable:
        means = self.means[:most]
        style = number_style(means, digits=4)

        def texts(values: Array) -> list[str]:
            return [format(value, style) for value in values[:most]]

        entries = {"importance": texts(means)}
        if self.intervals is not None:
            lows = _aligned(texts(self.intervals[:, 0]))
            highs = _aligned(texts(self.intervals[:, 1]))
            entries["95% interval"] = [f"[{a}, {b}]" for a, b in zip(lows, highs, strict=True)]
        elif self.stds is not None:
            entries["std"] = texts(self.stds)

        footnotes = []
        if self.p_values is not None:
            entries["p"] = ["<0.001" if p < 0.001 else f"{p:.3f}" for p in self.p_values[:most]]
            claim = "that the importance is above 0"
            if self.column == "difference":
                claim = "that the difference is above 0"
            if self.null is not None:
                claim = "of more importance than with y shuffled"
            footnotes.append(f"p is one-sided: a small value is evidence {claim}.")
        return WrittenTable(
            heading=self.heading,
            names=self.names[:most],
            n_hidden=len(self.names) - len(means),
            all_in="to_frame()",
            entries=entries,
            bars=np.column_stack([np.zeros(len(means)), means]),
            lines=None if self.intervals is None else self.intervals[:most],
            footnotes=footnotes,
            notes=self.notes,
        )


def as_frame(columns: dict[str, Any], library: Any) -> Any:
    check_choice("library", library, ("pandas", "polars"))
    return nw.from_dict(columns, backend=library).to_native()


def as_text(table: WrittenTable) -> str:
    columns = [_aligned([heading, *entries]) for heading, entries in table.entries.items()]
    numbers = ["  " + "  ".join(entries) for entries in zip(*columns, strict=True)]
    room = _WIDTH - len(numbers[0])
    names = ["feature", *(shorten(name, room) for name in table.names)]
    name_width = max(map(width_of, names))
    lines = textwrap.wrap(table.heading, _WIDTH)
    for name, rest in zip(names, numbers, strict=True):
        padding = " " * (name_width - width_of(name))
        lines.append(name + padding + rest)
    return "\n".join(lines + _footnotes(table) + wrapped_notes(table.notes))


def _aligned(texts: list[str]) -> list[str]:
    width = max(map(len, texts))
    return [text.rjust(width) for text in texts]


def _footnotes(table: WrittenTable) -> list[str]:
    if not table.n_hidden:
        return table.footnotes
    return [f"… and {table.n_hidden} more; {table.all_in} has them all.", *table.footnotes]


def wrapped_notes(notes: list[str]) -> list[str]:
    texts = (f"Note: {printable(note)}" for note in notes)
    return [textwrap.fill(text, _WIDTH, subsequent_indent="  ") for text in texts]


def as_html(table: WrittenTable) -> str:
    head = _html_row("th", "feature", "", list(table.entries))
    rows = zip(table.names, _html_bars(table), *table.entries.values(), strict=True)
    body = "".join(_html_row("td", name, bar, numbers) for name, bar, *numbers in rows)
    footnotes = _footnotes(table) + [f"Note: {printable(note)}" for note in table.notes]
    notes = "".join(f'<div style="opacity:0.75">{escape(note)}</div>' for note in footnotes)
    # The classes keep MathJax 2 and 3 away from dollar signs in names.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><div>{escape(table.heading)}</div>'
        '<table style="border-collapse:collapse;color:inherit;margin:0.4em 0;'
        f'font-variant-numeric:tabular-nums"><thead>{head}</thead>'
        f"<tbody>{body}</tbody></table>{notes}</div>"
    )


def _html_row(tag: str, name: str, bar: str, numbers: list[str]) -> str:
    def cell(content: str, style: str) -> str:
        return f'<{tag} style="padding:0.2em 0.6em;{style}">{content}</{tag}>'

    cells = [
        cell(escape(name), "text-align:left;max-width:24em;overflow-wrap:anywhere"),
        cell(bar, "text-align:left"),
        *(cell(escape(number), "text-align:right;white-space:pre") for number in numbers),
    ]
    return f"<tr>{''.join(cells)}</tr>"


def _html_bars(table: WrittenTable) -> list[str]:
    """Draw all bars and lines on one scale, in colours that suit light and dark pages."""
    if table.bars is None:
        return [""] * len(table.names)
    lines = table.bars[:, [1, 1]] if table.lines is None else table.lines
    marks = np.column_stack([np.zeros(len(lines)), table.bars, lines])
    finite = marks[np.isfinite(marks)]
    marks = np.nan_to_num(marks, posinf=finite.max(), neginf=finite.min())
    percents = 100 * (marks - finite.min()) / (np.ptp(finite) or 1)

    def box(start: float, stop: float, style: str) -> str:
        place = f"left:{min(start, stop):.1f}%;width:{abs(stop - start):.1f}%"
        return f'<div style="position:absolute;{place};{style}"></div>'

    return [
        '<div style="position:relative;width:14em;height:1.1em">'
        + box(
            start, end, f"min-width:2px;height:100%;background:{_BLUE if end >= zero else _ORANGE}"
        )
        + box(zero, zero, "top:-25%;height:150%;border-left:1px solid #888")
        + box(low, high, "top:50%;height:2px;margin-top:-1px;background:currentColor")
        + "</div>"
        for zero, start, end, low, high in percents
    ]
