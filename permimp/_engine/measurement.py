"""One measurement: the caller's arguments are checked, and then an algorithm is chosen."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from permimp._algorithms import OutputRequest, choose, replacement_for
from permimp._data import Dataset, Groups, resolve_groups
from permimp._engine.job import Job
from permimp._engine.reporting import deliver, make_result, notes_of
from permimp._models.model import Model, as_model
from permimp._results.importance import ImportanceResult
from permimp._scoring.binding import Scoring
from permimp._scoring.metrics.metric import Metric
from permimp._scoring.resolve import is_several, resolve_scorers
from permimp._scoring.scorers import Scorer
from permimp._utils.arrays import Array
from permimp._utils.errors import Declined
from permimp._utils.workers import Workers
from permimp.samplers._draws import Draws


@dataclass(frozen=True)
class CheckedInputs:
    """A fitted model, and the rows, groups and scorers to measure it with."""

    model: Model
    data: Dataset
    groups: Groups
    scorers: list[Scorer]
    workers: Workers
    several: bool = False  # the caller expects a dict of results

    @classmethod
    def of(
        cls, estimator: Any, data: Dataset, scoring: Any, feature_groups: Any, workers: Workers
    ) -> "CheckedInputs":
        groups = resolve_groups(feature_groups, data.table, data.names)
        return cls.of_groups(estimator, data, scoring, groups, workers)

    @classmethod
    def of_groups(
        cls, estimator: Any, data: Dataset, scoring: Any, groups: Groups, workers: Workers
    ) -> "CheckedInputs":
        model = as_model(estimator, data.table, data.y)
        scorers = resolve_scorers(model, scoring, data)
        return cls(model, data, groups, scorers, workers, is_several(scoring))


class Measurement:
    """Checked inputs, with an algorithm chosen for them and their baseline scores.

    ``n_trials`` is how many groups × repeats the caller means to run, in all.
    """

    def __init__(self, inputs: CheckedInputs, n_trials: float, algorithm: str = "auto") -> None:
        self.inputs, table = inputs, inputs.data.table
        self.scoring = scoring = Scoring(inputs.scorers, inputs.model, inputs.data)
        n_predictions, n_threads = n_trials * table.n_rows, inputs.workers.local_count
        request = OutputRequest(
            inputs.model,
            table,
            scoring.methods,
            scoring.opaque,
            n_predictions,
            scoring.ranks,
            n_threads,
        )
        self.algorithm = choose(request, algorithm)
        try:
            metrics = scoring.bind(self.algorithm.unshuffled, own=self.algorithm.model_outputs)
        except Declined as reason:
            self.algorithm = replacement_for(self.algorithm, reason, algorithm)
            metrics = scoring.bind(self.algorithm.unshuffled)
        self.algorithm.model_outputs = None  # to free the memory
        self.metrics = check_baselines(metrics)
        self.several = inputs.several or scoring.returns_dict

    def drops(self, groups: Sequence[Array], draws: Draws, workers: Workers) -> Array:
        """Return the fall in score, as metrics × groups × repeats."""
        summaries = Job(self.algorithm, self.metrics, groups, draws).run(workers)
        return np.array([summary.drops for summary in summaries])

    def result(self, metric: Metric, importances: Array, **fields: Any) -> ImportanceResult:
        return make_result(
            fields.pop("groups", self.inputs.groups),
            importances,
            baseline=metric.baseline,
            scoring=metric.name,
            algorithm=self.algorithm.name,
            notes=notes_of(self.algorithm) + fields.pop("notes", []),
            rows=self.inputs.data.positions,
            _metric_title=metric.title,
            _is_loss=metric.is_loss,
            _best=fields.pop("_best", metric.best),
            **fields,
        )

    def deliver_without_inference(self, importances: Array, method: str, **fields: Any) -> Any:
        """Return the results of a method that has no standard error. One per metric is given."""
        reason = (
            f"{method} has no standard errors or p-values: its columns show only the noise of "
            "shuffling. Use permutation_importance for them."
        )
        pairs = zip(self.metrics, importances, strict=True)
        results = [self.result(*pair, _no_inference=reason, **fields) for pair in pairs]
        return deliver(results, self.several)


def check_baselines(metrics: list[Metric]) -> list[Metric]:
    for metric in metrics:
        if not np.isfinite(metric.baseline):
            raise ValueError(
                f"The baseline score of the metric {metric.name!r} is {metric.baseline}, which is "
                "not finite, so nothing can drop from it. Check y and the model's outputs on "
                "these rows, or choose another scoring."
            )
    return metrics
