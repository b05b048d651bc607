"""The one loop over folds: fit a clone on some rows and columns, and measure it.

The other columns are removed, or else held constant. Neither way suits every model. A
``ColumnTransformer`` misses a removed column, and a constant one gives a Cox model a singular
matrix. So the likelier way is tried first, and then the other.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from permimp._data import Dataset, Groups, Table, as_table
from permimp._data.constants import hold_constant, typical_row
from permimp._models.columns import may_name_columns, picks_by_position
from permimp._models.wrappers import final_estimator, kind_of
from permimp._refitting.fitting import Trainer
from permimp._utils.arrays import Array
from permimp._utils.errors import listing
from permimp._utils.workers import Workers

_REMOVED = "removed"
_HELD_CONSTANT = "held at one value"


@dataclass(frozen=True)
class Subset:
    """The columns that a model gets. ``constants`` is one row like X, with values for the rest."""

    kept: Array  # in ascending order
    constants: Any = None

    def of(self, table: Table) -> Any:
        """Return the model's input."""
        if not len(self.kept) and self.constants is None:
            return np.empty((table.n_rows, 0))
        if self.constants is None:
            return table.select(self.kept)
        return hold_constant(table, _left_out(table, self.kept), as_table(self.constants))

    def take(self, data: Dataset, rows: Array) -> Dataset:
        """Return some rows of the data, as the model gets them."""
        if len(self.kept) == data.table.n_columns:
            return data.take(rows)
        table = as_table(self.of(data.table.take(rows)))
        names = [data.names[j] for j in self.kept] if self.constants is None else data.names
        return replace(data.take(rows, table=table), names=names)

    def place(self, groups: Groups) -> Groups:
        """Find groups of the kept columns in the model's input."""
        has_moved = len(self.kept) and self.kept[-1] >= len(self.kept)
        if self.constants is not None or not has_moved:
            return groups
        return {name: self.kept.searchsorted(columns) for name, columns in groups.items()}


class Fitted(NamedTuple):
    """A model, and the columns that it was fitted on."""

    model: Any
    subset: Subset


def columns_of(groups: Groups) -> Array:
    """Return the columns of some groups, in ascending order."""
    return np.unique(np.concatenate([np.arange(0), *groups.values()]))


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
    def open(
        cls, workers: Workers, *, shares_workers: bool = False, shown: bool = True
    ) -> Iterator["Runner"]:
        is_hidden = not (shown and workers.verbose)
        with tqdm(desc="permimp", total=0, unit="task", disable=is_hidden) as bar:
            yield cls(workers.quiet, bar, shares_workers)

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


def fit_subset(trainer: Trainer, kept: Array, rows: Array) -> Fitted:
    """Fit a clone on some rows, where only the columns ``kept`` tell it anything."""
    table = trainer.data.table
    if len(kept) == table.n_columns:
        return Fitted(trainer.fit(rows), Subset(kept))
    left_out = _left_out(table, kept)
    part = table.take(rows)
    errors: dict[str, Exception] = {}
    for way in _ways_to_leave_out(trainer, kept):
        constants = None if way == _REMOVED else typical_row(table, left_out, rows).native
        subset = Subset(kept, constants)
        try:
            return Fitted(trainer.fit(rows, subset.of(part)), subset)
        except Exception as error:  # each library has its own types
            errors[way] = error

    names = listing([trainer.data.names[j] for j in left_out])
    attempts = [
        f"With them {way}: {type(error).__name__}: {error}" for way, error in errors.items()
    ]
    raise ValueError(
        f"{type(trainer.estimator).__name__} could not be fitted without the columns {names}. To "
        "keep such columns in every fit, use a selector's always_keep, or leave them out of "
        "drop_column_importance's feature_groups.\n" + "\n".join(attempts)
    ) from errors[way]


def _left_out(table: Table, kept: Array) -> Array:
    return np.setdiff1d(np.arange(table.n_columns), kept)


def _ways_to_leave_out(trainer: Trainer, kept: Array) -> list[str]:
    if not len(kept) or not trainer.data.table.is_matrix:
        return [_HELD_CONSTANT]
    # A parameter of fit may refer to columns too, such as a booster's eval_set.
    plain_params = all(name.endswith(("sample_weight", "groups")) for name in trainer.params)
    if plain_params and not may_name_columns(trainer.estimator):
        return [_REMOVED, _HELD_CONSTANT]
    if picks_by_position(trainer.estimator, trainer.params):
        return [_HELD_CONSTANT]
    if _is_unpenalised_cox(final_estimator(trainer.estimator)):
        return [_REMOVED, _HELD_CONSTANT]
    return [_HELD_CONSTANT, _REMOVED]


def _is_unpenalised_cox(model: Any) -> bool:
    """A constant column does not always make it fail. It may just warn, and give a useless fit."""
    return kind_of(model) == "sksurv.CoxPHSurvivalAnalysis" and not np.any(model.alpha)
