"""The default folds, and the caller's own: sorted, grouped and ordered rows, and small parts."""

from functools import partial

import numpy as np
import pytest
from helpers import assert_same
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.signal import lfilter
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_diabetes
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import r2_score, roc_auc_score
from sklearn.model_selection import (
    GroupKFold,
    KFold,
    LeaveOneGroupOut,
    LeaveOneOut,
    TimeSeriesSplit,
    cross_val_predict,
    cross_validate,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from permimp import (
    AllRelevantSelector,
    PermutationImportance,
    RecursiveSelector,
    drop_column_importance,
    permutation_importance,
)
from permimp._data import Dataset
from permimp._refitting.folds import default_folds
from permimp.samplers import Conditional

MSE = "neg_mean_squared_error"
SELECTORS = {
    "permutation": partial(PermutationImportance, random_state=0),
    "relevant": partial(AllRelevantSelector, n_repeats=2, random_state=0),
    "recursive": partial(RecursiveSelector, n_repeats=2, step=0.5, random_state=0),
}
every_selector = pytest.mark.parametrize("make", SELECTORS.values(), ids=SELECTORS)


def measured(model, X, y, groups=None, weights=None, **options):
    selector = PermutationImportance(model, refit=False, random_state=0, **options)
    return selector.fit(X, y, weights, groups).result_


def booster(**options):
    lightgbm = pytest.importorskip("lightgbm")
    options = {"n_estimators": 20, "learning_rate": 0.25, "num_leaves": 12} | options
    return lightgbm.LGBMRegressor(n_jobs=1, verbose=-1, **options)


def linear_table(n_rows, n_columns=3, noise=0.5):
    rng = np.random.RandomState(0)
    X = rng.randn(n_rows, n_columns)
    return X, X[:, 0] + 0.5 * X[:, 1] + noise * rng.randn(n_rows)


# The default rule


@given(st.integers(10, 300), st.integers(2, 7), st.integers(1, 4), st.integers(0, 99))
def test_default_folds_share_out_each_class(n_rows, n_folds, n_classes, seed):
    rng = np.random.RandomState(seed)
    y = rng.geometric(0.7, n_rows).clip(max=n_classes)
    data = Dataset.check(np.zeros((n_rows, 1)), y)
    folds = default_folds(LogisticRegression(), data, n_folds, rng if seed % 2 else None)
    assert_array_equal(np.sort(np.concatenate([test for _, test in folds])), range(n_rows))
    assert np.ptp([len(test) for _, test in folds]) <= 1
    counts = [np.bincount(y[test], minlength=5) for _, test in folds]
    assert np.ptp(counts, axis=0).max() <= 1


@pytest.mark.parametrize(("n_labels", "n_folds"), [(3, 3), (40, 5)])
def test_default_folds_keep_labels_whole_and_spread_a_rare_class(n_labels, n_folds):
    labels = np.random.RandomState(0).randint(n_labels, size=400)
    y = labels % 8 == 0
    folds = default_folds(LogisticRegression(), Dataset.check(labels[:, None], y, groups=labels))
    assert len(folds) == n_folds
    for train, test in folds:
        assert set(labels[train]).isdisjoint(labels[test])
        assert y[test].any() or n_labels == 3


def test_a_target_that_wanders_gets_one_run_for_each_fold():
    X, y = linear_table(1000)

    def n_runs(target):
        _, test = default_folds(Ridge(), Dataset.check(X, target))[2]
        return 1 + (np.diff(test) > 1).sum()

    assert n_runs(X[:, 1].cumsum()) == 1
    assert n_runs(y) == n_runs(np.sort(y)) == n_runs(y[X[:, 0].argsort()]) == 5


def test_a_patients_id_gains_nothing():
    patients = np.random.RandomState(0).permutation(np.repeat(np.arange(40), 25))
    X, y = linear_table(1000)
    X[:, 2] = patients
    y += 1.5 * np.random.RandomState(1).randn(40)[patients]
    result = drop_column_importance(booster(), X, y, groups=patients)
    assert result.importances_mean[2] < 0.02 < result.importances_mean[0]


def test_diabetes_sorted_by_y():
    X, y = load_diabetes(return_X_y=True)
    order = np.argsort(y)
    result = measured(Ridge(alpha=0.01), X[order], y[order])
    assert set(np.argsort(result.importances_mean)[-2:]) == {2, 8}  # bmi and s5
    assert result.baseline > 0.4
    assert not result.notes


def test_rows_sorted_by_a_column():
    X, y = linear_table(1000)
    order = np.argsort(X[:, 0])
    assert measured(booster(), X[order], y[order], scoring=MSE).importances_mean[0] > 1.6


@every_selector
def test_autocorrelated_noise_is_not_kept(make):
    rng = np.random.RandomState(0)
    series = lfilter([np.sqrt(1 - 0.9**2)], [1, -0.9], rng.randn(1000, 11), axis=0)
    X, y = series[:, :10], series[:, [0, 1, 10]].sum(axis=1)
    support = make(booster(n_estimators=10), refit=False).fit(X, y).support_
    assert support[:2].all()
    assert support[2:].sum() <= 2


# Donors for what the parts hide

PATIENTS = np.repeat(np.arange(12), 10)


def visits():
    """The columns are an age that is worth 2, a measurement, and the patient's id."""
    rng = np.random.RandomState(0)
    ages = rng.randn(12)
    X = np.column_stack([(ages / ages.std())[PATIENTS], rng.randn(120), PATIENTS])
    return X, X[:, 0] + 0.5 * X[:, 1] + 0.3 * rng.randn(12)[PATIENTS] + 0.3 * rng.randn(120)


def with_encoded_id(model):
    encoder = OneHotEncoder(handle_unknown="ignore")
    return make_pipeline(make_column_transformer((encoder, [2]), remainder="passthrough"), model)


BY_PATIENT = {"cv": LeaveOneGroupOut(), "groups": PATIENTS}


@pytest.mark.parametrize("form", ["number", "text", "dummies", "sparse dummies"])
def test_an_age_is_measured_and_an_id_is_not(form):
    X, y = visits()
    model = with_encoded_id(Ridge())
    if form == "text":
        X = X.astype(object)
        X[:, 2] = [f"patient {number}" for number in PATIENTS]
    elif form != "number":
        X = np.column_stack([X[:, :2], np.eye(12)[PATIENTS]])
        X = sparse.csr_array(X) if form == "sparse dummies" else X
        model = Ridge()
    result = measured(model, X, y, scoring=MSE, **BY_PATIENT)
    assert result.importances_mean[0] > 1
    assert result.p_values()[0] < 0.05
    assert_allclose(result.importances[2:], 0, atol=1e-12)


@pytest.mark.parametrize("algorithm", ["linear", "batched", "brute"])
def test_donors_from_all_rows_have_the_known_answer(algorithm):
    X, y = visits()
    options = {"scoring": MSE, "n_repeats": "exact", "algorithm": algorithm}
    result = measured(Ridge(), X[:, :2], y, **options, **BY_PATIENT)
    model = Ridge().fit(X[10:, :2], y[10:])
    errors = model.predict(X[:10, :2]) - y[:10]
    shuffled = errors[:, None] + model.coef_[0] * (X[:, 0] - X[0, 0])
    assert result.algorithm == algorithm
    assert_allclose(result.importances[0, 0], np.mean(shuffled**2) - np.mean(errors**2))


def test_frames_get_the_same_donors(frame):
    X, y = visits()
    table = frame({"age": X[:, 0], "dose": X[:, 1], "id": np.char.add("p", PATIENTS.astype(str))})
    model = with_encoded_id(Ridge(tol=1e-12))
    options = {"cv": [(np.arange(10, 120), np.arange(10))]}
    result = measured(model, table, y, **options)
    assert_same(result, measured(model, X, y, groups=PATIENTS, **options), 1e-6)
    assert result.importances[0].all()


def test_donors_from_all_rows_serve_any_scorer_and_given_folds():
    X, y = visits()
    X = X[:, :2]
    expected = measured(Ridge(), X, y, scoring=MSE, **BY_PATIENT)

    def scorer(model, X, y):
        return -np.mean((model.predict(X) - y) ** 2)

    result = measured(Ridge(), X, y, scoring=scorer, intervals=True, **BY_PATIENT)
    assert_same(result, expected)
    assert result.p_values()[0] < 0.05
    folds = cross_validate(Ridge(), X, y, return_estimator=True, return_indices=True, **BY_PATIENT)
    result = permutation_importance(folds, X, y, scoring=MSE, random_state=0, per_row=True)
    assert_same(result, expected)
    assert_allclose(result.row_importances.mean(axis=0), result.importances_mean)
    early = measured(Ridge(), X, y, scoring=MSE, tol=0.1, **BY_PATIENT)
    assert_allclose(early.importances_mean, expected.importances_mean, rtol=0.3)


@every_selector
@pytest.mark.parametrize("cv", [LeaveOneGroupOut(), GroupKFold(5)])
def test_an_age_is_kept(make, cv):
    X, y = visits()
    rows = slice(50 if isinstance(cv, GroupKFold) else None)  # as many labels as folds
    selector = make(Ridge(), cv=cv).fit(X[rows, :2], y[rows], groups=PATIENTS[rows])
    assert sorted(selector.order_) == ["x0", "x1"]
    assert isinstance(cv, GroupKFold) or selector.support_[0]


@pytest.mark.parametrize("test_size", [7, 1])
def test_a_season_under_short_forward_folds(test_size):
    X, y = linear_table(730)
    X[:, 2] = np.sin(2 * np.pi * np.arange(730) / 365)
    result = measured(Ridge(), X, y + 3 * X[:, 2], cv=TimeSeriesSplit(test_size=test_size))
    assert result.importances_mean.argmax() == 2


def test_r2_is_against_all_held_out_rows_if_the_parts_hide_y():
    X, y = linear_table(200)
    X, y = X[np.argsort(y)], np.sort(y)
    result = measured(Ridge(), X, y, cv=KFold(5))
    assert (result.scoring, result.algorithm) == ("r2", "linear")
    assert_allclose(result.baseline, r2_score(y, cross_val_predict(Ridge(), X, y, cv=KFold(5))))
    assert result.importances_mean.argmax() == 0
    assert_allclose(drop_column_importance(Ridge(), X, y, cv=KFold(5)).baseline, result.baseline)


# Parts that cannot be scored alone


@every_selector
def test_leave_one_out(make):
    X, y = linear_table(20, noise=0.1)
    assert make(Ridge(), cv=LeaveOneOut()).fit(X, y).support_[0]


def test_leave_one_out_scores_all_predictions_together():
    X, y = linear_table(20)
    result = measured(Ridge(), X, y, cv=LeaveOneOut(), n_repeats="exact")
    predicted = cross_val_predict(Ridge(), X, y, cv=LeaveOneOut())
    slopes = [Ridge().fit(X[train], y[train]).coef_[0] for train, _ in LeaveOneOut().split(X)]
    shuffled = predicted + slopes * (X[:, :1] - X[:, 0])  # donors × rows
    assert_allclose(result.baseline, r2_score(y, predicted))
    assert_allclose(
        result.importances[0], result.baseline - np.mean([r2_score(y, p) for p in shuffled])
    )
    assert result.groups == {"x0": [0], "x1": [1], "x2": [2]}
    assert result.p_values()[0] < 0.05
    dropped = drop_column_importance(Ridge(), X, y, cv=LeaveOneOut(), feature_groups=[0])
    without = r2_score(y, cross_val_predict(Ridge(), X[:, 1:], y, cv=LeaveOneOut()))
    assert_allclose(dropped.importances_mean, result.baseline - without)


def test_leave_one_out_with_other_options():
    X, y = linear_table(12, noise=0.1)
    for options in (
        {"tol": 0.1},
        {"scoring": lambda model, X, y: -abs(model.predict(X) - y).mean()},
    ):
        assert measured(Ridge(), X, y, cv=LeaveOneOut(), **options).importances_mean.argmax() == 0
    for options in ({"max_time": 9}, {"sampler": Conditional()}):
        with pytest.raises(ValueError, match="too small.*larger parts"):
            measured(Ridge(), X, y, cv=LeaveOneOut(), **options)


def test_parts_of_one_class_under_roc_auc():
    X, _ = visits()
    y = np.where(X[:, 0] > np.median(X[:, 0]), "ill", "well")
    model = with_encoded_id(LogisticRegression())
    result = measured(model, X, y, scoring="roc_auc", **BY_PATIENT)
    scores = cross_val_predict(model, X, y, method="decision_function", **BY_PATIENT)
    assert_allclose(result.baseline, roc_auc_score(y, scores))
    assert result.importances_mean[0] > 0.3
    assert result.importances_mean[2] == 0


@pytest.mark.parametrize("cv", [2, "prefit"])
@pytest.mark.parametrize("tol", [None, 0.1])
def test_a_sample_keeps_every_class(cv, tol):
    X, y = linear_table(5000, noise=0.1)
    y = y > np.quantile(y, 0.998)
    model = LogisticRegression().fit(X, y)
    result = measured(model, X, y, cv=cv, scoring="roc_auc", max_samples=200, tol=tol)
    assert result.baseline > 0.9
    assert len(result.rows) == (400 if cv == 2 else 200)


# Rows of weight 0


@every_selector
@pytest.mark.parametrize("cv", [None, KFold(2), "list"])
def test_rows_of_weight_zero_are_as_if_absent(make, cv):
    X, y = linear_table(120)
    weights = np.arange(120) % 3.0
    X[weights == 0] = 999
    real = weights > 0
    splits = [list(KFold(2).split(rows)) if cv == "list" else cv for rows in (X, X[real])]
    selector = make(Ridge(), cv=splits[0]).fit(X, y, weights)
    expected = make(Ridge(), cv=splits[1]).fit(X[real], y[real], weights[real])
    assert selector.order_ == expected.order_
    assert_allclose(selector.predict(X), expected.predict(X))
    if hasattr(selector, "result_"):
        assert_same(selector.result_, expected.result_)
        assert_array_equal(np.sort(selector.result_.rows), np.flatnonzero(real))


def test_rows_of_weight_zero_with_a_fitted_model_and_in_drop_column():
    X, y = linear_table(120)
    weights = np.arange(120) % 2
    model = Ridge().fit(X, y)
    X[::2] = 999
    expected = measured(model, X[1::2], y[1::2], cv="prefit")
    assert_same(measured(model, X, y, weights=weights, cv="prefit"), expected)
    expected = drop_column_importance(model, X[1::2], y[1::2])
    assert_same(drop_column_importance(model, X, y, sample_weight=weights), expected)


def test_one_narrow_part_does_not_inflate_r2():
    rng = np.random.RandomState(0)
    shops = np.arange(800) // 100
    levels = np.array([-3, -0.5, 0, 0.2, 0.4, 3, -3.2, 2.8])
    X = np.column_stack([levels[shops], rng.randn(800)])
    y = X.sum(axis=1) + rng.randn(800) / 2
    result = PermutationImportance(Ridge(), random_state=0).fit(X, y, groups=shops).result_
    assert result.importances_mean[1] == pytest.approx(2 / y.var(), rel=0.2)


@pytest.mark.parametrize("n_odd", [1, 2, 5])
def test_a_few_stray_labels_do_not_spoil_a_balanced_model(n_odd):
    rng = np.random.RandomState(0)
    X = rng.randn(400, 5)
    y = np.where(2 * X[:, 0] + X[:, 1] + rng.randn(400) > 0, "yes", "no")
    y[5 + 37 * np.arange(n_odd)] = "odd"
    model = LogisticRegression(class_weight="balanced")
    selector = RecursiveSelector(model, step=2, n_repeats=2, random_state=0).fit(X, y)
    assert selector.support_[:2].all()


def test_a_class_that_lies_in_one_label_stays_in_the_inner_fit():
    rng = np.random.RandomState(0)
    X = rng.randn(400, 3)
    y = np.where(X[:, 0] + rng.randn(400) / 2 > 0, "yes", "no")
    y[:12] = "odd"
    selector = RecursiveSelector(LogisticRegression(class_weight="balanced"), random_state=0)
    assert selector.fit(X, y, groups=np.arange(400) // 20).support_[0]
