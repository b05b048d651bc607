"""The time and memory of cluster_importance.

python benchmarks/clusters.py
"""

import time
from functools import partial

import numpy as np
from common import peak_mib, print_header, print_row, seconds, times, use_one_thread
from lightgbm import LGBMRegressor
from sklearn.linear_model import Ridge

from permimp import cluster_importance, permutation_importance

MEMORY_ALLOWANCE = 256  # MiB, beyond two copies of X


def in_blocks(rng, n_rows, n_columns):
    """Blocks of 10 columns that are correlated at 0.64."""
    factors = np.repeat(rng.normal(size=(n_rows, n_columns // 10)), 10, axis=1)
    return 0.8 * factors + 0.6 * rng.normal(size=factors.shape)


def independent(rng, n_rows, n_columns):
    return rng.normal(size=(n_rows, n_columns))


def one_factor(rng, n_rows, n_columns):
    """Each column is noisier than the last. This gives a deep tree, which is the worst case."""
    noise = rng.normal(size=(n_rows, n_columns)) * np.linspace(0.3, 2, n_columns)
    return rng.normal(size=(n_rows, 1)) + noise


def fitted(model, make_columns, n_rows, n_columns):
    """Return the model and new rows. Every fifth column makes y."""
    rng = np.random.default_rng(0)
    X = make_columns(rng, 2 * n_rows, n_columns)
    y = X[:, ::5] @ rng.normal(size=n_columns // 5) + rng.normal(size=len(X))
    return model.fit(X[:n_rows], y[:n_rows]), X[n_rows:], y[n_rows:]


def cpu_time(function, *inputs):
    start = time.process_time()
    function(*inputs, random_state=0)
    return time.process_time() - start


def print_times():
    print_header("LightGBM, 5,000 × 100", "permutation_importance", "cluster_importance", "Ratio")
    for make_columns in (in_blocks, independent, one_factor):
        inputs = fitted(LGBMRegressor(verbose=-1, n_jobs=1), make_columns, 5000, 100)
        plain, whole = (
            min(cpu_time(function, *inputs) for _ in range(2))
            for function in (permutation_importance, cluster_importance)
        )
        print_row(make_columns.__name__, seconds(plain), seconds(whole), times(whole / plain))


def print_memory():
    print_header("Ridge, 200 × 5,000", "Peak", "Bound")
    for make_columns in (in_blocks, one_factor):
        model, X, y = fitted(Ridge(), make_columns, 200, 5000)
        peak = peak_mib(partial(cluster_importance, model, X, y, random_state=0))
        bound = 2 * X.nbytes / 2**20 + MEMORY_ALLOWANCE
        print_row(make_columns.__name__, f"{peak:.0f} MiB", f"{bound:.0f} MiB")


if __name__ == "__main__":
    use_one_thread()
    print_times()
    print_memory()
