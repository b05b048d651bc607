"""Cross-validation: cut the rows, fit on each training part, measure, and pool."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from sklearn.model_selection import check_cv

from permimp._data import Dataset, Groups, as_array, check_length
from permimp._engine.inputs import CheckedInputs
from permimp._engine.options import ShuffleOptions
from permimp._engine.shuffling import measure_shuffles
from permimp._refitting.fitting import Trainer, is_classifier, scorers_before_fit
from permimp._refitting.pooling import join_folds
from permimp._results.importance import ImportanceResult
from permimp._utils.arrays import Array
from permimp._utils.checks import count_samples, is_integer
from permimp._utils.seeds import draw_seed
from permimp._utils.workers import Workers

Folds: TypeAlias = list[tuple[Array, Array]]


def check_cv_argument(cv: Any) -> None:
    if np.isscalar(cv) and not (is_integer(cv) and cv >= 2):  # type: ignore[operator]
        raise ValueError(
            "cv must be None, a count of at least 2, a splitter or an iterable of splits, or "
            f'for PermutationImportance "prefit" or "oob"; got {cv!r}.'
        )


def split_target(data: Dataset) -> Array | None:
    """Return y as a splitter takes it."""
    return None if isinstance(data.y, Mapping | None) else as_array(data.y)


def make_folds(cv: Any, estimator: Any, data: Dataset, params: dict[str, Any]) -> Folds:
    """Cut the rows, and refuse a part that cannot be measured."""
    if params.get("groups") is not None:
        check_length("groups", params["groups"], data.table.n_rows)
    check_cv_argument(cv)
    y = split_target(data)
    splitter = check_cv(cv, y, classifier=is_classifier(estimator))
    everyone, folds = np.arange(data.table.n_rows), []
    name = f"cv={cv!r}" if cv is None or np.isscalar(cv) else f"cv ({type(cv).__name__})"
    for train, test in splitter.split(data.table.native, y, **params):
        train, test = everyone[train], everyone[test]
        if len(test) < 2 or (data.weights is not None and not data.weights[test].any()):
            lack = f"has {len(test)} row" if len(test) < 2 else "has only weights of zero"
            raise ValueError(
                f"A held-out part of {name} {lack}, so it cannot be measured. Use a splitter with "
                "larger or shuffled parts, such as KFold(5, shuffle=True)."
            )
        folds.append((train, test))
    if not folds:
        raise ValueError(f"{name} gave no splits. If it is a generator, pass a list of them.")
    return folds


@dataclass(frozen=True)
class CrossValidation:
    """What to measure on the held-out rows of each fold. Construction checks what it can."""

    data: Dataset
    folds: Folds
    groups: Groups
    scoring: Any
    options: ShuffleOptions
    workers: Workers

    def __post_init__(self) -> None:
        for _, test in self.folds:
            self._options_for(test)
            if self.options.sampler is not None:
                self.options.sampler._check(self.data.take(test))

    def _options_for(self, test: Array) -> ShuffleOptions:
        most = self.options.max_samples
        most = min(most, len(test)) if is_integer(most) else most
        return replace(self.options, max_samples=count_samples(most, len(test)))

    def fit(self, trainer: Trainer) -> Iterable[Any]:
        """Return a clone that is fitted on each training part, in turn."""
        scorers = scorers_before_fit(trainer.estimator, self.scoring, self.data)
        self.options.check(scorers, len(self.groups), self.data.table.n_rows)
        models = self.workers.quiet.map(trainer.fit, [train for train, _ in self.folds])
        # In parallel, all the fits end first, so that the two stages do not compete for cores.
        return list(models) if self.workers.count > 1 else models

    def measure(self, models: Iterable[Any], rng: Any) -> tuple[list[ImportanceResult], bool]:
        """Return one pooled result per metric, and whether the caller expects a dict of them."""
        by_fold, pending = [], zip(models, self.folds, strict=True)
        for model, (_, test) in self.workers.track(pending, len(self.folds)):
            inputs = CheckedInputs.of_groups(
                model, self.data.take(test), self.scoring, self.groups, self.workers.quiet
            )
            results, several = measure_shuffles(inputs, self._options_for(test), draw_seed(rng))
            by_fold.append(results)
        return [
            join_folds(results, self.folds, self.data.labels)
            for results in zip(*by_fold, strict=True)
        ], several
