"""The last step of a model: from raw sums, of shape (..., width), to each method's output."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from permimp._utils.arrays import Array

Link: TypeAlias = Callable[[Array], Array]


@dataclass(frozen=True)
class Links:
    """``by_method`` gives each method's output from the raw sums.

    A label changes in a jump. For such a method, ``to_boundary`` gives the distance to the next.
    """

    by_method: dict[str, Link]
    to_boundary: dict[str, Link] = field(default_factory=dict)

    def on(self, before: Link) -> "Links":
        """Return the links that apply ``before`` first."""

        def chain(functions: dict[str, Link]) -> dict[str, Link]:
            return {name: _compose(function, before) for name, function in functions.items()}

        return Links(chain(self.by_method), chain(self.to_boundary))


def _compose(outer: Link, inner: Link) -> Link:
    return lambda raw: outer(inner(raw))


def identity(raw: Array) -> Array:
    return raw


def sigmoid(raw: Array) -> Array:
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-raw))


def normalise(scores: Array) -> Array:
    return scores / scores.sum(axis=-1, keepdims=True)


def softmax(raw: Array) -> Array:
    return normalise(np.exp(raw - raw.max(axis=-1, keepdims=True)))


def both_classes(positive: Array) -> Array:
    return np.moveaxis(np.array([1 - positive[..., 0], positive[..., 0]]), 0, -1)


def logistic(raw: Array) -> Array:
    """Give class probabilities, from one log-odds or from one score per class."""
    return both_classes(sigmoid(raw)) if raw.shape[-1] == 1 else softmax(raw)


def against_the_rest(raw: Array) -> Array:
    """Give class probabilities, from the log-odds of each class against all the others."""
    if raw.shape[-1] == 1:
        return logistic(raw)
    scores = sigmoid(raw)
    return normalise(np.where(scores.any(axis=-1, keepdims=True), scores, 1))  # all may underflow


def winner(raw: Array) -> Array:
    return (raw[..., 0] > 0).view(np.uint8) if raw.shape[-1] == 1 else raw.argmax(axis=-1)


def lead(raw: Array) -> Array:
    """Return by how much the winner wins."""
    if raw.shape[-1] == 1:
        return np.abs(raw[..., 0])
    first = raw[..., 0]
    second = np.full(raw.shape[:-1], -np.inf)
    for k in range(1, raw.shape[-1]):
        second = np.maximum(second, np.minimum(first, raw[..., k]))
        first = np.maximum(first, raw[..., k])
    return first - second


def for_regression(link: Link = identity) -> Links:
    return Links({"predict": link})


def for_classification(classes: Any, probabilities: Link | None = logistic) -> Links:
    """For raw sums that are a decision function."""
    labels = np.asarray(classes)
    by_method: dict[str, Link] = {
        "predict": lambda raw: labels.take(winner(raw)),
        "decision_function": identity,
    }
    if probabilities:
        by_method["predict_proba"] = probabilities
    return Links(by_method, to_boundary={"predict": lead})


def with_both_classes(link: Link) -> Link:
    """Widen a link that gives only the second of two classes."""
    return lambda raw: both_classes(link(raw)) if raw.shape[-1] == 1 else link(raw)
