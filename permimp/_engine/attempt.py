"""One attempt after another: do the work in the fastest way that passes its checks.

An algorithm checks itself against the model that it found inside the wrappers. That cannot show
a mistake in how the model was found. So the checks here use the object that the caller passed.
Each raises ``Declined`` on a difference beyond rounding.
"""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import TypeVar

import numpy as np

from permimp._algorithms import ALGORITHMS, Algorithm, OutputRequest, calling_the_model, choose
from permimp._algorithms.base import MODEL_LOCK, assemble
from permimp._algorithms.checked import compare_outputs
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
    with ExitStack() as background:
        # Reading the model is work for one thread, so another can predict meanwhile.
        early = None
        may_be_read = name not in ("brute", "batched")
        if may_be_read and _is_worth_a_thread(request) and request.shares_model:
            early = background.enter_context(in_background(partial(_predict, request)))
        algorithm = with_models_ties(choose(request, name))

        if not algorithm.calls_the_model:
            try:
                outcome, own = _work_and_check(request, algorithm, work, early)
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
    return _is_worth_a_thread(algorithm.request) and not algorithm.calls_the_model


def _is_worth_a_thread(request: OutputRequest) -> bool:
    return request.n_threads > 1 and request.table.n_rows >= _WORTH_A_THREAD


def _work_and_check(
    request: OutputRequest,
    algorithm: Algorithm,
    work: Callable[[Algorithm], Outcome],
    early: Future[Outputs] | None,
) -> tuple[Outcome, Outputs]:
    """Return the outcome, and the model's own outputs, which have been compared with ours.

    With several workers, the model predicts while the work is being done. Else it goes first.
    """
    if not checks_in_background(algorithm):
        own = _compared(algorithm, _predict(request))
        return work(algorithm), own
    with nullcontext(early) if early else in_background(partial(_predict, request)) as predicted:
        return work(algorithm), _compared(algorithm, predicted.result())


def _predict(request: OutputRequest) -> Outputs:
    with MODEL_LOCK:  # the tasks may ask the model too
        return request.own_outputs()


def _compared(algorithm: Algorithm, own: Outputs) -> Outputs:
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
