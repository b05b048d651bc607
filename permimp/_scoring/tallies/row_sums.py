"""The sums over rows from which a standard error comes."""

import numpy as np

from permimp._inference.standard_errors import SamplingVariance, without_double_noise
from permimp._scoring.tallies.base import Scope
from permimp._utils.arrays import Array, slices
from permimp.samplers._draws import EveryDonor

_AT_ONCE = 2**15  # sums, so that no copy of them all is made


class RowSums:
    """Gathers each row's part in a drop, among the ``totals`` of a tally.

    A row's term is its weighted rise in loss, less the importance times its ``mass``, since the
    importance is a ratio. With no ``mass``, the rises sum to 0 already. ``influence`` sums the
    rises over the times that a row took part, as itself or as a donor, and ``exposure`` sums the
    mass in the same way. A donor from a row's own label or cell is not counted again.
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
        totals["squares"], totals["cross"] = np.zeros((2, len(scope.groups)))
        if mass is not None:
            totals["exposure"] = np.zeros(n_rows)
            totals["exposure"][scope.span] = mass[scope.span]
            totals["exposure"] *= self._n_repeats
            if isinstance(scope.draws, EveryDonor):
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
        rises, donors = np.ascontiguousarray(rises), np.ascontiguousarray(donors)
        mass = np.zeros(0) if self._mass is None else self._mass[rows]
        mass = np.require(mass, requirements=["C", "W"])
        if self._scope.compiled:
            from permimp._scoring.tallies.compiled import add_paired

            add_paired(rises, groups, donors, rows.start, mass, influence, squares, cross)
            return
        own, donors = rises.sum(axis=1), donors.ravel().astype(np.intp)
        squares[groups] += np.einsum("gri,gri->g", rises, rises)
        if len(mass):
            cross[groups] += np.einsum("gi,i->g", own, mass)
        for group, taken, given in zip(groups, own, rises, strict=True):
            influence[group, rows] += taken
            np.add.at(influence[group], donors, given.ravel())

    def variance(self, means: Array) -> SamplingVariance:
        """Return the variance of importances that are ``means``. This uses up the sums."""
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
        terms = self._totals["influence"]
        if self._mass is not None:
            n_groups, n_rows = terms.shape
            for groups in slices(n_groups, max(1, _AT_ONCE // n_rows)):
                for rows in slices(n_rows, _AT_ONCE):
                    terms[groups, rows] -= means[groups, None] * self._totals["exposure"][rows]
        return terms
