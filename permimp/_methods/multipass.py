"""Importance given the groups that are already shuffled."""

from typing import Any

import numpy as np

from permimp._data import Dataset
from permimp._engine.inputs import CheckedInputs
from permimp._engine.measurement import Measurement, measure
from permimp._results.importance import ImportanceResult
from permimp._scoring.resolve import is_several
from permimp._utils.arrays import Array
from permimp._utils.checks import check_count, check_size
from permimp._utils.workers import Workers
from permimp.samplers._draws import Draws, shuffles


def multipass_importance(
    estimator: Any,
    X: Any,
    y: Any = None,
    *,
    scoring: Any = None,
    n_repeats: int = 5,
    max_passes: int | None = None,
    sample_weight: Any = None,
    feature_groups: Any = None,
    feature_names: Any = None,
    algorithm: str = "auto",
    n_jobs: int | None = None,
    random_state: Any = None,
    verbose: int = 0,
) -> ImportanceResult:
    """Find the most important group, leave it shuffled, and repeat on the rest.

    The other arguments are those of ``permutation_importance``, with one metric.

    Parameters
    ----------
    max_passes : int, optional
        Stop after choosing this many groups. The others are left out of the result.

    Returns
    -------
    ImportanceResult
        The further drop at the pass that chose each group, with one column per repeat.
        ``order`` lists the names as they were chosen.

    Examples
    --------
    >>> import numpy as np
    >>> from permimp import multipass_importance
    >>> X = np.random.RandomState(0).randn(2000, 3)
    >>> def price(X):
    ...     return X[:, 0] + 2 * X[:, 2]
    >>> multipass_importance(price, X, price(X), scoring="r2", random_state=0).order
    ['x2', 'x0', 'x1']
    """
    check_count("n_repeats", n_repeats)
    check_count("max_passes", max_passes, also=[None])
    data = Dataset.check(X, y, sample_weight, feature_names)
    inputs = CheckedInputs.of(estimator, data, scoring, feature_groups, Workers(n_jobs, verbose))
    check_size("n_repeats", len(inputs.groups), n_repeats)
    draws = shuffles(data.table.n_rows, n_repeats, random_state)
    n_groups = len(inputs.groups)
    n_passes = min(max_passes or n_groups, n_groups)
    n_candidates = sum(range(n_groups - n_passes + 1, n_groups + 1))

    def make_passes(measurement: Measurement) -> dict[str, Array]:
        if is_several(scoring) or measurement.metrics[0].from_dict:
            raise ValueError(f"multipass_importance chooses by one metric; got {scoring=}.")
        return _make_passes(measurement, draws, n_passes)

    measurement, values = measure(
        inputs, make_passes, n_trials=n_candidates * n_repeats, algorithm=algorithm
    )
    chosen = {name: columns for name, columns in inputs.groups.items() if name in values}
    return measurement.deliver_without_inference(
        np.array([[values[name] for name in chosen]]),
        "multipass_importance",
        "further {drop} in {metric}",
        groups=chosen,
        order=list(values),
    )


def _make_passes(measurement: Measurement, draws: Draws, n_passes: int) -> dict[str, Array]:
    """Return the further drop of each chosen group, in the order in which they were chosen."""
    workers = measurement.inputs.workers
    left = dict(measurement.inputs.groups)
    shuffled = np.arange(0)
    so_far = np.zeros(draws.n_repeats)
    values = {}
    for _ in workers.track(range(n_passes), n_passes):
        candidates = [np.union1d(shuffled, columns) for columns in left.values()]
        drops = measurement.drops(candidates, draws, workers.quiet)[0]
        best = int(np.argsort(-drops.mean(axis=1), kind="stable")[0])
        name = list(left)[best]
        values[name] = drops[best] - so_far
        so_far = drops[best]
        shuffled = candidates[best]
        del left[name]
    return values
