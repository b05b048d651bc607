"""The one loop over folds: fit a clone on some rows and columns, and measure it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm

from permimp._refitting.fitting import Trainer
from permimp._refitting.subsets import Fitted, Subset, fit_subset
from permimp._utils.arrays import Array
from permimp._utils.workers import Workers


@dataclass(frozen=True)
class FoldTask:
    """One fit, and one measurement of it."""

    trainer: Trainer
    train: Array
    kept: Array  # the columns that the model may learn from
    measure: Callable[[Fitted, Workers], Any]
    model: Any = None  # if the caller has fitted it already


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


def fit_and_measure(tasks: Sequence[FoldTask], run: Runner) -> Iterator[Any]:
    """Yield what each task's ``measure`` finds, in order."""
    workers = run.workers
    outcomes: Iterable[Any]
    if run.shares_workers and workers.count > 1:
        # All the fits end first, so that the two stages do not compete for cores.
        models = list(map(_fit, tasks) if tasks[0].model is not None else workers.map(_fit, tasks))
        outcomes = (task.measure(model, workers) for task, model in zip(tasks, models, strict=True))
    else:
        outcomes = workers.map(_do_both, tasks)
    return run.track(outcomes, len(tasks))


def _fit(task: FoldTask) -> Fitted:
    if task.model is not None:
        return Fitted(task.model, Subset(task.kept))
    return fit_subset(task.trainer, task.kept, task.train)


def _do_both(task: FoldTask) -> Any:
    return task.measure(_fit(task), Workers())
