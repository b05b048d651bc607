"""The contract of an algorithm: it turns donors into outputs, and knows no metric."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from permimp._algorithms.block import Additive, Block
from permimp._data import Move, Table
from permimp._models.model import Model
from permimp._utils.arrays import Array, Outputs, slices
from permimp._utils.errors import Declined
from permimp._utils.memory import Share, items_per_chunk


class Unknown(Declined):
    """The algorithm is for another family of models."""


@dataclass(frozen=True)
class OutputRequest:
    """A model, its input, and the outputs that are wanted of it."""

    model: Model
    table: Table
    methods: Sequence[str]
    opaque: Mapping[str, Callable[[Any, Array], Array]] = field(default_factory=dict)
    n_predictions: float = np.inf  # rows × groups × repeats of the whole job
    ranked: bool = False  # the order of the outputs matters, and so do their ties
    n_threads: int = 1  # for the work that comes before the tasks
    insisted: bool = False  # the caller named the algorithm

    def check_outputs_suffice(self) -> None:
        if self.opaque:
            raise Declined("the scorer needs the model itself and all the rows")

    def own_outputs(self) -> Outputs:
        """Return the model's own outputs on all rows."""
        everyone = np.arange(self.table.n_rows)
        return self.predict([Move(everyone[:0], everyone, everyone)])

    def predict(self, moves: Sequence[Move], methods: Sequence[str] | None = None) -> Outputs:
        """Call the model on the stacked moves, in batches of bounded size."""
        table = self.table
        batches = list(_batches(moves, _batch_rows(table)))
        return {
            method: np.concatenate([self.model.call(method, table.mix(b)) for b in batches])
            for method in methods or self.methods
        }


def _batch_rows(table: Table) -> int:
    # More rows gain little. Some models use much memory for each, or pass over them once per tree.
    most = min(max(table.n_rows, 6000), items_per_chunk(table.row_bytes, Share.BATCH))
    # Each batch has a cost for every column, so a wide table must not get tiny batches.
    return max(most, min(1000, items_per_chunk(table.row_bytes, Share.TASK)))


def _batches(moves: Sequence[Move], size: int) -> Iterator[list[Move]]:
    batch, room = [], size
    for columns, rows, donors in moves:
        while len(rows):
            batch.append(Move(columns, rows[:room], donors[:room]))
            rows, donors, room = rows[room:], donors[room:], room - len(batch[-1].rows)
            if not room:
                yield batch
                batch, room = [], size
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
    rough: bool = False  # the model computes in float32, so its outputs have fewer exact digits
    additive: Additive | None = None  # if set, ``Algorithm.terms`` applies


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

    def baseline(self, rows: Array) -> Outputs:
        return {method: outputs[rows] for method, outputs in self.unshuffled.items()}

    def with_extra_donors(self, extra: Table) -> "Algorithm":
        """Return a copy in whose ``blocks`` the donor ``n_rows + i`` is row i of ``extra``.

        ``extra`` has the columns and the container of the table. Its rows only give values. They
        are never predicted themselves, so this must cost far less than predicting them.
        """
        raise Declined(f'"{self.name}" takes no donors from outside the table')

    def _copy_with_rows(self, extra: Table) -> Self:
        """Return a shallow copy whose request has the ``extra`` rows below those of the table."""
        extended = copy(self)
        extended.request = replace(self.request, table=self.request.table.append(extra))
        return extended

    def donor_codes(self, columns: Array) -> Array:
        """Number the rows from 0, so that those with one number are alike as donors."""
        return self.request.table.codes(columns)

    def pairs(
        self, groups: Sequence[Array], rows: Array, donor_codes: list[Array]
    ) -> Iterator[Block]:
        """Let each row meet one donor of each kind, in blocks of one group."""
        for group, (columns, kind) in enumerate(zip(groups, donor_codes, strict=True)):
            donors = one_row_per_code(kind)
            everywhere = np.broadcast_to(donors[None, :, None], (1, len(donors), len(rows)))
            for block in self.blocks([columns], rows, everywhere):
                yield replace(block, groups=np.array([group]))

    def exact_shapley(
        self, method: str, groups: Sequence[Array], coalitions: list[list[int]]
    ) -> Callable[..., Array] | None:
        """Return a function of ``rows`` and ``donors`` that gives Shapley or Owen values, as
        rows × groups × outputs, if the model's structure tells them without sampling."""
        return None

    def terms(self, groups: Sequence[Array]) -> Array:
        """Return what each group adds to the output of each row, as groups × rows."""
        raise NotImplementedError

    @property
    def output_bytes(self) -> int:
        """The size of the outputs for one row."""
        return sum(max(8, outputs[:1].nbytes) for outputs in self.unshuffled.values())


def one_row_per_code(donor_codes: Array) -> Array:
    """Return a row of each kind."""
    rows = np.empty(donor_codes.max() + 1, dtype=np.int32)
    rows[donor_codes] = np.arange(len(donor_codes))
    return rows


def tiles(n_groups: int, n_repeats: int, n_trials: int) -> Iterator[tuple[slice, slice]]:
    """Cut groups × repeats into tiles of at most ``n_trials``."""
    for groups in slices(n_groups, max(1, n_trials // n_repeats)):
        for repeats in slices(n_repeats, n_trials):
            yield groups, repeats


def donors_of(donors: Array, groups: Any) -> Array:
    """Pick the donors of some groups, keeping a first axis of 1 if they are shared."""
    return donors if len(donors) == 1 else donors[groups]
