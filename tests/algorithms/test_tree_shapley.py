"""Exact Shapley values of trees, against their definition and against shap."""

from functools import cache
from itertools import permutations, product
from math import factorial

import numpy as np
import pytest
from helpers import make_data
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import config_context, ensemble
from sklearn.tree import DecisionTreeRegressor

from permimp._algorithms import OutputRequest
from permimp._algorithms.trees import Trees
from permimp._data import as_table
from permimp._models.model import Model


def explain(model, X, groups, rows, donors, coalitions=()):
    trees = Trees(OutputRequest(Model(model), as_table(X), ["predict"], insisted=True))
    groups = [np.array(group, dtype=int) for group in groups]
    return trees.shapley(groups, np.array(rows), np.array(donors), coalitions)


def by_definition(function, X, groups, rows, donors):
    n = len(groups)
    worth = {}
    for coalition in product([0, 1], repeat=n):
        mixed = np.repeat(X[rows], len(donors), axis=0)
        for group, inside in zip(groups, coalition, strict=True):
            if not inside:
                mixed[:, group] = np.tile(X[donors][:, group], (len(rows), 1))
        worth[coalition] = function(mixed).reshape(len(rows), len(donors), -1).mean(axis=1)
    values = np.zeros((len(rows), n, worth[coalition].shape[1]))
    for (coalition, without), g in product(worth.items(), range(n)):
        if not coalition[g]:
            weight = factorial(sum(coalition)) * factorial(n - 1 - sum(coalition)) / factorial(n)
            values[:, g] += weight * (worth[(*coalition[:g], 1, *coalition[g + 1 :])] - without)
    return values


def assert_exact(model, function, X, *question, tolerance=1e-10):
    expected = by_definition(function, X, *question)
    assert np.abs(expected).max() > 1e-3
    assert_allclose(explain(model, X, *question), expected, rtol=0, atol=tolerance)


@given(
    seed=st.integers(0, 999),
    n_donors=st.sampled_from([1, 63, 64, 65, 128, 129, 270]),
    owners=st.lists(st.integers(-1, 3), min_size=5, max_size=5),
    task=st.sampled_from(["regression", "multioutput"]),
)
def test_forests_with_groups_and_missing_values(seed, n_donors, owners, task):
    X, y = make_data(task, n=300, seed=seed)
    X[np.random.RandomState(seed).rand(*X.shape) < 0.1] = np.nan
    model = ensemble.RandomForestRegressor(2, max_features=2, random_state=0).fit(X, y)
    groups = [np.flatnonzero(np.array([0, *owners[1:]]) == g) for g in range(4)]
    question = groups, np.arange(280, 290), np.arange(n_donors)
    assert_exact(model, lambda X: 2 * model.predict(X), X, *question)


def owen_by_definition(function, X, coalitions, rows, donors):
    """Average each column's gain over all orders that keep the coalitions together."""

    @cache
    def worth(kept):
        mixed = np.tile(X[donors], (len(rows), 1, 1))
        mixed[..., [*kept]] = X[rows][:, None, [*kept]]
        return function(mixed.reshape(-1, X.shape[1])).reshape(len(rows), -1).mean(axis=1)

    gains = []
    for teams in permutations(coalitions):
        for inner in product(*map(permutations, teams)):
            order = sum(inner, ())
            steps = np.diff([worth(frozenset(order[:k])) for k in range(len(order) + 1)], axis=0)
            gains.append(steps[np.argsort(order)].T)
    return np.mean(gains, axis=0)


@given(seed=st.integers(0, 999), teams=st.lists(st.integers(0, 2), min_size=5, max_size=5))
def test_coalitions(seed, teams):
    X, y = make_data(n=200, seed=seed)
    model = ensemble.ExtraTreesRegressor(1, max_features=1, random_state=0).fit(X, y)
    coalitions = [np.flatnonzero(np.equal(teams, team)).tolist() for team in set(teams)]
    question = np.arange(190, 200), np.arange(130)
    found = explain(model, X, np.arange(5)[:, None], *question, coalitions)
    assert_allclose(
        found[..., 0], owen_by_definition(model.predict, X, coalitions, *question), atol=1e-10
    )


def test_coalitions_on_long_paths_add_up_to_the_values_of_whole_groups(deep):
    model, X = deep
    coalitions = np.arange(40).reshape(10, 4)
    question = range(50), range(50, 90)
    found = explain(model, X, np.arange(40)[:, None], *question, coalitions.tolist())
    expected = explain(model, X, coalitions, *question)
    assert_allclose(found[:, coalitions].sum(axis=2), expected, atol=1e-10)


def test_categories_and_several_sums():
    X, y = make_data("multiclass", n=400)
    X[:, 3] = (np.abs(X[:, 0] * 40).round() * 7) % 90
    X[::9, [1, 3]] = np.nan
    model = ensemble.HistGradientBoostingClassifier(
        max_iter=3, categorical_features=[3], min_samples_leaf=2
    ).fit(X, y)
    question = [[3], [4, 1], [2]], np.arange(20), np.arange(10, 50)
    assert_exact(model, model.decision_function, X, *question)


@pytest.mark.parametrize("library", ["lightgbm", "xgboost", "catboost"])
def test_boosters(library):
    module = pytest.importorskip(library)
    model = {
        "lightgbm": lambda: module.LGBMRegressor(n_estimators=5, verbose=-1, n_jobs=1),
        "xgboost": lambda: module.XGBRegressor(n_estimators=5, n_jobs=1),
        "catboost": lambda: module.CatBoostRegressor(5, verbose=0, allow_writing_files=False),
    }[library]()
    X, y = make_data(n=200)
    X[::7, 0] = np.nan
    question = [[0], [1], [2, 4]], np.arange(15), np.arange(10, 40)
    assert_exact(model.fit(X, y), model.predict, X, *question, tolerance=1e-5)


def test_a_path_with_more_than_64_groups():
    X = np.vstack([np.eye(90), np.zeros(90)])
    y = np.append(1.1 ** np.arange(90), 0)
    model = DecisionTreeRegressor(random_state=0).fit(X, y)
    assert model.get_depth() > 64
    X = np.vstack([np.zeros(90), np.ones(90), np.eye(90)[[0, 1]].sum(axis=0)])
    # Against a donor of zeros, a row of ones plays the game of the largest y in the coalition.
    expected = np.cumsum(np.diff(y[:90], prepend=0) / np.arange(90, 0, -1))
    order = model.tree_.feature[model.tree_.feature >= 0]
    assert_array_equal(order, np.arange(90)[::-1])
    found = explain(model, X, np.arange(90)[:, None], [1], [0])
    assert_allclose(found[0, :, 0], expected)


def test_a_tree_without_splits_and_no_groups():
    X, y = make_data()
    assert not explain(DecisionTreeRegressor().fit(X, 0 * y + 1), X, [[0]], [0, 1], [2]).any()
    assert explain(DecisionTreeRegressor().fit(X, y), X, [], [0, 1], [2]).shape == (2, 0, 1)


@pytest.fixture(scope="module")
def deep():
    X, y = make_data(n=700, p=40)
    return ensemble.ExtraTreesRegressor(2, max_features=1, random_state=0).fit(X, y), X


def test_rows_sum_up_and_do_not_depend_on_each_other(deep):
    (model, X) = deep
    groups = np.arange(40)[:, None]
    found = explain(model, X, groups, range(700), range(150))
    outputs = 2 * model.predict(X)
    assert_allclose(found.sum(axis=(1, 2)), outputs - outputs[:150].mean(), atol=1e-10)
    with config_context(working_memory=0.01):
        assert_array_equal(explain(model, X, groups, [600, 3], range(150)), found[[600, 3]])


def test_against_shap(deep):
    shap = pytest.importorskip("shap")
    model = deep[0]
    X = deep[1].astype(np.float32)
    explainer = shap.TreeExplainer(model, X[:60], feature_perturbation="interventional")
    found = explain(model, X, np.arange(40)[:, None], range(100, 120), range(60))
    assert_allclose(found[..., 0] / 2, explainer.shap_values(X[100:120]), atol=1e-6)
