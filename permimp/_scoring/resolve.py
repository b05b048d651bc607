"""From the ``scoring`` argument to a list of scorers."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin, is_classifier
from sklearn.metrics import d2_tweedie_score, get_scorer_names, make_scorer, r2_score

from permimp._data import Dataset, as_array, factorize, take_rows
from permimp._data.probe import spaced_rows
from permimp._models.model import Model, classes_of
from permimp._models.wrappers import (
    final_estimator,
    is_search,
    prediction_class,
    prediction_kind,
    score_owner,
    tags_of,
    unwrap,
)
from permimp._scoring.metrics.ranking import concordance_index
from permimp._scoring.metrics.steadied import capped_log_loss, log_losses
from permimp._scoring.scorers import Recipe, Scorer, accepts, as_scorer, groups_parameter
from permimp._utils.arrays import Array
from permimp._utils.errors import listing

_FEW_OF_CLASS = 25  # rows; with fewer, a class's own ROC AUC is mostly noise
_SCORED_BY_ACCURACY = {
    "catboost.CatBoostClassifier",
    "sklearn.KNeighborsClassifier",
    "sklearn.MultiOutputClassifier",
    "sklearn.RadiusNeighborsClassifier",
}
_TWEEDIE_POWERS = {"sklearn.PoissonRegressor": 1, "sklearn.GammaRegressor": 2}
_RANKERS = {"lightgbm.LGBMRanker", "xgboost.XGBRanker", "catboost.CatBoostRanker"}
_SURVIVAL_SCORES = {"sksurv.SurvivalAnalysisMixin.score", "sksurv.IPCRidge.score"}
_COMPARED_ROWS = 128

# Their probabilities are shares of votes, and so may be exactly 0.
_COUNT_VOTES = {
    "BaggingClassifier",
    "DecisionTreeClassifier",
    "ExtraTreesClassifier",
    "KNeighborsClassifier",
    "RadiusNeighborsClassifier",
    "RandomForestClassifier",
}

# The parameters that rebalance classes, each with its values other than None that do not.
_NO_REBALANCING: dict[str, tuple[Any, ...]] = {
    "class_weight": (),
    "class_weights": (),
    "auto_class_weights": ("None",),
    "scale_pos_weight": (1,),
    "is_unbalance": (False,),
    "pos_bagging_fraction": (1,),
    "neg_bagging_fraction": (1,),
    "sampling_strategy": (),
}


def is_several(scoring: Any) -> bool:
    return isinstance(scoring, list | tuple | set | Mapping)


def resolve_scorers(model: Model, scoring: Any, data: Dataset, fitted: bool = True) -> list[Scorer]:
    """Return the scorers, once it is clear that they suit the weights and labels of ``data``."""
    if is_auto(scoring):
        scoring = auto_scoring(model.given, data)
        if is_auto_log_loss(scoring) and fitted and not knows_classes(model.classes, data).all():
            scoring = None  # a class that the model has never seen has no finite log loss
    scorers = [own_scorer(model, data, fitted)] if scoring is None else _listed(scoring)
    for scorer in scorers:
        _check_arguments(scorer, model, data)
    return [scorer.for_model(model) for scorer in scorers]


def is_auto(scoring: Any) -> bool:
    return isinstance(scoring, str) and scoring == "auto"


def auto_scoring(estimator: Any, data: Dataset) -> Any:
    """Return what ``scoring="auto"`` stands for. The estimator need not be fitted.

    Accuracy hides what a column does for a rare class, so a classifier gets log loss. If its
    probabilities are missing or are skewed on purpose, it gets ROC AUC. None is its own score.
    """
    y = None if isinstance(data.y, Mapping | None) else as_array(data.y)
    if y is None or y.size != len(y) or is_search(score_owner(estimator)):
        return None
    model = unwrap(estimator)
    if getattr(tags_of(model), "estimator_type", None) != "classifier":
        return None
    classes = classes_of(model)
    counts = np.bincount(factorize(y.ravel()))
    n_present = len(counts)
    n_classes = n_present if classes is None else len(classes)
    has_probabilities = hasattr(model, "predict_proba")
    if n_present == n_classes > 1 and (not has_probabilities or _rebalances(model)):
        if n_classes > 2 and has_probabilities and counts.min() < _FEW_OF_CLASS:
            return "roc_auc_ovr_weighted"
        if n_classes > 2:
            return "roc_auc_ovr" if has_probabilities else "balanced_accuracy"
        if has_probabilities or hasattr(model, "decision_function"):
            return "roc_auc"
    return scoring_for_any_classes(model)


def scoring_for_any_classes(model: Any) -> Any:
    """Return a classifier's metric for rows that may lack some of its classes."""
    if not hasattr(model, "predict_proba"):
        return None
    lineage = {base.__name__ for base in type(final_estimator(model)).__mro__}
    return _CAPPED_LOG_LOSS if lineage & _COUNT_VOTES else _LOG_LOSS


def _rebalances(estimator: Any) -> bool:
    """Tell whether the model, or any part of it, weights or resamples the classes."""
    params = estimator.get_params() if hasattr(estimator, "get_params") else {}
    for path, value in params.items():
        name = path.rpartition("__")[2]
        is_off = value is None or (np.isscalar(value) and value in _NO_REBALANCING.get(name, ()))
        if hasattr(value, "fit_resample") or (name in _NO_REBALANCING and not is_off):
            return True
    return False


def knows_classes(classes: Array | None, data: Dataset) -> Array:
    """Mark the rows whose class is among those of a model."""
    y = as_array(data.y).ravel()
    return np.ones(len(y), dtype=bool) if classes is None else np.isin(y, classes)


def _listed(scoring: Any) -> list[Scorer]:
    if isinstance(scoring, Scorer):
        return [scoring]
    if not is_several(scoring):
        return [as_scorer(scoring)]
    if not scoring:
        raise ValueError(f"scoring names no metric; got {scoring!r}.")
    if isinstance(scoring, Mapping):
        return [as_scorer(value, str(name)) for name, value in scoring.items()]
    if not all(isinstance(name, str) for name in scoring) or len(set(scoring)) < len(scoring):
        raise ValueError(
            f"A list as scoring must hold distinct metric names; got {scoring!r}. "
            "Give scorers in a dict, by name."
        )
    return [as_scorer(name) for name in scoring]


def _check_arguments(scorer: Scorer, model: Model, data: Dataset) -> None:
    function = scorer.recipe.metric if scorer.recipe else scorer.function
    if function is call_score:
        function = model.given.score
    if data.weights is not None and not accepts(function):
        raise TypeError(
            f"sample_weight was given, but the scorer {scorer.name!r} cannot take it. "
            "Give it a sample_weight argument, choose another metric, or drop the weights."
        )
    if scorer.takes_groups and data.labels is None and "groups" not in data.params:
        parameter = groups_parameter(function)
        if parameter is not None and parameter.default is parameter.empty:
            raise ValueError(
                f"The metric {scorer.name!r} needs a label for each row, such as its query. Pass "
                "them as groups, to permutation_importance or to a selector's fit."
            )


def call_score(estimator: Any, X: Any, y: Any, **params: Any) -> Any:
    return estimator.score(X, y, **params)


def own_scorer(model: Model, data: Dataset, fitted: bool = True) -> Scorer:
    """Return the scorer for ``scoring=None``. A guess is checked only if the model is fitted."""
    owner = score_owner(model.given)
    if _is_ranker_without_score(owner, data):
        return as_scorer("ndcg")
    if not hasattr(model.given, "score"):
        raise TypeError(
            f"{type(model.given).__name__} has no score method, so scoring is needed: "
            'for example scoring="r2", scoring="roc_auc", or '
            "scoring=lambda model, X, y: -model.predict(X).std()."
        )
    takes_groups = groups_parameter(model.given.score) is not None
    opaque = Scorer("score", call_score, takes_groups=takes_groups)
    if is_search(owner):
        return _scorer_of_search(owner, outermost=unwrap(owner) is model.core) or opaque
    if _score_function(owner) is ClassifierMixin.score:
        return as_scorer("accuracy")
    if _score_function(owner) is RegressorMixin.score:
        return as_scorer("r2")
    guess = _guess(owner)
    if guess is None or (fitted and not _agrees(guess, model.given, data)):
        return opaque
    return guess


def _score_function(estimator: Any) -> Any:
    """Return the function behind the ``score`` method, or None if there is no such method."""
    return getattr(getattr(estimator, "score", None), "__func__", None)


def _full_name(definition: Any) -> str:
    """Name a class or a function as ``package.name``."""
    package = (getattr(definition, "__module__", None) or "").partition(".")[0]
    return f"{package}.{getattr(definition, '__qualname__', '')}"


def _is_ranker_without_score(estimator: Any, data: Dataset) -> bool:
    """LightGBM's ranker has no ``score``, and the other two need more than X and y for theirs."""
    for base in type(estimator).__mro__:
        if _full_name(base) in _RANKERS:
            has_own_score = hasattr(estimator, "score") and (
                _score_function(estimator) is not getattr(base, "score", False)
            )
            finds_queries = base.__name__ == "XGBRanker" and "qid" in data.names
            return not (has_own_score or finds_queries)
    return False


def _guess(estimator: Any) -> Scorer | None:
    """Return the metric that a library's own ``score`` method is known to use."""
    score = _score_function(estimator)
    if _full_name(score) in _SURVIVAL_SCORES:
        predicts_time = not getattr(estimator, "_predict_risk_score", True)
        return as_scorer(make_scorer(concordance_index, predicts_time=predicts_time))
    base = prediction_class(estimator)
    is_replaced = "score" in getattr(estimator, "__dict__", {})
    if is_replaced or score is not getattr(base, "score", None):
        return None

    kind = prediction_kind(estimator)
    if kind in _SCORED_BY_ACCURACY:
        return as_scorer("accuracy")
    if kind in _TWEEDIE_POWERS or kind == "sklearn.TweedieRegressor":
        power = _TWEEDIE_POWERS.get(kind) or estimator.power
        return as_scorer(make_scorer(d2_tweedie_score, power=power))
    if kind in ("sklearn.RFECV", "sklearn.LogisticRegressionCV"):
        if callable(estimator.scoring) or estimator.scoring in get_scorer_names():
            return as_scorer(estimator.scoring)
        return as_scorer("accuracy" if is_classifier(estimator) else "r2")
    if kind == "catboost.CatBoostRegressor":
        settings = estimator.get_params()
        if "RMSEWithUncertainty" in (settings.get("loss_function"), settings.get("objective")):
            return as_scorer(make_scorer(_r2_of_the_mean), "r2")
        return as_scorer(make_scorer(r2_score, multioutput="variance_weighted"), "r2")
    return None


def _r2_of_the_mean(y: Any, mean_and_variance: Any, sample_weight: Any = None) -> float:
    return r2_score(y, mean_and_variance[:, 0], sample_weight=sample_weight)


def _agrees(scorer: Scorer, estimator: Any, data: Dataset) -> bool:
    """Compare a scorer with the estimator's ``score`` on some rows.

    Every second row gets another row's target, since all metrics agree on a perfect fit.
    """
    n_rows = data.table.n_rows
    rows = spaced_rows(n_rows, _COMPARED_ROWS)
    target_rows = np.where(np.arange(len(rows)) % 2, rows, rows[::-1])
    try:
        y = take_rows(data.y, target_rows)
        expected = estimator.score(data.table.rows(rows), y)
    except Exception:  # such as for a class that is not in these rows
        return True
    try:
        found = scorer.function(estimator, data.table.rows(rows), y)
    except Exception:  # as for a home-made model without the tags that a scorer reads
        return False
    return bool(np.isclose(found, expected, rtol=1e-6, atol=1e-9, equal_nan=True))


def _scorer_of_search(search: Any, outermost: bool) -> Scorer | None:
    """Return the search's own scorer, or None if only its ``score`` method can apply that."""
    if isinstance(search.scorer_, dict):
        if not isinstance(search.refit, str):
            raise ValueError(
                "The search has several metrics and its refit names none of them, so scoring "
                f"is needed: one of {listing(list(search.scorer_))}."
            )
        scorer = as_scorer(search.scorer_[search.refit], search.refit)
    else:
        scorer = as_scorer(search.scoring)
    if scorer.recipe is not None:
        return scorer
    returns_dict = search.multimetric_ and not isinstance(search.scorer_, dict)
    if not outermost or returns_dict:
        return None

    def score_best_model(_: Any, X: Any, y: Any, **params: Any) -> Any:
        return scorer.function(search.best_estimator_, X, y, **params)

    return replace(scorer, function=score_best_model)


def _neg_log_loss(model: Any, X: Any, y: Any, sample_weight: Array | None = None) -> float:
    return -np.average(log_losses(y, model.predict_proba(X), model.classes_), weights=sample_weight)


def _neg_capped_log_loss(model: Any, X: Any, y: Any, sample_weight: Array | None = None) -> float:
    probabilities = model.predict_proba(X)
    return -capped_log_loss(y, probabilities, labels=model.classes_, sample_weight=sample_weight)


# These are "neg_log_loss" for rows that may lack some of the model's classes. They also leave out
# scikit-learn's checks of y, which take as long as fitting a small model.
_LOG_LOSS = replace(as_scorer("neg_log_loss"), function=_neg_log_loss)
_CAPPED_LOG_LOSS = Scorer(
    "neg_log_loss", _neg_capped_log_loss, Recipe(capped_log_loss, {}, -1, ("predict_proba",))
)


def is_auto_log_loss(scoring: Any) -> bool:
    """Tell whether this is the log loss that "auto" chose, and not one that the caller named."""
    return getattr(scoring, "function", None) in (_neg_log_loss, _neg_capped_log_loss)
