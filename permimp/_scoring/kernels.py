"""Compiled forms of ``RowTally``'s sums, for jobs that are large enough to repay the compiler."""

import numpy as np

from permimp._common import Array
from permimp._jit import kernel
from permimp._lanes import FEW_LANES, add_squared_rise


@kernel(fastmath={"reassoc"})  # lets sums be vectorised, and keeps NaN and infinity
def add_paired(
    rises: Array,
    groups: Array,
    donors: Array,
    start: int,
    mass: Array,
    influence: Array,
    squares: Array,
    cross: Array,
) -> None:
    """Add weighted rises, of shape (groups, repeats, rows from ``start``), to the sums."""
    stop = start + rises.shape[2]
    for k, group in enumerate(groups):
        sums, own, share = influence[group], influence[group, start:stop], mass[start:stop]
        for repeat in range(len(donors)):
            rise, donor, square, product = rises[k, repeat], donors[repeat], 0.0, 0.0
            for i in range(len(rise)):
                square += rise[i] * rise[i]
                product += rise[i] * share[i]
            for i in range(len(rise)):
                own[i] += rise[i]
            for i in range(len(rise)):
                sums[np.uint32(donor[i])] += rise[i]
            squares[group] += square
            cross[group] += product


@kernel()
def add_squared_rises(
    terms: Array,
    errors: Array,
    weights: Array,
    mass: Array,
    donors: Array,
    room: Array,
    drops: Array,
    influence: Array,
    squares: Array,
    cross: Array,
) -> None:
    """The same for squared errors, straight from an additive model's terms (groups × rows).

    Donors are met in random order, so a few groups at a time are copied to ``room``, where a
    row's terms and its influence fill one cache line. The lines after them hold the other sums.
    """
    n_rows, n_repeats = donors.shape
    half, line = FEW_LANES, 2 * FEW_LANES
    last = (n_rows + n_repeats) * line
    for first in range(0, len(terms), half):
        count = min(half, len(terms) - first)
        room[:] = 0
        for i in range(n_rows):
            for g in range(count):
                room[i * line + g] = terms[first + g, i]
        for i in range(n_rows):
            twice_error, weight, share = 2 * errors[i], weights[i], mass[i]
            for repeat in range(n_repeats):
                own, given, drop = i * line, donors[i, repeat] * line, (n_rows + repeat) * line
                places = (own, given, own + half, given + half, drop, last, last + half)
                add_squared_rise(room, places, twice_error, weight, share)
        for g in range(count):
            drops[first + g] += room[n_rows * line + g : last : line]
            if len(influence):
                squares[first + g] += room[last + g]
                cross[first + g] += room[last + half + g]
                for i in range(n_rows):
                    influence[first + g, i] += room[i * line + half + g]
