"""Finding by experiment which input columns each output of some unknown steps comes from.

Say the steps turn the columns a, b and c into log(a), c and a / b.

1. Trace. Each column gets a code, such as a = 011, b = 101 and c = 110. For each bit, the columns
   that have it take their values from other rows. Then log(a) is the other row's value for the last
   two bits, and its own for the first. So it spells 011, the code of a. The ratio spells no code.
2. Confirm. A rule such as "if a and c are both extreme" may show in none of those rows. So each
   source is checked on made-up rows, in which rare values meet.
3. An output without a source is mixed. The columns that feed it, a and b, are found by changing a
   row one column at a time. They are all known once no change in the others moves a mixed output.

A column that feeds a mixed output still needs the steps for each shuffle. So the experiments stop
as soon as they have found too many of those, and all outputs then count as mixed.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from permimp._data import Move, Table, as_table
from permimp._data.comparing import Comparer
from permimp._data.probe import another_batch, draw_origins, rows_from, without_index
from permimp._models.pipelines.cut import (
    CONSTANT,
    MIXED,
    ColumnMap,
    PipelineCut,
    rows_at_once,
    transform,
)
from permimp._utils.arrays import Array, slices
from permimp._utils.errors import Declined
from permimp._utils.memory import Share
from permimp._utils.workers import stop_if_cancelled

_SPARE_BITS = 3  # so that a mixed output seldom spells a code by chance
_MOST_COLUMNS = 2**13  # so that a batch fits in memory; made-up rows are dense, even if X is not
_MOST_ODD_ROWS = 4096
_LEAST_BATCH = 512  # rows
_ODD_PER_SORTED_ROW = 4
_MOST_SUSPECTS = 64  # rows, for each bit
_FIRST_WALKS = 4
_MOST_STRIDES = 255  # in a walk from one row to another; wider tables change several columns in one
_MOST_WALKS = 32
_MOST_ROUNDS = 8  # of the search for the columns that feed mixed outputs
_N_ORDERS = 3  # in which the other columns are shuffled, in each of those rounds
_MOST_FEEDERS = 3 / 4  # of the columns, if over half of the outputs are mixed

_ROWS_MIXED = "they mix rows, or add noise"


class _Pairs(NamedTuple):
    """The origins of pairs of made-up rows, each as columns × pairs."""

    first: Array
    second: Array


def rows_to_trace(table: Table) -> int:
    """Return about how many rows the experiments transform, if no output is mixed."""
    return (1 + _count_bits(table.n_columns)) * table.n_rows + _MOST_ODD_ROWS


class _TooManyFeeders(Exception):
    """The columns that are left could not repay the other experiments."""


def trace_by_experiment(
    steps: list[Any], rest: Any, table: Table, most_feeders: float = 1.0
) -> PipelineCut:
    """Cut a model after these steps. ``most_feeders`` is the share of the columns at which to stop.

    Decline if the steps mix rows, or if most of their outputs are mixed.
    """
    if table.n_columns > _MOST_COLUMNS:
        raise Declined("X has too many columns")
    try:
        with np.errstate(all="ignore"):  # a made-up row may cause a division by zero
            experiments = _Experiments(steps, table, most_feeders)
            sources, feeders = experiments.run()
    except Declined:
        raise
    except Exception as error:
        raise Declined(f"an experiment met {type(error).__name__}: {error}") from error
    return PipelineCut(steps, rest, experiments.transformed, sources, feeders=feeders)


def _count_bits(n_columns: int) -> int:
    return math.ceil(math.log2(n_columns)) + _SPARE_BITS


class _Experiments:
    """Here, the outputs are the columns of a ``Comparer``, which joins those that are empty."""

    def __init__(self, steps: list[Any], table: Table, most_feeders: float) -> None:
        self._most_feeders = most_feeders
        self._steps = steps
        self._table = table
        self._rng = np.random.RandomState(0)
        self.transformed = as_table(transform(steps, table.rows()))
        if not self.transformed.is_matrix or self.transformed.n_rows != table.n_rows:
            raise Declined("their output is not a table with one row for each row of X")
        if self.transformed.row_bytes > 8 * _MOST_COLUMNS:
            raise Declined("their output has too many columns")
        self._comparer = Comparer(self.transformed)
        self._own = self._comparer.reference
        row_bytes = max(table.row_bytes, 8 * table.n_columns) + self.transformed.row_bytes
        self._batch_rows = max(_LEAST_BATCH, rows_at_once(table, row_bytes, Share.BLOCK))
        self._n_strides = min(table.n_columns, _MOST_STRIDES)
        self._most_walks = min(_MOST_WALKS, self._batch_rows // (self._n_strides + 1))

    def run(self) -> tuple[Array, Array]:
        """Return the source of each output, and the columns that feed the mixed outputs."""
        try:
            self._take_first_look()
            sources, suspects = self._trace()
        except _TooManyFeeders:
            count = min(self._table.n_rows // 2, self._batch_rows)
            self._check_batch(another_batch(self._table, count))
            return np.full(self.transformed.n_columns, MIXED), np.arange(self._table.n_columns)

        n_odd = min(_MOST_ODD_ROWS, self._batch_rows)
        origins = draw_origins(self._table, n_odd // _ODD_PER_SORTED_ROW, n_odd, self._rng)
        origins = np.hstack([origins, suspects])
        outputs = self._outputs(rows_from(self._table, origins))
        sources[self._contradicted(sources, origins, outputs)] = MIXED

        mixed = sources == MIXED
        if not mixed.any():
            return sources[self._comparer.places], np.arange(0)
        # A batch of odd rows shows a step that fills or clips by the batch's own values.
        self._check_batch(self._rng.choice(origins.ravel(), _LEAST_BATCH))
        return sources[self._comparer.places], self._find_feeders(mixed, origins, outputs)

    def _outputs(self, X: Any) -> Any:
        """Transform made-up rows, and return the outputs as numbers."""
        stop_if_cancelled()
        n_rows = X.shape[0]
        transformed = as_table(transform(self._steps, without_index(X)))
        if transformed.n_rows != n_rows:
            raise Declined(_ROWS_MIXED)
        return self._comparer.numbers(transformed)

    def _check_batch(self, rows: Array) -> None:
        self._check_own_outputs(rows, self._outputs(self._table.rows(rows)))

    def _check_own_outputs(self, rows: Array, outputs: Any) -> None:
        """Decline unless real rows gave the same outputs as they do in the whole table."""
        if self._comparer.differing_columns(outputs, self._own[rows]).any():
            raise Declined(_ROWS_MIXED)

    def _check_enough_is_apart(self, mixed: Array, feeds: Array) -> None:
        if mixed.mean() > 1 / 2 and feeds.mean() > _MOST_FEEDERS:
            raise Declined("they mix most of the columns")

    def _check_tracing_pays(self, mixed: Array, feeds: Array) -> None:
        self._check_enough_is_apart(mixed, feeds)
        if feeds.mean() >= self._most_feeders:
            raise _TooManyFeeders

    def _take_first_look(self) -> None:
        """Stop after one small batch if the steps mix rows, or mix nearly everything."""
        n_walks = min(_FIRST_WALKS, self._most_walks)
        rows = self._rng.randint(self._table.n_rows, size=n_walks + 1)
        origins = self._real_origins(rows)
        outputs, strides = self._walk(_Pairs(origins[:, :-1], origins[:, 1:]))
        self._check_own_outputs(rows[:-1], outputs[:: self._n_strides + 1])

        stride, output = strides
        changes = np.unique(np.column_stack([stride, output]), axis=0)
        mixed = np.bincount(changes[:, 1], minlength=self._comparer.width) > 1
        self._check_tracing_pays(mixed, self._columns_in(stride[mixed[output]]))

    def _trace(self) -> tuple[Array, Array]:
        """Return the source that each output spells, or else ``CONSTANT`` or ``MIXED``.

        Also return the origins of rows that showed outputs to be mixed. No other row may show it.
        """
        table = self._table
        n_bits = _count_bits(table.n_columns)
        codes = self._rng.permutation(2**n_bits)[: table.n_columns]
        groups = [np.flatnonzero(codes >> bit & 1) for bit in range(n_bits)]
        orders = [self._draw_order() for _ in groups]

        # For each bit and output: a row in which the output is not the row's own, and one in
        # which it is not the donor's. Where there is no such row, it is -1.
        examples = np.full((2, n_bits, self._comparer.width), -1, dtype=np.int32)
        self._find_examples(groups[:1], orders[:1], examples[:, :1])
        self._take_second_look(examples[:, 0], orders[0])
        self._find_examples(groups[1:], orders[1:], examples[:, 1:])
        not_own, not_donors = examples >= 0

        column_of_code = np.full(2**n_bits, MIXED)
        column_of_code[codes] = np.arange(table.n_columns)
        sources = column_of_code[2 ** np.arange(n_bits) @ not_own]
        sources[(not_own & not_donors).any(axis=0)] = MIXED
        sources[~(not_own | not_donors).any(axis=0)] = CONSTANT

        suspects = []
        for bit, (columns, order) in enumerate(zip(groups, orders, strict=True)):
            rows = np.setdiff1d(examples[:, bit, sources == MIXED], [-1])[:_MOST_SUSPECTS]
            suspects.append(self._real_origins(rows))
            suspects[-1][columns] = order[rows]
        return sources, np.hstack(suspects)

    def _find_examples(self, groups: list[Array], orders: list[Array], examples: Array) -> None:
        for bit, move, outputs in self._shuffle(groups, orders):
            span = slice(move.rows[0], move.rows[-1] + 1)
            for found, rows in zip(examples[:, bit], (span, move.donors), strict=True):
                differing = self._comparer.differing_rows(outputs, self._own[rows])
                found[differing >= 0] = move.rows[differing[differing >= 0]]

    def _take_second_look(self, examples: Array, donors: Array) -> None:
        """Stop after one shuffle if nearly all columns mix in a few rows, as hashed ones do."""
        mixed = (examples >= 0).all(axis=0)
        rows = self._rng.permutation(np.unique(examples[:, mixed]))[: self._most_walks]
        if len(rows):
            pairs = _Pairs(self._real_origins(rows), self._real_origins(donors[rows]))
            stride, output = self._walk(pairs)[1]
            self._check_tracing_pays(mixed, self._columns_in(stride[mixed[output]]))

    def _draw_order(self) -> Array:
        """Draw donors that form one ring, so that only a constant output stays as it is."""
        ring = self._rng.permutation(self._table.n_rows)
        donors = np.empty_like(ring, dtype=np.int32)
        donors[ring] = np.roll(ring, 1)
        return donors

    def _shuffle(self, groups: list[Array], orders: list[Array]) -> Iterator[tuple[int, Move, Any]]:
        """Shuffle each group in its order. Yield its position, some rows and their outputs."""
        n_rows = self._table.n_rows
        for span in slices(n_rows, self._batch_rows // len(groups)):
            rows = np.arange(span.start, span.stop)
            moves = [Move(g, rows, order[span]) for g, order in zip(groups, orders, strict=True)]
            outputs = self._outputs(self._table.mix(moves))
            for k, move in enumerate(moves):
                yield k, move, outputs[k * len(rows) : (k + 1) * len(rows)]

    def _contradicted(self, sources: Array, origins: Array, outputs: Any) -> Array:
        """Mark the outputs of made-up rows that are not what their source gives in its own row."""
        sources = sources.clip(0)  # for a constant output, any row will do
        outputs_of = ColumnMap(sources)
        used = np.unique(sources)
        groups = [outputs_of(column) for column in used[:, None]]
        expected = as_table(self._own).scramble(groups, origins[used])
        return self._comparer.differing_columns(outputs, expected)

    def _find_feeders(self, mixed: Array, origins: Array, outputs: Any) -> Array:
        """Return the columns that feed the mixed outputs, given the outputs of made-up rows."""
        feeds = np.zeros(self._table.n_columns, dtype=bool)
        # At first no feeder is known, so any two rows with different outputs are a lead.
        later = np.roll(np.arange(origins.shape[1]), 1)
        leads = self._leads(mixed, outputs, outputs[later])
        pairs = _Pairs(origins[:, leads], origins[:, later[leads]])
        for _ in range(_MOST_ROUNDS):
            if pairs.first.size:
                stride, output = self._walk(pairs)[1]
                found = self._columns_in(stride[mixed[output]])
                if not (found & ~feeds).any():  # the same rows gave other outputs this time
                    raise Declined(_ROWS_MIXED)
                feeds |= found
            self._check_enough_is_apart(mixed, feeds)
            if feeds.all():
                return np.flatnonzero(feeds)
            pairs = self._change_the_others(mixed, feeds, origins, outputs)
            if not pairs.first.size and feeds.any():
                return np.flatnonzero(feeds)
        raise Declined("the columns that feed their mixed outputs could not be found")

    def _change_the_others(
        self, mixed: Array, feeds: Array, origins: Array, outputs: Any
    ) -> _Pairs:
        """Return pairs of rows that agree in the known feeders, and yet differ in mixed outputs."""
        others = np.flatnonzero(~feeds)
        changed = origins.copy()
        changed[others] = origins[others][:, self._rng.permutation(origins.shape[1])]
        leads = self._leads(mixed, outputs, self._outputs(rows_from(self._table, changed)))
        if len(leads):
            return _Pairs(origins[:, leads], changed[:, leads])

        orders = [self._draw_order() for _ in range(_N_ORDERS)]
        for _, move, shuffled in self._shuffle([others] * _N_ORDERS, orders):
            leads = self._leads(mixed, shuffled, self._own[move.rows])
            if len(leads):
                break
        real = self._real_origins(move.rows[leads])
        return _Pairs(real, np.where(feeds[:, None], real, move.donors[leads]))

    def _leads(self, mixed: Array, first: Any, second: Any) -> Array:
        """Pick some rows in which mixed outputs differ, if possible one for each output."""
        marks = self._comparer.differences(first, second)[:, np.flatnonzero(mixed)]
        rows, outputs = marks.nonzero()
        one_for_each = np.unique(rows[np.unique(outputs, return_index=True)[1]])
        others = self._rng.permutation(np.setdiff1d(rows, one_for_each))
        return np.concatenate([one_for_each, others])[: self._most_walks]

    def _walk(self, pairs: _Pairs) -> tuple[Any, tuple[Array, Array]]:
        """Turn the first row of each pair into the second, a column at each stride.

        Return the outputs along the way. Also return the stride and the output of each change.
        """
        n_rows = self._n_strides + 1
        arrived = self._stride_of_columns[:, None, None] < np.arange(n_rows)
        origins = np.where(arrived, pairs.second[:, :, None], pairs.first[:, :, None])
        outputs = self._outputs(rows_from(self._table, origins.reshape(len(origins), -1)))
        row, output = self._comparer.differences(outputs[:-1], outputs[1:]).nonzero()
        stride = row % n_rows
        within_a_walk = stride < self._n_strides
        return outputs, (stride[within_a_walk], output[within_a_walk])

    @property
    def _stride_of_columns(self) -> Array:
        n_columns = self._table.n_columns
        return np.arange(n_columns) * self._n_strides // n_columns

    def _columns_in(self, strides: Array) -> Array:
        """Mark the columns that change in these strides."""
        return np.isin(self._stride_of_columns, strides)

    def _real_origins(self, rows: Array) -> Array:
        return np.tile(rows, (self._table.n_columns, 1))
