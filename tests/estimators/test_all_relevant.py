"""The rule of AllRelevantSelector."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from helpers import Recorder
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import LeaveOneGroupOut, LeaveOneOut, ShuffleSplit, TimeSeriesSplit
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.tree import DecisionTreeRegressor

from permimp import AllRelevantSelector
from permimp.samplers import Conditional

NOISE = np.random.RandomState(0).randn(300, 8)
y = NOISE[:, 0]
# Given the first column, the second adds nothing.
X = np.column_stack([y, y + NOISE[:, 1], NOISE[:, 2:]])


def fit(model=None, X=X, y=y, groups=None, **options):
    model = Ridge(1e-9) if model is None else model
    selector = AllRelevantSelector(model, **{"cv": 3, "random_state": 0} | options)
    return selector.fit(X, y, groups=groups)


def kept(selector):
    return selector.get_support(indices=True).tolist()


def test_a_later_round_uncovers_what_was_hidden():
    selector = fit(DecisionTreeRegressor(max_depth=2))
    assert selector.confirmed_ == {"x0": 0, "x1": 1}
    first, second, last = selector.rounds_
    assert first.importances_mean[1] == 0
    assert second.importances_mean[1] > 0.3 > abs(second.importances_mean[0])
    assert not np.array_equal(first.folds[0].rows, second.folds[0].rows)
    assert sorted(selector.ranking_) == [1, 1, 2, 3, 4, 5, 6, 7]
    assert selector.order_ == [f"x{j}" for j in selector.ranking_.argsort(kind="stable")]
    assert (np.diff(last.importances_mean[selector.ranking_.argsort()[2:]]) <= 0).all()


def test_it_stops_when_no_group_is_open_or_at_max_rounds():
    assert len(fit(X=X[:, :1]).rounds_) == 1
    with pytest.warns(UserWarning, match="max_rounds=1"):
        assert fit(DecisionTreeRegressor(max_depth=2), max_rounds=1).confirmed_ == {"x0": 0}


def test_a_group_far_above_the_noise_needs_only_a_plain_p_value():
    selector = fit(X=X[:, 2:], y=0.3 * X[:, 2] + y, alpha=1e-12)
    assert kept(selector) == [0]
    assert selector.rounds_[0].p_values()[0] > 1e-12


@settings(max_examples=8)
@given(st.integers(0, 1000), st.integers(1, 4))
def test_strong_columns_are_found_wherever_they_are(seed, n_real):
    rng = np.random.RandomState(seed)
    X, real = rng.randn(200, 8), rng.permutation(8) < n_real
    selector = fit(X=X, y=X[:, real].sum(axis=1) + 0.3 * rng.randn(200), random_state=seed)
    assert selector.support_[real].all()
    assert sorted(selector.confirmed_) == selector.get_feature_names_out().tolist()
    assert all(
        selector.rounds_[k].p_values()[int(n[1])] <= 0.05 for n, k in selector.confirmed_.items()
    )


def blocks(seed, n_rows=80, n_blocks=30):
    """Make blocks of 8 columns that are correlated at 0.6, their factors, and a noise column."""
    rng = np.random.RandomState(seed)
    factors = rng.randn(n_rows, n_blocks)
    table = np.repeat(factors, 8, axis=1)
    return table + 0.8 * rng.randn(*table.shape), factors, rng.randn(n_rows)


@pytest.mark.filterwarnings("ignore:No features were selected")
@pytest.mark.parametrize("step", [1, 8], ids=["blocks", "independent"])
def test_pure_noise_is_seldom_kept(step):
    cases = map(blocks, range(5))
    n_kept = [len(kept(fit(Ridge(), table[:, ::step], noise))) for table, _, noise in cases]
    assert n_kept.count(0) >= 4


def test_a_wide_table_is_tested_by_its_loose_clusters():
    supports = []
    for table, factors, noise in map(blocks, range(3)):
        selector = fit(Ridge(100), table, factors[:, :2].sum(axis=1) + noise)
        assert len(selector.order_) == 30
        supports.append(selector.support_)
    assert np.array(supports)[:, :16].all()
    assert np.array(supports)[:, 16:].mean() < 0.03
    first = selector.rounds_[0]
    assert_array_equal(first.importances, np.hstack([fold.importances for fold in first.folds]))
    assert pickle.loads(pickle.dumps(selector)).order_ == selector.order_


def test_a_column_that_is_always_kept_does_not_bring_its_cluster():
    table, factors, _ = blocks(0, n_blocks=8)
    selector = fit(Ridge(100), table, factors[:, 0], always_keep=[20])
    assert selector.support_[:8].all()
    assert selector.support_[16:24].sum() == 1
    assert selector.order_[0] == "x20"


@pytest.mark.parametrize(
    ("model", "target", "dummy"),
    [(Ridge(), y, DummyRegressor()), (LogisticRegression(), y > 0.5, DummyClassifier())],
)
def test_with_nothing_kept_a_dummy_predicts(model, target, dummy):
    with pytest.warns(UserWarning, match="No features were selected"):
        selector = fit(model, X[:, 2:], target)
    assert type(selector.estimator_) is type(dummy)
    assert_allclose(selector.predict(X[:, 2:]), dummy.fit(X, target).predict(X))
    with pytest.warns(UserWarning, match="No features were selected"):
        assert selector.transform(X[:, 2:]).shape == (len(X), 0)


def test_in_a_long_table_only_near_copies_form_a_group():
    copies = np.column_stack([X, y + 0.05 * NOISE[:, 1]])
    assert fit(X=copies).rounds_[0].groups["x0, x8"] == [0, 8]
    assert len(fit(X=copies, feature_groups=None).rounds_[0].groups) == 9


@pytest.mark.parametrize(
    ("options", "message"),
    [({"alpha": 1}, "alpha"), ({"max_rounds": 0}, "max_rounds")],
)
def test_bad_arguments_are_refused_before_any_fit(options, message):
    Recorder.fits.clear()
    with pytest.raises(ValueError, match=message):
        fit(Recorder(), **options)
    assert not Recorder.fits


def test_the_chart_shows_each_group_in_its_deciding_round():
    figure = pytest.importorskip("matplotlib.figure").Figure()
    selector = fit(DecisionTreeRegressor(max_depth=2), feature_groups={"$_{ in $": [0]})
    ax = figure.subplots()
    assert selector.plot(ax=ax) is ax
    figure.draw_without_rendering()
    assert [label.get_text() for label in ax.get_yticklabels()][:2] == ["$_{ in $", "x1"]
    first, second, last = (result.importances_mean for result in selector.rounds_)
    expected = [first[0], second[1], *sorted(last[2:], reverse=True)]
    assert_allclose([bar.get_width() for bar in ax.patches], expected)


def test_the_chart_of_a_large_selection_marks_the_gap():
    figure = pytest.importorskip("matplotlib.figure").Figure()
    table = np.random.RandomState(0).randn(400, 70)
    selector = fit(X=table, y=table[:, :60].sum(axis=1) + NOISE.ravel()[:400], feature_groups=None)
    n_kept = len(selector.confirmed_)
    assert 60 <= n_kept <= 62
    ax = selector.plot(ax=figure.subplots())
    order = selector.order_
    expected = [*order[:28], "⋮", *order[n_kept - 4 : n_kept + 8]]
    assert [label.get_text() for label in ax.get_yticklabels()] == expected
    (gap,) = (text for text in ax.texts if "kept" in text.get_text())
    assert gap.get_text() == f"{n_kept - 32} more kept"
    assert gap.get_position()[1] == 28
    assert ax.get_title(loc="right") == f"{n_kept} of 70 kept; 30 not shown"


def test_what_is_always_kept_is_in_every_fit_and_never_shuffled():
    selector = fit(DecisionTreeRegressor(max_depth=2), always_keep=["x5"])
    assert kept(selector) == [0, 1, 5]
    assert selector.order_[:3] == ["x5", "x0", "x1"]
    assert all("x5" not in result.names for result in selector.rounds_)
    # The first column is never shuffled, so the second stays hidden behind it.
    assert kept(fit(X=X[:, :2], y=y + 0.1 * NOISE[:, 2], always_keep=0)) == [0]


def test_an_old_pickle_has_an_order_and_a_chart():
    stored = pickle.loads((Path(__file__).parents[1] / "stored/0.2.0.pickle").read_bytes())
    (selector,) = (case[0] for case in stored["selectors"] if type(case[0]) is AllRelevantSelector)
    assert selector.always_keep is None
    assert sorted(selector.order_) == sorted(selector.rounds_[0].names)
    assert set(selector.order_[: len(selector.confirmed_)]) == set(selector.confirmed_)
    ax = selector.plot(ax=pytest.importorskip("matplotlib.figure").Figure().subplots())
    assert [label.get_text() for label in ax.get_yticklabels()] == selector.order_


def diluted():
    """Make 120 columns, of which four make y. So many others blur the distances between rows."""
    rng = np.random.RandomState(0)
    table = rng.randn(300, 120)
    return table, table[:, :4] @ [2, 1, 1, 1]


def test_the_shortlist_finds_weak_columns():
    selector = fit(KNeighborsRegressor(), *diluted(), n_repeats=2, algorithm="batched")
    assert kept(selector) == [0, 1, 2, 3]
    last = selector.rounds_[-1]
    assert "shortlist" in last.notes[-1]
    assert len(selector.rounds_) - 1 in selector.confirmed_.values()
    assert last.groups == selector.rounds_[0].groups
    assert 5 <= np.count_nonzero(last.importances_mean) <= 8
    assert (last.p_values()[last.importances_mean == 0] == 1).all()

    fruitless = min(set(range(len(selector.rounds_))) - set(selector.confirmed_.values()))
    by_rank = selector.rounds_[fruitless].importances_mean[selector.ranking_.argsort()[4:]]
    assert (np.diff(by_rank) <= 0).all()


def test_a_model_that_needs_all_its_columns_gets_no_shortlist():
    class Demanding(Ridge):
        def fit(self, X, y):
            if X.shape[1] < 40 or not X.std(axis=0).all():
                raise ValueError("too few columns")
            return super().fit(X, y)

    table, target = diluted()
    selector = fit(Demanding(), table[:, :40], target + y, refit=False)
    assert selector.support_[:4].all()
    assert "No shortlist" in selector.rounds_[-1].notes[-1]


def panel(seed):
    """Make 40 labels of 8 rows. Two columns make y, and 12 useless ones are constant in a label."""
    rng = np.random.RandomState(seed)
    labels = np.repeat(np.arange(40), 8)
    table = rng.randn(40, 14)[labels]
    table[:, 1] = rng.randn(len(labels))
    target = 2 * table[:, 0] + table[:, 1] + rng.randn(40)[labels] + 0.5 * rng.randn(len(labels))
    return table, target, labels


def test_each_label_is_one_unit_of_evidence():
    by_label = np.array([fit(Ridge(), *panel(seed)).support_ for seed in range(3)])
    assert by_label[:, :2].all()
    assert by_label[:, 2:].sum(axis=1).mean() < 1


@pytest.mark.parametrize("model", [Ridge(), LogisticRegression()])
def test_the_default_folds_keep_a_label_together(model):
    table, target, labels = panel(0)
    selector = fit(model, table, (target > 0).astype(int), [f"shop {k}" for k in labels])
    first, second = (
        [set(labels[fold.rows]) for fold in result.folds] for result in selector.rounds_[:2]
    )
    assert sum(map(len, first)) == sum(map(len, second)) == 40
    assert first != second


@pytest.mark.parametrize(("n_labels", "cv"), [(4, None), (4, LeaveOneGroupOut()), (6, None)])
def test_a_few_labels_are_enough(n_labels, cv):
    labels = np.arange(len(X)) % n_labels
    target = y + 0.5 * NOISE[:, 1] + NOISE[labels, 6] + NOISE[:, 7]
    selector = fit(Ridge(), NOISE[:, :6], target, labels, cv=cv)
    assert (selector.rounds_[0].standard_error is None) == (n_labels < 5)
    assert selector.support_[:2].all()
    assert selector.support_[2:].sum() <= 1
    selector.plot(ax=pytest.importorskip("matplotlib.figure").Figure().subplots())


def test_too_few_labels_and_one_fold_are_refused():
    with pytest.raises(ValueError, match="no p-values.*labels"):
        fit(groups=np.arange(len(X)) % 3, cv=ShuffleSplit(1))


def test_little_noise_is_kept_of_a_time_series():
    noise = np.random.RandomState(0).randn(3, 1000, 11)
    for table in lfilter([1], [1, -0.9], noise, axis=1):
        support = fit(Ridge(), table[:, :10], table[:, [0, 1, 10]].sum(axis=1), cv=None).support_
        assert support[:2].all()
        assert support[2:].sum() <= 2


@pytest.mark.parametrize(
    "options",
    [
        {"cv": LeaveOneOut()},
        {"cv": TimeSeriesSplit(3)},
        {"max_samples": 0.8},
        {"tol": 0.05},
        {"sampler": Conditional()},
    ],
    ids=lambda options: next(iter(options)),
)
def test_other_ways_to_measure(options):
    table = NOISE[:60, :3]
    selector = fit(Ridge(), table, y[:60] + 0.3 * NOISE[:60, 7], **options)
    assert kept(selector) == [0]
    for result in selector.rounds_:
        assert result.names == ["x0", "x1", "x2"]
        assert result.n_rows is None or result.n_rows.shape == (3,)


def test_rows_that_are_merely_sorted_get_no_warning():
    by_y = np.argsort(X[:, 1] > 0, kind="stable")
    assert fit(KNeighborsClassifier(20), X[by_y], X[by_y, 1] > 0).support_[1]


@pytest.mark.parametrize(
    ("library", "name", "options"),
    [
        ("lightgbm", "LGBMRanker", {"n_jobs": 1, "verbose": -1}),
        ("xgboost", "XGBRanker", {"n_jobs": 1, "max_depth": 3}),
        ("catboost", "CatBoostRanker", {"thread_count": 1, "allow_writing_files": False}),
    ],
)
def test_a_ranker_needs_only_groups(library, name, options):
    ranker = getattr(pytest.importorskip(library), name)(n_estimators=8, **options)
    queries = np.random.RandomState(0).permutation(len(X)) % 30
    selector = fit(ranker, NOISE[:, :4], np.digitize(y, [0, 1]), queries, scoring="ndcg@5")
    assert kept(selector) == [0]
    assert sum(len(set(queries[fold.rows])) for fold in selector.rounds_[0].folds) == 30
