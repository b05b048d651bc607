"""Donors from outside the table may hold values of a kind that the table lacks."""

import numpy as np
import pytest
from helpers import make_data, named
from numpy.testing import assert_allclose
from sklearn import ensemble

from permimp._algorithms import OutputRequest, choose
from permimp._algorithms.base import assemble
from permimp._data import Move, as_table
from permimp._models.model import Model

GROUPS = [np.array([0]), np.array([1, 4]), np.array([2])]


def assert_like_the_model(model, X, extra, method="predict"):
    table = as_table(X)
    algorithm = choose(OutputRequest(Model(model), table, [method]), "trees")
    algorithm.donor_codes(GROUPS[0])
    longer = algorithm.with_extra_donors(np.arange(algorithm.request.table.n_rows), as_table(extra))
    joined = table.append(as_table(extra))
    rows = np.arange(table.n_rows)
    for n_repeats in (1, 5):
        shape = (len(GROUPS), n_repeats, len(rows))
        donors = np.random.RandomState(0).randint(0, joined.n_rows, shape)
        ours = assemble(longer.blocks(GROUPS, rows, donors), shape, algorithm.unshuffled)[method]
        moves = [Move(GROUPS[g], rows, donors[g, r]) for g, r in np.ndindex(shape[:2])]
        theirs = getattr(model, method)(joined.mix(moves))
        assert np.ptp(theirs) > 0
        assert_allclose(ours.reshape(theirs.shape), theirs, atol=1e-5)
    assert len(algorithm.donor_codes(GROUPS[0])) == table.n_rows


def build(name):
    if name == "forest":
        return ensemble.RandomForestClassifier(4, random_state=0)
    if name == "histogram":
        return ensemble.HistGradientBoostingClassifier(max_iter=4)
    if name == "lightgbm":
        return pytest.importorskip(name).LGBMClassifier(n_estimators=4, verbose=-1)
    return pytest.importorskip(name).XGBClassifier(n_estimators=4, enable_categorical=True)


@pytest.mark.parametrize("method", ["predict", "predict_proba"])
@pytest.mark.parametrize("name", ["forest", "histogram", "lightgbm", "xgboost"])
def test_only_the_extra_rows_have_gaps(name, method):
    X, y = make_data("binary", n=300)
    X[100::3, 0] = np.nan
    assert_like_the_model(build(name).fit(X, y), X[:100], X[100:], method)


def test_extra_values_within_a_rounding_of_the_thresholds():
    X, y = make_data()
    model = ensemble.HistGradientBoostingRegressor(max_iter=4).fit(X, y)
    cuts = np.concatenate([stage[0].nodes["num_threshold"] for stage in model._predictors])
    near = np.append(cuts, np.nextafter(cuts, np.inf))
    assert_like_the_model(model, X, np.repeat(near[:, None], X.shape[1], axis=1))


@pytest.mark.parametrize("name", ["histogram", "lightgbm", "xgboost"])
def test_only_the_extra_rows_have_some_levels(name):
    pd = pytest.importorskip("pandas")
    X, y = make_data("binary", n=400)
    X = pd.DataFrame(named(X))
    X["c0"] = pd.cut(X["c0"], [-9, -1, 0, 0.5, 1, 9], labels=[*"caebd"], ordered=False)
    is_common = X["c0"].isin(["a", "b"])
    assert_like_the_model(build(name).fit(X, y), X[is_common], X[~is_common], "predict_proba")
