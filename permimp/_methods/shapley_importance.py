"""A fair share of the drop from shuffling everything."""

from collections.abc import Sequence
from functools import partial
from math import comb
from typing import Any

import numpy as np

from permimp._data import Dataset
from permimp._data.groups import check_disjoint
from permimp._engine.inputs import CheckedInputs
from permimp._engine.measurement import Measurement, measure
from permimp._utils.arrays import Array
from permimp._utils.checks import check_count, check_size
from permimp._utils.seeds import as_random_state
from permimp._utils.workers import Workers
from permimp.samplers._draws import Draws, Listed, shuffles

_MOST_ENUMERATED = 6


def shapley_importance(
    estimator: Any,
    X: Any,
    y: Any = None,
    *,
    scoring: Any = None,
    n_orders: int = 10,
    sample_weight: Any = None,
    feature_groups: Any = None,
    feature_names: Any = None,
    algorithm: str = "auto",
    n_jobs: int | None = None,
    random_state: Any = None,
    verbose: int = 0,
) -> Any:
    """Divide the drop from shuffling all the groups among them, by their Shapley values.

    Groups must not overlap, and columns in no group stay intact. The other arguments are those of
    ``permutation_importance``.

    Parameters
    ----------
    n_orders : int, default=10
        How many orders of the groups to sample, each with one shuffle. Each is walked forwards and
        backwards. Up to 6 groups, every order is used with each shuffle.

    Returns
    -------
    ImportanceResult
        With one column per shuffle, which sums to the drop from shuffling all the groups. For
        several metrics, a dict of them.

    Examples
    --------
    >>> import numpy as np
    >>> from permimp import shapley_importance
    >>> X = np.random.RandomState(0).randn(2000, 3)
    >>> def price(X):
    ...     return 2 * X[:, 0] + X[:, 1]
    >>> result = shapley_importance(price, X, price(X), scoring="r2", random_state=0)
    >>> result.importances_mean.round(1)
    array([1.6, 0.4, 0. ])
    """
    check_count("n_orders", n_orders)
    data = Dataset.check(X, y, sample_weight, feature_names)
    inputs = CheckedInputs.of(estimator, data, scoring, feature_groups, Workers(n_jobs, verbose))
    check_size("n_orders", len(inputs.groups), n_orders)
    check_disjoint(inputs.groups, data.names)
    groups = list(inputs.groups.values())
    rng = as_random_state(random_state)
    draws = shuffles(data.table.n_rows, n_orders, rng)
    if len(groups) <= _MOST_ENUMERATED:
        n_sets = 2 ** len(groups)
        work = partial(_enumerated, groups=groups, draws=draws)
    else:
        n_sets = 2 * len(groups)
        orders = [rng.permutation(len(groups)) for _ in range(n_orders)]
        work = partial(_sampled, groups=groups, draws=draws, orders=orders)
    measurement, values = measure(inputs, work, n_trials=n_sets * n_orders, algorithm=algorithm)
    return measurement.deliver_without_inference(
        values, "shapley_importance", "Shapley share of the {drop} in {metric}", column="order"
    )


def _sampled(
    measurement: Measurement, groups: Sequence[Array], draws: Draws, orders: list[Array]
) -> Array:
    steps = zip(measurement.inputs.workers.track(orders), draws.stream(0), strict=False)
    return np.stack([_walked(measurement, groups, *step) for step in steps], axis=-1)


def _enumerated(measurement: Measurement, groups: Sequence[Array], draws: Draws) -> Array:
    """Shuffle every set of groups. Set number s has group g if bit g of s is 1."""
    count = len(groups)
    members = np.arange(2**count)[:, None] >> np.arange(count) & 1
    unions = [np.concatenate([groups[g] for g in range(count) if row[g]]) for row in members[1:]]
    drops = measurement.drops(unions, draws, measurement.inputs.workers)
    drops = np.insert(drops, 0, 0, axis=1)  # the empty set has no drop
    values = []
    for group in range(count):
        without = np.flatnonzero(members[:, group] == 0)
        shares = [1 / (count * comb(count - 1, size)) for size in members[without].sum(axis=1)]
        values.append(
            np.einsum("s,msr->mr", shares, drops[:, without + 2**group] - drops[:, without])
        )
    return np.stack(values, axis=1)


def _walked(
    measurement: Measurement, groups: Sequence[Array], order: Array, donors: Array
) -> Array:
    """Return each group's mean contribution on the way along one order and on the way back."""
    count = len(order)
    columns = np.concatenate([groups[group] for group in order])
    ends = np.cumsum([len(groups[group]) for group in order])
    unions = [columns[:end] for end in ends] + [columns[end:] for end in ends[:-1]]
    workers = measurement.inputs.workers.quiet
    drops = measurement.drops(unions, Listed(donors[None, None]), workers)[..., 0]
    forwards = np.diff(drops[:, :count], prepend=0)
    backwards = -np.diff(drops[:, count - 1 :], append=0)
    return ((forwards + backwards) / 2)[:, np.argsort(order)]
