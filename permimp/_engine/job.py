"""A description of one run of the loop."""

from collections.abc import Sequence
from dataclasses import dataclass

from permimp._algorithms import Algorithm
from permimp._inference.standard_errors import Evidence
from permimp._scoring.tallies.base import TallySpec
from permimp._utils.arrays import Array
from permimp.samplers._draws import Draws, EveryDonor


@dataclass(frozen=True, kw_only=True)
class Job:
    """Each group takes its values from the donors, and the tallies sum what the outputs do."""

    algorithm: Algorithm
    tallies: Sequence[TallySpec]
    groups: Sequence[Array]
    draws: Draws
    rows: Array | None = None  # of the algorithm's table, if not all of them take part
    evidence: Evidence | None = None  # if standard errors are wanted
    per_row: bool = False
    sums_per_row: int = 1  # that a tally keeps for each group, such as one for each class
    cure: str = ""  # ends the error if there are too many pairs of row and donor

    @property
    def n_rows(self) -> int:
        return self.algorithm.request.table.n_rows if self.rows is None else len(self.rows)

    @property
    def meets_every_donor(self) -> bool:
        return isinstance(self.draws, EveryDonor)

    @property
    def n_repeats(self) -> int:
        """How many donors each row meets in each group."""
        return self.n_rows if self.meets_every_donor else self.draws.n_repeats

    @property
    def n_predictions(self) -> int:
        return self.n_rows * len(self.groups) * self.n_repeats
