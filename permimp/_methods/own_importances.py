"""A model's own importances, beside those that refits find in a shuffled y or shuffled columns."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from permimp._data import Dataset, Groups, Table, as_table, resolve_groups, take_rows
from permimp._engine.reporting import deliver, make_result
from permimp._models.columns import column_options
from permimp._models.pipelines.cut import PipelineCut, cut_pipeline
from permimp._models.wrappers import final_estimator, flatten, unwrap
from permimp._refitting.fitting import Trainer, check_refittable
from permimp._results.importance import ImportanceResult
from permimp._results.records import Errors, Meaning
from permimp._utils.arrays import Array
from permimp._utils.checks import check_count, check_size
from permimp._utils.errors import listing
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
        cut = _cut_at_last_step(fitted, table, _CURE)
        values = _own_importances(cut.rest)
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
    return _sum_by_group(values, sources, groups, table.n_columns)


def corrected_impurity_importance(
    estimator: Any,
    X: Any,
    y: Any,
    *,
    n_repeats: int = 5,
    sample_weight: Any = None,
    feature_groups: Any = None,
    feature_names: Any = None,
    n_jobs: int | None = None,
    random_state: Any = None,
    verbose: int = 0,
) -> ImportanceResult:
    """Fit a forest on the columns and a row-shuffled copy of them, and subtract the copy's share.

    Noise columns then centre on 0, however many levels they have. The other arguments are those
    of ``permutation_importance``.

    Parameters
    ----------
    estimator : estimator
        A forest or other model with ``feature_importances_``, alone or last in a Pipeline. It is
        cloned and fitted ``n_repeats`` times, on all the rows. Options for single columns, such
        as ``monotone_constraints``, are refused, because the copies would lack them.

    Returns
    -------
    ImportanceResult
        With one column per refit. It has ``p_values(method="mirror")`` only.
    """
    check_refittable(estimator)
    check_count("n_repeats", n_repeats)
    workers = Workers(n_jobs, verbose)
    data = Dataset.check(X, y, sample_weight, feature_names)
    groups = resolve_groups(feature_groups, data.table, data.names)
    rng = as_random_state(random_state)
    check_size("n_repeats", len(groups), n_repeats)
    last = final_estimator(estimator)
    _check_model(last)
    cut = PipelineCut([], estimator, data.table, np.arange(data.table.n_columns))
    if last is not estimator:
        fitted = Trainer.of(estimator, data).seeded(draw_seed(rng)).fit()
        cut = _cut_at_last_step(fitted, data.table, "Use permutation_importance instead.")
    measure = partial(_less_shadows, Trainer.of(cut.rest, replace(data, table=cut.table)))
    refits = workers.map(measure, [draw_seed(rng) for _ in range(n_repeats)])
    values = [_sum_by_group(v, cut.sources, groups, data.table.n_columns) for v in refits]
    result = make_result(
        groups,
        np.column_stack(values),
        baseline=np.nan,
        scoring="impurity",
        algorithm="refit",
        meaning=Meaning(quantity="corrected {metric} importance", column="refit"),
        errors=Errors(
            missing_because='Corrected impurity has only p_values(method="mirror").',
            takes_mirror=True,
        ),
    )
    return deliver([result])


def _check_model(model: Any) -> None:
    if not hasattr(type(model), "feature_importances_"):
        raise TypeError(
            f"estimator must be a forest or another model with feature_importances_; got "
            f"{type(model).__name__}. For other models, use null_importance."
        )
    if options := column_options(model):
        raise ValueError(
            f"{type(model).__name__} treats some columns differently, by {listing(options)}. That "
            "would not apply to their shuffled copies, so the correction would be wrong. Drop the "
            "option (a category dtype is fine), or use null_importance."
        )


def _less_shadows(trainer: Trainer, seed: int) -> Array:
    """Fit once, and return each column's importance less that of its shuffled copy."""
    table = trainer.data.table
    both = table.with_shadows(np.random.RandomState(seed).permutation(table.n_rows))
    fitted = trainer.seeded(seed).fit(X=both)
    real, shadow = np.split(np.asarray(fitted.feature_importances_, dtype=float), 2)
    return real - shadow


def _cut_at_last_step(fitted: Any, table: Table, cure: str) -> PipelineCut:
    """Cut a model before its last step. If that cannot be done, the error ends with ``cure``."""
    cut = cut_pipeline(unwrap(fitted), as_table(table.rows()))
    steps = flatten(cut.rest)
    if len(steps) > 1:
        raise ValueError(
            f"The Pipeline's step {type(steps[0]).__name__} may mix columns, so the last step's "
            f"own importances cannot be traced to the columns of X. {cure}"
        )
    return replace(cut, rest=unwrap(cut.rest))


def _own_importances(model: Any) -> Array | None:
    """Return ``feature_importances_``, or the absolute ``coef_`` summed over classes."""
    importances = getattr(model, "feature_importances_", None)
    if importances is not None:
        return np.asarray(importances, dtype=float)
    coef = getattr(model, "coef_", None)
    if coef is None:
        return None
    if sparse.issparse(coef):
        coef = coef.toarray()
    return np.abs(np.atleast_2d(coef)).sum(axis=0)


def _sum_by_group(values: Array, sources: Array, groups: Groups, n_columns: int) -> Array:
    """Add up the values of the last step's inputs, by the group that each comes from."""
    by_column = np.bincount(sources, weights=values, minlength=n_columns)
    return np.array([by_column[columns].sum() for columns in groups.values()])
