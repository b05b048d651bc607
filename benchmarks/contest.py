"""The selectors beside Boruta and RFECV: the same model for all, judged on fresh rows.

python benchmarks/contest.py [easy] [weak] [wide] [khan] [noise] [recursive] [--seeds N]
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

import contest_data
import numpy as np
from boruta import BorutaPy
from common import print_header, print_row, seconds, times, use_one_thread
from contest_data import blocks, independent, mixed
from lightgbm import LGBMClassifier
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_selection import RFECV
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import StratifiedKFold
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler, scale

import permimp

FIGURES = {
    "Real kept": "{:.1f}".format,
    "Noise kept": "{:.1f}".format,
    "Runs that keep nothing": "{:.0%}".format,
    "Log loss": "{:.3f}".format,
    "Accuracy": "{:.3f}".format,
    "Time": seconds,
}


def scaled_linear(random_state):
    return make_pipeline(StandardScaler(), LogisticRegression(random_state=random_state))


MODELS = {
    "boosting": partial(
        LGBMClassifier, n_estimators=50, num_leaves=15, importance_type="gain", verbose=-1, n_jobs=1
    ),
    "forest": partial(RandomForestClassifier, 30, min_samples_leaf=5),
    "linear": LogisticRegression,
    "scaler + linear": scaled_linear,
}


class Logistic(LogisticRegression):
    """Boruta reads only ``feature_importances_``, and always sets ``n_estimators``."""

    @property
    def feature_importances_(self):
        return np.abs(self.coef_).mean(axis=0)

    def set_params(self, n_estimators=None, **params):
        return super().set_params(**params)


class ScaledLogistic(Logistic):
    def fit(self, X, y):
        return super().fit(scale(X), y)


def all_relevant(model, seed):
    return permimp.AllRelevantSelector(model, refit=False, random_state=seed)


def boruta(model, seed):
    if isinstance(model, LogisticRegression):
        model = Logistic()
    elif isinstance(model, Pipeline):
        model = ScaledLogistic()
    return BorutaPy(model, n_estimators=getattr(model, "n_estimators", None), random_state=seed)


def recursive(model, seed):
    return permimp.RecursiveSelector(model, random_state=seed)


def rfecv(model, seed):
    folds = StratifiedKFold(5, shuffle=True, random_state=seed)
    return RFECV(model, cv=folds, scoring="neg_log_loss")


@dataclass(frozen=True)
class Job:
    title: str
    make_data: Callable
    n_rows: int
    models: tuple[str, ...]
    n_seeds: int = 3


def play(job, model, entrant, seed):
    """Return the values of ``FIGURES`` for one selector and one seed."""
    data = job.make_data(np.random.default_rng(seed), job.n_rows)
    selector = entrant(MODELS[model](random_state=seed), seed)
    start = time.process_time()
    kept = selector.fit(data.X, data.y).support_
    took = time.process_time() - start

    judge = MODELS[model](random_state=seed) if kept.any() else DummyClassifier()
    judge.fit(data.X[:, kept], data.y)
    fresh = data.X_fresh[:, kept]
    return (
        (kept & data.is_real).sum(),
        (kept & ~data.is_real).sum(),
        not kept.any(),
        log_loss(data.y_fresh, judge.predict_proba(fresh)),
        judge.score(fresh, data.y_fresh),
        took,
    )


def print_result(entrants, job, model, n_seeds):
    ours, theirs = (
        np.mean([play(job, model, entrant, seed) for seed in range(n_seeds)], axis=0)
        for entrant in entrants.values()
    )
    figures = zip(FIGURES.values(), ours, theirs, strict=True)
    cells = [f"{show(our)} / {show(their)}" for show, our, their in figures]
    sooner = times(theirs[-1] / ours[-1])
    print_row(f"{job.title}; {job.n_rows:,} rows", model, n_seeds, *cells, sooner)


def print_table(name, n_seeds):
    entrants, *jobs = TABLES[name]
    if name == "khan" and find_spec("ISLP") is None:
        print("\nkhan: skipped. Its data comes with: pip install --no-deps ISLP")
        return
    print(f"\n{name}: each cell is {' / '.join(entrants)}")
    print_header("Data", "Model", "Seeds", *FIGURES, "Sooner")
    for job in jobs:
        for model in job.models:
            print_result(entrants, job, model, n_seeds or job.n_seeds)


def warm_up():
    """Load or compile the code for trees, which happens once in a process."""
    X, y, *_ = independent(np.random.default_rng(0), 200, real=2, noise=2)
    for model in ("boosting", "forest"):
        fitted = MODELS[model]().fit(X, y)
        permimp.permutation_importance(fitted, X, y, scoring="neg_log_loss", algorithm="trees")


BORUTA = {"AllRelevantSelector": all_relevant, "Boruta": boruta}
RFE = {"RecursiveSelector": recursive, "RFECV": rfecv}
EACH_MODEL = ("boosting", "forest", "linear")
LINEAR = ("linear",)
SCALED = ("scaler + linear",)
IN_BLOCKS = partial(blocks, real=100, noise=1900, size=20)
NOISE_IN_BLOCKS = partial(blocks, real=0, noise=2000, size=20)
TABLES = {
    "easy": (
        BORUTA,
        Job("Breast cancer, 30 real and 60 shuffled", contest_data.breast_cancer, 400, EACH_MODEL),
        Job(
            "5 informative, 15 redundant, 40 noise",
            partial(mixed, informative=5, redundant=15, noise=40),
            n_rows=600,
            models=EACH_MODEL,
        ),
        Job("4 signals in 20 near copies, 20 noise", contest_data.near_copies, 500, EACH_MODEL),
    ),
    "weak": (
        BORUTA,
        Job(
            "20 weak, 30 noise",
            partial(independent, real=20, noise=30, weight=0.5),
            n_rows=1000,
            models=("boosting", "linear"),
        ),
        Job(
            "10 real, 490 noise",
            partial(independent, real=10, noise=490),
            n_rows=600,
            models=EACH_MODEL,
        ),
    ),
    "wide": (
        BORUTA,
        Job("100 real and 1,900 noise, in blocks of 20", IN_BLOCKS, 200, ("forest", "linear"), 5),
        Job("100 real and 1,900 noise, in blocks of 20", IN_BLOCKS, 100, ("forest", "linear"), 5),
        Job("Parkinson's speech, 751 columns", contest_data.speech, 120, ("forest", *SCALED), 5),
    ),
    "khan": (
        BORUTA,
        Job("Khan's 2,308 genes", contest_data.khan, 63, SCALED, 5),
        Job("The same, labels shuffled", contest_data.shuffled_khan, 63, SCALED, 10),
    ),
    "noise": (
        BORUTA,
        Job("50 columns", partial(independent, real=0, noise=50), 300, EACH_MODEL, 5),
        Job("2,000 columns in blocks of 20", NOISE_IN_BLOCKS, 100, ("forest",), 5),
        Job("2,000 columns in blocks of 20", NOISE_IN_BLOCKS, 100, LINEAR, 10),
        Job("2,308 columns", partial(independent, real=0, noise=2308), 63, SCALED, 10),
    ),
    "recursive": (
        RFE,
        Job(
            "5 informative, 5 redundant, 70 noise",
            partial(mixed, informative=5, redundant=5, noise=70),
            n_rows=500,
            models=("boosting",),
            n_seeds=1,
        ),
        Job("4 signals in 20 near copies, 20 noise", contest_data.near_copies, 500, LINEAR),
        Job("10 real, 70 noise", partial(independent, real=10, noise=70), 1000, LINEAR),
        Job("10 real, 490 noise", partial(independent, real=10, noise=490), 1000, LINEAR, 1),
    ),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(TABLES)}; by default all")
    parser.add_argument("--seeds", type=int, help="by default, each job's own count")
    arguments = parser.parse_args()
    if unknown := set(arguments.tables) - set(TABLES):
        parser.error(f"no such table: {', '.join(unknown)}")
    use_one_thread()
    warm_up()
    for table in arguments.tables or TABLES:
        print_table(table, arguments.seeds)
