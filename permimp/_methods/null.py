"""A model's importances beside those that it finds in a shuffled y."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from permimp._data import Dataset, Groups, resolve_groups, take_rows
from permimp._engine.reporting import deliver, make_result
from permimp._models.own_importances import cut_at_last_step, own_importances, sum_by_group
from permimp._refitting.fitting import Trainer, check_refittable
from permimp._results.importance import ImportanceResult
from permimp._results.records import Errors, Meaning
from permimp._utils.arrays import Array
from permimp._utils.checks import check_count, check_size
from permimp._utils.seeds import as_random_state, draw_seed
from permimp._utils.workers import Workers

_CURE = "Pass importance, a function of (fitted, X, y) that gives one value per column."


def null_importance(
    estimator: Any,
    X: Any,
    y: Any,
    *,
    n_permutations: int = 100,
    importance: Callable[[Any, Any, Any], Any] | None = None,
    sample_weight: Any = None,
    feature_groups: Any = None,
    feature_names: Any = None,
    n_jobs: int | None = None,
    random_state: Any = None,
    verbose: int = 0,
) -> ImportanceResult:
    """Compare a model's own importances with those of refits on a shuffled y.

    The p-values are for the hypothesis that y is independent of all the columns. The other
    arguments are those of ``permutation_importance``.

    Parameters
    ----------
    estimator : estimator
        It is cloned and fitted ``n_permutations + 1`` times, on all the rows.
    n_permutations : int, default=100
    importance : function, optional
        From ``(fitted, X, y)`` to one value per column. By default ``feature_importances_`` or the
        absolute ``coef_``. Values are summed over a group.

    Returns
    -------
    ImportanceResult
        With the observed values as its one column, ``null_importances`` and ``p_values``.
    """
    check_refittable(estimator)
    check_count("n_permutations", n_permutations)
    if not (importance is None or callable(importance)):
        raise TypeError(f"importance must be None or a function; got {importance!r}. {_CURE}")
    if y is None:
        raise ValueError("null_importance shuffles y, so y must not be None.")
    workers = Workers(n_jobs, verbose)
    data = Dataset.check(X, y, sample_weight, feature_names)
    groups = resolve_groups(feature_groups, data.table, data.names)
    rng = as_random_state(random_state)
    check_size("n_permutations", len(groups), n_permutations)
    measure = partial(_measure, Trainer.of(estimator, data), groups, importance)
    observed = measure(draw_seed(rng), shuffle_y=False)
    seeds = [draw_seed(rng) for _ in range(n_permutations)]
    by_permutation = list(workers.map(partial(measure, shuffle_y=True), seeds))
    result = make_result(
        groups,
        observed[:, None],
        baseline=np.nan,
        scoring=getattr(importance, "__name__", "importance") if importance else "own importance",
        algorithm="refit",
        null_importances=np.column_stack(by_permutation),
        meaning=Meaning(quantity="{metric}" if importance else "the model's {metric}"),
        errors=Errors(
            missing_because="null_importance gives p_values only. For intervals, use "
            "permutation_importance."
        ),
    )
    return deliver([result])


def _measure(
    trainer: Trainer,
    groups: Groups,
    importance: Callable[[Any, Any, Any], Any] | None,
    seed: int,
    *,
    shuffle_y: bool,
) -> Array:
    """Fit once, and return the importance of each group."""
    data = trainer.data
    table = data.table
    order = np.random.RandomState(seed).permutation(table.n_rows) if shuffle_y else data.positions
    y = take_rows(data.y, order)
    if hasattr(y, "iloc"):
        y.index = data.y.index  # so that nothing can put it back in order by aligning it with X
    fitted = replace(trainer, data=replace(data, y=y)).seeded(seed).fit()
    if importance is None:
        cut = cut_at_last_step(fitted, table, _CURE)
        values = own_importances(cut.rest)
        sources = cut.sources
        if values is None:
            kind = type(cut.rest).__name__
            raise ValueError(f"{kind} has neither feature_importances_ nor coef_. {_CURE}")
    else:
        values = importance(fitted, table.rows(), y)
        values = np.asarray(getattr(values, "importances_mean", values), dtype=float)
        sources = np.arange(table.n_columns)
    if values.shape != sources.shape:
        raise ValueError(
            f"importance must give one value for each of the {len(sources)} columns; "
            f"got shape {values.shape}."
        )
    return sum_by_group(values, sources, groups, table.n_columns)
