"""Cutting the rows into folds: the default rule, the caller's splitter, or finished folds."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self, TypeAlias

import numpy as np
from scipy.stats import rankdata
from sklearn.model_selection import PredefinedSplit, check_cv
from sklearn.utils.metadata_routing import get_routing_for_object

from permimp._data import Dataset, RowLabels, as_array, check_length, factorize
from permimp._models.model import Model
from permimp._refitting.fitting import Trainer, is_classifier
from permimp._utils.arrays import Array
from permimp._utils.checks import is_integer
from permimp._utils.seeds import draw_seed

Folds: TypeAlias = list[tuple[Array, Array]]  # the training rows and the held-out rows of each

DEFAULT_FOLDS = 5
LEAST_HELD_OUT = 2  # rows, so that they can exchange values

_RUNS_PER_FOLD = 5
_DRIFT = 0.5  # the rank correlation of y with itself one run later
_ROUGHER = 1.5  # y wanders if it is so many times rougher over half a run than from row to row
_LEAST_RUN = 4  # rows, to tell that

_LEAST_INNER_SHARE = 0.05  # of a fold's training rows, to rank the groups on
_TOO_UNLIKELY = 1e-6  # the chance that random folds miss all the last rows of X


def split_target(data: Dataset) -> Array | None:
    """Return y as a splitter takes it."""
    return None if isinstance(data.y, Mapping | None) else as_array(data.y)


def class_codes(estimator: Any, data: Dataset) -> Array:
    return data.class_codes(is_classifier(estimator))


def default_folds(
    estimator: Any, data: Dataset, n_folds: int = DEFAULT_FOLDS, rng: Any = None
) -> Folds:
    """Keep each label of ``groups`` whole, or else deal runs of neighbouring rows to the folds.

    Neighbours stay together, so little leaks in a time series or a panel, and each fold still
    spans a sorted table. Each class is spread over the folds. ``rng`` varies the cuts.
    """
    n_rows = data.table.n_rows
    if n_rows < n_folds:
        raise ValueError(
            f"cv={n_folds} needs at least as many rows; got n_samples={n_rows}. Use fewer folds."
        )
    classes = class_codes(estimator, data)
    if data.labels is not None and np.ptp(data.labels.codes) > 0:
        fold_of_row = _deal_labels(factorize(data.labels.codes), classes, n_folds, rng)
    else:
        drifts = not classes.any() and _drifts(data, n_rows // (n_folds * _RUNS_PER_FOLD))
        fold_of_row = _deal_runs(classes, n_folds, 1 if drifts else _RUNS_PER_FOLD, rng)
    return [
        (np.flatnonzero(fold_of_row != fold), np.flatnonzero(fold_of_row == fold))
        for fold in range(fold_of_row.max() + 1)
    ]


def _deal_labels(labels: Array, classes: Array, n_folds: int, rng: Any) -> Array:
    """Deal the labels in turn: first those with the rarest class, and the larger ones first."""
    sizes = np.bincount(labels)
    rarity = np.argsort(np.argsort(np.bincount(classes), kind="stable"))  # 0 is the rarest class
    rarest = np.full(len(sizes), len(rarity))
    np.minimum.at(rarest, labels, rarity[classes])
    counts = np.bincount(labels, rarity[classes] == rarest[labels])
    if rng is not None:  # labels of like size change places
        counts *= rng.uniform(1, 2, len(counts))
    order = np.lexsort([-counts, rarest])
    return (np.argsort(order) % n_folds)[labels]


def _deal_runs(classes: Array, n_folds: int, n_runs: int, rng: Any) -> Array:
    """Give each fold ``n_runs`` runs of each class, out and back: 1 2 3 3 2 1 1 2 3."""
    order = np.arange(n_folds) if rng is None else rng.permutation(n_folds)
    shift = 0 if rng is None else rng.rand()
    turns = np.array([order[::-1] if turn % 2 else order for turn in range(n_runs)])

    fold_of_row = np.empty(len(classes), dtype=int)
    n_dealt = 0
    for rows in np.split(np.argsort(classes, kind="stable"), np.cumsum(np.bincount(classes))[:-1]):
        # The rows that are left over go to the folds that are next in turn.
        shares = np.bincount((n_dealt + np.arange(len(rows))) % n_folds, minlength=n_folds)
        lengths = np.diff(np.outer(np.arange(n_runs + 1), shares) // n_runs, axis=0)
        dealt = np.repeat(turns.ravel(), np.take_along_axis(lengths, turns, axis=1).ravel())
        fold_of_row[rows] = np.roll(dealt, int(shift * len(rows)))
        n_dealt += len(rows)
    return fold_of_row


def _drifts(data: Dataset, run: int) -> bool:
    """Tell whether y wanders over more than a run, so that a run would give away the next.

    Independent rows that are sorted have a trend too, but are as rough at any distance.
    """
    y = data.single_target
    if y is None or y.dtype.kind not in "fiu" or run < _LEAST_RUN:
        return False
    if (y[1:] >= y[:-1]).all() or (y[1:] <= y[:-1]).all():
        return False
    ranks = rankdata(y) - (len(y) + 1) / 2

    def roughness(lag: int) -> float:
        return float(np.median(np.abs(ranks[2 * lag :] - 2 * ranks[lag:-lag] + ranks[: -2 * lag])))

    correlation = np.mean(ranks[run:] * ranks[:-run]) / np.mean(ranks**2)
    return bool(correlation > _DRIFT) and roughness(run // 2) > _ROUGHER * roughness(1)


def is_count(cv: Any) -> bool:
    """Tell whether ``cv`` gives only the number of folds, and leaves the splitter to us."""
    return cv is None or np.isscalar(cv)


def make_folds(
    cv: Any, estimator: Any, data: Dataset, params: dict[str, Any], rng: Any = None
) -> Folds:
    """Cut the rows. ``params`` go to a splitter's ``split``, and ``rng`` varies default folds."""
    if is_count(cv):
        if cv is not None and not (is_integer(cv) and cv >= 2):
            raise ValueError(
                "cv must be None, a count of at least 2, a splitter or an iterable of splits, or "
                f'for PermutationImportance "prefit" or "oob"; got {cv!r}.'
            )
        folds = default_folds(estimator, data, cv or DEFAULT_FOLDS, rng)
    else:
        all_rows = np.arange(data.table.n_rows)
        folds = [(all_rows[train], all_rows[test]) for train, test in _split(cv, data, params)]
    if not folds:
        raise ValueError(
            f"cv ({type(cv).__name__}) gave no splits. If it is a generator, pass a list of them."
        )
    if not all(len(test) for _, test in folds):
        raise ValueError(f"A held-out part of cv ({type(cv).__name__}) has no rows.")
    return folds


def _split(cv: Any, data: Dataset, params: dict[str, Any]) -> Iterator[tuple[Array, Array]]:
    """Call ``split``. Those of scikit-learn's splitters that ignore ``groups`` do not get them."""
    splitter = check_cv(cv)
    params = dict(params)
    if params.get("groups") is not None:
        check_length("groups", params["groups"], data.table.n_rows)
    if type(splitter).__module__.startswith("sklearn."):
        if not get_routing_for_object(splitter).consumes("split", ["groups"]):
            params.pop("groups", None)
        elif params.get("groups") is None and data.labels is not None:
            params["groups"] = data.labels.values
    return splitter.split(data.table.native, split_target(data), **params)


def without_zero_weights(
    trainer: Trainer, cv: Any, params: dict[str, Any]
) -> tuple[Trainer, Any, dict[str, Any]]:
    """Drop the rows of weight 0 from the data, from ``cv`` and from the parameters of its split."""
    data = trainer.data
    if data.weights is None:
        return trainer, cv, params
    is_kept = data.weights > 0
    if trainer.routed:  # the fits may have other weights than the scores, or none
        is_kept |= as_array(trainer.params.get("sample_weight", 1)) != 0
    if is_kept.all():
        return trainer, cv, params

    rows = np.flatnonzero(is_kept)
    if len(rows) < LEAST_HELD_OUT:
        raise ValueError("Only 1 sample has a sample_weight above 0; at least 2 are needed.")
    kept = data.take(rows)
    if kept.labels is not None:
        kept = replace(kept, labels=RowLabels.check(kept.labels.values))
    is_library = type(cv).__module__.startswith("sklearn.") and not isinstance(cv, PredefinedSplit)
    if not (is_count(cv) or is_library):  # it may know the rows by their positions
        splits = make_folds(cv, trainer.estimator, data, params)
        cv = [tuple(rows.searchsorted(part[is_kept[part]]) for part in split) for split in splits]
        cv = [(train, test) for train, test in cv if len(test)]
        if not cv:
            raise ValueError("Each held-out part of cv has only weights of zero.")
    trainer = replace(trainer, data=kept, params=data.cut(trainer.params, rows))
    return trainer, cv, data.cut(params, rows)


@dataclass(frozen=True)
class FoldSource:
    """A selector's ``cv``, from which folds can be drawn many times."""

    cv: Any  # None, a count, a splitter or a list of splits
    estimator: Any
    data: Dataset
    params: dict[str, Any]  # for the splitter's ``split``

    @classmethod
    def of(cls, cv: Any, estimator: Any, data: Dataset, params: dict[str, Any]) -> Self:
        if not is_count(cv) and (not hasattr(cv, "split") or isinstance(cv, PredefinedSplit)):
            cv = list(check_cv(cv).split())
        return cls(cv, estimator, data, params)

    def _seeded(self, rng: Any) -> Any:
        """Give a splitter that shuffles a new seed, unless it has its own."""
        cv = copy.copy(self.cv)
        seed = draw_seed(rng)
        if getattr(cv, "random_state", seed) is None and getattr(cv, "shuffle", True):
            cv.random_state = seed
        return cv

    def draw(self, rng: Any) -> Folds:
        return make_folds(self._seeded(rng), self.estimator, self.data, self.params, rng)

    def split_again(self, train: Array, rng: Any) -> tuple[Array, Array]:
        """Cut the training rows of a fold into some to fit on and some to rank on.

        That is the splitter's last split of them, if it has a useful one, and else a default fold.
        """
        if len(train) < 2 * LEAST_HELD_OUT:
            raise ValueError(
                f"The {len(train)} training rows of a fold are too few for the inner split that "
                "ranks the features. Use more rows or another cv, or give n_features_to_select a "
                "count, which needs no inner split."
            )
        part = self.data.take(train)
        classes = class_codes(self.estimator, part)

        def n_classes(rows: Array) -> int:
            return len(np.unique(classes[rows]))

        least = max(LEAST_HELD_OUT, _LEAST_INNER_SHARE * len(train))
        if hasattr(self.cv, "split"):
            with suppress(ValueError, IndexError):  # as when one label too few is left
                splits = _split(self._seeded(rng), part, self.data.cut(self.params, train))
                last = list(splits)[-1]
                if all(len(rows) >= least and n_classes(rows) > classes.max() for rows in last):
                    return train[last[0]], train[last[1]]
        n_folds = min(DEFAULT_FOLDS, len(train) // LEAST_HELD_OUT)
        folds = default_folds(self.estimator, part, n_folds, rng)
        first, second = max(folds, key=lambda fold: tuple(map(n_classes, fold)))
        return train[first], train[second]


def read_folds(outcome: Mapping[str, Any], data: Dataset) -> Folds:
    """Return the rows of each fold, and check that they and the models belong to this X."""
    missing = [f"return_{key}=True" for key in ("estimator", "indices") if key not in outcome]
    if missing:
        raise ValueError(
            "A dict as estimator must come from cross_validate, and hold the models and their "
            f"rows. Call cross_validate with {' and '.join(missing)}."
        )
    splits = list(zip(outcome["indices"]["train"], outcome["indices"]["test"], strict=True))
    if len(splits) != len(outcome["estimator"]):
        raise ValueError(
            f"The dict has {len(outcome['estimator'])} models for {len(splits)} folds. Pass the "
            "output of cross_validate as it is."
        )
    if splits:
        _check_row_count(splits, data.table.n_rows)
    folds = make_folds(splits, None, data, {})
    _check_fits(outcome, folds, data)
    return folds


def _check_row_count(splits: Folds, n_rows: int) -> None:
    """The dict does not say how many rows it was made from, so judge by those that it uses."""
    parts = [np.asarray(rows) for split in splits for rows in split]
    used = np.unique(np.concatenate([np.flatnonzero(p) if p.dtype == bool else p for p in parts]))
    n_reached = used.max(initial=0) + 1
    unused_share = 1 - len(used) / n_reached  # not 0 for a ShuffleSplit, for example
    if n_reached > n_rows or unused_share ** (n_rows - n_reached) < _TOO_UNLIKELY:
        raise ValueError(
            f"The folds of cross_validate reach row {n_reached - 1}, but X has {n_rows} rows. "
            "Pass the X and y that cross_validate was given."
        )


def _check_fits(outcome: Mapping[str, Any], folds: Folds, data: Dataset) -> None:
    """If a fit fails, ``cross_validate`` keeps the broken model and spends no time on scoring."""
    for number in np.flatnonzero(np.equal(outcome.get("score_time", []), 0)):
        try:
            model = Model(outcome["estimator"][number])
            if method := model.any_method():
                model.call(method, data.table.rows(folds[number][1]))
        except Exception as error:
            raise ValueError(
                f"The fit of fold {number} failed in cross_validate, so its model cannot be "
                'measured. To see why, call cross_validate with error_score="raise".'
            ) from error
