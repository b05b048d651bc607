"""The one loop: cut the work into tasks, and pass each from the draws to the tallies.

The cuts never depend on the number of workers where they could change a sum's order, so the
numbers are the same to the last bit at any ``n_jobs``.
"""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from permimp._algorithms import Algorithm
from permimp._scoring.metrics.metric import Metric
from permimp._scoring.tallies.all_pairs import ExactTally
from permimp._scoring.tallies.base import Scope, Summary, Tally, WholeTally
from permimp._scoring.tallies.influence import InfluenceTally
from permimp._scoring.tallies.row_losses import RowTally
from permimp._utils.arrays import LINE, Array, slices
from permimp._utils.compiler_state import compiler_problem
from permimp._utils.memory import Share, items_per_chunk
from permimp._utils.workers import Workers, stop_if_cancelled
from permimp.samplers._draws import Draws

_BYTES_PER_ROW = 96  # for y, the outputs, the positions and the sums of one group
_MOST_TASKS = 32
_MOST_PREDICTIONS = 10**9
_WORTH_COMPILING = 1e7  # predictions


@dataclass(frozen=True)
class Job:
    """How much each metric falls when each group takes its values from the donors.

    Without ``draws``, every row meets every donor. ``rows`` are those that the metrics are bound
    to, if not all. ``tally`` replaces the usual way of reducing the outputs.
    """

    algorithm: Algorithm
    metrics: Sequence[Metric]
    groups: Sequence[Array]
    draws: Draws | None
    rows: Array | None = None
    intervals: bool = False
    per_row: bool = False
    tally: type[Tally] | None = None

    def run(self, workers: Workers, cure: str = "") -> list[Summary]:
        """Return one summary per metric. ``cure`` ends the error about too many pairs."""
        if self.draws is None or self.draws.is_all_pairs:
            self._check_pairs(cure)
        most_repeats = self._per_chunk(4 * self._n_rows, Share.DONORS)
        job = replace(self, draws=self.draws and self.draws.kept(most_repeats))
        chunks, spans = job._plan(workers)
        tasks = [*product(chunks, spans)]
        with closing(workers.map(job._work, tasks, threads=self.algorithm.in_threads)) as done:
            found = [next(done) if len(spans) == 1 else job._merge(c, spans, done) for c in chunks]
            next(done, None)  # lets joblib and the progress bar finish
        return [Summary.stack(list(parts)) for parts in zip(*found, strict=True)]

    def _per_chunk(self, item_bytes: float, share: int, copies: int = 1) -> int:
        """Add copies of X to the budget, or ever taller tables would get ever more tasks.

        The two copies of a narrow table do not even cover what is held for each row in any case.
        """
        table = self.algorithm.request.table
        spare = min(copies * table.n_bytes, 2 * table.n_bytes - _BYTES_PER_ROW * self._n_rows)
        return items_per_chunk(item_bytes, share, spare)

    @property
    def _n_rows(self) -> int:
        return self.algorithm.request.table.n_rows if self.rows is None else len(self.rows)

    @property
    def _n_repeats(self) -> int:
        return self._n_rows if self.draws is None else self.draws.n_repeats

    @property
    def _n_predictions(self) -> int:
        return self._n_rows * len(self.groups) * self._n_repeats

    @property
    def _compiled(self) -> bool:
        large = self._n_predictions > _WORTH_COMPILING
        return self.algorithm.compiled or (large and compiler_problem() is None)

    @property
    def _tally_types(self) -> list[type[Tally]]:
        return [self.tally or self._tally_type(metric) for metric in self.metrics]

    def _tally_type(self, metric: Metric) -> type[Tally]:
        if metric.by_row is not None:
            return ExactTally if self.draws is None else RowTally
        return InfluenceTally if self.intervals and metric.has_influence else WholeTally

    @property
    def _by_terms(self) -> bool:
        """Tell whether the tallies can skip the outputs, and work on an additive model's terms."""
        additive = self.algorithm.additive
        tallies = zip(self._tally_types, self.metrics, strict=True)
        if additive is None or not all(t.takes_terms(metric, additive) for t, metric in tallies):
            return False
        if self.draws is None:
            return additive.plain or self._n_predictions > _WORTH_COMPILING
        plain = self.draws.shared and self.draws.units(0) is None and not self.per_row
        # Compiled code holds two cache lines for each row, and a linear model needs no copy of X.
        has_room = self._n_rows <= self._per_chunk(2 * 8 * LINE, Share.DONORS, copies=2)
        return plain and has_room and self.rows is None and self._compiled

    @property
    def _held_bytes(self) -> int:
        """What a task holds for one group and one repeat."""
        whole = any(tally.needs_all_rows for tally in self._tally_types)
        own_donors = self.draws is not None and not self.draws.shared
        return self._n_rows * (self.algorithm.output_bytes * whole + 8 * own_donors)

    @property
    def _repeats_at_once(self) -> int:
        return min(
            self._n_repeats, self._per_chunk(max(self._held_bytes, 4 * self._n_rows), Share.DONORS)
        )

    def _plan(self, workers: Workers) -> tuple[list[range], list[slice]]:
        """Return the chunks of groups and the spans of rows. Each pair of them is a task."""
        n_rows, n_groups = self._n_rows, len(self.groups)
        whole = any(tally.needs_all_rows for tally in self._tally_types)
        n_spans, n_chunks = 1, min(_MOST_TASKS, self._n_predictions // self.algorithm.grain)
        if self.algorithm.by_rows:
            # Each chunk walks the rows again. Each span has sums for all donors, and would have
            # to draw all of them again unless they are listed.
            if not whole and (self.draws is None or self.draws.listed is not None):
                n_spans = 2 ** int(math.log2(min(max(n_rows // 512, 1), 8)))
            if self.algorithm.rounds_by_batch:
                n_chunks = min(n_chunks, math.ceil(8 / n_spans))
            else:
                n_chunks = 1 if workers.count == 1 else math.ceil(2 * workers.count / n_spans)
        by_row = 8 * n_rows * (1 + self.per_row) * len(self.metrics)
        room = self._per_chunk(
            max(by_row * 1.5, self._held_bytes * self._repeats_at_once), Share.TASK
        )
        size = math.ceil(n_groups / max(n_chunks, math.ceil(n_groups / room)))
        if self._by_terms:  # compiled code takes so many groups at once
            size = min(LINE * math.ceil(size / LINE), room)
        chunks = slices(n_groups, size)
        spans = slices(n_rows, math.ceil(n_rows / n_spans))
        return [range(chunk.start, chunk.stop) for chunk in chunks], list(spans)

    def _check_pairs(self, cure: str) -> None:
        if self.algorithm.mismatch == "mixing":
            raise ValueError(
                "All pairs of row and donor have no meaning for this model, since its output for "
                f"a row depends on the other rows. {cure}"
            )
        count = self._n_predictions
        if self.draws is None and count > _MOST_PREDICTIONS:
            if self.algorithm.cheap_pairs or self._by_terms:
                return
            donor_codes = (
                int(self.algorithm.donor_codes(group).max()) + 1 for group in self.groups
            )
            count = self._n_rows * sum(donor_codes)
        if count > _MOST_PREDICTIONS:
            raise ValueError(
                f"All pairs of row and donor would take {count:,} predictions, and the limit is "
                f"{_MOST_PREDICTIONS:,}. {cure}"
            )

    def _tallies(self, chunk: range, span: slice) -> list[Tally]:
        paired = self.draws is None and not self._by_terms
        donor_codes = (
            [self.algorithm.donor_codes(self.groups[group]) for group in chunk] if paired else []
        )
        scope = Scope(
            chunk, span, self.draws, donor_codes, self.intervals, self.per_row, self._compiled
        )
        return [t(metric, scope) for t, metric in zip(self._tally_types, self.metrics, strict=True)]

    def _work(self, task: tuple[range, slice]) -> list[Any]:
        """Return each metric's summary, or its running totals if the task has only some rows."""
        chunk, span = task
        algorithm, groups = self.algorithm, [self.groups[group] for group in chunk]
        rows = np.arange(span.start, span.stop) if self.rows is None else self.rows[span]
        tallies = self._tallies(chunk, span)
        terms = algorithm.terms(groups) if self._by_terms else None
        rounds = self.draws.chunks(chunk, self._repeats_at_once) if self.draws else [(None, None)]
        for repeats, donors in rounds:
            stop_if_cancelled()
            if repeats is None or donors is None:
                blocks = algorithm.pairs(groups, rows, tallies[0].scope.donor_codes)
            else:
                blocks = algorithm.blocks(groups, rows, donors[..., span])
                for tally in tallies:
                    tally.start(repeats, donors[..., span])
            if terms is not None and algorithm.additive is not None:
                for tally in tallies:
                    tally.add_terms(terms, algorithm.additive)
                continue
            for block in blocks:
                stop_if_cancelled()
                for tally in tallies:
                    tally.add(block)
                del block  # to make room for the next
        return [tally.finish() if len(rows) == self._n_rows else tally.totals for tally in tallies]

    def _merge(self, chunk: range, spans: list[slice], done: Any) -> list[Summary]:
        tallies = self._tallies(chunk, slice(0, 0))
        for _ in spans:
            for tally, totals in zip(tallies, next(done), strict=True):
                tally.merge(totals)
        return [tally.finish() for tally in tallies]
