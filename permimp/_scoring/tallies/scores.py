"""The tallies of scores: each sums the drops in one metric, and what their errors need."""

from dataclasses import replace
from typing import Any

import numpy as np

from permimp._algorithms.base import Additive, Block
from permimp._inference.standard_errors import SamplingVariance, with_bias, without_double_noise
from permimp._scoring.metrics.metric import Metric, Statistic
from permimp._scoring.tallies import all_pairs
from permimp._scoring.tallies.base import Scope, Summary, Tally, TallySpec
from permimp._utils.arrays import LINE, Array, aligned_zeros, slices
from permimp._utils.memory import Share, budget
from permimp.samplers._draws import Draws, EveryDonor

_AT_ONCE = 2**15  # numbers that are worked on together, so that they stay in the cache
_MOST_ROWS = 2**16  # at a time, so that the copies of a tall block stay small
_LINES_BYTES = 2 * 8 * LINE  # that each row takes, if groups are scored side by side
_ROUNDING = 1e-13  # of a score, relative to its size


def tally_for(metric: Metric, draws: Draws, intervals: bool) -> TallySpec:
    """Choose how to sum the drops in a metric."""
    if metric.by_row is not None:
        return TallySpec(ExactTally if isinstance(draws, EveryDonor) else RowTally, metric)
    return TallySpec(InfluenceTally if intervals and metric.has_influence else WholeTally, metric)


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


class RowTally(ScoreTally):
    """For a mean of per-row losses."""

    def __init__(self, metric: Metric, scope: Scope) -> None:
        super().__init__(metric, scope)
        assert metric.by_row is not None
        self.rule = metric.by_row
        self.mass = self.rule.weights if self.rule.mass is None else self.rule.mass
        self.weighted = bool((self.rule.weights != 1).any())
        n_rows = len(self.mass)
        self.sums = RowSums(scope, self.totals, n_rows, self.mass) if scope.evidence else None
        if scope.per_row:
            self.totals["rises"] = np.zeros((len(scope.groups), n_rows))

    def start(self, repeats: slice, donors: Array) -> None:
        super().start(repeats, donors)
        if self.sums is not None:
            self.sums.start(donors)

    def _rises(self, block: Block) -> tuple[Array, slice]:
        """Return the rises in loss, of shape (groups, repeats, rows), and where the rows are."""
        offset = self.scope.span.start
        rows = slice(offset + block.rows.start, offset + block.rows.stop)
        responses = self.metric.prepare(block.outputs[self.metric.method])
        if block.changed is None:
            rises = self.rule.loss(responses, rows)
            rises -= self.metric.row_losses(rows)
            return rises, rows
        changed_rows = block.changed % block.shape[2]
        before = self.metric.row_losses(rows)[changed_rows]
        after = self.rule.loss(responses, rows.start + changed_rows)
        rises = np.zeros(block.shape)
        rises.ravel()[block.changed] = after - before
        return rises, rows

    def add(self, block: Block) -> None:
        if block.changed is not None:
            self._add(block)
            return
        method = self.metric.method
        start = block.rows.start
        for part in slices(block.shape[2], _MOST_ROWS):
            outputs = {method: block.outputs[method][:, :, part]}
            rows = slice(start + part.start, start + part.stop)
            self._add(Block(block.groups, block.repeats, rows, outputs))

    def _add(self, block: Block) -> None:
        totals = self.totals
        groups = block.groups
        draws = self.scope.draws
        rises, rows = self._rises(block)
        donors = self.donors[0, block.repeats, block.rows]
        if draws.is_all_pairs:
            for group, values in zip(groups, rises, strict=True):
                values *= draws.scale(self.scope.groups[group], rows, donors)
        if "rises" in totals:
            totals["rises"][groups, rows] += rises.sum(axis=1)
        if self.weighted:
            rises *= self.rule.weights[rows]
        totals["drops"][:, self.repeats][groups, block.repeats] += rises.sum(axis=2)
        if self.sums is not None:
            self.sums.add(rises, groups, donors, rows)

    def add_terms(self, terms: Array, additive: Additive) -> None:
        room = budget() / Share.BUFFER + self.scope.x_bytes / 2
        if _LINES_BYTES * terms.shape[1] <= room:
            self._add_terms_side_by_side(terms)
        else:
            self._add_terms_in_turn(terms)

    def _add_terms_side_by_side(self, terms: Array) -> None:
        from permimp._scoring.tallies.compiled import add_squared_rises

        errors, factor = self._errors()
        weights = factor * self.rule.weights
        donors = self.donors[0].T.astype(np.int32, order="C")
        n_rows, n_repeats = donors.shape
        room = aligned_zeros(2 * LINE * (n_rows + n_repeats + 1))  # as that function lays it out
        drops = np.zeros((len(terms), n_repeats))
        sums = self.sums.arrays if self.sums else (np.zeros((0, 0)), np.zeros(0), np.zeros(0))
        mass = np.require(self.mass, requirements=["C", "W"])
        add_squared_rises(terms, errors, weights, mass, donors, room, drops, *sums)
        self.totals["drops"][:, self.repeats] += drops

    def _add_terms_in_turn(self, terms: Array) -> None:
        from permimp._scoring.tallies.compiled import add_squared_rises_of_one

        errors, factor = self._errors()
        donors = np.ascontiguousarray(self.donors[0], dtype=np.int32)
        for group, term in enumerate(terms):
            drops = np.zeros(len(donors))
            influence = self.totals["influence"][group] if self.sums else np.zeros(0)
            term = np.ascontiguousarray(term)
            squares, cross = add_squared_rises_of_one(
                term, errors, self.rule.weights, factor, self.mass, donors, drops, influence
            )
            self.totals["drops"][group, self.repeats] += drops
            if self.sums:
                self.totals["squares"][group] += squares
                self.totals["cross"][group] += cross

    def _errors(self) -> tuple[Array, float]:
        """Return each row's error, and the factor on its square."""
        assert self.rule.square is not None
        y, factor = self.rule.square
        return self.metric.outputs.ravel() - y, factor

    def finish(self) -> Summary:
        drops = self.totals["drops"] / len(self.mass)
        sampling = self.sums.variance(drops.mean(axis=1)) if self.sums else None
        rises = self.totals["rises"] / self.n_repeats if self.scope.per_row else None
        return Summary(drops, sampling, rises)


class ExactTally(RowTally):
    """For all pairs of row and donor. A block's repeats are one group's distinct donors."""

    def __init__(self, metric: Metric, scope: Scope) -> None:
        super().__init__(metric, scope)
        # For each group: the share of the rows that each distinct donor stands for.
        self.shares = [np.bincount(codes) / len(codes) for codes in scope.donor_codes]
        for group, shares in enumerate(self.shares):
            self.totals[f"donors of {group}"] = np.zeros(len(shares))

    def add(self, block: Block) -> None:
        (rises,), rows = self._rises(block)
        (group,) = block.groups
        self._add_own(group, rows, np.einsum("k,ki->i", self.shares[group][block.repeats], rises))
        by_donor = np.einsum("ki,i->k", rises, self.rule.weights[rows])
        self.totals[f"donors of {group}"][block.repeats] += by_donor

    def _add_own(self, group: int, rows: slice, rises: Array) -> None:
        """Take each row's mean rise over all donors."""
        weighted = rises * self.rule.weights[rows]
        self.totals["drops"][group] += weighted.sum()
        if "rises" in self.totals:
            self.totals["rises"][group, rows] += rises
        if self.sums is not None:
            self.totals["influence"][group, rows] += weighted

    @classmethod
    def takes_terms(cls, metric: Metric, additive: Additive) -> bool:
        assert metric.by_row is not None
        if additive.plain:
            return super().takes_terms(metric, additive)
        if metric.by_row.form == "labels":
            return additive.step is not None
        continuous = additive.step is None or metric.method != "predict"
        precise = continuous and metric.outputs.dtype == np.float64
        return metric.by_row.form == "smooth" and precise

    def add_terms(self, terms: Array, additive: Additive) -> None:
        weights = self.rule.weights
        losses = self.metric.row_losses()

        def rises(moves: Array, rows: Array) -> Array:
            outputs = additive.link(self.metric.method, additive.sums[rows] + moves)
            return self.rule.loss(self.metric.prepare(outputs), rows) - losses[rows]

        for group, term in enumerate(terms):
            if not np.ptp(term):
                continue
            if additive.plain:
                by_row, by_donor = all_pairs.squared(term, weights, *self._errors())
            elif additive.step is not None and self.rule.form == "labels":
                to_step = additive.step - additive.sums
                by_row, by_donor = all_pairs.stepped(term, weights, rises, to_step)
            else:
                by_row, by_donor = all_pairs.smooth(term, weights, rises)
            self._add_own(group, slice(None), by_row)
            if self.sums is not None:
                self.totals["influence"][group] += by_donor

    def finish(self) -> Summary:
        if self.sums is not None:
            for group, codes in enumerate(self.scope.donor_codes):
                by_donor = self.totals[f"donors of {group}"][codes] / len(codes)
                self.totals["influence"][group] += by_donor
        return super().finish()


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


class InfluenceTally(WholeTally):
    """The fall in a row's influence on the score stands in for its rise in loss."""

    def __init__(self, metric: Metric, scope: Scope) -> None:
        super().__init__(metric, scope)
        assert isinstance(metric.scores, Statistic)
        self.statistic = metric.scores
        self.unshuffled = metric.row_influence()
        self.sums = RowSums(scope, self.totals, len(self.unshuffled))

    def _score(self, group: int, trials: Array, donors: Array) -> Array:
        scores, values = self.statistic.evaluate(self.metric.prepare(trials), influence=True)
        assert values is not None
        rises = np.subtract(self.unshuffled, values, out=values)
        self.sums.add(rises[None], np.array([group]), donors, slice(0, len(self.unshuffled)))
        return scores

    def finish(self) -> Summary:
        drops = self.totals["drops"]
        sampling = self.sums.variance(drops.mean(axis=1))
        # A drop that is only rounding must not look significant.
        least = (_ROUNDING * self.metric.baseline) ** 2 * drops.any(axis=1)
        return Summary(drops, replace(sampling, variance=np.maximum(sampling.variance, least)))


class RowSums:
    """Gathers each row's part in a drop, among the ``totals`` of a tally.

    An importance is a ratio, and ``mass`` is each row's share of its denominator. So a row's term
    is its weighted rise in loss, minus the importance times its mass. With no mass, the rises sum
    to 0 already. A row takes part as itself and as a donor, unless donors stay in their own cell.

    The totals are:

    - ``influence``: for each group and row, the rises of all the pairs that the row was in.
    - ``exposure``: for each row, the masses of those pairs.
    - ``squares`` and ``cross``: for each group, the sums over all pairs of the rise squared, and
      of the rise times the mass. They give the noise of shuffling.
    """

    def __init__(
        self, scope: Scope, totals: dict[str, Array], n_rows: int, mass: Array | None = None
    ) -> None:
        self._scope = scope
        self._totals = totals
        self._mass = mass
        self._counts_donors = scope.draws.crosses_units
        self._n_repeats = scope.draws.n_repeats
        totals["influence"] = np.zeros((len(scope.groups), n_rows))
        totals["squares"] = np.zeros(len(scope.groups))
        totals["cross"] = np.zeros(len(scope.groups))
        if mass is not None:
            totals["exposure"] = np.zeros(n_rows)
            totals["exposure"][scope.span] = mass[scope.span]
            totals["exposure"] *= self._n_repeats
            if isinstance(scope.draws, EveryDonor):  # as a donor, it meets the mean mass
                totals["exposure"][scope.span] += 1

    @property
    def arrays(self) -> tuple[Array, ...]:
        return tuple(self._totals[name] for name in ("influence", "squares", "cross"))

    def start(self, donors: Array) -> None:
        """Take the donors of a run of repeats, of shape (1 or groups, repeats, rows)."""
        if self._mass is None or not self._counts_donors:
            return
        mass = np.require(self._mass[self._scope.span], requirements=["C", "W"])
        add: Any = np.add.at
        if self._scope.compiled:
            from permimp._scoring.tallies.compiled import add_to_donors as add
        for drawn in donors[0]:
            add(self._totals["exposure"], np.ascontiguousarray(drawn), mass)

    def add(self, rises: Array, groups: Array, donors: Array, rows: slice) -> None:
        """Take rises of shape (groups, repeats, rows), and the donors of the last two axes."""
        influence, squares, cross = self.arrays
        if not self._counts_donors:
            influence[groups, rows] += rises.sum(axis=1)
            return
        rises = np.ascontiguousarray(rises)
        donors = np.ascontiguousarray(donors)
        mass = np.zeros(0) if self._mass is None else self._mass[rows]
        mass = np.require(mass, requirements=["C", "W"])
        if self._scope.compiled:
            from permimp._scoring.tallies.compiled import add_paired

            add_paired(rises, groups, donors, rows.start, mass, influence, squares, cross)
            return
        by_row = rises.sum(axis=1)
        squares[groups] += np.einsum("gri,gri->g", rises, rises)
        if len(mass):
            cross[groups] += np.einsum("gi,i->g", by_row, mass)
        influence[groups, rows] += by_row
        places = groups[:, None] * influence.shape[1] + donors.ravel()
        np.add.at(influence.reshape(-1), places.ravel(), rises.ravel())

    def variance(self, means: Array) -> SamplingVariance:
        """Return the variance of the importances, which are ``means``. Call it only once."""
        draws = self._scope.draws
        evidence = self._scope.evidence
        assert evidence is not None
        influence, squares, cross = self.arrays
        terms = self._terms(means)
        n_pairs = influence.shape[1] * self._n_repeats
        if draws.units(self._scope.groups[0]) is not None:
            units = map(draws.units, self._scope.groups)
            mismatches = draws.mismatches(self._scope.groups)
            shared = draws.shared and mismatches is None
            by_unit = SamplingVariance.of_units(terms, units, n_pairs, shared, evidence)
            by_unit = with_bias(by_unit, terms, n_pairs, means, mismatches)
            if evidence.labels is None:
                return by_unit
            return SamplingVariance.of(terms, n_pairs, evidence).or_larger(by_unit)
        sampling = SamplingVariance.of(terms, n_pairs, evidence)
        if isinstance(draws, EveryDonor) or not self._counts_donors:  # no noise is counted twice
            return sampling
        if self._mass is not None:
            total_mass = self._n_repeats * np.einsum("i,i", self._mass, self._mass)
            squares = squares - 2 * means * cross + means**2 * total_mass
        return without_double_noise(sampling, np.maximum(squares, 0) / n_pairs**2)

    def _terms(self, means: Array) -> Array:
        """Turn the influence into terms, in place."""
        terms = self._totals["influence"]
        if self._mass is not None:
            n_groups, n_rows = terms.shape
            for groups in slices(n_groups, max(1, _AT_ONCE // n_rows)):
                for rows in slices(n_rows, _AT_ONCE):
                    terms[groups, rows] -= means[groups, None] * self._totals["exposure"][rows]
        return terms
