"""Vectorised rank metrics: ROC AUC, average precision and the concordance index."""

from collections.abc import Callable
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np

from permimp._scoring.metrics.metric import Statistic, Target
from permimp._utils.arrays import Array
from permimp._utils.errors import Declined

_TIED_TOLERANCE = 1e-8  # scikit-survival's ``tied_tol``


class Sorted:
    """Each trial's rows, from the highest of ``sign * scores``. Arrays are trials × rows.

    A *run* is a stretch of rows with equal scores.
    """

    def __init__(self, scores: Array, sign: int = 1) -> None:
        keys = np.multiply(scores, -sign, dtype=float, order="C")
        self.finite = np.isfinite(keys).all(axis=1)
        keys[~self.finite] = 0
        self._order = np.argsort(keys, axis=1)
        trial_starts = np.arange(0, keys.size, keys.shape[1])
        self._flat_order = self._order + trial_starts[:, None]

        ranked = keys.take(self._flat_order)
        starts_run = np.ones(keys.shape, dtype=bool)
        np.not_equal(ranked[:, 1:], ranked[:, :-1], out=starts_run[:, 1:])
        self._run: Array | None = None  # the run of each place, unless there are no ties
        if not starts_run.all():
            self._first = np.flatnonzero(starts_run)
            self._last = np.append(self._first[1:], keys.size) - 1
            self._run = np.cumsum(starts_run).reshape(keys.shape) - 1

    def take(self, values: Array) -> Array:
        """Put one value for each row in the order of each trial."""
        return values.take(self._order)

    def unsort(self, values: Array) -> Array:
        """Put values from the order of each trial back in the order of the rows."""
        restored = np.empty(values.shape)
        restored.ravel()[self._flat_order.ravel()] = values.ravel()
        return restored

    def down_to(self, values: Array) -> Array:
        """Sum over the rows that are ahead of each, or tied with it."""
        sums = values.cumsum(axis=1)
        return sums if self._run is None else sums.take(self._last).take(self._run)

    def up_to(self, values: Array) -> Array:
        """Sum over the rows that are behind each, or tied with it."""
        sums = np.empty(values.shape)
        values[:, ::-1].cumsum(axis=1, out=sums[:, ::-1])
        return sums if self._run is None else sums.take(self._first).take(self._run)

    def twice_ahead(self, values: Array) -> Array:
        """Sum twice over the rows that are ahead of each, and once over those tied with it."""
        sums = values.cumsum(axis=1)
        if self._run is None:
            sums += sums - values
            return sums
        before = sums.take(self._first) - values.take(self._first)
        return (sums.take(self._last) + before).take(self._run)

    def mean_over_ties(self, values: Array) -> Array:
        """Average over the rows that are tied with each, itself included."""
        if self._run is None:
            return values
        sums = np.bincount(self._run.ravel(), values.ravel())
        return (sums / (self._last - self._first + 1)).take(self._run)


# Takes the sorted scores and the weights of the positive and the negative rows. Returns each
# trial's area and, if they are wanted, the influence values in sorted order.
Area = Callable[[Sorted, Array, Array, bool], tuple[Array, Array | None]]


def _area_under_roc(
    rows: Sorted, positive: Array, negative: Array, influence: bool
) -> tuple[Array, Array | None]:
    n_positive = positive.sum()
    n_negative = negative.sum()
    positives = rows.take(positive)
    negatives = rows.take(negative)
    # For each positive row, twice the weight of the negative rows ahead of it. A tie counts half.
    lost = rows.twice_ahead(negatives)
    lost *= positives
    mean_lost = lost.sum(axis=1, keepdims=True) / n_positive
    area = 1 - mean_lost[:, 0] / (2 * n_negative)
    if not influence:
        return area, None
    # A row's influence is how many more of its pairs are in the right order than the area says.
    values = rows.twice_ahead(positives)
    values -= 2 * n_positive * area[:, None]
    values *= negatives
    values -= lost
    positives *= mean_lost
    values += positives
    values *= len(positive) / (2 * n_positive * n_negative)
    return area, values


def _average_precision(
    rows: Sorted, positive: Array, negative: Array, influence: bool
) -> tuple[Array, Array | None]:
    positives = rows.take(positive)
    weights = rows.take(positive + negative)
    predicted = np.maximum(rows.down_to(weights), np.finfo(float).tiny)  # as positive, at each cut
    precision = rows.down_to(positives)
    precision /= predicted
    gains = positives * precision
    area = gains.sum(axis=1) / positive.sum()
    if not influence:
        return area, None
    # A row also counts towards the precision at each positive row that is not ahead of it.
    values = rows.up_to(positives / predicted)
    values -= area[:, None]
    values *= positives
    values += gains
    gains /= predicted
    weights *= rows.up_to(gains)
    values -= weights
    values *= len(positive) / positive.sum()
    return area, values


class _Contest(NamedTuple):
    """One class against another, or against all the rest. Both are numbered as in ``classes_``."""

    positive: int
    negative: int | None = None


class _MeanArea(Statistic):
    """The mean area over some contests. A ``weighted`` mean counts the rows of their classes."""

    def __init__(
        self, area: Area, target: Target, contests: list[_Contest], weighted: bool = False
    ) -> None:
        self._area = area
        self._contests = contests
        self._weighted = weighted
        self._weights = target.weights
        n_classes = len(target.classes)
        self._true = np.full(len(target.y), n_classes)  # for a class that the model does not know
        for number, label in enumerate(target.classes):
            self._true[target.labels == label] = number

        totals = np.bincount(self._true, target.weights, n_classes)
        if not totals[[c.positive for c in contests]].all() or np.count_nonzero(totals) < 2:
            raise Declined("a class is absent")
        self.class_sizes = np.unique(target.labels[target.weights > 0], return_counts=True)[1]
        votes = [totals[self._classes_of(c)].sum() if weighted else 1 for c in contests]
        self._votes = np.array(votes, dtype=float)

    @staticmethod
    def _classes_of(contest: _Contest) -> list[int]:
        return [number for number in contest if number is not None]

    def _sort(self, responses: Array, positive: int) -> Sorted:
        if responses.shape[-1] == 1:  # the one score is high for the second of two classes
            return Sorted(responses[..., 0], sign=1 if positive == 1 else -1)
        return Sorted(responses[..., positive])

    def evaluate(self, responses: Array, influence: bool) -> tuple[Array, Array | None]:
        weights = self._weights
        shares = self._votes / self._votes.sum()
        areas = np.empty((len(self._contests), len(responses)))
        total = None  # of the influence values
        sorted_for = None
        for k, contest in enumerate(self._contests):
            if contest.positive != sorted_for:
                sorted_for = contest.positive
                rows = self._sort(responses, contest.positive)
            positive = self._true == contest.positive
            negative = ~positive if contest.negative is None else self._true == contest.negative
            area, values = self._area(rows, weights * positive, weights * negative, influence)
            areas[k] = np.where(rows.finite, area, np.nan)
            if values is not None:
                values = rows.unsort(values if len(shares) == 1 else values * shares[k])
                total = values if total is None else total + values
        # A sum in a fixed order, so that a trial's score does not depend on the other trials.
        scores = np.cumsum(self._votes[:, None] * areas, axis=0)[-1] / self._votes.sum()

        if total is not None and self._weighted:  # a row also adds to the votes of its class
            slopes = np.zeros((len(responses), self._true.max() + 1))
            for contest, area in zip(self._contests, areas, strict=True):
                slopes[:, self._classes_of(contest)] += (area - scores)[:, None]
            total += slopes[:, self._true] * (weights * len(weights) / self._votes.sum())
        return scores, total


def _mean_area(
    area: Area, target: Target, average: str, pos_label: Any = None, in_pairs: bool = False
) -> Statistic:
    if not isinstance(target.classes, np.ndarray) or average not in ("macro", "weighted"):
        raise Declined("it needs classes, and an average over them")
    classes = list(target.classes)
    is_binary = len(classes) == 2
    has_scores = target.width == len(classes) or (is_binary and target.width == 1)
    if target.response == "predict" or not has_scores:
        raise Declined("it needs a score for each class")
    if is_binary:
        if pos_label is not None and pos_label not in classes:
            raise Declined("pos_label is not a class")
        positive = 1 if pos_label is None else classes.index(pos_label)
        return _MeanArea(area, target, [_Contest(positive)])
    if in_pairs:
        contests = [_Contest(*pair) for pair in permutations(range(len(classes)), 2)]
    else:
        contests = [_Contest(number) for number in range(len(classes))]
    return _MeanArea(area, target, contests, weighted=average == "weighted")


def roc_auc_score(target: Target, multi_class: str = "raise", average: str = "macro") -> Statistic:
    return _mean_area(_area_under_roc, target, average, in_pairs=multi_class == "ovo")


def average_precision_score(
    target: Target, pos_label: Any = 1, average: str = "macro"
) -> Statistic:
    return _mean_area(_average_precision, target, average, pos_label)


def concordance_index(y_true: Any, y_pred: Array, *, predicts_time: bool = False) -> float:
    """Score as a scikit-survival model does. Only such a model gets this metric."""
    from sksurv.metrics import concordance_index_censored

    event, time = _event_and_time(y_true)
    risk = -y_pred if predicts_time else y_pred
    return float(concordance_index_censored(event, time, risk)[0])


def _event_and_time(y: Any) -> tuple[Array, Array]:
    names: tuple[str, ...] = getattr(getattr(y, "dtype", None), "names", None) or ()
    if len(names) != 2:
        raise ValueError(
            "For a survival model, y must be a structured array with two fields, the event and "
            "the time. Make it with sksurv.util.Surv.from_arrays(event, time)."
        )
    return y[names[0]], y[names[1]]


class Concordance(Statistic):
    """The same as ``concordance_index``, in n log n steps for n rows.

    A row's *stage* is the number of distinct event times that it got past. A pair is comparable
    if the row with the lower stage had an event.
    """

    def __init__(self, target: Target, predicts_time: bool = False) -> None:
        target.need("predict")
        event, time = _event_and_time(target.labels)
        event_times = np.unique(time[event])
        self._sign = -1 if predicts_time else 1
        self._event = event
        self._stage = (event_times.searchsorted(time, "right") - event).astype(np.int32)
        self.n_events = int(event.sum())

        n_rows = len(event)
        in_order = np.arange(n_rows)[None]
        limits = np.array([0, n_rows]).repeat(n_rows).reshape(2, 1, n_rows)
        later, earlier = self._count_below(in_order, limits)
        self._later_at_start = later[0, 0]
        self._earlier_at_end = earlier[1, 0]
        self._n_pairs = event * (later[1, 0] - later[0, 0]) + earlier[1, 0] - earlier[0, 0]
        if not self._n_pairs.any():
            raise Declined("no pair of rows is comparable")

    def _count_below(self, order: Array, limits: Array) -> tuple[Array, Array]:
        """For each row, count the later rows and the earlier events in ``order[:limit]``.

        ``order`` is trials × rows, and ``limits`` has one more axis in front. Each count is too
        high by what a limit of 0 gives, which is the same for every order.

        Two stages are told apart by the highest bit in which they differ: 5 = 101 is later than
        4 = 100 by the last bit. So we go through the bits from the highest. At each, a row with a
        0 counts the rows with a 1 below its limit, and a row with a 1 counts the events with a 0.
        Then the rows with a 0 move to the front, and each limit follows the rows that have its own
        row's bit. Thus the rows just below a limit always agree with its row in the bits so far.
        """
        n_trials, n_rows = order.shape
        entries = (2 * self._stage + self._event).take(order)  # the last bit is the event
        ones = np.zeros((n_trials, n_rows + 1), dtype=np.int32)  # before each place
        events = np.zeros_like(ones)  # with a 0, before each place
        trial_starts = np.arange(0, ones.size, n_rows + 1)[:, None]
        later = np.zeros(limits.shape, dtype=np.int32)
        earlier = np.zeros_like(later)
        limits = limits.astype(np.int32)

        for bit in reversed(range(int(self._stage.max()).bit_length())):
            is_one = entries & (2 << bit) != 0
            is_zero = ~is_one
            np.cumsum(is_one, axis=1, dtype=np.int32, out=ones[:, 1:])
            np.cumsum(entries & is_zero, axis=1, dtype=np.int32, out=events[:, 1:])

            own_one = self._stage >> bit & 1
            own_zero = 1 - own_one
            places = limits + trial_starts
            ones_below = ones.take(places)
            later += own_zero * ones_below
            earlier += own_one * events.take(places)

            n_zeros = n_rows - ones[0, -1]
            limits = own_zero * (limits - ones_below) + own_one * (n_zeros + ones_below)
            halves = [entries.compress(chosen.ravel()) for chosen in (is_zero, is_one)]
            entries = np.hstack([half.reshape(n_trials, -1) for half in halves])
        return later, earlier

    def evaluate(self, responses: Array, influence: bool) -> tuple[Array, Array | None]:
        risks = np.multiply(responses[..., 0], self._sign, dtype=float)
        order = np.argsort(risks, axis=1)
        later, earlier = self._count_below(order, _limits_of_ties(risks, order))

        # The mean of the counts with and without the tied rows counts those half.
        concordant = self._event * (later.mean(axis=0) - self._later_at_start)
        concordant += self._earlier_at_end - earlier.mean(axis=0)
        scores = concordant.sum(axis=1) / self._n_pairs.sum()
        scores[~np.isfinite(risks).all(axis=1)] = np.nan
        if not influence:
            return scores, None
        concordant -= np.outer(scores, self._n_pairs)
        return scores, concordant * (2 / self._n_pairs.mean())


def _limits_of_ties(risks: Array, order: Array) -> Array:
    """Count the risks below each row's: without its ties, and with them, as 2 × trials × rows."""
    limits = np.empty((2, *risks.shape), dtype=np.int32)
    for trial, rows in enumerate(order):
        ranked = risks[trial].take(rows)
        limits[0, trial, rows] = ranked.searchsorted(ranked - _TIED_TOLERANCE, "left")
        limits[1, trial, rows] = ranked.searchsorted(ranked + _TIED_TOLERANCE, "right")
    return limits
