"""Cloning any estimator, including those of CatBoost.

scikit-learn's ``clone`` requires that ``get_params`` returns the very objects that the constructor
was given. CatBoost returns copies, so it fails as soon as a parameter is a list or a dict.
"""

import copy
from inspect import isclass
from typing import Any

from sklearn.base import clone


def clone_model(estimator: Any) -> Any:
    """Return an unfitted copy with the same parameters."""
    return clone(make_cloneable(estimator))


def make_cloneable(value: Any) -> Any:
    """Return what ``clone`` can take in place of the value, which itself is left as it is."""
    if type(value) in (list, tuple):
        items = [make_cloneable(item) for item in value]
        unchanged = all(new is old for new, old in zip(items, value, strict=True))
        return value if unchanged else type(value)(items)
    if isclass(value) or not hasattr(value, "get_params"):
        return value
    if any(base.__module__.startswith("catboost.") for base in type(value).__mro__):
        return _CatBoostCloner(value)

    changes = {}
    for name, old in value.get_params(deep=False).items():
        new = make_cloneable(old)
        if new is not old:
            changes[name] = new
    if not changes or type(value).__name__ == "FrozenEstimator":  # that one is its own clone
        return value
    shell = copy.copy(value)
    vars(shell).update(changes)
    return shell


class _CatBoostCloner:
    """Takes the place of a CatBoost model. Its clone is a new such model."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def __sklearn_clone__(self) -> Any:
        return type(self._model)(**copy.deepcopy(self._model.get_params()))
