"""Tallies of the model's outputs themselves, for methods that have no y to score against."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from permimp._algorithms.block import Additive, Block
from permimp._scoring.tallies.base import Scope, Tally
from permimp._utils.arrays import Array


@dataclass(frozen=True)
class Watched:
    """The outputs whose changes are summed."""

    method: str
    unshuffled: Array  # of the rows of the job


@dataclass(frozen=True)
class WatchedCurves(Watched):
    weights: Array  # of the rows, with mean 1
    points: list[Array]  # for each group, the rows at whose values to read the curve


class Curve(NamedTuple):
    std: Array  # of the partial dependence over the rows' own values, for each output
    changes: Array  # points × outputs: how far it is from the mean output


class OutputTally(Tally):
    def __init__(self, watched: Watched, scope: Scope) -> None:
        super().__init__(watched, scope)
        self.watched = watched
        self.n_rows = len(watched.unshuffled)
        self.width = watched.unshuffled[0].size

    def _change(self, block: Block) -> tuple[Array, slice]:
        """Return how the outputs move, as groups × repeats × rows × outputs, and which rows."""
        first = self.scope.span.start
        own = self.watched.unshuffled[self.scope.span]
        change = np.subtract(block.dense(self.watched.method, own), own[block.rows], dtype=float)
        rows = slice(first + block.rows.start, first + block.rows.stop)
        return change.reshape(*block.shape, -1), rows

    def finish(self) -> Array:
        return self.totals["changes"]


class MeanChanges(OutputTally):
    """Its outcome is groups × rows × outputs: the mean over the donors."""

    def __init__(self, watched: Watched, scope: Scope) -> None:
        super().__init__(watched, scope)
        self.totals["changes"] = np.zeros((len(scope.groups), self.n_rows, self.width))

    def add(self, block: Block) -> None:
        change, rows = self._change(block)
        self.totals["changes"][block.groups, rows] += change.sum(axis=1) / self.n_repeats


class AllChanges(OutputTally):
    """Its outcome is groups × repeats × rows × outputs."""

    def __init__(self, watched: Watched, scope: Scope) -> None:
        super().__init__(watched, scope)
        shape = len(scope.groups), self.n_repeats, self.n_rows, self.width
        self.totals["changes"] = np.zeros(shape)

    def add(self, block: Block) -> None:
        change, rows = self._change(block)
        self.totals["changes"][:, self.repeats][block.groups, block.repeats, rows] = change


class Curves(OutputTally):
    """Sums, for each distinct donor, the change that it makes to the outputs of all rows.

    Its outcome is a ``Curve`` for each group.
    """

    watched: WatchedCurves

    def __init__(self, watched: WatchedCurves, scope: Scope) -> None:
        super().__init__(watched, scope)
        self._curves: list[Curve] = []
        for group, codes in enumerate(scope.donor_codes):
            self.totals[f"curve {group}"] = np.zeros((codes.max() + 1, self.width))

    @classmethod
    def takes_terms(cls, watched: Watched, additive: Additive) -> bool:
        return additive.plain or watched.method == "decision_function"

    def add(self, block: Block) -> None:
        change, rows = self._change(block)
        sums = np.einsum("kic,i->kc", change[0], self.watched.weights[rows])
        self.totals[f"curve {block.groups[0]}"][block.repeats] += sums / self.n_rows

    def add_terms(self, terms: Array, additive: Additive) -> None:
        for group, term in enumerate(terms):
            term = term - term[0]
            centred = term - np.average(term, weights=self.watched.weights)
            self._add_curve(group, centred[:, None])

    def _add_curve(self, group: int, by_row: Array) -> None:
        weights = self.watched.weights
        values = by_row - by_row[0]  # so that a flat curve gives exactly 0
        values -= np.average(values, axis=0, weights=weights)
        std = np.sqrt(np.average(values**2, axis=0, weights=weights))
        points = self.watched.points[self.scope.groups[group]]
        self._curves.append(Curve(std, by_row[points]))

    def finish(self) -> list[Curve]:  # type: ignore[override]
        for group, codes in enumerate(self.scope.donor_codes):
            self._add_curve(group, self.totals[f"curve {group}"][codes])
        return self._curves

    @classmethod
    def join(cls, outcomes: list[list[Curve]]) -> list[Curve]:
        return [curve for curves in outcomes for curve in curves]
