"""The folds of a selector: shuffled, drawn again on request, and split once more inside."""

import copy
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.model_selection import PredefinedSplit

from permimp._data import Dataset, factorize
from permimp._refitting.fitting import is_classifier
from permimp._refitting.folds import (
    LEAST_HELD_OUT,
    Folds,
    as_splitter,
    is_count,
    make_folds,
    split_rows,
    split_target,
)
from permimp._refitting.rankers import query_parameter
from permimp._utils.arrays import Array
from permimp._utils.seeds import draw_seed

_INNER_SHARE = 0.2  # of the training rows, set aside to rank on if cv is a list of splits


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
