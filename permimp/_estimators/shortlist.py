"""The shortlist, for weak groups that are lost among many useless ones.

A small forest seldom tries a given one of 500 columns, so one round says little about it. The
rounds together still put it near the top. A model that gets only the top groups can then use it,
and it becomes significant.
"""

import numpy as np

from permimp._estimators.piecing import piece_together
from permimp._estimators.refitting import SelectionJob
from permimp._estimators.rounds import Rounds, draw_folds, is_wide
from permimp._results.importance import ImportanceResult
from permimp._utils.arrays import Array

_SIZE = 5  # groups on the shortlist
_LEAST_OPEN = 20  # with fewer open groups, a round is hardly diluted
_NARROWING = 4  # each fit on the way to the shortlist has this many times fewer open groups
# The shortlist is chosen on the rows that then test it. With more groups than this to choose
# from, alpha is lowered in proportion.
_MOST_AT_ALPHA = 100
_NOTE = "This round fitted only the kept groups and a shortlist, so the others have importance 0."
_FAILED = "No shortlist of weak groups was tested, since the model needs the other columns: {}"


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
        result.notes.append(_NOTE)
        rounds.add(result, [names[k] for k in np.flatnonzero(passed)])
        is_kept |= passed


def _measure_only(job: SelectionJob, chosen: Array) -> ImportanceResult:
    """The kept groups are not shuffled here: they explain part of y, which sharpens the test."""
    names = list(job.groups)
    groups = {names[k]: job.groups[names[k]] for k in chosen}
    result = job.refits.cross_validate(groups, draw_folds(job), job.rng, job.run)
    return piece_together(job.groups, [result], [list(groups)])
