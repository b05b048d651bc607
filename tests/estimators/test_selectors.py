"""What AllRelevantSelector and RecursiveSelector have in common."""

import pickle
from functools import partial

import numpy as np
import pytest
from helpers import Recorder, make_data, named
from joblib import parallel_config
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import config_context
from sklearn.base import clone, is_classifier
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.mixture import GaussianMixture
from sklearn.model_selection import GridSearchCV, GroupKFold, ShuffleSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from permimp import AllRelevantSelector, RecursiveSelector, permutation_importance
from permimp.samplers import Blocks, Conditional, Within

X, y = make_data(n=150)
y = 2 * X[:, 0] + 2 * X[:, 1] + 0.3 * np.random.RandomState(1).randn(len(X))
WEIGHTS, SHOPS = np.linspace(0, 2, len(y)), np.arange(len(y)) % 10
QUICK = {"cv": 2, "n_repeats": 2, "random_state": 0}


@pytest.fixture(params=[AllRelevantSelector, RecursiveSelector])
def make(request):
    return partial(request.param, **QUICK)


def evidence(selector):
    if isinstance(selector, RecursiveSelector):
        return selector.cv_results_["mean_test_score"]
    return np.hstack([result.importances for result in selector.rounds_])


def assert_same_fit(first, second, tolerance=1e-9):
    assert first.support_[:2].all()
    assert np.ptp(evidence(first)) > 0
    assert_allclose(evidence(first), evidence(second), rtol=0, atol=tolerance)
    assert_array_equal(first.ranking_, second.ranking_)


@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks(
    [
        AllRelevantSelector(LogisticRegression(), **QUICK),
        RecursiveSelector(Ridge(), step=0.99, refit=False, **QUICK),
    ],
    expected_failed_checks=lambda _: {
        f"check_sample_weight_equivalence_on_{kind}_data": "a repeated row gives its values twice"
        for kind in ("dense", "sparse")
    },
)
def test_conventions(estimator, check):
    check(estimator)


def test_it_predicts_from_the_kept_columns(make):
    selector = make(Ridge()).fit(X, y, WEIGHTS)
    assert selector.support_.tolist() == [True, True, False, False, False]
    assert_array_equal(selector.ranking_ == 1, selector.support_)
    assert selector.estimator_.n_features_in_ == 2
    model = Ridge().fit(X[:, :2], y, WEIGHTS)
    unread = np.where(selector.support_, X, np.nan)
    assert_array_equal(selector._model_input(unread), X[:, :2])
    assert_allclose(selector.predict(unread), model.predict(X[:, :2]))
    assert selector.score(X, y, WEIGHTS) == pytest.approx(model.score(X[:, :2], y, WEIGHTS))
    with pytest.raises(ValueError, match="NaN"):
        selector.predict(unread[:, ::-1])
    with pytest.raises(ValueError, match=f"4 features, but {type(selector).__name__}"):
        selector.predict(X[:, :4])


def test_without_refit_it_is_a_plain_selector(make):
    selector = make(LogisticRegression()).fit(X, y > 0)
    assert is_classifier(selector)
    assert_allclose(np.exp(selector.predict_log_proba(X)), selector.predict_proba(X))
    selector.set_params(refit=False).fit(X, y > 0)
    assert not is_classifier(selector)
    assert not any(hasattr(selector, name) for name in ("estimator_", "predict", "classes_"))
    assert_array_equal(selector.transform(X), X[:, selector.support_])


@pytest.mark.parametrize("convert", [np.ndarray.tolist, sparse.coo_matrix])
def test_the_container_changes_nothing(make, convert):
    model = Ridge(solver="lsqr", tol=1e-12)
    selector = make(model).fit(convert(X), y.tolist())
    assert_same_fit(selector, make(model).fit(X, y))
    assert sparse.issparse(selector.transform(convert(X))) == sparse.issparse(convert(X))


def test_frames(make, frame):
    given = frame(named(X))
    selector = make(Ridge()).fit(given, y)
    assert_same_fit(selector, make(Ridge()).fit(X, y))
    assert list(selector.transform(given).columns) == ["c0", "c1"]
    assert selector.estimator_.feature_names_in_.tolist() == ["c0", "c1"]
    assert selector.get_feature_names_out().tolist() == ["c0", "c1"]
    with pytest.raises(ValueError, match="same order"):
        selector.predict(frame(named(X))[[f"c{j}" for j in (1, 0, 2, 3, 4)]])


def test_a_pipeline_that_picks_strings_by_name(frame):
    columns = {
        "city": np.where(X[:, 0] > 0, "Oslo", "Lima"),
        "age": X[:, 1],
        "pet": np.where(X[:, 2] > 0, "cat", "dog"),
        "note": np.where(X[:, 3] > 0, "", "paid late"),
        "height": X[:, 4],
    }
    picker = make_column_transformer(
        (OneHotEncoder(), ["city", "pet"]),
        (CountVectorizer(), "note"),
        (StandardScaler(), ["age", "height"]),
    )
    target = 4 * (X[:, 0] > 0) + y - 2 * X[:, 0]
    selector = RecursiveSelector(
        make_pipeline(picker, Ridge()), n_features_to_select=2, step=3, **QUICK
    )
    selector.fit(frame(columns), target)
    assert selector.get_feature_names_out().tolist() == ["city", "age"]
    assert selector.estimator_.n_features_in_ == 5
    assert selector.score(frame(columns), target) > 0.95
    changed = frame(columns | {"pet": np.full(len(X), "newt"), "height": 1e9 * X[:, 0]})
    stored = pickle.dumps(selector)
    assert b"permimp._" not in stored
    assert_array_equal(pickle.loads(stored).predict(changed), selector.predict(frame(columns)))


@pytest.mark.parametrize("convert", [np.asarray, sparse.csc_matrix])
@pytest.mark.parametrize(
    "first", [make_column_transformer(("passthrough", [4, 1, 0])), PCA(4, svd_solver="arpack")]
)
def test_columns_that_are_picked_or_counted_keep_their_places(first, convert):
    make = partial(RecursiveSelector, step=3, **QUICK)
    selector = make(make_pipeline(first, Ridge())).fit(convert(X * [3, 3, 1, 1, 1]), y)
    assert selector.get_support(indices=True).tolist() == [0, 1]
    given = selector._model_input(convert(X))
    given = given.toarray() if sparse.issparse(given) else given
    assert_array_equal(given[:, :2], X[:, :2])
    assert not np.ptp(given[:, 2:], axis=0).any()


def test_sequences_and_documents(make):
    sequences = np.stack([X, X], axis=1)
    model = make_pipeline(FunctionTransformer(lambda X: X.mean(axis=1)), Ridge())
    selector = make(model).fit(sequences, y)
    assert_array_equal(selector.transform(sequences), sequences[..., :2])
    assert selector.score(sequences, y) > 0.95
    texts = np.where(y > 0, "good film", "dull film").tolist()
    selector = make(make_pipeline(CountVectorizer(), LogisticRegression())).fit(texts, y > 0)
    assert selector.transform(texts) == texts
    assert selector.score(texts, y > 0) == 1


def test_missing_values_and_the_callers_data(make):
    gaps = np.where(X > 2, np.nan, X)
    given, target = gaps.copy(), y.copy()
    model = make_pipeline(SimpleImputer(copy=False), StandardScaler(copy=False), Ridge())
    assert make(model).fit(given, target).support_[:2].all()
    assert_array_equal(given, gaps)
    assert_array_equal(target, y)


def test_a_model_without_y(make):
    twins = np.column_stack([X[:, 0], X[:, 0] + 0.1 * X[:, 1], X[:, 2:]])
    assert make(GaussianMixture(), feature_groups=None).fit(twins).support_.any()


def test_the_default_metric(make):
    default, chosen = (
        make(LogisticRegression(), scoring=scoring).fit(X, np.digitize(y, [-1, 1]), WEIGHTS)
        for scoring in ("auto", "neg_log_loss")
    )
    assert_same_fit(default, chosen)


def test_the_default_metric_takes_a_class_of_one_row(make):
    labels = np.append(2, y[1:] > 0)
    selector = make(LogisticRegression()).fit(X, labels)
    assert selector.support_[:2].all()
    assert selector.classes_.tolist() == [0, 1, 2]


@pytest.mark.parametrize("scoring", ["roc_auc", lambda model, X, y: model.score(X, y)])
def test_metrics_that_are_no_mean_over_rows(make, scoring):
    assert make(LogisticRegression(), scoring=scoring).fit(X, y > 0).support_[:2].all()


@pytest.mark.parametrize("sampler", [Within(SHOPS), Blocks(5), Conditional(Ridge())])
def test_samplers(make, sampler):
    selector = make(Ridge(), sampler=sampler).fit(X, y)
    assert selector.support_[:2].all()
    assert selector.sampler is sampler


def test_the_column_of_a_sampler_may_be_dropped(make):
    wide = np.column_stack([X, SHOPS])
    by_name, by_value = (make(Ridge(), sampler=Within(s)).fit(wide, y) for s in ("x5", SHOPS))
    assert_same_fit(by_name, by_value)
    assert not by_name.support_[5]


def test_groups_of_columns_stay_whole(make):
    selector = make(Ridge(), feature_groups={"pair": [3, 0]}).fit(X, y)
    assert selector.get_support(indices=True).tolist() == [0, 1, 3]


@pytest.mark.parametrize("routing", [False, True])
def test_metadata_stays_with_its_rows(make, routing):
    Recorder.fits.clear()
    given = {"sample_weight": np.abs(X[:, 0]), "groups": SHOPS, "extra": np.arange(len(X))}
    with config_context(enable_metadata_routing=routing):
        model = Recorder()
        if routing:
            model.set_fit_request(sample_weight=True, extra=True)
            model.set_score_request(sample_weight=True)
        selector = make(model, cv=GroupKFold(2)).fit(X, X[:, 0], **given)
    assert selector.get_support(indices=True).tolist() == [0]
    for fit in Recorder.fits:
        assert_array_equal(fit["sample_weight"], given["sample_weight"][fit["extra"]])
        assert len(fit["extra"]) == 15 * len(set(SHOPS[fit["extra"]]))


def test_groups_reach_a_search(make):
    model = make_pipeline(StandardScaler(), GridSearchCV(Ridge(), {"alpha": [1]}, cv=GroupKFold(2)))
    assert make(model, cv=GroupKFold(2)).fit(X, y, groups=SHOPS).support_[:2].all()


@pytest.mark.parametrize(
    ("kind", "cv"), [(RecursiveSelector, 2), (AllRelevantSelector, ShuffleSplit(2, test_size=0.4))]
)
def test_one_seed_fixes_everything_at_any_n_jobs(kind, cv):
    make = partial(kind, **QUICK)
    state = np.random.get_state()[1:3]
    selector = make(ExtraTreesRegressor(3), cv=cv, algorithm="batched").fit(X, y)
    assert_array_equal(np.append(*state), np.append(*np.random.get_state()[1:3]))
    with parallel_config(backend="loky" if cv == 2 else "threading"):
        again = clone(selector).set_params(n_jobs=2).fit(X, y)
    assert_same_fit(selector, again, 0)
    assert_array_equal(selector.predict(X), again.predict(X))
    assert selector.estimator.random_state is None
    other = clone(selector).set_params(random_state=1).fit(X, y)
    assert not np.array_equal(evidence(selector), evidence(other))


def test_one_progress_bar(make, capsys):
    make(Ridge()).fit(X, y)
    assert not capsys.readouterr().err
    make(Ridge(), verbose=1).fit(X, y)
    shown = capsys.readouterr().err
    assert shown.count("\n") == 1
    assert "100%" in shown.split("\r")[-1]


def test_as_a_step_and_as_the_measured_model(make):
    selector = make(Ridge())
    assert make_pipeline(selector, Ridge()).fit(X, y)[-1].n_features_in_ == 2
    importances = permutation_importance(selector, X, y, random_state=0).importances
    assert_array_equal(importances.any(axis=1), selector.support_)


def test_before_fit(make):
    for method in ("transform", "predict"):
        with pytest.raises(NotFittedError):
            getattr(make(Ridge()), method)(X)
    with pytest.raises(NotFittedError):
        make(Ridge()).plot()


FROZEN = FrozenEstimator(Ridge().fit(X, y))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"feature_groups": {"a": [0, 1], "b": [1]}}, "'a', 'b'.*overlap.*'x1'"),
        ({"feature_groups": "x1"}, "feature_groups"),
        ({"estimator": FROZEN}, "FrozenEstimator"),
        ({"estimator": make_pipeline(StandardScaler(), FROZEN)}, "FrozenEstimator"),
        ({"estimator": np.sum}, "fit method"),
        ({"cv": "prefit"}, "got 'prefit'.*PermutationImportance"),
        ({"cv": "oob"}, "got 'oob'.*PermutationImportance"),
        ({"cv": 1}, "at least 2"),
        ({"scoring": ["r2", "explained_variance"]}, "one metric"),
        ({"scoring": "r3"}, "not a known metric"),
        ({"n_repeats": 0}, "n_repeats"),
        ({"sampler": Blocks(75)}, "smaller length"),
        ({"sampler": Within("shop")}, "unknown column"),
        ({"refit": "yes"}, "refit"),
    ],
)
def test_bad_arguments_are_refused_before_any_fit(make, options, message):
    Recorder.fits.clear()
    with pytest.raises((ValueError, TypeError), match=message):
        make(**{"estimator": Recorder()} | options).fit(X, y)
    assert not Recorder.fits


def test_a_scorer_that_returns_a_dict_is_refused(make):
    with pytest.raises(ValueError, match="one metric"):
        make(Ridge(), scoring=lambda model, X, y: {"a": 0.0, "b": 1.0}).fit(X, y)
