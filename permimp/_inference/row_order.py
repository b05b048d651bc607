"""Errors for rows that are like their neighbours, as in a time series or a panel.

Such rows are less evidence than as many independent ones. Their terms are summed over *stretches*
of consecutive rows, and the slowest cosine waves in those sums show the variance of the total.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from math import isqrt
from typing import Self

import numpy as np
from scipy import fft, special, stats

from permimp._data import Dataset, Groups, as_array, factorize
from permimp._utils.arrays import Array

N_STRETCHES = 128

# The counts of waves are tuned by simulation. Each wave is one degree of freedom.
_LEAST_WAVES = 4
_MOST_WAVES = N_STRETCHES // 2
_WAVES_FACTOR = 0.4  # times the number of rows to the power of 2/3
_ROWS_PER_WAVE = 8  # independent ones

# Any one of three tests shows that the rows are not independent.
_SCORE_OF_TERMS = 1.645  # neighbouring terms are alike, at the level 5%
_SCORE_OF_Y = 2.33  # neighbouring targets are alike, at the level 1%
_ALPHA_OF_WAVES = 0.01  # the slow waves are too large
_WAVE_COUNTS = np.arange(1, _MOST_WAVES + 1)
_MOST_INFLATION = special.chdtri(_WAVE_COUNTS, _ALPHA_OF_WAVES) / _WAVE_COUNTS

_HARMLESS_CORRELATION = 0.05  # a standard error is then too small by 5% at most
_LASTING_SHARE = 0.8  # in a sorted table, distant targets are nearly as alike as neighbours
_MOST_CLASSES = 12  # more runs of values that are not sorted are those of a panel
_PROBED_ROWS = 2000  # of y, or of a column
_GLANCED_ROWS = 100


@dataclass(frozen=True)
class RowOrder:
    """How the measured rows followed one another in the caller's X."""

    order: Array | None  # restores the caller's order, if the rows are in another
    # If rows were left out, as in a shuffled fold: 1 over each row's distance from the next,
    # scaled to a mean of 1. Near rows say more of a correlation than distant ones.
    closeness: Array | None
    target_runs: Array | None  # if the rows are sorted by y, where each of its values starts

    @classmethod
    def of(cls, data: Dataset) -> Self:
        order = _restoring_order(data)
        positions = data.positions if order is None else data.positions[order]
        closeness = None
        if positions[-1] - positions[0] >= len(positions):
            closeness = 1 / np.diff(positions).clip(1)
            closeness /= closeness.mean()
        return cls(order, closeness, _sorted_runs(_target(data, order)))

    def arrange(self, terms: Array) -> Array:
        """Put terms (groups × rows) in the caller's order, without what sorting by y explains."""
        if self.order is not None:
            terms = terms.take(self.order, axis=1)
        if self.target_runs is None:
            return terms
        sizes = np.diff(self.target_runs, append=terms.shape[1])
        means = np.add.reduceat(terms, self.target_runs, axis=1) / sizes
        return terms - np.repeat(means, sizes, axis=1)

    def serial_scores(self, terms: Array, sums_of_squares: Array) -> Array:
        """Tell how alike each group's neighbouring terms are, as a standard normal score.

        Only groups whose correlation is large enough to matter are tested, and the others get at
        most 0. The test takes signed roots of the terms, since heavy tails hide a correlation. The
        products of neighbours have a mean of 0 if the rows are independent. Their sum is divided
        by the root of their own squares, so that one huge pair cannot give a high score.
        """
        closeness = 1.0 if self.closeness is None else self.closeness
        following = terms[:, 1:] if self.closeness is None else terms[:, 1:] * closeness
        with np.errstate(all="ignore"):
            correlations = np.einsum("gi,gi->g", terms[:, :-1], following) / sums_of_squares
        correlations[~np.isfinite(correlations)] = 0
        spread = 1.0 if self.closeness is None else np.square(self.closeness).mean()
        scores = np.minimum(correlations, 0) * np.sqrt(terms.shape[1] / spread)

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


def stretch_bounds(n_rows: int) -> Array:
    """Return where each stretch starts, and the last ends. With few rows, some are empty."""
    return (np.arange(N_STRETCHES + 1) * n_rows + N_STRETCHES // 2) // N_STRETCHES


def stretch_sums(terms: Array) -> Array:
    """Sum arranged terms (groups × rows) over each stretch."""
    bounds = stretch_bounds(terms.shape[1])
    if terms.shape[1] >= N_STRETCHES:
        return np.add.reduceat(terms, bounds[:-1], axis=1)
    has_rows = np.diff(bounds) > 0
    sums = np.zeros((len(terms), N_STRETCHES))
    sums[:, has_rows] = np.add.reduceat(terms, bounds[:-1][has_rows], axis=1)
    return sums


def long_run_variance(stretches: Array, plain: Array, n_units: Array) -> tuple[Array, Array, Array]:
    """Return each group's variance, its degrees of freedom, and whether it is clearly too large.

    ``plain`` is the variance of the total if its ``n_units`` rows or blocks were independent.
    """
    groups = np.arange(len(stretches))
    waves = fft.dct(stretches, norm="ortho")[:, 1 : _MOST_WAVES + 1]
    # Column k has the variance that the k + 1 slowest waves show.
    variances = N_STRETCHES * np.square(waves).cumsum(axis=1) / _WAVE_COUNTS

    most = (_WAVES_FACTOR * n_units ** (2 / 3)).clip(_LEAST_WAVES, _MOST_WAVES).astype(int)
    with np.errstate(all="ignore"):
        inflation = np.nan_to_num(variances[groups, most - 1] / plain)  # so many rows count as one
        counts = (n_units / _ROWS_PER_WAVE / inflation).clip(_LEAST_WAVES, most).astype(int)
    is_inflated = inflation > _MOST_INFLATION[most - 1]
    return variances[groups, counts - 1], counts, is_inflated


def coarser(stretches: Array, counts: Array) -> Array:
    """Join each group's stretches into ``counts`` longer ones. The other columns are 0."""
    groups = np.arange(len(stretches))[:, None]
    targets = groups * N_STRETCHES + np.arange(N_STRETCHES) * counts[:, None] // N_STRETCHES
    return np.bincount(targets.ravel(), stretches.ravel(), stretches.size).reshape(stretches.shape)


def depends_on_order(
    data: Dataset, groups: Groups, serial: Array, is_inflated: Array, *, by_row: bool
) -> Array:
    """Mark the groups for which neighbouring rows are not independent evidence.

    Independent rows are like their neighbours too, in a column by which they were sorted.
    Only errors ``by_row`` are in doubt as soon as neighbouring targets are alike.
    """
    order = _restoring_order(data)
    near, far, error = _correlations(_target(data, order))
    found = is_inflated | (serial > _SCORE_OF_TERMS) | (by_row and near > _SCORE_OF_Y * error)
    fades_soon = near - far > max((1 - _LASTING_SHARE) * near, _SCORE_OF_Y * error)
    if found.any() and not fades_soon:  # if it does, a sorted column is a time or a label
        rows = _spread(len(data.positions))
        rows = rows if order is None else order[rows]
        measured = list(groups.values())
        columns = np.unique(np.concatenate([measured[k] for k in np.flatnonzero(found)]))
        runs = {j: _sorted_runs(data.table.column(j)[rows]) for j in columns.tolist()}
        sorted_columns = {j for j, starts in runs.items() if starts is not None}
        found &= [sorted_columns.isdisjoint(own.tolist()) for own in measured]
    return found


def runs_of_alike_targets(data: Dataset, count: int) -> Array | None:
    """If neighbouring targets are alike, cut the rows into runs, and return each row's."""
    order = _restoring_order(data)
    near, _, error = _correlations(_target(data, order))
    if near <= _SCORE_OF_Y * error:
        return None
    ranks = np.arange(len(data.positions)) if order is None else np.argsort(order)
    return ranks * min(count, len(ranks)) // len(ranks)


def _is_unsorted(some: Array) -> bool:
    """Tell whether a few of the values already show that."""
    return bool(np.ptp(factorize(some)) > 0) and _sorted_runs(some) is None


def is_sorted_by_target(data: Dataset) -> bool:
    return _sorted_runs(_target(data, _restoring_order(data))) is not None


def _restoring_order(data: Dataset) -> Array | None:
    positions = data.positions
    return np.argsort(positions) if (positions[1:] < positions[:-1]).any() else None


def _spread(n_rows: int) -> Array:
    return np.arange(0, n_rows, 1 + n_rows // _PROBED_ROWS)


def _target(data: Dataset, order: Array | None) -> Array:
    """Return one value of y for each row, in the caller's order, or nothing if there is none."""
    y: Array = np.zeros(0) if isinstance(data.y, Mapping | None) else as_array(data.y)
    if not y.size:
        return np.zeros(0)
    y = y.reshape(len(y), -1)[:, 0]
    if y.dtype.names:  # an event and a time
        y = y[y.dtype.names[-1]]
    return y if order is None else y[order]


def _sorted_runs(values: Array) -> Array | None:
    """If the values are sorted and not all equal, return where each run of equal ones starts."""
    if values.ndim > 1 or len(values) < 2:
        return None
    step = 1 + len(values) // _GLANCED_ROWS
    if step > 2 and _is_unsorted(values[::step]):
        return None
    has_order = values.dtype.kind in "fiubmM"
    values = values if has_order else factorize(values)
    starts = np.flatnonzero(np.append(True, values[1:] != values[:-1]))
    firsts = values[starts]
    if len(firsts) == 1:
        return None
    if has_order and ((firsts[1:] > firsts[:-1]).all() or (firsts[1:] < firsts[:-1]).all()):
        return starts
    # A few classes may also follow one another in any order, each in a single run.
    if firsts.dtype.kind == "f" and (firsts != firsts.round()).any():
        return None
    are_few = len(firsts) <= min(_MOST_CLASSES, len(values) // 2)
    return starts if are_few and len(np.unique(firsts)) == len(firsts) else None


def _correlations(y: Array) -> tuple[float, float, float]:
    """Return the rank correlation of neighbours, that of distant rows, and the error of each."""
    distance = isqrt(len(y))
    rows = _spread(len(y) - distance)
    if len(rows) < 2 or _sorted_runs(y) is not None:
        return 0.0, 0.0, np.inf
    values = y[np.concatenate([rows, rows + 1, rows + distance])]
    numbers = np.nan_to_num(values) if values.dtype.kind == "f" else factorize(values)
    ranks = stats.rankdata(numbers).reshape(3, -1)
    ranks -= ranks.mean()
    near, far = ranks[1:] @ ranks[0] / (np.square(ranks).sum() / 3 or 1)
    return near, far, 1 / np.sqrt(len(rows))
