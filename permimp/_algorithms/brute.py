"""One call of the model per group and repeat: the reference for every other algorithm."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Self

import numpy as np

from permimp._algorithms.base import Algorithm, Block, OutputRequest, donors_of, tiles
from permimp._data import Mixer, Table
from permimp._data.probe import another_batch
from permimp._models.model import Model
from permimp._utils.arrays import Array, Outputs
from permimp._utils.errors import Declined
from permimp._utils.memory import Share, items_per_chunk
from permimp._utils.rounding import LAST_BITS, agree, noise_of, precision_of
from permimp._utils.workers import stop_if_cancelled

WORTH_ONE_COPY = 4  # shuffles, which repay making one copy of X for all and checking it afterwards

_LEAST_PROBED = 128  # rows
_MOST_PROBED = 2**14
_PROBED_SHARE = 1 / 128  # of the predictions of the job
_LEAST_TOLERANCE = 1e-10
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
            method: partial(_call_method, request.model, method) for method in request.methods
        }
        self._calls |= request.opaque
        self._reuses_input = True
        self.unshuffled = request.known or self.baseline(np.arange(request.table.n_rows))
        self.mismatch = self._find_mismatch()

    def check_rows_stand_alone(self) -> None:
        """Decline if the model must see each shuffle whole."""
        self.request.check_outputs_suffice()
        if self.mismatch:
            raise Declined(_REASONS[self.mismatch])

    def with_extra_donors(self, rows: Array, extra: Table) -> Self:
        return self._copy_with_rows(rows, extra)

    def predicts_whole(self, columns: Array, n_repeats: int) -> bool:
        return True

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
        is_whole = np.array_equal(rows, np.arange(self.request.table.n_rows))
        is_same_batch = is_whole and not self.request.known
        before = (self.unshuffled if is_same_batch else self.baseline(rows))[method]
        after = self._trials([columns], rows, donors[None, None])[method][0, 0]
        return np.array_equal(before, after)

    def _trials(self, groups: Sequence[Array], rows: Array, donors: Array) -> Outputs:
        """Predict each group's repeats, in one reused copy of X unless the model writes to it."""
        if self._reuses_input and len(groups) * donors.shape[1] >= WORTH_ONE_COPY:
            mixer = self.request.table.mixer(rows)
            try:
                outputs = self._call_each(mixer, groups, donors)
            except Exception:
                if mixer.is_intact():
                    raise
            else:
                if mixer.is_intact():
                    return outputs
            self._reuses_input = False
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
        """Tell why the model is not a function of each row alone, or None if it is one."""
        if not self.request.opaque and (self.request.brief_probes or self._treats_rows_alone()):
            return None
        rows = np.arange(self.request.table.n_rows)
        if self.request.known:  # those came from other batches
            self.unshuffled = self.baseline(rows)
        again = self.baseline(rows)
        if not all(_same(again[key], outputs) for key, outputs in self.unshuffled.items()):
            return "noise"
        return None if self.request.opaque else "mixing"

    def _treats_rows_alone(self) -> bool:
        """Check that a row's prediction does not depend on the other rows in the batch.

        Some rows are predicted again, in another order. That hardly changes a batch's mean, so
        those with the lower and those with the higher outputs are also predicted apart.
        """
        request = self.request
        model = request.model
        table = request.table
        affordable = min(_MOST_PROBED, _PROBED_SHARE * request.n_predictions)
        rows = another_batch(table, max(_LEAST_PROBED, int(affordable)))
        try:
            seen = {m: model.call(m, table.rows(rows)) for m in request.methods}
            if not all(_same(seen[m], self.unshuffled[m][rows]) for m in seen):
                return False
            method = model.finest_method() or request.methods[0]
            outputs = seen[method] if method in seen else model.call(method, table.rows(rows))
            order = np.argsort(outputs.reshape(len(rows), -1)[:, 0], kind="stable")
            return all(
                _same(model.call(method, table.rows(rows[half])), outputs[half], among=outputs)
                for half in np.array_split(order, 2)
            )
        except Exception:  # the model takes the whole table, but not a part of it
            return False


def _call_method(model: Model, method: str, X: Any, rows: Array) -> Array:
    """Take the same arguments as a scorer that calls the model itself."""
    return model.call(method, X)


def _same(ours: Array, theirs: Array, among: Array | None = None) -> bool:
    """Compare outputs up to rounding. If ``theirs`` are few, ``among`` gives their scale."""
    if ours.shape != theirs.shape or theirs.dtype.kind != "f" or np.array_equal(ours, theirs):
        return agree(ours, theirs, 0)
    among = theirs if among is None else among
    relative = max(LAST_BITS * precision_of(among), _LEAST_TOLERANCE)
    return np.allclose(ours, theirs, rtol=relative, atol=noise_of(among), equal_nan=True)
