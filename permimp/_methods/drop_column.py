"""What the learner loses without a group."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from permimp._data import Dataset, Groups, resolve_groups
from permimp._engine.measurement import check_baseline
from permimp._engine.reporting import deliver, make_result
from permimp._inference.standard_errors import Evidence, SamplingVariance, why_labels_are_too_few
from permimp._models.rankers import qid_column, with_queries
from permimp._refitting.fitting import Trainer, check_refittable
from permimp._refitting.folds import make_folds, without_zero_weights
from permimp._refitting.held_out import HeldOut, Score
from permimp._refitting.loop import FoldTask, Runner, fit_and_measure
from permimp._refitting.pooling import join_folds, widen_for_training
from permimp._results.importance import ImportanceResult
from permimp._results.records import Errors
from permimp._utils.seeds import draw_seed
from permimp._utils.workers import Workers


def drop_column_importance(
    estimator: Any,
    X: Any,
    y: Any = None,
    *,
    scoring: Any = None,
    cv: Any = None,
    groups: Any = None,
    sample_weight: Any = None,
    params: dict[str, Any] | None = None,
    feature_groups: Any = None,
    feature_names: Any = None,
    n_jobs: int | None = None,
    random_state: Any = None,
    verbose: int = 0,
) -> Any:
    """Refit without each group, and compare held-out scores on the same folds.

    If the estimator may refer to columns by name or position, as a ``ColumnTransformer`` does, the
    group is held at one of its values instead. If one of the two ways fails, the other is tried.
    The other arguments are those of ``permutation_importance``.

    Parameters
    ----------
    estimator : estimator
        It is cloned and fitted once per fold and group, and once more per fold.
    cv : None, int, splitter or iterable of splits
        As in ``PermutationImportance``. The default is 5 folds.
    groups : array-like, optional
        A label for each row, such as a patient. The default folds keep each label whole. It is
        one unit of evidence in the intervals, and one query for a ranker.
    params : dict, optional
        Parameters for each ``fit``, as in ``cross_validate``. Those with one entry per row are cut
        to the training rows.
    random_state : int, RandomState or Generator, optional
        Seeds the clones, if the estimator has no seed.

    Returns
    -------
    ImportanceResult
        With one column per fold. Its intervals are heuristic, and are for the learner rather than
        for one fit. For several metrics, a dict of them.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Ridge
    >>> from permimp import drop_column_importance
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
    >>> result = drop_column_importance(Ridge(alpha=0.01), X, y)
    >>> result.names[result.importances_mean.argmax()]
    'bmi'
    """
    check_refittable(estimator)
    if not isinstance(params, Mapping | None):
        raise TypeError(f"params must be None or a dict of parameters for fit; got {params!r}.")
    params = dict(params or {})
    workers = Workers(n_jobs, verbose)
    data = Dataset.check(X, y, sample_weight, feature_names, groups=groups)
    data = with_queries(estimator, data, params)
    measured = resolve_groups(feature_groups, data.table, data.names)
    trainer = Trainer.of(estimator, data, params).seeded(draw_seed(random_state))
    trainer, cv, split_params = without_zero_weights(trainer, cv, {"groups": groups})
    data = trainer.data
    folds = make_folds(cv, estimator, data, split_params)
    held_out = HeldOut.of(estimator, data, scoring, folds)

    # Each fold is fitted on all columns, and then once without each group.
    qid = qid_column(estimator, data)  # it is no feature, and no fit can do without it
    left_out = [np.arange(0), *(columns[columns != qid] for columns in measured.values())]
    subsets = [np.delete(np.arange(data.table.n_columns), columns) for columns in left_out]
    tasks = [
        FoldTask(trainer, train, kept, partial(held_out.score, test))
        for kept in subsets
        for train, test in folds
    ]
    with Runner.open(workers) as run:
        outcomes = fit_and_measure(tasks, run)
        # The scores are subsets × parts × metrics.
        scores = [held_out.join_scores(list(islice(outcomes, len(folds))), folds) for _ in subsets]
        next(outcomes, None)  # lets joblib finish

    by_part = [
        [_compare(measured, held_out, *of_metric) for of_metric in zip(*of_part, strict=True)]
        for of_part in zip(*scores, strict=True)
    ]
    results = [
        widen_for_training(parts[0], folds, of_learner=True)
        if held_out.together
        else join_folds(parts, folds, data, of_learner=True)
        for parts in zip(*by_part, strict=True)
    ]
    return deliver(results, scoring)


def _compare(groups: Groups, held_out: HeldOut, full: Score, *without: Score) -> ImportanceResult:
    """Return one part's result for one metric."""
    check_baseline(full.name, full.value)
    data = held_out.data
    part = data.take(full.rows, table=None if held_out.together else data.table)
    influences = [score.influence for score in (full, *without) if score.influence is not None]
    if len(influences) == 1 + len(without):
        terms = influences[0] - np.array(influences[1:])
        sampling = SamplingVariance.of(terms, terms.shape[1], Evidence.of(part))
        errors = Errors.of(sampling)
        if held_out.together:  # else the pooling of the parts sees to order and labels
            errors = Errors.of(sampling, widened=sampling.widened_for_order(part, groups))
            if reason := why_labels_are_too_few(part.labels):
                errors = errors.withheld(reason)
    else:
        errors = Errors(
            missing_because=f"drop_column_importance has none for the metric {full.name!r}. "
            'Use a common one, such as "neg_log_loss", "roc_auc" or "r2".'
        )
    return make_result(
        groups,
        np.array([[full.value - score.value] for score in without]),
        baseline=full.value,
        scoring=full.name,
        algorithm="refit",
        rows=part.positions,
        meaning=replace(full.meaning, quantity="{drop} in {metric} without the group"),
        errors=errors,
    )
