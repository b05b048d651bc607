"""Additive models: a shuffle swaps one term of a sum."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
from scipy import sparse

from permimp._algorithms import heads
from permimp._algorithms.base import OutputRequest, donors_of, tiles
from permimp._algorithms.block import Additive, Block
from permimp._algorithms.numeric_input import column_sizes, dense, finite_numbers, swamping_size
from permimp._algorithms.raw_scores import RAW, RawScoreAlgorithm
from permimp._data import Table
from permimp._utils.arrays import Array, slices
from permimp._utils.memory import Share, items_per_chunk


class Linear(RawScoreAlgorithm):
    """``raw`` is ``X @ weights`` plus a constant."""

    name = "linear"

    def __init__(
        self,
        request: OutputRequest,
        X: Any,
        weights: Array,
        raw: Array,
        head: heads.Head,
        rounding: float,
    ) -> None:
        super().__init__(request)
        self._X, self._weights = X.tocsc() if sparse.issparse(X) else X, weights
        sizes, self._swamping = np.abs(raw).max(axis=1), swamping_size(np.abs(raw).min(axis=1))
        self._swamped = sizes > self._swamping
        self._has_gaps = bool(self._swamped.any())
        self._rounding = rounding
        boundary_tolerance = 0.0
        if head.margins:
            size = column_sizes(self._X, ~self._swamped) @ np.abs(weights).max(axis=1)
            boundary_tolerance = 8 * rounding * (size + min(sizes.max(), self._swamping))
        self._adopt(head, raw, boundary_tolerance, (), snap=True)
        plain = head.links["predict"] is heads.identity  # then a huge term rules the loss anyway
        if raw.shape[1] == 1 and (plain or not self._has_gaps):
            # The step lies just above 0, so that rounding cannot lift a 0 over it.
            step = min(boundary_tolerance, 1e-12) if head.margins else None
            additive = Additive(
                raw[:, 0], lambda method, sums: self._link(method, sums[..., None]), plain, step
            )
            self.hints = replace(self.hints, additive=additive)

    def _numbers(self, table: Table) -> Any:
        """Return the numbers from which the terms are computed."""
        return finite_numbers(table)

    def with_extra_donors(self, extra: Table) -> Self:
        extended = self._copy_with_rows(extra)
        X = self._numbers(extended.request.table)
        extended._X = X.tocsc() if sparse.issparse(X) else X
        if self._head.margins:
            is_extra = np.arange(X.shape[0]) >= len(self._raw)
            size = column_sizes(X, is_extra) @ np.abs(self._weights).max(axis=1)
            extended._boundary_tolerance += 8 * self._rounding * size
        return extended

    def _terms(self, X: Any, groups: Sequence[Array]) -> Array:
        """Return each group's share of the sums, as sums × groups × rows.

        The sums are the first axis in memory, where reductions over them are fastest.
        """
        width, sizes = self._weights.shape[1], [len(columns) for columns in groups]
        if sparse.issparse(X):
            columns, owner = np.concatenate(groups), np.repeat(np.arange(len(groups)), sizes)
            slots = owner[:, None] + len(groups) * np.arange(width)
            parts = (
                self._weights[columns].ravel(),
                slots.ravel(),
                np.arange(0, slots.size + 1, width),
            )
            weights = sparse.csr_array(parts, (len(columns), len(groups) * width))
            return (X[:, columns] @ weights).T.toarray(order="C").reshape(width, len(groups), -1)
        terms = np.empty((width, len(groups), len(X)))
        if 1 in sizes:
            columns = np.array([group[0] if len(group) else 0 for group in groups])
            weights = self._weights[columns].T[..., None]
            for rows in slices(len(X), 512):  # turning X over is slow unless a piece fits the cache
                np.multiply(X[rows, columns].T, weights, out=terms[..., rows])
        # Unlike BLAS, einsum gives equal rows equal sums, so a constant group changes nothing.
        for k, group in enumerate(groups):
            if len(group) != 1:
                terms[:, k] = np.einsum("ij,jk->ki", X[:, group], self._weights[group])
        return terms

    def terms(self, groups: Sequence[Array]) -> Array:
        columns = np.concatenate(groups)
        if sparse.issparse(self._X) or any(len(group) != 1 for group in groups):
            return self._terms(self._X, groups)[0]
        if (np.diff(columns) == 1).all():  # no copy is needed
            return (self._X[:, columns[0] : columns[-1] + 1] * self._weights[columns, 0]).T
        return (self._X[:, columns] * self._weights[columns, 0]).T

    def shapley(
        self, groups: Sequence[Array], rows: Array, donors: Array, coalitions: Any
    ) -> Array:
        """A group's value is its term less the donors' mean, whatever the coalitions."""
        values = np.empty((len(rows), len(groups), self._raw.shape[1]))
        X, n_rows = self._X[np.append(rows, donors)], len(rows)
        for chunk in slices(
            len(groups), items_per_chunk(X.shape[0] * self._raw[0].nbytes, Share.BLOCK)
        ):
            terms = self._terms(X, groups[chunk])
            terms -= terms[..., -1:].copy()  # so that a constant gives exactly 0
            values[:, chunk] = (terms[..., :n_rows] - terms[..., n_rows:].mean(2, keepdims=True)).T
        return values

    def _raw_blocks(self, groups: Sequence[Array], rows: Array, donors: Array) -> Iterator[Block]:
        X, own, sum_bytes = self._X, rows, self._raw[0].nbytes
        if 4 * donors.size < X.shape[0]:  # few rows take part
            used = np.union1d(rows, donors)
            X, own, donors = X[used], used.searchsorted(rows), used.searchsorted(donors)
        spans = [*slices(len(rows), max(2**12, items_per_chunk(sum_bytes, Share.CACHE)))]
        for chunk in slices(len(groups), items_per_chunk(X.shape[0] * sum_bytes, Share.BATCH)):
            terms = self._terms(X, groups[chunk])
            rare = sparse.issparse(X) and not self._has_gaps
            rare = rare and 10 * np.count_nonzero(terms[0]) < terms[0].size
            shuffle = _touched_rows if rare else _all_rows
            for span in spans:
                base, swamped = self._raw[rows[span]].T.copy(), self._swamped[rows[span]]
                n_trials = items_per_chunk(base.nbytes, Share.BATCH if rare else Share.CACHE)
                for part, repeats in tiles(terms.shape[1], donors.shape[1], n_trials):
                    positions = np.arange(chunk.start, chunk.stop)[part]
                    drawn = donors_of(donors[:, repeats, span], positions)
                    raw, changed = shuffle(terms[:, part], base, own[span], drawn)
                    if self._has_gaps:
                        sizes = np.abs(terms[:, part].take(own[span], axis=2)).max(axis=0)
                        lost = swamped & (sizes > self._swamping / 2)
                        np.copyto(raw, np.nan, where=lost[:, None])
                    yield Block(positions, repeats, span, {RAW: np.moveaxis(raw, 0, -1)}, changed)


class ColumnTerms(Linear):
    """For terms that are any function of their column. ``raw`` is their sum plus ``bias``."""

    def __init__(
        self, request: OutputRequest, X: Array, bias: Array, head: heads.Head, rounding: float
    ) -> None:
        raw = self._terms(X, [np.arange(X.shape[1])], len(bias))[:, 0].T + bias
        # The terms are all of one sign, so none is larger than their sum.
        super().__init__(request, X, np.zeros((X.shape[1], len(bias))), raw, head, 8 * rounding)
        self.hints = replace(self.hints, additive=None)

    def _numbers(self, table: Table) -> Array:
        return dense(finite_numbers(table))

    @abstractmethod
    def _term(self, values: Array, j: int) -> Array:
        """Return what column j adds for these values, as sums × rows."""

    def _terms(self, X: Any, groups: Sequence[Array], width: int = 0) -> Array:
        terms = np.zeros((width or self._raw.shape[1], len(groups), len(X)))
        for k, columns in enumerate(groups):
            for j in columns:
                terms[:, k] += self._term(X[:, j], j)
        return terms


def _all_rows(terms: Array, base: Array, rows: Array, donors: Array) -> tuple[Array, Any]:
    raw = _gather(terms, donors)
    raw -= terms.take(rows, axis=2)[:, :, None]
    raw += base[:, None, None]
    return raw, None


def _touched_rows(terms: Array, base: Array, rows: Array, donors: Array) -> tuple[Array, Any]:
    """Skip the predictions in which neither the row nor its donor has a term."""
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
