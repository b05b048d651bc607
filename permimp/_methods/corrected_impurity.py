"""Impurity importance, less that of a shuffled copy of each column."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from permimp._data import Dataset, resolve_groups
from permimp._engine.reporting import deliver, make_result
from permimp._models.columns import column_options
from permimp._models.own_importances import cut_at_last_step, sum_by_group
from permimp._models.pipelines.cut import PipelineCut
from permimp._models.wrappers import final_estimator
from permimp._refitting.fitting import Trainer, check_refittable
from permimp._results.importance import ImportanceResult
from permimp._results.records import Errors, Meaning
from permimp._utils.arrays import Array
from permimp._utils.checks import check_count, check_size
from permimp._utils.errors import listing
from permimp._utils.seeds import as_random_state, draw_seed
from permimp._utils.workers import Workers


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
        cut = cut_at_last_step(fitted, data.table, "Use permutation_importance instead.")
    measure = partial(_measure, Trainer.of(cut.rest, replace(data, table=cut.table)))
    refits = workers.map(measure, [draw_seed(rng) for _ in range(n_repeats)])
    values = [sum_by_group(v, cut.sources, groups, data.table.n_columns) for v in refits]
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


def _measure(trainer: Trainer, seed: int) -> Array:
    """Fit once, and return each column's importance less that of its shuffled copy."""
    table = trainer.data.table
    both = table.with_shadows(np.random.RandomState(seed).permutation(table.n_rows))
    fitted = trainer.seeded(seed).fit(X=both)
    real, shadow = np.split(np.asarray(fitted.feature_importances_, dtype=float), 2)
    return real - shadow
