import os

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings

from permimp._utils import compiler_check

os.environ.setdefault("MPLBACKEND", "agg")
# pytest's workers inherit these. They fill the cores, so more threads would only wait.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=12,
    phases=[Phase.explicit, Phase.generate],  # shrinking refits models for minutes
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "long", settings.get_profile("quick"), derandomize=False, max_examples=150, phases=list(Phase)
)
settings.register_profile("few", settings.get_profile("quick"), max_examples=4)
settings.load_profile("quick")


SMALL_JOB_SECONDS = compiler_check.SMALL_JOB_SECONDS


@pytest.fixture(scope="session", autouse=True)
def small_jobs_run_compiled_code():
    """The tests' jobs are small, and stand for large ones. Other processes keep the real limit."""
    compiler_check.SMALL_JOB_SECONDS = 0


@pytest.fixture
def small_jobs_call_the_model(monkeypatch):
    """Choose the algorithm as for a user."""
    monkeypatch.setattr(compiler_check, "SMALL_JOB_SECONDS", SMALL_JOB_SECONDS)


@pytest.fixture(params=["pandas", "nullable pandas", "polars"])
def frame(request):
    """A function from a dict of columns to a frame of one kind."""
    library = pytest.importorskip(request.param.split()[-1])

    def make(columns):
        if request.param == "polars":
            return library.DataFrame({k: np.asarray(v).tolist() for k, v in columns.items()})
        made = library.DataFrame(columns)
        return made if request.param == "pandas" else made.convert_dtypes()

    return make
