"""How time and memory grow with the job, and shrink with workers.

python benchmarks/scaling.py [workers] [growth] [rows] [text]

Two cores may slow each other, through their caches or their host. So two workers are held against
two separate processes, which each do the whole job at the same time and share nothing.
"""

import multiprocessing
import sys
from functools import partial

import numpy as np
from common import peak_mib, print_header, print_row, seconds, timed, times, use_one_thread
from jobs import narrow, wide
from lightgbm import LGBMRegressor
from scipy import sparse
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
    RandomForestRegressor,
    VotingRegressor,
)
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, SVR
from threadpoolctl import threadpool_limits

from permimp import permutation_importance

N_RUNS = 4  # of each way to do a job, in turn; the best one counts


def jobs_for_workers():
    """Yield a title, a model, X, y and how many of the rows to measure. The others train."""
    X, y = wide(40_000)
    boosting = HistGradientBoostingRegressor(max_iter=200, early_stopping=False)
    yield "Histogram boosting, 30,000 × 100", boosting, X, y, 30_000
    lightgbm = LGBMRegressor(n_estimators=200, n_jobs=1, verbose=-1)
    yield "LightGBM, 30,000 × 100", lightgbm, X, y, 30_000

    X, y = wide(20_000)
    forest = RandomForestRegressor(100, max_features="sqrt", random_state=0)
    yield "Forest, 12,000 × 100", forest, X, y, 12_000
    calibrated = CalibratedClassifierCV(HistGradientBoostingClassifier(), cv=3)
    yield "Calibrated boosting, 12,000 × 100", calibrated, X, y > 0, 12_000

    X, y = narrow(14_000)
    yield "RBF SVC, 10,000 × 10", SVC(), X, y, 10_000
    yield "Nearest neighbours, 10,000 × 10", KNeighborsClassifier(), X, y, 10_000


def time_beside_another(run, barrier):
    """Time a job from the moment at which another process starts it too."""
    with threadpool_limits(1):
        run(max_samples=2000)  # loads the compiled code
        barrier.wait()
        return timed(run, 1)[1]


def workers():
    print_header(
        "Job", "Algorithm", "One worker", "Two workers gain", "Two processes gain", "Share"
    )
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, context.Pool(2) as pool:
        barrier = manager.Barrier(2)
        for title, model, X, y, n_measured in jobs_for_workers():
            test, train = np.split(np.random.RandomState(0).permutation(len(X)), [n_measured])
            model.fit(X[train], y[train])
            run = partial(permutation_importance, model, X[test], y[test], n_repeats=10)
            runs = []
            with threadpool_limits(1):
                name = run(n_jobs=2).algorithm  # starts the workers
                for _ in range(N_RUNS):
                    one, two = (timed(partial(run, n_jobs=n), 1)[1] for n in (1, 2))
                    apart = pool.starmap(time_beside_another, [(run, barrier)] * 2)
                    runs.append([one, two, np.mean(apart) / 2])
            one, two, apart = np.min(runs, axis=0)
            gains = f"{one / two:.2f}×", f"{one / apart:.2f}×"
            print_row(title, name, seconds(one), *gains, f"{apart / two:.0%}")


def measure(model, X, y, **options):
    run = partial(permutation_importance, model, X, y, random_state=0, **options)
    return *timed(run), peak_mib(run)


def growth():
    print_header("Model", "Rows × columns, repeats", "Time", "Growth", "MiB", "Bound")
    sizes = [
        (5000, 100, 10),
        (50000, 100, 10),
        (5000, 1000, 10),
        (5000, 100, 100),
    ]
    for title, model in [
        (
            "Histogram boosting, 200 trees",
            HistGradientBoostingRegressor(max_iter=200, early_stopping=False),
        ),
        ("Ridge", Ridge()),
    ]:
        first = None
        tall = [(4 * 10**6, 2, 10)] if title == "Ridge" else []
        for n_rows, n_columns, n_repeats in sizes + tall:
            X, y = wide(n_rows + 5000, n_columns)
            model.fit(X[n_rows:], y[n_rows:])
            if first is None:  # load the compiled code
                permutation_importance(model, X[:5000], y[:5000], n_repeats=30)
            _, time, peak = measure(model, X[:n_rows], y[:n_rows], n_repeats=n_repeats)
            first = first or time
            bound = 2 * X[:n_rows].nbytes / 2**20 + 256
            size = f"{n_rows:,} × {n_columns:,}, {n_repeats}"
            print_row(
                title, size, seconds(time), times(time / first), f"{peak:.0f}", f"{bound:.0f}"
            )


def rows():
    """Give every algorithm ten times the rows."""
    print_header("Model", "Algorithm", "Rows × columns", "Time", "Ten times the rows")
    forest = RandomForestRegressor(20, max_features="sqrt", random_state=0)
    for title, model, n_rows, n_columns, algorithm in [
        ("Forest", forest, 5000, 50, "auto"),
        ("Ridge", Ridge(), 50_000, 50, "auto"),
        ("RBF SVR", SVR(), 2000, 10, "auto"),
        ("Nearest neighbours", KNeighborsRegressor(), 2000, 10, "auto"),
        ("Scaler and forest", make_pipeline(StandardScaler(), forest), 5000, 50, "auto"),
        ("Voting", VotingRegressor([("a", forest), ("b", Ridge())]), 5000, 50, "auto"),
        ("Forest", forest, 2000, 10, "batched"),
        ("Forest", forest, 2000, 10, "brute"),
    ]:
        X, y = wide(10 * n_rows + 2000, n_columns)
        model.fit(X[-2000:], y[-2000:])
        run = partial(permutation_importance, model, algorithm=algorithm, random_state=0)
        (result, few), (_, many) = (
            timed(partial(run, X[:n], y[:n])) for n in (n_rows, 10 * n_rows)
        )
        size = f"{n_rows:,} × {n_columns}"
        print_row(title, result.algorithm, size, seconds(few), times(many / few))


def text():
    """Documents of 100 words, drawn by Zipf's law from a vocabulary of 20,000."""
    print_header("TF-IDF, 5,000 × 20,000, 5 repeats", "Time", "MiB")
    rng = np.random.RandomState(0)
    frequency = 1 / np.arange(10, 20010)
    words = rng.choice(20000, (15000, 100), p=frequency / frequency.sum())
    counts = sparse.csr_matrix((np.ones(words.size), (np.arange(words.size) // 100, words.ravel())))
    X = TfidfTransformer().fit_transform(counts)
    y = X @ rng.randn(X.shape[1]) > 0
    model = LogisticRegression().fit(X[5000:], y[5000:])
    for algorithm in ("auto", "batched"):
        result, time, peak = measure(model, X[:5000], y[:5000], algorithm=algorithm)
        print_row(f"Logistic regression, {result.algorithm}", seconds(time), f"{peak:.0f}")


if __name__ == "__main__":
    wanted = sys.argv[1:] or ["workers", "growth", "rows", "text"]
    if "workers" in wanted:
        workers()
    use_one_thread()
    if "growth" in wanted:
        growth()
    if "rows" in wanted:
        rows()
    if "text" in wanted:
        text()
