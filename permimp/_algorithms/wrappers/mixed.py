"""Pipelines whose first steps mix some of the columns.

Say a step adds the ratio a / b to the columns a, b and c. A shuffle of c only moves values of the
transformed table, and so does a shuffle of a and b together. But a shuffle of a alone gives ratios
that no row has. So for that group, the shuffled rows go through the real steps. The results become
extra donors, from which the last model's algorithm takes a and a / b.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Self

import numpy as np

from permimp._algorithms.base import Algorithm, OutputRequest, donors_of, tiles
from permimp._algorithms.block import Block
from permimp._algorithms.checked import MODEL_LOCK
from permimp._algorithms.wrappers.pipeline import Choose, Piped
from permimp._data import Move, Table, as_table
from permimp._data.trial_rows import without_index
from permimp._models.pipelines import PipelineCut
from permimp._utils.arrays import LANES, Array, slices
from permimp._utils.errors import Declined
from permimp._utils.memory import Share, items_per_chunk


class PartlyMixed(Piped):
    def __init__(self, request: OutputRequest, cut: PipelineCut, choose: Choose) -> None:
        super().__init__(request, cut, choose)
        self._without_extra_donors = self.inner
        self.hints = replace(self.hints, rounds_by_batch=True, cheap_pairs=False, additive=None)

    def with_extra_donors(self, extra: Table) -> Self:
        extended = super().with_extra_donors(extra)
        extended.request = replace(self.request, table=self.request.table.append(extra))
        return extended

    def blocks(self, groups: Sequence[Array], rows: Array, donors: Array) -> Iterator[Block]:
        needs_steps = np.array([self._cut.needs_steps(columns) for columns in groups], dtype=bool)
        for chosen, route in ((~needs_steps, super().blocks), (needs_steps, self._through_steps)):
            positions = np.flatnonzero(chosen)
            if len(positions):
                picked = [groups[position] for position in positions.tolist()]
                for block in route(picked, rows, donors_of(donors, positions)):
                    yield replace(block, groups=positions[block.groups])

    def _through_steps(
        self, groups: Sequence[Array], rows: Array, donors: Array
    ) -> Iterator[Block]:
        """Cut the work into batches. Trees take many repeats at once, so rows are cut first."""
        n_repeats = donors.shape[1]
        batch_rows = items_per_chunk(self.donor_bytes, Share.BUFFER)
        span_rows = min(len(rows), max(1, batch_rows // min(n_repeats, LANES)))
        for span in slices(len(rows), span_rows):
            for part, repeats in tiles(len(groups), n_repeats, batch_rows // span_rows):
                drawn = donors_of(donors, part)[:, repeats, span]
                for block in self._batch(groups[part], rows[span], drawn):
                    yield replace(
                        block,
                        groups=block.groups + part.start,
                        repeats=_shifted(block.repeats, repeats.start),
                        rows=_shifted(block.rows, span.start),
                    )

    def _batch(self, groups: Sequence[Array], rows: Array, donors: Array) -> Iterator[Block]:
        shape = len(groups), donors.shape[1], len(rows)
        repeated_rows = np.tile(rows, shape[1])
        moves = [
            Move(columns, repeated_rows, drawn.ravel())
            for columns, drawn in zip(groups, np.broadcast_to(donors, shape), strict=True)
        ]
        shuffled = without_index(self.request.table.mix(moves))
        try:
            with MODEL_LOCK:
                extra = as_table(self._cut.transform(shuffled))
                inner = self._without_extra_donors.with_extra_donors(extra)
        except Declined:
            return iter([self._ask_model(moves, shape)])
        extra_donors = self._cut.table.n_rows + np.arange(extra.n_rows).reshape(shape)
        return inner.blocks(self._mapped(groups), rows, extra_donors)

    def _ask_model(self, moves: list[Move], shape: tuple[int, int, int]) -> Block:
        with MODEL_LOCK:
            predicted = self.request.predict(moves)
        outputs = {
            method: values.reshape(shape + values.shape[1:]) for method, values in predicted.items()
        }
        n_groups, n_repeats, n_rows = shape
        return Block(np.arange(n_groups), slice(0, n_repeats), slice(0, n_rows), outputs)

    def donor_codes(self, columns: Array) -> Array:
        if self._cut.needs_steps(columns):
            return self.request.table.codes(columns)
        return super().donor_codes(columns)

    def pairs(
        self, groups: Sequence[Array], rows: Array, donor_codes: list[Array]
    ) -> Iterator[Block]:
        needs_steps = np.array([self._cut.needs_steps(columns) for columns in groups], dtype=bool)
        for chosen, pairs in ((~needs_steps, Piped.pairs), (needs_steps, Algorithm.pairs)):
            positions = np.flatnonzero(chosen)
            if len(positions):
                picked = [groups[position] for position in positions.tolist()]
                codes = [donor_codes[position] for position in positions.tolist()]
                for block in pairs(self, picked, rows, codes):
                    yield replace(block, groups=positions[block.groups])

    def exact_shapley(
        self, method: str, groups: Sequence[Array], coalitions: list[list[int]]
    ) -> Callable[..., Array] | None:
        if any(self._cut.needs_steps(columns) for columns in groups):
            return None
        return super().exact_shapley(method, groups, coalitions)


def _shifted(positions: slice, offset: int) -> slice:
    return slice(positions.start + offset, positions.stop + offset)
