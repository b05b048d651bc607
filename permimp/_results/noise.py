"""The rule of ``threshold="auto"``: which importances stand out from noise."""

import numpy as np

from permimp._results.importance import ImportanceResult
from permimp._utils.arrays import Array

_ALPHA = 0.05


def above_noise(result: ImportanceResult) -> Array:
    """Mark the groups whose importance is significant, or more than noise has reached.

    Only noise gives a negative importance, so those show how far it reaches.
    """
    means = result.importances_mean
    reach = -means.min(initial=0, where=np.isfinite(means))
    if result.standard_error is None and result.null_importances is None:
        return means > reach
    return (means > reach) | (result.p_values() <= _ALPHA)
