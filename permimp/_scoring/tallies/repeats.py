"""The tallies of sampled repeats: for a mean of per-row losses, and for other metrics."""

from dataclasses import replace

import numpy as np

from permimp._algorithms.base import Additive, Block
from permimp._scoring.metrics.metric import Metric, Statistic
from permimp._scoring.tallies.base import Scope, ScoreTally, Summary, WholeTally
from permimp._scoring.tallies.row_sums import RowSums
from permimp._utils.arrays import LINE, Array, aligned_zeros, slices

_MOST_ROWS = 2**16  # at a time, so that the copies of a tall block stay small

_ROUNDING = 1e-13  # of a score, relative to its size


class RowTally(ScoreTally):
    """For a mean of per-row losses."""

    def __init__(self, metric: Metric, scope: Scope) -> None:
        super().__init__(metric, scope)
        assert metric.by_row is not None
        self.rule = metric.by_row
        self.mass = self.rule.weights if self.rule.mass is None else self.rule.mass
        self.weighted = bool((self.rule.weights != 1).any())
        n_rows = len(self.mass)
        self.sums = RowSums(scope, self.totals, n_rows, self.mass) if scope.evidence else None
        if scope.per_row:
            self.totals["rises"] = np.zeros((len(scope.groups), n_rows))

    def start(self, repeats: slice, donors: Array) -> None:
        super().start(repeats, donors)
        if self.sums is not None:
            self.sums.start(donors)

    def _rises(self, block: Block) -> tuple[Array, slice]:
        """Return the rises in loss, of shape (groups, repeats, rows), and where the rows are."""
        offset = self.scope.span.start
        rows = slice(offset + block.rows.start, offset + block.rows.stop)
        responses = self.metric.prepare(block.outputs[self.metric.method])
        if block.changed is None:
            rises = self.rule.loss(responses, rows)
            rises -= self.metric.row_losses(rows)
            return rises, rows
        changed_rows = block.changed % block.shape[2]
        before = self.metric.row_losses(rows)[changed_rows]
        after = self.rule.loss(responses, rows.start + changed_rows)
        rises = np.zeros(block.shape)
        rises.ravel()[block.changed] = after - before
        return rises, rows

    def add(self, block: Block) -> None:
        if block.changed is not None:
            self._add(block)
            return
        method = self.metric.method
        start = block.rows.start
        for part in slices(block.shape[2], _MOST_ROWS):
            outputs = {method: block.outputs[method][:, :, part]}
            rows = slice(start + part.start, start + part.stop)
            self._add(Block(block.groups, block.repeats, rows, outputs))

    def _add(self, block: Block) -> None:
        totals = self.totals
        groups = block.groups
        draws = self.scope.draws
        rises, rows = self._rises(block)
        donors = self.donors[0, block.repeats, block.rows]
        if draws.is_all_pairs:
            for group, values in zip(groups, rises, strict=True):
                values *= draws.scale(self.scope.groups[group], rows, donors)
        if "rises" in totals:
            totals["rises"][groups, rows] += rises.sum(axis=1)
        if self.weighted:
            rises *= self.rule.weights[rows]
        totals["drops"][:, self.repeats][groups, block.repeats] += rises.sum(axis=2)
        if self.sums is not None:
            self.sums.add(rises, groups, donors, rows)

    def add_terms(self, terms: Array, additive: Additive) -> None:
        from permimp._scoring.tallies.compiled import add_squared_rises

        errors, factor = self._errors()
        weights = factor * self.rule.weights
        donors = self.donors[0].T.astype(np.int32, order="C")
        n_rows, n_repeats = donors.shape
        room = aligned_zeros(2 * LINE * (n_rows + n_repeats + 1))  # as that function lays it out
        drops = np.zeros((len(terms), n_repeats))
        sums = self.sums.arrays if self.sums else (np.zeros((0, 0)), np.zeros(0), np.zeros(0))
        mass = np.require(self.mass, requirements=["C", "W"])
        add_squared_rises(terms, errors, weights, mass, donors, room, drops, *sums)
        self.totals["drops"][:, self.repeats] += drops

    def _errors(self) -> tuple[Array, float]:
        """Return each row's error, and the factor on its square."""
        assert self.rule.square is not None
        y, factor = self.rule.square
        return self.metric.outputs.ravel() - y, factor

    def finish(self) -> Summary:
        drops = self.totals["drops"] / len(self.mass)
        sampling = self.sums.variance(drops.mean(axis=1)) if self.sums else None
        rises = self.totals["rises"] / self.n_repeats if self.scope.per_row else None
        return Summary(drops, sampling, rises)


class InfluenceTally(WholeTally):
    """The fall in a row's influence on the score stands in for its rise in loss."""

    def __init__(self, metric: Metric, scope: Scope) -> None:
        super().__init__(metric, scope)
        assert isinstance(metric.scores, Statistic)
        self.statistic = metric.scores
        self.unshuffled = metric.row_influence()
        self.sums = RowSums(scope, self.totals, len(self.unshuffled))

    def _score(self, group: int, trials: Array, donors: Array) -> Array:
        scores, values = self.statistic.evaluate(self.metric.prepare(trials), influence=True)
        assert values is not None
        rises = np.subtract(self.unshuffled, values, out=values)
        self.sums.add(rises[None], np.array([group]), donors, slice(0, len(self.unshuffled)))
        return scores

    def finish(self) -> Summary:
        drops = self.totals["drops"]
        sampling = self.sums.variance(drops.mean(axis=1))
        # A drop that is only rounding must not look significant.
        least = (_ROUNDING * self.metric.baseline) ** 2 * drops.any(axis=1)
        return Summary(drops, replace(sampling, variance=np.maximum(sampling.variance, least)))
