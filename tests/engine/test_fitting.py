"""Weights, labels and parameters reach the step that needs them, and given folds are checked."""

import numpy as np
import pytest
from helpers import Recorder, assert_same, make_data
from numpy.testing import assert_array_equal
from sklearn import config_context
from sklearn.base import clone
from sklearn.ensemble import RandomForestRegressor, StackingClassifier, VotingClassifier
from sklearn.feature_selection import RFE, RFECV
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import make_scorer, r2_score
from sklearn.model_selection import (
    FixedThresholdClassifier,
    GridSearchCV,
    GroupKFold,
    ShuffleSplit,
    TimeSeriesSplit,
    TunedThresholdClassifierCV,
    cross_validate,
)
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler

import permimp

X, y = make_data()
WEIGHTS = np.linspace(0, 2, len(y)) ** 3
SHOPS = np.arange(len(y)) % 8


@pytest.mark.parametrize("requested", [False, True])
@pytest.mark.parametrize(
    ("method", "last"),
    [
        (permimp.drop_column_importance, Ridge),
        (permimp.null_importance, Ridge),
        (permimp.corrected_impurity_importance, lambda: RandomForestRegressor(3)),
    ],
)
def test_weights_reach_a_pipeline_with_routing_on(method, last, requested):
    # From scikit-learn 1.10, a StandardScaler asks for weights unless it is told not to.
    model = make_pipeline(StandardScaler() if requested else MinMaxScaler(), last())
    options = {"random_state": 0}
    options |= {"n_permutations": 2} if method is permimp.null_importance else {}
    expected = method(model, X, y, sample_weight=WEIGHTS, **options)
    assert not np.allclose(expected.importances, method(model, X, y, **options).importances)
    with config_context(enable_metadata_routing=True):
        if requested:
            model[0].set_fit_request(sample_weight=False)
            model[1].set_fit_request(sample_weight=True)
        assert_same(method(model, X, y, sample_weight=WEIGHTS, **options), expected)


@pytest.mark.parametrize("routing", [False, True])
def test_groups_reach_a_search_at_the_end_of_a_pipeline(routing):
    search = GridSearchCV(Ridge(), {"alpha": [1, 900]}, cv=GroupKFold(2))
    model = make_pipeline(StandardScaler(), search)
    with config_context(enable_metadata_routing=routing):
        selector = permimp.PermutationImportance(model, cv=GroupKFold(2)).fit(X, y, groups=SHOPS)
        dropped = permimp.drop_column_importance(model, X, y, cv=GroupKFold(2), groups=SHOPS)
    assert selector.feature_importances_.argmax() == dropped.importances_mean.argmax() == 0


def test_a_scorer_that_asks_for_weights_by_itself():
    """From scikit-learn 1.10 on, a scorer may do so without being told."""
    options = {"cv": 2, "sample_weight": WEIGHTS, "feature_groups": [0]}
    with config_context(enable_metadata_routing=True):
        scorer = make_scorer(r2_score).set_score_request(sample_weight=True)
        search = GridSearchCV(Ridge(), {}, cv=2, scoring=scorer)
        result = permimp.drop_column_importance(search, X, y, **options)
    assert_same(result, permimp.drop_column_importance(Ridge(), X, y, **options))


@pytest.mark.parametrize("in_pipeline", [False, True])
def test_a_request_for_no_weights_holds(in_pipeline):
    options = {"n_permutations": 2, "random_state": 0}
    unweighted = permimp.null_importance(Ridge(), X, y, **options)
    with config_context(enable_metadata_routing=True):
        model = Ridge().set_fit_request(sample_weight=False)
        model = make_pipeline("passthrough", model) if in_pipeline else model
        result = permimp.null_importance(model, X, y, sample_weight=WEIGHTS, **options)
    assert_same(result, unweighted)
    assert_array_equal(result.null_importances, unweighted.null_importances)


LOGISTIC = LogisticRegression()
MEMBERS = [("plain", LOGISTIC), ("scaled", make_pipeline(StandardScaler(), LOGISTIC))]


def can_be_weighted(model):
    try:
        clone(model).fit(X, y > 0, sample_weight=WEIGHTS + 1)
    except (TypeError, ValueError):
        return False
    return True


@pytest.mark.parametrize(
    "model",
    [
        OneVsRestClassifier(LOGISTIC),
        FixedThresholdClassifier(LOGISTIC),
        TunedThresholdClassifierCV(LOGISTIC, cv=2, thresholds=5),
        RFECV(LOGISTIC, step=4, cv=2),
        RFE(LOGISTIC, step=4),
        VotingClassifier(MEMBERS),
        VotingClassifier(MEMBERS[:1]),
        StackingClassifier(MEMBERS, cv=2),
        GridSearchCV(VotingClassifier(MEMBERS), {}, cv=2),
    ],
    ids=lambda model: type(model).__name__,
)
def test_a_warning_comes_exactly_if_fit_refuses_weights(model, recwarn):
    selector = permimp.PermutationImportance(model, cv=2, n_repeats=1, refit=False, random_state=0)
    assert selector.fit(X, y > 0, WEIGHTS + 1).feature_importances_.argmax() == 0
    warned = any("only the scores are weighted" in str(caught.message) for caught in recwarn)
    assert warned != can_be_weighted(model)


@pytest.mark.parametrize("routing", [False, True])
def test_drop_column_cuts_fit_parameters_to_the_rows(routing):
    Recorder.fits.clear()
    with config_context(enable_metadata_routing=routing):
        last = Recorder().set_fit_request(extra=True) if routing else Recorder()
        params = {"extra" if routing else "recorder__extra": X[:, 2]}
        options = {"cv": 2, "params": params, "feature_groups": [0]}
        permimp.drop_column_importance(make_pipeline("passthrough", last), X, y, **options)
    assert [len(fit["extra"]) for fit in Recorder.fits] == [60] * 4
    for fit in Recorder.fits:
        assert_array_equal(fit["extra"], fit["X"][:, 2])
    with pytest.raises(TypeError, match="params must be"):
        permimp.drop_column_importance(Ridge(), X, y, params=[1])


def given_folds(model, X, y, cv):
    return cross_validate(model, X, y, cv=cv, return_estimator=True, return_indices=True)


@pytest.mark.parametrize(
    "cv", [3, TimeSeriesSplit(2), ShuffleSplit(2, train_size=0.3, test_size=0.2, random_state=0)]
)
def test_given_folds_must_be_those_of_this_table(cv):
    folds = given_folds(Ridge(), X, y, cv)
    assert permimp.permutation_importance(folds, X, y).importances_mean.argmax() == 0
    for rows in (np.arange(240) % 120, np.arange(60)):
        with pytest.raises(ValueError, match=f"X has {len(rows)} rows. Pass the X and y"):
            permimp.permutation_importance(folds, X[rows], y[rows])


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.FitFailedWarning")
@pytest.mark.parametrize("model", [Ridge(), make_pipeline(StandardScaler(), Ridge())])
def test_a_given_fold_whose_fit_failed_is_named(model):
    target = np.append(y[:-1], np.nan)
    folds = given_folds(
        model, X, target, [(np.arange(50), np.arange(50, 100)), (np.arange(50, 120), np.arange(50))]
    )
    with pytest.raises(ValueError, match="fold 1 failed.*error_score"):
        permimp.permutation_importance(folds, X, y)
