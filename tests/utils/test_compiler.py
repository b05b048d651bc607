"""The compiler may be switched off, absent, not yet run, or have a damaged cache."""

import importlib
import os
import subprocess
import sys
from dataclasses import replace

import pytest
from helpers import assert_like_brute, make_data
from numba.core import config
from sklearn.ensemble import RandomForestRegressor

from permimp import oob_importance, permutation_importance
from permimp._algorithms import OutputRequest, choose
from permimp._algorithms.trees import algorithm, compile_cost
from permimp._data import as_table
from permimp._models.model import Model
from permimp._utils import compiler_state
from permimp._utils.compiler_state import compiler_problem, is_ready
from permimp._utils.errors import Declined

SOURCE = """
from permimp._utils.compiler import compiled

@compiled()
def double(x):
    return 2 * x
"""


@pytest.fixture(params=["beside the source", "NUMBA_CACHE_DIR"])
def fresh_import(request, tmp_path, monkeypatch):
    """A function that imports a compiled function as a new process would."""
    chosen = str(tmp_path / "cache") if request.param == "NUMBA_CACHE_DIR" else ""
    monkeypatch.setenv("NUMBA_CACHE_DIR", chosen)
    monkeypatch.setattr(config, "CACHE_DIR", chosen)
    (tmp_path / "doubling.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)

    def load():
        sys.modules.pop("doubling", None)
        return importlib.import_module("doubling").double

    yield load
    sys.modules.pop("doubling", None)


@pytest.fixture
def job():
    X, y = make_data()
    return RandomForestRegressor(3, random_state=0).fit(X, y), X, y


@pytest.mark.parametrize(("suffix", "n_bytes"), [("nbi", 0), ("nbi", 40), ("nbc", 0), ("nbc", 99)])
def test_a_damaged_cache_is_rebuilt(fresh_import, tmp_path, suffix, n_bytes):
    fresh_import()(1)
    (file,) = tmp_path.rglob(f"*.{suffix}")
    file.write_bytes(file.read_bytes()[:n_bytes])
    assert fresh_import()(2) == 4
    assert compiler_state.damaged_caches[-1] == str(file.parent)
    double = fresh_import()
    assert double(3) == 6
    assert double.stats.cache_hits


def test_cached_code_is_ready_until_its_source_changes(fresh_import, tmp_path):
    assert not is_ready("doubling", "double")
    fresh_import()(1)
    assert is_ready("doubling", "double")
    fresh_import()
    assert is_ready("doubling", "double")
    source = tmp_path / "doubling.py"
    os.utime(source, (0, source.stat().st_mtime + 3600))
    assert not is_ready("doubling", "double")


def test_a_change_to_an_imported_function_is_noticed(fresh_import, tmp_path):
    (tmp_path / "doubling.py").write_text(
        "from inner import double as inner" + SOURCE.replace("2 * x", "inner(x)")
    )
    for factor in (2, 20):
        (tmp_path / "inner.py").write_text(SOURCE.replace("2", str(factor)))
        assert fresh_import()(1) == factor
        del sys.modules["inner"]


def test_a_repair_is_noted(job, monkeypatch):
    def link(ensemble, link=algorithm.link):
        compiler_state.damaged_caches.append("somewhere")
        return link(ensemble)

    monkeypatch.setattr(algorithm, "link", link)
    assert "somewhere had a damaged file" in assert_like_brute(*job, "trees").notes[0]


def test_auto_answers_with_the_compiler_switched_off():
    script = """
import sys, numpy as np, permimp
from sklearn.ensemble import RandomForestRegressor
X = np.random.rand(2000, 3)
model = RandomForestRegressor(40, max_depth=2).fit(X[:99], X[:99, 0])
result = permimp.permutation_importance(model, X, X[:, 0], n_repeats=10)
assert "NUMBA_DISABLE_JIT" in result.notes[0] and result.importances_mean[0] > 1
assert "numba" not in sys.modules
"""
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    subprocess.run([sys.executable, "-c", script], check=True, env=environment)


def test_problems_are_named(job, monkeypatch):
    assert compiler_problem() is None
    monkeypatch.setattr(config, "DISABLE_JIT", 1)
    with pytest.raises(ValueError, match="switched off"):
        permutation_importance(*job, algorithm="trees")
    monkeypatch.setitem(sys.modules, "numba.core", None)
    assert "cannot be imported" in compiler_problem()


def test_a_small_job_uses_code_that_is_ready(job):
    permutation_importance(*job, algorithm="trees")
    assert_like_brute(*job, "auto", expect="trees")


def test_a_small_job_does_not_wait_for_the_code_of_another_shape(job, monkeypatch):
    monkeypatch.setattr(compile_cost, "is_ready", lambda module, _: module.endswith("symmetric"))
    assert "too small" in permutation_importance(*job).notes[0]


def test_the_members_of_a_small_forest_do_not_add_up_to_a_wait(job, monkeypatch):
    monkeypatch.setattr(compile_cost, "is_ready", lambda *_: False)
    assert oob_importance(*job).algorithm == "batched"


def test_the_choice_does_not_depend_on_earlier_calls(job, monkeypatch):
    monkeypatch.setattr(compile_cost, "is_ready", lambda *_: False)
    model, X, _ = job
    small = OutputRequest(Model(model), as_table(X), ["predict"], n_predictions=1000)
    for _ in range(100):
        with pytest.raises(Declined, match="too small"):
            compile_cost.check_compiler(small)
    assert choose(replace(small, n_predictions=10**6)).name == "trees"
