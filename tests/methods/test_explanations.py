"""Shapley values and the local surrogate, against their definitions and their peers."""

import pickle
from itertools import permutations

import numpy as np
import pytest
from helpers import make_data, named
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import config_context, ensemble
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVR

from permimp import local_surrogate, shapley_values

X, y = make_data(n=200, p=8)
ROWS, BACKGROUND = X[:4], X[100:130]
FOREST = ensemble.RandomForestRegressor(5, max_depth=6, random_state=0).fit(
    X, y + X[:, 2] * X[:, 3]
)


def by_definition(predict, row, background, groups, coalitions=()):
    def together(order):
        return all(np.ptp([order.index(g) for g in c]) == len(c) - 1 for c in coalitions)

    def worth(members):
        mixed = np.tile(row, (len(background), 1))
        for g in set(range(len(groups))) - members:
            mixed[:, groups[g]] = background[:, groups[g]]
        return predict(mixed).mean(axis=0)

    orders, worths = [*filter(together, permutations(range(len(groups))))], {}
    values = [0] * len(groups)
    for order in orders:
        for k, g in enumerate(order):
            for members in map(frozenset, (order[:k], order[: k + 1])):
                worths[members] = worths[members] if members in worths else worth(members)
            values[g] += worths[frozenset(order[: k + 1])] - worths[frozenset(order[:k])]
    return np.array(values) / len(orders), worth(set())


@pytest.mark.parametrize(
    ("model", "algorithm", "expected"),
    [
        (FOREST, "auto", "trees"),
        (Ridge().fit(X, y), "brute", "brute"),
        (make_pipeline(StandardScaler(), Ridge()).fit(X, y), "auto", "pipeline+linear"),
        (SVR().fit(X, y), "auto", "kernel"),
        (SVR().fit(X, y), "batched", "batched"),
    ],
)
@settings(max_examples=4)
@given(
    groups=st.sampled_from([[[0], [1], [2], [3], [7]], [[0, 4], [1], [2, 5, 6], [3], [7]]]),
    coalitions=st.sampled_from([[], [[0, 2]], [[0, 2], [1, 3, 4]], [[1, 4], [2, 3]]]),
    row=st.integers(0, 99),
)
def test_the_definition(model, algorithm, expected, groups, coalitions, row):
    result = shapley_values(
        model,
        X[row : row + 1],
        BACKGROUND[:6],
        feature_groups=dict(zip("abcde", groups, strict=True)),
        coalitions=[["abcde"[g] for g in coalition] for coalition in coalitions],
        algorithm=algorithm,
    )
    values, base = by_definition(model.predict, X[row], BACKGROUND[:6], groups, coalitions)
    assert result.algorithm == expected
    assert np.count_nonzero(values) > 2
    assert_allclose(result.values[0], values, atol=1e-9)
    assert_allclose(result.base_values, [base], atol=1e-9)


def test_a_small_job_on_trees_is_exact_too(small_jobs_call_the_model):
    assert shapley_values(FOREST, ROWS, BACKGROUND).algorithm == "trees"


def test_one_sampled_order_is_exact_for_interactions_of_two():
    def model(X):
        return X[:, 0] * X[:, 1] + np.sin(X[:, 2]) * X[:, 7] + X[:, 3] ** 2

    result = shapley_values(model, ROWS, BACKGROUND, n_orders=1, random_state=0)
    values = by_definition(model, ROWS[1], BACKGROUND, [[0], [1], [2], [3], [7]])[0]
    assert_allclose(result.values[1, [0, 1, 2, 3, 7]], values, atol=1e-12)
    assert not result.values[:, 4:7].any()
    assert repr(result).startswith("Estimated Shapley values")


@pytest.mark.parametrize("coalitions", [None, [["x0", "x2", "x7"], ["x1", "x3"]]])
def test_sampled_orders_converge_to_the_exact_values(coalitions):
    exact = shapley_values(FOREST, ROWS, BACKGROUND, coalitions=coalitions)
    options = {"coalitions": coalitions, "n_orders": 150, "random_state": 0}
    sampled = shapley_values(lambda X: FOREST.predict(X), ROWS, BACKGROUND, **options)
    assert (exact.algorithm, exact.notes, sampled.algorithm) == ("trees", [], "batched")
    assert_allclose(sampled.values, exact.values, atol=0.01)
    assert_allclose(sampled.base_values, FOREST.predict(BACKGROUND).mean())


@pytest.mark.parametrize(("task", "shape"), [("binary", (4, 8)), ("multiclass", (4, 8, 3))])
@pytest.mark.parametrize(
    ("model", "response", "method", "exact"),
    [
        (LogisticRegression(), "auto", "decision_function", True),
        (LogisticRegression(), "predict_proba", "predict_proba", False),
        (ensemble.RandomForestClassifier(3, random_state=0), "auto", "predict_proba", True),
        (ensemble.HistGradientBoostingClassifier(max_iter=3), "auto", "decision_function", True),
        (
            ensemble.HistGradientBoostingClassifier(max_iter=3),
            "predict_proba",
            "predict_proba",
            False,
        ),
        (CalibratedClassifierCV(LogisticRegression(), cv=2), "auto", "predict_proba", False),
    ],
)
def test_the_response_of_a_classifier(model, response, method, exact, task, shape):
    predict = getattr(model.fit(*make_data(task, n=200, p=8)), method)
    result = shapley_values(model, ROWS, BACKGROUND, response_method=response, n_orders=2)
    base = predict(BACKGROUND).mean(axis=0)
    assert result.values.shape == shape
    assert repr(result).startswith("Shapley" if exact else "Estimated")
    assert_allclose(result.base_values[2], base[1] if np.size(base) == 2 else base)


@pytest.mark.parametrize("piped", [False, True])
@pytest.mark.parametrize(
    ("kind", "params", "raw_score"),
    [
        ("xgboost.XGBClassifier", {"n_jobs": 1}, {"output_margin": True}),
        ("lightgbm.LGBMRegressor", {"objective": "poisson", "verbose": -1}, {"raw_score": True}),
        (
            "catboost.CatBoostClassifier",
            {"verbose": 0, "allow_writing_files": False},
            {"prediction_type": "RawFormulaVal"},
        ),
    ],
)
def test_a_booster_is_explained_by_its_raw_score(kind, params, raw_score, piped):
    package, name = kind.split(".")
    model = getattr(pytest.importorskip(package), name)(n_estimators=5, **params)
    model = (make_pipeline(StandardScaler(), model) if piped else model).fit(X, (y > 0) * 1)
    groups = [[0], [1], [2, 3, 4, 5, 6], [7]]
    values, base = by_definition(lambda X: model.predict(X, **raw_score), X[0], BACKGROUND, groups)
    for algorithm in ("trees", "batched"):
        result = shapley_values(
            model, X[:1], BACKGROUND, feature_groups=groups, algorithm=algorithm
        )
        assert_allclose([*result.values[0], *result.base_values], [*values, base], atol=1e-5)


def test_shap_agrees_and_takes_over():
    shap = pytest.importorskip("shap")
    expected = shap.TreeExplainer(FOREST, BACKGROUND)(ROWS)
    found = shapley_values(FOREST, ROWS, BACKGROUND).to_shap()
    for field in ("values", "base_values", "data"):
        assert_allclose(getattr(found, field), getattr(expected, field), atol=1e-5)


def test_shap_gets_the_codes_of_levels_and_shows_their_names():
    pytest.importorskip("shap")
    pd = pytest.importorskip("pandas")
    rows = pd.DataFrame(
        {
            "size": pd.Categorical(["L", None, "S"], ["S", "M", "L"]),
            "side": ["up", "down", "up"],
            "n": np.array([1.5, None, 3], dtype=object),
        }
    )
    found = shapley_values(lambda X: X["size"].cat.codes, rows, rows).to_shap()
    assert_array_equal(found.data, [[2, 1, 1.5], [np.nan, 0, np.nan], [0, 1, 3]])
    assert found.display_data[:, :2].tolist() == [["L", "up"], ["missing", "down"], ["S", "up"]]


def test_lime_agrees():
    lime = pytest.importorskip("lime.lime_tabular")
    model = Ridge().fit(X, y)
    explainer = lime.LimeTabularExplainer(X, mode="regression", random_state=0)
    expected = explainer.explain_instance(X[0], model.predict, num_features=8)
    result = local_surrogate(model, X[:1], X, random_state=0)
    values = np.array([value for _, value in sorted(expected.local_exp[1])])
    assert_allclose(result.values[0], values, atol=0.15 * np.abs(values).max())
    assert_allclose(result.fidelity, expected.score, atol=0.1)


@pytest.mark.parametrize("groups", [[0, 1, 2], [0, 1]])
def test_the_surrogate_is_weighted_ridge_regression(groups):
    rng, seen = np.random.RandomState(0), []
    data = np.c_[rng.randn(80), rng.rand(80) < 0.9, rng.randn(80)]

    def model(X):
        seen.append(X.copy())
        return X[:, 0] ** 2 + 3 * X[:, 1] + X[:, 0] * X[:, 2]

    result = local_surrogate(model, data[:1], data, n_samples=400, feature_groups=groups)
    samples = next(X for X in seen if len(X) > 400)[-400:]
    samples[0], samples[:, len(groups) :] = data[0], data[0, len(groups) :]
    assert all(np.isin(samples[:, j], data[:, j]).all() for j in range(3))
    bins = [np.percentile(column, [25, 50, 75]) for column in data.T]
    codes = np.c_[
        bins[0].searchsorted(samples[:, 0]), samples[:, 1], bins[2].searchsorted(samples[:, 2])
    ]
    alike = (codes == codes[0])[:, groups]
    weights = np.sqrt(np.exp(-(~alike).sum(axis=1) / (0.75**2 * len(groups))))
    ridge = Ridge().fit(alike, model(samples), weights)
    assert_allclose(result.values[0], ridge.coef_)
    assert_allclose(result.base_values, ridge.intercept_)
    assert_allclose(result.fidelity, ridge.score(alike, model(samples), weights))


def test_ctrl_c_stops_a_long_job_that_has_not_listed_its_orders():
    calls = []

    def model(X):
        calls.append(len(X))
        if len(calls) > 6:
            raise KeyboardInterrupt
        return X[:, 0]

    wide = np.random.RandomState(0).randn(2, 400)
    with pytest.raises(KeyboardInterrupt):
        shapley_values(model, wide[:1], wide[1:], n_orders=10**6)


@pytest.fixture(params=[shapley_values, local_surrogate])
def explain(request):
    options = {"n_orders": 2} if request.param is shapley_values else {"n_samples": 300}
    return lambda *args, **more: request.param(*args, **options | {"random_state": 0} | more)


def test_strings_and_missing_values_through_a_pipeline(explain, frame):
    kind = np.array(["low", "mid", "high"])[np.digitize(X[:, 0], [-0.5, 0.5])]
    data = frame({"kind": kind, "size": np.where(X[:, 1] > 1.5, np.nan, X[:, 1]), "junk": X[:, 2]})
    steps = make_column_transformer((OneHotEncoder(), ["kind"]), (SimpleImputer(), ["size"]))
    result = explain(make_pipeline(steps, Ridge()).fit(data, y), data[:20], data[20:])
    assert (result.names, result.algorithm) == (["kind", "size", "junk"], "pipeline+linear")
    assert (np.sign(result.values[:, 0]) == np.where(kind[:20] == "low", -1, 1))[
        kind[:20] != "mid"
    ].all()
    assert result.importance().importances_mean.argsort().tolist() == [2, 1, 0]


def test_a_background_with_other_levels_keeps_the_levels_of_x():
    pd = pytest.importorskip("pandas")
    rows = pd.DataFrame({"size": pd.Categorical(["S"], ["S", "M", "L"], ordered=True), "n": [1]})
    others = pd.DataFrame({"size": pd.Categorical(["L", "M"]), "n": [2, 3]})
    result = shapley_values(lambda X: X["size"].cat.codes + 0.0 * X["n"], rows, others)
    assert result.values.tolist() == [[-1.5, 0]]


def test_every_container_gives_the_same_numbers(explain, frame):
    data, model = np.where(X > 0, X, 0), SVR().fit(np.where(X > 0, X, 0), y)
    expected = explain(model, data[:3], data[3:40])
    assert np.ptp(expected.values) > 0.1
    for form in (sparse.csr_array, sparse.coo_matrix, np.ndarray.tolist, lambda X: frame(named(X))):
        given = form(data[:3])

        def predict(X):
            return model.predict(X.toarray() if sparse.issparse(X) else np.array(X, dtype=float))

        assert_allclose(
            explain(predict, given, form(data[3:40])).values, expected.values, atol=1e-9
        )


def test_documents_are_one_feature(explain):
    texts = ["good film", "dull film", "good plot", "dull plot"] * 5
    model = make_pipeline(CountVectorizer(), LogisticRegression()).fit(texts, [1, 0] * 10)
    assert np.sign(explain(model, texts[:2], texts).values).tolist() == [[1], [-1]]


@pytest.mark.parametrize("model", [FOREST, lambda X: np.tanh(X[:, :3].prod(axis=1))])
@pytest.mark.parametrize("groups", [None, [0, 1, 2]])
def test_workers_memory_and_progress_change_nothing(explain, model, groups, capsys):
    before = X.copy()
    rows = X[:20]
    expected = explain(model, rows, rows, feature_groups=groups)
    parallel = explain(model, rows, rows, feature_groups=groups, n_jobs=2)
    assert_array_equal(parallel.values, expected.values)
    with config_context(working_memory=0.02):
        small = explain(model, rows, rows, feature_groups=groups, verbose=1)
    assert_allclose(small.values, expected.values, atol=1e-12)
    assert capsys.readouterr().err.count("\n") == 1
    assert_array_equal(X, before)


def test_the_result(explain):
    result = explain(FOREST, X[:150], feature_names=[*"abcdefg", "<h>\x1b"])
    assert not result.notes
    assert len(repr(result).splitlines()) < 7
    assert_allclose(result.importance().importances_mean, np.abs(result.values).mean(axis=0))
    stored = pickle.dumps(result)
    assert b"permimp._" not in stored
    assert_array_equal(pickle.loads(stored).values, result.values)
    pytest.importorskip("pandas")
    assert_array_equal(result.to_frame()[result.names], result.values)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"background": X[:9, :7]}, "columns of X"),
        ({"background": X[:0]}, "background is empty"),
        ({"background": sparse.csr_array(X)}, "form of X"),
        ({"background": 100}, "background must be an array"),
        ({"background": np.full((3, 8), "a")}, "refuses those of background"),
        ({"background": np.full((3, 8), np.inf)}, "refuses those of background"),
        ({"X": np.full((3, 8), np.inf)}, "^Input X contains infinity"),
        ({"background": None, "X": X[:49]}, "only 49 of the 50 rows.*Pass background"),
        ({"X": X[0]}, r"X\[:1\]"),
        ({"X": X[:0]}, "no rows"),
        ({"feature_groups": [[0, 1], [1]]}, "overlap"),
        ({"response_method": "predict_proba"}, "does not have"),
        ({"estimator": lambda X: X[:, 0] - X[:, 0].mean()}, "depends on the other rows"),
        ({"estimator": lambda X: X[:, 0].astype("M8[D]")}, "Only numbers and class labels"),
    ],
)
def test_refusals(explain, options, message):
    options = {"estimator": FOREST, "X": ROWS, "background": BACKGROUND} | options
    with pytest.raises((ValueError, TypeError), match=message):
        explain(**options)


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        (shapley_values, {"coalitions": [["x0", "x1"], ["x1"]]}, "overlap.*'x1'"),
        (shapley_values, {"coalitions": [["x9"]]}, "unknown group 'x9'"),
        (shapley_values, {"coalitions": ["x0", "x1"]}, "list of lists"),
        (shapley_values, {"n_orders": 0}, "n_orders"),
        (shapley_values, {"n_orders": 10**7}, "16,800,000,120 predictions.*n_orders"),
        (local_surrogate, {"n_samples": 1}, "n_samples"),
        (local_surrogate, {"n_samples": 10**9}, "4,000,000,000 predictions.*n_samples"),
    ],
)
def test_refusals_of_each(method, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        method(SVR().fit(X, y), ROWS, BACKGROUND, **options)
