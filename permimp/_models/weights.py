"""Whether a model's ``fit`` takes ``sample_weight``."""

from inspect import signature
from typing import Any

from sklearn.utils.metadata_routing import MetadataRequest, get_routing_for_object

from permimp._models.wrappers import is_pipeline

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
