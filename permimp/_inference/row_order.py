"""A test for rows that are like their neighbours, as in a time series."""

import numpy as np

from permimp._data import Dataset, as_array, factorize
from permimp._utils.arrays import Array

_HARMLESS_CORRELATION = 0.05  # a standard error is then too small by 5% at most


def serial_scores(terms: Array, sums_of_squares: Array) -> Array:
    """Tell how alike each group's neighbouring terms are, as a standard normal score.

    The products of neighbours have a mean of 0 if the rows are independent. Their sum is divided
    by the root of their own squares, so that one huge pair cannot give a high score. That is
    needed only where the correlation is large enough to matter. Other groups get at most 0.
    """
    with np.errstate(all="ignore"):
        correlations = np.einsum("gi,gi->g", terms[:, 1:], terms[:, :-1]) / sums_of_squares
    correlations[~np.isfinite(correlations)] = 0
    scores = correlations.clip(max=0) * np.sqrt(terms.shape[1])
    for group in np.flatnonzero(correlations >= _HARMLESS_CORRELATION):
        products = terms[group, 1:] * terms[group, :-1] / sums_of_squares[group]
        scores[group] = products.sum() / np.sqrt(np.square(products).sum())
    return scores


def serial_score_of_blocks(sums: Array) -> float:
    """The same for the sums over a few blocks. Centring them lowers their correlation by 1 / n."""
    correlation = np.sum(sums[1:] * sums[:-1]) / (np.square(sums).sum() or 1)
    return (correlation + 1 / len(sums)) * np.sqrt(len(sums))


def is_sorted_by_target(data: Dataset, order: Array | None) -> bool:
    """Rows that are sorted by y are like their neighbours, and may still be independent."""
    y = as_array(data.y)
    if y.shape[:1] != (y.size,):
        return False
    y = y.ravel() if order is None else y.ravel()[order]
    if y.dtype.names:  # an event and a time
        y = y[y.dtype.names[-1]]
    if y.dtype.kind not in "fiub":
        y = factorize(y)
    if (y[1:] >= y[:-1]).all() or (y[1:] <= y[:-1]).all():
        return True
    # Classes may also follow one another in any order, each in a single run.
    first_of_run = y[np.append(True, y[1:] != y[:-1])]
    return 2 * len(first_of_run) < len(y) and len(np.unique(first_of_run)) == len(first_of_run)
