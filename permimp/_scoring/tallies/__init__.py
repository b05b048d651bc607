"""Running sums that reduce blocks of outputs without keeping them."""

from permimp._scoring.metrics.metric import Metric
from permimp._scoring.tallies.all_pairs import ExactTally
from permimp._scoring.tallies.base import TallySpec
from permimp._scoring.tallies.scores import InfluenceTally, RowTally, WholeTally
from permimp.samplers._draws import Draws, EveryDonor


def tally_for(metric: Metric, draws: Draws, intervals: bool) -> TallySpec:
    """Choose how to sum the drops in a metric."""
    if metric.by_row is not None:
        return TallySpec(ExactTally if isinstance(draws, EveryDonor) else RowTally, metric)
    return TallySpec(InfluenceTally if intervals and metric.has_influence else WholeTally, metric)
