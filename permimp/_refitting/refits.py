"""The many small jobs of a selector: fit on some rows and groups, and measure on other rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
from tqdm import tqdm

from permimp._data import Groups
from permimp._engine.inputs import CheckedInputs
from permimp._engine.measurement import check_baselines
from permimp._engine.options import ShuffleOptions
from permimp._engine.shuffling import measure_shuffles
from permimp._models.classes import classes_of
from permimp._models.model import Model
from permimp._refitting.fitting import Trainer, check_one_metric, is_classifier, scorers_before_fit
from permimp._refitting.folds import Folds, split_target
from permimp._refitting.log_loss import LOG_LOSS
from permimp._refitting.pooling import join_folds
from permimp._refitting.subsets import Subset, fit_subset
from permimp._results.importance import ImportanceResult
from permimp._scoring.binding import Scoring
from permimp._scoring.metrics.metric import Metric
from permimp._utils.arrays import Array
from permimp._utils.seeds import draw_seed
from permimp._utils.workers import Workers
from permimp.samplers import Within


def columns_of(groups: Groups) -> Array:
    """Return the columns of some groups, in ascending order."""
    return np.sort(np.concatenate([np.arange(0), *groups.values()]))


@dataclass(frozen=True)
class Refits:
    """How to fit and to measure. A job is too small to divide, so each method uses one worker."""

    trainer: Trainer
    scoring: Any
    options: ShuffleOptions
    labels: Array | None  # y, if the metric is log loss by default

    @classmethod
    def of(cls, trainer: Trainer, scoring: Any, options: ShuffleOptions, n_groups: int) -> Self:
        """Settle ``scoring="auto"``, and check what can be checked without a fit."""
        model, data, labels = trainer.estimator, trainer.data, None
        if scoring == "auto":
            y, scoring = split_target(data), None
            one_target = y is not None and y.size == len(y)
            if one_target and is_classifier(model) and hasattr(model, "predict_proba"):
                scoring, labels = "neg_log_loss", np.ravel(y)  # type: ignore[arg-type]
        options.check(scorers_before_fit(model, scoring, data), n_groups, data.table.n_rows)
        if isinstance(options.sampler, Within):  # its column may come to be dropped or shuffled
            options = replace(options, sampler=Within(options.sampler._labels(data)))
        return cls(trainer, scoring, options, labels)

    def check(self, parts: Sequence[Array]) -> None:
        """Refuse rows that the sampler cannot serve."""
        if self.options.sampler is not None:
            for rows in parts:
                self.options.sampler._check(self.trainer.data.take(rows))

    def fit(self, groups: Groups, rows: Array) -> tuple[Any, Subset]:
        return fit_subset(self.trainer, columns_of(groups), rows)

    def _inputs(self, model: Any, subset: Subset, groups: Groups, rows: Array) -> CheckedInputs:
        classes = None if self.labels is None else classes_of(model)
        if self.labels is not None and classes is not None:
            rows = rows[np.isin(self.labels[rows], classes)]  # no feature helps with a new class
        data, groups = subset.take(self.trainer.data, rows), subset.place(groups)
        if classes is None:
            return CheckedInputs.of_groups(model, data, self.scoring, groups, Workers())
        return CheckedInputs(Model(model, data.y), data, groups, [LOG_LOSS], Workers())

    def measure(
        self, fitted: tuple[Any, Subset], groups: Groups, rows: Array, seed: int
    ) -> ImportanceResult:
        results, several = measure_shuffles(self._inputs(*fitted, groups, rows), self.options, seed)
        check_one_metric(self.scoring, several)
        return results[0]

    def score(self, fitted: tuple[Any, Subset], rows: Array) -> tuple[Metric, Array]:
        """Return the metric without any shuffle, and the rows that it is bound to."""
        inputs = self._inputs(*fitted, {}, rows)
        metrics = Scoring(inputs.scorers, inputs.model, inputs.data).bind_unshuffled()
        return check_baselines(metrics)[0], inputs.data.positions

    def cross_validate(
        self, groups: Groups, folds: Folds, rng: Any, run: "Runner"
    ) -> ImportanceResult:
        """Fit on these groups alone, in each fold, and pool their held-out importances."""
        tasks = [(*fold, draw_seed(rng)) for fold in folds]
        return join_folds(
            run(partial(self._fit_and_measure, groups), tasks), folds, self.trainer.data.labels
        )

    def _fit_and_measure(self, groups: Groups, task: tuple[Array, Array, int]) -> ImportanceResult:
        train, test, seed = task
        return self.measure(self.fit(groups, train), groups, test, seed)


@dataclass(frozen=True)
class Runner:
    """Runs one batch of tasks after another, behind one bar that grows with them."""

    workers: Workers
    bar: tqdm

    def __call__(self, function: Callable[[Any], Any], tasks: Sequence[Any]) -> list[Any]:
        self.bar.total += len(tasks)
        self.bar.refresh()
        outcomes = []
        for outcome in self.workers.quiet.map(function, tasks):
            outcomes.append(outcome)
            self.bar.update()
        return outcomes
