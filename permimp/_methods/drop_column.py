"""What the learner loses without a group."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from permimp._data import Dataset, Groups, resolve_groups
from permimp._engine.inputs import CheckedInputs
from permimp._engine.measurement import check_baselines
from permimp._engine.reporting import deliver, make_result, meaning_of
from permimp._inference.standard_errors import Evidence, SamplingVariance
from permimp._models.rankers import qid_column, with_queries
from permimp._refitting.fitting import Trainer, check_refittable, scorers_before_fit
from permimp._refitting.folds import make_folds
from permimp._refitting.loop import FoldTask, Runner, fit_and_measure, pool
from permimp._refitting.subsets import Fitted
from permimp._results.importance import ImportanceResult
from permimp._results.records import Errors, Meaning
from permimp._scoring.binding import Scoring
from permimp._scoring.metrics.metric import Metric
from permimp._scoring.resolve import auto_scoring, is_auto
from permimp._utils.arrays import Array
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
        5 folds by default. A count gives folds that are not shuffled.
    groups : array-like, optional
        A label for each row, for a splitter such as ``GroupKFold``. Each label is one unit of
        evidence in the intervals, and one query for a ranker.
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
    """
    check_refittable(estimator)
    if not isinstance(params, Mapping | None):
        raise TypeError(f"params must be None or a dict of parameters for fit; got {params!r}.")
    params = dict(params or {})
    workers = Workers(n_jobs, verbose)
    data = Dataset.check(X, y, sample_weight, feature_names, groups=groups)
    data = with_queries(estimator, data, params)
    measured = resolve_groups(feature_groups, data.table, data.names)
    folds = make_folds(cv, estimator, data, {"groups": groups})
    metrics = auto_scoring(estimator, data) if is_auto(scoring) else scoring
    scorers_before_fit(estimator, metrics, data)
    trainer = Trainer.of(estimator, data, params).seeded(draw_seed(random_state))

    # Each fold is fitted on all columns, and then once without each group.
    qid = qid_column(estimator, data)  # it is no feature, and no fit can do without it
    left_out = [np.arange(0), *(columns[columns != qid] for columns in measured.values())]
    tasks = [
        FoldTask(
            trainer=trainer,
            train=train,
            kept=np.delete(np.arange(data.table.n_columns), columns),
            measure=partial(_score, data, metrics, test),
        )
        for train, test in folds
        for columns in left_out
    ]
    by_fold = []
    with Runner.open(workers) as run:
        outcomes = fit_and_measure(tasks, run)
        for _, test in folds:
            held_out = data.take(test, table=data.table)
            by_metric = zip(*islice(outcomes, len(left_out)), strict=True)
            by_fold.append([_compare(measured, held_out, *scores) for scores in by_metric])
        next(outcomes, None)  # lets joblib finish
    results = pool(by_fold, folds, data, of_learner=True)
    return deliver(results, scoring)


@dataclass(frozen=True)
class _Score:
    """What a worker sends back about one metric of one fit."""

    name: str
    value: float
    meaning: Meaning
    influence: Array | None  # of each held-out row, if the metric has intervals

    @classmethod
    def of(cls, metric: Metric) -> "_Score":
        meaning = meaning_of(metric, quantity="{drop} in {metric} without the group")
        influence = metric.row_influence() if metric.has_influence else None
        return cls(metric.name, metric.baseline, meaning, influence)


def _score(
    data: Dataset, scoring: Any, test: Array, fitted: Fitted, workers: Workers
) -> list[_Score]:
    held_out = fitted.subset.take(data, test)
    inputs = CheckedInputs.of_groups(fitted.model, held_out, scoring, {}, workers)
    metrics = Scoring(inputs.scorers, inputs.model, held_out).bind_unshuffled()
    if len(fitted.subset.kept) == data.table.n_columns:
        check_baselines(metrics)
    return [_Score.of(metric) for metric in metrics]


def _compare(groups: Groups, data: Dataset, full: _Score, *without: _Score) -> ImportanceResult:
    """Return one fold's result for one metric."""
    influences = [score.influence for score in (full, *without) if score.influence is not None]
    if len(influences) == 1 + len(without):
        terms = influences[0] - np.array(influences[1:])
        errors = Errors.of(SamplingVariance.of(terms, terms.shape[1], Evidence.of(data)))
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
        rows=data.positions,
        meaning=full.meaning,
        errors=errors,
    )
