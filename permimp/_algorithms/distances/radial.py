"""RBF kernels: each value is a product, of one factor from the row and one from its donor.

With two columns, exp(-d₁² - d₂²) is exp(-d₁²) · exp(-d₂²). If the second is shuffled, the first
factor belongs to the row and the second to its donor. So a group costs two exponentials for each
row and support vector, however many repeats there are.

A single column of a modest range needs none. If its value moves from x to x + d, the kernel with a
vector whose value is v is multiplied by exp(x² - (x + d)²) · exp(2dv). The second factor is a power
series in d, so the row's sum is one too, and one matrix product gives its coefficients.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Self

import numpy as np

from permimp._algorithms.base import Block, Hints, OutputRequest, donors_of, route, tiles
from permimp._algorithms.links import Links
from permimp._algorithms.raw_scores import (
    LONG_SUM_ERROR,
    RAW,
    RawScoreAlgorithm,
    column_sizes,
    dense,
    finite_numbers,
    rounding_of,
)
from permimp._data import Table
from permimp._utils.arrays import Array, slices
from permimp._utils.errors import Declined
from permimp._utils.memory import Share, items_per_chunk

_CACHE_BYTES = 2**19  # of kernel values at a time
_LEAST_AT_ONCE = 16  # rows or vectors, even if their kernel values do not fit in the cache
_OUT_OF_REACH = 30  # exp(-30 ** 2) is 0 in float64
_MOST_SQUARE = 1e6  # of a vector's length; the exponents are differences of such squares
_MOST_REACH = 1.75  # of a column's values; a power series loses up to exp(4 * reach ** 2) last bits
_SERIES_ERROR = 1e-10  # which is more than that
_MOST_COEFFICIENTS = 256  # for one row and column; beyond that, the exponentials cost less
_TILE = 512  # rows, and vectors, in one matrix product
_FEW_REPEATS = 2  # so few take no more exponentials than the two factors do
_TRIALS_PER_TASK = 64  # since each task computes all kernel values once


@dataclass(frozen=True, kw_only=True)
class Machine:
    """``raw = kernel(x, vectors) @ duals + intercept``."""

    vectors: Array
    gamma: float | Array  # for RBF, it may have a value for each column
    duals: Array  # vectors × sums
    intercept: Array
    output_links: Links


class Radial(RawScoreAlgorithm):
    """For the kernel ``exp(-gamma * squared distance)``. Points are scaled to make gamma 1."""

    name = "kernel"
    hints = Hints(grain=2**12)  # no threads: its many short NumPy calls would wait for the GIL

    def __init__(self, request: OutputRequest, machine: Machine) -> None:
        super().__init__(request)
        self._centre = machine.vectors.mean(axis=0, dtype=float)  # keeps the squares small
        self._scale = np.sqrt(machine.gamma)
        self._vectors = machine.vectors - self._centre
        self._vectors *= self._scale
        if _squares(self._vectors).max() > _MOST_SQUARE:
            raise Declined("its support vectors are too far apart for this gamma")
        self._X = self._points(request.table)
        self._duals = np.ascontiguousarray(machine.duals, dtype=float)
        self._intercept = machine.intercept

        raw = self._sums(self._X)
        self._n_terms = self._count_terms()
        if self._n_terms.any():
            self.hints = replace(self.hints, grain=_TRIALS_PER_TASK * len(raw))
        error = LONG_SUM_ERROR * rounding_of(machine.vectors) + _SERIES_ERROR
        self._adopt(machine.output_links, raw, error * max(1, np.abs(raw).max()), snap=True)

    def _points(self, table: Table) -> Array:
        """Centre and scale the rows like the vectors.

        Values far from all vectors are clipped. Their kernel is still 0, and no square is huge.
        """
        points = dense(finite_numbers(table)) - self._centre
        points *= self._scale
        low = self._vectors.min(axis=0) - _OUT_OF_REACH
        high = self._vectors.max(axis=0) + _OUT_OF_REACH
        return points.clip(low, high, out=points)

    def with_extra_donors(self, rows: Array, extra: Table) -> Self:
        extended = self._copy_with_rows(rows, extra)
        extended._X = np.concatenate([self._X[rows], self._points(extra)])
        extended._n_terms = extended._count_terms()
        return extended

    def _sums(self, points: Array) -> Array:
        raw = np.full((len(points), self._duals.shape[1]), self._intercept, dtype=float)
        for span in slices(len(raw), min(_TILE, items_per_chunk(points[0].nbytes, Share.BLOCK))):
            left = _left_factor(points[span])
            for part in self._vector_parts(len(left)):
                exponents = left @ _right_factor(self._vectors[part])
                raw[span] += np.exp(exponents, out=exponents) @ self._duals[part]
        return raw

    def _count_terms(self) -> Array:
        """Return the length of each column's power series, or 0 if it has none."""
        reach = np.maximum(column_sizes(self._X), column_sizes(self._vectors))
        counts = np.ones(len(reach), dtype=int)
        largest = 4 * np.minimum(reach, _MOST_REACH) ** 2  # that 2dv can be
        term = largest.copy()
        while (matters := term > np.finfo(float).eps).any():
            counts += matters
            term *= largest / counts
        is_short = counts * self._duals.shape[1] <= _MOST_COEFFICIENTS
        return np.where((reach <= _MOST_REACH) & is_short, counts, 0)

    def _vector_parts(self, n_rows: int) -> Iterator[slice]:
        """Cut the vectors into runs whose kernel values with so many rows stay in the cache."""
        in_cache = max(_LEAST_AT_ONCE, _CACHE_BYTES // (8 * n_rows))
        in_memory = items_per_chunk(8 * n_rows + self._X[0].nbytes, Share.BLOCK)
        return slices(len(self._vectors), min(in_cache, in_memory))

    def _raw_blocks(self, groups: Sequence[Array], rows: Array, donors: Array) -> Iterator[Block]:
        has_series = [len(columns) == 1 and self._n_terms[columns[0]] > 0 for columns in groups]
        otherwise = self._by_factors if donors.shape[1] > _FEW_REPEATS else self._one_by_one
        return route(has_series, self._by_series, otherwise, groups, rows, donors)

    def _one_by_one(self, groups: Sequence[Array], rows: Array, donors: Array) -> Iterator[Block]:
        for k, repeat in product(range(len(groups)), range(donors.shape[1])):
            for span in slices(len(rows), items_per_chunk(self._X[0].nbytes, Share.BLOCK)):
                points = self._X[rows[span]]
                given = self._X[np.ix_(donors[k % len(donors), repeat, span], groups[k])]
                same = (points[:, groups[k]] == given).all(axis=1, keepdims=True)
                points[:, groups[k]] = given
                raw = np.where(same, self._raw[rows[span]], self._sums(points))
                yield Block(np.array([k]), slice(repeat, repeat + 1), span, {RAW: raw[None, None]})

    def _by_series(self, groups: Sequence[Array], rows: Array, donors: Array) -> Iterator[Block]:
        n_trials = items_per_chunk(_TILE * self._raw[0].nbytes, Share.BLOCK)
        n_groups = max(1, n_trials // int(self._n_terms.max()))
        for part in slices(len(groups), n_groups):
            columns = np.concatenate(groups[part])
            positions = np.arange(part.start, part.stop)
            for span in slices(len(rows), _TILE):
                series = self._series(columns, rows[span])
                for some, repeats in tiles(len(columns), donors.shape[1], n_trials):
                    drawn = donors_of(donors[:, repeats, span], positions[some])
                    raw = [
                        self._evaluate(terms, j, rows[span], drawn[k % len(drawn)])
                        for k, (terms, j) in enumerate(
                            zip(series[some], columns[some], strict=True)
                        )
                    ]
                    yield Block(positions[some], repeats, span, {RAW: np.array(raw)})

    def _series(self, columns: Array, rows: Array) -> list[Array]:
        """Return the coefficients of each column's power series, as terms × sums × rows."""
        counts = self._n_terms[columns]
        n_sums = self._duals.shape[1]
        left = _left_factor(self._X[rows])
        series = np.zeros((counts.sum() * n_sums, len(rows)))
        is_needed = np.arange(counts.max()) < counts[:, None]
        for part in slices(len(self._vectors), _TILE):
            vectors = self._vectors[part]
            values = 2 * vectors[:, columns].T
            powers = np.ones((*is_needed.shape, len(vectors)))
            for k in range(1, counts.max()):
                np.multiply(powers[:, k - 1], values / k, out=powers[:, k])
            weighted = powers[is_needed][:, None] * self._duals[part].T
            exponents = left @ _right_factor(vectors)
            series += weighted.reshape(len(series), -1) @ np.exp(exponents, out=exponents).T
        return np.split(series.reshape(-1, n_sums, len(rows)), np.cumsum(counts)[:-1])

    def _evaluate(self, series: Array, j: int, rows: Array, donors: Array) -> Array:
        """Return the sums, as repeats × rows × sums, once column j has the donors' values."""
        own = self._X[rows, j]
        given = self._X[donors, j][:, None]
        change = given - own
        sums = np.zeros((len(donors), *series.shape[1:]))
        for coefficients in series[::-1]:
            sums *= change
            sums += coefficients
        sums *= np.exp(own**2 - given**2)
        sums += self._intercept[:, None]
        # A row that gets its own value back keeps its sums, to the last bit.
        return np.where(change == 0, self._raw[rows].T, sums).swapaxes(1, 2)

    def _by_factors(self, groups: Sequence[Array], rows: Array, donors: Array) -> Iterator[Block]:
        # Each group has a copy of its columns, and each span a copy of its rows.
        n_factors = 2 + max(map(len, groups))
        n_groups = items_per_chunk(8 * len(self._X) * n_factors, Share.BUFFER)
        for span in slices(len(rows), items_per_chunk(self._X[0].nbytes, Share.BUFFER)):
            trial_bytes = len(rows[span]) * (8 + self._raw[0].nbytes)
            n_trials = min(items_per_chunk(trial_bytes, Share.BLOCK), n_groups * donors.shape[1])
            for part, repeats in tiles(len(groups), donors.shape[1], n_trials):
                drawn = donors_of(donors, part)[:, repeats, span]
                raw = self._shuffled(groups[part], rows[span], drawn)
                yield Block(np.arange(part.start, part.stop), repeats, span, {RAW: raw})

    def _shuffled(self, groups: Sequence[Array], rows: Array, donors: Array) -> Array:
        """Return the sums, as groups × repeats × rows × sums."""
        shape = len(groups), *donors.shape[1:]
        is_used = np.zeros(len(self._X), dtype=bool)
        is_used[rows] = is_used[donors] = True
        used = np.flatnonzero(is_used)
        place = np.cumsum(is_used) - 1  # of each row among the used ones
        own = place[rows]
        given = np.broadcast_to(place[donors], shape)
        whole_left = _left_factor(self._X[rows])
        group_lefts = [_left_factor(self._X[np.ix_(used, columns)]) for columns in groups]

        raw = np.full(shape + self._raw.shape[1:], self._intercept, dtype=float)
        for part in self._vector_parts(len(used)):
            vectors = self._vectors[part]
            whole = whole_left @ _right_factor(vectors)
            for k, columns in enumerate(groups):
                exponents = group_lefts[k] @ _right_factor(vectors[:, columns])
                kept = np.exp(whole - exponents.take(own, axis=0))
                moved = np.exp(exponents, out=exponents)
                _add_products(raw[k], kept, moved, given[k], self._duals[part])

        # A row that gets its own values back keeps its sums, to the last bit.
        for k, left in enumerate(group_lefts):
            own_values = left[own]
            for sums, drawn in zip(raw[k], given[k], strict=True):
                same = (left[drawn] == own_values).all(axis=1)
                sums[same] = self._raw[rows[same]]
        return raw


def _add_products(raw: Array, kept: Array, moved: Array, donors: Array, duals: Array) -> None:
    """Add the kernel values of some vectors, times their ``duals``, to each repeat's sums."""
    if duals.shape[1] == 1:
        kept *= duals[:, 0]
        for sums, drawn in zip(raw, donors, strict=True):
            sums[:, 0] += np.einsum("iv,iv->i", moved.take(drawn, axis=0), kept)
        return
    for sums, drawn in zip(raw, donors, strict=True):
        values = moved.take(drawn, axis=0)
        values *= kept
        sums += values @ duals


def _squares(points: Array) -> Array:
    return np.einsum("ij,ij->i", points, points)


def _left_factor(points: Array) -> Array:
    """``_left_factor(points) @ _right_factor(vectors)`` is minus their squared distances."""
    return np.column_stack([points, _squares(points), np.ones(len(points))])


def _right_factor(vectors: Array) -> Array:
    return np.vstack([2 * vectors.T, -np.ones(len(vectors)), -_squares(vectors)])
