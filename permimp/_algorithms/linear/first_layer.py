"""Models that begin with one wide linear layer: a shuffle makes a small correction to it.

With 100 inputs and 50 hidden units, the layer takes 5,000 products for a row. Changing one input
takes 50. The later layers are computed in full.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple, Self

import numpy as np

from permimp._algorithms import links
from permimp._algorithms.base import Block, Hints, OutputRequest, donors_of
from permimp._algorithms.raw_scores import (
    HUGE_RATIO,
    LONG_SUM_ERROR,
    RAW,
    RawScoreAlgorithm,
    check_room_for_sums,
    dense,
    finite_numbers,
    rounding_of,
)
from permimp._data import Table
from permimp._utils.arrays import Array, slices
from permimp._utils.errors import Declined
from permimp._utils.memory import Share, items_per_chunk
from permimp._utils.rounding import scale_of

_CACHE_BYTES = 2**19  # of hidden values at a time
_LEAST_ROWS = 16  # at a time, even if they do not fit in the cache
_SPANS_AT_ONCE = 8  # of such rows, whose inputs are gathered together
_MOST_GROUPS = 32  # in one block
_MOST_REPEATS = 64


@dataclass(frozen=True, kw_only=True)
class Network:
    """``raw = rest(x @ weights + bias)``, computed in the dtype of the weights."""

    weights: Array
    bias: Array
    rest: Callable[[Array], Array]  # may overwrite its argument
    output_links: links.Links
    rounding: float  # the model's relative error
    widest: int  # the units of its largest layer


class _Inputs(NamedTuple):
    """A group's columns of X, and their rows of the weights."""

    values: Array
    weights: Array


class Layer(RawScoreAlgorithm):
    # No threads: its many short NumPy calls would wait for the GIL.
    hints = Hints(by_rows=True, grain=2**23)

    def __init__(self, request: OutputRequest, name: str, network: Network) -> None:
        super().__init__(request)
        self.name = name
        self._network = network
        self._X = dense(finite_numbers(request.table))
        in_cache = max(_LEAST_ROWS, _CACHE_BYTES // (network.weights.itemsize * network.widest))
        self._rows_at_once = min(in_cache, items_per_chunk(8 * self._X.shape[1], Share.BATCH))

        sizes = np.empty(len(self._X))
        sums = []
        for part in slices(len(self._X), self._rows_at_once):
            hidden = self._hidden(part)
            sizes[part] = np.maximum(hidden.max(axis=1), -hidden.min(axis=1))
            sums.append(network.rest(hidden))
        raw = np.concatenate(sums, dtype=float)
        self._huge_size = HUGE_RATIO * scale_of(sizes)
        self._is_huge = sizes > self._huge_size
        self._may_be_inexact = bool(self._is_huge.any())
        size = np.abs(raw[~self._is_huge]).max(initial=1)
        self._adopt(network.output_links, raw, LONG_SUM_ERROR * network.rounding * size, snap=True)

    def with_extra_donors(self, rows: Array, extra: Table) -> Self:
        extended = self._copy_with_rows(rows, extra)
        extended._is_huge = self._is_huge[rows]
        extended._X = dense(finite_numbers(extended.request.table))
        return extended

    def _usual_sums(self) -> Array:
        return self._raw[~self._is_huge]

    def _hidden(self, rows: Array | slice) -> Array:
        return self._X[rows] @ self._network.weights + self._network.bias

    def _inputs(self, columns: Array) -> _Inputs:
        """Add an input that is 0, since NumPy would not hand a product over one input to BLAS."""
        values = np.zeros((len(self._X), len(columns) + 1), self._network.weights.dtype)
        for part in slices(len(values), items_per_chunk(values[0].nbytes, Share.BATCH)):
            values[part, :-1] = self._X[part, columns]
        return _Inputs(values, np.pad(self._network.weights[columns], [(0, 1), (0, 0)]))

    def _raw_blocks(self, groups: Sequence[Array], rows: Array, donors: Array) -> Iterator[Block]:
        n_inputs = 1 + max(map(len, groups))
        group_bytes = 8 * n_inputs * (len(self._X) + self._network.weights.shape[1])
        n_groups = min(_MOST_GROUPS, items_per_chunk(group_bytes, Share.BUFFER))
        n_repeats = min(_MOST_REPEATS, donors.shape[1])
        n_rows = items_per_chunk(_MOST_GROUPS * n_repeats * self._raw[0].nbytes, Share.BATCH)
        for chunk in slices(len(groups), n_groups):
            positions = np.arange(chunk.start, chunk.stop)
            inputs = [self._inputs(columns) for columns in groups[chunk]]
            drawn = np.broadcast_to(donors_of(donors, chunk), (len(inputs), *donors.shape[1:]))
            for repeats, span in product(
                slices(donors.shape[1], n_repeats), slices(len(rows), n_rows)
            ):
                raw = self._shuffled(inputs, rows[span], drawn[:, repeats, span])
                yield Block(positions, repeats, span, {RAW: raw})
            del inputs  # to make room for the next

    def _shuffled(self, inputs: list[_Inputs], rows: Array, donors: Array) -> Array:
        """Return the sums, as groups × repeats × rows × sums."""
        raw = np.empty(donors.shape + self._raw.shape[1:])
        raw[:] = self._raw[rows]
        n_at_once = max(1, self._rows_at_once // donors.shape[1])
        for span in slices(len(rows), _SPANS_AT_ONCE * n_at_once):
            own_hidden = self._hidden(rows[span])
            for (values, weights), drawn, sums in zip(inputs, donors, raw, strict=True):
                own_values = values.take(rows[span], axis=0)
                change = values.take(drawn[:, span], axis=0)
                change -= own_values
                changed = _any_input(change)
                if 2 * np.count_nonzero(changed) > changed.size:  # computing all beats picking
                    found = self._all_corrected(own_hidden, change, weights, n_at_once)
                    np.copyto(sums[:, span], found, where=changed[..., None])
                else:
                    sums[:, span][changed] = self._corrected(own_hidden, change, changed, weights)
                if self._may_be_inexact:  # taking out a huge term leaves too few digits
                    sizes = np.abs(own_values @ weights).max(axis=1)
                    inexact = self._is_huge[rows[span]] & (sizes > self._huge_size / 2)
                    sums[:, span][changed & inexact] = np.nan
        return raw

    def _all_corrected(self, own_hidden: Array, change: Array, weights: Array, size: int) -> Array:
        """Return the sums of all repeats and rows, computing ``size`` rows at a time."""
        n_repeats, n_rows, n_inputs = change.shape
        sums = np.empty((n_repeats, n_rows, self._raw.shape[1]))
        for part in slices(n_rows, size):
            hidden = change[:, part].reshape(-1, n_inputs) @ weights
            by_repeat = hidden.reshape(n_repeats, -1, weights.shape[1])
            by_repeat += own_hidden[part]
            sums[:, part] = self._network.rest(hidden).reshape(n_repeats, -1, sums.shape[2])
        return sums

    def _corrected(self, own_hidden: Array, change: Array, changed: Array, weights: Array) -> Array:
        """Return the sums for the repeats and rows whose inputs have ``changed``."""
        repeats, rows = changed.nonzero()
        sums = np.empty((len(rows), self._raw.shape[1]))
        for part in slices(len(rows), self._rows_at_once):
            hidden = change[repeats[part], rows[part]] @ weights
            hidden += own_hidden[rows[part]]
            sums[part] = self._network.rest(hidden)
        return sums


def _any_input(change: Array) -> Array:
    """Mark where some input has changed. The last input is always 0."""
    return change[..., 0] != 0 if change.shape[-1] == 2 else change.any(axis=-1)


@lru_cache(maxsize=8)
def _zeros(shape: tuple[int, ...], dtype: Any) -> Array:
    """NumPy compares with an array several times as fast as with a number."""
    return np.zeros(shape, dtype)


_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "identity": links.identity,
    "logistic": links.sigmoid,
    "tanh": lambda values: np.tanh(values, out=values),
    "relu": lambda values: np.maximum(values, _zeros(values.shape, values.dtype), out=values),
}
_REGRESSION_LINKS: dict[str, links.Link] = {"identity": links.identity, "exp": np.exp}


def read_perceptron(request: OutputRequest) -> Layer:
    model = request.model.core
    if model.activation not in _ACTIVATIONS:
        raise Declined(f"it does not know activation={model.activation!r}")
    check_room_for_sums(request.table, model.n_outputs_)
    activate = _ACTIVATIONS[model.activation]
    later_layers = list(zip(model.coefs_[1:], model.intercepts_[1:], strict=True))

    def rest(values: Array) -> Array:
        for weights, bias in later_layers:
            values = activate(values) @ weights
            values += bias
        return values

    is_float32 = request.table.numeric().dtype == model.coefs_[0].dtype == np.float32
    network = Network(
        weights=model.coefs_[0].astype(np.float32 if is_float32 else float, copy=False),
        bias=model.intercepts_[0],
        rest=rest,
        output_links=_perceptron_links(request),
        rounding=rounding_of(model.coefs_[0]),
        widest=max(map(len, model.intercepts_)),
    )
    return Layer(request, "linear", network)


def _perceptron_links(request: OutputRequest) -> links.Links:
    model = request.model.core
    last = model.out_activation_
    if not hasattr(model, "classes_"):
        if last in _REGRESSION_LINKS:
            return links.for_regression(_REGRESSION_LINKS[last])
    elif last == "softmax" or (last == "logistic" and model.n_outputs_ == 1):
        return links.for_classification(model.classes_)
    elif last == "logistic":
        raise Declined("it does not know multi-label perceptrons")
    raise Declined(f"it does not know the output activation {last!r}")
