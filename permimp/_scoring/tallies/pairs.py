"""All pairs of row and donor for an additive model, without visiting each pair.

Donor k moves row i's sum by ``term[k] - term[i]``. Each function here returns the rise in loss
twice over: for each row, as the mean over donors, and for each donor, as the weighted mean over
rows.
"""

from collections.abc import Callable

import numpy as np
from numpy.polynomial import chebyshev

from permimp._utils.arrays import Array, slices
from permimp._utils.memory import Share, items_per_chunk

Rises = Callable[[Array, Array], Array]  # from moves (any × rows) and the rows' positions


def squared(term: Array, weights: Array, errors: Array, factor: float) -> tuple[Array, Array]:
    term = term - term.mean()
    # Donor k raises row i's loss by lost[i] + 2 * rest[i] * term[k] + term[k] ** 2.
    lost, rest = term * (term - 2 * errors), errors - term
    given = np.mean(weights * lost) + term * (2 * np.mean(weights * rest) + term)
    return factor * (lost + np.mean(term**2)), factor * given


def stepped(term: Array, weights: Array, rises: Rises, to_step: Array) -> tuple[Array, Array]:
    """For a loss that changes only where a row's move passes ``to_step``."""
    n_rows, cuts = len(term), term + to_step
    below, above = rises(np.array([[-np.inf], [np.inf]]), np.arange(n_rows))
    passing = 1 - np.sort(term).searchsorted(cuts, "right") / n_rows
    order = np.argsort(cuts)
    jumps = np.append(0, np.cumsum((weights * (above - below))[order]))
    given = (np.sum(weights * below) + jumps[cuts[order].searchsorted(term)]) / n_rows
    own = below + (above - below) * passing
    return own, given if own.any() else own


def smooth(term: Array, weights: Array, rises: Rises) -> tuple[Array, Array]:
    """For a loss that a polynomial in the move matches to rounding, as log loss does.

    Rows where the polynomial's last coefficients have not died away meet every distinct donor.
    """
    values, donor_codes, counts = np.unique(term, return_inverse=True, return_counts=True)
    shares, own, given = counts / len(term), np.zeros(len(term)), np.zeros(len(values))
    left, middle, radius = np.arange(len(term)), (values[0] + values[-1]) / 2, np.ptp(values) / 2
    count = int(16 + 10 * radius)  # the logistic function has poles at a distance of pi
    if count < min(len(values) / 2, 512):
        nodes, matched = chebyshev.chebpts1(count), np.zeros(len(term), dtype=bool)
        to_series = chebyshev.chebvander(nodes, count - 1).T * 2 / count
        to_series[0] /= 2
        points, step = (values - middle) / radius, items_per_chunk(8 * count, Share.CACHE)
        pieces = slices(len(values), step)
        means = sum(shares[k] @ chebyshev.chebvander(points[k], count - 1) for k in pieces)
        total = np.zeros(count)
        for rows in slices(len(term), step):
            series = to_series @ rises(middle + radius * nodes[:, None] - term[rows], left[rows])
            sizes = np.abs(series)
            matched[rows] = good = sizes[-2:].max(axis=0) <= 1e-10 * (1 + sizes.max(axis=0))
            own[rows] = means @ series
            total += series[:, good] @ weights[rows][good]
        given, left = chebyshev.chebval(points, total), left[~matched]
    for part in slices(len(left), items_per_chunk(8 * len(values), Share.CACHE)):
        block = rises(values[:, None] - term[left[part]], left[part])
        own[left[part]] = shares @ block
        given += block @ weights[left[part]]
    return own, given[donor_codes] / len(term)
