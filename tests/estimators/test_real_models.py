"""Models of other libraries, wherever they are fitted again."""

from functools import partial

import numpy as np
import pytest
from helpers import assert_same
from scipy.linalg import LinAlgWarning
from sklearn import config_context
from sklearn.base import clone
from sklearn.linear_model import Ridge
from sklearn.metrics import ndcg_score
from sklearn.model_selection import KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

import permimp
from permimp import (
    AllRelevantSelector,
    PermutationImportance,
    RecursiveSelector,
    drop_column_importance,
)

RNG = np.random.RandomState(0)
X = RNG.randn(300, 4)
SIGNAL = 2 * X[:, 0] + 2 * X[:, 1] + 0.3 * RNG.randn(300)
QUICK = {"cv": 2, "n_repeats": 2, "random_state": 0}
SELECTORS = {
    "relevant": partial(AllRelevantSelector, **QUICK),
    "recursive": partial(RecursiveSelector, step=0.5, **QUICK),
    "permutation": partial(PermutationImportance, max_features=2, **QUICK),
}


@pytest.fixture(params=SELECTORS)
def make(request):
    return SELECTORS[request.param]


def kept(selector):
    return selector.get_support(indices=True).tolist()


def two_best(result):
    return sorted(np.argsort(result.importances_mean)[-2:])


# Leaving a column out


def survival_times():
    times = np.random.RandomState(1).exponential(np.exp(-SIGNAL / 2))
    observed = np.arange(len(X)) % 5 > 0
    return pytest.importorskip("sksurv.util").Surv.from_arrays(observed, times)


@pytest.mark.parametrize(
    ("selector", "kind"),
    [
        ("relevant", "cox"),
        ("recursive", "cox"),
        ("recursive", "scaled cox"),
        ("recursive", "forest"),
        ("permutation", "boosting"),
    ],
)
def test_survival_models(selector, kind, recwarn):
    make = SELECTORS[selector]
    y = survival_times()
    from sksurv import ensemble, linear_model

    model = {
        "cox": linear_model.CoxPHSurvivalAnalysis(),  # a constant column makes it singular
        "scaled cox": make_pipeline(StandardScaler(), linear_model.CoxPHSurvivalAnalysis()),
        "forest": ensemble.RandomSurvivalForest(5, max_depth=4),
        "boosting": ensemble.GradientBoostingSurvivalAnalysis(n_estimators=8, learning_rate=1),
    }[kind]
    selector = make(model).fit(X, y)
    assert kept(selector) == [0, 1]
    assert selector.score(X, y) > 0.75
    assert not [caught for caught in recwarn if caught.category is LinAlgWarning]


def test_drop_column_removes_it_for_a_cox_model():
    y = survival_times()
    model = pytest.importorskip("sksurv.linear_model").CoxPHSurvivalAnalysis()
    result = drop_column_importance(model, X, y, cv=KFold(2))
    scores = [cross_val_score(model, np.delete(X, j, 1), y, cv=KFold(2)) for j in ([], 0, 1, 2, 3)]
    assert_same(result, scores[0] - np.array(scores[1:]))
    assert (result.p_values() < 0.01).tolist() == [True, True, False, False]


def test_survival_times_that_nothing_predicts():
    y = survival_times()
    model = pytest.importorskip("sksurv.tree").SurvivalTree(min_samples_split=999)
    with pytest.warns(UserWarning, match="No features|Every importance"):
        selector = SELECTORS["relevant"](model).fit(X, y)
    assert np.ptp(selector.predict(X)) == 0
    assert selector.score(X, y) == 0.5


def test_a_constant_text_that_lightgbm_would_refuse():
    skrub = pytest.importorskip("skrub")
    lightgbm = pytest.importorskip("lightgbm")
    titles = [f"Officer, grade {k % 50}" for k in range(len(X))]
    table = pytest.importorskip("pandas").DataFrame({"a": X[:, 0], "b": X[:, 1], "job": titles})
    # One title alone has few levels, and is then one-hot encoded under a name with a comma.
    vectorizer = skrub.TableVectorizer(high_cardinality="drop", cardinality_threshold=10)
    model = make_pipeline(vectorizer, lightgbm.LGBMRegressor(n_estimators=20, n_jobs=1, verbose=-1))
    with pytest.raises(Exception, match="special JSON"):
        clone(model).fit(table.assign(job=titles[0]), SIGNAL)

    selector = RecursiveSelector(model, n_features_to_select=2, **QUICK).fit(table, SIGNAL)
    assert kept(selector) == [0, 1]
    assert selector.score(table, SIGNAL) > 0.8
    result = drop_column_importance(model, table, SIGNAL, cv=2, feature_groups=["a", "job"])
    assert result.importances_mean[0] > 0.3
    assert result.importances_mean[1] == 0


class NeedsEveryColumn(Ridge):
    def fit(self, X, y):
        if X.shape[1] < 4:
            raise KeyError("a column is absent")
        if not np.ptp(X, axis=0).all():
            raise np.linalg.LinAlgError("singular matrix")
        return super().fit(X, y)


def test_if_both_ways_fail_the_error_tells_both():
    message = r"(?s)without the columns.*'x\d'.*held at one value: LinAlgError.*removed: KeyError"
    with pytest.raises(ValueError, match=message):
        drop_column_importance(NeedsEveryColumn(), X, SIGNAL)
    with pytest.raises(ValueError, match=message):
        RecursiveSelector(NeedsEveryColumn(), **QUICK).fit(X, SIGNAL)


def test_columns_that_are_picked_by_position_are_never_removed():
    first = FunctionTransformer(np.delete, kw_args={"obj": 1, "axis": 1})
    result = drop_column_importance(make_pipeline(first, Ridge()), X, SIGNAL, cv=2)
    assert result.importances_mean[0] > 0.3
    assert result.importances_mean[1] == 0
    first = FunctionTransformer(np.take, kw_args={"indices": [0, 1, 2, 0], "axis": 1})
    with pytest.raises(ValueError, match="held at one value") as error:
        drop_column_importance(make_pipeline(first, NeedsEveryColumn()), X, SIGNAL)
    assert "removed" not in str(error.value)


# CatBoost, which scikit-learn cannot clone

SMALL_CATBOOST = {
    "iterations": 10,
    "depth": 3,
    "thread_count": 1,
    "verbose": 0,
    "allow_writing_files": False,
}


def shops():
    columns = {"a": X[:, 0], "noise": X[:, 2], "shop": np.where(X[:, 1] > 0, "east", "west")}
    return pytest.importorskip("pandas").DataFrame(columns), SIGNAL > 0


@pytest.mark.parametrize("cat_features", [["shop"], [2]])
def test_catboost_with_categories_and_class_weights(make, cat_features):
    table, y = shops()
    options = SMALL_CATBOOST | {"cat_features": cat_features, "class_weights": [1, 2]}
    model = pytest.importorskip("catboost").CatBoostClassifier(learning_rate=0.5, **options)
    selector = clone(make(model if cat_features == [2] else make_pipeline(model))).fit(table, y)
    assert kept(selector) == [0, 2]
    assert selector.score(table, y) > 0.8
    assert not model.is_fitted()


def test_catboost_in_the_functions_that_refit():
    table, y = shops()
    kind = partial(pytest.importorskip("catboost").CatBoostClassifier, **SMALL_CATBOOST)
    model = kind(cat_features=["shop"], class_weights=[1, 2])
    for result in (
        drop_column_importance(model, table, y, cv=2),
        permimp.null_importance(model, table, y, n_permutations=2),
    ):
        assert two_best(result) == [0, 2]
    result = permimp.corrected_impurity_importance(kind(class_weights=[1, 2]), X, y, n_repeats=1)
    assert two_best(result) == [0, 1]
    with pytest.raises(ValueError, match="'cat_features'"):
        permimp.corrected_impurity_importance(model, table, y)


# Rankers

QUERIES = np.array([f"query {k}" for k in RNG.permutation(len(X)) % 30])  # in no order
GRADES = np.digitize(SIGNAL, [0, 2, 4])


@pytest.fixture(params=["lightgbm", "xgboost", "catboost"])
def ranker(request):
    library = pytest.importorskip(request.param)
    if request.param == "lightgbm":
        return library.LGBMRanker(n_estimators=10, n_jobs=1, min_child_samples=5, verbose=-1)
    if request.param == "xgboost":
        return library.XGBRanker(n_estimators=10, n_jobs=1, max_depth=3)
    return library.CatBoostRanker(learning_rate=0.3, **SMALL_CATBOOST)


def mean_ndcg(scores):
    queries = [query == QUERIES for query in set(QUERIES)]
    return np.mean([ndcg_score([GRADES[rows]], [scores[rows]]) for rows in queries])


def test_rankers_need_only_groups(make, ranker):
    selector = make(ranker).fit(X, GRADES, groups=QUERIES)
    assert sorted(selector.order_[:2]) == ["x0", "x1"]
    assert selector.support_[:2].all()
    assert mean_ndcg(selector.predict(X)) > 0.95
    with pytest.raises(ValueError, match="Ranker needs the queries.*groups"):
        make(ranker).fit(X, GRADES)


@pytest.mark.parametrize("routing", [False, True])
def test_a_ranker_ends_a_pipeline(ranker, routing):
    options = {"cv": 2, "groups": QUERIES, "scoring": "ndcg@5", "feature_groups": [0, 3]}
    options["sample_weight"] = 1.0 + (QUERIES < "query 2")
    expected = drop_column_importance(ranker, X, GRADES, random_state=0, **options)
    assert expected.importances_mean[0] > 0.05 + expected.importances_mean[1]
    with config_context(enable_metadata_routing=routing):
        model = make_pipeline("passthrough", ranker)
        assert_same(drop_column_importance(model, X, GRADES, random_state=0, **options), expected)


def test_each_fit_of_a_ranker_gets_whole_queries():
    model = pytest.importorskip("lightgbm").LGBMRanker(n_estimators=5, n_jobs=1, verbose=-1)
    selector = PermutationImportance(model, scoring="ndcg", **QUICK).fit(X, GRADES, groups=QUERIES)
    test = selector.result_.folds[0].rows
    train = np.delete(np.arange(len(X)), test)
    assert set(QUERIES[train]).isdisjoint(QUERIES[test])
    train = train[np.argsort(QUERIES[train], kind="stable")]
    model.fit(X[train], GRADES[train], group=[10] * 15)
    options = {"scoring": "ndcg", "groups": QUERIES[test], "n_repeats": 2, "random_state": 0}
    expected = permimp.permutation_importance(model, X[test], GRADES[test], **options)
    assert_same(selector.result_.folds[0], expected)


@pytest.mark.parametrize("sorted_rows", [False, True])
def test_the_qid_column_is_always_kept(make, sorted_rows):
    model = pytest.importorskip("xgboost").XGBRanker(n_estimators=10, n_jobs=1, max_depth=3)
    table = pytest.importorskip("pandas").DataFrame(X, columns=list("abcd"))
    table["qid"] = np.unique(QUERIES, return_inverse=True)[1]
    rows = np.argsort(QUERIES, kind="stable") if sorted_rows else np.arange(len(X))
    scoring = None if sorted_rows else "ndcg"  # its own score needs sorted queries
    selector = make(model, scoring=scoring).fit(table.iloc[rows], GRADES[rows])
    assert selector.get_feature_names_out().tolist() == ["a", "b", "qid"]
    assert selector.order_[0] == "qid"
    assert mean_ndcg(selector.predict(table)) > 0.95
    if sorted_rows:
        assert selector.score(table.iloc[rows], GRADES[rows]) > 0.95


# Offsets


@pytest.mark.parametrize("routing", [False, True])
def test_an_offset_is_refused(make, routing):
    model = pytest.importorskip("lightgbm").LGBMRegressor(n_estimators=9, n_jobs=1, verbose=-1)
    with config_context(enable_metadata_routing=routing):
        if routing:
            model.set_fit_request(init_score=True)
        with pytest.raises(ValueError, match="init_score.*exposure as sample_weight"):
            make(model).fit(X, SIGNAL, init_score=np.zeros(len(X)))


def test_an_offset_in_drop_column_is_refused():
    model = make_pipeline(pytest.importorskip("xgboost").XGBRegressor(n_estimators=3, n_jobs=1))
    params = {"xgbregressor__base_margin": np.zeros(len(X))}
    with pytest.raises(ValueError, match="base_margin"):
        drop_column_importance(model, X, SIGNAL, cv=2, params=params, feature_groups=[0])
