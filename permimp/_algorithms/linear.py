"""Linear and generalised linear models: a shuffle swaps one term of a sum."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from permimp._algorithms import heads
from permimp._algorithms.base import Algorithm, Subject, Unknown, donors_of, tiles
from permimp._algorithms.layer import read_perceptron
from permimp._algorithms.numbers import finite_numbers, rounding_of
from permimp._algorithms.structured import RAW, Structured
from permimp._block import Block
from permimp._common import Array, Declined, fitting, kind_of, slices

_LINEAR_ELSEWHERE = ("sklearn.LinearSVC", "sklearn.LinearSVR", "sklearn.LinearDiscriminantAnalysis")


def linear(subject: Subject) -> Algorithm:
    model = subject.model.core
    if kind_of(model) in ("sklearn.MLPClassifier", "sklearn.MLPRegressor"):
        return read_perceptron(subject)
    known = type(model).__module__.startswith("sklearn.linear_model.")
    if (known or kind_of(model) in _LINEAR_ELSEWHERE) and hasattr(model, "coef_"):
        return Linear(subject)
    raise Unknown("the model is not one of scikit-learn's linear models or perceptrons")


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


class Linear(Structured):
    name = "linear"

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        model, head = subject.model.core, _head(subject.model.core)
        self._X = finite_numbers(subject.table)
        coef = model.coef_.toarray() if sparse.issparse(model.coef_) else model.coef_
        self._weights = np.atleast_2d(coef).T.astype(float)  # columns × sums
        raw = np.asarray(self._X @ self._weights) + model.intercept_
        if sparse.issparse(self._X):
            self._X = self._X.tocsc()
        doubt = 0.0
        if head.margins:
            largest = max(float(self._X.max()), -float(self._X.min()))
            size = largest * np.abs(self._weights).sum(axis=0).max() + np.abs(raw).max()
            doubt = 8 * rounding_of(coef, self._X) * size
        self._adopt(head, raw, doubt, (), snap=True)
        self.additive = (
            raw.shape[1] == 1
            and all(head.links[method] is heads.identity for method in subject.methods)
            and not head.margins
        )

    def _terms(self, groups: Sequence[Array]) -> Array:
        """Return each group's share of the sums, as rows × groups × sums."""
        X, width = self._X, self._weights.shape[1]
        sizes = [len(columns) for columns in groups]
        columns = np.concatenate(groups)
        if sparse.issparse(X):
            slots = np.repeat(np.arange(len(groups)) * width, sizes)[:, None] + np.arange(width)
            starts = np.arange(len(columns) + 1) * width
            shape = (len(columns), len(groups) * width)
            weights = sparse.csr_array(
                (self._weights[columns].ravel(), slots.ravel(), starts), shape
            )
            return (X[:, columns] @ weights).toarray(order="C").reshape(-1, len(groups), width)
        if set(sizes) == {1}:
            adjacent = (np.diff(columns) == 1).all()
            values = X[:, columns[0] : columns[-1] + 1] if adjacent else X[:, columns]
            return np.multiply(values[:, :, None], self._weights[columns], order="C")
        # Unlike BLAS, einsum gives equal rows equal sums, so a constant group changes nothing.
        terms = [np.einsum("ij,jk->ik", X[:, group], self._weights[group]) for group in groups]
        return np.stack(terms, axis=1)

    def terms(self, groups: Sequence[Array]) -> Array:
        return self._terms(groups)[..., 0]

    def _raw_blocks(self, groups: Sequence[Array], rows: Array, donors: Array) -> Iterator[Block]:
        n_rows, width = self._raw.shape
        for chunk in slices(len(groups), fitting(8 * n_rows * width, 32)):
            terms = self._terms(groups[chunk])
            positions, drawn = np.arange(chunk.start, chunk.stop), donors_of(donors, chunk)
            if sparse.issparse(self._X) and 10 * np.count_nonzero(terms) < terms.size:
                yield from self._touched_cells(terms, positions, rows, drawn)
            else:
                yield from self._all_cells(terms.transpose(2, 1, 0).copy(), positions, rows, drawn)

    def _all_cells(
        self, terms: Array, positions: Array, rows: Array, donors: Array
    ) -> Iterator[Block]:
        # The sums are the first axis in memory, where reductions over them are fastest.
        base = self._raw[rows].T.copy()[:, None, None]
        for part, repeats in tiles(len(positions), donors.shape[1], fitting(base.nbytes, 256)):
            raw = _gather(terms[:, part], donors_of(donors, part)[:, repeats])
            raw -= terms[:, part].take(rows, axis=2)[:, :, None]
            raw += base
            outputs = {RAW: np.moveaxis(raw, 0, -1)}
            yield Block(positions[part], repeats, slice(0, len(rows)), outputs)

    def _touched_cells(
        self, terms: Array, positions: Array, rows: Array, donors: Array
    ) -> Iterator[Block]:
        active = np.ascontiguousarray(terms.any(axis=2).T)
        for part, repeats in tiles(len(positions), donors.shape[1], fitting(8 * len(rows), 64)):
            drawn = donors_of(donors, part)[:, repeats]
            touched = _gather(active[None, part], drawn)[0] | active[part].take(rows, 1)[:, None]
            cells = np.flatnonzero(touched)
            k, repeat, row = np.unravel_index(cells, touched.shape)
            donor = np.broadcast_to(drawn, touched.shape)[k, repeat, row]
            k, row = k + part.start, rows[row]
            raw = terms[donor, k] - terms[row, k] + self._raw[row]
            yield Block(positions[part], repeats, slice(0, len(rows)), {RAW: raw}, cells)


def _gather(values: Array, donors: Array) -> Array:
    """From (sums, groups, rows) to the donors' values, as (sums, groups, repeats, rows)."""
    if len(donors) == 1:
        return values.take(donors[0], axis=2)
    return values[:, np.arange(len(donors))[:, None, None], donors]
