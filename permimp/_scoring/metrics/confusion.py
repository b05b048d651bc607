"""Metrics of the confusion matrix, each under the name of its scikit-learn twin.

They read three weighted counts for each class, as arrays of trials × classes. A formula gives its
value and its slope in each count, and a row's influence is the sum of the slopes that it adds to.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from permimp._scoring.metrics.metric import Statistic, Target
from permimp._utils.arrays import Array
from permimp._utils.errors import Declined


class Counts(NamedTuple):
    hits: Array  # rows that are rightly given the class
    claims: Array  # rows that are given it
    support: Array  # rows that have it


# From the counts, the classes and which of them occur, to the scores and their slopes.
Formula = Callable[[Counts, Array, Array], tuple[Array, Counts]]


class _Confusion(Statistic):
    def __init__(self, target: Target, formula: Formula) -> None:
        target.need("predict")
        self._formula, self._weights = formula, target.weights if target.weighted else None
        self._classes, self._true = np.unique(target.labels, return_inverse=True)
        self._support = np.bincount(self._true, self._weights)
        self.class_sizes = np.bincount(self._true[target.weights > 0])

    def _code(self, predicted: Array) -> tuple[Array, Array, Array]:
        """Return the classes, the places of y's own among them, and those of the predictions."""
        classes = self._classes
        if len(classes) == 2:
            second = predicted == classes[1]
            if (second | (predicted == classes[0])).all():
                return classes, np.arange(2), second
        codes = classes.searchsorted(predicted)
        if (classes.take(codes, mode="clip") != predicted).any():
            classes = np.union1d(classes, predicted)
            codes = classes.searchsorted(predicted)
        return classes, classes.searchsorted(self._classes), codes

    def evaluate(self, responses: Array, influence: bool) -> tuple[Array, Array | None]:
        classes, own, codes = self._code(responses[..., 0])
        true, shape = own[self._true], (len(codes), 2, len(classes))  # trial, is a hit, class
        cells = (codes == true) * shape[2]
        cells += codes
        cells += np.arange(len(codes))[:, None] * 2 * shape[2]
        table = np.bincount(cells.ravel(), minlength=np.prod(shape)).reshape(shape)
        occurs, support = table.sum(axis=1) > 0, np.zeros(table[:, 0].shape)
        occurs[:, own], support[:, own] = True, self._support
        if self._weights is not None:
            weights = np.tile(self._weights, len(codes))
            table = np.bincount(cells.ravel(), weights, table.size).reshape(shape)
        counts = Counts(table[:, 1], table.sum(axis=1), support)
        scores, slopes = self._formula(counts, classes, occurs)
        if not influence:
            return scores, None
        values = (len(true) * np.hstack([slopes.claims, slopes.claims + slopes.hits])).take(cells)
        values += (len(true) * slopes.support).take(true, axis=1)
        if self._weights is not None:
            values *= self._weights
        return scores, values


def _ratio(top: Array, bottom: Array) -> Array:
    """Divide, and give 0 for a division by 0."""
    return top / np.where(bottom > 0, bottom, np.inf)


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

    def formula(counts: Counts, classes: Array, occurs: Array) -> tuple[Array, Counts]:
        sizes = precision_share * counts.claims + (1 - precision_share) * counts.support
        empty = float(zero_division == 1)
        values = np.where(sizes > 0, _ratio(counts.hits, sizes), empty)
        votes = {"macro": occurs, "weighted": counts.support, "micro": sizes}.get(average)
        if votes is None:
            votes = np.broadcast_to(classes == pos_label, sizes.shape)
        total = votes.sum(axis=1, keepdims=True)
        scores = np.where(total > 0, _ratio((votes * values).sum(1, keepdims=True), total), empty)
        by_hit = _ratio(votes, total * sizes)
        by_size, by_vote = -values * by_hit, _ratio(values - scores, total)
        if average == "micro":
            by_size = np.broadcast_to(-_ratio(scores, total), sizes.shape)
        by_support = (1 - precision_share) * by_size + by_vote * (average == "weighted")
        return scores[:, 0], Counts(by_hit, precision_share * by_size, by_support)

    return _Confusion(target, formula)


precision_score = partial(_harmonic_mean, 1.0)
recall_score = partial(_harmonic_mean, 0.0)
f1_score = partial(_harmonic_mean, 0.5)


def fbeta_score(target: Target, beta: float, **options: Any) -> Statistic:
    return _harmonic_mean(1 / (1 + beta**2), target, **options)


def matthews_corrcoef(target: Target) -> Statistic:
    def formula(counts: Counts, classes: Array, occurs: Array) -> tuple[Array, Counts]:
        hits, claims, support = counts
        over_classes = partial(np.sum, axis=1, keepdims=True)
        total, right = over_classes(support), over_classes(hits)
        # The rows of the other classes. They are exactly 0 where one class has all the rows.
        unclaimed, others = over_classes(claims) - claims, total - support
        claimed_variance = over_classes(claims * unclaimed)
        true_variance = over_classes(support * others)
        scale = _ratio(np.ones_like(total), np.sqrt(claimed_variance * true_variance))
        scores = (right * total - over_classes(claims * support)) * scale
        return scores[:, 0], Counts(
            np.broadcast_to(total * scale, hits.shape),
            -support * scale - scores * _ratio(unclaimed, claimed_variance),
            (right - claims) * scale - scores * _ratio(others, true_variance),
        )

    return _Confusion(target, formula)
