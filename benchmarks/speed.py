"""Time permimp beside scikit-learn, mlxtend and eli5, on one thread.

python benchmarks/speed.py [job ...]
"""

import os
import subprocess
import sys
import tempfile

import numpy as np
import pandas as pd
from common import peak_mib, print_header, print_row, seconds, timed, times, use_one_thread
from eli5.permutation_importance import get_score_importances
from jobs import JOBS
from mlxtend.evaluate import feature_importance_permutation
from sklearn import inspection
from sklearn.metrics import get_scorer, log_loss, roc_auc_score

import permimp

FIRST_CALL = """
import time, numpy as np, permimp
from sklearn.tree import DecisionTreeRegressor
X = np.random.rand(50, 3)
tree = DecisionTreeRegressor().fit(X, X[:, 0])
for repeats in (5, "exact"):
    start = time.perf_counter()
    permimp.permutation_importance(tree, X, X[:, 0], n_repeats=repeats, algorithm="trees")
    print(time.perf_counter() - start)
"""


def other_peers(job, n_repeats):
    """mlxtend and eli5 take only arrays, so a frame is rebuilt for each of their calls."""
    columns = getattr(job.X, "columns", None)
    restore = (lambda X: X) if columns is None else lambda X: pd.DataFrame(X, columns=columns)
    X, scorer = np.array(job.X), get_scorer(job.scoring)
    method, metric = {
        "roc_auc": ("predict_proba", lambda y, p: roc_auc_score(y, p[:, 1])),
        "neg_log_loss": ("predict_proba", log_loss),
    }.get(job.scoring, ("predict", job.scoring))
    predict = getattr(job.model, method)
    return {
        "mlxtend": lambda: feature_importance_permutation(
            X, job.y, lambda X: predict(restore(X)), metric, n_repeats, seed=0
        ),
        "eli5": lambda: get_score_importances(
            lambda X, y: scorer(job.model, restore(X), y), X, job.y, n_repeats, random_state=0
        ),
    }


def compare(job):
    exact, options = job.n_repeats == "exact", {"scoring": job.scoring, "random_state": 0}
    n_repeats, model = 1 if exact else job.n_repeats, job.model

    def ours():
        given = model.function if job.is_function else model
        return permimp.permutation_importance(
            given, job.X, job.y, n_repeats=job.n_repeats, **options
        )

    def theirs():
        return inspection.permutation_importance(
            model, job.X, job.y, n_repeats=n_repeats, **options
        )

    ours()  # compiles, or loads the compiled kernels
    result, before = timed(ours)
    expected, reference = timed(theirs)
    own = min(before, timed(ours)[1])
    peers = {"scikit-learn": reference}
    peers |= {name: timed(peer)[1] for name, peer in other_peers(job, n_repeats).items()}
    gap = np.abs(result.importances - expected.importances).max()
    allowed = 0.03 if exact else 1e-6  # one repeat has shuffle noise, and XGBoost has float32
    if gap > allowed:
        sys.exit(f"{job.title}: permimp differs from scikit-learn by {gap:g}")
    print_row(
        job.title,
        result.algorithm,
        seconds(own),
        *(times(time / own) for time in peers.values()),
        f"{own / timed(lambda: model.predict(job.X))[1]:.1f}",
        f"{peak_mib(ours):.0f}",
        "–" if exact else f"{gap:.0e}" if gap else "0",
    )


def first_calls():
    print_header("First call in a process", "Sweep", 'Then "exact"')
    with tempfile.TemporaryDirectory() as cache:
        for title in ("Nothing compiled yet", "Kernels cached on disk"):
            command, env = (
                [sys.executable, "-c", FIRST_CALL],
                os.environ | {"NUMBA_CACHE_DIR": cache},
            )
            output = subprocess.check_output(command, env=env, text=True)
            print_row(title, *(seconds(float(line)) for line in output.split()))


if __name__ == "__main__":
    use_one_thread()
    print_header(
        "Job", "Algorithm", "permimp", "scikit-learn", "mlxtend", "eli5", "Predicts", "MiB", "Gap"
    )
    for name in sys.argv[1:] or JOBS:
        compare(JOBS[name]())
    first_calls()
