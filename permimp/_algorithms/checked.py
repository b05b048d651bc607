"""What the algorithms share that compute the model's outputs, and so have to be checked."""

from collections.abc import Iterable, Sequence

import numpy as np

from permimp._algorithms.base import Algorithm, Block, OutputRequest
from permimp._data import Move
from permimp._utils.arrays import Array, Outputs
from permimp._utils.errors import Declined
from permimp._utils.rounding import LAST_BITS, OUTPUTS, agree, scale_of

_ORDERED_ROWS = 512  # whose pairs are compared
FEW_ROWS = 256  # up to here, one pair of rows can move a rank metric by a part in 10,000
MOST_DISORDER = 1e-3  # the share of the pairs of rows that we may order otherwise than the model


def compare_outputs(method: str, ours: Array, theirs: Array, is_float32: bool) -> None:
    """Decline unless our outputs are the model's, up to rounding."""
    is_float32 = is_float32 or theirs.dtype == np.float32
    if not agree(ours, theirs, OUTPUTS.of(is_float32)):
        raise Declined(f"its outputs differ from the model's own {method}")


class CheckedAlgorithm(Algorithm):
    def __init__(self, request: OutputRequest) -> None:
        super().__init__(request)
        request.check_outputs_suffice()

    def _compare(self, method: str, ours: Array, theirs: Array, is_float32: bool) -> None:
        compare_outputs(method, ours, theirs, is_float32)

    def _compare_order(self, ours: Array, theirs: Array, blurred: bool) -> None:
        """Decline if many outputs are so close that the model's own rounding decides their order.

        A ``blurred`` model uses BLAS, whose last bits depend on a row's place in the batch. So
        differences in those bits are not counted.
        """
        blur = LAST_BITS * np.finfo(theirs.dtype).eps * scale_of(theirs) if blurred else 0
        ours = ours.reshape(len(ours), -1)[:_ORDERED_ROWS, -1]
        theirs = theirs.reshape(len(theirs), -1)[:_ORDERED_ROWS, -1]
        swapped = (ours[:, None] > ours + blur) != (theirs[:, None] > theirs + blur)
        if 2 * np.mean(swapped) > MOST_DISORDER:
            self._decline_order()

    def _decline_order(self) -> None:
        """Decline, since a rank metric would see the model's rounding and we cannot copy that."""
        if self.request.table.n_rows <= FEW_ROWS:  # ``near_ties.py`` asks the model about such rows
            return
        raise Declined("the order of the model's outputs rests on its own rounding")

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
                with self.request.lock:
                    block.outputs[method][mask] = self.request.predict(moves, [method])[method]
        return block

    def _set_unshuffled(self, outputs: Outputs, unsure: Iterable[tuple[str, Array]]) -> None:
        """Keep the outputs of all rows, but ask the model for those that a mask marks."""
        for method, mask in unsure:
            rows = np.flatnonzero(mask)
            if len(rows):
                outputs[method][rows] = self.request.outputs_of(rows, [method])[method]
        self.unshuffled = outputs


def moves_of(
    block: Block, groups: Sequence[Array], rows: Array, donors: Array, at: Array
) -> list[Move]:
    """Return the moves that give some of a block's outputs, one move for each group.

    ``at`` holds the flat positions of those outputs, in ascending order.
    """
    places = at if block.changed is None else block.changed[at]
    group, repeat, row = np.unravel_index(places, block.shape)
    runs = np.split(np.arange(len(at)), np.flatnonzero(np.diff(group)) + 1)
    group = block.groups[group]
    repeat = repeat + block.repeats.start
    row = row + block.rows.start
    given = donors[group % len(donors), repeat, row]
    return [Move(groups[group[run[0]]], rows[row[run]], given[run]) for run in runs]
