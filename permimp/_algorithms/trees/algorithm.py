"""Tree ensembles: one walk of each row's path serves every group and donor."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, partial
from math import ceil
from typing import Any, Self

import numpy as np

from permimp._algorithms.base import (
    Block,
    Hints,
    OutputRequest,
    Unknown,
    donors_of,
    one_row_per_code,
)
from permimp._algorithms.checked import MODEL_LOCK, compare_outputs
from permimp._algorithms.raw_scores import RAW, RawScoreAlgorithm
from permimp._algorithms.trees import lightgbm, members, scikit, survival, xgboost
from permimp._algorithms.trees.catboost import reader as catboost
from permimp._algorithms.trees.format import NARROW_LEAF, Ensemble, link, pack_values
from permimp._algorithms.trees.inputs import category_columns
from permimp._algorithms.trees.walkers import (
    FEWEST_ROWS,
    check_job_size,
    disjoint_layers,
    owners,
    rows_per_call,
    walker_for,
)
from permimp._data import Table, combine_codes
from permimp._models.wrappers import prediction_kind
from permimp._utils.arrays import LANES, Array, slices
from permimp._utils.errors import Declined
from permimp._utils.memory import Share, budget, items_per_chunk

READERS: dict[str, Callable[[Any, Table], Ensemble]] = {
    **scikit.READERS,
    **members.READERS,
    **survival.READERS,
    **lightgbm.READERS,
    **xgboost.READERS,
    **catboost.READERS,
}

_FEW_TRIALS = 4  # groups × repeats; so few are walked one by one
_MOST_GROUPS = 2**11  # in one sweep, whose items have 16 bits for the group and the row
_SWEEP_BOOKKEEPING = 3  # the room of a sweep's lists, counted in sums
_SWEEP_COST = 4  # of a row, in plain walks
_RANGES_COST = 4  # of a row, in sweeps
# Limits on the rows that the check against the model gets.
_CHECKED_NON_FINITE = 32
_CHECKED_CATEGORY_COLUMNS = 8
_CHECKED_CATEGORIES = 16


class Trees(RawScoreAlgorithm):
    name = "trees"
    hints = Hints(by_rows=True, in_threads=True, cheap_pairs=True, grain=2**23, compiled=True)

    def __init__(self, request: OutputRequest) -> None:
        model = request.model.core
        kind = prediction_kind(model)
        if kind not in READERS or (kind in members.READERS and not members.plain_trees(model)):
            raise Unknown("the model is not a tree ensemble that permimp can read")
        super().__init__(request)
        check_job_size(request)
        _check_leaf_memory(request)

        ensemble = READERS[kind](model, request.table)
        self._read_values = ensemble.read_values
        self._place = None if ensemble.sources is None else np.argsort(ensemble.sources)
        self._linked = link(ensemble)
        self._trees = pack_values(self._linked, ensemble.values)
        self._walker = walker_for(self._trees)
        self._rows_per_call = rows_per_call(self._trees)

        raw = self._sums(self._trees.values, request.n_threads).T
        self._adopt(ensemble.output_links, raw, self._trees.boundary_tolerance, self._odd_rows())

    def with_extra_donors(self, rows: Array, extra: Table) -> Self:
        if self._read_values is None:
            raise Declined("it cannot read this model's values from another table")
        longer = self._copy_with_rows(rows, extra)
        # The packed tests suit only the values that they were packed with.
        longer._trees = pack_values(self._linked, self._read_values(longer.request.table))
        longer._walker = walker_for(longer._trees)
        vars(longer).pop("_ranked", None)
        longer._check_odd_donors(self.request.table, extra)
        return longer

    def _check_odd_donors(self, table: Table, extra: Table) -> None:
        """Let the model predict the extra donors that it may refuse, or read in a way of its own.

        They have a missing or infinite value, or categories whose levels differ from the table's.
        """
        values = self._trees.values[:, -extra.n_rows :]
        rows = _non_finite_rows(values)
        for j, levels in category_columns(extra).items():
            if levels != table.levels(j):
                rows += one_row_per_code(extra.codes(np.array([j]))).tolist()
        if not rows:
            return
        odd = np.unique(rows)
        ours = self._outputs(self._sums(values.take(odd, axis=1)).T)
        with MODEL_LOCK:
            theirs = replace(self.request, table=extra.take(odd)).own_outputs()
        for method, outputs in theirs.items():
            compare_outputs(method, ours[method], outputs, self.hints.is_float32)

    def _odd_rows(self) -> list[int]:
        """Find rows on which libraries differ: missing and infinite values, and each category."""
        values = self._trees.values
        rows = _non_finite_rows(values)
        for j in np.flatnonzero(self._trees.coded)[:_CHECKED_CATEGORY_COLUMNS]:
            row_of_each = one_row_per_code(values[j].astype(np.intp))
            rows += row_of_each[-_CHECKED_CATEGORIES:].tolist()  # NaN is the last
        return rows

    def _columns(self, columns: Array) -> Array:
        """Find some columns of X among those of the trees."""
        return columns if self._place is None else self._place[columns]

    def _sums(self, values: Array, n_threads: int = 1) -> Array:
        """Walk each row of ``values`` (columns × rows), and return sums × rows."""
        n_rows = values.shape[1]
        sums = np.repeat(self._trees.base[:, None], n_rows, axis=1)
        add = partial(self._walker.add_own_leaves, values, sums)
        spans = slices(n_rows, min(_SWEEP_COST * self._rows_per_call, ceil(n_rows / n_threads)))
        with ThreadPoolExecutor(n_threads) as pool:
            list(pool.map(add, spans) if n_threads > 1 else map(add, spans))
        return sums

    def _raw_blocks(self, groups: Sequence[Array], rows: Array, donors: Array) -> Iterator[Block]:
        groups = [self._columns(columns) for columns in groups]
        n_columns = len(self._trees.values)
        n_sums = self._raw.shape[1]
        group_bytes = 8 * FEWEST_ROWS * LANES * (n_sums + _SWEEP_BOOKKEEPING)
        most_groups = min(_MOST_GROUPS, items_per_chunk(group_bytes, Share.BUFFER))
        for positions in disjoint_layers(groups, n_columns, most_groups):
            layer = [groups[position] for position in positions]
            for repeats in slices(donors.shape[1], LANES):
                drawn = donors_of(donors, positions)[:, repeats]
                n_repeats = drawn.shape[1]
                walk = self._walk_each if len(layer) * n_repeats <= _FEW_TRIALS else self._sweep
                # The spans must not depend on which groups a task has. Otherwise n_jobs would
                # change the order in which the scores of the rows are added up.
                row_bytes = 8 * max(min(n_columns, most_groups) * n_repeats * n_sums, n_columns)
                size = 2 ** int(np.log2(items_per_chunk(row_bytes, Share.BATCH)))
                size = min(max(FEWEST_ROWS, size), self._rows_per_call)
                for span in slices(len(rows), size):
                    sums = walk(layer, rows[span], drawn[..., span])
                    yield Block(positions, repeats, span, {RAW: np.moveaxis(sums, 0, -1)})

    def _walk_each(self, layer: list[Array], rows: Array, donors: Array) -> Array:
        """Build each shuffled table and walk it. Return sums × groups × repeats × rows."""
        values = self._trees.values
        sums = []
        for k, columns in enumerate(layer):
            for drawn in donors[k % len(donors)]:
                mixed = values.take(rows, axis=1)
                mixed[columns] = values[columns[:, None], drawn]
                sums.append(self._sums(mixed))
        return np.stack(sums, axis=1).reshape(-1, len(layer), *donors.shape[1:])

    def _sweep(self, layer: list[Array], rows: Array, donors: Array) -> Array:
        """Give the same sums as ``_walk_each``, from one walk of each row's own path."""
        raw = self._raw[rows].T.copy()
        sums = np.empty((len(raw), len(layer), *donors.shape[1:]))
        rows = rows.astype(np.int32)
        donors = donors.astype(np.int32, order="C")
        owner = owners(layer, len(self._trees.values))
        self._walker.sweep(owner, rows, donors, raw, sums)
        return sums

    @cached_property
    def _ranked(self) -> Any:
        from permimp._algorithms.trees.ranges import RankedTrees

        return RankedTrees(self._trees)

    def donor_codes(self, columns: Array) -> Array:
        ranks = self._ranked.ranks
        return combine_codes((ranks[:, j].astype(int) for j in self._columns(columns)), len(ranks))

    def pairs(
        self, groups: Sequence[Array], rows: Array, donor_codes: list[Array]
    ) -> Iterator[Block]:
        numeric = []  # the positions of the groups that are one column of numbers
        for position, columns in enumerate(groups):
            if len(columns) == 1 and not self._trees.coded[self._columns(columns)[0]]:
                numeric.append(position)
                continue
            for block in super().pairs([columns], rows, [donor_codes[position]]):
                yield replace(block, groups=np.array([position]))

        most_codes = max((donor_codes[position].max() + 1 for position in numeric), default=1)
        most_groups = items_per_chunk(8 * self._raw.shape[1] * most_codes, Share.BUFFER)
        singles = [groups[position] for position in numeric]
        for layer in disjoint_layers(singles, self.request.table.n_columns, most_groups):
            yield from self._numeric_pairs(groups, np.array(numeric)[layer], rows, donor_codes)

    def _numeric_pairs(
        self, groups: Sequence[Array], positions: Array, rows: Array, donor_codes: list[Array]
    ) -> Iterator[Block]:
        """Let each row meet every value of some different columns, in one sweep."""
        donors = [one_row_per_code(donor_codes[position]) for position in positions]
        columns = self._columns(np.concatenate([groups[position] for position in positions]))
        edges = np.cumsum([0, *map(len, donors)])
        size = items_per_chunk(8 * self._raw.shape[1] * edges[-1], Share.BUFFER)
        for span in slices(len(rows), min(size, self._rows_per_call // _RANGES_COST)):
            sums = self._ranked.sums(rows[span], self._raw[rows[span]], columns, edges)
            for position, drawn, start in zip(positions, donors, edges[:-1], strict=True):
                raw = sums[None, start : start + len(drawn)]
                found = Block(np.array([position]), slice(0, len(drawn)), span, {RAW: raw})
                everywhere = np.broadcast_to(drawn[:, None], (len(groups), len(drawn), len(rows)))
                yield self._finish_block(found, groups, rows, everywhere)

    def shapley(
        self,
        groups: Sequence[Array],
        rows: Array,
        donors: Array,
        coalitions: Sequence[list[int]] = (),
    ) -> Array:
        """Return the interventional Shapley values of the raw sums, as rows × groups × sums.

        The groups are disjoint, and columns in none of them keep the row's values. ``donors`` are
        the rows of the background.
        """
        from permimp._algorithms.trees.shapley import shapley_values

        columns = [self._columns(np.asarray(group, dtype=int)) for group in groups]
        owner = owners(columns, len(self._trees.values))
        return shapley_values(self._trees, owner, len(groups), coalitions, rows, donors)


def _non_finite_rows(values: Array) -> list[int]:
    """Find the first row with a missing value in each column, and the first with an infinity."""
    with np.errstate(over="ignore", invalid="ignore"):
        suspects = np.flatnonzero(~np.isfinite(values.sum(axis=1)))
    rows = []
    for is_odd in (np.isnan, np.isinf):
        first_rows = {int(is_odd(values[j]).argmax()) for j in suspects}
        rows += sorted(first_rows)[:_CHECKED_NON_FINITE]
    return rows


def _check_leaf_memory(request: OutputRequest) -> None:
    """In a forest, each leaf has a value for each class. With many, a copy of them is too large."""
    model = request.model.core
    n_classes = len(getattr(model, "classes_", ()))
    if request.insisted or n_classes <= NARROW_LEAF:
        return
    trees = members.plain_trees(model) if hasattr(model, "estimators_") else [model]
    n_leaves = sum(tree.tree_.n_leaves for tree in trees if hasattr(tree, "tree_"))
    if 8 * n_classes * n_leaves > budget() / 2 + request.table.n_bytes:
        raise Declined("with so many classes, a copy of the leaves would take too much memory")
