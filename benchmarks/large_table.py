"""A table in Parquet files, several times as large as the memory of the workers together.

python benchmarks/large_table.py
"""

import tempfile
import threading
import time
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import psutil
from common import print_header, print_row, seconds
from distributed import Client, LocalCluster
from sklearn.linear_model import Ridge

from permimp import permutation_importance

N_WORKERS = 2
WORKER_MIB = 800
ROWS_IN_FILE = 100_000
FILE_COUNTS = (30, 300)
SLOPES = np.linspace(1, 0, 20)
COLUMNS = [f"x{j}" for j in range(len(SLOPES))]
MIB = 2**20


def make_file(number, n_files):
    """The files are sorted by the first column, which is uniform with a variance of 1."""
    rng = np.random.default_rng(number)
    X = rng.integers(-8, 9, (ROWS_IN_FILE, len(SLOPES))) / np.sqrt(24)  # few values pack well
    X[:, 0] = ((number + np.linspace(0, 1, ROWS_IN_FILE)) / n_files - 0.5) * np.sqrt(12)
    return pd.DataFrame(X, columns=COLUMNS).assign(y=X @ SLOPES + rng.normal(size=len(X)))


def with_peak_memory(function):
    """Return the outcome, and the most MiB that this process took beyond what it had."""
    process = psutil.Process()
    sizes = [process.memory_info().rss]
    done = threading.Event()

    def watch():
        while not done.wait(0.05):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    outcome = function()
    done.set()
    return outcome, (max(sizes) - sizes[0]) / MIB


def measure(n_files, folder):
    for number in range(n_files):
        make_file(number, n_files).to_parquet(Path(folder) / f"{number:04}.parquet")
    rows = make_file(n_files, 1).assign(x0=np.random.default_rng(0).normal(size=ROWS_IN_FILE))
    model = Ridge(alpha=0).fit(rows[COLUMNS], rows[COLUMNS] @ SLOPES)
    table = dd.read_parquet(folder)

    start = time.perf_counter()
    result, client_mib = with_peak_memory(
        lambda: permutation_importance(
            model, table[COLUMNS], table["y"], scoring="neg_mean_squared_error", random_state=0
        )
    )
    low, high = result.confidence_interval()[0]
    table_mib = n_files * ROWS_IN_FILE * (len(COLUMNS) + 1) * 8 / MIB
    print_row(
        f"{n_files * ROWS_IN_FILE:,}",
        f"{table_mib:,.0f}",
        f"{table_mib / (N_WORKERS * WORKER_MIB):.1f}",
        seconds(time.perf_counter() - start),
        f"{client_mib:.0f}",
        f"{low:.3f} to {high:.3f}",
    )


if __name__ == "__main__":
    cluster = LocalCluster(
        n_workers=N_WORKERS,
        threads_per_worker=1,
        memory_limit=WORKER_MIB * MIB,
        host="127.0.0.1",
        dashboard_address=None,
    )
    print_header("Rows", "MiB", "Times the limit", "Time", "Client's MiB", "x0, which is 2")
    with cluster, Client(cluster):
        for count in FILE_COUNTS:
            with tempfile.TemporaryDirectory() as folder:
                measure(count, folder)
