"""The meta-estimator that measures once, and selects by a threshold."""

import copy
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
from narwhals.dependencies import is_dask_dataframe
from sklearn.frozen import FrozenEstimator
from sklearn.utils.validation import check_is_fitted

from permimp._data import Dataset, Groups, Table, resolve_groups
from permimp._data.partitions import Partitions
from permimp._engine.errors import note_on_training_rows, without_errors
from permimp._engine.inputs import CheckedInputs, ShuffleOptions
from permimp._engine.partitions import PartitionedRows
from permimp._engine.reporting import deliver
from permimp._engine.shuffling import measure_shuffles, with_every_class
from permimp._estimators.base import BaseSelector, set_apart
from permimp._estimators.selection import Selection, by_column, clusters_of, find_stand_ins
from permimp._methods.oob import measure_out_of_bag
from permimp._models.bagging import check_bagged
from permimp._models.columns import ColumnsChanged
from permimp._models.wrappers import is_fitted, is_frozen, is_search
from permimp._refitting.fitting import (
    Trainer,
    check_one_metric,
    check_refittable,
    scorers_before_fit,
)
from permimp._refitting.folds import Folds, make_folds, without_zero_weights
from permimp._refitting.loop import Runner
from permimp._refitting.refits import Refits
from permimp._results.charts.selection import draw_kept
from permimp._results.importance import ImportanceResult
from permimp._utils.arrays import Array
from permimp._utils.checks import check_choice, is_integer
from permimp._utils.errors import warn
from permimp._utils.seeds import as_random_state, draw_seed, side_seed
from permimp._utils.workers import Workers

_CLUSTER_TIME = 0.2  # the share of max_time for the clusters, if there are any

_NEVER_REFITTED = (
    'With cv="prefit" the model is never fitted again, so it cannot work inside RFE or RFECV, '
    "which drop columns. There, pass an unfitted model and folds, such as cv=5."
)


class PermutationImportance(BaseSelector):
    """Measure a model's permutation importances, and select features by them.

    ``n_repeats``, ``max_samples``, ``tol``, ``max_time``, ``feature_groups``, ``sampler``,
    ``intervals``, ``algorithm``, ``n_jobs`` and ``verbose`` are those of
    ``permutation_importance``. Columns in no group are measured alone, after the groups.
    ``max_samples`` applies to each held-out part, and ``max_time`` does not count the fits.

    Parameters
    ----------
    estimator : estimator
        The model. It is cloned, unless ``cv="prefit"``.
    scoring : "auto", str, scorer or None, default="auto"
        One metric. ``"auto"`` is log loss for a classifier, or ROC AUC if it rebalances its classes
        or has no probabilities. For a search it is the search's metric, and else the model's own
        ``score``, which None always stands for.
    cv : None, int, splitter, iterable of splits, "prefit" or "oob"
        With folds, a clone is fitted on each training part and measured on its held-out part. A
        count, 5 by default, keeps each label of ``groups`` whole, or else deals runs of
        neighbouring rows to the folds. ``"prefit"`` measures the given model on the given rows,
        and so does ``None`` for a ``FrozenEstimator``. ``"oob"`` fits a bagged ensemble once and
        uses its out-of-bag rows.
    refit : bool, default=True
        After the folds, fit ``estimator_`` on all rows. If False, this is a plain selector.
    threshold : "auto", float, str or None, default="auto"
        ``"auto"`` keeps the groups that stand out from noise, and the best of each cluster of
        correlated groups that matters as a whole. A number keeps those whose mean importance is
        above it. Also ``"mean"``, ``"median"``, a multiple such as ``"1.5*mean"``, or None for no
        limit.
    max_features : int or float, optional
        Keep at most this count or share of the groups, best first.
    min_features : int, default=1
        Keep at least this many groups, whether or not they pass.
    alpha : float, optional
        Keep only groups whose Benjamini-Hochberg p-value is at most this.
    always_keep : list, optional
        Columns or groups, by name or position, that are in the selection whatever happens. They
        are never shuffled, and count towards neither limit.
    random_state : int, RandomState or Generator, optional
        Seeds the shuffles, and the model if it has no seed of its own.

    Attributes
    ----------
    result_ : ImportanceResult
        The signed importance of each group, but for those that are always kept.
    support_ : ndarray of shape (n_features_in_,)
        Whether each column is kept.
    ranking_ : ndarray of shape (n_features_in_,)
        1 for a kept column, 2 for those of the best group that is dropped, and so on.
    order_ : list of str
        The names of all groups, best first, after those that are always kept.
    feature_importances_ : ndarray of shape (n_features_in_,)
        For each column, its best group's mean, clipped at 0: ``SelectFromModel`` and ``RFE``
        ignore the sign, and would take a negative value as important. It is 0 if always kept.
    feature_importances_std_ : ndarray of shape (n_features_in_,)
        That group's standard deviation over folds and repeats.
    estimator_ : estimator
        The model that predicts. It takes all the columns.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Ridge
    >>> from permimp import PermutationImportance
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
    >>> selector = PermutationImportance(Ridge(alpha=0.01), max_features=2, random_state=0)
    >>> list(selector.fit(X, y).transform(X).columns)
    ['bmi', 's5']
    """

    _to_keep_more = "Lower threshold, or raise alpha or min_features."
    _always_kept: Groups | None = None
    _stand_ins: Collection[str] = ()
    max_time: float | None = None  # for a selector that an older version pickled

    def __init__(
        self,
        estimator: Any,
        *,
        scoring: Any = "auto",
        cv: Any = None,
        refit: bool = True,
        n_repeats: int | str = 5,
        max_samples: float = 1.0,
        tol: float | None = None,
        max_time: float | None = None,
        feature_groups: Any = None,
        sampler: Any = None,
        threshold: float | str | None = "auto",
        max_features: float | None = None,
        min_features: int = 1,
        alpha: float | None = None,
        always_keep: Any = None,
        intervals: bool | str = "auto",
        algorithm: str = "auto",
        n_jobs: int | None = None,
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        self.estimator = estimator
        self.scoring = scoring
        self.cv = cv
        self.refit = refit
        self.n_repeats = n_repeats
        self.max_samples = max_samples
        self.tol = tol
        self.max_time = max_time
        self.feature_groups = feature_groups
        self.sampler = sampler
        self.threshold = threshold
        self.max_features = max_features
        self.min_features = min_features
        self.alpha = alpha
        self.always_keep = always_keep
        self.intervals = intervals
        self.algorithm = algorithm
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    @property
    def _mode(self) -> str:
        if self.cv is None and is_frozen(self.estimator):
            return "prefit"
        return self.cv if isinstance(self.cv, str) and self.cv in ("prefit", "oob") else "folds"

    @property
    def _selection(self) -> Selection:
        return Selection(
            threshold=self.threshold,
            max_features=self.max_features,
            min_features=self.min_features,
            alpha=self.alpha,
            stand_ins=self._stand_ins,
        )

    def fit(
        self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None, **params: Any
    ) -> Self:
        """Measure the importances and choose the features.

        Without metadata routing, ``sample_weight`` goes to the scorer and to each ``fit`` (a
        Pipeline's last step), ``groups`` to the folds, and ``params`` to each ``fit``, cut to
        its rows. With routing, each goes to whichever of the three asks for it. Either way, each
        label in ``groups`` counts as one unit of evidence, and is one query for a ranker. Rows of
        weight 0 are left out.
        """
        check_choice("refit", self.refit, (True, False))
        check_one_metric(self.scoring)
        if self._mode != "prefit":
            check_refittable(self.estimator)
        workers = Workers(self.n_jobs, self.verbose)
        rng = as_random_state(self.random_state)
        options = self._options()
        partitioned = None
        if self._mode == "prefit" and is_dask_dataframe(X):  # its sample stands in for the checks
            partitions = Partitions.check(X, y, sample_weight, None, groups)
            partitioned = PartitionedRows(partitions, options, draw_seed(rng))
            sample = partitioned.sample
            X, y, sample_weight = sample.table.native, sample.y, sample.weights
        trainer, split_params = self._route(X, y, sample_weight, groups, params)
        trainer, cv, split_params = without_zero_weights(trainer, self.cv, split_params)
        if self._mode != "prefit" and self.random_state is not None:
            trainer = trainer.seeded(side_seed(rng))
        data = trainer.data
        all_groups = resolve_groups(self.feature_groups, data.table, data.names, complete=True)
        always_kept, candidates = set_apart(self.always_keep, all_groups, self.estimator, data)
        self._selection.check(len(candidates))
        clusters = clusters_of(data, candidates) if self._selection.is_auto else []

        with Runner.open(workers, shares_workers=True, shown=self._mode == "folds") as run:
            if self._mode == "prefit":
                model = self.estimator
                measure = partial(self._measure_prefit, data, partitioned, rng, workers)
            elif self._mode == "oob":
                model = self._fit_bagged(trainer)
                measure = partial(self._measure_out_of_bag, model, data, rng, workers)
            else:
                self._warn_if_fitted()
                folds = make_folds(cv, self.estimator, data, split_params)
                refits = Refits.of(trainer, self.scoring, options, candidates, all_groups)
                refits = refits.expecting(len(folds))
                models = refits.fit_each(folds, run) if clusters else []
                measure = partial(_measure_in_folds, refits, folds, models, rng, run)

            share = 1 - _CLUSTER_TIME if clusters else 1
            result = measure(_with_time(options, share), candidates)
            measure_clusters = partial(measure, _with_time(options, _CLUSTER_TIME))
            stand_ins = find_stand_ins(result, candidates, clusters, measure_clusters)
        if self._mode == "folds":
            model = trainer.fit() if self.refit else None

        means, stds = by_column(result, data.table.n_columns)
        self._store(
            data,
            result_=deliver([result]),
            feature_importances_=means,
            feature_importances_std_=stds,
            estimator_=model,
        )
        self._always_kept = always_kept
        self._stand_ins = stand_ins
        return self

    def _measure_prefit(
        self,
        data: Dataset,
        partitioned: PartitionedRows | None,
        rng: Any,
        workers: Workers,
        options: ShuffleOptions,
        groups: Groups,
    ) -> ImportanceResult:
        try:
            inputs = CheckedInputs.of_groups(self.estimator, data, self.scoring, groups, workers)
        except ColumnsChanged as error:
            raise ValueError(f"{error} {_NEVER_REFITTED}") from None
        if partitioned is None:
            seed = draw_seed(rng)
            results = measure_shuffles(*with_every_class(inputs, options, seed), seed)
            results = without_errors(results, note_on_training_rows(inputs, options))
        else:
            results = partitioned.measure(inputs)
        check_one_metric(self.scoring, results)
        return results[0]

    def _fit_bagged(self, trainer: Trainer) -> Any:
        check_bagged(self.estimator)
        if trainer.data.labels is not None:
            raise ValueError(
                'cv="oob" cannot keep the labels of groups whole: a member is fitted on other rows '
                "of the same label as its out-of-bag rows, which leaks. Use folds, such as cv=5."
            )
        scorers_before_fit(self.estimator, self.scoring, trainer.data)
        return trainer.fit()

    def _measure_out_of_bag(
        self,
        model: Any,
        data: Dataset,
        rng: Any,
        workers: Workers,
        options: ShuffleOptions,
        groups: Groups,
    ) -> ImportanceResult:
        inputs = CheckedInputs.of_groups(model, data, self.scoring, groups, workers)
        results = measure_out_of_bag(inputs, options.n_repeats, rng, None, options.algorithm)
        check_one_metric(self.scoring, results)
        return results[0]

    def _warn_if_fitted(self) -> None:
        if self.cv is not None or not is_fitted(self.estimator):
            return
        if is_search(self.estimator):
            warn(
                "The search is already fitted, but it will be run again in each of 5 folds. To "
                "measure its best candidates on its own folds, call search_importance; to keep "
                "the folds, pass cv=5."
            )
        else:
            warn(
                "The estimator is already fitted, but clones of it will be fitted in 5 folds. "
                'To measure it as it is, pass cv="prefit"; to keep the folds, pass cv=5.'
            )

    def _options(self) -> ShuffleOptions:
        options = ShuffleOptions(
            n_repeats=self.n_repeats,
            max_samples=self.max_samples,
            tol=self.tol,
            max_time=self.max_time,
            sampler=self.sampler,
            intervals=self.intervals,
            algorithm=self.algorithm,
        )
        if self._mode == "oob":
            self._check_out_of_bag_options(options)
        if self.alpha is None:
            return options
        if not self.intervals:
            raise ValueError('alpha needs p-values, but intervals=False. Use intervals="auto".')
        return replace(options, intervals=True)

    def _check_out_of_bag_options(self, options: ShuffleOptions) -> None:
        refused = {
            "alpha": self.alpha is not None,
            "tol or max_time": options.stops_early,
            "intervals=True": self.intervals is True,
            'n_repeats="exact"': options.exact,
            "sampler": self.sampler is not None and repr(self.sampler) != "Shuffle()",
            "max_samples": is_integer(self.max_samples) or self.max_samples != 1.0,
        }
        for option, is_given in refused.items():
            if is_given:
                raise ValueError(
                    f'{option} does not work with cv="oob", which shuffles each member\'s own '
                    "rows and has no p-values. Drop it, or use folds."
                )

    # These three follow the rule of selection, which may be changed after fit.

    @property
    def order_(self) -> list[str]:
        """The names of all groups, best first, after those that are always kept."""
        check_is_fitted(self)
        order, _ = self._selection.choose(self.result_)
        return [*(self._always_kept or {}), *order]

    @property
    def ranking_(self) -> Array:
        """1 for a kept column, 2 for those of the best group that is dropped, and so on."""
        check_is_fitted(self)
        order, n_kept = self._selection.choose(self.result_)
        ranking = np.ones(self.n_features_in_, dtype=int)
        # The worst group comes first, so that a column in two groups ends with the better rank.
        for place, name in reversed(list(enumerate(order, start=1))):
            ranking[self.result_.groups[name]] = 1 + max(0, place - n_kept)
        for columns in (self._always_kept or {}).values():
            ranking[columns] = 1
        return ranking

    @property
    def support_(self) -> Array:
        """Whether each column is kept."""
        return self.ranking_ == 1

    def _get_support_mask(self) -> Array:
        return self.support_

    def plot(self, ax: Any = None) -> Any:
        """Draw the importances of the kept groups and of the next best, and return the axes."""
        check_is_fitted(self)
        order, n_kept = self._selection.choose(self.result_)
        return draw_kept(self.result_, order[:n_kept], ax)

    def _checked(self, X: Any) -> Table:
        table = super()._checked(X)
        self._let_model_refuse(table)
        return table

    def _let_model_refuse(self, table: Table) -> None:
        """If X has NaN or infinity, predict one such row, so that the model can raise its error.

        Tags cannot say whether it would, because those of a Pipeline ignore its imputer.
        """
        if not hasattr(self, "predict") or self.__sklearn_tags__().input_tags.allow_nan:
            return
        odd_rows = np.arange(0)
        with suppress(ValueError, TypeError):  # X is not numeric
            sums = table.numeric().sum(axis=1)
            odd_rows = np.flatnonzero(~np.isfinite(sums))
        if len(odd_rows):
            self.estimator_.predict(table.rows(odd_rows[:1]))

    def __sklearn_clone__(self) -> Self:
        """A prefit model is frozen, so that it is still fitted in the clone."""
        source = copy.copy(self)
        model = self.estimator
        if self._mode == "prefit" and hasattr(model, "fit") and not is_frozen(model):
            source.estimator = FrozenEstimator(model)
        return BaseSelector.__sklearn_clone__(source)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "result_")


PermutationImportance.__module__ = "permimp"


def _with_time(options: ShuffleOptions, share: float) -> ShuffleOptions:
    return replace(options, max_time=options.max_time and options.max_time * share)


def _measure_in_folds(
    refits: Refits,
    folds: Folds,
    models: list[Any],
    rng: Any,
    run: Runner,
    options: ShuffleOptions,
    groups: Groups,
) -> ImportanceResult:
    return replace(refits, options=options).cross_validate(groups, folds, rng, run, models)
