"""The linear models that we know: their weights, and what they do with the sums."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from permimp._algorithms import links
from permimp._algorithms.base import Algorithm, OutputRequest, Unknown
from permimp._algorithms.linear import naive_bayes
from permimp._algorithms.linear.additive import Linear
from permimp._algorithms.linear.first_layer import read_perceptron
from permimp._algorithms.raw_scores import (
    check_room_for_sums,
    finite_numbers,
    rounding_of,
    weighted_sums,
)
from permimp._data import Table, as_table
from permimp._models.pipelines.cut import weights_before
from permimp._models.wrappers import flatten, prediction_kind, unwrap
from permimp._utils.arrays import Array, slices
from permimp._utils.errors import Declined
from permimp._utils.memory import Share, items_per_chunk

_PLAIN_REGRESSORS = """
    ARDRegression BayesianRidge ElasticNet ElasticNetCV HuberRegressor Lars LarsCV Lasso LassoCV
    LassoLars LassoLarsCV LassoLarsIC LinearRegression LinearSVR MultiTaskElasticNet
    MultiTaskElasticNetCV MultiTaskLasso MultiTaskLassoCV OrthogonalMatchingPursuit
    OrthogonalMatchingPursuitCV PassiveAggressiveRegressor QuantileRegressor Ridge RidgeCV
    SGDRegressor TheilSenRegressor
"""
_CLASSIFIERS_WITHOUT_PROBABILITIES = """
    LinearSVC PassiveAggressiveClassifier Perceptron RidgeClassifier RidgeClassifierCV
"""


class _Formula(NamedTuple):
    """The model's outputs are ``output_links(X @ coef.T + intercept)``."""

    coef: Any
    intercept: Any
    output_links: links.Links


def _regressor(model: Any, link: links.Link = links.identity) -> _Formula:
    return _Formula(model.coef_, model.intercept_, links.for_regression(link))


def _log_regressor(model: Any) -> _Formula:
    return _regressor(model, np.exp)


def _tweedie(model: Any) -> _Formula:
    if model.link not in ("auto", "identity", "log"):
        raise Declined(f"it does not know link={model.link!r}")
    logged = model.link == "log" or (model.link == "auto" and model.power > 0)
    return _log_regressor(model) if logged else _regressor(model)


def _classifier(model: Any, probabilities: links.Link | None = None) -> _Formula:
    output_links = links.for_classification(model.classes_, probabilities)
    return _Formula(model.coef_, model.intercept_, output_links)


def _discriminant(model: Any) -> _Formula:
    return _classifier(model, links.logistic)


def _logistic(model: Any) -> _Formula:
    one_against_rest = getattr(model, "multi_class", "") == "ovr" or model.solver == "liblinear"
    return _classifier(model, links.against_the_rest if one_against_rest else links.logistic)


def _gradient_descent(model: Any) -> _Formula:
    """The labels come from the sums whatever the loss. The probabilities of most are unknown."""
    return _classifier(model, links.against_the_rest if model.loss == "log_loss" else None)


def _cox(model: Any) -> _Formula:
    return _Formula(model.coef_, 0.0, links.for_regression())


def _coxnet(model: Any) -> _Formula:
    """It predicts with the last penalty of its path."""
    return _Formula(model.coef_[:, -1], -model.offset_[-1], links.for_regression())


def _survival_svm(model: Any) -> _Formula:
    link = np.negative if model.rank_ratio == 1 else np.exp  # a risk, or else a time
    return _Formula(model.coef_, getattr(model, "intercept_", 0.0), links.for_regression(link))


_FORMULAS: dict[str, Callable[[Any], _Formula]] = {
    **{f"sklearn.{name}": _regressor for name in _PLAIN_REGRESSORS.split()},
    **{f"sklearn.{name}": _classifier for name in _CLASSIFIERS_WITHOUT_PROBABILITIES.split()},
    "sklearn.GammaRegressor": _log_regressor,
    "sklearn.LinearDiscriminantAnalysis": _discriminant,
    "sklearn.LogisticRegression": _logistic,
    "sklearn.LogisticRegressionCV": _logistic,
    "sklearn.PoissonRegressor": _log_regressor,
    "sklearn.SGDClassifier": _gradient_descent,
    "sklearn.TweedieRegressor": _tweedie,
    "sksurv.CoxPHSurvivalAnalysis": _cox,
    "sksurv.CoxnetSurvivalAnalysis": _coxnet,
    "sksurv.FastSurvivalSVM": _survival_svm,
    "sksurv.IPCRidge": _log_regressor,
}
_OTHER_READERS: dict[str, Callable[[OutputRequest], Algorithm]] = {
    "sklearn.MLPClassifier": read_perceptron,
    "sklearn.MLPRegressor": read_perceptron,
    **naive_bayes.READERS,
}


def is_linear(model: Any) -> bool:
    return prediction_kind(model) in _FORMULAS | _OTHER_READERS


def linear(request: OutputRequest) -> Algorithm:
    *steps, last = flatten(request.model.core)
    model = unwrap(last)
    kind = prediction_kind(model)
    if kind in _FORMULAS:
        return _read_linear(request, steps, _FORMULAS[kind](model))
    if kind in _OTHER_READERS and not steps:
        return _OTHER_READERS[kind](request)
    raise Unknown("the model is not one of the linear models or perceptrons that permimp knows")


def _read_linear(request: OutputRequest, steps: list[Any], formula: _Formula) -> Linear:
    """Affine steps before the model, such as PCA, fold into its weights."""
    coef = formula.coef.toarray() if sparse.issparse(formula.coef) else formula.coef
    own_weights = np.atleast_2d(coef).T.astype(float, copy=False)
    weights = own_weights
    for step in reversed(steps):
        folded = weights_before(step, weights)
        if folded is None:
            raise Unknown(f"the step {type(step).__name__} before the linear model is not affine")
        weights = folded
    check_room_for_sums(request.table, weights.shape[1])
    X = finite_numbers(request.table)
    rounding = rounding_of(coef, X)
    if steps:
        sums, step_rounding = _sums_after(steps, request.table, own_weights)
        rounding = max(rounding, step_rounding)
    else:
        sums = weighted_sums(X, weights)
    raw = sums + formula.intercept
    return Linear(
        request, X, weights=weights, raw=raw, output_links=formula.output_links, rounding=rounding
    )


def _sums_after(steps: list[Any], table: Table, weights: Array) -> tuple[Array, float]:
    """Return the weighted sums of what the steps give, and the steps' rounding error."""
    sums = []
    row_bytes = max(table.row_bytes, 8 * len(weights))
    for part in slices(table.n_rows, items_per_chunk(row_bytes, Share.BUFFER)):
        inputs = table.rows(np.arange(part.start, part.stop))
        for step in steps:
            inputs = step.transform(inputs)
        inputs = finite_numbers(as_table(inputs))
        sums.append(weighted_sums(inputs, weights))
    return np.concatenate(sums), rounding_of(inputs)
