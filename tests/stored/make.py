"""The model and the data of the stored files, which name this module."""

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin


class Slopes(RegressorMixin, BaseEstimator):
    """A learner whose pickle owes nothing to a version of scikit-learn."""

    def fit(self, X, y):
        self.coef_ = np.linalg.lstsq(X, y, rcond=None)[0]
        return self

    def predict(self, X):
        return X @ self.coef_


def data():
    X = np.random.RandomState(0).randn(40, 3)
    return X, X[:, 0] + X[:, 1] / 2 + np.sin(np.arange(40))


def describe(result):
    """What a stored result must still answer."""
    facts = {"names": result.names, "groups": result.groups, "means": result.importances_mean}
    if result.standard_error is not None:
        facts["interval"] = result.confidence_interval()
    if result.standard_error is not None or result.null_importances is not None:
        facts["p"] = result.p_values()
    if result.row_importances is not None:
        facts["segment"] = result.by(np.arange(40) % 2)[0].importances_mean
    if result.curves:
        facts["curve"] = result.curves[result.names[0]]
    if result.surfaces:
        facts["surface"] = result.surfaces[result.names[0]][2]
    return facts | {"folds": [describe(fold) for fold in result.folds]}
