"""The two private parts of a result: what its values are, and how sure they are."""

from dataclasses import dataclass, field
from typing import NamedTuple, Self, TypedDict

import numpy as np

from permimp._inference.standard_errors import SamplingVariance, scale_batches
from permimp._utils.arrays import Array


class RowDetails(NamedTuple):
    """What is needed to average ``row_importances`` over some of the rows."""

    n_given: int  # rows in the caller's X
    weights: Array
    losses: Array  # without a shuffle


class CurveDetails(TypedDict, total=False):
    """What the chart of a curve shows beside it. Results from before version 0.3 have none."""

    deciles: Array  # of a number or a date
    central_range: Array  # the two values between which 95% of the rows lie
    shares: Array  # for labels, the share of the rows that have each
    n_values: int  # distinct ones in the column, which may be more than the curve has
    at_missing: Array  # the mean output for a missing value, if the column has any


@dataclass(frozen=True, kw_only=True)
class Meaning:
    """What the values of a result are."""

    # For a loss, {drop} reads "rise" and {gain} reads "fall".
    quantity: str = "{drop} in {metric}"
    column: str = "repeat"  # what a column of ``importances`` is
    metric_title: str = ""  # the plain name of the metric, such as "ROC AUC", if it has one
    is_loss: bool = False  # the score is that metric negated
    from_dict: bool = False  # the scorer returned a dict, in which this metric was an entry
    best: float | None = None  # the score of a perfect model, if the values are drops in score
    outputs: tuple[str, ...] = ()  # the names of what ``curves`` show, such as "class 2"
    row_details: RowDetails | None = None
    curve_details: dict[str, CurveDetails] = field(default_factory=dict)
    # By name, the two groups of each interaction, or the two columns of each surface.
    pairs: dict[str, tuple[str, ...]] = field(default_factory=dict)

    def in_words(self, scoring: str) -> str:
        """Say what the values are, such as "rise in log loss"."""
        return self.quantity.format(
            metric=self.metric_title or scoring,
            drop="rise" if self.is_loss else "drop",
            gain="fall" if self.is_loss else "gain",
        )


@dataclass(frozen=True, kw_only=True)
class Errors:
    """The sampling errors of a result, or why it has none. Each array has one row per group."""

    standard_error: Array | None = None
    dof: Array | None = None
    skew: Array | None = None  # of each importance; it stretches one end of the interval
    batches: Array | None = None  # sums over batches of rows, for ``difference``
    serial: Array | None = None  # how alike neighbouring rows are, as a standard normal score
    missing_because: str = ""  # why there is no standard error, and the cure
    takes_mirror: bool = False  # ``p_values(method="mirror")`` applies

    @classmethod
    def of(cls, sampling: SamplingVariance, takes_mirror: bool = False) -> Self:
        standard_error = np.sqrt(sampling.variance)
        return cls(
            standard_error=standard_error,
            dof=sampling.dof,
            skew=sampling.skew.clip(0),
            batches=scale_batches(sampling.batches, standard_error),
            serial=sampling.serial,
            takes_mirror=takes_mirror,
        )
