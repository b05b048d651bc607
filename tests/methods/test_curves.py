"""Partial dependence on a grid, its surfaces, and the kinds of column that a curve can have."""

import pickle

import numpy as np
import pytest
from helpers import make_data
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import config_context, ensemble
from sklearn.inspection import partial_dependence
from sklearn.linear_model import LogisticRegression, Ridge

from permimp import partial_dependence_importance

X, y = make_data(n=150, p=4)
WEIGHTS = np.arange(150) % 3


def mean_at(predict, X, columns, values, weights=None):
    X = X.copy()
    X[:, columns] = values
    return np.average(predict(X), axis=0, weights=weights)


@pytest.mark.parametrize(
    ("model", "task", "algorithm"),
    [
        (ensemble.RandomForestClassifier(3, random_state=0), "multiclass", "trees"),
        (LogisticRegression(), "binary", "linear"),
        (Ridge(), "multioutput", "batched"),
        (Ridge(), "regression", "brute"),
    ],
)
def test_curves_and_surfaces_on_a_grid_are_the_mean_outputs(model, task, algorithm):
    X, y = make_data(task, n=150, p=4)
    X[:, 1] = X[:, 1] > 0
    method = getattr(model.fit(X, y), "predict_proba", model.predict)
    predict = (lambda X: method(X)[:, 1]) if task == "binary" else method
    options = {"feature_groups": [0, 1, 2, [3, 0]], "sample_weight": WEIGHTS}
    result = partial_dependence_importance(
        model, X, grid_resolution=5, algorithm=algorithm, **options
    )
    assert result.algorithm == algorithm
    quantiles = np.quantile(X[:, 0].repeat(WEIGHTS), [0, 0.5, 1], method="inverted_cdf")
    assert_allclose(result.curves["x0"][0][::2], quantiles, atol=0.05)
    assert_array_equal(result.curves["x1"][0], [0, 1])
    for j, (values, means) in enumerate(result.curves.values()):
        assert_allclose(means, [mean_at(predict, X, j, value, WEIGHTS) for value in values])
    first, second, means = result.surfaces["x3, x0"]
    expected = [[mean_at(predict, X, [3, 0], [a, b], WEIGHTS) for b in second] for a in first]
    assert_allclose(means, expected)
    assert means.shape[:2] == (5, 5)


def test_a_surface_is_that_of_scikit_learn_in_any_container():
    rounded = X.round()
    model = ensemble.RandomForestRegressor(3, random_state=0).fit(rounded, y)
    expected = partial_dependence(model, rounded, [0, 1], method="brute")
    for given in (rounded, sparse.csc_array(rounded)):
        with config_context(working_memory=0.008):  # two batches of points
            result = partial_dependence_importance(model, given, feature_groups=[[0, 1], [0, 1, 2]])
        ((first, second, means),) = result.surfaces.values()
        assert_array_equal([*first, *second], np.concatenate(expected.grid_values))
        assert_allclose(means, expected.average[0])
    assert b"permimp._" not in pickle.dumps(result)


def test_the_usual_surface_has_20_values_of_each_column():
    result = partial_dependence_importance(lambda X: X[:, 0] * X[:, 1], X, feature_groups=[[0, 1]])
    first, second, means = result.surfaces["x0, x1"]
    assert means.shape == (20, 20)
    assert_allclose(means, np.outer(first, second), atol=1e-12)


@pytest.mark.parametrize("weights", [None, WEIGHTS])
def test_a_grid_gives_the_exact_importance_of_a_line_or_of_few_values(weights):
    data = np.c_[np.exp(X[:, 0]), X[:, 1] > 0, X[:, 2] > 1, X[:, 3]]
    data[::9, 0] = np.nan

    def model(X):
        return np.nan_to_num(X[:, 0], nan=7) + X[:, 1] * (1 + X[:, 2])

    options = {"feature_groups": [0, 1, [1, 2], 3, [0, 3]], "sample_weight": weights}
    exact = partial_dependence_importance(model, data, **options).importances_mean
    result = partial_dependence_importance(model, data, grid_resolution=10, **options)
    assert_allclose(result.importances_mean[:4], exact[:4])
    assert_allclose(result.importances_mean[4], exact[4], rtol=0.25)  # from a sample of 100 rows
    assert "exact" not in repr(result)


def test_a_grid_asks_the_model_only_for_its_points():
    sizes = []

    def model(X):
        sizes.append(len(X))
        return X[:, 0] ** 2

    partial_dependence_importance(model, X, feature_groups=[0], grid_resolution=10)
    assert sum(sizes) < 14 * len(X)
    with pytest.raises(ValueError, match="grid_resolution must be an integer of at least 2"):
        partial_dependence_importance(model, X, grid_resolution=1)


def test_a_grid_keeps_the_commonest_levels(frame):
    data = frame({"kind": list("dddcaaaabb"), "size": np.arange(10.0)})
    result = partial_dependence_importance(
        lambda X: np.array([ord(kind) for kind in X["kind"]], float),
        data,
        feature_groups=["kind", ["kind", "size"]],
        grid_resolution=2,
    )
    assert [part.tolist() for part in result.curves["kind"]] == [
        ["a", "d"],
        pytest.approx([97, 100]),
    ]
    first, second, means = result.surfaces["kind, size"]
    assert (first.tolist(), second.tolist()) == (["a", "d"], [0, 9])
    assert_allclose(means, [[97, 97], [100, 100]])


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_levels_keep_their_order_and_dates_their_zone(library):
    pd = pytest.importorskip("pandas")
    data = pd.DataFrame(
        {
            "size": pd.Categorical(["L", "S", None, "M"], ["S", "M", "L", "XL"], ordered=True),
            "when": pd.date_range("2024-03-01", periods=4, freq="h", tz="Asia/Tokyo"),
            "empty": np.nan,
            "n": [1.0, 2, 3, np.inf],
        }
    )
    if library == "polars":
        pl = pytest.importorskip("polars")
        pytest.importorskip("pyarrow")
        data = pl.from_pandas(data).with_columns(
            pl.col("size").cast(pl.String).cast(pl.Enum(["S", "M", "L", "XL"]))
        )
    for size in (None, 3):
        result = partial_dependence_importance(
            lambda X: np.tanh(X["n"].to_numpy()),
            data,
            feature_groups=["size", "when", "empty", "n", ["n", "empty"]],
            grid_resolution=size,
        )
        assert list(result.curves) == ["size", "when", "n"]
        assert result.curves["size"][0].tolist() == ["S", "M", "L"]
        assert result.curves["when"][0][0].isoformat() == "2024-03-01T00:00:00+09:00"
        assert result.surfaces == {}
        assert np.isfinite(result.importances).all()
