"""All pairs of row and donor for an additive model, without visiting each pair.

Donor k moves row i's sum by ``term[k] - term[i]``. Each function here returns two arrays of rises
in loss: each row's mean over all donors, and each donor's weighted mean over all rows. They take
about n steps for n rows, in place of n².
"""

from collections.abc import Callable

import numpy as np
from numpy.polynomial import chebyshev

from permimp._utils.arrays import Array, slices
from permimp._utils.memory import Share, items_per_chunk

Rises = Callable[[Array, Array], Array]  # takes moves (any × rows) and the rows' positions

# A polynomial for log loss needs this many nodes, and more for each unit of the terms' radius.
_LEAST_NODES = 16
_NODES_PER_RADIUS = 10
_MOST_NODES = 512
_SERIES_TOLERANCE = 1e-10
_FLOAT_BYTES = 8


def squared(term: Array, weights: Array, errors: Array, factor: float) -> tuple[Array, Array]:
    """For a squared error, whose mean over pairs follows from a few means over rows."""
    term = term - term.mean()
    # Donor k raises row i's loss by removed[i] + 2 * rest[i] * term[k] + term[k] ** 2.
    removed = term * (term - 2 * errors)
    rest = errors - term
    by_row = removed + np.mean(term**2)
    by_donor = np.mean(weights * removed) + term * (2 * np.mean(weights * rest) + term)
    return factor * by_row, factor * by_donor


def stepped(term: Array, weights: Array, rises: Rises, to_step: Array) -> tuple[Array, Array]:
    """For a loss that changes only where a row's move passes ``to_step``, as accuracy does.

    A row then has one rise for the donors below its cut, and another for those above it.
    """
    n_rows = len(term)
    cuts = term + to_step
    below, above = rises(np.array([[-np.inf], [np.inf]]), np.arange(n_rows))
    share_above = 1 - np.sort(term).searchsorted(cuts, "right") / n_rows
    by_row = below + (above - below) * share_above
    if not by_row.any():  # the sums below would leave a rounding error
        return by_row, by_row
    order = np.argsort(cuts)
    jumps = np.append(0, np.cumsum((weights * (above - below))[order]))
    by_donor = (np.sum(weights * below) + jumps[cuts[order].searchsorted(term)]) / n_rows
    return by_row, by_donor


def smooth(term: Array, weights: Array, rises: Rises) -> tuple[Array, Array]:
    """For a loss that a polynomial in the donor's term matches to rounding, as log loss does.

    Rows that no polynomial matches meet every distinct donor.
    """
    values, donor_codes, counts = np.unique(term, return_inverse=True, return_counts=True)
    shares = counts / len(term)
    n_nodes = int(_LEAST_NODES + _NODES_PER_RADIUS * np.ptp(values) / 2)
    if n_nodes < min(len(values) / 2, _MOST_NODES):
        by_row, by_value, left = _by_polynomials(term, weights, rises, values, shares, n_nodes)
    else:
        by_row = np.zeros(len(term))
        by_value = np.zeros(len(values))
        left = np.arange(len(term))

    for part in slices(len(left), items_per_chunk(_FLOAT_BYTES * len(values), Share.CACHE)):
        rows = left[part]
        block = rises(values[:, None] - term[rows], rows)
        by_row[rows] = shares @ block
        by_value += block @ weights[rows]
    return by_row, by_value[donor_codes] / len(term)


def _by_polynomials(
    term: Array, weights: Array, rises: Rises, values: Array, shares: Array, n_nodes: int
) -> tuple[Array, Array, Array]:
    """Return each row's mean rise, each value's sum of rises, and the rows that are left out.

    A row's rise is computed at a few nodes, and fitted by a Chebyshev series. If it is
    ``a + b * t`` for a donor's term t, say, then its mean over donors is ``a + b * mean(t)``.
    """
    middle = (values[0] + values[-1]) / 2
    radius = np.ptp(values) / 2
    points = (values - middle) / radius  # from -1 to 1
    nodes = chebyshev.chebpts1(n_nodes)
    degree = n_nodes - 1
    to_series = chebyshev.chebvander(nodes, degree).T * 2 / n_nodes
    to_series[0] /= 2
    step = items_per_chunk(_FLOAT_BYTES * n_nodes, Share.CACHE)
    means = sum(
        shares[part] @ chebyshev.chebvander(points[part], degree)
        for part in slices(len(values), step)
    )

    everyone = np.arange(len(term))
    by_row = np.zeros(len(term))
    matched = np.zeros(len(term), dtype=bool)
    total_series = np.zeros(n_nodes)
    for rows in slices(len(term), step):
        moves = middle + radius * nodes[:, None] - term[rows]
        series = to_series @ rises(moves, everyone[rows])
        # A series fits if its last coefficients are close to 0.
        sizes = np.abs(series)
        fits = sizes[-2:].max(axis=0) <= _SERIES_TOLERANCE * (1 + sizes.max(axis=0))
        matched[rows] = fits
        by_row[rows] = means @ series
        total_series += series[:, fits] @ weights[rows][fits]
    return by_row, chebyshev.chebval(points, total_series), everyone[~matched]
