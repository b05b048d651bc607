"""What the algorithms share that compute the model's outputs, and so have to be checked."""

import threading
from collections.abc import Iterable, Sequence

import numpy as np

from permimp._algorithms.base import Algorithm, OutputRequest
from permimp._algorithms.block import Block
from permimp._data import Move
from permimp._utils.arrays import Array, Outputs
from permimp._utils.errors import Declined
from permimp._utils.rounding import agree, scale_of

_FLOAT32_TOLERANCE = 1e-4
_FLOAT64_TOLERANCE = 1e-8
MOST_DISORDER = 1e-3  # share of the pairs of rows

# Tasks may be threads, and scikit-learn's checks of input swap the process's warning filters.
MODEL_LOCK = threading.RLock()


def compare_outputs(method: str, ours: Array, theirs: Array, rough: bool) -> None:
    """Decline unless our outputs are the model's, up to rounding."""
    single = rough or theirs.dtype == np.float32
    if not agree(ours, theirs, _FLOAT32_TOLERANCE if single else _FLOAT64_TOLERANCE):
        raise Declined(f"its outputs differ from the model's own {method}")


class CheckedAlgorithm(Algorithm):
    def __init__(self, request: OutputRequest) -> None:
        super().__init__(request)
        request.check_outputs_suffice()

    def _compare(self, method: str, ours: Array, theirs: Array, rough: bool) -> None:
        compare_outputs(method, ours, theirs, rough)

    def _compare_order(self, ours: Array, theirs: Array, blurred: bool) -> None:
        """Outputs can be so close that only the model's own rounding decides their order.

        A ``blurred`` model uses BLAS, whose last bits depend on a row's place and mean nothing.
        """
        blur = 16 * np.finfo(theirs.dtype).eps * scale_of(theirs) if blurred else 0
        last = (outputs.reshape(len(outputs), -1)[:512, -1] for outputs in (ours, theirs))
        mine, its = (values[:, None] > values + blur for values in last)
        if 2 * np.mean(mine != its) > MOST_DISORDER:
            self._decline_order()

    def _decline_order(self) -> None:
        reason = "the order of the model's outputs rests on its own rounding"
        if not self.request.insisted:
            raise Declined(reason)
        self.notes = [f'A rank metric may differ from that of "brute": {reason}.']

    def _ask_model(
        self,
        block: Block,
        unsure: Iterable[tuple[str, Array]],
        groups: Sequence[Array],
        rows: Array,
        donors: Array,
    ) -> Block:
        """Overwrite the outputs that each method's mask marks with the model's own."""
        for method, mask in unsure:
            if mask.any():
                moves = moves_of(block, groups, rows, donors, np.flatnonzero(mask))
                with MODEL_LOCK:
                    block.outputs[method][mask] = self.request.predict(moves, [method])[method]
        return block

    def _set_unshuffled(self, outputs: Outputs, unsure: Iterable[tuple[str, Array]]) -> None:
        """Keep the outputs of all rows, but ask the model for those that a mask marks."""
        for method, mask in unsure:
            rows = np.flatnonzero(mask)
            if len(rows):
                unmoved = Move(np.arange(0), rows, rows)
                outputs[method][rows] = self.request.predict([unmoved], [method])[method]
        self.unshuffled = outputs


def moves_of(
    block: Block, groups: Sequence[Array], rows: Array, donors: Array, at: Array
) -> list[Move]:
    """Spell out some of a block's outputs, given by flat position in ascending order."""
    places = at if block.changed is None else block.changed[at]
    k, repeat, row = np.unravel_index(places, block.shape)
    group, repeat, row = block.groups[k], repeat + block.repeats.start, row + block.rows.start
    runs = np.split(np.arange(len(at)), np.flatnonzero(np.diff(k)) + 1)
    given = donors[group % len(donors), repeat, row]
    return [Move(groups[group[run[0]]], rows[row[run]], given[run]) for run in runs]
