"""A subclass is fast if it predicts as its base class does, and right in any case."""

import numpy as np
import pytest
from helpers import assert_like_brute, assert_same, make_data
from sklearn import inspection
from sklearn.linear_model import Ridge

from permimp import permutation_importance

LIGHT = {"n_estimators": 4, "verbose": -1, "n_jobs": 1, "min_child_samples": 5}
CAT = {"iterations": 3, "thread_count": 1, "verbose": 0, "allow_writing_files": False}

X, y = make_data("binary", p=3)


@pytest.mark.parametrize(
    ("module", "name", "options", "algorithm"),
    [
        ("sklearn.tree", "DecisionTreeRegressor", {}, "trees"),
        ("sklearn.ensemble", "RandomForestRegressor", {"n_estimators": 2}, "trees"),
        ("sklearn.ensemble", "BaggingRegressor", {"n_estimators": 2}, "trees"),
        ("sklearn.ensemble", "GradientBoostingRegressor", {"n_estimators": 2}, "trees"),
        ("sklearn.ensemble", "HistGradientBoostingRegressor", {"max_iter": 2}, "trees"),
        ("sklearn.ensemble", "AdaBoostClassifier", {"n_estimators": 3}, "trees"),
        ("lightgbm", "LGBMRegressor", LIGHT, "trees"),
        ("xgboost", "XGBRegressor", {"n_estimators": 2, "n_jobs": 1}, "trees"),
        ("catboost", "CatBoostRegressor", CAT, "trees"),
        ("sklearn.linear_model", "Ridge", {}, "linear"),
        ("sklearn.linear_model", "LogisticRegression", {}, "linear"),
        ("sklearn.naive_bayes", "GaussianNB", {}, "linear"),
        ("sklearn.neural_network", "MLPRegressor", {"max_iter": 3}, "linear"),
        ("sklearn.svm", "SVC", {}, "kernel"),
        ("sklearn.kernel_ridge", "KernelRidge", {"kernel": "rbf"}, "kernel"),
        ("sklearn.neighbors", "KNeighborsRegressor", {}, "neighbors"),
        ("sklearn.calibration", "CalibratedClassifierCV", {"cv": 2}, "composite(linear)"),
    ],
)
def test_a_subclass_is_read_only_if_it_predicts_like_its_base(module, name, options, algorithm):
    base = getattr(pytest.importorskip(module), name)

    class Trimmed(base):
        def fit(self, X, y):
            return super().fit(X[5:], y[5:])

    class Capped(base):
        def predict(self, rows):
            """No row of X meets the condition, and only few shuffled rows do."""
            is_odd = (rows[:, 0] == X[7, 0]) & (rows[:, 1] != X[7, 1])
            return np.where(is_odd, 50, super().predict(rows))

    shuffles = {"scoring": "r2", "n_repeats": 1, "random_state": 0}
    model = Trimmed(**options).fit(X, y)
    assert_like_brute(model, X, y, "auto", expect=algorithm, tolerance=1e-5, **shuffles)

    model = Capped(**options).fit(X, y)
    result = permutation_importance(model, X, y, **shuffles)
    assert result.algorithm == "batched"
    assert_same(result, inspection.permutation_importance(model, X, y, **shuffles), 1e-6)


def test_a_private_method_from_a_mixin_counts_too():
    class AddsBonus:
        def _decision_function(self, rows):
            is_odd = (rows[:, 0] == X[7, 0]) & (rows[:, 1] != X[7, 1])
            return super()._decision_function(rows) + 50 * is_odd

    class WithBonus(AddsBonus, Ridge):
        pass

    assert_like_brute(WithBonus().fit(X, y), X, y, "auto", expect="batched")
