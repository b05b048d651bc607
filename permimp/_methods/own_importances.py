"""A model's own importances, beside those that refits find in a shuffled y or shuffled columns."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from sklearn import get_config
from sklearn.preprocessing import StandardScaler

from permimp._data import Dataset, Groups, Table, as_table, resolve_groups, take_rows
from permimp._engine.reporting import deliver, make_result
from permimp._models.columns import column_options
from permimp._models.pipelines.cut import PipelineCut, cut_pipeline
from permimp._models.rankers import qid_column, with_qid_as_labels
from permimp._models.wrappers import final_estimator, flatten, prediction_kind, unwrap
from permimp._refitting.fitting import Trainer, check_refittable, declines_weights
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
        From ``(fitted, X, y)`` to one value per column. By default ``feature_importances_``, or the
        absolute ``coef_`` times the column's standard deviation. Values are summed over a group.

    Returns
    -------
    ImportanceResult
        With the observed values as its one column, ``null_importances`` and ``p_values``.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Ridge
    >>> from permimp import null_importance
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
    >>> result = null_importance(Ridge(), X[["age", "bmi", "s5"]], y, random_state=0)
    >>> (result.p_values("holm") < 0.05).tolist()
    [False, True, True]
    """
    check_refittable(estimator)
    check_count("n_permutations", n_permutations)
    if not (importance is None or callable(importance)):
        raise TypeError(f"importance must be None or a function; got {importance!r}. {_CURE}")
    if y is None:
        raise ValueError("null_importance shuffles y, so y must not be None.")
    workers = Workers(n_jobs, verbose)
    data = _weighted_rows(estimator, Dataset.check(X, y, sample_weight, feature_names))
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
    order = np.arange(table.n_rows)
    if shuffle_y:
        np.random.RandomState(seed).shuffle(order)
    y = take_rows(data.y, order)
    if hasattr(y, "iloc"):
        y.index = data.y.index  # so that nothing can put it back in order by aligning it with X
    fitted = replace(trainer, data=replace(data, y=y)).seeded(seed).fit()
    if importance is None:
        cut = _cut_at_last_step(fitted, table, _CURE)
        inputs, sources = _inputs_of_model(cut, data)
        values = _own_importances(cut.rest, inputs)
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

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.ensemble import RandomForestRegressor
    >>> from permimp import corrected_impurity_importance
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
    >>> forest = RandomForestRegressor(10, min_samples_leaf=5)
    >>> result = corrected_impurity_importance(forest, X[["age", "bmi", "s5"]], y, random_state=0)
    >>> (result.importances_mean > 0.1).tolist()
    [False, True, True]
    """
    check_refittable(estimator)
    check_count("n_repeats", n_repeats)
    workers = Workers(n_jobs, verbose)
    data = _weighted_rows(estimator, Dataset.check(X, y, sample_weight, feature_names))
    groups = resolve_groups(feature_groups, data.table, data.names)
    rng = as_random_state(random_state)
    check_size("n_repeats", len(groups), n_repeats)
    last = final_estimator(estimator)
    _check_model(last)
    cut = PipelineCut([], estimator, data.table, np.arange(data.table.n_columns))
    if last is not estimator:
        fitted = Trainer.of(estimator, data).seeded(draw_seed(rng)).fit()
        cut = _cut_at_last_step(fitted, data.table, "Use permutation_importance instead.")
    inputs, sources = _inputs_of_model(cut, data)
    measure = partial(_less_shadows, Trainer.of(cut.rest, inputs))
    refits = workers.map(measure, [draw_seed(rng) for _ in range(n_repeats)])
    values = [_sum_by_group(v, sources, groups, data.table.n_columns) for v in refits]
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


def _inputs_of_model(cut: PipelineCut, data: Dataset) -> tuple[Dataset, Array]:
    """Return the features of the last step, and the column of X that each comes from."""
    inputs = replace(data, table=cut.table)
    qid = qid_column(cut.rest, inputs)
    if qid is None:
        return inputs, cut.sources
    features = np.delete(np.arange(cut.table.n_columns), qid)
    table = as_table(cut.table.select(features))
    return replace(with_qid_as_labels(cut.rest, inputs), table=table), cut.sources[features]


def _own_importances(model: Any, inputs: Dataset) -> Array:
    """Return ``feature_importances_``, or what ``coef_`` makes of each column's spread."""
    coef = _coefficients(model)
    if coef is not None and coef.shape[-1] == inputs.table.n_columns:
        scaler = StandardScaler(with_mean=False)
        scaler.fit(inputs.table.numeric(), sample_weight=inputs.weights)
        return np.abs(np.atleast_2d(coef)).sum(axis=0) * np.sqrt(scaler.var_.clip(0))
    importances = getattr(model, "feature_importances_", None)
    if importances is None:
        raise ValueError(
            f"{type(model).__name__} has neither feature_importances_ nor a coef_ for each "
            f"column. {_CURE}"
        )
    return np.asarray(importances, dtype=float)


def _coefficients(model: Any) -> Array | None:
    """Return the coefficients that the model predicts with. The last axis is the columns."""
    coef = getattr(model, "coef_", None)
    if coef is None:
        return None
    match prediction_kind(model):
        case "sksurv.CoxnetSurvivalAnalysis":  # it has a column for each penalty
            return coef[:, -1]
        case "sksurv.ComponentwiseGradientBoostingSurvivalAnalysis":  # the first is the intercept
            return coef[1:]
    return np.atleast_1d(coef.toarray() if sparse.issparse(coef) else coef)


def _weighted_rows(estimator: Any, data: Dataset) -> Dataset:
    """Leave out the rows of weight 0, or a shuffle would bring their values back."""
    if data.weights is None:
        return data
    if get_config()["enable_metadata_routing"] and declines_weights(final_estimator(estimator)):
        return replace(data, weights=None)
    return data if data.weights.all() else data.take(np.flatnonzero(data.weights))


def _sum_by_group(values: Array, sources: Array, groups: Groups, n_columns: int) -> Array:
    """Add up the values of the last step's inputs, by the group that each comes from."""
    by_column = np.bincount(sources, weights=values, minlength=n_columns)
    return np.array([by_column[columns].sum() for columns in groups.values()])
