"""The strength of interactions, from the outputs of ordinary jobs.

For a row x and its donor, let f(a) be the output with group a taken from the donor. Then

    D = f(x) - f(a) - f(b) + f(a and b)

Against the rest, b is every other column. So f(a and b) is the donor's own output, and f(b) is the
donor with group a from x. If rows are drawn as couples that swap, f(b) is just the donor's f(a),
and one job over the groups gives all four outputs.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import product
from math import ceil
from typing import NamedTuple

import numpy as np

from permimp._algorithms.base import tiles
from permimp._engine.outputs import Observation, under_one_bar
from permimp._scoring.tallies.outputs import AllOutputs
from permimp._utils.arrays import Array
from permimp._utils.memory import Share, items_per_chunk
from permimp._utils.rounding import precision_of, scale_of
from permimp._utils.workers import Workers
from permimp.samplers._draws import Listed

Pair = tuple[int, int]  # the positions of two groups

# A row's donor comes from its own random batch, so that their outputs are at hand together.
_MOST_BATCH_ROWS = 2**13
_MOST_BATCH_OUTPUTS = 2**19
_LEAST_BATCH_ROWS = 4  # so that cutting the rows evenly leaves at least 2 in each
# A D below this share of the outputs is only rounding, and counts as 0.
_FLOAT64_ROUNDING = 1e-10
_ROUNDING_STEPS = 16  # of a narrower float


class _Corners(NamedTuple):
    """The four outputs of D, as repeats × rows × outputs. ``own`` is the same in all repeats."""

    own: Array
    first: Array
    second: Array
    both: Array


class _Trial(NamedTuple):
    """Some repeats on one batch of rows."""

    rows: Array
    donors: Array  # repeats × rows, as positions in ``rows``
    own: Array  # rows × outputs, without a shuffle
    workers: Workers


def columns_of_pair(groups: list[Array], pair: Pair) -> Array:
    return np.concatenate([groups[group] for group in pair])


@dataclass(frozen=True, kw_only=True)
class Interactions:
    """Both public methods return strengths, with one column for each repeat."""

    observation: Observation
    groups: list[Array]
    weights: Array | None
    link: Callable[[Array], Array] | None  # applied to every output
    n_repeats: int
    seed: int
    workers: Workers

    def with_rest(self) -> Array:
        """Measure each group against all other columns."""

        def corners(trial: _Trial, part: slice) -> Iterator[_Corners]:
            repeats = np.arange(len(trial.donors))[:, None]
            for alone in self._outputs(trial, self.groups[part]):
                rest = alone[repeats, trial.donors]
                yield _Corners(trial.own, alone, rest, trial.own[trial.donors])

        return self._strengths(corners, len(self.groups), draw=_couples, sets_per_item=1)

    def of_pairs(self, pairs: list[Pair]) -> Array:
        """Measure each pair of groups."""
        order = _in_rounds(pairs)
        pairs = [pairs[k] for k in order]

        def corners(trial: _Trial, part: slice) -> Iterator[_Corners]:
            singles = sorted({group for pair in pairs[part] for group in pair})
            sets = [self.groups[group] for group in singles]
            sets += [columns_of_pair(self.groups, pair) for pair in pairs[part]]
            outputs = self._outputs(trial, sets)
            alone = dict(zip(singles, outputs, strict=False))
            for (a, b), both in zip(pairs[part], outputs[len(singles) :], strict=True):
                yield _Corners(trial.own, alone[a], alone[b], both)

        strengths = self._strengths(corners, len(pairs), draw=_ring, sets_per_item=3)
        return strengths[np.argsort(order)]

    def _strengths(
        self,
        corners: Callable[[_Trial, slice], Iterator[_Corners]],
        n_items: int,
        *,
        draw: Callable[[Array], Array],
        sets_per_item: int,
    ) -> Array:
        """Average D² for some items: groups or pairs. ``corners`` yields each item's outputs."""
        batches = self._batches()
        item_bytes = sets_per_item * len(batches[0]) * self.observation.outputs[0].nbytes
        parts = list(tiles(self.n_repeats, n_items, items_per_chunk(item_bytes, Share.BUFFER)))
        tasks = product(enumerate(batches), parts)
        n_tasks = len(batches) * len(parts)

        own = self._on_scale(self.observation.outputs)
        size = scale_of(own) + (1 if self.link else 0)  # a log's rounding does not shrink with it
        rounding = self._rounding()
        squares = np.zeros((n_items, self.n_repeats))
        total_weights = np.zeros(self.n_repeats)
        for ((batch, rows), (repeats, part)), workers in under_one_bar(
            tasks, n_tasks, self.workers
        ):
            seeds = [[self.seed, batch, repeat] for repeat in range(self.n_repeats)[repeats]]
            orders = (np.random.RandomState(seed).permutation(len(rows)) for seed in seeds)
            trial = _Trial(rows, np.array([draw(order) for order in orders]), own[rows], workers)
            weights = self._weights_of(trial)
            if part.start == 0:
                total_weights[repeats] += weights.sum(axis=1)
            for item, outputs in enumerate(corners(trial, part), part.start):
                squared = _difference(outputs, size, rounding) ** 2
                squares[item, repeats] += (weights * squared.mean(axis=2)).sum(axis=1)
        return np.sqrt(squares / total_weights) / 2

    def _batches(self) -> list[Array]:
        """Cut the rows that have a weight into random batches, the largest first."""
        n_rows, n_outputs = self.observation.outputs.shape
        rows = np.arange(n_rows) if self.weights is None else np.flatnonzero(self.weights)
        size = np.clip(_MOST_BATCH_OUTPUTS // n_outputs, _LEAST_BATCH_ROWS, _MOST_BATCH_ROWS)
        shuffled = np.random.RandomState(self.seed).permutation(rows)
        return [np.sort(batch) for batch in np.array_split(shuffled, ceil(len(rows) / size))]

    def _weights_of(self, trial: _Trial) -> Array:
        """Return the weight of each row with its donor. A row that is its own donor has none."""
        has_donor = trial.donors != np.arange(len(trial.rows))
        if self.weights is None:
            return has_donor
        weights = self.weights[trial.rows] / self.weights.max()
        return has_donor * weights * weights[trial.donors]

    def _outputs(self, trial: _Trial, sets: list[Array]) -> Array:
        """Take each set from the donors, and return sets × repeats × rows × outputs."""
        draws = Listed(trial.rows[trial.donors][None])
        outputs = self.observation.tally(AllOutputs, sets, draws, trial.workers, rows=trial.rows)
        return self._on_scale(outputs)

    def _on_scale(self, outputs: Array) -> Array:
        """Keep the outputs that count, and apply the link."""
        outputs = outputs[..., self.observation.response.columns]
        return outputs if self.link is None else self.link(outputs)

    def _rounding(self) -> float:
        """Return how far off an output may be, as a share of its size."""
        algorithm = self.observation.algorithm
        outputs = algorithm.unshuffled[self.observation.method]
        step = precision_of(outputs) if outputs.dtype.kind == "f" else 0.0
        if algorithm.hints.is_float32:
            step = max(step, float(np.finfo(np.float32).eps))
        return max(_FLOAT64_ROUNDING, _ROUNDING_STEPS * step)


def _difference(outputs: _Corners, size: float, rounding: float) -> Array:
    """Return D, with 0 where it is only the rounding of outputs of about this ``size``."""
    difference = (outputs.own - outputs.first) - (outputs.second - outputs.both)
    largest = reduce(np.maximum, map(np.abs, outputs))
    return np.where(np.abs(difference) < rounding * (size + largest), 0, difference)


def _couples(order: Array) -> Array:
    """Return donors by which the first row of the order swaps with the last, and so on inwards."""
    donors = np.empty_like(order)
    donors[order] = order[::-1]
    return donors


def _ring(order: Array) -> Array:
    """Return donors by which each row takes from the one before it in the order."""
    donors = np.empty_like(order)
    donors[order] = np.roll(order, 1)
    return donors


def _in_rounds(pairs: list[Pair]) -> Array:
    """Return an order of the pairs in which long runs share no group, as in a tournament.

    One walk of the trees serves a whole run. Among four groups, 01 02 03 12 13 23 takes five
    walks, and 13, 01 23, 02, 03 12 takes four. Among ten it is 10 walks in place of 37.
    """
    _, ranks = np.unique(pairs, return_inverse=True)
    rounds = ranks.reshape(-1, 2).sum(axis=1) % (ranks.max() + 1)
    return np.argsort(rounds, kind="stable")
