"""The rule of ``threshold="auto"``: which importances stand out from noise."""

import numpy as np

from permimp._results.importance import ImportanceResult
from permimp._utils.arrays import Array

_ALPHA = 0.05
_BEYOND = 2  # times the reach of noise
_ERRATIC = 5  # times the usual standard error of a negative importance


def above_noise(result: ImportanceResult) -> Array:
    """Mark the groups whose importance is significant, or well beyond the reach of noise."""
    is_beyond = result.importances_mean > _BEYOND * _reach_of_noise(result)
    if result.standard_error is None and result.null_importances is None:
        return is_beyond
    return is_beyond | (result.p_values() <= _ALPHA)


def clusters_above_noise(clusters: ImportanceResult, singles: ImportanceResult) -> Array:
    """Mark the clusters that matter. Noise reaches further in a cluster, so prefer their test."""
    if clusters.standard_error is None:
        return clusters.importances_mean > _BEYOND * _reach_of_noise(singles)
    return clusters.p_values() <= _ALPHA


def _reach_of_noise(result: ImportanceResult) -> float:
    """Return the size of the most negative importance, since only noise gives such a one."""
    means = result.importances_mean
    is_negative = np.isfinite(means) & (means < 0)
    if result.standard_error is None:
        return -means.min(initial=0, where=is_negative)

    errors = np.nan_to_num(result.standard_error, posinf=0)  # 0 if it is unknown
    # A value with a huge error says nothing of the others.
    is_negative &= errors <= _ERRATIC * _median(errors[is_negative])
    # Among few columns, noise may happen to be all positive. Its errors still show its size.
    is_doubtful = (errors > 0) & (result.p_values() > _ALPHA)
    return max(-means.min(initial=0, where=is_negative), _median(errors[is_doubtful]))


def _median(values: Array) -> float:
    return float(np.median(values)) if len(values) else 0.0
