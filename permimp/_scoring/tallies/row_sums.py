"""The sums over rows from which a standard error comes."""

import numpy as np

from permimp._inference.standard_errors import SamplingVariance, without_double_noise
from permimp._scoring.tallies.base import Scope
from permimp._utils.arrays import Array, slices
from permimp.samplers._draws import EveryDonor

_AT_ONCE = 2**15  # sums at a time, so that the copies stay small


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
        if self._mass is not None and self._counts_donors:
            for drawn in donors[0]:
                np.add.at(self._totals["exposure"], drawn, self._mass[self._scope.span])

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
        donors = donors.ravel().astype(np.intp)
        squares[groups] += np.einsum("gri,gri->g", rises, rises)
        if len(mass):
            cross[groups] += np.einsum("gi,i->g", by_row, mass)
        for k, group in enumerate(groups):
            influence[group, rows] += by_row[k]
            np.add.at(influence[group], donors, rises[k].ravel())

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
            by_unit = SamplingVariance.of_units(terms, units, n_pairs, draws.shared)
            if evidence.labels is None:
                return by_unit
            return SamplingVariance.of(terms, n_pairs, evidence).or_larger(by_unit)
        sampling = SamplingVariance.of(terms, n_pairs, evidence)
        if isinstance(draws, EveryDonor):  # there is no shuffle noise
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
