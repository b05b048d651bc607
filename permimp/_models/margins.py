"""A boosting library's raw score: the sum of its trees, before any link."""

from collections.abc import Callable
from typing import Any

from permimp._models.kinds import prediction_kind

_OPTIONS: dict[str, dict[str, Any]] = {
    "catboost": {"prediction_type": "RawFormulaVal"},
    "lightgbm": {"raw_score": True},
    "xgboost": {"output_margin": True},
}


def has_margin(model: Any) -> bool:
    return _library(model) in _OPTIONS


def margin(model: Any, predict: Callable[..., Any], X: Any) -> Any:
    """Ask a booster for its raw score, through its own ``predict``."""
    return predict(X, **_OPTIONS[_library(model)])


def _library(model: Any) -> str:
    return prediction_kind(model).partition(".")[0]
