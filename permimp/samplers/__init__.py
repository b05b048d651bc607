"""Who donates values to whom. Pass one of these as ``sampler``."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from permimp._data import Dataset, Encoding, as_array, check_length, find_named_column, label_codes
from permimp._utils.arrays import Array
from permimp._utils.checks import check_count
from permimp._utils.errors import listing
from permimp._utils.seeds import draw_seed
from permimp._utils.workers import Workers
from permimp.samplers._cells import similar_rows
from permimp.samplers._draws import BlockDraws, Draws, Shuffles, TooFewRows, WithinCellDraws

__all__ = ["Blocks", "Conditional", "Shuffle", "Within"]


class _Sampler(ABC):
    @abstractmethod
    def _draw(
        self, data: Dataset, groups: Sequence[Array], n_repeats: int, rng: Any, workers: Workers
    ) -> Draws:
        """Fix all the donors for these rows. They must not depend on which groups are listed."""

    def _check(self, data: Dataset) -> None:  # noqa: B027
        """Refuse data that this sampler cannot serve."""

    def _notes(self, draws: Draws, names: Sequence[str]) -> list[str]:
        alone = 0
        if isinstance(draws, WithinCellDraws):
            alone = max(int((np.bincount(cells) == 1).sum()) for cells in draws.cells)
        elif isinstance(draws, BlockDraws):
            alone = int((draws.n_others == 0).sum())
        text = "1 row has" if alone == 1 else f"{alone} rows have"
        return [f"{text} no other row to swap with, and so kept the same values."] if alone else []


@dataclass(frozen=True)
class Shuffle(_Sampler):
    """Any row may donate to any other. These are scikit-learn's draws, and the default."""

    def _draw(
        self, data: Dataset, groups: Sequence[Array], n_repeats: int, rng: Any, workers: Workers
    ) -> Draws:
        return Shuffles(data.table.n_rows, n_repeats, rng)


@dataclass(frozen=True, eq=False)
class Within(_Sampler):
    """Only rows with the same label swap values: those of one patient, shop or query.

    The label is then the unit of the standard error.

    Parameters
    ----------
    labels : array-like, str or function
        One label for each row of X, the name of the column of X that holds them, or a function
        from X to them. A function gets the measured rows: with folds, one held-out part at a time.
    """

    labels: Any

    def _labels(self, data: Dataset) -> Array:
        if callable(self.labels):
            labels = self.labels(data.table.rows())
            check_length("what the function of Within(labels) returns", labels, data.table.n_rows)
            return label_codes(as_array(labels))
        if np.isscalar(self.labels):
            column = find_named_column(self.labels, data, "Within(labels)")
            return data.table.codes(np.array([column]))
        check_length("Within(labels)", self.labels, data.n_given)
        return label_codes(as_array(self.labels)[data.positions])

    def _check(self, data: Dataset) -> None:
        self._labels(data)

    def _draw(
        self, data: Dataset, groups: Sequence[Array], n_repeats: int, rng: Any, workers: Workers
    ) -> Draws:
        return WithinCellDraws(self._labels(data)[None], n_repeats, draw_seed(rng))


@dataclass(frozen=True)
class Blocks(_Sampler):
    """Whole blocks of consecutive rows swap places, which keeps the runs of a time series.

    Each is also rotated at random, so that a periodic column changes too. The block is the unit
    of the standard error.

    Parameters
    ----------
    length : int
        The rows in a block. Make it several times the span over which rows are alike.
    """

    length: int

    def __post_init__(self) -> None:
        check_count("length", self.length)

    def _check(self, data: Dataset) -> None:
        if self.length >= len(data.positions):
            raise TooFewRows(
                f"Blocks(length={self.length}) makes one block of the {len(data.positions)} "
                "measured rows, which has no other to swap with. Use a smaller length."
            )

    def _draw(
        self, data: Dataset, groups: Sequence[Array], n_repeats: int, rng: Any, workers: Workers
    ) -> Draws:
        self._check(data)
        return BlockDraws(data.positions, self.length, n_repeats, draw_seed(rng))


@dataclass(frozen=True, eq=False)
class Conditional(_Sampler):
    """Only rows that are alike in the other columns swap values.

    It measures what a group adds to the columns that it is correlated with. The group is predicted
    from the other columns, and rows with the nearest predictions form a cell, which is the unit
    of the standard error. The p-values are approximate.

    Parameters
    ----------
    model : estimator, optional
        Predicts a group from the other columns, which it gets standardised and one-hot encoded,
        in 5 folds. By default, least squares on the columns and on chosen products and hinges.
    cell_size : int, default=5
        The rows in a cell.
    """

    model: Any = None
    cell_size: int = 5

    def __post_init__(self) -> None:
        check_count("cell_size", self.cell_size, 2)
        if self.model is not None and not hasattr(self.model, "fit"):
            raise TypeError(f"Conditional(model) must be an estimator or None; got {self.model!r}.")

    def _draw(
        self, data: Dataset, groups: Sequence[Array], n_repeats: int, rng: Any, workers: Workers
    ) -> Draws:
        find = partial(
            similar_rows, Encoding(data.table), self.model, self.cell_size, draw_seed(rng)
        )
        cells, missed = zip(*workers.map(find, groups), strict=True)
        draws = WithinCellDraws(np.array(cells), n_repeats, draw_seed(rng))
        draws.uneven = np.flatnonzero(missed).tolist()
        return draws

    def _notes(self, draws: Draws, names: Sequence[str]) -> list[str]:
        notes = ["Intervals and p-values from the Conditional sampler are approximate."]
        if isinstance(draws, WithinCellDraws) and draws.uneven:
            notes.append(
                f"The other columns predict more of {listing([names[k] for k in draws.uneven], 3)} "
                "than Conditional has fitted, so a useless column may look significant. Give "
                "Conditional a model that suits the dependence."
            )
        return notes
