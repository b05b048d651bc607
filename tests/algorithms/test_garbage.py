"""An algorithm in a reference cycle would keep its tables alive until the garbage collector ran."""

import gc

import numpy as np
import pytest
from helpers import make_data
from sklearn.base import clone
from sklearn.ensemble import RandomForestRegressor, VotingRegressor
from sklearn.feature_selection import RFE
from sklearn.linear_model import Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, Normalizer, StandardScaler
from sklearn.svm import SVR

from permimp import permutation_importance

FOREST = RandomForestRegressor(2, random_state=0)
VOTING = VotingRegressor([("a", make_pipeline(StandardScaler(), Ridge())), ("b", FOREST)])
PRODUCT = FunctionTransformer(lambda X: np.c_[X, X[:, 0] * X[:, 1]])


@pytest.mark.parametrize(
    ("model", "algorithm", "expected"),
    [
        (Ridge(), "auto", "linear"),
        (Ridge(), "brute", "brute"),
        (FOREST, "trees", "trees"),
        (SVR(), "auto", "kernel"),
        (MLPRegressor(max_iter=2), "auto", "linear"),
        (KNeighborsRegressor(), "auto", "neighbors"),
        (VOTING, "auto", "composite(pipeline+linear, trees)"),
        (RFE(Ridge()), "auto", "composite(linear)"),
        (make_pipeline(PRODUCT, FOREST), "trees", "pipeline+trees"),
        (make_pipeline(Normalizer(), Ridge()), "auto", "batched"),
    ],
)
def test_a_call_leaves_nothing_of_ours_to_the_collector(model, algorithm, expected):
    X, y = make_data()
    model = clone(model).fit(X, y)
    permutation_importance(model, X, y, algorithm=algorithm)  # the compiler leaves cycles, once
    gc.freeze()  # the collector ignores what exists already, which also makes it quick
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        result = permutation_importance(model, X, y, algorithm=algorithm)
        gc.collect()
        left = {type(item) for item in gc.garbage}
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
        gc.unfreeze()
    assert result.algorithm == expected
    assert not [kind for kind in left if kind.__module__.startswith("permimp")]
