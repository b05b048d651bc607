"""Jobs that leave little to gain: tall tables, cheap models and costly steps. 5 repeats each."""

from functools import partial

import numpy as np
from jobs import Job, wide
from lightgbm import LGBMRegressor
from sklearn.feature_extraction import FeatureHasher
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, WhiteKernel
from sklearn.linear_model import Ridge
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer


def job(title, model, n_rows, n_columns, n_training=5000, change=np.asarray):
    X, y = wide(n_rows + n_training, n_columns)
    X = change(X)
    y = (y / y.std()).astype(X.dtype)
    model.fit(X[n_rows:], y[n_rows:])
    return Job(f"{title}, {n_rows:,} × {n_columns}", model, X[:n_rows], y[:n_rows], n_repeats=5)


def perceptron(title, *layers):
    model = MLPRegressor(hidden_layer_sizes=layers, max_iter=20, random_state=0)
    return job(title, model, 10_000, 50, change=np.float32)


def gaussian_process():
    """Its kernel is fitted, as by default."""
    model = GaussianProcessRegressor(1.0 * RBF() + WhiteKernel())
    title = "Gaussian process, constant × RBF + white noise, 800 training rows"
    return job(title, model, 2000, 20, n_training=800)


def hashed(X):
    tokens = ([f"{j}={value}" for j, value in enumerate(row)] for row in X.tolist())
    return FeatureHasher(input_type="string").transform(tokens)


def hasher(title, decimals):
    model = make_pipeline(FunctionTransformer(hashed), Ridge(max_iter=10))
    return job(title, model, 2000, 12, n_training=2000, change=partial(np.round, decimals=decimals))


def add_costly_column(X):
    waves = np.sin(X @ np.random.RandomState(0).randn(X.shape[1], 300) / X.shape[1])
    return np.column_stack([X, waves.mean(axis=1)])


def add_ratio(X):
    return np.column_stack([X, X[:, 0] / (1 + np.abs(X[:, 1]))])


def piped(title, step, last, n_rows, n_columns):
    return job(title, make_pipeline(FunctionTransformer(step), last), n_rows, n_columns)


LIGHTGBM = partial(LGBMRegressor, n_jobs=1, verbose=-1)
COSTLY = "A costly step that makes one output from all columns"
RATIO = "A step that adds one ratio, then LightGBM"

JOBS = {
    "tall_ridge": partial(job, "Ridge", Ridge(), 1_000_000, 10),
    "thin_ridge": partial(job, "Ridge", Ridge(), 2_000_000, 2),
    "perceptron": partial(perceptron, "`MLPRegressor()` in float32", 100),
    "two_layers": partial(perceptron, "The same with layers of 128 and 64", 128, 64),
    "gaussian_process": gaussian_process,
    "hasher": partial(hasher, "A `FeatureHasher` in a `FunctionTransformer`, then Ridge", 0),
    "hasher_collisions": partial(hasher, "The same with so many values that some collide", 6),
    "costly_step": partial(piped, f"{COSTLY}, then Ridge", add_costly_column, Ridge(), 4000, 12),
    "costly_step_trees": partial(
        piped, f"{COSTLY}, then LightGBM", add_costly_column, LIGHTGBM(), 4000, 12
    ),
    "one_ratio": partial(piped, RATIO, add_ratio, LIGHTGBM(), 5000, 100),
    "one_ratio_tall": partial(piped, RATIO, add_ratio, LIGHTGBM(), 50_000, 100),
}
