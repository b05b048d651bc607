"""The tally of a mean of per-row losses over all pairs of row and donor."""

import numpy as np

from permimp._algorithms.block import Additive, Block
from permimp._scoring.metrics.metric import Metric
from permimp._scoring.tallies import pairs
from permimp._scoring.tallies.base import Scope, Summary
from permimp._scoring.tallies.row_losses import RowTally
from permimp._utils.arrays import Array


class ExactTally(RowTally):
    """For all pairs of row and donor. A block's repeats are one group's distinct donors."""

    def __init__(self, metric: Metric, scope: Scope) -> None:
        super().__init__(metric, scope)
        # For each group: the share of the rows that each distinct donor stands for.
        self.shares = [np.bincount(codes) / len(codes) for codes in scope.donor_codes]
        for group, shares in enumerate(self.shares):
            self.totals[f"donors of {group}"] = np.zeros(len(shares))

    def add(self, block: Block) -> None:
        (rises,), rows = self._rises(block)
        (group,) = block.groups
        self._add_own(group, rows, np.einsum("k,ki->i", self.shares[group][block.repeats], rises))
        by_donor = np.einsum("ki,i->k", rises, self.rule.weights[rows])
        self.totals[f"donors of {group}"][block.repeats] += by_donor

    def _add_own(self, group: int, rows: slice, rises: Array) -> None:
        """Take each row's mean rise over all donors."""
        weighted = rises * self.rule.weights[rows]
        self.totals["drops"][group] += weighted.sum()
        if "rises" in self.totals:
            self.totals["rises"][group, rows] += rises
        if self.sums is not None:
            self.totals["influence"][group, rows] += weighted

    @classmethod
    def takes_terms(cls, metric: Metric, additive: Additive) -> bool:
        assert metric.by_row is not None
        if additive.plain:
            return super().takes_terms(metric, additive)
        if metric.by_row.form == "labels":
            return additive.step is not None
        continuous = additive.step is None or metric.method != "predict"
        precise = continuous and metric.outputs.dtype == np.float64
        return metric.by_row.form == "smooth" and precise

    def add_terms(self, terms: Array, additive: Additive) -> None:
        weights = self.rule.weights
        losses = self.metric.row_losses()

        def rises(moves: Array, rows: Array) -> Array:
            outputs = additive.link(self.metric.method, additive.sums[rows] + moves)
            return self.rule.loss(self.metric.prepare(outputs), rows) - losses[rows]

        for group, term in enumerate(terms):
            if not np.ptp(term):
                continue
            if additive.plain:
                by_row, by_donor = pairs.squared(term, weights, *self._errors())
            elif additive.step is not None and self.rule.form == "labels":
                to_step = additive.step - additive.sums
                by_row, by_donor = pairs.stepped(term, weights, rises, to_step)
            else:
                by_row, by_donor = pairs.smooth(term, weights, rises)
            self._add_own(group, slice(None), by_row)
            if self.sums is not None:
                self.totals["influence"][group] += by_donor

    def finish(self) -> Summary:
        if self.sums is not None:
            for group, codes in enumerate(self.scope.donor_codes):
                by_donor = self.totals[f"donors of {group}"][codes] / len(codes)
                self.totals["influence"][group] += by_donor
        return super().finish()
