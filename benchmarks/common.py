"""Timing, memory and tables."""

import os
import time
import tracemalloc
import warnings

from threadpoolctl import threadpool_limits


def use_one_thread():
    """Some libraries ignore thread limits when they predict, so hold the process to one core."""
    warnings.simplefilter("ignore")
    threadpool_limits(1)
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


def timed(function, most=5, seconds=3.0):
    """Return the outcome and the best time, of as many runs as fit in some seconds."""
    times = []
    while len(times) < most and sum(times) < seconds:
        start = time.perf_counter()
        outcome = function()
        times.append(time.perf_counter() - start)
    return outcome, min(times)


def peak_mib(function):
    """Return the most that Python, NumPy and numba held at once, beyond what they held before."""
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 2**20


def print_header(*columns):
    print(f"\n| {' | '.join(columns)} |\n|{' --- |' * len(columns)}", flush=True)


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def seconds(value):
    return f"{value:.3g} s" if value >= 1 else f"{1000 * value:.0f} ms"


def times(ratio):
    return f"{ratio:,.0f}×" if ratio >= 10 else f"{ratio:.1f}×"
