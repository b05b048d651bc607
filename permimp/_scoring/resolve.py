"""From the ``scoring`` argument to a list of scorers."""

from collections.abc import Mapping
from typing import Any

from permimp._data import Dataset
from permimp._models.model import Model
from permimp._scoring.own_score import call_score, own_scorer
from permimp._scoring.scorers import Scorer, accepts, as_scorer, groups_parameter


def is_several(scoring: Any) -> bool:
    return isinstance(scoring, list | tuple | set | Mapping)


def resolve_scorers(model: Model, scoring: Any, data: Dataset, fitted: bool = True) -> list[Scorer]:
    """Return the scorers, once it is clear that they suit the weights and labels of ``data``."""
    scorers = [own_scorer(model, data, fitted)] if scoring is None else _listed(scoring)
    for scorer in scorers:
        _check_arguments(scorer, model, data)
    return [scorer.for_model(model) for scorer in scorers]


def _listed(scoring: Any) -> list[Scorer]:
    if not is_several(scoring):
        return [as_scorer(scoring)]
    if not scoring:
        raise ValueError(f"scoring names no metric; got {scoring!r}.")
    if isinstance(scoring, Mapping):
        return [as_scorer(value, str(name)) for name, value in scoring.items()]
    if not all(isinstance(name, str) for name in scoring) or len(set(scoring)) < len(scoring):
        raise ValueError(
            f"A list as scoring must hold distinct metric names; got {scoring!r}. "
            "Give scorers in a dict, by name."
        )
    return [as_scorer(name) for name in scoring]


def _check_arguments(scorer: Scorer, model: Model, data: Dataset) -> None:
    function = scorer.recipe.metric if scorer.recipe else scorer.function
    if function is call_score:
        function = model.given.score
    if data.weights is not None and not accepts(function):
        raise TypeError(
            f"sample_weight was given, but the scorer {scorer.name!r} cannot take it. "
            "Give it a sample_weight argument, choose another metric, or drop the weights."
        )
    if scorer.takes_groups and data.labels is None and "groups" not in data.params:
        parameter = groups_parameter(function)
        if parameter is not None and parameter.default is parameter.empty:
            raise ValueError(
                f"The metric {scorer.name!r} needs a label for each row, such as its query. Pass "
                "them as groups, to permutation_importance or to a selector's fit."
            )
