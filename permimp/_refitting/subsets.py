"""Fitting a model on some of the columns. The others are removed, or else held constant."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from permimp._data import Dataset, Groups, Table, as_table
from permimp._data.constants import hold_constant, typical_row
from permimp._models.columns import may_name_columns
from permimp._refitting.fitting import Trainer
from permimp._utils.arrays import Array


@dataclass(frozen=True)
class Subset:
    """The columns that a model gets. ``constants`` is one row like X, with values for the rest."""

    kept: Array  # in ascending order
    constants: Any = None

    def of(self, table: Table) -> Any:
        """Return the model's input."""
        if not len(self.kept) and self.constants is None:
            return np.empty((table.n_rows, 0))
        if self.constants is None:
            return table.select(self.kept)
        dropped = np.setdiff1d(np.arange(table.n_columns), self.kept)
        return hold_constant(table, dropped, as_table(self.constants))

    def take(self, data: Dataset, rows: Array) -> Dataset:
        """Return some rows of the data, as the model gets them."""
        table = as_table(self.of(data.table.take(rows)))
        names = [data.names[j] for j in self.kept] if self.constants is None else data.names
        return replace(data.take(rows, table=table), names=names)

    def place(self, groups: Groups) -> Groups:
        """Find groups of the kept columns in the model's input."""
        if self.constants is not None:
            return groups
        return {name: self.kept.searchsorted(columns) for name, columns in groups.items()}


def fit_subset(trainer: Trainer, kept: Array, rows: Array) -> tuple[Any, Subset]:
    """Fit a clone on some rows, where only the columns ``kept`` tell it anything."""
    table = trainer.data.table
    if len(kept) == table.n_columns:
        return trainer.fit(rows), Subset(kept)
    part = table.take(rows)
    if len(kept) and table.is_matrix and not _may_name_columns(trainer):
        with suppress(ValueError):  # a parameter counts the columns, as that of PCA may
            return trainer.fit(rows, part.select(kept)), Subset(kept)
    dropped = np.setdiff1d(np.arange(table.n_columns), kept)
    subset = Subset(kept, typical_row(table, dropped, rows).native)
    return trainer.fit(rows, subset.of(part)), subset


def _may_name_columns(trainer: Trainer) -> bool:
    """A parameter of ``fit`` may as well, such as a booster's ``eval_set``."""
    plain = all(name.endswith(("sample_weight", "groups")) for name in trainer.params)
    return not plain or may_name_columns(trainer.estimator)
