"""The rounds of ``AllRelevantSelector``: how to measure one, and what they have decided."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from permimp._data import Move, as_table
from permimp._engine.shuffling import LEAST_ROWS
from permimp._estimators.refitting import SelectionJob
from permimp._refitting.folds import Folds
from permimp._refitting.refits import Refits
from permimp._results.importance import ImportanceResult
from permimp._utils.arrays import Array


@dataclass
class Rounds:
    """The results so far, each with all groups, and the round that confirmed each kept group."""

    results: list[ImportanceResult] = field(default_factory=list)
    confirmed: dict[str, int] = field(default_factory=dict)

    def add(self, result: ImportanceResult, passed: Iterable[str]) -> None:
        for name in passed:
            self.confirmed.setdefault(name, len(self.results))
        self.results.append(result)

    def deciding(self) -> Array:
        """Give each group the round that confirmed it, or else the one that confirmed nothing."""
        fruitless = set(range(len(self.results))) - set(self.confirmed.values())
        last = min(fruitless, default=len(self.results) - 1)
        return np.array([self.confirmed.get(name, last) for name in self.results[0].names])

    def when_decided(self, by_round: Sequence[Array]) -> Array:
        """Pick each group's value in its deciding round."""
        deciding = self.deciding()
        return np.array(by_round)[deciding, np.arange(len(deciding))]

    def best_first(self) -> list[str]:
        """Sort the kept groups by round and then by importance. The dropped ones follow."""
        names = self.results[0].names
        kept_in = np.array([self.confirmed.get(name, len(self.results)) for name in names])
        means = self.when_decided([result.importances_mean for result in self.results])
        return [names[k] for k in np.lexsort([-means, kept_in])]


def is_wide(job: SelectionJob) -> bool:
    return len(job.groups) > job.cv.data.table.n_rows


def draw_folds(job: SelectionJob) -> Folds:
    """Draw new folds, and refuse those that can give no p-value."""
    folds = job.cv.draw(job.rng)
    fewest = min(len(test) for _, test in folds)
    if fewest < LEAST_ROWS:
        raise ValueError(
            f"A held-out part of cv has {fewest} rows, and a p-value needs at least {LEAST_ROWS}. "
            "Use more rows or fewer folds."
        )
    job.refits.check([test for _, test in folds])
    return folds


def with_shuffled(refits: Refits, columns: Array, donors: Array) -> Refits:
    """Give each row its donor's values in these columns, for the fits too."""
    data = refits.trainer.data
    move = Move(columns, np.arange(data.table.n_rows), donors)
    shuffled = replace(data, table=as_table(data.table.mix([move])))
    return replace(refits, trainer=replace(refits.trainer, data=shuffled))
