"""The standard error of a mean over folds."""

from collections.abc import Sequence

import numpy as np

from permimp._inference.standard_errors import N_BATCHES
from permimp._utils.arrays import Array

_SHARED_ROWS_FACTOR = 1.35  # tuned by simulation, with 5 folds


def training_factor(folds: Sequence[tuple[Array, Array]], of_learner: bool) -> float:
    """Return the factor on the variance, for one fold's held-out rows training the others' models.

    An interval for the learner, and not for the fitted models, takes the factor of Nadeau and
    Bengio: ``1 + K / (K - 1)`` for K folds.
    """
    if of_learner:
        n_held_out = len(np.unique(np.concatenate([test for _, test in folds])))
        return 1 + n_held_out / float(np.mean([len(train) for train, _ in folds]))
    return _SHARED_ROWS_FACTOR if len(folds) > 1 else 1.0


def pool_separate(errors: Array, dofs: Array, held_out: Array) -> tuple[Array, Array]:
    """Return the variance and the degrees of freedom, from errors as folds × groups.

    A row that is ``held_out`` several times is evidence only once.
    """
    reuse = len(held_out) / len(np.unique(held_out))
    variance = np.square(errors).sum(axis=0) / len(errors) ** 2 * reuse
    return variance, np.maximum((dofs + 1).sum(axis=0) / reuse - 1, 1)


def pool_shared_labels(batches: Array, labels: Array) -> tuple[Array, Array]:
    """The same if a label is held out in several folds, which then err in the same direction.

    ``batches`` is folds × groups × batches, and ``labels`` are those of all held-out rows.
    """
    variance = np.square(batches.mean(axis=0)).sum(axis=1)
    shares = np.bincount(labels % N_BATCHES) / len(labels)
    return variance, np.full(len(variance), max(1 / np.square(shares).sum() - 1, 1))


def fold_terms(means: Array) -> Array:
    """Count each fold once, as when each holds one label. ``means`` is folds × groups."""
    return (means - means.mean(axis=0)).T
