"""NDCG by query, and metrics that take the labels of the rows."""

from functools import partial

import numpy as np
import pytest
from helpers import assert_same, plain_importances
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import config_context
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import make_scorer, ndcg_score
from sklearn.model_selection import GroupKFold, cross_validate

from permimp import PermutationImportance, permutation_importance, segment_importance

RNG = np.random.RandomState(0)
X = RNG.randn(240, 3)
y = np.digitize(X[:, 0] + X[:, 1] / 2 + RNG.randn(240) / 2, [0, 1, 2])
QUERIES = np.arange(240) // 8
MODEL = Ridge().fit(X, y)
OPTIONS = {"n_repeats": 2, "random_state": 0}


def ndcg_by_query(y, scores, groups, k=None, sample_weight=None):
    values, weights = [], []
    for query in np.unique(groups):
        rows = groups == query
        alone = rows.sum() == 1
        values.append(y[rows][0] > 0 if alone else ndcg_score([y[rows]], [scores[rows]], k=k))
        weights.append(1 if sample_weight is None else sample_weight[rows].mean())
    return np.average(values, weights=weights)


@pytest.mark.filterwarnings("ignore:Every importance is 0")
@given(
    seed=st.integers(0, 999),
    k=st.sampled_from([None, 1, 3, 50]),
    decimals=st.sampled_from([0, 9]),
    weighted=st.booleans(),
)
def test_ndcg_is_the_mean_of_scikit_learns(seed, k, decimals, weighted):
    """The queries are scattered and uneven. Some have one row, or nothing relevant."""
    rng = np.random.RandomState(seed)
    queries = np.array(list("abcdefgh"))[rng.geometric(0.4, 40).clip(max=8) - 1]
    weights = rng.randint(0, 3, 40) if weighted else None

    def predict(X):
        return (X[:, 0] + X[:, 1]).round(decimals)

    def score(X):
        return ndcg_by_query(y[:40], predict(X), queries, k, weights)

    result = permutation_importance(
        predict,
        X[:40],
        y[:40],
        scoring=f"ndcg@{k}" if k else "ndcg",
        groups=queries,
        sample_weight=weights,
        feature_groups=[0],
        **OPTIONS,
    )
    assert result.baseline == pytest.approx(score(X[:40]))
    assert_allclose(result.importances, plain_importances(score, X[:40], [[0]], 2, 0), atol=1e-12)
    assert result.standard_error is not None


def test_ndcg_is_on_the_fast_path_with_a_plain_title():
    result = permutation_importance(MODEL, X, y, scoring="ndcg@5", groups=QUERIES, **OPTIONS)
    assert result.algorithm == "linear"
    assert result._meaning.in_words(result.scoring) == "drop in NDCG@5"
    assert (result.p_values() < 0.05).tolist() == [True, True, False]


def test_a_classifier_ranks_by_its_probabilities():
    model = LogisticRegression().fit(X, y > 0)
    result = permutation_importance(model, X, y > 0, scoring="ndcg", groups=QUERIES)
    expected = ndcg_by_query(1.0 * (y > 0), model.predict_proba(X)[:, 1], QUERIES)
    assert result.baseline == pytest.approx(expected)
    assert result.standard_error is not None
    with pytest.raises(ValueError, match="one number per row"):
        permutation_importance(model.fit(X, y), X, y, scoring="ndcg", groups=QUERIES)


@pytest.mark.parametrize(
    ("scoring", "options", "message"),
    [
        ("ndcg@10", {"groups": None}, "'ndcg@10' needs a label for each row.*as groups"),
        (make_scorer(ndcg_by_query), {"groups": None}, "as groups"),
        ("ndcg@0", {}, "Did you mean 'ndcg@10'"),
        ("ndcg", {"y": y - 1}, "grades of 0 or more, but y has -1"),
        ("ndcg", {"n_repeats": "exact"}, "per-row losses"),
    ],
)
def test_refusals(scoring, options, message):
    with pytest.raises(ValueError, match=message):
        permutation_importance(MODEL, X, scoring=scoring, **{"y": y, "groups": QUERIES} | options)


@pytest.mark.parametrize("library", ["lightgbm", "xgboost", "catboost"])
def test_a_ranker_is_scored_by_ndcg(library):
    module = pytest.importorskip(library)
    if library == "lightgbm":
        model = module.LGBMRanker(n_estimators=5, verbose=-1, n_jobs=1).fit(X, y, group=[8] * 30)
    elif library == "xgboost":
        model = module.XGBRanker(n_estimators=5, n_jobs=1).fit(X, y, qid=QUERIES)
    else:
        model = module.CatBoostRanker(5, verbose=0, allow_writing_files=False, thread_count=1)
        model.fit(X, y, group_id=QUERIES)
    result = permutation_importance(model, X, y, groups=QUERIES, **OPTIONS)
    brute = permutation_importance(model, X, y, groups=QUERIES, algorithm="brute", **OPTIONS)
    assert result.scoring == "ndcg"
    assert result.baseline == pytest.approx(ndcg_by_query(y, model.predict(X), QUERIES))
    assert_same(result, brute)
    with pytest.raises(ValueError, match="as groups"):
        permutation_importance(model, X, y)


# Here y is the number of the row, so a metric can tell whether it got the right labels.
ROWS = np.arange(240.0)
NAMES = np.char.add("shop ", QUERIES.astype(str))


def checking_metric(y, predicted, groups):
    assert_array_equal(groups, NAMES[y.astype(int)])
    return -np.abs(y - predicted).mean()


def checking_scorer(model, X, y, groups):
    return checking_metric(y, model.predict(X), groups)


@pytest.mark.parametrize("scoring", [make_scorer(checking_metric), checking_scorer])
def test_a_metric_gets_the_labels_of_the_rows_that_it_scores(scoring):
    X = np.c_[ROWS + RNG.randn(240), RNG.randn(240)]
    model = Ridge().fit(X, ROWS)
    folds = cross_validate(
        model, X, ROWS, groups=NAMES, cv=GroupKFold(2), return_estimator=True, return_indices=True
    )
    options = OPTIONS | {"groups": NAMES, "scoring": scoring, "intervals": True, "max_samples": 0.8}
    results = [
        permutation_importance(model, X, ROWS, **options),
        permutation_importance(folds, X, ROWS, **options),
        *segment_importance(model, X, ROWS, ROWS % 2, **options).values(),
    ]
    for result in results:
        assert result.p_values()[0] < 0.01


def test_routed_labels_arrive_once():
    X = np.c_[ROWS, RNG.randn(240)]
    with config_context(enable_metadata_routing=True):
        scoring = make_scorer(checking_metric).set_score_request(groups=True)
        selector = PermutationImportance(Ridge(), scoring=scoring, cv=GroupKFold(2))
        assert selector.fit(X, ROWS, groups=NAMES).result_.importances_mean[0] > 1


def test_a_value_that_the_caller_has_bound_stays():
    def metric(y, predicted, groups=None):
        return -np.abs(y - predicted).mean() * groups

    def scorer(model, X, y, groups):
        return metric(y, model.predict(X), groups)

    expected = permutation_importance(MODEL, X, y, scoring="neg_mean_absolute_error", **OPTIONS)
    for scoring in (make_scorer(metric, groups=2), partial(scorer, groups=2)):
        result = permutation_importance(MODEL, X, y, scoring=scoring, groups=QUERIES, **OPTIONS)
        assert_same(result, 2 * expected.importances)
