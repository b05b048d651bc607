"""What the learner loses without a group."""

from functools import partial
from itertools import product
from typing import Any

import numpy as np

from permimp._data import Dataset, Groups, resolve_groups
from permimp._engine.inputs import CheckedInputs
from permimp._engine.measurement import check_baselines
from permimp._engine.reporting import deliver, make_result, meaning_of
from permimp._inference.standard_errors import Evidence, SamplingVariance
from permimp._refitting.fitting import (
    Trainer,
    check_refittable,
    scorers_before_fit,
)
from permimp._refitting.folds import Folds, make_folds
from permimp._refitting.pooling import join_folds
from permimp._refitting.subsets import fit_subset
from permimp._results.importance import ImportanceResult
from permimp._results.records import Errors
from permimp._scoring.binding import Scoring
from permimp._scoring.metrics.metric import Metric
from permimp._scoring.resolve import is_several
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
    feature_groups: Any = None,
    feature_names: Any = None,
    n_jobs: int | None = None,
    random_state: Any = None,
    verbose: int = 0,
) -> Any:
    """Refit without each group, and compare held-out scores on the same folds.

    If the estimator may refer to columns by name or position, as a ``ColumnTransformer`` does, the
    group is held at one of its values instead. The other arguments are those of
    ``permutation_importance``.

    Parameters
    ----------
    estimator : estimator
        It is cloned and fitted once per fold and group, and once more per fold.
    cv : None, int, splitter or iterable of splits
        5 folds by default.
    groups : array-like, optional
        The labels of the rows, for a splitter such as ``GroupKFold``.
    random_state : int, RandomState or Generator, optional
        Seeds the clones, if the estimator has no seed.

    Returns
    -------
    ImportanceResult
        With one column per fold. Its intervals are heuristic, and are for the learner rather than
        for one fit. For several metrics, a dict of them.
    """
    check_refittable(estimator)
    workers, data = (
        Workers(n_jobs, verbose),
        Dataset.check(X, y, sample_weight, feature_names, groups=groups),
    )
    found = resolve_groups(feature_groups, data.table, data.names)
    folds = make_folds(cv, estimator, data, {"groups": groups})
    scorers_before_fit(estimator, scoring, data)
    trainer = Trainer.of(estimator, data, groups).seeded(draw_seed(random_state))
    score = partial(_score, trainer, scoring, folds)
    tasks = list(product(range(len(folds)), [np.arange(0), *found.values()]))
    done, by_fold = workers.map(score, tasks), []
    for _, test in folds:
        full = next(done)
        without = [next(done) for _ in found]
        by_fold.append(
            [
                _compare(found, data.take(test, table=data.table), *scores)
                for scores in zip(full, *without, strict=True)
            ]
        )
    next(done, None)  # lets joblib and the progress bar close
    results = [
        join_folds(parts, folds, data.labels, of_learner=True)
        for parts in zip(*by_fold, strict=True)
    ]
    return deliver(results, is_several(scoring) or len(results) > 1)


def _score(
    trainer: Trainer, scoring: Any, folds: Folds, task: tuple[int, Array]
) -> list[dict[str, Any]]:
    """Fit one fold without some columns, and describe each metric on its other part."""
    (train, test), columns = folds[task[0]], task[1]
    kept = np.setdiff1d(np.arange(trainer.data.table.n_columns), columns)
    fitted, subset = fit_subset(trainer, kept, train)
    held_out = subset.take(trainer.data, test)
    inputs = CheckedInputs.of_groups(fitted, held_out, scoring, {}, Workers())
    metrics = Scoring(inputs.scorers, inputs.model, held_out).bind_unshuffled()
    return [_describe(metric) for metric in (metrics if len(columns) else check_baselines(metrics))]


def _describe(metric: Metric) -> dict[str, Any]:
    meaning = meaning_of(metric, quantity="{drop} in {metric} without the group")
    facts = {"name": metric.name, "score": metric.baseline, "meaning": meaning}
    return facts | ({"influence": metric.row_influence()} if metric.has_influence else {})


def _compare(
    groups: Groups, data: Dataset, full: dict[str, Any], *without: dict[str, Any]
) -> ImportanceResult:
    if all("influence" in facts for facts in (full, *without)):
        terms = np.array([full["influence"] - other["influence"] for other in without])
        errors = Errors.of(SamplingVariance.of(terms, terms.shape[1], Evidence.of(data)))
    else:
        errors = Errors(
            missing_because=f"drop_column_importance has none for the metric {full['name']!r}. "
            'Use a common one, such as "neg_log_loss", "roc_auc" or "r2".'
        )
    return make_result(
        groups,
        np.array([[full["score"] - other["score"]] for other in without]),
        baseline=full["score"],
        scoring=full["name"],
        algorithm="refit",
        rows=data.positions,
        meaning=full["meaning"],
        errors=errors,
    )
