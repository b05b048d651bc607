"""The set-up of the methods that describe the model's outputs, and need no y."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from permimp._algorithms import OutputRequest
from permimp._data import Table
from permimp._engine.job import Job
from permimp._engine.loop import run_job
from permimp._engine.reporting import NOISE
from permimp._engine.setup import Setup
from permimp._models.model import Model
from permimp._models.responses import Response
from permimp._scoring.tallies.base import Tally, TallySpec
from permimp._scoring.tallies.outputs import Watched
from permimp._utils.arrays import Array, Outputs
from permimp._utils.checks import figure
from permimp._utils.errors import warn
from permimp._utils.workers import Workers
from permimp.samplers._draws import Draws, EveryDonor, Listed

Task = TypeVar("Task")

_MOST_PREDICTIONS = 10**9


class OutputSetup(Setup):
    """An algorithm for one method of the model. ``outputs`` are its rows × outputs, as floats."""

    response: Response
    outputs: Array

    def __init__(
        self, model: Model, table: Table, method: str, *, n_predictions: float, algorithm: str
    ) -> None:
        self.method = method
        request = OutputRequest(model, table, [method], n_predictions=n_predictions)
        super().__init__(request, algorithm)

    def _prepare(self, own: Outputs | None) -> None:
        if self.algorithm.mismatch == "mixing":
            raise ValueError(
                "This model's output for a row depends on the other rows, so it cannot be "
                "explained row by row. Use permutation_importance."
            )
        outputs = self.algorithm.unshuffled[self.method]
        self.response = Response.of(self.request.model, self.method, outputs)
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
