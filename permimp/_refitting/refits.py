"""Permutation importance in folds: the fits and measurements of one model or of several."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np

from permimp._data import Groups
from permimp._engine.inputs import ShuffleOptions
from permimp._engine.measurement import Series
from permimp._engine.rounds import with_note_on_tol
from permimp._refitting.fitting import Trainer, check_one_metric, scorers_before_fit
from permimp._refitting.folds import Folds
from permimp._refitting.held_out import HeldOut, fixed_labels
from permimp._refitting.loop import Fitted, FoldTask, Runner, columns_of, fit_and_measure
from permimp._results.importance import ImportanceResult
from permimp._scoring.resolve import auto_scoring, is_auto
from permimp._utils.arrays import Array
from permimp._utils.seeds import draw_seed
from permimp._utils.workers import Workers
from permimp.samplers import Within

_CALL_THE_MODEL = {"brute", "batched"}


@dataclass(frozen=True)
class Refits:
    """How to fit a model on some groups, and how to measure their importances."""

    trainer: Trainer
    scoring: Any
    options: ShuffleOptions
    always_kept: Array = field(default_factory=partial(np.arange, 0))  # columns of every fit
    series: Series = field(default_factory=Series)
    scores_parts_alone: bool = False  # each part's R² is against its own y, as in a search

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
        if isinstance(options.sampler, Within):
            options = replace(options, sampler=fixed_labels(options.sampler, data))
        return cls(trainer, settled, options, columns_of(always_kept))

    def expecting(self, n_measurements: float) -> Self:
        """Say how many measurements the whole job has, since many repay a wait for the compiler."""
        return replace(self, series=replace(self.series, length=n_measurements))

    def after(self, *results: ImportanceResult) -> Self:
        """Skip the real shuffle and keep the probes brief from now on, if these have passed them.

        With "auto", an algorithm that fails is replaced by one that calls the model. For those
        the check stays, since it is only one call among many.
        """
        used = {fold.algorithm for result in results for fold in result.folds or [result]}
        if self.options.algorithm != "auto" or used & _CALL_THE_MODEL:
            return self
        options = self.options
        takes_all_rows = options.max_samples == 1 and not options.stops_early
        is_brief = takes_all_rows and not any("batched" in name for name in used)
        return replace(self, series=replace(self.series, verified=True, brief_probes=is_brief))

    def columns(self, groups: Groups) -> Array:
        """Return the columns of a fit on these groups."""
        return np.union1d(self.always_kept, columns_of(groups))

    def held_out(self, groups: Groups, folds: Folds, estimator: Any) -> HeldOut:
        """Decide how these folds are scored, and where each group's donors come from."""
        data = self.trainer.data
        held_out = HeldOut.of(estimator, data, self.scoring, folds, self.scores_parts_alone)
        held_out.check(self.options, folds)
        return held_out.with_donors(estimator, groups, folds, self.options.sampler)

    def fit_each(self, folds: Folds, run: Runner) -> list[Any]:
        """Return each fold's model of all the columns, to be measured more than once."""
        self.held_out({}, folds, self.trainer.estimator)  # for its checks
        columns = np.arange(self.trainer.data.table.n_columns)
        tasks = [FoldTask(self.trainer, train, columns, _model_of) for train, _ in folds]
        return list(fit_and_measure(tasks, run))

    def cross_validate(
        self, groups: Groups, folds: Folds, rng: Any, run: Runner, models: Sequence[Any] = ()
    ) -> ImportanceResult:
        """Fit on these groups alone, in each fold, and pool their importances by one metric."""
        results = self.cross_validate_all(groups, folds, rng, run, models)
        check_one_metric(self.scoring, results)
        return results[0]

    def cross_validate_all(
        self, groups: Groups, folds: Folds, rng: Any, run: Runner, models: Sequence[Any] = ()
    ) -> list[ImportanceResult]:
        """Return one pooled result per metric. ``models`` are those of the folds, if fitted."""
        return cross_validate_each([self], groups, folds, rng, run, [models])[0]


def _model_of(fitted: Fitted, workers: Workers) -> Any:
    return fitted.model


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
    plans = []
    tasks = []
    for refits, fitted in zip(candidates, models or [()] * len(candidates), strict=True):
        held_out = refits.held_out(groups, folds, fitted[0] if fitted else refits.trainer.estimator)
        plans.append(held_out)
        options = refits.options.for_one_of(len(folds), pooled=True)
        kept = refits.columns(groups)
        for fold, seed, model in zip(folds, seeds, fitted or [None] * len(folds), strict=True):
            measure = partial(held_out.measure, groups, fold, options, seed, refits.series)
            tasks.append(FoldTask(refits.trainer, fold[0], kept, measure, model))
    outcomes = list(fit_and_measure(tasks, run))

    pooled = []
    for number, (refits, held_out) in enumerate(zip(candidates, plans, strict=True)):
        own = outcomes[number * len(folds) : (number + 1) * len(folds)]
        results = held_out.join_results(own, folds, groups, refits.options, seeds[0], run.workers)
        pooled.append([with_note_on_tol(result, refits.options.tol) for result in results])
    return pooled
