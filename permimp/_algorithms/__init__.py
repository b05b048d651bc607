"""From donors to the model's outputs, by the fastest way that applies."""

from dataclasses import replace
from functools import partial

from permimp._algorithms.base import Algorithm, OutputRequest, Unknown
from permimp._algorithms.batched import Batched
from permimp._algorithms.brute import Brute
from permimp._algorithms.composite import Composite
from permimp._algorithms.distances.kernel import kernel
from permimp._algorithms.distances.neighbors import Neighbors
from permimp._algorithms.linear.readers import linear
from permimp._algorithms.pipeline import Choose, pipeline_algorithm, selector
from permimp._algorithms.trees import tree_algorithm
from permimp._models.composites import is_forwarder
from permimp._models.wrappers import is_pipeline
from permimp._utils.compiler_check import TooSmallToCompile
from permimp._utils.errors import Declined

__all__ = ["ALGORITHMS", "Algorithm", "OutputRequest", "calling_the_model", "choose"]

_FAMILIES: dict[str, Choose] = {
    "linear": linear,
    "trees": tree_algorithm,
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
        if name == "pipeline":
            return _attempt(partial(pipeline_algorithm, choose=_fastest, at_any_size=True), request)
        if name == "composite":
            return _attempt(partial(_composite, choose=_fastest), request)
        return _of_family(replace(request, insisted=True), name)
    except Declined as reason:
        raise ValueError(
            f'algorithm={name!r} does not apply: {reason}. Use algorithm="auto".'
        ) from reason.__cause__


def calling_the_model(request: OutputRequest, notes: list[str]) -> Algorithm:
    """Return "batched" if it applies, and else "brute"."""
    brute = Brute(request)
    chosen: Algorithm = brute
    try:
        if not request.opaque:  # as for the score of KMeans, which is ordinary and needs no note
            chosen = Batched(brute)
    except Declined as reason:
        notes.append(f'"batched" was declined: {reason}.')
    chosen.notes = notes
    return chosen


def _fastest(request: OutputRequest) -> Algorithm:
    notes: list[str] = []
    for name, build in _candidates(request, _FAMILIES, choose_for_parts=_fastest).items():
        try:
            return _attempt(build, request)
        except Unknown:
            pass
        except TooSmallToCompile:  # an ordinary small job, which needs no note
            return calling_the_model(request, notes)
        except Declined as reason:
            notes.append(f'"{name}" was declined: {reason}.')
    return calling_the_model(request, notes)


def _of_family(request: OutputRequest, name: str) -> Algorithm:
    """Use one algorithm for the model, or for all the parts of a Pipeline or wrapper."""

    def choose_for_parts(part: OutputRequest) -> Algorithm:
        try:
            return _of_family(part, name)
        except Unknown as reason:  # only the part is unknown, so this is worth telling
            raise Declined(reason) from None

    reasons = {}
    for candidate, build in _candidates(request, {name: _FAMILIES[name]}, choose_for_parts).items():
        try:
            return _attempt(build, request)
        except Declined as reason:
            # The traceback leads back to this frame, and that cycle would keep the tables alive.
            reasons[candidate] = reason.with_traceback(None)
    worth_telling = [reason for reason in reasons.values() if not isinstance(reason, Unknown)]
    raise worth_telling[0] if worth_telling else reasons[name]


def _candidates(
    request: OutputRequest, families: dict[str, Choose], choose_for_parts: Choose
) -> dict[str, Choose]:
    """List the algorithms to try in turn."""
    composite: Choose = partial(_composite, choose=choose_for_parts)
    candidates = {**families, "composite": composite}
    if is_pipeline(request.model.core):
        return {"pipeline": partial(pipeline_algorithm, choose=choose_for_parts), **candidates}
    return candidates


def _composite(request: OutputRequest, choose: Choose) -> Algorithm:
    if is_forwarder(request.model.core):
        return selector(request, choose)
    return Composite(request, choose)


def _attempt(build: Choose, request: OutputRequest) -> Algorithm:
    """Build an algorithm, and treat any error as a reason to decline it."""
    try:
        return build(request)
    except Declined:
        raise
    except Exception as error:
        # A library's layout has changed, or the model refuses X and will say so when called.
        raise Declined(f"it met {type(error).__name__}: {error}") from error
