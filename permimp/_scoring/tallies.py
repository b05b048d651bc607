"""Reducing blocks of outputs to drops in score, without keeping the outputs.

A task makes one tally per metric. It calls ``start`` for each run of repeats and ``add`` for
each block. Tallies of the same groups on other rows are merged, and then finished.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from permimp._block import Block
from permimp._common import Array, aligned_zeros, slices
from permimp._draws import Draws
from permimp._inference import Spread, paired_spread, unit_spread
from permimp._scoring.metric import Metric


@dataclass(frozen=True)
class Scope:
    """What one task covers, and what it keeps."""

    groups: range
    span: slice  # of the measured rows
    draws: Draws | None  # None: every row meets every donor
    kinds: list[Array]  # with no draws, for each group, which donors are alike
    spread: bool
    per_row: bool
    compiled: bool  # the job is worth the compiler


@dataclass
class Summary:
    drops: Array  # groups × repeats
    spread: Spread | None = None
    rises: Array | None = None  # groups × rows

    @classmethod
    def stack(cls, parts: list[Self]) -> Self:
        spreads = [part.spread for part in parts if part.spread is not None]
        rises = [part.rises for part in parts if part.rises is not None]
        return cls(
            np.concatenate([part.drops for part in parts]),
            Spread.stack(spreads) if spreads else None,
            np.concatenate(rises) if rises else None,
        )


class Tally:
    needs_all_rows = False

    def __init__(self, metric: Metric, scope: Scope) -> None:
        self.metric, self.scope = metric, scope
        self.n_repeats = 1 if scope.draws is None else scope.draws.n_repeats
        self.totals: dict[str, Array] = {"drops": np.zeros((len(scope.groups), self.n_repeats))}

    def start(self, repeats: slice, donors: Array) -> None:
        self.repeats, self.donors = repeats, donors

    def add(self, block: Block) -> None:
        raise NotImplementedError

    @classmethod
    def takes_terms(cls, metric: Metric) -> bool:
        """Tell whether ``add_terms`` can stand in for all the blocks."""
        return metric.by_row is not None and metric.by_row.square is not None

    def add_terms(self, terms: Array) -> None:
        """Take what each group adds to an additive model's output, as groups × rows."""
        raise NotImplementedError

    def merge(self, totals: dict[str, Array]) -> None:
        for name, total in totals.items():
            self.totals[name] += total

    def finish(self) -> Summary:
        return Summary(self.totals["drops"])


class WholeTally(Tally):
    """For a metric that needs all the rows of a trial at once."""

    needs_all_rows = True

    def start(self, repeats: slice, donors: Array) -> None:
        super().start(repeats, donors)
        self.waiting: Array | None = None
        self.filled = np.zeros((len(self.scope.groups), donors.shape[1]), dtype=int)

    def add(self, block: Block) -> None:
        metric = self.metric
        outputs = block.dense(metric.method, metric.outputs)
        n_rows = self.donors.shape[2]
        if block.shape[2] < n_rows:
            if self.waiting is None:
                self.waiting = np.empty(self.filled.shape + metric.outputs.shape, outputs.dtype)
            self.waiting = self.waiting.astype(np.result_type(self.waiting, outputs), copy=False)
            self.waiting[block.groups, block.repeats, block.rows] = outputs
            self.filled[block.groups, block.repeats] += block.shape[2]
            if (self.filled[block.groups, block.repeats] < n_rows).any():
                return
        for k, group in enumerate(block.groups):
            whole = self.waiting is None or block.shape[2] == n_rows
            trials = outputs[k] if whole else self.waiting[group, block.repeats]  # type: ignore[index]
            self.totals["drops"][group, self.repeats][block.repeats] = self._drops(trials)

    def _drops(self, trials: Array) -> Array:
        metric, drops = self.metric, np.zeros(len(trials))
        changed = np.flatnonzero((trials != metric.outputs).reshape(len(trials), -1).any(axis=1))
        for part in slices(len(changed), max(1, 2**17 // metric.outputs.size)):
            scores = metric.scores(metric.prepare(trials[changed[part]]))
            drops[changed[part]] = metric.baseline - scores
        return drops


class RowTally(Tally):
    """For a mean of per-row losses. It also gathers what the standard error needs.

    With ``u`` a row's weighted rise in loss, ``influence`` sums u over the times that a row took
    part, as itself or as a donor, and ``exposure`` sums the mass in the same way.
    """

    def __init__(self, metric: Metric, scope: Scope) -> None:
        super().__init__(metric, scope)
        assert metric.by_row is not None
        self.rule, self.losses = metric.by_row, metric.row_losses()
        self.mass = self.rule.weights if self.rule.mass is None else self.rule.mass
        self.weighted = bool((self.rule.weights != 1).any())
        n_groups, n_rows = len(scope.groups), len(self.losses)
        by_unit = scope.draws is not None and scope.draws.units(scope.groups[0]) is not None
        self.paired = scope.spread and not by_unit
        if self.paired:
            self.totals |= {
                "influence": np.zeros((n_groups, n_rows)),
                "exposure": np.zeros(n_rows),
                "squares": np.zeros(n_groups),
                "cross": np.zeros(n_groups),
            }
        if scope.per_row or (scope.spread and by_unit):
            self.totals["rises"] = np.zeros((n_groups, n_rows))

    def start(self, repeats: slice, donors: Array) -> None:
        super().start(repeats, donors)
        if self.paired:
            mass = self.mass[self.scope.span]
            self.totals["exposure"][self.scope.span] += donors.shape[1] * mass
            for drawn in donors[0]:
                self.totals["exposure"] += np.bincount(drawn, mass, len(self.mass))

    def _rises(self, block: Block) -> tuple[Array, slice]:
        """Return the rises in loss, of shape (groups, repeats, rows), and where the rows are."""
        offset = self.scope.span.start
        rows = slice(offset + block.rows.start, offset + block.rows.stop)
        responses = self.metric.prepare(block.outputs[self.metric.method])
        if block.cells is None:
            rises = self.rule.loss(responses, rows)
            rises -= self.losses[rows]
            return rises, rows
        at = rows.start + block.cells % block.shape[2]
        rises = np.zeros(block.shape)
        rises.ravel()[block.cells] = self.rule.loss(responses, at) - self.losses[at]
        return rises, rows

    def add(self, block: Block) -> None:
        totals, groups, draws = self.totals, block.groups, self.scope.draws
        rises, rows = self._rises(block)
        assert draws is not None
        if draws.scale(self.scope.groups[0]) is not None:
            scales = np.array([draws.scale(self.scope.groups[group]) for group in groups])
            rises *= scales[:, None, rows]
        if "rises" in totals:
            totals["rises"][groups, rows] += rises.sum(axis=1)
        if self.weighted:
            rises *= self.rule.weights[rows]
        totals["drops"][:, self.repeats][groups, block.repeats] += rises.sum(axis=2)
        if self.paired:
            donors = np.ascontiguousarray(self.donors[0, block.repeats, block.rows])
            self._add_paired(np.ascontiguousarray(rises), groups, donors, rows)

    def _add_paired(self, rises: Array, groups: Array, donors: Array, rows: slice) -> None:
        influence, squares, cross = self._paired_sums
        if self.scope.compiled:
            from permimp._scoring.kernels import add_paired

            add_paired(rises, groups, donors, rows.start, self.mass, influence, squares, cross)
            return
        own, donors = rises.sum(axis=1), donors.ravel().astype(np.intp)
        influence[groups, rows] += own
        squares[groups] += np.einsum("gri,gri->g", rises, rises)
        cross[groups] += np.einsum("gi,i->g", own, self.mass[rows])
        for group, given in zip(groups, rises, strict=True):
            influence[group] += np.bincount(donors, given.ravel(), influence.shape[1])

    def add_terms(self, terms: Array) -> None:
        from permimp._scoring.kernels import add_squared_rises

        errors, factor = self._errors()
        weights, donors = factor * self.rule.weights, np.ascontiguousarray(self.donors[0].T)
        room = aligned_zeros(8 * (sum(donors.shape) + 1))
        drops = np.zeros((len(terms), donors.shape[1]))
        add_squared_rises(
            terms, errors, weights, self.mass, donors, room, drops, *self._paired_sums
        )
        self.totals["drops"][:, self.repeats] += drops

    @property
    def _paired_sums(self) -> tuple[Array, ...]:
        if not self.paired:
            return np.zeros((0, 0)), np.zeros(0), np.zeros(0)
        return tuple(self.totals[name] for name in ("influence", "squares", "cross"))

    def _errors(self) -> tuple[Array, float]:
        assert self.rule.square is not None
        y, factor = self.rule.square
        return self.metric.outputs.ravel() - y, factor

    def finish(self) -> Summary:
        totals, scope = self.totals, self.scope
        drops = totals["drops"] / len(self.losses)
        means = drops.mean(axis=1)
        rises = totals["rises"] / self.n_repeats if "rises" in totals else None
        spread = None
        if self.paired:
            n_repeats = None if scope.draws is None else self.n_repeats
            sums = (totals[name] for name in ("influence", "exposure", "squares", "cross"))
            spread = paired_spread(means, self.mass, n_repeats, *sums)
        elif scope.spread and rises is not None and scope.draws is not None:
            units = map(scope.draws.units, scope.groups)
            spread = unit_spread(rises * self.rule.weights - np.outer(means, self.mass), units)
        return Summary(drops, spread, rises if scope.per_row else None)


class ExactTally(RowTally):
    """For all pairs of row and donor. A block's repeats are one group's kinds of donor."""

    def __init__(self, metric: Metric, scope: Scope) -> None:
        super().__init__(metric, scope)
        self.shares = [np.bincount(kinds) / len(kinds) for kinds in scope.kinds]
        for group, shares in enumerate(self.shares):
            self.totals[f"given {group}"] = np.zeros(len(shares))
        if self.paired:
            self.totals["exposure"][scope.span] = self.mass[scope.span] + 1

    def add(self, block: Block) -> None:
        (rises,), rows = self._rises(block)
        (group,) = block.groups
        self._add_own(group, rows, np.einsum("k,ki->i", self.shares[group][block.repeats], rises))
        given = np.einsum("ki,i->k", rises, self.rule.weights[rows])
        self.totals[f"given {group}"][block.repeats] += given

    def _add_own(self, group: int, rows: slice, rises: Array) -> None:
        weighted = rises * self.rule.weights[rows]
        self.totals["drops"][group] += weighted.sum()
        if "rises" in self.totals:
            self.totals["rises"][group, rows] += rises
        if self.paired:
            self.totals["influence"][group, rows] += weighted

    def add_terms(self, terms: Array) -> None:
        errors, factor = self._errors()
        for group, term in enumerate(terms):
            term = term - term[0]  # so that a constant column gives exactly 0
            term -= term.mean()
            # Donor k raises row i's loss by lost[i] + 2 * rest[i] * term[k] + term[k] ** 2.
            lost, rest = term * (term - 2 * errors), errors - term
            self._add_own(group, slice(None), factor * (lost + np.mean(term**2)))
            if self.paired:
                lost, rest = (np.mean(self.rule.weights * part) for part in (lost, rest))
                self.totals["influence"][group] += factor * (lost + term * (2 * rest + term))

    def finish(self) -> Summary:
        if self.paired:
            for group, kinds in enumerate(self.scope.kinds):
                self.totals["influence"][group] += self.totals[f"given {group}"][kinds] / len(kinds)
        return super().finish()


def tally_for(metric: Metric, draws: Draws | None) -> type[Tally]:
    if metric.by_row is None:
        return WholeTally
    return ExactTally if draws is None else RowTally
