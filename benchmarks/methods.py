"""Time two of the other methods beside what they are measured against.

python benchmarks/methods.py
"""

import sys

import numpy as np
from common import print_header, print_row, seconds, timed, times, use_one_thread
from jobs import boosting, narrow
from sklearn.ensemble import RandomForestClassifier
from sklearn.inspection import partial_dependence

import permimp


def out_of_bag():
    X, y = narrow(7000)
    forest, fit = timed(lambda: RandomForestClassifier(250, random_state=0).fit(X, y))
    permimp.oob_importance(forest, X, y)
    _, own = timed(lambda: permimp.oob_importance(forest, X, y))
    return "Out-of-bag, 250 trees, 7,000 × 10", own, "fitting the forest", fit


def dependence():
    job, options = boosting(), {"method": "brute", "grid_resolution": 20}
    permimp.partial_dependence_importance(job.model, job.X)
    result, own = timed(lambda: permimp.partial_dependence_importance(job.model, job.X))
    curves, peer = timed(
        lambda: [partial_dependence(job.model, job.X, [j], **options) for j in range(100)]
    )
    # The peer has a grid without the tails, so only a rough check is possible.
    on_grid = [
        np.interp(x, c.grid_values[0], c.average[0]).std()
        for x, c in zip(job.X.T, curves, strict=True)
    ]
    if np.abs(result.importances_mean - on_grid).max() > 0.1 * max(on_grid):
        sys.exit("The partial dependence differs from scikit-learn's")
    title = "Partial dependence, histogram boosting, 5,000 × 100"
    return title, own, 'scikit-learn, `"brute"`, 20 grid points', peer


if __name__ == "__main__":
    use_one_thread()
    print_header("Job", "permimp", "Against", "Its time", "Ratio")
    for title, own, rival, time in (job() for job in (out_of_bag, dependence)):
        print_row(title, seconds(own), rival, seconds(time), times(time / own))
