"""Time some of the other methods beside what they are measured against.

python benchmarks/methods.py [job ...]
"""

import sys
from functools import partial

import numpy as np
from common import print_header, print_row, seconds, timed, times, use_one_thread
from jobs import boosting, narrow
from lightgbm import LGBMRegressor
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
    job = boosting()
    options = {"method": "brute", "grid_resolution": 20}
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


def interacting_model():
    """Among 50 columns, x7 and x31 act together and have no effect alone."""
    rng = np.random.RandomState(0)
    X = rng.randn(12_000, 50)
    y = X[:, :5].sum(axis=1) + 2 * X[:, 7] * X[:, 31] + rng.randn(len(X))
    model = LGBMRegressor(n_estimators=200, n_jobs=1, verbose=-1)
    return model.fit(X[2000:], y[2000:]), X[:2000]


def friedmans_h(model, X, pair):
    """Return H before it is normalised, from scikit-learn's surface on a grid of 20 × 20.

    Each column's values are the middles of 20 bins with equal shares of the rows. The columns are
    independent, so the means of the surface along its two sides are their own curves.
    """
    middles = (np.arange(20) + 0.5) / 20
    grids = {column: np.quantile(X[:, column], middles) for column in pair}
    surface = partial_dependence(model, X, pair, custom_values=grids).average[0]
    surface = surface - surface.mean(axis=0)
    surface = surface - surface.mean(axis=1, keepdims=True)
    return surface.std()


def interactions():
    model, X = interacting_model()
    run = partial(permimp.interaction_importance, model, X, random_state=0)
    run()
    result, own = timed(run)
    _, predict = timed(partial(model.predict, X))
    h, peer = timed(partial(friedmans_h, model, X, [7, 31]))
    strongest = result.importances_mean.argmax()
    strength = result.importances_mean[strongest]
    if result.names[strongest] != "x7 × x31" or abs(strength - h) > 0.15 * h:
        sys.exit(f"The strongest pair is {result.names[strongest]}, {strength:.2f}; H is {h:.2f}")
    title = (
        f"Interactions, LightGBM, 200 trees, 2,000 × 50: a screen and {len(result.names)} pairs, "
        f"for {own / predict:.0f} predicts. The top pair has {strength:.2f}"
    )
    return title, own, f"H for that **one** pair, {h:.2f}, on a grid of 20 × 20", peer


if __name__ == "__main__":
    use_one_thread()
    print_header("Job", "permimp", "Against", "Its time", "Ratio")
    for job in (out_of_bag, dependence, interactions):
        if job.__name__ in sys.argv[1:] or not sys.argv[1:]:
            title, own, rival, time = job()
            print_row(title, seconds(own), rival, seconds(time), times(time / own))
