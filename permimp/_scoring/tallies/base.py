"""Reducing blocks of outputs to running sums, without keeping the outputs.

A task makes one tally per metric. It calls ``start`` for each run of repeats and ``add`` for
each block. Tallies of the same groups on other rows are merged, and then finished.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from permimp._algorithms.base import Additive, Block
from permimp._inference.standard_errors import Evidence, SamplingVariance
from permimp._scoring.metrics.metric import Metric
from permimp._utils.arrays import Array, slices
from permimp.samplers._draws import Draws

_AT_ONCE = 2**15  # outputs that are scored together, so that the work stays in the cache


@dataclass(frozen=True, kw_only=True)
class Scope:
    """What one task covers, and what it keeps."""

    groups: range
    span: slice  # of the measured rows
    draws: Draws
    donor_codes: list[Array]  # for ``EveryDonor``: in each group, equal donors share a code
    evidence: Evidence | None  # if standard errors are wanted
    per_row: bool
    compiled: bool  # the job is large enough to use compiled code


class Tally:
    """Running sums over blocks. The ``subject`` is a metric, or the outputs themselves."""

    needs_all_rows = False

    def __init__(self, subject: Any, scope: Scope) -> None:
        self.scope = scope
        self.n_repeats = scope.draws.n_repeats
        self.totals: dict[str, Array] = {}

    def start(self, repeats: slice, donors: Array) -> None:
        self.repeats = repeats
        self.donors = donors

    def add(self, block: Block) -> None:
        raise NotImplementedError

    @classmethod
    def takes_terms(cls, subject: Any, additive: Additive) -> bool:
        """Tell whether ``add_terms`` can stand in for all the blocks."""
        return False

    def add_terms(self, terms: Array, additive: Additive) -> None:
        """Take what each group adds to an additive model's output, as groups × rows."""
        raise NotImplementedError

    def merge(self, totals: dict[str, Array]) -> None:
        for name, total in totals.items():
            self.totals[name] += total

    def finish(self) -> Any:
        """Return the outcome for this task's groups."""
        raise NotImplementedError

    @classmethod
    def join(cls, outcomes: list[Any]) -> Any:
        """Join the outcomes of successive runs of groups."""
        return np.concatenate(outcomes)


class TallySpec(NamedTuple):
    """Which tally each task should make, and of what."""

    tally: type[Tally]
    subject: Any


@dataclass(frozen=True)
class Summary:
    """The outcome of a tally of scores."""

    drops: Array  # groups × repeats
    sampling: SamplingVariance | None = None
    rises: Array | None = None  # groups × rows


class ScoreTally(Tally):
    """Sums the drops in one metric."""

    def __init__(self, metric: Metric, scope: Scope) -> None:
        super().__init__(metric, scope)
        self.metric = metric
        self.totals["drops"] = np.zeros((len(scope.groups), self.n_repeats))

    @classmethod
    def takes_terms(cls, metric: Metric, additive: Additive) -> bool:
        return additive.plain and metric.by_row is not None and metric.by_row.square is not None

    def finish(self) -> Summary:
        return Summary(self.totals["drops"])

    @classmethod
    def join(cls, outcomes: list[Summary]) -> Summary:
        variances = [part.sampling for part in outcomes if part.sampling is not None]
        rises = [part.rises for part in outcomes if part.rises is not None]
        return Summary(
            np.concatenate([part.drops for part in outcomes]),
            SamplingVariance.stack(variances) if variances else None,
            np.concatenate(rises) if rises else None,
        )


class WholeTally(ScoreTally):
    """For a metric that needs all the rows of a trial at once."""

    needs_all_rows = True

    def start(self, repeats: slice, donors: Array) -> None:
        super().start(repeats, donors)
        self.n_rows = donors.shape[2]
        # If a block has only some of the rows, its outputs wait here for the others.
        self.waiting: Array | None = None
        self.n_waiting = np.zeros((len(self.scope.groups), donors.shape[1]), dtype=int)

    def add(self, block: Block) -> None:
        outputs = block.dense(self.metric.method, self.metric.outputs)
        if block.shape[2] == self.n_rows:
            for group, trials in zip(block.groups, outputs, strict=True):
                self._add_trials(group, block.repeats, trials)
            return

        if self.waiting is None:
            self.waiting = np.empty(self.n_waiting.shape + self.metric.outputs.shape, outputs.dtype)
        wider = np.result_type(self.waiting, outputs)  # such as for a longer label
        self.waiting = self.waiting.astype(wider, copy=False)
        self.waiting[block.groups, block.repeats, block.rows] = outputs
        self.n_waiting[block.groups, block.repeats] += block.shape[2]
        if (self.n_waiting[block.groups, block.repeats] >= self.n_rows).all():
            for group in block.groups:
                self._add_trials(group, block.repeats, self.waiting[group, block.repeats])

    def _add_trials(self, group: int, repeats: slice, trials: Array) -> None:
        """Score the trials whose outputs changed. The others keep a drop of exactly 0."""
        metric = self.metric
        donors = self.donors[0, repeats]
        drops = self.totals["drops"][group, self.repeats][repeats]
        changed = np.flatnonzero((trials != metric.outputs).reshape(len(trials), -1).any(axis=1))
        for part in slices(len(changed), max(1, _AT_ONCE // metric.outputs.size)):
            chosen = part if len(changed) == len(trials) else changed[part]  # a slice is no copy
            drops[chosen] = metric.baseline - self._score(group, trials[chosen], donors[chosen])

    def _score(self, group: int, trials: Array, donors: Array) -> Array:
        return self.metric.scores(self.metric.prepare(trials))
