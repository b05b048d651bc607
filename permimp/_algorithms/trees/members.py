"""Readers for ensembles whose members may be any model, where all of them are plain trees."""

from typing import Any

import numpy as np

from permimp._algorithms import heads
from permimp._algorithms.trees.format import Ensemble
from permimp._algorithms.trees.scikit import join_trees, mean_head, mean_of_shares
from permimp._data import Table
from permimp._models.kinds import prediction_kind
from permimp._models.wrappers import flatten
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
    trees = [member.tree_ for member in members]
    if hasattr(model, "classes_"):
        shares = [_class_shares(member, len(model.classes_)) for member in members]
        leaf, head = mean_of_shares(shares, model.classes_)
    else:
        leaf, head = np.concatenate([tree.value[:, :, 0] for tree in trees]), mean_head(len(trees))
    return join_trees(trees, table, leaf, head, columns=model.estimators_features_)


def _class_shares(member: Any, n_classes: int) -> Array:
    """A member's classes are positions among the ensemble's, and it may have met only some."""
    shares = np.zeros((member.tree_.node_count, n_classes))
    shares[:, member.classes_.astype(int)] = member.tree_.value[:, 0]
    return shares


def read_adaboost(model: Any, table: Table) -> Ensemble:
    """A member adds its weight to the class that it predicts, and takes it from the others."""
    members, classes = plain_trees(model), model.classes_
    if len(classes) < 2:
        raise Declined("the model has only one class")
    trees, n_others = [member.tree_ for member in members], len(classes) - 1
    predicted = np.concatenate([m.classes_[m.tree_.value[:, 0].argmax(axis=1)] for m in members])
    weights = model.estimator_weights_[: len(trees)] / model.estimator_weights_.sum()
    leaf = np.where(predicted[:, None] == classes, 1, -1 / n_others)
    leaf *= np.repeat(weights, [tree.node_count for tree in trees])[:, None]
    head = heads.classification_head(classes, lambda raw: heads.logistic(raw / n_others))
    return join_trees(trees, table, 2 * leaf[:, 1:] if n_others == 1 else leaf, head)


READERS = {
    "sklearn.BaggingClassifier": read_bagging,
    "sklearn.BaggingRegressor": read_bagging,
    "imblearn.BalancedBaggingClassifier": read_bagging,
    "sklearn.AdaBoostClassifier": read_adaboost,
    "imblearn.RUSBoostClassifier": read_adaboost,
}
