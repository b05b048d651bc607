"""The shadow test, for wide tables in which many columns share one signal.

There no single column is significant, yet many lie above all that noise reaches. To see what noise
reaches, half of the groups are shuffled before the fit. They are the shadows. Then the halves swap,
so that every group has one real importance and one as a shadow.
"""

import numpy as np

from permimp._data import Dataset
from permimp._estimators.piecing import piece_together
from permimp._estimators.refitting import SelectionJob
from permimp._estimators.rounds import Rounds, draw_folds, is_wide, with_shuffled
from permimp._inference.standard_errors import has_enough_labels
from permimp._refitting.refits import columns_of
from permimp._utils.arrays import Array
from permimp.samplers import Shuffle

_LEAST_GROUPS = 100
_FALSE_SHARE = 0.05  # of the confirmed groups, as estimated by the shadows
_NOTE = "This round is the shadow test: each group was measured with half of the others shuffled."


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
        result.notes.append(_NOTE)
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
