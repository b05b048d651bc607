"""One contract for the rest of the family, and each method's defining property."""

import pickle

import numpy as np
import pytest
from helpers import assert_same, make_data, named, strobl
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import ensemble
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.inspection import partial_dependence
from sklearn.linear_model import Lasso, LinearRegression, LogisticRegression, Ridge
from sklearn.metrics import make_scorer
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    OneHotEncoder,
    PowerTransformer,
    StandardScaler,
)
from sklearn.svm import SVR

import permimp
from permimp import ImportanceResult, IncrementalImportance, permutation_importance
from permimp._data import Dataset
from permimp._inference.intervals import null_p_values
from permimp._models.bagging import Bag
from permimp._scoring.metrics.steadied import capped_log_loss

X, y = make_data(n=90, p=4)
MSE = "neg_mean_squared_error"


def stream(estimator, X, y, sample_weight=None, **options):
    follower = IncrementalImportance(estimator, scoring=MSE, reservoir_size=20, **options)
    return follower.partial_fit(X, y, sample_weight).partial_fit(X, y, sample_weight).result_


def seeded(function, **fixed):
    return lambda *args, **options: function(*args, random_state=0, **fixed, **options)


METHODS = {
    "permutation": seeded(permutation_importance),
    "oob": seeded(permimp.oob_importance),
    "drop_column": seeded(permimp.drop_column_importance, cv=2),
    "group_only": seeded(permimp.group_only_importance),
    "multipass": seeded(permimp.multipass_importance),
    "shapley": seeded(permimp.shapley_importance),
    "null": seeded(permimp.null_importance, n_permutations=2),
    "corrected_impurity": seeded(permimp.corrected_impurity_importance, n_repeats=2),
    "partial_dependence": permimp.partial_dependence_importance,
    "incremental": seeded(stream),
}


def forest(**options):
    return ensemble.RandomForestRegressor(**{"n_estimators": 3, "random_state": 0} | options)


@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
class TestContract:
    def test_arrays(self, method, capsys):
        given, model = X.copy(), forest().fit(X, y)
        result = method(model, given, y, feature_names=list("abcd"), verbose=1)
        assert "100%" in capsys.readouterr().err
        assert isinstance(result, ImportanceResult)
        assert result.names == list("abcd")
        assert result.importances_mean.argmax() == 0
        assert_array_equal(given, X)
        assert b"permimp._" not in pickle.dumps(result)
        assert repr(pickle.loads(pickle.dumps(result))) == repr(result)

    def test_a_frame_groups_and_workers(self, method):
        frame = pytest.importorskip("pandas").DataFrame
        expected = method(forest().fit(X, y), X, y, feature_groups={"pair": [0, 2], "one": 1})
        data, groups = frame(named(X)), {"pair": ["c0", "c2"], "one": "c1"}
        result = method(forest().fit(data, y), data, y, feature_groups=groups, n_jobs=2)
        assert result.groups == {"pair": [0, 2], "one": [1]}
        assert_same(result, expected)

    def test_a_pipeline_that_picks_columns_by_name(self, method, frame):
        data = frame(named(X) | {"kind": np.where(X[:, 0] > 0, "up", "down")})
        steps = make_column_transformer(
            (OneHotEncoder(handle_unknown="ignore"), ["kind"]), (StandardScaler(), ["c1", "c2"])
        )
        result = method(make_pipeline(steps, forest()).fit(data, y), data, y)
        assert result.names[result.importances_mean.argmax()] == "kind"

    def test_sparse_rows_and_weights(self, method):
        data, weights = sparse.csr_matrix(X * (X > -1)), np.arange(90) % 3
        model = forest().fit(data, y, weights)
        result = method(model, data, y, sample_weight=weights)
        assert result.importances_mean.argmax() == 0
        assert not np.allclose(
            result.importances, method(model, data, y, sample_weight=weights**2).importances
        )

    @pytest.mark.parametrize(
        ("change", "message"),
        [
            ({"y": y[1:]}, "90 rows but y has 89"),
            ({"feature_groups": ["x00"]}, "Did you mean 'x0'"),
            ({"sample_weight": -np.ones(90)}, "not negative"),
            ({"n_jobs": 0}, "n_jobs"),
            ({"estimator": "forest"}, "estimator must be"),
        ],
    )
    def test_bad_input(self, method, change, message):
        options = {"estimator": forest().fit(X, y), "X": X, "y": y} | change
        arguments = [options.pop(name) for name in ("estimator", "X", "y")]
        with pytest.raises((ValueError, TypeError), match=message):
            method(*arguments, **options)


@pytest.mark.parametrize("name", sorted(set(METHODS) - {"permutation", "drop_column", "null"}))
def test_methods_without_p_values_say_why(name):
    result = METHODS[name](forest().fit(X, y), X, y)
    assert result.standard_error is None
    with pytest.raises(ValueError, match="no p-values. .{40}"):
        result.p_values()


@pytest.mark.parametrize(
    "name", ["group_only", "multipass", "shapley", "partial_dependence", "oob"]
)
def test_the_sweep_gives_the_numbers_of_the_model(name, monkeypatch):
    X, y = make_data(n=60, p=8)
    model = forest().fit(X, y)
    result = METHODS[name](model, X, y)
    monkeypatch.setattr("permimp._utils.compiler_check.compiler_problem", lambda: "off")
    expected = METHODS[name](model, X, y)
    assert (result.algorithm, expected.algorithm) == ("trees", "batched")
    assert_same(result, expected)


@pytest.mark.parametrize("n_columns", [5, 9])
def test_shapley_values_add_up(n_columns):
    X, y = make_data(p=n_columns)
    model, groups = forest().fit(X, y), list(range(n_columns - 1))
    result = permimp.shapley_importance(
        model, X, y, feature_groups=groups, n_orders=4, random_state=0
    )
    total = permutation_importance(
        model, X, y, feature_groups=[groups], n_repeats=4, random_state=0
    )
    assert_allclose(result.importances.sum(axis=0), total.importances[0])
    with pytest.raises(ValueError, match="overlap"):
        permimp.shapley_importance(model, X, y, feature_groups=[[0, 1], 1])


def test_multipass_finds_what_a_twin_hides():
    X, _ = make_data(n=500, p=3)
    X[:, 1] = X[:, 0]
    model = lambda X: np.maximum(X[:, 0], 0.99 * X[:, 1]) + X[:, 2] / 9  # noqa: E731
    options = {"scoring": "r2", "random_state": 0}
    result = permimp.multipass_importance(model, X, model(X), max_passes=2, **options)
    both = permutation_importance(model, X, model(X), feature_groups=[0, [0, 1]], **options)
    assert result.order == result.names == ["x0", "x1"]
    assert_allclose(result.importances.cumsum(axis=0), both.importances)


def test_drop_column_is_refitting_without_it():
    options = {"cv": GroupKFold(3), "groups": np.arange(90) % 6, "scoring": MSE}
    result = permimp.drop_column_importance(LinearRegression(), X, y, **options)
    scores = [
        cross_val_score(LinearRegression(), np.delete(X, j, 1), y, **options)
        for j in ([], 0, 1, 2, 3)
    ]
    assert_same(result, scores[0] - np.array(scores[1:]))
    assert (result.p_values()[[0, 2, 3]] < 0.05).tolist() == [True, False, False]


@pytest.mark.parametrize(
    "model",
    [
        SVR(),  # a constant would enter its gamma
        make_pipeline(PowerTransformer("box-cox"), Ridge()),  # which refuses a constant
        GridSearchCV(SVR(), {"C": [3]}, cv=2),
    ],
)
def test_drop_column_removes_the_column_where_a_constant_would_differ(model):
    wide, options = X + np.array([10, 10, 10, 100]), {"cv": KFold(2), "scoring": MSE}
    scores = [cross_val_score(model, np.delete(wide, j, 1), y, **options) for j in ([], 0, 3)]
    result = permimp.drop_column_importance(model, wide, y, feature_groups=[0, 3], **options)
    assert_same(result, scores[0] - np.array(scores[1:]))


@pytest.mark.parametrize(
    "first",
    [
        make_column_transformer(("passthrough", [0, 1])),
        FunctionTransformer(lambda X: X[:, :2]),
        make_pipeline(PCA(4), FunctionTransformer()),
    ],
)
def test_drop_column_keeps_the_places_of_columns_that_are_picked_or_counted(first):
    options = {"cv": 3, "scoring": MSE, "feature_groups": [0, 1]}
    result = permimp.drop_column_importance(make_pipeline(first, Ridge()), X, y, **options)
    seen = X[:, : first.fit_transform(X).shape[1]]
    assert_same(result, permimp.drop_column_importance(Ridge(), seen, y, **options))


def test_drop_column_gives_the_labels_to_an_inner_search():
    search = GridSearchCV(Ridge(), {"alpha": [1]}, cv=GroupKFold(2))
    options = {"cv": GroupKFold(3), "groups": np.arange(90) % 6}
    results = (permimp.drop_column_importance(m, X, y, **options) for m in (search, Ridge()))
    assert_same(*results)


def test_drop_column_holds_a_text_at_one_with_words():
    texts, target = ["", "good film", "dull film", "good"] * 10, [0, 1, 0, 1] * 10
    model = make_pipeline(CountVectorizer(), LogisticRegression())
    assert permimp.drop_column_importance(model, texts, target, cv=2).importances_mean[0] == 0.5


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_corrected_impurity_keeps_category_columns(library):
    xgboost, pandas = pytest.importorskip("xgboost"), pytest.importorskip("pandas")
    kind = pandas.Categorical(np.where(X[:, 0] > 0, "high", "low"))
    frame = pandas.DataFrame({"kind": kind, "noise": X[:, 3]}, index=np.arange(90) % 7)
    if library == "polars":  # XGBoost takes its Enum, and refuses its Categorical
        polars = pytest.importorskip("polars")
        frame = polars.from_pandas(frame).cast({"kind": polars.Enum(["high", "low"])})
    model = xgboost.XGBRegressor(n_estimators=5, n_jobs=1, enable_categorical=True)
    result = permimp.corrected_impurity_importance(model, frame, X[:, 0], random_state=0)
    assert result.importances_mean[0] > 0.8
    assert abs(result.importances_mean[1]) < 0.1


@pytest.mark.parametrize(
    ("kind", "option", "value"),
    [
        ("sklearn.ensemble.RandomForestRegressor", "monotonic_cst", [1, 0, 0, 0]),
        ("sklearn.ensemble.RandomForestRegressor", "categorical_features", [3]),
        ("xgboost.XGBRegressor", "monotone_constraints", "(1,0,0,0)"),
        ("xgboost.XGBRegressor", "interaction_constraints", [[0, 1]]),
        ("xgboost.XGBRegressor", "feature_weights", np.ones(4)),
        ("lightgbm.LGBMRegressor", "monotone_constraints", [1, 0, 0, 0]),
        ("lightgbm.LGBMRegressor", "categorical_column", 3),
        ("lightgbm.LGBMRegressor", "cat_feature", "name:shop"),
    ],
)
def test_corrected_impurity_refuses_options_that_the_copies_would_lack(kind, option, value):
    module, _, name = kind.rpartition(".")
    model = getattr(pytest.importorskip(module), name)()
    if module.startswith("sklearn") and option not in model.get_params():
        pytest.skip("needs a newer scikit-learn")
    model.set_params(**{option: value})
    for given in (model, make_pipeline("passthrough", model), ensemble.AdaBoostRegressor(model)):
        with pytest.raises(ValueError, match=f"{option}'.*shuffled copies"):
            permimp.corrected_impurity_importance(given, X, y)


def test_corrected_impurity_takes_options_that_hold_for_all_columns():
    options = {"monotone_constraints_method": "basic", "cegb_penalty_split": 1e-9, "verbose": -1}
    model = pytest.importorskip("lightgbm").LGBMRegressor(n_estimators=3, n_jobs=1, **options)
    for given in (model, forest(max_features="log2"), forest(max_features=2)):
        result = permimp.corrected_impurity_importance(given, X, y, n_repeats=1, random_state=0)
        assert result.importances_mean[0] > 0


def test_a_stream_takes_batches_with_no_weight():
    weights, options = np.arange(90) % 3 // 2, {"scoring": MSE, "random_state": 0}
    whole, by_row = (IncrementalImportance(Ridge().fit(X, y), **options) for _ in range(2))
    for row in range(30):
        by_row.partial_fit(X[[row]], y[[row]], weights[[row]])
        assert hasattr(by_row, "result_") == (row >= 2)
    assert_same(by_row.result_, whole.partial_fit(X[:30], y[:30], weights[:30]).result_)


@pytest.fixture(scope="module")
def many_levels():
    """A weak binary signal, a noise column with many levels, and a binary noise column."""
    rng = np.random.RandomState(0)
    X = np.c_[rng.rand(400) > 0.5, rng.rand(400), rng.rand(400) > 0.5]
    y = X[:, 0] + rng.randn(400)
    assert forest().fit(X, y).feature_importances_.argmax() == 1
    return X, y


def test_null_importance_does_not_favour_many_levels(many_levels):
    result = permimp.null_importance(forest(), *many_levels, n_permutations=39, random_state=0)
    assert result.null_importances.shape == (3, 39)
    n_reached = (result.null_importances >= result.importances).sum(axis=1)
    assert_allclose(result.p_values(), (1 + n_reached) / 40)
    assert (result.p_values() < 0.05).tolist() == [True, False, False]
    with pytest.raises(ValueError, match="drop method='normal'"):
        result.p_values(method="normal")


def test_null_importance_does_not_depend_on_units():
    options = {"n_permutations": 2, "random_state": 0}
    expected = permimp.null_importance(LinearRegression(), X, y, **options)
    for form in (np.asarray, sparse.csr_array):
        result = permimp.null_importance(
            LinearRegression(), form(X * [50, 1, 0.1, 1]), y, **options
        )
        assert_allclose(result.importances, expected.importances, atol=1e-3)
    assert expected.importances_mean.argmax() == 0


@pytest.mark.parametrize("model", [Ridge(), Lasso(0.3)])
def test_null_importance_finds_3_of_200_columns_after_a_correction(model):
    wide = np.random.RandomState(0).randn(300, 200)
    target = wide[:, :3].sum(axis=1) + wide[::-1, 0]
    result = permimp.null_importance(model, wide, target, n_permutations=40, random_state=0)
    for correction in ("bh", "holm"):
        assert np.flatnonzero(result.p_values(correction) < 0.05).tolist() == [0, 1, 2]


@pytest.mark.parametrize("power", [1, 2, 8])
def test_null_p_values_hold_their_level_with_any_tail(power):
    rng = np.random.RandomState(0)
    scales = np.geomspace(1, 100, 40)[:, None]
    found = []
    for _ in range(400):
        values = scales * np.abs(rng.randn(40, 101)) ** np.linspace(1, power, 40)[:, None]
        found.append(null_p_values(values[:, 0], values[:, 1:], "holm"))
    assert 0.02 < np.mean(np.min(found, axis=1) <= 0.05) < 0.075


@pytest.mark.parametrize("name", ["null", "corrected_impurity"])
def test_refits_never_see_a_row_of_weight_0(name):
    weights = np.r_[np.ones(90), 0]
    result = METHODS[name](forest(), np.r_[X, [[999] * 4]], np.r_[y, 999], sample_weight=weights)
    expected = METHODS[name](forest(), X, y, sample_weight=weights[:90])
    assert_same(result, expected)
    assert_array_equal(result.null_importances, expected.null_importances)


@pytest.mark.parametrize("name", ["oob", "group_only", "multipass", "shapley", "covered"])
def test_the_automatic_metric(name):
    method = METHODS.get(name, seeded(permimp.covered_importance))
    model = ensemble.RandomForestClassifier(3, min_samples_leaf=9, random_state=0).fit(X, y > 0)
    result = method(model, X, y > 0, scoring="auto")
    assert result.scoring == "neg_log_loss"
    capped = make_scorer(capped_log_loss, greater_is_better=False, response_method="predict_proba")
    assert_same(result, method(model, X, y > 0, scoring=capped))
    assert "capped log loss" in repr(result)


def test_null_importance_from_coefficients_or_a_function():
    options = {"n_permutations": 3, "random_state": 0, "feature_groups": [[0, 1], 2]}
    own = permimp.null_importance(Ridge(), X, y, **options)
    given = permimp.null_importance(
        Ridge(), X, y, importance=lambda m, X, y: abs(m.coef_) * X.std(axis=0), **options
    )
    assert_allclose(own.null_importances, given.null_importances)
    scaled = Ridge().fit(X, y).coef_ * X.std(axis=0)
    assert own.importances_mean[0] == pytest.approx(abs(scaled[:2]).sum())
    with pytest.raises(ValueError, match="PCA may mix columns"):
        permimp.null_importance(make_pipeline(PCA(), Ridge()), X, y)


def test_corrected_impurity_does_not_favour_many_levels(many_levels):
    model = forest(n_estimators=20)
    means = permimp.corrected_impurity_importance(
        model, *many_levels, random_state=0
    ).importances_mean
    assert means[0] > 0.15
    assert np.abs(means[1:]).max() < 0.06


@pytest.mark.parametrize("task", ["regression", "multiclass"])
def test_partial_dependence_matches_scikit_learn(task):
    X, y = make_data(task, p=3)
    X = X.round()
    model = (forest() if task == "regression" else LogisticRegression()).fit(X, y)
    result = permimp.partial_dependence_importance(model, X)
    for j, value in enumerate(result.importances_mean):
        curve = partial_dependence(model, X, [j], method="brute")
        at_rows = curve.average[:, curve.grid_values[0].searchsorted(X[:, j])]
        assert value == pytest.approx(at_rows.std(axis=1).mean())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("model", "weights"),
    [
        (forest(), None),
        (forest(max_samples=0.5), np.arange(90) % 4),
        (ensemble.ExtraTreesRegressor(bootstrap=True), np.arange(90) % 4),
        (ensemble.BaggingRegressor(max_features=2, max_samples=0.7), np.arange(90) % 4),
        (ensemble.BaggingRegressor(Ridge(), bootstrap_features=True), None),
    ],
)
def test_out_of_bag_rows_reproduce_the_ensembles_score(model, weights):
    model.set_params(n_estimators=40, oob_score=True, random_state=0).fit(
        X, y, sample_weight=weights
    )
    bag, predicted, scores = Bag(model, Dataset.check(X, y)), np.full((40, 90), np.nan), []
    for k, member in enumerate(bag.members()):
        rows = bag.out_of_bag(member)
        estimator, table, _ = bag.view(member, rows)
        predicted[k, rows] = estimator.predict(table.native)
        scores.append(
            estimator.score(table.native, y[rows], None if weights is None else weights[rows])
        )
    assert 1 - np.mean((np.nanmean(predicted, 0) - y) ** 2) / y.var() == pytest.approx(
        model.oob_score_
    )
    result = permimp.oob_importance(model, X, y, sample_weight=weights, feature_groups=[0])
    assert result.baseline == pytest.approx(np.mean(scores))
    assert result.importances.shape == (1, 40)


@pytest.mark.parametrize("scoring", [None, "roc_auc", lambda m, X, y: np.mean(m.predict(X) == y)])
@pytest.mark.parametrize(
    "model",
    [
        ensemble.RandomForestClassifier(6, random_state=0),
        ensemble.BaggingClassifier(LogisticRegression(), 6, max_features=3, random_state=0),
        make_pipeline(PCA(), ensemble.RandomForestClassifier(6, random_state=0)),
    ],
)
def test_out_of_bag_with_string_labels(model, scoring):
    labels = np.where(y > 0, "yes", "no")
    result = permimp.oob_importance(
        model.fit(X, labels), X, labels, scoring=scoring, random_state=0
    )
    assert result.baseline > 0.6
    assert result.importances_mean.argmax() == 0


def test_out_of_bag_skips_undefined_members_and_refuses_other_rows():
    rare = y >= np.sort(y)[-2]
    model = ensemble.RandomForestClassifier(30, random_state=0).fit(X, rare)
    result = permimp.oob_importance(model, X, rare, scoring="roc_auc", random_state=0)
    assert f"{30 - result.importances.shape[1]} members were skipped" in result.notes[-1]
    for other in (X[::-1], X[:50], np.r_[X, X]):
        with pytest.raises(ValueError, match="not the training data"):
            permimp.oob_importance(forest().fit(X, y), other, np.resize(y, len(other)))
    with pytest.raises(ValueError, match="bootstrap=True"):
        permimp.oob_importance(forest(bootstrap=False).fit(X, y), X, y)


def test_conditional_out_of_bag_lowers_a_bystander():
    X, y = strobl(1000)
    model = forest(n_estimators=30, max_features=3, min_samples_leaf=25).fit(X, y)
    plain, conditional = (
        permimp.oob_importance(model, X, y, conditional=level, random_state=0).importances_mean
        for level in (None, 0.95)
    )
    assert conditional[3] < 0.3 * plain[3]
    assert conditional[4] > 0.6 * plain[4]
    with pytest.raises(ValueError, match="collapse.*min_samples_leaf"):
        permimp.oob_importance(forest().fit(X, y), X, y, conditional=0.95)


def test_the_stream_follows_a_drift_in_constant_memory():
    rng, model, sizes = np.random.RandomState(0), LinearRegression(), []
    follower = IncrementalImportance(
        model, scoring=MSE, smoothing=0.002, reservoir_size=200, random_state=0
    )
    for coef in ([2, 0], [0, 1]):
        for _ in range(6):
            batch = rng.randn(500, 2)
            model.fit(batch, batch @ coef)
            sizes.append(len(pickle.dumps(follower.partial_fit(batch, batch @ coef))))
        assert_allclose(follower.result_.importances_mean, 2 * np.square(coef), rtol=0.2, atol=0.05)
    assert np.ptp(sizes) < 20


def test_batches_do_not_change_the_stream():
    labels = y > 0
    model = LogisticRegression().fit(X, labels)
    options = {"scoring": "neg_log_loss", "reservoir_size": 9, "smoothing": 0.05, "random_state": 0}
    whole, single = (IncrementalImportance(model, **options) for _ in range(2))
    for i in range(30):
        single.partial_fit(X[i : i + 1], labels[i : i + 1])
        with pytest.raises(ValueError, match="columns changed"):
            single.partial_fit(X[:2, :3], labels[:2])
    assert_same(single.result_, whole.partial_fit(X[:30], labels[:30]).result_)
    for scoring in ("r2", "f1"):
        with pytest.raises(ValueError, match="per-row loss"):
            IncrementalImportance(Ridge().fit(X, y), scoring=scoring).partial_fit(X, y)
