"""The meta-estimator that measures once, and selects by a threshold."""

import copy
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.frozen import FrozenEstimator
from sklearn.utils.validation import check_is_fitted

from permimp._data import Table, resolve_groups
from permimp._engine.inputs import CheckedInputs
from permimp._engine.options import ShuffleOptions
from permimp._engine.out_of_bag import measure_out_of_bag
from permimp._engine.reporting import deliver
from permimp._engine.shuffling import measure_shuffles
from permimp._estimators.base import BaseSelector
from permimp._estimators.selection import Selection, by_column
from permimp._models.bagging import check_bagged
from permimp._models.columns import ColumnsChanged
from permimp._models.kinds import is_fitted
from permimp._models.wrappers import is_frozen
from permimp._refitting.fitting import check_one_metric, check_refittable, scorers_before_fit
from permimp._refitting.folds import CrossValidation, make_folds
from permimp._utils.arrays import Array
from permimp._utils.checks import check_choice, is_integer
from permimp._utils.errors import warn
from permimp._utils.seeds import as_random_state, draw_seed
from permimp._utils.workers import Workers

_NEVER_REFITTED = (
    'With cv="prefit" the model is never fitted again, so it cannot work inside RFE or RFECV, '
    "which drop columns. There, pass an unfitted model and folds, such as cv=5."
)


class PermutationImportance(BaseSelector):
    """Measure a model's permutation importances, and select features by them.

    ``scoring`` (one metric), ``n_repeats``, ``max_samples``, ``feature_groups``, ``sampler``,
    ``intervals``, ``algorithm``, ``n_jobs``, ``random_state`` and ``verbose`` are those of
    ``permutation_importance``. Columns in no group are measured alone, after the groups.
    ``max_samples`` applies to each held-out part, and ``random_state`` seeds only the shuffles.

    Parameters
    ----------
    estimator : estimator
        The model. It is cloned, unless ``cv="prefit"``.
    cv : None, int, splitter, iterable of splits, "prefit" or "oob"
        With folds (5 by default), a clone is fitted on each training part and measured on its
        held-out part. ``"prefit"`` measures the given model on the given rows, and so does
        ``None`` for a ``FrozenEstimator``. ``"oob"`` fits a bagged ensemble once and uses its
        out-of-bag rows.
    refit : bool, default=True
        After the folds, fit ``estimator_`` on all rows. If False, this is a plain selector.
    threshold : float, str or None, default=0.0
        Keep the groups whose mean importance is above it. Also ``"mean"``, ``"median"``, a
        multiple such as ``"1.5*mean"``, or None for no limit.
    max_features : int, optional
        Keep at most this many groups, best first.
    min_features : int, default=1
        Keep at least this many groups, whether or not they pass.
    alpha : float, optional
        Keep only groups whose Benjamini-Hochberg p-value is at most this.

    Attributes
    ----------
    result_ : ImportanceResult
        The signed importance of each group.
    feature_importances_ : ndarray of shape (n_features_in_,)
        For each column, its best group's mean, clipped at 0: ``SelectFromModel`` and ``RFE``
        ignore the sign, and would take a negative value as important.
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

    def __init__(
        self,
        estimator: Any,
        *,
        scoring: Any = None,
        cv: Any = None,
        refit: bool = True,
        n_repeats: int | str = 5,
        max_samples: float = 1.0,
        feature_groups: Any = None,
        sampler: Any = None,
        threshold: float | str | None = 0.0,
        max_features: int | None = None,
        min_features: int = 1,
        alpha: float | None = None,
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
        self.feature_groups = feature_groups
        self.sampler = sampler
        self.threshold = threshold
        self.max_features = max_features
        self.min_features = min_features
        self.alpha = alpha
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
        return Selection(self.threshold, self.max_features, self.min_features, self.alpha)

    def fit(
        self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None, **params: Any
    ) -> Self:
        """Measure the importances and choose the features.

        Without metadata routing, ``sample_weight`` goes to the scorer and to each ``fit`` (a
        Pipeline's last step), ``groups`` to the splitter, and ``params`` to each ``fit``, cut to
        its rows. With routing, each goes to whichever of the three asks for it.
        """
        check_choice("refit", self.refit, (True, False))
        check_one_metric(self.scoring)
        if self._mode != "prefit":
            check_refittable(self.estimator)
        workers, rng = Workers(self.n_jobs, self.verbose), as_random_state(self.random_state)
        options = self._options()
        trainer, split_params = self._route(X, y, sample_weight, groups, params)
        data = trainer.data
        found = resolve_groups(self.feature_groups, data.table, data.names, complete=True)
        self._selection.check(len(found))

        model = self.estimator
        if self._mode == "prefit":
            try:
                inputs = CheckedInputs.of_groups(model, data, self.scoring, found, workers)
            except ColumnsChanged as error:
                raise ValueError(f"{error} {_NEVER_REFITTED}") from None
            results, several = measure_shuffles(inputs, options, draw_seed(rng))
        elif self._mode == "oob":
            check_bagged(model)
            scorers_before_fit(model, self.scoring, data)
            model = trainer.fit()
            inputs = CheckedInputs.of_groups(model, data, self.scoring, found, workers)
            results = measure_out_of_bag(inputs, options.n_repeats, rng, None, self.algorithm)
            several = len(results) > 1
        else:
            if self.cv is None and is_fitted(model):
                warn(
                    "The estimator is already fitted, but clones of it will be fitted in 5 folds. "
                    'To measure it as it is, pass cv="prefit"; to keep the folds, pass cv=5.'
                )
            folds = make_folds(self.cv, model, data, split_params)
            validation = CrossValidation(data, folds, found, self.scoring, options, workers)
            results, several = validation.measure(validation.fit(trainer), rng)
            model = trainer.fit() if self.refit else None
        check_one_metric(self.scoring, several)

        result = deliver(results, several=False)
        means, stds = by_column(result, data.table.n_columns)
        self._store(
            data,
            result_=result,
            feature_importances_=means,
            feature_importances_std_=stds,
            estimator_=model,
        )
        return self

    def _options(self) -> ShuffleOptions:
        options = ShuffleOptions(
            self.n_repeats, self.max_samples, self.sampler, self.intervals, False, self.algorithm
        )
        if self._mode == "oob":
            refused = {
                "alpha": self.alpha is not None,
                "intervals=True": self.intervals is True,
                'n_repeats="exact"': options.exact,
                "sampler": self.sampler is not None and repr(self.sampler) != "Shuffle()",
                "max_samples": is_integer(self.max_samples) or self.max_samples != 1.0,
            }
            for option in (option for option, given in refused.items() if given):
                raise ValueError(
                    f'{option} does not work with cv="oob", which shuffles each member\'s own '
                    "rows and has no p-values. Drop it, or use folds."
                )
        if self.alpha is None:
            return options
        if not self.intervals:
            raise ValueError('alpha needs p-values, but intervals=False. Use intervals="auto".')
        return replace(options, intervals=True)

    def _get_support_mask(self) -> Array:
        check_is_fitted(self)
        self._selection.check(len(self.result_.names))
        return self._selection.support(self.result_, self.n_features_in_)

    def _checked(self, X: Any) -> Table:
        table = super()._checked(X)
        self._let_model_refuse(table)
        return table

    def _let_model_refuse(self, table: Table) -> None:
        """Predict one row with NaN or infinity. Tags cannot tell: a Pipeline's ignore imputers."""
        if not hasattr(self, "predict") or self.__sklearn_tags__().input_tags.allow_nan:
            return
        odd = np.arange(0)
        with suppress(ValueError, TypeError):  # X is not numeric
            values = table.numeric()
            sums = values @ np.zeros(table.n_columns) if sparse.issparse(values) else values.sum(1)
            odd = np.flatnonzero(~np.isfinite(sums))
        if len(odd):
            self.estimator_.predict(table.rows(odd[:1]))

    def __sklearn_clone__(self) -> Self:
        twin = copy.copy(self)
        if (
            self._mode == "prefit"
            and hasattr(twin.estimator, "fit")
            and not is_frozen(twin.estimator)
        ):
            twin.estimator = FrozenEstimator(twin.estimator)
        return BaseEstimator.__sklearn_clone__(twin)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "result_")


PermutationImportance.__module__ = "permimp"
