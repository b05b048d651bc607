"""The selectors' default metric for a classifier."""

from dataclasses import replace
from typing import Any

import numpy as np

from permimp._data import as_array
from permimp._scoring.scorers import as_scorer
from permimp._utils.arrays import Array


def _neg_log_loss(model: Any, X: Any, y: Any, sample_weight: Array | None = None) -> float:
    chances = model.predict_proba(X)
    if chances.shape[1] == 2:  # scikit-learn reads only the second column
        chances = np.column_stack([1 - chances[:, 1], chances[:, 1]])
    given = chances[as_array(y).reshape(-1, 1) == model.classes_]
    eps = np.finfo(given.dtype if given.dtype.kind == "f" else float).eps
    return np.average(np.log(given.clip(eps, 1 - eps), dtype=float), weights=sample_weight)


# This is "neg_log_loss" for rows that may lack some of the model's classes. Each measurement calls
# its scorer once, and scikit-learn's checks of y would take as long as fitting a small model.
LOG_LOSS = replace(as_scorer("neg_log_loss"), function=_neg_log_loss)
