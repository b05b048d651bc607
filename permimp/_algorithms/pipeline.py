"""Pipelines: transform X once, and shuffle each group's output columns together."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from permimp._algorithms.base import Algorithm, Subject, Unknown, agree, probe
from permimp._algorithms.steps import Split, flatten, split_pipeline
from permimp._block import Block
from permimp._common import Array, Declined
from permimp._data import Move, Table, as_table
from permimp._model import Model, is_pipeline


class Piped(Algorithm):
    """``choose`` picks the algorithm for the steps that are left."""

    def __init__(self, subject: Subject, choose: Callable[[Subject], Algorithm]) -> None:
        super().__init__(subject)
        if not is_pipeline(subject.model.core):
            raise Unknown("the model is not a Pipeline")
        if subject.opaque:
            raise Declined("the scorer needs the model itself and all the rows")
        self._split = checked_split(subject.model.core, subject.table)
        if not self._split.steps and is_pipeline(self._split.rest):
            raise Declined(f"its first step, {_title(self._split.rest[0])}, may mix columns")
        inner = choose(replace(subject, model=Model(self._split.rest), table=self._split.table))
        if inner.flaw:
            raise Declined("its later steps are not a function of each row alone")
        self._inner, self.name = inner, f"pipeline+{inner.name}"
        self.notes, self.unshuffled = inner.notes, inner.unshuffled
        self.by_rows, self.in_threads = inner.by_rows, inner.in_threads
        self.cheap_pairs, self.additive = inner.cheap_pairs, inner.additive
        self.grain, self.compiled = inner.grain, inner.compiled

    def _mapped(self, groups: Sequence[Array]) -> list[Array]:
        return [self._split.outputs_of(columns) for columns in groups]

    def blocks(self, groups: Sequence[Array], rows: Array, donors: Array) -> Iterator[Block]:
        return self._inner.blocks(self._mapped(groups), rows, donors)

    def kinds(self, columns: Array) -> Array:
        return self._inner.kinds(self._split.outputs_of(columns))

    def pairs(self, groups: Sequence[Array], rows: Array, kinds: list[Array]) -> Iterator[Block]:
        return self._inner.pairs(self._mapped(groups), rows, kinds)

    def terms(self, groups: Sequence[Array]) -> Array:
        return self._inner.terms(self._mapped(groups))


def checked_split(model: Any, table: Table) -> Split:
    """Split a model, and check that shuffling before and after its first steps is the same."""
    if len(flatten(model)) == 1:
        return split_pipeline(model, table)
    # The shuffled rows ride along below X, since a second call has a cost for every column.
    (groups, rows, donors), everyone = probe(table), np.arange(table.n_rows)
    moves = [Move(columns, rows, donors) for columns in groups]
    both = table.mix([Move(groups[0], everyone, everyone), *moves])
    split = split_pipeline(model, as_table(both))
    if not split.steps:
        return replace(split, table=table)
    found = [split.table.take(np.arange(table.n_rows, split.table.n_rows))]
    if split.strangers:  # what they give for a row must not depend on its company
        with warnings.catch_warnings(action="ignore"):
            found.append(as_table(split.transform(table.mix(moves))))
    expected = as_table(split.table.mix([Move(split.outputs_of(g), rows, donors) for g in groups]))
    if not all(_same_tables(outputs, expected) for outputs in found):
        raise Declined("one of its steps mixes rows or columns, or adds noise")
    return replace(split, table=split.table.head(table.n_rows))


def _same_tables(ours: Table, theirs: Table) -> bool:
    if (ours.n_rows, ours.n_columns) != (theirs.n_rows, theirs.n_columns):
        return False
    if ours.is_sparse:
        gap = abs(ours.numeric() - theirs.numeric())
        return not (gap.data > 1e-10 * np.nanmax(np.abs(theirs.numeric().data), initial=0)).any()
    for j in range(ours.n_columns):
        present = ~theirs.is_missing(j)
        if (ours.is_missing(j) == present).any():
            return False
        if not agree(ours.column(j)[present], theirs.column(j)[present], 1e-10):
            return False
    return True


def _title(step: Any) -> str:
    return type(step).__name__
