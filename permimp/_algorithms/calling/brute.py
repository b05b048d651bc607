"""One call of the model per group and repeat: the reference for every other algorithm."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Self

import numpy as np

from permimp._algorithms.base import Algorithm, OutputRequest, donors_of, tiles
from permimp._algorithms.block import Block
from permimp._data import Mixer, Table
from permimp._utils.arrays import Array, Outputs
from permimp._utils.errors import Declined
from permimp._utils.memory import Share, items_per_chunk
from permimp._utils.rounding import agree, noise_of, precision_of
from permimp._utils.workers import stop_if_cancelled

_PROBED_ROWS = 128
_REASONS = {
    "noise": "the model gives different outputs for the same input",
    "mixing": "the model's output for a row depends on the other rows",
}


class Brute(Algorithm):
    name = "brute"
    calls_the_model = True

    def __init__(self, request: OutputRequest) -> None:
        super().__init__(request)
        self._calls: dict[str, Callable[[Any, Array], Array]] = {
            method: partial(self._call, method) for method in request.methods
        }
        self._calls |= request.opaque
        self._recycle = True
        self.unshuffled = self.baseline(np.arange(request.table.n_rows))
        self.mismatch = self._find_mismatch()

    def check_rows_stand_alone(self) -> None:
        """Decline if the model must see each shuffle whole."""
        self.request.check_outputs_suffice()
        if self.mismatch:
            raise Declined(_REASONS[self.mismatch])

    def with_extra_donors(self, extra: Table) -> Self:
        return self._copy_with_rows(extra)

    def _call(self, method: str, X: Any, rows: Array) -> Array:
        return self.request.model.call(method, X)

    def baseline(self, rows: Array) -> Outputs:
        outputs = self._trials([np.arange(0)], rows, rows[None, None])
        return {key: value[0, 0] for key, value in outputs.items()}

    def blocks(self, groups: Sequence[Array], rows: Array, donors: Array) -> Iterator[Block]:
        n_trials = items_per_chunk(len(rows) * self.output_bytes, Share.BLOCK)
        for part, repeats in tiles(len(groups), donors.shape[1], n_trials):
            outputs = self._trials(groups[part], rows, donors_of(donors, part)[:, repeats])
            yield Block(np.arange(part.start, part.stop), repeats, slice(0, len(rows)), outputs)

    def is_unchanged(self, method: str, columns: Array, rows: Array, donors: Array) -> bool:
        """Tell whether one shuffle leaves the outputs as they are, to the last bit."""
        whole = len(rows) == len(self.unshuffled[method])
        before = (self.unshuffled if whole else self.baseline(rows))[method]
        after = self._trials([columns], rows, donors[None, None])[method][0, 0]
        return np.array_equal(before, after)

    def _trials(self, groups: Sequence[Array], rows: Array, donors: Array) -> Outputs:
        if self._recycle:
            mixer = self.request.table.mixer(rows)
            try:
                outputs = self._call_each(mixer, groups, donors)
            except Exception:
                if mixer.is_intact():
                    raise
            else:
                if mixer.is_intact():
                    return outputs
            self._recycle = False  # the model writes to its input, so it gets fresh copies
        return self._call_each(Mixer(self.request.table, rows), groups, donors)

    def _call_each(self, mixer: Mixer, groups: Sequence[Array], donors: Array) -> Outputs:
        def trial(call: Callable[[Any, Array], Array], columns: Array, drawn: Array) -> Array:
            stop_if_cancelled()
            return call(mixer.mix(columns, drawn), mixer.rows)

        donors = np.broadcast_to(donors, (len(groups), *donors.shape[1:]))
        return {
            key: np.array(
                [
                    [trial(call, columns, drawn) for drawn in repeats]
                    for columns, repeats in zip(groups, donors, strict=True)
                ]
            )
            for key, call in self._calls.items()
        }

    def _find_mismatch(self) -> str | None:
        if not self.request.opaque and self._treats_rows_alone():
            return None
        again = self.baseline(np.arange(self.request.table.n_rows))
        if not all(_same(again[key], outputs) for key, outputs in self.unshuffled.items()):
            return "noise"
        return None if self.request.opaque else "mixing"

    def _treats_rows_alone(self) -> bool:
        """Predict some rows in other company: reordered, repeated, and with their likes only."""
        model, table = self.request.model, self.request.table
        count = min(table.n_rows, _PROBED_ROWS)
        rows = np.random.RandomState(0).randint(table.n_rows, size=count + 1)
        try:
            seen = {m: model.call(m, table.rows(rows)) for m in self.request.methods}
            if not all(_same(seen[m], self.unshuffled[m][rows]) for m in seen):
                return False
            method = model.finest_method() or self.request.methods[0]
            outputs = seen[method] if method in seen else model.call(method, table.rows(rows))
            ranked = np.argsort(outputs.reshape(len(rows), -1)[:, 0], kind="stable")
            return all(
                _same(model.call(method, table.rows(rows[likes])), outputs[likes], outputs)
                for likes in (ranked[: 2 + count // 8], ranked[-2 - count // 8 :])
            )
        except Exception:  # it takes all the rows, but not these
            return False


def _same(ours: Array, theirs: Array, among: Array | None = None) -> bool:
    """Allow for rounding, at the scale of the outputs that ``theirs`` are ``among``."""
    if ours.shape != theirs.shape or theirs.dtype.kind != "f" or np.array_equal(ours, theirs):
        return agree(ours, theirs, 0)
    among = theirs if among is None else among
    relative = max(16 * precision_of(among), 1e-10)
    return np.allclose(ours, theirs, relative, noise_of(among), equal_nan=True)
