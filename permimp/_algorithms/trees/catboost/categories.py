"""CatBoost with ``cat_features``. ``statistics.py`` explains the inputs and the values.

Say that the trees split on a statistic of the state and the grade together. Shuffling the state
gives a row its donor's state with its own grade, and perhaps no row of X has that pair. So the
statistics that a group feeds are looked up again for each row and repeat. They go to the ordinary
walks over the trees as extra donors, and all other statistics stay as they are.

A model can have thousands of statistics, so they are never held for all the rows at once.
"""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from permimp._algorithms.base import Block, Hints, OutputRequest
from permimp._algorithms.raw_scores import RAW, RawScoreAlgorithm
from permimp._algorithms.trees.algorithm import (
    FEWEST_ROWS,
    check_job_size,
    disjoint_layers,
    owners,
    walker_for,
)
from permimp._algorithms.trees.catboost.reader import SavedModel, read_trees
from permimp._algorithms.trees.catboost.statistics import Features
from permimp._algorithms.trees.format import link, pack_values
from permimp._data import Table, combine_codes, factorize
from permimp._utils.arrays import LANES, Array, slices
from permimp._utils.memory import Share, items_per_chunk

_MOST_GROUPS = 32  # in one walk over the trees
_VISITS_PER_CALL = 2**24  # of a row to a tree; Python must get control back to notice Ctrl-C


class _Change(NamedTuple):
    """What a shuffle of one group changes."""

    inputs: Array
    combinations: Array
    columns: Array  # of the values


class CategoryTrees(RawScoreAlgorithm):
    name = "trees"
    hints = Hints(by_rows=True, in_threads=True, grain=2**23, compiled=True)

    def __init__(self, request: OutputRequest) -> None:
        super().__init__(request)
        check_job_size(request)
        model = request.model.core
        saved = SavedModel(model)
        self._features = Features(saved, request.table)
        self._inputs = self._features.read_inputs(request.table)
        thresholds = self._features.thresholds
        self._n_values = len(thresholds)
        ensemble = read_trees(
            model,
            saved,
            column=np.repeat(np.arange(self._n_values), [len(tests) for tests in thresholds]),
            threshold=np.concatenate(thresholds),
            values=np.zeros((1, self._n_values), np.float32),  # each walk brings its own
        )
        self._trees = pack_values(link(ensemble), ensemble.values)

        from permimp._algorithms.trees.catboost.lookup import make_lookup

        self._lookup = make_lookup(self._features.combinations)
        self._walker = walker_for(self._trees)
        self._adopt(
            ensemble.output_links, self._own_sums(), self._trees.boundary_tolerance, odd_rows=[]
        )

    def with_extra_donors(self, rows: Array, extra: Table) -> Self:
        longer = self._copy_with_rows(rows, extra)
        longer._inputs = np.hstack([self._inputs[:, rows], self._features.read_inputs(extra)])
        return longer

    def donor_codes(self, columns: Array) -> Array:
        inputs = self._inputs[self._change(columns).inputs]
        return combine_codes(map(factorize, inputs), self._inputs.shape[1])

    def _change(self, group: Array) -> _Change:
        lookup = self._lookup
        in_group = np.zeros(self.request.table.n_columns, dtype=bool)
        in_group[group] = True
        is_moved = in_group[self._features.columns]
        is_fed = np.logical_or.reduceat(is_moved[lookup.parts[:, 0]], lookup.part_edges[:-1])
        numbers = np.flatnonzero(is_moved[: self._features.n_numbers])
        statistics = lookup.columns[np.repeat(is_fed, np.diff(lookup.statistic_edges))]
        return _Change(
            inputs=np.flatnonzero(is_moved),
            combinations=np.flatnonzero(is_fed),
            columns=np.concatenate([numbers, statistics]),
        )

    def _rows_at_once(self, n_repeats: int) -> int:
        """This must not depend on the groups, or the order of a sum would depend on n_jobs."""
        width = len(self._trees.base)
        # Values and inputs take 4 bytes each, and sums take 8.
        repeat_bytes = 4 * (self._n_values + len(self._inputs)) + 8 * _MOST_GROUPS * width
        fitting = items_per_chunk(repeat_bytes * (n_repeats + 1), Share.BUFFER)
        quick = _VISITS_PER_CALL // (len(self._trees.roots) * width * (n_repeats + 1))
        return max(FEWEST_ROWS, min(fitting, quick))

    def _own_values(self, own: Array, n_repeats: int = 0) -> Array:
        """Return values as columns × (1 + repeats) × rows. Only the rows' own are filled in."""
        from permimp._algorithms.trees.catboost.lookup import look_up

        n_inputs, n_rows = own.shape
        n_numbers = self._features.n_numbers
        values = np.empty((self._n_values, 1 + n_repeats, n_rows), np.float32)
        values[:n_numbers, 0] = own[:n_numbers]
        everything = np.arange(len(self._features.combinations))
        place = np.arange(n_inputs)  # each row is its own donor
        look_up(self._lookup, everything, own, own[:, None], place, values, first_repeat=0)
        return values

    def _give(self, change: _Change, own: Array, donors: Array, values: Array) -> None:
        """Fill in the repeats of ``values``, in the columns that a group changes."""
        from permimp._algorithms.trees.catboost.lookup import look_up

        given = np.empty((len(change.inputs), *donors.shape), np.int32)
        place = np.full(len(own), -1)
        for position, k in enumerate(change.inputs):
            place[k] = position
            given[position] = self._inputs[k].take(donors)
            if k < self._features.n_numbers:
                values[k, 1:] = given[position]
        look_up(self._lookup, change.combinations, own, given, place, values, first_repeat=1)

    def _own_sums(self) -> Array:
        n_rows = self._inputs.shape[1]
        raw = np.empty((n_rows, len(self._trees.base)))
        for span in slices(n_rows, self._rows_at_once(n_repeats=0)):
            values = self._own_values(self._inputs[:, span].copy())[:, 0]
            raw[span] = self._walker.own_sums(values).T
        return raw

    def _raw_blocks(self, groups: Sequence[Array], rows: Array, donors: Array) -> Iterator[Block]:
        changes = [self._change(group) for group in groups]
        changed_columns = [change.columns for change in changes]
        layers = list(disjoint_layers(changed_columns, self._n_values, _MOST_GROUPS))
        for repeats in slices(donors.shape[1], LANES):
            n_repeats = repeats.stop - repeats.start
            for span in slices(len(rows), self._rows_at_once(n_repeats)):
                own = self._inputs.take(rows[span], axis=1)
                values = self._own_values(own, n_repeats)
                raw = self._raw[rows[span]].T.copy()
                for layer in layers:
                    for k in layer:
                        self._give(changes[k], own, donors[k % len(donors), repeats, span], values)
                    sums = self._sweep([changed_columns[k] for k in layer], values, raw)
                    yield Block(layer, repeats, span, {RAW: np.moveaxis(sums, 0, -1)})

    def _sweep(self, layer: list[Array], values: Array, raw: Array) -> Array:
        """Return sums × groups × repeats × rows. Each repeat of each row is a donor of its own."""
        n_columns, n_copies, n_rows = values.shape
        positions = np.arange(n_copies * n_rows, dtype=np.int32).reshape(n_copies, n_rows)
        walker = copy(self._walker)
        walker.trees = replace(self._trees, values=values.reshape(n_columns, -1))
        sums = np.empty((len(raw), len(layer), n_copies - 1, n_rows))
        walker.sweep(owners(layer, n_columns), positions[0], positions[None, 1:], raw, sums)
        return sums

    def exact_shapley(
        self, method: str, groups: Sequence[Array], coalitions: list[list[int]]
    ) -> Callable[..., Array] | None:
        """The walk for Shapley values needs each statistic to come from one group only."""
        for group in groups:
            change = self._change(group)
            fed = (self._features.combinations[c] for c in change.combinations)
            needed = {part.input for combination in fed for part in combination.parts}
            if not needed.issubset(change.inputs.tolist()):
                return None
        return super().exact_shapley(method, groups, coalitions)

    def shapley(
        self,
        groups: Sequence[Array],
        rows: Array,
        donors: Array,
        coalitions: Sequence[list[int]] = (),
    ) -> Array:
        """Return the Shapley values of the raw sums, as rows × groups × sums."""
        from permimp._algorithms.trees.shapley import shapley_values

        owner = owners([self._change(group).columns for group in groups], self._n_values)
        # The values are a mean over the donors, so the donors can go in parts as the rows do.
        size = self._rows_at_once(n_repeats=1)
        found = np.zeros((len(rows), len(groups), len(self._trees.base)))
        for span in slices(len(rows), size):
            for part in slices(len(donors), size):
                both = np.concatenate([rows[span], donors[part]])
                values = self._own_values(self._inputs.take(both, axis=1))[:, 0]
                trees = replace(self._trees, values=values)
                at_rows, at_donors = np.split(np.arange(len(both)), [span.stop - span.start])
                means = shapley_values(trees, owner, len(groups), coalitions, at_rows, at_donors)
                found[span] += means * (len(at_donors) / len(donors))
        return found
