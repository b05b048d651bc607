"""Models that begin with one wide linear layer: a shuffle makes a small correction to it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Self

import numpy as np

from permimp._algorithms import heads
from permimp._algorithms.base import Hints, OutputRequest, donors_of
from permimp._algorithms.block import Block
from permimp._algorithms.numeric_input import dense, finite_numbers, rounding_of, swamping_size
from permimp._algorithms.raw_scores import RAW, RawScoreAlgorithm
from permimp._data import Table
from permimp._utils.arrays import Array, slices
from permimp._utils.errors import Declined
from permimp._utils.memory import Share, items_per_chunk

_CACHE_BYTES = 2**19  # of hidden values at a time


@dataclass(frozen=True)
class Network:
    """``raw = rest(x @ weights + bias)``."""

    weights: Array
    bias: Array
    rest: Callable[[Array], Array]  # may overwrite its argument
    head: heads.Head
    rounding: float


class Layer(RawScoreAlgorithm):
    # No threads: its many short NumPy calls would wait for the GIL.
    hints = Hints(by_rows=True, grain=2**23)

    def __init__(self, request: OutputRequest, name: str, network: Network) -> None:
        super().__init__(request)
        self.name, self._network = name, network
        self._X = dense(finite_numbers(request.table))
        parts = slices(len(self._X), self._rows_at_once)
        sizes, sums = [], []
        for hidden in map(self._hidden, parts):
            sizes.append(np.maximum(hidden.max(axis=1), -hidden.min(axis=1)))
            sums.append(network.rest(hidden))
        size, raw = np.concatenate(sizes), np.concatenate(sums)
        self._swamping = swamping_size(size)
        self._swamped = size > self._swamping
        self._has_gaps = bool(self._swamped.any())
        boundary_tolerance = 2**10 * network.rounding * np.abs(raw[~self._swamped]).max(initial=1)
        self._adopt(network.head, raw, boundary_tolerance, (), snap=True)

    def with_extra_donors(self, extra: Table) -> Self:
        extended = self._copy_with_rows(extra)
        extended._X = dense(finite_numbers(extended.request.table))
        return extended

    @property
    def _rows_at_once(self) -> int:
        return max(16, _CACHE_BYTES // self._network.weights[0].nbytes)

    def _hidden(self, rows: Array | slice) -> Array:
        return self._X[rows] @ self._network.weights + self._network.bias

    def _inputs(self, columns: Array) -> tuple[Array, Array]:
        """Return a group's values and weights, padded: a product over one input would miss BLAS."""
        values = np.pad(self._X[:, columns].astype(float), [(0, 0), (0, 1)])
        return values, np.pad(self._network.weights[columns], [(0, 1), (0, 0)])

    def _raw_blocks(self, groups: Sequence[Array], rows: Array, donors: Array) -> Iterator[Block]:
        n_groups = min(
            32, items_per_chunk(8 * len(self._X) * (1 + max(map(len, groups))), Share.BUFFER)
        )
        n_rows = items_per_chunk(32 * min(donors.shape[1], 64) * self._raw[0].nbytes, Share.BATCH)
        for chunk in slices(len(groups), n_groups):
            positions = np.arange(chunk.start, chunk.stop)
            inputs = [self._inputs(columns) for columns in groups[chunk]]
            drawn = np.broadcast_to(donors_of(donors, chunk), (len(inputs), *donors.shape[1:]))
            for repeats, span in product(slices(donors.shape[1], 64), slices(len(rows), n_rows)):
                raw = self._shuffled(inputs, rows[span], drawn[:, repeats, span])
                yield Block(positions, repeats, span, {RAW: raw})

    def _shuffled(self, inputs: list[tuple[Array, Array]], rows: Array, donors: Array) -> Array:
        raw = np.empty(donors.shape + self._raw.shape[1:])
        raw[:] = self._raw[rows]
        for span in slices(len(rows), max(1, self._rows_at_once // donors.shape[1])):
            own = self._hidden(rows[span])
            for (values, weights), drawn, out in zip(inputs, donors, raw, strict=True):
                change = values[drawn[:, span]] - values[rows[span]]
                changed = change.any(axis=2)
                if 2 * np.count_nonzero(changed) > changed.size:
                    hidden = change.reshape(changed.size, -1) @ weights
                    hidden.reshape(*changed.shape, -1)[:] += own
                    sums = self._network.rest(hidden)[changed.ravel()]
                else:
                    sums = self._network.rest(change[changed] @ weights + own[changed.nonzero()[1]])
                out[:, span][changed] = sums
                if self._has_gaps:
                    terms = np.abs(values[rows[span]] @ weights).max(axis=1)
                    lost = self._swamped[rows[span]] & (terms > self._swamping / 2)
                    out[:, span][changed & lost] = np.nan
        return raw


_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "identity": heads.identity,
    "logistic": heads.sigmoid,
    "tanh": lambda values: np.tanh(values, out=values),
    "relu": lambda values: np.maximum(values, 0, out=values),
    "exp": np.exp,
}


def read_perceptron(request: OutputRequest) -> Layer:
    model = request.model.core
    activate = _ACTIVATIONS[model.activation]
    layers = list(zip(model.coefs_[1:], model.intercepts_[1:], strict=True))

    def rest(values: Array) -> Array:
        for weights, bias in layers:
            values = activate(values) @ weights
            values += bias
        return values

    if not hasattr(model, "classes_"):
        head = heads.regression_head(_ACTIVATIONS[model.out_activation_])
    elif model.out_activation_ == "softmax" or model.n_outputs_ == 1:
        head = heads.classification_head(model.classes_)
    else:
        raise Declined("it does not know multi-label perceptrons")
    first = model.coefs_[0]
    network = Network(first.astype(float), model.intercepts_[0], rest, head, rounding_of(first))
    return Layer(request, "linear", network)
