"""Tree ensembles: one walk of each row's path serves every group and donor."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from permimp._algorithms.base import Hints, OutputRequest, Unknown, donors_of, one_row_per_code
from permimp._algorithms.block import Block
from permimp._algorithms.raw_scores import RAW, RawScoreAlgorithm
from permimp._algorithms.trees import catboost, lightgbm, members, scikit, xgboost
from permimp._algorithms.trees.compile_cost import check_compiler
from permimp._algorithms.trees.format import Ensemble, Packed, link, pack_values, splits_by_column
from permimp._data import Table, combine_codes, factorize
from permimp._models.kinds import prediction_kind
from permimp._utils.arrays import LANES, Array, slices
from permimp._utils.compiler_state import damaged_caches
from permimp._utils.errors import Declined
from permimp._utils.memory import Share, items_per_chunk

READERS: dict[str, Callable[[Any, Table], Ensemble]] = {
    **scikit.READERS,
    **members.READERS,
    **lightgbm.READERS,
    **xgboost.READERS,
    **catboost.READERS,
}

_STEPS_PER_CALL = 1.5e7  # of a row or its donors, down one split


class Trees(RawScoreAlgorithm):
    name = "trees"
    hints = Hints(by_rows=True, in_threads=True, cheap_pairs=True, grain=2**23, compiled=True)

    def __init__(self, request: OutputRequest) -> None:
        model, kind = request.model.core, prediction_kind(request.model.core)
        if kind not in READERS or (kind in members.READERS and not members.plain_trees(model)):
            raise Unknown("the model is not a tree ensemble that permimp can read")
        super().__init__(request)
        check_compiler(request)
        n_damaged = len(damaged_caches)
        ensemble = READERS[kind](model, request.table)
        self._linked = link(ensemble)
        self._read_values = ensemble.read_values
        self._trees = pack_values(self._linked, ensemble.values)
        check_compiler(request, self._trees.shape)
        self._walker = _walker_for(self._trees)
        self._place = np.argsort(ensemble.sources) if ensemble.sources is not None else None
        raw = self._sums(self._trees.values, request.n_threads).T
        self._adopt(ensemble.head, raw, self._trees.boundary_tolerance, _odd_rows(ensemble))
        if len(damaged_caches) > n_damaged:
            self.notes.append(f"The compiler ran again: {damaged_caches[-1]} had a damaged file.")

    def with_extra_donors(self, extra: Table) -> "Trees":
        if self._read_values is None:
            raise Declined("it cannot read this model's values from another table")
        table = self.request.table.append(extra)
        longer = copy(self)
        longer.request = replace(self.request, table=table)
        # The packed tests suit only the values that they were packed with.
        longer._trees = pack_values(self._linked, self._read_values(table))
        longer._walker = _walker_for(longer._trees)
        vars(longer).pop("_ranked", None)
        return longer

    def _columns(self, columns: Array) -> Array:
        return columns if self._place is None else self._place[columns]

    def _owners(self, groups: Sequence[Array]) -> Array:
        """Give each of the trees' columns its group, or the number of groups if it has none."""
        owner = np.full(len(self._trees.values), len(groups), dtype=np.uint32)
        columns = np.concatenate([*groups, []]).astype(int)
        owner[columns] = np.repeat(np.arange(len(groups)), [*map(len, groups)])
        return owner

    @cached_property
    def _rows_per_call(self) -> int:
        """Keep each call of compiled code to a fraction of a second, so that Ctrl-C gets through.

        A sweep leaves a row's path at each level and walks down from there.
        """
        trees = self._trees
        depth = np.log2(2 + len(trees.splits) / 4 / len(trees.roots))
        n_rows = int(_STEPS_PER_CALL / len(trees.roots) / depth / (depth + trees.leaf_width))
        return max(16, n_rows - n_rows % 64 if n_rows > 64 else n_rows)

    def _sums(self, values: Array, n_threads: int = 1) -> Array:
        n_rows = values.shape[1]
        sums = np.repeat(self._trees.base[:, None], n_rows, axis=1)
        add = partial(self._walker.add_own_leaves, values, sums)
        spans = slices(n_rows, min(4 * self._rows_per_call, -(-n_rows // n_threads)))
        with ThreadPoolExecutor(n_threads) as pool:
            list(pool.map(add, spans) if n_threads > 1 else map(add, spans))
        return sums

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

        owner = self._owners([self._columns(np.asarray(group, dtype=int)) for group in groups])
        teams = None
        if any(len(coalition) > 1 for coalition in coalitions):
            teams = np.empty(len(groups), dtype=np.int64)
            for team, coalition in enumerate(coalitions):
                teams[coalition] = team
        return shapley_values(self._trees, owner, len(groups), teams, rows, donors)

    def _raw_blocks(self, groups: Sequence[Array], rows: Array, donors: Array) -> Iterator[Block]:
        groups, width = [self._columns(columns) for columns in groups], self._raw.shape[1]
        most = min(2**11, items_per_chunk(16 * 8 * LANES * (width + 3), Share.BUFFER))
        for positions in _disjoint_layers(groups, len(self._trees.values), most):
            layer = [groups[position] for position in positions]
            for repeats in slices(donors.shape[1], LANES):
                drawn = donors_of(donors, positions)[:, repeats]
                walk = self._walk_each if len(layer) * drawn.shape[1] <= 4 else self._sweep
                # The spans must not depend on the groups, or a sum's order would on n_jobs.
                n_columns = len(self._trees.values)
                row_bytes = 8 * max(min(n_columns, most) * drawn.shape[1] * width, n_columns)
                size = max(16, 2 ** int(np.log2(items_per_chunk(row_bytes, Share.BATCH))))
                for span in slices(len(rows), min(size, self._rows_per_call)):
                    sums = walk(layer, rows[span], drawn[..., span])
                    yield Block(positions, repeats, span, {RAW: np.moveaxis(sums, 0, -1)})

    def _walk_each(self, layer: list[Array], rows: Array, donors: Array) -> Array:
        """With so few trials, walking each is faster than the sweep."""
        values, sums = self._trees.values, []
        for k, columns in enumerate(layer):
            for drawn in donors[k % len(donors)]:
                mixed = values.take(rows, axis=1)
                mixed[columns] = values[columns[:, None], drawn]
                sums.append(self._sums(mixed))
        return np.stack(sums, axis=1).reshape(-1, len(layer), *donors.shape[1:])

    def _sweep(self, layer: list[Array], rows: Array, donors: Array) -> Array:
        raw = self._raw[rows].T.copy()
        sums = np.empty((len(raw), len(layer), *donors.shape[1:]))
        rows, donors = rows.astype(np.int32), donors.astype(np.int32, order="C")
        self._walker.sweep(self._owners(layer), rows, donors, raw, sums)
        return sums

    @cached_property
    def _ranked(self) -> tuple[Array, Array]:
        """Return each value's rank among the values that the trees tell apart, and the splits
        with the number of ranks that go left in place of the threshold."""
        values, splits = self._trees.values, self._trees.splits.reshape(-1, 4).copy()
        thresholds = splits[:, 1].view(np.float32).copy()
        ranks = np.empty(values.shape[::-1], dtype=np.uint32)
        for j, own in enumerate(splits_by_column(splits[:, 0], len(values))):
            if self._trees.coded[j]:
                ranks[:, j] = values[j]
                continue
            cuts, cut_of = np.unique(thresholds[own], return_inverse=True)
            intervals = cuts.searchsorted(values[j])
            below = np.cumsum(np.bincount(intervals, minlength=len(cuts)) > 0)
            ranks[:, j], splits[own, 1] = below[intervals] - 1, below[cut_of]
        return ranks, splits.ravel()

    def donor_codes(self, columns: Array) -> Array:
        ranks = self._ranked[0]
        return combine_codes((ranks[:, j].astype(int) for j in self._columns(columns)), len(ranks))

    def pairs(
        self, groups: Sequence[Array], rows: Array, donor_codes: list[Array]
    ) -> Iterator[Block]:
        coded = self._trees.coded
        ordered = np.array([len(g) == 1 and not coded[self._columns(g)[0]] for g in groups])
        for position in np.flatnonzero(~ordered).tolist():
            for block in super().pairs([groups[position]], rows, [donor_codes[position]]):
                yield Block(np.array([position]), block.repeats, block.rows, block.outputs)
        singles = np.flatnonzero(ordered)
        for layer in _disjoint_layers(
            [groups[k] for k in singles.tolist()], self.request.table.n_columns
        ):
            yield from self._ranges(groups, singles[layer], rows, donor_codes)

    def _ranges(
        self, groups: Sequence[Array], positions: Array, rows: Array, donor_codes: list[Array]
    ) -> Iterator[Block]:
        from permimp._algorithms.trees.compiled import sweep_ranges

        (ranks, splits), width = self._ranked, self._raw.shape[1]
        donors = [one_row_per_code(donor_codes[position]) for position in positions]
        columns = self._columns(np.concatenate([groups[position] for position in positions]))
        edges = np.cumsum([0, *map(len, donors)])
        starts, stops = np.zeros((2, ranks.shape[1]), dtype=np.int64)
        starts[columns], stops[columns] = edges[:-1], edges[1:]
        size = min(items_per_chunk(8 * width * edges[-1], Share.BUFFER), self._rows_per_call // 4)
        for span in slices(len(rows), size):
            steps = np.zeros((width, span.stop - span.start, edges[-1] + 1))
            steps[..., 0] = self._raw[rows[span]].T
            block = 16 if splits.nbytes < 2**20 else 256  # for the cache, as in the sweep
            arguments = self._walker.arguments
            sweep_ranges(ranks[rows[span]], splits, *arguments, starts, stops, block, steps)
            sums = steps.T
            for position, drawn, start in zip(positions, donors, edges, strict=False):
                raw = sums[None, start : start + len(drawn)]
                found = Block(np.array([position]), slice(0, len(drawn)), span, {RAW: raw})
                everywhere = np.broadcast_to(drawn[:, None], (len(groups), len(drawn), len(rows)))
                yield self._finish_block(found, groups, rows, everywhere)


def _walker_for(trees: Packed) -> Any:
    from permimp._algorithms.trees.compiled import Walker
    from permimp._algorithms.trees.shallow import ShallowWalker
    from permimp._algorithms.trees.symmetric import SymmetricWalker

    walkers = {"any": Walker, "shallow": ShallowWalker, "symmetric": SymmetricWalker}
    return walkers[trees.shape](trees)


def _disjoint_layers(groups: Sequence[Array], n_columns: int, most: int = 2**31) -> Iterator[Array]:
    """Cut the groups into runs in which no two share a column."""
    if 0 < len(groups) <= most and np.bincount(np.concatenate(groups)).max(initial=0) <= 1:
        yield np.arange(len(groups))
        return
    start, taken = 0, np.zeros(n_columns, dtype=bool)
    for position, columns in enumerate(groups):
        if position - start == most or taken[columns].any():
            yield np.arange(start, position)
            start, taken[:] = position, False
        taken[columns] = True
    if groups:
        yield np.arange(start, len(groups))


def _odd_rows(ensemble: Ensemble) -> list[int]:
    """Find rows on which libraries differ: missing and infinite values, and each category."""
    values, rows = ensemble.values, []
    for odd in (np.isnan(values), np.isinf(values)):
        if odd.any():
            rows += np.unique(odd.argmax(axis=0)[odd.any(axis=0)])[:32].tolist()
    for j in np.unique(ensemble.column[[*ensemble.categories]])[:8]:
        rows += np.unique(factorize(values[:, j]), return_index=True)[1][:16].tolist()
    return rows
