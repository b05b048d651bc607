"""Confidence intervals and p-values, from standard errors."""

import numpy as np
from scipy import special, stats

from permimp._utils.arrays import Array
from permimp._utils.errors import warn

_STRETCH = 2  # tuned by simulation, at the level 0.95

_FEW_NEGATIVES = 100


def interval(means: Array, errors: Array, dof: Array, skew: Array | None, level: float) -> Array:
    """Return Student's interval, stretched on the side of the long tail.

    A sample that lacks the tail's rare rows gives a low value and a small error at once.
    """
    quantile = special.stdtrit(dof, (1 + level) / 2)
    margins = np.outer(quantile * errors, [-1, 1])
    if skew is not None:
        z = np.outer(skew * quantile, [-1, 1]).clip(0)
        margins *= 1 + z / 2 + _STRETCH * z**2
    return means[:, None] + margins


def t_p_values(means: Array, errors: Array, dof: Array) -> Array:
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where((means == 0) & (errors == 0), 1.0, stats.t.sf(means / errors, dof))


def mirror_p_values(means: Array) -> Array:
    negative = means[means < 0]
    if not len(negative):
        raise ValueError(
            'method="mirror" builds its null distribution from the negative importances, and '
            "there are none. It needs very many columns; use another method."
        )
    if len(negative) < _FEW_NEGATIVES:
        warn(
            f'Only {len(negative)} importances are negative. The p-values of method="mirror" '
            f"are coarse with fewer than {_FEW_NEGATIVES}."
        )
    null = np.sort(np.concatenate([negative, means[means == 0], -negative]))
    return 1 - np.searchsorted(null, means) / len(null)


def null_p_values(observed: Array, null: Array, family: str | None) -> Array:
    """Compare each observed value with its row of ``null``, or with a distribution fitted to it."""
    counted = (1 + (null >= observed[:, None]).sum(axis=1)) / (1 + null.shape[1])
    if family is None:
        return counted
    varied = np.ptp(null, axis=1) > 0  # nothing can be fitted to a constant
    null = null[varied]
    observed = observed[varied]
    if family != "normal" and (null.min(initial=1) < 0 or (family == "lognormal" and 0 in null)):
        raise ValueError(
            f"method={family!r} needs positive null importances, but the least is {null.min():g}. "
            'Use method="normal" or None.'
        )
    if family == "lognormal":
        null = np.log(null)
        observed = np.log(np.maximum(observed, np.finfo(float).tiny))
    mean = null.mean(axis=1)
    variance = null.var(axis=1)
    if family == "gamma":
        counted[varied] = stats.gamma.sf(observed, mean**2 / variance, scale=variance / mean)
    else:
        counted[varied] = stats.norm.sf(observed, mean, np.sqrt(variance))
    return counted


def correct(p_values: Array, correction: str | None) -> Array:
    """Adjust for testing many groups, after Benjamini and Hochberg, or Holm."""
    if correction is None:
        return p_values
    count = len(p_values)
    order = np.argsort(p_values)
    ranked = p_values[order]
    ranks = np.arange(1, count + 1)
    if correction == "holm":
        ranked = np.maximum.accumulate(ranked * ranks[::-1])
    else:
        ranked = np.fmin.accumulate((ranked * count / ranks)[::-1])[::-1]
    adjusted = np.empty(count)
    adjusted[order] = np.minimum(ranked, 1)
    return adjusted
