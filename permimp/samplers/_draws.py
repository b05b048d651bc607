"""The donors that a sampler has drawn: in a repeat, each row takes values from its donor."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from permimp._utils.arrays import Array, slices
from permimp._utils.seeds import draw_seed


class TooFewRows(ValueError):
    """The call is sound, but these rows are too few for it."""


class Draws(ABC):
    """The donors of each group. They can be drawn again from a seed, so they need not be held."""

    n_rows: int
    n_repeats: int
    shared = True  # every group gets the same donors
    crosses_units = True  # a row's donor may belong to another unit; see ``units``
    is_all_pairs = False  # the repeats give each row every donor that it can have; see ``scale``
    listed: Array | None = None  # all the donors, as (1 or groups, repeats, rows), if they are held
    unmatched: Sequence[int] = ()  # the groups whose ``mismatches`` are NaN
    _last: Array | None = None  # the last repeat of shared donors, once it has been drawn

    @abstractmethod
    def stream(self, group: int) -> Iterator[Array]:
        """Yield the donor of each row, repeat after repeat."""

    def chunks(self, groups: Sequence[int], size: int) -> Iterator[tuple[slice, Array]]:
        """Yield some repeats and their donors, of shape (1 or groups, repeats, rows)."""
        if self.listed is not None:
            listed = self.listed if self.shared else self.listed[list(groups)]
            for repeats in slices(self.n_repeats, size):
                yield repeats, listed[:, repeats]
            return
        streams = [self.stream(group) for group in ([0] if self.shared else groups)]
        for repeats in slices(self.n_repeats, size):
            if size == len(streams) == 1:  # a very tall table may have no room for a copy
                donors = next(streams[0]).astype(np.int32, copy=False)[None, None]
            else:
                shape = (len(streams), repeats.stop - repeats.start, self.n_rows)
                donors = np.empty(shape, np.int32)
                for stream, of_group in zip(streams, donors, strict=True):
                    for of_repeat in of_group:
                        of_repeat[:] = next(stream)
            if self.shared and repeats.stop == self.n_repeats:
                self._last = donors[0, -1].copy()
            yield repeats, donors

    def within(self, rows: Array, group: int, seed: int) -> "Draws":
        """Draw in the same way among some of the rows, which must make up whole units."""
        raise NotImplementedError

    def units(self, group: int) -> Array | None:
        """Give each row the number of its unit, or return None if each row is a unit.

        A unit is a set of rows that counts as one observation in the standard error.
        """
        return None

    def mismatches(self, groups: Sequence[int]) -> Array | None:
        """Return how unlike its donors each row is where it should be alike, as groups × rows.

        It is a share of how the group differs between them, and NaN if it is unknown but large.
        """
        return None

    def all_pairs(self) -> "Draws":
        """Return draws that give the mean which endless repeats of these would reach."""
        return EveryDonor(self.n_rows)

    def last_repeat(self, group: int) -> Array:
        """Return the donor of each row in the last repeat."""
        if self.listed is not None:
            return self.listed[0 if self.shared else group, -1]
        if self._last is not None:
            return self._last
        return next(islice(self.stream(group), self.n_repeats - 1, None))

    def scale(self, group: int, rows: slice, donors: Array) -> Array:
        """Return a weight for each pair of row and donor, by how often it would be drawn."""
        raise NotImplementedError

    def kept(self, most_repeats: int) -> "Draws":
        """Return the same draws, made once for all tasks if there is room for them."""
        if self.listed is not None or not self.shared or self.n_repeats > most_repeats:
            return self
        kept = copy.copy(self)
        kept.listed = next(self.chunks([0], self.n_repeats))[1]
        return kept


class EveryDonor(Draws):
    """Every row takes from every row, itself included. The algorithms need no list for that."""

    n_repeats = 1  # the mean over all donors

    def __init__(self, n_rows: int) -> None:
        self.n_rows = n_rows

    def stream(self, group: int) -> Iterator[Array]:
        raise TypeError("All pairs of row and donor are not drawn in repeats.")

    def kept(self, most_repeats: int) -> Draws:
        return self


class Listed(Draws):
    """Donors that are given as an array, of shape (1 or groups, repeats, rows)."""

    listed: Array

    def __init__(self, donors: Array) -> None:
        self.listed = donors.astype(np.int32, copy=False)
        self.shared = len(donors) == 1
        self.n_repeats, self.n_rows = donors.shape[1:]

    def stream(self, group: int) -> Iterator[Array]:
        return iter(self.listed[0 if self.shared else group])


class Shuffles(Draws):
    """scikit-learn's draws: each shuffle is applied on top of the last."""

    def __init__(self, n_rows: int, n_repeats: int, rng: np.random.RandomState) -> None:
        self.n_rows = n_rows
        self.n_repeats = n_repeats
        self._state = rng.get_state()

    def stream(self, group: int) -> Iterator[Array]:
        rng = np.random.RandomState(0)
        rng.set_state(self._state)
        order = np.arange(self.n_rows, dtype=np.int32)
        donors = order.copy()
        while True:
            rng.shuffle(order)
            donors = donors[order]
            yield donors

    def within(self, rows: Array, group: int, seed: int) -> Draws:
        return _Among(rows, Shuffles(len(rows), self.n_repeats, np.random.RandomState(seed)))


class WithinCellDraws(Draws):
    """Each cell of rows is put in random order, and every row takes from the next.

    ``cells`` gives each row's cell, and has the shape (1 or groups, rows). If the rows of a cell
    are only nearly alike, ``mismatches`` has a value for each group and cell.
    """

    crosses_units = False

    def __init__(
        self, cells: Array, n_repeats: int, seed: int, mismatches: Array | None = None
    ) -> None:
        self.cells = cells
        self._mismatches = mismatches
        if mismatches is not None:
            self.unmatched = np.flatnonzero(np.isnan(mismatches[:, 0])).tolist()
        self.n_repeats = n_repeats
        self.seed = seed
        self.shared = len(cells) == 1
        self.n_rows = cells.shape[1]

    def units(self, group: int) -> Array:
        return self.cells[0 if self.shared else group]

    def mismatches(self, groups: Sequence[int]) -> Array | None:
        if self._mismatches is None:
            return None
        return np.array([self._mismatches[group, self.units(group)] for group in groups])

    def within(self, rows: Array, group: int, seed: int) -> Draws:
        return _Among(rows, WithinCellDraws(self.units(group)[None, rows], self.n_repeats, seed))

    def all_pairs(self) -> Draws:
        largest = max(int(np.bincount(cells).max()) for cells in self.cells)
        return AllPairsDraws(self.cells, max(1, largest - 1), self.seed, self._mismatches)

    def stream(self, group: int) -> Iterator[Array]:
        cells = self.units(group)
        rng = np.random.RandomState(self.seed)
        while True:
            yield _cycle(cells, rng.permutation(len(cells)))


class AllPairsDraws(WithinCellDraws):
    """Each row takes from every other row of its cell once."""

    is_all_pairs = True

    def stream(self, group: int) -> Iterator[Array]:
        cells = self.units(group)
        order = np.argsort(cells, kind="stable")
        return (_turn(cells, order, steps) for steps in range(1, self.n_repeats + 1))

    def scale(self, group: int, rows: slice, donors: Array) -> Array:
        cells = self.units(group)
        n_others = np.bincount(cells)[cells[rows]] - 1
        return self.n_repeats / np.maximum(n_others, 1)


class BlockDraws(Draws):
    """The blocks are put in random order, and each takes from the next, rotated at random.

    Without the rotation, a column whose period is the blocks' length would never change. A row's
    *place* is its position in its block. The last block may be short. A row whose place it lacks
    skips it, and takes from the block after it.
    """

    def __init__(self, times: Array, length: int, n_repeats: int, seed: int) -> None:
        self.n_rows = len(times)
        self.length = length
        self.n_repeats = n_repeats
        self.seed = seed
        self.in_order = np.argsort(times)  # the rows, from the first in time to the last
        self.times = np.argsort(self.in_order)  # numbered 0, 1, 2 and so on
        self.blocks, self.places = np.divmod(self.times, length)
        # For each row, the other blocks that have its place. Without any, the row cannot move.
        self.n_others = np.bincount(self.places)[self.places] - 1
        self.sizes = np.bincount(self.blocks[self.n_others > 0])  # of the blocks, in rows that move

    def units(self, group: int) -> Array:
        return self.blocks

    def within(self, rows: Array, group: int, seed: int) -> Draws:
        return _Among(rows, BlockDraws(self.times[rows], self.length, self.n_repeats, seed))

    def all_pairs(self) -> Draws:
        return AllBlockPairsDraws(
            self.times, self.length, n_repeats=self.n_rows - 1, seed=self.seed
        )

    def stream(self, group: int) -> Iterator[Array]:
        rng = np.random.RandomState(self.seed)
        moves = self.n_others > 0
        while True:
            order = rng.permutation(len(self.sizes))
            # The rows that have the same place form a ring, in the order of their blocks.
            source = self.blocks[_cycle(cells=self.places, ranks=order[self.blocks])]
            rotations = rng.randint(self.sizes)
            rotated = (self.places + rotations[source]) % self.sizes[source]
            yield self.in_order[source * self.length + np.where(moves, rotated, self.places)]


class AllBlockPairsDraws(BlockDraws):
    """Each row takes once from every row that ``BlockDraws`` could give it."""

    is_all_pairs = True

    def stream(self, group: int) -> Iterator[Array]:
        rows = np.arange(self.n_rows)
        for steps in range(self.n_repeats):
            donors = np.roll(rows, steps + 1)
            source = self.blocks[donors]
            can_give = (source != self.blocks) & (self.n_others[donors] > 0)
            yield np.where(can_give & (self.places < self.sizes[source]), donors, rows)

    def scale(self, group: int, rows: slice, donors: Array) -> Array:
        n_choices = np.maximum(self.n_others[rows], 1) * self.sizes[self.blocks[donors]]
        return self.n_repeats / n_choices


class _Among(Draws):
    """Draws among some of the rows. A donor is named by its position among all the rows."""

    def __init__(self, rows: Array, draws: Draws) -> None:
        self.rows = rows
        self.draws = draws
        self.n_rows = len(rows)
        self.n_repeats = draws.n_repeats

    def stream(self, group: int) -> Iterator[Array]:
        return (self.rows[donors] for donors in self.draws.stream(group))


def _cycle(cells: Array, ranks: Array) -> Array:
    """Each row takes from the next in rank in its cell, and the last takes from the first."""
    order = np.argsort(cells * np.int64(ranks.max() + 1) + ranks)
    return _turn(cells, order, steps=1)


def _turn(cells: Array, order: Array, steps: int) -> Array:
    """Give each row the donor ``steps`` further in its cell, or itself if the cell is too small.

    ``order`` lists the rows cell by cell. The end of a cell is followed by its start.
    """
    counts = np.bincount(cells)
    sizes = counts[cells[order]]
    starts = (np.cumsum(counts) - counts)[cells[order]]
    ahead = np.arange(len(order)) - starts + np.where(steps < sizes, steps, 0)
    donors = np.empty_like(order)
    donors[order] = order[starts + ahead % sizes]
    return donors


def shuffles(n_rows: int, n_repeats: int, random_state: Any) -> Shuffles:
    """Return the shuffles that scikit-learn makes for this ``random_state``."""
    return Shuffles(n_rows, n_repeats, np.random.RandomState(draw_seed(random_state)))
