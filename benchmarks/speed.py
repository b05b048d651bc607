"""Time permimp beside scikit-learn, mlxtend and eli5, on one thread.

python benchmarks/speed.py [name ...]

A name is that of a table or of a job. The tables are bare, hard, wrapped, pipelines,
ranking_and_survival, peers and first_calls. All of them take about ten minutes. A ratio that is
below its floor is marked.

A peer that would take over five seconds is timed with one repeat, and that time is scaled: its cost
is linear in its calls of the model. Such a ratio is marked with "≈". Only the model's share is
scaled, and if the peer spends over a tenth of its time on copying and shuffling, it runs in full.
"""

import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial

import hard_jobs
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

COLUMNS = "Job", "Algorithm", "permimp", "scikit-learn", "Floor", "Predicts", "MiB", "Difference"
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
    "one_hot": 45,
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
    "tall_ridge": 2.5,
    "perceptron": 2.5,
    "two_layers": 1.2,
    "gaussian_process": 2,
}
ANY_OTHER_FLOOR = 0.9
# These jobs have a limit on permimp's time instead, in calls of ``predict``.
MOST_PREDICTS = {"ranker": 25}
LARGEST_DIFFERENCE = 1e-6  # XGBoost computes in float32
LARGEST_DIFFERENCE_OF_EXACT = 0.03  # scikit-learn's one repeat has shuffle noise
LONGEST_PEER = 5  # seconds
MOST_IDLE = 0.1  # the share of a peer's time outside the model, up to which it may be scaled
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


def with_scikit_learn(job, n_repeats, is_idle=False):
    scoring = job.scoring if job.queries is None else partial(ndcg_at_10, job.queries)
    return inspection.permutation_importance(
        job.model,
        job.X,
        job.y,
        scoring=(lambda model, X, y: 0.0) if is_idle else scoring,
        n_repeats=n_repeats,
        random_state=0,
    )


def with_mlxtend(job, n_repeats, is_idle=False):
    predict = (lambda X: job.y) if is_idle else job.model.predict
    return feature_importance_permutation(np.array(job.X), job.y, predict, job.scoring, n_repeats)


def with_eli5(job, n_repeats, is_idle=False):
    score = (lambda X, y: 0.0) if is_idle else partial(get_scorer(job.scoring), job.model)
    return get_score_importances(score, np.array(job.X), job.y, n_repeats)


def time_peer(peer, job):
    """Return the peer's outcome, its time, and "≈" if that was scaled from one repeat."""
    outcome, once = timed(partial(peer, job, 1), most=1)
    if job.n_repeats == "exact":
        return outcome, once, ""
    if once * job.n_repeats > LONGEST_PEER:
        idle = timed(partial(peer, job, 1, is_idle=True), most=1)[1]
        if idle < MOST_IDLE * once:
            n_columns = job.X.shape[1]
            growth = (1 + n_columns * job.n_repeats) / (1 + n_columns)  # the baseline is one call
            return outcome, idle + (once - idle) * growth, "≈"
    return *timed(partial(peer, job, job.n_repeats), seconds=1.5), ""


def ndcg_at_10(queries, model, X, y):
    """Score queries of equal size in one call, which is the quickest way in scikit-learn."""
    shape = len(np.unique(queries)), -1
    return ndcg_score(y.reshape(shape), model.predict(X).reshape(shape), k=10)


def compare(name, job):
    """Return the cells of a row, and permimp's time."""
    ours = partial(measure, job)
    ours()  # compiles, or loads the compiled code
    result, before = timed(ours, seconds=0.7)
    expected, peer, mark = time_peer(with_scikit_learn, job)
    after = timed(ours, seconds=0.7)[1]
    own = min(before, after)
    n_predicts = own / timed(partial(job.model.predict, job.X), seconds=0.3)[1]

    exact = job.n_repeats == "exact"
    n_compared = expected.importances.shape[1]
    difference = np.abs(result.importances[:, :n_compared] - expected.importances).max()
    if difference > (LARGEST_DIFFERENCE_OF_EXACT if exact else LARGEST_DIFFERENCE):
        sys.exit(f"{job.title}: permimp differs from scikit-learn by {difference:g}")
    shown_difference = f"{difference:.0e}" if difference else "0"
    cells = [
        job.title,
        result.algorithm,
        seconds(own),
        mark + times(peer / own),
        show_floor(name, peer / own, n_predicts),
        f"{n_predicts:.1f}",
        f"{peak_mib(ours):.0f}",
        "–" if exact else shown_difference,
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
        total += timed(partial(measure, alone), most=3, seconds=0.3)[1]
    return total


def print_table(builders, names):
    print_header(*COLUMNS)
    for name in names:
        cells, _ = compare(name, builders[name]())
        print_row(*cells)


def wrapped(names):
    print_header(*COLUMNS, "Members")
    for name in names:
        job = wrapped_jobs.JOBS[name]()
        cells, own = compare(name, job)
        composite = cells[1].startswith("composite")
        print_row(*cells, f"{own / members_alone(job):.1f}" if composite else "–")


def peers(names):
    print_header("Job", "mlxtend", "eli5")
    for name in names:
        job = jobs.JOBS[name]()
        measure(job)
        own = timed(partial(measure, job), seconds=1.5)[1]
        found = [time_peer(peer, job) for peer in (with_mlxtend, with_eli5)]
        print_row(job.title, *(mark + times(peer / own) for _, peer, mark in found))


def first_calls(_):
    print_header("First call in a process", "Repeats", 'Then "exact"')
    with tempfile.TemporaryDirectory() as cache:
        for title in ("Nothing compiled yet", "Compiled code cached on disk"):
            command = [sys.executable, "-c", FIRST_CALL]
            env = os.environ | {"NUMBA_CACHE_DIR": cache}
            output = subprocess.check_output(command, env=env, text=True)
            print_row(title, *(seconds(float(line)) for line in output.split()))


# How to print each table, and its jobs.
TABLES = {
    "bare": (partial(print_table, jobs.JOBS), jobs.JOBS),
    "hard": (partial(print_table, hard_jobs.JOBS), hard_jobs.JOBS),
    "wrapped": (wrapped, wrapped_jobs.JOBS),
    "pipelines": (partial(print_table, pipeline_jobs.JOBS), pipeline_jobs.JOBS),
    "ranking_and_survival": (
        partial(print_table, ranking_and_survival_jobs.JOBS),
        ranking_and_survival_jobs.JOBS,
    ),
    "peers": (peers, ["narrow_forest", "xgboost", "ridge"]),
    "first_calls": (first_calls, []),
}


def main(wanted):
    known = [*TABLES, *(name for _, names in TABLES.values() for name in names)]
    if unknown := [name for name in wanted if name not in known]:
        sys.exit(f"Unknown: {', '.join(unknown)}. Choose from: {', '.join(dict.fromkeys(known))}.")
    use_one_thread()
    for table, (show, names) in TABLES.items():
        chosen = [name for name in names if name in wanted]
        if table in wanted or not wanted:
            show(names)
        elif chosen and table != "peers":
            show(chosen)


if __name__ == "__main__":
    main(sys.argv[1:])
