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
    """A reproducible stream of repeats for each group, so that no one has to hold them all."""

    n_rows: int
    n_repeats: int
    shared = True  # every group gets the same donors
    crosses_units = True  # a donor may come from another of the ``units``
    is_all_pairs = False  # the repeats go through all the donors of each row, and have a ``scale``
    listed: Array | None = None  # all the donors, as (1 or groups, repeats, rows)

    @abstractmethod
    def stream(self, group: int) -> Iterator[Array]:
        """Yield the donor of each row, repeat after repeat."""

    def chunks(self, groups: Sequence[int], size: int) -> Iterator[tuple[slice, Array]]:
        """Yield some repeats and their donors, of shape (1 or groups, repeats, rows)."""
        if self.listed is not None:
            listed = self.listed if self.shared else self.listed[list(groups)]
            yield from ((repeats, listed[:, repeats]) for repeats in slices(self.n_repeats, size))
            return
        streams = [self.stream(group) for group in ([0] if self.shared else groups)]
        for repeats in slices(self.n_repeats, size):
            if size == len(streams) == 1:  # as for a very tall table, which has no room for a copy
                yield repeats, next(streams[0]).astype(np.int32, copy=False)[None, None]
                continue
            donors = np.empty((len(streams), repeats.stop - repeats.start, self.n_rows), np.int32)
            for stream, rows in zip(streams, donors, strict=True):
                for row in rows:
                    row[:] = next(stream)
            yield repeats, donors

    def within(self, rows: Array, group: int, seed: int) -> "Draws":
        """Draw anew in the same way, among some rows that make up whole units."""
        raise NotImplementedError

    def units(self, group: int) -> Array | None:
        """Number the sets of rows that count as one observation. None: each row is one."""
        return None

    def all_pairs(self) -> "Draws":
        """Return the limit of endless repeats."""
        return EveryDonor(self.n_rows)

    def last_repeat(self, group: int) -> Array:
        """Return the donor of each row in the last repeat."""
        if self.listed is not None:
            return self.listed[0 if self.shared else group, -1]
        return next(islice(self.stream(group), self.n_repeats - 1, None))

    def scale(self, group: int, rows: slice, donors: Array) -> Array:
        """Return a factor on the rise in loss of these pairs, for how often each would be drawn."""
        raise NotImplementedError

    def kept(self, most_repeats: int) -> "Draws":
        """Return the same draws, made once for all tasks if there is room for them."""
        if self.listed is not None or not self.shared or self.n_repeats > most_repeats:
            return self
        kept = copy.copy(self)
        kept.listed = next(self.chunks([0], self.n_repeats))[1]
        return kept


class EveryDonor(Draws):
    """Every row meets every row, itself included. The algorithms do that without a list."""

    n_repeats = 1  # the mean over all donors

    def __init__(self, n_rows: int) -> None:
        self.n_rows = n_rows

    def stream(self, group: int) -> Iterator[Array]:
        raise TypeError("All pairs of row and donor are not drawn in repeats.")

    def kept(self, most_repeats: int) -> Draws:
        return self


class Listed(Draws):
    """Donors that are written out."""

    listed: Array

    def __init__(self, donors: Array) -> None:
        self.listed = donors.astype(np.int32, copy=False)
        self.shared, (self.n_repeats, self.n_rows) = len(donors) == 1, donors.shape[1:]

    def stream(self, group: int) -> Iterator[Array]:
        return iter(self.listed[0 if self.shared else group])


class Shuffles(Draws):
    """scikit-learn's draws: each shuffle is applied on top of the last."""

    def __init__(self, n_rows: int, n_repeats: int, rng: np.random.RandomState) -> None:
        self.n_rows, self.n_repeats, self._state = n_rows, n_repeats, rng.get_state()

    def stream(self, group: int) -> Iterator[Array]:
        rng = np.random.RandomState(0)
        rng.set_state(self._state)
        order, donors = (np.arange(self.n_rows, dtype=np.int32) for _ in range(2))
        while True:
            rng.shuffle(order)
            donors = donors[order]
            yield donors

    def within(self, rows: Array, group: int, seed: int) -> Draws:
        return _Among(rows, Shuffles(len(rows), self.n_repeats, np.random.RandomState(seed)))


class WithinCellDraws(Draws):
    """Each cell of rows is put in random order, and every row takes from the next.

    ``cells`` has one row for all groups or one for each.
    """

    crosses_units = False
    uneven: Sequence[int] = ()  # the groups whose cells are known to hold rows that are not alike

    def __init__(self, cells: Array, n_repeats: int, seed: int) -> None:
        self.cells, self.n_repeats, self.seed = cells, n_repeats, seed
        self.shared, self.n_rows = len(cells) == 1, cells.shape[1]

    def units(self, group: int) -> Array:
        return self.cells[0 if self.shared else group]

    def within(self, rows: Array, group: int, seed: int) -> Draws:
        return _Among(rows, WithinCellDraws(self.units(group)[None, rows], self.n_repeats, seed))

    def all_pairs(self) -> Draws:
        largest = max(np.bincount(cells).max() for cells in self.cells)
        return AllPairsDraws(self.cells, max(1, largest - 1), self.seed)

    def stream(self, group: int) -> Iterator[Array]:
        cells, rng = self.units(group), np.random.RandomState(self.seed)
        while True:
            yield _cycle(cells, rng.permutation(len(cells)))


class AllPairsDraws(WithinCellDraws):
    """Each row takes from every other row of its cell once: the limit of ``WithinCellDraws``."""

    is_all_pairs = True

    def stream(self, group: int) -> Iterator[Array]:
        cells = self.units(group)
        order = np.argsort(cells, kind="stable")
        return (_turn(cells, order, steps + 1) for steps in range(self.n_repeats))

    def scale(self, group: int, rows: slice, donors: Array) -> Array:
        cells = self.units(group)
        return self.n_repeats / np.maximum(np.bincount(cells)[cells[rows]] - 1, 1)


class BlockDraws(Draws):
    """The blocks are put in random order, and each takes from the next, rotated at random.

    Without the rotation, a column whose period is the blocks' length would never change. The last
    block may be short: the places that it lacks take from the block after it.
    """

    def __init__(self, times: Array, length: int, n_repeats: int, seed: int) -> None:
        self.n_rows, self.length, self.n_repeats, self.seed = len(times), length, n_repeats, seed
        self.in_order = np.argsort(times)
        self.times = np.argsort(self.in_order)
        self.blocks, self.places = np.divmod(self.times, length)
        self.n_others = np.bincount(self.places)[self.places] - 1  # blocks that have a row's place
        self.sizes = np.bincount(self.blocks[self.n_others > 0])  # the rows that move

    def units(self, group: int) -> Array:
        return self.blocks

    def within(self, rows: Array, group: int, seed: int) -> Draws:
        return _Among(rows, BlockDraws(self.times[rows], self.length, self.n_repeats, seed))

    def all_pairs(self) -> Draws:
        return AllBlockPairsDraws(self.times, self.length, self.n_rows - 1, self.seed)

    def stream(self, group: int) -> Iterator[Array]:
        rng, moves = np.random.RandomState(self.seed), self.n_others > 0
        while True:
            order = rng.permutation(len(self.sizes))
            source = self.blocks[_cycle(self.places, order[self.blocks])]
            rotated = (self.places + rng.randint(self.sizes)[source]) % self.sizes[source]
            yield self.in_order[source * self.length + np.where(moves, rotated, self.places)]


class AllBlockPairsDraws(BlockDraws):
    """Each row takes from every row of the other blocks: the limit of ``BlockDraws``."""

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
    """Draws on a subset of the rows, with the donors named by their place among all rows."""

    def __init__(self, rows: Array, draws: Draws) -> None:
        self.rows, self.draws, self.n_rows, self.n_repeats = rows, draws, len(rows), draws.n_repeats

    def stream(self, group: int) -> Iterator[Array]:
        return (self.rows[donors] for donors in self.draws.stream(group))


def _cycle(cells: Array, places: Array) -> Array:
    """Give each row the donor with the next higher of ``places`` in its cell, round in a ring."""
    return _turn(cells, np.argsort(cells * np.int64(places.max() + 1) + places), 1)


def _turn(cells: Array, order: Array, steps: int) -> Array:
    """Give each row the donor ``steps`` further in its cell, or itself if the cell is too small."""
    counts = np.bincount(cells)
    sizes, starts = counts[cells[order]], (np.cumsum(counts) - counts)[cells[order]]
    ahead = np.arange(len(order)) - starts + np.where(steps < sizes, steps, 0)
    donors = np.empty_like(order)
    donors[order] = order[starts + ahead % sizes]
    return donors


def shuffles(n_rows: int, n_repeats: int, random_state: Any) -> Shuffles:
    """Return the shuffles that scikit-learn makes for this ``random_state``."""
    return Shuffles(n_rows, n_repeats, np.random.RandomState(draw_seed(random_state)))
