"""Compiled forms of ``RowSums``, for jobs that are large enough to repay the compiler."""

import numpy as np

from permimp._utils.arrays import LINE, Array
from permimp._utils.compiler import compiled
from permimp._utils.vectors import add_squared_rises_of_row

_PIECE = 256  # rows, which stay in the cache while each group takes its sums


@compiled(fastmath={"reassoc"})  # lets sums be vectorised, and keeps NaN and infinity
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
    """Add weighted rises, of shape (groups, repeats, rows from ``start``), to the sums.

    ``mass`` is that of those rows, or empty.
    """
    stop = start + rises.shape[2]
    for k, group in enumerate(groups):
        sums = influence[group]
        own = influence[group, start:stop]
        for repeat in range(len(donors)):
            rise = rises[k, repeat]
            donor = donors[repeat]
            square = 0.0
            product = 0.0
            for i in range(len(rise)):
                square += rise[i] * rise[i]
            for i in range(len(mass)):
                product += rise[i] * mass[i]
            for i in range(len(rise)):
                own[i] += rise[i]
            for i in range(len(rise)):
                sums[np.uint32(donor[i])] += rise[i]  # unsigned, to skip the check for a sign
            squares[group] += square
            cross[group] += product


@compiled()
def add_to_donors(sums: Array, donors: Array, amounts: Array) -> None:
    """Do what ``np.add.at`` does, which takes twice as long on a tall table."""
    for i in range(len(donors)):
        sums[np.uint32(donors[i])] += amounts[i]


@compiled()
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

    Donors are met in random order, so ``LINE`` groups at a time are copied to ``room``, which is
    a list of pairs of cache lines. Each row has a pair, for its terms and its influence. Then each
    repeat has one for its drops, and the last is for the squares and the cross products.
    """
    n_rows, n_repeats = donors.shape
    last = n_rows + n_repeats
    pairs = room.reshape(last + 1, 2, LINE)
    for first in range(0, len(terms), LINE):
        count = min(LINE, len(terms) - first)
        room[:] = 0
        for i in range(n_rows):
            for g in range(count):
                pairs[i, 0, g] = terms[np.uint64(first + g), i]
        for i in range(n_rows):
            places = (i, n_rows, last)
            add_squared_rises_of_row(room, places, donors, 2 * errors[i], weights[i], mass[i])
        for g in range(count):
            drops[first + g] += pairs[n_rows:last, 0, g]
        if len(influence):
            squares[first : first + count] += pairs[last, 0, :count]
            cross[first : first + count] += pairs[last, 1, :count]
            for start in range(0, n_rows, _PIECE):
                for g in range(count):
                    sums = influence[first + g, start : start + _PIECE]
                    for i in range(len(sums)):
                        sums[i] += pairs[np.uint64(start + i), 1, g]


@compiled(fastmath={"reassoc"})
def add_squared_rises_of_one(
    term: Array,
    errors: Array,
    weights: Array,
    factor: float,
    mass: Array,
    donors: Array,
    drops: Array,
    influence: Array,
) -> tuple[float, float]:
    """The same for one group, where there are too many rows to give each its cache lines.

    ``influence`` may be empty. Return the squares and the cross product.
    """
    squares = 0.0
    cross = 0.0
    rises = np.empty(_PIECE)
    for start in range(0, len(term), _PIECE):
        for repeat in range(len(donors)):
            # The donors have short loops of their own, so that many wait for the memory at once.
            drawn = donors[repeat, start : start + _PIECE]
            for k in range(len(drawn)):
                rises[k] = term[np.uint32(drawn[k])]
            drop = 0.0
            for k in range(len(drawn)):
                i = np.uint64(start + k)
                change = rises[k] - term[i]
                rises[k] = factor * weights[i] * change * (change + 2 * errors[i])
                drop += rises[k]
                squares += rises[k] * rises[k]
                cross += rises[k] * mass[i]
            drops[repeat] += drop
            if len(influence):
                for k in range(len(drawn)):
                    influence[np.uint64(start + k)] += rises[k]
                for k in range(len(drawn)):
                    influence[np.uint32(drawn[k])] += rises[k]
    return squares, cross
