"""Simulate how often the 95% intervals cover the truth, and how often 5% tests err.

python benchmarks/coverage_study.py [table ...] [--trials N] [--jobs N] [--seed N]

The model is fixed, and it uses two columns. y follows the first, so its importance is positive.
y owes nothing to the second, so the importance of that one is exactly 0. coverage.md has the
method and the results.
"""

import argparse
import warnings
from dataclasses import dataclass, replace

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
from permimp._data import Dataset
from permimp._refitting.folds import default_folds

MSE = "neg_mean_squared_error"
RMSE = "neg_root_mean_squared_error"
MEDIAN = "neg_median_absolute_error"
FIRST_SEED = 500_000  # no constant was tuned on the trials from here on
TRUTH_SEED = 10**6
N_CHUNKS = 8
WARM_UP = 200  # rows, until a series has its full variance
SHARED_ROWS_FACTOR = 1.35  # on the variance of folds, as in permimp
SHARE_FOR_SLOW = 0.4  # of the trials, for settings in which each takes many measurements
METRICS = {MSE: "Squared error", "r2": "R²", RMSE: "RMSE", "accuracy": "Accuracy"}
METRICS |= {"neg_log_loss": "Log loss", "roc_auc": "ROC AUC"}
METRICS |= {"average_precision": "Average precision", "f1": "F1", "precision": "Precision"}
METRICS |= {"recall": "Recall", "matthews_corrcoef": "MCC"}
OF_THREE_CLASSES = {name: f"{name}_macro" for name in ("f1", "precision", "recall")}
OF_THREE_CLASSES["roc_auc"] = "roc_auc_ovr"
DEPENDENCE = {  # of the second column on the later ones
    "linear": lambda X: X[:, 2],
    "quadratic": lambda X: (X[:, 2] ** 2 - 1) / 1.41,
    "product": lambda X: X[:, 2] * X[:, 3],
    "triple": lambda X: X[:, 2] * X[:, 3] * X[:, 4],
    "signs": lambda X: np.sign(X[:, 2:]).prod(axis=1),
}


def in_each_fold(model, splits):
    train, test = zip(*splits, strict=True)
    return {"estimator": [model] * len(test), "indices": {"train": train, "test": test}}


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
    def is_slow(self):
        return self.scoring == MEDIAN

    @property
    def classifies(self):
        return self.scoring not in (MSE, RMSE, MEDIAN, "r2")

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
            "short Blocks": samplers.Blocks(4),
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
            intervals=not n_rows,
            algorithm="brute",  # the quickest to set up
            random_state=seed,
        )

    def truth(self):
        """The first column is independent of the rest, so all the samplers aim at one value."""
        plain = Setting(self.scoring, data=self.data, n_classes=self.n_classes)
        return plain.measure(TRUTH_SEED, n_rows=200_000).importances_mean[0]

    def trial(self, seed, truth):
        result = self.measure(seed)
        low, high = result.confidence_interval()[0]
        return low <= truth <= high, result.p_values()[1] <= 0.05


@dataclass(frozen=True)
class Dependent(Setting):
    """Under ``Conditional``. A trial also tells whether the useless column's p-value is NaN."""

    sampler: str = "Conditional"

    def trial(self, seed, truth):
        result = self.measure(seed)
        low, high = result.confidence_interval()[0]
        p_value = result.p_values()[1]
        return low <= truth <= high, p_value <= 0.05, np.isnan(p_value)


@dataclass(frozen=True)
class Folds:
    """The target is the mean importance of the fitted models, on fresh rows."""

    learner: object
    n_folds: int = 5
    is_slow = True

    def truth(self):
        return None

    def trial(self, seed, _):
        rng = np.random.RandomState(seed)
        X, y, _ = Setting().draw(rng, 400)
        X_new, y_new, _ = Setting().draw(rng, 8000)
        train, test = zip(*KFold(self.n_folds).split(X), strict=True)
        models = [clone(self.learner).fit(X[rows], y[rows]) for rows in train]
        fitted = {"estimator": models, "indices": {"train": train, "test": test}}
        options = {"scoring": MSE, "feature_groups": [0, 1], "random_state": seed}
        result = permutation_importance(fitted, X, y, **options)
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

    @property
    def is_slow(self):
        return self.cv is not None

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
            model = in_each_fold(model, self.cv.split(X, y, labels))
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
class Series:
    """Every column and the noise have one autocorrelation. y also follows a weak third column.

    A trial adds whether that one is found, and whether it would be if each row counted in full.
    """

    correlation: float = 0.0
    n_rows: int = 400
    folds: str | None = None
    max_samples: float = 1.0
    sorted_by: str | None = None

    @property
    def is_slow(self):
        return self.folds is not None

    @staticmethod
    def predict(X):
        return X @ [1, 0.3, 0.15]

    def truth(self):
        return 2.0

    def trial(self, seed, truth):
        rng = np.random.RandomState(seed)
        scale = np.sqrt(1 - self.correlation**2)
        values = lfilter(
            [scale], [1, -self.correlation], rng.randn(WARM_UP + self.n_rows, 4), axis=0
        )
        X = values[WARM_UP:, :3]
        y = X @ [1, 0, 0.15] + values[WARM_UP:, 3]
        if self.sorted_by:
            order = np.argsort(y if self.sorted_by == "y" else X[:, 0])
            X, y = X[order], y[order]

        model = self.predict
        if self.folds == "default":
            model = in_each_fold(model, default_folds(None, Dataset.check(X, y), rng=rng))
        elif self.folds:
            shuffled = {"shuffle": True, "random_state": seed} if self.folds == "shuffled" else {}
            model = in_each_fold(model, KFold(5, **shuffled).split(X))
        options = {"max_samples": self.max_samples, "algorithm": "brute", "random_state": seed}
        result = permutation_importance(model, X, y, scoring=MSE, **options)

        parts = result.folds or [result]
        plain = np.mean([part._errors.plain_variance[2] for part in parts]) / len(parts)
        plain *= SHARED_ROWS_FACTOR if result.folds else 1
        low, high = result.confidence_interval()[0]
        is_found_plainly = result.importances_mean[2] > 1.649 * np.sqrt(plain)
        return low <= truth <= high, *(result.p_values()[1:] <= 0.05), is_found_plainly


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
        "The same, 15 positive rows": [Setting("roc_auc", data="rare", n_rows=150)],
        "F1, 40 positive rows": [Setting("f1", data="rare")],
        "Balanced accuracy, 40 positive rows": [Setting("balanced_accuracy", data="rare")],
        "40 shops with their own slopes, `Shuffle`": [Setting(data="shops")],
        "The same, `Within`": [Setting(data="shops", sampler="Within")],
        "Autocorrelation 0.8, `Blocks(20)`": [Setting(data="series", sampler="Blocks")],
        "The same, `Blocks(4)`": [Setting(data="series", sampler="short Blocks")],
        "Autocorrelation 0.8, median error": [Setting(MEDIAN, data="series")],
        "The same, ROC AUC": [Setting("roc_auc", data="series")],
        "`difference`": [Difference()],
        "`difference`, ROC AUC": [Difference("roc_auc")],
    }


def conditional_table():
    rows = {kind.title(): [Dependent(data=kind)] for kind in DEPENDENCE}
    return ["Dependence", "Rates"], rows


def folds_table():
    forest = RandomForestRegressor(10, min_samples_leaf=5, random_state=0)
    return ["Learner", "Rates"], {
        "Ridge, 2 folds": [Folds(Ridge(), 2)],
        "Ridge, 5 folds": [Folds(Ridge())],
        "Forest, 5 folds": [Folds(forest)],
    }


def labels_table():
    shapes = {f"{count} × 25": (count, 25) for count in (5, 10, 19, 40)}
    shapes |= {"200 × 5": (200, 5), "60 of lognormal sizes": (60, None)}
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
        "The same, 10 × 25": [Panel(10, cv=GroupKFold(5))],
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
    return ["Rows", "Rates"], {
        "Independent": [Series()],
        "Independent, sorted by y": [Series(sorted_by="y")],
        "Independent, sorted by the first column": [Series(sorted_by="x")],
        **{f"Autocorrelation {value}": [Series(value)] for value in (0.5, 0.8, 0.95)},
        "0.8, a random quarter of 2,000 rows": [Series(0.8, 2000, max_samples=0.25)],
        "Independent, default folds": [Series(folds="default")],
        "0.8, default folds": [Series(0.8, folds="default")],
        "0.8, `KFold(5)`": [Series(0.8, folds="plain")],
        "0.8, shuffled `KFold(5)`": [Series(0.8, folds="shuffled")],
    }


TABLES = {
    "metrics": metrics_table,
    "cases": cases_table,
    "conditional": conditional_table,
    "folds": folds_table,
    "labels": labels_table,
    "label-cases": label_cases_table,
    "ranking": ranking_table,
    "survival": survival_table,
    "order": order_table,
}


def cell(setting, arguments):
    if setting is None:
        return ""
    share = SHARE_FOR_SLOW if getattr(setting, "is_slow", False) else 1
    found = rates(setting, round(share * arguments.trials), arguments.jobs, arguments.seed)
    return " / ".join(f"{100 * rate:.1f}" for rate in found)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(TABLES)}; by default all")
    parser.add_argument("--trials", type=int, default=1000)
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
