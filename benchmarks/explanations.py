"""Time the explanations of single rows beside shap and lime, with 100 background rows.

python benchmarks/explanations.py [job ...]
"""

import sys

import numpy as np
import shap
from common import print_header, print_row, seconds, timed, times, use_one_thread
from lime.lime_tabular import LimeTabularExplainer
from sklearn.datasets import make_regression
from sklearn.ensemble import GradientBoostingRegressor, RandomForestRegressor
from sklearn.neural_network import MLPRegressor

import permimp

X, y = make_regression(5000, 30, n_informative=10, noise=10, random_state=0)
X = X.astype(np.float32).astype(float)  # shap's trees round to float32
y = y / y.std()
BACKGROUND = X[1000:1100]
TRAIN = X[1100:], y[1100:]


def trees(title, model, n_rows):
    model.fit(*TRAIN)
    options = {"feature_perturbation": "interventional"}
    return (
        f"{title}, {n_rows:,} rows",
        lambda: permimp.shapley_values(model, X[:n_rows], BACKGROUND),
        "shap's `TreeExplainer`",
        lambda: shap.TreeExplainer(model, BACKGROUND, **options).shap_values(
            X[:n_rows], check_additivity=False
        ),
        1e-5,
    )


def boosting():
    model = GradientBoostingRegressor(max_depth=5, max_features=0.3, random_state=0)
    return trees("Gradient boosting, 100 trees of depth 5", model, 1000)


def forest():
    model = RandomForestRegressor(30, max_features=0.3, random_state=0)
    return trees("Random forest, 30 full trees", model, 200)


def function(title, predict):
    explainer = shap.PermutationExplainer(predict, BACKGROUND, seed=0)
    explainer(X[:1], silent=True)  # compiles
    return (
        f"{title} behind a plain function, 10 orders, 100 rows",
        lambda: permimp.shapley_values(predict, X[:100], BACKGROUND, random_state=0),
        "shap's `PermutationExplainer`",
        lambda: explainer(X[:100], max_evals=10 * (2 * X.shape[1] + 1), silent=True).values,
        0.25,  # both sample
    )


def cheap_function():
    weights = np.linalg.lstsq(*TRAIN, rcond=None)[0]
    return function("A matrix product and a tanh", lambda X: np.tanh(X @ weights))


def perceptron():
    model = MLPRegressor(hidden_layer_sizes=32, max_iter=30, random_state=0).fit(*TRAIN)
    return function("A perceptron", lambda X: model.predict(X))


def surrogate():
    model = GradientBoostingRegressor(max_features=0.3, random_state=0).fit(*TRAIN)
    explainer = LimeTabularExplainer(BACKGROUND, mode="regression", random_state=0)

    def explain(row):
        found = explainer.explain_instance(row, model.predict, num_features=30).local_exp[1]
        return [value for _, value in sorted(found)]

    return (
        "Local surrogate of gradient boosting, 20 rows",
        lambda: permimp.local_surrogate(model, X[:20], BACKGROUND, random_state=0),
        "lime",
        lambda: np.array([*map(explain, X[:20])]),
        0.25,
    )


if __name__ == "__main__":
    use_one_thread()
    print_header("Job", "Algorithm", "permimp", "Against", "Its time", "Ratio", "Difference")
    jobs = boosting, forest, cheap_function, perceptron, surrogate
    for job in (job for job in jobs if job.__name__ in sys.argv[1:] or not sys.argv[1:]):
        title, ours, rival, theirs, allowed = job()
        ours()  # compiles, or loads the compiled code
        result, own = timed(ours)
        expected, peer = timed(theirs)
        gap = np.abs(result.values - expected).max() / np.abs(expected).max()
        if gap > allowed:
            sys.exit(f"{title}: permimp differs from {rival} by {gap:g} of the largest value")
        print_row(
            title,
            result.algorithm,
            seconds(own),
            rival,
            seconds(peer),
            times(peer / own),
            f"{gap:.0e}",
        )
