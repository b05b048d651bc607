"""For the methods that need no y: which outputs of the model count, and jobs that follow them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
from scipy.special import logit

from permimp._algorithms import Algorithm, OutputRequest
from permimp._data import Table, factorize
from permimp._engine.attempt import attempt
from permimp._engine.loop import run_job
from permimp._engine.planning import Job
from permimp._engine.reporting import NOISE, notes_of
from permimp._models.model import RAW_SCORE, Function, Model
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
RAW_SCORE_FIRST = (RAW_SCORE, "decision_function", "predict_proba", "predict")

_GIVE_LABELS = ("classifier", "clusterer", "outlier_detector")
_MOST_GUESSED_CLASSES = 100
_TAKEN_AS_LABELS = (
    "The model gives a few different integers, which were taken as class labels. If they are "
    "amounts, let it return floats."
)

# Their probabilities are shares of votes, which have passed through no link.
_VOTERS = {
    "sklearn.BaggingClassifier",
    "sklearn.DecisionTreeClassifier",
    "sklearn.ExtraTreeClassifier",
    "sklearn.ExtraTreesClassifier",
    "sklearn.KNeighborsClassifier",
    "sklearn.RadiusNeighborsClassifier",
    "sklearn.RandomForestClassifier",
}
_LEAST_SHARE = 1e-5  # of the votes, other than 0

_TITLES = {
    "predict_proba": "probability",
    "decision_function": "raw score",
    RAW_SCORE: "raw score",
}


def find_method(model: Model, response_method: str, preferred: tuple[str, ...]) -> str:
    """Return the model's method for a response. For "auto", the first preferred that it has."""
    responses = preferred if response_method == "auto" else (response_method,)
    for response in responses:
        if method := model.method_for(response):
            return method
    kind = "function" if isinstance(model, Function) else type(model.core).__name__
    wanted = " or ".join(response for response in responses if response != RAW_SCORE)
    raise ValueError(
        f"response_method={response_method!r} needs {wanted}, which this {kind} does not have. "
        "Choose another."
    )


def with_numbers(model: Model, method: str, table: Table) -> tuple[Model, str]:
    """Return a model and a method whose outputs can be averaged: labels become indicators."""
    tags = tags_of(model.core)
    kind = tags and tags.estimator_type
    if method not in ("predict", "__call__") or kind == "regressor":
        return model, method
    outputs = OutputRequest(model, table, [method]).own_outputs()[method]
    outputs = outputs.reshape(len(outputs), -1)
    is_guess = model.classes is None and kind not in _GIVE_LABELS and outputs.dtype.kind in "iu"
    if is_guess and len(np.unique(outputs)) > min(_MOST_GUESSED_CLASSES, len(outputs) / 2):
        return model, method  # amounts, such as prices, seldom come twice
    classes = _classes_by_target(model, outputs)
    if all(set(labels.tolist()) <= {0, 1} for labels in classes):  # these are indicators already
        return model, method
    return Model(_ClassIndicators(model, method, classes, is_guess)), "predict"


def _classes_by_target(model: Model, outputs: Array) -> list[Array]:
    """Return the classes of each column of outputs, or nothing if they are no labels."""
    if model.classes is None:
        are_labels = outputs.dtype.kind in "biuUSO" and not isinstance(outputs.flat[0], float)
        return [_distinct(column) for column in outputs.T] if are_labels else []
    classes = model.classes if isinstance(model.classes, list) else [model.classes]
    are_labels = len(classes) == outputs.shape[1] and all(
        set(column.tolist()) <= set(labels.tolist())
        for column, labels in zip(outputs.T, classes, strict=True)
    )
    return classes if are_labels else []


def _distinct(labels: Array) -> Array:
    """Return the labels in the order of a classifier's classes, or as text if they have none."""
    try:
        return np.unique(labels)
    except TypeError:
        distinct = labels[np.unique(factorize(labels), return_index=True)[1]]
        return distinct[np.argsort(distinct.astype(str))]


class _ClassIndicators:
    """A model that gives labels, as one that gives 0 or 1 for each class that counts."""

    def __init__(self, model: Model, method: str, classes: list[Array], is_guess: bool) -> None:
        self.model = model
        self.method = method
        self.classes = classes  # of each target
        self.is_guess = is_guess
        self.columns, self.names = _columns_by_target(classes)

    def predict(self, X: Any) -> Array:
        labels = self.model.call(self.method, X).reshape(-1, len(self.classes))
        indicators = [labels[:, [k]] == classes for k, classes in enumerate(self.classes)]
        return np.hstack(indicators)[:, self.columns].astype(float)


@dataclass(frozen=True)
class Response:
    """The outputs of one method that count. Of a target's two classes, only the second does."""

    title: str  # such as "probability"
    columns: slice | list[int]  # of the method's outputs
    names: list[str]  # of those columns; a lone output has a name only if it is a class

    @classmethod
    def of(cls, model: Model, method: str, outputs: Array) -> Self:
        if isinstance(model.core, _ClassIndicators):
            return cls("class indicator", slice(None), model.core.names)
        if outputs.dtype.kind not in "fiub":
            raise ValueError(
                f"Only numbers and class labels can be explained, but {method} gives values such "
                f"as {outputs.flat[0]!r}. Wrap the model in a function that gives numbers."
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
            of_target = f"target {target}, " if len(classes) > 1 else ""
            names.append(f"{of_target}class {labels[position]}")
        start += len(labels)
    return columns, names


def _names(model: Model, method: str, width: int) -> list[str]:
    if isinstance(model.classes, np.ndarray) and method != "predict":
        if len(model.classes) == width:
            return [f"class {label}" for label in model.classes]
        if len(model.classes) == 2 and width == 1:
            return [f"class {model.classes[1]}"]
    return [""] if width == 1 else [f"output {k}" for k in range(width)]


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

    @property
    def notes(self) -> list[str]:
        model = self.algorithm.request.model.core
        is_guess = isinstance(model, _ClassIndicators) and model.is_guess
        return notes_of(self.algorithm) + ([_TAKEN_AS_LABELS] if is_guess else [])

    def warn_of_doubts(self, values: Array) -> None:
        """Warn if the model is random, or if some of the ``values`` found are not finite."""
        if self.algorithm.mismatch == "noise":
            warn(NOISE)
        if not np.isfinite(values).all():
            warn("The model gave outputs that are not finite, so some values are not either.")


def observe(
    model: Model,
    table: Table,
    method: str,
    work: Callable[[Observation], Outcome],
    *,
    n_predictions: float,
    algorithm: str,
) -> tuple[Observation, Outcome]:
    """Do some work with the outputs of one method, in the fastest way that passes the checks.

    The work ends with its own check, such as ``check_shuffled_outputs``. If that fails, it is
    called again with a plainer way, so it must leave nothing behind.
    """

    def work_with(chosen: Algorithm) -> tuple[Observation, Outcome]:
        observation = Observation(chosen, method)
        return observation, work(observation)

    request = OutputRequest(model, table, [method], n_predictions=n_predictions)
    return attempt(request, algorithm, work_with)


class Link(NamedTuple):
    """From a model's outputs back to its raw score."""

    title: str
    function: Callable[[Array], Array]


def _centred_logs(probabilities: Array) -> Array:
    """Undo a softmax, up to what all classes share. A probability of 0 makes them all infinite."""
    is_zero = probabilities == 0
    logs = np.log(np.where(is_zero, 1, probabilities))
    centred = logs - logs.mean(axis=-1, keepdims=True)
    return np.where(is_zero.any(axis=-1, keepdims=True), np.inf, centred)


LOG_ODDS = Link("log-odds", logit)
_LOG_ODDS_OF_CLASSES = Link("log-odds", _centred_logs)


def find_link(observation: Observation) -> Link | None:
    model = observation.algorithm.request.model
    if observation.response.title != "probability":
        log = _log_link(model)
        return None if log is None else Link("log of the prediction", log)
    if _are_votes(model, observation.outputs):
        return None
    counted = observation.outputs[:, observation.response.columns]
    is_softmax = counted.shape[1] > 2 and np.allclose(counted.sum(axis=1), 1)
    return _LOG_ODDS_OF_CLASSES if is_softmax else LOG_ODDS


def _are_votes(model: Model, probabilities: Array) -> bool:
    """Votes may be exactly 0 or 1. A link reaches those only by way of values very near them."""
    if prediction_kind(final_estimator(model.core)) in _VOTERS:
        return True
    distances = np.minimum(probabilities, 1 - probabilities)
    is_certain = distances <= 0
    return bool(is_certain.any() and (distances[~is_certain] > _LEAST_SHARE).all())


def _log_link(model: Model) -> Callable[[Array], Array] | None:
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


def for_every_row(donors: Array, n_rows: int) -> Draws:
    """Return draws in whose repeat k every row takes from ``donors[k]``."""
    column = donors.astype(np.int32)[:, None]
    return Listed(np.broadcast_to(column, (1, len(donors), n_rows)))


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
