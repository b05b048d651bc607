"""The rules of LightGBM, XGBoost and CatBoost that the contract suite does not draw."""

import numpy as np
import pytest
from helpers import assert_like_brute, assert_same, make_data, named
from hypothesis import given
from hypothesis import strategies as st
from sklearn import inspection
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from permimp import permutation_importance
from permimp._algorithms import OutputRequest, choose
from permimp._data import Move, as_table
from permimp._models.model import Model

pd = pytest.importorskip("pandas")
lightgbm = pytest.importorskip("lightgbm")
xgboost = pytest.importorskip("xgboost")
catboost = pytest.importorskip("catboost")

LIGHT = {"verbose": -1, "n_jobs": 1, "min_data_per_group": 3, "min_child_samples": 3}
CAT = {"verbose": 0, "allow_writing_files": False, "thread_count": 1}


def assert_reads(model, X, groups=None, tolerance=1e-5):
    """Compare every output with the model's. Return the largest change that each group makes."""
    table = as_table(X)
    request = OutputRequest(Model(model), table, ["predict"])
    trees = choose(request, "trees")
    rows = np.arange(table.n_rows)
    groups = [np.array(group) for group in groups or np.arange(table.n_columns)[:, None]]
    donors = np.array([np.random.RandomState(seed).permutation(rows) for seed in range(5)])
    own = trees.unshuffled["predict"]
    np.testing.assert_allclose(own, model.predict(X), rtol=tolerance, atol=tolerance)
    ours = np.empty((len(groups), len(donors), *own.shape))
    for block in trees.blocks(groups, rows, donors[None]):
        ours[block.groups, block.repeats, block.rows] = block.dense("predict", own)
    theirs = request.predict([Move(group, rows, drawn) for group in groups for drawn in donors])
    theirs = theirs["predict"].reshape(ours.shape)
    np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)
    return np.abs(ours - own).reshape(len(groups), -1).max(axis=1)


@pytest.fixture(scope="module")
def shops():
    rng = np.random.RandomState(0)
    shop = rng.randint(0, 40, 600)
    floor = rng.choice([3, 5, 9], 600)
    size = rng.randn(600)
    X = pd.DataFrame(
        {
            "shop size": size,
            "shop": pd.Categorical([f"s{k}" if k else None for k in shop]),
            "floor": pd.Categorical(floor),
        }
    )
    return X, size + rng.randn(40)[shop] + (floor == 5)


@pytest.mark.parametrize("n_repeats", [3, "exact"])
@pytest.mark.parametrize(
    "model",
    [
        lightgbm.LGBMRegressor(n_estimators=8, **LIGHT),
        xgboost.XGBRegressor(n_estimators=8, enable_categorical=True, n_jobs=1),
        HistGradientBoostingRegressor(max_iter=8, min_samples_leaf=3),
    ],
)
def test_categories_are_matched_by_level_not_by_code(shops, model, n_repeats):
    X, y = shops
    model.fit(X, y)
    X = X[:60].assign(shop=X.shop[:60].cat.reorder_categories(X.shop.cat.categories[::-1]))
    result = assert_like_brute(model, X, y[:60], "trees", tolerance=1e-5, n_repeats=n_repeats)
    assert (result.importances_mean > 0.01).all()


def crossed(X):
    pairs = X.a.astype(str) + " and " + X.b.astype(str)
    return X.assign(both=pairs.astype("category"))


def divided(X):
    return X.assign(both=1 / (X.a + 2 - X.b))


class ByCode(xgboost.XGBRegressor):
    """Fitted on codes, it knows no levels, as XGBoost before version 3.1."""

    def fit(self, X, y):
        self.set_params(feature_types=["q"] * (X.shape[1] - 1) + ["c"])
        return super().fit(X.assign(both=X.both.cat.codes).to_numpy(), y)


@pytest.mark.parametrize(
    ("step", "model"),
    [
        (crossed, xgboost.XGBRegressor(n_estimators=5, enable_categorical=True, n_jobs=1)),
        (crossed, ByCode(n_estimators=5, enable_categorical=True, n_jobs=1)),
        (crossed, lightgbm.LGBMRegressor(n_estimators=5, **LIGHT)),
        (crossed, catboost.CatBoostRegressor(5, cat_features=["both"], **CAT)),
        (crossed, HistGradientBoostingRegressor(max_iter=5)),
        (divided, xgboost.XGBRegressor(n_estimators=5, n_jobs=1)),
        (divided, RandomForestRegressor(3, random_state=0)),
    ],
)
def test_a_value_that_only_shuffles_make_gets_the_models_answer_or_error(step, model):
    """The step makes new levels, or an infinity. Its sources are not the top columns."""
    noise, signal = make_data(n=400)
    a, offset = np.random.RandomState(0).randint([3, 2], size=(400, 2)).T
    X = pd.DataFrame({"a": a, "b": a + offset, **named(noise)})
    y = a * offset + 2 * signal
    piped = make_pipeline(FunctionTransformer(step), model).fit(X, y)
    options = {"n_repeats": 2, "random_state": 0}
    try:
        expected = inspection.permutation_importance(piped, X, y, **options)
    except ValueError as error:
        with pytest.raises(type(error), match=r"(?i)categor|inf"):
            permutation_importance(piped, X, y, algorithm="pipeline", **options)
    else:
        result = permutation_importance(piped, X, y, algorithm="pipeline", **options)
        assert_same(result, expected, 1e-5)


def test_lightgbm_codes_that_are_negative_unseen_or_fractional():
    X, y = make_data(n=400)
    X[:, 0] = np.abs(3 * X[:, 0]).round()
    model = lightgbm.LGBMRegressor(n_estimators=5, **LIGHT)
    model.fit(X, y + 3 * (X[:, 0] % 2 == 0), categorical_feature=[0])
    X[:50, 0] = [-1, -0.5, 77, 2.6, np.nan] * 10
    assert_like_brute(model, X, y, "trees")


def test_early_stopping():
    X, y = make_data(n=200)
    stop = {"eval_set": [(X[100:], y[100:])]}
    light = lightgbm.train(
        LIGHT | {"learning_rate": 0.8, "early_stopping_round": 9},
        lightgbm.Dataset(X[:100], y[:100]),
        valid_sets=[lightgbm.Dataset(X[100:], y[100:])],
        keep_training_booster=True,
    )
    extreme = xgboost.XGBRegressor(learning_rate=0.8, early_stopping_rounds=9, n_jobs=1)
    extreme.fit(X[:100], y[:100], verbose=False, **stop)
    cat = catboost.CatBoostRegressor(learning_rate=0.8, early_stopping_rounds=9, **CAT)
    assert light.best_iteration < light.num_trees()
    assert extreme.best_iteration + 1 < extreme.get_booster().num_boosted_rounds()
    for model in (light, extreme, extreme.get_booster(), cat.fit(X[:100], y[:100], **stop)):
        assert_like_brute(model, X, y, "trees", scoring="r2", tolerance=1e-5)


@pytest.mark.parametrize("task", ["binary", "multiclass"])
@pytest.mark.parametrize(
    ("model", "native"),
    [
        (
            lightgbm.LGBMClassifier(n_estimators=5, reg_lambda=1, **LIGHT),
            lambda model: model.booster_,
        ),
        (xgboost.XGBClassifier(n_estimators=5, n_jobs=1), lambda model: model.get_booster()),
    ],
)
def test_native_boosters_score_like_their_classifiers(task, model, native):
    X, y = make_data(task)
    options = {
        "scoring": ["accuracy", "neg_log_loss", "roc_auc_ovr"],
        "random_state": 0,
        "n_repeats": 3,
    }
    expected = inspection.permutation_importance(model.fit(X, y), X, y, **options)
    results = assert_like_brute(native(model), X, y, "trees", tolerance=1e-4, **options)
    for name, result in results.items():
        assert_same(result, expected[name], 1e-4)


def test_an_order_that_rests_on_rounding_is_left_to_the_model():
    X, y = make_data("binary")  # pure leaves of one tree differ only in their last bits
    model = lightgbm.LGBMClassifier(n_estimators=5, **LIGHT).fit(X, y)
    assert_like_brute(model, X, y, "auto", expect="trees", scoring="roc_auc")

    # On many rows, asking the model about every near tie would cost more than it saves.
    X = np.tile(X, (3, 1))
    y = np.tile(y, 3)
    result = assert_like_brute(model, X, y, "auto", expect="batched", scoring="roc_auc")
    assert "own rounding" in result.notes[0]
    with pytest.raises(ValueError, match="own rounding"):
        permutation_importance(model, X, y, algorithm="trees", scoring="roc_auc")


def test_native_catboost():
    X, y = make_data("multioutput")
    model = catboost.CatBoost(CAT | {"iterations": 5, "loss_function": "MultiRMSE"}).fit(X, y)
    model.set_scale_and_bias(2, [1, 3])
    assert_like_brute(model, X, y, "trees", scoring="r2")


def test_what_cannot_be_read_falls_back_with_the_reason(shops):
    X, y = shops
    model = lightgbm.LGBMRegressor(n_estimators=3, linear_tree=True, **LIGHT).fit(X, y)
    result = permutation_importance(model, X, y, n_repeats=2, random_state=0)
    assert "linear leaves" in result.notes[0]
    assert_same(result, inspection.permutation_importance(model, X, y, n_repeats=2, random_state=0))


@pytest.mark.parametrize("algorithm", ["brute", "batched", "trees"])
def test_catboost_does_not_lock_the_callers_array(algorithm):
    X, y = make_data()
    X = np.asfortranarray(X, dtype=np.float32)
    model = catboost.CatBoostRegressor(iterations=5, **CAT).fit(X.copy(), y)
    assert_like_brute(model, X, y, algorithm)
    assert X.flags.writeable


@pytest.mark.parametrize(
    "odd", [["évry-sud"], ["Åre", "évry", "łódź"], ["東", "西", "南", "北"], ["a🙂"]], ids=len
)
def test_xgboost_levels_that_are_not_ascii(odd):
    rng = np.random.RandomState(0)
    towns = rng.choice([f"{letter}-town" for letter in "bcdefghij"], 1000).astype(object)
    towns[rng.choice(1000, 8 * len(odd), replace=False)] = odd * 8
    towns[rng.rand(1000) < 0.02] = None
    X = pd.DataFrame({"size": rng.randn(1000), "town": pd.Categorical(towns)})
    y = X["size"] + 10 * (towns == odd[0]) + 5 * (towns == "j-town")
    model = xgboost.XGBRegressor(n_estimators=9, enable_categorical=True, n_jobs=1).fit(X, y)
    assert assert_reads(model, X).min() > 1
    assert_like_brute(model, X, y, "auto", expect="trees", tolerance=1e-5)


def test_xgboost_levels_from_polars():
    polars = pytest.importorskip("polars")
    pytest.importorskip("pyarrow")
    X, y = make_data(n=200)
    names = ["é", "ab", "東京", "z"]
    town = polars.Series(np.take(names, np.digitize(X[:, 0], [-2, 0, 1])), dtype=polars.Enum(names))
    X = polars.DataFrame({"town": town, "size": X[:, 1]})
    model = xgboost.XGBRegressor(n_estimators=5, enable_categorical=True, n_jobs=1).fit(X, y)
    assert assert_reads(model, X).min() > 0.1


@given(
    seed=st.integers(0, 999),
    n_levels=st.sampled_from([2, 63, 64, 65, 400]),
    light=st.booleans(),
    n_repeats=st.sampled_from([17, "exact"]),
)
def test_any_number_of_levels(seed, n_levels, light, n_repeats):
    rng = np.random.RandomState(seed)
    codes = rng.permutation(np.arange(1600) % n_levels)
    X = pd.DataFrame({"size": rng.randn(1600).round(1), "shop": pd.Categorical(codes)})
    X.loc[rng.choice(800, 6), "shop"] = np.nan
    y = X["size"] + 2 * (codes % 2) + 5 * X.shop.isna()
    model = xgboost.XGBRegressor(n_estimators=3, enable_categorical=True, n_jobs=1)
    model = lightgbm.LGBMRegressor(n_estimators=3, cat_smooth=0, **LIGHT) if light else model
    assert assert_reads(model.fit(X, y), X, [[0], [1], [0, 1]]).min() > 0
    assert_like_brute(model, X[:20], y[:20], "trees", tolerance=1e-5, n_repeats=n_repeats)


@pytest.mark.parametrize("place", [0, 2, 3])
def test_the_rankers_column_of_queries_is_no_feature(shops, place):
    X = shops[0].copy()
    y = (shops[1] > 0).astype(int)
    X.insert(place, "qid", np.arange(len(X)) // 20)
    model = xgboost.XGBRanker(n_estimators=5, enable_categorical=True, n_jobs=1).fit(X, y)
    assert ((assert_reads(model, X) > 0) == (X.columns != "qid")).all()


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("order", ["abc", "acb", "cab", "xcyba", "abcx"])
def test_catboost_finds_columns_by_name_if_it_has_names(order, named):
    rng = np.random.RandomState(0)
    X = pd.DataFrame({name: (rng.rand(600) < 0.01) * 1.0 for name in "bcxy"})
    X["a"] = rng.randn(600)
    fitted = X[[*"abc"]] if named else X[[*"abc"]].to_numpy()
    model = catboost.CatBoostRegressor(20, **CAT).fit(fitted, X.a + 9 * X.b - 5 * X.c)
    used = [name in "abc" if named else j < 3 for j, name in enumerate(order)]
    assert ((assert_reads(model, X[[*order]]) > 0) == used).all()


def test_catboost_needs_only_the_columns_in_use():
    X, y = make_data()
    X = pd.DataFrame(X, columns=[*"01234"])
    model = catboost.CatBoostRegressor(9, ignored_features=[0, 2], **CAT).fit(X, y)
    assert assert_reads(model, X[[*"413"]])[1] > 0
    model = catboost.CatBoostRegressor(9, ignored_features=[0, 2], **CAT).fit(X.to_numpy(), y)
    model.drop_unused_features()
    assert (assert_reads(model, X[[*"43210"]]) > 0).tolist() == [False, True, False, True, True]


@pytest.mark.parametrize("policy", ["SymmetricTree", "Depthwise", "Lossguide"])
@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("multioutput", {"loss_function": "MultiRMSE", "nan_mode": "Max"}),
        ("regression", {"loss_function": "RMSEWithUncertainty"}),
        ("positive", {"loss_function": "Poisson", "depth": 2}),
    ],
)
def test_catboost_outputs_and_shapes_of_trees(task, options, policy):
    X, y = make_data(task, n=300)
    X[::40, 0] = np.nan
    model = catboost.CatBoostRegressor(8, grow_policy=policy, **options, **CAT).fit(X, y)
    X[1:4, :2] = [[np.inf], [-np.inf], [np.nan]]
    assert assert_reads(model, X, [[0], [1], [2, 3], [4, 0, 1]])[[0, 1, 3]].min() > 0


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("dtype", [object, np.int64, np.float64, np.float32, np.longdouble])
def test_lightgbm_rounds_each_dtype_as_the_model_does(dtype, native):
    rng = np.random.RandomState(0)
    X = np.c_[1_700_000_000 + rng.randint(0, 3000, 400), rng.randint(0, 9, 400)]
    y = np.sin(X[:, 0] / 200) + X[:, 1] / 9
    model = lightgbm.LGBMRegressor(n_estimators=5, **LIGHT).fit(X.astype(float), y)
    assert (model.predict(X.astype(float)) != model.predict(X.astype(np.float32))).any()
    assert assert_reads(model.booster_ if native else model, X.astype(dtype)).min() > 0.1
