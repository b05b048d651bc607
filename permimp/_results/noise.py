"""The rule of ``threshold="auto"``: which importances stand out from noise."""

import numpy as np

from permimp._results.importance import ImportanceResult
from permimp._utils.arrays import Array

_ALPHA = 0.05
_BEYOND = 2  # times the size of the most negative importance
_ERRATIC = 5  # times the usual standard error of a negative importance


def above_noise(result: ImportanceResult) -> Array:
    """Mark the groups whose importance is significant, or well beyond what noise has reached."""
    is_beyond = result.importances_mean > _reach_of_noise(result)
    if result.standard_error is None and result.null_importances is None:
        return is_beyond
    return is_beyond | (result.p_values() <= _ALPHA)


def clusters_above_noise(clusters: ImportanceResult, singles: ImportanceResult) -> Array:
    """Mark the clusters that matter. Noise reaches further in a cluster, so prefer their test."""
    if clusters.standard_error is None:
        return clusters.importances_mean > _reach_of_noise(singles)
    return clusters.p_values() <= _ALPHA


def _reach_of_noise(result: ImportanceResult) -> float:
    """Only noise gives a negative importance. One with a huge error says nothing of the others."""
    means = result.importances_mean
    is_noise = np.isfinite(means) & (means < 0)
    if result.standard_error is not None and is_noise.any():
        errors = np.nan_to_num(result.standard_error)  # a withheld one is NaN
        is_noise &= errors <= _ERRATIC * np.median(errors[is_noise])
    return -_BEYOND * means.min(initial=0, where=is_noise)
