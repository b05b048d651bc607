"""The rule of RecursiveSelector."""

import numpy as np
import pytest
from helpers import Recorder
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import KFold

from permimp import RecursiveSelector
from permimp._estimators.recursive import FoldCurve, choose_size

X = np.random.RandomState(0).randn(200, 6)
y = X @ [8, 4, 2, 1, 0, 0] + 0.3 * np.random.RandomState(1).randn(200)


def fit(model=None, X=X, y=y, groups=None, **options):
    model, options = Ridge() if model is None else model, {"cv": 2, "random_state": 0} | options
    return RecursiveSelector(model, **options).fit(X, y, groups=groups)


def test_the_curve_is_fitted_on_the_inner_part_and_scored_on_the_fold():
    results, scores = fit(cv=KFold(2)).cv_results_, []
    for train, test in KFold(2).split(X):
        part = train[:50]
        models = {k: Ridge().fit(X[part, :k], y[part]) for k in (1, 2, 3, 4, 6)}
        scores.append([model.score(X[test, :k], y[test]) for k, model in models.items()])
    assert results["n_features"].tolist() == [1, 2, 3, 4, 5, 6]
    assert_allclose(np.delete(results["mean_test_score"], 4), np.mean(scores, axis=0))
    assert_allclose(np.delete(results["std_test_score"], 4), np.std(scores, axis=0))


def test_the_curve_of_pure_noise_promises_nothing():
    noise = np.random.RandomState(0).randn(100, 200)
    assert fit(X=noise, y=y[:100], step=0.5).cv_results_["mean_test_score"].max() < 0


def test_a_list_of_splits_on_rows_that_are_sorted_by_class():
    order = np.argsort(y)
    splits = [(np.arange(k, 200, 2), np.arange(1 - k, 200, 2)) for k in (0, 1)]
    selector = fit(LogisticRegression(), X[order], y[order] > 0, cv=splits)
    assert selector.cv_results_["mean_test_score"][1] > -0.3


def test_smallest_and_best():
    smallest, best = fit(), fit(n_features_to_select="best")
    assert smallest.get_support(indices=True).tolist() == [0, 1, 2, 3]
    assert best.support_.sum() == 1 + best.cv_results_["mean_test_score"].argmax()


def curve(losses, rows=None, by_row=True):
    rows = np.arange(losses.shape[1]) if rows is None else rows
    parts = (losses, np.ones(len(rows))) if by_row else ()
    return FoldCurve("loss", -losses.mean(axis=1), rows, *parts)


@given(st.integers(0, 1000), st.booleans())
def test_one_standard_error_of_the_paired_differences(seed, by_row):
    rng = np.random.RandomState(seed)
    losses = rng.randn(8, 60) + np.linspace(0.6, 0, 8)[:, None] + 9 * rng.randn(60)
    folds = [curve(losses[:, rows], rows, by_row) for rows in np.split(np.arange(60), 4)]
    units = losses if by_row else losses.reshape(8, 4, 15).mean(axis=2)
    gaps = units - units[units.mean(axis=1).argmin()]
    within = gaps.mean(axis=1) <= gaps.std(axis=1, ddof=1) / np.sqrt(units.shape[1])
    assert choose_size(folds, "smallest") == within.argmax()
    assert choose_size(folds, "best") == units.mean(axis=1).argmin()
    if by_row:  # the same rows again are no further evidence
        assert choose_size(9 * folds, "smallest") == within.argmax()


def test_a_count_has_no_curve():
    selector = fit().set_params(n_features_to_select=2).fit(X, y)
    assert selector.ranking_[:4].tolist() == [1, 1, 2, 3]
    assert sorted(selector.ranking_[4:]) == [4, 5]
    assert not hasattr(selector, "cv_results_")
    with pytest.raises(ValueError, match="count"):
        selector.plot()


@pytest.mark.parametrize(
    ("step", "sizes"), [(0.5, [1, 2, 3, 6]), (0.99, [1, 6]), (2, [1, 2, 4, 6]), (9, [1, 6])]
)
def test_steps(step, sizes):
    assert fit(step=step).cv_results_["n_features"].tolist() == sizes


@given(st.integers(1, 5), st.sampled_from([0.2, 0.5, 0.9, 1, 3]))
def test_a_count_is_met_exactly_and_counts_groups(count, step):
    selector = fit(n_features_to_select=count, step=step, feature_groups=[[5, 0]])
    assert_array_equal(selector.get_support(indices=True), [*range(count), 5])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_features_to_select": 6, "feature_groups": [[0, 1]]}, "=6 is more than the 5 groups"),
        ({"n_features_to_select": 1.5}, "'smallest', or 'best'"),
        ({"step": 0}, "step"),
        ({"step": 1.0}, "step"),
        ({"X": X[:6], "y": y[:6]}, "3 training rows.*inner split"),
    ],
)
def test_bad_arguments_are_refused_before_any_fit(options, message):
    Recorder.fits.clear()
    with pytest.raises(ValueError, match=message):
        fit(Recorder(), **options)
    assert not Recorder.fits


def test_the_chart_shows_the_curve_and_the_choice():
    figure = pytest.importorskip("matplotlib.figure").Figure()
    selector, ax = fit(), figure.subplots()
    assert selector.plot(ax=ax) is ax
    figure.draw_without_rendering()
    scores, choice = ax.lines
    assert_array_equal(scores.get_ydata(), selector.cv_results_["mean_test_score"])
    assert choice.get_xdata()[0] == selector.support_.sum()
