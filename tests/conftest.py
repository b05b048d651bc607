import os

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings

os.environ.setdefault("MPLBACKEND", "agg")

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
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def no_job_is_too_small(request, monkeypatch):
    """Otherwise the algorithm for a small job would depend on what is compiled already."""
    if request.path.stem != "test_compiler":
        monkeypatch.setattr("permimp._algorithms.distances.neighbors._SMALL_JOB", 0)
        monkeypatch.setattr("permimp._algorithms.trees.compile_cost._SMALL_JOB", 0)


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
