"""How time and memory grow with the job, and shrink with workers.

python benchmarks/scaling.py [workers] [growth] [text]
"""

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
)
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import SVC
from threadpoolctl import threadpool_limits

from permimp import permutation_importance


def jobs_for_workers():
    """Yield a title, a model, X, y and how many of the rows to measure. The others train."""
    X, y = wide(110_000)
    boosting = HistGradientBoostingRegressor(max_iter=200, early_stopping=False)
    yield "Histogram boosting, 100,000 × 100", boosting, X, y, 100_000
    lightgbm = LGBMRegressor(n_estimators=200, n_jobs=1, verbose=-1)
    yield "LightGBM, 100,000 × 100", lightgbm, X, y, 100_000

    X, y = wide(30_000)
    forest = RandomForestRegressor(100, max_features="sqrt", random_state=0)
    yield "Forest, 20,000 × 100", forest, X, y, 20_000
    calibrated = CalibratedClassifierCV(HistGradientBoostingClassifier(), cv=3)
    yield "Calibrated boosting, 20,000 × 100", calibrated, X, y > 0, 20_000

    X, y = narrow(16_000)
    yield "RBF SVC, 8,000 × 10", SVC(), X, y, 8000
    yield "Nearest neighbours, 8,000 × 10", KNeighborsClassifier(), X, y, 8000


def workers():
    print_header("Job", "Algorithm", "One worker", "Two workers", "Gain")
    for title, model, X, y, n_measured in jobs_for_workers():
        test, train = np.split(np.random.RandomState(0).permutation(len(X)), [n_measured])
        model.fit(X[train], y[train])
        run = partial(permutation_importance, model, X[test], y[test], n_repeats=10)
        with threadpool_limits(1):
            name = run(n_jobs=2).algorithm  # starts the workers
            pairs = [[timed(partial(run, n_jobs=n), 1)[1] for n in (1, 2)] for _ in range(3)]
        one, two = np.min(pairs, axis=0)
        print_row(title, name, seconds(one), seconds(two), f"{one / two:.2f}×")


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
        (4 * 10**6, 2, 10),
    ]
    for title, model in [
        (
            "Histogram boosting, 200 trees",
            HistGradientBoostingRegressor(max_iter=200, early_stopping=False),
        ),
        ("Ridge", Ridge()),
    ]:
        first = None
        for n_rows, n_columns, n_repeats in sizes:
            X, y = wide(n_rows + 10000, n_columns)
            model.fit(X[n_rows:], y[n_rows:])
            # Load the compiled code.
            permutation_importance(model, X[:5000], y[:5000], n_repeats=200)
            _, time, peak = measure(model, X[:n_rows], y[:n_rows], n_repeats=n_repeats)
            first = first or time
            bound = 2 * X[:n_rows].nbytes / 2**20 + 256
            size = f"{n_rows:,} × {n_columns:,}, {n_repeats}"
            print_row(
                title, size, seconds(time), times(time / first), f"{peak:.0f}", f"{bound:.0f}"
            )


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
    wanted = sys.argv[1:] or ["workers", "growth", "text"]
    if "workers" in wanted:
        workers()
    use_one_thread()
    if "growth" in wanted:
        growth()
    if "text" in wanted:
        text()
