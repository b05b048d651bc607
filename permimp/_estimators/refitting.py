"""The frame of the selectors that fit many times, and then predict from the kept columns."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.utils.validation import check_is_fitted
from tqdm import tqdm

from permimp._data import Dataset, Groups, resolve_groups
from permimp._data.groups import check_disjoint
from permimp._engine.options import ShuffleOptions
from permimp._estimators.base import BaseSelector
from permimp._models.wrappers import is_frozen, layers
from permimp._refitting.fitting import Trainer, check_one_metric, check_refittable, is_classifier
from permimp._refitting.folds import split_target
from permimp._refitting.refits import Refits, Runner
from permimp._refitting.splitting import Splitter
from permimp._refitting.subsets import Subset, fit_subset
from permimp._utils.arrays import Array
from permimp._utils.checks import check_choice
from permimp._utils.errors import warn
from permimp._utils.seeds import as_random_state, draw_seed
from permimp._utils.workers import Workers


@dataclass(frozen=True)
class Search:
    """What a rule of selection works with."""

    groups: Groups
    refits: Refits
    splitter: Splitter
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
    def _select(self, search: Search) -> tuple[dict[str, int], dict[str, Any]]:
        """Return the rank of each group, which is 1 if it is kept, and the fitted attributes."""

    def fit(
        self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None, **params: Any
    ) -> Self:
        """Choose the features, and with ``refit`` fit ``estimator_`` on them.

        Without metadata routing, ``sample_weight`` goes to the scorer and to each ``fit`` (a
        Pipeline's last step), ``groups`` to the splitter, and ``params`` to each ``fit``, cut to
        its rows. With routing, each goes to whichever of the three asks for it.
        """
        self._check_params()
        workers, rng = Workers(self.n_jobs, self.verbose), as_random_state(self.random_state)
        options = ShuffleOptions(
            self.n_repeats, 1.0, self.sampler, self._needs_p_values, algorithm=self.algorithm
        )
        trainer, split_params = self._route(X, y, sample_weight, groups, params)
        trainer, data = trainer.seeded(draw_seed(rng)), trainer.data
        splitter = Splitter.of(self.cv, self.estimator, data, split_params)
        found = self._groups(data)
        check_disjoint(found, data.names)
        refits = Refits.of(trainer, self.scoring, options, len(found))
        with tqdm(desc="permimp", total=0, unit="task", disable=not self.verbose) as bar:
            ranks, evidence = self._select(
                Search(found, refits, splitter, rng, Runner(workers, bar))
            )

        ranking = np.empty(data.table.n_columns, dtype=int)
        for name, columns in found.items():
            ranking[columns] = ranks[name]
        kept = np.flatnonzero(ranking == 1)
        if not len(kept):
            warn(f"No features were selected. {self._to_keep_more}")
        model, subset = _refit(trainer, kept) if self.refit else (None, Subset(kept))
        self._store(data, support_=ranking == 1, ranking_=ranking, estimator_=model, **evidence)
        self._constants, self._holds_constant = subset.constants, subset.constants is not None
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
        check_refittable(
            next((m for m, _ in layers(self.estimator) if is_frozen(m)), self.estimator)
        )

    def _groups(self, data: Dataset) -> Groups:
        return resolve_groups(self.feature_groups, data.table, data.names, complete=True)

    def _get_support_mask(self) -> Array:
        check_is_fitted(self)
        return self.support_

    def _model_input(self, X: Any) -> Any:
        table = self._checked(X)
        return Subset(np.flatnonzero(self.support_), self._constants).of(table)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "support_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.no_validation = True  # the model judges the kept columns, and nobody reads the rest
        return tags


def _refit(trainer: Trainer, kept: Array) -> tuple[Any, Subset]:
    """Fit on all rows. With no columns, the model is a dummy."""
    data = trainer.data
    if len(kept):
        return fit_subset(trainer, kept, np.arange(data.table.n_rows))
    y, subset = split_target(data), Subset(kept)
    classifies = y is None or is_classifier(trainer.estimator) or y.dtype.kind not in "fiub"
    dummy = DummyClassifier() if classifies else DummyRegressor()
    y = np.zeros(data.table.n_rows, dtype=int) if y is None else y
    return dummy.fit(subset.of(data.table), y, data.weights), subset
