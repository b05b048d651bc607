"""The folds of a selector: shuffled, drawn again on request, and split once more inside."""

import copy
from collections import deque
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.model_selection import PredefinedSplit, check_cv

from permimp._data import Dataset, factorize
from permimp._refitting.fitting import is_classifier
from permimp._refitting.folds import Folds, check_cv_argument, make_folds, split_target
from permimp._utils.arrays import Array
from permimp._utils.seeds import draw_seed


@dataclass(frozen=True)
class Splitter:
    """A selector's ``cv``. ``params`` go to its ``split``."""

    cv: Any  # an object with that method, or a list of splits
    estimator: Any
    data: Dataset
    params: dict[str, Any]

    @classmethod
    def of(cls, cv: Any, estimator: Any, data: Dataset, params: dict[str, Any]) -> Self:
        check_cv_argument(cv)
        splitter = check_cv(cv, split_target(data), classifier=is_classifier(estimator))
        if cv is None or np.isscalar(cv):
            splitter.shuffle = True
        elif not hasattr(cv, "split") or isinstance(cv, PredefinedSplit):
            splitter = list(splitter.split())
        return cls(splitter, estimator, data, params)

    def _seeded(self, rng: Any) -> Any:
        """Give a splitter that shuffles a new seed, unless it has its own."""
        cv, seed = copy.copy(self.cv), draw_seed(rng)
        if getattr(cv, "random_state", seed) is None and getattr(cv, "shuffle", True):
            cv.random_state = seed
        return cv

    def draw(self, rng: Any) -> Folds:
        return make_folds(self._seeded(rng), self.estimator, self.data, self.params)

    def split_again(self, train: Array, rng: Any) -> tuple[Array, Array]:
        """Cut the training rows of a fold into some to fit on and some to rank on."""
        part, reason = self.data.take(train), "a part would have under 2 rows, or no weight"
        y = split_target(part)
        try:
            if isinstance(self.cv, list):
                last = self._last_fifth(len(train), y)
            else:
                params = self.data.cut(self.params, train)
                (last,) = deque(self._seeded(rng).split(part.table.native, y, **params), 1)
            fit, rank = (train[rows] for rows in last)
            weights = self.data.weights
            if min(len(fit), len(rank)) >= 2 and (weights is None or weights[rank].any()):
                return fit, rank
        except (ValueError, IndexError) as error:
            reason = str(error).rstrip(".")
        raise ValueError(
            f"The {len(train)} training rows of a fold are too few for the inner split that ranks "
            f"the features: {reason}. Use more rows or another cv, or give n_features_to_select "
            "a count, which needs no inner split."
        )

    def _last_fifth(self, n_rows: int, y: Array | None) -> tuple[Array, Array]:
        """Take it from each class, since the rows may be sorted by class."""
        classes, late = np.zeros(n_rows, dtype=int), np.zeros(n_rows, dtype=bool)
        if is_classifier(self.estimator) and y is not None and y.size == n_rows:
            classes = factorize(y.ravel())
        for code in range(classes.max(initial=0) + 1):
            rows = np.flatnonzero(classes == code)
            late[rows[len(rows) - round(len(rows) / 5) :]] = True
        return ~late, late
