"""The tally of a metric with influence values, such as ROC AUC, F1 or RMSE."""

from dataclasses import replace

import numpy as np

from permimp._scoring.metrics.metric import Metric, Statistic
from permimp._scoring.tallies.base import Scope, Summary, WholeTally
from permimp._scoring.tallies.row_sums import RowSums
from permimp._utils.arrays import Array

_ROUNDING = 1e-13  # of a score, relative to its size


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
