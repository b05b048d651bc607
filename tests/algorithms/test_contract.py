"""One contract for every algorithm: the numbers of "brute", on drawn data and settings."""

import subprocess
import sys

import hypothesis
import numpy as np
import pytest
from helpers import assert_like_brute, assert_same, draw_options, make_data, one_of
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import config_context, decomposition, ensemble, linear_model, naive_bayes, svm, tree
from sklearn import preprocessing as pre
from sklearn.base import is_classifier
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_digits, load_wine
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.impute import MissingIndicator, SimpleImputer
from sklearn.kernel_ridge import KernelRidge
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline

from permimp import permutation_importance

SEEDED = {"random_state": st.just(0)}
TREE = SEEDED | {"max_depth": one_of(None, 1, 4), "min_samples_leaf": one_of(1, 3)}
FOREST = TREE | {"n_estimators": one_of(2, 6)}
HISTOGRAM = TREE | {"max_iter": one_of(3, 8), "categorical_features": one_of(None, [2], [2, 3])}
KERNEL = {"kernel": one_of("rbf", "poly", "sigmoid", "linear"), "gamma": one_of(0.1, 0.5)}
PROCESS = {
    "kernel": one_of(
        2 * kernels.RBF(2.0) + kernels.WhiteKernel(),
        kernels.RBF([0.3, 1, 2, 4, 9]) * (kernels.WhiteKernel() + 3) + 1,
    ),
    "alpha": st.just(0.1),
    "normalize_y": st.booleans(),
    "optimizer": st.none(),
}
PERCEPTRON = SEEDED | {
    "hidden_layer_sizes": one_of((), (4,), (5, 3)),
    "activation": one_of("relu", "tanh", "logistic", "identity"),
    "max_iter": st.just(20),
}
LIGHT = FOREST | {
    "max_depth": one_of(-1, 2),
    "verbose": st.just(-1),
    "n_jobs": st.just(1),
    "zero_as_missing": st.booleans(),
    "use_missing": one_of(True, True, False),
    "boosting_type": one_of("gbdt", "dart", "rf"),
    "colsample_bytree": st.just(0.8),
}
EXTREME = SEEDED | {
    "n_estimators": one_of(2, 6),
    "max_depth": one_of(1, 4),
    "n_jobs": st.just(1),
    "tree_method": one_of("hist", "exact"),
    "gamma": one_of(0, 1),
    "booster": one_of("gbtree", "dart"),
    "num_parallel_tree": one_of(1, 2),
    "missing": st.just(np.nan),
}
CAT = SEEDED | {
    "iterations": one_of(2, 6),
    "depth": one_of(1, 4),
    "grow_policy": one_of("SymmetricTree", "Depthwise"),
    "nan_mode": one_of("Min", "Max"),
    "verbose": st.just(0),
    "thread_count": st.just(1),
    "allow_writing_files": st.just(False),
}
NEIGHBORS = {
    "n_neighbors": one_of(1, 4, 9),
    "weights": one_of("uniform", "distance"),
    "p": one_of(1, 2),
    "algorithm": one_of("auto", "brute"),
}
CLASSES = ("binary", "multiclass")
NUMBERS = ("regression", "multioutput")

# algorithm, model, its settings, its tasks, and what else X may be
CASES = [
    ("trees", tree.DecisionTreeClassifier, TREE, (*CLASSES, "multilabel"), "nan sparse"),
    ("trees", tree.ExtraTreeRegressor, TREE, NUMBERS, "nan"),
    ("trees", ensemble.RandomForestClassifier, FOREST, (*CLASSES, "multilabel"), "nan sparse"),
    ("trees", ensemble.RandomForestRegressor, FOREST, NUMBERS, "nan sparse"),
    ("trees", ensemble.ExtraTreesClassifier, FOREST, CLASSES, "nan"),
    ("trees", ensemble.GradientBoostingClassifier, FOREST, CLASSES, "sparse"),
    (
        "trees",
        ensemble.GradientBoostingClassifier,
        FOREST | {"loss": one_of("exponential")},
        ["binary"],
        "",
    ),
    (
        "trees",
        ensemble.GradientBoostingRegressor,
        FOREST | {"loss": one_of("huber", "squared_error"), "init": one_of(None, "zero")},
        ["regression"],
        "",
    ),
    ("trees", ensemble.HistGradientBoostingClassifier, HISTOGRAM, CLASSES, "nan"),
    (
        "trees",
        ensemble.HistGradientBoostingRegressor,
        HISTOGRAM | {"loss": one_of("squared_error", "poisson", "gamma")},
        ["positive"],
        "nan",
    ),
    ("trees", "lightgbm.LGBMClassifier", LIGHT, CLASSES, "nan sparse"),
    (
        "trees",
        "lightgbm.LGBMClassifier",
        LIGHT | {"objective": one_of("multiclassova"), "sigmoid": one_of(0.7)},
        ["multiclass"],
        "",
    ),
    (
        "trees",
        "lightgbm.LGBMRegressor",
        LIGHT | {"objective": one_of("l2", "poisson", "tweedie"), "reg_sqrt": st.booleans()},
        ["positive"],
        "nan sparse",
    ),
    ("trees", "xgboost.XGBClassifier", EXTREME, CLASSES, "nan sparse"),
    ("trees", "xgboost.XGBRegressor", EXTREME, NUMBERS, "nan sparse"),
    (
        "trees",
        "xgboost.XGBRegressor",
        EXTREME
        | {"objective": one_of("count:poisson", "reg:gamma"), "missing": one_of(np.nan, 0.0)},
        ["positive"],
        "",
    ),
    ("trees", "catboost.CatBoostClassifier", CAT, CLASSES, "nan"),
    (
        "trees",
        "catboost.CatBoostRegressor",
        CAT | {"loss_function": one_of("RMSE", "Poisson")},
        ["positive"],
        "nan",
    ),
    ("linear", linear_model.Ridge, {"fit_intercept": st.booleans()}, NUMBERS, "sparse"),
    ("linear", linear_model.Lasso, {"alpha": one_of(0.01, 0.5)}, NUMBERS, "sparse"),
    ("linear", linear_model.TweedieRegressor, {"power": one_of(0, 1, 1.5, 2)}, ["positive"], ""),
    (
        "linear",
        linear_model.LogisticRegression,
        {"fit_intercept": st.booleans()},
        CLASSES,
        "sparse",
    ),
    (
        "linear",
        linear_model.SGDClassifier,
        SEEDED | {"loss": one_of("hinge", "log_loss"), "alpha": st.just(0.1)},
        CLASSES,
        "sparse",
    ),
    ("linear", linear_model.RidgeClassifier, {}, CLASSES, "sparse"),
    ("linear", svm.LinearSVC, SEEDED, CLASSES, "sparse"),
    ("linear", LinearDiscriminantAnalysis, {}, CLASSES, ""),
    ("linear", MLPClassifier, PERCEPTRON, CLASSES, "sparse"),
    ("linear", MLPRegressor, PERCEPTRON, NUMBERS, "sparse"),
    ("kernel", svm.SVC, KERNEL | {"break_ties": st.booleans()}, CLASSES, "sparse"),
    ("kernel", svm.SVR, KERNEL | {"gamma": one_of("scale", "auto")}, ["regression"], "sparse"),
    (
        "kernel",
        KernelRidge,
        KERNEL | {"kernel": one_of("rbf", "poly", "linear"), "gamma": one_of(None, 0.1)},
        NUMBERS,
        "",
    ),
    ("kernel", GaussianProcessRegressor, PROCESS, NUMBERS, ""),
    ("linear", linear_model.LogisticRegressionCV, {"Cs": one_of(2), "cv": one_of(2)}, CLASSES, ""),
    ("linear", naive_bayes.GaussianNB, {}, CLASSES, ""),
    ("linear", naive_bayes.BernoulliNB, {"binarize": one_of(0.0, 0.5)}, CLASSES, "sparse"),
    ("linear", naive_bayes.MultinomialNB, {}, CLASSES, "counts sparse"),
    ("linear", naive_bayes.ComplementNB, {}, CLASSES, "counts"),
    ("linear", naive_bayes.CategoricalNB, {"min_categories": one_of(40)}, CLASSES, "counts"),
    ("neighbors", KNeighborsClassifier, NEIGHBORS, CLASSES, "sparse"),
    ("neighbors", KNeighborsRegressor, NEIGHBORS, NUMBERS, ""),
    ("batched", linear_model.Ridge, {}, NUMBERS, "sparse"),
    ("batched", ensemble.RandomForestClassifier, FOREST, (*CLASSES, "multilabel"), "nan sparse"),
]


def draw_data(data, task, extras):
    X, y = make_data(task, n=130, seed=data.draw(st.integers(0, 99)))
    X[:, 2] = np.abs(2 * X[:, 0]).round()
    X[:, 3] = X[:, 1] > 0.3
    if "counts" in extras:
        X = (2 * X + 6).clip(0).round()
    form = data.draw(one_of("plain", "float32", *extras.split()))
    holes = np.random.RandomState(1).rand(*X.shape) < 0.2
    if form == "nan":
        holes[:90, 0] = False  # in this column, only the measured rows have any
        X[holes] = np.nan
    if form == "sparse":
        X = sparse.csr_matrix(np.where(holes, 0, X))
    return (X.astype(np.float32) if form == "float32" else X), y, form


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("algorithm", "kind", "settings", "tasks", "extras"),
    CASES,
    ids=[f"{case[0]}-{getattr(case[1], '__name__', case[1])}" for case in CASES],
)
@hypothesis.settings(max_examples=2 * hypothesis.settings().max_examples // 3)
@given(data=st.data())
def test_contract(algorithm, kind, settings, tasks, extras, data):
    is_float32 = isinstance(kind, str) and kind.startswith("xgboost")
    if isinstance(kind, str):
        kind = getattr(pytest.importorskip(kind.split(".")[0]), kind.split(".")[1])
    task = data.draw(one_of(*tasks))
    X, y, form = draw_data(data, task, extras)
    model = kind(**data.draw(st.fixed_dictionaries(settings))).fit(X[:90], y[:90])
    options = draw_options(data, 40)
    scoring = {"r2": "r2", "mae": "neg_mean_absolute_error"}
    if is_classifier(model):
        scoring = {"accuracy": "accuracy"}
        if task != "multilabel" and hasattr(model, "predict_proba"):
            scoring["log loss"] = "neg_log_loss"
        if options["n_repeats"] != "exact":
            scoring["f1"] = "f1_macro"
    tolerance = 1e-4 if is_float32 or (form == "float32" and algorithm != "trees") else 1e-8
    with config_context(working_memory=data.draw(one_of(1024, 1024, 0.2))):
        assert_like_brute(
            model, X[90:], y[90:], algorithm, scoring=scoring, tolerance=tolerance, **options
        )


FIRST_STEPS = one_of(
    pre.StandardScaler(copy=False),
    pre.QuantileTransformer(n_quantiles=10),
    pre.KBinsDiscretizer(3, strategy="uniform"),
    pre.SplineTransformer(n_knots=3),
    pre.FunctionTransformer(np.tanh),
    SelectKBest(f_regression, k=3),
    "passthrough",
    make_column_transformer(
        (pre.OneHotEncoder(drop="first", min_frequency=9, handle_unknown="ignore"), [3, 2]),
        (make_pipeline(pre.MinMaxScaler(), pre.Binarizer(threshold=0.5)), slice(0, 2)),
        (pre.PolynomialFeatures(3), [0]),
    ),
    make_column_transformer((pre.TargetEncoder(), [2]), ("drop", [1]), remainder="passthrough"),
)
LAST_STEPS = one_of(
    ("linear", [linear_model.Ridge()]),
    ("trees", [ensemble.RandomForestRegressor(3, random_state=0)]),
    ("kernel", [svm.SVR()]),
    ("linear", [PCA(2, random_state=0), linear_model.Ridge()]),
    ("batched", [PCA(2, random_state=0), svm.SVR()]),
)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("indicator", [False, True])
@given(data=st.data(), first=FIRST_STEPS, last=LAST_STEPS)
def test_contract_of_pipelines(indicator, data, first, last):
    X, y, form = draw_data(data, "regression", "nan")
    model = make_pipeline(SimpleImputer(add_indicator=indicator), first, *last[1]).fit(
        X[:90], y[:90]
    )
    assert_like_brute(
        model,
        X[90:],
        y[90:],
        "trees" if last[0] == "trees" else "pipeline",
        expect=f"pipeline+{last[0]}",
        tolerance=1e-4 if form == "float32" else 1e-8,
        **draw_options(data, 40),
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "steps",
    [
        [PCA(3, whiten=True)],
        [decomposition.TruncatedSVD(3), pre.StandardScaler(), SelectKBest(k=2)],
        [decomposition.FastICA(4, random_state=0), pre.MinMaxScaler(), PCA(2)],
        [LinearDiscriminantAnalysis(), pre.RobustScaler()],
    ],
    ids=str,
)
@pytest.mark.parametrize("n_repeats", [3, "exact"])
def test_affine_steps_fold_into_a_linear_model(steps, n_repeats):
    X, y = make_data("multiclass", n=45)
    model = make_pipeline(*steps, linear_model.LogisticRegression()).fit(X + 5, y)
    options = {"scoring": ["accuracy", "neg_log_loss"], "n_repeats": n_repeats}
    assert_like_brute(model, X + 5, y, "auto", expect="linear", **options)


def test_naive_bayes_with_columns_that_are_constant_in_a_class():
    X, y = load_digits(return_X_y=True)
    model = naive_bayes.GaussianNB().fit(X[300:], y[300:])
    assert_like_brute(model, X[:300], y[:300], "auto", expect="linear", n_repeats=1)


@pytest.mark.parametrize("reach", [0.1, 1.7, 1.8])
def test_the_power_series_of_an_rbf_kernel_holds_to_the_end_of_its_range(reach):
    X, y = make_data(n=100)
    X[:, :2] = np.sign(X[:, :2] - np.median(X[:, :2], axis=0))
    model = KernelRidge(kernel="rbf", gamma=reach**2).fit(X, y)
    assert_like_brute(model, X, y, "kernel", tolerance=1e-11)


@pytest.mark.parametrize("kernel", [kernels.Matern(), kernels.RBF(1) + kernels.RBF(3)])
def test_a_gaussian_process_with_another_kernel_is_called(kernel):
    X, y = make_data(n=40)
    model = GaussianProcessRegressor(kernel, optimizer=None).fit(X, y)
    assert_like_brute(model, X, y, "auto", expect="batched")


def test_a_missing_indicator_in_a_pipeline():
    X, y = make_data()
    X[y > 1, 3] = X[y < 0, 1] = np.nan
    model = make_pipeline(MissingIndicator(), linear_model.Ridge()).fit(X, y)
    result = assert_like_brute(model, X, y, "auto", expect="pipeline+linear")
    assert (result.importances_mean > 0).tolist() == [False, True, False, True, False]


@pytest.mark.parametrize("algorithm", ["trees", "linear", "kernel", "batched", "brute"])
def test_exact_is_the_mean_over_all_pairs(algorithm):
    X, y = make_data(n=25)
    X[:, 1] = X[:, 1].round()
    model = {"linear": linear_model.Ridge(), "kernel": svm.SVR()}.get(
        algorithm, ensemble.RandomForestRegressor(5, random_state=0)
    ).fit(X, y)
    weights = X[:, 2] ** 2
    expected = []
    for columns in ([0], [1], [1, 4]):
        pairs = np.repeat(X, 25, axis=0)
        pairs[:, columns] = np.tile(X[:, columns], (25, 1))
        errors = (model.predict(pairs).reshape(25, 25) - y[:, None]) ** 2
        expected.append(np.average(errors.mean(1) - (model.predict(X) - y) ** 2, weights=weights))
    result = permutation_importance(
        model,
        X,
        y,
        scoring="neg_mean_squared_error",
        n_repeats="exact",
        feature_groups=[0, 1, [1, 4]],
        sample_weight=weights,
        algorithm=algorithm,
    )
    assert_allclose(result.importances_mean, expected)


@pytest.mark.parametrize(
    ("algorithm", "model"),
    [
        ("trees", ensemble.RandomForestClassifier(10, random_state=0)),
        ("trees", ensemble.HistGradientBoostingClassifier(max_iter=5)),
        ("linear", linear_model.LogisticRegression()),
        ("kernel", svm.SVC()),
    ],
)
def test_rank_metrics_see_ties(algorithm, model):
    X, y = make_data("binary", n=300, p=4)
    X = (X > 0) * np.array([0.1, 0.3, 0.7, 1.3])
    scoring = ["roc_auc", "average_precision", "accuracy"]
    assert_like_brute(model.fit(X, y), X, y, algorithm, scoring=scoring)


def test_tied_fractional_votes_go_to_the_model():
    rng = np.random.RandomState(0)
    X = rng.randint(0, 3, (600, 4))
    y = rng.randint(0, 3, 600)
    model = ensemble.RandomForestClassifier(2, min_samples_leaf=2, random_state=0).fit(
        X[:60], y[:60]
    )
    top = np.sort(model.predict_proba(X), axis=1)
    assert np.isclose(top[:, -1], top[:, -2]).mean() > 0.02
    assert_like_brute(model, X, y, "trees")
    assert_like_brute(model, X[:50], y[:50], "trees", n_repeats="exact")


def test_values_closer_than_float32_and_infinities():
    X, y = make_data()
    X[:, 0] = 1e9 + X[:, 0]
    X[::9, 1] = np.inf
    X[1::9, 1] = -np.inf
    X[2::9, 1] = np.nan
    model = ensemble.HistGradientBoostingRegressor(max_iter=10, min_samples_leaf=2).fit(X, y)
    assert assert_like_brute(model, X, y, "trees").importances_mean[0] > 0.1


@pytest.mark.parametrize("dtype", [np.float32, np.int8, bool])
def test_narrow_values_meet_thresholds_in_float64(dtype):
    X, y = make_data()
    X[:, 0] = 1 + (X[:, 0] * 3).round() * 2.0**-23  # neighbours in float32, with thresholds between
    X = (np.median(X, axis=0) < X if dtype is bool else X * 2).astype(dtype)
    model = ensemble.HistGradientBoostingRegressor(max_iter=10, min_samples_leaf=2).fit(X, y)
    assert_like_brute(model, X, y, "trees")
    assert_like_brute(model, X, y, "trees", n_repeats="exact")


@pytest.mark.parametrize("row", [0, 5])  # the first is always among the rows that are probed
@pytest.mark.parametrize("code", [1e6, 999999999, -1e20])
@pytest.mark.parametrize(
    "model",
    [
        svm.SVC(),
        svm.SVC(kernel="poly"),
        svm.SVR(),
        linear_model.LogisticRegression(),
        linear_model.Ridge(),
        MLPClassifier(8, "tanh", solver="lbfgs", tol=0.01, random_state=0),
        make_pipeline(pre.PolynomialFeatures(), linear_model.LogisticRegression()),
    ],
    ids=str,
)
def test_one_extreme_value_sets_no_tolerance_for_the_other_rows(model, code, row):
    X, y = make_data("binary" if is_classifier(model) else "regression", n=300)
    model.fit(X[150:], y[150:])
    X[row, 2] = code
    scoring = "roc_auc" if is_classifier(model) else "neg_median_absolute_error"
    options = {"scoring": scoring, "n_repeats": 2, "random_state": 0}
    fast, slow = (
        permutation_importance(model, X[:150], y[:150], algorithm=algorithm, **options)
        for algorithm in ("auto", "brute")
    )
    assert slow.importances_mean[0] > 0.05
    assert_allclose(fast.importances, slow.importances, atol=1e-6)


@pytest.mark.parametrize("model", [svm.SVR(gamma=0.2), tree.DecisionTreeRegressor(random_state=0)])
def test_one_extreme_training_row_does_not_blur_the_others(model):
    X, y = make_data(n=300)
    X[200, 2] = 1e9
    y[200] = 1e20
    model.fit(X[150:], y[150:])
    options = {"scoring": "neg_median_absolute_error", "n_repeats": 2, "random_state": 0}
    expected = permutation_importance(model, X[:150], y[:150], algorithm="brute", **options)
    assert_same(permutation_importance(model, X[:150], y[:150], **options), expected)
    name = "kernel" if isinstance(model, svm.SVR) else "trees"
    with pytest.raises(ValueError, match=r"too far apart|differ from the model"):
        permutation_importance(model, X[:150], y[:150], algorithm=name, **options)


def test_batched_keeps_small_changes_beside_one_huge_output():
    X, y = make_data()
    X = X.astype(np.float32)
    X[5, 0] = 1e9
    options = {"scoring": "neg_median_absolute_error", "tolerance": 1e-5}
    result = assert_like_brute(lambda X: X[:, 0] + X[:, 1], X, y, "batched", **options)
    assert result.importances[1].all()


def test_scores_that_crowd_around_the_intercept_keep_their_order():
    X, y = load_wine(return_X_y=True)
    model = svm.SVC(gamma=0.01).fit(X[::2], y[::2] == 1)
    options = {"scoring": "roc_auc"}
    result = permutation_importance(model, X[1::2], y[1::2] == 1, random_state=0, **options)
    options |= {"algorithm": "brute", "random_state": 0}
    assert_same(result, permutation_importance(model, X[1::2], y[1::2] == 1, **options))


def test_many_rows_and_columns_cross_every_block_boundary():
    X, y = make_data("multiclass", n=1100, p=300)
    model = ensemble.RandomForestClassifier(4, random_state=0).fit(X, y)
    assert_like_brute(model, X, y, "trees", n_repeats=2)


@pytest.mark.parametrize(
    ("scoring", "memory"), [("r2", 1024), ("r2", 0.1), ("neg_mean_squared_error", 1024)]
)
def test_the_compiled_paths_for_large_linear_jobs(scoring, memory, monkeypatch):
    monkeypatch.setattr("permimp._engine.planning._WORTH_COMPILING", 0)
    X, y = make_data(n=300, p=11)  # the kernel takes 8 columns at a time, so 3 are left over
    X[:, 7] = 3
    model = linear_model.Ridge().fit(X, y)
    options = {"scoring": scoring, "n_repeats": 35}
    with config_context(working_memory=memory):
        result = assert_like_brute(model, X, y, "linear", sample_weight=X[:, 1] ** 2, **options)
    assert not result.importances[7].any()


@pytest.mark.parametrize(
    ("model", "task", "scoring"),
    [
        (linear_model.LogisticRegression(), "binary", ["accuracy", "balanced_accuracy"]),
        (linear_model.LogisticRegression(), "binary", ["neg_log_loss", "neg_brier_score"]),
        (linear_model.PoissonRegressor(), "positive", ["neg_mean_poisson_deviance", "r2"]),
    ],
)
def test_large_exact_jobs_on_linear_models_skip_the_pairs(model, task, scoring, monkeypatch):
    monkeypatch.setattr("permimp._engine.planning._WORTH_COMPILING", 0)
    X, y = make_data(task, n=500)
    X[:, 1] = X[:, 1].round()
    X[:, 3] = 1
    model.fit(X, y)
    X[:9, 0] *= 9  # far enough for the probabilities to be clipped
    options = {"scoring": scoring, "n_repeats": "exact"}
    results = assert_like_brute(model, X, y, "linear", sample_weight=X[:, 2] ** 2, **options)
    assert not any(result.importances[3].any() for result in results.values())
    X, y = make_data(task, n=32000)  # more pairs than any model is asked to predict
    results = permutation_importance(model, X, y, feature_groups=[2], **options)
    assert all(0 < result.standard_error[0] < 0.01 for result in results.values())


def test_batched_predicts_each_changed_row_once():
    X = sparse.random(200, 30, 0.02, "csr", random_state=0, data_rvs=np.ones)
    sizes = []

    def model(X):
        assert sparse.issparse(X)
        sizes.append(X.shape[0])
        return X @ np.arange(30.0)

    assert_like_brute(model, X, model(X), "batched", scoring="r2")
    sizes.clear()
    permutation_importance(model, X, X @ np.ones(30), scoring="r2", n_repeats=3, random_state=0)
    assert sum(sizes) < 4 * X.nnz + 750  # with 750 for the checks; brute predicts 18,000


def test_a_reader_that_disagrees_with_the_model_is_not_trusted():
    X, y = make_data()
    model = linear_model.Ridge().fit(X, y)
    model.predict = lambda X: np.abs(X @ model.coef_)
    result = assert_like_brute(model, X, y, "auto", expect="batched")
    assert "differ from the model's own predict" in result.notes[0]


def test_an_unknown_layout_falls_back(monkeypatch):
    X, y = make_data()
    model = ensemble.GradientBoostingRegressor(n_estimators=3).fit(X, y)
    monkeypatch.delattr(model, "init")
    result = assert_like_brute(model, X, y, "auto", expect="batched")
    assert "AttributeError" in result.notes[0]


@pytest.mark.parametrize(
    ("algorithm", "reason"),
    [
        ("trees", "not a tree"),
        ("linear", "linear models"),
        ("kernel", "kernel machines"),
        ("pipeline", "not a Pipeline"),
        ("neighbors", "nearest neighbours"),
        ("composite", "not a wrapper"),
    ],
)
def test_a_named_algorithm_says_why_it_does_not_apply(algorithm, reason):
    X, y = make_data()
    with pytest.raises(ValueError, match=reason):
        permutation_importance(lambda X: X[:, 0], X, y, scoring="r2", algorithm=algorithm)


def test_a_small_job_does_not_import_the_compiler():
    script = """
import sys, numpy as np, permimp
from sklearn.ensemble import RandomForestRegressor
X = np.random.rand(50, 3)
model = RandomForestRegressor(9).fit(X, X[:, 0])
result = permimp.permutation_importance(model, 1 - X, 1 - X[:, 0])
assert (result.algorithm, result.notes) == ("batched", [])
assert not {"numba", "matplotlib"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
