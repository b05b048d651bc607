"""Confidence intervals and p-values, from standard errors."""

import numpy as np
from scipy import special, stats

from permimp._utils.arrays import Array
from permimp._utils.errors import warn

_STRETCH = 2  # tuned by simulation, at the level 0.95

_FEW_NEGATIVES = 100

# This share of the usual spread is added to that of each group's null values. Without it, a lone
# small value among zeros, as a lasso gives, would stand out as much as a huge one.
_ADDED_SPREAD = 0.1


def interval(means: Array, errors: Array, dof: Array, skew: Array | None, level: float) -> Array:
    """Return Student's interval, stretched on the side of the long tail.

    A sample that lacks the tail's rare rows gives a low value and a small error at once.
    """
    quantile = special.stdtrit(dof, (1 + level) / 2)
    reaches = np.outer(quantile * errors, [-1, 1])
    if skew is not None:
        z = np.outer(skew * quantile, [-1, 1]).clip(0)
        reaches *= 1 + z / 2 + _STRETCH * z**2
    return means[:, None] + reaches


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


def null_p_values(observed: Array, null: Array, correction: str | None) -> Array:
    """Count how many of each group's null values reach the observed one.

    That cannot give less than 1 / (1 + permutations), which no correction for many groups
    survives. So for a correction, a value above all of its own is ranked among those of all groups.
    """
    n_reached = (null >= observed[:, None]).sum(axis=1)
    counted = (1 + n_reached) / (1 + null.shape[1])
    scores = _standardised(np.column_stack([observed, null]))
    all_null = np.sort(scores[:, 1:], axis=None)
    pooled = (1 + len(all_null) - all_null.searchsorted(scores[:, 0])) / (1 + len(all_null))
    finer = np.where(n_reached == 0, np.minimum(counted, pooled), counted)
    p_values = np.maximum(correct(finer, correction), counted)
    return np.where(np.isnan(observed), np.nan, p_values)


def _standardised(values: Array) -> Array:
    """The observed value is treated like the others, so that Holm's correction keeps its level."""
    spreads = values.std(axis=1, keepdims=True)
    usual = np.median(spreads[spreads > 0]) if (spreads > 0).any() else 1
    scores = (values - values.mean(axis=1, keepdims=True)) / (spreads + _ADDED_SPREAD * usual)
    return np.nan_to_num(scores)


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
