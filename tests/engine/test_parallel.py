"""Workers, progress and memory."""

import os
import subprocess
import sys
import threading
import tracemalloc
from contextlib import contextmanager

import numpy as np
import pytest
from helpers import make_data
from joblib import parallel_config
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import config_context
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeRegressor
from threadpoolctl import threadpool_info, threadpool_limits

from permimp import PermutationImportance, permutation_importance
from permimp._utils.workers import Workers
from permimp.samplers._draws import Shuffles

X, y = make_data("binary", n=2100)
MODELS = {
    "trees": RandomForestClassifier(5, random_state=0),
    "linear": LogisticRegression(),
    "kernel": SVC(),
    "batched": LogisticRegression(),
    "brute": LogisticRegression(),
}


@pytest.mark.parametrize("scoring", ["accuracy", "roc_auc", "neg_log_loss"])
@pytest.mark.parametrize("algorithm", MODELS)
def test_the_numbers_are_the_same_to_the_last_bit(algorithm, scoring):
    scoring = (
        ["accuracy", "f1"] if (algorithm, scoring) == ("kernel", "neg_log_loss") else [scoring]
    )
    model = MODELS[algorithm].fit(X[:200], y[:200])
    options = {"scoring": scoring, "random_state": 0, "algorithm": algorithm, "intervals": True}
    serial = permutation_importance(model, X, y, **options)[scoring[0]]
    assert np.ptp(serial.importances) > 0
    for backend in ("threading", "loky"):
        with parallel_config(backend=backend):
            result = permutation_importance(model, X, y, n_jobs=2, **options)[scoring[0]]
        assert_array_equal(result.importances, serial.importances)
        assert_array_equal(result.confidence_interval(), serial.confidence_interval())
        assert_array_equal(*(r.difference("x0", "x1").standard_error for r in (result, serial)))


@pytest.mark.parametrize("top", ["guessed", "missed"])
def test_the_real_shuffle_runs_beside_the_workers(top, monkeypatch):
    """It is made again if the guess was a group of little importance."""
    X, y = make_data(n=10_000)
    model = DecisionTreeRegressor(max_depth=5).fit(X[:500], y[:500])
    in_main_thread = []

    def wrong_scores(*args):
        in_main_thread.append(threading.current_thread() is threading.main_thread())
        return [-99.0]

    monkeypatch.setattr("permimp._utils.workers.cpu_count", lambda: 2)
    monkeypatch.setattr("permimp._engine.measurement.score_plainly", wrong_scores)
    monkeypatch.setattr("permimp._engine.verification.score_plainly", wrong_scores)
    if top == "missed":
        monkeypatch.setattr("permimp._engine.measurement._guess_top_group", lambda _: 3)
    with pytest.raises(ValueError, match="differs from that of a real shuffle"):
        permutation_importance(model, X, y, algorithm="trees", n_jobs=2)
    assert in_main_thread == {"guessed": [False], "missed": [False, True]}[top]


def test_folds_and_a_frame_that_joblib_maps():
    pd = pytest.importorskip("pandas")
    X, y = make_data(n=40000)
    options = {"cv": 2, "n_repeats": 2, "random_state": 0, "algorithm": "brute"}
    results = [
        PermutationImportance(Ridge(), n_jobs=n, **options).fit(pd.DataFrame(X), y).result_
        for n in (1, 2)
    ]
    assert_allclose(results[0].importances, results[1].importances, atol=1e-12)


def test_the_multiprocessing_backend():
    model, options = Ridge().fit(X, y), {"algorithm": "brute", "random_state": 0}
    with parallel_config(backend="multiprocessing"):
        result = permutation_importance(model, X, y, n_jobs=2, **options)
    assert_allclose(result.importances, permutation_importance(model, X, y, **options).importances)


def test_an_error_in_a_worker_keeps_its_type():
    parent = os.getpid()

    def scorer(model, X, y):
        return 1 / (os.getpid() == parent)

    with pytest.raises(ZeroDivisionError):
        permutation_importance(Ridge().fit(X, y), X, y, scoring=scorer, n_jobs=2)


def test_workers_share_the_cores(monkeypatch):
    """joblib limits the BLAS threads of processes. Threads share one pool, which we must limit."""

    def most_threads(_=None):
        return max(pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas")

    monkeypatch.setattr("permimp._utils.workers.cpu_count", lambda: 4)
    with threadpool_limits(4, "blas"):
        assert set(Workers(2).map(most_threads, range(4), threads=True)) == {2}
        assert most_threads() == 4


def test_parallel_config_sets_the_number_of_threads():
    both_run = threading.Barrier(2, timeout=20)
    with parallel_config(n_jobs=2):
        places = Workers(None).map(lambda _: both_run.wait(), range(2), threads=True)
        assert set(places) == {0, 1}


class Torch(threading.local):
    """Like PyTorch, it keeps its modes for each thread."""

    modes = frozenset()

    @contextmanager
    def _enter(self, mode):
        before = self.modes
        self.modes |= {mode}
        yield
        self.modes = before

    def no_grad(self):
        return self._enter("no_grad")

    def inference_mode(self):
        return self._enter("inference_mode")

    def is_grad_enabled(self):
        return "no_grad" not in self.modes

    def is_inference_mode_enabled(self):
        return "inference_mode" in self.modes


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
def test_the_modes_of_pytorch_reach_the_workers(mode, monkeypatch):
    torch = Torch()
    monkeypatch.setitem(sys.modules, "torch", torch)

    def modes_in_workers():
        return set(Workers(2).map(lambda _: torch.modes, range(4), threads=True))

    with getattr(torch, mode)():
        assert modes_in_workers() == {frozenset([mode])}
    assert modes_in_workers() == {frozenset()}


def test_the_openmp_limit_reaches_worker_threads():
    """A new thread starts with the limit from the environment, so this needs a new process."""
    script = """
from joblib import cpu_count
from threadpoolctl import threadpool_info, threadpool_limits
from permimp._utils.workers import Workers

def most_threads(_):
    return max(pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "openmp")

for limit in (1, 64):
    with threadpool_limits(limit):
        found = set(Workers(2).map(most_threads, range(4), threads=True))
    assert found == {min(limit, max(1, cpu_count() // 2))}, found
"""
    environment = os.environ | {"OMP_NUM_THREADS": "99"}
    assert subprocess.run([sys.executable, "-c", script], env=environment).returncode == 0


@pytest.mark.parametrize("n_jobs", [1, 2])
def test_progress(n_jobs, capsys):
    model = Ridge().fit(X, y)
    permutation_importance(model, X, y, n_jobs=n_jobs, algorithm="brute")
    assert capsys.readouterr() == ("", "")
    permutation_importance(model, X, y, n_jobs=n_jobs, algorithm="brute", verbose=1)
    assert "100%" in capsys.readouterr().err


def with_peak_memory(*args, **options):
    tracemalloc.start()
    result = permutation_importance(*args, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return result, peak


@pytest.mark.parametrize("scoring", ["r2", "neg_root_mean_squared_error"])
@pytest.mark.parametrize("algorithm", ["trees", "linear", "batched", "brute"])
def test_working_memory_is_honoured(algorithm, scoring):
    X, y = make_data(n=4000, p=10)
    model = (RandomForestRegressor(2, max_depth=4) if algorithm == "trees" else Ridge()).fit(X, y)
    options = {"scoring": scoring, "n_repeats": 40, "random_state": 0, "algorithm": algorithm}
    options["intervals"] = True
    expected = permutation_importance(model, X, y, **options)  # its outputs are 13 MB in all
    with config_context(working_memory=4):
        result, peak = with_peak_memory(model, X, y, **options)
    assert peak < 2 * X.nbytes + 4 * 2**20
    assert_allclose(result.importances, expected.importances, atol=1e-12)
    assert_allclose(result.standard_error, expected.standard_error, atol=1e-12)


@pytest.mark.parametrize("algorithm", ["trees", "linear", "batched"])
def test_a_tall_table_is_not_shuffled_again_for_each_task(algorithm, monkeypatch):
    X, y = make_data(n=30000, p=30)
    model = (RandomForestRegressor(2, max_depth=4) if algorithm == "trees" else Ridge()).fit(X, y)
    options = {"random_state": 0, "algorithm": algorithm, "feature_groups": [0, 1, 29]}
    expected, streams, stream = permutation_importance(model, X, y, **options), [], Shuffles.stream
    monkeypatch.setattr(Shuffles, "stream", lambda *args: streams.append(1) or stream(*args))
    with config_context(working_memory=2):  # its donors do not fit a quarter of that
        result, peak = with_peak_memory(model, X, y, **options)
    assert len(streams) == 1
    assert peak < 2 * X.nbytes + 2 * 2**20
    assert_allclose(result.importances, expected.importances, atol=1e-12)


@pytest.mark.parametrize("model", [Ridge(), DecisionTreeRegressor(max_depth=3)])
def test_a_tall_and_narrow_table_keeps_to_the_bound(model):
    """An eighth of 4,000,000 rows, with an eighth of the memory."""
    X, y = make_data(n=500_000, p=2)
    expected = permutation_importance(model.fit(X[:999], y[:999]), X, y, random_state=0)
    with config_context(working_memory=32):
        result, peak = with_peak_memory(model, X, y, random_state=0)
    assert peak < 2 * X.nbytes + 32 * 2**20
    assert_allclose(result.confidence_interval(), expected.confidence_interval())


def test_dask_gets_the_model_once_per_worker(tmp_path):
    distributed = pytest.importorskip("distributed")

    class Counted(Ridge):
        def __setstate__(self, state):
            with open(tmp_path / str(os.getpid()), "a") as arrivals:
                arrivals.write("x")
            vars(self).update(state)

    X, y = make_data(n=1100, p=24)
    model, forest = Counted().fit(X, y), RandomForestRegressor(3).fit(X, y)
    jobs = [(model, {"algorithm": "brute"}), (forest, {"algorithm": "trees"})]
    settings = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": None}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **settings) as cluster,
        distributed.Client(cluster),
        parallel_config(backend="dask"),
    ):
        results = [permutation_importance(m, X, y, n_jobs=-1, random_state=0, **o) for m, o in jobs]
    for result, (m, o) in zip(results, jobs, strict=True):
        assert_allclose(
            result.importances, permutation_importance(m, X, y, random_state=0, **o).importances
        )
    arrivals = {file.name: file.read_text() for file in tmp_path.iterdir()}
    arrivals.pop(str(os.getpid()), None)
    assert set(arrivals.values()) == {"x"}
