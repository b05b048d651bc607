"""What all three selectors offer: always_keep, order_, and a model of the kept columns alone."""

import pickle
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from helpers import Recorder, assert_same, named
from numpy.testing import assert_array_equal
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.exceptions import NotFittedError
from sklearn.feature_selection import VarianceThreshold
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from permimp import (
    AllRelevantSelector,
    PermutationImportance,
    RecursiveSelector,
    permutation_importance,
)
from permimp._engine import measurement

X = np.random.RandomState(0).randn(200, 6)
y = X @ [2, 8, 4, 0, 0, 0] + 0.3 * np.random.RandomState(1).randn(200)
QUICK = {"cv": 2, "n_repeats": 2, "random_state": 0}
REFITTING = {
    "relevant": partial(AllRelevantSelector, **QUICK),
    "recursive": partial(RecursiveSelector, **QUICK),
}
SELECTORS = REFITTING | {"permutation": partial(PermutationImportance, threshold=0.01, **QUICK)}
every_selector = pytest.mark.parametrize("make", SELECTORS.values(), ids=SELECTORS)
refitting_selectors = pytest.mark.parametrize("make", REFITTING.values(), ids=REFITTING)


def kept(selector):
    return selector.get_support(indices=True).tolist()


@every_selector
def test_the_order_is_best_first(make):
    selector = make(Ridge()).fit(X, y)
    assert selector.order_[:3] == ["x1", "x2", "x0"]
    assert sorted(selector.order_[3:]) == ["x3", "x4", "x5"]
    assert selector.support_.tolist() == [True] * 3 + [False] * 3
    ranks = [selector.ranking_[int(name[1])] for name in selector.order_]
    assert ranks == [1, 1, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("kind", "always_keep"),
    [("relevant", ["x5"]), ("recursive", [5])]
    + [("permutation", names) for names in ([-1], "x5", np.array([5]))],
)
def test_a_useless_column_can_be_always_kept(kind, always_keep):
    selector = SELECTORS[kind](Ridge(), always_keep=always_keep).fit(X, y)
    assert kept(selector) == [0, 1, 2, 5]
    assert selector.order_[:4] == ["x5", "x1", "x2", "x0"]
    assert kept(pickle.loads(pickle.dumps(selector))) == kept(clone(selector).fit(X, y))


@every_selector
@pytest.mark.parametrize("always_keep", [["pair"], [4]])
def test_always_keep_takes_whole_groups(make, always_keep):
    selector = make(Ridge(), always_keep=always_keep, feature_groups={"pair": [4, 5]}).fit(X, y)
    assert kept(selector) == [0, 1, 2, 4, 5]
    assert selector.order_[0] == "pair"


@every_selector
def test_what_is_always_kept_is_in_every_fit_and_never_shuffled(make):
    seen = []

    class Watcher(Ridge):
        def fit(self, X, y):
            seen.append((X[:, 0], y))
            return super().fit(X, y)

        def score(self, X, y):
            seen.append((X[:, 0], y))
            return super().score(X, y)

    def scorer(model, X, y):
        return model.score(X, y)

    make(Watcher(), always_keep=[0], scoring=scorer).fit(X, y)
    first_column = dict(zip(y, X[:, 0], strict=True))
    assert len(seen) > 10
    for column, target in seen:
        assert_array_equal(column, [first_column[value] for value in target])


def test_what_is_always_kept_counts_towards_no_size():
    options = {"always_keep": [5, 1], **QUICK}
    assert kept(RecursiveSelector(Ridge(), n_features_to_select=1, **options).fit(X, y)) == [
        1,
        2,
        5,
    ]
    curve = RecursiveSelector(Ridge(), **options).fit(X, y).cv_results_
    assert curve["n_features"].tolist() == [1, 2, 3, 4]
    for cv in (2, "prefit"):
        selector = PermutationImportance(Ridge().fit(X, y), max_features=1, **options | {"cv": cv})
        assert kept(selector.fit(X, y)) == [1, 2, 5]
        assert selector.result_.names == ["x0", "x2", "x3", "x4"]


@every_selector
@pytest.mark.parametrize(
    ("always_keep", "message"),
    [
        (["x55"], "always_keep.*'x55'"),
        ([6], "always_keep.*6"),
        ([None], "always_keep"),
        ([1.5], "always_keep"),
        ([True, False] * 3, "always_keep"),
        (range(6), "nothing is left"),
    ],
)
def test_a_bad_always_keep_is_refused_before_any_fit(make, always_keep, message):
    Recorder.fits.clear()
    with pytest.raises((ValueError, TypeError), match=message):
        make(Recorder(), always_keep=always_keep).fit(X, y)
    assert not Recorder.fits


@pytest.mark.parametrize("rule", ["smallest", "best"])
def test_the_smallest_size(rule):
    selector = RecursiveSelector(Ridge(), n_features_to_select=rule, min_features=5, **QUICK)
    assert selector.fit(X, y).support_.sum() >= 5
    assert selector.cv_results_["n_features"].tolist() == [5, 6]
    assert selector.order_[:3] == ["x1", "x2", "x0"]


def test_the_order_gives_the_choice_of_any_size():
    order = RecursiveSelector(Ridge(), n_features_to_select=5, **QUICK).fit(X, y).order_
    for size in range(1, 7):
        selector = RecursiveSelector(Ridge(), n_features_to_select=size, **QUICK).fit(X, y)
        assert set(selector.get_feature_names_out()) == set(order[:size])


def test_a_count_works_for_a_model_that_fails_on_fewer_columns():
    model = make_pipeline(VarianceThreshold(), PCA(3), Ridge())
    selector = RecursiveSelector(model, n_features_to_select=4, **QUICK)
    selector.fit(X * [3, 3, 3, 1, 1, 1], y)
    assert selector.order_[:3] == ["x1", "x2", "x0"]
    with pytest.raises(ValueError, match="could not be fitted without"):
        selector.set_params(n_features_to_select=1).fit(X, y)


@pytest.mark.parametrize("version", ["0.1.0-all", "0.2.0"])
def test_selectors_of_older_versions_have_the_new_attributes(version):
    stored = Path(__file__).parents[1] / "stored" / f"{version}.pickle"
    for selector, support, _ in pickle.loads(stored.read_bytes())["selectors"]:
        assert selector.get_params()["always_keep"] is None
        assert_array_equal(selector.support_, support)
        assert_array_equal(selector.ranking_ == 1, support)
        if selector.feature_groups is None:
            assert set(selector.order_[: support.sum()]) == set(selector.get_feature_names_out())


def shop_table():
    """Three of the eight columns make y."""
    columns = named(X) | {
        "city": np.where(X[:, 1] > 0, "Oslo", "Lima"),
        "pet": np.where(X[:, 3] > 0, "cat", "dog"),
    }
    columns["c1"] = X[::-1, 1]
    picker = make_column_transformer(
        (OneHotEncoder(), ["city", "pet"]), (StandardScaler(), list(named(X)))
    )
    return columns, y + 8 * (np.sign(X[:, 1]) - X[:, 1]), picker


def test_a_frame_of_the_kept_columns_is_enough_for_a_pipeline(frame):
    columns, target, picker = shop_table()
    whole = frame(columns)
    selector = REFITTING["relevant"](make_pipeline(picker, Ridge())).fit(whole, target)
    names = selector.get_feature_names_out().tolist()
    assert {"c0", "c2", "city"} <= set(names) < set(columns)
    selector = pickle.loads(pickle.dumps(selector))
    for few in (selector.transform(whole), whole[names[::-1]]):
        assert_array_equal(selector.predict(few), selector.predict(whole))
        assert_array_equal(selector.predict(few[7:8]), selector.predict(whole[7:8]))
        assert selector.score(few, target) == selector.score(whole, target) > 0.99
        assert list(selector.transform(few).columns) == names
    assert selector.estimator_.feature_names_in_.tolist() == list(columns)
    with pytest.raises(ValueError, match="just the kept ones: 'c0', 'c2'"):
        selector.predict(whole[["city", "c0"]])

    options = {"feature_groups": ["city", "c0", "c2"], "n_repeats": 2, "random_state": 0}
    expected = permutation_importance(selector, whole, target, algorithm="brute", **options)
    assert_same(permutation_importance(selector, few, target, **options), expected)


def test_a_frame_of_the_kept_columns_is_enough_inside_a_pipeline(frame):
    whole = frame(named(X))
    few = whole[["c2", "c0", "c1"]]
    pipeline = make_pipeline(REFITTING["recursive"](Ridge()), Ridge()).fit(whole, y)
    assert_array_equal(pipeline.predict(few), pipeline.predict(whole))
    selector = pipeline[0]
    assert_array_equal(
        selector.predict(few), selector.estimator_.predict(whole[["c0", "c1", "c2"]])
    )


@refitting_selectors
@pytest.mark.parametrize(("algorithm", "only_first"), [("auto", True), ("linear", False)])
def test_the_real_shuffle_is_made_in_the_first_measurements(
    make, algorithm, only_first, monkeypatch
):
    checks = []
    monkeypatch.setattr(measurement, "verify_shuffle", lambda *arguments: checks.append(arguments))
    selector = make(Ridge(), algorithm=algorithm).fit(X, y)
    n_first = 4 if isinstance(selector, RecursiveSelector) else 2  # it has two eliminations
    assert len(checks) == n_first if only_first else len(checks) > n_first


@refitting_selectors
def test_a_failed_real_shuffle_is_made_every_time(make, monkeypatch):
    algorithms = []

    def refuse_linear(algorithm, *_):
        algorithms.append(algorithm.name)
        if algorithm.name == "linear":
            raise measurement.Declined("its drop differs")

    monkeypatch.setattr(measurement, "verify_shuffle", refuse_linear)
    assert kept(make(Ridge()).fit(X, y)) == [0, 1, 2]
    assert algorithms.count("linear") == algorithms.count("batched") >= 4


@every_selector
def test_the_algorithm_is_chosen_for_the_whole_job(make, monkeypatch):
    sizes = []
    attempt = measurement.attempt

    def watch(request, *arguments):
        sizes.append(request.n_predictions)
        return attempt(request, *arguments)

    monkeypatch.setattr(measurement, "attempt", watch)
    make(Ridge()).fit(X, y)
    assert max(sizes) >= X.size * QUICK["n_repeats"]  # both folds, at the least


@pytest.mark.parametrize("cv", [KFold(2), "oob"])
def test_the_seed_reaches_the_model_and_leaves_the_shuffles(cv):
    options = QUICK | {"cv": cv}
    model = ExtraTreesRegressor(3, bootstrap=True)
    first = PermutationImportance(model, **options).fit(X, y)
    assert_same(clone(first).fit(X, y).result_, first.result_, 0)
    assert model.random_state is None
    assert_same(
        PermutationImportance(clone(first.estimator_), **options).fit(X, y).result_,
        first.result_,
        0,
    )
    if cv != "oob":
        train, test = next(KFold(2).split(X))
        model = clone(first.estimator_).fit(X[train], y[train])
        plain = permutation_importance(model, X[test], y[test], n_repeats=2, random_state=0)
        assert_same(first.result_.folds[0], plain)


def test_the_attributes_of_permutation_importance_need_a_fit():
    selector = PermutationImportance(Ridge())
    assert not any(hasattr(selector, name) for name in ("support_", "ranking_", "order_"))
    with pytest.raises(NotFittedError):
        selector.plot()


@pytest.mark.parametrize("intervals", ["auto", False])
def test_the_chart_of_permutation_importance_follows_the_rule(intervals):
    figure = pytest.importorskip("matplotlib.figure").Figure()
    selector = PermutationImportance(Ridge(), intervals=intervals, always_keep=[5], **QUICK)
    selector.fit(X, y)
    for size, ax in enumerate(figure.subplots(2), start=1):
        assert selector.set_params(max_features=size).plot(ax) is ax
        bars = {bars.get_label(): len(bars) for bars in ax.containers}
        assert (bars["Kept"], bars["Dropped"]) == (size, 5 - size)
    figure.draw_without_rendering()
