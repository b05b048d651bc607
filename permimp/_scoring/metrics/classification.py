"""Vectorised classification metrics, named as in scikit-learn."""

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
    labels_in_y, true = np.unique(target.labels, return_inverse=True)
    columns = {label: column for column, label in enumerate(classes.tolist())}
    if not all(label in columns for label in labels_in_y.tolist()):
        raise Declined("y has a class that the model does not know")
    return np.array([columns[label] for label in labels_in_y.tolist()])[true]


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
    indices = _class_indices(target, labels)

    def loss(probabilities: Array, rows: Array) -> Array:
        true = indices[rows]
        if target.width == 2:  # either column has the same error, so pos_label changes nothing
            return np.square(probabilities[..., 1] - true.astype(float))
        errors = probabilities.astype(float)
        errors[..., np.arange(len(true)), true] -= 1
        return np.square(errors, out=errors).sum(axis=-1)

    return RowLoss(loss, target.weights)
