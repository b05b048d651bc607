"""Additive models: a shuffle swaps one term of a sum.

If a row's sum is 2·x₁ + 5·x₂ and it gets its donor's x₂, the sum moves by 5 times the difference.
That is one subtraction, however many columns there are.
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
from scipy import sparse

from permimp._algorithms import links
from permimp._algorithms.base import Additive, Block, OutputRequest, donors_of, tiles
from permimp._algorithms.raw_scores import (
    HUGE_RATIO,
    RAW,
    RawScoreAlgorithm,
    column_sizes,
    dense,
    finite_numbers,
)
from permimp._data import Table
from permimp._data.probe import Probe
from permimp._utils.arrays import Array, largest_by_row, slices
from permimp._utils.memory import Share, items_per_chunk
from permimp._utils.rounding import scale_of

_SUM_ERROR = 8  # how many rounding errors the model's sum may be off, relative to its terms
_FLOAT32_HUGE_RATIO = 4  # since float32 has few digits to spare
_LARGEST_STEP = 1e-12
_LEAST_SPAN = 2**10  # rows
_TURNED_VALUES = 2**15  # turning X over is slow unless a piece fits in the cache
_TURNED_ROWS = 512  # at least
_FEW_ROWS = 1 / 4  # of the table; if fewer take part, only their terms are computed
_RARE = 1 / 10  # of the terms; if fewer are not 0, only the rows that they touch are computed


class Linear(RawScoreAlgorithm):
    """``raw`` is ``X @ weights`` plus a constant. ``rounding`` is the model's relative error."""

    name = "linear"

    def __init__(
        self,
        request: OutputRequest,
        X: Any,
        *,
        weights: Array,
        raw: Array,
        output_links: links.Links,
        rounding: float,
    ) -> None:
        super().__init__(request)
        self._X = X.tocsc() if sparse.issparse(X) else X
        self._weights = weights
        self._rounding = rounding
        self._usual_size = scale_of(np.abs(raw).min(axis=1))
        coarse = raw.shape[1] > 1 and rounding >= np.finfo(np.float32).eps
        self._huge_size = self._usual_size * (_FLOAT32_HUGE_RATIO if coarse else HUGE_RATIO)
        sizes = largest_by_row(np.abs(raw))
        is_huge = sizes > self._huge_size
        self._may_be_inexact = bool(is_huge.any())
        tolerance = 0.0
        if output_links.to_boundary:
            size = self._largest_sum(~is_huge) + min(sizes.max(), self._huge_size)
            tolerance = _SUM_ERROR * rounding * size
        self._adopt(output_links, raw, tolerance, snap=True)
        self.hints = replace(self.hints, additive=self._as_one_sum())

    def _probes(self, odd_rows: list[int]) -> list[Probe]:
        """The probe of values moves every column, so it shows a wrong term of any of them."""
        return super()._probes(odd_rows)[-1:]

    def _largest_sum(self, rows: Array) -> float:
        """Bound the size of a sum whose values come from the rows that a mask marks."""
        X = self._X if rows.all() else self._X[np.flatnonzero(rows)]
        return float(column_sizes(X) @ np.abs(self._weights).max(axis=1))

    def _as_one_sum(self) -> Additive | None:
        """Describe a model with one sum, which some tallies can score from its terms alone."""
        plain = self._links.by_method["predict"] is links.identity
        # Taking out a huge term loses digits. That is harmless only if the outputs are the sums
        # themselves, because the loss is then huge too.
        if self._raw.shape[1] > 1 or (self._may_be_inexact and not plain):
            return None
        # The step lies just above 0, so that rounding cannot lift a 0 over it.
        step = min(self._boundary_tolerance, _LARGEST_STEP) if self._links.to_boundary else None
        return Additive(sums=self._raw[:, 0], link=self._finish.of_one_sum, plain=plain, step=step)

    def _is_inexact(self, raw: Array) -> Array:
        """Also mark the rows whose sums are huge for every class.

        Their probabilities come from small differences, which the model's own rounding decides.
        Naive Bayes has such rows where a flag is set that was constant in training.
        """
        if raw.shape[-1] == 1:
            return super()._is_inexact(raw)
        return ~(np.abs(raw).min(axis=-1) <= self._huge_size)  # True for NaN

    def _usual_sums(self) -> Array:
        if not self._may_be_inexact:
            return self._raw
        least = np.abs(self._raw).min(axis=1, keepdims=True)
        return least[least[:, 0] <= self._huge_size]

    def _numbers(self, table: Table) -> Any:
        """Return the numbers from which the terms are computed."""
        return finite_numbers(table)

    def with_extra_donors(self, rows: Array, extra: Table) -> Self:
        extended = self._copy_with_rows(rows, extra)
        X = self._numbers(extended.request.table)
        extended._X = X.tocsc() if sparse.issparse(X) else X
        if self._raw.shape[1] > 1:  # the new values may be huge
            extended._may_be_inexact = True
        if self._links.to_boundary:
            is_extra = np.arange(X.shape[0]) >= len(rows)
            size = extended._largest_sum(is_extra)
            extended._boundary_tolerance += _SUM_ERROR * self._rounding * size
        return extended

    def _terms(self, X: Any, groups: Sequence[Array]) -> Array:
        """Return each group's share of the sums, as sums × groups × rows.

        The sums are the first axis in memory, where reductions over them are fastest.
        """
        if sparse.issparse(X):
            return _sparse_terms(X, self._weights, groups)
        return _dense_terms(X, self._weights, groups)

    def terms(self, groups: Sequence[Array]) -> Array:
        if sparse.issparse(self._X) or any(len(group) != 1 for group in groups):
            return self._terms(self._X, groups)[0]
        columns = np.concatenate(groups)
        return (_columns(self._X, columns) * self._weights[columns, 0]).T

    def shapley(
        self, groups: Sequence[Array], rows: Array, donors: Array, coalitions: Any
    ) -> Array:
        """A group's value is its term less the donors' mean, whatever the coalitions."""
        values = np.empty((len(rows), len(groups), self._raw.shape[1]))
        X = self._X[np.append(rows, donors)]
        n_groups = items_per_chunk(X.shape[0] * self._raw[0].nbytes, Share.BLOCK)
        for chunk in slices(len(groups), n_groups):
            terms = self._terms(X, groups[chunk])
            terms -= terms[..., -1:].copy()  # so that a constant gives exactly 0
            own, given = np.split(terms, [len(rows)], axis=2)
            values[:, chunk] = (own - given.mean(axis=2, keepdims=True)).T
        return values

    def _raw_blocks(self, groups: Sequence[Array], rows: Array, donors: Array) -> Iterator[Block]:
        X = self._X
        own = rows  # as positions in X
        if donors.size < _FEW_ROWS * X.shape[0]:
            X = _rows_of(X, np.append(rows, donors))
            own = np.arange(len(rows))
            donors = len(rows) + np.arange(donors.size).reshape(donors.shape)
        sum_bytes = self._raw[0].nbytes
        n_rows = max(_LEAST_SPAN, items_per_chunk(sum_bytes, Share.CACHE))
        for chunk in slices(len(groups), items_per_chunk(X.shape[0] * sum_bytes, Share.BATCH)):
            terms = self._terms(X, groups[chunk])
            rare = self._are_rare(terms)
            shuffle = _touched_rows if rare else _all_rows
            for span in slices(len(rows), n_rows):
                base = _rows_of(self._raw, rows[span]).T.copy()
                n_trials = items_per_chunk(base.nbytes, Share.BATCH if rare else Share.CACHE)
                for part, repeats in tiles(terms.shape[1], donors.shape[1], n_trials):
                    positions = np.arange(chunk.start, chunk.stop)[part]
                    drawn = donors_of(donors[:, repeats, span], positions)
                    raw, changed = shuffle(terms[:, part], base, own[span], drawn)
                    if self._may_be_inexact:
                        self._erase_inexact(raw, terms[:, part].take(own[span], axis=2))
                    yield Block(positions, repeats, span, {RAW: np.moveaxis(raw, 0, -1)}, changed)

    def _are_rare(self, terms: Array) -> bool:
        if self._may_be_inexact or not sparse.issparse(self._X):
            return False
        return np.count_nonzero(terms[0]) < _RARE * terms[0].size

    def _erase_inexact(self, raw: Array, own_terms: Array) -> None:
        """Put NaN where a huge term was taken out of a sum, so that the model is asked."""
        most_left = np.abs(own_terms) / HUGE_RATIO - self._usual_size
        if (most_left > 0).any():
            inexact = (np.abs(raw) < most_left[:, :, None]).any(axis=0)
            np.copyto(raw, np.nan, where=inexact)


class ColumnTerms(Linear):
    """For terms that are any function of their column. ``raw`` is their sum plus ``bias``."""

    def __init__(
        self,
        request: OutputRequest,
        X: Array,
        *,
        bias: Array,
        output_links: links.Links,
        rounding: float,
    ) -> None:
        self._n_sums = len(bias)
        raw = self._terms(X, [np.arange(X.shape[1])])[:, 0].T + bias
        # The terms are all of one sign, so none is larger than their sum, and no weights are
        # needed to bound them. But each has been rounded a few times itself.
        weights = np.zeros((X.shape[1], 1))
        super().__init__(
            request,
            X,
            weights=weights,
            raw=raw,
            output_links=output_links,
            rounding=_SUM_ERROR * rounding,
        )

    def _as_one_sum(self) -> None:
        return None

    def _numbers(self, table: Table) -> Array:
        return dense(finite_numbers(table))

    @abstractmethod
    def _term(self, values: Array, j: int) -> Array:
        """Return what column j adds for these values, as sums × rows."""

    def _terms(self, X: Any, groups: Sequence[Array]) -> Array:
        terms = np.zeros((self._n_sums, len(groups), len(X)))
        for k, columns in enumerate(groups):
            for j in columns:
                terms[:, k] += self._term(X[:, j], j)
        return terms


def _rows_of(X: Any, rows: Array) -> Any:
    """``take`` is far faster on short rows, but would first copy an array in another order."""
    return X.take(rows, axis=0) if not sparse.issparse(X) and X.flags.c_contiguous else X[rows]


def _columns(X: Array, columns: Array) -> Array:
    """Pick some columns, without a copy if they are adjacent."""
    return X[:, columns[0] : columns[-1] + 1] if (np.diff(columns) == 1).all() else X[:, columns]


def _dense_terms(X: Array, weights: Array, groups: Sequence[Array]) -> Array:
    terms = np.empty((weights.shape[1], len(groups), len(X)))
    if any(len(group) == 1 for group in groups):
        # All single columns at once. The places of the other groups are overwritten below.
        columns = np.array([group[0] if len(group) else 0 for group in groups])
        factors = weights[columns].T[..., None]
        for rows in slices(len(X), max(_TURNED_ROWS, _TURNED_VALUES // X.shape[1])):
            np.multiply(_columns(X[rows], columns).T, factors, out=terms[..., rows])
    # Unlike BLAS, einsum gives equal rows equal sums, so a constant group changes nothing.
    for k, group in enumerate(groups):
        if len(group) != 1:
            terms[:, k] = np.einsum("ij,jk->ki", X[:, group], weights[group])
    return terms


def _sparse_terms(X: Any, weights: Array, groups: Sequence[Array]) -> Array:
    """Multiply by a sparse matrix that sends each column's weights to its group's sums."""
    n_sums = weights.shape[1]
    columns = np.concatenate(groups)
    group_of = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
    targets = group_of[:, None] + len(groups) * np.arange(n_sums)
    starts = np.arange(0, targets.size + 1, n_sums)
    spread = sparse.csr_array(
        (weights[columns].ravel(), targets.ravel(), starts),
        shape=(len(columns), n_sums * len(groups)),
    )
    return (X[:, columns] @ spread).T.toarray(order="C").reshape(n_sums, len(groups), -1)


def _all_rows(terms: Array, base: Array, rows: Array, donors: Array) -> tuple[Array, None]:
    """Return the shuffled sums, as sums × groups × repeats × rows."""
    raw = _gather(terms, donors)
    raw -= terms.take(rows, axis=2)[:, :, None]
    raw += base[:, None, None]
    return raw, None


def _touched_rows(terms: Array, base: Array, rows: Array, donors: Array) -> tuple[Array, Array]:
    """Return the sums in which the row or its donor has a term, and their flat positions.

    A word that is in 1% of the documents touches 2% of them, so the scoring can skip the rest.
    """
    active = (terms != 0).any(axis=0, keepdims=True)
    touched = (_gather(active, donors) | active.take(rows, axis=2)[:, :, None])[0]
    changed = np.flatnonzero(touched)
    group, repeat, row = np.unravel_index(changed, touched.shape)
    donor = np.broadcast_to(donors, touched.shape)[group, repeat, row]
    return terms[:, group, donor] - terms[:, group, rows[row]] + base[:, row], changed


def _gather(values: Array, donors: Array) -> Array:
    """From (sums, groups, rows) to the donors' values, as (sums, groups, repeats, rows)."""
    if len(donors) == 1:
        return values.take(donors[0], axis=2)
    return values[:, np.arange(len(donors))[:, None, None], donors]
