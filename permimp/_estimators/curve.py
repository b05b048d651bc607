"""The held-out score against the number of groups, and the size that it points to."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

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
        first, scores = metrics[0], np.array([metric.baseline for metric in metrics])
        name = f"{first.title}, negated" if first.title and first.is_loss else first.title
        name = name or first.name
        rules = [metric.by_row for metric in metrics if metric.by_row is not None]
        if len(rules) < len(metrics):
            return cls(name, scores, rows)
        losses = np.array([r.weights * m.row_losses() for r, m in zip(rules, metrics, strict=True)])
        mass = rules[0].weights if rules[0].mass is None else rules[0].mass
        return cls(name, scores, rows, losses, mass)


def choose_size(folds: Sequence[FoldCurve], rule: str) -> int:
    """Return the place of the best size, or of the smallest within one standard error of it."""
    scores = np.array([fold.scores for fold in folds])
    best = int(scores.mean(axis=0).argmax())
    if rule == "best":
        return best
    gaps = scores[:, best, None] - scores
    return int(np.argmax(gaps.mean(axis=0) <= _paired_errors(folds, gaps, best)))


def _paired_errors(folds: Sequence[FoldCurve], gaps: Array, best: int) -> Array:
    """Return the standard error of each size's mean gap, over rows or else over folds."""
    means = gaps.mean(axis=0)
    terms = (gaps - means) / len(folds)
    by_row = [
        (fold.losses - fold.losses[best] - np.outer(means, fold.mass)) / len(fold.rows)
        for fold in folds
        if fold.losses is not None and fold.mass is not None
    ]
    if len(by_row) == len(folds):
        # A row that is held out several times is evidence only once.
        units = np.unique(np.concatenate([fold.rows for fold in folds]), return_inverse=True)[1]
        terms = np.array([np.bincount(units, size) for size in np.hstack(by_row)]).T / len(folds)
    return np.sqrt(np.square(terms).sum(axis=0) * len(terms) / max(len(terms) - 1, 1))
