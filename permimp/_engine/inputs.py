"""The caller's model, rows, groups and scorers, checked against each other."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

from permimp._algorithms import ALGORITHMS
from permimp._data import Dataset, Groups, resolve_groups
from permimp._models.model import Model, as_model
from permimp._models.rankers import with_qid_as_labels, without_qid
from permimp._scoring.binding import may_be_row_mean
from permimp._scoring.resolve import resolve_scorers
from permimp._scoring.scorers import Scorer
from permimp._utils.checks import check_choice, check_count, check_positive, check_size
from permimp._utils.workers import Workers
from permimp.samplers import Shuffle, _Sampler

_POOLING_ALLOWANCE = 1.5  # pooled folds have up to this many times the variance of separate ones


@dataclass(frozen=True)
class ShuffleOptions:
    """The arguments of ``permutation_importance`` that say how to shuffle."""

    n_repeats: Any = 5
    max_samples: Any = 1.0
    sampler: Any = None
    intervals: Any = "auto"
    per_row: bool = False
    algorithm: str = "auto"
    tol: Any = None
    max_time: Any = None

    def __post_init__(self) -> None:
        check_count("n_repeats", self.n_repeats, also=["exact"])
        check_choice("intervals", self.intervals, ("auto", True, False))
        check_choice("per_row", self.per_row, (True, False))
        check_choice("algorithm", self.algorithm, ALGORITHMS)
        if not isinstance(self.sampler, _Sampler | None):
            raise TypeError(
                "sampler must be None, or one of Shuffle(), Within(labels), Blocks(length) and "
                f"Conditional() from permimp.samplers; got {self.sampler!r}."
            )
        if not isinstance(self.intervals, str):  # such as np.True_
            object.__setattr__(self, "intervals", bool(self.intervals))
        if self.stops_early:
            self._check_stopping()

    def _check_stopping(self) -> None:
        check_positive("tol", self.tol)
        check_positive("max_time", self.max_time)
        clashes = {
            'n_repeats="exact"': self.exact,
            "per_row=True": self.per_row,
            "intervals=False": not self.intervals,
            f"the sampler {type(self.sampler).__name__}": not isinstance(
                self.sampler, Shuffle | None
            ),
        }
        for option, is_set in clashes.items():
            if is_set:
                raise ValueError(
                    f"tol and max_time measure random samples of the rows until the intervals are "
                    f"narrow, so they cannot be used with {option}. Drop one or the other."
                )

    @property
    def stops_early(self) -> bool:
        return self.tol is not None or self.max_time is not None

    def for_one_of(self, count: int, pooled: bool) -> Self:
        """Share the time among several parts. The errors of ``pooled`` parts average out."""
        tol = self.tol
        if tol is not None and pooled:
            tol *= max(1, math.sqrt(count / _POOLING_ALLOWANCE))
        return replace(self, tol=tol, max_time=self.max_time and self.max_time / count)

    @property
    def exact(self) -> bool:
        return isinstance(self.n_repeats, str)

    def check(self, scorers: list[Scorer], n_groups: int, n_rows: int) -> None:
        """Refuse what can be refused without a model."""
        check_size("n_repeats", n_groups, 1 if self.exact else self.n_repeats)
        if self.per_row:
            check_size("max_samples, or drop per_row", n_rows, n_groups)
        for scorer in scorers:
            self.check_row_mean(scorer.name, may_be_row_mean(scorer))
            facts = scorer.upright_facts
            if self.stops_early and not (facts and (facts.row_loss or facts.influence)):
                raise ValueError(
                    "tol and max_time need a metric that has intervals by default, such as r2, "
                    f"neg_log_loss or roc_auc, and {scorer.name!r} is not one. Choose such a "
                    "metric, or save time with max_samples."
                )

    @staticmethod
    def check_rows_stand_alone(mismatch: str | None, what: str) -> None:
        if mismatch == "mixing":
            raise ValueError(
                f"{what} measures parts of the rows, but this model's output for a row depends on "
                "the other rows. Measure the whole table at once, in memory."
            )

    def check_row_mean(self, name: str, is_row_mean: bool) -> None:
        if (self.exact or self.per_row) and not is_row_mean:
            request = 'n_repeats="exact"' if self.exact else "per_row=True"
            cure = "give n_repeats a count" if self.exact else "drop per_row"
            raise ValueError(
                f"{request} needs a metric that is a mean of per-row losses, such as accuracy, "
                f"neg_log_loss, r2 or neg_mean_squared_error, and {name!r} is not one. Choose "
                f"such a metric, or {cure}."
            )


@dataclass(frozen=True)
class CheckedInputs:
    """A fitted model, and the rows, groups and scorers to measure it with."""

    model: Model
    data: Dataset
    groups: Groups
    scorers: list[Scorer]
    workers: Workers
    scoring: Any  # as the caller gave it

    @classmethod
    def of(
        cls, estimator: Any, data: Dataset, scoring: Any, feature_groups: Any, workers: Workers
    ) -> "CheckedInputs":
        data = with_qid_as_labels(estimator, data)
        groups = resolve_groups(feature_groups, data.table, data.names)
        return cls.of_groups(estimator, data, scoring, groups, workers)

    @classmethod
    def of_groups(
        cls, estimator: Any, data: Dataset, scoring: Any, groups: Groups, workers: Workers
    ) -> "CheckedInputs":
        model = as_model(estimator, data.table, data.y)
        scorers = resolve_scorers(model, scoring, data)
        return cls(model, data, without_qid(estimator, data, groups), scorers, workers, scoring)
