"""Vectorised classification metrics, each under the name of its scikit-learn twin."""

from dataclasses import replace
from typing import Any

import numpy as np

from permimp._scoring.metrics.metric import RowLoss, Target
from permimp._utils.arrays import Array
from permimp._utils.errors import Declined


def accuracy_score(target: Target) -> RowLoss:
    target.need("predict")
    y = target.y

    def loss(predicted: Array, rows: Array) -> Array:
        wrong = predicted != y[rows]
        return (wrong[..., 0] if y.shape[1] == 1 else wrong.any(axis=-1)).astype(float)

    return RowLoss(loss, target.weights, best=1.0, form="labels")


def balanced_accuracy_score(target: Target) -> RowLoss:
    codes = np.unique(target.labels, return_inverse=True)[1]
    totals = np.bincount(codes, target.weights)
    weights = target.weights / np.where(totals > 0, totals, 1)[codes]
    return replace(accuracy_score(target), weights=weights / weights.mean(), standalone=False)


def _class_indices(target: Target, labels: Any = None) -> Array:
    """Return the column of the probabilities that holds each row's true class."""
    classes = np.asarray(target.classes)
    target.need("predict_proba", len(classes))
    if labels is not None and not np.array_equal(np.sort(labels), classes):
        raise Declined("labels differs from the classes")
    matches = target.labels[:, None] == classes
    if not matches.any(axis=1).all():
        raise Declined("y has a class that the model does not know")
    return matches.argmax(axis=1)


def log_loss(target: Target, labels: Any = None) -> RowLoss:
    indices = _class_indices(target, labels)

    def loss(probabilities: Array, rows: Array) -> Array:
        true = indices[rows]
        if target.width == 2:  # scikit-learn reads only the second column
            given = np.where(true == 1, probabilities[..., 1], 1 - probabilities[..., 1])
        else:
            given = probabilities[..., np.arange(len(true)), true]
        eps = np.finfo(given.dtype if given.dtype.kind == "f" else float).eps
        return -np.log(np.clip(given, eps, 1 - eps), dtype=float)

    return RowLoss(loss, target.weights)


def brier_score_loss(target: Target, pos_label: Any = None, labels: Any = None) -> RowLoss:
    truth = (_class_indices(target, labels)[:, None] == np.arange(target.width)).astype(float)
    # With two classes the error of either column is the same, so pos_label changes nothing.
    columns = slice(1, 2) if target.width == 2 else slice(None)
    return RowLoss(
        lambda p, rows: ((p[..., columns] - truth[rows, columns]) ** 2).sum(axis=-1), target.weights
    )
