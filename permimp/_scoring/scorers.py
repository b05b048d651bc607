"""One scorer: its metric, and what it asks of the model."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from sklearn.metrics import get_scorer, get_scorer_names, make_scorer

from permimp._models.kinds import kind_of
from permimp._models.model import Model
from permimp._scoring.metrics.table import METRICS, MetricFacts
from permimp._utils.errors import listing

_MILD_OPTIONS = {"average", "labels", "multi_class", "multioutput", "pos_label", "zero_division"}


class Recipe(NamedTuple):
    """The arguments that ``make_scorer`` was given."""

    metric: Callable[..., float]
    options: dict[str, Any]
    sign: int
    responses: tuple[str, ...]


@dataclass(frozen=True)
class Scorer:
    """A ``scorer(estimator, X, y)``. With no recipe it is opaque, and gets the real model."""

    name: str
    function: Callable[..., Any]
    recipe: Recipe | None = None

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
        recipe, facts = self.recipe, self.facts
        if recipe is None or facts is None or not isinstance(classes, np.ndarray):
            return self
        if facts.needs != "probabilities" or not accepts(recipe.metric, "labels"):
            return self
        options = {"labels": classes} | recipe.options
        named = make_scorer(
            recipe.metric,
            response_method=recipe.responses,
            greater_is_better=not self.is_loss,
            **options,
        )
        return as_scorer(named, self.name)

    @property
    def facts(self) -> MetricFacts | None:
        """The line of the table, if the metric is one of scikit-learn's own."""
        metric = self.recipe and self.recipe.metric
        theirs = (getattr(metric, "__module__", None) or "").startswith("sklearn.metrics.")
        return METRICS.get(getattr(metric, "__name__", "")) if theirs else None

    @property
    def is_loss(self) -> bool:
        return self.recipe is not None and self.recipe.sign < 0

    @property
    def upright_facts(self) -> MetricFacts | None:
        """The same, unless the scorer turns the metric upside down."""
        facts = self.facts
        return facts if facts is not None and facts.is_loss == self.is_loss else None

    @property
    def best(self) -> float | None:
        """The score of a perfect model, where it is known."""
        if self.is_loss:
            return 0.0
        return (
            None
            if self.upright_facts is None or self.upright_facts.best is None
            else float(self.upright_facts.best)
        )

    @property
    def title(self) -> str:
        """The plain name of the metric, unless an option makes it another one."""
        if (
            self.upright_facts is None
            or self.recipe is None
            or self.recipe.options.keys() - _MILD_OPTIONS
        ):
            return ""
        average = self.recipe.options.get("average")
        return self.upright_facts.title + ("" if average in (None, "binary") else f" ({average})")


def accepts(function: Callable[..., Any], name: str = "sample_weight") -> bool:
    parameters = inspect.signature(function).parameters
    return name in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


@cache
def _named(scoring: str) -> Callable[..., Any]:
    if scoring not in get_scorer_names():
        close = get_close_matches(scoring, get_scorer_names())
        raise ValueError(
            f"scoring={scoring!r} is not a known metric. "
            + (f"Did you mean {listing(close)}? " if close else "")
            + "The valid values are in sklearn.metrics.get_scorer_names()."
        )
    return get_scorer(scoring)


def as_scorer(scoring: Any, name: str | None = None) -> Scorer:
    if isinstance(scoring, str):
        return as_scorer(_named(scoring), name or scoring)
    if not callable(scoring):
        raise TypeError(
            "scoring must be None, a metric's name, a scorer, or a list or dict of them; "
            f"got {scoring!r}."
        )
    recipe = _read_recipe(scoring)
    source = recipe.metric if recipe else scoring
    title = getattr(source, "__name__", type(source).__name__)
    if recipe is None and _looks_like_a_metric(scoring):
        raise ValueError(
            f"scoring={title} looks like a metric(y_true, y_pred), but a scorer takes "
            f"(estimator, X, y). Pass sklearn.metrics.make_scorer({title})."
        )
    return Scorer(name or ("neg_" if recipe and recipe.sign < 0 else "") + title, scoring, recipe)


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
    return next(iter(signature.parameters)) in ("y_true", "y", "labels_true", "actual")
