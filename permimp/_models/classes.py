"""The classes that a model's columns of probabilities stand for."""

from typing import Any

import numpy as np

from permimp._utils.arrays import Array
from permimp._utils.errors import listing

_LEAST_ROWS = 20  # to tell from the probabilities how the labels are counted


def classes_of(estimator: Any) -> Any:
    """Return an array, a list of arrays for several targets, or None."""
    classes = getattr(estimator, "classes_", None)
    if classes is None or isinstance(classes, np.ndarray):
        return classes
    several = isinstance(classes, list) and all(np.ndim(item) == 1 for item in classes)
    return [*map(np.asarray, classes)] if several else np.asarray(classes)


def infer_classes(y: Array, scores: Array | None, earlier: Array | None) -> Array:
    """Match the labels in y, and those seen ``earlier``, to the columns of ``scores``.

    If the counts differ, only labels that are themselves column numbers can be placed.
    """
    if y.size != len(y):
        return np.arange(y.shape[1])
    present = np.unique(y) if earlier is None else np.union1d(y, earlier)
    if scores is None:
        return present
    if scores.size == len(scores):
        scores = np.column_stack([1 - scores.ravel(), scores.ravel()])
    width = scores.shape[1]
    if len(present) == width:
        return present
    numbers = set(present.tolist()) <= set(range(max(width, len(present))))
    if numbers and not _fit_another_column(y.ravel().astype(int), scores):
        return np.arange(width).astype(y.dtype)
    problem = "The model has no column for some of them."
    if len(present) < width:
        unused = np.sort(np.argsort(scores.mean(axis=0))[: width - len(present)]).tolist()
        problem = (
            f"A class is absent from these rows, probably that of column {listing(unused)}, so "
            "the columns cannot be matched to the labels."
        )
    raise ValueError(
        f"The model gives probabilities for {width} classes but does not name them, and y has "
        f"the {len(present)} classes {listing(present.tolist())}. {problem} Pass an estimator "
        "with classes_, or its predict_proba method itself, or rows with every class."
    )


def _fit_another_column(labels: Array, scores: Array) -> bool:
    """Tell whether the labels look counted from 1 or from -1, rather than from 0."""
    if len(labels) < _LEAST_ROWS or labels.max() >= scores.shape[1]:
        return False
    fit = {
        shift: scores[np.arange(len(labels)), labels + shift].mean()
        for shift in (0, -1, 1)
        if labels.min() + shift >= 0 and labels.max() + shift < scores.shape[1]
    }
    return max(fit.values()) > fit[0]
