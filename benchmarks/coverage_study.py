"""Simulate how often the 95% intervals cover the truth, and how often 5% tests cry wolf.

python benchmarks/coverage_study.py [trials]

The model is fixed, and it uses two columns. y follows the first, so its importance is positive.
y owes nothing to the second, so the importance of that one is exactly 0.
"""

import sys
import warnings
from dataclasses import dataclass

import numpy as np
from common import print_header, print_row
from joblib import Parallel, delayed
from scipy import special
from scipy.signal import lfilter
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import Ridge
from sklearn.metrics import get_scorer

from permimp import PermutationImportance, permutation_importance, samplers

MSE = "neg_mean_squared_error"
METRICS = {MSE: "Squared error", "r2": "R²", "accuracy": "Accuracy"}
METRICS |= {"neg_log_loss": "Log loss", "roc_auc": "ROC AUC"}


@dataclass(frozen=True)
class Setting:
    scoring: str = MSE
    n_rows: int = 400
    data: str = "normal"
    weighted: bool = False
    sampler: str | None = None
    n_repeats: int | str = 5

    @property
    def classifies(self):
        return self.scoring not in (MSE, "r2")

    def draw(self, rng, n):
        X, noise = rng.randn(n, 3), rng.randn(n)
        if self.data == "skewed":  # gamma, with a skewness of 1
            X = (rng.gamma(4, size=(n, 3)) - 4) / 2
        elif self.data == "lognormal":
            X = (np.exp(X) - 1.65) / 2.16
        elif self.data == "shops":  # of 10 rows, each with its own slope on the second column
            noise += X[:, 1] * np.repeat(rng.randn(n // 10), 10)
        elif self.data == "series":
            X, noise = (lfilter([0.6], [1, -0.8], values, axis=0) for values in (X, noise))
        elif self.data in ("correlated", "quadratic"):  # the second column follows the third
            hidden = X[:, 2] if self.data == "correlated" else (X[:, 2] ** 2 - 1) / 1.41
            X[:, 1], noise = 0.8 * hidden + 0.6 * X[:, 1], noise + hidden
        y = rng.rand(n) < special.expit(1.5 * X[:, 0]) if self.classifies else X[:, 0] + noise
        return X, y * 1, rng.uniform(0.2, 2, n) if self.weighted else None

    def predict(self, X):
        sums = X[:, 0] + 0.3 * X[:, 1]
        return special.expit(1.5 * sums) if self.classifies else sums

    def measure(self, seed, n_rows=None):
        X, y, weights = self.draw(np.random.RandomState(seed), n_rows or self.n_rows)
        sampler = {
            "Within": samplers.Within(np.arange(len(X)) // 10),
            "Blocks": samplers.Blocks(20),
            "Conditional": samplers.Conditional(),
        }.get(self.sampler)
        return permutation_importance(
            self.predict,
            X,
            y,
            scoring=self.scoring,
            sample_weight=weights,
            feature_groups=[0, 1],
            sampler=sampler,
            n_repeats=5 if n_rows else self.n_repeats,
            intervals=not n_rows,
            random_state=seed,
        )

    def truth(self):
        """The first column is independent of the rest, so all the samplers aim at one value."""
        plain = Setting(self.scoring, data=self.data)
        return plain.measure(10**6, n_rows=10**6).importances_mean[0]

    def trial(self, seed, truth):
        result = self.measure(seed)
        low, high = result.confidence_interval()[0]
        return low <= truth <= high, result.p_values()[1] <= 0.05


@dataclass(frozen=True)
class Folds:
    """The target is the mean importance of the five fitted models, on fresh rows."""

    learner: object

    def truth(self):
        return None

    def trial(self, seed, _):
        rng = np.random.RandomState(seed)
        (X, y, _), (X_new, y_new, _) = Setting().draw(rng, 400), Setting().draw(rng, 10000)
        splits = [(np.arange(400) % 5 != k, np.arange(400) % 5 == k) for k in range(5)]
        options = {"scoring": MSE, "cv": splits, "refit": False, "random_state": seed}
        result = PermutationImportance(self.learner, **options).fit(X, y).result_
        shuffled, score = np.c_[rng.permutation(X_new[:, 0]), X_new[:, 1:]], get_scorer(MSE)
        models = (self.learner.fit(X[train], y[train]) for train, _ in splits)
        truth = np.mean([score(m, X_new, y_new) - score(m, shuffled, y_new) for m in models])
        low, high = result.confidence_interval()[0]
        return low <= truth <= high, result.p_values()[1] <= 0.05


def rates(setting, n_trials, n_jobs=1):
    """Return the coverage and the share of false positives."""

    def run(seeds, truth):
        with warnings.catch_warnings(action="ignore"):
            return [setting.trial(seed, truth) for seed in seeds]

    truth, chunks = setting.truth(), np.array_split(np.arange(n_trials), 8)
    outcomes = Parallel(n_jobs)(delayed(run)(seeds, truth) for seeds in chunks)
    return np.concatenate(outcomes).mean(axis=0)


def cell(setting, n_trials):
    return [f"{100 * rate:.1f}" for rate in rates(setting, n_trials, -1)]


def usual_cases(n_trials):
    columns = {
        "400 normal": {},
        "400 skewed": {"data": "skewed"},
        "400 normal, weights": {"weighted": True},
        "400 skewed, weights": {"data": "skewed", "weighted": True},
        "2,000 skewed, weights": {"data": "skewed", "weighted": True, "n_rows": 2000},
    }
    print_header("Metric", *columns)
    for scoring, title in METRICS.items():
        print_row(
            title, *(" / ".join(cell(Setting(scoring, **s), n_trials)) for s in columns.values())
        )


def hard_cases(n_trials):
    forest = RandomForestRegressor(10, min_samples_leaf=5, random_state=0)
    print_header("Case", "Coverage", "False positives")
    for title, setting in {
        '`"exact"`, skewed': Setting(data="skewed", n_repeats="exact"),
        "100 rows, skewed": Setting(data="skewed", n_rows=100),
        "30 rows, skewed": Setting(data="skewed", n_rows=30),
        "Heavy tails (lognormal)": Setting(data="lognormal"),
        "5 folds, ridge": Folds(Ridge()),
        "5 folds, forest": Folds(forest),
        "40 shops with their own slopes, `Shuffle`": Setting(data="shops"),
        "The same, `Within`": Setting(data="shops", sampler="Within"),
        "Time series (autocorrelation 0.8), `Shuffle`": Setting(data="series"),
        "The same, `Blocks(20)`": Setting(data="series", sampler="Blocks"),
        "Linear dependence, `Conditional`": Setting(data="correlated", sampler="Conditional"),
        "Quadratic dependence, `Conditional`": Setting(data="quadratic", sampler="Conditional"),
    }.items():
        slow = isinstance(setting, Folds) or setting.sampler == "Conditional"
        print_row(title, *cell(setting, n_trials // 4 if slow else n_trials))


if __name__ == "__main__":
    for table in (usual_cases, hard_cases):
        table(int(sys.argv[1]) if len(sys.argv) > 1 else 2000)
