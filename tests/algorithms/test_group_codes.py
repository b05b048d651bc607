"""Rows get one number exactly when they agree in a group's columns."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn import config_context

from permimp._algorithms.batched import GroupCodes
from permimp._data import as_table


@pytest.mark.parametrize("working_memory", [256, 0.01])
def test_groups_with_more_combinations_than_an_integer_holds(working_memory):
    X = np.random.RandomState(0).randint(2, size=(40, 70))
    X[20:, 1:] = X[:20, 1:]  # these differ at most in the first column, the highest digit
    with config_context(working_memory=working_memory):
        codes_of = GroupCodes(as_table(X))
    for n_columns in (1, 3, 70):
        _, expected = np.unique(X[:, :n_columns], axis=0, return_inverse=True)
        assert_array_equal(codes_of(np.arange(n_columns)), expected.ravel())
