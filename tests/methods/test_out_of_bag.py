"""Which rows are out of bag after a warm start, and which members are checked."""

import numpy as np
import pytest
from helpers import assert_same, make_data
from sklearn.base import clone
from sklearn.ensemble import BaggingRegressor, RandomForestRegressor
from sklearn.linear_model import Ridge

from permimp import oob_importance
from permimp._engine import measurement
from permimp._utils.errors import Declined

X, y = make_data()


def grown(model, *tables):
    for k, table in enumerate(tables):
        model.set_params(warm_start=True, n_estimators=2 * (k + 1)).fit(table, y)
    return model


@pytest.mark.parametrize("build", [BaggingRegressor, RandomForestRegressor])
def test_a_warm_start_changes_nothing(build):
    model = grown(build(random_state=0), X, X, X)
    result = oob_importance(model, X, y, random_state=0)
    expected = oob_importance(clone(model).fit(X, y), X, y, random_state=0)
    assert result.importances.shape == (5, 6)
    assert result.baseline == expected.baseline
    assert_same(result, expected)


@pytest.mark.parametrize(
    ("model", "middle"),
    [
        (BaggingRegressor(random_state=np.random.RandomState(0)), X),
        (BaggingRegressor(Ridge(), random_state=0), X),
        (BaggingRegressor(random_state=0), X[::-1]),
        (RandomForestRegressor(random_state=0), X[::-1]),
    ],
)
def test_a_warm_start_whose_rows_are_not_known_is_refused(model, middle):
    with pytest.raises(ValueError, match="warm_start"):
        oob_importance(grown(model, X, middle, X), X, y)


def test_all_members_are_really_shuffled_only_if_the_first_fails(monkeypatch):
    model = RandomForestRegressor(3, random_state=0).fit(X, y)
    checked = []
    monkeypatch.setattr(measurement, "verify_shuffle", lambda *arguments: checked.append(arguments))
    expected = oob_importance(model, X, y, random_state=0)
    assert len(checked) == 1

    def fail(*arguments):
        raise Declined("its drop differs")

    monkeypatch.setattr(measurement, "verify_shuffle", fail)
    result = oob_importance(model, X, y, random_state=0)
    assert result.algorithm == "brute"
    assert_same(result, expected)
