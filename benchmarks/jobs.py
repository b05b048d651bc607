"""The models and the data that the benchmarks measure."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
from catboost import CatBoostRegressor
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.compose import make_column_transformer
from sklearn.datasets import make_classification, make_regression
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC
from statsmodels.datasets import randhie
from xgboost import XGBRegressor


@dataclass
class Job:
    title: str
    model: Any
    X: Any
    y: Any
    scoring: str | None = "r2"  # each model's default, unless the title says otherwise
    n_repeats: Any = 10
    is_function: bool = False
    queries: Any = None  # a label for each row


class Opaque(RegressorMixin, BaseEstimator):
    """Hides a function's structure, and lets the peers call it."""

    def __init__(self, function):
        self.function = function

    def fit(self, X, y):
        return self

    def predict(self, X):
        return self.function(X)


def fitted(title, model, data, n_rows, **options):
    """Measure the first rows, and train on the others."""
    X, y = data
    scoring = "accuracy" if isinstance(model, ClassifierMixin) else "r2"
    model.fit(X[n_rows:], y[n_rows:])
    return Job(title, model, X[:n_rows], y[:n_rows], **{"scoring": scoring} | options)


def wide(n_rows=15000, n_columns=100):
    return make_regression(
        n_rows, n_columns, n_informative=min(20, n_columns), noise=10, random_state=0
    )


def narrow(n_rows=10000):
    return make_classification(
        n_rows, 10, n_informative=3, n_redundant=0, n_repeated=0, random_state=0, shuffle=False
    )


@cache
def narrow_forest():
    X, y = narrow()
    X_fit, X, y_fit, y = train_test_split(X, y, test_size=0.3, random_state=1, stratify=y)
    model = RandomForestClassifier(250, random_state=0).fit(X_fit, y_fit)
    return Job("Random forest classifier, 250 trees, 3,000 × 10", model, X, y, "accuracy")


def wide_forest():
    model = RandomForestRegressor(100, max_features="sqrt", random_state=0)
    return fitted("Random forest regressor, 100 trees, 5,000 × 100", model, wide(), 5000)


@cache
def boosting():
    model = HistGradientBoostingRegressor(max_iter=200, random_state=0)
    return fitted("Histogram gradient boosting, 200 trees, 5,000 × 100", model, wide(), 5000)


def boosting_exact():
    job = boosting()
    return Job('The same, "exact", against one repeat', job.model, job.X, job.y, n_repeats="exact")


def lightgbm():
    model = LGBMRegressor(n_estimators=200, n_jobs=1, verbose=-1)
    return fitted("LightGBM, 200 trees, 5,000 × 100", model, wide(), 5000)


def xgboost():
    model = XGBRegressor(n_estimators=200, n_jobs=1)
    return fitted("XGBoost, 200 trees, 5,000 × 100", model, wide(), 5000)


def catboost():
    model = CatBoostRegressor(200, thread_count=1, verbose=0, allow_writing_files=False)
    return fitted("CatBoost, 200 trees, 5,000 × 100", model, wide(), 5000)


def ridge():
    return fitted("Ridge, 20,000 × 200", Ridge(), wide(60000, 200), 20000)


def one_hot():
    X, y = make_classification(6000, 20, n_informative=8, random_state=0)
    X = pd.DataFrame(X).apply(lambda column: pd.qcut(column, 8, labels=[*"abcdefgh"]).astype(str))
    model = make_pipeline(OneHotEncoder(handle_unknown="ignore"), LogisticRegression())
    title = "One-hot pipeline and logistic regression, 2,000 × 20 strings"
    return fitted(title, model, (X.add_prefix("c"), y), 2000, scoring="accuracy")


def svc():
    X, y = narrow(9000)
    order = np.random.RandomState(0).permutation(len(X))
    return fitted("RBF SVC, 3,000 × 10", SVC(), (X[order], y[order]), 3000)


def function():
    X, y = make_regression(900, 5, n_informative=5, noise=10, random_state=0)
    dummies = [np.eye(9)[pd.qcut(X[:, j], 9, labels=False)] for j in (3, 4)]
    title = "Scaler and MLP behind a plain function, 300 × 21 (18 one-hot), 50 repeats"
    return hidden_perceptron(title, np.hstack([X[:, :3], *dummies]), y)


def function_continuous():
    X, y = make_regression(900, 21, n_informative=8, noise=10, random_state=0)
    return hidden_perceptron("The same with 21 continuous columns", X, y)


def hidden_perceptron(title, X, y):
    model = make_pipeline(StandardScaler(), MLPRegressor(max_iter=300, random_state=0))
    model.fit(X[300:], y[300:] / y.std())
    hidden = Opaque(lambda X: model.predict(X))
    return Job(title, hidden, X[:300], y[:300] / y.std(), n_repeats=50, is_function=True)


def real_data():
    data = randhie.load_pandas()
    X = data.exog.sample(frac=1, random_state=0)
    y = data.endog.sample(frac=1, random_state=0) > 0
    steps = make_column_transformer((OneHotEncoder(), ["lncoins"]), remainder=StandardScaler())
    model = make_pipeline(steps, LGBMClassifier(n_estimators=200, n_jobs=1, verbose=-1))
    title = "RAND health data, ColumnTransformer and LightGBM, ROC AUC, 6,730 × 9"
    return fitted(title, model, (X, y.to_numpy().astype(int)), 6730, scoring="roc_auc")


def multiclass():
    data = make_classification(15000, 50, n_informative=20, n_classes=5, random_state=0)
    model = HistGradientBoostingClassifier(max_iter=40, random_state=0)
    title = "Histogram boosting, 5 classes, 200 trees, log loss, 5,000 × 50"
    return fitted(title, model, data, 5000, scoring="neg_log_loss")


def quadratic():
    title = "Other: quadratic discriminant analysis, 5,000 × 50"
    data = make_classification(15000, 50, n_redundant=0, random_state=0)
    return fitted(title, QuadraticDiscriminantAnalysis(), data, 5000)


def cheap_function():
    X, y = wide(20000, 100)
    weights = Ridge().fit(X, y).coef_
    title = "Other: a matrix product behind a plain function, 20,000 × 100"
    return Job(title, Opaque(lambda X: X @ weights), X, y, is_function=True)


JOBS = {
    build.__name__: build
    for build in (
        narrow_forest,
        wide_forest,
        boosting,
        boosting_exact,
        lightgbm,
        xgboost,
        catboost,
        ridge,
        one_hot,
        svc,
        function,
        function_continuous,
        real_data,
        multiclass,
        quadratic,
        cheap_function,
    )
}
