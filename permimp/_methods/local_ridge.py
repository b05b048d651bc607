"""The weighted ridge regressions of ``local_surrogate``, from running sums over the samples.

For one explained row, an input is 1 where a sample's group is unlike the row's, and a target is the
sample's output less the row's. So the row itself is a sample of zeros with weight 1, and a group or
an output that never varies gets a slope of exactly 0.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import linalg

from permimp._utils.arrays import Array, slices
from permimp._utils.memory import Share, items_per_chunk
from permimp._utils.workers import Workers, stop_if_cancelled

_KERNEL_WIDTH = 0.75
_PENALTY = 1.0


class Samples(NamedTuple):
    """Which values the samples have. Equal codes of a group mean values that count as alike."""

    own_codes: Array  # groups × explained rows
    background_codes: Array  # groups × background rows
    picks: Array  # groups × samples: the background row that gives each group's values


class Fit(NamedTuple):
    """The regression of one row, or with one more axis of all. The last axis is the outputs."""

    slopes: Array  # how much higher the output is where each group is like the row
    intercept: Array  # where every group is unlike the row, less the row's own output
    missed: Array  # the weighted sum of squared residuals
    spread: Array  # the same around the mean


class LocalRidges:
    """Call ``add`` until each row has seen every sample, and then ``solve_all``."""

    def __init__(self, samples: Samples, n_outputs: int) -> None:
        self._samples = samples
        n_groups, n_rows = samples.own_codes.shape
        self._sums = np.zeros((n_rows, n_outputs))  # of the weighted targets
        self._squares = np.zeros((n_rows, n_outputs))
        self._products = np.zeros((n_rows, n_groups, n_outputs))  # of input and target

    def add(self, row: int, batch: slice, targets: Array) -> None:
        """Take the targets of a batch of samples, as samples × outputs."""
        for part, unlike, weights in self._inputs(row, self._samples.picks[:, batch]):
            weighted = weights[:, None] * targets[part]
            self._sums[row] += weighted.sum(axis=0)
            self._squares[row] += (weighted * targets[part]).sum(axis=0)
            self._products[row] += unlike @ weighted

    def solve_all(self, workers: Workers) -> Fit:
        """Call this only once: to save memory, each row's fit takes the place of its sums."""
        fits = Fit(self._products, self._sums, np.empty_like(self._sums), self._squares)
        for row, fit in enumerate(workers.map(self._solve, range(len(self._sums)), threads=True)):
            for of_all, of_row in zip(fits, fit, strict=True):
                of_all[row] = of_row
        return fits

    def _solve(self, row: int) -> Fit:
        total_weight, centre, gram = self._centred_gram(row)
        level = self._sums[row] / total_weight
        products = self._products[row] - np.outer(centre, self._sums[row])
        spread = self._squares[row] - level * self._sums[row]

        gram[np.diag_indices_from(gram)] += _PENALTY
        factor = linalg.cho_factor(gram, overwrite_a=True, check_finite=False)
        slopes = linalg.cho_solve(factor, products, check_finite=False)
        explained = (slopes * (products + _PENALTY * slopes)).sum(axis=0)
        return Fit(-slopes, level + (1 - centre) @ slopes, missed=spread - explained, spread=spread)

    def _centred_gram(self, row: int) -> tuple[float, Array, Array]:
        """Return the total weight, the mean inputs, and the upper half of their Gram matrix."""
        n_groups = len(self._samples.picks)
        total_weight = 1.0  # the row itself
        sums = np.zeros(n_groups)
        gram = np.zeros((n_groups, n_groups), order="F")
        for _, unlike, weights in self._inputs(row, self._samples.picks):
            total_weight += weights.sum()
            sums += unlike @ weights
            scaled = (unlike * np.sqrt(weights)).T
            gram = linalg.blas.dsyrk(1, scaled, beta=1, c=gram, trans=True, overwrite_c=True)
        gram = linalg.blas.dsyr(-1 / total_weight, sums, a=gram, overwrite_a=True)
        return total_weight, sums / total_weight, gram

    def _inputs(self, row: int, picks: Array) -> Iterator[tuple[slice, Array, Array]]:
        """Yield parts of these samples, with their inputs (groups × samples) and weights."""
        n_groups, n_samples = picks.shape
        differs = self._samples.background_codes != self._samples.own_codes[:, [row]]
        starts = differs.shape[1] * np.arange(n_groups)[:, None]
        for part in slices(n_samples, items_per_chunk(8 * n_groups, Share.BATCH)):
            stop_if_cancelled()
            unlike = differs.take(starts + picks[:, part]).astype(float)
            distances = unlike.sum(axis=0) / (_KERNEL_WIDTH**2 * n_groups)
            yield part, unlike, np.sqrt(np.exp(-distances))
