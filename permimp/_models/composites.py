"""Where each known wrapper keeps its fitted members, and which columns they see."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from permimp._data import Table, as_table
from permimp._models.pipelines.cut import CONSTANT, PipelineCut, is_affine
from permimp._models.wrappers import RESPONSES, kind_of, wrapper_kind
from permimp._utils.arrays import Array

Answer = Callable[[str, Any], Array]  # from a method's name and X to a member's outputs


class Layout(NamedTuple):
    """Names of a wrapper's attributes."""

    members: str = "estimators_"  # one estimator, or a list
    inside: str = ""  # where each item of that list keeps the member, if it is not one itself
    columns: str = ""  # a list of positions for each member, unless all see every column
    threshold: str = ""  # the score at which the label changes, unless the likeliest class wins


_BAGGING = Layout(columns="estimators_features_")
LAYOUTS = {
    "imblearn.BalancedBaggingClassifier": _BAGGING,
    "imblearn.EasyEnsembleClassifier": _BAGGING,
    "imblearn.RUSBoostClassifier": Layout(),
    "sklearn.AdaBoostClassifier": Layout(),
    "sklearn.AdaBoostRegressor": Layout(),
    "sklearn.BaggingClassifier": _BAGGING,
    "sklearn.BaggingRegressor": _BAGGING,
    "sklearn.CalibratedClassifierCV": Layout("calibrated_classifiers_", inside="estimator"),
    "sklearn.FixedThresholdClassifier": Layout("estimator_", threshold="threshold"),
    "sklearn.MultiOutputClassifier": Layout(),
    "sklearn.MultiOutputRegressor": Layout(),
    "sklearn.OneVsOneClassifier": Layout(),
    "sklearn.OneVsRestClassifier": Layout(),
    "sklearn.RANSACRegressor": Layout("estimator_"),
    "sklearn.StackingClassifier": Layout(),
    "sklearn.StackingRegressor": Layout(),
    "sklearn.TransformedTargetRegressor": Layout("regressor_"),
    "sklearn.TunedThresholdClassifierCV": Layout("estimator_", threshold="best_threshold_"),
    "sklearn.VotingClassifier": Layout(),
    "sklearn.VotingRegressor": Layout(),
}
# These pass on what ``estimator_`` gives, for all the columns or for those that they keep.
_FORWARDERS = {
    "permimp.AllRelevantSelector",
    "permimp.PermutationImportance",
    "permimp.RecursiveSelector",
    "sklearn.RFE",
    "sklearn.RFECV",
}
_SMOOTH_INVERSES = (None, np.exp, np.exp2, np.expm1, np.sinh, np.square)


class _HeardEnoughError(Exception):
    """Ends a wrapper's call, once we know what it gives to its members."""


class ReplayedMember:
    """Looks like a member, but ``answer(method, X)`` gives its outputs."""

    def __init__(self, member: Any, answer: Answer) -> None:
        self._member = member
        self._answer = answer

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._member, name)
        if name not in RESPONSES:
            return found

        def method(X: Any) -> Array:
            return self._answer(name, X).copy()  # the wrapper may write to it

        method.__name__ = name  # scikit-learn tells probabilities from scores by the name
        return method

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def __sklearn_tags__(self) -> Any:
        return self._member.__sklearn_tags__()


def is_forwarder(estimator: Any) -> bool:
    return wrapper_kind(estimator) in _FORWARDERS


def cut_forwarder(selector: Any, table: Table) -> PipelineCut:
    """Return the model inside a selector, and X as that model gets it."""
    step = _ModelInput(selector)
    inputs = as_table(step.transform(table.rows()))
    if table.labels is not None and inputs.labels is not None:
        positions = {name: j for j, name in enumerate(table.names)}
        sources = np.array([positions.get(name, CONSTANT) for name in inputs.names], dtype=int)
        if (sources != CONSTANT).any():  # or else the columns were renamed
            return PipelineCut([step], selector.estimator_, inputs, sources)
    sources = np.arange(table.n_columns)
    if inputs.n_columns != table.n_columns:
        sources = sources[selector.support_]
    return PipelineCut([step], selector.estimator_, inputs, sources)


class _ModelInput:
    """A step that gives what a selector passes to its model.

    That may not be what its ``transform`` gives, so we let it predict, and listen.
    """

    def __init__(self, selector: Any) -> None:
        self._selector = selector

    def transform(self, X: Any) -> Any:
        heard = []

        def listen(method: str, given: Any) -> Array:
            heard.append(given)
            raise _HeardEnoughError

        listener = _shallow_copy(self._selector)
        listener.estimator_ = ReplayedMember(listener.estimator_, listen)
        method = next(method for method in RESPONSES if hasattr(self._selector, method))
        with suppress(_HeardEnoughError):
            getattr(listener, method)(X)
        return heard[0]


class Wrapper:
    """A fitted meta-estimator whose type is in ``LAYOUTS``."""

    def __init__(self, estimator: Any) -> None:
        self._estimator = estimator
        self._layout = LAYOUTS[wrapper_kind(estimator)]
        self._attribute = self._layout.members
        if not hasattr(estimator, self._attribute):  # a threshold around a fitted model
            self._attribute = "estimator"
        held = getattr(estimator, self._attribute)
        self._holds_list = isinstance(held, list | tuple)
        self._items = held if self._holds_list else [held]
        inside = self._layout.inside
        self.members = [getattr(item, inside) if inside else item for item in self._items]
        self.reads_columns = bool(getattr(estimator, "passthrough", False))

    @property
    def may_jump(self) -> bool:
        """Tell whether the last bit of a member's output might change the wrapper's by much.

        That takes code of the user's choice, such as a rounding or a tree as the final estimator.
        """
        if hasattr(self._estimator, "final_estimator_"):
            final = type(self._estimator.final_estimator_)
            return not final.__module__.startswith("sklearn.linear_model.")
        transformer = getattr(self._estimator, "transformer_", None)
        if transformer is None:
            return False
        if kind_of(transformer) == "sklearn.FunctionTransformer":
            return transformer.inverse_func not in _SMOOTH_INVERSES
        return not is_affine(transformer)

    def columns(self, n_columns: int) -> list[Array]:
        """Return, for each member, the column of X that each of its inputs is."""
        everything = [np.arange(n_columns)] * len(self.members)
        return getattr(self._estimator, self._layout.columns, everything)

    def member_inputs(self, method: str, X: Any, examples: list[dict[str, Array]]) -> list[Any]:
        """Return X as each member gets it, without letting any of them predict.

        ``examples`` has some outputs of each member, which stand in for the real ones.
        """
        inputs: dict[int, Any] = {}

        def listen(k: int, asked: str, given: Any) -> Array:
            inputs[k] = given
            if len(inputs) == len(self.members):
                raise _HeardEnoughError
            return examples[k][asked][:1].repeat(as_table(given).n_rows, axis=0)

        answers: list[Answer] = [partial(listen, k) for k in range(len(self.members))]
        with suppress(_HeardEnoughError):
            getattr(self.with_answers(answers, needs_columns=True), method)(X)
        return [inputs[k] for k in range(len(self.members))]

    def with_answers(self, answers: list[Answer], *, needs_columns: bool) -> Any:
        """Return a copy whose members give these answers, and are not called.

        Unless it ``needs_columns``, the copy takes any one column in place of X.
        """
        items = []
        for item, member, answer in zip(self._items, self.members, answers, strict=True):
            replayed = ReplayedMember(member, answer)
            if self._layout.inside:
                holder = _shallow_copy(item)
                setattr(holder, self._layout.inside, replayed)
                items.append(holder)
            else:
                items.append(replayed)

        replica = _shallow_copy(self._estimator)
        fields = vars(replica)
        fields[self._attribute] = items if self._holds_list else items[0]
        if "n_jobs" in fields:
            fields["n_jobs"] = 1
        if "verbose" in fields:
            fields["verbose"] = 0
        if not needs_columns:
            fields.pop("feature_names_in_", None)
            fields["n_features_in_"] = 1
            if self._layout.columns:
                fields[self._layout.columns] = [[0]] * len(items)
        return replica

    def boundary(self, method: str) -> float | None:
        """Return the score at which a label changes, or None if the highest score wins."""
        threshold = getattr(self._estimator, self._layout.threshold, "auto")
        if not isinstance(threshold, str):
            return threshold
        if not getattr(self._estimator, "multilabel_", False):
            return None
        return 0.5 if method == "predict_proba" else 0.0


def _shallow_copy(estimator: Any) -> Any:
    """Copy without ``copy.copy``, for which a subclass could return the caller's own object."""
    replica = object.__new__(type(estimator))
    vars(replica).update(vars(estimator))
    return replica
