"""Fitting clones of the caller's estimator, on all rows or on folds."""

from dataclasses import dataclass, replace
from inspect import isclass
from typing import Any, Self

import numpy as np
from sklearn import config_context, get_config
from sklearn.base import clone
from sklearn.utils.metadata_routing import get_routing_for_object

from permimp._data import Dataset, as_array, take_rows
from permimp._models.kinds import tags_of
from permimp._models.model import Model, check_not_pairwise
from permimp._models.wrappers import is_frozen, is_search, layers, outermost_search, score_owner
from permimp._scoring.resolve import is_several, resolve_scorers
from permimp._scoring.scorers import Scorer, accepts
from permimp._utils.arrays import Array
from permimp._utils.errors import warn
from permimp._utils.seeds import seeded_clone


def is_classifier(estimator: Any) -> bool:
    """Unlike scikit-learn's function, this takes an object that has no tags."""
    return getattr(tags_of(estimator), "estimator_type", None) == "classifier"


def check_refittable(estimator: Any) -> None:
    if is_frozen(estimator):
        raise ValueError(
            "A FrozenEstimator cannot be fitted again, so no rows would be held out from it. "
            "Pass the estimator that it wraps, or measure it as it is with "
            'PermutationImportance(cv="prefit").'
        )
    if isclass(estimator) or not hasattr(estimator, "fit"):
        raise TypeError(
            f"estimator must be an object with a fit method; got {estimator!r}. For a function or "
            'a native booster, use permutation_importance or PermutationImportance(cv="prefit").'
        )
    check_not_pairwise(estimator)


def check_one_metric(scoring: Any, gave_several: bool = False) -> None:
    """Refuse a list or dict of metrics, or a scorer that has been seen to return a dict."""
    if gave_several or is_several(scoring):
        raise ValueError(
            f"Features are selected by one metric, but scoring={scoring!r} has several. Choose "
            "one, or use permutation_importance."
        )


def scorers_before_fit(estimator: Any, scoring: Any, data: Dataset) -> list[Scorer]:
    """Check ``scoring`` before anything is fitted. A search's own is known only afterwards."""
    search = outermost_search(estimator)
    if search is not None and not search.refit:
        raise ValueError(
            "The search has refit=False, so it will have no best model to measure. "
            "Set refit=True, or the name of a metric."
        )
    if scoring is None and is_search(score_owner(estimator)):
        return []
    return resolve_scorers(Model(estimator), scoring, data, fitted=False)


@dataclass(frozen=True)
class Trainer:
    """Fits clones of an estimator. ``params`` go to each ``fit``, cut to its rows."""

    estimator: Any
    data: Dataset
    params: dict[str, Any]
    routed: bool = False  # the parameters are meant for metadata routing

    @classmethod
    def of(cls, estimator: Any, data: Dataset, row_groups: Any = None, params: Any = None) -> Self:
        """Send the weights to the last step, and the rows' labels to a search that needs them.

        With metadata routing on, they go to the steps that have asked for them, if any have.
        """
        chain, usual, params = [*layers(estimator)], {}, params or {}
        for layer, prefix in chain:
            if is_search(layer) and "Group" in type(layer.cv).__name__:
                usual[f"{prefix}groups"] = row_groups
        last, prefix = chain[-1]
        if data.weights is not None and accepts(last.fit):
            usual[f"{prefix}sample_weight"] = data.weights
        elif data.weights is not None:
            name = type(last).__name__
            warn(f"{name}.fit takes no sample_weight, so only the scores are weighted.")
        plain = {name.rpartition("__")[2]: value for name, value in usual.items()}
        routing = get_config()["enable_metadata_routing"]
        if routing and get_routing_for_object(estimator).consumes("fit", plain) == set(plain):
            return cls(estimator, data, plain | params, routed=True)
        return cls(estimator, data, usual | params)

    def seeded(self, seed: int) -> Self:
        return replace(self, estimator=seeded_clone(self.estimator, seed))

    def fit(self, rows: Array | None = None, X: Any = None) -> Any:
        """Fit on copies of some or all rows. ``X`` stands in for those rows of the table."""
        data, fitted = self.data, clone(self.estimator)
        rows = np.arange(data.table.n_rows) if rows is None else rows
        X = data.table.rows(rows) if X is None else X
        y = None if data.y is None else take_rows(data.y, rows)
        with config_context(enable_metadata_routing=self.routed):
            fitted.fit(
                X, as_array(y) if isinstance(y, list | tuple) else y, **data.cut(self.params, rows)
            )
        return fitted
