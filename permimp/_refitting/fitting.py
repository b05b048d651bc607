"""Fitting clones of the caller's estimator, on all rows or on some."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from inspect import isclass, signature
from typing import Any, Self

import numpy as np
from sklearn import config_context, get_config
from sklearn.exceptions import UnsetMetadataPassedError
from sklearn.utils.metadata_routing import MetadataRequest, get_routing_for_object

from permimp._data import Dataset, as_array, as_table, take_rows
from permimp._models.model import Model, check_not_pairwise
from permimp._models.rankers import queries_of, query_parameter, ranker_params
from permimp._models.wrappers import (
    is_frozen,
    is_pipeline,
    is_search,
    layers,
    outermost_search,
    score_owner,
    tags_of,
)
from permimp._results.importance import ImportanceResult
from permimp._scoring.resolve import is_several, resolve_scorers
from permimp._scoring.scorers import Scorer
from permimp._utils.arrays import Array
from permimp._utils.errors import warn
from permimp._utils.seeds import clone_model, seeded_clone

_OFFSETS = ("base_margin", "init_score", "baseline")  # of XGBoost, LightGBM and CatBoost

# These take ``**params``, but refuse weights unless metadata routing is on.
_NEED_ROUTING = {
    "ClassifierChain",
    "FixedThresholdClassifier",
    "GraphicalLassoCV",
    "LarsCV",
    "OneVsOneClassifier",
    "OneVsRestClassifier",
    "OrthogonalMatchingPursuitCV",
    "OutputCodeClassifier",
    "RFECV",
    "SelfTrainingClassifier",
    "TunedThresholdClassifierCV",
}
# These hand the weights to the models inside them, and fail if one of those refuses.
_HAND_WEIGHTS_ON = {
    "GridSearchCV",
    "HalvingGridSearchCV",
    "HalvingRandomSearchCV",
    "MultiOutputClassifier",
    "MultiOutputRegressor",
    "RANSACRegressor",
    "RFE",
    "RandomizedSearchCV",
    "RegressorChain",
    "StackingClassifier",
    "StackingRegressor",
    "TransformedTargetRegressor",
    "VotingClassifier",
    "VotingRegressor",
}
_MEMBER_PARAMETERS = ("estimator", "base_estimator", "regressor", "final_estimator")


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


def check_one_metric(scoring: Any, results: Sequence[ImportanceResult] = ()) -> None:
    """Refuse a list or dict of metrics, or a scorer that has been seen to return a dict."""
    if is_several(scoring) or any(result._meaning.from_dict for result in results):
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

    def __post_init__(self) -> None:
        """Refuse an offset, unless metadata routing hands it to the scorer too."""
        for name, value in self.params.items():
            is_offset = name.rpartition("__")[2] in _OFFSETS and np.ndim(value) > 0
            if is_offset and name not in self.data.params:
                raise ValueError(
                    f"The offset {name} would reach fit but not predict, so the held-out scores "
                    "and the importances would be wrong. For counts, fit the rate: divide y by "
                    "the exposure, and pass the exposure as sample_weight. Under squared error, "
                    "subtract the offset from y."
                )

    @classmethod
    def of(cls, estimator: Any, data: Dataset, params: dict[str, Any] | None = None) -> Self:
        """Send the weights to the last step, and the rows' labels to a search that needs them.

        With metadata routing on, they go to the steps that have asked for them. If no step has
        said anything, they go where they would without routing.
        """
        params = params or {}
        routing = get_config()["enable_metadata_routing"]
        last, last_prefix = list(layers(estimator))[-1]

        metadata = {}  # by the names that reach each step without routing
        for layer, prefix in layers(estimator):
            if is_search(layer) and "Group" in type(layer.cv).__name__ and data.labels is not None:
                metadata[f"{prefix}groups"] = data.labels.values
        if data.weights is not None:
            metadata[f"{last_prefix}sample_weight"] = data.weights

        if routing:
            plain = {name.rpartition("__")[2]: value for name, value in metadata.items()} | params
            requested = get_routing_for_object(estimator).consumes("fit", plain)
            if "sample_weight" not in requested and declines_weights(last):
                plain.pop("sample_weight", None)
                metadata.pop(f"{last_prefix}sample_weight", None)
            if requested == set(plain) and _can_route(estimator, plain):
                return cls(estimator, data, plain, routed=True)

        if f"{last_prefix}sample_weight" in metadata and not takes_weights(last):
            warn(
                f"{type(last).__name__}.fit takes no sample_weight, so only the scores are "
                "weighted."
            )
            del metadata[f"{last_prefix}sample_weight"]
        return cls(estimator, data, metadata | params)

    def seeded(self, seed: int) -> Self:
        return replace(self, estimator=seeded_clone(self.estimator, seed))

    def fit(self, rows: Array | None = None, X: Any = None) -> Any:
        """Fit on copies of some or all rows. ``X`` stands in for those rows of the table."""
        data = self.data
        model = clone_model(self.estimator)
        routed = self.routed
        if rows is None:
            rows = np.arange(data.table.n_rows)

        queries = queries_of(self.estimator, data, self.params)
        if queries is not None:
            order = np.argsort(queries[rows], kind="stable")
            rows = rows[order]
            routed = routed and bool(self.params)  # a Pipeline cannot route to CatBoost
            X = None if X is None else as_table(X).rows(order)
        if query_parameter(model):
            params = ranker_params(model, data, self.params, rows, routed)
        else:
            params = data.cut(self.params, rows)

        if X is None:
            X = data.table.rows(rows)
        y = None if data.y is None else take_rows(data.y, rows)
        if isinstance(y, list | tuple):
            y = as_array(y)
        with config_context(enable_metadata_routing=routed):
            model.fit(X, y, **params)
        return model


def _can_route(estimator: Any, params: dict[str, Any]) -> bool:
    """A search's scorer may ask for weights by itself, while its model has said nothing."""
    routing = get_routing_for_object(estimator)
    try:
        if not isinstance(routing, MetadataRequest):
            routing.route_params(caller="fit", params=params)
    except UnsetMetadataPassedError:
        return False
    return True


def takes_weights(model: Any) -> bool:
    """Tell whether ``fit(X, y, sample_weight=...)`` works while metadata routing is off."""
    bases = {cls.__name__ for cls in type(model).__mro__ if cls.__module__.startswith("sklearn.")}
    if bases & _HAND_WEIGHTS_ON and not bases & _NEED_ROUTING:  # RFECV is also an RFE
        return all(takes_weights(member) for member in _members(model))
    parameters = signature(model.fit).parameters
    if "sample_weight" in parameters:
        return True
    if bases & _NEED_ROUTING or is_pipeline(model):
        return False
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())


def declines_weights(model: Any) -> bool:
    """Tell whether ``set_fit_request`` has turned the weights down, here or in a member."""
    routing = get_routing_for_object(model)
    if isinstance(routing, MetadataRequest):
        return routing.fit.requests.get("sample_weight") not in (None, True, "sample_weight")
    return any(declines_weights(member) for member in _members(model))


def _members(model: Any) -> list[Any]:
    if is_pipeline(model):
        return [model.steps[-1][1]]
    members = [getattr(model, name, None) for name in _MEMBER_PARAMETERS]
    members += [member for _, member in getattr(model, "estimators", ())]
    return [member for member in members if hasattr(member, "fit")]
