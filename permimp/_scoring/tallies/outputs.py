"""Tallies of the model's outputs themselves, for methods that have no y to score against."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from permimp._algorithms.block import Additive, Block
from permimp._scoring.metrics.metric import Metric, RowLoss
from permimp._scoring.tallies.base import Scope, Summary, Tally
from permimp._utils.arrays import Array

MOST_POINTS = 200  # of a curve


@dataclass
class RawOutputs(Metric):
    """Stands where a job expects a metric. ``points`` are the rows at which to read each curve."""

    points: list[Array] = field(default_factory=list)

    @classmethod
    def of(cls, method: str, outputs: Array, weights: Array | None = None) -> Self:
        weights = np.ones(len(outputs)) if weights is None else weights / weights.mean()
        mean = RowLoss(lambda values, rows: values.mean(axis=-1), weights)
        return cls(
            method, method, lambda values: values.reshape(1, len(outputs), -1), mean, outputs
        )


class _Changes(Tally):
    @classmethod
    def takes_terms(cls, metric: Metric, additive: Additive) -> bool:
        return False

    def _change(self, block: Block) -> tuple[Array, slice]:
        """Return how the outputs move, as groups × repeats × rows × outputs, and which rows."""
        first, own = self.scope.span.start, self.metric.outputs[self.scope.span]
        change = np.subtract(block.dense(self.metric.method, own), own[block.rows], dtype=float)
        rows = slice(first + block.rows.start, first + block.rows.stop)
        return change.reshape(*block.shape, -1), rows


class MeanChanges(_Changes):
    """Its ``drops`` are groups × rows × outputs: the mean over the donors."""

    def __init__(self, metric: Metric, scope: Scope) -> None:
        super().__init__(metric, scope)
        shape = len(scope.groups), len(metric.outputs), metric.outputs[0].size
        self.totals = {"drops": np.zeros(shape)}

    def add(self, block: Block) -> None:
        change, rows = self._change(block)
        self.totals["drops"][block.groups, rows] += change.sum(axis=1) / self.n_repeats


class AllChanges(_Changes):
    """Its ``drops`` are groups × repeats × rows × outputs."""

    def __init__(self, metric: Metric, scope: Scope) -> None:
        super().__init__(metric, scope)
        shape = len(scope.groups), self.n_repeats, len(metric.outputs), metric.outputs[0].size
        self.totals = {"drops": np.zeros(shape)}

    def add(self, block: Block) -> None:
        change, rows = self._change(block)
        self.totals["drops"][:, self.repeats][block.groups, block.repeats, rows] = change


class Curves(_Changes):
    """Sums, for each kind of donor, the change that it makes to the outputs of all rows.

    Its ``drops`` are groups × (1 + ``MOST_POINTS``) × outputs: the standard deviation of that
    change over the rows' own values, and then the change at each of the ``points``.
    """

    metric: RawOutputs

    def __init__(self, metric: Metric, scope: Scope) -> None:
        super().__init__(metric, scope)
        assert metric.by_row is not None
        self.weights, width = metric.by_row.weights, metric.outputs[0].size
        self.totals = {"drops": np.zeros((len(scope.groups), 1 + MOST_POINTS, width))}
        for group, donor_codes in enumerate(scope.donor_codes):
            self.totals[f"curve {group}"] = np.zeros((donor_codes.max() + 1, width))

    @classmethod
    def takes_terms(cls, metric: Metric, additive: Additive) -> bool:
        return additive.plain or metric.method == "decision_function"

    def add(self, block: Block) -> None:
        change, rows = self._change(block)
        sums = np.einsum("kic,i->kc", change[0], self.weights[rows])
        self.totals[f"curve {block.groups[0]}"][block.repeats] += sums / len(self.weights)

    def add_terms(self, terms: Array, additive: Additive) -> None:
        for group, term in enumerate(terms):
            term = term - term[0]
            self._summarise(group, (term - np.average(term, weights=self.weights))[:, None])

    def _summarise(self, group: int, by_row: Array) -> None:
        values = by_row - by_row[0]  # so that a flat curve gives exactly 0
        values -= np.average(values, axis=0, weights=self.weights)
        points = self.metric.points[self.scope.groups[group]]
        self.totals["drops"][group, 0] = np.sqrt(np.average(values**2, 0, self.weights))
        self.totals["drops"][group, 1 : 1 + len(points)] = by_row[points]

    def finish(self) -> Summary:
        for group, donor_codes in enumerate(self.scope.donor_codes):
            self._summarise(group, self.totals[f"curve {group}"][donor_codes])
        return super().finish()
