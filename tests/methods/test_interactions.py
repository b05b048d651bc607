"""The strength of interactions, against known answers and against the model itself."""

import pickle
from itertools import combinations

import numpy as np
import pytest
from helpers import assert_same, make_data, named, one_of
from hypothesis import given, settings
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import expit
from sklearn import config_context, ensemble, linear_model
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.neighbors import KNeighborsRegressor
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, SplineTransformer, StandardScaler
from sklearn.svm import SVR

from permimp import interaction_importance

X, y = make_data(n=121)
FOREST = ensemble.RandomForestRegressor(3, max_depth=6, random_state=0).fit(X, y)
NORMAL = np.random.RandomState(0).randn(20_001, 4)


def measure(model, X, **options):
    return interaction_importance(model, X, **{"random_state": 0} | options)


def product(X):
    return 3 * X[:, 0] * X[:, 1]


def test_ishigami():
    def ishigami(X):
        a, b, c = X.T
        return np.sin(a) + 7 * np.sin(b) ** 2 + 0.1 * c**4 * np.sin(a)

    uniform = np.random.RandomState(0).uniform(-np.pi, np.pi, (20_000, 3))
    result = measure(ishigami, uniform)
    assert result.groups == {"x0 × x1": [0, 1], "x0 × x2": [0, 2], "x1 × x2": [1, 2]}
    assert result.importances.shape == (3, 5)
    assert_allclose(result.importances_mean, [0, 1.837, 0], rtol=0.02)
    rest = measure(ishigami, uniform, pairs="rest")
    assert rest.names == ["x0 × rest", "x1 × rest", "x2 × rest"]
    assert_allclose(rest.importances_mean, [1.837, 0, 1.837], rtol=0.02)


def test_a_product_by_name_position_and_group():
    result = measure(product, NORMAL, pairs=[("b", "a"), (0, -1)], feature_names=list("abcd"))
    assert result.names == ["b × a", "a × d"]
    assert_allclose(result.importances_mean, [3, 0], rtol=0.02)
    groups = {"both": [0, 1], "left": [0, 2], "right": 1}
    result = measure(product, NORMAL, feature_groups=groups)
    assert result.groups == {"left × right": [0, 2, 1]}
    assert "share a column" in result.notes[-1]
    rest = measure(product, NORMAL, feature_groups=groups, pairs="rest")
    assert_allclose(rest.importances_mean, [0, 3, 3], rtol=0.02)


@pytest.mark.parametrize(("n_rows", "pairs"), [(2, 2), (2, "rest"), (3, "rest")])
def test_no_row_is_its_own_donor(n_rows, pairs):
    corners = np.array([[0, 0], [1, 6], [3, 3.0]])[:n_rows]  # any two rows give |D| = 18 or 27
    strengths = measure(product, corners, pairs=pairs, n_repeats=20).importances
    assert set(strengths.ravel()) == ({9} if n_rows == 2 else {9, 13.5})


def test_a_row_and_its_donor_both_count_by_their_weights():
    weights = np.where(np.abs(NORMAL[:, 0]) < 1, 5, 1) * (NORMAL[:, 1] > 0)
    variances = np.diag(np.cov(NORMAL[:, :2].T, aweights=weights))
    for pairs in (2, "rest"):
        result = measure(product, NORMAL, sample_weight=weights, pairs=pairs)
        assert_allclose(result.importances_mean[0], 3 * np.sqrt(variances.prod()), rtol=0.03)


def test_squares_are_averaged_over_the_outputs():
    one = measure(product, X)
    two = measure(lambda X: np.c_[product(X), X[:, 2]], X)
    assert_allclose(two.importances, one.importances / np.sqrt(2))
    assert one.importances[0].all()


STUMPS = {"max_depth": 1, "max_iter": 8, "learning_rate": 0.5}  # so that they use two columns


@pytest.mark.parametrize(
    ("model", "task", "has_link"),
    [
        (linear_model.Ridge(), "multioutput", False),
        (make_pipeline(SplineTransformer(), linear_model.Ridge()), "regression", False),
        (linear_model.LogisticRegression(), "binary", True),
        (linear_model.LogisticRegression(), "multiclass", True),
        (make_pipeline(StandardScaler(), linear_model.PoissonRegressor()), "positive", True),
        (linear_model.TweedieRegressor(power=1.5), "positive", True),
        (linear_model.TweedieRegressor(power=0), "regression", False),
        (TransformedTargetRegressor(func=np.log1p, inverse_func=np.expm1), "positive", True),
        (ensemble.HistGradientBoostingClassifier(**STUMPS), "binary", True),
        (ensemble.HistGradientBoostingRegressor(loss="poisson", **STUMPS), "positive", True),
    ],
)
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_an_additive_model_gives_exactly_0_whatever_its_link(model, task, has_link, dtype):
    X, y = make_data(task)
    X = X.round(1).astype(dtype).repeat(2, axis=0)
    model.fit(X, y.repeat(2, axis=0))
    assert not measure(model, X).importances.any()
    assert not measure(model, X, pairs="rest", algorithm="brute", n_repeats=1).importances.any()
    response = "predict_proba" if hasattr(model, "predict_proba") else "predict"
    assert measure(model, X, response_method=response).importances.any() == has_link


@pytest.mark.parametrize("algorithm", ["trees", "batched"])
def test_stumps_in_float32_give_exactly_0(algorithm):
    xgboost = pytest.importorskip("xgboost")
    model = xgboost.XGBRegressor(max_depth=1, n_estimators=300, n_jobs=1).fit(X, y + 50)
    assert not measure(model, X, algorithm=algorithm).importances.any()


def test_a_pair_without_main_effects_is_found_among_50_columns():
    rng = np.random.RandomState(0)
    wide = rng.randn(500, 50)

    def model(X):
        return 5 * np.sin(X[:, :15]).sum(axis=1) + 0.3 * X[:, 20] * X[:, 41]

    result = measure(model, wide)
    assert len(result.names) == 45
    assert [result.names[k] for k in np.flatnonzero(result.importances_mean)] == ["x20 × x41"]
    alone = measure(model, wide, pairs=[(20, 41)])
    assert_allclose(alone.importances[0], result.importances.max(axis=0))


@pytest.mark.parametrize(
    ("model", "task", "expected"),
    [
        (ensemble.RandomForestClassifier(3, random_state=0), "multiclass", "trees"),
        (make_pipeline(StandardScaler(), SVR()), "regression", "pipeline+kernel"),
        (KNeighborsRegressor(), "multioutput", "neighbors"),
    ],
)
@settings(max_examples=3)
@given(
    pairs=one_of(3, "rest", [(2, 0), (0, 1)]),
    groups=one_of(None, [[0, 3], 1, 4, 2]),
    weights=one_of(None, np.arange(60) % 3),
)
def test_fast_algorithms_give_the_numbers_of_the_model(
    model, task, expected, pairs, groups, weights
):
    X, y = make_data(task, n=60)
    options = {"pairs": pairs, "feature_groups": groups, "sample_weight": weights, "n_repeats": 2}
    result = measure(model.fit(X, y), X, algorithm=expected.split("+")[-1], **options)
    assert result.algorithm == expected
    assert_same(result, measure(model, X, algorithm="brute", **options))


def test_containers(frame):
    expected = measure(product, X)
    assert_same(measure(lambda X: product(X.toarray()), sparse.csr_array(X)), expected)
    assert_same(measure(lambda X: product(X.to_numpy().astype(float)), frame(named(X))), expected)
    data = frame(named(X[:, 1:3]) | {"side": np.where(X[:, 0] > 0, "up", "down")})
    steps = make_column_transformer((OneHotEncoder(), ["side"]), remainder="passthrough")
    model = make_pipeline(steps, SVR()).fit(data, X[:, 1] * np.sign(X[:, 0]))
    result = measure(model, data)
    assert result.names[result.importances_mean.argmax()] == "c0 × side"


@pytest.mark.parametrize("pairs", [4, "rest"])
def test_workers_memory_and_progress_change_nothing(pairs, capsys):
    expected = measure(FOREST, X, pairs=pairs, algorithm="trees")
    parallel = measure(FOREST, X, pairs=pairs, algorithm="trees", n_jobs=2)
    assert_array_equal(parallel.importances, expected.importances)
    with config_context(working_memory=0.03):
        assert_same(measure(FOREST, X, pairs=pairs, algorithm="trees", verbose=1), expected)
    assert "100%" in capsys.readouterr().err


def test_the_result():
    result = measure(FOREST, X, max_samples=50)
    assert result.names == [f"x{a} × x{b}" for a, b in combinations(range(5), 2)]
    assert_same(result, measure(FOREST, X[result.rows]))
    assert repr(result).startswith("Strength of interaction in the prediction, 50 rows, 5 repeats")
    assert b"permimp._" not in pickle.dumps(result)
    with pytest.raises(ValueError, match="no p-values"):
        result.p_values()


def test_a_random_model_gives_a_warning():
    rng = np.random.RandomState(0)
    with pytest.warns(UserWarning, match="own noise"):
        measure(lambda X: rng.rand(len(X)), X, pairs=2, n_repeats=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pairs": 1}, "count of at least 2"),
        ({"pairs": "all"}, "got 'all'"),
        ({"pairs": []}, "list of pairs"),
        ({"pairs": ("x0", "x1")}, "list of pairs"),
        ({"pairs": [(0, 1, 2)]}, "list of pairs"),
        ({"pairs": [("x0", "x11")]}, "Did you mean 'x1'"),
        ({"pairs": [(0, 5)]}, "out of range"),
        ({"pairs": [(0, "x0")]}, "share a column"),
        ({"pairs": [(0, 1), (1, 0)]}, "twice"),
        ({"feature_groups": [0]}, "two groups"),
        ({"feature_groups": [0, [0, 1]]}, "all overlap"),
        ({"n_repeats": "exact"}, "n_repeats"),
        ({"n_repeats": 10**9}, "GiB"),
        ({"max_samples": 1}, "max_samples"),
        ({"sample_weight": np.arange(121) == 3}, "fewer than 2"),
        ({"estimator": lambda X: X[:, 0].cumsum()}, "depends on the other rows"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        interaction_importance(**{"estimator": FOREST, "X": X} | options)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("task", ["binary", "multiclass", "multilabel"])
@pytest.mark.parametrize(("steepness", "dtype"), [(1, float), (30, float), (3, np.float32)])
def test_the_link_of_probabilities_is_no_interaction(task, steepness, dtype):
    X, y = make_data(task, n=200, p=3)
    X = X.astype(dtype)
    model = MLPClassifier(4, activation="identity", max_iter=5, random_state=0).fit(X, y)
    model.coefs_[0] *= steepness
    result = measure(model, X)
    assert "log-odds" in repr(result)
    assert result.importances.max() < (1e-9 if dtype is float else 1e-3)
    assert measure(model, X, response_method="predict_proba").importances.max() > 1e-3


def test_a_product_in_the_log_odds_and_in_votes():
    def probabilities(X):
        return expit(np.outer(X[:, 0] * X[:, 1], [-1, 1]))

    def votes(X):
        return np.eye(2)[1 * (X[:, 0] * X[:, 1] > 0)]

    assert_allclose(measure(probabilities, NORMAL).importances_mean[:2], [1, 0], atol=0.06)
    assert_allclose(measure(votes, NORMAL).importances_mean[:2], [0.5, 0], atol=0.03)
    X, y = make_data("binary", p=3)
    stumps = RandomForestClassifier(9, max_depth=1, random_state=0).fit(X, y)
    assert not measure(stumps, X).importances.any()
