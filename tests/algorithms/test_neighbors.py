"""What is particular to nearest neighbours. The contract suite has the rest."""

import pytest
from helpers import assert_like_brute, make_data
from numpy.testing import assert_array_equal
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor

from permimp import permutation_importance


@pytest.mark.parametrize("weights", ["uniform", "distance"])
def test_ties_at_the_last_neighbour_go_to_the_model(weights):
    X, y = make_data("multiclass", n=400)
    X = X.round()
    model = KNeighborsClassifier(weights=weights, algorithm="kd_tree").fit(X[:200], y[:200])
    assert_like_brute(model, X, y, "neighbors", scoring=["accuracy", "neg_log_loss"])
    assert "break a tie" in assert_like_brute(model, X, y, "auto", expect="batched").notes[0]


@pytest.mark.parametrize("n_stored", [3, 4, 13, 70])
def test_few_training_rows(n_stored):
    X, y = make_data()
    model = KNeighborsRegressor(3).fit(X[:n_stored], y[:n_stored])
    if n_stored > 3:
        assert_like_brute(model, X, y, "neighbors")
    else:
        with pytest.warns(UserWarning, match="Every importance is 0"):
            permutation_importance(model, X, y, algorithm="neighbors")


def test_a_huge_value_and_a_group_of_most_columns():
    X, y = make_data(n=400, p=20)
    model = KNeighborsRegressor().fit(X[:200], y[:200])
    X[207, 0] = 1e9
    groups = [0, 1, range(4), range(15)]
    assert_like_brute(model, X[200:], y[200:], "neighbors", feature_groups=groups)


def test_an_unknown_metric_falls_back():
    X, y = make_data()
    model = KNeighborsRegressor(metric="cosine").fit(X, y)
    assert "Euclidean" in assert_like_brute(model, X, y, "auto", expect="batched").notes[0]


def test_workers_change_no_bit():
    X, y = make_data(n=1300)
    model = KNeighborsRegressor(weights="distance").fit(X[:200], y[:200])
    one, two = (
        permutation_importance(model, X[200:], y[200:], n_jobs=n, random_state=0) for n in (1, 2)
    )
    assert two.algorithm == "neighbors"
    assert_array_equal(one.importances, two.importances)


def test_many_neighbours_are_left_to_the_model():
    X, y = make_data()
    model = KNeighborsRegressor(50).fit(X, y)
    result = assert_like_brute(model, X, y, "auto", expect="batched")
    assert not result.notes
