"""Holding columns at one value."""

import numpy as np
import pytest
from helpers import assert_same, make_data
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from permimp import drop_column_importance
from permimp._data import as_table
from permimp._data.constants import hold_constant, typical_row

X = np.array([[np.nan, 1, 5], [2, np.nan, 6], [np.nan, 3, 7], [4, np.nan, 8]])
HELD, ROWS = np.array([0, 1]), np.arange(4)


def test_a_value_is_found_for_each_column_though_no_row_has_all():
    table = as_table(X)
    held = hold_constant(table, HELD, typical_row(table, HELD, ROWS))
    assert_array_equal(held[:, 2], X[:, 2])
    assert_array_equal(np.ptp(held[:, :2], axis=0), 0)


def test_the_row_may_come_from_another_container(frame):
    def framed(values):
        return frame(dict(zip("abc", values.T, strict=True)))

    given, row = np.arange(12).reshape(4, 3), np.array([[0.5, 9, 9]])
    for outer in (np.asarray, sparse.csr_array, framed):
        for inner in (np.asarray, sparse.csr_matrix, framed):
            held = hold_constant(as_table(outer(given)), HELD, as_table(inner(row)))
            assert type(held) is type(outer(given))
            found = [as_table(held).column(j) for j in range(3)]
            assert_array_equal(found, [[0.5] * 4, [9] * 4, given[:, 2]])


def test_a_pandas_frame_keeps_its_index_labels_and_dtypes():
    pd = pytest.importorskip("pandas")
    columns = {7: pd.Categorical(list("abca")), ("a", 1): pd.array([None, 1, 2, 3]), "x": X[:, 2]}
    given = pd.DataFrame(columns, index=[3, 3, 1, 0])
    table = as_table(given)
    held = hold_constant(table, HELD, typical_row(table, HELD, ROWS))
    pd.testing.assert_series_equal(held.dtypes, given.dtypes)
    pd.testing.assert_series_equal(held["x"], given["x"])
    assert held.nunique().tolist() == [1, 1, 4]


@pytest.mark.parametrize("shape", [(4, 3), (4, 2, 3), (4,)])
def test_a_tensor_stays_a_tensor(shape):
    torch = pytest.importorskip("torch")
    values = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    given = torch.tensor(values, dtype=torch.bfloat16)
    first = np.array([0])
    expected = hold_constant(as_table(values), first, as_table(values[2:3]))
    for row in (given[2:3], values[2:3]) if len(shape) > 1 else [given[2:3]]:
        held = hold_constant(as_table(given), first, as_table(row))
        assert held.dtype == torch.bfloat16
        assert_array_equal(held.float(), expected)
    assert_array_equal(given.float(), values)


def test_a_model_that_picks_columns_of_a_tensor_is_refitted():
    torch = pytest.importorskip("torch")
    X, y = make_data()
    model = make_pipeline(FunctionTransformer(lambda X: X[:, :3]), Ridge())
    result = drop_column_importance(model, torch.tensor(X), torch.tensor(y), cv=2)
    assert_same(result, drop_column_importance(model, X, y, cv=2))
