"""Notes on folds that suit the data badly."""

import numpy as np
from scipy import stats

from permimp._data import Dataset, factorize
from permimp._refitting.folds import Folds, split_target
from permimp._results.importance import ImportanceResult

_SORTED_SHARE = 0.5  # of the variance in the ranks of y that lies between the folds
_SORTED_P_VALUE = 1e-3
_GOOD_SCORE = 0.9  # for a metric whose best value is 1

_SORTED_ROWS = (
    "The folds are not shuffled and the rows seem to be sorted by y, so each model is scored on "
    "values that it has hardly seen, and its score is poor. Unless the order is that of time, use "
    "shuffled folds: cv=KFold(5, shuffle=True, random_state=0)."
)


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
