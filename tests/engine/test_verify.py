"""The caller's own object and scorer overrule any mistake in the parts, at every entry point."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from helpers import assert_same, make_data
from joblib import parallel_config
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import inspection
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import Ridge
from sklearn.metrics import d2_tweedie_score, make_scorer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import permimp
from permimp._algorithms import OutputRequest, choose
from permimp._algorithms.linear.additive import Linear
from permimp._data import as_table
from permimp._models.model import Model
from permimp._models.pipelines import cut
from permimp._scoring.tallies.scores import RowTally

X, y = make_data(n=200)
SEED = {"random_state": 0}


def misread_when_shuffled():
    """Return a linear model, but for one ordinary row once its first value has been replaced."""
    model = Ridge().fit(X, y)
    usual = model.predict
    row = X[np.argsort(np.abs(X).sum(axis=1))[3]].copy()

    def predict(X):
        return usual(X) + 9 * ((X[:, 1:] == row[1:]).all(axis=1) & (X[:, 0] != row[0]))

    model.predict = predict
    return model


def test_a_known_model_predicts_all_rows_twice():
    model = Ridge().fit(X, y)
    sizes = []
    model.predict = lambda X: sizes.append(len(X)) or Ridge.predict(model, X)
    result = permimp.permutation_importance(model, X, y, **SEED)
    assert result.algorithm == "linear"
    assert sizes.count(len(X)) == 2
    assert len(sizes) == 3  # the third call is the probe of rare values


@pytest.mark.parametrize("scoring", [None, "r2", "explained_variance"])
def test_a_real_shuffle_overrules_the_algorithm(scoring):
    model = misread_when_shuffled()
    result = permimp.permutation_importance(model, X, y, scoring=scoring, **SEED)
    assert_same(result, inspection.permutation_importance(model, X, y, scoring=scoring, **SEED))
    assert result.algorithm == "batched"
    assert "differs from that of a real shuffle" in result.notes[0]


class Unread(RegressorMixin, BaseEstimator):
    """A model without a fast path, which notes the size of each batch."""

    def fit(self, X, y):
        self.sizes_ = []
        return self

    def predict(self, X):
        self.sizes_.append(len(X))
        return 2 * X[:, 0] + X[:, 1]


@pytest.mark.parametrize(("n_repeats", "n_whole"), [(5, 11), (16, 34)])
def test_a_short_job_makes_its_real_shuffle_on_a_sample(n_repeats, n_whole):
    X, y = make_data(n=5000, p=2)
    model = Unread().fit(X, y)
    result = permimp.permutation_importance(model, X, y, n_repeats=n_repeats, **SEED)
    assert model.sizes_.count(len(X)) == n_whole
    assert sum(model.sizes_) < (n_whole + 0.6) * len(X)
    assert_same(result, inspection.permutation_importance(model, X, y, n_repeats=n_repeats, **SEED))


def test_a_sample_overrules_a_wrong_way_of_scoring():
    X, y = make_data(n=5000, p=2)
    model = Unread().fit(X, y)
    real_rises = RowTally._rises

    def wrong_rises(tally, block):
        rises, rows = real_rises(tally, block)
        return 2 * rises, rows

    with mock.patch.object(RowTally, "_rises", wrong_rises):
        result = permimp.permutation_importance(model, X, y, **SEED)
    assert result.algorithm == "brute"
    assert_same(result, inspection.permutation_importance(model, X, y, **SEED))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scoring", ["neg_log_loss", "balanced_accuracy", "roc_auc"])
@pytest.mark.parametrize("weighted", [False, True])
def test_no_scorer_gets_a_sample_that_lacks_a_class_or_weight(scoring, weighted):
    X, y = make_data(n=5000, p=2)
    model = QuadraticDiscriminantAnalysis().fit(X, y > 0)
    is_rare = np.arange(len(X)) % 1000 == 3
    options = SEED | {"scoring": scoring, "sample_weight": 1.0 * is_rare if weighted else None}
    labels = np.arange(len(X)) % 2000 < 1000 if weighted else is_rare
    result = permimp.permutation_importance(model, X, labels, **options)
    assert result.algorithm == "batched"
    assert_same(result, inspection.permutation_importance(model, X, labels, **options))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", ["amounts", "classes"])
def test_no_scorer_gets_a_sample_that_lacks_the_rare_targets(kind):
    X, _ = make_data(n=5000, p=2)
    is_rare = np.arange(len(X)) % 1000 == 3
    if kind == "amounts":
        inputs = lambda X: np.exp(X[:, 0]) / 99, X, 2.5 * is_rare
        scoring = make_scorer(d2_tweedie_score, power=1)
    else:
        inputs = lambda X: np.digitize(X[:, 0], [0, 1]), X, np.where(is_rare, 2, X[:, 0] > 0)
        scoring = "balanced_accuracy"
    result = permimp.permutation_importance(*inputs, scoring=scoring, n_repeats=2, **SEED)
    assert result.algorithm == "batched"
    assert result.importances[0].all()


def test_a_brief_probe_still_finds_columns_that_are_mixed_up(monkeypatch):
    model = make_pipeline(StandardScaler(), Ridge()).fit(X, y)
    request = OutputRequest(Model(model), as_table(X), ["predict"], brief_probes=True)
    assert choose(request).name == "pipeline+linear"
    monkeypatch.setattr(cut, "_inputs_of_outputs", lambda step, n: np.roll(np.arange(n), 1))
    assert "pipeline" not in choose(request).name


def measure_stream(model, **options):
    stream = permimp.IncrementalImportance(model, scoring="neg_mean_squared_error", **options)
    return stream.set_params(**SEED).partial_fit(X, y).result_


METHODS = {
    "exact": lambda m, **o: permimp.permutation_importance(m, X, y, n_repeats="exact", **o),
    "group only": lambda m, **o: permimp.group_only_importance(
        m, X, y, feature_groups=[[1, 2, 3, 4]], **SEED, **o
    ),
    "multipass": lambda m, **o: permimp.multipass_importance(m, X, y, **SEED, **o),
    "covered": lambda m, **o: permimp.covered_importance(m, X, y, **SEED, **o),
    "shapley": lambda m, **o: permimp.shapley_importance(m, X, y, **SEED, **o),
    "partial dependence": lambda m, **o: permimp.partial_dependence_importance(m, X, **o),
    "stream": measure_stream,
}


@pytest.mark.parametrize("method", METHODS)
def test_every_method_takes_an_algorithm(method):
    model = Ridge().fit(X, y)
    fast = METHODS[method](model)
    slow = METHODS[method](model, algorithm="brute")
    assert (fast.algorithm, slow.algorithm) == ("linear", "brute")
    assert_same(fast, slow)
    with pytest.raises(ValueError, match="algorithm must be one of"):
        METHODS[method](model, algorithm="quick")


@pytest.mark.parametrize("method", METHODS)
def test_every_method_notices_an_algorithm_that_ignores_the_donors(method, monkeypatch):
    model = Ridge().fit(X, y)
    expected = METHODS[method](model, algorithm="brute")
    blocks = Linear.blocks

    def halved(self, groups, rows, donors):  # the probe does not go through ``blocks``
        return blocks(self, groups, rows, np.where(rows % 2, donors, rows))

    monkeypatch.setattr(Linear, "blocks", halved)
    result = METHODS[method](model)
    assert result.algorithm == "batched"
    assert_same(result, expected)


def test_a_wrong_metric_is_replaced_by_the_real_scorer(monkeypatch):
    finish = RowTally.finish
    monkeypatch.setattr(
        RowTally, "finish", lambda self: replace(found := finish(self), drops=2 * found.drops)
    )
    model = Ridge().fit(X, y)
    result = permimp.permutation_importance(model, X, y, scoring="r2", **SEED)
    assert result.algorithm == "brute"
    assert "real scorer" in result.notes[-1]
    assert_same(result, inspection.permutation_importance(model, X, y, scoring="r2", **SEED))
    with pytest.raises(ValueError, match="not the mean of per-row losses"):
        permimp.permutation_importance(model, X, y, n_repeats="exact")


def test_a_search_is_called_itself_and_not_its_best_model(monkeypatch):
    search = GridSearchCV(Ridge(), {"alpha": [1.0]}, cv=2).fit(X, y)

    def predict(self, X):
        return self.best_estimator_.predict(X) / 2

    monkeypatch.setattr(GridSearchCV, "predict", predict)
    result = permimp.permutation_importance(search, X, y, scoring="r2", **SEED)
    assert result.algorithm == "batched"
    assert_same(result, inspection.permutation_importance(search, X, y, scoring="r2", **SEED))


def test_a_named_algorithm_that_fails_the_check_is_an_error():
    with pytest.raises(ValueError, match="'linear' does not apply: its drop in r2 differs"):
        permimp.permutation_importance(misread_when_shuffled(), X, y, algorithm="linear", **SEED)


@pytest.mark.parametrize("misread", [False, True])
def test_the_check_beside_the_work_decides_as_the_one_before_it(misread):
    X, y = make_data(n=10_000)
    model = RandomForestRegressor(3, max_depth=4, random_state=0).fit(X[:200], y[:200])
    usual = model.predict
    model.predict = lambda rows: usual(rows) + 9 * misread * (rows[:, 1] == X[77, 1])
    with parallel_config(backend="threading"):
        one, two = (permimp.permutation_importance(model, X, y, n_jobs=n, **SEED) for n in (1, 2))
    assert one.algorithm == two.algorithm == ("batched" if misread else "trees")
    assert_array_equal(one.importances, two.importances)
    assert_allclose(one.standard_error, two.standard_error)
