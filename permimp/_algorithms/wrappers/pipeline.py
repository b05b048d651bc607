"""Pipelines and selectors: transform X once, and shuffle each group's output columns together."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from permimp._algorithms.base import Algorithm, OutputRequest, Unknown
from permimp._algorithms.block import Block
from permimp._models.composites import cut_forwarder, is_forwarder
from permimp._models.model import Model
from permimp._models.pipelines import PipelineCut, checked_cut
from permimp._models.wrappers import is_pipeline
from permimp._utils.arrays import Array
from permimp._utils.errors import Declined

Choose = Callable[[OutputRequest], Algorithm]


def pipeline(request: OutputRequest, choose: Choose) -> Algorithm:
    """``choose`` picks the algorithm for the steps that are left."""
    if not is_pipeline(request.model.core):
        raise Unknown("the model is not a Pipeline")
    request.check_outputs_suffice()
    cut = checked_cut(request.model.core, request.table)
    if not cut.steps and is_pipeline(cut.rest):
        raise Declined(f"its first step, {type(cut.rest[0]).__name__}, may mix columns")
    return Piped(request, cut, choose, "pipeline+{}")


def selector(request: OutputRequest, choose: Choose) -> Algorithm:
    """For a selector that predicts with a model of its own."""
    if not is_forwarder(request.model.core):
        raise Unknown("the model is not a wrapper that permimp can look inside")
    request.check_outputs_suffice()
    cut = cut_forwarder(request.model.core, request.table)
    return Piped(request, cut, choose, "composite({})")


class Piped(Algorithm):
    def __init__(self, request: OutputRequest, cut: PipelineCut, choose: Choose, name: str) -> None:
        super().__init__(request)
        inner = choose(replace(request, model=Model(cut.rest), table=cut.table))
        if inner.mismatch:
            raise Declined("its later steps are not a function of each row alone")
        self._cut, self._inner, self.name = cut, inner, name.format(inner.name)
        self.notes, self.unshuffled = inner.notes, inner.unshuffled
        self.hints = inner.hints

    def _mapped(self, groups: Sequence[Array]) -> list[Array]:
        return [self._cut.outputs_of(columns) for columns in groups]

    def blocks(self, groups: Sequence[Array], rows: Array, donors: Array) -> Iterator[Block]:
        return self._inner.blocks(self._mapped(groups), rows, donors)

    def donor_codes(self, columns: Array) -> Array:
        return self._inner.donor_codes(self._cut.outputs_of(columns))

    def pairs(
        self, groups: Sequence[Array], rows: Array, donor_codes: list[Array]
    ) -> Iterator[Block]:
        return self._inner.pairs(self._mapped(groups), rows, donor_codes)

    def exact_shapley(
        self, method: str, groups: Sequence[Array], coalitions: list[list[int]]
    ) -> Callable[..., Array] | None:
        return self._inner.exact_shapley(method, self._mapped(groups), coalitions)

    def terms(self, groups: Sequence[Array]) -> Array:
        return self._inner.terms(self._mapped(groups))
