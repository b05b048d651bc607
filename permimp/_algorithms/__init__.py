"""From donors to the model's outputs, by the fastest way that applies."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from permimp._algorithms.base import Algorithm, OutputRequest, Unknown
from permimp._algorithms.calling.batched import Batched
from permimp._algorithms.calling.brute import Brute
from permimp._algorithms.distances.kernel import kernel
from permimp._algorithms.distances.neighbors import Neighbors
from permimp._algorithms.linear.readers import linear
from permimp._algorithms.trees import Trees
from permimp._algorithms.wrappers.composite import Composite
from permimp._algorithms.wrappers.pipeline import Choose, pipeline, selector
from permimp._models.composites import is_forwarder
from permimp._utils.errors import Declined

__all__ = ["ALGORITHMS", "Algorithm", "OutputRequest", "calling_the_model", "choose"]

_FAMILIES: dict[str, Choose] = {
    "trees": Trees,
    "linear": linear,
    "kernel": kernel,
    "neighbors": Neighbors,
}
ALGORITHMS = ("auto", "brute", "batched", *_FAMILIES, "pipeline", "composite")


def choose(request: OutputRequest, name: str = "auto") -> Algorithm:
    """Return the named algorithm, or for "auto" the first that applies."""
    if name == "auto":
        return _fastest(request)
    if name == "brute":
        return Brute(request)
    try:
        if name == "batched":
            return Batched(Brute(request))
        if name in _FAMILIES:
            return _of_family(replace(request, insisted=True), name)
        return _attempt(_candidates(_FAMILIES, _fastest)[name], request)
    except Declined as reason:
        raise ValueError(
            f'algorithm={name!r} does not apply: {reason}. Use algorithm="auto".'
        ) from reason.__cause__


def _candidates(families: dict[str, Choose], inside: Choose) -> dict[str, Choose]:
    """List the algorithms to try in turn. ``inside`` chooses for the parts of a model."""

    def composite(request: OutputRequest) -> Algorithm:
        build = selector if is_forwarder(request.model.core) else Composite
        return build(request, inside)

    return {"pipeline": partial(pipeline, choose=inside), **families, "composite": composite}


def _attempt(build: Callable[[OutputRequest], Algorithm], request: OutputRequest) -> Algorithm:
    try:
        return build(request)
    except Declined:
        raise
    except Exception as error:
        # A library's layout has changed, or the model refuses X and will say so when called.
        raise Declined(f"it met {type(error).__name__}: {error}") from error


def _of_family(request: OutputRequest, name: str) -> Algorithm:
    """Use one algorithm for the model, or for all the parts of a Pipeline or wrapper."""

    def inside(part: OutputRequest) -> Algorithm:
        try:
            return _of_family(part, name)
        except Unknown as reason:
            raise Declined(reason) from None

    reasons = {}
    for key, build in _candidates({name: _FAMILIES[name]}, inside).items():
        try:
            return _attempt(build, request)
        except Declined as reason:
            reasons[key] = reason
    raise next((r for r in reasons.values() if not isinstance(r, Unknown)), reasons[name])


def _fastest(request: OutputRequest) -> Algorithm:
    notes = []
    for name, build in _candidates(_FAMILIES, _fastest).items():
        try:
            return _attempt(build, request)
        except Unknown:
            pass
        except Declined as reason:
            notes.append(f'"{name}" was declined: {reason}.')
    if not notes and not request.opaque:
        notes.append(f"No faster algorithm knows this {type(request.model.core).__name__}.")
    return calling_the_model(request, notes)


def calling_the_model(request: OutputRequest, notes: list[str]) -> Algorithm:
    """Return "batched" if it applies, and else "brute"."""
    brute = Brute(request)
    chosen: Algorithm = brute
    try:
        chosen = Batched(brute)
    except Declined as reason:
        notes.append(f'"batched" was declined: {reason}.')
    chosen.notes = notes
    return chosen
