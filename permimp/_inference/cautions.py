"""What the selectors' warning on ordered rows still uses."""

from collections.abc import Sequence

from permimp._utils.arrays import Array

ORDERED_ROWS = "Neighbouring rows are correlated"


def ordered_rows(serial: Array, names: Sequence[str]) -> list[str]:
    return []
