"""Rankers, offsets, survival models and statsmodels, each against its own library."""

import numpy as np
import pytest
from helpers import assert_same, make_data
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import config_context
from sklearn.base import BaseEstimator
from sklearn.metrics import r2_score
from sklearn.pipeline import make_pipeline

import permimp
from permimp._data import Dataset
from permimp._refitting.fitting import Trainer

X, SIGNAL = make_data(n=120, p=3)
GRADES = np.digitize(SIGNAL, [0, 2])
QUERIES = np.arange(120) // 6
TRAIN = np.flatnonzero(QUERIES % 3)
SEEDED = {"random_state": 0}


def catboost_ranker(**options):
    small = {"iterations": 3, "depth": 2, "verbose": 0, "allow_writing_files": False}
    return pytest.importorskip("catboost").CatBoostRanker(thread_count=1, **small | options)


@pytest.mark.parametrize("own_queries", [False, True])
def test_catboost_gets_the_weights_of_queries(own_queries):
    weights = np.random.RandomState(0).rand(20)[QUERIES] ** 4
    data = Dataset.check(X, GRADES, weights, groups=None if own_queries else QUERIES)
    params = {"group_id": QUERIES} if own_queries else {}
    fitted = Trainer.of(catboost_ranker(), data, params).fit(TRAIN)
    expected = catboost_ranker().fit(
        X[TRAIN], GRADES[TRAIN], group_id=QUERIES[TRAIN], group_weight=weights[TRAIN]
    )
    assert_array_equal(fitted.predict(X), expected.predict(X))


@pytest.mark.parametrize("n_pairs", [120, 150])  # as many as the rows, or not
def test_the_pairs_of_catboost_follow_their_rows(n_pairs):
    def pairs_of(grades, queries):
        return np.argwhere((grades[:, None] > grades) & (queries[:, None] == queries))

    pairs = pairs_of(GRADES, QUERIES)[:n_pairs]
    weights = 1.0 + pairs[:, 0] % 5
    inside = np.isin(pairs[:, 0], TRAIN)
    model = catboost_ranker(loss_function="PairLogit")
    params = {"catboostranker__pairs": pairs, "catboostranker__pairs_weight": weights}
    fitted = Trainer.of(make_pipeline(model), Dataset.check(X, GRADES), params).fit(TRAIN)
    own_pairs = pairs_of(GRADES[TRAIN], QUERIES[TRAIN])[: inside.sum()]
    model.fit(X[TRAIN], GRADES[TRAIN], pairs=own_pairs, pairs_weight=weights[inside])
    assert len(pairs) == n_pairs
    assert_array_equal(fitted[0].predict(X), model.predict(X))


@pytest.fixture(scope="module")
def with_qid():
    frame = pytest.importorskip("pandas").DataFrame(X, columns=list("abc"))
    frame.insert(1, "qid", QUERIES)
    model = pytest.importorskip("xgboost").XGBRanker(n_estimators=3, max_depth=2, n_jobs=1)
    return model.fit(frame, GRADES), frame, GRADES


@pytest.mark.parametrize(
    ("method", "options"),
    [
        (permimp.permutation_importance, {"n_repeats": 1}),
        (permimp.permutation_importance, {"scoring": "ndcg@3"}),
        (permimp.group_only_importance, {"n_repeats": 1}),
        (permimp.multipass_importance, {"n_repeats": 1}),
        (permimp.shapley_importance, {"n_orders": 1}),
        (permimp.covered_importance, {"scoring": "ndcg"}),
        (permimp.null_importance, {"n_permutations": 2}),
        (permimp.corrected_impurity_importance, {"n_repeats": 1}),
    ],
)
def test_the_qid_column_is_no_feature(with_qid, method, options):
    result = method(*with_qid, **options | SEEDED)
    assert result.names == ["a", "qid", "b", "c"]
    assert not result.importances[1].any()
    assert result.importances_mean.argmax() == 0


@pytest.mark.parametrize("scoring", [None, "auto", "ndcg@3"])
def test_ndcg_keeps_its_weights_under_routing(scoring):
    model = pytest.importorskip("lightgbm").LGBMRanker(n_estimators=2, n_jobs=1, verbose=-1)
    options = {"scoring": scoring, "cv": 2, "n_repeats": 1, "refit": False} | SEEDED
    selector = permimp.PermutationImportance(model.set_params(min_child_samples=5), **options)
    metadata = {"groups": QUERIES, "sample_weight": 1.0 + QUERIES % 3 * 9}
    expected = selector.fit(X, GRADES, **metadata).result_
    with config_context(enable_metadata_routing=True):
        model.set_fit_request(sample_weight=True)
        assert_same(selector.fit(X, GRADES, **metadata).result_, expected)


def test_an_offset_is_refused_unless_the_scorer_gets_it_too():
    model = pytest.importorskip("xgboost").XGBRegressor(n_estimators=3, n_jobs=1)
    offset = 100 * X[:, 2]
    with pytest.raises(ValueError, match="base_margin.*rate.*exposure as sample_weight"):
        permimp.drop_column_importance(model, X, SIGNAL + offset, params={"base_margin": offset})

    class Scorer(BaseEstimator):
        def score(self, X, y, base_margin=None):
            """Only its signature counts, for the request."""

        def __call__(self, model, X, y, base_margin):
            return r2_score(
                y - base_margin, model.predict(X, base_margin=base_margin) - base_margin
            )

    with config_context(enable_metadata_routing=True):
        model.set_fit_request(base_margin=True)
        scoring = Scorer().set_score_request(base_margin=True)
        selector = permimp.PermutationImportance(model, scoring=scoring, cv=2, n_repeats=1)
        assert selector.fit(X, SIGNAL + offset, base_margin=offset).result_.baseline > 0.3


def test_coxnet_counts_with_its_last_penalty():
    models = pytest.importorskip("sksurv.linear_model")
    y = np.rec.fromarrays([np.arange(120) % 5 > 0, np.exp(-SIGNAL)], names="event,time")
    model = models.CoxnetSurvivalAnalysis(n_alphas=5)
    result = permimp.null_importance(model, X, y, n_permutations=2, **SEEDED)
    slopes = model.fit(X, y).predict(np.eye(3)) - model.predict(np.zeros((1, 3)))
    assert_allclose(result.importances_mean, np.abs(slopes) * X.std(axis=0))


@pytest.mark.parametrize("scoring", ["roc_auc", "neg_log_loss", "accuracy"])
@pytest.mark.parametrize("n_classes", [2, 3])
def test_statsmodels_is_like_its_predict(scoring, n_classes):
    models = pytest.importorskip("statsmodels.discrete.discrete_model")
    y = GRADES[np.where(QUERIES % 4, np.arange(120), 0)].clip(max=n_classes - 1)
    fitted = (models.Logit if n_classes == 2 else models.MNLogit)(y, X).fit(disp=0)
    options = SEEDED | {"scoring": scoring + "_ovr" * (n_classes > 2 and scoring == "roc_auc")}
    result = permimp.permutation_importance(fitted, X, y, **options)
    assert_same(
        result, permimp.permutation_importance(lambda X: fitted.predict(X), X, y, **options)
    )
    assert result.importances_mean[0] > 0.05


def test_an_object_with_probabilities_keeps_its_own_score():
    class Risk:
        def predict(self, X):
            return 1 / (1 + np.exp(-X[:, 0]))

        def score(self, X, y):
            return np.mean((self.predict(X) > 0.5) == y)

    own, named = (
        permimp.permutation_importance(Risk(), X, SIGNAL > 0, scoring=scoring, **SEEDED)
        for scoring in (None, "accuracy")
    )
    assert_same(own, named)
