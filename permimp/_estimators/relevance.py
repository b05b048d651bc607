"""The shadow test, for wide tables in which many columns share one signal.

There no single column is significant, yet many lie above all that noise reaches. To see what noise
reaches, half of the groups are shuffled before the fit. They are the shadows. Then the halves swap,
so that every group has one real importance and one as a shadow.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from permimp._data import Dataset, Groups, Move, as_table
from permimp._engine.errors import LEAST_ROWS
from permimp._estimators.refitting import SelectionJob
from permimp._inference.standard_errors import has_enough_labels
from permimp._refitting.folds import Folds
from permimp._refitting.refits import Refits, columns_of
from permimp._results.importance import ImportanceResult
from permimp._utils.arrays import Array
from permimp.samplers import Shuffle

_SIZE = 5  # groups on the shortlist
_LEAST_OPEN = 20  # with fewer open groups, a round is hardly diluted
_NARROWING = 4  # each fit on the way to the shortlist has this many times fewer open groups
# The shortlist is chosen on the rows that then test it. With more groups than this to choose
# from, alpha is lowered in proportion.
_MOST_AT_ALPHA = 100
_SHORTLIST_NOTE = (
    "This round fitted only the kept groups and a shortlist, so the others have importance 0."
)
_FAILED = "No shortlist of weak groups was tested, since the model needs the other columns: {}"

_LEAST_GROUPS = 100
_FALSE_SHARE = 0.05  # of the confirmed groups, as estimated by the shadows
_SHADOW_NOTE = (
    "This round is the shadow test: each group was measured with half of the others shuffled."
)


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


def piece_together(
    groups: Groups, parts: Sequence[ImportanceResult], names_by_part: Sequence[Sequence[str]]
) -> ImportanceResult:
    """Take the named groups from each part. The others were in no fit, so their importance is 0.

    The parts must have been measured on the same folds.
    """
    place_of = {name: k for k, name in enumerate(groups)}
    sources = []
    for part, names in zip(parts, names_by_part, strict=True):
        row_of = {name: k for k, name in enumerate(part.names)}
        sources.append([row_of[name] for name in names])
    places = [place_of[name] for names in names_by_part for name in names]

    def gather(field: str, records: Sequence[Any], blank: float = 0) -> Any:
        arrays = [getattr(record, field) for record in records]
        if any(array is None for array in arrays):
            return None
        whole: Array = np.full((len(groups), *arrays[0].shape[1:]), blank, dtype=float)
        whole[places] = np.concatenate([a[rows] for a, rows in zip(arrays, sources, strict=True)])
        return whole

    errors = [part._errors for part in parts]
    standard_error = gather("standard_error", errors)
    by_fold = zip(*(part.folds for part in parts), strict=True)
    return replace(
        parts[0],
        names=list(groups),
        groups={name: columns.tolist() for name, columns in groups.items()},
        importances=gather("importances", parts),
        baseline=float(np.mean([part.baseline for part in parts])),
        notes=list(dict.fromkeys(note for part in parts for note in part.notes)),
        folds=[piece_together(groups, fold, names_by_part) for fold in by_fold],
        standard_error=standard_error,
        _errors=replace(
            errors[0],
            standard_error=standard_error,
            dof=gather("dof", errors, blank=1),
            skew=gather("skew", errors),
            batches=gather("batches", errors),
            serial=gather("serial", errors),
        ),
    )


# The shortlist, for weak groups that are lost among many useless ones.
#
# A small forest seldom tries a given one of 500 columns, so one round says little about it. The
# rounds together still put it near the top. A model that gets only the top groups can then use it,
# and it becomes significant.


def needs_shortlist(job: SelectionJob, rounds: Rounds) -> bool:
    """In a wide table of pure noise, the best few groups fit y well by chance."""
    if len(job.groups) - len(rounds.confirmed) < _LEAST_OPEN:
        return False
    return bool(rounds.confirmed) or not is_wide(job)


def confirm_by_shortlist(job: SelectionJob, rounds: Rounds, alpha: float) -> None:
    """Add a round for each shortlist that confirms a group."""
    names = list(job.groups)
    is_kept = np.array([name in rounds.confirmed for name in names])
    size = len(names) - len(rounds.confirmed)
    limit = alpha * min(1, _MOST_AT_ALPHA / size)
    pooled = np.sum([result.importances_mean for result in rounds.results], axis=0)

    while True:
        size //= _NARROWING
        if size < _LEAST_OPEN:
            size = _SIZE
        in_doubt = np.flatnonzero(~is_kept & (pooled > 0))
        best = in_doubt[np.argsort(-pooled[in_doubt], kind="stable")[:size]]
        if not len(best):
            return
        try:
            result = _measure_only(job, np.union1d(best, np.flatnonzero(is_kept)))
        except Exception as error:  # the rounds have worked, so the cause is the missing columns
            rounds.results[-1].notes.append(_FAILED.format(error))
            return
        pooled += result.importances_mean
        if size > _SIZE:
            continue

        passed = ~is_kept & (result.p_values() <= limit)
        if not passed.any():
            return
        result.notes.append(_SHORTLIST_NOTE)
        rounds.add(result, [names[k] for k in np.flatnonzero(passed)])
        is_kept |= passed


def _measure_only(job: SelectionJob, chosen: Array) -> ImportanceResult:
    """The kept groups are not shuffled here: they explain part of y, which sharpens the test."""
    names = list(job.groups)
    groups = {names[k]: job.groups[names[k]] for k in chosen}
    result = job.refits.cross_validate(groups, draw_folds(job), job.rng, job.run)
    return piece_together(job.groups, [result], [list(groups)])


def needs_shadows(job: SelectionJob, rounds: Rounds) -> bool:
    """Other samplers keep a structure that shadows lack, so noise would beat the shadows."""
    if len(job.groups) < _LEAST_GROUPS or not isinstance(
        job.refits.options.sampler, Shuffle | None
    ):
        return False
    return is_wide(job) or not rounds.confirmed


def confirm_by_shadows(job: SelectionJob, rounds: Rounds) -> None:
    """Add a round, if the test confirms a new group."""
    names = list(job.groups)
    halves = np.array_split(job.rng.permutation(len(names)), 2)
    folds = draw_folds(job)
    # All shadows get the same donors, so they are as correlated as the real columns are.
    donors = _draw_donors(job.cv.data, job.rng)

    parts = []
    of_shadows = []
    for shadows in halves[::-1]:
        columns = columns_of({names[k]: job.groups[names[k]] for k in shadows})
        refits = with_shuffled(job.refits, columns, donors)
        parts.append(refits.cross_validate(job.groups, folds, job.rng, job.run))
        of_shadows.append(parts[-1].importances_mean[shadows])

    result = piece_together(job.groups, parts, [[names[k] for k in half] for half in halves])
    is_above = above_shadows(result.importances_mean, np.concatenate(of_shadows))
    passed = [names[k] for k in np.flatnonzero(is_above)]
    if any(name not in rounds.confirmed for name in passed):
        result.notes.append(_SHADOW_NOTE)
        rounds.add(result, passed)


def above_shadows(real: Array, shadows: Array) -> Array:
    """Mark the largest set of top groups in whose range few shadows lie."""
    limits = np.sort(real[real > 0])
    n_real = len(limits) - limits.searchsorted(limits)
    n_shadows = len(shadows) - np.sort(shadows).searchsorted(limits)
    passing = limits[1 + n_shadows <= _FALSE_SHARE * n_real]
    if not len(passing):
        return np.zeros(len(real), dtype=bool)
    return real >= passing[0]


def _draw_donors(data: Dataset, rng: np.random.RandomState) -> Array:
    """Shuffle the rows, or whole labels: what is constant for a patient must stay so."""
    if data.labels is None or not has_enough_labels(data.labels):
        return rng.permutation(data.table.n_rows)
    codes = data.labels.codes
    rows_by_label = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
    donors = np.empty(len(codes), dtype=np.intp)
    for rows, other in zip(rows_by_label, rng.permutation(len(rows_by_label)), strict=True):
        donors[rows] = np.resize(rows_by_label[other], len(rows))  # repeated, if it has fewer
    return donors
