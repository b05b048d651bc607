"""The study of a finished search."""

import pickle
from types import SimpleNamespace

import numpy as np
import pytest
from joblib import parallel_config
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import config_context
from sklearn.compose import ColumnTransformer
from sklearn.dummy import DummyRegressor
from sklearn.exceptions import NotFittedError
from sklearn.experimental import enable_halving_search_cv  # noqa: F401
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    HalvingGridSearchCV,
    KFold,
    ShuffleSplit,
    TimeSeriesSplit,
    cross_validate,
)
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import ExtraTreeRegressor

from permimp import permutation_importance, search_importance

rng = np.random.RandomState(0)
N = 300
X = rng.randn(N, 4)
X[:, 1] = X[:, 0] + 0.01 * rng.randn(N)  # a near copy
y = X[:, 0] + X[:, 2] + 0.3 * rng.randn(N)
ALPHAS = {"alpha": [1e4, 1.0, 2.0]}
MSE = "neg_mean_squared_error"


def searched(model=None, grid=ALPHAS, target=y, fit=None, **options):
    search = GridSearchCV(model or Ridge(), grid, **{"cv": 3} | options)
    return search.fit(X, target, **fit or {})


SEARCH = searched()


def baselines(study):
    return [result.baseline for result in study.values()]


def top_scores(search, count, metric="score"):
    return np.sort(search.cv_results_[f"mean_test_{metric}"])[::-1][:count]


def test_each_candidate_gets_what_cross_validate_would_give():
    study = search_importance(SEARCH, X, y, n_repeats="exact")
    assert sorted(study) == ["alpha=1.0", "alpha=2.0"]
    assert next(iter(study)) == f"alpha={SEARCH.best_params_['alpha']}"
    assert_allclose(baselines(study), top_scores(SEARCH, 2))
    fits = cross_validate(Ridge(2.0), X, y, cv=3, return_estimator=True, return_indices=True)
    expected = permutation_importance(fits, X, y, n_repeats="exact")
    assert_allclose(study["alpha=2.0"].importances, expected.importances)
    assert study["alpha=2.0"].notes == []


def test_two_candidates_that_each_see_one_copy():
    def seeing(*columns):
        return ColumnTransformer([("kept", "passthrough", list(columns))])

    model = Pipeline([("columns", "passthrough"), ("model", Ridge())])
    search = searched(model, {"columns": [seeing(0, 2), seeing(1, 2)]}, scoring=MSE)
    study = search_importance(search, X, y, random_state=0)
    rows = {row["feature"]: row for row in pickle.loads(pickle.dumps(study)).to_dict()["summary"]}
    for copy in rows["x0"], rows["x1"]:
        assert_allclose([copy["lowest"], copy["highest"]], [0, 2], rtol=0.15)
        assert copy["relied_on_by"] == 0.5
    assert (rows["x2"]["relied_on_by"], rows["x3"]["relied_on_by"]) == (1, 0)
    assert not hasattr(search.cv_results_["params"][0]["columns"], "transformers_")

    # Both use x2 alike, which paired errors can tell.
    difference = study.difference(*study)
    assert difference.standard_error[2] < next(iter(study.values())).standard_error[2] / 5
    assert np.abs(difference.confidence_interval()[:2]).min() > 1


def test_numbers_depend_neither_on_the_other_candidates_nor_on_workers():
    alone = search_importance(SEARCH, X, y, candidates=[0], random_state=0)
    with parallel_config(backend="threading"):
        every = search_importance(SEARCH, X, y, candidates=9, random_state=0, n_jobs=2)
    assert list(every)[2:] == list(alone) == ["alpha=10000.0"]
    assert_array_equal(every["alpha=10000.0"].importances, alone["alpha=10000.0"].importances)


def test_feature_groups_leave_the_other_columns_in_the_model():
    study = search_importance(SEARCH, X, y, candidates=1, feature_groups=[[0, 1]])
    assert_allclose(baselines(study), SEARCH.best_score_)


def test_auto_takes_at_most_ten():
    table = {"params": [{"alpha": k} for k in range(12)], "mean_test_score": np.ones(12)}
    foreign = SimpleNamespace(estimator=Ridge(), cv_results_=table, cv=2)
    assert len(search_importance(foreign, X, y, n_repeats=1)) == 10


def test_whole_steps_and_their_names():
    model = Pipeline([("scale", StandardScaler()), ("model", Ridge())])
    grid = [
        {"model": [DummyRegressor()]},
        {"scale": [None], "model__alpha": [0.123456, 0.123457]},
        {"model__alpha": [500, 500]},
    ]
    search = searched(model, grid, refit=False)
    study = search_importance(search, X, y, candidates=5, n_repeats=1)
    assert set(study) == {
        "alpha=0.123456, scale=None",
        "alpha=0.123457, scale=None",
        "alpha=500 (candidate 3)",
        "alpha=500 (candidate 4)",
        "model=DummyRegressor",
    }
    assert_allclose(baselines(study), top_scores(search, 5))


def two_metrics(model, X, y):
    return {"r2": model.score(X, y), "bias": -abs(np.mean(model.predict(X) - y))}


@pytest.mark.parametrize(
    ("scoring", "refit", "asked", "metric"),
    [
        (["r2", MSE], MSE, "auto", MSE),
        ({"fit": "r2", "loss": MSE}, False, None, "fit"),
        (["r2", MSE], False, MSE, MSE),
        (two_metrics, "bias", None, "bias"),
    ],
)
def test_a_search_with_several_metrics(scoring, refit, asked, metric):
    search = searched(scoring=scoring, refit=refit)
    (result,) = search_importance(search, X, y, candidates=1, scoring=asked).values()
    assert result.scoring == metric
    assert_allclose(result.baseline, top_scores(search, 1, metric))


def test_other_metrics_and_stratified_folds():
    search = searched(LogisticRegression(), {"fit_intercept": [True, False]}, y > 1)
    studies = search_importance(search, X, y > 1, scoring=["accuracy", "neg_log_loss"])
    assert list(studies["neg_log_loss"]) == ["fit_intercept=True"]
    assert_allclose(baselines(studies["accuracy"]), search.best_score_)


def test_the_choice_of_a_callable_refit_comes_first():
    study = search_importance(searched(refit=lambda results: 0), X, y, candidates=2)
    assert next(iter(study)) == "alpha=10000.0"


@pytest.mark.parametrize(
    "cv",
    [
        GroupKFold(3),
        TimeSeriesSplit(2),
        ShuffleSplit(2, random_state=1),
        list(KFold(2).split(X)),
    ],
    ids=lambda cv: type(cv).__name__,
)
def test_the_folds_are_the_searchs_own(cv):
    labels = {"groups": np.arange(N) % 30} if isinstance(cv, GroupKFold) else {}
    search = searched(cv=cv, fit=labels)
    study = search_importance(search, X, y, candidates=1, **labels)
    assert_allclose(baselines(study), search.best_score_)


def test_the_baseline_is_the_searchs_on_sorted_rows_too():
    order = np.argsort(y)
    search = GridSearchCV(Ridge(), ALPHAS, cv=3).fit(X[order], y[order])
    study = search_importance(search, X[order], y[order], candidates=1)
    assert_allclose(baselines(study), search.best_score_)


@pytest.mark.parametrize("seed", [None, np.random.RandomState(0)])
def test_folds_that_cannot_be_replayed_are_new_and_say_so(seed):
    search = searched(cv=KFold(2, shuffle=True, random_state=seed))
    first, second = (search_importance(search, X, y, candidates=1, random_state=0) for _ in "12")
    assert "new ones of the same kind" in repr(first)
    assert baselines(first) == baselines(second)
    assert search.cv.random_state is seed


def test_weights():
    weights = rng.rand(N) ** 4
    model = make_pipeline(StandardScaler(), Ridge())
    params = {"ridge__sample_weight": weights}
    search = searched(model, {"ridge__alpha": [9]}, fit=params)
    assert_allclose(baselines(search_importance(search, X, y, params=params)), search.best_score_)
    with pytest.raises(ValueError, match="same groups, sample_weight and params"):
        search_importance(search, X, y)
    weighted = baselines(search_importance(search, X, y, sample_weight=weights))

    with config_context(enable_metadata_routing=True):
        model[0].set_fit_request(sample_weight=False)
        model[1].set_fit_request(sample_weight=True).set_score_request(sample_weight=True)
        if hasattr(model, "set_score_request"):  # the Pipeline of scikit-learn 1.6 asks too
            model.set_score_request(sample_weight=True)
        routed = searched(model, {"ridge__alpha": [9]}, fit={"sample_weight": weights})
        study = search_importance(routed, X, y, sample_weight=weights)
    assert_allclose(baselines(study) + weighted, routed.best_score_)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("error_score", [np.nan, 0])
def test_failed_candidates_are_never_taken(error_score):
    search = searched(grid={"alpha": [-1, 1]}, scoring=MSE, error_score=error_score, refit=False)
    assert list(search_importance(search, X, y, candidates=2)) == ["alpha=1"]
    with pytest.raises(ValueError, match="The candidates 0 failed"):
        search_importance(search, X, y, candidates=[1, 0])


@pytest.mark.parametrize("resource", [{}, {"resource": "max_iter", "max_resources": 9}])
def test_halving(resource):
    grid = {"alpha": [1, 10, 30, 100]}
    search = HalvingGridSearchCV(Ridge(), grid, cv=2, random_state=0, **resource).fit(X, y)
    scores = search.cv_results_["mean_test_score"]
    last = search_importance(search, X, y, candidates=9)
    assert list(last) == ["alpha=1", "alpha=10"]
    assert_allclose(baselines(last), np.sort(scores[-2:])[::-1])
    if len(scores) == 2:  # from scikit-learn 1.10 on, cv_results_ has only the last round
        return
    assert_allclose(baselines(search_importance(search, X, y, candidates=[3])), scores[3])
    with pytest.raises(ValueError, match="different rounds"):
        search_importance(search, X, y, candidates=[0, 5])


def test_tol_and_max_time():
    study = search_importance(SEARCH, X, y, tol=0.5, max_time=60, random_state=0)
    assert all(result.n_rows is not None for result in study.values())
    assert np.isfinite(study.difference(*study).standard_error).all()


def test_a_random_model_is_not_taken_for_other_rows():
    search = searched(ExtraTreeRegressor(), {"max_depth": [5]})
    assert list(search_importance(search, X, y, algorithm="brute")) == ["max_depth=5"]


@pytest.mark.parametrize(
    ("search", "rows", "error", "words"),
    [
        (GridSearchCV(Ridge(), ALPHAS), np.s_[:], NotFittedError, "not fitted"),
        (Ridge(), np.s_[:], TypeError, "must be a fitted search"),
        (SEARCH, np.s_[:200], ValueError, "other rows"),
        (SEARCH, np.s_[:, :3], ValueError, "the search had 4"),
        (searched(cv=list(KFold(2).split(X))), np.s_[:200], ValueError, "beyond the rows"),
        (searched(cv=KFold(2).split(X)), np.s_[:], ValueError, "generator"),
    ],
)
def test_bad_searches_and_rows(search, rows, error, words):
    with pytest.raises(error, match=words):
        search_importance(search, X[rows], y[: len(X[rows])])


@pytest.mark.parametrize("candidates", [0, "all", True, 1.5, None, [], [3], [-1], [1, 1], ["a"]])
def test_bad_candidates(candidates):
    with pytest.raises(ValueError, match="candidates must"):
        search_importance(SEARCH, X, y, candidates=candidates)
