"""A ranker that is scored by query, and survival models that are scored by concordance."""

import numpy as np
from jobs import Job, fitted
from lightgbm import LGBMRanker
from sklearn.datasets import make_regression
from sksurv.ensemble import RandomSurvivalForest
from sksurv.linear_model import CoxPHSurvivalAnalysis
from sksurv.util import Surv

QUERY_ROWS = 20
N_RANKED = 3500
N_PATIENTS = 800


def ranker():
    X, merit = make_regression(3 * N_RANKED, 30, n_informative=10, noise=50, random_state=0)
    grades = np.digitize(merit, np.quantile(merit, [0.5, 0.75, 0.9, 0.97]))
    sizes = np.full(2 * N_RANKED // QUERY_ROWS, QUERY_ROWS)
    model = LGBMRanker(n_estimators=100, n_jobs=1, verbose=-1)
    model.fit(X[N_RANKED:], grades[N_RANKED:], group=sizes)
    return Job(
        "`LGBMRanker`, 100 trees, NDCG@10 by query, 3,500 × 30",
        model,
        X[:N_RANKED],
        grades[:N_RANKED],
        scoring="ndcg@10",
        queries=np.arange(N_RANKED) // QUERY_ROWS,
    )


def patients():
    """Return twice the rows that are measured. Times are whole days, and a third are censored."""
    X, risk = make_regression(2 * N_PATIENTS, 20, n_informative=6, random_state=0)
    rng = np.random.RandomState(0)
    event_time = rng.exponential(365 * np.exp(-risk / risk.std()))
    last_visit = rng.exponential(900, len(X))
    days = np.ceil(np.minimum(event_time, last_visit))
    return X, Surv.from_arrays(event_time <= last_visit, days)


def survival_forest():
    model = RandomSurvivalForest(50, random_state=0)
    title = "Random survival forest, 50 trees, 800 × 20"
    return fitted(title, model, patients(), N_PATIENTS, scoring=None)


def cox():
    title = "Cox regression, 800 × 20"
    return fitted(title, CoxPHSurvivalAnalysis(), patients(), N_PATIENTS, scoring=None)


JOBS = {build.__name__: build for build in (ranker, survival_forest, cox)}
