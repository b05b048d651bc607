"""Models that do not name their classes as scikit-learn's do."""

import numpy as np
import pytest
from helpers import assert_same, make_data
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.datasets import load_iris
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression

from permimp import IncrementalImportance, permutation_importance

X_IRIS, Y_IRIS = load_iris(return_X_y=True)
OPTIONS = {"scoring": "accuracy", "random_state": 0}


def by_function(model, X, y):
    return permutation_importance(model, X, y, **OPTIONS)


def by_stream(model, X, y):
    return IncrementalImportance(model, **OPTIONS).partial_fit(X, y).result_


@pytest.mark.parametrize("measure", [by_function, by_stream])
@pytest.mark.parametrize("absent", [0, 1, 2])
@pytest.mark.parametrize("labels", [[0, 1, 2], [1, 2, 3], [-1, 0, 1], ["a", "b", "c"]])
def test_a_function_on_rows_that_lack_a_class(measure, absent, labels):
    y = np.array(labels)[Y_IRIS]
    kept = absent != Y_IRIS
    model = LinearDiscriminantAnalysis().fit(X_IRIS, y)
    expected = measure(model, X_IRIS[kept], y[kept])
    assert_same(measure(model.predict_proba, X_IRIS[kept], y[kept]), expected)
    if labels[0] == 0:
        assert_same(measure(lambda X: model.predict_proba(X), X_IRIS[kept], y[kept]), expected)
    else:
        with pytest.raises(ValueError, match=f"class is absent.*column {absent}"):
            measure(lambda X: model.predict_proba(X), X_IRIS[kept], y[kept])


def test_a_stream_remembers_its_classes_and_notices_a_wrong_start():
    model = LogisticRegression(max_iter=500).fit(X_IRIS, Y_IRIS + 1)
    named, nameless = (
        IncrementalImportance(given, **OPTIONS)
        for given in (model, lambda X: model.predict_proba(X))
    )
    for rows in (slice(0, None, 5), slice(50, 70), slice(140, 141)):
        for stream in (named, nameless):
            stream.partial_fit(X_IRIS[rows], Y_IRIS[rows] + 1)
    assert_same(nameless.result_, named.result_)
    again = clone(nameless).partial_fit(X_IRIS[:3], Y_IRIS[:3] + 1)
    with pytest.raises(ValueError, match="absent from the earlier batches"):
        again.partial_fit(X_IRIS, Y_IRIS + 1)


def test_a_clone_of_a_stream_keeps_the_fitted_model():
    stream = IncrementalImportance(LogisticRegression(max_iter=500).fit(X_IRIS, Y_IRIS), **OPTIONS)
    copy = clone(stream.partial_fit(X_IRIS, Y_IRIS))
    assert not hasattr(copy, "result_")
    assert_same(copy.partial_fit(X_IRIS, Y_IRIS).result_, stream.result_)


class Untagged(BaseEstimator):
    def __init__(self, name_classes):
        self.name_classes = name_classes

    def fit(self, X, y):
        self.inner_ = LogisticRegression().fit(X, y)
        if self.name_classes:
            self.classes_ = self.name_classes(self.inner_.classes_)
        return self

    def predict(self, X):
        return self.inner_.predict(X)

    def predict_proba(self, X):
        return self.inner_.predict_proba(X)


class Tagged(ClassifierMixin, Untagged):
    pass


@pytest.mark.parametrize("labels", [[0, 1], ["no", "yes"]])
@pytest.mark.parametrize("scoring", ["accuracy", "roc_auc", "neg_log_loss", "f1_macro"])
@pytest.mark.parametrize(
    "model", [Tagged(None), Tagged(list), Untagged(None), Untagged(np.array), Untagged(tuple)]
)
def test_home_made_classifiers(model, scoring, labels):
    X, y = make_data("binary", p=3)
    y = np.array(labels)[y]
    options = {"scoring": scoring, "n_repeats": 2, "random_state": 0}
    result = permutation_importance(model.fit(X, y), X, y, **options)
    assert_same(result, permutation_importance(model.inner_, X, y, **options))
