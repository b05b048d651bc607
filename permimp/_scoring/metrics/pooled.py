"""R² for a held-out part whose y hardly varies: against the variance of all the held-out rows."""

from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.metrics import mean_squared_error

from permimp._scoring.metrics import regression
from permimp._scoring.metrics.metric import RowLoss, Target
from permimp._utils.arrays import Array


def pooled_r2_score(
    y_true: Any, y_pred: Array, *, variance: float, sample_weight: Array | None = None
) -> float:
    return 1 - mean_squared_error(y_true, y_pred, sample_weight=sample_weight) / variance


def by_row(target: Target, variance: float) -> RowLoss:
    plain = regression.mean_squared_error(target)
    return replace(
        plain,
        loss=lambda predicted, rows: np.divide(plain.loss(predicted, rows), variance),
        best=1.0,
        square=plain.square and (plain.square[0], 1 / variance),
    )
