"""The ways in which a result shows itself: as text, HTML, a frame or a chart."""

from dataclasses import replace
from typing import Any

import numpy as np

from permimp._results.charts.bars import draw_ranking
from permimp._results.charts.curves import draw_curves
from permimp._results.ranking import Ranking
from permimp._results.tables import as_frame, as_html, as_text
from permimp._results.text import capitalised, counted, printable
from permimp._utils.checks import check_choice


class Displayed:
    """A base class of ``ImportanceResult``, which has all the fields that these methods read."""

    @property
    def _label(self: Any) -> str:
        """Say in plain words what the values are, such as "Rise in log loss"."""
        return capitalised(printable(self._meaning.in_words(self.scoring)))

    def _facts(self: Any) -> list[str]:
        """Say what the values start from, and how much was measured."""
        baseline = -self.baseline if self._meaning.is_loss else self.baseline
        facts = [f"baseline {baseline + 0.0:.4g}"] if np.isfinite(baseline) else []
        facts += [] if self.rows is None else [counted(len(np.unique(self.rows)), "row")]
        part = self.folds[0] if self.folds else self
        count = part.importances.shape[1]
        repeats = [counted(count, part._meaning.column)] if count > 1 else []
        repeats = ["exact"] if part._meaning.column == "exact" else repeats
        if self.folds and count > 1:
            return [*facts, f"{counted(len(self.folds), 'fold')} of {repeats[0]}"]
        return facts + [counted(len(self.folds), "fold")] * bool(self.folds) + repeats

    def _ranking(self: Any) -> Ranking:
        means = self.importances_mean
        order = np.argsort(-means, kind="stable")
        if self.order is not None:
            order = np.array([self.names.index(name) for name in self.order])
        known, null = self.standard_error is not None, self.null_importances
        return Ranking(
            label=self._label,
            facts=self._facts(),
            column=self._meaning.column,
            notes=self.notes,
            names=[self.names[k] for k in order],
            means=means[order],
            values=self.importances[order],
            intervals=self.confidence_interval()[order] if known else None,
            p_values=self.p_values()[order] if known or null is not None else None,
            null=None if null is None else null[order],
        )

    def _scaled_ranking(self: Any, scale: str) -> Ranking:
        """Put every number on a scale of ``scaled``, whose divisor is taken as known."""
        check_choice("scale", scale, (None, "percent", "top", "ratio"))
        ranking, means, scaled = self._ranking(), self.importances_mean, self.scaled(scale)
        origin, least = float(scale == "ratio"), 0 if scale == "percent" else -np.inf
        if scale == "ratio":
            factor, metric = (
                1 / (self._meaning.best - self.baseline),
                self._meaning.metric_title or self.scoring,
            )
            loss = printable(metric if self._meaning.best == 0 else f"1 − {metric}")
            label = f"Ratio of {loss}, shuffled to baseline"
        else:
            factor = np.nanmax(scaled) / np.nanmax(means)
            unit = "in percent of the total" if scale == "percent" else "relative to the largest"
            label = f"{ranking.label}, {unit}"
        moved = {
            field: np.maximum(origin + factor * numbers, least)
            for field in ("means", "values", "intervals", "null")
            if (numbers := getattr(ranking, field)) is not None
        }
        return replace(ranking, label=label, origin=origin, **moved)

    def to_frame(self, library: str = "pandas") -> Any:
        """Return a table, ranked from the top.

        Its columns are always ``feature``, ``importance``, ``std``, the bounds ``lower`` and
        ``upper`` of the 95% interval, and ``p_value``. What was not computed is NaN.

        Parameters
        ----------
        library : {"pandas", "polars"}
        """
        return as_frame(self._ranking().columns(), library)

    def plot(
        self: Any,
        kind: str = "bar",
        *,
        top: int | str | None = "auto",
        threshold: float | None = None,
        scale: str | None = None,
        ax: Any = None,
    ) -> Any:
        """Draw the ranked importances, and return the matplotlib axes.

        Parameters
        ----------
        kind : {"bar", "box", "curves"}
            Bars with their intervals; a box plot of the columns of ``importances``; or, for
            ``partial_dependence_importance``, a panel with each group's curve. Then the first
            panel is returned, and the others are in ``ax.figure.axes``.
        top : int, None or "auto"
            Draw only this many groups, and say how many are hidden. By default 30, or 9 curves.
        threshold : float, optional
            Mark this value with a line, and grey out the groups that are not above it.
        scale : {"percent", "top", "ratio"}, optional
            Draw the values of ``scaled``. The threshold is then on that scale too.
        ax : matplotlib axes, optional
        """
        check_choice("kind", kind, ("bar", "box", "curves"))
        ranking = self._ranking() if scale is None else self._scaled_ranking(scale)
        count: Any = (9 if kind == "curves" else 30) if top == "auto" else top
        if kind != "curves":
            return draw_ranking(ranking, kind, count, threshold, ax)
        if not self.curves or scale is not None or threshold is not None:
            raise ValueError(
                'kind="curves" needs a result of partial_dependence_importance with groups of one '
                "column, and takes neither scale nor threshold."
            )
        curves = {name: self.curves[name] for name in ranking.names if name in self.curves}
        return draw_curves(
            curves, [*self._meaning.outputs], self._meaning.metric_title or self.scoring, count, ax
        )

    def __repr__(self) -> str:
        return as_text(self._ranking())

    def _repr_html_(self) -> str:
        return as_html(self._ranking())
