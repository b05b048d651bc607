"""The members of a bagged ensemble, each as a model of the caller's classes."""

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.metaestimators import available_if

from permimp._data import Dataset, Table, as_array, as_table
from permimp._models.model import Model
from permimp._models.pipelines.cut import PipelineCut, checked_cut
from permimp._models.tree_nodes import category_features, encoded, standing_alone, tree_input
from permimp._models.wrappers import (
    chain,
    final_estimator,
    flatten,
    prediction_kind,
    tags_of,
    unwrap,
)
from permimp._utils.arrays import Array
from permimp._utils.checks import is_integer
from permimp._utils.errors import Declined


class MemberModel(Model):
    """A member predicts positions in the ensemble's classes, and may not have seen them all."""

    def __init__(self, member: Any, ensemble: Any) -> None:
        super().__init__(member)
        self._seen = self.classes
        self.classes = getattr(ensemble, "classes_", None)
        self.given = _ScoredMember(self)

    def respond(self, response: str, outputs: Array) -> Array:
        if self.classes is None or (isinstance(self.classes, list) and response != "predict"):
            return outputs
        if isinstance(self.classes, list):
            pairs = zip(self.classes, outputs.T.astype(int), strict=True)
            return np.column_stack([classes[indices] for classes, indices in pairs])
        if response == "predict":
            return self.classes[outputs.astype(int)]
        if response != "predict_proba" or len(self._seen) == len(self.classes):
            return outputs
        probabilities = np.zeros((len(outputs), len(self.classes)))
        probabilities[:, self._seen.astype(int)] = outputs
        return probabilities


class _ScoredMember(BaseEstimator):
    """A member, as it is handed to a scorer that calls the model itself."""

    def __init__(self, model: MemberModel) -> None:
        self.model = model
        self.classes_ = model.classes

    def predict(self, X: Any) -> Array:
        return self.model.respond("predict", self.model.call("predict", X))

    @available_if(lambda self: self.model.method_for("predict_proba"))
    def predict_proba(self, X: Any) -> Array:
        return self.model.respond("predict_proba", self.model.call("predict_proba", X))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        if self.model.is_classifier:
            is_right = self.predict(X).reshape(len(y), -1) == as_array(y).reshape(len(y), -1)
            return np.average(is_right.all(axis=1), weights=sample_weight)
        if sample_weight is None:  # a survival tree takes none
            return self.model.core.score(X, y)
        return self.model.core.score(X, y, sample_weight=sample_weight)

    def __sklearn_tags__(self) -> Any:
        return tags_of(self.model.core)


@dataclass(frozen=True)
class Member:
    estimator: Any
    in_bag: Array
    features: Array  # the columns of the ensemble's input that it sees


class Bag:
    """A fitted ensemble, with the training rows in the form that its members take.

    ``mixing`` are the steps of a Pipeline that must run again after each shuffle.
    """

    def __init__(self, model: Any, data: Dataset) -> None:
        try:
            self.cut = checked_cut(model, data.table)
        except Declined:
            self.cut = PipelineCut([], model, data.table, np.arange(data.table.n_columns))
        *self.mixing, last = flatten(self.cut.rest)
        self.ensemble = unwrap(last)
        self.data = data
        self.table = self.cut.table
        if not self.mixing:
            self.table = as_table(_matrix(self.ensemble, self.table.native))

    def members(self) -> Iterator[Member]:
        estimators = self.ensemble.estimators_
        everything = [np.arange(self.ensemble.n_features_in_)] * len(estimators)
        features = getattr(self.ensemble, "estimators_features_", everything)
        yield from map(Member, map(standing_alone, estimators), _samples(self.ensemble), features)

    def category_columns(self) -> Array:
        """Return the columns of the ensemble's input that some member takes as categories."""
        if not hasattr(self.ensemble, "estimators_features_"):
            return category_features(self.ensemble)
        found = [member.features[category_features(member.estimator)] for member in self.members()]
        return np.unique(np.concatenate(found))

    def out_of_bag(self, member: Member) -> Array:
        return np.flatnonzero(np.bincount(member.in_bag, minlength=self.table.n_rows) == 0)

    def view(self, member: Member, rows: Array) -> tuple[Any, Table, Array]:
        """Return the member as a model, these rows as its input, and each input's source."""
        table = self.table.take(rows)
        if not self.mixing:
            table = as_table(table.select(member.features))
            return member.estimator, table, self.cut.sources[member.features]
        pick = FunctionTransformer(partial(_member_input, self.ensemble, member.features))
        return chain([*self.mixing, pick, member.estimator]), table, self.cut.sources

    def check_rows(self, members: list[Member]) -> None:
        """Refuse rows that are not the training rows. Only trees show more than their number."""
        # With a warm start, each call of ``fit`` may have had other rows.
        in_several_fits = getattr(self.ensemble, "warm_start", False)
        checked = members if in_several_fits else [members[0], members[-1]]
        if not all(map(self._suits, checked)):
            raise ValueError(
                "X is not the training data of this ensemble. Out-of-bag importance needs the "
                "same rows in the same order, and the same sample_weight"
                + (", in every fit since the warm_start" if in_several_fits else "")
                + ". For other rows, use permutation_importance."
            )

    def _suits(self, member: Member) -> bool:
        """A tree remembers how many of its rows are in each leaf."""
        n_rows = self.table.n_rows
        if getattr(self.ensemble, "_n_samples", n_rows) != n_rows or member.in_bag.max() >= n_rows:
            return False
        tree = getattr(member.estimator, "tree_", None)
        if tree is None:
            return True
        rows = np.unique(member.in_bag)
        X = self.view(member, rows)[1].native
        if self.mixing:
            for step in self.mixing:
                X = step.transform(X)
            X = _member_input(self.ensemble, member.features, X)
        leaves = tree.apply(tree_input(member.estimator, X))

        def counts_agree(reached: Array) -> bool:
            counts = np.bincount(reached, minlength=tree.node_count)
            return (counts == tree.n_node_samples)[tree.children_left < 0].all()

        weights = self.data.weights
        if counts_agree(leaves):
            return True
        # A tree does not count rows of no weight.
        return weights is not None and counts_agree(leaves[weights[rows] > 0])


def _samples(ensemble: Any) -> list[Array]:
    """Return the rows that each member was fitted on."""
    samples = ensemble.estimators_samples_
    n_members = len(ensemble.estimators_)
    if len(samples) == n_members:
        return samples
    # After a warm start, bagging keeps only the seeds of its last fit. A fixed random_state gives
    # the earlier ones again, and trees let ``check_rows`` confirm them.
    if is_integer(ensemble.random_state) and hasattr(ensemble.estimators_[0], "tree_"):
        rng = np.random.RandomState(ensemble.random_state)
        whole = copy(ensemble)
        whole._seeds = rng.randint(np.iinfo(np.int32).max, size=n_members)
        recovered = whole.estimators_samples_
        if len(recovered) == n_members and np.array_equal(recovered[-1], samples[-1]):
            return recovered
    raise ValueError(
        f"This {type(ensemble).__name__} was fitted with warm_start, and knows the rows of only "
        f"the last {len(samples)} of its {n_members} members. Fit it again in one go."
    )


def _matrix(ensemble: Any, X: Any) -> Any:
    """Ensembles hand their members an array or a CSR matrix, without names."""
    X = encoded(ensemble, X)
    try:
        return as_table(X).numeric()
    except (ValueError, TypeError):
        return as_array(X)


def _member_input(ensemble: Any, features: Array, X: Any) -> Any:
    return _matrix(ensemble, X)[:, features]


def check_bagged(estimator: Any) -> None:
    last = final_estimator(estimator)
    name = type(last).__name__
    is_bagged = hasattr(type(last), "estimators_samples_")
    if not is_bagged or prediction_kind(last) == "sklearn.IsolationForest":
        raise TypeError(
            f"Out-of-bag importance needs a forest or a bagging ensemble; got {name}. Use "
            "permutation_importance on held-out rows, or folds."
        )
    # Bagging, unlike a forest, can draw some of the rows without replacement.
    takes_some = hasattr(last, "bootstrap_features") and last.max_samples not in (None, 1.0)
    if not (last.bootstrap or takes_some):
        raise ValueError(
            f"This {name} has bootstrap=False, so no rows are out of bag. Set bootstrap=True."
        )
