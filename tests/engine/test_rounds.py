"""``tol`` and ``max_time``."""

import pickle

import numpy as np
import pytest
from helpers import assert_like_brute
from hypothesis import given
from hypothesis import strategies as st
from joblib import parallel_config
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import expit
from sklearn import config_context
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import permimp
from permimp import permutation_importance, samplers
from permimp._data import as_table
from permimp._data.rare_values import column_rarities, rarity
from permimp._engine import rounds

SLOPES = np.array([1, 0.6, 0.3, 0.05, 0, 0])
MSE = {"scoring": "neg_mean_squared_error", "random_state": 0}
rng = np.random.RandomState(0)
X = rng.randn(10_000, len(SLOPES))
y = X @ SLOPES + rng.randn(len(X))


class Counting:
    """A linear function that counts the rows that it predicts."""

    def __init__(self, slopes=SLOPES):
        self.slopes = slopes
        self.n_rows = 0

    def __call__(self, X):
        self.n_rows += len(X)
        return X @ self.slopes


def half_widths(result):
    return np.diff(result.confidence_interval()).ravel() / 2


def assert_near(result, truth):
    assert (np.abs(result.importances_mean - truth) <= 4 * result.standard_error + 1e-12).all()


def test_each_group_gets_the_rows_that_it_needs():
    model = Counting()
    result = permutation_importance(model, X, y, tol=0.06, **MSE)
    assert result.importances.shape == (6, 1)
    assert_near(result, 2 * SLOPES**2)
    assert (half_widths(result) <= 0.06 * result.importances_mean.max()).all()
    assert result.n_rows[0] > result.n_rows[2] >= result.n_rows[-1] == 256
    assert model.n_rows < 4 * len(X)  # 5 full repeats take 30 times the rows
    assert not any("tol" in note for note in result.notes)
    assert len(result.rows) == result.n_rows.max()
    assert result.difference("x0", "x1").p_values()[0] < 0.001
    assert_array_equal(pickle.loads(pickle.dumps(result)).n_rows, result.n_rows)


def test_a_tol_out_of_reach_uses_all_that_it_may_and_says_so():
    result = permutation_importance(Counting(), X[:900], y[:900], tol=1e-6, **MSE)
    plain = permutation_importance(Counting(), X[:900], y[:900], **MSE)
    assert_allclose(result.importances_mean, plain.importances_mean, atol=0.03)
    assert_allclose(result.standard_error, plain.standard_error, rtol=0.15)
    assert result.baseline == pytest.approx(plain.baseline)
    assert "did not reach tol=1e-06: 'x0', 'x1', 'x2', 'x3'." in result.notes[-1]
    capped = permutation_importance(Counting(), X, y, tol=1e-6, max_samples=700, **MSE)
    assert capped.n_rows.max() == 700


@pytest.mark.parametrize("rare", ["flag", "code", "missing value", "level", "sparse"])
def test_a_value_in_one_row_of_a_thousand_is_seen(rare):
    rng = np.random.RandomState(1)
    X = rng.randn(50_000, 2)
    is_rare = np.arange(len(X)) % 1000 == 7
    X[:, 1] = {
        "code": np.where(is_rare, 999, X[:, 1]),
        "missing value": np.where(is_rare, np.nan, X[:, 1]),
        "level": np.where(is_rare, 1, 2 * (X[:, 1] > 0)),
    }.get(rare, is_rare)
    marker = X[7, 1]

    def model(X):
        X = X.toarray() if sparse.issparse(X) else X
        return X[:, 0] + 40 * np.isclose(X[:, 1], marker, rtol=0, atol=0, equal_nan=True)

    y = X[:, 0] + rng.randn(len(X)) + 40 * is_rare * (rare == "flag")  # else y does not tell
    table = sparse.csr_matrix(X) if rare == "sparse" else X
    result = permutation_importance(model, table, y, tol=0.1, **MSE)
    assert result.n_rows[1] >= 8000
    if rare == "flag":
        assert result.importances_mean[1] == pytest.approx(3.2, rel=0.05)


def test_a_rare_level_of_text_is_seen(frame):
    kind = np.where(np.arange(len(X)) % 1000 == 7, "rare", np.where(X[:, 1] > 0, "a", "b"))

    def model(X):
        return np.asarray(X["x"], float) + 0.01 * (np.asarray(X["kind"]) == "rare")

    table = frame({"x": X[:, 0], "kind": kind})
    result = permutation_importance(model, table, model(table) + X[:, 2], tol=0.1, **MSE)
    assert result.n_rows[1] >= 8000 > result.n_rows[0]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("hidden_by", ["groups", "sample_weight"])
def test_a_flag_in_few_labels_or_few_weighted_rows_is_seen(hidden_by, seed):
    rng = np.random.RandomState(seed)
    shops = np.arange(len(X)) // 25
    flag = shops % 70 == 0 if hidden_by == "groups" else rng.rand(len(X)) < 0.02
    table = np.column_stack([X[:, 0], flag])
    given = shops if hidden_by == "groups" else rng.rand(len(X)) < 0.03
    options = MSE | {"random_state": seed, hidden_by: given}
    result = permutation_importance(Counting([1, 20]), table, y, tol=0.3, **options)
    assert result.n_rows[1] == len(X)


def test_large_labels_are_sampled_within_where_rows_or_time_are_short():
    labels = np.arange(len(X)) // 1000
    options = MSE | {"groups": labels}
    result = permutation_importance(Counting(), X, y, tol=0.1, max_samples=900, **options)
    assert len(set(labels[result.rows])) == 10
    assert_near(result, 2 * SLOPES**2)
    assert permutation_importance(Counting(), X, y, max_time=1e-9, **options).n_rows.max() == 32


def test_several_labels_under_a_rank_metric_name_max_samples():
    with pytest.raises(ValueError, match="time with max_samples"):
        permutation_importance(lambda X: X[:, :2], X, X[:, :2] > 3, scoring="roc_auc", tol=0.1)


def test_labels_stay_whole_and_a_rare_class_is_in_every_round():
    labels = np.arange(len(X)) % 500
    result = permutation_importance(Counting(), X, y, groups=labels, tol=0.2, **MSE)
    assert len(result.rows) < len(X)
    assert set(np.bincount(labels[result.rows])) == {0, 20}

    is_rare = y > np.quantile(y, 0.99)
    options = {"scoring": "roc_auc", "tol": 1.5, "random_state": 0}
    result = permutation_importance(lambda X: expit(X @ SLOPES), X, is_rare, **options)
    assert 800 <= len(result.rows) < len(X)
    assert is_rare[result.rows].mean() == pytest.approx(0.01, abs=0.001)


@pytest.mark.parametrize(
    ("model", "algorithm"),
    [
        (Ridge(), "linear"),
        (RandomForestRegressor(3, max_depth=4, random_state=0), "trees"),
        (make_pipeline(StandardScaler(), KNeighborsRegressor()), "neighbors"),
    ],
)
def test_algorithms_and_workers_change_no_number(model, algorithm):
    model.fit(X[-100:], y[-100:])
    options = {"tol": 0.15, "random_state": 0}
    fast = permutation_importance(model, X[:2000], y[:2000], algorithm=algorithm, **options)
    with parallel_config(backend="threading"):
        slow = permutation_importance(
            model, X[:2000], y[:2000], algorithm="brute", n_jobs=2, **options
        )
    assert algorithm in fast.algorithm
    assert len(set(fast.n_rows)) > 1
    assert_array_equal(fast.n_rows, slow.n_rows)
    assert_allclose(fast.importances, slow.importances, atol=1e-9)


def test_a_row_is_predicted_once_with_each_donor():
    seen = []

    def model(X):
        seen.append(X.copy())
        return X @ SLOPES

    result = permutation_importance(model, X, y, tol=0.03, **MSE)
    assert result.n_rows[0] == len(X)
    _, counts = np.unique(np.concatenate(seen), axis=0, return_counts=True)
    assert len(counts) > 3 * len(X)
    assert np.sum(counts - 1) < 0.08 * len(counts)  # the checks, and the first round


@given(
    seed=st.integers(0, 99),
    scoring=st.sampled_from(["accuracy", "neg_log_loss", "roc_auc", ["f1_macro", "neg_log_loss"]]),
    algorithm=st.sampled_from(["batched", "trees"]),
    working_memory=st.sampled_from([256, 0.2]),
    with_labels=st.booleans(),
)
def test_kept_outputs_change_no_number(seed, scoring, algorithm, working_memory, with_labels):
    table = np.column_stack([X[:2500, :3], X[:2500, 3] > 1.5])
    classes = np.where(y[:2500] + table[:, 3] > 0.5, "a longer label", "b")
    classes = classes.astype(object) if seed % 2 else classes
    model = RandomForestClassifier(4, max_depth=5, random_state=seed)
    model.fit(table[-300:], classes[-300:])
    options = {"scoring": scoring, "tol": 0.08, "random_state": seed}
    options["groups"] = np.arange(2200) // 4 if with_labels else None
    if scoring == "roc_auc" and algorithm == "trees":  # the forest's rounding splits some ties
        options["tolerance"] = 1e-4
    with config_context(working_memory=working_memory):
        assert_like_brute(model, table[:2200], classes[:2200], algorithm, **options)


@pytest.mark.parametrize("dtype", [object, str])
def test_labels_of_text_are_kept_whole(dtype):
    def model(X):
        return np.array(["a longer label" if x > 2.5 else "b" for x in X[:, 0] + X[:, 1]], dtype)

    options = {"scoring": "accuracy", "tol": 0.15}
    assert_like_brute(model, X, model(X), "batched", **options)


def test_processes_send_their_outputs_back():
    options = MSE | {"tol": 0.05}
    one, two = (permutation_importance(Counting(), X, y, n_jobs=n, **options) for n in (1, 2))
    assert_array_equal(one.importances, two.importances)
    assert_array_equal(one.standard_error, two.standard_error)


def test_a_group_that_the_model_ignores_is_zero_in_later_rounds_too():
    flags = np.column_stack([X, np.arange(len(X)) % 500 == 7])
    result = permutation_importance(Counting([*SLOPES, 0]), flags, y, tol=0.1, **MSE)
    assert result.n_rows[-1] > 2000
    assert result.importances_mean[-1] == 0


@pytest.mark.parametrize("kind", ["float64", "float32", "int64"])
def test_an_array_has_the_rarities_of_its_columns(kind):
    values = 100 * np.column_stack([X[:, 0], X[:, 1] ** 3, X[:, 2] > 3, 0 * X[:, 3], X[:, 4]])
    values = values.astype(kind)
    if kind != "int64":
        values[5, -1] = np.nan
    found = column_rarities(as_table(values), np.arange(5), labels=None)
    assert_allclose(found, [rarity(column, None) for column in values.T])


@given(st.integers(2, 700), st.integers(1, 6), st.booleans(), st.sampled_from([0.01, 0.2, 5]))
def test_any_size_gives_each_metric_a_value_for_every_group(n_rows, n_repeats, weighted, tol):
    results = permutation_importance(
        Counting(),
        X[:n_rows],
        y[:n_rows],
        scoring=["neg_mean_absolute_error", "neg_root_mean_squared_error"],
        sample_weight=(np.arange(n_rows) + 1) % 3 if weighted else None,
        n_repeats=n_repeats,
        tol=tol,
        random_state=1,
    )
    for result in results.values():
        assert np.isfinite(result.importances).all()
        assert min(n_rows, 256) <= result.n_rows.min() <= result.n_rows.max() <= n_rows


@pytest.mark.parametrize("max_time", [0.1, 3, 20])
def test_max_time_goes_to_the_widest_intervals(max_time, monkeypatch):
    model = Counting()
    monkeypatch.setattr(rounds, "perf_counter", lambda: model.n_rows / 1000)
    result = permutation_importance(model, X, y, max_time=max_time, **MSE)
    assert "depend on the clock" in result.notes[-1]
    assert_near(result, 2 * SLOPES**2)
    if max_time < 1:  # the first round is always made
        assert set(result.n_rows) == {32}
    else:
        assert max_time / 2 < model.n_rows / 1000 <= 1.05 * max_time
        assert result.n_rows[0] > result.n_rows[3]


def test_a_rare_value_that_time_did_not_reach_gives_no_bounds():
    flags = np.column_stack([X[:, 0], np.arange(len(X)) == 7])
    result = permutation_importance(Counting([1, 40]), flags, y, max_time=1e-9, **MSE)
    assert np.isfinite(result.confidence_interval()).all(axis=1).tolist() == [True, False]


def test_the_bar_counts_the_open_groups(capsys):
    permutation_importance(Counting(), X, y, tol=0.1, verbose=1, **MSE)
    shown = capsys.readouterr().err
    assert "6/6" in shown
    assert "open=2" in shown or "open=3" in shown


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *[({"tol": tol}, "tol must be a number above 0") for tol in (0, -1, np.nan, "1", True)],
        *[({"max_time": t}, "max_time must be a number above 0") for t in (0, np.inf, "1s")],
        ({"tol": 0.1, "n_repeats": "exact"}, 'with n_repeats="exact"'),
        ({"max_time": 1, "per_row": True}, "with per_row"),
        ({"tol": 0.1, "intervals": False}, "with intervals=False"),
        ({"tol": 0.1, "sampler": samplers.Blocks(5)}, "with the sampler Blocks"),
        ({"tol": 0.1, "scoring": "neg_median_absolute_error"}, "save time with max_samples"),
    ],
)
def test_bad_values_are_refused_before_any_work(options, message):
    model = Counting()
    with pytest.raises(ValueError, match=message):
        permutation_importance(model, X, y, **MSE | options)
    assert model.n_rows == 0


def test_a_model_that_mixes_rows_is_refused():
    with pytest.raises(ValueError, match="depends on the other rows"):
        permutation_importance(lambda X: np.roll(X[:, 0], 1), X, y, tol=0.1, **MSE)


def test_segments_and_selectors_take_tol():
    by_sign = permimp.segment_importance(Counting(), X, y, X[:, 5] > 0, tol=0.1, **MSE)
    assert [result.n_rows[-1] for result in by_sign.values()] == [256, 256]

    result = permimp.PermutationImportance(Ridge(), tol=0.1, random_state=0).fit(X, y).result_
    assert (half_widths(result) <= 0.1 * result.importances_mean.max()).all()
    assert result.n_rows[-1] == 5 * 256
    for make in (permimp.AllRelevantSelector, permimp.RecursiveSelector):
        selector = make(Ridge(), cv=2, tol=0.02, max_samples=1000, random_state=0).fit(X, y)
        assert selector.support_[:3].all()
