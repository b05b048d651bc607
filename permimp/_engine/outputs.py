"""What the methods share that describe the model's outputs, and need no y."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from permimp._algorithms import Algorithm, OutputRequest
from permimp._data import Table
from permimp._engine.attempt import attempt
from permimp._engine.loop import run_job
from permimp._engine.planning import Job
from permimp._engine.reporting import NOISE
from permimp._models.model import Model
from permimp._models.responses import Response
from permimp._scoring.tallies.base import Tally, TallySpec
from permimp._scoring.tallies.outputs import Watched
from permimp._utils.arrays import Array
from permimp._utils.checks import figure
from permimp._utils.errors import warn
from permimp._utils.workers import Workers
from permimp.samplers._draws import Draws, EveryDonor, Listed

Task = TypeVar("Task")
Outcome = TypeVar("Outcome")

_MOST_PREDICTIONS = 10**9


def observe(
    model: Model,
    table: Table,
    method: str,
    work: Callable[["Observation"], Outcome],
    *,
    n_predictions: float,
    algorithm: str,
) -> tuple["Observation", Outcome]:
    """Do some work with the outputs of one method, in the fastest way that passes the checks.

    The work ends with its own check, such as ``check_shuffled_outputs``. If that fails, it is
    called again with a plainer way, so it must leave nothing behind.
    """

    def work_with(chosen: Algorithm) -> tuple[Observation, Outcome]:
        observation = Observation(chosen, method)
        return observation, work(observation)

    request = OutputRequest(model, table, [method], n_predictions=n_predictions)
    return attempt(request, algorithm, work_with)


class Observation:
    """An algorithm for one method of the model. ``outputs`` are its rows × outputs, as floats."""

    def __init__(self, algorithm: Algorithm, method: str) -> None:
        if algorithm.mismatch == "mixing":
            raise ValueError(
                "This model's output for a row depends on the other rows, so it cannot be "
                "explained row by row. Use permutation_importance."
            )
        self.algorithm = algorithm
        self.method = method
        outputs = algorithm.unshuffled[method]
        self.response = Response.of(algorithm.request.model, method, outputs)
        self.outputs = outputs.reshape(len(outputs), -1).astype(float, copy=False)

    def tally(
        self,
        tally: type[Tally],
        groups: Sequence[Array],
        draws: Draws,
        workers: Workers,
        *,
        rows: Array | None = None,
        weights: Array | None = None,
        points: list[Array] | None = None,
    ) -> Any:
        """Run one job, and return its tally's outcome. ``Watched`` explains the last two."""
        unshuffled = self.algorithm.unshuffled[self.method]
        if rows is not None:
            unshuffled = unshuffled[rows]
        job = Job(
            algorithm=self.algorithm,
            tallies=[TallySpec(tally, Watched(self.method, unshuffled, weights, points))],
            groups=groups,
            draws=draws,
            rows=rows,
            sums_per_row=unshuffled[0].size if isinstance(draws, EveryDonor) else 1,
            cure="Give grid_resolution a count, or pass a sample of the rows.",
        )
        return run_job(job, workers)[0]

    def warn_of_doubts(self, values: Array) -> None:
        """Warn if the model is random, or if some of the ``values`` found are not finite."""
        if self.algorithm.mismatch == "noise":
            warn(NOISE)
        if not np.isfinite(values).all():
            warn("The model gave outputs that are not finite, so some values are not either.")


def for_every_row(donors: Array, n_rows: int) -> Draws:
    """Return draws in whose repeat k every row takes from ``donors[k]``."""
    column = donors.astype(np.int32)[:, None]
    return Listed(np.broadcast_to(column, (1, len(donors), n_rows)))


class GridDraws(Draws):
    """In repeat k of a group, every row takes from ``donors[group, k]``."""

    shared = False

    def __init__(self, donors: Array, n_rows: int) -> None:
        self.donors = donors
        self.n_rows = n_rows
        self.n_repeats = donors.shape[1]

    def stream(self, group: int) -> Iterator[Array]:
        return (np.full(self.n_rows, donor) for donor in self.donors[group])


def under_one_bar(
    tasks: Iterable[Task], n_tasks: int, workers: Workers
) -> Iterator[tuple[Task, Workers]]:
    """Yield each task with the workers for its job. A lone task's job shows the progress itself."""
    if n_tasks <= 1:
        return ((task, workers) for task in tasks)
    return ((task, workers.quiet) for task in workers.track(tasks, n_tasks))


def check_predictions(count: int, cure: str) -> None:
    if count > _MOST_PREDICTIONS:
        raise ValueError(
            f"This would take {figure(count)} predictions, and the limit is "
            f"{_MOST_PREDICTIONS:,}. {cure}"
        )
