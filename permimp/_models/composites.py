"""Where each known wrapper keeps its fitted members, and which columns they see."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from permimp._data import Table, as_table
from permimp._models.kinds import RESPONSES
from permimp._models.pipelines import PipelineCut
from permimp._models.wrappers import wrapper_kind
from permimp._utils.arrays import Array


class Layout(NamedTuple):
    """Names of a wrapper's attributes."""

    members: str = "estimators_"  # one estimator, or a list
    inside: str = ""  # of each item of that list, if the member is one level further down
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
_ELIMINATORS = ("sklearn.RFE", "sklearn.RFECV")
_SELECTORS = ("permimp.AllRelevantSelector", "permimp.RecursiveSelector")
_FORWARDERS = (*_ELIMINATORS, *_SELECTORS, "permimp.PermutationImportance")


def is_forwarder(estimator: Any) -> bool:
    return wrapper_kind(estimator) in _FORWARDERS


def cut_forwarder(selector: Any, table: Table) -> PipelineCut:
    """Return the model inside a selector, and X as that model gets it."""
    kind, sources = wrapper_kind(selector), np.arange(table.n_columns)
    if kind in _ELIMINATORS:
        table, sources = as_table(selector.transform(table.rows())), sources[selector.support_]
    elif kind in _SELECTORS:
        table = as_table(selector._model_input(table.rows()))
        sources = sources if selector._holds_constant else sources[selector.support_]
    return PipelineCut([], selector.estimator_, table, sources)


class ReplayedMember:
    """Looks like a member, but ``answer(method, X)`` gives its outputs."""

    def __init__(self, member: Any, answer: Callable[[str, Any], Array]) -> None:
        self._member, self._answer = member, answer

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


class Wrapper:
    """A fitted meta-estimator whose type is in ``LAYOUTS``."""

    def __init__(self, estimator: Any) -> None:
        self._estimator, self._layout = estimator, LAYOUTS[wrapper_kind(estimator)]
        # A threshold around a fitted model needs no fit of its own.
        self._where = (
            self._layout.members if hasattr(estimator, self._layout.members) else "estimator"
        )
        held, inside = getattr(estimator, self._where), self._layout.inside
        self._items = held if isinstance(held, list | tuple) else [held]
        self.members = [getattr(item, inside) if inside else item for item in self._items]
        self.reads_columns = bool(getattr(estimator, "passthrough", False))

    def columns(self, n_columns: int) -> list[Array]:
        """Return, for each member, the column of X that each of its inputs is."""
        everything = [np.arange(n_columns)] * len(self.members)
        return getattr(self._estimator, self._layout.columns, everything)

    def with_stand_ins(self, answers: list[Callable[[str, Any], Array]], blind: bool) -> Any:
        """Return a shallow copy. A ``blind`` one takes any one column in place of X."""
        twin, items = copy.copy(self._estimator), []
        for item, member, answer in zip(self._items, self.members, answers, strict=True):
            items.append(copy.copy(item) if self._layout.inside else ReplayedMember(member, answer))
            if self._layout.inside:
                setattr(items[-1], self._layout.inside, ReplayedMember(member, answer))
        fields = vars(twin)
        fields[self._where] = items if isinstance(fields[self._where], list | tuple) else items[0]
        fields |= {name: quiet for name, quiet in (("n_jobs", 1), ("verbose", 0)) if name in fields}
        if blind:
            fields.pop("feature_names_in_", None)
            fields["n_features_in_"] = 1
            if self._layout.columns:
                fields[self._layout.columns] = [[0]] * len(items)
        return twin

    def boundary(self, method: str) -> float | None:
        """Return the score at which a label changes, or None if the highest score wins."""
        threshold = getattr(self._estimator, self._layout.threshold, "auto")
        if not isinstance(threshold, str):
            return threshold
        several_labels = getattr(self._estimator, "multilabel_", False)
        return (0.5 if method == "predict_proba" else 0.0) if several_labels else None
