"""The tally of a mean of per-row losses over all pairs of row and donor."""

import numpy as np

from permimp._algorithms.block import Additive, Block
from permimp._scoring.metrics.metric import Metric
from permimp._scoring.tallies import pairs
from permimp._scoring.tallies.base import Scope, Summary
from permimp._scoring.tallies.row_losses import RowTally
from permimp._utils.arrays import Array


class ExactTally(RowTally):
    """For all pairs of row and donor. A block's repeats are one group's kinds of donor."""

    def __init__(self, metric: Metric, scope: Scope) -> None:
        super().__init__(metric, scope)
        self.shares = [
            np.bincount(donor_codes) / len(donor_codes) for donor_codes in scope.donor_codes
        ]
        for group, shares in enumerate(self.shares):
            self.totals[f"given {group}"] = np.zeros(len(shares))

    def add(self, block: Block) -> None:
        (rises,), rows = self._rises(block)
        (group,) = block.groups
        self._add_own(group, rows, np.einsum("k,ki->i", self.shares[group][block.repeats], rises))
        given = np.einsum("ki,i->k", rises, self.rule.weights[rows])
        self.totals[f"given {group}"][block.repeats] += given

    def _add_own(self, group: int, rows: slice, rises: Array) -> None:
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
        def rises(moves: Array, rows: Array) -> Array:
            outputs = additive.link(self.metric.method, additive.sums[rows] + moves)
            return self.rule.loss(self.metric.prepare(outputs), rows) - losses[rows]

        weights, losses = self.rule.weights, self.metric.row_losses()
        for group, term in enumerate(terms):
            if not np.ptp(term):
                continue
            if additive.plain:
                own, given = pairs.squared(term, weights, *self._errors())
            elif additive.step is not None and self.rule.form == "labels":
                own, given = pairs.stepped(term, weights, rises, additive.step - additive.sums)
            else:
                own, given = pairs.smooth(term, weights, rises)
            self._add_own(group, slice(None), own)
            if self.sums is not None:
                self.totals["influence"][group] += given

    def finish(self) -> Summary:
        if self.sums is not None:
            for group, donor_codes in enumerate(self.scope.donor_codes):
                self.totals["influence"][group] += self.totals[f"given {group}"][donor_codes] / len(
                    donor_codes
                )
        return super().finish()
