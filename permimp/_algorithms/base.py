"""The contract of an algorithm: it turns donors into outputs, and knows no metric."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from permimp._data import Move, Table, one_row_per_code
from permimp._models.model import Model
from permimp._models.wrappers import flatten, is_thread_safe, unwrap
from permimp._utils.arrays import Array, Outputs, slices
from permimp._utils.errors import Declined
from permimp._utils.memory import Share, items_per_chunk

_LARGE_BATCH = 6000  # rows; more gain little, and some models pass over them once for each tree
_SMALL_BATCH = 1000  # rows; each batch has a cost for every column, so fewer are slow
_MOST_DENSE = 2**13  # numbers for one row; if a model has more, they are likely to be sparse

MODEL_LOCK = threading.RLock()


@dataclass(frozen=True)
class Block:
    """The model's outputs for some of the groups, repeats and rows that were asked for.

    Each array in ``outputs`` has the shape (groups, repeats, rows, ...). A block may instead list
    the flat positions that have ``changed``, and hold one output for each of them. All other
    outputs are then the same as without a shuffle.
    """

    groups: Array
    repeats: slice
    rows: slice
    outputs: Outputs
    changed: Array | None = None

    @property
    def shape(self) -> tuple[int, int, int]:
        n_repeats = self.repeats.stop - self.repeats.start
        n_rows = self.rows.stop - self.rows.start
        return len(self.groups), n_repeats, n_rows

    def pieces(self, n_predictions: int) -> Iterator["Block"]:
        """Cut the groups into runs of about so many predictions, which fit in the cache."""
        if self.changed is not None:
            yield self
            return
        n_groups, n_repeats, n_rows = self.shape
        for part in slices(n_groups, max(1, n_predictions // (n_repeats * n_rows))):
            outputs = {method: values[part] for method, values in self.outputs.items()}
            yield Block(self.groups[part], self.repeats, self.rows, outputs)

    def dense(self, method: str, unshuffled: Array) -> Array:
        """Return every output, given the outputs without a shuffle for all rows asked for."""
        outputs = self.outputs[method]
        if self.changed is None:
            return outputs
        full = np.empty(self.shape + unshuffled.shape[1:], np.result_type(outputs, unshuffled))
        full[:] = unshuffled[self.rows]
        full.reshape(-1, *unshuffled.shape[1:])[self.changed] = outputs
        return full


Shuffler = Callable[[Sequence[Array], Array, Array], Iterator[Block]]  # as ``Algorithm.blocks``


def assemble(
    blocks: Iterable[Block], shape: tuple[int, ...], unshuffled: Outputs, fill: bool = False
) -> Outputs:
    """Join blocks, as groups × repeats × rows. With ``fill``, they need not cover every group."""
    joined = {m: np.empty(shape + out.shape[1:], out.dtype) for m, out in unshuffled.items()}
    if fill:
        for method, outputs in unshuffled.items():
            joined[method][:] = outputs
    for block in blocks:
        for method, outputs in unshuffled.items():
            values = block.dense(method, outputs)
            wider = np.result_type(joined[method], values)  # such as for a longer label
            joined[method] = joined[method].astype(wider, copy=False)
            joined[method][block.groups, block.repeats, block.rows] = values
    return joined


@dataclass(frozen=True)
class Additive:
    """A model whose outputs come from one sum, to which each group adds a term of its own."""

    sums: Array
    link: Callable[[str, Array], Array]  # from a method's name and sums to its outputs
    plain: bool  # the outputs are the sums
    step: float | None  # for a classifier, the sum above which it predicts its second class


class Unknown(Declined):
    """The algorithm is for another family of models."""


@dataclass(frozen=True)
class OutputRequest:
    """A model, its input, and the outputs that are wanted of it."""

    model: Model
    table: Table
    methods: Sequence[str]
    # Scorers that call the model themselves, as functions of X and the positions of its rows.
    opaque: Mapping[str, Callable[[Any, Array], Array]] = field(default_factory=dict)
    n_predictions: float = np.inf  # rows × groups × repeats of the whole job
    ranked: bool = False  # the order of the outputs matters, and so do their ties
    n_threads: int = 1  # for the work that comes before the tasks
    insisted: bool = False  # the caller named the algorithm
    brief_probes: bool = False  # since a like model has passed the full ones on these rows
    # The model's own outputs, if they are known. ``replace`` drops them, since it may change both
    # the model and the table.
    known: Outputs | None = field(default=None, init=False)

    def knowing(self, own_outputs: Outputs) -> Self:
        request = replace(self)
        object.__setattr__(request, "known", own_outputs)
        return request

    @cached_property
    def shares_model(self) -> bool:
        """Tell whether several threads may call the model at once, and would gain by it."""
        return self.n_threads > 1 and is_thread_safe(self.model.given)

    @property
    def lock(self) -> AbstractContextManager[Any]:
        """Hold this while a task calls the model, since tasks may be threads."""
        return nullcontext() if self.shares_model else MODEL_LOCK

    def check_outputs_suffice(self) -> None:
        if self.opaque:
            raise Declined("the scorer needs the model itself and all the rows")

    def own_outputs(self) -> Outputs:
        """Return the model's own outputs on all rows."""
        return dict(self.known or self.outputs_of(np.arange(self.table.n_rows)))

    def outputs_of(self, rows: Array, methods: Sequence[str] | None = None) -> Outputs:
        return self.predict([Move(np.arange(0), rows, rows)], methods)

    def predict(self, moves: Sequence[Move], methods: Sequence[str] | None = None) -> Outputs:
        """Call the model on the stacked moves, in batches of bounded size."""
        batches = list(_batches(moves, self.batch_rows()))
        return {
            method: np.concatenate([self.model.call(method, self.table.mix(b)) for b in batches])
            for method in methods or self.methods
        }

    def batch_rows(self) -> int:
        table = self.table
        # A batch may always be as tall as the table, which "brute" predicts in one call too.
        most = table.n_rows
        widest = _widest_array(self.model)
        if widest <= _MOST_DENSE:  # the model is fastest if its own arrays stay small
            for_model = max(items_per_chunk(8 * widest, Share.BATCH), min(most, _SMALL_BATCH))
            most = min(most * max(1, _LARGE_BATCH // most), for_model)
        usual = items_per_chunk(table.row_bytes, Share.BATCH)
        for_wide_table = min(_SMALL_BATCH, items_per_chunk(table.row_bytes, Share.TASK))
        return min(most, max(usual, for_wide_table))


def _widest_array(model: Model) -> int:
    """Guess how many numbers the model holds for each row, from the matrices that it has fitted.

    Kernel ridge regression, for example, holds one for each of its training rows.
    """
    sizes = [len(model.classes) if model.classes is not None else 1]
    for step in flatten(model.core):
        fitted = dict(getattr(unwrap(step), "__dict__", {}))
        if fitted.get("_tree") is not None:  # neighbours in a search tree are met one at a time
            continue
        arrays = [value for value in fitted.values() if isinstance(value, np.ndarray)]
        sizes += [max(array.shape) for array in arrays if array.ndim == 2]
        sizes.append(fitted.get("n_features_in_") or 1)
    return max(sizes)


def _batches(moves: Sequence[Move], size: int) -> Iterator[list[Move]]:
    """Cut and join the moves, so that each batch but the last has ``size`` rows."""
    batch = []
    room = size
    for columns, rows, donors in moves:
        start = 0
        while start < len(rows):
            stop = min(start + room, len(rows))
            batch.append(Move(columns, rows[start:stop], donors[start:stop]))
            room -= stop - start
            start = stop
            if not room:
                yield batch
                batch = []
                room = size
    if batch:
        yield batch


@dataclass(frozen=True)
class Hints:
    """What the engine should know of an algorithm when it plans the tasks."""

    by_rows: bool = False  # tasks should divide the rows rather than the groups
    rounds_by_batch: bool = False  # an output's last bits may depend on what is predicted with it
    in_threads: bool = False  # the work releases the GIL and is safe to share
    cheap_pairs: bool = False  # all pairs of row and donor cost far less than predicting them
    grain: int = 1  # predictions that make a task worth its overhead
    compiled: bool = False  # it runs numba, so the scoring may as well
    is_float32: bool = False  # the model computes in float32, whatever the dtype of its outputs
    additive: Additive | None = None  # if set, ``Algorithm.terms`` applies
    same_in_any_batch: bool = False  # the model is known to give equal rows the very same bits


class Algorithm(ABC):
    """Construction raises ``Declined`` if the algorithm does not apply."""

    name: str
    unshuffled: Outputs
    hints = Hints()
    calls_the_model = False  # every output is the model's own, so none has to be checked
    mismatch: str | None = None  # "noise" or "mixing", if the model is not a function of each row

    def __init__(self, request: OutputRequest) -> None:
        self.request = request
        self.notes: list[str] = []

    @abstractmethod
    def blocks(self, groups: Sequence[Array], rows: Array, donors: Array) -> Iterator[Block]:
        """Cover each group, repeat and row once. ``donors`` is (1 or groups, repeats, rows)."""

    def predicts_whole(self, columns: Array, n_repeats: int) -> bool:
        """Tell whether each shuffle of a group is one call of the model, as in scikit-learn."""
        return False

    def baseline(self, rows: Array) -> Outputs:
        """Return the outputs of some rows without a shuffle."""
        return {method: outputs[rows] for method, outputs in self.unshuffled.items()}

    def with_extra_donors(self, rows: Array, extra: Table) -> "Algorithm":
        """Return a copy whose table has only these ``rows``, and below them those of ``extra``.

        ``extra`` has the columns and the container of the table. Its rows only give values. They
        are never predicted themselves, so this must cost far less than predicting them.
        """
        raise Declined(f'"{self.name}" takes no donors from outside the table')

    def _copy_with_rows(self, rows: Array, extra: Table) -> Self:
        """Start ``with_extra_donors``. A subclass adds what else it holds for each row."""
        extended = copy(self)
        extended.request = replace(self.request, table=self.request.table.take(rows).append(extra))
        extended.unshuffled = {method: outputs[rows] for method, outputs in self.unshuffled.items()}
        return extended

    def donor_codes(self, columns: Array) -> Array:
        """Number the rows from 0. Donors with the same number give a row the same output."""
        return self.request.table.codes(columns)

    def pairs(
        self, groups: Sequence[Array], rows: Array, donor_codes: list[Array]
    ) -> Iterator[Block]:
        """Let each row meet one donor for each code, in blocks of one group."""
        for group, (columns, codes) in enumerate(zip(groups, donor_codes, strict=True)):
            donors = one_row_per_code(codes)
            for_each_row = np.broadcast_to(donors[None, :, None], (1, len(donors), len(rows)))
            for block in self.blocks([columns], rows, for_each_row):
                yield replace(block, groups=np.array([group]))

    def exact_shapley(
        self, method: str, groups: Sequence[Array], coalitions: list[list[int]]
    ) -> Callable[..., Array] | None:
        """Return a function for exact Shapley or Owen values, or None if they must be sampled.

        It takes ``rows`` and ``donors``, and returns rows × groups × outputs.
        """
        return None

    def terms(self, groups: Sequence[Array]) -> Array:
        """Return what each group adds to the output of each row, as groups × rows."""
        raise NotImplementedError

    @property
    def output_bytes(self) -> int:
        """The size of the outputs for one row."""
        return sum(max(8, outputs[:1].nbytes) for outputs in self.unshuffled.values())


def tiles(n_groups: int, n_repeats: int, n_trials: int) -> Iterator[tuple[slice, slice]]:
    """Cut groups × repeats into tiles of at most ``n_trials``. A trial is one repeat of a group."""
    for groups in slices(n_groups, max(1, n_trials // n_repeats)):
        for repeats in slices(n_repeats, n_trials):
            yield groups, repeats


def route(
    marks: Sequence[bool],
    if_marked: Shuffler,
    otherwise: Shuffler,
    groups: Sequence[Array],
    rows: Array,
    donors: Array,
) -> Iterator[Block]:
    """Yield the blocks of the marked groups from one function, and the others' from another."""
    is_marked = np.array(marks, dtype=bool)
    for chosen, shuffle in ((is_marked, if_marked), (~is_marked, otherwise)):
        positions = np.flatnonzero(chosen)
        if len(positions):
            picked = [groups[position] for position in positions.tolist()]
            for block in shuffle(picked, rows, donors_of(donors, positions)):
                yield replace(block, groups=positions[block.groups])


def donors_of(donors: Array, groups: Any) -> Array:
    """Pick the donors of some groups, keeping a first axis of 1 if they are shared."""
    return donors if len(donors) == 1 else donors[groups]
