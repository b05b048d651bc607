"""Readers for the trees, forests and boosting of scikit-survival."""

from typing import Any

import numpy as np

from permimp._algorithms import links
from permimp._algorithms.trees.format import Ensemble
from permimp._algorithms.trees.inputs import check_known
from permimp._algorithms.trees.scikit import mean_links, sum_of_stages
from permimp._algorithms.trees.scikit_nodes import join_trees
from permimp._data import Table
from permimp._utils.arrays import Array

# Cox's loss gives a risk. The others fit the logarithm of the time.
_LINKS: dict[str, links.Link] = {"coxph": links.identity, "squared": np.exp, "ipcwls": np.exp}


def read_forest(model: Any, table: Table) -> Ensemble:
    """A leaf's risk is its cumulative hazard, added up over the times of all the events."""
    members = getattr(model, "estimators_", [model])

    def risks(position: int, leaves: Array) -> Array:
        member = members[position]
        hazards = member.tree_.value[leaves, :, 0]
        if member.low_memory:  # the tree keeps only the risk
            return hazards
        return hazards[:, member.is_event_time_].sum(axis=1, keepdims=True)

    return join_trees(members, table, risks, mean_links(len(members)), forest=model)


def read_boosting(model: Any, table: Table) -> Ensemble:
    check_known("loss", [model.loss], _LINKS)
    weights = getattr(model, "_scale", np.ones(len(model.estimators_)))  # dropout sets them
    return sum_of_stages(model, table, links.for_regression(_LINKS[model.loss]), weights)


READERS = {
    "sksurv.SurvivalTree": read_forest,
    "sksurv.ExtraSurvivalTree": read_forest,
    "sksurv.RandomSurvivalForest": read_forest,
    "sksurv.ExtraSurvivalTrees": read_forest,
    "sksurv.GradientBoostingSurvivalAnalysis": read_boosting,
}
