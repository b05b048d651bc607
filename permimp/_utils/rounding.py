"""Comparing numbers that may differ by rounding. The tolerances of all the checks are here."""

from typing import NamedTuple

import numpy as np

from permimp._utils.arrays import Array, largest_by_row, slices


class Tolerance(NamedTuple):
    """A relative difference that rounding can explain, by the precision of the arithmetic."""

    float32: float
    float64: float

    def of(self, is_float32: bool) -> float:
        return self.float32 if is_float32 else self.float64


# Our outputs against the model's. The sums are long, and are added in another order.
OUTPUTS = Tolerance(float32=1e-4, float64=1e-8)
# The outputs of a wrapper's member. It is tighter, since the wrapper may magnify a difference.
MEMBER_OUTPUTS = Tolerance(float32=1e-5, float64=1e-9)
# What a Pipeline's steps make of the same row in two batches, relative to the column's spread.
TRANSFORMED_VALUES = Tolerance(float32=1e-4, float64=1e-9)
# Our score against the real scorer's. It is looser, since a log or a ratio magnifies rounding.
SCORES = Tolerance(float32=1e-4, float64=1e-6)

# What a model has stored of its training rows against the same rows now. It may be in float32.
STORED_ROWS = 1e-4

# A score may also be off by an absolute amount.
SCORE_SLACK = 1e-7
RANK_SCORE_SLACK = 5e-4  # the model's own rounding may split a tie that we keep

LAST_BITS = 16  # rounding errors, by which one sum may differ when it is added in another order

_FLOAT32_NOISE = 1e-4  # of the spread of the outputs
_OUTLIER_RATIO = 256  # a tolerance follows the largest size, up to so many times the usual one
_ROWS_AT_ONCE = 2**16  # since a comparison makes several copies


def agree(ours: Array, theirs: Array, tolerance: float, scale: float | None = None) -> bool:
    """Compare outputs, allowing ``tolerance`` relative to each and to the ``scale`` of them all."""
    if ours.shape != theirs.shape:
        return False
    if np.all(ours == theirs):
        return True
    if theirs.dtype.kind != "f":
        return False
    scale = scale_of(theirs) if scale is None else scale
    return all(
        np.allclose(ours[k], theirs[k], rtol=tolerance, atol=tolerance * scale, equal_nan=True)
        for k in slices(len(ours), _ROWS_AT_ONCE)
    )


def precision_of(outputs: Array) -> float:
    """Return the relative rounding error of outputs, which may be float32 in a wider dtype."""
    if outputs.dtype == np.float64:
        with np.errstate(over="ignore"):
            fit_float32 = np.array_equal(outputs.astype(np.float32), outputs, equal_nan=True)
        if fit_float32 and (outputs != np.rint(outputs)).any():
            return float(np.finfo(np.float32).eps)
    return float(np.finfo(outputs.dtype).eps)


def noise_of(outputs: Array) -> float:
    """Return by how much another batch may round these outputs differently.

    The second term is for a model that computes in float32 and then goes on in float64.
    """
    last_bits = LAST_BITS * precision_of(outputs) * scale_of(outputs)
    return last_bits + _FLOAT32_NOISE * _spread_of(outputs)


def most_noise_of(outputs: Array) -> float:
    """Return a bound on ``noise_of``, which takes far less time."""
    precision = max(np.finfo(outputs.dtype).eps, np.finfo(np.float32).eps)
    largest = np.abs(outputs).max(initial=0, where=np.isfinite(outputs))
    return (LAST_BITS * float(precision) + 2 * _FLOAT32_NOISE) * float(largest)


def _spread_of(outputs: Array) -> float:
    """Return how far the outputs lie from their middle, without being led by a few huge ones.

    Equal distances count once. Otherwise, if most rows were copies of one row, the usual distance
    would be only their rounding error.
    """
    finite = np.where(np.isfinite(outputs), outputs, 0).reshape(len(outputs), -1)
    distances = np.unique(largest_by_row(np.abs(finite - np.median(finite, axis=0))))
    usual = distances[min(len(distances) // 2 + 1, len(distances) - 1)]  # just above the median
    return min(float(distances[-1]), _OUTLIER_RATIO * float(usual))


def scale_of(outputs: Array) -> float:
    """Return the size of the largest output, or less if it dwarfs the smallest tenth of the rows.

    Tolerances follow it. A code such as 999999999 must not make all other rows look alike.
    """
    sizes = largest_by_row(np.abs(outputs))
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    if not len(sizes):
        return 0.0
    tenth = len(sizes) // 10
    return min(float(sizes.max()), _OUTLIER_RATIO * float(np.partition(sizes, tenth)[tenth]))
