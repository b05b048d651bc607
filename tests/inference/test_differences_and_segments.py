"""Comparing two groups, measuring segments, and reusing the models of cross_validate."""

import pickle

import numpy as np
import pytest
from helpers import assert_same, make_data, named
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss
from sklearn.model_selection import KFold, cross_validate

from permimp import (
    PermutationImportance,
    drop_column_importance,
    permutation_importance,
    segment_importance,
)
from permimp.samplers import Blocks, Conditional, Within

X, y = make_data(n=300)
MODEL, MSE = Ridge().fit(X, y), "neg_mean_squared_error"
SHOPS = np.array(["north", "south", "west"])[np.arange(300) % 3]


def test_a_difference_is_a_paired_test():
    options = {"sampler": Within(np.arange(300) // 10), "per_row": True, "random_state": 0}
    result = permutation_importance(MODEL, X, y, scoring=MSE, **options)
    by_label = result.row_importances.reshape(30, 10, 5).mean(axis=1)
    expected = stats.ttest_rel(by_label[:, 0], by_label[:, 1], alternative="greater")
    found, reverse = result.difference("x0", "x1"), result.difference("x1", "x0")
    assert found.names == ["x0 - x1"]
    assert found.p_values()[0] == pytest.approx(expected.pvalue)
    assert_allclose(found.row_importances.mean(axis=0), found.importances_mean)
    assert_allclose(found.confidence_interval(), -reverse.confidence_interval()[:, ::-1])
    assert "x0 - x1" in repr(pickle.loads(pickle.dumps(found)))


@pytest.mark.parametrize("sampler", [None, Blocks(10), Conditional()])
@pytest.mark.parametrize("scoring", ["r2", "neg_root_mean_squared_error", "explained_variance"])
def test_groups_that_are_nearly_one_differ_by_little(scoring, sampler):
    options = {"scoring": scoring, "sampler": sampler, "intervals": True, "random_state": 0}
    groups = {"a": [0], "again": [0], "b": [1]}
    result = permutation_importance(MODEL, X, y, feature_groups=groups, **options)
    assert result.difference("a", "again").standard_error[0] < 1e-9 * result.standard_error[0]
    assert result.difference("a", "b").standard_error[0] > result.standard_error[1]
    assert result.difference("a", "b").p_values()[0] < 0.01


def test_differences_over_folds():
    for result in (
        PermutationImportance(Ridge(), random_state=0).fit(X, y).result_,
        drop_column_importance(Ridge(), X, y),
    ):
        found = result.difference("x0", "x2")  # the second is close to 0, and so is its error
        assert found.standard_error[0] == pytest.approx(result.standard_error[0], rel=0.05)
        assert len(found.folds) == 5


def test_a_difference_that_cannot_be_had():
    result = permutation_importance(MODEL, X, y, intervals=False)
    with pytest.raises(ValueError, match="no group named 'x11'. Did you mean 'x1'"):
        result.difference("x0", "x11")
    with pytest.raises(ValueError, match="intervals=False"):
        result.difference("x0", "x1").p_values()


@given(
    seed=st.integers(0, 999),
    scoring=st.sampled_from(["r2", "neg_root_mean_squared_error", "neg_median_absolute_error"]),
    max_samples=st.sampled_from([1.0, 0.7, 40]),
    sampler=st.sampled_from([None, Blocks(7)]),
)
def test_a_segment_gets_what_its_rows_alone_give(seed, scoring, max_samples, sampler):
    rng = np.random.RandomState(seed)
    labels, weights = rng.permutation(SHOPS), rng.rand(300)
    options = {"scoring": scoring, "max_samples": max_samples, "sampler": sampler}
    options |= {"random_state": seed}
    results = segment_importance(MODEL, X, y, labels, sample_weight=weights, **options)
    assert list(results) == ["north", "south", "west"]
    for label, result in results.items():
        rows = np.flatnonzero(labels == label)
        alone = permutation_importance(
            MODEL, X[rows], y[rows], sample_weight=weights[rows], **options
        )
        assert_same(result, alone)
        assert_array_equal(result._errors.plain_variance, alone._errors.plain_variance)
        assert_array_equal(result.rows, rows[alone.rows])


def test_segments_from_a_column(frame):
    data, predict = frame(named(X) | {"shop": SHOPS}), lambda X: np.array(X["c0"], dtype=float)
    ours, expected = (
        segment_importance(predict, data, y, labels, scoring=["r2", MSE], random_state=0)
        for labels in ("shop", SHOPS)
    )
    assert_same(ours["west"]["r2"], expected["west"]["r2"])


@pytest.mark.parametrize("as_function", [False, True])
@pytest.mark.parametrize("task", ["binary", "multiclass"])
def test_each_class_under_log_loss(task, as_function):
    X, y = make_data(task)
    model = LogisticRegression().fit(X, y)
    given = (lambda X: model.predict_proba(X)) if as_function else model
    for label, result in segment_importance(given, X, y, y, scoring="neg_log_loss").items():
        loss = log_loss(y[y == label], model.predict_proba(X[y == label]), labels=model.classes_)
        assert result.baseline == pytest.approx(-loss)
        assert result.standard_error[0] > 0


def test_segments_that_cannot_be_measured_are_named():
    model, labels = LogisticRegression().fit(X, y > 0), SHOPS.copy()
    labels[y > 3], labels[:2], labels[2:10] = "high", "tiny", "short"
    with pytest.warns(UserWarning, match="'high'.*same y.*'short'.*one block.*'tiny'.*Under 5"):
        results = segment_importance(model, X, y > 0, labels, scoring="roc_auc", sampler=Blocks(9))
    assert list(results) == ["north", "south", "west"]
    with pytest.raises(ValueError, match="No segment.*undefined"):
        segment_importance(model, X, y > 0, y > 0, scoring="roc_auc")
    with pytest.raises(ValueError, match="300 rows but labels has 3"):
        segment_importance(model, X, y > 0, [1, 2, 3])
    with pytest.raises(ValueError, match="^scoring='neg_log_loss' needs predict_proba"):
        segment_importance(MODEL, X, y, SHOPS, scoring="neg_log_loss")


FITTED = cross_validate(Ridge(), X, y, cv=7, return_estimator=True, return_indices=True)


def test_the_models_of_cross_validate_are_pooled_as_in_the_wrapper(monkeypatch):
    expected = PermutationImportance(Ridge(), cv=KFold(7), random_state=0).fit(X, y).result_
    monkeypatch.setattr(Ridge, "fit", None)
    result = permutation_importance(FITTED, X, y, random_state=0, per_row=True)
    assert_same(result, expected)
    assert_allclose(result.confidence_interval(), expected.confidence_interval())
    assert result.baseline == pytest.approx(FITTED["test_score"].mean())
    assert_allclose(result.by(np.zeros(300))[0].importances_mean, result.importances_mean)


@pytest.mark.parametrize(
    ("fitted", "n_rows", "message"),
    [
        ({"estimator": FITTED["estimator"]}, 300, "with return_indices=True"),
        ({"indices": FITTED["indices"]}, 300, "with return_estimator=True"),
        (FITTED | {"estimator": [MODEL]}, 300, "1 models for 7 folds"),
        (FITTED, 200, "reach row 299, but X has 200"),
    ],
)
def test_a_dict_that_does_not_fit(fitted, n_rows, message):
    with pytest.raises(ValueError, match=message):
        permutation_importance(fitted, X[:n_rows], y[:n_rows])
