"""The one loop over folds: fit a clone on some rows and columns, measure it, and pool."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from scipy import stats
from tqdm import tqdm

from permimp._data import Dataset, factorize
from permimp._refitting.fitting import Trainer
from permimp._refitting.folds import Folds, split_target
from permimp._refitting.pooling import join_folds
from permimp._refitting.subsets import Fitted, Subset, fit_subset
from permimp._results.importance import ImportanceResult
from permimp._utils.arrays import Array
from permimp._utils.workers import Workers

_SORTED_SHARE = 0.5  # of the variance in the ranks of y that lies between the folds
_SORTED_P_VALUE = 1e-3
_GOOD_SCORE = 0.9  # for a metric whose best value is 1

_SORTED_ROWS = (
    "The folds are not shuffled and the rows seem to be sorted by y, so each model is scored on "
    "values that it has hardly seen, and its score is poor. Unless the order is that of time, use "
    "shuffled folds: cv=KFold(5, shuffle=True, random_state=0)."
)


@dataclass(frozen=True, kw_only=True)
class FoldTask:
    """One fit, and one measurement of it."""

    train: Array
    test: Array
    left_out: Array  # the columns that the model may not learn from
    seed: int = 0
    model: Any = None  # if the caller has fitted it already


Measure: TypeAlias = Callable[[Fitted, FoldTask, Workers], Any]


@dataclass(frozen=True)
class Runner:
    """Runs one batch of tasks after another, behind one bar that grows with them."""

    workers: Workers
    bar: tqdm
    # A few large measurements get all the workers, one after another. Small ones get one each.
    shares_workers: bool

    @classmethod
    @contextmanager
    def open(cls, workers: Workers, *, shares_workers: bool = False) -> Iterator["Runner"]:
        with tqdm(desc="permimp", total=0, unit="task", disable=not workers.verbose) as bar:
            yield cls(workers.quiet, bar, shares_workers)

    def __call__(self, function: Callable[[Any], Any], tasks: Sequence[Any]) -> list[Any]:
        return list(self.track(self.workers.map(function, tasks), len(tasks)))

    def track(self, outcomes: Iterable[Any], count: int) -> Iterator[Any]:
        self.bar.total += count
        self.bar.refresh()
        for outcome in outcomes:
            self.bar.update()
            yield outcome


def fit_and_measure(
    trainer: Trainer, measure: Measure, tasks: Sequence[FoldTask], run: Runner
) -> Iterator[Any]:
    """Yield what ``measure`` finds in each task, in order."""
    workers = run.workers
    outcomes: Iterable[Any]
    if run.shares_workers and workers.count > 1:
        fit = partial(_fit, trainer)
        # All the fits end first, so that the two stages do not compete for cores.
        models = list(map(fit, tasks) if tasks[0].model is not None else workers.map(fit, tasks))
        outcomes = map(measure, models, tasks, [workers] * len(tasks))
    else:
        outcomes = workers.map(partial(_do_both, trainer, measure), tasks)
    return run.track(outcomes, len(tasks))


def _fit(trainer: Trainer, task: FoldTask) -> Fitted:
    kept = np.delete(np.arange(trainer.data.table.n_columns), task.left_out)
    if task.model is not None:
        return Fitted(task.model, Subset(kept))
    return fit_subset(trainer, kept, task.train)


def _do_both(trainer: Trainer, measure: Measure, task: FoldTask) -> Any:
    return measure(_fit(trainer, task), task, Workers())


def pool(
    by_fold: Sequence[Sequence[ImportanceResult]],
    folds: Folds,
    data: Dataset,
    *,
    of_learner: bool = False,
) -> list[ImportanceResult]:
    """Turn results as folds × metrics into one result for each metric."""
    pooled = []
    for results in zip(*by_fold, strict=True):
        notes = about_folds(list(results), folds, data)
        pooled.append(join_folds(results, folds, data.labels, of_learner=of_learner, notes=notes))
    return pooled


def about_folds(results: list[ImportanceResult], folds: Folds, data: Dataset) -> list[str]:
    """``results`` has one metric's result for each fold."""
    score = np.mean([result.baseline for result in results])
    scores_well = results[0]._meaning.best == 1 and score >= _GOOD_SCORE
    if not scores_well and _are_unshuffled(folds, data) and _differ_in_y(folds, data):
        return [_SORTED_ROWS]
    return []


def _are_unshuffled(folds: Folds, data: Dataset) -> bool:
    held_out = np.concatenate([test for _, test in folds])
    return len(folds) > 1 and np.array_equal(held_out, np.arange(data.table.n_rows))


def _differ_in_y(folds: Folds, data: Dataset) -> bool:
    """Tell whether a row's fold says much about its y, and more than chance would."""
    y = split_target(data)
    if y is None or y.size != len(y) or y.dtype.names:
        return False
    y = y.ravel() if y.dtype.kind in "fiu" else factorize(y.ravel())
    if y.min() == y.max():
        return False
    outcome = stats.kruskal(*(y[test] for _, test in folds))
    share = outcome.statistic / (len(y) - 1)
    return share > _SORTED_SHARE and outcome.pvalue < _SORTED_P_VALUE
