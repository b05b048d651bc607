"""Reading the models and the folds from the dict that ``cross_validate`` returns."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from permimp._data import Dataset
from permimp._models.model import Model
from permimp._refitting.folds import Folds, make_folds

_TOO_UNLIKELY = 1e-6  # the chance that random folds miss all the last rows of X


def read_folds(outcome: Mapping[str, Any], data: Dataset) -> Folds:
    """Return the rows of each fold, and check that they and the models belong to this X."""
    missing = [f"return_{key}=True" for key in ("estimator", "indices") if key not in outcome]
    if missing:
        raise ValueError(
            "A dict as estimator must come from cross_validate, and hold the models and their "
            f"rows. Call cross_validate with {' and '.join(missing)}."
        )
    splits = list(zip(outcome["indices"]["train"], outcome["indices"]["test"], strict=True))
    if len(splits) != len(outcome["estimator"]):
        raise ValueError(
            f"The dict has {len(outcome['estimator'])} models for {len(splits)} folds. Pass the "
            "output of cross_validate as it is."
        )
    if splits:
        _check_row_count(splits, data.table.n_rows)
    folds = make_folds(splits, None, data, {})
    _check_fits(outcome, folds, data)
    return folds


def _check_row_count(splits: Folds, n_rows: int) -> None:
    """The dict does not say how many rows it was made from, so judge by those that it uses."""
    parts = [np.asarray(rows) for split in splits for rows in split]
    used = np.unique(np.concatenate([np.flatnonzero(p) if p.dtype == bool else p for p in parts]))
    n_reached = used.max(initial=0) + 1
    unused_share = 1 - len(used) / n_reached  # not 0 for a ShuffleSplit, for example
    if n_reached > n_rows or unused_share ** (n_rows - n_reached) < _TOO_UNLIKELY:
        raise ValueError(
            f"The folds of cross_validate reach row {n_reached - 1}, but X has {n_rows} rows. "
            "Pass the X and y that cross_validate was given."
        )


def _check_fits(outcome: Mapping[str, Any], folds: Folds, data: Dataset) -> None:
    """If a fit fails, ``cross_validate`` keeps the broken model and spends no time on scoring."""
    for number in np.flatnonzero(np.equal(outcome.get("score_time", []), 0)):
        try:
            model = Model(outcome["estimator"][number])
            if method := model.any_method():
                model.call(method, data.table.rows(folds[number][1]))
        except Exception as error:
            raise ValueError(
                f"The fit of fold {number} failed in cross_validate, so its model cannot be "
                'measured. To see why, call cross_validate with error_score="raise".'
            ) from error
