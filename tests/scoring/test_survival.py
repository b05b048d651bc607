"""The concordance index is scikit-survival's, and is the own score of its models."""

import numpy as np
import pytest
from helpers import assert_same
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn import inspection
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from permimp import permutation_importance
from permimp._scoring.metrics.metric import Target
from permimp._scoring.metrics.ranking import Concordance

OPTIONS = {"n_repeats": 2, "random_state": 0}


def survival_target(event, time):
    return np.array(list(zip(event, time, strict=True)), dtype=[("event", bool), ("time", float)])


RNG = np.random.RandomState(0)
X = RNG.randn(80, 3)
y = survival_target(RNG.rand(80) < 0.7, np.ceil(9 * RNG.exponential(np.exp(-X[:, 0]))))


def draw(seed, n_rows, n_times, step):
    """With steps near the tolerance, a tie of a and b, and of b and c, is not one of a and c."""
    rng = np.random.RandomState(seed)
    event = np.append([True, False], rng.rand(n_rows) < 0.6)
    time = np.append([1, 1], rng.randint(1, n_times + 1, n_rows))
    risks = step * rng.randint(0, 12, (3, n_rows + 2))
    target = Target(survival_target(event, time)[:, None], np.ones(n_rows + 2), None, "predict", 1)
    return event, time, risks, Concordance(target).evaluate(risks[..., None], influence=True)


CASES = given(
    seed=st.integers(0, 999),
    n_rows=st.integers(0, 70),
    n_times=st.sampled_from([1, 4, 1000]),
    step=st.sampled_from([0.3e-8, 0.7e-8, 1.0]),
)


@CASES
def test_against_all_pairs(seed, n_rows, n_times, step):
    event, time, risks, (scores, influence) = draw(seed, n_rows, n_times, step)
    comparable = event[:, None] & ((time[:, None] < time) | ((time[:, None] == time) & ~event))
    n_pairs = comparable.sum(axis=0) + comparable.sum(axis=1)
    for risk, score, values in zip(risks, scores, influence, strict=True):
        lead = risk[:, None] - risk
        right = comparable * np.where(abs(lead) <= 1e-8, 0.5, lead > 0)
        assert score == pytest.approx(right.sum() / comparable.sum())
        expected = 2 * (right.sum(axis=0) + right.sum(axis=1) - score * n_pairs) / n_pairs.mean()
        assert_allclose(values, expected, atol=1e-12)


@CASES
def test_against_scikit_survival(seed, n_rows, n_times, step):
    theirs = pytest.importorskip("sksurv.metrics").concordance_index_censored
    event, time, risks, (scores, _) = draw(seed, n_rows, n_times, step)
    assert_allclose(scores, [theirs(event, time, risk)[0] for risk in risks])


@pytest.mark.parametrize(
    ("module", "name", "settings"),
    [
        ("linear_model", "CoxPHSurvivalAnalysis", {}),
        ("linear_model", "IPCRidge", {}),  # this and the next two predict times
        ("svm", "FastSurvivalSVM", {"rank_ratio": 0.0}),
        ("ensemble", "GradientBoostingSurvivalAnalysis", {"n_estimators": 5, "loss": "squared"}),
        ("tree", "SurvivalTree", {"max_depth": 3}),
    ],
)
def test_it_is_the_own_score(module, name, settings):
    last = getattr(pytest.importorskip(f"sksurv.{module}"), name)(**settings)
    model = make_pipeline(StandardScaler(), last).fit(X, y)
    result = permutation_importance(model, X, y, intervals=True, **OPTIONS)
    assert result._meaning.in_words(result.scoring) == "drop in concordance index"
    assert_same(result, inspection.permutation_importance(model, X, y, **OPTIONS))
    assert result.p_values()[0] < 0.05


def test_a_home_made_model_without_tags_keeps_its_own_score():
    class Risk(pytest.importorskip("sksurv.base").SurvivalAnalysisMixin):
        def fit(self, X, y):
            return self

        def predict(self, X):
            return X[:, 0]

    result = permutation_importance(Risk(), X, y, **OPTIONS)
    assert result.baseline == Risk().score(X, y)
    assert_same(result, inspection.permutation_importance(Risk(), X, y, **OPTIONS))


def test_refusals():
    model = pytest.importorskip("sksurv.linear_model").CoxPHSurvivalAnalysis().fit(X, y)
    with pytest.raises(ValueError, match="structured array"):
        permutation_importance(model, X, y["time"])
    with pytest.raises(ValueError, match="censored"):
        permutation_importance(model, X[~y["event"]], y[~y["event"]])
    with pytest.raises(TypeError, match="sample_weight"):
        permutation_importance(model, X, y, sample_weight=y["time"])
