"""scikit-learn's trees that split on categories, as they do from version 1.10."""

import numpy as np
import pytest
from helpers import assert_like_brute
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats
from sklearn import ensemble, tree
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from permimp import oob_importance, shapley_values
from permimp._data import as_table
from permimp._methods.oob import _category_p_values

pytestmark = pytest.mark.skipif(
    "categorical_features" not in tree.DecisionTreeRegressor().get_params(),
    reason="these trees do not split on categories",
)

FIRST = {"categorical_features": [0]}


def shops(n_levels=9, n_rows=300, seed=0):
    """The labels of the shops are not their codes, and their order says nothing."""
    rng = np.random.RandomState(seed)
    shop = rng.randint(0, n_levels, n_rows)
    X = np.c_[10 * shop + 0.1, rng.randn(n_rows, 2)]
    return X, 3 * (shop % 2) + X[:, 1] + 0.3 * rng.randn(n_rows)


@pytest.mark.parametrize(
    "model",
    [
        tree.DecisionTreeRegressor(),
        tree.ExtraTreeClassifier(),
        ensemble.RandomForestClassifier(3),
        ensemble.ExtraTreesRegressor(3),
        ensemble.BaggingRegressor(tree.ExtraTreeRegressor(), 3, max_samples=0.2),
        ensemble.BaggingClassifier(tree.DecisionTreeClassifier(), 3),
    ],
    ids=lambda model: type(model).__name__,
)
@settings(max_examples=5)
@given(st.integers(0, 999), st.sampled_from([3, 70]), st.sampled_from([5, "exact"]))
def test_unseen_and_missing_levels(model, seed, n_levels, n_repeats):
    X, y = shops(n_levels, seed=seed)
    X[seed % 2 * 100 : 3, 0] = np.nan  # in training or not
    is_classifier = hasattr(model, "predict_proba")
    y = y > 1.5 if is_classifier else y
    prefix = "estimator__" if hasattr(model, "bootstrap_features") else ""
    model.set_params(random_state=seed, **{f"{prefix}categorical_features": [0]}).fit(X, y)
    X[3:6, 0] = [np.nan, 5, -1]
    scoring = "neg_brier_score" if is_classifier else "r2"
    assert_like_brute(model, X[:40], y[:40], "trees", n_repeats=n_repeats, scoring=scoring)


def test_random_splits_of_more_levels_than_a_set_holds():
    X, y = shops(600, n_rows=2000)
    model = ensemble.ExtraTreesRegressor(2, random_state=0, **FIRST).fit(X, y)
    assert assert_like_brute(model, X, y, "trees").importances_mean[0] > 0.5


def test_adaboost():
    X, y = shops()
    member = tree.DecisionTreeClassifier(max_depth=2, **FIRST)
    model = ensemble.AdaBoostClassifier(member, n_estimators=4, random_state=0).fit(X, y > 2)
    assert assert_like_brute(model, X, y > 2, "trees").importances_mean[0] > 0.1


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")  # within its own fit
def test_text_in_frames(frame):
    X, y = shops()
    X = frame({"size": X[:, 1], "shop": [f"shop {label}" for label in X[:, 0]]})
    model = ensemble.RandomForestRegressor(3, categorical_features=["shop"], random_state=0)
    assert assert_like_brute(model.fit(X, y), X, y, "trees").importances_mean[1] > 0.5
    assert oob_importance(model, X, y, random_state=0).importances_mean[1] > 0.5
    found = shapley_values(model, X[:5], background=X[5:20], algorithm="trees")
    expected = shapley_values(model, X[:5], background=X[5:20], algorithm="brute")
    assert_allclose(found.values, expected.values, atol=1e-10)


@pytest.mark.parametrize("in_bagging", [False, True])
def test_out_of_bag(in_bagging):
    X, y = shops()
    model = ensemble.RandomForestRegressor(4, random_state=0, **FIRST)
    if in_bagging:
        model = ensemble.BaggingRegressor(tree.DecisionTreeRegressor(**FIRST), 4, random_state=0)
    model.fit(X, y)
    fast = oob_importance(model, X, y, algorithm="trees", random_state=0)
    slow = oob_importance(model, X, y, algorithm="brute", random_state=0)
    assert_allclose(fast.importances, slow.importances, atol=1e-10)
    assert fast.baseline > 0.8
    assert fast.importances_mean[0] > 0.8


def test_out_of_bag_after_a_step_that_mixes_columns():
    X, y = shops()
    step = FunctionTransformer(lambda X: np.c_[X[:, 0], X[:, 1] + X[:, 2] / 100])
    model = make_pipeline(step, ensemble.RandomForestRegressor(3, random_state=0, **FIRST))
    assert oob_importance(model.fit(X, y), X, y, random_state=0).importances_mean[0] > 0.8


@pytest.mark.parametrize("name", ["RandomForestRegressor", "ExtraTreesRegressor"])
def test_a_category_conditions_its_stand_in(name):
    X, y = shops(n_rows=1000)
    X[:, 2] = X[:, 0] // 10 % 2 + X[:, 2] / 20  # its rank correlation with the labels is near 0
    options = {"max_features": 1, "min_samples_leaf": 20, "bootstrap": True, "random_state": 0}
    model = getattr(ensemble, name)(12, **options, **FIRST).fit(X, y)
    plain = oob_importance(model, X, y, random_state=0).importances_mean
    within = oob_importance(model, X, y, conditional=0.999, random_state=0).importances_mean
    assert within[2] < 0.7 * plain[2]
    assert within[1] == pytest.approx(plain[1], rel=0.3)


def test_the_tests_of_association_are_scipys():
    X = np.random.RandomState(0).randint(0, [4, 3, 20], (200, 3))
    found = _category_p_values(as_table(X), np.array([0, 1]))
    counts = stats.contingency.crosstab(X[:, 0], X[:, 1]).count
    assert found[0, 1] == pytest.approx(stats.chi2_contingency(counts).pvalue)
    by_level = [X[X[:, 0] == level, 2] for level in range(4)]
    assert found[0, 2] == pytest.approx(stats.kruskal(*by_level).pvalue)
