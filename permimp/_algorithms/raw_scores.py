"""What the algorithms share that read a model's parameters and do not call it."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import sparse

from permimp._algorithms.base import Block, Hints, assemble
from permimp._algorithms.checked import MOST_DISORDER, CheckedAlgorithm
from permimp._algorithms.links import Links, identity
from permimp._data import Table
from permimp._data.probe import Probe, batches_of, extreme_rows, probes
from permimp._models.model import RAW_SCORE
from permimp._utils.arrays import Array, Outputs, largest_by_row, slices
from permimp._utils.errors import Declined
from permimp._utils.memory import Share, budget, items_per_chunk
from permimp._utils.rounding import scale_of

# Subtracting a term from a sum leaves an error in proportion to the term. So a term that is this
# many times the rest of the sum is "huge": 1e20 + 3 - 1e20 is 0. Such rows are left to the model.
HUGE_RATIO = 2**8
# How many times its rounding error a model may be off after the long sums of a layer or kernel.
LONG_SUM_ERROR = 2**10

_SPARSE_ENTRY_BYTES = 12
_DENSE_SHARE = 4  # of the budget, for a sparse X that is made dense
_SUM_COPIES = 8  # of the sums of all rows, which may be alive at once
_MODEL_SHARE = 2  # of the budget, for our copy of the model's parameters

RAW = "raw"

_SUMS_AT_ONCE = 2**16  # that go through the links, so that the work stays in the cache
_FLOAT32_ROUNDING = 1e-8  # a model that rounds by more than this share computes in float32
_GRID_BITS = 38  # of a sum's 53, which are kept when it is snapped to the grid
_NOISE_IN_GRID = 2.0**-10  # sums that are closer than this share of a step differ only by rounding
_MOST_FALSE_TIES = MOST_DISORDER / 10  # the share of the pairs of rows that the grid may merge
_AFFINE_TOLERANCE = 1e-10
_AFFINE_ROWS = 8  # on which a link is tested


def finite_numbers(table: Table) -> Any:
    X = table.numeric()
    values = X.data if sparse.issparse(X) else X
    if values.dtype.kind == "f" and not np.isfinite(values.sum(dtype=float)):
        raise Declined("X has missing or infinite values")
    return X


def dense(X: Any, itemsize: int = 8) -> Array:
    """Return X as an array, unless it is sparse and that would be large."""
    if not sparse.issparse(X):
        return X
    if X.shape[0] * X.shape[1] * itemsize > budget() / _DENSE_SHARE + _SPARSE_ENTRY_BYTES * X.nnz:
        raise Declined("X is sparse, and too large to be made dense")
    return X.toarray()


def check_room_for_sums(table: Table, n_sums: int) -> None:
    """Decline if so many sums for each row, as for many classes, would not fit in memory."""
    if _SUM_COPIES * 8 * (n_sums - 1) * table.n_rows > budget() + table.n_bytes:
        raise Declined(f"its {n_sums} sums for each row would not fit in the working memory")


def check_room_for_model(n_numbers: int) -> None:
    if 8 * n_numbers > budget() / _MODEL_SHARE:
        raise Declined("its copy of the model would not fit in the working memory")


def weighted_sums(X: Any, weights: Array) -> Array:
    """Return ``X @ weights``, without a copy of all of X in float64."""
    if sparse.issparse(X) or X.dtype == weights.dtype:
        return np.asarray(X @ weights)
    parts = slices(len(X), items_per_chunk(8 * X.shape[1], Share.CACHE))
    return np.concatenate([X[part] @ weights for part in parts])


def column_sizes(X: Any) -> Array:
    """Return each column's largest absolute value."""
    if not sparse.issparse(X):
        return np.abs(X[extreme_rows(X)], dtype=float).max(axis=0)
    sizes = np.zeros(X.shape[1])
    entries = X.tocoo(copy=False)
    np.maximum.at(sizes, entries.col, np.abs(entries.data, dtype=float))
    return sizes


def rounding_of(*arrays: Any) -> float:
    """Return the relative rounding error of a model that computes with these arrays."""
    is_float32 = any(array.dtype in (np.float16, np.float32) for array in arrays)
    return float(np.finfo(np.float32 if is_float32 else np.float64).eps)


@dataclass(frozen=True)
class _Finisher:
    """Turns sums into a method's outputs, with the shape and dtype that the model gives."""

    output_links: Links
    examples: Outputs  # for each method, an array of no rows
    grid: float  # the step to which the sums are rounded, or 0

    def __call__(self, method: str, raw: Array) -> Array:
        example = self.examples[method]
        if method not in self.output_links.to_boundary:
            if self.grid:
                raw = np.rint(raw / self.grid) * self.grid
            if example.dtype == np.float32:  # so that probabilities reach 0 and 1 where its own do
                raw = raw.astype(np.float32)
        outputs = self.output_links.by_method[method](raw)
        outputs = outputs.reshape(raw.shape[:-1] + example.shape[1:])
        return outputs.astype(example.dtype, copy=False) if example.dtype.kind == "f" else outputs

    def of_one_sum(self, method: str, sums: Array) -> Array:
        """Do the same for a model with one sum, given without a last axis."""
        return self(method, sums[..., None])


class RawScoreAlgorithm(CheckedAlgorithm):
    """Computes raw sums itself and passes them through the model's links.

    A subclass prepares its own state and then calls ``_adopt``, which checks it.
    """

    hints = Hints(in_threads=True, grain=2**23)
    # Some outputs cannot be computed exactly enough, so the model is asked for them.
    _may_be_inexact = False

    @abstractmethod
    def _raw_blocks(self, groups: Sequence[Array], rows: Array, donors: Array) -> Iterator[Block]:
        """Yield blocks whose one output, ``RAW``, has a last axis for the raw sums."""

    def _is_inexact(self, raw: Array) -> Array:
        return np.isnan(raw[..., 0])

    def _copy_with_rows(self, rows: Array, extra: Table) -> Self:
        extended = super()._copy_with_rows(rows, extra)
        extended._raw = self._raw[rows]
        return extended

    def _usual_sums(self) -> Array:
        """Return the unshuffled sums without the huge ones, which would make the grid coarse."""
        return self._raw

    # From groups, rows, donors and coalitions to the Shapley values of the raw sums.
    shapley: Callable[..., Array] | None = None

    def exact_shapley(
        self, method: str, groups: Sequence[Array], coalitions: list[list[int]]
    ) -> Callable[..., Array] | None:
        """The values of the raw sums carry over to outputs that are affine in them."""
        link = self._links.by_method[method]
        shapley = self.shapley
        if shapley is None or method in self._links.to_boundary:
            return None
        raw = self._raw[:_AFFINE_ROWS]
        first, second = np.random.RandomState(0).randn(2, *raw.shape) * (1 + np.abs(raw))
        with np.errstate(all="ignore"):
            at_zero = link(0 * raw)
            apart = link(first) + link(second)
            together = link(first + second) + at_zero
            if not np.allclose(apart, together, rtol=_AFFINE_TOLERANCE, atol=_AFFINE_TOLERANCE):
                return None

        def explain(rows: Array, donors: Array) -> Array:
            values = link(shapley(groups, rows, donors, coalitions)) - at_zero[0]
            return values.reshape(len(rows), len(groups), -1)

        return explain

    def _adopt(
        self,
        output_links: Links,
        raw: Array,
        boundary_tolerance: float,
        odd_rows: Sequence[int] = (),
        snap: bool = False,
    ) -> None:
        """Take the unshuffled sums, and compare some shuffled ones with the model.

        Parameters
        ----------
        boundary_tolerance : float
            Where the sums are this close to a change of label, the model itself is asked.
        odd_rows : sequence of int
            Rows to compare besides those that hold each column's rare values.
        snap : bool
            True for sums whose last bits depend on the order of adding. If some rows tie, all
            sums are then rounded to a fine grid, so that rows that a shuffle makes equal tie too.
        """
        request = self.request
        self._links = replace(
            output_links, by_method={RAW_SCORE: identity} | output_links.by_method
        )
        for method in request.methods:
            if method not in self._links.by_method:
                raise Declined(f"it does not know this model's {method}")
        self._raw = raw
        self._boundary_tolerance = boundary_tolerance
        self._grid = 0.0
        if snap and output_links.to_boundary:
            self._choose_grid()
        sizes = np.nan_to_num(largest_by_row(np.abs(raw)))
        is_float32 = bool(boundary_tolerance > _FLOAT32_ROUNDING * sizes.max())
        self.hints = replace(self.hints, is_float32=is_float32, same_in_any_batch=not snap)

        # Taking a term out of the largest sum loses the most digits, so that row is compared too.
        samples = self._probes([*odd_rows, int(sizes.argmax())])
        for batch in batches_of(samples, items_per_chunk(raw[0].nbytes, Share.BATCH)):
            self._check_shuffles(batch, blurred=snap)
        self._set_unshuffled(self._outputs(raw), self._unsure(raw))

    def _probes(self, odd_rows: list[int]) -> list[Probe]:
        return probes(self.request.table, odd_rows, brief=self.request.brief_probes)

    def _check_shuffles(self, samples: list[Probe], blurred: bool) -> None:
        request = self.request
        methods = list(request.methods)
        finest = request.model.finest_method()  # shows small faults that labels hide
        if finest in self._links.by_method and finest not in methods:
            methods.append(finest)
        theirs = request.predict([move for probe in samples for move in probe.moves], methods)
        examples = {method: outputs[:0].copy() for method, outputs in theirs.items()}
        self._finish = _Finisher(self._links, examples, self._grid)
        raw = np.concatenate([self._raw_of(probe) for probe in samples])
        for method, outputs in theirs.items():
            ours = np.array(self._finish(method, raw))  # a copy, since the link may return ``raw``
            for _, mask in self._unsure(raw, [method]):
                ours[mask] = outputs[mask]
            self._compare(method, ours, outputs, self.hints.is_float32)
            if (
                request.ranked
                and method in request.methods
                and method not in self._links.to_boundary
            ):
                self._compare_order(ours, outputs, blurred)

    def _raw_of(self, probe: Probe) -> Array:
        """Return our sums for the probe's moves, one below the other."""
        groups, rows, donors = probe
        blocks = self._raw_blocks(groups, rows, donors[None, None])
        sums = assemble(blocks, (len(groups), 1, len(rows)), {RAW: self._raw[rows]})
        return sums[RAW].reshape(-1, self._raw.shape[1])

    def _choose_grid(self) -> None:
        sums = self._usual_sums()
        exponent = np.frexp(scale_of(sums))[1]
        step = 2.0 ** (exponent - _GRID_BITS)
        spacing = np.diff(np.sort(sums[:, 0]))
        if not (spacing < step).any():
            return
        self._grid = step
        if self.request.ranked:
            true_ties = _tied_share(spacing < step * _NOISE_IN_GRID)
            if _tied_share(spacing < step) - true_ties > _MOST_FALSE_TIES:
                self._decline_order()

    def _unsure(self, raw: Array, methods: Sequence[str] = ()) -> Iterator[tuple[str, Array]]:
        """Mark, for each method, the outputs that only the model can tell."""
        for method in methods or self.request.methods:
            if method in self._links.to_boundary and self._boundary_tolerance:
                distances = self._links.to_boundary[method](raw)
                sure = distances >= self._boundary_tolerance + 2 * self._grid  # False for NaN
                yield method, ~sure | self._is_inexact(raw) if self._may_be_inexact else ~sure
            elif self._may_be_inexact:
                yield method, self._is_inexact(raw)

    def _outputs(self, raw: Array) -> Outputs:
        outputs = {method: self._finish(method, raw) for method in self.request.methods}
        # A link may return the sums themselves, which the model's answers must not overwrite.
        return {
            method: values.copy()
            if self._may_be_inexact and np.may_share_memory(values, raw)
            else values
            for method, values in outputs.items()
        }

    def blocks(self, groups: Sequence[Array], rows: Array, donors: Array) -> Iterator[Block]:
        for block in self._raw_blocks(groups, rows, donors):
            for piece in block.pieces(_SUMS_AT_ONCE // self._raw.shape[1]):
                yield self._finish_block(piece, groups, rows, donors)

    def _finish_block(
        self, block: Block, groups: Sequence[Array], rows: Array, donors: Array
    ) -> Block:
        """Turn a block of sums into one of outputs."""
        raw = block.outputs[RAW]
        finished = replace(block, outputs=self._outputs(raw))
        return self._ask_model(finished, self._unsure(raw), groups, rows, donors)


def _tied_share(joined: Array) -> float:
    """Return the share of all pairs that tie, given which sorted neighbours do."""
    sizes = np.bincount(np.cumsum(np.append(False, ~joined)))
    return float(np.sum(sizes * (sizes - 1.0))) / (len(joined) + 1) ** 2
