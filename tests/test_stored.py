"""What users pickled with any released version still opens, whole."""

import pickle
from pathlib import Path

import pytest
from make import data, describe
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

from permimp import permutation_importance

FILES = sorted(Path(__file__).parent.glob("stored/*.pickle"))
X, y = data()


def assert_facts(found, expected):
    assert found.keys() == expected.keys()
    for key, value in expected.items():
        if key == "folds":
            for pair in zip(found[key], value, strict=True):
                assert_facts(*pair)
        elif key in ("names", "groups"):
            assert found[key] == value
        else:
            assert_allclose(found[key], value, rtol=1e-6)


@pytest.fixture(params=FILES, ids=lambda file: file.stem)
def stored(request):
    return pickle.loads(request.param.read_bytes())


def test_no_file_is_lost():
    assert "0.1.0" in [file.stem for file in FILES]
    assert not any(b"permimp._" in file.read_bytes() for file in FILES)


def test_results(stored):
    for result, facts in stored["results"]:
        assert_facts(describe(result), facts)
        assert result.names[0] in repr(result)


def test_estimators(stored):
    selector, selected, predicted = stored["selector"]
    assert_array_equal(selector.transform(X), selected)
    assert_allclose(selector.predict(X), predicted)
    assert_allclose(clone(selector).fit(X, y).feature_importances_, selector.feature_importances_)
    stream, following = stored["stream"]
    assert_allclose(stream.partial_fit(X, y).result_.importances, following)
    for sampler in stored["samplers"]:
        assert permutation_importance(selector.estimator_, X, y, sampler=sampler).importances.any()
