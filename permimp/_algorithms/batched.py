"""Many shuffles in one call, for any model that treats each row on its own.

Most of a small call's time goes to checking its input, so stacking the shuffles saves that.

A column with few values needs even less. A flag that is 0 in row 7 can only stay 0 or become 1,
so all the repeats need one prediction for that row. With 10 repeats, that gains several times more.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from permimp._algorithms.base import Algorithm, Block, Hints, donors_of, route, tiles
from permimp._algorithms.brute import WORTH_ONE_COPY, Brute
from permimp._data import Move, Table, factorize
from permimp._utils.arrays import Array
from permimp._utils.memory import Share, items_per_chunk
from permimp._utils.rounding import most_noise_of, noise_of

_LARGE_TABLE = 2**21  # bytes; from here on, copying the rows can cost as much as the model
_INDEX_BYTES = 64  # for the positions and codes that go with one prediction
_SAMPLED_ROWS = 256  # on which a group's values are counted
_MOST_COUNTED_REPEATS = 32
# Repeated values are looked for if that leaves less than this share of the predictions.
_MOST_LEFT = 0.75
_MOST_LEFT_OF_LARGE_TABLE = 0.25
# Comparing the values of one column costs about as much as this many calls of a cheap model.
_CALLS_PER_COLUMN = 8
_FEW_COLUMNS = 12  # a group of up to so many is compared all the same

_LARGEST_NUMBER = 2**62


class GroupCodes:
    """Numbers the values of many groups that share columns, as those of Shapley values do.

    Each column is numbered once. A group's number then has one digit for each of its columns:
    flags with the codes 1, 0 and 1 give the binary number 101. For sampled Shapley values of a
    cheap model on a dozen flags, this is three times as fast as numbering each group afresh.
    """

    def __init__(self, table: Table) -> None:
        self._table = table
        self._known: dict[int, tuple[Array, int]] = {}
        self._most_known = items_per_chunk(8 * table.n_rows, Share.BLOCK)

    def __call__(self, columns: Array) -> Array:
        """Number the rows from 0. Rows with one number have identical values in ``columns``."""
        if len(columns) < 2 or self._table.is_sparse:
            return self._table.codes(columns)
        numbers = np.zeros(self._table.n_rows, dtype=np.int64)
        n_possible = 1
        for j in columns.tolist():
            codes, n_codes = self._of_column(j)
            if n_possible * n_codes > _LARGEST_NUMBER:
                numbers = factorize(numbers)
                n_possible = len(numbers)
            numbers *= n_codes
            numbers += codes
            n_possible *= n_codes
        return factorize(numbers)

    def _of_column(self, j: int) -> tuple[Array, int]:
        """Return the codes of a column, and how many different ones it has."""
        if j in self._known:
            return self._known[j]
        codes = self._table.codes(np.array([j]))
        found = codes, int(codes.max()) + 1
        if len(self._known) < self._most_known:
            self._known[j] = found
        return found


class Batched(Algorithm):
    name = "batched"
    calls_the_model = True
    hints = Hints(grain=2**14)

    def __init__(self, brute: Brute) -> None:
        super().__init__(brute.request)
        brute.check_rows_stand_alone()
        self._brute = brute
        self.unshuffled = brute.unshuffled
        table = self.request.table
        self._is_large = table.n_rows * table.row_bytes > _LARGE_TABLE
        self._codes = GroupCodes(table)
        floats = {m: outputs for m, outputs in self.unshuffled.items() if outputs.dtype.kind == "f"}
        self._most_noise = {method: most_noise_of(outputs) for method, outputs in floats.items()}

    def with_extra_donors(self, rows: Array, extra: Table) -> "Batched":
        return Batched(self._brute.with_extra_donors(rows, extra))

    def blocks(self, groups: Sequence[Array], rows: Array, donors: Array) -> Iterator[Block]:
        repetitive = [self._is_repetitive(group, donors.shape[1]) for group in groups]
        predict_all = self._brute.blocks if self._is_in_place(donors.shape[1]) else self._stacked
        for block in route(repetitive, self._distinct, predict_all, groups, rows, donors):
            self._remove_batch_noise(block, groups, rows, donors)
            yield block

    def _is_in_place(self, n_repeats: int) -> bool:
        return self._is_large and n_repeats >= WORTH_ONE_COPY

    def predicts_whole(self, columns: Array, n_repeats: int) -> bool:
        request = self.request
        is_whole = self._is_in_place(n_repeats) or request.batch_rows() == request.table.n_rows
        return is_whole and not self._is_repetitive(columns, n_repeats)

    @cached_property
    def _sample_codes(self) -> GroupCodes:
        table = self.request.table
        return GroupCodes(table.take(np.arange(0, table.n_rows, 1 + table.n_rows // _SAMPLED_ROWS)))

    def _is_repetitive(self, columns: Array, n_repeats: int) -> bool:
        """Tell whether enough rows are unchanged or repeated to be worth finding."""
        if len(columns) > max(_FEW_COLUMNS, n_repeats // _CALLS_PER_COLUMN):
            return False
        if self.request.table.is_sparse:
            return True
        codes = self._sample_codes(columns)
        shares = np.bincount(codes) / len(codes)
        n_draws = min(n_repeats, _MOST_COUNTED_REPEATS)
        # A row needs a prediction for each value that is not its own, and is drawn at least once.
        is_drawn = 1 - (1 - shares) ** n_draws
        left = np.sum((1 - shares) * is_drawn) / n_draws
        return bool(left < (_MOST_LEFT_OF_LARGE_TABLE if self._is_large else _MOST_LEFT))

    def _tiles(self, n_groups: int, donors: Array) -> Iterator[tuple[Array, slice, Array]]:
        """Yield the groups, the repeats and the donors of each block."""
        trial_bytes = donors.shape[2] * (_INDEX_BYTES + self.output_bytes)
        n_trials = items_per_chunk(trial_bytes, Share.BLOCK)
        for part, repeats in tiles(n_groups, donors.shape[1], n_trials):
            drawn = donors_of(donors, part)[:, repeats]
            positions = np.arange(part.start, part.stop)
            yield positions, repeats, np.broadcast_to(drawn, (len(positions), *drawn.shape[1:]))

    def _stacked(self, groups: Sequence[Array], rows: Array, donors: Array) -> Iterator[Block]:
        for positions, repeats, drawn in self._tiles(len(groups), donors):
            tiled = np.tile(rows, drawn.shape[1])
            moves = [
                Move(groups[group], tiled, given.ravel())
                for group, given in zip(positions, drawn, strict=True)
            ]
            outputs = {
                method: flat.reshape(drawn.shape + flat.shape[1:])
                for method, flat in self.request.predict(moves).items()
            }
            yield Block(positions, repeats, slice(0, len(rows)), outputs)

    def _distinct(self, groups: Sequence[Array], rows: Array, donors: Array) -> Iterator[Block]:
        """Predict only the rows that changed, and each pair of row and value once."""
        coded_group = -1
        for positions, repeats, drawn in self._tiles(len(groups), donors):
            moves = []
            places = []  # in the block, of the outputs that changed
            answers = []  # for each of them, its place among the predictions
            n_asked = 0
            for k, group in enumerate(positions):
                if group != coded_group:  # a group with many repeats spans several blocks
                    codes = self._codes(groups[group])
                    coded_group = group
                given = codes.take(drawn[k])
                changed = np.flatnonzero(given != codes[rows])
                repeat, row = np.divmod(changed, len(rows))
                pairs = row * len(codes) + given[repeat, row]
                _, first, answer = np.unique(pairs, return_index=True, return_inverse=True)
                moves.append(Move(groups[group], rows[row[first]], drawn[k, repeat, row][first]))
                places.append(changed + k * given.size)
                answers.append(answer + n_asked)
                n_asked += len(first)
            predictions = self.request.predict(moves) if n_asked else self.unshuffled
            answer = np.concatenate(answers)
            outputs = {method: flat[answer] for method, flat in predictions.items()}
            yield Block(positions, repeats, slice(0, len(rows)), outputs, np.concatenate(places))

    @cached_property
    def _noise(self) -> dict[str, float]:
        return {method: noise_of(self.unshuffled[method]) for method in self._most_noise}

    def _remove_batch_noise(
        self, block: Block, groups: Sequence[Array], rows: Array, donors: Array
    ) -> None:
        """Give a group that the model ignores exactly the unshuffled outputs.

        A larger batch may round the outputs differently, which would look like a tiny importance.
        But a tiny change can also be real. So the repeat with the largest change is predicted
        again as "brute" does it, and the change is undone only if that shows none.
        """
        for method, most_noise in self._most_noise.items():
            own = self.unshuffled[method].take(rows, axis=0)
            for k, group in enumerate(block.groups):
                shuffled, places = _outputs_of_group(block, method, k)
                unshuffled = own if places is None else own[places % len(rows)]
                changes = shuffled - unshuffled
                np.abs(changes, out=changes)
                size = changes.max(initial=0)
                if not 0 < size <= most_noise or size > self._noise[method]:
                    continue
                largest = np.unravel_index(changes.argmax(), changes.shape)[0]
                repeat = largest if places is None else places[largest] // len(rows)
                drawn = donors[group % len(donors), block.repeats.start + repeat]
                if self._brute.is_unchanged(method, groups[group], rows, drawn):
                    shuffled[:] = unshuffled


def _outputs_of_group(block: Block, method: str, k: int) -> tuple[Array, Array | None]:
    """Return a view of the outputs of a block's group k.

    If the block holds only what changed, also return their flat positions in repeats × rows.
    """
    outputs = block.outputs[method]
    if block.changed is None:
        return outputs[k], None
    size = block.shape[1] * block.shape[2]
    start, stop = block.changed.searchsorted([k * size, (k + 1) * size])
    return outputs[start:stop], block.changed[start:stop] % size
