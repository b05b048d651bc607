"""The rows that a model was fitted on get no errors, and no other rows are taken for them."""

import numpy as np
import pytest
from helpers import assert_same, make_data, named
from hypothesis import given
from hypothesis import strategies as st
from sklearn import ensemble
from sklearn.base import clone, is_classifier
from sklearn.compose import make_column_transformer
from sklearn.feature_selection import RFE
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, SVR
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from permimp import PermutationImportance, permutation_importance, segment_importance
from permimp._data import Dataset
from permimp._models.training_rows import was_fitted_on

X, y = make_data(n=1000)
NOISE = np.random.RandomState(1).randn(2, 1000)
TRAIN, NEW = np.arange(500), np.arange(500, 1000)
MIXED = np.random.RandomState(0).permutation(500)
FOREST = ensemble.RandomForestRegressor(3, random_state=0).fit(X[TRAIN], y[TRAIN])


def shows(model, X, y):
    return was_fitted_on(model, Dataset.check(X, y))


def assert_tells_apart(model, classifies):
    target, other = y + NOISE > 0 if classifies else y + NOISE
    model.fit(X[TRAIN], target[TRAIN])
    assert shows(model, X[TRAIN], target[TRAIN])
    assert shows(model, X[MIXED], target[MIXED])
    assert not shows(model, X[NEW], target[NEW])
    assert not shows(model, X[TRAIN], other[TRAIN])
    return target


@pytest.mark.parametrize(
    "model",
    [
        DecisionTreeRegressor(max_depth=4),
        DecisionTreeClassifier(),
        ensemble.RandomForestRegressor(3, random_state=0),
        ensemble.ExtraTreesClassifier(3, class_weight="balanced", random_state=0),
        ensemble.BaggingRegressor(n_estimators=3, max_features=0.8, random_state=0),
        ensemble.GradientBoostingRegressor(n_estimators=3, max_depth=4),
        ensemble.HistGradientBoostingRegressor(max_iter=3),
        ensemble.VotingRegressor([("line", Ridge()), ("curve", SVR())]),
        KNeighborsRegressor(),
        KNeighborsClassifier(),
        make_pipeline(StandardScaler(), SVC()),
        make_pipeline(StandardScaler(), Ridge()),
        RFE(DecisionTreeRegressor(), n_features_to_select=4),
    ],
    ids=lambda model: type(model).__name__,
)
def test_scikit_learn(model):
    assert_tells_apart(clone(model), is_classifier(model))


@pytest.mark.parametrize(
    ("library", "name", "options"),
    [
        ("lightgbm", "LGBMRegressor", {"verbose": -1}),
        ("lightgbm", "LGBMClassifier", {"verbose": -1, "min_child_samples": 10}),
        ("xgboost", "XGBRegressor", {}),
        ("xgboost", "XGBClassifier", {}),
        ("catboost", "CatBoostRegressor", {"verbose": 0, "allow_writing_files": False}),
    ],
)
def test_boosters(library, name, options):
    model = getattr(pytest.importorskip(library), name)(n_estimators=8, **options)
    target = assert_tells_apart(model, "Classifier" in name)
    if library != "catboost":
        booster = model.booster_ if library == "lightgbm" else model.get_booster()
        assert shows(booster, X[TRAIN], target[TRAIN])


def test_a_scaler_of_some_columns_of_a_frame(frame):
    data = frame(named(X[TRAIN]))
    model = make_pipeline(make_column_transformer((StandardScaler(), ["c0", "c1"])), Ridge())
    assert shows(FrozenEstimator(model.fit(data, y[TRAIN])), data, y[TRAIN])
    assert not shows(model, frame(named(X[NEW])), y[NEW])


def test_rows_of_which_most_were_fitted_on():
    neighbors = KNeighborsRegressor().fit(X[TRAIN], y[TRAIN])
    for model in (FOREST, neighbors):
        assert shows(model, X[:650], y[:650])
        assert not shows(model, X[450:], y[450:])
    assert shows(neighbors, X[:40], y[:40])


@given(
    seed=st.integers(0, 9999),
    kind=st.sampled_from(["bits", "design", "classes", "standardised"]),
    n_rows=st.sampled_from([50, 200]),
)
def test_new_rows_that_look_like_the_old(seed, kind, n_rows):
    rng = np.random.RandomState(seed)
    labels = np.arange(2 * n_rows) % 10
    X = {
        "bits": rng.randint(2, size=(2 * n_rows, 8)),
        "design": np.tile(rng.randn(25, 2), (2 * n_rows // 25, 1)),
        "classes": labels[:, None] + rng.rand(2 * n_rows, 2) / 2,
        "standardised": np.vstack(
            [StandardScaler().fit_transform(x) for x in rng.randn(2, n_rows, 2)]
        ),
    }[kind]
    y = X[:, 0] + rng.randn(len(X))
    old, new = np.split(np.arange(len(X)), 2)
    models = [DecisionTreeRegressor(), SVR(), KNeighborsRegressor()]
    models.append(make_pipeline(StandardScaler(), DecisionTreeRegressor(max_depth=1)))
    if kind == "classes":
        y, models = labels, [DecisionTreeClassifier(), SVC()]
        old, new = train_test_split(range(len(X)), test_size=0.5, stratify=y, random_state=seed)
    assert not any(shows(model.fit(X[old], y[old]), X[new], y[new]) for model in models)


@pytest.mark.parametrize("options", [{}, {"max_samples": 50}, {"tol": 0.5}])
def test_errors_are_withheld_unless_forced(options):
    result, forced = (
        permutation_importance(FOREST, X[TRAIN], y[TRAIN], intervals=i, random_state=0, **options)
        for i in ("auto", True)
    )
    assert_same(result, forced)
    assert forced.p_values()[0] < 0.01
    assert result.standard_error is None
    assert "fitted on these rows" in repr(result)
    assert result.difference("x0", "x1").importances_mean[0] > 0
    for ask in (result.p_values, result.confidence_interval):
        with pytest.raises(ValueError, match="fitted on these rows.*intervals=True"):
            ask()


def test_the_other_ways_in():
    rows = X[TRAIN], y[TRAIN]
    segments = segment_importance(FOREST, *rows, TRAIN % 2)
    selector = PermutationImportance(FOREST, cv="prefit").fit(*rows)
    assert all(result.standard_error is None for result in [*segments.values(), selector.result_])
    assert not permutation_importance(FOREST, X[NEW], y[NEW]).notes
    search = GridSearchCV(DecisionTreeRegressor(), {"max_depth": [5]}, cv=2).fit(*rows)
    assert "search_importance" in permutation_importance(search, *rows).notes[-1]
