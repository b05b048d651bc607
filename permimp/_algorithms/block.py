"""What an algorithm hands to the scoring: blocks of outputs, or the form of the model."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from permimp._utils.arrays import Array, Outputs, slices


@dataclass(frozen=True)
class Block:
    """The model's outputs for some of the groups, repeats and rows that were asked for.

    Each array in ``outputs`` has the shape (groups, repeats, rows, ...). A block may instead list
    the flat positions that have ``changed``, and hold one output for each of them. All other
    outputs are then the same as without a shuffle.
    """

    groups: Array
    repeats: slice
    rows: slice
    outputs: Outputs
    changed: Array | None = None

    @property
    def shape(self) -> tuple[int, int, int]:
        n_repeats = self.repeats.stop - self.repeats.start
        n_rows = self.rows.stop - self.rows.start
        return len(self.groups), n_repeats, n_rows

    def pieces(self, n_predictions: int) -> Iterator["Block"]:
        """Cut the groups into runs of about so many predictions, which fit in the cache."""
        if self.changed is not None:
            yield self
            return
        n_groups, n_repeats, n_rows = self.shape
        for part in slices(n_groups, max(1, n_predictions // (n_repeats * n_rows))):
            outputs = {method: values[part] for method, values in self.outputs.items()}
            yield Block(self.groups[part], self.repeats, self.rows, outputs)

    def dense(self, method: str, unshuffled: Array) -> Array:
        """Return every output, given the outputs without a shuffle for all rows asked for."""
        outputs = self.outputs[method]
        if self.changed is None:
            return outputs
        full = np.empty(self.shape + unshuffled.shape[1:], np.result_type(outputs, unshuffled))
        full[:] = unshuffled[self.rows]
        full.reshape(-1, *unshuffled.shape[1:])[self.changed] = outputs
        return full


def assemble(
    blocks: Iterable[Block], shape: tuple[int, ...], unshuffled: Outputs, fill: bool = False
) -> Outputs:
    """Join blocks, as groups × repeats × rows. With ``fill``, they need not cover every group."""
    joined = {m: np.empty(shape + out.shape[1:], out.dtype) for m, out in unshuffled.items()}
    if fill:
        for method, outputs in unshuffled.items():
            joined[method][:] = outputs
    for block in blocks:
        for method, outputs in unshuffled.items():
            values = block.dense(method, outputs)
            wider = np.result_type(joined[method], values)  # such as for a longer label
            joined[method] = joined[method].astype(wider, copy=False)
            joined[method][block.groups, block.repeats, block.rows] = values
    return joined


@dataclass(frozen=True)
class Additive:
    """A model whose outputs come from one sum, to which each group adds a term of its own."""

    sums: Array
    link: Callable[[str, Array], Array]  # from a method's name and sums to its outputs
    plain: bool  # the outputs are the sums
    step: float | None  # for a classifier, the sum above which it predicts its second class
