"""Vectorised regression metrics, named as in scikit-learn."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy.special import xlogy

from permimp._scoring.metrics.metric import RowLoss, Statistic, Target
from permimp._utils.arrays import Array
from permimp._utils.errors import Declined


def _mean_of(
    error: Callable[[Array, Array], Array], target: Target, factors: Array | None = None
) -> RowLoss:
    """Average ``error(y, predicted)`` over the targets, each with its factor."""
    y = target.numbers

    def loss(predicted: Array, rows: Array) -> Array:
        with np.errstate(divide="ignore", invalid="ignore"):
            errors = error(y[rows], predicted)
        if factors is not None:
            errors *= factors
        return errors[..., 0] if y.shape[1] == 1 else errors.mean(axis=-1)

    return RowLoss(loss, target.weights)


def _squared(y: Array, predicted: Array) -> Array:
    errors = predicted - y
    return np.square(errors, out=errors)


def _squared_log(y: Array, predicted: Array) -> Array:
    return _squared(np.log1p(y), np.log1p(predicted))


def _mean_square(target: Target, factors: Array | None = None) -> RowLoss:
    y = target.numbers
    square = (y[:, 0], 1.0 if factors is None else factors[0]) if y.shape[1] == 1 else None
    return replace(_mean_of(_squared, target, factors), square=square)


def mean_squared_error(target: Target) -> RowLoss:
    return _mean_square(target)


def r2_score(target: Target, multioutput: Any = "uniform_average") -> RowLoss:
    if not isinstance(multioutput, str) or multioutput == "raw_values":
        raise Declined("it needs an average over the targets")
    y = target.numbers
    weights = target.weights
    variation = weights[:, None] * (y - np.average(y, axis=0, weights=weights)) ** 2
    if not variation.any(axis=0).all():
        raise Declined("y is constant")
    factors = 1 / variation.mean(axis=0)
    if multioutput == "variance_weighted":
        factors[:] = 1 / variation.mean()
    mass = (variation * factors).mean(axis=1)
    return replace(_mean_square(target, factors), best=1.0, mass=mass, standalone=False)


class _RootMean(Statistic):
    """The root of each target's mean of ``squares(y, predicted)``, averaged and negated."""

    def __init__(self, squares: Callable[[Array, Array], Array], target: Target) -> None:
        self._squares = squares
        self._y = target.numbers
        self._weights = target.weights[:, None] if target.weighted else None

    def evaluate(self, responses: Array, influence: bool) -> tuple[Array, Array | None]:
        n_targets = self._y.shape[1]
        with np.errstate(divide="ignore", invalid="ignore"):
            squares = self._squares(self._y, responses)
            if self._weights is not None:
                squares *= self._weights
            means = squares.mean(axis=1, keepdims=True)
            roots = np.sqrt(means)
            scores = -roots[:, 0].mean(axis=1)
            if not influence:
                return scores, None
            squares -= means if self._weights is None else means * self._weights
            # The slope of a root is one over twice the root.
            squares *= np.where(roots > 0, -0.5 / n_targets / roots, 0)
        return scores, squares[..., 0] if n_targets == 1 else squares.sum(axis=2)


def root_mean_squared_error(target: Target) -> Statistic:
    return _RootMean(_squared, target)


def root_mean_squared_log_error(target: Target) -> Statistic:
    return _RootMean(_squared_log, target)


def mean_absolute_error(target: Target) -> RowLoss:
    return replace(_mean_of(lambda y, p: np.abs(p - y), target), form="kinked")


def mean_absolute_percentage_error(target: Target) -> RowLoss:
    loss = _mean_of(lambda y, p: np.abs(p - y) / np.maximum(np.abs(y), np.finfo(float).eps), target)
    return replace(loss, form="kinked")


def mean_pinball_loss(target: Target, alpha: float = 0.5) -> RowLoss:
    def pinball(y: Array, predicted: Array) -> Array:
        shortfall = y - predicted
        return np.maximum(alpha * shortfall, (alpha - 1) * shortfall)

    return replace(_mean_of(pinball, target), form="kinked")


def mean_squared_log_error(target: Target) -> RowLoss:
    return _mean_of(_squared_log, target)


def _deviance(power: float, y: Array, predicted: Array) -> Array:
    """Return the Tweedie deviance for a power other than 0. It needs positive predictions."""
    mean = np.where(predicted > 0, predicted, np.nan).astype(float, copy=False)
    if power == 1:
        return 2 * (xlogy(y, y) - y * np.log(mean) - y + mean)
    if power == 2:
        return 2 * (np.log(mean / y) + y / mean - 1)
    of_y = np.maximum(y, 0) ** (2 - power) / ((1 - power) * (2 - power))
    of_mean = mean ** (1 - power) * (mean / (2 - power) - y / (1 - power))
    return 2 * (of_y + of_mean)


def mean_tweedie_deviance(target: Target, power: float = 0) -> RowLoss:
    return _mean_square(target) if power == 0 else _mean_of(partial(_deviance, power), target)


def mean_poisson_deviance(target: Target) -> RowLoss:
    return mean_tweedie_deviance(target, power=1)


def mean_gamma_deviance(target: Target) -> RowLoss:
    return mean_tweedie_deviance(target, power=2)


def d2_tweedie_score(target: Target, power: float = 0) -> RowLoss:
    if power == 0:
        return r2_score(target)
    deviance = partial(_deviance, power)
    y = target.numbers
    with np.errstate(divide="ignore", invalid="ignore"):
        of_mean = deviance(y, np.average(y, axis=0, weights=target.weights))
    mass = target.weights * of_mean[:, 0]
    if not mass.mean() > 0:
        raise Declined("y is constant, or outside the range of the deviance")
    loss = _mean_of(deviance, target, np.array([1 / mass.mean()]))
    return replace(loss, best=1.0, mass=mass / mass.mean(), standalone=False)
