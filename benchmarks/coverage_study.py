"""Simulate how often the 95% intervals cover the truth, and how often 5% tests err.

python benchmarks/coverage_study.py [table ...] [--trials N] [--jobs N] [--seed N]

The model is fixed, and it uses two columns. y follows the first, so its importance is positive.
y owes nothing to the second, so the importance of that one is exactly 0.
"""

import argparse
import warnings
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from common import print_header, print_row
from joblib import Parallel, delayed
from scipy import special
from scipy.signal import lfilter
from sklearn.base import BaseEstimator, clone
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import Ridge
from sklearn.model_selection import GroupKFold, KFold

from permimp import permutation_importance, samplers

MSE = "neg_mean_squared_error"
RMSE = "neg_root_mean_squared_error"
MEDIAN = "neg_median_absolute_error"
FIRST_SEED = 500_000  # no constant was tuned on the trials from here on
TRUTH_SEED = 10**6
N_CHUNKS = 8
METRICS = {MSE: "Squared error", "r2": "R²", RMSE: "RMSE", "accuracy": "Accuracy"}
METRICS |= {"neg_log_loss": "Log loss", "roc_auc": "ROC AUC"}
METRICS |= {"average_precision": "Average precision", "f1": "F1", "precision": "Precision"}
METRICS |= {"recall": "Recall", "matthews_corrcoef": "MCC"}
OF_THREE_CLASSES = {name: f"{name}_macro" for name in ("f1", "precision", "recall")}
OF_THREE_CLASSES["roc_auc"] = "roc_auc_ovr"
DEPENDENCE = {  # of the second column on the third and the fourth
    "linear": lambda X: X[:, 2],
    "quadratic": lambda X: (X[:, 2] ** 2 - 1) / 1.41,
    "product": lambda X: X[:, 2] * X[:, 3],
    "triple": lambda X: X[:, 2] * X[:, 3] * X[:, 4],
}


@dataclass(frozen=True)
class Setting:
    scoring: str = MSE
    n_rows: int = 400
    data: str = "normal"
    weighted: bool = False
    sampler: str | None = None
    n_repeats: int | str = 5
    n_classes: int = 2

    @property
    def classifies(self):
        return self.scoring not in (MSE, RMSE, "r2")

    def draw(self, rng, n):
        X = rng.randn(n, 3)
        noise = rng.randn(n)
        if self.data == "skewed":  # gamma, with a skewness of 1
            X = (rng.gamma(4, size=(n, 3)) - 4) / 2
        elif self.data == "lognormal":
            X = (np.exp(X) - 1.65) / 2.16
        elif self.data == "shops":  # of 10 rows, each with its own slope on the second column
            noise += X[:, 1] * np.repeat(rng.randn(n // 10), 10)
        elif self.data == "series":
            X, noise = (lfilter([0.6], [1, -0.8], values, axis=0) for values in (X, noise))
        elif self.data in DEPENDENCE:
            X = np.c_[X, rng.randn(n, 2)]
            hidden = DEPENDENCE[self.data](X)
            X[:, 1] = 0.8 * hidden + 0.6 * X[:, 1]
            noise += hidden
        y = X[:, 0] + noise
        if self.classifies:
            y = (rng.rand(n, 1) > self.probabilities(X[:, 0]).cumsum(axis=1)).sum(axis=1)
        return X, y, rng.uniform(0.2, 2, n) if self.weighted else None

    def probabilities(self, sums):
        logits = 1.5 * np.outer(sums, np.arange(self.n_classes) - (self.n_classes - 1) / 2)
        logits[:, -1] -= 3 * (self.data == "rare")  # a tenth of the rows are then positive
        return special.softmax(logits, axis=1)

    def predict(self, X):
        sums = X[:, 0] + 0.3 * X[:, 1]
        sums = sums.round() if self.data == "tied" else sums
        return self.probabilities(sums) if self.classifies else sums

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
            feature_groups=[0] if n_rows else [0, 1],
            sampler=sampler,
            n_repeats=3 if n_rows else self.n_repeats,
            intervals=False if n_rows else "auto",
            random_state=seed,
        )

    def truth(self):
        """The first column is independent of the rest, so all the samplers aim at one value."""
        plain = Setting(self.scoring, data=self.data, n_classes=self.n_classes)
        return plain.measure(TRUTH_SEED, n_rows=400_000).importances_mean[0]

    def trial(self, seed, truth):
        result = self.measure(seed)
        low, high = result.confidence_interval()[0]
        return low <= truth <= high, result.p_values()[1] <= 0.05


@dataclass(frozen=True)
class Folds:
    """The target is the mean importance of the fitted models, on fresh rows."""

    learner: object
    n_folds: int = 5

    def truth(self):
        return None

    def trial(self, seed, _):
        rng = np.random.RandomState(seed)
        X, y, _ = Setting().draw(rng, 400)
        X_new, y_new, _ = Setting().draw(rng, 8000)
        train, test = zip(*KFold(self.n_folds).split(X), strict=True)
        models = [clone(self.learner).fit(X[rows], y[rows]) for rows in train]
        fitted = {"estimator": models, "indices": {"train": train, "test": test}}
        result = permutation_importance(fitted, X, y, scoring=MSE, random_state=seed)
        shuffled = np.c_[rng.permutation(X_new[:, 0]), X_new[:, 1:]]
        truth = np.mean(
            [(m.predict(shuffled) - y_new) ** 2 - (m.predict(X_new) - y_new) ** 2 for m in models]
        )
        low, high = result.confidence_interval()[0]
        return low <= truth <= high, result.p_values()[1] <= 0.05


@dataclass(frozen=True)
class Difference:
    """The model uses two columns alike, and so does y: their importances differ by exactly 0."""

    scoring: str = MSE

    def truth(self):
        return 0.0

    def trial(self, seed, truth):
        rng = np.random.RandomState(seed)
        setting = Setting(self.scoring)
        X = rng.randn(400, 2) + rng.randn(400, 1)
        y = X.mean(axis=1) + rng.randn(400)
        result = permutation_importance(
            lambda X: special.expit(X.sum(axis=1)) if setting.classifies else X.mean(axis=1),
            X,
            y > 0 if setting.classifies else y,
            scoring=self.scoring,
            random_state=seed,
        ).difference("x0", "x1")
        low, high = result.confidence_interval()[0]
        return low <= truth <= high, result.p_values()[0] <= 0.05


@dataclass(frozen=True)
class Panel:
    """Many rows for each label, and noise that a label's rows share.

    The first column is constant within a label, and the second varies. y follows both. The third
    is constant within a label too, and useless. A trial has a coverage for each of the first two.
    """

    n_labels: int = 40
    size: int | None = 25  # None for lognormal sizes
    scoring: str = MSE
    groups: bool = True
    n_repeats: int | str = 5
    max_samples: float = 1.0
    sampler: object = None
    cv: object = None  # every fold gets the same fixed model

    def draw(self, rng):
        sizes = self.size or np.ceil(10 * rng.lognormal(size=self.n_labels)).astype(int)
        labels = np.repeat(np.arange(self.n_labels), sizes)
        shared = rng.randn(self.n_labels, 4)[labels]
        X = shared[:, :3].copy()
        X[:, 1] = 0.6 * X[:, 1] + 0.8 * rng.randn(len(X))
        y = X[:, 0] + X[:, 1] + 0.7 * shared[:, 3] + 0.7 * rng.randn(len(X))
        if self.scoring.startswith("ndcg"):
            y = np.digitize(y, [0, 1, 2])
        elif self.scoring in ("accuracy", "roc_auc", "neg_log_loss", "f1"):
            y = y > 0
        return X, y, labels

    def predict(self, X):
        sums = X[:, 0] + X[:, 1] + 0.3 * X[:, 2]
        return sums if self.scoring in (MSE, RMSE, MEDIAN, "r2") else special.expit(sums)

    def measure(self, seed, intervals=True):
        X, y, labels = self.draw(np.random.RandomState(seed))
        model = self.predict
        if self.cv is not None:
            train, test = zip(*self.cv.split(X, y, labels), strict=True)
            model = {"estimator": [model] * len(test), "indices": {"train": train, "test": test}}
        return permutation_importance(
            model,
            X,
            y,
            scoring=self.scoring,
            groups=labels if self.groups else None,
            n_repeats=self.n_repeats,
            max_samples=self.max_samples,
            sampler=self.sampler,
            intervals=intervals,
            algorithm="brute",  # the quickest to set up
            random_state=seed,
        )

    def truth(self):
        large = Panel(20_000, self.size, self.scoring, n_repeats=2)
        return large.measure(TRUTH_SEED, intervals=False).importances_mean[:2]

    def trial(self, seed, truth):
        result = self.measure(seed)
        low, high = result.confidence_interval()[:2].T
        return *((low <= truth) & (truth <= high)), result.p_values()[2] <= 0.05


@dataclass(frozen=True)
class Queries(Panel):
    """For a ranking, the useless column must vary within a query, or it would do harm."""

    scoring: str = "ndcg@10"

    def draw(self, rng):
        X, y, labels = super().draw(rng)
        X[:, 2] = rng.randn(len(X))
        return X, y, labels

    def truth(self):
        large = replace(self, n_labels=20_000, n_repeats=2)
        return large.measure(TRUTH_SEED, intervals=False).importances_mean[:2]


@dataclass(frozen=True)
class PanelDifference(Panel):
    """y follows the first two columns, which are alike: their importances differ by exactly 0."""

    def truth(self):
        return 0.0

    def trial(self, seed, truth):
        rng = np.random.RandomState(seed)
        labels = np.repeat(np.arange(self.n_labels), self.size)
        shared = rng.randn(self.n_labels, 3)[labels]
        X = shared[:, :2]
        y = shared.sum(axis=1) + rng.randn(len(X))
        result = permutation_importance(
            lambda X: X.sum(axis=1), X, y, scoring=MSE, groups=labels, random_state=seed
        ).difference("x0", "x1")
        low, high = result.confidence_interval()[0]
        return low <= truth <= high, result.p_values()[0] <= 0.05


@dataclass(frozen=True)
class Survival:
    """A fixed Cox model, with exponential times and about a third of the rows censored."""

    n_rows: int = 400
    tied: bool = False  # times and columns are rounded

    def measure(self, seed, n_rows):
        from sksurv.base import SurvivalAnalysisMixin
        from sksurv.util import Surv

        class Cox(SurvivalAnalysisMixin, BaseEstimator):
            def predict(self, X):
                return X[:, 0] + 0.3 * X[:, 1]

        rng = np.random.RandomState(seed)
        X = rng.randn(n_rows, 2).round(0 if self.tied else 9)
        death = rng.exponential(np.exp(-X[:, 0]))
        leaving = rng.exponential(2.5, n_rows)
        time = np.minimum(death, leaving)
        y = Surv.from_arrays(death <= leaving, np.ceil(5 * time) if self.tied else time)
        return permutation_importance(Cox(), X, y, random_state=seed)

    def truth(self):
        seeds = range(TRUTH_SEED, TRUTH_SEED + 30)
        return np.mean([self.measure(seed, 3000).importances_mean[0] for seed in seeds])

    def trial(self, seed, truth):
        result = self.measure(seed, self.n_rows)
        low, high = result.confidence_interval()[0]
        return low <= truth <= high, result.p_values()[1] <= 0.05


@dataclass(frozen=True)
class OrderedRows:
    """How often the note on ordered rows appears. The model uses every column."""

    data: str = "normal"
    n_columns: int = 3
    n_folds: int = 0

    def predict(self, X):
        return X @ (1 / np.arange(1, self.n_columns + 1))

    def truth(self):
        return None

    def trial(self, seed, _):
        rng = np.random.RandomState(seed)
        values = rng.randn(400, self.n_columns + 1)
        if self.data == "lognormal":
            values = np.exp(values)
        elif self.data == "series":
            values = lfilter([0.6], [1, -0.8], values, axis=0)
        elif self.data == "walk":
            values = values.cumsum(axis=0)
        X = values[:, 1:]
        y = X[:, 0] + values[:, 0]
        model = self.predict
        if self.n_folds:
            cv = KFold(self.n_folds, shuffle=True, random_state=seed)
            train, test = zip(*cv.split(X), strict=True)
            model = {"estimator": [model] * len(test), "indices": {"train": train, "test": test}}
        result = permutation_importance(
            model, X, y, scoring=MSE, algorithm="brute", random_state=seed
        )
        return (any("Neighbouring rows" in note for note in result.notes),)


def rates(setting, n_trials, n_jobs=1, first_seed=0):
    """Return how often each outcome of a trial is true, such as coverage and a false positive."""

    def run(seeds, truth):
        with warnings.catch_warnings(action="ignore"):
            return [setting.trial(seed, truth) for seed in seeds]

    truth = setting.truth()
    chunks = np.array_split(first_seed + np.arange(n_trials), N_CHUNKS)
    outcomes = Parallel(n_jobs)(delayed(run)(seeds, truth) for seeds in chunks)
    return np.concatenate(outcomes).mean(axis=0)


def metrics_table():
    columns = {
        "Plain": {},
        "Skewed, weights": {"data": "skewed", "weighted": True},
        "Tied outputs": {"data": "tied"},
    }
    rows = {}
    for scoring, title in METRICS.items():
        rows[title] = [Setting(scoring, **options) for options in columns.values()]
        averaged = Setting(OF_THREE_CLASSES.get(scoring, scoring), n_classes=3, weighted=True)
        rows[title].append(averaged if averaged.classifies else None)
    return ["Metric", *columns, "3 classes, weights"], rows


def cases_table():
    return ["Case", "Rates"], {
        '`"exact"`, skewed': [Setting(data="skewed", n_repeats="exact")],
        "30 rows, skewed": [Setting(data="skewed", n_rows=30)],
        "Heavy tails (lognormal)": [Setting(data="lognormal")],
        "The same, 100 rows": [Setting(data="lognormal", n_rows=100)],
        "ROC AUC, 40 positive rows": [Setting("roc_auc", data="rare")],
        "F1, 40 positive rows": [Setting("f1", data="rare")],
        "Balanced accuracy, 40 positive rows": [Setting("balanced_accuracy", data="rare")],
        "40 shops with their own slopes, `Shuffle`": [Setting(data="shops")],
        "The same, `Within`": [Setting(data="shops", sampler="Within")],
        "Time series (autocorrelation 0.8), `Shuffle`": [Setting(data="series")],
        "The same, `Blocks(20)`": [Setting(data="series", sampler="Blocks")],
        "The same, RMSE": [Setting(RMSE, data="series", sampler="Blocks")],
        "`difference`": [Difference()],
        "`difference`, ROC AUC": [Difference("roc_auc")],
    }


def conditional_table():
    rows = {kind.title(): [Setting(data=kind, sampler="Conditional")] for kind in DEPENDENCE}
    return ["Dependence", "Rates"], rows


def folds_table(title, learner):
    rows = {title: [Folds(learner, k) for k in (2, 5, 10)]}
    return ["Learner", "2 folds", "5 folds", "10 folds"], rows


def labels_table():
    shapes = {"200 × 5": (200, 5), "40 × 25": (40, 25), "60 of lognormal sizes": (60, None)}
    rows = {title: [Panel(*shape, groups=False), Panel(*shape)] for title, shape in shapes.items()}
    return ["Labels × rows", "Without `groups`", "With `groups`"], rows


def label_cases_table():
    return ["Case", "Rates"], {
        "Accuracy": [Panel(scoring="accuracy")],
        "ROC AUC": [Panel(scoring="roc_auc")],
        '`"exact"`, 40 × 10': [Panel(size=10, n_repeats="exact")],
        "`max_samples=0.3`": [Panel(max_samples=0.3)],
        "`difference`": [PanelDifference()],
        "`GroupKFold(5)`": [Panel(cv=GroupKFold(5))],
        "Shuffled `KFold(5)`": [Panel(cv=KFold(5, shuffle=True, random_state=0))],
    }


def ranking_table():
    return ["Case", "Rates"], {
        "NDCG@10, 40 queries of 25 rows": [Queries(40, 25)],
        "The same, 60 queries of lognormal sizes": [Queries(60, None)],
    }


def survival_table():
    return ["Case", "Rates"], {
        "Concordance index, 400 rows": [Survival()],
        "The same, tied times and risks": [Survival(tied=True)],
    }


def order_table():
    return ["Rows", "Calls with the note"], {
        "Independent, 3 columns": [OrderedRows()],
        "Independent, 30 lognormal columns": [OrderedRows("lognormal", 30)],
        "Independent, 3 columns, 3 shuffled folds": [OrderedRows(n_folds=3)],
        "Autocorrelation 0.8": [OrderedRows("series")],
        "Random walks, 3 shuffled folds": [OrderedRows("walk", n_folds=3)],
    }


FOREST = RandomForestRegressor(10, min_samples_leaf=5, random_state=0)
TABLES = {
    "metrics": metrics_table,
    "cases": cases_table,
    "conditional": conditional_table,
    "ridge-folds": partial(folds_table, "Ridge", Ridge()),
    "forest-folds": partial(folds_table, "Forest", FOREST),
    "labels": labels_table,
    "label-cases": label_cases_table,
    "ranking": ranking_table,
    "survival": survival_table,
    "order": order_table,
}


def cell(setting, arguments):
    if setting is None:
        return ""
    found = rates(setting, arguments.trials, arguments.jobs, arguments.seed)
    return " / ".join(f"{100 * rate:.1f}" for rate in found)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(TABLES)}; by default all")
    parser.add_argument("--trials", type=int, default=2000)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--seed", type=int, default=FIRST_SEED, help="of the first trial")
    arguments = parser.parse_args()
    if unknown := set(arguments.tables) - set(TABLES):
        parser.error(f"unknown tables: {', '.join(unknown)}")
    for name in arguments.tables or TABLES:
        header, rows = TABLES[name]()
        print_header(*header)
        for title, settings in rows.items():
            print_row(title, *(cell(setting, arguments) for setting in settings))
