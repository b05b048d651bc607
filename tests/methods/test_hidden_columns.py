"""The direction of an effect, and columns that others hide."""

import numpy as np
import pytest
from helpers import assert_same, make_data, named
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats
from sklearn import ensemble
from sklearn.compose import make_column_transformer
from sklearn.covariance import ledoit_wolf
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.svm import SVR

import permimp
from permimp import covered_importance, feature_dependence, partial_dependence_importance
from permimp._methods.covered import _Information


@pytest.mark.parametrize(
    ("model", "task"),
    [
        (Ridge(), "regression"),
        (SVR(), "regression"),
        (LogisticRegression(), "binary"),
        (ensemble.RandomForestClassifier(4, random_state=0), "multiclass"),
    ],
)
def test_curves_are_the_mean_prediction_at_each_value(model, task):
    X, y = make_data(task, n=230)
    X[:, 1], weights = X[:, 1].round(), np.linspace(0, 1, 230)
    predict = getattr(model.fit(X, y), "predict_proba", model.predict)
    result = partial_dependence_importance(
        model, X, sample_weight=weights, feature_groups=[0, 1, [2, 3]]
    )
    assert list(result.curves) == ["x0", "x1"]
    assert_array_equal(result.curves["x1"][0], np.unique(X[:, 1]))
    values, means = result.curves["x0"]
    assert (len(values), values[0], values[-1]) == (200, X[:, 0].min(), X[:, 0].max())
    assert (np.diff(values) > 0).all()
    for k in (0, 77, 199):
        expected = np.average(predict(np.c_[np.full(230, values[k]), X[:, 1:]]), 0, weights)
        assert_allclose(means[k], expected[1] if task == "binary" else expected)


def test_curves_of_labels_and_gaps(frame):
    data = frame({"kind": ["b", "a", "c"] * 9, "size": [np.nan, 2.0, 1.0] * 9})
    model = make_pipeline(make_column_transformer((OneHotEncoder(), ["kind"])), LinearRegression())
    curves = partial_dependence_importance(model.fit(data, [5, 1, 3] * 9), data).curves
    assert curves["kind"][0].tolist() == ["a", "b", "c"]
    assert_allclose(curves["kind"][1], [1, 5, 3])
    assert curves["size"][0].tolist() == [1, 2]


def twins(n, seed=0):
    rng = np.random.RandomState(seed)
    X = rng.randn(n, 6)
    X[:, 1] = X[:, 0] + 0.1 * rng.randn(n)
    return X, X[:, 0] + X[:, 2] + 0.5 * X[:, 3] + 0.5 * rng.randn(n)


def test_covered_importance_gives_twins_their_due():
    model = ensemble.ExtraTreesRegressor(30, random_state=0).fit(*twins(2000))
    options = {"scoring": "neg_mean_squared_error", "random_state": 0}
    plain = permimp.permutation_importance(model, *twins(1500, 1), **options).importances_mean
    result = covered_importance(model, *twins(1500, 1), **options)
    assert plain[:2].max() < 0.9
    assert_allclose(result.importances_mean[:3], [2.0, 1.9, 2.2], atol=0.35)
    assert np.abs(result.importances_mean[4:]).max() < 0.08
    assert result.algorithm == "trees"
    assert not result.notes
    with pytest.raises(ValueError, match="heuristic"):
        result.p_values()


@pytest.mark.parametrize("group", [[1], [0, 3]])
def test_the_information_is_that_of_gaussian_densities(group):
    scores = np.column_stack(twins(60))
    covariance = ledoit_wolf(scores, assume_centered=True)[0]

    def joint(columns):
        return stats.multivariate_normal(cov=covariance[np.ix_(columns, columns)]).logpdf(
            scores[:, columns]
        )

    def given(columns):
        return joint([*columns, 6]) - joint(columns)

    own = given(group) - joint([6])
    covered = own - given([*range(6)]) + given([j for j in range(6) if j not in group])
    expected = np.c_[own.clip(0), -(-own).clip(0), -covered.clip(0), (-covered).clip(0)].mean(
        axis=0
    )
    found = _Information(scores).means(np.array(group), [np.arange(60)], np.ones(60))
    assert_allclose(found[0], expected)


def test_covered_importance_with_labels_frames_and_workers(frame):
    X, y = twins(300)
    y, options = (
        np.where(y > 0, "up", "down"),
        {"scoring": ["roc_auc", "accuracy"], "random_state": 0},
    )
    expected = covered_importance(LogisticRegression().fit(X, y), X, y, **options)
    data = frame(named(X))
    found = covered_importance(LogisticRegression().fit(data, y), data, y, n_jobs=2, **options)
    for name, result in expected.items():
        assert_same(found[name], result)


def test_covered_importance_refuses_what_it_cannot_rank(frame):
    (X, y), options = twins(90), {"scoring": lambda *_: 0}
    for given, target, message in [
        (frame({"a": X[:, 0], "text": ["u", "v"] * 45}), y, "numeric columns.*'text'"),
        (X, ["a", "b", "c"] * 30, "numeric or binary"),
        (X[:20], y[:20], "at least 40 rows"),
    ]:
        with pytest.raises(ValueError, match=message):
            covered_importance(len, given, target, **options)
    classes = np.digitize(y, [-1, 1])
    with pytest.raises(ValueError, match="numeric or binary"):
        covered_importance(LogisticRegression().fit(X, classes), X, classes)


def test_feature_dependence_with_strings_gaps_and_a_constant(frame):
    a, noise = np.random.RandomState(0).randn(2, 400)
    columns = {
        "a": a,
        "square": np.where(noise > 1.5, np.nan, a**2),
        "sign": np.where(a > 0.5, "high", "low"),
        "noise": np.roll(noise, 1),
        "id": [f"row {k}" for k in range(400)],
        "one": np.ones(400),
    }
    results = feature_dependence(frame(columns), random_state=0)
    assert list(results) == list(columns)
    for name in ("square", "sign"):
        assert 0.8 < results[name].baseline <= 1
        assert results[name].names[results[name].importances_mean.argmax()] == "a"
    assert results["noise"].baseline < 0.1
    assert results["id"].baseline < 0.1
    assert np.isnan(results["one"].baseline)
    assert results["a"].names == list(columns)[1:]


def test_feature_dependence_with_groups_a_model_and_workers():
    X = twins(600)[0]
    options = {"feature_groups": {"first": [0, 2], "copy": 1, "rest": 3}, "random_state": 0}
    results = feature_dependence(X, estimator=Ridge(), **options)
    assert results["copy"].algorithm == "linear"
    assert_allclose([results[name].baseline for name in results], [0.5, 1, 0], atol=0.1)
    assert_allclose(results["copy"].importances_mean, [2, 0], atol=0.3)
    again = feature_dependence(sparse.csr_array(X), estimator=Ridge(), n_jobs=2, **options)
    assert_same(again["copy"], results["copy"], 1e-2)
    with pytest.raises(ValueError, match="at least 2 columns"):
        feature_dependence(X[:, :1])


def test_an_identifier_does_not_predict_a_sorted_column(frame):
    data = frame({"price": np.sort(twins(300)[1]), "id": [f"row {k}" for k in range(300)]})
    assert feature_dependence(data, random_state=0)["price"].baseline < 0.1


def test_covered_importance_with_a_rare_target():
    X = np.random.RandomState(0).randn(400, 3)
    y = np.maximum(X[:, 0] - 2, 0)

    def model(X):
        return np.maximum(X[:, 0] - 2, 0)

    result = covered_importance(model, X, y, scoring="r2", n_repeats=200, random_state=0)
    assert 1.7 < result.importances_mean[0] < 2.4  # a perfect model falls from 1 to -1
    with pytest.raises(ValueError, match="8 parts.*constant"):
        covered_importance(LogisticRegression().fit(X, y > 0), X, y > 0.3, scoring="roc_auc")
