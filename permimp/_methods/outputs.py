"""What the methods share that describe the model's outputs, and need no y."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import numpy as np

from permimp._algorithms import Algorithm, OutputRequest
from permimp._data import Table
from permimp._engine.attempt import attempt
from permimp._engine.loop import run_job
from permimp._engine.planning import Job
from permimp._engine.reporting import NOISE
from permimp._models.model import Function, Model
from permimp._models.wrappers import final_estimator, prediction_kind, tags_of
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

RESPONSE_METHODS = ("auto", "predict_proba", "decision_function", "predict")
RAW_SCORE_FIRST = ("margin", "decision_function", "predict_proba", "predict")

_TITLES = {
    "predict_proba": "probability",
    "decision_function": "raw score",
    "margin": "raw score",
}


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


def find_method(model: Model, response_method: str, preferred: tuple[str, ...]) -> str:
    """Return the model's method for a response. For "auto", the first preferred that it has."""
    responses = preferred if response_method == "auto" else (response_method,)
    for response in responses:
        if method := model.method_for(response):
            return method
    kind = "function" if isinstance(model, Function) else type(model.core).__name__
    wanted = " or ".join(response for response in responses if response != "margin")
    raise ValueError(
        f"response_method={response_method!r} needs {wanted}, which this {kind} does not have. "
        "Choose another."
    )


def log_link(model: Model) -> Callable[[Array], Array] | None:
    """Return the log that turns ``predict`` back into the model's raw score, if there is one.

    scikit-learn's regressors have no method that gives that score.
    """
    if isinstance(model, Function):
        return None
    last = final_estimator(model.core)
    match prediction_kind(last):
        case "sklearn.PoissonRegressor" | "sklearn.GammaRegressor":
            return np.log
        case "sklearn.TweedieRegressor":
            is_log = last.link == "log" or (last.link == "auto" and last.power > 0)
            return np.log if is_log else None
        case "sklearn.HistGradientBoostingRegressor" | "sklearn.MLPRegressor":
            return np.log if getattr(last, "loss", None) in ("poisson", "gamma") else None
        case "sklearn.TransformedTargetRegressor":
            return last.func if last.func in (np.log, np.log1p) else None
    return None


@dataclass(frozen=True)
class Response:
    """The outputs of one method that count. Of a target's two classes, only the second does."""

    title: str  # such as "probability"
    columns: slice | list[int]  # of the method's outputs
    names: list[str]  # of those columns; a lone output has a name only if it is a class

    @classmethod
    def of(cls, model: Model, method: str, outputs: Array) -> Self:
        if outputs.dtype.kind not in "fiub":
            raise ValueError(
                f"Only numbers can be averaged, but {method} gives labels such as "
                f"{outputs.flat[0]!r}. Choose a response_method that gives numbers."
            )
        outputs = outputs.reshape(len(outputs), -1)
        width = outputs.shape[1]
        if method == "predict_proba" and _has_classes_by_target(model, width):
            return cls("probability", *_columns_by_target(model.classes))

        title = _TITLES.get(method, "prediction")
        columns = slice(None)
        if _are_class_probabilities(model, method, outputs):
            title = "probability"
            if width == 2:
                columns = slice(1, 2)
                width = 1
        return cls(title, columns, _names(model, method, width))

    def pick(self, values: Array) -> Array:
        """Keep the outputs that count, on the last axis, and drop that axis if one is left."""
        values = values[..., self.columns]
        return values[..., 0] if values.shape[-1] == 1 else values


def _are_class_probabilities(model: Model, method: str, outputs: Array) -> bool:
    """Tell whether the columns are the classes of one target. Labels or targets are not.

    A function does not say, so there it is enough that each row sums to 1.
    """
    tags = tags_of(model.core)
    is_typed = tags is not None and tags.estimator_type is not None
    if is_typed and method != "predict_proba":
        return False
    has_labels = getattr(final_estimator(model.core), "multilabel_", False)
    if has_labels or isinstance(model.classes, list):
        return False
    if outputs.shape[1] == 1 or (outputs < 0).any():
        return False
    sums = outputs.sum(axis=1)
    return np.allclose(sums[~np.isnan(sums)], 1)


def _has_classes_by_target(model: Model, width: int) -> bool:
    """Tell whether the outputs are the probabilities of several targets, side by side."""
    return isinstance(model.classes, list) and sum(map(len, model.classes)) == width


def _columns_by_target(classes: list[Any]) -> tuple[list[int], list[str]]:
    """Return the columns that count, and their names."""
    columns = []
    names = []
    start = 0
    for target, labels in enumerate(classes):
        for position in [1] if len(labels) == 2 else range(len(labels)):
            columns.append(start + position)
            names.append(f"target {target}, class {labels[position]}")
        start += len(labels)
    return columns, names


def _names(model: Model, method: str, width: int) -> list[str]:
    if isinstance(model.classes, np.ndarray) and method != "predict":
        if len(model.classes) == width:
            return [f"class {label}" for label in model.classes]
        if len(model.classes) == 2 and width == 1:
            return [f"class {model.classes[1]}"]
    return [""] if width == 1 else [f"output {k}" for k in range(width)]
