"""A copy of a column is predictable, whatever its units or its container."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import config_context
from sklearn.neighbors import KNeighborsRegressor

from permimp import feature_dependence

OPTIONS = {"n_repeats": 1, "random_state": 0}


def with_copy(factor=1.0, offset=0.0):
    x = np.random.RandomState(0).randn(200)
    x[::2] = 0
    return np.column_stack([x, factor * x + offset])


@pytest.mark.parametrize(
    ("factor", "offset", "form"),
    [(1e-9, 0, np.asarray), (1, 1.7e9, np.asarray), (1e100, 0, sparse.csr_array)],
)
def test_units_and_container_change_nothing(factor, offset, form):
    expected = feature_dependence(with_copy(), **OPTIONS)
    for name, result in feature_dependence(form(with_copy(factor, offset)), **OPTIONS).items():
        assert result.baseline > 0.9
        assert_allclose(result.baseline, expected[name].baseline, atol=0.01)


def test_a_sparse_table_that_is_too_large_to_be_made_dense():
    with config_context(working_memory=0.001):
        results = feature_dependence(sparse.csr_array(with_copy(1e-9)), **OPTIONS)
    assert min(result.baseline for result in results.values()) > 0.9


class LineWithoutTags:
    def get_params(self, deep=True):
        return {}

    def fit(self, X, y):
        self.line_ = np.linalg.lstsq(X, y, rcond=None)[0]
        return self

    def predict(self, X):
        return X @ self.line_


def test_an_estimator_without_tags_is_a_regressor():
    results = feature_dependence(with_copy(2), estimator=LineWithoutTags(), **OPTIONS)
    assert_allclose([result.baseline for result in results.values()], 1)


@pytest.mark.parametrize("in_order", [True, False])
def test_the_visits_of_a_patient_do_not_give_each_other_away(in_order):
    rng = np.random.RandomState(0)
    patients = np.arange(600) // 5 if in_order else rng.permutation(600) // 5
    unrelated = rng.randn(120, 3)[patients]
    groups = None if in_order else patients
    options = OPTIONS | {"estimator": KNeighborsRegressor(2), "groups": groups}
    assert all(
        result.baseline < 0.1 for result in feature_dependence(unrelated, **options).values()
    )
