"""Dask DataFrames."""

import os

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeRegressor

import permimp
from permimp import permutation_importance

pd = pytest.importorskip("pandas")
dd = pytest.importorskip("dask.dataframe")
dask = pytest.importorskip("dask")

COLUMNS = ["a", "b", "noise", "shop"]


def make_table(n_rows, seed):
    """The rows are sorted by the most important column, so each partition hides most of it."""
    rng = np.random.RandomState(seed)
    table = pd.DataFrame(rng.randn(n_rows, 3), columns=COLUMNS[:3])
    table["shop"] = np.where(table["b"] + rng.randn(n_rows) > 0, "north", "south")
    table["y"] = 2 * table["a"] + table["b"] + (table["shop"] == "north") + rng.randn(n_rows)
    table["sold"] = table["y"] > 0
    table["weight"] = rng.randint(3, size=n_rows) * (table["a"] > -1)
    return table.sort_values("a", ignore_index=True)


def fitted(model, target):
    encoder = make_column_transformer((OneHotEncoder(), ["shop"]), remainder="passthrough")
    rows = make_table(500, seed=1)
    return make_pipeline(encoder, model).fit(rows[COLUMNS], rows[target])


TABLE = make_table(8000, seed=0)
PARTS = dd.from_pandas(TABLE, npartitions=4)
MODEL = fitted(Ridge(), "y")


@pytest.fixture(autouse=True)
def one_thread():
    with dask.config.set(scheduler="sync"):
        yield


def assert_within_errors(result, expected):
    assert expected.importances_mean[0] > 20 * expected.standard_error[0]
    assert (
        abs(result.importances_mean - expected.importances_mean) < 3 * result.standard_error
    ).all()


@pytest.mark.parametrize(
    ("target", "scoring", "weighted"),
    [
        ("y", ["r2", "neg_mean_absolute_error"], True),
        ("sold", ["neg_log_loss", "accuracy"], False),
    ],
)
def test_sums_of_partitions_give_the_importances_of_the_table(target, scoring, weighted):
    model = MODEL if target == "y" else fitted(LogisticRegression(), target)
    mixed = TABLE.sample(frac=1, random_state=0)
    found, expected = (
        permutation_importance(
            model,
            table[COLUMNS],
            table[target],
            scoring=scoring,
            sample_weight=table["weight"] if weighted else None,
            random_state=0,
        )
        for table in (PARTS, mixed)
    )
    for name in scoring:
        assert found[name].rows is None  # nothing was gathered
        assert found[name].algorithm == expected[name].algorithm == "pipeline+linear"
        assert found[name].baseline == pytest.approx(expected[name].baseline)
        assert_within_errors(found[name], expected[name])
        assert_allclose(found[name].standard_error[0], expected[name].standard_error[0], rtol=0.3)


@pytest.mark.parametrize(
    "options", [{"scoring": "neg_root_mean_squared_error"}, {"max_samples": 3000}, {"tol": 0.1}]
)
def test_other_calls_measure_a_random_sample(options):
    result = permutation_importance(MODEL, PARTS[COLUMNS], PARTS["y"], random_state=0, **options)
    assert np.ptp(result.rows) > 0.9 * len(TABLE)
    assert len(result.rows) == options.get("max_samples", len(result.rows))
    scoring = options.get("scoring")
    expected = permutation_importance(
        MODEL, TABLE[COLUMNS], TABLE["y"], scoring=scoring, random_state=0
    )
    assert_within_errors(result, expected)


def test_errors_allow_for_rows_that_are_like_their_neighbours():
    rng = np.random.RandomState(0)
    table = pd.DataFrame(np.repeat(rng.randn(200, 3), 40, axis=0), columns=["a", "b", "y"])
    table["y"] += table["a"]
    found, expected = (
        permutation_importance(
            lambda X: X["a"] + X["b"] / 9, rows[["a", "b"]], rows["y"], scoring="r2", random_state=0
        )
        for rows in (dd.from_pandas(table, npartitions=3), table)
    )
    assert expected.standard_error[0] > 0.05  # about five times that of independent rows
    assert_allclose(found.standard_error, expected.standard_error, rtol=0.4)


def test_training_rows_get_no_errors():
    columns = COLUMNS[:3]
    tree = DecisionTreeRegressor(max_depth=6, random_state=0).fit(TABLE[columns], TABLE["y"])
    result = permutation_importance(tree, PARTS[columns], PARTS["y"], n_repeats=1)
    assert result.standard_error is None
    assert "fitted on these rows" in result.notes[-1]


def test_partitions_of_one_class():
    table = TABLE.assign(sold=TABLE["sold"] + 1).sort_values("sold", ignore_index=True)
    model = LogisticRegression().fit(table[["a", "b"]], table["sold"])
    found, expected = (
        permutation_importance(model, rows[["a", "b"]], rows["sold"], scoring="neg_brier_score")
        for rows in (dd.from_pandas(table, npartitions=4), table)
    )
    assert found.baseline == pytest.approx(expected.baseline)


def test_a_prefit_selector_with_empty_partitions():
    some = PARTS[(PARTS["a"] < -1) | (PARTS["a"] > 0.5)]
    selector = permimp.PermutationImportance(MODEL, cv="prefit", max_features=2, random_state=0)
    kept = selector.fit_transform(some[COLUMNS], some["y"])
    assert isinstance(kept, dd.DataFrame)
    assert list(kept.columns) == list(selector.get_feature_names_out()) == ["a", "b"]


def test_what_needs_the_table_in_memory_says_so():
    X = PARTS[COLUMNS]
    y = PARTS["y"]
    for call in (
        lambda: permimp.PermutationImportance(Ridge()).fit(X, y),
        lambda: permimp.group_only_importance(MODEL, X, y),
        lambda: permimp.shapley_values(MODEL, X),
        lambda: permutation_importance(MODEL, X, y, n_repeats="exact"),
        lambda: permutation_importance(MODEL, X, y, groups=PARTS["shop"]),
    ):
        with pytest.raises((TypeError, ValueError), match=r"X\.compute\(\)"):
            call()
    with pytest.raises(ValueError, match="y must be a Dask Series with the same partitions"):
        permutation_importance(MODEL, X, TABLE["y"])
    with pytest.raises(ValueError, match="must be equal"):
        permutation_importance(MODEL, X, y[y > 0])


def test_parquet_files_on_a_cluster_that_loses_a_worker(tmp_path):
    distributed = pytest.importorskip("distributed")
    PARTS.to_parquet(tmp_path / "table")
    files = dd.read_parquet(tmp_path / "table")
    client_process = os.getpid()
    lost = tmp_path / "lost"

    def model(X):
        if os.getpid() != client_process and not lost.exists():
            lost.touch()
            os._exit(1)
        return 2 * X["a"].to_numpy() + X["b"].to_numpy() + X["noise"].to_numpy() / 9

    def measure(table):
        return permutation_importance(
            model, table[COLUMNS[:3]], table["y"], scoring="r2", random_state=0
        )

    quiet = {"dashboard_address": None, "worker_dashboard_address": None, "silence_logs": 50}
    with (
        distributed.LocalCluster(
            n_workers=1, threads_per_worker=1, host="127.0.0.1", **quiet
        ) as cluster,
        distributed.Client(cluster),
        dask.config.set(scheduler="distributed"),
    ):
        result = measure(files)
    assert lost.exists()
    assert_array_equal(result.importances, measure(files).importances)
    assert_within_errors(result, measure(TABLE.sample(frac=1, random_state=0)))
