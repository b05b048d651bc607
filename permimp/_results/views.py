"""The ways in which a result shows itself: as text, a frame, plain data, a page or a chart."""

from dataclasses import replace
from typing import Any

import numpy as np

from permimp._results.charts.bars import draw_ranking
from permimp._results.charts.curves import draw_curves, draw_surfaces
from permimp._results.charts.heatmap import draw_pairs
from permimp._results.charts.tree import draw_tree
from permimp._results.export import Destination, as_page, as_records, plain
from permimp._results.tables import Ranking, as_frame, as_html, as_text
from permimp._results.text import capitalised, counted, printable
from permimp._utils.arrays import Array
from permimp._utils.checks import check_choice

_USUAL_TOP = {"bar": 30, "box": 30, "tree": 20, "heatmap": 20, "curves": 9, "surface": 6}


class Displayed:
    """A base class of ``ImportanceResult``, which has all the fields that these methods read."""

    @property
    def _label(self: Any) -> str:
        """Say in plain words what the values are, such as "Rise in log loss"."""
        return capitalised(printable(self._meaning.in_words(self.scoring)))

    @property
    def _metric(self: Any) -> str:
        return printable(self._meaning.metric_title or self.scoring)

    def _row_counts(self: Any) -> Array | None:
        """Return how many rows each group was measured on, if that is known."""
        if self.rows is None:
            return self.n_rows
        n_distinct = len(np.unique(self.rows))  # folds may hold a row out more than once
        if self.n_rows is None:
            return np.full(len(self.names), n_distinct)
        return np.minimum(self.n_rows, n_distinct)

    def _facts(self: Any) -> list[str]:
        """Say what the values start from, and how much was measured."""
        facts = []
        if np.isfinite(self.baseline):
            baseline = -self.baseline if self._meaning.is_loss else self.baseline
            facts.append(f"baseline {baseline:z.4g}")
        counts = self._row_counts()
        if counts is not None:
            fewest = f"{counts.min():,} to " if counts.min() < counts.max() else ""
            facts.append(fewest + counted(counts.max(), "row"))

        part = self.folds[0] if self.folds else self
        n_columns = part.importances.shape[1]
        sizes = [counted(len(self.folds), "fold")] if self.folds else []
        if n_columns > 1:
            sizes.append(counted(n_columns, part._meaning.column))
        if sizes:
            facts.append(" of ".join(sizes))
        if part._meaning.column == "exact" and n_columns == 1:
            facts.append("exact")
        return facts

    def _best_first(self: Any) -> Array:
        if self.order is not None:
            return np.array([self.names.index(name) for name in self.order])
        means = self.importances_mean
        if self._meaning.column == "difference":  # a fall is as much news as a rise
            means = np.abs(means)
        return np.argsort(-means, kind="stable")

    def _ranking(self: Any) -> Ranking:
        order = self._best_first()
        has_errors = self.standard_error is not None
        null = self.null_importances
        return Ranking(
            label=self._label,
            facts=self._facts(),
            column=self._meaning.column,
            notes=self.notes,
            names=[self.names[k] for k in order],
            means=self.importances_mean[order],
            values=self.importances[order],
            intervals=self.confidence_interval()[order] if has_errors else None,
            p_values=self.p_values()[order] if has_errors or null is not None else None,
            null=None if null is None else null[order],
        )

    def _scaled_ranking(self: Any, scale: str) -> Ranking:
        """Put every number on a scale of ``scaled``, whose divisor is taken as known."""
        check_choice("scale", scale, (None, "percent", "top", "ratio"))
        ranking = self._ranking()
        scaled = self.scaled(scale)
        origin = 0.0
        if scale == "ratio":
            best = self._meaning.best
            origin = 1.0
            factor = 1 / (best - self.baseline)
            loss = self._metric if best == 0 else f"1 − {self._metric}"
            label = f"Ratio of {loss}, shuffled to baseline"
        else:
            factor = np.nanmax(scaled) / np.nanmax(self.importances_mean)
            unit = "in percent of the total" if scale == "percent" else "relative to the largest"
            label = f"{ranking.label}, {unit}"

        least = 0 if scale == "percent" else -np.inf
        moved = {}
        for field in ("means", "values", "intervals", "null"):
            numbers = getattr(ranking, field)
            if numbers is not None:
                moved[field] = np.maximum(origin + factor * numbers, least)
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

    def to_dict(self: Any) -> dict[str, Any]:
        """Return plain data, for JSON or an experiment tracker.

        The keys are ``quantity`` (such as "Rise in log loss"), ``scoring``, ``baseline``,
        ``algorithm``, ``n_folds``, ``notes`` and ``features``. The last is a list, ranked from the
        top. Each item has the columns of ``to_frame``, and ``standard_error``, ``n_rows``,
        ``columns``, the raw ``importances`` and, in a tree of clusters, the ``parent``. A number
        that is unknown or infinite is None.
        """
        ranking = self._ranking()
        order = self._best_first()
        features = ranking.columns()
        for key, values in ("standard_error", self.standard_error), ("n_rows", self._row_counts()):
            features[key] = [None] * len(order) if values is None else values[order]
        features["columns"] = [self.groups[name] for name in ranking.names]
        if self.parents is not None:
            features["parent"] = [self.parents.get(name) for name in ranking.names]
        features["importances"] = ranking.values
        return {
            "quantity": ranking.label,
            "scoring": self.scoring,
            "baseline": plain(self.baseline),
            "algorithm": self.algorithm,
            "n_folds": len(self.folds),
            "notes": list(self.notes),
            "features": as_records(features),
        }

    def to_html(self: Any, path: Destination = None) -> str | None:
        """Make one page with the chart, the whole table, the notes and what was measured.

        The page needs no network and no other file. Without matplotlib it has no chart.

        Parameters
        ----------
        path : str or path, optional
            Write the page to this file. By default it is returned as a string.
        """
        table = self._ranking().written(most=None)
        return as_page(table, self.plot, [("", self._about())], path)

    def _about(self: Any) -> list[str]:
        """Say in sentences what was measured."""
        lines = [f"{self._ranking().heading}. Algorithm: {self.algorithm}."]
        if self.standard_error is None and self._errors.missing_because:
            lines.append(f"There are no intervals. {self._errors.missing_because}")
        return lines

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
        kind : {"bar", "box", "tree", "heatmap", "curves", "surface"}
            Bars with their intervals, or a box plot of the columns of ``importances``.
            ``"tree"`` draws the dendrogram of ``cluster_importance``, and a bar for each node.
            ``"heatmap"`` is the matrix of ``interaction_importance``. The last two draw a panel
            for each curve or surface of ``partial_dependence_importance``. They return the first
            panel, and the others are in ``ax.figure.axes``.
        top : int, None or "auto"
            Draw only this many groups, and say how many are hidden. By default 30 bars, 20 tips of
            the tree or rows of the matrix, 9 curves or 6 surfaces.
        threshold : float, optional
            Mark this value with a line, and grey out the groups that are not above it.
        scale : {"percent", "top", "ratio"}, optional
            Draw the values of ``scaled``. The threshold is then on that scale too.
        ax : matplotlib axes, optional
        """
        check_choice("kind", kind, _USUAL_TOP)
        count: Any = _USUAL_TOP[kind] if top == "auto" else top
        if kind in ("bar", "box"):
            ranking = self._ranking() if scale is None else self._scaled_ranking(scale)
            return draw_ranking(ranking, kind=kind, top=count, threshold=threshold, ax=ax)
        if scale is not None or threshold is not None:
            raise ValueError(f"kind={kind!r} takes neither scale nor threshold.")

        meaning = self._meaning
        ranking = self._ranking()
        if kind == "tree":
            if self.parents is None:
                raise ValueError('kind="tree" needs a result of cluster_importance.')
            return draw_tree(ranking, self.parents, self.groups, meaning.heights, top=count, ax=ax)
        if kind == "heatmap":
            if not meaning.pairs or self.surfaces is not None:
                raise ValueError(
                    'kind="heatmap" needs a result of interaction_importance with pairs, other '
                    'than "rest". For several results side by side, use plot_comparison.'
                )
            return draw_pairs(ranking, meaning.pairs, top=count, ax=ax)

        panels = self.curves if kind == "curves" else self.surfaces
        if not panels:
            size = "one column" if kind == "curves" else "two columns"
            raise ValueError(
                f"kind={kind!r} needs a result of partial_dependence_importance with "
                f"feature_groups of {size}."
            )
        ranked = {name: panels[name] for name in ranking.names if name in panels}
        draw: Any = draw_curves if kind == "curves" else draw_surfaces
        return draw(ranked, meaning, response=self._metric, top=count, ax=ax)

    def __repr__(self) -> str:
        return as_text(self._ranking().written())

    def _repr_html_(self) -> str:
        return as_html(self._ranking().written())
