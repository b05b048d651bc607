"""The default metric and the default cut."""

import pickle

import numpy as np
import pytest
from helpers import assert_same, make_data
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_breast_cancer
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from permimp import (
    AllRelevantSelector,
    ImportanceResult,
    PermutationImportance,
    RecursiveSelector,
    drop_column_importance,
    permutation_importance,
)
from permimp._results.noise import above_noise
from permimp._results.records import Errors

X, y = make_data()
TWO = np.where(y > np.median(y), "yes", "no")
THREE = np.digitize(y, np.quantile(y, [0.3, 0.6])) * 5
BALANCED = make_pipeline(StandardScaler(), LogisticRegression(class_weight="balanced"))


@pytest.mark.parametrize(
    ("model", "target", "expected"),
    [
        (LogisticRegression(), TWO, "neg_log_loss"),
        (LogisticRegression(), THREE, "neg_log_loss"),
        (BALANCED, TWO, "roc_auc"),
        (BALANCED, THREE, "roc_auc_ovr"),
        (RidgeClassifier(), TWO, "roc_auc"),
        (RidgeClassifier(), THREE, "balanced_accuracy"),
        (KNeighborsClassifier(), X[:, :2] > 0, "accuracy"),
        (GridSearchCV(LogisticRegression(), {}, cv=2, scoring="f1_macro"), TWO, "f1_macro"),
        (Ridge(), X[:, :2] + y[:, None], "r2"),
    ],
)
def test_the_default_metric(model, target, expected):
    options = {"n_repeats": 1, "random_state": 0}
    selector = PermutationImportance(model, cv=2, **options).fit(X, target)
    assert selector.result_.scoring == expected
    auto, named = (
        permutation_importance(selector.estimator_, X, target, scoring=scoring, **options)
        for scoring in ("auto", expected)
    )
    assert_same(auto, named)


def test_drop_column_takes_auto():
    result = drop_column_importance(BALANCED, X, TWO, scoring="auto", cv=2, feature_groups=[0])
    assert result.scoring == "roc_auc"


@pytest.mark.parametrize("target", [TWO, THREE])
def test_a_forest_pays_a_bounded_loss_for_a_probability_of_zero(target):
    forest = RandomForestClassifier(3, random_state=0).fit(X[:60], target[:60])
    options = {"scoring": "auto", "random_state": 0}
    result = permutation_importance(forest, X[60:], target[60:], algorithm="trees", **options)
    given = forest.predict_proba(X[60:])[target[60:, None] == forest.classes_]
    assert given.min() == 0
    assert_allclose(result.baseline, np.log(given.clip(0.001)).mean())
    assert_same(
        result, permutation_importance(forest, X[60:], target[60:], algorithm="brute", **options)
    )


def rare_class(n_rows):
    rng = np.random.RandomState(0)
    X = rng.randn(n_rows, 10)
    return X, 1.5 * (X[:, 0] + X[:, 1]) + rng.logistic(size=n_rows) > 4.5


def test_a_rare_class_hides_no_column():
    selector = PermutationImportance(RandomForestClassifier(10), refit=False, random_state=0)
    support = selector.fit(*rare_class(1000)).support_
    assert support[:2].all()
    assert support.sum() <= 4


def test_a_model_that_rebalances_its_classes():
    lightgbm = pytest.importorskip("lightgbm")
    options = {"n_estimators": 15, "num_leaves": 8, "n_jobs": 1, "verbose": -1}
    model = lightgbm.LGBMClassifier(class_weight="balanced", **options)
    selector = RecursiveSelector(model, cv=3, step=0.5, n_repeats=2, random_state=0)
    assert selector.fit(*rare_class(1000)).support_[:2].all()
    assert selector.support_.sum() <= 3


def test_a_resampler_gets_roc_auc():
    pipeline = pytest.importorskip("imblearn.pipeline")
    sampler = pytest.importorskip("imblearn.under_sampling").RandomUnderSampler()
    model = pipeline.make_pipeline(sampler, LogisticRegression())
    assert PermutationImportance(model, cv=2).fit(X, TWO).result_.scoring == "roc_auc"


def result_of(means, errors=None):
    errors = None if errors is None else np.array(errors, dtype=float)
    return ImportanceResult(
        [str(mean) for mean in means],
        {},
        np.array(means, dtype=float)[:, None],
        baseline=0,
        scoring="r2",
        algorithm="brute",
        standard_error=errors,
        _errors=Errors(standard_error=errors, dof=np.full(len(means), 99.0)),
    )


@pytest.mark.parametrize(
    ("means", "errors", "kept"),
    [
        ([5, 3, 0, -2], None, [0]),
        ([np.inf, np.nan, -np.inf, 1], None, [0, 3]),
        ([1, 5, 3, -2, 0], [0.1, 5, 2, 2, 2], [0, 1]),
        ([5, -1, -2, -50, 0], [4, 1, 1, 50, 1], [0]),  # one erratic value sets no floor
        ([9, 1, 0.5], [1, 1, 1], [0]),  # no value is negative
    ],
)
def test_what_stands_out_from_noise(means, errors, kept):
    assert np.flatnonzero(above_noise(result_of(means, errors))).tolist() == kept


def test_breast_cancer_with_noise():
    X, y = load_breast_cancer(return_X_y=True)
    X = np.hstack([X, np.random.RandomState(0).randn(len(X), 60)])
    selector = PermutationImportance(RandomForestClassifier(30), refit=False, random_state=0)
    support = selector.fit(X, y).support_
    assert support[:30].sum() >= 12
    assert support[30:].sum() <= 5


def near_copies():
    """A strong column, 40 near copies of a weaker signal, and two blocks of 5 noise columns."""
    rng = np.random.RandomState(0)
    sources = rng.randn(400, 4)
    X = np.repeat(sources, [1, 40, 5, 5], axis=1) + 0.05 * rng.randn(400, 51)
    return X, 3 * sources[:, 0] + 0.6 * sources[:, 1] + rng.randn(400)


def test_near_copies_are_not_all_lost():
    forest = RandomForestRegressor(10, min_samples_leaf=3, max_features=0.5)
    selector = PermutationImportance(forest, cv=3, refit=False, random_state=0).fit(*near_copies())
    assert len(selector.result_.names) == 51
    assert selector.support_[0]
    assert selector.support_[1:41].any()


@pytest.mark.parametrize("intervals", ["auto", False])
def test_a_cluster_that_matters_keeps_its_best_column(intervals):
    """The median of the copies does not move when one of them is shuffled."""
    X, y = near_copies()
    X[:, 1:41] = X[:, [1]]

    def model(X):
        return 3 * X[:, 0] + 0.6 * np.median(X[:, 1:41], axis=1)

    options = {"cv": "prefit", "scoring": "r2", "n_repeats": 2, "intervals": intervals}
    selector = PermutationImportance(model, random_state=0, **options).fit(X, y)
    assert not selector.result_.importances[1:].any()
    assert selector.get_support(indices=True).tolist() == [0, 1]
    assert selector.set_params(threshold=0.0).support_.sum() == 1


def test_a_pickle_keeps_the_selection():
    selector = PermutationImportance(Ridge(), random_state=0).fit(*near_copies())
    assert_array_equal(pickle.loads(pickle.dumps(selector)).support_, selector.support_)


@pytest.mark.parametrize(("share", "count"), [(0.4, 2), (0.01, 1), (1.0, 5)])
def test_a_share_of_the_groups(share, count):
    top = PermutationImportance(Ridge(), cv=2, threshold=None, max_features=share)
    recursive = RecursiveSelector(Ridge(), cv=2, n_features_to_select=share)
    assert top.fit(X, y).support_.sum() == recursive.fit(X, y).support_.sum() == count


@pytest.mark.parametrize("make", [AllRelevantSelector, RecursiveSelector])
@pytest.mark.parametrize("limit", [{"max_samples": 100}, {"tol": 0.5}])
def test_the_refitting_selectors_can_measure_fewer_rows(make, limit):
    X, y = make_data(n=4000)
    n_predicted = []

    class Counted(Ridge):
        def predict(self, X):
            n_predicted[-1] += len(X)
            return super().predict(X)

    for options in ({}, limit):
        n_predicted.append(0)
        selector = make(Counted(), cv=2, refit=False, random_state=0, **options).fit(X, y)
        assert selector.support_[0]
    assert n_predicted[1] < 0.8 * n_predicted[0]
