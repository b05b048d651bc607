"""Permutation importance in folds: what to fit on, and how to measure the held-out rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np

from permimp._data import Groups
from permimp._engine.inputs import CheckedInputs, ShuffleOptions
from permimp._engine.measurement import ALONE, Series, check_baselines
from permimp._engine.rounds import with_note_on_tol
from permimp._engine.shuffling import measure_shuffles
from permimp._models.model import classes_of
from permimp._refitting.fitting import Trainer, check_one_metric, scorers_before_fit
from permimp._refitting.folds import Folds
from permimp._refitting.loop import FoldTask, Runner, fit_and_measure, pool
from permimp._refitting.subsets import Fitted, fit_subset
from permimp._results.importance import ImportanceResult
from permimp._scoring.binding import Scoring
from permimp._scoring.metrics.metric import Metric
from permimp._scoring.resolve import LOG_LOSS, auto_scoring, is_auto, knows_classes
from permimp._utils.arrays import Array
from permimp._utils.checks import count_samples, is_integer
from permimp._utils.seeds import draw_seed
from permimp._utils.workers import Workers
from permimp.samplers import Within

_CALL_THE_MODEL = {"brute", "batched"}


def columns_of(groups: Groups) -> Array:
    """Return the columns of some groups, in ascending order."""
    return np.unique(np.concatenate([np.arange(0), *groups.values()]))


@dataclass(frozen=True)
class Refits:
    """How to fit a model on some groups, and how to measure their importances."""

    trainer: Trainer
    scoring: Any
    options: ShuffleOptions
    always_kept: Array = field(default_factory=partial(np.arange, 0))  # columns of every fit
    series: Series = ALONE

    @classmethod
    def of(
        cls,
        trainer: Trainer,
        scoring: Any,
        options: ShuffleOptions,
        groups: Groups,
        always_kept: Groups,
    ) -> Self:
        """Settle ``scoring="auto"``, and check what can be checked without a fit."""
        data = trainer.data
        settled = auto_scoring(trainer.estimator, data) if is_auto(scoring) else scoring
        scorers = scorers_before_fit(trainer.estimator, settled, data)
        options.check(scorers, len(groups), data.table.n_rows)
        if isinstance(options.sampler, Within):  # its column may come to be dropped or shuffled
            options = replace(options, sampler=Within(options.sampler._labels(data)))
        return cls(trainer, settled, options, columns_of(always_kept))

    def expecting(self, n_measurements: float) -> Self:
        """Say how many measurements the whole job has, since many repay a wait for the compiler."""
        return replace(self, series=replace(self.series, length=n_measurements))

    def after(self, result: ImportanceResult) -> Self:
        """Skip the check by a real shuffle from now on, if this result has passed it.

        With "auto", an algorithm that fails is replaced by one that calls the model. For those
        the check stays, since it is only one call among many.
        """
        used = {fold.algorithm for fold in result.folds or [result]}
        if self.options.algorithm != "auto" or used & _CALL_THE_MODEL:
            return self
        return replace(self, series=replace(self.series, verified=True))

    def check(self, parts: Sequence[Array]) -> None:
        """Refuse held-out rows that ``max_samples`` or the sampler does not suit."""
        for rows in parts:
            self._options_for(len(rows))
            if self.options.sampler is not None:
                self.options.sampler._check(self.trainer.data.take(rows))

    def _options_for(self, n_rows: int) -> ShuffleOptions:
        max_samples = self.options.max_samples
        if is_integer(max_samples):
            max_samples = min(max_samples, n_rows)
        return replace(self.options, max_samples=count_samples(max_samples, n_rows))

    def cross_validate(
        self, groups: Groups, folds: Folds, rng: Any, run: Runner
    ) -> ImportanceResult:
        """Fit on these groups alone, in each fold, and pool their importances by one metric."""
        results = self.cross_validate_all(groups, folds, rng, run)
        check_one_metric(self.scoring, results)
        return results[0]

    def cross_validate_all(
        self, groups: Groups, folds: Folds, rng: Any, run: Runner, models: Sequence[Any] = ()
    ) -> list[ImportanceResult]:
        """Return one pooled result per metric.

        ``models`` are those of the folds, if they are fitted already.
        """
        return cross_validate_each([self], groups, folds, rng, run, [models])[0]

    def _columns(self, groups: Groups) -> Array:
        return np.union1d(self.always_kept, columns_of(groups))

    def _measure_part(
        self, groups: Groups, rows: Array, seed: int, fitted: Fitted, workers: Workers
    ) -> list[ImportanceResult]:
        inputs = self._inputs(fitted, groups, rows, workers)
        options = self._options_for(inputs.data.table.n_rows)
        return measure_shuffles(inputs, options, seed, self.series)

    def _inputs(
        self, fitted: Fitted, groups: Groups, rows: Array, workers: Workers
    ) -> CheckedInputs:
        data = fitted.subset.take(self.trainer.data, rows)
        if self.scoring is LOG_LOSS:  # nothing predicts an unseen class
            data = data.take(np.flatnonzero(knows_classes(classes_of(fitted.model), data)))
        groups = fitted.subset.place(groups)
        return CheckedInputs.of_groups(fitted.model, data, self.scoring, groups, workers)

    # The single steps, for a task that fits several times. Each uses one worker.

    def fit(self, groups: Groups, rows: Array) -> Fitted:
        return fit_subset(self.trainer, self._columns(groups), rows)

    def measure(self, fitted: Fitted, groups: Groups, rows: Array, seed: int) -> ImportanceResult:
        inputs = self._inputs(fitted, groups, rows, Workers())
        options = self._options_for(inputs.data.table.n_rows)
        results = measure_shuffles(inputs, options, seed, self.series)
        check_one_metric(self.scoring, results)
        return results[0]

    def score(self, fitted: Fitted, rows: Array) -> tuple[Metric, Array]:
        """Return the metric without any shuffle, and the rows that it was computed on."""
        inputs = self._inputs(fitted, {}, rows, Workers())
        metrics = Scoring(inputs.scorers, inputs.model, inputs.data).bind_unshuffled()
        return check_baselines(metrics)[0], inputs.data.positions


def cross_validate_each(
    candidates: Sequence[Refits],
    groups: Groups,
    folds: Folds,
    rng: Any,
    run: Runner,
    models: Sequence[Sequence[Any]] = (),
) -> list[list[ImportanceResult]]:
    """Fit and measure each candidate on the same folds, with the same donors, in one batch.

    The outcome is candidates × metrics. ``models`` is candidates × folds, if they are fitted.
    """
    seeds = [draw_seed(rng) for _ in folds]
    tasks = []
    for refits, fitted in zip(candidates, models or [()] * len(candidates), strict=True):
        in_fold = replace(refits, options=refits.options.for_one_of(len(folds), pooled=True))
        for (train, test), seed, model in zip(
            folds, seeds, fitted or [None] * len(folds), strict=True
        ):
            task = FoldTask(
                trainer=refits.trainer,
                train=train,
                kept=refits._columns(groups),
                measure=partial(in_fold._measure_part, groups, test, seed),
                model=model,
            )
            tasks.append(task)
    outcomes = list(fit_and_measure(tasks, run))

    pooled = []
    for number, refits in enumerate(candidates):
        by_fold = outcomes[number * len(folds) : (number + 1) * len(folds)]
        results = pool(by_fold, folds, refits.trainer.data)
        pooled.append([with_note_on_tol(result, refits.options.tol) for result in results])
    return pooled
