"""The compiled shortcut for squared errors of an additive model."""

from permimp._common import Array
from permimp._jit import kernel


@kernel()
def squared_rises(
    terms: Array,
    errors: Array,
    weights: Array,
    mass: Array,
    donors: Array,
    drops: Array,
    influence: Array,
    squares: Array,
    cross: Array,
) -> None:
    """Add to the sums of ``RowTally``, all of which have the groups on their last axis here."""
    n_rows, n_groups = terms.shape
    rises = terms[0].copy()
    for i in range(n_rows):
        twice, weight, share = 2 * errors[i], weights[i], mass[i]
        for repeat in range(donors.shape[1]):
            donor = donors[i, repeat]
            for g in range(n_groups):
                change = terms[donor, g] - terms[i, g]
                rises[g] = weight * change * (change + twice)
            for g in range(n_groups):
                drops[repeat, g] += rises[g]
                squares[g] += rises[g] * rises[g]
                cross[g] += rises[g] * share
            for g in range(n_groups):
                influence[i, g] += rises[g]
            for g in range(n_groups):
                influence[donor, g] += rises[g]
