"""The held-out score against the number of groups, and the size that it points to."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from permimp._data import RowLabels
from permimp._inference.standard_errors import LEAST_LABELS
from permimp._scoring.metrics.metric import Metric
from permimp._utils.arrays import Array


@dataclass(frozen=True)
class FoldCurve:
    """One fold's scores, smallest size first. Only a per-row loss has the last two fields."""

    scoring: str  # the metric, in words
    scores: Array
    rows: Array
    losses: Array | None = None  # sizes × rows, weighted
    mass: Array | None = None  # each row's share of the metric's denominator, with mean 1

    @classmethod
    def of(cls, metrics: Sequence[Metric], rows: Array) -> Self:
        first = metrics[0]
        name = first.title or first.name
        if first.title and first.is_loss:
            name += ", negated"
        scores = np.array([metric.baseline for metric in metrics])
        losses = []
        for metric in metrics:
            rule = metric.by_row
            if rule is None:
                return cls(name, scores, rows)
            losses.append(rule.weights * metric.row_losses())
            mass = rule.weights if rule.mass is None else rule.mass  # the same at every size
        return cls(name, scores, rows, np.array(losses), mass)


def choose_size(folds: Sequence[FoldCurve], rule: str, labels: RowLabels | None = None) -> int:
    """Return the place of the best size, or of the smallest within one standard error of it."""
    scores = np.array([fold.scores for fold in folds])
    best = int(scores.mean(axis=0).argmax())
    if rule == "best":
        return best
    gaps = scores[:, best, None] - scores  # folds × sizes
    terms = _error_terms(folds, gaps, best, labels)
    n_units = len(terms)
    variance = np.square(terms).sum(axis=0) * n_units / max(n_units - 1, 1)
    return int(np.argmax(gaps.mean(axis=0) <= np.sqrt(variance)))


def _error_terms(
    folds: Sequence[FoldCurve], gaps: Array, best: int, labels: RowLabels | None
) -> Array:
    """Return what each unit of evidence adds to the error of the mean gaps, as units × sizes.

    A unit is a label or else a row, however often it is held out. If the metric has no loss for
    each row, a unit is a fold.
    """
    mean_gaps = gaps.mean(axis=0)
    by_row = []
    for fold in folds:
        if fold.losses is None or fold.mass is None:
            return (gaps - mean_gaps) / len(folds)
        row_gaps = fold.losses - fold.losses[best]
        by_row.append((row_gaps - np.outer(mean_gaps, fold.mass)) / len(fold.rows))

    units = np.concatenate([fold.rows for fold in folds])
    if labels is not None and labels.n_labels >= LEAST_LABELS:
        units = labels.codes[units]
    units = np.unique(units, return_inverse=True)[1]
    by_unit = [np.bincount(units, terms) for terms in np.hstack(by_row)]
    return np.transpose(by_unit) / len(folds)
