"""The selectors' default metric for a classifier."""

from dataclasses import replace
from typing import Any

import numpy as np

from permimp._data import as_array
from permimp._scoring.scorers import as_scorer
from permimp._utils.arrays import Array


def _neg_log_loss(model: Any, X: Any, y: Any, sample_weight: Array | None = None) -> float:
    probabilities = model.predict_proba(X)
    if probabilities.shape[1] == 2:  # scikit-learn reads only the second column
        probabilities = np.column_stack([1 - probabilities[:, 1], probabilities[:, 1]])
    of_true_class = probabilities[as_array(y).reshape(-1, 1) == model.classes_]
    eps = np.finfo(of_true_class.dtype if of_true_class.dtype.kind == "f" else float).eps
    logarithms = np.log(of_true_class.clip(eps, 1 - eps), dtype=float)
    return np.average(logarithms, weights=sample_weight)


# This is "neg_log_loss" for rows that may lack some of the model's classes. It also leaves out
# scikit-learn's checks of y, which take as long as fitting a small model.
LOG_LOSS = replace(as_scorer("neg_log_loss"), function=_neg_log_loss)
