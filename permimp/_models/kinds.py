"""What an object is, asked without importing its library."""

import re
from contextlib import suppress
from typing import Any

from sklearn.exceptions import NotFittedError
from sklearn.utils import get_tags
from sklearn.utils.validation import check_is_fitted

RESPONSES = ("predict", "predict_proba", "decision_function", "predict_log_proba")

_LIBRARIES = ("sklearn", "imblearn", "lightgbm", "xgboost", "catboost", "sksurv")
# What a subclass may define again, and still predict as its base class does.
_UNUSED_IN_PREDICTION = re.compile(
    r"fit|partial_fit|score|get_params|set_params|set_\w+_request|_parameter_constraints|_abc_impl"
    r"|__(init|repr|doc|module|dict|weakref|annotations|abstractmethods|slotnames)__"
    r"|__(firstlineno|static_attributes|sklearn_clone|sklearn_tags)__"
)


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
