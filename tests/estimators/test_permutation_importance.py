"""PermutationImportance as a scikit-learn estimator and selector."""

import pickle

import numpy as np
import pytest
from helpers import Recorder, assert_same, make_data
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import config_context
from sklearn.base import clone, is_classifier
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestRegressor
from sklearn.exceptions import NotFittedError, UnsetMetadataPassedError
from sklearn.feature_selection import RFE, RFECV, SelectFromModel
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import make_scorer
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, cross_validate
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils.estimator_checks import parametrize_with_checks

from permimp import PermutationImportance, oob_importance, permutation_importance

X, y = make_data()
WEIGHTS = np.linspace(0.1, 2, len(y))


@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks(
    [
        PermutationImportance(Ridge(), cv=2, n_repeats=2, random_state=0),
        PermutationImportance(LogisticRegression(), cv=2, n_repeats=2, random_state=0),
        PermutationImportance(DecisionTreeClassifier(), cv=2, n_repeats=1, refit=False),
        PermutationImportance(RandomForestRegressor(3), cv="oob", n_repeats=1),
    ],
    expected_failed_checks=lambda _: {
        f"check_sample_weight_equivalence_on_{kind}_data": "a repeated row gives its values twice"
        for kind in ("dense", "sparse")
    },
)
def test_conventions(estimator, check):
    check(estimator)


def test_each_fold_is_measured_on_its_held_out_rows():
    selector = PermutationImportance(Ridge(), cv=KFold(3), n_repeats="exact").fit(X, y, WEIGHTS)
    result = selector.result_
    for k, (train, test) in enumerate(KFold(3).split(X)):
        model = Ridge().fit(X[train], y[train], WEIGHTS[train])
        fold = permutation_importance(
            model, X[test], y[test], n_repeats="exact", sample_weight=WEIGHTS[test]
        )
        assert_same(result.folds[k], fold)
        assert_allclose(result.importances[:, k], fold.importances_mean)
    assert result.baseline == pytest.approx(np.mean([fold.baseline for fold in result.folds]))
    assert_allclose(selector.predict(X), Ridge().fit(X, y, WEIGHTS).predict(X))
    assert not hasattr(selector, "coef_")


def test_folds_draw_their_own_seeds_and_cap_a_count():
    split = np.arange(60), np.arange(60, 120)
    options = {"cv": iter([split, split]), "max_samples": 1000, "random_state": 0}
    first, second = PermutationImportance(Ridge(), **options).fit(X, y).result_.folds
    assert first.baseline == second.baseline
    assert not np.allclose(first.importances, second.importances)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_prefit_model_is_never_fitted_again(frozen):
    model = Ridge().fit(X[:50], y[:50])
    before = model.coef_.copy()
    options = (
        {"estimator": FrozenEstimator(model)} if frozen else {"estimator": model, "cv": "prefit"}
    )
    selector = PermutationImportance(random_state=0, refit=False, **options)
    assert_same(
        clone(selector).fit(X, y).result_, permutation_importance(model, X, y, random_state=0)
    )
    assert_array_equal(selector.fit(X, y).predict(X), model.predict(X))
    assert SelectFromModel(selector, threshold=0.1).fit(X, y).get_support(
        indices=True
    ).tolist() == [0, 1]
    with pytest.raises(ValueError, match="frozen"):
        GridSearchCV(selector, {"estimator__alpha": [9]}).fit(X, y)
    assert_array_equal(model.coef_, before)
    assert model.alpha == 1


def test_fitted_models_with_folds():
    model = Ridge().fit(X, y)
    with pytest.warns(UserWarning, match="prefit"):
        assert PermutationImportance(model).fit(X, y).estimator_ is not model
    with pytest.raises(ValueError, match="held out"):
        PermutationImportance(FrozenEstimator(model), cv=3).fit(X, y)


def test_a_fitted_search_is_sent_to_search_importance():
    with pytest.warns(UserWarning, match="search_importance"):
        PermutationImportance(GridSearchCV(Ridge(), {}, cv=2).fit(X, y), n_repeats=1).fit(X, y)


def test_the_training_rows_of_a_prefit_model_get_no_errors():
    model = KNeighborsRegressor().fit(X, y)
    selector = PermutationImportance(model, cv="prefit", algorithm="batched").fit(X, y)
    assert selector.result_.standard_error is None
    assert selector.support_[0]


def test_out_of_bag_rows_cannot_keep_labels_whole():
    with pytest.raises(ValueError, match="oob.*groups.*leaks"):
        PermutationImportance(RandomForestRegressor(), cv="oob").fit(X, y, groups=np.arange(120))


def test_out_of_bag():
    selector = PermutationImportance(
        RandomForestRegressor(9, random_state=0), cv="oob", random_state=0
    )
    expected = oob_importance(selector.fit(X, y).estimator_, X, y, n_repeats=5, random_state=0)
    assert_same(selector.result_, expected)


def known(**options):
    """A selector whose groups have the importances 8, 2, 0 and -2, times a constant."""
    X = np.random.RandomState(0).choice([-1.0, 1.0], (40000, 5))
    model, y = lambda X: X @ [0, 1, 1, 2, 0], X @ [0, 1, -1, 2, 0]
    options = {"scoring": "neg_mean_squared_error", "n_repeats": "exact", "cv": "prefit"} | options
    return PermutationImportance(model, **{"feature_groups": [[3, 0], 1]} | options).fit(X, y)


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, [0, 1, 3]),
        ({"threshold": None}, [0, 1, 2, 3, 4]),
        ({"threshold": -1}, [0, 1, 3, 4]),
        ({"threshold": "median"}, [0, 1, 3]),
        ({"threshold": "1.5*mean"}, [0, 3]),
        ({"threshold": 99}, [0, 3]),
        ({"max_features": 1}, [0, 3]),
        ({"min_features": 3}, [0, 1, 3, 4]),
        ({"threshold": None, "alpha": 0.01}, [0, 1, 3]),
        ({"feature_groups": [[3, 0], [0, 2]], "max_features": 1}, [0, 3]),
    ],
)
def test_whole_groups_are_kept(options, kept):
    selector = known(**options)
    assert selector.get_support(indices=True).tolist() == kept
    assert selector.transform(np.arange(5)[None]).tolist() == [kept]


def test_columns_get_their_best_group_clipped_at_zero():
    selector = known()
    assert selector.result_.names == ["x3, x0", "x1", "x2", "x4"]
    assert_allclose(selector.result_.importances_mean, [8, 2, -2, 0], atol=0.1)
    assert_allclose(selector.feature_importances_, [8, 2, 0, 8, 0], atol=0.1)
    assert selector.feature_importances_std_.shape == (5,)
    assert_allclose(known(feature_groups=[[0, 2], [3, 0]]).feature_importances_[0], 8, atol=0.1)


def test_nothing_may_be_selected():
    with pytest.warns(UserWarning, match="No features"):
        assert known(threshold=99, min_features=0).transform(X).shape == (len(X), 0)


def test_alpha_computes_the_intervals_that_it_needs():
    X, y = make_data("binary", n=400)
    options = {"scoring": "roc_auc", "alpha": 0.01, "cv": 2, "random_state": 0}
    selector = PermutationImportance(LogisticRegression(), **options).fit(X, y)
    assert selector.get_support(indices=True).tolist() == [0, 1]


def test_inside_other_estimators():
    selector = PermutationImportance(Ridge(), cv=2, random_state=0)
    assert RFE(selector, n_features_to_select=2).fit(X, y).get_support(indices=True).tolist() == [
        0,
        1,
    ]
    assert RFECV(selector, cv=2).fit(X, y).support_[:2].all()
    grid = {
        "permutationimportance__max_features": [1, 2],
        "permutationimportance__estimator__alpha": [1, 9],
    }
    search = GridSearchCV(make_pipeline(selector, KNeighborsRegressor()), grid, cv=2).fit(X, y)
    assert search.best_params_["permutationimportance__max_features"] == 2
    assert_allclose(
        cross_validate(selector, X, y)["test_score"], cross_validate(Ridge(), X, y)["test_score"]
    )
    assert sparse.issparse(selector.fit_transform(sparse.csr_array(X), y))


def test_around_a_search():
    search = GridSearchCV(
        Ridge(), {"alpha": [1, 900]}, scoring="neg_mean_absolute_error", cv=GroupKFold(2)
    )
    selector = PermutationImportance(search, cv=GroupKFold(2)).fit(X, y, groups=np.arange(120) % 8)
    assert selector.result_.scoring == "neg_mean_absolute_error"
    finished = PermutationImportance(selector.estimator_, cv="prefit").fit(X, y)
    assert (finished.result_.scoring, finished.result_.algorithm) == (
        "neg_mean_absolute_error",
        "linear",
    )


def test_without_refit_it_is_a_plain_selector():
    selector = PermutationImportance(LogisticRegression()).fit(X, y > 0)
    assert is_classifier(selector)
    assert selector.classes_.tolist() == [False, True]
    selector.set_params(refit=False).fit(X, y > 0)
    assert not is_classifier(selector)
    for name in (
        "estimator_",
        "predict",
        "predict_proba",
        "decision_function",
        "score",
        "classes_",
    ):
        assert not hasattr(selector, name)


def test_the_model_decides_about_nan():
    gaps = np.where(X > 2, np.nan, X)
    selector = PermutationImportance(make_pipeline(SimpleImputer(), Ridge()), threshold=None)
    assert_array_equal(selector.fit(X, y).transform(gaps), gaps)
    with pytest.raises(ValueError, match="NaN"):
        PermutationImportance(Ridge()).fit(X, y).transform(gaps)


def test_fitting_never_changes_the_callers_data():
    given = X.copy()
    PermutationImportance(make_pipeline(StandardScaler(copy=False), Ridge(copy_X=False))).fit(
        given, y
    )
    assert_array_equal(given, X)


def test_set_output():
    pytest.importorskip("pandas")
    selector = PermutationImportance(Ridge(), max_features=2).set_output(transform="pandas")
    assert list(clone(selector).fit_transform(X, y).columns) == ["x0", "x1"]


def test_pickle():
    selector = PermutationImportance(Ridge(), random_state=0)
    with pytest.raises(NotFittedError):
        selector.transform(X)
    stored = pickle.dumps(selector.fit(X, y))
    assert b"permimp._" not in stored
    assert_array_equal(pickle.loads(stored).transform(X), selector.transform(X))


def assert_fits_got_their_rows():
    assert [len(fit["X"]) for fit in Recorder.fits] == [80, 80, 80, 120]
    for fit in Recorder.fits:
        assert_array_equal(fit["extra"], fit["X"][:, 2])
        assert_array_equal(fit["sample_weight"], fit["X"][:, 1] ** 2)


def test_fit_parameters_without_routing():
    Recorder.fits.clear()
    selector = PermutationImportance(make_pipeline("passthrough", Recorder()), cv=GroupKFold(3))
    selector.fit(X, y, X[:, 1] ** 2, np.arange(120) % 3, recorder__extra=X[:, 2])
    assert_fits_got_their_rows()
    with pytest.warns(UserWarning, match="only the scores are weighted"):
        PermutationImportance(KNeighborsRegressor()).fit(X, y, WEIGHTS)


@config_context(enable_metadata_routing=True)
def test_fit_parameters_with_routing():
    Recorder.fits.clear()
    model = Recorder().set_fit_request(sample_weight="fit_weight", extra=True)
    options = {"cv": GroupKFold(3), "random_state": 0}
    undecided = Ridge().set_fit_request(sample_weight=None).set_score_request(sample_weight=True)
    with pytest.raises(UnsetMetadataPassedError):
        PermutationImportance(undecided).fit(X, y, sample_weight=WEIGHTS)
    selector = PermutationImportance(model.set_score_request(sample_weight=True), **options)
    given = {"sample_weight": WEIGHTS, "groups": np.arange(120) % 3}
    pipeline = make_pipeline(selector, Ridge().set_fit_request(sample_weight=False))
    pipeline.fit(X, y, fit_weight=X[:, 1] ** 2, extra=X[:, 2], **given)
    assert_fits_got_their_rows()
    with config_context(enable_metadata_routing=False):
        assert_same(
            selector.result_,
            PermutationImportance(Recorder(), **options).fit(X, y, **given).result_,
        )
    assert selector.score(X, y, sample_weight=WEIGHTS) == selector.estimator_.score(X, y, WEIGHTS)


@config_context(enable_metadata_routing=True)
@pytest.mark.parametrize("cv", [2, "prefit"])
def test_other_metadata_reaches_the_scorer(cv):
    def cost(y, predicted, price):
        return -np.average((y - predicted) ** 2, weights=price)

    scorer, model = make_scorer(cost).set_score_request(price=True), Recorder().fit(X, y)
    result = PermutationImportance(model, scoring=scorer, cv=cv, random_state=0).fit(
        X, y, price=WEIGHTS
    )
    with config_context(enable_metadata_routing=False):
        plain = PermutationImportance(
            model, scoring="neg_mean_squared_error", cv=cv, random_state=0
        )
        assert_same(result.result_, plain.fit(X, y, WEIGHTS).result_)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cv": [(np.arange(9, 120), np.array([0, 0]))]}, "weights of zero"),
        ({"cv": "fitted"}, '"prefit" or "oob"'),
        ({"cv": "oob"}, "forest or a bagging"),
        ({"cv": "oob", "alpha": 0.05}, "alpha"),
        ({"scoring": ["r2", "explained_variance"]}, "one metric"),
        ({"threshold": "best"}, "threshold"),
        ({"max_features": 0}, "max_features"),
        ({"min_features": 6}, "5 groups"),
        ({"alpha": 5}, "alpha"),
        ({"alpha": 0.05, "intervals": False}, "intervals"),
        ({"feature_groups": {"x1": [0]}}, "in no group.*'x1'"),
    ],
)
def test_bad_arguments_are_refused_before_any_fit(options, message):
    Recorder.fits.clear()
    with pytest.raises((ValueError, TypeError), match=message):
        PermutationImportance(Recorder(), **options).fit(X, y, np.arange(len(y)))
    assert not Recorder.fits


@pytest.mark.parametrize("outer", [SelectFromModel, RFE])
@pytest.mark.parametrize(
    "model",
    [
        make_pipeline(SimpleImputer(), Ridge()),
        make_pipeline(StandardScaler(), SimpleImputer(), Ridge()),
        make_pipeline(make_column_transformer((SimpleImputer(), lambda X: X[0] != 9)), Ridge()),
        GridSearchCV(make_pipeline(SimpleImputer(), Ridge()), {"ridge__alpha": [1]}, cv=2),
    ],
)
def test_other_selectors_pass_nan_on_to_an_imputer(outer, model):
    gaps = np.where(X > 2, np.nan, X)
    selector = outer(PermutationImportance(model, cv=2, random_state=0))
    assert_array_equal(selector.fit(gaps, y).transform(gaps), gaps[:, :2])


def test_log_probabilities_are_forwarded():
    selector = PermutationImportance(LogisticRegression()).fit(X, y > 0)
    assert_allclose(selector.predict_log_proba(X), np.log(selector.predict_proba(X)))
    assert not hasattr(PermutationImportance(Ridge()), "predict_log_proba")


def test_the_rules_can_change_after_fit():
    selector = known()
    for change, kept in [
        ({"max_features": 1}, [0, 3]),
        ({"max_features": None, "threshold": None}, [0, 1, 2, 3, 4]),
        ({"alpha": 0.01}, [0, 1, 3]),
        ({"min_features": 3}, [0, 1, 3, 4]),
    ]:
        assert selector.set_params(**change).transform(np.arange(5)[None]).tolist() == [kept]
    with pytest.raises(ValueError, match="max_features"):
        selector.set_params(max_features=0).transform(X)


def test_a_prefit_model_cannot_lose_columns():
    with pytest.raises(ValueError, match='cv="prefit".*unfitted model'):
        RFECV(PermutationImportance(Ridge().fit(X, y), cv="prefit"), cv=2).fit(X, y)


@pytest.mark.parametrize("cv", [2, "oob"])
def test_a_scorer_that_returns_a_dict_is_refused(cv):
    def scorer(model, X, y):
        return {"first": model.score(X, y), "second": 0.0}

    with pytest.raises(ValueError, match="one metric"):
        PermutationImportance(RandomForestRegressor(2), scoring=scorer, cv=cv).fit(X, y)
