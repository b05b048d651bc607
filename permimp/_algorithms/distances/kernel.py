"""Kernel machines and Gaussian processes. All but RBF are a layer with one unit per vector."""

from collections.abc import Callable
from itertools import combinations, product
from typing import Any, NamedTuple

import numpy as np

from permimp._algorithms import links
from permimp._algorithms.base import Algorithm, OutputRequest, Unknown
from permimp._algorithms.distances.radial import Machine, Radial
from permimp._algorithms.linear.first_layer import Layer, Network
from permimp._algorithms.raw_scores import (
    check_room_for_model,
    check_room_for_sums,
    dense,
    rounding_of,
)
from permimp._models.wrappers import kind_of, prediction_kind
from permimp._utils.arrays import Array
from permimp._utils.errors import Declined

_CLASSIFIERS = ("sklearn.SVC", "sklearn.NuSVC")
_REGRESSORS = ("sklearn.SVR", "sklearn.NuSVR")
_KERNELS = ("linear", "poly", "polynomial", "rbf", "sigmoid")
_MOST_CLASSES = 40  # our work grows with the pairs of classes


def kernel(request: OutputRequest) -> Algorithm:
    model = request.model.core
    kind = prediction_kind(model)
    if kind == "sklearn.GaussianProcessRegressor":
        return Radial(request, _checked(request, _read_gaussian_process(model)))
    if kind not in ("sklearn.KernelRidge", *_CLASSIFIERS, *_REGRESSORS):
        raise Unknown("the model is not one of scikit-learn's kernel machines")
    if model.kernel not in _KERNELS:
        raise Declined(f"it does not know kernel={model.kernel!r}")
    machine = _read_ridge(model) if kind == "sklearn.KernelRidge" else _read_svm(request, kind)
    if model.kernel == "rbf":
        return Radial(request, _checked(request, machine))
    _checked(request, machine, is_copied=model.kernel != "linear")
    return Layer(request, "kernel", _as_network(model, machine))


def _checked(request: OutputRequest, machine: Machine, is_copied: bool = True) -> Machine:
    check_room_for_sums(request.table, machine.duals.shape[1])
    if is_copied:
        check_room_for_model(machine.vectors.size + machine.duals.size)
    return machine


class _Term(NamedTuple):
    """``factor * exp(-gamma * squared distance)``, which is a constant if gamma is 0."""

    factor: float
    gamma: Any


def _read_gaussian_process(model: Any) -> Machine:
    """Its mean is that of a kernel machine, for a kernel of one RBF, constants and white noise."""
    terms = _terms_of(model.kernel_)
    radial = [term for term in terms if np.any(term.gamma)]
    if len(radial) != 1:
        raise Declined(f"it knows only kernels with one RBF, not {model.kernel_}")
    constant = sum(term.factor for term in terms if not np.any(term.gamma))
    vectors = np.asarray(model.X_train_, dtype=float)
    duals = model.alpha_.reshape(len(vectors), -1) * model._y_train_std
    return Machine(
        vectors=vectors,
        gamma=radial[0].gamma,
        duals=radial[0].factor * duals,
        intercept=constant * duals.sum(axis=0) + model._y_train_mean,
        output_links=links.for_regression(),
    )


def _terms_of(kernel: Any) -> list[_Term]:
    """Multiply out a Gaussian process's kernel."""
    kind = kind_of(kernel)
    if kind == "sklearn.Sum":
        return _terms_of(kernel.k1) + _terms_of(kernel.k2)
    if kind == "sklearn.Product":
        pairs = product(_terms_of(kernel.k1), _terms_of(kernel.k2))
        return [_Term(a.factor * b.factor, a.gamma + b.gamma) for a, b in pairs]
    if kind == "sklearn.RBF":
        return [_Term(1.0, 0.5 / np.square(kernel.length_scale))]
    if kind == "sklearn.ConstantKernel":
        return [_Term(kernel.constant_value, 0.0)]
    if kind == "sklearn.WhiteKernel":  # it is 0 between new rows and training rows
        return []
    raise Declined(f"it does not know the kernel {type(kernel).__name__}")


def _read_ridge(model: Any) -> Machine:
    vectors = dense(model.X_fit_)
    return Machine(
        vectors=vectors,
        gamma=1 / vectors.shape[1] if model.gamma is None else model.gamma,
        duals=model.dual_coef_.reshape(len(vectors), -1),
        intercept=np.zeros(1),
        output_links=links.for_regression(),
    )


def _read_svm(request: OutputRequest, kind: str) -> Machine:
    model = request.model.core
    duals = dense(model.dual_coef_).T
    if kind in _REGRESSORS:
        output_links = links.for_regression()
    elif len(model.classes_) == 2:
        output_links = links.for_classification(model.classes_, probabilities=None)
    else:
        if len(model.classes_) > _MOST_CLASSES and not request.insisted:
            raise Declined(f"with over {_MOST_CLASSES} classes, the model itself is faster")
        duals = _duals_of_pairs(model, duals)
        output_links = _one_against_one(model)
    return Machine(
        vectors=dense(model.support_vectors_),
        gamma=model._gamma,  # what "scale" or "auto" came to
        duals=duals,
        intercept=model.intercept_,
        output_links=output_links,
    )


def _as_network(model: Any, machine: Machine) -> Network:
    if model.kernel == "linear":  # the sums are linear in X too, so no hidden layer is needed
        weights = machine.vectors.T @ machine.duals.astype(float)
        bias = machine.intercept
        rest: Callable[[Array], Array] = links.identity
    else:
        weights = np.multiply(machine.vectors.T, machine.gamma, dtype=float, order="C")
        bias = np.asarray(model.coef0)

        def rest(hidden: Array) -> Array:
            if model.kernel == "sigmoid":
                values = np.tanh(hidden, out=hidden)
            else:
                values = _power(hidden, model.degree)
            return values @ machine.duals + machine.intercept

    return Network(
        weights=weights,
        bias=bias,
        rest=rest,
        output_links=machine.output_links,
        rounding=rounding_of(machine.vectors),
        widest=max(weights.shape[1], machine.duals.shape[1]),
    )


def _power(base: Array, degree: float) -> Array:
    """NumPy's own power is slow for a negative base."""
    if degree < 3 or degree != int(degree):
        return base**degree
    return _power(base, degree - 1) * base


def _duals_of_pairs(model: Any, duals: Array) -> Array:
    """Return one column of dual coefficients for each pair of classes."""
    n_classes = len(model.classes_)
    pairs = list(combinations(range(n_classes), 2))
    check_room_for_model(len(duals) * len(pairs))
    class_of = np.repeat(np.arange(n_classes), model.n_support_)
    by_pair = np.zeros((len(duals), len(pairs)))
    for pair, (i, j) in enumerate(pairs):
        # A vector has a coefficient against each class but its own.
        by_pair[class_of == i, pair] = duals[class_of == i, j - 1]
        by_pair[class_of == j, pair] = duals[class_of == j, i]
    return by_pair


def _one_against_one(model: Any) -> links.Links:
    """Each pair of classes has a sum, which votes for the first of them if it is above 0."""
    n_classes = len(model.classes_)
    pairs = np.array(list(combinations(range(n_classes), 2)))
    first = np.eye(n_classes)[pairs[:, 0]]
    second = np.eye(n_classes)[pairs[:, 1]]

    def votes(raw: Array) -> Array:
        return (raw > 0) @ first + (raw <= 0) @ second

    def decision(raw: Array) -> Array:
        """As in scikit-learn, the confidence adds under a third of a vote, to break ties."""
        confidence = raw @ (first - second)
        return votes(raw) + confidence / (3 * (np.abs(confidence) + 1))

    def predict(raw: Array) -> Array:
        scores = decision(raw) if model.break_ties else votes(raw)
        return model.classes_[scores.argmax(axis=-1)]

    def to_boundary(raw: Array) -> Array:
        nearest = np.abs(raw).min(axis=-1)
        return np.minimum(nearest, links.lead(decision(raw))) if model.break_ties else nearest

    if model.decision_function_shape == "ovo":
        return links.Links(
            by_method={"predict": predict, "decision_function": links.identity},
            to_boundary={"predict": to_boundary},
        )
    if model.decision_function_shape == "ovr":
        return links.Links(
            by_method={"predict": predict, "decision_function": decision},
            to_boundary={"predict": to_boundary, "decision_function": to_boundary},
        )
    raise Declined(f"it does not know decision_function_shape={model.decision_function_shape!r}")
