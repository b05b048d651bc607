"""RBF kernels: each value is a product, of one factor from the row and one from its donor."""

from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np

from permimp._algorithms.base import Hints, OutputRequest, donors_of, tiles
from permimp._algorithms.block import Block
from permimp._algorithms.heads import Head
from permimp._algorithms.numeric_input import dense, finite_numbers, rounding_of
from permimp._algorithms.raw_scores import RAW, RawScoreAlgorithm
from permimp._data import Table
from permimp._utils.arrays import Array, slices
from permimp._utils.errors import Declined
from permimp._utils.memory import Share, items_per_chunk

_CACHE_BYTES = 2**19  # of kernel values at a time
_OUT_OF_REACH = 30  # exp(-30 ** 2) is 0 in float64
_MOST_SQUARE = 1e6  # of a vector's length; the exponents are differences of such squares


class Radial(RawScoreAlgorithm):
    """``raw = exp(-gamma * squared distances to the vectors) @ duals + intercept``.

    A group costs two exponentials per row and vector, however many repeats there are.
    """

    name = "kernel"
    hints = Hints(grain=2**12)  # no threads: its many short NumPy calls would wait for the GIL

    def __init__(
        self,
        request: OutputRequest,
        vectors: Array,
        gamma: float,
        duals: Array,
        intercept: Array | float,
        head: Head,
    ) -> None:
        super().__init__(request)
        self._centre = vectors.mean(axis=0, dtype=float)  # keeps the expanded squares small
        self._scale = np.sqrt(gamma)
        self._vectors = (vectors - self._centre) * self._scale
        if np.square(self._vectors).sum(axis=1).max() > _MOST_SQUARE:
            raise Declined("its support vectors are too far apart for this gamma")
        self._X = self._points(request.table)
        self._duals, self._intercept = np.ascontiguousarray(duals, dtype=float), intercept
        left, right = _factors(self._X, self._vectors)
        parts = slices(len(left), max(16, _CACHE_BYTES // right[:, 0].nbytes))
        raw = np.concatenate([np.exp(left[part] @ right.T) @ duals for part in parts]) + intercept
        boundary_tolerance = 2**10 * rounding_of(vectors) * max(1, np.abs(raw).max())
        self._adopt(head, raw, boundary_tolerance, (), snap=True)

    def _points(self, table: Table) -> Array:
        """Centre and scale the rows like the vectors, and bring far values nearer."""
        points = dense(finite_numbers(table)) - self._centre
        points *= self._scale
        low = self._vectors.min(axis=0) - _OUT_OF_REACH
        high = self._vectors.max(axis=0) + _OUT_OF_REACH
        return points.clip(low, high, out=points)

    def with_extra_donors(self, extra: Table) -> Self:
        extended = self._copy_with_rows(extra)
        extended._X = np.concatenate([self._X, self._points(extra)])
        return extended

    def _raw_blocks(self, groups: Sequence[Array], rows: Array, donors: Array) -> Iterator[Block]:
        n_trials = items_per_chunk(len(rows) * (8 + self._raw[0].nbytes), Share.BLOCK)
        n_factors = 2 + max(map(len, groups))
        n_groups = items_per_chunk(
            16 * (len(self._X) + len(self._vectors)) * n_factors, Share.BUFFER
        )
        for part, repeats in tiles(len(groups), donors.shape[1], n_trials):
            for chunk in slices(part.stop - part.start, n_groups):
                positions = np.arange(part.start, part.stop)[chunk]
                drawn = donors_of(donors, positions)[:, repeats]
                raw = self._shuffled([groups[k] for k in positions], rows, drawn)
                yield Block(positions, repeats, slice(0, len(rows)), {RAW: raw})

    def _shuffled(self, groups: list[Array], rows: Array, donors: Array) -> Array:
        X, vectors = self._X, self._vectors
        shape = len(groups), *donors.shape[1:]
        needed = np.zeros(len(X), dtype=bool)
        needed[rows] = needed[donors] = True
        place = np.cumsum(needed) - 1
        own, drawn = place[rows], np.broadcast_to(place[donors], shape)
        left, right = _factors(X[rows], vectors)
        factors = [_factors(X[:, columns][needed], vectors[:, columns]) for columns in groups]

        raw = np.full(shape + self._raw.shape[1:], self._intercept, dtype=float)
        row_bytes = 8 * int(needed.sum())
        width = min(max(16, _CACHE_BYTES // row_bytes), items_per_chunk(row_bytes, Share.BLOCK))
        for part in slices(len(vectors), width):
            whole = left @ right[part].T
            for (values, weights), given, sums in zip(factors, drawn, raw, strict=True):
                inside = values @ weights[part].T
                kept = np.exp(whole - inside.take(own, axis=0))
                np.exp(inside, out=inside)
                for repeat, total in zip(given, sums, strict=True):
                    product = inside.take(repeat, axis=0)
                    product *= kept
                    total += product @ self._duals[part]

        for (values, _), given, sums in zip(factors, drawn, raw, strict=True):
            for repeat, total in zip(given, sums, strict=True):
                same = (values[repeat] == values[own]).all(axis=1)
                total[same] = self._raw[rows[same]]  # to the last bit
        return raw


def _factors(points: Array, vectors: Array) -> tuple[Array, Array]:
    """Return two matrices, so that ``left @ right.T`` is minus the squared distances."""
    left = np.column_stack([points, np.square(points).sum(axis=1), np.ones(len(points))])
    right = np.column_stack([2 * vectors, -np.ones(len(vectors)), -np.square(vectors).sum(axis=1)])
    return left, right
