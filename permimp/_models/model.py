"""The thing being explained: an estimator, a native booster or a function."""

import sys
from collections.abc import Callable
from functools import partial
from inspect import isclass, ismethod
from typing import Any

import numpy as np
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

from permimp._data import Table, as_array
from permimp._models.columns import check_columns
from permimp._models.wrappers import (
    RESPONSES,
    final_estimator,
    flatten,
    is_fitted,
    kind_of,
    prediction_kind,
    tags_of,
    unwrap,
)
from permimp._utils.arrays import Array
from permimp._utils.errors import listing

RAW_SCORE = "raw_score"  # stands for a method that gives a booster's sum of trees

_BOOSTERS = {"lightgbm.Booster", "xgboost.Booster", "catboost.CatBoost"}

_TRIED_ROWS = 32
_LEAST_ROWS = 20  # to tell from the probabilities how the labels are counted

_OPTIONS: dict[str, dict[str, Any]] = {
    "catboost": {"prediction_type": "RawFormulaVal"},
    "lightgbm": {"raw_score": True},
    "xgboost": {"output_margin": True},
}


def check_not_pairwise(estimator: Any) -> None:
    tags = tags_of(estimator)
    if tags is not None and tags.input_tags.pairwise:
        raise ValueError(
            "The estimator takes a precomputed kernel or distance matrix, whose columns are "
            "samples, not features. Pass a model or a Pipeline that takes the features."
        )


class Model:
    """A fitted estimator.

    Algorithms ``call`` its methods. Scorers ask for a response, such as ``predict_proba``:
    ``method_for`` names the method that has it, and ``respond`` turns the one into the other.
    """

    def __init__(self, estimator: Any, y: Any = None) -> None:
        self.given = estimator  # what a scorer gets
        self._called = estimator  # what gives the outputs
        self.core = unwrap(estimator)  # what a fast algorithm reads
        self._y = y
        self.tags = tags_of(self.core)
        self.classes = classes_of(self.core)
        self.earlier_labels: Array | None = None  # of a stream, whose batches may lack a class
        self._type = self.tags and self.tags.estimator_type
        self.is_classifier = self._type == "classifier" or (
            self._type is None and self.classes is not None
        )
        self._failing: set[str] = set()  # methods that the model has, but that always raise

    def find_failing_methods(self, table: Table) -> None:
        """Some AutoML classes have the methods of a classifier even when they are regressors."""
        if self._type or self.is_classifier or not self.method_for("predict"):
            return
        for method in filter(None, map(self.method_for, ("decision_function", "predict_proba"))):
            try:
                _try_method(self, method, table)
            except Exception:
                self._failing.add(method)

    def find_classes(self, response: str, outputs: Array) -> None:
        """Take the classes from y, if the model does not name them."""
        untyped = not isinstance(self, Function) and not self._type
        if untyped and response == "predict_proba" and outputs[0].size > 1:
            self.is_classifier |= as_array(self._y).size == len(outputs)
        if self.classes is None and (self.is_classifier or isinstance(self, Function)):
            scores = None if response == "predict" else outputs
            self.classes = infer_classes(as_array(self._y), scores, self.earlier_labels)

    def method_for(self, response: str) -> str | None:
        if response == RAW_SCORE:
            return response if _is_booster(final_estimator(self.core)) else None
        works = hasattr(self.core, response) and response not in self._failing
        return response if works else None

    def finest_method(self) -> str | None:
        """Name a method that gives scores, which show small changes that labels hide."""
        return self.method_for("decision_function") or self.method_for("predict_proba")

    def any_method(self) -> str:
        """Name the finest method that gives outputs, or "" if none does."""
        return self.finest_method() or next(filter(None, map(self.method_for, RESPONSES)), "")

    def respond(self, response: str, outputs: Array) -> Array:
        """Convert outputs whose first axis is the rows."""
        return outputs

    def call(self, method: str, X: Any) -> Array:
        outputs = self._bound(method)(X)
        if isinstance(outputs, list) and isinstance(self.classes, list):
            return np.hstack(outputs)  # the probabilities of several targets, side by side
        outputs = np.array(as_array(outputs))  # a copy, since it may be a view of X
        n_rows = X.shape[0] if hasattr(X, "shape") else len(X)
        if outputs.shape[:1] != (n_rows,):
            raise ValueError(
                f"The model must give one output per row, but for {n_rows} rows it gave an "
                f"array of shape {outputs.shape}."
            )
        return outputs

    def _bound(self, method: str) -> Callable[..., Any]:
        if method == RAW_SCORE:
            return self._raw_score
        if kind_of(self.core) == "xgboost.Booster":
            return self._call_xgboost
        return getattr(self._called, method)

    def _call_xgboost(self, X: Any, **options: Any) -> Any:
        matrix = sys.modules["xgboost"].DMatrix(X, enable_categorical=True)
        return self.core.predict(matrix, **options)

    def _raw_score(self, X: Any) -> Any:
        """Return a booster's sum of trees, before any link."""
        *steps, last = flatten(self.core)
        for step in steps:
            X = step.transform(X)
        if last is not self.core:
            return Model(last)._raw_score(X)
        return _booster_raw_score(last, self._bound("predict"), X)


class Function(Model):
    """One method or function, whose output serves as predictions and as probabilities."""

    def __init__(self, given: Any, y: Any) -> None:
        owner, self.method = _owner_and_method(given)
        super().__init__(owner, y)
        self.given = given
        self.tags = None
        self.is_classifier = False

    def method_for(self, response: str) -> str | None:
        if response == RAW_SCORE and self.given is self.core:  # a native booster
            return super().method_for(response)
        return self.method if response in ("predict", "predict_proba", "labels") else None

    def respond(self, response: str, outputs: Array) -> Array:
        if response == "predict":
            return outputs
        if outputs.size == len(outputs):
            outputs = np.column_stack([1 - outputs.ravel(), outputs.ravel()])
        if response == "predict_proba":
            return outputs
        return self.classes[outputs.argmax(axis=1)]


def _owner_and_method(given: Any) -> tuple[Any, str]:
    """Find the model behind a bound method, so that a fast algorithm can read it."""
    if ismethod(given):
        owner = given.__self__
        name = given.__name__
        responds = name in (*RESPONSES, "score_samples") and hasattr(owner, "fit")
        # After ``super().predict``, the owner's method of that name is another one.
        if responds and getattr(owner, name, None) == given:
            return owner, name
        if kind_of(owner) == "lightgbm.Booster":
            return owner, name
    return given, "predict" if hasattr(given, "predict") else "__call__"


def as_model(estimator: Any, table: Table, y: Any = None) -> Model:
    """Wrap what the caller passed as a fitted model, and check it against X."""
    is_estimator = any(hasattr(estimator, name) for name in ("fit", "score", *RESPONSES))
    if isclass(estimator) or not (is_estimator or callable(estimator)):
        raise TypeError(
            "estimator must be a fitted model, or a function from X to predictions; "
            f"got {estimator!r}."
        )
    if is_estimator and not _is_like_a_function(estimator):
        model = Model(estimator, y)
        model.find_failing_methods(table)
    else:
        model = Function(estimator, y)
    check_not_pairwise(model.core)
    _check_fitted(model, table)
    check_columns(model.core, table, partial(model.call, model.any_method()))
    return model


def _is_like_a_function(model: Any) -> bool:
    """Tell whether only the values can show what ``predict`` gives, as in statsmodels."""
    outputs = [method for method in RESPONSES if hasattr(model, method)]
    says_nothing = tags_of(model) is None and classes_of(model) is None
    return kind_of(model) in _BOOSTERS or (outputs == ["predict"] and says_nothing)


def _try_method(model: Model, method: str, table: Table) -> None:
    """Raise what the method raises on X. If it works on a few rows, a slow model is spared more."""
    try:
        model.call(method, table.rows(np.arange(min(table.n_rows, _TRIED_ROWS))))
    except Exception:
        model.call(method, table.rows())


def _check_fitted(model: Model, table: Table) -> None:
    if not hasattr(model.core, "fit") or is_fitted(model.core):
        return
    # Many home-made estimators leave no sign of being fitted, so try a prediction.
    method = model.any_method()
    try:
        if method:
            _try_method(model, method, table)
        elif type(model.core).__module__.startswith("sklearn."):
            check_is_fitted(model.core)
    except Exception as error:
        raise NotFittedError(
            f"This {type(model.core).__name__} is not fitted. Call its fit method first, or let "
            "PermutationImportance fit it in folds."
        ) from error


def classes_of(estimator: Any) -> Any:
    """Return an array, a list of arrays for several targets, or None."""
    classes = getattr(estimator, "classes_", None)
    if classes is None or isinstance(classes, np.ndarray):
        return classes
    several = isinstance(classes, list) and all(np.ndim(item) == 1 for item in classes)
    return [*map(np.asarray, classes)] if several else np.asarray(classes)


def infer_classes(y: Array, scores: Array | None, earlier: Array | None) -> Array:
    """Match the labels in y, and those seen ``earlier``, to the columns of ``scores``.

    If the counts differ, only labels that are themselves column numbers can be placed.
    """
    if y.size != len(y):
        return np.arange(y.shape[1])
    present = np.unique(y) if earlier is None else np.union1d(y, earlier)
    if scores is None:
        return present
    if scores.size == len(scores):
        scores = np.column_stack([1 - scores.ravel(), scores.ravel()])
    width = scores.shape[1]
    if len(present) == width:
        return present
    numbers = set(present.tolist()) <= set(range(max(width, len(present))))
    if numbers and not _fit_another_column(y.ravel().astype(int), scores):
        return np.arange(width).astype(y.dtype)
    problem = "The model has no column for some of them."
    if len(present) < width:
        unused = np.sort(np.argsort(scores.mean(axis=0))[: width - len(present)]).tolist()
        problem = (
            f"A class is absent from these rows, probably that of column {listing(unused)}, so "
            "the columns cannot be matched to the labels."
        )
    raise ValueError(
        f"The model gives probabilities for {width} classes but does not name them, and y has "
        f"the {len(present)} classes {listing(present.tolist())}. {problem} Pass an estimator "
        "with classes_, or its predict_proba method itself, or rows with every class."
    )


def _fit_another_column(labels: Array, scores: Array) -> bool:
    """Tell whether the labels look counted from 1 or from -1, rather than from 0."""
    if len(labels) < _LEAST_ROWS or labels.max() >= scores.shape[1]:
        return False
    fit = {
        shift: scores[np.arange(len(labels)), labels + shift].mean()
        for shift in (0, -1, 1)
        if labels.min() + shift >= 0 and labels.max() + shift < scores.shape[1]
    }
    return max(fit.values()) > fit[0]


def _is_booster(model: Any) -> bool:
    return _library(model) in _OPTIONS


def _booster_raw_score(model: Any, predict: Callable[..., Any], X: Any) -> Any:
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
