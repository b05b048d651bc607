"""Permutation importance with the signature and the draws of mlxtend."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np
from sklearn.metrics import make_scorer

from permimp._data import Dataset
from permimp._engine.inputs import CheckedInputs
from permimp._engine.measurement import Measurement, measure
from permimp._engine.reporting import deliver
from permimp._utils.arrays import Array, slices
from permimp._utils.checks import check_count, check_size
from permimp._utils.memory import Share, items_per_chunk
from permimp._utils.seeds import as_random_state
from permimp._utils.workers import Workers
from permimp.samplers._draws import Listed


def feature_importance_permutation(
    X: Any,
    y: Any,
    predict_method: Callable[[Any], Any],
    metric: str | Callable[[Any, Any], float],
    num_rounds: int = 1,
    feature_groups: Any = None,
    seed: Any = None,
) -> tuple[Array, Array]:
    """Measure permutation importance as mlxtend's function of this name does.

    Parameters
    ----------
    X, y, feature_groups
        As in ``permutation_importance``.
    predict_method : function
        From X to predictions. The ``predict`` of a known model gets its fast algorithm.
    metric : "accuracy", "r2" or function
        A function takes ``(y_true, y_pred)``. The value is baseline minus shuffled.
    num_rounds : int, default=1
    seed : int, optional

    Returns
    -------
    mean : ndarray of shape (n_groups,)
    all : ndarray of shape (n_groups, num_rounds)

    Examples
    --------
    >>> import numpy as np
    >>> from permimp import feature_importance_permutation
    >>> X = np.random.RandomState(0).randn(2000, 3)
    >>> def price(X):
    ...     return 2 * X[:, 0] + X[:, 1]
    >>> mean, _ = feature_importance_permutation(X, price(X), price, "r2", num_rounds=9, seed=0)
    >>> mean.round(1)
    array([1.6, 0.4, 0. ])
    """
    check_count("num_rounds", num_rounds)
    if not callable(predict_method):
        raise TypeError(
            f"predict_method must be a function, such as model.predict; got {predict_method!r}."
        )
    if not (callable(metric) or (isinstance(metric, str) and metric in ("accuracy", "r2"))):
        raise ValueError(
            f'metric must be "accuracy", "r2" or a function of (y_true, y_pred); got {metric!r}.'
        )
    scoring = make_scorer(metric) if callable(metric) else metric
    rng = np.random.RandomState() if seed is None else as_random_state(seed)
    inputs = CheckedInputs.of(
        predict_method, Dataset.check(X, y), scoring, feature_groups, Workers()
    )
    groups = list(inputs.groups.values())
    check_size("num_rounds", len(groups), num_rounds)
    measurement, drops = measure(
        inputs,
        lambda each: _drops(each, groups, num_rounds, deepcopy(rng)),
        n_trials=len(groups) * num_rounds,
    )
    result = deliver([measurement.result(measurement.metrics[0], drops)])
    return result.importances_mean, result.importances


def _drops(
    measurement: Measurement, groups: list[Array], num_rounds: int, rng: np.random.RandomState
) -> Array:
    """Draw the orders as mlxtend does: round after round, a new one for each group."""
    n_rows = measurement.inputs.data.table.n_rows
    drops = np.empty((len(groups), num_rounds))
    order_bytes = np.dtype(np.int32).itemsize * n_rows
    for rounds in slices(num_rounds, items_per_chunk(order_bytes * len(groups), Share.DONORS)):
        # If the orders of all groups do not fit in memory, each round is done in parts.
        for part in slices(len(groups), items_per_chunk(order_bytes, Share.DONORS)):
            donors = np.empty((*drops[part, rounds].shape, n_rows), dtype=np.int32)
            for turn, group in np.ndindex(donors.shape[1::-1]):
                donors[group, turn] = rng.permutation(n_rows)
            drops[part, rounds] = measurement.drops(groups[part], Listed(donors), Workers())[0]
    return drops
