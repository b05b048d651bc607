"""Vectorised classification metrics, named as in scikit-learn."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from permimp._scoring.metrics.metric import RowLoss, Statistic, Target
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


# Metrics of the confusion matrix, named as in scikit-learn.
#
# They read three weighted counts for each class, as arrays of trials × classes. A formula gives its
# value and its slope in each count. A row's influence is the sum of the slopes of the counts that
# it adds to.


class Counts(NamedTuple):
    correct: Array  # rows that are rightly predicted as the class
    predicted: Array  # all rows that are predicted as it
    support: Array  # rows that have it


# Takes the counts, the classes and which of them occur. Returns the scores and their slopes.
Formula = Callable[[Counts, Array, Array], tuple[Array, Counts]]


class _Confusion(Statistic):
    def __init__(self, target: Target, formula: Formula) -> None:
        target.need("predict")
        self._formula = formula
        self._weights = target.weights if target.weighted else None
        self._classes, self._true = np.unique(target.labels, return_inverse=True)
        self._support = np.bincount(self._true, self._weights)
        self.class_sizes = np.bincount(self._true[target.weights > 0])

    def _encode(self, predicted: Array) -> tuple[Array, Array]:
        """Return the classes that are true or predicted, and each prediction's place among them."""
        classes = self._classes
        if len(classes) == 2:
            is_second = predicted == classes[1]
            if (is_second | (predicted == classes[0])).all():
                return classes, is_second
        codes = classes.searchsorted(predicted)
        if (classes.take(codes, mode="clip") != predicted).any():
            classes = np.union1d(classes, predicted)
            codes = classes.searchsorted(predicted)
        return classes, codes

    def evaluate(self, responses: Array, influence: bool) -> tuple[Array, Array | None]:
        classes, predicted = self._encode(responses[..., 0])
        n_trials, n_rows = predicted.shape
        n_classes = len(classes)
        in_y = classes.searchsorted(self._classes)
        true = in_y[self._true]

        # Each prediction falls in one cell of a table of trials × (wrong, correct) × classes.
        shape = (n_trials, 2, n_classes)
        cells = (predicted == true) * n_classes
        cells += predicted
        cells += np.arange(n_trials)[:, None] * 2 * n_classes
        table: Array = np.bincount(cells.ravel(), minlength=np.prod(shape)).reshape(shape)
        occurs = table.sum(axis=1) > 0
        occurs[:, in_y] = True
        if self._weights is not None:
            weights = np.tile(self._weights, n_trials)
            table = np.bincount(cells.ravel(), weights, table.size).reshape(shape)
        support = np.zeros((n_trials, n_classes))
        support[:, in_y] = self._support

        counts = Counts(correct=table[:, 1], predicted=table.sum(axis=1), support=support)
        scores, slopes = self._formula(counts, classes, occurs)
        if not influence:
            return scores, None
        by_cell = np.hstack([slopes.predicted, slopes.predicted + slopes.correct])
        values = (n_rows * by_cell).take(cells)
        values += (n_rows * slopes.support).take(true, axis=1)
        if self._weights is not None:
            values *= self._weights
        return scores, values


def _ratio(top: Array, bottom: Array) -> Array:
    """Divide, and give 0 for a division by 0."""
    return top / np.where(bottom > 0, bottom, np.inf)


def _over_classes(values: Array) -> Array:
    return values.sum(axis=1, keepdims=True)


def _harmonic_mean(
    precision_share: float,
    target: Target,
    pos_label: Any = 1,
    average: str = "binary",
    zero_division: Any = "warn",
) -> Statistic:
    """A weighted harmonic mean of precision and recall, averaged over the classes."""
    if average not in ("binary", "micro", "macro", "weighted"):
        raise Declined(f"average={average!r}")
    if zero_division not in ("warn", 0, 1):
        raise Declined(f"zero_division={zero_division!r}")
    if_empty = float(zero_division == 1)
    recall_share = 1 - precision_share

    def formula(counts: Counts, classes: Array, occurs: Array) -> tuple[Array, Counts]:
        # A class's value is its correct rows over its size. The average gives it some votes.
        sizes = precision_share * counts.predicted + recall_share * counts.support
        values = np.where(sizes > 0, _ratio(counts.correct, sizes), if_empty)
        votes = {"macro": occurs, "weighted": counts.support, "micro": sizes}.get(average)
        if votes is None:
            votes = np.broadcast_to(classes == pos_label, sizes.shape)
        total = _over_classes(votes)
        scores = np.where(total > 0, _ratio(_over_classes(votes * values), total), if_empty)

        by_correct = _ratio(votes, total * sizes)
        if average == "micro":
            by_size = np.broadcast_to(-_ratio(scores, total), sizes.shape)
        else:
            by_size = -values * by_correct
        by_support = recall_share * by_size
        if average == "weighted":
            by_support += _ratio(values - scores, total)
        return scores[:, 0], Counts(by_correct, precision_share * by_size, by_support)

    return _Confusion(target, formula)


precision_score = partial(_harmonic_mean, 1.0)
recall_score = partial(_harmonic_mean, 0.0)
f1_score = partial(_harmonic_mean, 0.5)


def fbeta_score(target: Target, beta: float, **options: Any) -> Statistic:
    return _harmonic_mean(1 / (1 + beta**2), target, **options)


def matthews_corrcoef(target: Target) -> Statistic:
    def formula(counts: Counts, classes: Array, occurs: Array) -> tuple[Array, Counts]:
        correct, predicted, support = counts
        total = _over_classes(support)
        all_correct = _over_classes(correct)
        # The rows of the other classes. They are exactly 0 where one class has all the rows.
        other_predicted = _over_classes(predicted) - predicted
        other_support = total - support
        predicted_variance = _over_classes(predicted * other_predicted)
        true_variance = _over_classes(support * other_support)
        scale = _ratio(np.ones_like(total), np.sqrt(predicted_variance * true_variance))
        scores = (all_correct * total - _over_classes(predicted * support)) * scale
        slopes = Counts(
            correct=np.broadcast_to(total * scale, correct.shape),
            predicted=-support * scale - scores * _ratio(other_predicted, predicted_variance),
            support=(all_correct - predicted) * scale
            - scores * _ratio(other_support, true_variance),
        )
        return scores[:, 0], slopes

    return _Confusion(target, formula)
