"""One attempt after another: do the work in the fastest way that passes its checks.

An algorithm checks itself against the model that it found inside the wrappers. That cannot show
a mistake in how the model was found. So the checks here use the object that the caller passed.
Each raises ``Declined`` on a difference beyond rounding.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

import numpy as np

from permimp._algorithms import ALGORITHMS, Algorithm, OutputRequest, calling_the_model, choose
from permimp._algorithms.base import assemble
from permimp._algorithms.checked import MODEL_LOCK, compare_outputs
from permimp._algorithms.near_ties import with_models_ties
from permimp._data import Move
from permimp._utils.arrays import Array, Outputs
from permimp._utils.checks import check_choice
from permimp._utils.errors import Declined
from permimp._utils.workers import in_background

Outcome = TypeVar("Outcome")

_WORTH_A_THREAD = 10_000  # rows


def attempt(
    request: OutputRequest,
    name: str,
    work: Callable[[Algorithm], Outcome],
    verify: Callable[[Outcome, Outputs], None] = lambda outcome, own: None,
) -> Outcome:
    """Return the outcome of the work, from the first algorithm that passes the checks.

    ``verify`` gets the outcome and the model's own outputs. Since the work may be done twice, it
    must leave nothing behind.
    """
    check_choice("algorithm", name, ALGORITHMS)
    algorithm = with_models_ties(choose(request, name))

    if not algorithm.calls_the_model:
        try:
            with _checked_outputs(request, algorithm) as own_outputs:
                outcome = work(algorithm)
                own = own_outputs()
            verify(outcome, own)
            return outcome
        except Declined as reason:
            if name != "auto":
                raise ValueError(
                    f'algorithm={name!r} does not apply: {reason}. Use algorithm="auto".'
                ) from None
            note = f'"{algorithm.name}" was declined: {reason}.'
        algorithm = with_models_ties(calling_the_model(request, [note]))

    outcome = work(algorithm)
    verify(outcome, dict(algorithm.unshuffled))
    return outcome


def checks_in_background(algorithm: Algorithm) -> bool:
    """Tell whether the model should predict for the checks while the workers do the job."""
    request = algorithm.request
    in_parallel = request.n_threads > 1 and not algorithm.calls_the_model
    return in_parallel and request.table.n_rows >= _WORTH_A_THREAD


@contextmanager
def _checked_outputs(
    request: OutputRequest, algorithm: Algorithm
) -> Iterator[Callable[[], Outputs]]:
    """Yield a function that returns the model's own outputs, which have been compared with ours.

    With several workers, the model predicts while the work is being done. Else it goes first.
    """
    if checks_in_background(algorithm):
        with in_background(partial(_check_unshuffled_outputs, request, algorithm)) as own:
            yield own.result
    else:
        outputs = _check_unshuffled_outputs(request, algorithm)
        yield lambda: outputs


def _check_unshuffled_outputs(request: OutputRequest, algorithm: Algorithm) -> Outputs:
    with MODEL_LOCK:  # the tasks may ask the model too
        own = request.own_outputs()
    for method, theirs in own.items():
        compare_outputs(method, algorithm.unshuffled[method], theirs, algorithm.hints.is_float32)
    return own


def check_shuffled_outputs(algorithm: Algorithm, columns: Array) -> None:
    """Shuffle some columns once, and compare the outputs with the model's own."""
    if algorithm.calls_the_model:
        return
    request = algorithm.request
    rows = np.arange(request.table.n_rows)
    donors = np.random.RandomState(0).permutation(rows)
    blocks = algorithm.blocks([columns], rows, donors[None, None])
    ours = assemble(blocks, (1, 1, len(rows)), algorithm.unshuffled)
    for method, theirs in request.predict([Move(columns, rows, donors)]).items():
        compare_outputs(method, ours[method][0, 0], theirs, algorithm.hints.is_float32)
