"""Cutting a Pipeline after its first steps, so that X has to be transformed only once."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from permimp._data import Move, Table, as_table
from permimp._data.comparing import same_values
from permimp._data.probe import probes
from permimp._models.pipelines.tracing import in_fitted_order, trace
from permimp._models.wrappers import chain, flatten
from permimp._utils.arrays import Array, ranges
from permimp._utils.errors import Declined

# In place of the source of an output that does not have exactly one:
CONSTANT = -1
MIXED = -2


class ColumnMap:
    """From columns of X to the columns of another table that come from them."""

    def __init__(self, sources: Array) -> None:
        self._order = np.argsort(sources, kind="stable")
        self._sorted = sources[self._order]

    def __call__(self, columns: Array) -> Array:
        starts = self._sorted.searchsorted(columns, "left")
        stops = self._sorted.searchsorted(columns, "right")
        return np.sort(self._order[ranges(starts, stops)])


@dataclass(frozen=True)
class PipelineCut:
    """A model in two: first steps whose outputs were traced to the columns of X, and the rest."""

    steps: list[Any]
    rest: Any
    table: Table  # X after the first steps
    sources: Array  # for each of its columns, the column of X that it comes from
    unknown_steps: Sequence[Any] = ()  # steps on one column that are not known to keep rows apart
    feeders: Array = field(default_factory=lambda: np.arange(0))  # of the outputs that are MIXED

    def transform(self, X: Any) -> Any:
        return transform(self.steps, X)

    def outputs_of(self, columns: Array) -> Array:
        """Return the outputs that may change when these columns of X do."""
        if self._count_feeders(columns):
            return self._map(np.append(columns, MIXED))
        return self._map(columns)

    def needs_steps(self, columns: Array) -> bool:
        """Tell whether shuffling these columns gives outputs that are in no row of the table."""
        return 0 < self._count_feeders(columns) < len(self.feeders)

    def _count_feeders(self, columns: Array) -> int:
        return len(self.feeders) and int(np.isin(self.feeders, columns).sum())

    @cached_property
    def _map(self) -> ColumnMap:
        return ColumnMap(self.sources)


def transform(steps: list[Any], X: Any) -> Any:
    """Pass X through the steps, which may write to it."""
    for step in steps:
        X = step.transform(X)
    return X


def cut_pipeline(model: Any, table: Table) -> PipelineCut:
    """Cut after the last step that is known to keep the columns apart.

    The steps may write to ``table``.
    """
    steps = flatten(model)
    sources = np.arange(table.n_columns)
    done: list[Any] = []
    unknown_steps: list[Any] = []
    while len(steps) > 1:
        traced = _trace_step(steps[0], table, sources, unknown_steps)
        if traced is None:
            break
        step = steps.pop(0)
        done.append(step)
        table = as_table(step.transform(table.native))
        sources = np.broadcast_to(traced, table.n_columns)
    return PipelineCut(done, chain(steps), table, sources, unknown_steps)


def _trace_step(step: Any, table: Table, sources: Array, unknown_steps: list[Any]) -> Array | None:
    if not table.is_matrix and table.n_columns > 1:
        return None
    return trace(step, in_fitted_order(step, table, sources), unknown_steps)


def checked_cut(model: Any, table: Table) -> PipelineCut:
    """Cut a model, and check that shuffling before and after its first steps is the same."""
    steps = flatten(model)
    columns = np.arange(table.n_columns)
    if len(steps) == 1 or _trace_step(steps[0], table, columns, unknown_steps=[]) is None:
        return PipelineCut([], chain(steps), table, columns)

    # X and some shuffled rows are transformed together, because each call of a step is costly.
    moves = [move for probe in probes(table) for move in probe.moves]
    rows = np.arange(table.n_rows)
    unmoved = Move(np.arange(0), rows, rows)
    cut = cut_pipeline(model, as_table(table.mix([unmoved, *moves])))

    found = [cut.table.take(np.arange(table.n_rows, cut.table.n_rows))]
    if cut.unknown_steps:  # check that a row's outputs do not depend on the rest of its batch
        found.append(as_table(cut.transform(table.mix(moves))))
    moves_after = [move._replace(columns=cut.outputs_of(move.columns)) for move in moves]
    expected = as_table(cut.table.mix(moves_after))
    if not all(same_values(expected, outputs) for outputs in found):
        raise Declined("one of its steps mixes rows or columns, or adds noise")
    return replace(cut, table=cut.table.head(table.n_rows))
