"""Vectorised rank metrics, each under the name of its scikit-learn twin."""

from collections.abc import Callable
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np

from permimp._scoring.metrics.metric import Statistic, Target
from permimp._scoring.metrics.sorting import Sorted
from permimp._utils.arrays import Array
from permimp._utils.errors import Declined

# From sorted scores and the weights of the positive and negative rows, to each trial's area and,
# if they are wanted, the influence values in sorted order.
Area = Callable[[Sorted, Array, Array, bool], tuple[Array, Array | None]]


def _area_under_roc(
    rows: Sorted, positive: Array, negative: Array, influence: bool
) -> tuple[Array, Array | None]:
    n_positive, n_negative = positive.sum(), negative.sum()
    hits, misses = rows.take(positive), rows.take(negative)
    # Twice the weight of the other class that is ranked ahead of each row. A tie counts half.
    lost = rows.twice_ahead(misses)
    lost *= hits
    mean_lost = lost.sum(axis=1, keepdims=True) / n_positive
    area = 1 - mean_lost[:, 0] / (2 * n_negative)
    if not influence:
        return area, None
    values = rows.twice_ahead(hits)
    values -= 2 * n_positive * area[:, None]
    values *= misses
    values -= lost
    hits *= mean_lost
    values += hits
    values *= len(positive) / (2 * n_positive * n_negative)
    return area, values


def _average_precision(
    rows: Sorted, positive: Array, negative: Array, influence: bool
) -> tuple[Array, Array | None]:
    hits, weights = rows.take(positive), rows.take(positive + negative)
    claimed = np.maximum(rows.down_to(weights), np.finfo(float).tiny)
    precision = rows.down_to(hits)
    precision /= claimed
    gains = hits * precision
    area = gains.sum(axis=1) / positive.sum()
    if not influence:
        return area, None
    # A row also counts towards the precision at each positive row that is not ahead of it.
    values = rows.up_to(hits / claimed)
    values -= area[:, None]
    values *= hits
    values += gains
    gains /= claimed
    weights *= rows.up_to(gains)
    values -= weights
    values *= len(positive) / positive.sum()
    return area, values


class _Contest(NamedTuple):
    """One class against some others, judged by one column of the responses."""

    column: int
    positive: Array
    negative: Array
    voters: Array | None = None  # the rows whose weight it gets in an average that is weighted


class _MeanArea(Statistic):
    def __init__(self, area: Area, target: Target, contests: list[_Contest], sign: int = 1) -> None:
        self._area, self._contests, self._weights, self._sign = area, contests, target.weights, sign
        counted = target.weights > 0
        if not all(c.positive[counted].any() and c.negative[counted].any() for c in contests):
            raise Declined("a class is absent")
        self.class_sizes = np.unique(target.labels[counted], return_counts=True)[1]
        self._votes = [1 if c.voters is None else target.weights[c.voters].sum() for c in contests]

    def evaluate(self, responses: Array, influence: bool) -> tuple[Array, Array | None]:
        areas, total, column, weights = [], None, None, self._weights
        all_votes = sum(self._votes)
        for contest, votes in zip(self._contests, self._votes, strict=True):
            if contest.column != column:
                column, rows = contest.column, Sorted(responses[..., contest.column], self._sign)
            sides = weights * contest.positive, weights * contest.negative
            area, values = self._area(rows, *sides, influence)
            areas.append(np.where(rows.finite, area, np.nan))
            if values is not None:
                if len(self._contests) > 1:
                    values *= votes / all_votes
                total = rows.unsort(values) if total is None else total + rows.unsort(values)
        scores = sum(v * area for v, area in zip(self._votes, areas, strict=True)) / all_votes
        for contest, area in zip(self._contests, areas, strict=True):
            if total is not None and contest.voters is not None:
                slope = (area - scores) * len(weights) / all_votes
                total += np.outer(slope, weights * contest.voters)
        return np.asarray(scores), total


def _mean_area(
    area: Area, target: Target, average: str, pos_label: Any = None, in_pairs: bool = False
) -> Statistic:
    if not isinstance(target.classes, np.ndarray) or average not in ("macro", "weighted"):
        raise Declined("it needs classes, and an average over them")
    classes = list(target.classes)
    if target.response == "predict" or target.width not in (len(classes), int(len(classes) == 2)):
        raise Declined("it needs a score for each class")
    members = [target.labels == label for label in classes]
    if len(classes) == 2:
        if pos_label is not None and pos_label not in classes:
            raise Declined("pos_label is not a class")
        k = 1 if pos_label is None else classes.index(pos_label)
        contest = _Contest(k % target.width, members[k], ~members[k])
        return _MeanArea(area, target, [contest], -1 if k == 0 and target.width == 1 else 1)
    contests = [_Contest(k, member, ~member, member) for k, member in enumerate(members)]
    if in_pairs:
        pairs = permutations(range(len(classes)), 2)
        contests = [_Contest(j, members[j], members[k], members[j] | members[k]) for j, k in pairs]
    if average == "macro":
        contests = [contest._replace(voters=None) for contest in contests]
    return _MeanArea(area, target, contests)


def roc_auc_score(target: Target, multi_class: str = "raise", average: str = "macro") -> Statistic:
    return _mean_area(_area_under_roc, target, average, in_pairs=multi_class == "ovo")


def average_precision_score(
    target: Target, pos_label: Any = 1, average: str = "macro"
) -> Statistic:
    return _mean_area(_average_precision, target, average, pos_label)
