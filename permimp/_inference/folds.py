"""The variance of a mean over folds, with its degrees of freedom."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from permimp._inference.standard_errors import (
    N_BATCHES,
    Evidence,
    SamplingVariance,
    effective_count,
)
from permimp._utils.arrays import Array

_SHARED_ROWS_FACTOR = 1.35  # tuned by simulation, with 5 folds
LEAST_LABELS_IN_FOLD = 3  # for an error of its own: two labels always get equal sums


def training_factor(folds: Sequence[tuple[Array, Array]], of_learner: bool) -> float:
    """Return a factor on the variance, since each fold's held-out rows train the other models.

    An interval for the learner, and not for the fitted models, takes the factor of Nadeau and
    Bengio: ``1 + K / (K - 1)`` for K folds.
    """
    if of_learner:
        n_held_out = len(np.unique(np.concatenate([test for _, test in folds])))
        return 1 + n_held_out / float(np.mean([len(train) for train, _ in folds]))
    return _SHARED_ROWS_FACTOR if len(folds) > 1 else 1.0


def _reuse(held_out: Array) -> float:
    """Return how often a row is held out, on average. It is evidence only once."""
    return len(held_out) / len(np.unique(held_out))


def few_labels_factors(counts: Array) -> Array:
    """Return a factor on the error of each fold, given how many labels it holds out.

    The k labels of a fold are also its donors, which costs a second degree of freedom. For a
    useless column that is constant within a label, the variance is too low by (k - 2) / (k - 1).
    """
    counts = counts.clip(LEAST_LABELS_IN_FOLD)
    return np.sqrt((counts - 1) / (counts - 2))


def pool_serial(scores: Array, held_out: Array) -> Array:
    """Join the folds' standard normal scores (folds × groups) into one for each group."""
    return scores.sum(axis=0) / np.sqrt(len(scores) * _reuse(held_out))


def pool_separate(errors: Array, dofs: Array, held_out: Array) -> tuple[Array, Array]:
    """Pool folds that are separate evidence. ``errors`` and ``dofs`` are folds × groups."""
    reuse = _reuse(held_out)
    variance = np.square(errors).sum(axis=0) / len(errors) ** 2 * reuse
    return variance, np.maximum((dofs + 1).sum(axis=0) / reuse - 1, 1)


def pool_shared_labels(batches: Array, labels: Array) -> tuple[Array, Array]:
    """Pool folds that hold out rows of the same label, and so err in the same direction.

    ``batches`` is folds × groups × batches, and ``labels`` are those of all held-out rows.
    """
    variance = np.square(batches.mean(axis=0)).sum(axis=1)
    count = effective_count(labels % N_BATCHES)
    if batches.any():  # a custom metric has only one batch for each of its few parts
        count = min(count, int(batches.any(axis=(0, 1)).sum()))
    return variance, np.full(len(variance), max(count - 1, 1.0))


def pool_as_observations(means: Array, held_out: Array) -> SamplingVariance:
    """Count each fold once, as when each holds out one label. ``means`` is folds × groups."""
    terms = (means - means.mean(axis=0)).T
    sampling = SamplingVariance.of(terms, len(means), Evidence())
    reuse = _reuse(held_out)
    dof = np.maximum((sampling.dof + 1) / reuse - 1, 1)
    return replace(sampling, variance=sampling.variance * reuse, dof=dof)
