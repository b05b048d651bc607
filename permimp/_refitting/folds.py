"""Cutting the rows into folds."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np
from sklearn.model_selection import GroupKFold, PredefinedSplit, check_cv
from sklearn.utils.metadata_routing import get_routing_for_object

from permimp._data import Dataset, as_array, check_length, factorize
from permimp._models.model import Model
from permimp._models.rankers import query_parameter
from permimp._refitting.fitting import is_classifier
from permimp._utils.arrays import Array
from permimp._utils.checks import is_integer
from permimp._utils.seeds import draw_seed

Folds: TypeAlias = list[tuple[Array, Array]]  # the training rows and the held-out rows of each

DEFAULT_FOLDS = 5
LEAST_HELD_OUT = 2  # rows, so that they can exchange values

_INNER_SHARE = 0.2  # of the training rows, set aside to rank on if cv is a list of splits

_TOO_UNLIKELY = 1e-6  # the chance that random folds miss all the last rows of X


def is_count(cv: Any) -> bool:
    """Tell whether ``cv`` gives only the number of folds, and leaves the splitter to us."""
    return cv is None or np.isscalar(cv)


def split_target(data: Dataset) -> Array | None:
    """Return y as a splitter takes it."""
    return None if isinstance(data.y, Mapping | None) else as_array(data.y)


def as_splitter(cv: Any, estimator: Any, data: Dataset) -> Any:
    """Read ``cv`` as scikit-learn does, but keep a ranker's queries whole by default."""
    if np.isscalar(cv) and not (is_integer(cv) and cv >= 2):  # type: ignore[operator]
        raise ValueError(
            "cv must be None, a count of at least 2, a splitter or an iterable of splits, or "
            f'for PermutationImportance "prefit" or "oob"; got {cv!r}.'
        )
    if is_count(cv) and data.labels is not None and query_parameter(estimator):
        return GroupKFold(cv or DEFAULT_FOLDS)
    return check_cv(cv, split_target(data), classifier=is_classifier(estimator))


def split_rows(
    splitter: Any, data: Dataset, params: dict[str, Any]
) -> Iterator[tuple[Array, Array]]:
    """Call ``split``. Those of scikit-learn's splitters that ignore ``groups`` do not get them."""
    params = dict(params)
    if type(splitter).__module__.startswith("sklearn."):
        if not get_routing_for_object(splitter).consumes("split", ["groups"]):
            params.pop("groups", None)
        elif params.get("groups") is None and data.labels is not None:
            params["groups"] = data.labels.values
    return splitter.split(data.table.native, split_target(data), **params)


def make_folds(cv: Any, estimator: Any, data: Dataset, params: dict[str, Any]) -> Folds:
    """Cut the rows, and refuse a part that cannot be measured. ``params`` go to ``split``."""
    if params.get("groups") is not None:
        check_length("groups", params["groups"], data.table.n_rows)
    splitter = as_splitter(cv, estimator, data)
    name = f"cv={cv!r}" if is_count(cv) else f"cv ({type(cv).__name__})"
    all_rows = np.arange(data.table.n_rows)
    splits = split_rows(splitter, data, params)
    folds = []
    for train, test in splits:
        _check_held_out(all_rows[test], data, name)
        folds.append((all_rows[train], all_rows[test]))
    if not folds:
        raise ValueError(f"{name} gave no splits. If it is a generator, pass a list of them.")
    return folds


def _check_held_out(rows: Array, data: Dataset, name: str) -> None:
    if len(rows) < LEAST_HELD_OUT:
        problem = f"has {len(rows)} row"
    elif data.weights is not None and not data.weights[rows].any():
        problem = "has only weights of zero"
    else:
        return
    raise ValueError(
        f"A held-out part of {name} {problem}, so it cannot be measured. Use a splitter with "
        "larger or shuffled parts, such as KFold(5, shuffle=True)."
    )


@dataclass(frozen=True)
class FoldSource:
    """A selector's ``cv``. ``params`` go to its ``split``."""

    cv: Any  # an object with that method, or a list of splits
    estimator: Any
    data: Dataset
    params: dict[str, Any]

    @classmethod
    def of(cls, cv: Any, estimator: Any, data: Dataset, params: dict[str, Any]) -> Self:
        splitter = as_splitter(cv, estimator, data)
        if is_count(cv):
            splitter.shuffle = True
        elif not hasattr(cv, "split") or isinstance(cv, PredefinedSplit):
            splitter = list(splitter.split())
        return cls(splitter, estimator, data, params)

    def _seeded(self, rng: Any) -> Any:
        """Give a splitter that shuffles a new seed, unless it has its own."""
        cv = copy.copy(self.cv)
        seed = draw_seed(rng)
        if getattr(cv, "random_state", seed) is None and getattr(cv, "shuffle", True):
            cv.random_state = seed
        return cv

    def draw(self, rng: Any) -> Folds:
        return make_folds(self._seeded(rng), self.estimator, self.data, self.params)

    def split_again(self, train: Array, rng: Any) -> tuple[Array, Array]:
        """Cut the training rows of a fold into some to fit on and some to rank on."""
        try:
            first, second = self._inner_split(train, rng)
            fit_rows = train[first]
            rank_rows = train[second]
        except (ValueError, IndexError) as error:
            raise _too_few(train, str(error).rstrip(".")) from None
        if min(len(fit_rows), len(rank_rows)) < LEAST_HELD_OUT:
            raise _too_few(train, f"a part would have under {LEAST_HELD_OUT} rows")
        if self.data.weights is not None and not self.data.weights[rank_rows].any():
            raise _too_few(train, "a part would have no weight")
        return fit_rows, rank_rows

    def _inner_split(self, train: Array, rng: Any) -> tuple[Array, Array]:
        part = self.data.take(train)
        if isinstance(self.cv, list):
            is_late = self._last_rows(part)
            return ~is_late, is_late
        splits = split_rows(self._seeded(rng), part, self.data.cut(self.params, train))
        return list(splits)[-1]

    def _last_rows(self, part: Dataset) -> Array:
        """Mark the last queries, or the last rows of each class, since y may be sorted."""
        if part.labels is not None and query_parameter(self.estimator):
            return np.isin(part.labels.codes, _last_share(np.unique(part.labels.codes)))
        n_rows = part.table.n_rows
        y = split_target(part)
        classes = np.zeros(n_rows, dtype=int)
        if is_classifier(self.estimator) and y is not None and y.size == n_rows:
            classes = factorize(y.ravel())
        is_late = np.zeros(n_rows, dtype=bool)
        for code in np.unique(classes):
            is_late[_last_share(np.flatnonzero(classes == code))] = True
        return is_late


def _last_share(items: Array) -> Array:
    return items[len(items) - round(_INNER_SHARE * len(items)) :]


def _too_few(train: Array, reason: str) -> ValueError:
    return ValueError(
        f"The {len(train)} training rows of a fold are too few for the inner split that ranks "
        f"the features: {reason}. Use more rows or another cv, or give n_features_to_select "
        "a count, which needs no inner split."
    )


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
