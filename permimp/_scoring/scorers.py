"""One scorer: its metric, and what it asks of the model."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.metrics import get_scorer, get_scorer_names, make_scorer
from sklearn.utils.metadata_routing import MetadataRequest

from permimp._data import Dataset
from permimp._models.model import Model
from permimp._models.rankers import query_parameter
from permimp._models.wrappers import kind_of
from permimp._scoring.metrics import MetricFacts, facts_of
from permimp._scoring.metrics.queries import mean_ndcg
from permimp._utils.arrays import Array
from permimp._utils.errors import listing

# With these options, a metric keeps its plain name.
_MILD_OPTIONS = {
    "alpha",
    "average",
    "labels",
    "multi_class",
    "multioutput",
    "pos_label",
    "power",
    "predicts_time",
    "variance",
    "zero_division",
}
_NDCG = re.compile(r"ndcg(?:@([1-9][0-9]*))?")
_NAMES_OF_Y = ("y_true", "y", "labels_true", "actual")


class Recipe(NamedTuple):
    """The arguments that ``make_scorer`` was given."""

    metric: Callable[..., float]
    options: dict[str, Any]
    sign: int
    responses: tuple[str, ...]

    def make(self, **more_options: Any) -> Callable[..., float]:
        """Return scikit-learn's scorer. The recipe's own options come first."""
        return make_scorer(
            self.metric,
            response_method=self.responses,
            greater_is_better=self.sign > 0,
            **more_options | self.options,
        )


@dataclass(frozen=True)
class Scorer:
    """A ``scorer(estimator, X, y)``. With no recipe it is opaque, and gets the real model."""

    name: str
    function: Callable[..., Any]
    recipe: Recipe | None = None
    takes_groups: bool = False  # the function takes the rows' labels as ``groups``

    def response(self, model: Model) -> str:
        """Return the first response that this scorer takes and the model gives."""
        assert self.recipe is not None
        for response in self.recipe.responses:
            if model.method_for(response) is not None:
                return response
        raise ValueError(
            f"scoring={self.name!r} needs {' or '.join(self.recipe.responses)}, which "
            f"{type(model.core).__name__} does not have. Choose another metric."
        )

    def for_classes(self, classes: Any) -> "Scorer":
        """Name the classes to a metric of probabilities, for rows that lack one of them."""
        if self.recipe is None or self.facts is None or not isinstance(classes, np.ndarray):
            return self
        if self.facts.needs != "probabilities" or not accepts(self.recipe.metric, "labels"):
            return self
        options = {"labels": classes}
        if len(classes) == 2 and accepts(self.recipe.metric, "pos_label"):
            options["pos_label"] = classes[1]
        return as_scorer(self.recipe.make(**options), self.name)

    def for_model(self, model: Model) -> "Scorer":
        """Let a classifier rank by its probabilities, since its labels are nearly all tied."""
        if self.recipe is None or self.recipe.metric is not mean_ndcg or not model.is_classifier:
            return self
        recipe = self.recipe._replace(responses=("predict_proba", "decision_function", "predict"))
        return as_scorer(recipe.make(), self.name)

    @property
    def facts(self) -> MetricFacts | None:
        """What is known of the metric, if it is in the table."""
        return None if self.recipe is None else facts_of(self.recipe.metric)

    @property
    def is_loss(self) -> bool:
        return self.recipe is not None and self.recipe.sign < 0

    @property
    def upright_facts(self) -> MetricFacts | None:
        """The same as ``facts``, but None if ``greater_is_better`` was set the wrong way."""
        facts = self.facts
        return facts if facts is not None and facts.is_loss == self.is_loss else None

    @property
    def best(self) -> float | None:
        """The score of a perfect model, where it is known."""
        if self.is_loss:
            return 0.0
        facts = self.upright_facts
        return None if facts is None or facts.best is None else float(facts.best)

    @property
    def title(self) -> str:
        """What the metric is called in a sentence. A loss loses the prefix of its scorer."""
        return self._plain_name or (self.name.removeprefix("neg_") if self.is_loss else "")

    @property
    def _plain_name(self) -> str:
        """The name in the table, unless an option makes it another metric."""
        facts = self.upright_facts
        if facts is None or self.recipe is None:
            return ""
        options = self.recipe.options
        if self.recipe.metric is mean_ndcg and "k" in options:
            return f"{facts.title}@{options['k']}"
        if options.keys() - _MILD_OPTIONS:
            return ""
        average = options.get("average")
        return facts.title if average in (None, "binary") else f"{facts.title} ({average})"


def accepts(function: Callable[..., Any], name: str = "sample_weight") -> bool:
    """Tell whether a function has this parameter, or ``**kwargs``."""
    parameters = inspect.signature(function).parameters
    return name in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def groups_parameter(function: Callable[..., Any]) -> inspect.Parameter | None:
    """Return the parameter named ``groups``, unless a value of the caller's own fills it."""
    try:
        parameter = inspect.signature(function).parameters.get("groups")
    except (TypeError, ValueError):  # it has no signature to read
        return None
    is_filled = isinstance(function, partial) and "groups" in function.keywords
    return None if is_filled else parameter


@cache
def _named(scoring: str) -> Callable[..., Any]:
    if ndcg := _NDCG.fullmatch(scoring):
        return make_scorer(mean_ndcg, k=int(ndcg[1])) if ndcg[1] else make_scorer(mean_ndcg)
    if scoring not in get_scorer_names():
        close = get_close_matches(scoring, [*get_scorer_names(), "ndcg", "ndcg@10"])
        raise ValueError(
            f"scoring={scoring!r} is not a known metric. "
            + (f"Did you mean {listing(close)}? " if close else "")
            + 'The valid values are in sklearn.metrics.get_scorer_names(), and "ndcg" or '
            '"ndcg@k" for a k of 1 or more.'
        )
    return get_scorer(scoring)


def routing_of_ndcg(estimator: Any, scoring: Any) -> MetadataRequest | None:
    """Ask for the weights if the metric is our NDCG, since a name cannot make that request."""
    by_default = scoring in (None, "auto") and query_parameter(estimator) is not None
    if not (by_default or (isinstance(scoring, str) and _NDCG.fullmatch(scoring))):
        return None
    request = MetadataRequest(owner="ndcg")
    request.score.add_request(param="sample_weight", alias=True)
    return request


def as_scorer(scoring: Any, name: str | None = None) -> Scorer:
    """Take the name of a metric, or a function of (estimator, X, y)."""
    if isinstance(scoring, str):
        return as_scorer(_named(scoring), name or scoring)
    if not callable(scoring):
        raise TypeError(
            "scoring must be None, a metric's name, a scorer, or a list or dict of them; "
            f"got {scoring!r}."
        )
    recipe = _read_recipe(scoring)
    source = recipe.metric if recipe else scoring
    own_name = getattr(source, "__name__", type(source).__name__)
    takes_groups = groups_parameter(source) is not None
    if recipe is None:
        if _looks_like_a_metric(scoring):
            raise ValueError(
                f"scoring={own_name} looks like a metric(y_true, y_pred), but a scorer takes "
                f"(estimator, X, y). Pass sklearn.metrics.make_scorer({own_name})."
            )
        return Scorer(name or own_name, scoring, takes_groups=takes_groups)

    name = name or (f"neg_{own_name}" if recipe.sign < 0 else own_name)
    if takes_groups and "groups" not in recipe.options:
        return Scorer(name, partial(_score_with_groups, recipe), recipe, takes_groups=True)
    return Scorer(name, scoring, recipe)


def _score_with_groups(recipe: Recipe, estimator: Any, X: Any, y: Any, **params: Any) -> float:
    """Make the labels an option, since a scorer takes them itself only with routing on."""
    labels = {"groups": params.pop("groups")} if "groups" in params else {}
    return recipe.make(**labels)(estimator, X, y, **params)


def _read_recipe(scorer: Any) -> Recipe | None:
    """Read a scorer's private fields. ``bind`` checks the outcome against the scorer itself."""
    if kind_of(scorer) != "sklearn._Scorer":
        return None
    try:
        responses = scorer._response_method
        responses = (responses,) if isinstance(responses, str) else tuple(responses)
        return Recipe(scorer._score_func, scorer._kwargs, scorer._sign, responses)
    except AttributeError:
        return None


def _looks_like_a_metric(function: Callable[..., Any]) -> bool:
    try:
        signature = inspect.signature(function)
        signature.bind_partial("estimator", "X", "y")
    except TypeError:
        return True
    except ValueError:  # it has no signature to read
        return False
    return next(iter(signature.parameters)) in _NAMES_OF_Y


class EchoEstimator:
    """An estimator with the model's tags and classes, whose one method returns what it gets."""

    def __init__(self, model: Model, response: str) -> None:
        self._tags = model.tags or BaseEstimator().__sklearn_tags__()
        if model.is_classifier or (model.tags is None and response == "predict_proba"):
            self._tags = replace(self._tags, estimator_type="classifier")
        self.classes_ = model.classes

        def echo(responses: Array) -> Any:
            if response.endswith("proba") and isinstance(model.classes, list):
                edges = np.cumsum([len(classes) for classes in model.classes])
                return np.split(responses, edges[:-1], axis=1)
            return responses.copy()

        echo.__name__ = response  # scikit-learn tells probabilities from scores by the name
        setattr(self, response, echo)

    def __sklearn_tags__(self) -> Any:
        return self._tags


def apply(scorer: Scorer, estimator: Any, X: Any, data: Dataset) -> Any:
    """Call a scorer with the targets and the metadata of ``data``."""
    params: dict[str, Any] = {}
    if data.weights is not None:
        params["sample_weight"] = data.weights
    if scorer.takes_groups and data.labels is not None:
        params["groups"] = data.labels.values
    return scorer.function(estimator, X, data.y, **params | data.params)


def replay(
    scorer: Scorer, model: Model, response: str, data: Dataset, shape: tuple[int, ...]
) -> Callable[[Array], Array]:
    """Return a function that scores trials one by one. Each has responses of this shape."""
    echo = EchoEstimator(model, response)
    return lambda trials: np.array(
        [as_score(apply(scorer, echo, trial.reshape(shape), data), scorer) for trial in trials]
    )


def as_score(value: Any, scorer: Scorer) -> float:
    if np.size(value) != 1 or np.asarray(value).dtype.kind not in "fiub":
        raise TypeError(
            f"The scorer {scorer.name!r} must return one number; got {value!r}. For several "
            "values, such as one per target, make it a function of (estimator, X, y) that "
            'returns a dict, such as {"height": 0.8, "weight": 0.6}.'
        )
    return float(np.asarray(value).item())
