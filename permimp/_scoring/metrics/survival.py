"""The concordance index: once through scikit-survival, and once for many trials together.

A pair of rows is *comparable* if one had its event while the other was still free of it. So an
event is comparable with a row that was censored at the same time, but not with another event at
that time. The index is the share of those pairs in which the first row has the higher risk. Risks
within ``_TIED_TOLERANCE`` of each other count half.
"""

from typing import Any

import numpy as np

from permimp._scoring.metrics.metric import Statistic, Target
from permimp._utils.arrays import Array
from permimp._utils.errors import Declined

_TIED_TOLERANCE = 1e-8  # scikit-survival's ``tied_tol``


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
