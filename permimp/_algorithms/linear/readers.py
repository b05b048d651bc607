"""The models that are a sum of one term for each column, and then a head."""

from typing import Any

import numpy as np
from scipy import sparse

from permimp._algorithms import heads
from permimp._algorithms.base import Algorithm, OutputRequest, Unknown
from permimp._algorithms.linear.additive import ColumnTerms, Linear
from permimp._algorithms.linear.first_layer import read_perceptron
from permimp._algorithms.numeric_input import dense, finite_numbers, rounding_of
from permimp._data import Table, as_table
from permimp._models.affine import weights_before
from permimp._models.kinds import prediction_kind
from permimp._models.wrappers import flatten, unwrap
from permimp._utils.arrays import Array
from permimp._utils.errors import Declined

_LINEAR_ELSEWHERE = {
    f"sklearn.{name}" for name in ("LinearDiscriminantAnalysis", "LinearSVC", "LinearSVR")
}
_COUNTING_BAYES = {f"sklearn.{name}NB" for name in ("Bernoulli", "Complement", "Multinomial")}


def linear(request: OutputRequest) -> Algorithm:
    *steps, last = flatten(request.model.core)
    model, kind = unwrap(last), prediction_kind(unwrap(last))
    known = type(model).__module__.startswith("sklearn.linear_model.") or kind in _LINEAR_ELSEWHERE
    if known and hasattr(model, "coef_"):
        return _read_linear(request, steps, model)
    if not steps and kind in ("sklearn.MLPClassifier", "sklearn.MLPRegressor"):
        return read_perceptron(request)
    if not steps and kind in _COUNTING_BAYES:
        return _read_counting_bayes(request, model)
    if not steps and kind in ("sklearn.GaussianNB", "sklearn.CategoricalNB"):
        return (_Gaussian if kind == "sklearn.GaussianNB" else _Categorical)(request)
    raise Unknown("the model is not one of scikit-learn's linear models or perceptrons")


def _read_linear(request: OutputRequest, steps: list[Any], model: Any) -> Linear:
    """Affine steps before the model, such as PCA, fold into its weights."""
    coef = model.coef_.toarray() if sparse.issparse(model.coef_) else model.coef_
    weights = last_weights = np.atleast_2d(coef).T.astype(float)
    for step in reversed(steps):
        if (folded := weights_before(step, weights)) is None:
            raise Unknown(f"the step {type(step).__name__} before the linear model is not affine")
        weights = folded
    X = inputs = finite_numbers(request.table)
    if steps:
        inputs = request.table.rows()
        for step in steps:
            inputs = step.transform(inputs)
        inputs = finite_numbers(as_table(inputs))
    raw = np.asarray(inputs @ last_weights) + model.intercept_
    return Linear(request, X, weights, raw, _head(model), rounding_of(coef, X, inputs))


def _head(model: Any) -> heads.Head:
    name = type(model).__name__
    if name == "SGDOneClassSVM":
        raise Declined("it does not know outlier detectors")
    if not hasattr(model, "classes_"):
        logged = name in ("PoissonRegressor", "GammaRegressor") or (
            name == "TweedieRegressor"
            and (model.link == "log" or (model.link == "auto" and model.power > 0))
        )
        return heads.regression_head(np.exp if logged else heads.identity)
    if name == "SGDClassifier":
        link = heads.against_the_rest if model.loss == "log_loss" else None
        return heads.classification_head(model.classes_, link)
    separate = (
        getattr(model, "multi_class", "") == "ovr" or getattr(model, "solver", "") == "liblinear"
    )
    return heads.classification_head(
        model.classes_, heads.against_the_rest if separate else heads.logistic
    )


def _posterior(joint: Array) -> Array:
    """A softmax that rounds near 1 as naive Bayes does."""
    top = joint.max(axis=-1, keepdims=True)
    return np.exp(joint - (top + np.log(np.exp(joint - top).sum(axis=-1, keepdims=True))))


def _read_counting_bayes(request: OutputRequest, model: Any) -> Linear:
    X, weights = finite_numbers(request.table), model.feature_log_prob_.T
    algorithm: type[Linear] = Linear
    bias = 0 if prediction_kind(model) == "sklearn.ComplementNB" else model.class_log_prior_
    if prediction_kind(model) == "sklearn.BernoulliNB":
        absent = np.log(1 - np.exp(weights))
        X = _binarized(X, model)
        algorithm = _Bernoulli
        weights, bias = weights - absent, bias + absent.sum(axis=0)
    head = heads.classification_head(model.classes_, _posterior)
    return algorithm(
        request, X, weights, np.asarray(X @ weights) + bias, head, rounding_of(weights, X)
    )


def _binarized(X: Any, model: Any) -> Any:
    return X if model.binarize is None else (model.binarize < X).astype(np.uint8)


class _Bernoulli(Linear):
    def _numbers(self, table: Table) -> Any:
        return _binarized(finite_numbers(table), self.request.model.core)


class _Gaussian(ColumnTerms):
    def __init__(self, request: OutputRequest) -> None:
        model, X = request.model.core, dense(finite_numbers(request.table))
        self._means, self._factors = model.theta_.astype(float), -0.5 / model.var_.astype(float)
        bias = np.log(model.class_prior_) - np.log(2 * np.pi * model.var_).sum(axis=1) / 2
        head = heads.classification_head(model.classes_, _posterior)
        super().__init__(request, X, bias, head, rounding_of(model.theta_, X))

    def _term(self, values: Array, j: int) -> Array:
        return np.square(values - self._means[:, j, None]) * self._factors[:, j, None]


class _Categorical(ColumnTerms):
    def __init__(self, request: OutputRequest) -> None:
        model, X = request.model.core, dense(finite_numbers(request.table))
        self._tables = model.feature_log_prob_
        head = heads.classification_head(model.classes_, _posterior)
        super().__init__(request, X, model.class_log_prior_, head, rounding_of())

    def _term(self, values: Array, j: int) -> Array:
        return self._tables[j].take(values.astype(int), axis=1)
