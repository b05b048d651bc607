"""For rank metrics on few rows, let the model itself order the outputs that nearly tie.

Two rows of a forest may get 0.1 + 0.2 and 0.3 + 0.0. The model's rounding decides whether they
tie, and on 40 rows that one pair moves ROC AUC by 0.001. BLAS even rounds equal rows differently,
by their place in the batch. No algorithm can foresee that, so the model is asked.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import numpy as np

from permimp._algorithms.base import Algorithm, Block, assemble, donors_of, tiles
from permimp._algorithms.checked import FEW_ROWS, compare_outputs, moves_of
from permimp._data import Move
from permimp._utils.arrays import Array, Outputs
from permimp._utils.memory import Share, items_per_chunk
from permimp._utils.rounding import scale_of

# On n rows, a row that leaves a tie of m rows moves ROC AUC by about m / n².
_LEAST_EFFECT = 5e-5
_FLOAT64_NEAR = 1e-9  # outputs that are closer than this share of their size nearly tie
_FLOAT32_NEAR = 4e-6
_SORTING_COPIES = 8  # of the outputs, while their ties are being found
_N_SMALL_BATCHES = 8
_SMALL_BATCH = 3  # rows; BLAS has other code for what is left over after each four


def with_models_ties(algorithm: Algorithm) -> Algorithm:
    """Return an algorithm whose ties are those of "brute", where a metric can see them."""
    if not algorithm.request.ranked or algorithm.name == "brute":
        return algorithm
    return NearTies(algorithm)


class NearTies(Algorithm):
    """Another algorithm's outputs, with those that nearly tie replaced by the model's own."""

    def __init__(self, inner: Algorithm) -> None:
        super().__init__(inner.request)
        self._inner = inner
        self.name = inner.name
        self.notes = inner.notes
        self.hints = inner.hints
        self.calls_the_model = inner.calls_the_model
        self._score_methods = [
            method
            for method, outputs in inner.unshuffled.items()
            if outputs.dtype.kind == "f"
            and not (method == "predict" and self.request.model.is_classifier)
        ]
        self.unshuffled = self.baseline(np.arange(self.request.table.n_rows))

    def baseline(self, rows: Array) -> Outputs:
        ours = self._inner.baseline(rows)
        methods = self._methods_to_settle(rows)
        outputs = {method: values[None, None].copy() for method, values in ours.items()}
        block = Block(np.array([0]), slice(0, 1), slice(0, len(rows)), outputs)
        self._settle(block, methods, [np.arange(0)], rows, rows[None, None])
        for method in methods:  # a mistake of the algorithm must not hide behind a tie
            compare_outputs(method, ours[method], outputs[method][0, 0], self.hints.is_float32)
        return {method: values[0, 0] for method, values in outputs.items()}

    def blocks(self, groups: Sequence[Array], rows: Array, donors: Array) -> Iterator[Block]:
        methods = self._methods_to_settle(rows)
        if not methods:
            yield from self._inner.blocks(groups, rows, donors)
            return
        unshuffled = self._inner.baseline(rows)
        n_trials = items_per_chunk(_SORTING_COPIES * len(rows) * self.output_bytes, Share.BUFFER)
        for part, repeats in tiles(len(groups), donors.shape[1], n_trials):
            positions = np.arange(part.start, part.stop)
            drawn = donors_of(donors, part)[:, repeats]
            found = self._inner.blocks(groups[part], rows, drawn)
            outputs = assemble(found, (len(positions), *drawn.shape[1:]), unshuffled)
            block = Block(positions, repeats, slice(0, len(rows)), outputs)
            self._settle(block, methods, groups, rows, donors)
            yield block

    def _methods_to_settle(self, rows: Array) -> list[str]:
        """Name the methods whose ties could move a rank metric on these rows."""
        if len(rows) <= FEW_ROWS:
            return self._score_methods
        # If equal rows get equal bits, they tie for the model just as they do for us.
        if self.hints.same_in_any_batch:
            return []
        least = _LEAST_EFFECT * len(rows) ** 2  # a tie of fewer rows does not matter
        if least >= len(rows):
            return []
        return [method for method in self._score_methods if self._largest_tie(method, rows) > least]

    def _largest_tie(self, method: str, rows: Array) -> int:
        scores = _as_scores(method, self._inner.unshuffled[method][None, rows])
        joined = self._is_close(method, np.sort(scores))
        ends = np.flatnonzero(~np.pad(joined[0], [(0, 0), (1, 1)]))
        return int(np.diff(ends).max())

    def _settle(
        self, block: Block, methods: list[str], groups: Sequence[Array], rows: Array, donors: Array
    ) -> None:
        """Overwrite the block's nearly tied outputs with the model's own."""
        for method in methods:
            outputs = block.outputs[method]
            trials = outputs.reshape(-1, *outputs.shape[2:])
            tied = self._tied_rows(method, trials)
            if not tied.any():
                continue
            with self.request.lock:
                if self._depends_on_batch:
                    for trial in np.flatnonzero(tied.any(axis=1)):
                        whole = trial * len(rows) + np.arange(len(rows))
                        theirs = self._call(method, moves_of(block, groups, rows, donors, whole))
                        trials[trial, tied[trial]] = theirs[tied[trial]]
                elif not self.calls_the_model:
                    moves = moves_of(block, groups, rows, donors, np.flatnonzero(tied))
                    trials[tied] = self.request.predict(moves, [method])[method]

    def _tied_rows(self, method: str, trials: Array) -> Array:
        """Mark, as trials × rows, the rows that nearly tie with another row of their trial."""
        scores = _as_scores(method, trials)
        order = scores.argsort()
        joined = self._is_close(method, np.take_along_axis(scores, order, axis=-1))
        in_order = np.zeros(scores.shape, dtype=bool)
        in_order[..., 1:] = joined
        in_order[..., :-1] |= joined
        tied = np.empty_like(in_order)
        np.put_along_axis(tied, order, in_order, axis=-1)
        return tied.any(axis=1)

    def _is_close(self, method: str, ascending: Array) -> Array:
        """Tell which scores are within rounding of the next one along the last axis."""
        unshuffled = self._inner.unshuffled[method]
        is_float32 = self.hints.is_float32 or unshuffled.dtype == np.float32
        lower = ascending[..., :-1]
        # A wrapper's own code, such as an isotonic calibration, may give 1e-17 in place of 0.
        if unshuffled.min() >= 0 and unshuffled.max() <= 1 and not self.hints.rounds_by_batch:
            # Probabilities get more exact towards 0 and 1, and those at either end really tie.
            size = np.abs(np.minimum(lower, 1 - lower))
        else:
            size = np.abs(lower) + scale_of(unshuffled)
        with np.errstate(invalid="ignore"):  # infinite scores
            return np.diff(ascending) < (_FLOAT32_NEAR if is_float32 else _FLOAT64_NEAR) * size

    @cached_property
    def _depends_on_batch(self) -> bool:
        """Tell whether a row's last bits change with the batch that it is predicted in."""
        if self.hints.same_in_any_batch:
            return False
        n_rows = self.request.table.n_rows
        rows = np.arange(min(n_rows, FEW_ROWS))
        batches = np.resize(rows, (_N_SMALL_BATCHES, _SMALL_BATCH))
        for method in self._score_methods:
            together = self._call(method, [Move(rows[:0], rows, rows)])
            for batch in batches:
                apart = self._call(method, [Move(rows[:0], batch, batch)])
                if not np.array_equal(apart, together[batch]):
                    return True
        return False

    def _call(self, method: str, moves: list[Move]) -> Array:
        return self.request.model.call(method, self.request.table.mix(moves))

    # No rank metric uses the methods below, so they go straight to the inner algorithm.

    def donor_codes(self, columns: Array) -> Array:
        return self._inner.donor_codes(columns)

    def pairs(
        self, groups: Sequence[Array], rows: Array, donor_codes: list[Array]
    ) -> Iterator[Block]:
        return self._inner.pairs(groups, rows, donor_codes)

    def exact_shapley(
        self, method: str, groups: Sequence[Array], coalitions: list[list[int]]
    ) -> Callable[..., Array] | None:
        return self._inner.exact_shapley(method, groups, coalitions)

    def terms(self, groups: Sequence[Array]) -> Array:
        return self._inner.terms(groups)


def _as_scores(method: str, trials: Array) -> Array:
    """Turn the outputs of some trials into trials × scores × rows."""
    scores = trials.reshape(*trials.shape[:2], -1).swapaxes(1, 2)
    two_classes = method == "predict_proba" and scores.shape[1] == 2
    return scores[:, 1:] if two_classes else scores  # the one probability follows from the other
