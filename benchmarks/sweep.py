"""Look for jobs on which permimp is slower than scikit-learn, over models, shapes and repeats.

python benchmarks/sweep.py [--all] [model ...]

Each job gets as many rows as keep scikit-learn busy for a little over half a second. That is the
hardest size, since our fixed costs weigh most there. The script prints the jobs under 0.9×, or with
--all every job, and takes about five minutes. Times are those of the processor.
"""

import sys
import time
from functools import partial

import numpy as np
from common import print_header, print_row, seconds, use_one_thread
from hard_jobs import LIGHTGBM, add_costly_column, add_ratio
from sklearn import ensemble, inspection, linear_model, preprocessing, svm
from sklearn.base import clone, is_classifier
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import Matern
from sklearn.kernel_ridge import KernelRidge
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsRegressor
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeRegressor

import permimp

LEAST_RATIO = 0.9
CLOSE_RATIO = 1.1  # below it, each side gets more runs, and its best one counts
MORE_RUNS = 3
LEAST_SECONDS = 0.5  # of scikit-learn, for a job to count
AIMED_SECONDS = 0.7
SHAPES = [(2, 5), (15, 1), (20, 5), (200, 2)]  # columns and repeats
N_TRAINING = 600
TIMED_ROWS = 500, 4000  # from whose times the rows of a job are chosen
SHUFFLE_SECONDS = 3e-8  # for one value
LEAST_ROWS = 200

Step = preprocessing.FunctionTransformer
RIDGE = linear_model.Ridge()
FOREST = ensemble.RandomForestRegressor(20, max_features="sqrt", random_state=0)
MODELS = {
    "ridge": RIDGE,
    "logistic": linear_model.LogisticRegression(),
    "bayes": GaussianNB(),
    "quadratic": QuadraticDiscriminantAnalysis(),
    "perceptron": MLPClassifier(hidden_layer_sizes=(128, 64), max_iter=5, random_state=0),
    "tree": DecisionTreeRegressor(max_depth=6, random_state=0),
    "forest": FOREST,
    "lightgbm": LIGHTGBM(n_estimators=30),
    "neighbors": KNeighborsRegressor(),
    "polynomial_svc": svm.SVC(kernel="poly"),
    "kernel_ridge": KernelRidge(kernel="rbf", gamma=0.5),
    "matern": GaussianProcessRegressor(Matern(5.0), alpha=0.1, optimizer=None),
    "scaled_ridge": make_pipeline(preprocessing.StandardScaler(), RIDGE),
    "pca_forest": make_pipeline(PCA(2), FOREST),
    "ratio_ridge": make_pipeline(Step(add_ratio), RIDGE),
    "costly_ridge": make_pipeline(Step(add_costly_column), RIDGE),
    "costly_forest": make_pipeline(Step(add_costly_column), FOREST),
    "voting": ensemble.VotingRegressor([("ridge", RIDGE), ("tree", DecisionTreeRegressor())]),
}


def data(model, n_rows, n_columns):
    rng = np.random.default_rng(n_rows)
    X = rng.standard_normal((n_rows, n_columns))
    y = X[:, :5].sum(axis=1) + rng.standard_normal(n_rows)
    return X, (y > 0).astype(int) if is_classifier(model) else y


def time_of(function, *arguments, **options):
    start = time.process_time()
    outcome = function(*arguments, **options)
    return outcome, time.process_time() - start


def count_rows(model, n_columns, n_repeats):
    """Return the rows with which scikit-learn would take about ``AIMED_SECONDS``."""
    few, many = (time_of(model.score, *data(model, n, n_columns))[1] for n in TIMED_ROWS)
    per_row = max(many - few, 0) / np.ptp(TIMED_ROWS) + SHUFFLE_SECONDS
    per_call = AIMED_SECONDS / (1 + n_columns * n_repeats)
    return max(LEAST_ROWS, TIMED_ROWS[0] + int((per_call - few) / per_row))


def compare(model, n_columns, n_repeats):
    """Return the rows, the algorithm, scikit-learn's time and the ratio to ours."""
    model = clone(model).fit(*data(model, N_TRAINING, n_columns))
    model.score(*data(model, N_TRAINING, n_columns))
    X, y = data(model, count_rows(model, n_columns, n_repeats), n_columns)
    run = partial(time_of, X=X, y=y, n_repeats=n_repeats, random_state=0)
    expected, peer = run(inspection.permutation_importance, model)
    result, own = run(permimp.permutation_importance, model)
    np.testing.assert_allclose(result.importances, expected.importances, atol=1e-6)
    if peer < CLOSE_RATIO * own:  # one run may have had to compile, and is too noisy to decide
        for _ in range(MORE_RUNS):
            peer = min(peer, run(inspection.permutation_importance, model)[1])
            own = min(own, run(permimp.permutation_importance, model)[1])
    return len(X), result.algorithm, peer, peer / own


def main(arguments):
    names = [name for name in arguments if name != "--all"] or MODELS
    if unknown := set(names) - set(MODELS):
        sys.exit(f"Unknown: {', '.join(unknown)}. Choose from: {', '.join(MODELS)}.")
    use_one_thread()
    print_header("Model", "Rows × columns", "Repeats", "Algorithm", "scikit-learn", "Ratio")
    ratios = []
    for name in names:
        for n_columns, n_repeats in SHAPES:
            n_rows, algorithm, peer, ratio = compare(MODELS[name], n_columns, n_repeats)
            if peer > LEAST_SECONDS:
                ratios.append(ratio)
            if "--all" in arguments or (peer > LEAST_SECONDS and ratio < LEAST_RATIO):
                shape = f"{n_rows:,} × {n_columns}"
                print_row(name, shape, n_repeats, algorithm, seconds(peer), f"{ratio:.2f}×")
    n_slower = sum(ratio < LEAST_RATIO for ratio in ratios)
    print(f"\n{len(ratios)} jobs took scikit-learn over half a second.")
    print(f"{n_slower} of them are under {LEAST_RATIO}×.")


if __name__ == "__main__":
    main(sys.argv[1:])
