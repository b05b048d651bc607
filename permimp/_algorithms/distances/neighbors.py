"""Nearest neighbours: a shuffle swaps a few terms of each distance, and few rows can get near."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from permimp._algorithms import links
from permimp._algorithms.base import Block, Hints, OutputRequest, Unknown, donors_of, tiles
from permimp._algorithms.raw_scores import (
    RAW,
    RawScoreAlgorithm,
    check_room_for_model,
    check_room_for_sums,
    dense,
    finite_numbers,
    rounding_of,
)
from permimp._data import Table
from permimp._models.wrappers import prediction_kind
from permimp._utils.arrays import Array, slices
from permimp._utils.compiler_check import check_compiler
from permimp._utils.errors import Declined
from permimp._utils.memory import Share, items_per_chunk

_MODELS = ("sklearn.KNeighborsClassifier", "sklearn.KNeighborsRegressor")
_POWERS = {"euclidean": 2, "l2": 2, "manhattan": 1, "cityblock": 1, "l1": 1}
_DISTANCE_SECONDS = 1e-9  # about what the model takes for one
_MOST_TIES = 0.3  # share of the rows
_MOST_NEIGHBORS = 32  # our work grows with their square
# The model's search tree looks at a number of training rows that about doubles with each column.
# It is faster than we are if there are more than this many, times 2 ** columns.
_ROWS_FOR_A_TREE = 500
_LEAST_COLUMNS = 3  # with fewer, it is always faster
_FEW_COLUMNS = 8  # a group of up to so many is searched, even if it is most of a row
_DISTANCES_PER_CALL = 2e8  # a fraction of a second, so that Ctrl-C gets through
_LEAST_SPAN = 16  # rows
_USUAL_SPAN = 64  # rows, for which a block should have room
_WEIGHT_ERROR = 64  # rounding errors in a vote that is weighted by distance
_LEAST_VOTE_TOLERANCE = 1e-8


class Neighbors(RawScoreAlgorithm):
    """The raw sums are the neighbours' mean target. Where the last one ties, the model is asked."""

    name = "neighbors"
    hints = Hints(by_rows=True, in_threads=True, grain=2**17, compiled=True)
    _may_be_inexact = True

    def __init__(self, request: OutputRequest) -> None:
        model = request.model.core
        if prediction_kind(model) not in _MODELS:
            raise Unknown("the model is not one of scikit-learn's k nearest neighbours")
        super().__init__(request)
        _check_settings(model)
        if not request.insisted:
            _check_gain(request)
        n_distances = request.n_predictions * model.n_samples_fit_
        check_compiler(n_distances * _DISTANCE_SECONDS, request.insisted)

        X = dense(finite_numbers(request.table))
        stored, self._targets, output_links = _read_training_rows(request)
        self._X = np.array(X, dtype=float, order="C")
        self._stored = np.array(stored.T, dtype=float, order="C")
        self._rounding = rounding_of(X, stored)
        self._n_neighbors = model.n_neighbors
        self._power = _POWERS[model.effective_metric_]
        self._by_distance = model.weights == "distance"

        rows = np.arange(len(X))
        raw = self._search([np.arange(0)], rows, rows[None, None])[0, 0]
        if self._is_inexact(raw).mean() > _MOST_TIES and not request.insisted:
            raise Declined("in many rows, only the model can break a tie between neighbours")
        tolerance = 0.0  # equal votes are counted exactly
        if self._by_distance:
            tolerance = max(_LEAST_VOTE_TOLERANCE, _WEIGHT_ERROR * self._rounding)
        self._adopt(output_links, raw, tolerance)
        self.hints = replace(self.hints, same_in_any_batch=not self._by_distance)

    def with_extra_donors(self, rows: Array, extra: Table) -> Self:
        extended = self._copy_with_rows(rows, extra)
        extended._X = np.concatenate([self._X[rows], dense(finite_numbers(extra))], dtype=float)
        extended._X = np.ascontiguousarray(extended._X)
        return extended

    def _search(self, groups: Sequence[Array], rows: Array, donors: Array) -> Array:
        """Return the mean targets, as groups × repeats × rows × targets."""
        from permimp._algorithms.distances.neighbor_search import Rule, mean_of_nearest

        raw = np.empty((len(groups), *donors.shape[1:], self._targets.shape[1]))
        mean_of_nearest(
            X=self._X,
            stored=self._stored,
            targets=self._targets,
            rule=Rule(int(self._n_neighbors), self._power, self._by_distance, self._rounding),
            columns=np.concatenate(groups).astype(np.int64),
            starts=np.cumsum([0, *map(len, groups)]),
            rows=rows.astype(np.int32),
            donors=donors.astype(np.int32, order="C"),
            raw=raw,
        )
        return raw

    def _raw_blocks(self, groups: Sequence[Array], rows: Array, donors: Array) -> Iterator[Block]:
        n_columns = len(self._stored)
        sum_bytes = self._raw[0].nbytes
        n_trials = items_per_chunk(_USUAL_SPAN * sum_bytes, Share.BLOCK)
        # The spans must not depend on the groups, or the order of a sum would depend on n_jobs.
        row_bytes = sum_bytes * min(n_columns * donors.shape[1], n_trials)
        in_time = int(_DISTANCES_PER_CALL / self._stored.size)
        n_rows = max(_LEAST_SPAN, min(items_per_chunk(row_bytes, Share.BLOCK), in_time))
        is_searched = np.array([self._is_worth_searching(columns) for columns in groups])
        for part, repeats in tiles(len(groups), donors.shape[1], n_trials):
            positions = np.arange(part.start, part.stop)
            searched = positions[is_searched[part]]
            for span in slices(len(rows), n_rows):
                shape = len(positions), *donors[0, repeats, span].shape, self._raw.shape[1]
                raw = np.full(shape, np.nan)  # the model is asked about the other groups
                if len(searched):
                    drawn = donors_of(donors[:, repeats, span], searched)
                    found = self._search([groups[k] for k in searched], rows[span], drawn)
                    raw[is_searched[part]] = found
                yield Block(positions, repeats, span, {RAW: raw})

    def _is_worth_searching(self, columns: Array) -> bool:
        """When most of a row moves, little is known of its distances, and the model is faster."""
        return len(columns) <= max(_FEW_COLUMNS, len(self._stored) // 2)


def _check_settings(model: Any) -> None:
    options = {name for name, value in model.effective_metric_params_.items() if value is not None}
    if model.effective_metric_ not in _POWERS or options - {"p"}:
        raise Declined("it knows only plain Euclidean and Manhattan distances")
    if model.weights not in ("uniform", "distance", None):
        raise Declined(f"it does not know weights={model.weights!r}")
    if isinstance(getattr(model, "classes_", None), list):
        raise Declined("it does not know classifiers with several targets")


def _check_gain(request: OutputRequest) -> None:
    """Decline where calling the model is faster. That needs no note."""
    model = request.model.core
    if model.n_neighbors > _MOST_NEIGHBORS:
        raise Unknown(f"with over {_MOST_NEIGHBORS} neighbours, the model itself is faster")
    has_tree = model._fit_method != "brute"
    n_columns = request.table.n_columns
    is_tall = model.n_samples_fit_ > _ROWS_FOR_A_TREE * 2**n_columns
    if has_tree and (is_tall or n_columns < _LEAST_COLUMNS):
        raise Unknown("with so few columns, the model itself is faster")


def _read_training_rows(request: OutputRequest) -> tuple[Array, Array, links.Links]:
    """Return the training rows, their targets and the links. A class is a column of 0 and 1."""
    model = request.model.core
    stored = dense(model._fit_X)
    is_classifier = hasattr(model, "classes_")
    n_targets = len(model.classes_) if is_classifier else np.size(model._y) // len(stored)
    check_room_for_sums(request.table, n_targets)
    check_room_for_model(stored.size + len(stored) * n_targets)
    if not is_classifier:
        targets = np.array(model._y, dtype=float, order="C").reshape(len(stored), -1)
        return stored, targets, links.for_regression()
    targets = np.zeros((len(stored), n_targets))
    targets[np.arange(len(stored)), model._y] = 1
    by_name: dict[str, links.Link] = {
        "predict": lambda shares: model.classes_.take(shares.argmax(axis=-1)),
        "predict_proba": links.identity,
    }
    return stored, targets, links.Links(by_name, to_boundary={"predict": links.lead})
