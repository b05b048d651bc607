"""What a group is worth on its own."""

from typing import Any

import numpy as np

from permimp._data import Dataset
from permimp._engine.inputs import CheckedInputs
from permimp._engine.measurement import measure
from permimp._models.rankers import qid_column
from permimp._utils.checks import check_count, check_size
from permimp._utils.workers import Workers
from permimp.samplers._draws import shuffles


def group_only_importance(
    estimator: Any,
    X: Any,
    y: Any = None,
    *,
    scoring: Any = None,
    n_repeats: int = 5,
    sample_weight: Any = None,
    feature_groups: Any = None,
    feature_names: Any = None,
    algorithm: str = "auto",
    n_jobs: int | None = None,
    random_state: Any = None,
    verbose: int = 0,
) -> Any:
    """Measure the score with all columns but a group shuffled, minus that with all shuffled.

    Correlated columns each get credit for what they share. The arguments are those of
    ``permutation_importance``.

    Returns
    -------
    ImportanceResult
        With one column per repeat. For several metrics, a dict of them.

    Examples
    --------
    >>> import numpy as np
    >>> from permimp import group_only_importance
    >>> X = np.random.RandomState(0).randn(2000, 3)
    >>> def price(X):
    ...     return 2 * X[:, 0] + X[:, 1]
    >>> result = group_only_importance(price, X, price(X), scoring="r2", random_state=0)
    >>> result.importances_mean.round(1)
    array([1.6, 0.4, 0. ])
    """
    check_count("n_repeats", n_repeats)
    data = Dataset.check(X, y, sample_weight, feature_names)
    inputs = CheckedInputs.of(estimator, data, scoring, feature_groups, Workers(n_jobs, verbose))
    check_size("n_repeats", len(inputs.groups), n_repeats)
    draws = shuffles(data.table.n_rows, n_repeats, random_state)
    everything = np.arange(data.table.n_columns)
    everything = everything[everything != qid_column(estimator, data)]
    others = [np.setdiff1d(everything, columns) for columns in inputs.groups.values()]
    measurement, drops = measure(
        inputs,
        lambda each: each.drops([everything, *others], draws, inputs.workers),
        n_trials=(len(others) + 1) * n_repeats,
        algorithm=algorithm,
    )
    return measurement.deliver_without_inference(
        drops[:, :1] - drops[:, 1:],
        "group_only_importance",
        "{gain} in {metric} from the group alone",
    )
