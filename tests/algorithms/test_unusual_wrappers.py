"""Wrappers whose own code, or whose subclass, does more than pass on what a member gives."""

import tracemalloc

import numpy as np
import pytest
from helpers import assert_same, make_data, named
from sklearn import config_context, inspection
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.datasets import load_wine
from sklearn.ensemble import (
    AdaBoostClassifier,
    RandomForestRegressor,
    StackingRegressor,
    VotingRegressor,
)
from sklearn.feature_selection import RFE
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

import permimp
from permimp import permutation_importance


def assert_like_scikit_learn(model, X, y, expected, **options):
    options = {"n_repeats": 3, "random_state": 0} | options
    result = permutation_importance(model, X, y, **options)
    assert result.algorithm == expected, result.notes
    assert_same(result, inspection.permutation_importance(model, X, y, **options))
    if "scoring" not in options:
        assert result.baseline == pytest.approx(model.score(X, y))
    return result


def test_an_imbalanced_learn_pipeline_as_a_first_step():
    imbalanced = pytest.importorskip("imblearn.pipeline")
    X, y = load_wine(return_X_y=True)
    first = imbalanced.make_pipeline(StandardScaler(), "passthrough")
    model = make_pipeline(first, LogisticRegression()).fit(X, y)
    assert assert_like_scikit_learn(model, X, y, "pipeline+linear").baseline == 1


def test_scikit_learn_does_not_skip_a_step_that_can_also_resample():
    class Halves(TransformerMixin, BaseEstimator):
        def fit(self, X, y=None):
            return self

        def transform(self, X):
            return X / 2

        def fit_resample(self, X, y):
            return X, y

    X, y = make_data()
    model = make_pipeline(Halves(), Ridge()).fit(X, y)
    assert_like_scikit_learn(model, X, y, "pipeline+linear", n_repeats=120)


def test_the_raw_score_after_a_nested_imbalanced_learn_pipeline():
    imbalanced = pytest.importorskip("imblearn.pipeline")
    booster = pytest.importorskip("lightgbm").LGBMClassifier(n_estimators=5, verbose=-1, n_jobs=1)
    X, y = make_data("binary")
    X = 10 * X + 50
    model = make_pipeline(imbalanced.make_pipeline(StandardScaler(), "passthrough"), booster)
    found = permimp.shapley_values(model.fit(X, y), X[:5], X[5:20])
    raw = model.predict(X[:5], raw_score=True)
    np.testing.assert_allclose(found.base_values + found.values.sum(axis=1), raw)


def test_columns_are_checked_against_the_first_step_that_takes_part():
    X, y = make_data()
    data = pytest.importorskip("pandas").DataFrame(named(X))
    by_name = make_column_transformer((StandardScaler(), ["c0", "c1"]))
    model = make_pipeline("passthrough", by_name, Ridge()).fit(data, y)
    assert_like_scikit_learn(model, data[["c1", "c0"]], y, "pipeline+linear")
    with pytest.raises(ValueError, match="The columns changed"):
        permutation_importance(make_pipeline("passthrough", Ridge()).fit(X, y), X[:, :3], y)


def test_a_wrapper_whose_own_code_mixes_rows():
    X, y = make_data()
    model = TransformedTargetRegressor(
        Ridge(),
        func=lambda y: np.diff(y, axis=0, prepend=0),
        inverse_func=lambda y: np.cumsum(y, axis=0),
        check_inverse=False,
    )
    y = np.cumsum(y)
    result = assert_like_scikit_learn(model.fit(X, y), X, y, "brute")
    assert "the wrapper's own code mixes rows" in " ".join(result.notes)


@pytest.mark.parametrize("jump", [np.round, np.floor])
def test_a_wrapper_whose_own_code_jumps(jump):
    X, y = make_data(n=400)
    y = y.round()
    forest = RandomForestRegressor(10, random_state=0)
    model = TransformedTargetRegressor(forest, func=np.abs, inverse_func=jump, check_inverse=False)
    model.fit(X[:100], y[:100])
    assert (model.regressor_.predict(X) % 0.5 == 0).mean() > 0.1
    assert_like_scikit_learn(model, X, np.abs(y), "composite(trees)")


def test_a_stack_whose_final_estimator_jumps():
    class Floors(Ridge):
        def predict(self, X):
            return np.floor(X[:, 0])

    X, y = make_data(n=400)
    forest = RandomForestRegressor(10, random_state=0)
    model = StackingRegressor([("a", forest)], Floors(), cv=2).fit(X[:100], y[:100].round())
    assert_like_scikit_learn(model, X, y, "composite(trees)")


def test_rfe_on_a_frame_with_an_integer_category():
    booster = pytest.importorskip("lightgbm").LGBMRegressor(n_estimators=30, verbose=-1, n_jobs=1)
    X, _ = make_data(n=400)
    levels = np.random.RandomState(0).randint(4, size=400)
    data = pytest.importorskip("pandas").DataFrame(named(X) | {"level": 10 * levels + 5})
    data = data.astype({"level": "category"})
    y = X[:, 0] + 3 * (levels % 2)
    model = RFE(booster, n_features_to_select=3).fit(data, y)
    assert assert_like_scikit_learn(model, data, y, "composite(trees)").baseline > 0.95


class OwnFit(Pipeline):
    def fit(self, X, y, sample_weight=None):
        return super().fit(X, y, last__sample_weight=sample_weight)


class OwnScore(Pipeline):
    def score(self, X, y, sample_weight=None):
        return -np.abs(self.predict(X) - y).mean()


class OwnPredict(Pipeline):
    def predict(self, X):
        return super().predict(X).clip(0)


class LogsItsFit(TransformedTargetRegressor):
    def fit(self, X, y):
        self.n_rows_ = len(X)
        return super().fit(X, y)


@pytest.mark.parametrize(
    ("subclass", "expected"),
    [
        (OwnFit, "pipeline+linear"),
        (OwnScore, "brute"),
        (OwnPredict, "batched"),
        (LogsItsFit, "composite(linear)"),
    ],
)
def test_subclasses(subclass, expected):
    X, y = make_data()
    steps = [("first", StandardScaler()), ("last", Ridge(9))]
    model = subclass(Ridge(9) if subclass is LogsItsFit else steps).fit(X, y)
    assert_like_scikit_learn(
        model, X, y, expected, scoring="r2" if subclass is OwnPredict else None
    )


def test_the_members_predict_all_rows_only_for_the_final_checks(monkeypatch):
    X, y = make_data(n=2000)
    model = VotingRegressor([("a", Ridge())]).fit(X, y)
    sizes = []
    predict = Ridge.predict
    monkeypatch.setattr(Ridge, "predict", lambda m, X: sizes.append(len(X)) or predict(m, X))
    assert permutation_importance(model, X, y).algorithm == "composite(linear)"
    assert sizes.count(2000) == 2


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("n_repeats", [2, "exact"])
@pytest.mark.parametrize("stress", ["columns", "classes"])
def test_the_memory_bound(stress, n_repeats):
    if stress == "columns":
        X, y = make_data(n=100, p=400)
        model = StackingRegressor([("a", Ridge())], Ridge(), cv=2, passthrough=True)
    else:
        X, y = make_data(n=120, p=40)
        y = y.argsort().argsort() // 2
        model = AdaBoostClassifier(RidgeClassifier(alpha=1e-6), n_estimators=2)
    model.fit(X, y)
    groups = list(range(2 if n_repeats == "exact" else 40))
    options = {"n_repeats": n_repeats, "feature_groups": groups, "random_state": 0}
    expected = permutation_importance(model, X, y, **options)
    with config_context(working_memory=8):
        tracemalloc.start()
        result = permutation_importance(model, X, y, **options)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert result.algorithm == "composite(linear)"
    assert peak < 2 * X.nbytes + 8 * 2**20
    assert_same(result, expected)
