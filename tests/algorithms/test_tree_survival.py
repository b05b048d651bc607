"""The trees, forests and boosting of scikit-survival."""

import numpy as np
import pytest
from helpers import assert_like_brute, assert_same, make_data
from numpy.testing import assert_allclose
from sklearn import inspection

from permimp import oob_importance, shapley_values

ensemble = pytest.importorskip("sksurv.ensemble")
tree = pytest.importorskip("sksurv.tree")


def patients():
    X, risk = make_data(n=150, p=3)
    has_event = np.random.RandomState(0).rand(len(X)) < 0.7
    time = np.exp(-risk / 3).round(1) + 1
    return X, np.array([*zip(has_event, time, strict=True)], [("event", "?"), ("time", "f8")])


@pytest.mark.parametrize("low_memory", [False, True])
@pytest.mark.parametrize(
    "model",
    [
        tree.SurvivalTree(),
        tree.ExtraSurvivalTree(),
        ensemble.RandomSurvivalForest(3),
        ensemble.ExtraSurvivalTrees(3),
    ],
    ids=lambda model: type(model).__name__,
)
def test_forests(model, low_memory):
    X, y = patients()
    X[:4, 0] = np.nan
    model.set_params(low_memory=low_memory, random_state=0).fit(X, y)
    result = assert_like_brute(model, X, y, "auto", expect="trees", n_repeats=2)
    assert_same(result, inspection.permutation_importance(model, X, y, n_repeats=2, random_state=0))


@pytest.mark.parametrize(
    "options", [{}, {"loss": "squared"}, {"loss": "ipcwls"}, {"dropout_rate": 0.3}], ids=str
)
def test_boosting(options):
    X, y = patients()
    model = ensemble.GradientBoostingSurvivalAnalysis(n_estimators=5, random_state=0, **options)
    assert_like_brute(model.fit(X, y), X, y, "auto", expect="trees")


def test_shapley_values():
    X, y = patients()
    model = ensemble.RandomSurvivalForest(3, random_state=0).fit(X, y)
    found = shapley_values(model, X[:5], background=X[5:20], algorithm="trees")
    expected = shapley_values(model, X[:5], background=X[5:20], algorithm="brute")
    assert np.ptp(expected.values) > 1
    assert_allclose(found.values, expected.values, atol=1e-9)


def test_out_of_bag():
    X, y = patients()
    model = ensemble.RandomSurvivalForest(4, random_state=0).fit(X, y)
    scores = [
        member.score(np.delete(X, rows, axis=0), np.delete(y, rows))
        for member, rows in zip(model.estimators_, model.estimators_samples_, strict=True)
    ]
    result = oob_importance(model, X, y, random_state=0)
    assert result.algorithm == "trees"
    assert result.baseline == pytest.approx(np.mean(scores))
    assert result.importances_mean.argmax() == 0
    own_score = oob_importance(model, X, y, scoring=lambda m, X, y: m.score(X, y), random_state=0)
    assert_same(result, own_score)
