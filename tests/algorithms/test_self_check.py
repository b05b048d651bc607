"""A fast algorithm is compared with the model on every row, and keeps small effects."""

import numpy as np
import pytest
from helpers import assert_like_brute, assert_same, make_data
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import inspection
from sklearn.base import clone, is_classifier
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestRegressor
from sklearn.linear_model import LogisticRegression, Ridge, SGDClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, SVR

from permimp import permutation_importance, shapley_values
from permimp._data import as_table
from permimp._data.probe import rare_rows

OPTIONS = {"n_repeats": 3, "random_state": 0}


@pytest.mark.parametrize("piped", [False, True])
@pytest.mark.parametrize("model", [Ridge(), SVR(), RandomForestRegressor(3, random_state=0)])
def test_a_misreading_of_one_ordinary_row_is_caught(model, piped):
    X, y = make_data(n=400)
    model = (make_pipeline(StandardScaler(), clone(model)) if piped else clone(model)).fit(X, y)
    marked = np.sort(X[:, 0])[201]
    usual = model.predict
    model.predict = lambda X: usual(X) + 50 * (X[:, 0] == marked)
    result = permutation_importance(model, X, y, scoring="r2", **OPTIONS)
    assert result.algorithm == "batched"
    assert_same(
        result, permutation_importance(model, X, y, scoring="r2", algorithm="brute", **OPTIONS)
    )


def test_a_misreading_of_an_extreme_value_in_another_row_is_caught():
    X, y = make_data(n=1000)
    model = Ridge().fit(X, y)
    top = X[X[:, 2].argmax()].copy()
    usual = model.predict
    model.predict = lambda X: usual(X) + 50 * ((X[:, 2] == top[2]) & (X[:, 1] != top[1]))
    assert (
        "differ from the model" in assert_like_brute(model, X, y, "auto", expect="batched").notes[0]
    )


def test_the_real_scorer_has_the_last_word_on_the_baseline():
    X, y = make_data(n=300)
    model = Ridge().fit(X, 1e9 + y)
    usual = model.predict
    model.predict = lambda X: usual(X) + np.sin(X[:, 3])  # within rounding of 1e9, but not of y
    result = assert_like_brute(model, X, 1e9 + y, "auto", expect="batched", tolerance=1e-6)
    assert "baseline r2 differs" in result.notes[0]


@pytest.mark.parametrize("form", [np.asarray, np.asfortranarray, sparse.csr_array, object])
@pytest.mark.parametrize("odd", [np.nan, 0.5])
def test_rare_rows_hold_the_extremes_and_a_missing_value(form, odd):
    X = make_data(n=9001, p=3)[0]
    X[700, 1] = odd
    X[-1, 2] = 9
    expected = {*np.nanargmin(X, axis=0), *np.nanargmax(X, axis=0), *([700] if odd != odd else [])}
    assert set(rare_rows(as_table(X.astype(object) if form is object else form(X)))) == expected


def test_rare_rows_hold_the_rarest_label(frame):
    labels = np.where(np.arange(90) == 41, "rare", ["a", "b", "c"] * 30)
    assert {17, 41} <= set(rare_rows(as_table(frame({"n": np.arange(90) == 17, "s": labels}))))


@pytest.mark.parametrize("scoring", ["roc_auc", "neg_log_loss", "accuracy"])
@pytest.mark.parametrize("model", [LogisticRegression(), MLPClassifier(5, "tanh", random_state=0)])
def test_a_huge_code_for_gaps_keeps_the_digits_of_the_other_terms(model, scoring):
    X, y = make_data("binary", n=1000)
    model.fit(X, y)
    X[3:28, 0] = X[9, 1] = 1e20
    assert_like_brute(model, X, y, "auto", expect="linear", scoring=scoring, tolerance=1e-6)


def test_classes_whose_sigmoids_all_underflow_are_equally_likely():
    X, y = make_data("multiclass", n=400)
    model = SGDClassifier(loss="log_loss", random_state=0).fit(30 * X, y)
    model.intercept_ -= 700
    if not np.isfinite(model.predict_proba(30 * X)).all():
        pytest.skip("this version of scikit-learn gives NaN itself")
    assert (model.predict_proba(30 * X) == 1 / 3).any()
    assert_like_brute(model, 30 * X, y, "auto", expect="linear", scoring="neg_log_loss")


def test_batched_keeps_an_effect_that_is_as_small_as_rounding():
    X = make_data(n=500)[0].astype(np.float32)

    def model(X):
        return np.float32(1e6) + np.float32(0.125) * X[:, 0] + 50 * X[:, 1]

    y = model(X).astype(float)
    result = assert_like_brute(model, X, y, "batched", scoring="neg_mean_squared_error")
    assert_allclose(result.importances_mean[0], 0.033, atol=0.006)
    assert not result.importances[2:].any()


@pytest.mark.parametrize("after", [lambda out: out, np.tanh])
def test_a_float32_network_in_float64_clothes_does_not_mix_rows(after):
    X, y = make_data(n=150, p=40)
    first, second = (np.random.RandomState(0).randn(*s).astype("f") for s in [(40, 99), (99,)])
    first[7] = 0

    def model(X):
        hidden = np.maximum(X.astype(np.float32) @ first, 0)
        outputs = hidden @ second / 100
        rounded = np.nextafter(outputs, np.float32(9)) if len(X) % 2 else outputs
        return after(rounded.astype(float))

    options = {"scoring": "r2", "feature_groups": [0, 7]}
    result = permutation_importance(model, X, y, n_repeats="exact", **options)
    assert result.algorithm == "batched"
    assert_array_equal(result.importances_mean != 0, [True, False])


def test_an_svc_with_very_many_classes_is_called_instead():
    X = make_data(n=200)[0]
    y = X[:, 0].argsort().argsort() // 4
    assert "classes" in assert_like_brute(SVC().fit(X, y), X, y, "auto", expect="batched").notes[0]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("model", "takes_gaps"),
    [
        (Ridge(), False),
        (LogisticRegression(), False),
        (make_pipeline(StandardScaler(), SVC()), False),
        (MLPClassifier(6, max_iter=30, random_state=0), False),
        (RandomForestRegressor(4, random_state=0), True),
        (HistGradientBoostingClassifier(max_iter=6), True),
    ],
    ids=lambda value: type(value).__name__,
)
@settings(max_examples=2 * settings().max_examples // 3)
@given(data=st.data())
def test_odd_values_in_under_one_percent_of_the_rows(model, takes_gaps, data):
    X, y = make_data("binary" if is_classifier(model) else "regression", n=700)
    model.fit(X[:200], y[:200])
    X = X[200:]
    y = y[200:]
    odd = [0.0, -0.0, 1e-300, 999999999, -1e20, 1e20, 2.0**24 + 1] + [np.nan] * takes_gaps
    places = st.tuples(st.integers(0, 499), st.integers(0, 4), st.sampled_from(odd))
    for row, column, value in data.draw(st.lists(places, min_size=1, max_size=4)):
        X[row, column] = value
    scoring = ["neg_median_absolute_error"]
    if is_classifier(model):
        scoring = ["accuracy", data.draw(st.sampled_from(["roc_auc", "f1"]))]
    expected = inspection.permutation_importance(model, X, y, scoring=scoring, **OPTIONS)
    for name, result in permutation_importance(model, X, y, scoring=scoring, **OPTIONS).items():
        assert "batched" not in result.algorithm or "rounding" in result.notes[0], result.notes
        assert_same(result, expected[name], 5e-4 if name == "roc_auc" else 1e-8)


def test_a_float32_model_with_five_background_rows_does_not_mix_rows():
    for seed in range(10):
        X, y = make_data("binary", p=3, seed=seed)
        X = X.astype(np.float32)
        model = QuadraticDiscriminantAnalysis().fit(X, y)
        found = shapley_values(model, X[:1], background=X[10:15])
        assert found.algorithm == "batched"
        totals = found.base_values + found.values.sum(axis=1)
        assert totals == pytest.approx(model.decision_function(X[:1]), rel=1e-4)
