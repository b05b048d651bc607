"""Two usual metrics, changed where a few rows or a narrow part would decide them."""

from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.metrics import mean_squared_error

from permimp._data import as_array
from permimp._scoring.metrics import classification, regression
from permimp._scoring.metrics.metric import RowLoss, Target
from permimp._utils.arrays import Array

# A forest gives a class probability 0 if none of its trees votes for it. Log loss charges 36 for
# one such miss, which drowns what most columns do.
_LEAST_PROBABILITY = 1e-3
_MOST_LOSS = -np.log(_LEAST_PROBABILITY)


def log_losses(y: Any, probabilities: Array, classes: Array) -> Array:
    """Return each row's log loss. The rows may lack some of the classes."""
    if probabilities.ndim == 1 or probabilities.shape[1] == 2:  # scikit-learn reads the second
        second = probabilities.reshape(len(probabilities), -1)[:, -1]
        probabilities = np.column_stack([1 - second, second])
    of_true_class = probabilities[as_array(y).reshape(-1, 1) == classes]
    eps = np.finfo(of_true_class.dtype if of_true_class.dtype.kind == "f" else float).eps
    return -np.log(of_true_class.clip(eps, 1 - eps), dtype=float)


def capped_log_loss(
    y_true: Any, y_proba: Array, *, labels: Any = None, sample_weight: Array | None = None
) -> float:
    classes = np.unique(as_array(y_true)) if labels is None else labels
    losses = np.minimum(log_losses(y_true, y_proba, classes), _MOST_LOSS)
    return np.average(losses, weights=sample_weight)


def capped_log_loss_by_row(target: Target, labels: Any = None) -> RowLoss:
    plain = classification.log_loss(target, labels)
    return replace(plain, loss=lambda given, rows: np.minimum(plain.loss(given, rows), _MOST_LOSS))


def pooled_r2_score(
    y_true: Any, y_pred: Array, *, variance: float, sample_weight: Array | None = None
) -> float:
    """Return R² against the ``variance`` of y in all held-out rows, not in this part of them."""
    return 1 - mean_squared_error(y_true, y_pred, sample_weight=sample_weight) / variance


def pooled_r2_by_row(target: Target, variance: float) -> RowLoss:
    plain = regression.mean_squared_error(target)
    return replace(
        plain,
        loss=lambda predicted, rows: np.divide(plain.loss(predicted, rows), variance),
        best=1.0,
        square=plain.square and (plain.square[0], 1 / variance),
    )
