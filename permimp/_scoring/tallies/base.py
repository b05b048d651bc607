"""Reducing blocks of outputs to running sums, without keeping the outputs.

A task makes one tally per metric. It calls ``start`` for each run of repeats and ``add`` for
each block. Tallies of the same groups on other rows are merged, and then finished.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from permimp._algorithms.base import Additive, Block
from permimp._inference.standard_errors import Evidence, SamplingVariance
from permimp._utils.arrays import Array
from permimp.samplers._draws import Draws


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
    x_bytes: int  # the size of X, with which the memory that may be used grows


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
