"""A boosting library's raw score: what its trees add up to, before any link."""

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
    library = _library(model)
    scores = predict(X, **_OPTIONS[library])
    return scores / _n_averaged(model) if library == "lightgbm" else scores


def _n_averaged(model: Any) -> int:
    """LightGBM's random forest predicts from the mean of its trees, but reports their sum."""
    booster = getattr(model, "booster_", model)
    if "\naverage_output\n" not in booster.model_to_string(num_iteration=1):
        return 1
    return booster.best_iteration if booster.best_iteration > 0 else booster.current_iteration()


def _library(model: Any) -> str:
    return prediction_kind(model).partition(".")[0]
