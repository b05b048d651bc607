"""Sums of leaves are exact, so every walk must give the very bits of a plain one."""

from unittest import mock

import numpy as np
import pytest
from helpers import assert_like_brute, make_data
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from sklearn import config_context, ensemble
from sklearn.tree import DecisionTreeRegressor

from permimp import samplers
from permimp._algorithms.links import for_regression
from permimp._algorithms.trees import READERS
from permimp._algorithms.trees.algorithm import Trees, walker_for
from permimp._algorithms.trees.compiled import Walker
from permimp._algorithms.trees.format import LEAF, SMALL_TREE, Ensemble, link, pack_values
from permimp._algorithms.trees.plan import make_plan
from permimp._data import as_table
from permimp._models.wrappers import kind_of

JOBS = st.fixed_dictionaries(
    {
        "owner": st.lists(st.integers(0, 4), min_size=5, max_size=5),
        "n_rows": st.sampled_from([1, 63, 64, 65, 300]),
        "n_repeats": st.sampled_from([1, 5, 10, 16]),
        "shared": st.booleans(),
    }
)


def packed(model, X):
    read = READERS[kind_of(model)](model, as_table(X))
    return pack_values(link(read), read.values)


def plain_sums(trees, values):
    splits = trees.splits.reshape(-1, 4)
    rows = np.arange(values.shape[1])
    sums = np.repeat(trees.base[:, None], len(rows), axis=1)
    for root, first in zip(trees.roots, trees.first_sum, strict=True):
        links = np.full(len(rows), root)
        while (going := links < LEAF).any():
            column, threshold, left, right = splits[links[going] // 4].T
            below = values[column, rows[going]] <= threshold.view(np.float32)
            links[going] = np.where(below, left, right)
        for s in range(trees.leaf_width):
            sums[first + s] += trees.leaves[links - LEAF + s]
    return sums


def assert_walks(trees, owner, n_rows, n_repeats, shared):
    rng = np.random.RandomState(0)
    values = trees.values
    owner = np.array([0, *owner[1:]], dtype=np.uint32)  # 4 is no group
    rows = rng.randint(0, values.shape[1], n_rows).astype(np.int32)
    donors = rng.randint(0, values.shape[1], (1 if shared else 4, n_repeats, n_rows), np.int32)
    raw = plain_sums(trees, values)
    assert np.ptp(raw, axis=1).all()
    expected = np.empty((len(raw), 4, n_repeats, n_rows))
    for g, r in np.ndindex(4, n_repeats):
        mixed = np.where(
            owner[:, None] == g, values[:, donors[g % len(donors), r]], values[:, rows]
        )
        expected[:, g, r] = plain_sums(trees, mixed)
    for walker in (Walker(trees), walker_for(trees)):
        assert_array_equal(walker.own_sums(values), raw)
        sums = np.empty_like(expected)
        for order in (owner[::-1].copy(), owner):  # nothing may be left from other groups
            walker.sweep(order, rows, donors, raw[:, rows].copy(), sums)
        assert_array_equal(sums, expected)


@given(
    seed=st.integers(0, 99),
    task=st.sampled_from(["regression", "multiclass"]),
    kind=st.sampled_from(["forest", "boosting"]),
    sampler=st.sampled_from([None, samplers.Conditional()]),
)
def test_large_groups_are_walked_one_by_one(seed, task, kind, sampler):
    X, y = make_data(task, n=4500, seed=seed)
    X[:, 2] = np.abs(2 * X[:, 1]).round()
    X[seed::1000, 0] = np.nan
    suffix = "Regressor" if task == "regression" else "Classifier"
    if kind == "forest":
        model = getattr(ensemble, f"RandomForest{suffix}")(3, random_state=seed)
    else:
        model = getattr(ensemble, f"HistGradientBoosting{suffix}")(max_iter=4)
        model.set_params(categorical_features=[2])
    model.fit(X[:1200], y[:1200])
    groups = {"all": [0, 1, 2, 3, 4], "first": [1, 0], "most": [0, 2, 4]}
    walk_each = Trees._walk_each
    with mock.patch.object(Trees, "_walk_each", autospec=True, side_effect=walk_each) as walk:
        assert_like_brute(model, X, y, "trees", feature_groups=groups, sampler=sampler)
    assert walk.called


def with_missing_values(task, seed, share):
    X, y = make_data(task, n=300, seed=seed)
    X[np.random.RandomState(seed).rand(*X.shape) < share] = np.nan
    return X, y


@settings(max_examples=20)
@given(
    JOBS,
    st.integers(0, 999),
    st.sampled_from([0, 0.01, 0.3]),
    st.sampled_from([2, 9, 85, 200]),
    st.sampled_from(["regression", "multioutput"]),
)
def test_forests(job, seed, share, n_leaves, task):
    X, y = with_missing_values(task, seed, share)
    model = ensemble.ExtraTreesRegressor(3, max_leaf_nodes=n_leaves, random_state=seed).fit(X, y)
    trees = packed(model, X)
    assert trees.are_small == (n_leaves < 200)
    assert_walks(trees, **job)


@given(JOBS, st.integers(0, 999))
def test_one_sum_for_each_class(job, seed):
    X, y = with_missing_values("multiclass", seed, 0.01)
    model = ensemble.HistGradientBoostingClassifier(max_iter=2).fit(X, y)
    assert_walks(packed(model, X), **job)


@given(JOBS, st.integers(1, 8), st.sampled_from(["RMSE", "MultiRMSE"]))
def test_symmetric_trees(job, depth, loss):
    catboost = pytest.importorskip("catboost")
    X, y = with_missing_values("regression" if loss == "RMSE" else "multioutput", depth, 0.01)
    options = {"verbose": 0, "allow_writing_files": False, "thread_count": 1}
    model = catboost.CatBoostRegressor(4, depth=depth, loss_function=loss, **options).fit(X, y)
    assert_walks(packed(model, X), **job)


@pytest.mark.parametrize("n_leaves", [SMALL_TREE // 2, SMALL_TREE // 2 + 1])
def test_a_chain_at_the_limit_of_small_trees(n_leaves):
    # Every column is split once near the top and once near the bottom.
    y = 1.08 ** np.arange(n_leaves)
    X = np.zeros((n_leaves, 64))
    X[np.arange(1, n_leaves), np.arange(1, n_leaves) % 64] = 1 + (np.arange(1, n_leaves) > 64)
    model = DecisionTreeRegressor(random_state=0).fit(X, y)
    assert model.get_depth() > 64
    assert packed(model, X).are_small == (2 * n_leaves <= SMALL_TREE)
    assert assert_like_brute(model, X, y, "trees").importances.max() > 0.1


def test_trees_without_splits_among_others():
    X, y = make_data()
    y = np.arange(len(y)) == 7  # many bootstrap samples lack this row
    model = ensemble.RandomForestRegressor(9, random_state=0).fit(X, y)
    assert {tree.tree_.node_count == 1 for tree in model.estimators_} == {True, False}
    assert_walks(packed(model, X), [0, 1, 2, 3, 4], 100, 3, True)


def test_a_block_that_does_not_fit_in_memory():
    X, y = make_data()
    model = ensemble.GradientBoostingRegressor(n_estimators=3).fit(X, y)
    with config_context(working_memory=0.05):
        assert_walks(packed(model, X), [0, 1, 2, 3, 4], 100, 3, True)


def test_the_plan_of_the_tree_that_the_docstrings_explain():
    tree = Ensemble(
        values=np.array([[50, 12]], dtype=np.float32),  # age and pay
        sizes=np.array([7]),
        column=np.array([0, 0, 1, 0, 0, 0, 0]),
        threshold=np.array([40.0, 0, 9, 30, 0, 0, 0]),
        left=np.array([2, -1, 4, 6, -1, -1, -1]),
        right=np.array([1, -1, 3, 5, -1, -1, -1]),
        missing_left=np.zeros(7, dtype=bool),
        leaf=np.array([[1.0], [4], [5], [6]]),
        base=np.zeros(1),
        output_links=for_regression(),
    )
    owner = np.array([0, 1], dtype=np.uint32)
    plan = make_plan(pack_values(link(tree), tree.values), owner, n_groups=2)
    assert plan.choices.tolist() == [[3, 6, 5], [2, 4, 256], [0, 257, 1], [2, 4, 3]]
    assert plan.amounts[0, [1, 4, 5, 6]].tolist() == [1, 4, 5, 6]
    assert plan.nodes[0]["left_line"] == 259
    assert plan.nodes[0]["right_line"] == 1
