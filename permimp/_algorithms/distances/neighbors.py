"""Nearest neighbours: a shuffle swaps a few terms of each distance, and few rows can get near."""

from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np

from permimp._algorithms import heads
from permimp._algorithms.base import Hints, OutputRequest, Unknown, donors_of, tiles
from permimp._algorithms.block import Block
from permimp._algorithms.numeric_input import dense, finite_numbers, rounding_of
from permimp._algorithms.raw_scores import RAW, RawScoreAlgorithm
from permimp._data import Table
from permimp._models.kinds import prediction_kind
from permimp._utils.arrays import Array, slices
from permimp._utils.compiler_state import compiler_problem, is_ready
from permimp._utils.errors import Declined
from permimp._utils.memory import Share, items_per_chunk

_SEARCH = "permimp._algorithms.distances.neighbor_search"
_POWERS = {"euclidean": 2, "l2": 2, "manhattan": 1, "cityblock": 1, "l1": 1}
_SMALL_JOB = 2e8  # distances; the model computes so many in under a second
_MOST_TIES = 0.3  # share of the rows
_DISTANCES_PER_CALL = 2e8  # a fraction of a second, so that Ctrl-C gets through


class Neighbors(RawScoreAlgorithm):
    """The raw sums are the neighbours' mean target. Where the last one ties, the model is asked."""

    name = "neighbors"
    hints = Hints(by_rows=True, in_threads=True, grain=2**17, compiled=True)
    _has_gaps = True

    def __init__(self, request: OutputRequest) -> None:
        model = request.model.core
        if prediction_kind(model) not in (
            "sklearn.KNeighborsClassifier",
            "sklearn.KNeighborsRegressor",
        ):
            raise Unknown("the model is not one of scikit-learn's k nearest neighbours")
        super().__init__(request)
        if model.effective_metric_ not in _POWERS or callable(model.weights):
            raise Declined("it knows Euclidean and Manhattan distances, with the built-in weights")
        if isinstance(getattr(model, "classes_", None), list):
            raise Declined("it does not know classifiers with several targets")
        small = request.n_predictions * model.n_samples_fit_ < _SMALL_JOB
        if small and not request.insisted and not is_ready(_SEARCH, "mean_of_nearest"):
            raise Declined("the job is too small to wait for the compiler")
        if problem := compiler_problem():
            raise Declined(problem)
        X, stored = dense(finite_numbers(request.table)), dense(model._fit_X)
        rounding, by_distance = rounding_of(X, stored), model.weights == "distance"
        self._X = np.array(X, dtype=float, order="C")
        self._stored = np.array(stored.T, dtype=float, order="C")
        self._rule = model.n_neighbors, _POWERS[model.effective_metric_], by_distance, rounding
        if hasattr(model, "classes_"):
            self._targets, head = np.eye(len(model.classes_))[model._y], _vote(model.classes_)
        else:
            self._targets = np.array(model._y, dtype=float, order="C").reshape(len(stored), -1)
            head = heads.regression_head()
        everyone = np.arange(len(X))
        raw = self._search([everyone[:0]], everyone, everyone[None, None])[0, 0]
        if np.isnan(raw[:, 0]).mean() > _MOST_TIES and not request.insisted:
            raise Declined("in many rows, only the model can break a tie between neighbours")
        self._adopt(head, raw, max(1e-8, 64 * rounding) * by_distance, ())

    def with_extra_donors(self, extra: Table) -> Self:
        extended = self._copy_with_rows(extra)
        extended._X = np.array(dense(finite_numbers(extended.request.table)), float, order="C")
        return extended

    def _search(self, groups: Sequence[Array], rows: Array, donors: Array) -> Array:
        from permimp._algorithms.distances.neighbor_search import mean_of_nearest

        columns = np.concatenate(groups).astype(np.int64)
        starts = np.cumsum([0, *map(len, groups)])
        raw = np.empty((len(groups), *donors.shape[1:], self._targets.shape[1]))
        data = self._X, self._stored, self._targets
        rows, donors = rows.astype(np.int32), donors.astype(np.int32, order="C")
        mean_of_nearest(*data, *self._rule, columns, starts, rows, donors, raw)
        return raw

    def _raw_blocks(self, groups: Sequence[Array], rows: Array, donors: Array) -> Iterator[Block]:
        n_columns, width = len(self._stored), self._raw.shape[1]
        n_trials = items_per_chunk(64 * 8 * width, Share.BLOCK)
        # The spans must not depend on the groups, or a sum's order would on n_jobs.
        most = items_per_chunk(8 * width * min(n_columns * donors.shape[1], n_trials), Share.BLOCK)
        n_rows = max(16, min(most, int(_DISTANCES_PER_CALL / self._stored.size)))
        # When most of a row moves, little is known of its distances, and the model is faster.
        searched = np.array([len(columns) <= max(8, n_columns // 2) for columns in groups])
        for part, repeats in tiles(len(groups), donors.shape[1], n_trials):
            positions = np.arange(part.start, part.stop)
            chosen = positions[searched[part]]
            for span in slices(len(rows), n_rows):
                drawn = donors_of(donors, chosen)[:, repeats, span]
                shape = len(positions), repeats.stop - repeats.start, span.stop - span.start, width
                raw = np.full(shape, np.nan)
                if len(chosen):
                    raw[searched[part]] = self._search(
                        [groups[k] for k in chosen], rows[span], drawn
                    )
                yield Block(positions, repeats, span, {RAW: raw})


def _vote(classes: Array) -> heads.Head:
    links = {"predict": lambda shares: classes.take(shares.argmax(axis=-1))}
    return heads.Head(links | {"predict_proba": heads.identity}, {"predict": heads.lead})
