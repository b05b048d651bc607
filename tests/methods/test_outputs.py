"""What the four methods that describe outputs share: which outputs, the last word, and memory."""

import tracemalloc

import numpy as np
import pytest
from helpers import make_data
from numpy.testing import assert_allclose
from sklearn import config_context
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.cluster import KMeans
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier
from sklearn.neural_network import MLPClassifier

import permimp
from permimp._algorithms.linear.additive import Linear

X, LABELS = make_data("multilabel", n=60, p=3)
OPPOSITE = np.c_[LABELS[:, 0], 1 - LABELS[:, 0]]
SHARES = np.c_[0.5 + X[:, 0] / 20, 0.5 - X[:, 0] / 20]


def shapley(model, X, **options):
    result = permimp.shapley_values(model, X, X[:9], **options)
    return result, result.values


def surrogate(model, X, **options):
    options = {"n_samples": 100, "random_state": 0, "feature_groups": [0, 1]} | options
    result = permimp.local_surrogate(model, X, X[:9], **options)
    return result, result.values


def curves(model, X, **options):
    result = permimp.partial_dependence_importance(model, X, **options)
    return result, result.curves["x0"][1]


def grid(model, X, **options):
    return curves(model, X, grid_resolution=4, **options)


def interactions(model, X, **options):
    result = permimp.interaction_importance(model, X, random_state=0, **options)
    return result, result.importances


EXPLANATIONS = pytest.mark.parametrize("explain", [shapley, surrogate, curves, grid, interactions])


@EXPLANATIONS
@pytest.mark.parametrize(
    ("model", "y", "method"),
    [
        (OneVsRestClassifier(LogisticRegression()), OPPOSITE, "predict_proba"),
        (OneVsRestClassifier(LogisticRegression()), OPPOSITE, "predict"),
        (MLPClassifier(3, max_iter=5, random_state=0), LABELS, "predict_proba"),
        (MultiOutputClassifier(LogisticRegression()), LABELS, "predict_proba"),
        (RandomForestClassifier(2, random_state=0), LABELS, "predict_proba"),
        (LinearRegression(), SHARES, "predict"),
    ],
)
def test_two_labels_or_targets_give_two_outputs(explain, model, y, method):
    def tripled(X):  # which no one could take for probabilities
        outputs = getattr(model, method)(X)
        return 3.0 * (np.array(outputs)[..., 1].T if isinstance(outputs, list) else outputs)

    _, found = explain(model.fit(X, y), X[:20], response_method=method)
    _, expected = explain(tripled, X[:20])
    assert_allclose(3 * found, expected, atol=1e-9)
    if explain is not interactions:
        assert found.shape[-1] == 2
        assert found.any()


def test_a_bound_method_and_a_function_with_two_outputs():
    labels = OneVsRestClassifier(LogisticRegression()).fit(X, LABELS)
    classes = LogisticRegression().fit(X, LABELS[:, 0])
    assert shapley(labels.predict_proba, X)[1].shape == (60, 3, 2)
    assert shapley(lambda X: labels.predict_proba(X), X)[1].shape == (60, 3, 2)
    assert shapley(LinearRegression().fit(X, SHARES).predict, X)[1].shape == (60, 3, 2)
    assert shapley(lambda X: classes.predict_proba(X), X)[1].shape == (60, 3)


def test_each_class_of_each_target_is_named():
    pytest.importorskip("pandas")
    model = RandomForestClassifier(2).fit(X, np.c_[LABELS[:, 0], LABELS.sum(axis=1)])
    columns = shapley(model, X)[0].to_frame().columns[:3].tolist()
    assert columns == [f"x0 [target {t}, class {c}]" for t, c in [(0, 1), (1, 0), (1, 1)]]


@EXPLANATIONS
def test_a_wrapper_that_mixes_rows_is_refused(explain):
    model = TransformedTargetRegressor(
        Ridge(),
        func=lambda y: np.diff(y, axis=0, prepend=0),
        inverse_func=lambda y: np.cumsum(y, axis=0),
        check_inverse=False,
    )
    with pytest.raises(ValueError, match="depends on the other rows"):
        explain(model.fit(X, X[:, 0]), X)


@EXPLANATIONS
def test_a_model_that_differs_in_one_row_is_called(explain, monkeypatch):
    rows = make_data(n=300, p=3)[0]
    model = Ridge().fit(rows, rows @ [3, 2, 1])
    assert explain(model, rows)[0].algorithm == "linear"
    odd = np.abs(rows).max(axis=1).argmin()  # no probe of extreme values has it
    plain = Ridge.predict
    monkeypatch.setattr(Ridge, "predict", lambda m, X: plain(m, X) + (rows[odd] == X).all(axis=1))
    result, values = explain(model, rows)
    assert result.algorithm == "batched"
    assert "differ from the model's own" in " ".join(result.notes)
    assert_allclose(values, explain(lambda X: model.predict(X), rows)[1])
    with pytest.raises(ValueError, match="algorithm='linear' does not apply"):
        explain(model, rows, algorithm="linear")


@pytest.mark.parametrize("groups", [None, [0, 1]])
def test_shapley_values_that_do_not_add_up_are_declined(monkeypatch, groups):
    model = Ridge().fit(X, X @ [3, 2, 1])
    _, expected = shapley(model, X, feature_groups=groups)
    right = Linear.shapley
    monkeypatch.setattr(Linear, "shapley", lambda *args: 1.01 * right(*args))
    result, values = shapley(model, X, feature_groups=groups)
    assert "do not add up" in result.notes[0]
    assert_allclose(values, expected, atol=1e-12)


MIB = 4


@pytest.mark.parametrize(
    ("explain", "shape", "n_outputs", "options"),
    [
        (surrogate, (2, 150), 1, {"n_samples": 4000, "feature_groups": None}),
        (surrogate, (3, 3), 20, {"n_samples": 30_000}),
        (shapley, (9, 60), 50, {"n_orders": 3}),
        (interactions, (300, 12), 40, {"n_repeats": 3}),
    ],
)
def test_memory_stays_within_the_budget(explain, shape, n_outputs, options):
    rng = np.random.RandomState(0)
    rows = rng.randn(*shape)
    slopes = rng.randn(shape[1], n_outputs)
    explain(lambda X: X[:, 0], X)  # imports
    tracemalloc.start()
    try:
        with config_context(working_memory=MIB):
            explain(lambda X: np.tanh(X @ slopes), rows, **options)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < MIB * 2**20


class OnlyLabels(ClassifierMixin, BaseEstimator):
    def __init__(self, labels):
        self.labels = labels
        self.classes_ = np.unique(labels)

    def predict(self, X):
        return np.array(self.labels)[np.digitize(X[:, 0] + X[:, 1], [-0.5, 0.5])]


@EXPLANATIONS
@pytest.mark.parametrize("labels", [[1, 50, 7], ["b", "c", "a"], [3, 9, 3]])
def test_labels_give_an_indicator_for_each_class(explain, labels):
    model = OnlyLabels(labels)
    counted = model.classes_[1:] if len(model.classes_) == 2 else model.classes_
    _, expected = explain(lambda X: 2.0 * (model.predict(X)[:, None] == counted), X)
    result, found = explain(model, X)
    assert_allclose(2 * found, expected, atol=1e-12)
    assert found.any()
    assert not result.notes
    result, found = explain(lambda X: model.predict(X), X)
    assert_allclose(2 * found, expected, atol=1e-12)
    assert ("taken as class labels" in str(result.notes)) == isinstance(labels[0], int)


def test_the_labels_of_clusters_and_of_several_targets():
    clusters = KMeans(3, random_state=0).fit(X)
    assert shapley(clusters, X)[0]._outputs == ["class 0", "class 1", "class 2"]
    targets = np.c_[LABELS[:, 0], np.arange(60) % 3]
    model = RandomForestClassifier(2, random_state=0).fit(X, targets)
    result, values = shapley(model, X, response_method="predict")
    predicted = model.predict(X)
    expected = np.c_[predicted[:, 0], np.eye(3)[predicted[:, 1]]]
    assert_allclose(result.base_values + values.sum(axis=1), expected, atol=1e-12)


def test_probabilities_from_predict_are_no_labels():
    model = OnlyLabels(["no", "yes"])
    model.predict = lambda X: np.tanh(X[:, 0]) ** 2
    assert_allclose(shapley(model, X)[1], shapley(model.predict, X)[1])


def test_integers_that_seldom_repeat_are_amounts():
    assert shapley(lambda X: (1000 * X[:, 0]).astype(int), X)[1].shape == (60, 3)
