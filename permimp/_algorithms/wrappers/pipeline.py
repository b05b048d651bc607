"""Pipelines and selectors: transform X once, and shuffle each group's output columns together."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from typing import Self

import numpy as np

from permimp._algorithms.base import Algorithm, OutputRequest
from permimp._algorithms.block import Block
from permimp._data import Table, as_table
from permimp._data.comparing import same_values
from permimp._models.model import Model
from permimp._models.pipelines import CONSTANT, PipelineCut
from permimp._utils.arrays import Array
from permimp._utils.errors import Declined

Choose = Callable[[OutputRequest], Algorithm]


def donor_bytes(algorithm: Algorithm) -> float:
    """Return what one extra donor takes, in all the forms that wrappers give it on its way in."""
    return getattr(algorithm, "donor_bytes", algorithm.request.table.row_bytes)


class Piped(Algorithm):
    """Hands the transformed X to the algorithm that ``choose`` picks for the rest of the model."""

    def __init__(self, request: OutputRequest, cut: PipelineCut, choose: Choose) -> None:
        super().__init__(request)
        inner = choose(replace(request, model=Model(cut.rest), table=cut.table))
        if inner.mismatch:
            raise Declined("its later steps mix rows, or add noise")
        self._cut = cut
        self.inner = inner
        self.name = "pipeline+" + inner.name.removeprefix("pipeline+")
        self.notes = inner.notes
        self.unshuffled = inner.unshuffled
        self.hints = inner.hints

    @property
    def donor_bytes(self) -> float:
        return self.request.table.row_bytes + donor_bytes(self.inner)

    def _mapped(self, groups: Sequence[Array]) -> list[Array]:
        return [self._cut.outputs_of(columns) for columns in groups]

    def blocks(self, groups: Sequence[Array], rows: Array, donors: Array) -> Iterator[Block]:
        return self.inner.blocks(self._mapped(groups), rows, donors)

    def with_extra_donors(self, extra: Table) -> Self:
        transformed = as_table(self._cut.transform(extra.rows()))
        self._check_constants(transformed)
        extended = copy(self)
        extended.inner = self.inner.with_extra_donors(transformed)
        return extended

    def _check_constants(self, transformed: Table) -> None:
        """An output that is constant in X has no known source, so new rows must not change it."""
        constants = np.flatnonzero(self._cut.sources == CONSTANT)
        if not len(constants):
            return
        first_row = as_table(self._cut.table.head(1).select(constants))
        expected = first_row.take(np.zeros(transformed.n_rows, dtype=int))
        if not same_values(expected, as_table(transformed.select(constants))):
            raise Declined("the extra donors change an output whose source is not known")

    def donor_codes(self, columns: Array) -> Array:
        return self.inner.donor_codes(self._cut.outputs_of(columns))

    def pairs(
        self, groups: Sequence[Array], rows: Array, donor_codes: list[Array]
    ) -> Iterator[Block]:
        return self.inner.pairs(self._mapped(groups), rows, donor_codes)

    def exact_shapley(
        self, method: str, groups: Sequence[Array], coalitions: list[list[int]]
    ) -> Callable[..., Array] | None:
        return self.inner.exact_shapley(method, self._mapped(groups), coalitions)

    def terms(self, groups: Sequence[Array]) -> Array:
        return self.inner.terms(self._mapped(groups))
