"""The one set-up: choose an algorithm, do the work, check it, and fall back if need be."""

from collections.abc import Callable
from typing import TypeVar

from permimp._algorithms import ALGORITHMS, Algorithm, OutputRequest, calling_the_model, choose
from permimp._algorithms.checked import MODEL_LOCK
from permimp._algorithms.near_ties import with_models_ties
from permimp._engine.last_word import check_unshuffled_outputs
from permimp._utils.arrays import Outputs
from permimp._utils.checks import check_choice
from permimp._utils.errors import Declined
from permimp._utils.workers import in_background

Outcome = TypeVar("Outcome")

_WORTH_A_THREAD = 10_000  # rows


class Setup:
    """An algorithm for the caller's model. ``run`` replaces it if it fails a check.

    So read ``algorithm``, and whatever a subclass derives from it, inside the work or after it.
    """

    algorithm: Algorithm

    def __init__(self, request: OutputRequest, name: str = "auto") -> None:
        check_choice("algorithm", name, ALGORITHMS)
        self.request = request
        self._name = name
        algorithm = choose(request, name)
        # With several workers, the model predicts all rows while the work is being done.
        parallel = request.n_threads > 1 and algorithm.hints.in_threads
        self._compares_later = parallel and request.table.n_rows >= _WORTH_A_THREAD
        try:
            self._use(algorithm)
        except Declined as reason:
            self._fall_back(reason)

    def run(
        self, work: Callable[[], Outcome], check: Callable[[Outcome], None] | None = None
    ) -> Outcome:
        """Return the outcome of the work, once ``check`` no longer raises ``Declined`` on it."""
        while True:
            try:
                outcome = self._work_and_compare(work) if self._compares_later else work()
                if check is not None:
                    check(outcome)
                return outcome
            except Declined as reason:
                self._fall_back(reason)

    def _use(self, algorithm: Algorithm) -> None:
        self.algorithm = with_models_ties(algorithm)
        if algorithm.calls_the_model or self._compares_later:
            self._prepare(own=None)
        else:
            self._compare(self.request.own_outputs())

    def _compare(self, own: Outputs) -> None:
        check_unshuffled_outputs(self.algorithm, own)
        self._prepare(own)

    def _prepare(self, own: Outputs | None) -> None:
        """Derive what a subclass needs from the algorithm, and check it against ``own`` outputs."""

    def _work_and_compare(self, work: Callable[[], Outcome]) -> Outcome:
        self._compares_later = False
        with in_background(self._own_outputs_in_turn) as own:
            outcome = work()
            self._compare(own.result())
        return outcome

    def _own_outputs_in_turn(self) -> Outputs:
        with MODEL_LOCK:  # the tasks may ask the model too
            return self.request.own_outputs()

    def _fall_back(self, reason: Declined) -> None:
        """Take the next plainer way, and say why."""
        if self._name != "auto":
            raise ValueError(
                f'algorithm={self._name!r} does not apply: {reason}. Use algorithm="auto".'
            )
        self._compares_later = False
        note = f'"{self.algorithm.name}" was declined: {reason}.'
        self._use(calling_the_model(self.request, [note]))
