"""Wrapped models: each member gets its own algorithm, and the wrapper's own code combines them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from permimp._algorithms.base import (
    Algorithm,
    Block,
    Hints,
    OutputRequest,
    Unknown,
    assemble,
    donors_of,
    tiles,
)
from permimp._algorithms.checked import CheckedAlgorithm, compare_outputs, moves_of
from permimp._algorithms.links import lead
from permimp._algorithms.pipeline import Choose, donor_bytes
from permimp._data import Table, as_table, combine_codes, one_row_per_code
from permimp._data.probe import another_batch, probes
from permimp._models.composites import LAYOUTS, Answer, Wrapper
from permimp._models.model import Model
from permimp._models.pipelines.cut import ColumnMap
from permimp._models.wrappers import is_pipeline, wrapper_kind
from permimp._utils.arrays import LANES, Array, Outputs, slices
from permimp._utils.errors import Declined
from permimp._utils.memory import Share, budget, items_per_chunk
from permimp._utils.rounding import MEMBER_OUTPUTS, precision_of, scale_of

# Predictions that make a task worth its overhead. Trees walk their paths again in each task.
_GRAIN = 2**21
_LEAST_GRAIN_OF_TREES = 2**18
_REPLAYED_AT_ONCE = 2**18  # predictions, which repay the wrapper's checks of its input
_COPIES_IN_A_REPLAY = 8  # that a wrapper may make of what it gets
_LEAST_SPAN = 64  # rows
_LISTENED_ROWS = 2
_REPLAYED_ALONE = 32  # rows


class Replay:
    """A wrapper's own code, run on outputs that its members' algorithms have computed.

    Those may differ from the members' own in the last bits. So this also finds the rows in which
    such a difference could matter, and which only the real model can tell.

    ``members`` has each member's outputs on all rows, from which the wrapper's are computed.
    """

    def __init__(self, request: OutputRequest, wrapper: Wrapper, members: list[Outputs]) -> None:
        self._request = request
        self._wrapper = wrapper
        self._methods = list(request.methods)
        self._member_scales = [_scales(outputs) for outputs in members]
        self.is_float32 = any(
            precision_of(outputs[method]) > MEMBER_OUTPUTS.float64
            for outputs, scales in zip(members, self._member_scales, strict=True)
            for method in scales
        )
        self._tolerance = MEMBER_OUTPUTS.of(self.is_float32)

        X = request.table.native if wrapper.reads_columns else None
        self._score_method: str | None = None  # gives the scores from which the labels come
        wants_labels = "predict" in request.methods and request.model.is_classifier
        if wants_labels and any(outputs.keys() != {"predict"} for outputs in members):
            self._score_method = self._find_score_method(members, X)
        self._all_methods = list(dict.fromkeys(filter(None, [*self._methods, self._score_method])))

        outputs = self._call(members, X, self._all_methods)
        self._scales = _scales(outputs)
        self.unshuffled = {method: outputs[method] for method in self._methods}
        self.unsure = self._find_unsure(members, X, outputs)

    def run(self, members: list[Outputs], X: Any) -> tuple[Outputs, list[tuple[str, Array]]]:
        """Return the wrapper's outputs, and for some methods a mask of the rows that are unsure.

        X is None, unless the wrapper reads the columns itself.
        """
        outputs = self._call(members, X, self._all_methods)
        wanted = {method: outputs[method] for method in self._methods}
        return wanted, self._find_unsure(members, X, outputs)

    def _call(self, members: list[Outputs], X: Any, methods: Sequence[str]) -> Outputs:
        answers: list[Answer] = [partial(_look_up, outputs) for outputs in members]
        with self._request.lock:
            replica = Model(self._wrapper.with_answers(answers, needs_columns=X is not None))
            if X is None:
                any_outputs = next(iter(members[0].values()))
                X = np.zeros((len(any_outputs), 1))
            found = {}
            for method in sorted(methods, key=lambda method: method == "predict"):
                found[method] = replica.call(method, X)
                # Labels come last. The wrapper asks itself for the scores, which are known by then.
                if method == self._score_method:
                    setattr(replica.given, method, partial(_copy_of, found[method]))
            return found

    def _find_score_method(self, members: list[Outputs], X: Any) -> str | None:
        for method in ("decision_function", "predict_proba"):
            try:
                self._call(members, X, [method])
            except (AttributeError, KeyError):  # it has none, or its labels do not come from it
                continue
            return method
        return None

    def _find_unsure(
        self, members: list[Outputs], X: Any, outputs: Outputs
    ) -> list[tuple[str, Array]]:
        masks = self._near_a_jump(members, X, outputs) if self._wrapper.may_jump else {}
        if self._score_method is not None:
            near = self._near_a_boundary(self._score_method, outputs[self._score_method])
            masks["predict"] = near | masks.get("predict", False)
        return list(masks.items())

    def _near_a_boundary(self, method: str, scores: Array) -> Array:
        """Mark the rows whose label is within rounding of being another."""
        scores = scores.reshape(len(scores), -1)
        boundary = self._wrapper.boundary(method)
        if boundary is None:
            distances = lead(scores)
        elif scores.shape[1] == 1:  # either class may be the positive one
            distances = np.abs(np.abs(scores[:, 0]) - abs(boundary))
        else:
            distances = np.minimum.reduce([np.abs(column - boundary) for column in scores.T])
        return distances < self._tolerance * max(1, self._scales.get(method, 0))

    def _near_a_jump(self, members: list[Outputs], X: Any, outputs: Outputs) -> dict[str, Array]:
        """Nudge the members' outputs down and up. Smooth code then lands midway between the two.

        A rounding of 2.5 does not: it gives 2 for the lower value and 3 for the higher.
        """
        try:
            with np.errstate(all="ignore"):
                lower = self._call(self._nudged(members, -1), X, self._methods)
                higher = self._call(self._nudged(members, 1), X, self._methods)
        except ValueError:  # such as for a probability that was nudged below 0
            return {method: np.ones(len(outputs[method]), bool) for method in self._methods}
        masks = {}
        for method in self._methods:
            values = outputs[method]
            if method in self._scales:
                bend = np.abs(lower[method] + higher[method] - 2 * values)
                smooth = bend <= self._tolerance * (self._scales[method] + np.abs(values))
            else:
                smooth = (lower[method] == values) & (higher[method] == values)
            masks[method] = ~smooth.reshape(len(values), -1).all(axis=1)
        return masks

    def _nudged(self, members: list[Outputs], sign: int) -> list[Outputs]:
        nudged = [dict(outputs) for outputs in members]
        for outputs, scales in zip(nudged, self._member_scales, strict=True):
            for method, scale in scales.items():
                values = outputs[method]
                outputs[method] = values + sign * self._tolerance * (scale + np.abs(values))
        return nudged


def _look_up(outputs: Outputs, method: str, X: Any) -> Array:
    return outputs[method]


def _copy_of(outputs: Array, X: Any) -> Array:
    return outputs.copy()


def _scales(outputs: Outputs) -> dict[str, float]:
    """Return the size of the outputs, for each method that gives floats."""
    return {method: scale_of(out) for method, out in outputs.items() if out.dtype.kind == "f"}


@dataclass(frozen=True)
class _Member:
    algorithm: Algorithm
    inputs_of: ColumnMap

    def donor_codes(self, columns: Array) -> Array:
        return self.algorithm.donor_codes(self.inputs_of(columns))

    def shuffled(self, groups: Sequence[Array], rows: Array, donors: Array) -> Outputs:
        """Return the outputs as groups × repeats × rows, also for groups that it does not see."""
        mapped = [self.inputs_of(columns) for columns in groups]
        seen = np.flatnonzero([len(columns) for columns in mapped])

        def blocks() -> Iterator[Block]:
            if len(seen):
                picked = [mapped[position] for position in seen]
                for block in self.algorithm.blocks(picked, rows, donors_of(donors, seen)):
                    yield replace(block, groups=seen[block.groups])

        shape = len(groups), *donors.shape[1:]
        unshuffled = self.algorithm.baseline(rows)
        return assemble(blocks(), shape, unshuffled, fill=len(seen) < len(groups))

    def paired(self, columns: Array, rows: Array, donors: Array, donor_codes: Array) -> Outputs:
        """Return the outputs as 1 × donors × rows. Donors with one code are computed once."""
        mapped = self.inputs_of(columns)
        blocks = self.algorithm.pairs([mapped], rows, [donor_codes]) if len(mapped) else ()
        shape = 1, donor_codes.max() + 1, len(rows)
        by_code = assemble(blocks, shape, self.algorithm.baseline(rows), fill=not len(mapped))
        codes = donor_codes[donors]
        return {method: outputs.take(codes, axis=1) for method, outputs in by_code.items()}


class Composite(CheckedAlgorithm):
    """``choose`` picks the algorithm for each member."""

    def __init__(self, request: OutputRequest, choose: Choose) -> None:
        if wrapper_kind(request.model.core) not in LAYOUTS:
            raise Unknown("the model is not a wrapper that permimp can look inside")
        super().__init__(request)
        self._wrapper = Wrapper(request.model.core)
        table = request.table
        sources = self._wrapper.columns(table.n_columns)
        n_copies = sum(map(len, sources)) / table.n_columns
        if n_copies * table.n_bytes > budget() + 2 * table.n_bytes:
            raise Declined("its members' copies of X would not fit in the working memory")

        self._examples = self._listen()
        self._members = []
        for k, inputs in enumerate(self._member_tables(table)):
            model = Model(self._wrapper.members[k])
            methods = list(self._examples[k])
            own = replace(request, model=model, table=inputs, methods=methods, ranked=False)
            # The members repay the compiler together, but each Pipeline must repay its own tracing.
            if not is_pipeline(model.core):
                own = replace(own, n_predictions=request.n_predictions * len(sources))
            self._members.append(_Member(choose(own), ColumnMap(np.asarray(sources[k]))))
        self._describe([member.algorithm for member in self._members])

        outputs = [member.algorithm.unshuffled for member in self._members]
        self._replay = Replay(request, self._wrapper, outputs)
        self.hints = replace(self.hints, is_float32=self._replay.is_float32)
        self._check_rows_stand_alone()
        self._set_unshuffled(self._replay.unshuffled, self._replay.unsure)
        self._is_unsure = np.zeros(table.n_rows, dtype=bool)
        for _, mask in self._replay.unsure:
            self._is_unsure |= mask
        self._check_probes()

    def _listen(self) -> list[Outputs]:
        """Let the wrapper predict a few rows, and return what it asked of each member."""
        examples: list[Outputs] = [{} for _ in self._wrapper.members]

        def answer(k: int, method: str, X: Any) -> Array:
            if method not in examples[k]:
                member = Model(self._wrapper.members[k])
                examples[k][method] = member.call(method, as_table(X).rows())
            return examples[k][method]

        answers: list[Answer] = [partial(answer, k) for k in range(len(examples))]
        listener = Model(self._wrapper.with_answers(answers, needs_columns=True))
        table = self.request.table
        for method in self.request.methods:
            listener.call(method, table.rows(np.arange(min(table.n_rows, _LISTENED_ROWS))))
        return examples

    def _member_tables(self, table: Table) -> list[Table]:
        """Return the table as each member gets it. Members that get one object share its table."""
        inputs = self._wrapper.member_inputs(self.request.methods[0], table.native, self._examples)
        tables = {id(X): as_table(X) for X in inputs} | {id(table.native): table}
        return [tables[id(X)] for X in inputs]

    def _describe(self, algorithms: list[Algorithm]) -> None:
        """Take the name, the notes and the hints from those of the members."""
        self.notes = list(dict.fromkeys(note for inner in algorithms for note in inner.notes))
        if any(inner.mismatch for inner in algorithms):
            raise Declined("one of its members mixes rows, or adds noise")
        names = list(dict.fromkeys(inner.name for inner in algorithms))
        if names == ["batched"]:
            if not self.notes:
                raise Unknown("none of its members has a faster algorithm")
            reason = self.notes[0].rstrip(".")
            raise Declined(f"none of its members has a faster one ({reason})")
        self.name = f"composite({', '.join(names)})"
        hints = [inner.hints for inner in algorithms]
        compiled = any(hint.compiled for hint in hints)
        grain = min(hint.grain for hint in hints)
        if compiled:
            grain = max(grain, _LEAST_GRAIN_OF_TREES)
        self.hints = Hints(
            by_rows=all(hint.by_rows for hint in hints),
            rounds_by_batch=True,
            in_threads=all(hint.in_threads for hint in hints),
            grain=min(grain, _GRAIN),
            compiled=compiled,
        )

    def _check_rows_stand_alone(self) -> None:
        """Check that the wrapper's own code gives a row the same outputs in another batch."""
        table = self.request.table
        rows = another_batch(table, _REPLAYED_ALONE)
        members = [member.algorithm.baseline(rows) for member in self._members]
        X = table.rows(rows) if self._wrapper.reads_columns else None
        outputs, unsure = self._replay.run(members, X)
        for method, mask in unsure:
            outputs[method][mask] = self._replay.unshuffled[method][rows[mask]]
        try:
            for method, expected in self._replay.unshuffled.items():
                compare_outputs(method, outputs[method], expected[rows], self.hints.is_float32)
        except Declined:
            raise Declined("the wrapper's own code mixes rows, or adds noise") from None

    def _check_probes(self) -> None:
        request = self.request
        for probe in probes(request.table):
            groups, rows, donors = probe
            blocks = self.blocks(groups, rows, donors[None, None])
            found = assemble(blocks, (len(groups), 1, len(rows)), self.baseline(rows))
            for method, theirs in request.predict(probe.moves).items():
                ours = found[method].reshape(theirs.shape)
                compare_outputs(method, ours, theirs, self.hints.is_float32)
                if request.ranked and method != "predict":
                    self._compare_order(ours, theirs, blurred=True)

    @property
    def donor_bytes(self) -> float:
        inside = sum(donor_bytes(member.algorithm) for member in self._members)
        return self.request.table.row_bytes + inside

    def with_extra_donors(self, rows: Array, extra: Table) -> Self:
        extended = self._copy_with_rows(rows, extra)
        extended._is_unsure = self._is_unsure[rows]
        extended._members = [
            replace(member, algorithm=member.algorithm.with_extra_donors(rows, inputs))
            for member, inputs in zip(self._members, self._member_tables(extra), strict=True)
        ]
        return extended

    @property
    def _member_bytes(self) -> int:
        """The size of all members' outputs for one row."""
        return sum(member.algorithm.output_bytes for member in self._members)

    @property
    def _most_replayed(self) -> int:
        """How many predictions the wrapper may combine in one call."""
        # A wrapper may keep a score for each class, even if it and its members give only labels.
        n_classes = len(getattr(self.request.model.core, "classes_", ()))
        row_bytes = float(max(self._member_bytes, 8 * n_classes))
        if self._wrapper.reads_columns:
            row_bytes += self.request.table.row_bytes
        fitting = items_per_chunk(_COPIES_IN_A_REPLAY * row_bytes, Share.DONORS)
        return min(fitting, _REPLAYED_AT_ONCE)

    def blocks(self, groups: Sequence[Array], rows: Array, donors: Array) -> Iterator[Block]:
        n_repeats = donors.shape[1]
        n_held = items_per_chunk(self._member_bytes, Share.MEMBER_OUTPUTS)  # predictions
        span_rows = n_held
        if self.hints.by_rows:  # trees serve all groups in one walk, so leave room for all of them
            span_rows //= self.request.table.n_columns * min(n_repeats, LANES)
        span_rows = min(max(span_rows, _LEAST_SPAN), self._most_replayed, len(rows))
        for span in slices(len(rows), span_rows):
            for part, repeats in tiles(len(groups), n_repeats, max(1, n_held // span_rows)):
                drawn = donors_of(donors, part)[:, repeats, span]
                found = [m.shuffled(groups[part], rows[span], drawn) for m in self._members]
                tile = Block(np.arange(part.start, part.stop), repeats, span, outputs={})
                yield from self._combine(tile, found, groups, rows, donors)

    def donor_codes(self, columns: Array) -> Array:
        if self._wrapper.reads_columns:
            return super().donor_codes(columns)
        codes = (member.donor_codes(columns) for member in self._members)
        return combine_codes(codes, self.request.table.n_rows)

    def pairs(
        self, groups: Sequence[Array], rows: Array, donor_codes: list[Array]
    ) -> Iterator[Block]:
        for group, (columns, codes) in enumerate(zip(groups, donor_codes, strict=True)):
            drawn = one_row_per_code(codes)
            donors = np.broadcast_to(drawn[None, :, None], (1, len(drawn), len(rows)))
            member_codes = [member.donor_codes(columns) for member in self._members]
            span_rows = items_per_chunk(len(drawn) * self._member_bytes, Share.BUFFER)
            for span in slices(len(rows), min(span_rows, self._most_replayed)):
                found = [
                    member.paired(columns, rows[span], drawn, own_codes)
                    for member, own_codes in zip(self._members, member_codes, strict=True)
                ]
                tile = Block(np.array([group]), slice(0, len(drawn)), span, outputs={})
                yield from self._combine(tile, found, groups, rows, donors)

    def _combine(
        self, tile: Block, found: list[Outputs], groups: Sequence[Array], rows: Array, donors: Array
    ) -> Iterator[Block]:
        """Turn the members' outputs for a tile into the wrapper's.

        Only what a shuffle has changed is replayed, so the rest stays the same to the last bit.
        """
        n_groups, n_repeats, n_rows = tile.shape
        unshuffled = [member.algorithm.baseline(rows[tile.rows]) for member in self._members]
        always_replayed = self._is_unsure[rows[tile.rows]] | self._wrapper.reads_columns
        for part, repeats in tiles(n_groups, n_repeats, max(1, self._most_replayed // n_rows)):
            shuffled = [_part_of(outputs, part, repeats) for outputs in found]
            changed = np.flatnonzero(_differing(shuffled, unshuffled) | always_replayed)
            offset = tile.repeats.start
            block = Block(
                groups=tile.groups[part],
                repeats=slice(offset + repeats.start, offset + repeats.stop),
                rows=tile.rows,
                outputs=self.baseline(np.arange(0)),
                changed=changed,
            )
            if not len(changed):
                yield block
                continue
            X = None
            if self._wrapper.reads_columns:
                moves = moves_of(block, groups, rows, donors, np.arange(len(changed)))
                X = self.request.table.mix(moves)
            outputs, unsure = self._replay.run([_entries(out, changed) for out in shuffled], X)
            yield self._ask_model(replace(block, outputs=outputs), unsure, groups, rows, donors)


def _part_of(outputs: Outputs, groups: slice, repeats: slice) -> Outputs:
    return {method: values[groups, repeats] for method, values in outputs.items()}


def _differing(shuffled: list[Outputs], unshuffled: list[Outputs]) -> Array:
    """Mark, as groups × repeats × rows, where any output of any member has changed."""
    shape = next(iter(shuffled[0].values())).shape[:3]
    changed = np.zeros(shape, dtype=bool)
    for after, before in zip(shuffled, unshuffled, strict=True):
        for method, outputs in after.items():
            differs = (outputs != before[method]).reshape(*shape, -1)
            for k in range(differs.shape[-1]):  # ``any`` is slow along a short axis
                changed |= differs[..., k]
    return changed


def _entries(outputs: Outputs, positions: Array) -> Outputs:
    """Pick outputs by their flat positions among groups × repeats × rows."""
    return {
        method: values.reshape(-1, *values.shape[3:]).take(positions, axis=0)
        for method, values in outputs.items()
    }
