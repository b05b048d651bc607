"""Naive Bayes: each class has a sum of one log-likelihood for each column."""

from collections.abc import Callable
from typing import Any

import numpy as np

from permimp._algorithms import links
from permimp._algorithms.base import OutputRequest
from permimp._algorithms.linear.additive import ColumnTerms, Linear
from permimp._algorithms.raw_scores import (
    check_room_for_sums,
    dense,
    finite_numbers,
    rounding_of,
    weighted_sums,
)
from permimp._data import Table
from permimp._models.wrappers import prediction_kind
from permimp._utils.arrays import Array


def _posterior(joint: Array) -> Array:
    """A softmax that rounds as naive Bayes does, so that the same rows tie at 1."""
    top = joint.max(axis=-1, keepdims=True)
    if joint.shape[-1] == 2:
        others = np.exp(joint.min(axis=-1, keepdims=True) - top)
    else:
        is_top = joint == top
        others = (np.exp(joint - top) - is_top).sum(axis=-1, keepdims=True)
        others += is_top.sum(axis=-1, keepdims=True) - 1
    with np.errstate(divide="ignore"):  # in the rows that are left to the model
        return np.exp(joint - (top + np.log1p(others)))


def _output_links(request: OutputRequest) -> links.Links:
    classes = request.model.core.classes_
    check_room_for_sums(request.table, len(classes))
    return links.for_classification(classes, _posterior)


def _read_counts(request: OutputRequest) -> Linear:
    model = request.model.core
    output_links = _output_links(request)
    X = finite_numbers(request.table)
    weights = model.feature_log_prob_.T
    raw = weighted_sums(X, weights)
    if prediction_kind(model) != "sklearn.ComplementNB":
        raw = raw + model.class_log_prior_
    rounding = rounding_of(weights, X)
    return Linear(
        request, X, weights=weights, raw=raw, output_links=output_links, rounding=rounding
    )


class _Bernoulli(Linear):
    def __init__(self, request: OutputRequest) -> None:
        model = request.model.core
        output_links = _output_links(request)
        self._threshold = model.binarize
        X = self._numbers(request.table)
        present = model.feature_log_prob_.T
        absent = np.log(1 - np.exp(present))
        weights = present - absent
        raw = weighted_sums(X, weights) + (model.class_log_prior_ + absent.sum(axis=0))
        rounding = rounding_of(weights, X)
        super().__init__(
            request, X, weights=weights, raw=raw, output_links=output_links, rounding=rounding
        )

    def _numbers(self, table: Table) -> Any:
        X = finite_numbers(table)
        return X if self._threshold is None else (self._threshold < X).astype(np.uint8)


class _Gaussian(ColumnTerms):
    def __init__(self, request: OutputRequest) -> None:
        model = request.model.core
        output_links = _output_links(request)
        X = dense(finite_numbers(request.table))
        self._means = model.theta_.astype(float)
        self._factors = -0.5 / model.var_.astype(float)
        bias = np.log(model.class_prior_) - np.log(2 * np.pi * model.var_).sum(axis=1) / 2
        super().__init__(
            request, X, bias=bias, output_links=output_links, rounding=rounding_of(model.theta_, X)
        )

    def _term(self, values: Array, j: int) -> Array:
        return np.square(values - self._means[:, j, None]) * self._factors[:, j, None]


class _Categorical(ColumnTerms):
    def __init__(self, request: OutputRequest) -> None:
        model = request.model.core
        output_links = _output_links(request)
        X = dense(finite_numbers(request.table))
        self._tables = model.feature_log_prob_
        super().__init__(
            request,
            X,
            bias=model.class_log_prior_,
            output_links=output_links,
            rounding=rounding_of(),
        )

    def _term(self, values: Array, j: int) -> Array:
        return self._tables[j].take(values.astype(int), axis=1)


READERS: dict[str, Callable[[OutputRequest], Linear]] = {
    "sklearn.BernoulliNB": _Bernoulli,
    "sklearn.CategoricalNB": _Categorical,
    "sklearn.ComplementNB": _read_counts,
    "sklearn.GaussianNB": _Gaussian,
    "sklearn.MultinomialNB": _read_counts,
}
