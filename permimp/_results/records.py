"""The two private parts of a result: what its values are, and how sure they are."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from permimp._inference.standard_errors import SamplingVariance, scale_batches
from permimp._utils.arrays import Array


class RowDetails(NamedTuple):
    """What is needed to average ``row_importances`` over some of the rows."""

    n_given: int  # rows in the caller's X
    weights: Array
    losses: Array  # without a shuffle


@dataclass(frozen=True, kw_only=True)
class Meaning:
    """What the values of a result are."""

    # For a loss, {drop} reads "rise" and {gain} reads "fall".
    quantity: str = "{drop} in {metric}"
    column: str = "repeat"  # what a column of ``importances`` is
    metric_title: str = ""  # the plain name of the metric, such as "ROC AUC", if it has one
    is_loss: bool = False  # the score is that metric negated
    best: float | None = None  # the score of a perfect model, if the values are drops in score
    outputs: tuple[str, ...] = ()  # the names of what ``curves`` show, such as "class 2"
    row_details: RowDetails | None = None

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
