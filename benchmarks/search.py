"""The cost of search_importance, and the coverage of Comparison.difference.

python benchmarks/search.py cost
python benchmarks/search.py coverage [--trials 300]
"""

import argparse
import time

import numpy as np
from common import print_header, print_row, seconds, times, use_one_thread
from lightgbm import LGBMRegressor
from sklearn import inspection, set_config
from sklearn.base import clone
from sklearn.datasets import make_friedman1
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import Pipeline
from sklearn.tree import DecisionTreeRegressor

import permimp

N_FOLDS = 5
MSE = "neg_mean_squared_error"


class TimedLightGBM(LGBMRegressor):
    """Adds up the CPU time of all its fits."""

    fit_seconds = 0.0

    def fit(self, X, y):
        _, spent = cpu_timed(super().fit, X, y)
        TimedLightGBM.fit_seconds += spent
        return self


def cpu_timed(function, *arguments, **keywords):
    start = time.process_time()
    outcome = function(*arguments, **keywords)
    return outcome, time.process_time() - start


def cost():
    X, y = make_friedman1(10_000, 50, noise=1, random_state=0)
    model = TimedLightGBM(n_jobs=1, verbose=-1, random_state=0)
    search = GridSearchCV(model, {"num_leaves": [15, 31, 63]}, cv=N_FOLDS, refit=False).fit(X, y)

    print_header("Study", "Whole", "Its fits", "Whole over fits")
    for title in ("search_importance, first call", "search_importance, second call"):
        TimedLightGBM.fit_seconds = 0.0
        study, whole = cpu_timed(permimp.search_importance, search, X, y, candidates=3)
        fits = TimedLightGBM.fit_seconds
        print_row(title, seconds(whole), seconds(fits), f"{whole / fits:.2f}")
    assert {result.algorithm for result in study.values()} == {"trees"}

    # The same study with scikit-learn. The folds are of one size, so one of them stands for all.
    train, test = next(KFold(N_FOLDS).split(X))
    theirs = 0.0
    fits = 0.0
    for settings in search.cv_results_["params"]:
        fitted, fitting = cpu_timed(clone(model).set_params(**settings).fit, X[train], y[train])
        _, measuring = cpu_timed(inspection.permutation_importance, fitted, X[test], y[test])
        fits += N_FOLDS * fitting
        theirs += N_FOLDS * (fitting + measuring)
    print_row("scikit-learn", seconds(theirs), seconds(fits), f"{theirs / fits:.2f}")
    print(f"\nsearch_importance is {times(theirs / whole)} as fast.")


SLOPES = np.array([1, 0.7, 0.4, 0.2, 0])
LATER_SLOPES = np.array([0.6, 0.7, 0.6, 0.2, 0])
N_FRESH = 20_000  # rows, for the true importances of a model in a fold
N_POPULATION = 1_000_000  # the same for a model that serves all trials


def table(rng, n_rows, slopes=SLOPES, classes=False):
    """The first two columns correlate at 0.6."""
    X = rng.standard_normal((n_rows, len(slopes)))
    X[:, 1] = 0.6 * X[:, 0] + 0.8 * X[:, 1]
    if classes:
        return X, X @ slopes + rng.logistic(size=n_rows) > 0
    return X, X @ slopes + rng.standard_normal(n_rows)


def true_importances(model, X, y):
    """Return the rise in loss on many fresh rows, each of which takes its neighbour's value."""

    def loss(rows):
        if y.dtype == bool:
            return -np.log(model.predict_proba(rows)[np.arange(len(y)), y.astype(int)]).mean()
        return np.square(model.predict(rows) - y).mean()

    losses = []
    for column in range(X.shape[1]):
        changed = X.copy()
        changed[:, column] = np.roll(X[:, column], 1)
        losses.append(loss(changed))
    return np.array(losses) - loss(X)


def two_candidates(models, n_rows, n_trials, rng, classes=False):
    """Yield differences and their true values: those of the folds' models, on fresh rows."""
    scoring = "neg_log_loss" if classes else MSE
    pipeline = Pipeline([("model", models[0])])
    folds = KFold(N_FOLDS)
    search = GridSearchCV(pipeline, {"model": models}, cv=folds, scoring=scoring, refit=False)
    for _ in range(n_trials):
        X, y = table(rng, n_rows, classes=classes)
        study = permimp.search_importance(search.fit(X, y), X, y, candidates=2, random_state=rng)
        truth = np.zeros(X.shape[1])
        for train, _ in folds.split(X):
            fresh = table(rng, N_FRESH, classes=classes)
            for position, model in enumerate(models):
                sign = 1 if position == search.best_index_ else -1
                truth += sign * true_importances(clone(model).fit(X[train], y[train]), *fresh)
        yield study.difference(*study), truth / N_FOLDS


def two_periods(model, sizes, n_trials, rng, classes=False):
    """The same for one model, in two periods whose slopes differ."""
    scoring = "neg_log_loss" if classes else MSE
    model.fit(*table(rng, 1000, classes=classes))
    periods = [SLOPES, LATER_SLOPES]
    truths = [true_importances(model, *table(rng, N_POPULATION, s, classes)) for s in periods]
    for _ in range(n_trials):
        results = [
            permimp.permutation_importance(
                model, *table(rng, n_rows, slopes, classes), scoring=scoring, random_state=rng
            )
            for n_rows, slopes in zip(sizes, periods, strict=True)
        ]
        yield permimp.compare(results).difference(0, 1), truths[0] - truths[1]


def coverage(n_trials, seed):
    set_config(skip_parameter_validation=True, assume_finite=True)
    tree = DecisionTreeRegressor(min_samples_leaf=10, random_state=0)
    logistic = [LogisticRegression(), LogisticRegression(C=0.01)]
    cases = {
        "Two candidates: Ridge with alpha 1 and 100": (two_candidates, [Ridge(), Ridge(100)], 1000),
        "Two candidates: Ridge and a tree": (two_candidates, [Ridge(), tree], 1000),
        "Two candidates: logistic, C of 1 and 0.01": (two_candidates, logistic, 1000),
        "Two periods: Ridge": (two_periods, Ridge(), (1000, 1000)),
        "Two periods: a tree": (two_periods, clone(tree), (1000, 250)),
        "Two periods: logistic": (two_periods, LogisticRegression(), (500, 500)),
    }
    print_header("Case", "Rows", "Coverage", "Of each column")
    for title, (trials, models, n_rows) in cases.items():
        covered = []
        rng = np.random.default_rng(seed)
        for difference, truth in trials(models, n_rows, n_trials, rng, "logistic" in title):
            low, high = difference.confidence_interval().T
            covered.append((low <= truth) & (truth <= high))
        by_column = ", ".join(f"{100 * share:.0f}" for share in np.mean(covered, axis=0))
        print_row(title, n_rows, f"{np.mean(covered):.1%}", by_column)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["cost", "coverage"])
    parser.add_argument("--trials", type=int, default=300)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    use_one_thread()
    if arguments.part == "cost":
        cost()
    else:
        coverage(arguments.trials, arguments.seed)
