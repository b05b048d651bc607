"""From ``random_state`` to seeds."""

import copy
from typing import Any

import numpy as np
from sklearn.utils import check_random_state

from permimp._utils.cloning import clone_model

_N_SEEDS = 2**31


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
