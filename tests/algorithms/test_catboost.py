"""CatBoost's categories, against the model's own predictions, and what its reader declines."""

import json
import pickle
from itertools import permutations

import numpy as np
import pytest
from helpers import assert_like_brute, assert_same, one_of
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import config_context, inspection
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from permimp import (
    partial_dependence_importance,
    permutation_importance,
    samplers,
    shapley_values,
)
from permimp._algorithms import OutputRequest, choose
from permimp._algorithms.base import assemble
from permimp._algorithms.trees.catboost import reader, statistics
from permimp._algorithms.trees.catboost.statistics import level_hash
from permimp._data import Move, as_table
from permimp._models.model import Model

pd = pytest.importorskip("pandas")
catboost = pytest.importorskip("catboost")

QUIET = {"verbose": 0, "allow_writing_files": False, "thread_count": 1}
CATEGORIES = ["town", "floor", "side"]
# Without the last two, CatBoost makes few or no combinations for so small a model.
COMBINING = {"iterations": 30, "learning_rate": 0.5, "max_ctr_complexity": 3, "model_size_reg": 0}
GROUPS = [[0], [1], [2], [3], [4], [0, 1], [1, 2], [4, 3, 1], [0, 1, 2, 3, 4]]


def houses(n, seed, n_towns=8):
    """The effect of the town depends on each other column, so that all get into combinations."""
    rng = np.random.RandomState(seed)
    town = rng.randint(n_towns, size=n)
    floor = rng.randint(-1, 4, size=n)
    side = rng.randint(2, size=n)
    size, age = rng.randn(2, n)
    effects = np.random.RandomState(0).randn(3, 20, 5)
    y = effects[0, town, floor] + effects[1, town, side] + effects[2, town, 1 * (size > 0)]
    y += age + 2 * side + 2 * (size > 0)
    size[::23] = np.nan
    X = pd.DataFrame(
        {
            "size": size,
            "town": [f"town {k}" for k in town],
            "floor": floor,
            "age": age,
            "side": np.where(side, "süd", "nord"),
        }
    )
    return X, y


def fit(kind="Regressor", n_classes=None, **options):
    X, y = houses(500, seed=0)
    if n_classes:
        y = y.argsort().argsort() * n_classes // len(y)
    model = getattr(catboost, f"CatBoost{kind}")(**(COMBINING | QUIET | options))
    queries = {"group_id": np.arange(len(X)) // 10} if kind == "Ranker" else {}
    return model.fit(X, y, cat_features=CATEGORIES, **queries)


@pytest.fixture(scope="module")
def model():
    return fit()


@pytest.fixture(scope="module")
def data():
    """Other rows, of which a few have a level that the model has not seen."""
    X, y = houses(60, seed=1, n_towns=9)
    X.loc[7, "floor"] = 2**40
    X.loc[8, "side"] = ""
    X.loc[9:10, "size"] = [np.inf, -np.inf]
    return X, y


def combinations_of(model, X):
    return statistics.Features(reader.SavedModel(model), as_table(X)).combinations


def assert_reads(model, X, method="predict", extra=None, groups=GROUPS):
    """Compare each shuffled output with the model's. Each group has donors of its own."""
    table = as_table(X)
    trees = choose(OutputRequest(Model(model), table, [method]), "trees")
    own = trees.unshuffled
    assert_allclose(own[method], getattr(model, method)(X), atol=1e-12)
    rows = np.arange(table.n_rows)[::-1]
    if extra is not None:
        trees = trees.with_extra_donors(np.arange(trees.request.table.n_rows), as_table(extra))
        table = table.append(as_table(extra))
    groups = [np.array(group) for group in groups]
    donors = np.random.RandomState(0).randint(table.n_rows, size=(len(groups), 5, len(rows)))
    blocks = trees.blocks(groups, rows, donors)
    ours = assemble(blocks, donors.shape, trees.baseline(rows))[method]
    moves = [Move(group, rows, drawn) for k, group in enumerate(groups) for drawn in donors[k]]
    theirs = getattr(model, method)(table.mix(moves)).reshape(ours.shape)
    assert_allclose(ours, theirs, atol=1e-12)
    assert np.abs(theirs - own[method][rows]).max() > 0.01


def test_levels_of_every_length_get_catboosts_hash(tmp_path):
    rng = np.random.RandomState(0)
    levels = ["".join(rng.choice([*"abcXYZ 019"], size)) for size in range(200)]
    levels += ["é" * size for size in range(1, 70)] + ["東京", "🙂", "a\0b", "-3", "1", "0"]
    pool = catboost.Pool([[level] for level in levels], np.arange(len(levels)), cat_features=[0])
    path = tmp_path / "model.json"
    catboost.CatBoostRegressor(1, **QUIET).fit(pool).save_model(path, "json", pool=pool)
    listed = json.loads(path.read_text("utf-8"))["features_info"]["cat_features_hash"]
    expected = {item["value"]: item["hash"] for item in listed}
    assert {level: level_hash(level) % 2**32 for level in levels} == expected
    assert level_hash(True) == level_hash(np.int8(1)) == level_hash(b"1") == level_hash("1")


def test_combinations_of_levels_numbers_and_one_hot_splits(model, data):
    rules = {tuple(part.rule for part in found.parts) for found in combinations_of(model, data[0])}
    level = statistics.LEVEL
    above = statistics.ABOVE
    equal = statistics.EQUAL
    assert rules >= {(level,), (level, level), (level, above), (level, equal)}
    assert_reads(model, data[0])


@pytest.mark.parametrize(
    "statistic",
    [
        "Borders:TargetBorderCount=3:Prior=0.3",
        "Buckets:TargetBorderCount=3:Prior=-1",
        "BinarizedTargetMeanValue:TargetBorderCount=4:Prior=2",
        "Counter:Prior=5",
    ],
)
def test_each_type_of_statistic(statistic, data):
    assert_reads(fit(simple_ctr=[statistic], combinations_ctr=[statistic], iterations=12), data[0])


@pytest.mark.parametrize(
    ("cpu_type", "gpu_type"),
    [("Counter", "FeatureFreq"), ("BinarizedTargetMeanValue", "FloatTargetMeanValue")],
)
def test_statistics_that_only_a_gpu_trains(cpu_type, gpu_type, data):
    """Their tables have the layout of another type, so a model of that type is relabelled."""
    model = fit(simple_ctr=[cpu_type], combinations_ctr=[cpu_type], iterations=8)
    number = {"FloatTargetMeanValue": 3, "FeatureFreq": 5}[gpu_type]
    assert_reads(catboost.CatBoostRegressor().load_model(blob=retyped(model, number)), data[0])


def retyped(model, number):
    """Return the saved model with another type for all its statistics."""
    saved = reader.SavedModel(model)
    listed = saved.trees.tables("statistics", statistics._STATISTIC)
    formulas = [statistic.table("formula", statistics._FORMULA) for statistic in listed]
    data = bytearray(saved.data)
    for table in [*formulas, *statistics._tables_of_counts(saved)]:
        data[table.table("source", statistics._SOURCE)._positions["type"]] = number
    return bytes(data)


@pytest.mark.parametrize(
    "options",
    [
        {"grow_policy": "Depthwise"},
        {"grow_policy": "Lossguide", "nan_mode": "Max"},
        {"simple_ctr": ["Borders", "Borders:TargetBorderCount=2"]},
        {"one_hot_max_size": 20},
        {"ignored_features": ["size", "age"]},
        {"ignored_features": ["size", "floor"]},
        {"ignored_features": CATEGORIES},
        {"ctr_leaf_count_limit": 5},
        {"loss_function": "RMSEWithUncertainty"},
        {"kind": "Ranker", "loss_function": "QueryRMSE"},
    ],
    ids=str,
)
def test_options(options, data):
    assert_reads(fit(iterations=12, **options), data[0])


@pytest.mark.parametrize("n_classes", [2, 3])
def test_classifiers(n_classes, data):
    model = fit("Classifier", n_classes, iterations=15)
    X, y = data
    assert_reads(model, X, "predict_proba")
    y = y.argsort().argsort() * n_classes // len(y)
    assert_like_brute(model, X, y, "auto", expect="trees", scoring=["accuracy", "neg_log_loss"])


def test_containers_and_dtypes(model, data, frame):
    X = data[0].fillna(0)  # CatBoost refuses pandas' own missing value
    assert_reads(model, frame({name: X[name].to_numpy() for name in X}))


@pytest.mark.parametrize(
    "convert",
    [
        lambda X: X.to_numpy(),
        lambda X: X.replace([np.inf, -np.inf], 0).to_numpy().astype(str),
        lambda X: X.astype(dict.fromkeys(CATEGORIES, "category")),
        lambda X: X.astype({"floor": str}),
        lambda X: X.assign(floor=X.floor > 1),
        lambda X: X.assign(floor=[str(k) if k % 2 else k for k in X.floor]),
        lambda X: X[["age", "side", "floor", "size", "town"]],
    ],
    ids=["objects", "strings", "categories", "digits", "booleans", "mixed", "reordered"],
)
def test_other_forms_of_the_same_table(model, data, convert):
    assert_reads(model, convert(data[0]))


def test_missing_values_that_count_as_high_in_a_combination(data):
    model = fit(nan_mode="Max")
    parts = [part for found in combinations_of(model, data[0]) for part in found.parts]
    assert (0, statistics.ABOVE) in {(part.input, part.rule) for part in parts}
    assert_reads(model, data[0])


def test_a_level_that_catboost_refuses_gives_its_error(model, data):
    X = data[0].astype({"town": object})
    X.loc[31, "town"] = np.nan
    with pytest.raises(catboost.CatBoostError, match="must be integer or string"):
        permutation_importance(model, X, data[1])


@pytest.mark.parametrize(("start", "end"), [(0, 2), (0, 9), (11, 14), (29, 30)])
def test_a_shrunk_model(model, data, start, end):
    shrunk = model.copy()
    shrunk.shrink(end, start)
    assert_reads(shrunk, data[0])


def test_extra_donors(model, data):
    assert_reads(model, data[0], extra=houses(40, seed=2, n_towns=12)[0])


def test_little_memory_cuts_the_rows_and_at_last_declines(model, data):
    with config_context(working_memory=0.25):
        assert_reads(model, data[0])
    with config_context(working_memory=0.01):
        result = assert_like_brute(model, *data, "auto", expect="batched", n_repeats=1)
    assert "too much memory" in result.notes[0]


@settings(max_examples=8)
@given(
    n_repeats=one_of(1, 18, "exact"),
    groups=one_of(None, [[0, 1], 2, [3, 4]], [[0, 2], [2, 1], 1, 3]),
    sampler=one_of(None, samplers.Within("side"), samplers.Blocks(7), samplers.Conditional()),
    seed=st.integers(0, 9),
)
def test_like_brute(model, n_repeats, groups, sampler, seed):
    X, y = houses(24, seed, n_towns=9)
    options = {"n_repeats": n_repeats, "feature_groups": groups, "sampler": sampler}
    assert_like_brute(model, X, y, "auto", expect="trees", **options)


def test_like_scikit_learn_with_any_workers_and_behind_a_pipeline(model, data):
    expected = inspection.permutation_importance(model, *data, n_repeats=2, random_state=0)
    alone = permutation_importance(model, *data, n_repeats=2, random_state=0)
    assert alone.algorithm == "trees"
    assert_same(alone, expected)
    shared = permutation_importance(model, *data, n_repeats=2, random_state=0, n_jobs=2)
    assert_array_equal(shared.importances, alone.importances)
    piped = make_pipeline(FunctionTransformer(), pickle.loads(pickle.dumps(model)))
    assert_same(permutation_importance(piped, *data, n_repeats=2, random_state=0), expected)


def test_partial_dependence(model):
    X, _ = houses(30, seed=3)
    groups = [0, 1, 2, 4, [1, 2]]
    fast = partial_dependence_importance(model, X, feature_groups=groups)
    slow = partial_dependence_importance(model, X, feature_groups=groups, algorithm="batched")
    assert fast.algorithm == "trees"
    assert_same(fast, slow)


def test_shapley_values_are_sampled_if_groups_share_a_combination(model):
    X, _ = houses(12, seed=3)
    fast = shapley_values(model, X[:4], X[4:], random_state=0)
    slow = shapley_values(model, X[:4], X[4:], random_state=0, algorithm="batched")
    assert fast.algorithm == "trees"
    assert_allclose(fast.values, slow.values, atol=1e-12)
    assert np.abs(fast.values).max() > 0.1


@pytest.mark.parametrize("policy", ["SymmetricTree", "Depthwise"])
def test_shapley_values_are_exact_without_combinations(policy):
    model = fit(max_ctr_complexity=1, iterations=12, grow_policy=policy)
    X, _ = houses(40, seed=3)
    groups = [[0, 2], [1], [3], [4]]
    background = np.arange(1, len(X))
    expected = np.zeros(len(groups))
    orders = [*permutations(range(len(groups)))]
    for order in orders:
        taken = [[j for k in order[:n] for j in groups[k]] for n in range(len(groups) + 1)]
        moves = [Move(np.array(columns, int), background, 0 * background) for columns in taken]
        means = model.predict(as_table(X).mix(moves)).reshape(len(moves), -1).mean(axis=1)
        expected[[*order]] += np.diff(means) / len(orders)
    with config_context(working_memory=0.1):
        found = shapley_values(model, X[:1], X[1:], feature_groups=groups, n_orders=1)
    assert_allclose(found.values[0], expected, atol=1e-12)


class Logged(catboost.CatBoostClassifier):
    def fit(self, X, y):
        self.n_rows_ = len(X)
        return super().fit(X, y)


class Clipped(catboost.CatBoostRegressor):
    def predict(self, X):
        return np.minimum(super().predict(X), 1)


@pytest.mark.parametrize("categories", [CATEGORIES, []])
def test_subclasses(categories):
    X, y = houses(100, seed=0)
    X = X[["size", "age", *categories]]
    options = {"iterations": 5, "cat_features": categories, **QUIET}
    logged = Logged(**options).fit(X, y > 1)
    assert_like_brute(logged, X, y > 1, "auto", expect="trees", scoring="neg_log_loss")
    assert_like_brute(Clipped(**options).fit(X, y), X, y, "auto", expect="batched", scoring="r2")


@pytest.mark.parametrize(
    ("module", "name", "older", "reason"),
    [
        (reader, "_TREES", reader._TREES[:-1], "field that it does not know"),
        (statistics, "_FORMULA", statistics._FORMULA[:-1], "field that it does not know"),
        (reader, "_VERSION", "an older one", "version"),
        (reader, "_TABLES_OF_COUNTS", "an older one", "part that it does not know"),
        (reader, "_NAN_IS_LOW", 9, "rule for missing values"),
        (statistics, "_BORDERS", 9, "type of category statistic"),
        (statistics.Features, "_read_statistics", lambda *_: None, "kind of split"),
    ],
)
def test_a_reader_declines_what_is_newer(model, data, monkeypatch, module, name, older, reason):
    """The reader is made to forget something, so that today's model looks new to it."""
    monkeypatch.setattr(module, name, older)
    with pytest.raises(ValueError, match=reason):
        permutation_importance(model, *data, algorithm="trees")


def test_embeddings_and_unknown_losses_are_declined():
    X, y = houses(60, seed=0)
    X = X[["size", "age"]]
    labels = np.column_stack([y > 0, y > 2]).astype(int)
    multilabel = catboost.CatBoostClassifier(2, loss_function="MultiLogloss", **QUIET)
    with pytest.raises(ValueError, match="the loss MultiLogloss"):
        permutation_importance(multilabel.fit(X, labels), X, labels, algorithm="trees")
    X = X.assign(place=[*np.column_stack([y, -y, X.age])])
    embedded = catboost.CatBoostClassifier(2, embedding_features=["place"], **QUIET)
    with pytest.raises(ValueError, match="text or embedding"):
        permutation_importance(embedded.fit(X, y > 1), X, y > 1, algorithm="trees")
