"""Many trials' rows in order of score, and running sums that treat tied rows alike."""

import numpy as np

from permimp._utils.arrays import Array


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
