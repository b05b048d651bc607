"""Many trials' rows in order of score, and running sums that treat tied rows alike."""

import numpy as np

from permimp._utils.arrays import Array


class Sorted:
    """Each trial's rows, from the highest of ``sign * scores``. Arrays are trials × rows."""

    def __init__(self, scores: Array, sign: int = 1) -> None:
        keys = np.multiply(scores, -sign, dtype=float, order="C")
        self.finite = np.isfinite(keys).all(axis=1)
        keys[~self.finite] = 0
        starts = np.arange(0, keys.size, keys.shape[1])[:, None]
        self._order = _rough_order(keys)
        self._places = self._order + starts
        ranked = keys.take(self._places)
        self._run: Array | None = None  # of tied rows, that each place is in
        if (ranked[:, 1:] > ranked[:, :-1]).all():
            return
        for trial in np.flatnonzero((ranked[:, 1:] < ranked[:, :-1]).any(axis=1)):
            mend = np.argsort(ranked[trial], kind="stable")  # quick, on what is nearly in order
            for array in (self._order, self._places, ranked):
                array[trial] = array[trial, mend]
        begins = np.ones(keys.shape, dtype=bool)
        np.not_equal(ranked[:, 1:], ranked[:, :-1], out=begins[:, 1:])
        self._first = np.flatnonzero(begins)
        self._last = np.append(self._first[1:], keys.size) - 1
        self._run = np.cumsum(begins).reshape(keys.shape) - 1

    def take(self, values: Array) -> Array:
        """Put one value for each row in the order of each trial."""
        return values.take(self._order)

    def unsort(self, values: Array) -> Array:
        restored = np.empty(values.shape)
        restored.ravel()[self._places.ravel()] = values.ravel()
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


def _rough_order(keys: Array) -> Array:
    """Order by all but the last bits, which carry the positions: sort is faster than argsort."""
    mask = (1 << keys.shape[1].bit_length()) - 1
    bits = keys.view(np.int64)
    packed = bits >> 63
    packed &= np.iinfo(np.int64).max
    packed ^= bits  # negative floats are now in the order of integers too
    packed &= ~mask
    packed |= np.arange(keys.shape[1])
    packed.sort(axis=1)
    packed &= mask
    return packed
