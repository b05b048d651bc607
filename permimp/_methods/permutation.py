"""Permutation importance."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from narwhals.dependencies import is_dask_dataframe

from permimp._data import Dataset, resolve_groups
from permimp._data.partitions import Partitions
from permimp._engine.errors import asking_about_training_rows, without_errors
from permimp._engine.inputs import CheckedInputs, ShuffleOptions
from permimp._engine.partitions import PartitionedRows
from permimp._engine.reporting import deliver
from permimp._engine.shuffling import measure_shuffles
from permimp._refitting.fitting import Trainer
from permimp._refitting.folds import read_folds
from permimp._refitting.loop import Runner
from permimp._refitting.refits import Refits
from permimp._utils.seeds import as_random_state, draw_seed
from permimp._utils.workers import Workers


def permutation_importance(
    estimator: Any,
    X: Any,
    y: Any = None,
    *,
    scoring: Any = None,
    n_repeats: int | str = 5,
    n_jobs: int | None = None,
    random_state: Any = None,
    sample_weight: Any = None,
    max_samples: float = 1.0,
    tol: float | None = None,
    max_time: float | None = None,
    feature_groups: Any = None,
    feature_names: Any = None,
    groups: Any = None,
    sampler: Any = None,
    intervals: bool | str = "auto",
    per_row: bool = False,
    algorithm: str = "auto",
    verbose: int = 0,
) -> Any:
    """Measure how far a fitted model's score falls when each group of columns is shuffled.

    For the same ``random_state``, the numbers are those of scikit-learn's function of this name.
    An argument means the same in every other method that has it.

    Parameters
    ----------
    estimator : estimator, function or dict
        A fitted estimator, Pipeline, search or native booster. Or a function from X to
        predictions or probabilities, which needs ``scoring``. Or the dict from
        ``cross_validate(..., return_estimator=True, return_indices=True)``, with the same X and
        y: each model is measured on its held-out rows, and the folds are pooled.
    X : array, data frame, sparse matrix or list
        Rows that the model was not trained on, in whatever form it takes. X is never changed.
        A Dask DataFrame, with a Dask Series as y, is measured on the workers that hold it.
    y : array-like, optional
        The targets, if the metric has any.
    scoring : str, scorer, list or dict, optional
        As in scikit-learn. By default the estimator's own ``score``. For a classifier, ``"auto"``
        is log loss, or ROC AUC if the model rebalances its classes or has no probabilities.
    n_repeats : int or "exact", default=5
        How often to shuffle. ``"exact"`` gives the value that endless repeats converge to. It
        needs a metric that is a mean of per-row losses.
    n_jobs : int, optional
        The number of joblib workers. It changes no number.
    random_state : int, RandomState or Generator, optional
    sample_weight : array-like, optional
        Weights for the baseline and for every shuffled score.
    max_samples : int or float, default=1.0
        Measure only this count or share of the rows. The baseline is scored on them too.
    tol : float, optional
        Stop measuring a group once half its 95% interval is under ``tol`` times the largest
        importance. For a slow model, try 0.02. ``n_repeats`` and ``max_samples`` are then the most
        that a group may use, and ``importances`` has one column.
    max_time : float, optional
        Return after about this many seconds, with every group measured. The time goes to the
        widest intervals first.
    feature_groups : list, dict or function, optional
        Columns that move together, by name or position: a list such as ``["age", range(3, 9)]``,
        a dict from a name to such an item, or a function from X to either. Only these groups are
        measured, and they may overlap. By default each column is a group. An item may also be a
        compiled regular expression, or a callable such as ``make_column_selector``.
    feature_names : list of str, optional
        Names for the columns of an array.
    groups : array-like, optional
        A label for each row, such as a patient, shop or query. Each label is then one unit of
        evidence in the intervals and p-values. It changes no donor and no importance. A metric
        with a ``groups`` parameter gets the labels, and ``scoring="ndcg@10"`` ranks within them.
    sampler : sampler, optional
        Who donates values to whom. See ``permimp.samplers``.
    intervals : "auto" or bool, default="auto"
        ``"auto"`` gives standard errors where they take no extra predictions: for mean losses,
        accuracy, R², RMSE, ROC AUC, average precision, F1, precision, recall and MCC. True gives
        them for any metric, and even on rows that the model is seen to have been fitted on.
    per_row : bool, default=False
        Also keep each row's importance, for ``ImportanceResult.by``.
    algorithm : str, default="auto"
        ``"auto"`` takes the fastest that applies. ``"brute"``, ``"batched"``, ``"trees"``,
        ``"linear"``, ``"kernel"``, ``"neighbors"``, ``"pipeline"`` or ``"composite"`` is used, or
        refused with the reason.
    verbose : int, default=0
        1 shows a progress bar.

    Returns
    -------
    ImportanceResult
        Or, for several metrics, a dict of them by name.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Ridge
    >>> from permimp import permutation_importance
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
    >>> model = Ridge(alpha=0.01).fit(X[:300], y[:300])
    >>> groups = {"blood": ["s1", "s2", "s3", "s4", "s5", "s6"], "body": ["bmi", "bp"]}
    >>> result = permutation_importance(
    ...     model, X[300:], y[300:], feature_groups=groups, n_repeats="exact"
    ... )
    >>> result.names, result.importances_mean.round(2).tolist()
    (['blood', 'body'], [0.35, 0.4])
    """
    options = ShuffleOptions(
        n_repeats=n_repeats,
        max_samples=max_samples,
        tol=tol,
        max_time=max_time,
        sampler=sampler,
        intervals=intervals,
        per_row=per_row,
        algorithm=algorithm,
    )
    workers = Workers(n_jobs, verbose)
    if is_dask_dataframe(X) and not isinstance(estimator, Mapping):
        partitions = Partitions.check(X, y, sample_weight, feature_names, groups)
        rows = PartitionedRows(partitions, options, draw_seed(random_state))
        inputs = CheckedInputs.of(estimator, rows.sample, scoring, feature_groups, workers)
        return deliver(rows.measure(inputs), scoring)

    data = Dataset.check(X, y, sample_weight, feature_names, groups=groups)
    if not isinstance(estimator, Mapping):
        inputs = CheckedInputs.of(estimator, data, scoring, feature_groups, workers)
        with asking_about_training_rows(inputs, options) as note:
            results = measure_shuffles(inputs, options, draw_seed(random_state))
            results = without_errors(results, note())
        return deliver(results, scoring)

    # The output of cross_validate: its models are fitted already, on all the columns.
    folds = read_folds(estimator, data)
    models = list(estimator["estimator"])
    measured = resolve_groups(feature_groups, data.table, data.names)
    all_columns = np.arange(data.table.n_columns)
    refits = Refits(Trainer(None, data, {}), scoring, options, always_kept=all_columns)
    refits = refits.expecting(len(folds))
    rng = as_random_state(random_state)
    with Runner.open(workers, shares_workers=True) as run:
        results = refits.cross_validate_all(measured, folds, rng, run, models)
    return deliver(results, scoring)
