"""cluster_importance, its cut and its chart, and groups by pattern."""

import pickle
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.cluster.hierarchy import fcluster, linkage
from sklearn.compose import make_column_selector
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.neighbors import KNeighborsRegressor

from permimp import cluster_importance, correlated_groups, permutation_importance

MSE = "neg_mean_squared_error"


def make_blocks(seed, n_rows, n_blocks, size):
    """The first block and the last column make y."""
    rng = np.random.RandomState(seed)
    X = np.repeat(rng.randn(n_rows, n_blocks), size, axis=1)
    X = np.column_stack([X + 0.4 * rng.randn(*X.shape), rng.randn(n_rows)])
    y = X[:, :size].mean(axis=1) + X[:, -1]
    return LinearRegression().fit(X, y), X, y


SMALL = make_blocks(0, 60, 2, 2)
WIDE = make_blocks(0, 300, 21, 10)
NAMED = {"a": ["x0", "x1"], "b": {"c": [re.compile("[23]")], "d": 4}}


def assert_same_as_plain(result, *inputs, **options):
    plain = permutation_importance(*inputs, feature_groups=result.groups, **options)
    assert plain.importances.std() > 0
    assert_allclose(result.importances, plain.importances, atol=1e-9)
    assert_allclose(result.confidence_interval(), plain.confidence_interval(), atol=1e-6)


def test_strobls_design():
    rng = np.random.RandomState(0)
    X = rng.randn(20_000, 12)
    X[:, :4] = 0.9**0.5 * rng.randn(len(X), 1) + 0.1**0.5 * X[:, :4]
    signal = X[:, :7] @ [5, 5, 2, 0, -5, -5, -2]
    model = LinearRegression().fit(X, signal)
    y = signal + 0.5 * rng.randn(len(X))
    result = cluster_importance(model, X, y, scoring=MSE, random_state=0)
    assert len(result.names) == 23
    assert result.algorithm == "linear"
    cut = result.cut()
    assert cut.names[:2] == ["x0, x1, x2, x3", "x4"]
    assert_allclose(cut.importances_mean[:2], [270, 50], rtol=0.03)


@settings(max_examples=10)
@given(st.integers(0, 1000), st.sampled_from([0, 0.1, 0.8, 1]), st.booleans())
def test_each_node_and_each_cut_is_a_plain_measurement(seed, threshold, is_sparse):
    model, X, y = make_blocks(seed, 40, 2, 3)
    X = sparse.csr_array(X) if is_sparse else X
    options = {"random_state": seed, "sample_weight": np.arange(40) + 9, "groups": range(40)}
    result = cluster_importance(model, X, y, **options)
    assert_same_as_plain(result, model, X, y, algorithm="brute", **options)
    assert [name for name, parent in result.parents.items() if parent is None] == result.names[:1]
    for name in set(result.parents.values()) - {None}:
        below = [result.groups[k] for k, parent in result.parents.items() if parent == name]
        assert sorted(np.concatenate(below)) == result.groups[name]

    cut = pickle.loads(pickle.dumps(result)).cut(threshold)
    assert list(cut.groups.values()) == correlated_groups(X, threshold)
    assert cut.parents is None
    assert_same_as_plain(cut, model, X, y, **options)


def test_text_missing_values_and_constants(frame):
    code = np.arange(60) % 3
    size = np.where(np.arange(60) < 5, np.nan, SMALL[2])
    X = frame({"code": code, "one": [1] * 60, "size": size, "label": np.array(list("abc"))[code]})

    def model(X):
        return np.asarray(X["code"], dtype=float)

    result = cluster_importance(model, X, code, scoring=MSE, random_state=0)
    assert result.cut().names == ["code, label", "one", "size"]
    assert_same_as_plain(result, model, X, code, scoring=MSE, random_state=0)


def test_training_rows_get_no_errors_unless_asked():
    _, X, y = SMALL
    model = KNeighborsRegressor().fit(X, y)
    with pytest.raises(ValueError, match="intervals=True"):
        cluster_importance(model, X, y).cut().p_values()
    assert len(cluster_importance(model, X, y, intervals=True).cut().p_values()) == 3


def test_one_column_and_several_metrics():
    _, X, y = SMALL
    results = cluster_importance(Ridge().fit(X[:, :1], y), X[:, :1], y, scoring=["r2", MSE])
    assert [result.parents for result in results.values()] == [{"x0": None}] * 2
    assert results["r2"].cut().names == ["x0"]


def test_a_wide_table_is_opened_only_where_it_matters():
    result = cluster_importance(*WIDE, random_state=0)
    assert_same_as_plain(result, *WIDE, random_state=0)
    assert {"x0", "x9", "x210"} <= set(result.names)
    assert len(result.names) < 60
    means = dict(zip(result.names, result.importances_mean, strict=True))
    for name, columns in result.groups.items():
        matters = len(columns) > 1 and means[name] > 1e-3 * result.importances_mean[0]
        assert (name in result.parents.values()) == matters
    cut = result.cut()
    assert sorted(np.concatenate(list(cut.groups.values()))) == list(range(211))
    assert "not opened" in cut.notes[-1]
    assert not any("not opened" in note for note in result.notes)


def test_a_tree_as_deep_as_the_table_is_wide():
    X = np.zeros((20, 1100))
    X[:, 0] = np.arange(20)
    chain = [[1099 + k if k else 0, k + 1, k, k + 2] for k in range(1099)]
    result = cluster_importance(Ridge().fit(X, X[:, 0]), X, X[:, 0], tree=chain, n_repeats=1)
    assert len(result.names) == 2199


def test_the_callers_linkage():
    tree = linkage(SMALL[1].T, "complete", metric="correlation")
    cut = cluster_importance(*SMALL, tree=tree).cut(0.5)
    labels = fcluster(tree, 0.5, "distance")
    assert sorted(cut.groups.values()) == sorted(
        np.flatnonzero(labels == label).tolist() for label in set(labels)
    )


def test_nested_dicts():
    result = cluster_importance(*SMALL, tree=NAMED, random_state=0)
    root = result.names[0]
    below = {"a": root, "x0": "a", "x1": "a", "b": root, "c": "b", "x2": "c", "x3": "c", "d": "b"}
    assert result.parents == {root: None} | below
    assert result.groups["b"] == [2, 3, 4]
    assert_same_as_plain(result, *SMALL, random_state=0)
    mixed = cluster_importance(*SMALL, tree={"all": [0, {"rest": slice(1, None)}]})
    assert mixed.names[:3] == ["all", "x0", "rest"]
    with pytest.raises(ValueError, match="nested dicts have none"):
        result.cut()


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        (linkage(SMALL[1]), "60 leaves, but X has 5 columns"),
        ([["x0", "x1"], ["x2"]], "linkage matrix.*nested dicts"),
        ([[0, 1, 0, 2], [0, 2, 0, 2], [3, 4, 0, 2], [5, 6, 0, 4]], "linkage matrix"),
        ({"a": range(4)}, "lacks the columns 'x4'"),
        ({"a": range(5), "b": "x0"}, "'x0' more than once"),
        ({"a": {"b": ["x0", "x7"]}}, "'b' in tree has the unknown column 'x7'"),
        ({"a": range(5), "b": {}}, "'b' in tree is empty"),
        ({"x0": range(5)}, "same name: 'x0'"),
    ],
)
def test_a_tree_that_does_not_fit(tree, message):
    with pytest.raises(ValueError, match=message):
        cluster_importance(*SMALL, tree=tree)


def test_other_results_have_no_tree():
    plain = permutation_importance(*SMALL)
    assert plain.parents is None
    with pytest.raises(ValueError, match="cluster_importance"):
        plain.cut()
    with pytest.raises(ValueError, match="cluster_importance"):
        plain.plot(kind="tree")


def rows_of_chart(result, **options):
    figure = pytest.importorskip("matplotlib.figure").Figure()
    ax = figure.subplots()
    assert result.plot(kind="tree", ax=ax, **options) is ax
    figure.draw_without_rendering()
    bars = figure.axes[1]
    rows = [label.get_text() for label in bars.get_yticklabels()]
    expected = [result.importances_mean[result.names.index(name)] for name in rows]
    assert_allclose([bar.get_width() for bar in bars.patches], expected)
    return rows


def test_the_chart_has_each_node_between_its_children():
    result = cluster_importance(*SMALL, tree={"$_{ in $": [0, 1], "b": NAMED["b"]})
    root = result.names[0]
    assert rows_of_chart(result) == ["x0", "$_{ in $", "x1", root, "x2", "c", "x3", "b", "d"]


def test_the_chart_of_a_wide_table_shows_what_matters():
    result = cluster_importance(*WIDE, random_state=0)
    tips = [name for name in rows_of_chart(result, top=8) if len(result.groups[name]) <= 10]
    assert tips == ["x0, x1, x2, x3, x4, x5, x6, x7, x8, x9", "x210"]


def test_groups_by_pattern_and_by_function(frame):
    X = frame(dict(zip(["s1", "s2", "bs", "age", "bmi"], SMALL[1].T, strict=True)))
    model = Ridge().fit(X, SMALL[2])
    groups = {
        "start": re.compile("^s"),
        "mixed": ["age", re.compile("s"), "s1"],
        "called": lambda X: [name for name in X.columns if len(name) == 3],
    }
    result = permutation_importance(model, X, SMALL[2], feature_groups=groups)
    assert result.groups == {"start": [0, 1], "mixed": [3, 0, 1, 2], "called": [3, 4]}
    with pytest.raises(ValueError, match="pattern 'z', which matches no column"):
        permutation_importance(model, X, SMALL[2], feature_groups=[re.compile("z")])


def test_a_column_selector_gives_labels_and_not_positions():
    model, X, y = SMALL
    X = pytest.importorskip("pandas").DataFrame(X, columns=[4, 3, 2, 1, 0]).astype({4: "float32"})
    groups = [make_column_selector(dtype_include="float32")]
    assert permutation_importance(model, X, y, feature_groups=groups).groups == {"4": [0]}
