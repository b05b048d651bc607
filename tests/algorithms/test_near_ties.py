"""Where the model's own rounding decides the order of rows, rank metrics are scikit-learn's."""

import numpy as np
import pytest
from helpers import assert_same, make_data
from sklearn import inspection
from sklearn.calibration import CalibratedClassifierCV
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import BernoulliNB, GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import SVC

from permimp import permutation_importance


def assert_like_scikit_learn(model, X, y, algorithm, scoring):
    options = {"scoring": scoring, "n_repeats": 3, "random_state": 0}
    result = permutation_importance(model, X, y, **options)
    assert result.algorithm == algorithm, result.notes
    assert_same(result, inspection.permutation_importance(model, X, y, **options), 1e-12)


@pytest.mark.parametrize("scoring", ["roc_auc", "average_precision"])
@pytest.mark.parametrize(
    ("model", "algorithm"),
    [
        (RandomForestClassifier(4, min_samples_leaf=2, random_state=0), "trees"),
        (LogisticRegression(), "linear"),
        (BernoulliNB(), "linear"),
        (SVC(), "kernel"),
        (KNeighborsClassifier(weights="distance"), "neighbors"),
        (CalibratedClassifierCV(GaussianNB(), method="isotonic", cv=2), "composite(linear)"),
        (QuadraticDiscriminantAnalysis(), "batched"),
    ],
)
def test_a_few_dozen_rows(model, algorithm, scoring):
    X, y = make_data("binary", n=140, p=3)
    X[100:] = X[100:].round()  # so that many rows are equal
    y[::5] = 1 - y[::5]
    model.fit(X[:100], y[:100])
    assert_like_scikit_learn(model, X[100:], y[100:], algorithm, scoring)


def test_naive_bayes_with_a_rare_flag_that_was_constant_in_training():
    X, y = make_data("binary", n=1400, p=4)
    X[:, 2] = 0
    X[700::30, 2] = 1
    model = GaussianNB().fit(X[:700], y[:700])
    assert np.abs(model.predict_joint_log_proba(X[700:])).max() > 1e8
    assert_like_scikit_learn(model, X[700:], y[700:], "linear", "average_precision")
