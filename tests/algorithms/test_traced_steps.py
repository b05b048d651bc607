"""Steps that permimp does not know are traced by experiment, and keep the numbers of "brute"."""

import tracemalloc

import numpy as np
import pytest
from helpers import assert_like_brute, assert_same, draw_options, make_data, named
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats
from sklearn import config_context, inspection
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor, VotingRegressor
from sklearn.feature_extraction import FeatureHasher
from sklearn.feature_selection import RFE
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import FunctionTransformer, Normalizer, OneHotEncoder, StandardScaler
from sklearn.svm import SVR

import permimp
from permimp import permutation_importance
from permimp._data import as_table
from permimp._models.pipelines.cut import CONSTANT, MIXED
from permimp._models.pipelines.experiments import trace_by_experiment
from permimp._utils.errors import Declined

FOREST = RandomForestRegressor(4, min_samples_leaf=2, random_state=0)
step = FunctionTransformer


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr("permimp._algorithms.pipeline._WORTH_TRACING", 0)


def clip(X):
    return np.clip(X, -1, 1)[:, ::-1]


def product(X):
    return np.column_stack([X, X[:, 0] * X[:, 1]])


def product_in_place(X):
    X[:, 0] *= 2 + X[:, 1]
    return X


def positive_parts(X):
    return sparse.csr_matrix(product(X).clip(0))


def fit(X, y, *steps):
    return clone(make_pipeline(*steps)).fit(X.copy() if hasattr(X, "copy") else X, y)


def cut(function, X):
    return trace_by_experiment([step(function)], None, as_table(X))


FIRST_STEPS = {
    "apart": [step(clip)],
    "product": [step(product)],
    "writes to its input": [step(product_in_place)],
    "sparse": [step(positive_parts)],
    "between known steps": [StandardScaler(), step(product), StandardScaler()],
    "components": [make_column_transformer((PCA(2), [0, 1, 4]), (step(clip), [2, 3]))],
    "union": [make_union(step(clip), make_pipeline(StandardScaler(), step(product)))],
}
LAST_STEPS = {
    "trees": FOREST,
    "linear": Ridge(solver="lsqr"),
    "kernel": SVR(),
    "composite(trees, linear)": VotingRegressor([("a", FOREST), ("b", Ridge(solver="lsqr"))]),
    "composite(linear)": RFE(Ridge(solver="lsqr"), n_features_to_select=4),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize("first", FIRST_STEPS)
@settings(max_examples=4)
@given(data=st.data(), last=st.sampled_from(list(LAST_STEPS)), seed=st.integers(0, 99))
def test_contract(first, data, last, seed):
    X, y = make_data(n=130, seed=seed)
    X[:, 3] = X[:, 1] > 0.3
    if first == "sparse" and last == "kernel":
        last = "linear"
    model = fit(X[:100], y[:100], *FIRST_STEPS[first], LAST_STEPS[last])
    before = X.copy()
    with config_context(working_memory=data.draw(st.sampled_from([1024, 0.5]))):
        options = draw_options(data, 30) | {"expect": f"pipeline+{last}", "tolerance": 1e-8}
        assert_like_brute(model, X[100:], y[100:], "auto", **options)
    assert_array_equal(X, before)


def test_sources_constants_and_feeders():
    X = make_data(p=9)[0]
    found = cut(lambda X: np.c_[X[:, 7] ** 2, 0 * X[:, 0], X[:, 2] / X[:, 5], X[:, 1] > 2], X)
    assert found.sources.tolist() == [7, CONSTANT, MIXED, 1]
    assert found.feeders.tolist() == [2, 5]


@pytest.mark.parametrize("n_conditions", [1, 2, 3])
@pytest.mark.parametrize("seed", range(3))
def test_a_rule_that_needs_rare_values_of_several_columns(n_conditions, seed):
    rng = np.random.RandomState(seed)
    X = rng.randn(300, 12)
    X[::9, ::2] = np.nan
    target, added, *conditions = rng.permutation(12)[: 2 + n_conditions]
    signs = rng.choice([-1, 1], n_conditions)
    extremes = np.nanmax(X[:, conditions] * signs, axis=0)

    def rule(X):
        applies = (X[:, conditions] * signs >= extremes).all(axis=1)
        X[applies, target] += X[applies, added]
        return X

    found = cut(rule, X)
    assert np.flatnonzero(found.sources == MIXED).tolist() == [target]
    assert set(found.feeders) == {target, added, *conditions}


def test_a_rule_on_one_ordinary_value_beside_a_ratio():
    X = make_data(n=2000, p=8)[0]
    marked = np.sort(X[:, 4])[1000]

    def rule(X):
        return np.c_[X, X[:, 0] / X[:, 1] + X[:, 6] * (X[:, 4] == marked)]

    assert cut(rule, X).feeders.tolist() == [0, 1, 4, 6]


def test_a_rule_that_only_one_shuffled_row_has_shown_is_not_forgotten():
    X = make_data(n=2000, p=8)[0]
    seen = []
    cut(lambda X: seen.append(X.copy()) or X, X)
    shuffled = max(seen, key=len)
    is_real = np.isin(shuffled[:, 2] + shuffled[:, 3], X[:, 2] + X[:, 3])
    pair = shuffled[~is_real][0, 2:4]
    found = cut(lambda X: X + np.eye(8)[2] * (X[:, 2:4] == pair).all(axis=1)[:, None], X)
    assert found.feeders.tolist() == [2, 3]


@pytest.mark.parametrize("n_repeats", [5, "exact"])
def test_a_rule_that_applies_to_no_real_row(n_repeats):
    X, y = make_data(n=60)
    X[:, 3] = X[:, 4] = X[:, 2] > 1

    def rule(X):
        return X + 9 * np.eye(5)[0] * (X[:, 3] != X[:, 4])[:, None]

    model = fit(X, y, step(rule), Ridge())
    options = {"expect": "pipeline+linear", "n_repeats": n_repeats}
    assert assert_like_brute(model, X, y, "pipeline", **options).importances_mean[4] > 1


def test_small_differences_count_beside_huge_values():
    X = make_data()[0]
    X[5, 0] = 1e20
    found = cut(lambda X: np.c_[X[:, 0] + X[:, 1] / 1e4, 1.7e9 + X[:, 2] / 1e3, X[:, 3:]], X)
    assert found.sources.tolist() == [MIXED, 2, 3, 4]


def fill_with_the_batch_mean(X):
    return np.where(np.isnan(X), np.nanmean(X, axis=0), X)


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize(
    "mix",
    [
        lambda X: np.c_[X, np.roll(X[:, 0], 1)],
        lambda X: np.c_[X, stats.rankdata(X[:, 0]) / len(X)],
        lambda X: np.c_[X, X[:, 0] / X[:, 0].max()],
        lambda X: np.c_[X, X[:, 0] + np.random.RandomState(0).randn(len(X))],
        lambda X: np.c_[X[:, 1:], np.minimum(X[:, 0], np.percentile(X[:, 0], 99))],
    ],
    ids=["lag", "rank", "batch maximum", "seeded noise", "batch percentile"],
)
def test_steps_that_mix_rows_go_to_brute(mix):
    X, y = make_data(n=300)
    assert_like_brute(fit(X, y, step(mix), Ridge()), X, y, "auto", expect="brute")


def test_a_step_that_mixes_rows_only_at_one_gap():
    X, y = make_data(n=300)
    X[17, 0] = np.nan
    with pytest.raises(ValueError, match="mix rows"):
        permutation_importance(
            fit(X, y, step(fill_with_the_batch_mean), Ridge()), X, y, algorithm="pipeline"
        )


def interpolate(X):
    rows = np.arange(len(X))
    return np.column_stack([np.interp(rows, rows[c == c], c[c == c]) for c in X.T])


def fill_zeros_with_the_batch_mean(X):
    return np.where(X == 0, X.mean(axis=0), X)


@pytest.mark.parametrize("place", ["step", "one column", "model"])
@pytest.mark.parametrize(
    ("fill", "missing"),
    [
        (fill_with_the_batch_mean, np.nan),
        (interpolate, np.nan),
        (fill_zeros_with_the_batch_mean, 0),
    ],
)
def test_a_few_missing_values_that_are_filled_from_the_batch(fill, missing, place):
    X, y = make_data(n=2000)
    X[:, 1] = X[:, 1] > 0  # "batched" would predict only the rows that change
    X[:, 1] += 1
    X[np.random.RandomState(1).choice(2000, 10 if missing else 25), 0] = missing
    first = step(fill)
    if place == "one column":
        first = make_column_transformer((first, [0]), remainder="passthrough")
    model = fit(X, y, first, Ridge())
    options = {"scoring": "r2", "n_repeats": 6, "random_state": 0}
    given = (lambda X: model.predict(X)) if place == "model" else model
    result = permutation_importance(given, X, y, **options)
    assert result.algorithm == "brute"
    assert_same(result, inspection.permutation_importance(model, X, y, **options))


def hashed(X):
    tokens = ([f"{j}={value}" for j, value in enumerate(row)] for row in X.tolist())
    return FeatureHasher(input_type="string").transform(tokens)


def test_tracing_a_million_outputs_takes_little_memory():
    X, y = make_data(n=100, p=3)
    X = X.round()
    model = fit(X, y, step(hashed), Ridge(solver="lsqr", max_iter=2))
    tracemalloc.start()
    result = permutation_importance(model, X, y, algorithm="pipeline", n_repeats=2, random_state=0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.algorithm == "pipeline+linear"
    assert peak < 100 * 2**20
    assert_same(result, inspection.permutation_importance(model, X, y, n_repeats=2, random_state=0))


def test_a_dense_output_that_is_too_wide_is_not_traced():
    with pytest.raises(Declined, match="too many columns"):
        cut(lambda X: X[:, :1] > np.arange(20_000), make_data(n=10)[0])


def test_a_sparse_output_that_only_shuffled_rows_fill_is_mixed():
    X = make_data(n=60)[0]
    X[:, 3] = X[:, 4] = X[:, 2] > 1
    found = cut(lambda X: sparse.csr_array(np.c_[X, X[:, 3] - X[:, 4], X[:, 4] - X[:, 3]]), X)
    assert found.sources.tolist() == [0, 1, 2, 3, 4, MIXED, MIXED]
    assert found.feeders.tolist() == [3, 4]


@pytest.mark.parametrize(("last", "expected"), [(Ridge(), "batched"), (FOREST, "pipeline+trees")])
def test_tracing_stops_when_every_column_feeds_a_mixed_output(last, expected):
    X, y = make_data(n=1200, p=12)
    sizes = []
    model = fit(X, y, step(lambda X: sizes.append(len(X)) or np.c_[X, X.sum(axis=1)]), last)
    sizes.clear()
    result = permutation_importance(model, X, y, n_repeats=8, random_state=0)
    assert result.algorithm == expected
    assert sum(sizes) < 1200 * (12 * 8 + 6)
    assert_same(result, inspection.permutation_importance(model, X, y, n_repeats=8, random_state=0))


@pytest.mark.usefixtures("any_size")
def test_noise_goes_to_brute():
    X, y = make_data()
    rng = np.random.RandomState(0)
    model = fit(X, y, step(lambda X: np.c_[X, rng.randn(len(X))]), Ridge())
    with pytest.warns(UserWarning, match="noise"):
        assert permutation_importance(model, X, y).algorithm == "brute"


@pytest.mark.usefixtures("any_size")
def test_a_step_that_refuses_odd_combinations():
    X, y = make_data()
    X[:, 1] = X[:, 0] + 1

    def duration(X):
        if (X[:, 1] < X[:, 0]).any():
            raise ArithmeticError("the end is before the start")
        return X

    model = fit(X, y, step(duration), Ridge())
    groups = [[0, 1], 2, 3]
    result = assert_like_brute(model, X, y, "auto", expect="batched", feature_groups=groups)
    assert "an experiment met ArithmeticError" in " ".join(result.notes)
    with pytest.raises(ArithmeticError, match="before the start"):
        permutation_importance(model, X, y)


@pytest.mark.filterwarnings("ignore:.*encountered in")
def test_an_infinite_ratio_is_for_the_model_to_judge():
    X, y = make_data(n=40)
    X[:, 0] = np.arange(40)
    X[:, 1] = X[:, 0] + 1
    ratio = step(lambda X: np.c_[X, X[:, 2] / (X[:, 0] - X[:, 1])])
    with pytest.raises(ValueError, match="infinity"):
        permutation_importance(fit(X, y, ratio, Ridge()), X, y, n_repeats=9, algorithm="pipeline")
    model = fit(X, y, ratio, HistGradientBoostingRegressor(max_iter=5, min_samples_leaf=3))
    assert_like_brute(model, X, y, "pipeline", expect="pipeline+trees", n_repeats=9)


def test_a_last_model_without_extra_donors_is_called(monkeypatch):
    monkeypatch.setattr(
        "permimp._algorithms.trees.Trees.with_extra_donors",
        permimp._algorithms.Algorithm.with_extra_donors,
    )
    X, y = make_data()
    assert_like_brute(fit(X, y, step(product), FOREST), X, y, "trees", expect="pipeline+trees")


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([PCA(3), Ridge()], "linear"),
        ([step(clip), PCA(3), Ridge()], "pipeline+linear"),
        ([step(product), PCA(3), Ridge()], "pipeline+linear"),
        ([step(product), PCA(3), FOREST], "pipeline+batched"),
        ([step(product), KernelRidge()], "pipeline+"),
        ([Normalizer(), Ridge()], "batched"),
    ],
)
def test_which_algorithm_serves(steps, expected):
    X, y = make_data()
    model = fit(X, y, *steps)
    result = permutation_importance(model, X, y, random_state=0)
    assert result.algorithm.startswith(expected)
    assert_same(result, inspection.permutation_importance(model, X, y, random_state=0))


def test_a_small_job_is_not_traced_and_a_large_one_transforms_few_rows():
    X, y = make_data(n=400, p=20)
    sizes = []
    model = fit(X, y, step(lambda X: sizes.append(len(X)) or clip(X)), Ridge())
    small = permutation_importance(model, X, y, n_repeats=1)
    assert small.algorithm == "batched"
    assert not small.notes
    sizes.clear()
    assert permutation_importance(model, X, y, n_repeats=20).algorithm == "pipeline+linear"
    assert sum(sizes) < 400 * 20 * 20 / 10


def test_frames_with_strings_and_gaps(frame):
    nw = pytest.importorskip("narwhals.stable.v2")
    X, y = make_data(n=200)
    X[::40, 2] = np.nan
    data = frame(named(X) | {"kind": np.where(X[:, 0] > 0, "up", "down")})

    def add_columns(X):
        is_up = (nw.col("kind") == "up").cast(nw.Float64)
        added = {"both": nw.col("c1") * is_up, "c2": nw.col("c2").fill_null(0).fill_nan(0)}
        return nw.from_native(X).with_columns(**added).to_native()

    encode = make_column_transformer(
        (OneHotEncoder(), ["kind"]), (StandardScaler(), ["c0", "c1", "c2", "both"])
    )
    model = fit(data, y, step(add_columns), encode, Ridge())
    assert_like_brute(model, data, y, "pipeline", expect="pipeline+linear")


def test_mixed_categories_and_a_join_on_the_index():
    pd = pytest.importorskip("pandas")
    lightgbm = pytest.importorskip("lightgbm")
    X, y = make_data("binary", n=300)
    data = pd.DataFrame(named(X), index=np.arange(300)[::-1] * 2)
    data["kind"] = np.where(X[:, 0] > 0, "up", "down")

    def cross(X):
        crossed = (X["kind"] + (X["c1"] > 0).astype(str)).astype("category").rename("crossed")
        return X.astype({"kind": "category"}).join(crossed)

    booster = lightgbm.LGBMClassifier(n_estimators=8, min_data_per_group=5, n_jobs=1, verbose=-1)
    for last, name in ((booster, "trees"), (CalibratedClassifierCV(booster, cv=2), "composite")):
        model = fit(data, y, step(cross), last)
        options = {"scoring": "neg_log_loss", "n_repeats": 2, "random_state": 0}
        result = permutation_importance(model, data, y, algorithm="pipeline", **options)
        assert result.algorithm.startswith(f"pipeline+{name}")
        assert_same(result, inspection.permutation_importance(model, data, y, **options))


@pytest.mark.usefixtures("any_size")
def test_a_step_that_reads_the_index_keeps_its_numbers():
    pd = pytest.importorskip("pandas")
    X, y = make_data()
    data = pd.DataFrame(named(X))
    model = fit(data, y, step(lambda X: X.assign(c0=X["c0"] * (X.index % 3))), Ridge())
    assert_like_brute(model, data, y, "auto", expect="batched", feature_groups=[["c0", "c1"], "c0"])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("skrub", "TableVectorizer"),
        ("category_encoders", "TargetEncoder"),
        ("feature_engine.encoding", "OrdinalEncoder"),
    ],
)
def test_steps_of_other_libraries(module, name):
    encoder = getattr(pytest.importorskip(module), name)()
    X, y = make_data("binary", n=150)
    kinds = np.array([*"abcdefgh"])[(X[:, 0] * 1.5 + 4).astype(int)]
    data = pytest.importorskip("pandas").DataFrame(named(X[:, 1:3]) | {"kind": kinds})
    model = fit(data, y, encoder, LogisticRegression())
    assert_like_brute(model, data, y, "pipeline", expect="pipeline+linear", n_repeats=2)


def test_sparse_input():
    X, y = make_data(p=12)
    X = sparse.csr_matrix(X.clip(0))
    crossed = step(lambda X: sparse.hstack([X.sqrt(), X[:, [0]].multiply(X[:, [1]])], "csr"))
    assert_like_brute(fit(X, y, crossed, Ridge()), X, y, "pipeline", expect="pipeline+linear")


def test_a_wide_table():
    X, y = make_data(n=40, p=600)
    model = fit(X, y, step(product), Ridge())
    options = {"expect": "pipeline+linear", "feature_groups": [0, 1, 2, 599]}
    assert_like_brute(model, X, y, "pipeline", **options)


@pytest.mark.usefixtures("any_size")
def test_extra_donors_through_two_traced_pipelines():
    X, y = make_data()

    def flag_new_values(inputs):
        return np.c_[inputs, np.abs(inputs[:, 5]) > np.abs(X[:, 0] * X[:, 1]).max()]

    for inner in (product, flag_new_values):
        voter = VotingRegressor([("a", make_pipeline(step(inner), SVR()))])
        model = fit(X, y, step(product), voter)
        expected = "pipeline+composite(pipeline+kernel)"
        assert_like_brute(model, X, y, "auto", expect=expected, n_repeats=9)


def test_workers_change_no_bit():
    X, y = make_data(n=1100)
    model = fit(X, y, *FIRST_STEPS["components"], FOREST)
    one, two = (
        permutation_importance(model, X, y, algorithm="trees", n_jobs=n, random_state=0)
        for n in (1, 2)
    )
    assert_array_equal(one.importances, two.importances)


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize("function", [clip, product])
def test_the_other_methods(function):
    X, y = make_data(n=50)
    model = fit(X, y, step(function), FOREST)

    def hidden(X):
        return model.predict(X)

    for groups in (None, [[0, 1], 2, 3, 4]):
        ours, plain = (
            permimp.shapley_values(m, X[:4], X[4:20], feature_groups=groups, random_state=0)
            for m in (model, hidden)
        )
        assert ours.algorithm == "pipeline+trees"
        assert_allclose(ours.values, plain.values, atol=1e-9)
    curves = permimp.partial_dependence_importance(model, X)
    assert curves.algorithm == "pipeline+trees"
    assert_same(curves, permimp.partial_dependence_importance(hidden, X))


def test_out_of_bag_and_selectors_are_as_without_tracing(monkeypatch):
    X, y = make_data(n=90)
    model = fit(X, y, step(product), FOREST)
    found = []
    for threshold in (0, np.inf):
        monkeypatch.setattr("permimp._algorithms.pipeline._WORTH_TRACING", threshold)
        selector = permimp.PermutationImportance(model, cv=2, random_state=0).fit(X, y)
        out_of_bag = permimp.oob_importance(model, X, y, random_state=0)
        found.append((selector.feature_importances_, out_of_bag))
    assert_allclose(found[0][0], found[1][0], atol=1e-9)
    assert_same(found[0][1], found[1][1])
