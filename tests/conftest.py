import os
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings
from sklearn.neighbors import KNeighborsRegressor
from sklearn.tree import DecisionTreeRegressor

from permimp import permutation_importance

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


@pytest.fixture(scope="session", autouse=True)
def compiled_code_is_ready():
    """Run each kind of compiled algorithm once, before the first test.

    "auto" gives a small job to compiled code only if that code is ready. Without this, the
    algorithm in a test would depend on the cache and on the tests that ran before it.
    """
    rng = np.random.RandomState(0)
    X = rng.randint(9, size=(300, 3))
    y = X[:, 0] + rng.randn(300)
    models = [
        (DecisionTreeRegressor(max_depth=2, random_state=0), "trees"),
        (DecisionTreeRegressor(random_state=0), "trees"),  # large trees have their own code
        (KNeighborsRegressor(), "neighbors"),
    ]
    with suppress(ImportError):
        from catboost import CatBoostRegressor

        quiet = {"thread_count": 1, "verbose": 0, "allow_writing_files": False}
        models.append((CatBoostRegressor(2, cat_features=[0], **quiet), "trees"))
    if os.environ.get("PYTEST_XDIST_WORKER") == "gw1":
        models.reverse()  # two workers then share the compiling, through the cache
    for model, algorithm in models:
        permutation_importance(model.fit(X, y), X, y, algorithm=algorithm)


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
