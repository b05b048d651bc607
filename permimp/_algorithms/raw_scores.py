"""What the algorithms share that read a model's parameters and do not call it."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from permimp._algorithms.base import Hints
from permimp._algorithms.block import Block, assemble
from permimp._algorithms.checked import MOST_DISORDER, CheckedAlgorithm
from permimp._algorithms.heads import Head, identity
from permimp._data.probe import Probe, probes
from permimp._utils.arrays import Array, Outputs
from permimp._utils.errors import Declined
from permimp._utils.rounding import scale_of

RAW = "raw"


class RawScoreAlgorithm(CheckedAlgorithm):
    """Computes raw sums itself and passes them through the model's head.

    A subclass prepares its own state and then calls ``_adopt``, which checks it.
    """

    hints = Hints(in_threads=True, grain=2**23)
    _has_gaps = False  # some raw sums may be NaN, which leaves those outputs to the model

    @abstractmethod
    def _raw_blocks(self, groups: Sequence[Array], rows: Array, donors: Array) -> Iterator[Block]:
        """Yield blocks whose one output, ``RAW``, has a last axis for the raw sums."""

    # From groups, rows, donors and coalitions to the Shapley values of the raw sums.
    shapley: Callable[..., Array] | None = None

    def exact_shapley(
        self, method: str, groups: Sequence[Array], coalitions: list[list[int]]
    ) -> Callable[..., Array] | None:
        """The values of the raw sums carry over to outputs that are affine in them."""
        link, shapley = self._head.links[method], self.shapley
        if shapley is None or method in self._head.margins:
            return None
        raw = self._raw[:8]
        points = np.random.RandomState(0).randn(2, *raw.shape) * (1 + np.abs(raw))
        with np.errstate(all="ignore"):
            zero, first, second, both = map(link, (0 * raw, *points, points.sum(axis=0)))
            if not np.allclose(first + second, both + zero, rtol=1e-10, atol=1e-10):
                return None

        def explain(rows: Array, donors: Array) -> Array:
            values = link(shapley(groups, rows, donors, coalitions)) - zero[0]
            return values.reshape(len(rows), len(groups), -1)

        return explain

    def _adopt(
        self,
        head: Head,
        raw: Array,
        boundary_tolerance: float,
        odd_rows: Sequence[int],
        snap: bool = False,
    ) -> None:
        """Take the unshuffled sums, and compare them and some shuffled ones with the model.

        Within ``boundary_tolerance`` of a jump, the model itself is asked. ``odd_rows`` join the
        shuffled comparison. So does the row with the largest sums, which a shuffle may leave with
        nothing but rounding. ``snap`` rounds the sums if some rows tie, to let rows that a shuffle
        makes equal tie as well.
        """
        request, head = self.request, replace(head, links={"margin": identity} | head.links)
        for method in request.methods:
            if method not in head.links:
                raise Declined(f"it does not know this model's {method}")
        self._head, self._raw, self._grid = head, raw, 0.0
        self._boundary_tolerance = boundary_tolerance
        if snap and head.margins and not self._has_gaps:  # the model's own outputs are on no grid
            self._choose_grid()
        sizes = np.nan_to_num(np.abs(raw).max(axis=1))
        rough = boundary_tolerance > 1e-8 * sizes.max()
        self.hints = replace(self.hints, rough=bool(rough))
        self._check_shuffles(probes(request.table, [*odd_rows, int(sizes.argmax())]), rough, snap)
        self._set_unshuffled(self._outputs(raw), self._unsure(raw))

    def _check_shuffles(self, samples: list[Probe], rough: bool, blurred: bool) -> None:
        request, width = self.request, self._raw.shape[1]
        finest = request.model.finest_method()  # shows small faults that labels hide
        methods = {*request.methods, *([finest] if finest in self._head.links else [])}
        theirs = request.predict([move for probe in samples for move in probe.moves], [*methods])
        self._examples = {method: outputs[:0] for method, outputs in theirs.items()}
        parts = []
        for groups, rows, donors in samples:
            blocks = self._raw_blocks(groups, rows, donors[None, None])
            sums = assemble(blocks, (len(groups), 1, len(rows)), {RAW: self._raw[rows]})
            parts.append(sums[RAW].reshape(-1, width))
        raw = np.concatenate(parts)
        for method, outputs in theirs.items():
            ours = self._link(method, raw)
            for _, mask in self._unsure(raw, [method]):
                ours[mask] = outputs[mask]
            self._compare(method, ours, outputs, rough)
            if request.ranked and method in request.methods and method not in self._head.margins:
                self._compare_order(ours, outputs, blurred)

    def _choose_grid(self) -> None:
        grid = 2.0 ** (np.frexp(scale_of(self._raw))[1] - 38)
        gaps = np.diff(np.sort(self._raw[:, 0]))
        self._grid = grid if (gaps < grid).any() else 0.0
        if self._grid and self.request.ranked:
            merged = _tied_share(gaps < grid) - _tied_share(gaps < grid / 2**10)
            if merged > MOST_DISORDER / 10:
                self._decline_order()

    def _unsure(self, raw: Array, methods: Sequence[str] = ()) -> Iterator[tuple[str, Array]]:
        """Mark, for each method, the outputs that only the model can tell."""
        for method in methods or self.request.methods:
            if method in self._head.margins and self._boundary_tolerance:
                margins = self._head.margins[method](raw)
                yield method, ~(margins >= self._boundary_tolerance + 2 * self._grid)  # or NaN
            elif self._has_gaps:
                yield method, np.isnan(raw[..., 0])

    def _link(self, method: str, raw: Array) -> Array:
        example = self._examples[method]
        if method not in self._head.margins:
            if self._grid:
                raw = np.rint(raw / self._grid) * self._grid
            if example.dtype == np.float32:  # near 0 and 1, a probability must round as its own do
                raw = raw.astype(np.float32)
        outputs = self._head.links[method](raw).reshape(raw.shape[:-1] + example.shape[1:])
        return outputs.astype(example.dtype, copy=False) if example.dtype.kind == "f" else outputs

    def _outputs(self, raw: Array) -> Outputs:
        outputs = {method: self._link(method, raw) for method in self.request.methods}
        # A link may hand back the sums themselves, and some outputs are yet to be overwritten.
        return {
            method: values.copy() if self._has_gaps and np.may_share_memory(values, raw) else values
            for method, values in outputs.items()
        }

    def blocks(self, groups: Sequence[Array], rows: Array, donors: Array) -> Iterator[Block]:
        for block in self._raw_blocks(groups, rows, donors):
            for piece in block.pieces(2**16 // self._raw.shape[1]):
                yield self._finish_block(piece, groups, rows, donors)

    def _finish_block(
        self, block: Block, groups: Sequence[Array], rows: Array, donors: Array
    ) -> Block:
        raw = block.outputs[RAW]
        finished = replace(block, outputs=self._outputs(raw))
        return self._ask_model(finished, self._unsure(raw), groups, rows, donors)


def _tied_share(joined: Array) -> float:
    """Return the share of all pairs that tie, given which sorted neighbours do."""
    sizes = np.bincount(np.cumsum(np.append(False, ~joined)))
    return float(np.sum(sizes * (sizes - 1.0))) / (len(joined) + 1) ** 2
