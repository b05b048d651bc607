"""Threads, Ctrl-C and absurd sizes."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import make_data
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import Ridge

import permimp
from permimp import permutation_importance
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
