"""The base of the selectors that fit many times, and then predict from the kept columns."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.utils.validation import check_is_fitted

from permimp._data import Dataset, Groups, Table, as_table, resolve_groups
from permimp._data.constants import add_constants
from permimp._data.groups import check_disjoint
from permimp._engine.inputs import ShuffleOptions
from permimp._estimators.base import BaseSelector, set_apart
from permimp._models.wrappers import is_frozen, layers
from permimp._refitting.fitting import Trainer, check_one_metric, check_refittable, is_classifier
from permimp._refitting.folds import FoldSource, split_target, without_zero_weights
from permimp._refitting.loop import Fitted, Runner, Subset, fit_subset
from permimp._refitting.refits import Refits
from permimp._utils.arrays import Array
from permimp._utils.checks import check_choice
from permimp._utils.errors import listing, warn
from permimp._utils.seeds import as_random_state, draw_seed
from permimp._utils.workers import Workers

_CHANCE_CONCORDANCE = 0.5  # the score of a survival model that gives all rows one risk


@dataclass(frozen=True, kw_only=True)
class SelectionJob:
    """What a rule of selection works with."""

    groups: Groups  # the candidates: all but those that are always kept
    refits: Refits
    cv: FoldSource
    rng: np.random.RandomState
    run: Runner


class RefittingSelector(BaseSelector):
    """A subclass adds its rule, as ``_select``."""

    feature_groups: Any
    n_repeats: int | str
    sampler: Any
    algorithm: str
    n_jobs: int | None
    random_state: Any
    verbose: int

    _needs_p_values: ClassVar[bool]
    _constants: Any = None  # one row like X, with the values that dropped columns are held at

    @abstractmethod
    def _select(self, job: SelectionJob) -> tuple[dict[str, int], dict[str, Any]]:
        """Return the rank of each candidate, which is 1 if it is kept, and the fitted attributes.

        One of these is ``order_``, the names of the candidates, best first.
        """

    def _order_of_old_fit(self) -> list[str] | None:
        """Derive ``order_`` for a selector that was pickled without it, if that can be done."""
        return None

    def fit(
        self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None, **params: Any
    ) -> Self:
        """Choose the features, and with ``refit`` fit ``estimator_`` on them.

        Without metadata routing, ``sample_weight`` goes to the scorer and to each ``fit`` (a
        Pipeline's last step), ``groups`` to the folds, and ``params`` to each ``fit``, cut to
        its rows. With routing, each goes to whichever of the three asks for it. Either way, each
        label in ``groups`` counts as one unit of evidence, and is one query for a ranker. Rows of
        weight 0 are left out.
        """
        self._check_params()
        workers = Workers(self.n_jobs, self.verbose)
        rng = as_random_state(self.random_state)
        options = ShuffleOptions(
            n_repeats=self.n_repeats,
            max_samples=self.max_samples,
            tol=self.tol,
            sampler=self.sampler,
            intervals=self._needs_p_values or (self.tol is not None and "auto"),
            algorithm=self.algorithm,
        )
        trainer, split_params = self._route(X, y, sample_weight, groups, params)
        trainer, cv, split_params = without_zero_weights(trainer, self.cv, split_params)
        trainer = trainer.seeded(draw_seed(rng))
        data = trainer.data
        cv = FoldSource.of(cv, self.estimator, data, split_params)
        all_groups = self._groups(data)
        check_disjoint(all_groups, data.names)
        always_kept, candidates = set_apart(self.always_keep, all_groups, self.estimator, data)
        refits = Refits.of(trainer, self.scoring, options, candidates, always_kept)
        with Runner.open(workers) as run:
            job = SelectionJob(groups=candidates, refits=refits, cv=cv, rng=rng, run=run)
            ranks, attributes = self._select(job)
        attributes["order_"] = [*always_kept, *attributes["order_"]]

        ranking = np.ones(data.table.n_columns, dtype=int)
        for name, columns in candidates.items():
            ranking[columns] = ranks[name]
        support = ranking == 1
        kept = np.flatnonzero(support)
        if not len(kept):
            warn(f"No features were selected. {self._to_keep_more}")
        model, subset = _refit(trainer, kept) if self.refit else Fitted(None, Subset(kept))
        self._store(data, support_=support, ranking_=ranking, estimator_=model, **attributes)
        self._constants = subset.constants
        return self

    def _check_params(self) -> None:
        check_choice("refit", self.refit, (True, False))
        check_one_metric(self.scoring)
        if isinstance(self.cv, str):
            raise ValueError(
                f"{type(self).__name__} fits the model in folds, so cv must be None, a count, a "
                f'splitter or an iterable of splits; got {self.cv!r}. For "prefit" or "oob", use '
                "PermutationImportance."
            )
        frozen = [layer for layer, _ in layers(self.estimator) if is_frozen(layer)]
        check_refittable(frozen[0] if frozen else self.estimator)

    def _groups(self, data: Dataset) -> Groups:
        return resolve_groups(self.feature_groups, data.table, data.names, complete=True)

    def _get_support_mask(self) -> Array:
        check_is_fitted(self)
        return self.support_

    def transform(self, X: Any) -> Any:
        """Return the selected columns. X has all the columns, or is a frame of the kept ones."""
        table = self._only_kept_columns(X)
        return super().transform(X) if table is None else table.native

    def _ask_model(self, method: str, X: Any, *args: Any, **params: Any) -> Any:
        if method == "score" and not self._get_support_mask().any() and _is_survival(args[0]):
            return _CHANCE_CONCORDANCE
        return super()._ask_model(method, X, *args, **params)

    def _model_input(self, X: Any) -> Any:
        table = self._only_kept_columns(X)
        kept = np.flatnonzero(self.support_)
        if table is None:
            return Subset(kept, self._constants).of(self._checked(X))
        if self._constants is None:
            return table.native
        return add_constants(table, kept, as_table(self._constants))

    def _checked(self, X: Any) -> Table:
        check_is_fitted(self)
        try:
            return super()._checked(X)
        except ValueError as error:
            if not hasattr(self, "feature_names_in_"):
                raise
            names = listing(self.feature_names_in_[self.support_].tolist())
            raise ValueError(
                f"{error}\nPass all the columns of fit, or a frame of just the kept ones: {names}."
            ) from None

    def _only_kept_columns(self, X: Any) -> Table | None:
        """If X is a frame of just the kept columns, return them in the order of ``fit``."""
        check_is_fitted(self)
        if not hasattr(self, "feature_names_in_") or self.support_.all():
            return None
        table = as_table(X)
        names = self.feature_names_in_[self.support_]
        positions = {label: j for j, label in enumerate(table.labels or ())}
        if not positions or positions.keys() != set(names):
            return None
        return as_table(table.select(np.array([positions[name] for name in names])))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "support_" in state and "order_" not in state:
            order = self._order_of_old_fit()
            if order is not None:
                self.order_ = order

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "support_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.no_validation = True  # the model checks the kept columns, and the rest are not read
        return tags


def _is_survival(y: Any) -> bool:
    return isinstance(y, np.ndarray) and bool(y.dtype.names)


def _refit(trainer: Trainer, kept: Array) -> Fitted:
    """Fit on all rows. With no columns, the model is a dummy."""
    data = trainer.data
    if len(kept):
        return fit_subset(trainer, kept, np.arange(data.table.n_rows))
    y = split_target(data)
    if y is None or _is_survival(y):  # without y, or for survival times, all rows get the same 0
        y = np.zeros(data.table.n_rows, dtype=int)
        dummy = DummyClassifier()
    elif is_classifier(trainer.estimator) or y.dtype.kind not in "fiub":
        dummy = DummyClassifier()
    else:
        dummy = DummyRegressor()
    subset = Subset(kept)
    return Fitted(dummy.fit(subset.of(data.table), y, data.weights), subset)
