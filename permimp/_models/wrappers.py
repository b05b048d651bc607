"""Looking inside Pipelines, searches and frozen estimators."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from inspect import getattr_static
from numbers import Number
from typing import Any

import numpy as np
from numpy.random import RandomState
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags
from sklearn.utils.validation import check_is_fitted

RESPONSES = ("predict", "predict_proba", "decision_function", "predict_log_proba")

_LIBRARIES = ("sklearn", "imblearn", "lightgbm", "xgboost", "catboost", "sksurv")
_THREAD_SAFE = ("sklearn", "lightgbm", "xgboost", "catboost")
# As parameters, these run no code of the user's when the model predicts.
_PLAIN_VALUES = (type(None), str, Number, slice, np.ndarray, np.generic, np.ufunc, RandomState)
# What a subclass may define again, and still predict as its base class does.
_UNUSED_IN_PREDICTION = re.compile(
    r"fit|partial_fit|score|get_params|set_params|set_\w+_request|_parameter_constraints|_abc_impl"
    r"|__(init|repr|doc|module|dict|weakref|annotations|abstractmethods|slotnames)__"
    r"|__(firstlineno|static_attributes|sklearn_clone|sklearn_tags)__"
)

_HAND_SCORE_ON = {
    "sklearn.RANSACRegressor",
    "sklearn.RFE",
    "permimp.PermutationImportance",
    "permimp.AllRelevantSelector",
    "permimp.RecursiveSelector",
}
_HAND_COLUMNS_ON = {
    f"sklearn.{name}" for name in ("ColumnTransformer", "FeatureUnion", "FunctionTransformer")
}
_SEARCHES = {
    f"sklearn.{name}SearchCV" for name in ("Grid", "Randomized", "HalvingGrid", "HalvingRandom")
}
_PIPELINES = {"sklearn.Pipeline", "imblearn.Pipeline"}


def kind_of(value: object) -> str:
    """Name an object's exact type as ``package.Class``, without importing the package."""
    return f"{type(value).__module__.partition('.')[0]}.{type(value).__qualname__}"


def prediction_kind(model: object) -> str:
    """Like ``kind_of``, but name the base class if a subclass predicts just as that does."""
    base = prediction_class(model)
    return f"{base.__module__.partition('.')[0]}.{base.__qualname__}"


def prediction_class(model: object) -> type:
    """Return the library's class whose code makes the predictions, or else the exact type."""
    lineage = type(model).__mro__
    for base in lineage:
        from_library = base.__module__.partition(".")[0] in _LIBRARIES
        if from_library and hasattr(base, "predict"):
            added = {name for cls in lineage if cls not in base.__mro__ for name in vars(cls)}
            overridden = {name for name in added if hasattr(base, name) or name == "__getattr__"}
            if all(_UNUSED_IN_PREDICTION.fullmatch(name) for name in overridden):
                return base
            break
    return type(model)


def is_fitted(estimator: Any) -> bool:
    if prediction_kind(estimator).startswith("catboost."):
        return bool(estimator.is_fitted())
    try:
        check_is_fitted(estimator)
    except (NotFittedError, TypeError, AttributeError):
        return False
    return True


def tags_of(estimator: Any) -> Any:
    """Return scikit-learn's tags, or None for an object that has none."""
    with suppress(AttributeError):
        if hasattr(estimator, "__sklearn_tags__"):
            return get_tags(estimator)
    return None


def wrapper_kind(estimator: Any) -> str:
    """Name the type whose code makes the predictions. A subclass may differ in ``fit``."""
    return "" if _has_replaced_method(estimator) else prediction_kind(estimator)


def _exact_kind(estimator: Any) -> str:
    """Name the type whose code does everything, including ``fit`` and ``score``."""
    return "" if _has_replaced_method(estimator) else kind_of(estimator)


def _has_replaced_method(estimator: Any) -> bool:
    """Tell whether this one object has been given a method that its class does not have."""
    fields = getattr(estimator, "__dict__", {})
    return any(method in fields for method in (*RESPONSES, "score", "transform"))


def is_search(estimator: Any) -> bool:
    return _exact_kind(estimator) in _SEARCHES


def is_pipeline(estimator: Any) -> bool:
    """Tell whether the estimator predicts and transforms as a Pipeline does."""
    return wrapper_kind(estimator) in _PIPELINES


def is_frozen(estimator: Any) -> bool:
    return _exact_kind(estimator) == "sklearn.FrozenEstimator"


def is_thread_safe(value: Any) -> bool:
    """Tell whether an estimator is made only of parts that may predict in two threads at once."""
    if isinstance(value, list | tuple):
        return all(map(is_thread_safe, value))
    if isinstance(value, Mapping):
        return is_thread_safe(list(value.values()))
    if kind_of(value).partition(".")[0] in _THREAD_SAFE and hasattr(value, "get_params"):
        if vars(value).keys() & {*RESPONSES, "transform"}:  # the user has replaced a method
            return False
        found = unwrap(value)
        return is_thread_safe(value.get_params(deep=False) if found is value else found)
    return isinstance(value, _PLAIN_VALUES) or hasattr(value, "get_n_splits")


def unwrap(estimator: Any) -> Any:
    """See through frozen estimators and finished searches."""
    if is_frozen(estimator):
        return unwrap(estimator.estimator)
    if is_search(estimator) and hasattr(estimator, "cv_results_"):
        if not hasattr(estimator, "best_estimator_"):
            raise ValueError(
                "The search was fitted with refit=False, so it has no best model to measure. "
                "Fit it with refit=True, or with the name of a metric."
            )
        return unwrap(estimator.best_estimator_)
    return estimator


def flatten(model: Any) -> list[Any]:
    """List the steps that take part in a prediction, with nested pipelines opened."""
    if is_frozen(model):
        return flatten(model.estimator)
    if not is_pipeline(model):
        return [model]
    steps = [step for _, step in model.steps if step not in (None, "passthrough")]
    if wrapper_kind(model) == "imblearn.Pipeline":  # scikit-learn's own Pipeline skips no step
        last = model.steps[-1][1]
        predicts = any(hasattr(last, method) for method in RESPONSES)
        steps = [
            step
            for step in steps
            if not hasattr(step, "fit_resample") or (step is last and predicts)
        ]
    return [inner for step in steps for inner in flatten(step)]


def chain(steps: list[Any]) -> Any:
    """Join steps into one model."""
    if len(steps) == 1:
        return steps[0]
    return Pipeline([(f"step{k}", step) for k, step in enumerate(steps)])


def layers(estimator: Any) -> Iterator[tuple[Any, str]]:
    """Yield the estimator, and in turn whatever it hands its ``fit`` and ``score`` on to.

    Each comes with the prefix by which a fit parameter reaches it when routing is off. A subclass
    ends the list, since it may have a ``fit`` or a ``score`` of its own.
    """
    prefix = ""
    while True:
        yield estimator, prefix
        if _exact_kind(estimator) in _PIPELINES:
            name, estimator = estimator.steps[-1]
            prefix += f"{name}__"
        elif is_search(estimator):
            estimator = getattr(estimator, "best_estimator_", estimator.estimator)
        elif is_frozen(estimator):
            estimator = estimator.estimator
        else:
            return


def final_estimator(estimator: Any) -> Any:
    """Return the model at the end of all Pipelines, searches and frozen estimators."""
    last, _ = list(layers(estimator))[-1]
    return last


def outermost_search(estimator: Any) -> Any:
    """Return the search that is the estimator or ends it, or None."""
    return next((layer for layer, _ in layers(estimator) if is_search(layer)), None)


def first_step(estimator: Any) -> Any:
    """Return what gets X first in a prediction."""
    steps = flatten(estimator)
    return steps[0] if steps else estimator


def score_owner(estimator: Any) -> Any:
    """Return what computes this one's ``score``: a search with a metric, or the last model."""
    for layer, _ in layers(estimator):
        if is_search(layer) and layer.scoring is not None:
            break
    if _overrides_score(layer):
        return layer
    if is_pipeline(layer):  # a subclass, at which the layers end
        return score_owner(layer.steps[-1][1])
    if wrapper_kind(layer) in _HAND_SCORE_ON:
        return score_owner(getattr(layer, "estimator_", layer.estimator))
    return layer


def _overrides_score(estimator: Any) -> bool:
    own = getattr_static(type(estimator), "score", None)
    return own is not getattr_static(prediction_class(estimator), "score", None)


def may_take_nan(estimator: Any) -> bool:
    """Return False only if the estimator is sure to refuse NaN.

    A Pipeline's own tags ignore its imputer, so ask the first step that does not just pass NaN on.
    """
    steps = flatten(estimator)
    step = next((step for step in steps if not kind_of(step).endswith("Scaler")), steps[-1])
    tags = tags_of(step)
    if tags is None or tags.input_tags.allow_nan:
        return True
    if step is not steps[-1] and kind_of(step) in _HAND_COLUMNS_ON:
        return True
    if step is not steps[-1] and not kind_of(step).startswith("sklearn."):
        return True  # few home-made transformers set the tag
    inner = step.get_params().values() if hasattr(step, "get_params") else ()
    return any(may_take_nan(value) for value in inner if is_pipeline(value))
