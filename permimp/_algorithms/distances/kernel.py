"""Kernel machines. All but RBF are a layer with one hidden unit per support vector."""

from collections.abc import Callable
from itertools import combinations
from typing import Any

import numpy as np

from permimp._algorithms import heads
from permimp._algorithms.base import Algorithm, OutputRequest, Unknown
from permimp._algorithms.distances.radial import Radial
from permimp._algorithms.linear.first_layer import Layer, Network
from permimp._algorithms.numeric_input import dense, rounding_of
from permimp._models.kinds import prediction_kind
from permimp._utils.arrays import Array
from permimp._utils.errors import Declined

_CLASSIFIERS = ("sklearn.SVC", "sklearn.NuSVC")
_MOST_CLASSES = 40  # our work grows with the pairs of classes
_REGRESSORS = ("sklearn.SVR", "sklearn.NuSVR")


def kernel(request: OutputRequest) -> Algorithm:
    model, head = request.model.core, heads.regression_head()
    if prediction_kind(model) == "sklearn.KernelRidge":
        vectors, gamma = dense(model.X_fit_), model.gamma
        gamma = 1 / vectors.shape[1] if gamma is None else gamma
        duals, intercept = model.dual_coef_.reshape(len(vectors), -1), 0.0
    elif prediction_kind(model) in _CLASSIFIERS + _REGRESSORS:
        vectors, gamma = dense(model.support_vectors_), model._gamma  # what "scale" came to
        duals, intercept = dense(model.dual_coef_).T, model.intercept_
        if prediction_kind(model) in _CLASSIFIERS and len(model.classes_) == 2:
            head = heads.classification_head(model.classes_, None)
        elif prediction_kind(model) in _CLASSIFIERS:
            if len(model.classes_) > _MOST_CLASSES and not request.insisted:
                raise Declined(f"with over {_MOST_CLASSES} classes, the model itself is faster")
            duals, head = _one_against_one(model, duals)
    else:
        raise Unknown("the model is not one of scikit-learn's kernel machines")

    if model.kernel == "rbf":
        return Radial(request, vectors, gamma, duals, intercept, head)
    rounding, vectors = rounding_of(vectors), vectors.astype(float)
    activate = _activation(model)

    def rest(hidden: Array) -> Array:
        return activate(hidden) @ duals + intercept

    if model.kernel == "linear":
        weights = vectors.T @ duals
        network = Network(weights, np.asarray(intercept), heads.identity, head, rounding)
    else:
        network = Network(gamma * vectors.T.copy(), np.asarray(model.coef0), rest, head, rounding)
    return Layer(request, "kernel", network)


def _activation(model: Any) -> Callable[[Array], Array]:
    if model.kernel in ("poly", "polynomial"):
        return lambda hidden: _power(hidden, model.degree)
    if model.kernel not in ("sigmoid", "linear"):
        raise Declined(f"it does not know kernel={model.kernel!r}")
    return lambda hidden: np.tanh(hidden, out=hidden)


def _power(base: Array, degree: float) -> Array:
    """NumPy's own power is slow for a negative base."""
    if degree < 3 or degree != int(degree):
        return base**degree
    return _power(base, degree - 1) * base


def _one_against_one(model: Any, duals: Array) -> tuple[Array, heads.Head]:
    """Return one column of dual coefficients for each pair of classes, and the vote on them."""
    n_classes = len(model.classes_)
    owner = np.repeat(np.arange(n_classes), model.n_support_)
    pairs = list(combinations(range(n_classes), 2))
    columns = [duals[:, j - 1] * (owner == i) + duals[:, i] * (owner == j) for i, j in pairs]
    first, second = (np.eye(n_classes)[list(side)] for side in zip(*pairs, strict=True))

    def votes(raw: Array) -> Array:
        return (raw > 0) @ first + (raw <= 0) @ second

    def decision(raw: Array) -> Array:
        confidence = raw @ (first - second)
        return votes(raw) + confidence / (3 * (np.abs(confidence) + 1))

    def margin(raw: Array) -> Array:
        nearest = np.abs(raw).min(axis=-1)
        return np.minimum(nearest, heads.lead(decision(raw))) if model.break_ties else nearest

    ballot = decision if model.break_ties else votes
    links = {"predict": lambda raw: model.classes_[ballot(raw).argmax(axis=-1)]}
    if model.decision_function_shape == "ovo":
        head = heads.Head(links | {"decision_function": heads.identity}, {"predict": margin})
    else:
        margins: dict[str, heads.Link] = {"predict": margin, "decision_function": margin}
        head = heads.Head(links | {"decision_function": decision}, margins)
    return np.column_stack(columns), head
