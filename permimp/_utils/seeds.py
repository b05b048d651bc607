"""From ``random_state`` to seeds, and clones of estimators that take them."""

import copy
from inspect import isclass
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.utils import check_random_state

_N_SEEDS = 2**31


# Cloning any estimator, including those of CatBoost.
#
# scikit-learn's ``clone`` requires that ``get_params`` returns the very objects that the
# constructor was given. CatBoost returns copies, so it fails once a parameter is a list or a dict.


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


def as_random_state(random_state: Any) -> np.random.RandomState:
    """Turn any accepted ``random_state`` into a ``RandomState``."""
    if isinstance(random_state, np.random.Generator):
        random_state = random_state.integers(_N_SEEDS)
    try:
        return check_random_state(random_state)
    except ValueError:
        raise ValueError(
            "random_state must be None, an integer in [0, 2**32), a RandomState or a Generator; "
            f"got {random_state!r}."
        ) from None


def draw_seed(random_state: Any) -> int:
    """Draw the seed of one measurement, as scikit-learn does."""
    return int(as_random_state(random_state).randint(_N_SEEDS, dtype=np.int64))


def side_seed(rng: np.random.RandomState) -> int:
    """Derive a seed for another purpose, and leave what ``rng`` will draw as it is."""
    return draw_seed(np.random.default_rng(draw_seed(copy.deepcopy(rng))))


def seeded_clone(estimator: Any, seed: int) -> Any:
    """Clone an estimator, and give the clone a seed wherever it has none."""
    estimator = clone_model(estimator)
    seeds = {
        name: seed
        for name, value in estimator.get_params().items()
        if name.rpartition("__")[2] == "random_state" and value is None
    }
    return estimator.set_params(**seeds) if seeds else estimator
