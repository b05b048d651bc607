"""A function or module that takes PyTorch tensors gets them, and may return one."""

import numpy as np
import pytest
from helpers import assert_same, make_data
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import Ridge

import permimp

torch = pytest.importorskip("torch")
X, y = make_data()
OPTIONS = {"scoring": "r2", "random_state": 0}


@pytest.fixture
def network():
    torch.manual_seed(0)
    layers = [torch.nn.Linear(5, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1)]
    return torch.nn.Sequential(*layers).double()


def on_arrays(network):
    return lambda X: network(torch.from_numpy(X)).detach().numpy()


@pytest.mark.parametrize("n_repeats", [3, "exact"])
def test_a_module_gives_the_numbers_of_the_array(network, n_repeats):
    tensor = torch.tensor(X, requires_grad=True)
    options = OPTIONS | {"n_repeats": n_repeats, "max_samples": 100}
    result = permimp.permutation_importance(network, tensor, torch.tensor(y), **options)
    assert result.algorithm == "batched"
    assert_same(result, permimp.permutation_importance(on_arrays(network), X, y, **options))
    assert_array_equal(tensor.detach(), X)


@pytest.mark.parametrize("explain", [permimp.shapley_values, permimp.local_surrogate])
def test_explanations(network, explain):
    tensor = torch.tensor(X)
    found = explain(network, tensor[:3], tensor[:20], random_state=0)
    assert_allclose(found.values, explain(on_arrays(network), X[:3], X[:20], random_state=0).values)


@pytest.mark.parametrize("shape", [(120,), (120, 5), (40, 3, 5)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int64])
def test_the_function_gets_the_dtype_and_the_dimensions(dtype, shape):
    tensor = torch.tensor(np.resize(5 * X, shape)).to(dtype)

    def first_value(given):
        assert (given.dtype, given.shape[1:]) == (dtype, shape[1:])
        return given.reshape(len(given), -1)[:, 0]

    result = permimp.permutation_importance(first_value, tensor, first_value(tensor), **OPTIONS)
    assert result.importances_mean[0] > 1
    assert not result.importances[1:].any()


def test_an_estimator_is_fitted_on_tensors_and_selects_from_them():
    tensor = torch.tensor(X)
    selector = permimp.RecursiveSelector(Ridge(), n_features_to_select=2, random_state=0)
    assert torch.equal(selector.fit(tensor, torch.tensor(y)).transform(tensor), tensor[:, :2])
