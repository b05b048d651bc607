"""A warning for a selection from rows that are like their neighbours, as in a time series.

Two series that drift look related, even if neither has anything to do with the other.
"""

import numpy as np
from scipy import stats

from permimp._data import factorize
from permimp._estimators.refitting import SelectionJob
from permimp._estimators.relevance import Rounds
from permimp._inference import cautions
from permimp._inference.row_order import RowOrder
from permimp._refitting.folds import split_target
from permimp._utils.arrays import Array
from permimp._utils.errors import listing, warn
from permimp.samplers import Within

# A series drifts if each value's rank has at least this correlation with the next one's.
_DRIFT_OF_COLUMN = 0.5
_DRIFT_OF_Y = 0.2
_STANDARD_ERRORS = 4  # and if that correlation is this far above 0
_MOST_NAMES = 3


def warn_about_ordered_rows(job: SelectionJob, rounds: Rounds) -> None:
    if not rounds.confirmed:
        return
    names = list(job.groups)
    by_round = [np.asarray(result._errors.serial) for result in rounds.results]
    serial = rounds.when_decided(by_round)
    serial[[name not in rounds.confirmed for name in names]] = 0
    # A flexible model hides the order from the test of its errors, so look at the data too.
    drifting = _drifting(job, rounds)
    if drifting or cautions.ordered_rows(serial, names):
        suspects = drifting or [names[serial.argmax()]]
        warn(
            f"{cautions.ORDERED_ROWS}, so {listing(suspects, _MOST_NAMES)} may have been kept by "
            "chance. For a time series, pass cv=TimeSeriesSplit() and sampler=Blocks(length). If "
            "a patient, shop or query has many rows, pass groups and cv=GroupKFold()."
        )


def _drifting(job: SelectionJob, rounds: Rounds) -> list[str]:
    """Name the kept groups that drift, if y does too and the folds pull neighbours apart."""
    data = job.cv.data
    held_out = rounds.results[0].folds[0].rows
    assert held_out is not None
    keeps_neighbours = np.median(np.diff(np.sort(held_out))) == 1
    y = split_target(data)
    if keeps_neighbours or isinstance(job.refits.options.sampler, Within):
        return []
    if y is None or y.size != len(y) or y.dtype.names:
        return []
    is_sorted_by_y = RowOrder.of(data) is None
    if is_sorted_by_y or not _drifts(y.ravel(), _DRIFT_OF_Y):
        return []
    return [
        name
        for name in rounds.confirmed
        if _drifts(data.table.column(job.groups[name][0]), _DRIFT_OF_COLUMN)
    ]


def _drifts(values: Array, least: float) -> bool:
    if values.ndim > 1:
        return False
    ranks = stats.rankdata(
        np.nan_to_num(values) if values.dtype.kind in "fiu" else factorize(values)
    )
    if (np.diff(ranks) >= 0).all() or (np.diff(ranks) <= 0).all():
        return False  # independent rows may be sorted by this column
    ranks -= ranks.mean()
    correlation = ranks[1:] @ ranks[:-1] / (ranks @ ranks)
    return correlation >= max(least, _STANDARD_ERRORS / np.sqrt(len(ranks)))
