"""Tallies of the model's outputs themselves, for methods that have no y to score against."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from permimp._algorithms.base import Additive, Block
from permimp._scoring.tallies.base import Scope, Tally
from permimp._utils.arrays import Array


@dataclass(frozen=True)
class Watched:
    """The outputs that a tally follows."""

    method: str
    unshuffled: Array  # of the rows of the job
    weights: Array | None = None  # of those rows, with sum 1, for a mean over them
    points: list[Array] | None = None  # for each group, the rows at whose values to read its curve
    dtype: Any = float  # of the values that are kept for each row


class Curve(NamedTuple):
    std: Array  # of the partial dependence over the rows' own values, for each output
    changes: Array  # points × outputs: how far it is from the mean output


class OutputTally(Tally):
    def __init__(self, watched: Watched, scope: Scope) -> None:
        super().__init__(watched, scope)
        self.watched = watched
        self.n_outputs = watched.unshuffled[:1].size
        self.own = watched.unshuffled[scope.span]

    def _outputs(self, block: Block) -> Array:
        """Return the block's outputs, as groups × repeats × rows × outputs."""
        return block.dense(self.watched.method, self.own).reshape(*block.shape, -1)

    def _changes(self, block: Block) -> Array:
        """Return how far those outputs are from the rows' own."""
        own = self.own[block.rows].reshape(-1, self.n_outputs)
        return np.subtract(self._outputs(block), own, dtype=float)

    def _mean_changes(self, block: Block) -> Array:
        """Return the block's part of the mean change over all rows: groups × repeats × outputs."""
        assert self.watched.weights is not None
        weights = self.watched.weights[self.scope.span][block.rows]
        return np.einsum("gkic,i->gkc", self._changes(block), weights)


class _ByRow(OutputTally):
    """Keeps values for each row, on the last axis but one. A task holds only its own rows."""

    def __init__(self, watched: Watched, scope: Scope, *shape: int) -> None:
        super().__init__(watched, scope)
        self.totals["values"] = np.zeros((*shape, len(self.own), self.n_outputs), watched.dtype)
        self._merged: list[Array] = []

    def merge(self, totals: dict[str, Array]) -> None:
        self._merged.append(totals["values"])

    def finish(self) -> Array:
        return np.concatenate(self._merged, axis=-2) if self._merged else self.totals["values"]


class AllOutputs(_ByRow):
    """Its outcome is groups × repeats × rows × outputs."""

    def __init__(self, watched: Watched, scope: Scope) -> None:
        super().__init__(watched, scope, len(scope.groups), scope.draws.n_repeats)

    def add(self, block: Block) -> None:
        outputs = self._outputs(block)
        wider = np.result_type(self.totals["values"], outputs)  # such as for a longer label
        self.totals["values"] = self.totals["values"].astype(wider, copy=False)
        under_way = self.totals["values"][:, self.repeats]
        under_way[block.groups, block.repeats, block.rows] = outputs


class MeanOverDonors(_ByRow):
    """Its outcome is the mean change of each row's outputs, as groups × rows × outputs."""

    def __init__(self, watched: Watched, scope: Scope) -> None:
        super().__init__(watched, scope, len(scope.groups))

    def add(self, block: Block) -> None:
        changes = self._changes(block).sum(axis=1)
        self.totals["values"][block.groups, block.rows] += changes / self.n_repeats


class MeanOverRows(OutputTally):
    """Its outcome is the mean change in each repeat, as groups × repeats × outputs."""

    def __init__(self, watched: Watched, scope: Scope) -> None:
        super().__init__(watched, scope)
        self.totals["changes"] = np.zeros((len(scope.groups), self.n_repeats, self.n_outputs))

    def add(self, block: Block) -> None:
        under_way = self.totals["changes"][:, self.repeats]
        under_way[block.groups, block.repeats] += self._mean_changes(block)

    def finish(self) -> Array:
        return self.totals["changes"]


class Curves(OutputTally):
    """Sums, for each distinct donor, the change that it makes to the outputs of all rows.

    Its outcome is a ``Curve`` for each group.
    """

    def __init__(self, watched: Watched, scope: Scope) -> None:
        super().__init__(watched, scope)
        self._curves: list[Curve] = []
        for group, codes in enumerate(scope.donor_codes):
            self.totals[f"curve {group}"] = np.zeros((codes.max() + 1, self.n_outputs))

    @classmethod
    def takes_terms(cls, watched: Watched, additive: Additive) -> bool:
        return additive.plain or watched.method == "decision_function"

    def add(self, block: Block) -> None:
        (group,) = block.groups
        self.totals[f"curve {group}"][block.repeats] += self._mean_changes(block)[0]

    def add_terms(self, terms: Array, additive: Additive) -> None:
        for group, term in enumerate(terms):
            self._add_curve(group, _centred(term[:, None], self.watched.weights))

    def _add_curve(self, group: int, by_donor: Array) -> None:
        assert self.watched.points is not None
        points = self.watched.points[self.scope.groups[group]]
        self._curves.append(Curve(weighted_std(by_donor, self.watched.weights), by_donor[points]))

    def finish(self) -> list[Curve]:
        for group, codes in enumerate(self.scope.donor_codes):
            self._add_curve(group, self.totals[f"curve {group}"][codes])
        return self._curves

    @classmethod
    def join(cls, outcomes: list[list[Curve]]) -> list[Curve]:
        return [curve for curves in outcomes for curve in curves]


def weighted_std(values: Array, weights: Array | None) -> Array:
    """Return the standard deviation of each column."""
    return np.sqrt(np.average(_centred(values, weights) ** 2, axis=0, weights=weights))


def _centred(values: Array, weights: Array | None) -> Array:
    values = values - values[0]  # so that equal values give exactly 0
    return values - np.average(values, axis=0, weights=weights)
