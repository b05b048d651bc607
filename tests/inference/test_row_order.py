"""Errors for rows that are not independent: series, panels, few labels and Conditional's cells."""

import numpy as np
import pytest
from helpers import donors_of
from numpy.testing import assert_allclose
from scipy import fft
from scipy.signal import lfilter
from sklearn.linear_model import Ridge
from sklearn.model_selection import GroupKFold, KFold

from permimp import PermutationImportance, drop_column_importance, permutation_importance
from permimp.samplers import Blocks, Conditional, Shuffle

MSE = "neg_mean_squared_error"
PATIENTS = np.repeat(np.arange(40), 25)


def predict(X):
    return X[:, 0] + 0.3 * X[:, 1]


def series(correlation, n=1024):
    values = np.random.RandomState(0).randn(n, 3)
    values = lfilter([np.sqrt(1 - correlation**2)], [1, -correlation], values, axis=0)
    return values[:, :2], values[:, 0] + values[:, 2]


def panel():
    rng = np.random.RandomState(1)
    values = rng.randn(40, 3)[PATIENTS]
    return values[:, :2], values[:, 0] + values[:, 2] + rng.randn(len(values))


def measure(X, y, model=predict, **options):
    return permutation_importance(model, X, y, **{"scoring": MSE, "random_state": 0} | options)


def in_folds(cv, X, groups=None):
    train, test = zip(*cv.split(X, groups=groups), strict=True)
    return {"estimator": [predict] * len(test), "indices": {"train": train, "test": test}}


def shuffled(X, y):
    order = np.random.RandomState(1).permutation(len(y))
    return X[order], y[order]


def test_the_formula_for_a_series():
    X, y = series(0.9)
    donors = donors_of(Shuffle(), X)
    rises = (X[donors, 0] + 0.3 * X[:, 1] - y) ** 2 - (predict(X) - y) ** 2
    terms = rises.mean(axis=0) + np.bincount(donors.ravel(), rises.ravel()) / len(donors)
    waves = fft.dct(terms.reshape(128, 8).sum(axis=1), norm="ortho")[1:] ** 2 / 8 / 1024
    count = int(1024 / 8 / (waves[:40].mean() / (terms.var(ddof=1) / 1024)))
    result = measure(X, y, n_repeats=4)
    assert 4 < count == result._errors.dof[0] < 40
    expected = waves[:count].mean() - rises.var() / rises.size
    assert result.standard_error[0] ** 2 == pytest.approx(expected)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_samples": 0.5},
        {"sampler": Blocks(2)},
        {"sampler": Conditional()},
        {"scoring": "neg_root_mean_squared_error"},
        {"scoring": "explained_variance", "intervals": True, "n_repeats": 1},
        {"model": in_folds(KFold(3), np.zeros(1024))},
        {"model": in_folds(KFold(3, shuffle=True, random_state=0), np.zeros(1024))},
    ],
)
def test_a_series_is_less_evidence_than_its_rows_in_random_order(options):
    X, y = series(0.9)
    ordered, mixed = measure(X, y, **options), measure(*shuffled(X, y), **options)
    assert ordered.standard_error[1] > 1.4 * mixed.standard_error[1]
    assert not ordered.notes


def test_a_difference_and_a_refit_allow_for_the_order_too():
    X, y = series(0.9)
    for find in (
        lambda X, y: measure(X, y).difference("x0", "x1"),
        lambda X, y: drop_column_importance(Ridge(), X, y, feature_groups=[0], random_state=0),
    ):
        assert find(X, y).standard_error[0] > 1.5 * find(*shuffled(X, y)).standard_error[0]


@pytest.mark.parametrize("by", ["y", "column"])
@pytest.mark.parametrize("cv", [None, KFold(3, shuffle=True, random_state=0)])
def test_rows_that_are_merely_sorted_count_in_full(by, cv):
    X, y = series(0)
    order = np.argsort(y if by == "y" else X[:, 0])
    result = measure(X[order], y[order], predict if cv is None else in_folds(cv, X))
    assert result._errors.dof[0] == 1023


@pytest.mark.parametrize("kind", ["as it is", "with a sorted id", "sorted by class"])
def test_a_panel_without_groups_gets_about_the_errors_by_label(kind):
    X, y = panel()
    labels = PATIENTS
    if kind == "with a sorted id":
        X = np.c_[X[:, 0], (PATIENTS - 20) / 12]
    elif kind == "sorted by class":
        y = 1.0 * (y > 0)
        order = np.argsort(y, kind="stable")
        X, y, labels = X[order], y[order], PATIENTS[order]
    ratio = measure(X, y).standard_error[1] / measure(X, y, groups=labels).standard_error[1]
    assert 0.6 < ratio < 1.6


def test_a_column_that_is_constant_in_a_few_runs_is_not_taken_as_sorted():
    X, y = panel()
    X[:, 1] = np.repeat([0.3, -1.2, 0.8, 1.5, -0.4], 200)
    assert measure(X, y + 3 * X[:, 1])._errors.dof[1] < 64


def test_labels_count_from_five_and_fewer_give_no_errors():
    X, y = panel()
    assert_allclose(measure(X, y, groups=PATIENTS % 5)._errors.dof, 4)
    selector = PermutationImportance(Ridge(), random_state=0).fit(X, y, groups=PATIENTS % 4)
    assert selector.support_[0]
    for result in (measure(X, y, groups=PATIENTS % 4), selector.result_):
        assert result.standard_error is None
        for ask in (result.p_values, result.difference("x0", "x1").confidence_interval):
            with pytest.raises(ValueError, match="these rows have 4.*at least 5"):
                ask()


@pytest.mark.parametrize("n_labels", [5, 10, 20])
def test_folds_of_few_labels_have_errors_only_together(n_labels):
    X, y = panel()
    labels = PATIENTS * n_labels // 40
    result = measure(X, y, in_folds(GroupKFold(5), X, labels), groups=labels)
    assert all(fold.standard_error is None for fold in result.folds)
    assert result.standard_error[0] > 2 * measure(*shuffled(X, y)).standard_error[0]
    assert result._errors.dof.max() < n_labels


def test_a_rare_class_leaves_few_degrees_of_freedom():
    X, y = series(0, n=300)
    result = measure(X, y >= np.sort(y)[-10], scoring="roc_auc")
    assert 9 < result._errors.dof[0] < 10


def test_cells_that_differ_in_what_predicts_a_column_do_not_make_it_significant():
    rng = np.random.RandomState(0)
    X = rng.randn(400, 3)
    y = 3 * X[:, 1] + rng.randn(400) / 100
    X[:, 0] = X[:, 1] + X[:, 0] / 1000  # y owes nothing to this near copy
    options = {"sampler": Conditional(), "feature_groups": [0], "n_repeats": "exact"}
    result = measure(X, y, lambda X: 3 * X[:, 0], **options)
    assert result.importances_mean[0] > 1.7 * np.sqrt(result._errors.plain_variance[0])
    assert result.p_values()[0] > 0.1


def test_a_dependence_that_one_fold_misses_is_withheld_and_named():
    X = np.random.RandomState(0).randn(2000, 4)
    X[:1000, 1] = np.sign(X[:1000, [0, 2, 3]]).prod(axis=1) + X[:1000, 1] / 9
    result = measure(
        X, predict(X), in_folds(KFold(2), X), sampler=Conditional(), feature_groups=[1]
    )
    assert np.isnan(result.p_values("holm")).all()
    assert "predict more of 'x1'" in repr(result)
