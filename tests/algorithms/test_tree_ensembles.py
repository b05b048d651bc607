"""Bagging, AdaBoost, isolation forests and imbalanced-learn's ensembles, read as trees."""

import numpy as np
import pytest
from helpers import assert_like_brute, make_data
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn import ensemble
from sklearn.naive_bayes import GaussianNB
from sklearn.tree import DecisionTreeClassifier, ExtraTreeRegressor

from permimp import permutation_importance
from permimp._algorithms import OutputRequest, choose, trees
from permimp._algorithms.base import Unknown
from permimp._data import as_table
from permimp._models.model import Model

SCORINGS = ["accuracy", "neg_log_loss"]


def assert_read(model, X, y, **options):
    results = assert_like_brute(model, X, y, "trees", **options)
    for result in results.values() if "scoring" in options else [results]:
        assert np.ptp(result.importances) > 0


@given(
    seed=st.integers(0, 999),
    task=st.sampled_from(["binary", "multiclass", "regression"]),
    max_features=st.sampled_from([0.7, 1.0]),
    repeat_columns=st.booleans(),
    depth=st.sampled_from([2, None]),
)
def test_bagging(seed, task, max_features, repeat_columns, depth):
    X, y = make_data(task, seed=seed)
    X[:4, seed % 5] = np.nan
    options = {"max_features": max_features, "bootstrap_features": repeat_columns}
    if task == "regression":
        model = ensemble.BaggingRegressor(ExtraTreeRegressor(max_depth=depth), 6, **options)
        assert_read(model.set_params(random_state=seed).fit(X, y), X, y)
    else:
        model = ensemble.BaggingClassifier(DecisionTreeClassifier(max_depth=depth), 6, **options)
        y = np.array(["c", "a", "b"])[y]
        assert_read(model.set_params(random_state=seed).fit(X, y), X, y, scoring=SCORINGS)


@pytest.mark.parametrize("task", ["binary", "multiclass"])
@pytest.mark.parametrize("depth", [1, 3, None])  # a tree of any depth is perfect, and the last
def test_adaboost(task, depth):
    X, y = make_data(task)
    model = ensemble.AdaBoostClassifier(DecisionTreeClassifier(max_depth=depth), random_state=0)
    y = np.array([7, 3, 5])[y]
    scoring = SCORINGS + ["roc_auc"] * (task == "binary")
    assert_read(model.set_params(n_estimators=9).fit(X, y), X, y, scoring=scoring)
    assert_read(model, sparse.csr_matrix(X[:30]), y[:30], n_repeats="exact")


@pytest.mark.parametrize("method", ["predict", "decision_function"])
@pytest.mark.parametrize(
    "options", [{}, {"max_features": 3, "contamination": 0.2, "bootstrap": True}], ids=len
)
def test_isolation_forest(method, options):
    X, _ = make_data(n=101)  # the threshold is then the very score of one row
    model = ensemble.IsolationForest(n_estimators=7, random_state=0, **options).fit(X)
    function = getattr(model, method)
    assert_read(function, X, function(X), scoring=["neg_mean_squared_error"])
    algorithm = choose(OutputRequest(Model(model), as_table(X), ["score_samples"]), "trees")
    np.testing.assert_allclose(algorithm.unshuffled["score_samples"], model.score_samples(X))


@pytest.mark.parametrize("task", ["binary", "multiclass"])
@pytest.mark.parametrize("name", ["BalancedRandomForest", "BalancedBagging", "RUSBoost"])
def test_imbalanced_learn(name, task):
    build = getattr(pytest.importorskip("imblearn.ensemble"), f"{name}Classifier")
    X, y = make_data(task)
    assert_read(build(n_estimators=5, random_state=0).fit(X, y), X, y, scoring=SCORINGS)


class Contrary(DecisionTreeClassifier):
    def predict(self, X):
        return 1 - super().predict(X)


@pytest.mark.parametrize(
    "model",
    [
        ensemble.BaggingClassifier(Contrary(), 2),
        ensemble.BaggingClassifier(ensemble.RandomForestClassifier(2), 2),
        ensemble.AdaBoostClassifier(GaussianNB(), n_estimators=2),
    ],
)
def test_other_members_are_left_to_other_algorithms(model):
    X, y = make_data("binary")
    with pytest.raises(Unknown):
        trees.Trees(OutputRequest(Model(model.fit(X, y)), as_table(X), ["predict"]))


def test_much_work_is_cut_into_short_blocks(monkeypatch):
    X, y = make_data(n=300)
    model = ensemble.RandomForestRegressor(3, random_state=0).fit(X, y)
    options = {"algorithm": "trees", "random_state": 0}
    whole = [permutation_importance(model, X, y, n_repeats=n, **options) for n in (5, "exact")]
    monkeypatch.setattr(trees.algorithm, "_STEPS_PER_CALL", 1e4)
    for n_repeats, expected in zip((5, "exact"), whole, strict=True):
        cut = permutation_importance(model, X, y, n_repeats=n_repeats, n_jobs=2, **options)
        np.testing.assert_allclose(cut.importances, expected.importances, atol=1e-12)
    algorithm = choose(OutputRequest(Model(model), as_table(X), ["predict"]), "trees")
    blocks = algorithm.blocks([np.arange(2)], np.arange(300), np.zeros((1, 5, 300), dtype=int))
    assert max(block.shape[2] for block in blocks) < 100
