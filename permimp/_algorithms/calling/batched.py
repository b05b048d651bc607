"""Many shuffles in one call, for any model that treats each row on its own."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from permimp._algorithms.base import Algorithm, Hints, donors_of, tiles
from permimp._algorithms.block import Block
from permimp._algorithms.calling.brute import Brute
from permimp._data import Move, Table
from permimp._utils.arrays import Array
from permimp._utils.memory import Share, items_per_chunk
from permimp._utils.rounding import noise_of

_LARGE_TABLE = 2**21  # bytes; from here on, copying the rows can cost as much as the model


class Batched(Algorithm):
    name = "batched"
    calls_the_model = True
    hints = Hints(grain=2**14)

    def __init__(self, brute: Brute) -> None:
        super().__init__(brute.request)
        brute.check_rows_stand_alone()
        self._brute, self.unshuffled = brute, brute.unshuffled
        table = self.request.table
        self._large = table.n_rows * table.row_bytes > _LARGE_TABLE

    def with_extra_donors(self, extra: Table) -> "Batched":
        return Batched(self._brute.with_extra_donors(extra))

    @cached_property
    def _sample(self) -> Table:
        table = self.request.table
        return table.take(np.arange(0, table.n_rows, 1 + table.n_rows // 256))

    @cached_property
    def _noise(self) -> dict[str, float]:
        floats = {m: outputs for m, outputs in self.unshuffled.items() if outputs.dtype.kind == "f"}
        return {method: noise_of(outputs) for method, outputs in floats.items()}

    def _is_repetitive(self, columns: Array, n_repeats: int) -> bool:
        """Tell whether enough rows are unchanged or repeated to be worth finding."""
        if self.request.table.is_sparse:
            return True
        shares = np.bincount(self._sample.codes(columns)) / self._sample.n_rows
        draws = min(n_repeats, 32)
        needed = np.sum((1 - shares) * (1 - (1 - shares) ** draws)) / draws
        return bool(needed < (0.25 if self._large else 0.75))

    def blocks(self, groups: Sequence[Array], rows: Array, donors: Array) -> Iterator[Block]:
        repetitive = np.array([self._is_repetitive(group, donors.shape[1]) for group in groups])
        varied = self._brute.blocks if self._large else self._stacked
        for chosen, route in ((repetitive, self._distinct), (~repetitive, varied)):
            if len(positions := np.flatnonzero(chosen)):
                picked = [groups[position] for position in positions.tolist()]
                for block in route(picked, rows, donors_of(donors, positions)):
                    yield self._settle(
                        replace(block, groups=positions[block.groups]), groups, rows, donors
                    )

    def _tiles(self, n_groups: int, donors: Array) -> Iterator[tuple[Array, slice, Array]]:
        n_trials = items_per_chunk(donors.shape[2] * (64 + self.output_bytes), Share.BUFFER)
        for part, repeats in tiles(n_groups, donors.shape[1], n_trials):
            drawn = donors_of(donors, part)[:, repeats]
            positions = np.arange(part.start, part.stop)
            yield positions, repeats, np.broadcast_to(drawn, (len(positions), *drawn.shape[1:]))

    def _stacked(self, groups: Sequence[Array], rows: Array, donors: Array) -> Iterator[Block]:
        for positions, repeats, drawn in self._tiles(len(groups), donors):
            tiled = np.tile(rows, drawn.shape[1])
            moves = [
                Move(groups[g], tiled, d.ravel()) for g, d in zip(positions, drawn, strict=True)
            ]
            outputs = {
                method: flat.reshape(drawn.shape + flat.shape[1:])
                for method, flat in self.request.predict(moves).items()
            }
            yield Block(positions, repeats, slice(0, len(rows)), outputs)

    def _distinct(self, groups: Sequence[Array], rows: Array, donors: Array) -> Iterator[Block]:
        """Predict only the rows that changed, and each pair of row and value once."""
        coded, codes = -1, np.arange(0)
        for positions, repeats, drawn in self._tiles(len(groups), donors):
            moves, places, answers, n_asked = [], [], [], 0
            for k, group in enumerate(positions):
                if group != coded:
                    coded, codes = group, self.request.table.codes(groups[group])
                given = codes.take(drawn[k])
                changed = np.flatnonzero(given != codes[rows])
                repeat, row = np.divmod(changed, len(rows))
                pairs = row * len(codes) + given[repeat, row]
                _, first, answer = np.unique(pairs, return_index=True, return_inverse=True)
                moves.append(Move(groups[group], rows[row[first]], drawn[k, repeat, row][first]))
                places.append(changed + k * given.size)
                answers.append(answer + n_asked)
                n_asked += len(first)
            asked = self.request.predict(moves) if n_asked else self.unshuffled
            answer = np.concatenate(answers)
            outputs = {method: flat[answer] for method, flat in asked.items()}
            yield Block(positions, repeats, slice(0, len(rows)), outputs, np.concatenate(places))

    def _settle(self, block: Block, groups: Sequence[Array], rows: Array, donors: Array) -> Block:
        """Restore the outputs of groups that changed them only as a new batch size rounds them.

        Small changes may be real, so the repeat with the largest is predicted as "brute" does it.
        """
        per_group = block.shape[1] * block.shape[2]
        for method, noise in self._noise.items():
            outputs, own = block.outputs[method], self.unshuffled[method][rows]
            for k, group in enumerate(block.groups):
                if block.changed is None:
                    shuffled, unshuffled, places = outputs[k], own, None
                else:
                    part = slice(*block.changed.searchsorted([k * per_group, (k + 1) * per_group]))
                    places = block.changed[part] % per_group
                    shuffled, unshuffled = outputs[part], own[places % len(rows)]
                gaps = np.abs(shuffled - unshuffled)
                if not 0 < gaps.max(initial=0) <= noise:
                    continue
                first = np.unravel_index(gaps.argmax(), gaps.shape)[0]
                repeat = block.repeats.start + (
                    first if places is None else places[first] // len(rows)
                )
                drawn = donors[group % len(donors), repeat]
                if self._brute.is_unchanged(method, groups[group], rows, drawn):
                    shuffled[:] = unshuffled
        return block
