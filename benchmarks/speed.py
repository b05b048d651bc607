"""Time permimp beside scikit-learn, mlxtend and eli5, on one thread.

python benchmarks/speed.py [table [job ...]]

The tables are bare, wrapped, pipelines, ranking_and_survival, peers and first_calls. A ratio that
is below its floor is marked.
"""

import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial

import jobs
import numpy as np
import pipeline_jobs
import ranking_and_survival_jobs
import wrapped_jobs
from common import peak_mib, print_header, print_row, seconds, timed, times, use_one_thread
from eli5.permutation_importance import get_score_importances
from mlxtend.evaluate import feature_importance_permutation
from sklearn import inspection
from sklearn.metrics import get_scorer, ndcg_score

import permimp
from permimp._data import as_table
from permimp._models.composites import Wrapper, cut_forwarder, is_forwarder

COLUMNS = "Job", "Algorithm", "permimp", "scikit-learn", "Floor", "Predicts", "MiB", "Gap"
# The least ratio to scikit-learn that each job must reach.
FLOORS = {
    "narrow_forest": 12,
    "wide_forest": 90,
    "boosting": 180,
    "boosting_exact": 9,
    "lightgbm": 180,
    "xgboost": 70,
    "catboost": 70,
    "ridge": 80,
    "one_hot": 55,
    "svc": 10,
    "function_continuous": 5,
    "calibrated": 35,
    "threshold": 35,
    "log_target": 35,
    "one_vs_rest": 35,
    "multi_output": 35,
    "rfe": 35,
    "ours": 35,
    "adaboost": 35,
    "voting": 20,
    "stacking": 20,
    "bagging": 20,
    "pca": 20,
    "bayes": 15,
    "scaled_neighbours": 13,
    "calibrated_svc": 13,
    "skrub": 12,
    "category_encoders": 15,
    "feature_engine": 15,
    "clipping": 15,
    "ratio": 12,
    "partial_pca": 6,
    "subclass": 20,
    "cat_features": 8,
    "survival_forest": 30,
    "cox": 10,
}
ANY_OTHER_FLOOR = 0.9
# These jobs have a limit on permimp's time instead, in calls of ``predict``.
MOST_PREDICTS = {"ranker": 25}
LARGEST_GAP = 1e-6  # XGBoost computes in float32
LARGEST_GAP_OF_EXACT = 0.03  # scikit-learn's one repeat has shuffle noise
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


def measure(job):
    return permimp.permutation_importance(
        job.model.function if job.is_function else job.model,
        job.X,
        job.y,
        scoring=job.scoring,
        n_repeats=job.n_repeats,
        groups=job.queries,
        random_state=0,
    )


def measure_with_scikit_learn(job):
    return inspection.permutation_importance(
        job.model,
        job.X,
        job.y,
        scoring=job.scoring if job.queries is None else partial(ndcg_at_10, job.queries),
        n_repeats=1 if job.n_repeats == "exact" else job.n_repeats,
        random_state=0,
    )


def ndcg_at_10(queries, model, X, y):
    """Score queries of equal size in one call, which is the quickest way in scikit-learn."""
    shape = len(np.unique(queries)), -1
    return ndcg_score(y.reshape(shape), model.predict(X).reshape(shape), k=10)


def compare(name, job):
    """Return the cells of a row, and permimp's time."""
    ours = partial(measure, job)
    ours()  # compiles, or loads the compiled code
    result, before = timed(ours, seconds=1.5)
    expected, peer = timed(partial(measure_with_scikit_learn, job))
    after = timed(ours, seconds=1.5)[1]
    own = min(before, after)
    n_predicts = own / timed(partial(job.model.predict, job.X), seconds=1)[1]

    exact = job.n_repeats == "exact"
    gap = np.abs(result.importances - expected.importances).max()
    if gap > (LARGEST_GAP_OF_EXACT if exact else LARGEST_GAP):
        sys.exit(f"{job.title}: permimp differs from scikit-learn by {gap:g}")
    shown_gap = f"{gap:.0e}" if gap else "0"
    cells = [
        job.title,
        result.algorithm,
        seconds(own),
        times(peer / own),
        show_floor(name, peer / own, n_predicts),
        f"{n_predicts:.1f}",
        f"{peak_mib(ours):.0f}",
        "–" if exact else shown_gap,
    ]
    return cells, own


def show_floor(name, ratio, n_predicts):
    if name in MOST_PREDICTS:
        shown = f"{MOST_PREDICTS[name]} predicts"
        is_reached = n_predicts <= MOST_PREDICTS[name]
    else:
        floor = FLOORS.get(name, ANY_OTHER_FLOOR)
        shown = f"{floor}×"
        is_reached = ratio >= floor
    return shown if is_reached else f"**{shown}: missed**"


def members_alone(job):
    """Return the time to measure each of a wrapper's members by itself.

    The metric is the wrapper's, unless that needs probabilities and the member has none.
    """
    if is_forwarder(job.model):
        cut = cut_forwarder(job.model, as_table(job.X))
        members = [cut.rest]
        X = cut.table.native
    else:
        members = Wrapper(job.model).members
        X = job.X
    total = 0
    for member in members:
        own_score = job.scoring == "neg_log_loss" and not hasattr(member, "predict_proba")
        scoring = None if own_score else job.scoring
        alone = replace(job, model=member, X=X, y=member.predict(X), scoring=scoring)
        total += timed(partial(measure, alone), most=3)[1]
    return total


def print_table(builders, names):
    print_header(*COLUMNS)
    for name in names or builders:
        cells, _ = compare(name, builders[name]())
        print_row(*cells)


def wrapped(names):
    print_header(*COLUMNS, "Members")
    for name in names or wrapped_jobs.JOBS:
        job = wrapped_jobs.JOBS[name]()
        cells, own = compare(name, job)
        composite = cells[1].startswith("composite")
        print_row(*cells, f"{own / members_alone(job):.1f}" if composite else "–")


def peers(names):
    print_header("Job", "mlxtend", "eli5")
    for name in names or ("narrow_forest", "xgboost", "ridge"):
        job = jobs.JOBS[name]()
        measure(job)
        own = timed(partial(measure, job))[1]
        print_row(job.title, *(times(timed(peer)[1] / own) for peer in other_peers(job)))


def other_peers(job):
    model = job.model
    X = np.array(job.X)
    y = job.y
    scorer = get_scorer(job.scoring)
    return (
        lambda: feature_importance_permutation(X, y, model.predict, job.scoring, job.n_repeats),
        lambda: get_score_importances(lambda X, y: scorer(model, X, y), X, y, job.n_repeats),
    )


def first_calls(_):
    print_header("First call in a process", "Repeats", 'Then "exact"')
    with tempfile.TemporaryDirectory() as cache:
        for title in ("Nothing compiled yet", "Compiled code cached on disk"):
            command = [sys.executable, "-c", FIRST_CALL]
            env = os.environ | {"NUMBA_CACHE_DIR": cache}
            output = subprocess.check_output(command, env=env, text=True)
            print_row(title, *(seconds(float(line)) for line in output.split()))


TABLES = {
    "bare": partial(print_table, jobs.JOBS),
    "wrapped": wrapped,
    "pipelines": partial(print_table, pipeline_jobs.JOBS),
    "ranking_and_survival": partial(print_table, ranking_and_survival_jobs.JOBS),
    "peers": peers,
    "first_calls": first_calls,
}

if __name__ == "__main__":
    use_one_thread()
    for table in sys.argv[1:2] or TABLES:
        TABLES[table](sys.argv[2:])
