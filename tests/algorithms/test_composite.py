"""Wrapped models keep the algorithms of their members, and the numbers of "brute"."""

import tracemalloc

import numpy as np
import pytest
from helpers import assert_like_brute, assert_same, draw_options, make_data, named
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn import config_context, ensemble, inspection
from sklearn.base import clone, is_classifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.feature_selection import RFE, RFECV
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, RANSACRegressor, Ridge
from sklearn.model_selection import (
    FixedThresholdClassifier,
    GridSearchCV,
    TunedThresholdClassifierCV,
)
from sklearn.multiclass import OneVsOneClassifier, OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier, MultiOutputRegressor
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC, SVR, LinearSVC

import permimp
from permimp import PermutationImportance, permutation_importance

FOREST = ensemble.RandomForestClassifier(4, min_samples_leaf=3, random_state=0)
BOOSTING = ensemble.GradientBoostingRegressor(n_estimators=5, learning_rate=0.5, random_state=0)
SCALED = make_pipeline(StandardScaler(), LogisticRegression())
VOTERS = [("forest", FOREST), ("scaled", SCALED), ("none", "drop")]
BOTH = "composite(trees, pipeline+linear)"
CLASSES = ("binary", "multiclass")
SEARCH = GridSearchCV(CalibratedClassifierCV(FOREST, cv=2), {"ensemble": [True]}, cv=2)

CASES = [
    (CalibratedClassifierCV(FOREST, cv=2), CLASSES, "composite(trees)"),
    (CalibratedClassifierCV(LinearSVC(), cv=2, method="isotonic"), CLASSES, "composite(linear)"),
    (CalibratedClassifierCV(FOREST, cv=2, method="temperature"), CLASSES, "composite(trees)"),
    (CalibratedClassifierCV(SVC(), cv=2, ensemble=False), CLASSES, "composite(kernel)"),
    (FixedThresholdClassifier(FOREST, threshold=0.25), ["binary"], "composite(trees)"),
    (FixedThresholdClassifier(SVC(), threshold=0.2, pos_label=0), ["binary"], "composite(kernel)"),
    (TunedThresholdClassifierCV(SCALED, cv=2), ["binary"], "composite(pipeline+linear)"),
    (
        TransformedTargetRegressor(BOOSTING, func=np.log, inverse_func=np.exp),
        ["positive"],
        "composite(trees)",
    ),
    (
        TransformedTargetRegressor(Ridge(), transformer=StandardScaler()),
        ["regression", "multioutput"],
        "composite(linear)",
    ),
    (ensemble.VotingClassifier(VOTERS, voting="soft", weights=[1, 2, 3]), CLASSES, BOTH),
    (
        ensemble.VotingClassifier([*VOTERS, ("near", KNeighborsClassifier())]),
        CLASSES,
        "composite(trees, pipeline+linear, neighbors)",
    ),
    (
        ensemble.VotingRegressor([("a", BOOSTING), ("b", SVR())], n_jobs=1),
        ["regression"],
        "composite(trees, kernel)",
    ),
    (ensemble.StackingClassifier(VOTERS, cv=2), CLASSES, BOTH),
    (
        ensemble.StackingRegressor([("a", BOOSTING)], cv=2, passthrough=True),
        ["regression"],
        "composite(trees)",
    ),
    (
        ensemble.BaggingClassifier(
            LogisticRegression(), 4, max_features=0.8, bootstrap_features=True, random_state=0
        ),
        CLASSES,
        "composite(linear)",
    ),
    (
        ensemble.BaggingRegressor(SVR(), 3, max_features=3, random_state=0),
        ["regression"],
        "composite(kernel)",
    ),
    (
        ensemble.AdaBoostClassifier(LogisticRegression(), n_estimators=3, random_state=0),
        CLASSES,
        "composite(linear)",
    ),
    (
        ensemble.AdaBoostRegressor(n_estimators=4, random_state=0),
        ["regression"],
        "composite(trees)",
    ),
    (RANSACRegressor(random_state=0), ["regression"], "composite(linear)"),
    (OneVsRestClassifier(FOREST), (*CLASSES, "multilabel"), "composite(trees)"),
    (OneVsRestClassifier(LinearSVC()), (*CLASSES, "multilabel"), "composite(linear)"),
    (OneVsOneClassifier(LinearSVC()), ["multiclass"], "composite(linear)"),
    (MultiOutputRegressor(BOOSTING), ["multioutput"], "composite(trees)"),
    (MultiOutputClassifier(SCALED), ["multilabel"], "composite(pipeline+linear)"),
    (RFE(FOREST, n_features_to_select=4), CLASSES, "composite(trees)"),
    (RFECV(Ridge(), min_features_to_select=4, cv=2), ["regression"], "composite(linear)"),
    (PermutationImportance(SCALED, cv=2), CLASSES, "composite(pipeline+linear)"),
    (
        make_pipeline(StandardScaler(), FixedThresholdClassifier(SEARCH, threshold=0.4)),
        ["binary"],
        "pipeline+composite(composite(trees))",
    ),
    (
        make_pipeline(PermutationImportance(Ridge(), cv=2, threshold=None, max_features=4), SVR()),
        ["regression"],
        "pipeline+kernel",
    ),
    (
        ensemble.VotingClassifier(
            [("forest", FOREST), ("unknown", QuadraticDiscriminantAnalysis())], voting="soft"
        ),
        CLASSES,
        "composite(trees, batched)",
    ),
]
IDS = [f"{type(model).__name__}-{k}" for k, (model, *_) in enumerate(CASES)]


def fit(model, X, y):
    if getattr(model, "method", "") == "temperature" and "temperature" not in model.__doc__:
        pytest.skip("this version of scikit-learn has no temperature scaling")
    return clone(model).fit(X, y)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("model", "tasks", "expected"), CASES, ids=IDS)
@settings(max_examples=3)
@given(data=st.data())
def test_contract(model, tasks, expected, data):
    task = data.draw(st.sampled_from(tasks))
    X, y = make_data(task, n=134, seed=data.draw(st.integers(0, 99)))
    X[:, 3] = X[:, 1] > 0.3
    model = fit(model, X[:110], y[:110])
    options = draw_options(data, 24)
    scoring = ["r2", "neg_mean_absolute_error"]
    if is_classifier(model):
        probable = task != "multilabel" and hasattr(model, "predict_proba")
        scoring = ["accuracy"] + ["neg_log_loss"] * probable
    with config_context(working_memory=data.draw(st.sampled_from([1024, 0.2]))):
        assert_like_brute(
            model,
            X[110:],
            y[110:],
            "auto",
            expect=expected,
            scoring=scoring,
            tolerance=1e-8,
            **options,
        )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("model", "tasks", "expected"), CASES, ids=IDS)
def test_the_default_score_is_that_of_scikit_learn_with_intervals(model, tasks, expected):
    X, y = make_data(tasks[-1], n=150)
    X[:, 2] = np.where(np.arange(150) < 90, X[:, 2], 1)
    model = fit(model, X[:90], y[:90])
    options = {"n_repeats": 2, "random_state": 0}
    result = permutation_importance(model, X[90:], y[90:], **options)
    assert result.algorithm == expected
    assert_same(result, inspection.permutation_importance(model, X[90:], y[90:], **options))
    assert result.standard_error[0] > 0
    assert not result.importances[2].any()


def test_strings_and_labels_through_a_calibrated_pipeline(frame):
    X, y = make_data("multiclass", n=200)
    X = frame(named(X) | {"kind": np.where(X[:, 0] > 0, "up", "down")})
    y = np.array([*"xyz"])[y]
    columns = make_column_transformer((OneHotEncoder(), ["kind"]), ("passthrough", ["c0", "c1"]))
    model = CalibratedClassifierCV(make_pipeline(columns, FOREST), cv=2).fit(X, y)
    scoring = ["accuracy", "neg_log_loss", "roc_auc_ovr"]
    assert_like_brute(model, X, y, "trees", expect="composite(pipeline+trees)", scoring=scoring)


def test_sparse_input_and_frozen_members():
    X, y = make_data("binary")
    X = sparse.csr_array(np.where(X > 0, X, 0))
    calibrated = CalibratedClassifierCV(FrozenEstimator(LinearSVC().fit(X, y))).fit(X, y)
    assert_like_brute(FrozenEstimator(calibrated), X, y, "composite", expect="composite(linear)")


def test_votes_that_land_on_the_threshold_go_to_the_model():
    X, y = make_data("binary", n=400)
    forest = ensemble.RandomForestClassifier(10, random_state=0)
    model = FixedThresholdClassifier(forest, threshold=0.3).fit(X[:100], y[:100])
    assert np.isclose(model.predict_proba(X)[:, 1], 0.3).mean() > 0.02
    assert_like_brute(model, X, y, "auto", expect="composite(trees)", scoring="f1")


@pytest.mark.parametrize("library", ["lightgbm.LGBMClassifier", "xgboost.XGBClassifier"])
@pytest.mark.parametrize("method", ["sigmoid", "isotonic"])
def test_calibrated_boosters_with_a_few_gaps(library, method):
    package, name = library.split(".")
    member = getattr(pytest.importorskip(package), name)(
        n_estimators=9, n_jobs=1, verbosity=-(package == "lightgbm")
    )
    X, y = make_data("binary", n=500)
    X[::110, 0] = np.nan
    model = CalibratedClassifierCV(member, cv=2, method=method).fit(X[:300], y[:300])
    options = {"scoring": ["accuracy", "neg_brier_score"], "tolerance": 1e-5}
    assert_like_brute(model, X[300:], y[300:], "auto", expect="composite(trees)", **options)


def test_a_subclass_or_a_changed_layout_falls_back():
    class Mine(CalibratedClassifierCV):
        def predict_proba(self, X):
            return super().predict_proba(X * [1, -1, 1, 1, 1])

    X, y = make_data("binary")
    assert_like_brute(Mine(FOREST, cv=2).fit(X, y), X, y, "auto", expect="batched")
    model = CalibratedClassifierCV(FOREST, cv=2).fit(X, y)
    part = model.calibrated_classifiers_[0]
    part.predict_proba = part.predict_proba  # a copy would still call the real member
    assert "composite" in assert_like_brute(model, X, y, "auto", expect="batched").notes[0]


def test_a_member_that_is_misread_in_one_row_is_noticed():
    X, y = make_data(n=500)
    model = ensemble.VotingRegressor([("a", BOOSTING), ("b", Ridge())]).fit(X, y)
    marked = np.sort(X[:, 0])[251]
    usual = model.estimators_[1].predict
    model.estimators_[1].predict = lambda X: usual(X) + 9 * (X[:, 0] == marked)
    result = assert_like_brute(model, X, y, "auto", expect="batched")
    assert "differ from the model's own" in result.notes[0]


@pytest.mark.parametrize("scoring", ["neg_log_loss", "roc_auc"])
@pytest.mark.parametrize("members", [VOTERS, VOTERS[:1]])
def test_workers_change_no_bit(members, scoring, monkeypatch):
    monkeypatch.setattr("permimp._algorithms.composite._GRAIN", 2**12)
    X, y = make_data("binary", n=1100)
    model = ensemble.StackingClassifier(members, cv=2).fit(X[:200], y[:200])
    one, two = (
        permutation_importance(model, X, y, scoring=scoring, n_jobs=n, random_state=0)
        for n in (1, 2)
    )
    assert two.algorithm.startswith("composite(trees")
    assert_array_equal(one.importances, two.importances)


def test_the_memory_bound():
    X, y = make_data("binary", n=4000, p=20)
    model = ensemble.VotingClassifier(VOTERS, voting="soft").fit(X[:300], y[:300])
    options = {"scoring": "neg_log_loss", "n_repeats": 10, "random_state": 0}
    expected = permutation_importance(model, X, y, **options)
    with config_context(working_memory=4):
        tracemalloc.start()
        result = permutation_importance(model, X, y, **options)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert result.algorithm == BOTH
    assert peak < 3 * X.nbytes + 4 * 2**20  # the third copy is the scaled X
    assert_same(result, expected)


@pytest.mark.parametrize("name", ["group_only", "multipass", "shapley", "partial_dependence"])
def test_the_other_methods(name):
    X, y = make_data("binary", n=60)
    model = CalibratedClassifierCV(FOREST, cv=2).fit(X, y)
    method = getattr(permimp, f"{name}_importance")
    options = {} if name == "partial_dependence" else {"scoring": "neg_log_loss", "random_state": 0}
    result = method(model, X, y, **options)

    def hidden(X):
        return model.predict_proba(X)

    assert result.algorithm == "composite(trees)"
    assert_same(result, method(hidden, X, y, **options))
