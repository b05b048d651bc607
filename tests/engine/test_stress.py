"""Threads, Ctrl-C and absurd sizes."""

import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from helpers import make_data
from numpy.testing import assert_array_equal
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestRegressor, VotingRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from threadpoolctl import threadpool_info

import permimp
from permimp import permutation_importance
from permimp._models.wrappers import is_thread_safe
from permimp._scoring.tallies.scores import RowTally
from permimp._utils.workers import Workers, stop_if_cancelled

X, y = make_data()


def test_warnings_are_never_switched_off():
    """If they were, even for a moment, another thread could leave them so."""
    before, seen = list(warnings.filters), []

    def model(X):
        seen.append(list(warnings.filters))
        return X[:, 0]

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: permutation_importance(model, X, y, scoring="r2"), range(8)))
    for filters in [*seen, warnings.filters]:
        assert not [entry for entry in filters if entry[0] == "ignore" and entry not in before]


class OneAtATime(TransformerMixin, BaseEstimator):
    """A step that must not be in two threads at once."""

    busy = threading.Lock()
    clashes = 0

    def fit(self, X, y=None):
        self.n_features_in_ = X.shape[1]
        return self

    def transform(self, X):
        if not self.busy.acquire(blocking=False):
            OneAtATime.clashes += 1
            return X
        time.sleep(0.005)
        self.busy.release()
        return X


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (CalibratedClassifierCV(HistGradientBoostingClassifier(), cv=KFold(2)), True),
        (make_pipeline(FunctionTransformer(np.log1p), Ridge()), True),
        (make_pipeline(FunctionTransformer(lambda X: X), Ridge()), False),
        (VotingRegressor([("own", make_pipeline(OneAtATime(), Ridge()))]), False),
        (FrozenEstimator(make_pipeline(OneAtATime(), Ridge()).fit(X, y)), False),
        (type("Subclass", (Ridge,), {})(), False),
        (np.sum, False),
    ],
)
def test_which_models_may_predict_in_two_threads(model, expected):
    assert is_thread_safe(model) == expected


def test_an_unknown_step_is_called_by_one_thread_at_a_time(monkeypatch):
    monkeypatch.setattr("permimp._utils.workers.cpu_count", lambda: 2)
    X, y = make_data(n=10_000)
    forest = RandomForestRegressor(2, max_depth=4, random_state=0)
    model = make_pipeline(OneAtATime(), forest).fit(X[:300], y[:300])
    result = permutation_importance(model, X, y, n_repeats=10, n_jobs=2)
    assert result.algorithm == "pipeline+trees"
    assert not OneAtATime.clashes


def test_threads_that_share_a_model_change_no_number_and_no_setting(monkeypatch):
    monkeypatch.setattr("permimp._utils.workers.cpu_count", lambda: 2)
    X, y = make_data("binary", n=10_300)
    model = CalibratedClassifierCV(HistGradientBoostingClassifier(max_iter=3), cv=2)
    measure = partial(permutation_importance, model.fit(X[:300], y[:300]), X[300:], y[300:])
    one = measure(random_state=0)
    before = list(warnings.filters), threadpool_info()
    two = measure(random_state=0, n_jobs=2)
    assert two.algorithm == "composite(trees)"
    assert_array_equal(one.importances, two.importances)
    assert_array_equal(one.standard_error, two.standard_error)
    assert (warnings.filters, threadpool_info()) == before


def test_settings_come_back_when_two_threads_restore_them_out_of_turn():
    before = list(warnings.filters)
    steps = [threading.Event() for _ in range(3)]

    def work(task):
        if task == 1:
            steps[0].wait(30)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", BytesWarning)
            steps[task].set()
            steps[task + 1].wait(30)
        steps[2].set()

    list(Workers(2).map(work, [0, 1], threads=True))
    assert warnings.filters == before


def test_threads_stop_when_their_caller_is_interrupted():
    started, outcomes = threading.Event(), []
    ended = threading.Event()

    def work(task):
        if task == 0:
            started.wait(30)
            raise KeyboardInterrupt
        started.set()
        try:
            for _ in range(3000):
                threading.Event().wait(0.01)
                stop_if_cancelled()
            outcomes.append("finished")
        finally:
            ended.set()

    with pytest.raises(KeyboardInterrupt):
        list(Workers(2).map(work, [0, 1], threads=True))
    assert ended.wait(60)
    assert outcomes == []


def test_a_task_looks_for_an_interrupt_before_each_block(monkeypatch):
    events, add = [], RowTally.add
    monkeypatch.setattr("permimp._engine.loop.stop_if_cancelled", lambda: events.append("look"))
    monkeypatch.setattr(RowTally, "add", lambda *args: events.append("add") or add(*args))
    permutation_importance(RandomForestRegressor(2).fit(X, y), X, y, n_repeats=40)
    assert events.count("add") > 1
    assert "addadd" not in "".join(events)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"feature_groups": [range(10**9)]}, "position 5.*out of range"),
        ({"feature_groups": range(10**30)}, "position 5.*out of range"),
        ({"n_repeats": 10**400}, r"1\.0e\+400 values.*n_repeats"),
        ({"sample_weight": np.full(len(y), 1e308)}, "sample_weight.*overflow"),
    ],
)
@pytest.mark.parametrize("method", [permutation_importance, permimp.group_only_importance])
def test_absurd_sizes_are_refused(method, options, message):
    with pytest.raises(ValueError, match=message):
        method(Ridge().fit(X, y), X, y, **options)
