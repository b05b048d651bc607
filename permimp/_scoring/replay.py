"""Scoring with scikit-learn's own scorers, on outputs that are already computed."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

from permimp._data import Dataset
from permimp._models.model import Model
from permimp._scoring.scorers import Scorer
from permimp._utils.arrays import Array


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
