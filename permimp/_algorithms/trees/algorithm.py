"""Tree ensembles: one walk of each row's path serves every group and donor."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from permimp._algorithms.base import (
    Block,
    Hints,
    OutputRequest,
    Unknown,
    donors_of,
)
from permimp._algorithms.checked import compare_outputs
from permimp._algorithms.raw_scores import RAW, RawScoreAlgorithm
from permimp._algorithms.trees import lightgbm, scikit, xgboost
from permimp._algorithms.trees.catboost import reader as catboost
from permimp._algorithms.trees.format import SPLIT_WORDS, Ensemble, Packed, link, pack_values
from permimp._algorithms.trees.inputs import category_columns
from permimp._data import Table, combine_codes, one_row_per_code
from permimp._data.probe import rows_of_special_values
from permimp._models.wrappers import prediction_kind
from permimp._utils.arrays import LANES, Array, slices
from permimp._utils.compiler_check import check_compiler
from permimp._utils.errors import Declined
from permimp._utils.memory import Share, budget, items_per_chunk

READERS: dict[str, Callable[[Any, Table], Ensemble]] = {
    **scikit.READERS,
    **lightgbm.READERS,
    **xgboost.READERS,
    **catboost.READERS,
}

_STEPS_PER_CALL = 1.5e7  # of a row or its donors, down one split
_ROW_BLOCK = 64  # the walks take rows in blocks of this size, or of a multiple
FEWEST_ROWS = 16
_VISIT_SECONDS = 5e-8  # about what a model takes for one row and one tree
_USUAL_TREES = 100  # the default of the boosting libraries
_MOST_GROUPS = 2**11  # in one sweep, whose items have 16 bits for the group and the row
_SWEEP_BOOKKEEPING = 3  # the room of a sweep's lists, counted in sums
_SWEEP_COST = 4  # of a row, in plain walks
_ALL_SPLITS_COST = 10  # of a sweep whose groups have all the splits, on top of that
_REPEAT_COST = 4  # that each repeat adds to that
_MIXED_WALK_COST = 1.25  # of a walk whose row must first be put together
_LEAST_WALKED = 256  # rows; with fewer, the first layer is swept, so that a probe checks the sweep
_RANGES_COST = 2  # of a row, in sweeps
_FEW_CLASSES = 16


class Trees(RawScoreAlgorithm):
    name = "trees"
    hints = Hints(by_rows=True, in_threads=True, cheap_pairs=True, grain=2**23, compiled=True)

    def __init__(self, request: OutputRequest) -> None:
        model = request.model.core
        kind = prediction_kind(model)
        if kind not in READERS or (kind in scikit.OF_MEMBERS and not scikit.plain_trees(model)):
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
        self._rows_per_call = _rows_per_call(self._trees)

        raw = self._sums(self._trees.values, request.n_threads).T
        odd_rows = rows_of_special_values(self._trees.values, self._trees.coded)
        self._adopt(ensemble.output_links, raw, self._trees.boundary_tolerance, odd_rows)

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
        rows = rows_of_special_values(values, is_category=np.zeros(len(values), dtype=bool))
        for j, levels in category_columns(extra).items():
            if levels != table.levels(j):
                rows += one_row_per_code(extra.codes(np.array([j]))).tolist()
        if not rows:
            return
        odd = np.unique(rows)
        ours = self._outputs(self._sums(values[:, odd]).T)
        with self.request.lock:
            theirs = replace(self.request, table=extra.take(odd)).own_outputs()
        for method, outputs in theirs.items():
            compare_outputs(method, ours[method], outputs, self.hints.is_float32)

    def _columns(self, columns: Array) -> Array:
        """Find some columns of X among those of the trees."""
        return columns if self._place is None else self._place[columns]

    def _sums(self, values: Array, n_threads: int = 1) -> Array:
        """Walk each row of ``values`` (columns × rows), and return sums × rows."""
        n_rows = values.shape[1]
        sums = np.empty((len(self._trees.base), n_rows))

        def walk(span: slice) -> None:
            sums[:, span] = self._walker.own_sums(values[:, span])

        fitting = items_per_chunk(values[:, 0].nbytes + sums[:, 0].nbytes, Share.CACHE)
        size = min(_SWEEP_COST * self._rows_per_call, max(fitting, _ROW_BLOCK))
        with ThreadPoolExecutor(n_threads) as pool:
            list((pool.map if n_threads > 1 else map)(walk, slices(n_rows, size)))
        return sums

    def _raw_blocks(self, groups: Sequence[Array], rows: Array, donors: Array) -> Iterator[Block]:
        groups = [self._columns(columns) for columns in groups]
        n_columns = len(self._trees.values)
        n_sums = self._raw.shape[1]
        group_bytes = 8 * FEWEST_ROWS * LANES * (n_sums + _SWEEP_BOOKKEEPING)
        most_groups = min(_MOST_GROUPS, items_per_chunk(group_bytes, Share.BUFFER))
        at_once = min(n_columns, most_groups)
        for repeats in slices(donors.shape[1], LANES):
            n_repeats = repeats.stop - repeats.start
            # The spans must not depend on which groups a task has. Otherwise n_jobs would
            # change the order in which the scores of the rows are added up.
            row_bytes = 8 * max(at_once * n_repeats * n_sums, n_columns)
            size = 2 ** int(np.log2(items_per_chunk(row_bytes, Share.BATCH)))
            size = min(max(FEWEST_ROWS, size), self._rows_per_call)
            for find_sums, positions in self._runs(groups, n_repeats, len(rows), most_groups):
                run = [groups[position] for position in positions]
                drawn = donors_of(donors[:, repeats], positions)
                for span in slices(len(rows), size):
                    sums = find_sums(run, rows[span], drawn[..., span])
                    yield Block(positions, repeats, span, {RAW: np.moveaxis(sums, 0, -1)})

    def _runs(
        self, groups: list[Array], n_repeats: int, n_rows: int, most_groups: int
    ) -> Iterator[tuple[Callable[..., Array], Array]]:
        """Yield a way to find the sums, and the positions of some groups that it serves at once."""
        n_columns = len(self._trees.values)
        walked: list[int] = []
        for positions in disjoint_layers(groups, n_columns, most_groups):
            layer = [groups[position] for position in positions]
            must_sweep = n_rows < _LEAST_WALKED and positions[0] == 0
            if must_sweep or self._repays_a_sweep(layer, n_repeats):
                yield self._sweep, positions
            else:
                walked += positions.tolist()
        for part in slices(len(walked), min(n_columns, most_groups)):
            yield self._walk_each, np.array(walked[part])

    def _repays_a_sweep(self, layer: list[Array], n_repeats: int) -> bool:
        """Tell whether a sweep is quicker than a walk of each shuffled row. Both give equal bits.

        It is not for a few groups that have many of the splits, since most donors then leave the
        row's own path.
        """
        if self._trees.symmetric:
            return True
        share = self._share_of_splits[np.concatenate(layer)].sum()
        sweep_cost = _SWEEP_COST + share * (_ALL_SPLITS_COST + _REPEAT_COST * n_repeats)
        return sweep_cost < _MIXED_WALK_COST * len(layer) * n_repeats

    @cached_property
    def _share_of_splits(self) -> Array:
        counts = np.bincount(self._linked.column, minlength=len(self._trees.values))
        return counts / (counts.sum() or 1)

    def _walk_each(self, groups: list[Array], rows: Array, donors: Array) -> Array:
        """Return the same as ``_sweep``, from one walk for each group, repeat and row."""
        by_row = self._trees.values.T
        own = by_row.take(rows, axis=0).T.copy()
        used = np.unique(np.concatenate(groups))
        sums = np.empty((self._raw.shape[1], len(groups), *donors.shape[1:]))
        for repeat in range(donors.shape[1]):
            for k, columns in enumerate(groups):
                if k < len(donors):  # or else the groups share their donors
                    given = by_row.take(donors[k, repeat], axis=0).T[used]
                mixed = own.copy()
                mixed[columns] = given[used.searchsorted(columns)]
                sums[:, k, repeat] = self._walker.own_sums(mixed)
        return sums

    def _sweep(self, layer: list[Array], rows: Array, donors: Array) -> Array:
        """Return sums × groups × repeats × rows, from one walk of each row's own path."""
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
        everywhere = [
            np.broadcast_to(drawn[:, None], (len(groups), len(drawn), len(rows)))
            for drawn in donors
        ]
        for span in slices(len(rows), min(size, self._rows_per_call // _RANGES_COST)):
            sums = self._ranked.sums(rows[span], self._raw[rows[span]], columns, edges)
            for k, position in enumerate(positions):
                raw = sums[None, edges[k] : edges[k + 1]]
                found = Block(np.array([position]), slice(0, len(donors[k])), span, {RAW: raw})
                yield self._finish_block(found, groups, rows, everywhere[k])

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


def _check_leaf_memory(request: OutputRequest) -> None:
    """In a forest, each leaf has a value for each class. With many, a copy of them is too large."""
    model = request.model.core
    n_classes = len(getattr(model, "classes_", ()))
    if request.insisted or n_classes <= _FEW_CLASSES:
        return
    trees = scikit.plain_trees(model) if hasattr(model, "estimators_") else [model]
    n_leaves = sum(tree.tree_.n_leaves for tree in trees if hasattr(tree, "tree_"))
    if 8 * n_classes * n_leaves > budget() / 2 + request.table.n_bytes:
        raise Declined("with so many classes, a copy of the leaves would take too much memory")


def check_job_size(request: OutputRequest) -> None:
    n_visits = request.n_predictions * _rough_tree_count(request.model.core)
    check_compiler(n_visits * _VISIT_SECONDS, request.insisted)


def _rough_tree_count(model: Any) -> int:
    """Count the trees without reading them."""
    for name in ("n_iter_", "tree_count_", "n_estimators"):
        if count := getattr(model, name, None):
            return count
    return 1 if hasattr(model, "tree_") else _USUAL_TREES


def walker_for(trees: Packed) -> Any:
    # These modules import numba.
    from permimp._algorithms.trees.catboost.symmetric import SymmetricWalker
    from permimp._algorithms.trees.compiled import Walker
    from permimp._algorithms.trees.shallow import ShallowWalker

    if trees.symmetric:
        return SymmetricWalker(trees)
    return ShallowWalker(trees) if trees.are_small else Walker(trees)


def _rows_per_call(trees: Packed) -> int:
    """Keep each call of compiled code to a fraction of a second, so that Ctrl-C gets through."""
    n_trees = len(trees.roots)
    depth = np.log2(2 + len(trees.splits) / SPLIT_WORDS / n_trees)
    # At each level of a row's path, some donors leave it and walk down to another leaf.
    steps_per_row = n_trees * depth * (depth + trees.leaf_width)
    n_rows = int(_STEPS_PER_CALL / steps_per_row)
    if n_rows > _ROW_BLOCK:
        n_rows -= n_rows % _ROW_BLOCK
    return max(FEWEST_ROWS, n_rows)


def owners(groups: Sequence[Array], n_columns: int) -> Array:
    """Give each column the position of its group, or the number of groups if it has none."""
    owner = np.full(n_columns, len(groups), dtype=np.uint32)
    columns = np.concatenate([*groups, []]).astype(int)
    owner[columns] = np.repeat(np.arange(len(groups)), [*map(len, groups)])
    return owner


def disjoint_layers(groups: Sequence[Array], n_columns: int, most: int) -> Iterator[Array]:
    """Cut the groups into runs in which no two share a column, so that one sweep serves a run.

    A run has at ``most`` so many groups.
    """
    if 0 < len(groups) <= most and np.bincount(np.concatenate(groups)).max(initial=0) <= 1:
        yield np.arange(len(groups))
        return
    start = 0
    taken = np.zeros(n_columns, dtype=bool)
    for position, columns in enumerate(groups):
        if position - start == most or taken[columns].any():
            yield np.arange(start, position)
            start = position
            taken[:] = False
        taken[columns] = True
    if groups:
        yield np.arange(start, len(groups))
