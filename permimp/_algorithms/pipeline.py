"""Pipelines: the first steps transform X once, and the last model gets its own algorithm.

A step may mix columns. Say it adds the ratio a / b to the columns a, b and c. A shuffle of c only
moves values of the transformed table, and so does a shuffle of a and b together. But a shuffle of a
alone gives ratios that no row has. So for that group, the shuffled rows go through the real steps.
The results become extra donors, from which the last model's algorithm takes a and a / b.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from typing import Any, Self

import numpy as np

from permimp._algorithms.base import (
    Algorithm,
    Block,
    OutputRequest,
    Unknown,
    donors_of,
    route,
    tiles,
)
from permimp._algorithms.linear.readers import is_linear
from permimp._data import Move, Table, as_table
from permimp._data.comparing import changed_columns, same_values
from permimp._data.probe import without_index
from permimp._models.composites import cut_forwarder
from permimp._models.model import Model
from permimp._models.pipelines.cut import (
    CONSTANT,
    PipelineCut,
    checked_cut,
    count_steps_to_trace,
    rows_at_once,
)
from permimp._models.pipelines.experiments import rows_to_trace, trace_by_experiment
from permimp._models.wrappers import chain, flatten, is_pipeline, unwrap
from permimp._utils.arrays import LANES, Array, slices
from permimp._utils.errors import Declined
from permimp._utils.memory import Share

# The job must have this many predictions for each row that the experiments would transform.
_WORTH_TRACING = 3
# And so many times more if the whole model may be cheap, since comparing the outputs then counts.
_IF_CHEAP = 2.3

Choose = Callable[[OutputRequest], Algorithm]


def pipeline_algorithm(
    request: OutputRequest, choose: Choose, *, at_any_size: bool = False
) -> Algorithm:
    """Return the algorithm for a Pipeline. ``choose`` picks one for the steps that are left.

    Known first steps are cut off without experiments. If an unknown step comes next, the rest of
    the Pipeline comes here again, and is then traced by experiment.
    """
    model = request.model.core
    if not is_pipeline(model):
        raise Unknown("the model is not a Pipeline")
    request.check_outputs_suffice()
    cut = checked_cut(model, request.table, request.brief_probes)
    if cut.steps or not is_pipeline(cut.rest):
        return Piped(request, cut, choose)
    return _traced_by_experiment(request, choose, at_any_size or request.insisted)


def _traced_by_experiment(request: OutputRequest, choose: Choose, at_any_size: bool) -> Algorithm:
    steps = flatten(request.model.core)
    problem = f"its first step, {type(steps[0]).__name__}, may mix columns"
    n_traced = count_steps_to_trace(steps[:-1])
    if not n_traced:
        raise Declined(problem)
    is_cheap = request.table.is_numeric and _is_cheap(steps[-1])
    factor = _WORTH_TRACING * (_IF_CHEAP if is_cheap else 1)
    least = 0 if at_any_size else factor * rows_to_trace(request.table)
    if request.n_predictions < least:
        raise Unknown(f"{problem}, and the job is too small to repay tracing it")

    traced = steps[:n_traced]
    names = ", ".join(type(step).__name__ for step in traced)
    # Tracing spares the steps only for the columns that feed no mixed output.
    most_feeders = 1 - least / request.n_predictions / 2
    try:
        cut = trace_by_experiment(traced, chain(steps[n_traced:]), request.table, most_feeders)
    except Declined as reason:
        raise Declined(f"its first steps ({names}) cannot be traced: {reason}") from reason
    if len(cut.feeders) == request.table.n_columns and _is_cheap(cut.rest) and not at_any_size:
        raise Unknown(f"its first steps ({names}) mix most of the columns")
    return (PartlyMixed if len(cut.feeders) else Piped)(request, cut, choose)


def _is_cheap(model: Any) -> bool:
    """Tell whether a model predicts a row in less time than it takes to make it an extra donor."""
    last = unwrap(flatten(model)[-1])
    return is_linear(last) or hasattr(last, "tree_")


def selector(request: OutputRequest, choose: Choose) -> Algorithm:
    """Return the algorithm for a selector that predicts with a model of its own."""
    request.check_outputs_suffice()
    algorithm = Piped(request, cut_forwarder(request.model.core, request.table), choose)
    algorithm.name = f"composite({algorithm.inner.name})"
    return algorithm


def donor_bytes(algorithm: Algorithm) -> float:
    """Return what one extra donor takes, in all the forms that wrappers give it on its way in."""
    return getattr(algorithm, "donor_bytes", algorithm.request.table.row_bytes)


class Piped(Algorithm):
    """Hands the transformed X to the algorithm that ``choose`` picks for the rest of the model."""

    def __init__(self, request: OutputRequest, cut: PipelineCut, choose: Choose) -> None:
        super().__init__(request)
        inner = choose(replace(request, model=Model(cut.rest), table=cut.table))
        if inner.mismatch:
            raise Declined("its later steps mix rows, or add noise")
        self._cut = cut
        self.inner = inner
        self.name = "pipeline+" + inner.name.removeprefix("pipeline+")
        self.notes = inner.notes
        self.unshuffled = inner.unshuffled
        self.hints = inner.hints

    @property
    def donor_bytes(self) -> float:
        return self.request.table.row_bytes + donor_bytes(self.inner)

    def _mapped(self, groups: Sequence[Array]) -> list[Array]:
        return [self._cut.outputs_of(columns) for columns in groups]

    def blocks(self, groups: Sequence[Array], rows: Array, donors: Array) -> Iterator[Block]:
        return self.inner.blocks(self._mapped(groups), rows, donors)

    def with_extra_donors(self, rows: Array, extra: Table) -> Self:
        transformed = as_table(self._cut.transform(extra.rows()))
        self._check_constants(transformed)
        extended = copy(self)
        # Only the inner algorithm reads the extra rows, and joining frames is slow.
        extended.request = replace(self.request, table=self.request.table.take(rows))
        extended.inner = self.inner.with_extra_donors(rows, transformed)
        extended.unshuffled = extended.inner.unshuffled
        return extended

    def _check_constants(self, transformed: Table) -> None:
        """An output that is constant in X has no known source, so new rows must not change it."""
        constants = np.flatnonzero(self._cut.sources == CONSTANT)
        if not len(constants):
            return
        first_row = as_table(self._cut.table.head(1).select(constants))
        expected = first_row.take(np.zeros(transformed.n_rows, dtype=int))
        if not same_values(expected, as_table(transformed.select(constants))):
            raise Declined("the extra donors change an output whose source is not known")

    def donor_codes(self, columns: Array) -> Array:
        return self.inner.donor_codes(self._cut.outputs_of(columns))

    def pairs(
        self, groups: Sequence[Array], rows: Array, donor_codes: list[Array]
    ) -> Iterator[Block]:
        return self.inner.pairs(self._mapped(groups), rows, donor_codes)

    def exact_shapley(
        self, method: str, groups: Sequence[Array], coalitions: list[list[int]]
    ) -> Callable[..., Array] | None:
        return self.inner.exact_shapley(method, self._mapped(groups), coalitions)

    def terms(self, groups: Sequence[Array]) -> Array:
        return self.inner.terms(self._mapped(groups))


class PartlyMixed(Piped):
    """Passes the shuffled rows through the real steps, for the groups that feed mixed outputs."""

    def __init__(self, request: OutputRequest, cut: PipelineCut, choose: Choose) -> None:
        super().__init__(request, cut, choose)
        self.hints = replace(self.hints, rounds_by_batch=True, cheap_pairs=False, additive=None)
        self._takes_extra_donors = not (self.inner.calls_the_model or _is_cheap(cut.rest))

    def with_extra_donors(self, rows: Array, extra: Table) -> Self:
        extended = super().with_extra_donors(rows, extra)
        extended.request = replace(self.request, table=extended.request.table.append(extra))
        return extended

    def blocks(self, groups: Sequence[Array], rows: Array, donors: Array) -> Iterator[Block]:
        needs_steps = [self._cut.needs_steps(columns) for columns in groups]
        return route(needs_steps, self._through_steps, super().blocks, groups, rows, donors)

    def _through_steps(
        self, groups: Sequence[Array], rows: Array, donors: Array
    ) -> Iterator[Block]:
        """Cut the work into batches. Trees take many repeats at once, so rows are cut first."""
        n_repeats = donors.shape[1]
        batch_rows = rows_at_once(self.request.table, self.donor_bytes, Share.BUFFER)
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
        if self._takes_extra_donors:
            with suppress(Declined):
                return self._from_extra_donors(moves, rows, shape)
        return iter([self._ask_model(moves, shape)])

    def _from_extra_donors(
        self, moves: list[Move], rows: Array, shape: tuple[int, int, int]
    ) -> Iterator[Block]:
        shuffled = without_index(self.request.table.mix(moves))
        with self.request.lock:
            extra = as_table(self._cut.transform(shuffled))
            inner = self.inner.with_extra_donors(rows, extra)
        if self._cut.is_all_mixed:
            outputs = changed_columns(self.inner.request.table.take(rows), extra, len(moves))
        else:
            outputs = self._mapped([move.columns for move in moves])
        extra_donors = len(rows) + np.arange(extra.n_rows).reshape(shape)
        return inner.blocks(outputs, np.arange(len(rows)), extra_donors)

    def _ask_model(self, moves: list[Move], shape: tuple[int, int, int]) -> Block:
        with self.request.lock:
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
