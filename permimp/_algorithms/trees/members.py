"""Readers for ensembles whose members may be any model, where all of them are plain trees."""

from typing import Any

import numpy as np

from permimp._algorithms import links
from permimp._algorithms.trees.format import Ensemble
from permimp._algorithms.trees.scikit import mean_of_shares, mean_of_values
from permimp._algorithms.trees.scikit_nodes import join_trees
from permimp._data import Table
from permimp._models.wrappers import flatten, prediction_kind
from permimp._utils.arrays import Array
from permimp._utils.errors import Declined

_TREES = {
    f"sklearn.{family}Tree{task}"
    for family in ("Decision", "Extra")
    for task in ("Classifier", "Regressor")
}


def plain_trees(model: Any) -> list[Any]:
    """Return the members without the samplers before them, or nothing unless all are trees."""
    members = [flatten(member) for member in model.estimators_]
    plain = all(len(steps) == 1 and prediction_kind(steps[0]) in _TREES for steps in members)
    return [steps[0] for steps in members] if plain else []


def read_bagging(model: Any, table: Table) -> Ensemble:
    members = plain_trees(model)
    columns = model.estimators_features_
    if not hasattr(model, "classes_"):
        return mean_of_values(members, table, columns=columns)

    def shares(position: int, leaves: Array) -> Array:
        """A member's classes are positions among the ensemble's, and it may have met only some."""
        member = members[position]
        found = np.zeros((len(leaves), len(model.classes_)))
        found[:, member.classes_.astype(int)] = member.tree_.value[leaves, 0]
        return found

    return mean_of_shares(members, table, shares, model.classes_, columns=columns)


def read_adaboost(model: Any, table: Table) -> Ensemble:
    """A member adds its weight to the class that it predicts, and takes it from the others."""
    members = plain_trees(model)
    classes = model.classes_
    n_others = len(classes) - 1
    if not n_others:
        raise Declined("the model has only one class")
    weights = model.estimator_weights_ / model.estimator_weights_.sum()

    def votes(position: int, leaves: Array) -> Array:
        member = members[position]
        predicted = member.classes_[member.tree_.value[leaves, 0].argmax(axis=1)]
        found = weights[position] * np.where(predicted[:, None] == classes, 1, -1 / n_others)
        # Two classes have one sum: the second's minus the first's.
        return found[:, 1:] - found[:, :1] if n_others == 1 else found

    output_links = links.for_classification(classes, lambda raw: links.logistic(raw / n_others))
    return join_trees(members, table, votes, output_links)


READERS = {
    "sklearn.BaggingClassifier": read_bagging,
    "sklearn.BaggingRegressor": read_bagging,
    "imblearn.BalancedBaggingClassifier": read_bagging,
    "sklearn.AdaBoostClassifier": read_adaboost,
    "imblearn.RUSBoostClassifier": read_adaboost,
}
