"""A test for rows that are like their neighbours, as in a time series."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from permimp._data import Dataset, as_array, factorize
from permimp._utils.arrays import Array

_HARMLESS_CORRELATION = 0.05  # a standard error is then too small by 5% at most


@dataclass(frozen=True)
class RowOrder:
    """How the measured rows followed one another in the caller's X."""

    order: Array | None  # restores the caller's order, if the rows are in another
    # If rows were left out, as in a shuffled fold: 1 over each row's distance from the next,
    # scaled to a mean of 1. Near rows say more of a correlation than distant ones.
    closeness: Array | None

    @classmethod
    def of(cls, data: Dataset) -> Self | None:
        """Return None for rows that are sorted by y: like their neighbours, yet independent."""
        order = None
        distances = np.diff(data.positions)
        if (distances < 0).any():
            order = np.argsort(data.positions)
            distances = np.diff(data.positions[order])
        if not len(distances) or _is_sorted_by_target(data, order):
            return None
        if distances.max() <= 1:
            return cls(order, None)
        closeness = 1 / distances.clip(1)
        return cls(order, closeness / closeness.mean())

    def serial_scores(self, terms: Array, sums_of_squares: Array) -> Array:
        """Tell how alike each group's neighbouring terms are, as a standard normal score.

        Only groups whose correlation is large enough to matter are tested, and the others get at
        most 0. The test takes signed roots of the terms, since heavy tails hide a correlation. The
        products of neighbours have a mean of 0 if the rows are independent. Their sum is divided
        by the root of their own squares, so that one huge pair cannot give a high score.
        """
        if self.order is not None:
            terms = terms.take(self.order, axis=1)
        closeness = 1.0 if self.closeness is None else self.closeness
        following = terms[:, 1:] if self.closeness is None else terms[:, 1:] * closeness
        with np.errstate(all="ignore"):
            correlations = np.einsum("gi,gi->g", terms[:, :-1], following) / sums_of_squares
        correlations[~np.isfinite(correlations)] = 0
        scores = correlations.clip(max=0) * np.sqrt(terms.shape[1] / np.mean(closeness**2))

        tested = np.flatnonzero(correlations >= _HARMLESS_CORRELATION)
        if len(tested):
            roots = np.sign(terms[tested]) * np.sqrt(np.abs(terms[tested]))
            roots -= roots.mean(axis=1, keepdims=True)
            products = roots[:, :-1] * roots[:, 1:] * closeness
            lengths = np.sqrt(np.square(products).sum(axis=1))
            scores[tested] = products.sum(axis=1) / np.where(lengths > 0, lengths, 1)
        return scores


def serial_score_of_blocks(sums: Array) -> float:
    """Score the sums over a few blocks. Centring them has lowered their correlation by 1 / n."""
    correlation = np.sum(sums[1:] * sums[:-1]) / (np.square(sums).sum() or 1)
    return (correlation + 1 / len(sums)) * np.sqrt(len(sums))


def _is_sorted_by_target(data: Dataset, order: Array | None) -> bool:
    y = as_array(data.y)
    if y.shape[:1] != (y.size,):
        return False
    y = y.ravel() if order is None else y.ravel()[order]
    if y.dtype.names:  # an event and a time
        y = y[y.dtype.names[-1]]
    if y.dtype.kind not in "fiub":
        y = factorize(y)
    if (y[1:] >= y[:-1]).all() or (y[1:] <= y[:-1]).all():
        return True
    # Classes may also follow one another in any order, each in a single run.
    first_of_run = y[np.append(True, y[1:] != y[:-1])]
    return 2 * len(first_of_run) < len(y) and len(np.unique(first_of_run)) == len(first_of_run)
