"""One contract for every sampler, and what is particular to each."""

import numpy as np
import pytest
from helpers import assert_like_brute, assert_same, donors_of, make_data, named
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.svm import SVR
from sklearn.tree import DecisionTreeRegressor

from permimp import PermutationImportance, permutation_importance
from permimp.samplers import Blocks, Conditional, Shuffle, Within
from permimp.samplers._draws import BlockDraws

X, y = make_data(n=62, p=3)
LABELS = np.arange(62) % 7
SAMPLERS = [Shuffle(), Within(LABELS), Blocks(6), Conditional(LinearRegression())]


@pytest.mark.parametrize("sampler", SAMPLERS)
class TestContract:
    @pytest.mark.parametrize("group", [(0,), (2, 0)])
    def test_each_repeat_is_a_new_permutation_of_the_group_alone(self, sampler, group):
        donors = donors_of(sampler, X, group=group)
        assert (np.sort(donors) == np.arange(len(X))).all()
        assert len(np.unique(donors, axis=0)) == 4
        assert_array_equal(donors, donors_of(sampler, X, group=group))
        assert isinstance(sampler, Shuffle) or (donors != np.arange(len(X))).all()

    @pytest.mark.parametrize("n_repeats", [3, "exact"])
    @pytest.mark.parametrize(
        ("algorithm", "model"),
        [
            ("trees", DecisionTreeRegressor()),
            ("linear", Ridge()),
            ("kernel", SVR()),
            ("batched", Ridge()),
        ],
    )
    def test_every_algorithm(self, sampler, algorithm, model, n_repeats):
        assert_like_brute(model.fit(X, y), X, y, algorithm, sampler=sampler, n_repeats=n_repeats)

    def test_every_container_and_folds(self, sampler, frame):
        selector = PermutationImportance(Ridge(), cv=2, sampler=sampler, random_state=0)
        expected = clone(selector).fit(X, y).result_
        assert_same(selector.fit(frame(named(X)), y).result_, expected)
        assert (expected.standard_error > 0).all()

    def test_sparse_input(self, sampler):
        model = Ridge().fit(X, y)
        options = {"sampler": sampler, "random_state": 0}
        expected = permutation_importance(model, X, y, **options)
        assert_same(permutation_importance(model, sparse.csr_array(X), y, **options), expected)

    def test_other_groups_and_workers_change_nothing(self, sampler):
        model = Ridge().fit(X, y)
        options = {"sampler": sampler, "random_state": 0, "max_samples": 50}
        everything = permutation_importance(model, X, y, n_jobs=2, **options)
        one = permutation_importance(model, X, y, feature_groups=[1], **options)
        assert_allclose(one.importances[0], everything.importances[1])

    def test_repeats_converge_to_exact(self, sampler):
        model = Ridge().fit(X, y)
        options = {"sampler": sampler, "random_state": 0}
        exact = permutation_importance(model, X, y, n_repeats="exact", **options)
        many = permutation_importance(model, X, y, n_repeats=3000, **options)
        assert (
            abs(many.importances_mean - exact.importances_mean)
            < 4 * many.importances_std / 3000**0.5
        ).all()

    @pytest.mark.parametrize("scoring", ["roc_auc", "f1", "jaccard"])
    def test_intervals_for_any_metric(self, sampler, scoring):
        options = {"scoring": scoring, "intervals": True, "sampler": sampler, "random_state": 0}
        result = permutation_importance(LogisticRegression().fit(X, y > 0), X, y > 0, **options)
        assert 0 < result.standard_error[0] < result.importances_mean[0]


def test_within_keeps_values_under_their_label():
    assert (LABELS[donors_of(Within(LABELS.astype(str)), X)] == LABELS).all()
    labelled = np.c_[X, LABELS]
    assert (LABELS[donors_of(Within("x3"), labelled)] == LABELS).all()


def test_within_labels_follow_rows_into_folds_and_samples(frame):
    data = frame(named(X) | {"shop": LABELS})
    for sampler in (Within("shop"), Within(LABELS)):
        selector = PermutationImportance(
            Ridge(), cv=2, sampler=sampler, max_samples=0.9, random_state=0
        )
        importances = selector.fit(data, y + LABELS).result_.importances
        assert importances.any(axis=1).tolist() == [True, True, True, False]


def test_lone_rows_are_counted():
    labels = np.r_[[-1, -2, -3], LABELS[3:]]
    result = permutation_importance(Ridge().fit(X, y), X, y, sampler=Within(labels))
    assert any(note.startswith("3 rows have no other") for note in result.notes)


def test_within_takes_a_function(frame):
    data = frame(named(X) | {"shop": LABELS})
    seen = []

    def shop(rows):
        seen.append(type(rows))
        return rows["shop"]

    ours, expected = (
        PermutationImportance(
            Ridge(), cv=2, sampler=Within(labels), max_samples=0.9, random_state=0
        )
        .fit(data, y)
        .result_
        for labels in (shop, LABELS)
    )
    assert_same(ours, expected)
    assert set(seen) == {type(data)}
    with pytest.raises(ValueError, match="62 rows but what the function of Within.* has 3"):
        permutation_importance(Ridge().fit(X, y), X, y, sampler=Within(lambda X: X[0]))


def test_blocks_move_whole_and_each_turns_on_its_own():
    blocks, places = np.divmod(donors_of(Blocks(6), X[:60]).reshape(4, 10, 6), 6)
    assert (blocks == blocks[..., :1]).all()
    assert (blocks[..., 0] != np.arange(10)).all()
    assert ((places - places[..., :1]) % 6 == np.arange(6)).all()
    assert np.ptp(places[..., 0], axis=1).all()


@pytest.mark.parametrize("n_repeats", [20, "exact"])
def test_a_periodic_column_keeps_its_value_under_blocks(n_repeats):
    hour = np.sin(np.arange(480) * np.pi / 12)[:, None]
    options = {"scoring": "r2", "sampler": Blocks(24), "n_repeats": n_repeats, "random_state": 0}
    result = permutation_importance(lambda X: X[:, 0], hour, hour[:, 0], **options)
    assert result.importances_mean[0] == pytest.approx(2, rel=0.1)


@given(n_rows=st.integers(3, 14), length=st.integers(1, 8), seed=st.integers(0, 99))
def test_all_pairs_of_blocks_weigh_each_donor_as_often_as_it_is_drawn(n_rows, length, seed):
    times = np.random.RandomState(seed).permutation(n_rows)
    rows = np.arange(n_rows)
    draws = BlockDraws(times, min(length, n_rows - 1), 600, seed)
    (drawn,), (every,) = (next(d.chunks([0], 600))[1] for d in (draws, draws.all_pairs()))
    assert (np.sort(drawn) == rows).all()
    shares, weights = np.zeros((2, n_rows, n_rows))
    np.add.at(shares, (rows, drawn), 1 / 600)
    np.add.at(weights, (rows, every), draws.all_pairs().scale(0, slice(None), every) / len(every))
    others = rows != rows[:, None]
    assert_allclose(shares[others], weights[others], atol=0.08)
    assert_allclose(weights.sum(axis=1, where=others), draws.n_others > 0)


DEPENDENCE = {
    "linear": lambda Z: Z[:, 0],
    "square": lambda Z: Z[:, 0] ** 2,
    "product": lambda Z: Z[:, 0] * Z[:, 1],
    "sine": lambda Z: np.sin(2 * Z[:, 0]),
    "triple": lambda Z: Z[:, :3].prod(axis=1),
    "signs": lambda Z: 2 * np.sign(Z[:, :3]).prod(axis=1),
}


@pytest.mark.parametrize(
    ("kind", "n_rows", "n_others"),
    [*((kind, 1000, 3) for kind in DEPENDENCE), ("square", 300, 400), ("product", 12000, 2)],
)
def test_conditional_follows_a_dependence_or_says_that_it_has_not(kind, n_rows, n_others):
    Z = np.random.RandomState(0).randn(n_rows, n_others + 1)
    hidden = DEPENDENCE[kind](Z)
    X = np.c_[hidden + 0.3 * Z[:, -1], Z[:, :-1]]
    options = {"scoring": "neg_mean_squared_error", "feature_groups": [0], "random_state": 0}
    result = permutation_importance(lambda X: X[:, 0], X, X[:, 0], sampler=Conditional(), **options)
    noted = any("predict more of 'x0'" in note for note in result.notes)
    assert noted == np.isnan(result.p_values()[0]) == (kind == "signs")
    # Twice the variance of the noise is 0.18, and the cells in a long tail add to it.
    assert noted or 0.14 < result.importances_mean[0] < 0.18 + 0.15 * hidden.var()


@pytest.mark.parametrize("model", [None, LogisticRegression()])
def test_conditional_keeps_categories_with_what_predicts_them(frame, model):
    size = np.random.RandomState(0).randn(300)
    data = frame(
        {
            "size": size,
            "kind": np.array(["small", "medium", "large"])[np.digitize(size, [-0.5, 0.5])],
        }
    )
    predict = lambda X: np.array([len(kind) + (kind == "large") * 3.0 for kind in X["kind"]])  # noqa: E731
    plain, conditional = (
        permutation_importance(
            predict,
            data,
            predict(data),
            scoring="r2",
            sampler=s,
            feature_groups=["kind"],
            random_state=0,
        )
        for s in (None, Conditional(model))
    )
    assert conditional.importances_mean[0] < 0.15 * plain.importances_mean[0]


@pytest.mark.parametrize(
    "make", [lambda: Blocks(0), lambda: Conditional(cell_size=1), lambda: Conditional("forest")]
)
def test_bad_arguments(make):
    with pytest.raises((ValueError, TypeError), match="must be"):
        make()
