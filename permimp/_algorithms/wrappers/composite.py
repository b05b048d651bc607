"""Wrapped models: each member gets its own algorithm, and the wrapper's own code combines them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np

from permimp._algorithms.base import (
    Algorithm,
    Hints,
    OutputRequest,
    Unknown,
    donors_of,
    one_row_per_code,
    tiles,
)
from permimp._algorithms.block import Block, assemble
from permimp._algorithms.checked import MODEL_LOCK, CheckedAlgorithm, moves_of
from permimp._algorithms.heads import lead
from permimp._data import Table, as_table, combine_codes
from permimp._data.probe import probes
from permimp._models.composites import LAYOUTS, Wrapper
from permimp._models.model import Model
from permimp._models.pipelines import ColumnMap
from permimp._models.wrappers import wrapper_kind
from permimp._utils.arrays import Array, Outputs, slices
from permimp._utils.errors import Declined
from permimp._utils.memory import Share, budget, items_per_chunk
from permimp._utils.rounding import precision_of, scale_of

_GRAIN = 2**21
_REPLAYED_AT_ONCE = 2**18  # predictions, which repay the wrapper's checks of its input


@dataclass(frozen=True)
class _Member:
    algorithm: Algorithm
    inputs_of: ColumnMap


class Composite(CheckedAlgorithm):
    """``choose`` picks the algorithm for each member."""

    _score_method: str | None = None  # the wrapper's scores, from which its labels come
    _boundary_tolerance = 0.0

    def __init__(
        self, request: OutputRequest, choose: Callable[[OutputRequest], Algorithm]
    ) -> None:
        if wrapper_kind(request.model.core) not in LAYOUTS:
            raise Unknown("the model is not a wrapper that permimp can look inside")
        super().__init__(request)
        self._wrapper, table = Wrapper(request.model.core), request.table
        columns = self._wrapper.columns(table.n_columns)
        if sum(map(len, columns)) / table.n_columns * table.n_bytes > budget() + 2 * table.n_bytes:
            raise Declined("its members' copies of X would not fit in the working memory")
        requests = self._listen()
        self._members = [
            _Member(choose(own), ColumnMap(np.asarray(sources)))
            for own, sources in zip(requests, columns, strict=True)
        ]
        self._describe([member.algorithm for member in self._members])
        self._check()

    def _listen(self) -> list[OutputRequest]:
        """Predict all rows once, and note what the wrapper asks of each member."""
        request, table = self.request, self.request.table
        tables: dict[int, Table] = {}
        heard: list[Outputs] = [{} for _ in self._wrapper.members]

        def request_for(k: int, methods: Sequence[str]) -> OutputRequest:
            model = Model(self._wrapper.members[k])
            return replace(request, model=model, table=tables[k], methods=methods, ranked=False)

        def answer(k: int, method: str, X: Any) -> Array:
            if k not in tables:
                tables[k] = table if X is table.native else as_table(X)
            if method not in heard[k]:
                heard[k] |= request_for(k, [method]).own_outputs()
            return heard[k][method]

        answers: Any = [partial(answer, k) for k in range(len(self._wrapper.members))]
        listener = Model(self._wrapper.with_stand_ins(answers, blind=False))
        for method in request.methods:
            listener.call(method, table.native)
        return [request_for(k, list(outputs)) for k, outputs in enumerate(heard)]

    def _describe(self, algorithms: list[Algorithm]) -> None:
        self.notes = [*dict.fromkeys(note for inner in algorithms for note in inner.notes)]
        if any(inner.mismatch for inner in algorithms):
            raise Declined("one of its members is not a function of each row alone")
        names = [*dict.fromkeys(inner.name for inner in algorithms)]
        if names == ["batched"]:
            raise Declined(f"none of its members has a faster one ({self.notes[0].rstrip('.')})")
        self.name = f"composite({', '.join(names)})"
        hints = [inner.hints for inner in algorithms]
        compiled = any(hint.compiled for hint in hints)
        # Trees walk their paths again in each task, so their tasks must not get too small.
        least = min(_GRAIN, *(hint.grain for hint in hints))
        self.hints = Hints(
            by_rows=all(hint.by_rows for hint in hints),
            rounds_by_batch=True,
            in_threads=all(hint.in_threads for hint in hints),
            grain=max(least, _GRAIN // 8 * compiled),
            compiled=compiled,
        )

    def _check(self) -> None:
        request, own = self.request, [member.algorithm.unshuffled for member in self._members]
        floats = [out for outputs in own for out in outputs.values() if out.dtype.kind == "f"]
        rough = any(precision_of(outputs) > 1e-9 for outputs in floats)
        self.hints = replace(self.hints, rough=rough)
        X = request.table.native if self._wrapper.reads_columns else None
        labels = "predict" in request.methods and request.model.is_classifier
        if labels and any(outputs.keys() != {"predict"} for outputs in own):
            self._find_scores(own, X, 1e-5 if rough else 1e-9)
        outputs = self._replay(own, X)
        unsure = [*self._unsure(outputs)]
        self._set_unshuffled({method: outputs[method] for method in request.methods}, unsure)

        for probe in probes(request.table):
            groups, rows, donors = probe
            shape = len(groups), 1, len(rows)
            found = assemble(
                self.blocks(groups, rows, donors[None, None]), shape, self.baseline(rows)
            )
            for method, theirs in request.predict(probe.moves).items():
                ours = found[method].reshape(theirs.shape)
                self._compare(method, ours, theirs, rough)
                if request.ranked and method != "predict":
                    self._compare_order(ours, theirs, blurred=True)

    def _find_scores(self, own: list[Outputs], X: Any, tolerance: float) -> None:
        """Find the wrapper's method that tells how near a row is to a change of label."""
        for method in ("decision_function", "predict_proba"):
            try:
                scores = self._replay(own, X, [method])[method]
            except (AttributeError, KeyError):  # it has none, or its labels do not come from it
                continue
            self._score_method = method
            self._boundary_tolerance = tolerance * max(1, scale_of(scores))
            return

    def _unsure(self, outputs: Outputs) -> Iterator[tuple[str, Array]]:
        if (method := self._score_method) is not None:
            scores = outputs[method].reshape(len(outputs[method]), -1)
            if (boundary := self._wrapper.boundary(method)) is None:
                margins = lead(scores)
            elif scores.shape[1] == 1:  # either class may be the positive one
                margins = np.abs(np.abs(scores[:, 0]) - abs(boundary))
            else:
                margins = np.minimum.reduce([np.abs(column - boundary) for column in scores.T])
            yield "predict", margins < self._boundary_tolerance

    def _replay(self, members: list[Outputs], X: Any, methods: Sequence[str] = ()) -> Outputs:
        """Call the wrapper's own methods, with members that give these outputs."""
        answers: Any = [lambda method, _, given=given: given[method] for given in members]
        n_rows = len(next(iter(members[0].values())))
        usual = [*self.request.methods, *([self._score_method] if self._score_method else [])]
        with MODEL_LOCK:
            twin = Model(self._wrapper.with_stand_ins(answers, blind=X is None))
            return {
                m: twin.call(m, np.zeros((n_rows, 1)) if X is None else X)
                for m in dict.fromkeys(methods or usual)
            }

    @property
    def _held_bytes(self) -> int:
        return sum(member.algorithm.output_bytes for member in self._members)

    @property
    def _replayable(self) -> int:
        """The predictions that fit in memory, given that a wrapper makes several copies."""
        return items_per_chunk(8 * self._held_bytes, Share.DONORS)

    def blocks(self, groups: Sequence[Array], rows: Array, donors: Array) -> Iterator[Block]:
        room, n_repeats = items_per_chunk(self._held_bytes, Share.MEMBER_OUTPUTS), donors.shape[1]
        # Trees serve all groups in one walk, and the others want all the rows at once.
        n_rows = (
            room // (self.request.table.n_columns * min(n_repeats, 16))
            if self.hints.by_rows
            else room
        )
        n_rows = min(max(min(n_rows, self._replayable), 64), len(rows))
        for span in slices(len(rows), n_rows):
            for part, repeats in tiles(len(groups), n_repeats, max(1, room // n_rows)):
                drawn = donors_of(donors, part)[:, repeats, span]
                found = [
                    _shuffled(member, groups[part], rows[span], drawn) for member in self._members
                ]
                tile = Block(np.arange(part.start, part.stop), repeats, span, {})
                yield from self._combine(tile, found, groups, rows, donors)

    def donor_codes(self, columns: Array) -> Array:
        if self._wrapper.reads_columns:
            return super().donor_codes(columns)
        return combine_codes(
            map(partial(_donor_codes, columns), self._members), self.request.table.n_rows
        )

    def pairs(
        self, groups: Sequence[Array], rows: Array, donor_codes: list[Array]
    ) -> Iterator[Block]:
        for group, (columns, kind) in enumerate(zip(groups, donor_codes, strict=True)):
            drawn = one_row_per_code(kind)
            donors = np.broadcast_to(drawn[None, :, None], (1, len(drawn), len(rows)))
            members = [(member, _donor_codes(columns, member)) for member in self._members]
            for span in slices(
                len(rows), items_per_chunk(len(drawn) * self._held_bytes, Share.BUFFER)
            ):
                found = [_paired(*member, columns, rows[span], drawn) for member in members]
                tile = Block(np.array([group]), slice(0, len(drawn)), span, {})
                yield from self._combine(tile, found, groups, rows, donors)

    def _combine(
        self, tile: Block, found: list[Outputs], groups: Sequence[Array], rows: Array, donors: Array
    ) -> Iterator[Block]:
        """Replay what a shuffle has changed, so that the rest stays the same to the last bit."""
        own = [member.algorithm.baseline(rows[tile.rows]) for member in self._members]
        for part, repeats in tiles(
            *tile.shape[:2], max(1, min(_REPLAYED_AT_ONCE, self._replayable) // tile.shape[2])
        ):
            pieces = [{m: out[part, repeats] for m, out in outputs.items()} for outputs in found]
            changed = _differing(pieces, own) | self._wrapper.reads_columns
            at, first = np.flatnonzero(changed), tile.repeats.start
            repeats = slice(first + repeats.start, first + repeats.stop)
            block = Block(tile.groups[part], repeats, tile.rows, self.baseline(at[:0]), at)
            if not len(at):
                yield block
                continue
            X = None
            if self._wrapper.reads_columns:
                X = self.request.table.mix(moves_of(block, groups, rows, donors, at))
            outputs = self._replay([_entries(piece, at) for piece in pieces], X)
            block = replace(block, outputs={method: outputs[method] for method in block.outputs})
            yield self._ask_model(block, self._unsure(outputs), groups, rows, donors)


def _differing(shuffled: list[Outputs], unshuffled: list[Outputs]) -> Array:
    """Mark, as groups × repeats × rows, where any output of any member has changed."""
    masks = []
    for after, before in zip(shuffled, unshuffled, strict=True):
        for method, outputs in after.items():
            differs = (outputs != before[method]).reshape(*outputs.shape[:3], -1)
            masks += [differs[..., k] for k in range(differs.shape[-1])]
    return reduce(np.logical_or, masks)


def _entries(outputs: Outputs, at: Array) -> Outputs:
    return {m: out.reshape(-1, *out.shape[3:]).take(at, axis=0) for m, out in outputs.items()}


def _shuffled(member: _Member, groups: Sequence[Array], rows: Array, donors: Array) -> Outputs:
    mapped = [member.inputs_of(columns) for columns in groups]
    seen = np.flatnonzero([len(columns) for columns in mapped])
    blocks = member.algorithm.blocks([mapped[k] for k in seen], rows, donors_of(donors, seen))
    placed = (replace(block, groups=seen[block.groups]) for block in (blocks if len(seen) else ()))
    shape = len(groups), *donors.shape[1:]
    return assemble(placed, shape, member.algorithm.baseline(rows), fill=len(seen) < len(groups))


def _donor_codes(columns: Array, member: _Member) -> Array:
    return member.algorithm.donor_codes(member.inputs_of(columns))


def _paired(
    member: _Member, donor_codes: Array, columns: Array, rows: Array, donors: Array
) -> Outputs:
    """The member meets only the kinds of donor that it tells apart itself."""
    mapped, algorithm = member.inputs_of(columns), member.algorithm
    blocks = algorithm.pairs([mapped], rows, [donor_codes]) if len(mapped) else ()
    shape = 1, donor_codes.max() + 1, len(rows)
    found = assemble(blocks, shape, algorithm.baseline(rows), fill=not len(mapped))
    return {method: outputs.take(donor_codes[donors], axis=1) for method, outputs in found.items()}
