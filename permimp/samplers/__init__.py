"""Samplers choose each row's donor: the row whose values it gets in a shuffle.

Pass one of these as ``sampler``.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from permimp._data import Dataset, Encoding, check_length, find_named_column, label_codes
from permimp._data.dataset import as_labels
from permimp._utils.arrays import Array
from permimp._utils.checks import check_count
from permimp._utils.errors import listing
from permimp._utils.seeds import draw_seed
from permimp._utils.workers import Workers
from permimp.samplers._conditional import similar_rows
from permimp.samplers._draws import BlockDraws, Draws, Shuffles, TooFewRows, WithinCellDraws

__all__ = ["Blocks", "Conditional", "Shuffle", "Within"]

_MOST_NAMES = 3  # in a note


class _Sampler(ABC):
    @abstractmethod
    def _draw(
        self, data: Dataset, groups: Sequence[Array], n_repeats: int, rng: Any, workers: Workers
    ) -> Draws:
        """Draw all the donors. Those of a group must not depend on which others are listed."""

    def _check(self, data: Dataset) -> None:  # noqa: B027
        """Refuse data that this sampler cannot serve."""

    def _notes(self, draws: Draws, names: Sequence[str]) -> list[str]:
        n_alone = 0
        if isinstance(draws, WithinCellDraws):
            n_alone = max(int((np.bincount(cells) == 1).sum()) for cells in draws.cells)
        elif isinstance(draws, BlockDraws):
            n_alone = int((draws.n_others == 0).sum())
        if not n_alone:
            return []
        rows_have = "1 row has" if n_alone == 1 else f"{n_alone} rows have"
        return [f"{rows_have} no other row to swap with, and so kept the same values."]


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

    This asks a different question than a plain shuffle does: what a column adds within a label.
    A column that is constant within each label, such as a patient's sex, gets an importance of 0.
    Each label counts as one observation in the standard error.

    If you want the usual importances, with errors that allow for rows that belong together, pass
    the labels as ``groups=`` instead. That changes no donor.

    Parameters
    ----------
    labels : array-like, str or function
        One label for each row of X, the name of the column of X that holds them, or a function
        from X to them. A function gets the rows that are measured. With folds, it is called on
        each held-out part.
    """

    labels: Any

    def _labels(self, data: Dataset) -> Array:
        if callable(self.labels):
            labels = self.labels(data.table.rows())
            check_length("what the function of Within(labels) returns", labels, data.table.n_rows)
            return label_codes(as_labels(labels))
        if np.isscalar(self.labels):
            column = find_named_column(self.labels, data, "Within(labels)")
            return data.table.codes(np.array([column]))
        check_length("Within(labels)", self.labels, data.n_given)
        return label_codes(as_labels(self.labels)[data.positions])

    def _check(self, data: Dataset) -> None:
        self._labels(data)

    def _draw(
        self, data: Dataset, groups: Sequence[Array], n_repeats: int, rng: Any, workers: Workers
    ) -> Draws:
        return WithinCellDraws(self._labels(data)[None], n_repeats, draw_seed(rng))


@dataclass(frozen=True)
class Blocks(_Sampler):
    """Whole blocks of consecutive rows swap places, which keeps the runs of a time series.

    Each block is also rotated at random, so that a periodic column changes too. A block counts as
    one observation in the standard error.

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
    from the other columns, and rows with the nearest predictions form a cell. A cell counts as
    one observation in the standard error, which also allows for how unlike the rows of a cell
    are. Where the prediction misses a clear dependence, the group's interval and p-value are NaN.

    Parameters
    ----------
    model : estimator, optional
        Predicts a group from the other columns, in 5 folds. It gets those columns standardised and
        one-hot encoded. The default is least squares on the columns, and on those of their
        products and hinges that improve the fit.
    cell_size : int, default=5
        The rows in a cell.
    """

    model: Any = None
    cell_size: int = 5

    def __post_init__(self) -> None:
        check_count("cell_size", self.cell_size, least=2)
        if self.model is not None and not hasattr(self.model, "fit"):
            raise TypeError(f"Conditional(model) must be an estimator or None; got {self.model!r}.")

    def _draw(
        self, data: Dataset, groups: Sequence[Array], n_repeats: int, rng: Any, workers: Workers
    ) -> Draws:
        find_cells = partial(
            similar_rows,
            encoding=Encoding(data.table),
            model=self.model,
            cell_size=self.cell_size,
            seed=draw_seed(rng),
        )
        cells, mismatches = zip(*workers.map(find_cells, groups), strict=True)
        return WithinCellDraws(np.array(cells), n_repeats, draw_seed(rng), np.array(mismatches))

    def _notes(self, draws: Draws, names: Sequence[str]) -> list[str]:
        missed = [names[group] for group in draws.unmatched]
        if not missed:
            return []
        return [
            f"The other columns predict more of {listing(missed, _MOST_NAMES)} than Conditional "
            "has fitted, so even a useless column would look significant. Those intervals and "
            "p-values are NaN. Give Conditional a model that suits the dependence."
        ]
