"""The compiler may be switched off, absent, not yet run, or have a damaged cache."""

import importlib
import os
import subprocess
import sys

import pytest
from helpers import assert_like_brute, make_data
from numba.core import config
from sklearn.ensemble import AdaBoostRegressor, RandomForestRegressor, VotingRegressor

from permimp import oob_importance, permutation_importance
from permimp._utils import compiler_check

SOURCE = """
from permimp._utils.compiler import compiled

@compiled()
def double(x):
    return 2 * x
"""


@pytest.fixture
def fresh_import(tmp_path, monkeypatch):
    """A function that imports a compiled function as a new process would."""
    monkeypatch.setattr(config, "CACHE_DIR", "")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "doubling.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)

    def forget():
        for file in tmp_path.glob("*.py"):
            sys.modules.pop(file.stem, None)

    def load():
        forget()
        return importlib.import_module("doubling").double

    yield load
    forget()


@pytest.fixture
def job():
    X, y = make_data(n=300)
    return RandomForestRegressor(3, random_state=0).fit(X, y), X, y


@pytest.mark.parametrize(("suffix", "n_bytes"), [("nbi", 0), ("nbi", 40), ("nbc", 0), ("nbc", 99)])
def test_a_damaged_cache_is_rebuilt(fresh_import, tmp_path, suffix, n_bytes):
    fresh_import()(1)
    (file,) = tmp_path.rglob(f"*.{suffix}")
    file.write_bytes(file.read_bytes()[:n_bytes])
    assert fresh_import()(2) == 4
    double = fresh_import()
    assert double(3) == 6
    assert double.stats.cache_hits


IMPORTS_A_FUNCTION = "from inner import double as inner" + SOURCE.replace("2 * x", "inner(x)")
IMPORTS_A_CONSTANT = "from constants import FACTOR" + SOURCE.replace("2", "FACTOR")


@pytest.mark.parametrize(
    "files",
    [
        {"doubling": IMPORTS_A_FUNCTION, "inner": SOURCE.replace("2", "{}")},
        {"doubling": IMPORTS_A_CONSTANT, "constants": "FACTOR = {}"},
        {"doubling": IMPORTS_A_FUNCTION, "inner": IMPORTS_A_CONSTANT, "constants": "FACTOR = {}"},
    ],
    ids=["function", "constant", "constant of a function"],
)
def test_a_change_to_another_file_is_noticed(fresh_import, tmp_path, files):
    for name, text in files.items():
        (tmp_path / f"{name}.py").write_text(text.format(2))
    assert fresh_import()(1) == 2
    (tmp_path / f"{name}.py").write_text(text.format(20))
    assert fresh_import()(1) == 20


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
    assert compiler_check.compiler_problem() is None
    monkeypatch.setattr(config, "DISABLE_JIT", 1)
    with pytest.raises(ValueError, match="switched off"):
        permutation_importance(*job, algorithm="trees")
    monkeypatch.setitem(sys.modules, "numba.core", None)
    assert "cannot be imported" in compiler_check.compiler_problem()


def test_the_choice_does_not_depend_on_earlier_calls(job, small_jobs_call_the_model):
    model, X, y = job
    large = permutation_importance(model, X, y, n_repeats=500)  # the code is loaded from here on
    assert large.algorithm == "trees"
    assert not assert_like_brute(*job, "auto", expect="batched").notes
    assert_like_brute(*job, "trees")


def test_the_members_of_a_small_model_do_not_add_up_to_a_wait(job, small_jobs_call_the_model):
    model, X, y = job
    assert oob_importance(*job).algorithm == "batched"
    voting = VotingRegressor([("a", model), ("b", model)]).fit(X, y)
    assert not assert_like_brute(voting, X, y, "auto", expect="batched").notes


def test_many_members_repay_the_compiler_together(small_jobs_call_the_model):
    X, y = make_data(n=2000)
    model = AdaBoostRegressor(n_estimators=20, random_state=0).fit(X[:200], y[:200])
    assert permutation_importance(model, X, y, n_repeats=12).algorithm == "composite(trees)"
