"""Arrays, sparse matrices, text, and models with habits."""

import itertools

import numpy as np
import pytest
from helpers import assert_like_brute, assert_same, make_data, plain_importances
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy import sparse, stats
from sklearn import ensemble, inspection, metrics
from sklearn.calibration import CalibratedClassifierCV
from sklearn.cluster import KMeans
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.mixture import GaussianMixture
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV
from sklearn.naive_bayes import GaussianNB
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.tree import DecisionTreeRegressor

from permimp import PermutationImportance, permutation_importance


def read_only(X):
    X = X.copy()
    X.flags.writeable = False
    return X


FORMS = {
    "fortran": np.asfortranarray,
    "strided": lambda X: np.repeat(X, 2, axis=1)[:, ::2],
    "integer": lambda X: X.astype(np.int16),
    "unsigned": lambda X: X.astype(np.uint8),
    "boolean": lambda X: X.astype(bool),
    "float32": lambda X: X.astype(np.float32),
    "object": lambda X: X.astype(object),
    "list": np.ndarray.tolist,
    "matrix": lambda X: X.view(np.matrix),
    "read-only": read_only,
    **{
        f"{f}_{k}": getattr(sparse, f"{f}_{k}")
        for f in ("csr", "csc", "coo")
        for k in ("matrix", "array")
    },
}
MODELS = {
    "linear": Ridge(),
    "trees": DecisionTreeRegressor(random_state=0),
    "batched": Ridge(),
    "brute": Ridge(),
}


@pytest.mark.parametrize("algorithm", MODELS)
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_numbers_of_the_plain_array(form, algorithm):
    X, y = make_data()
    X, groups = (X > 0.4).astype(float), [[0], [1], [4, 1, 0], [2, 3]]
    model = MODELS[algorithm].fit(X, y)
    result = permutation_importance(
        model,
        FORMS[form](X),
        y.tolist(),
        feature_groups=groups,
        random_state=0,
        algorithm=algorithm,
    )
    assert_same(result, plain_importances(lambda X: model.score(X, y), X, groups, 5, 0), 1e-6)


@settings(max_examples=40)
@given(
    form=st.sampled_from(sorted(FORMS)),
    algorithm=st.sampled_from(sorted(MODELS)),
    groups=st.lists(st.lists(st.integers(0, 4), min_size=1, max_size=4), min_size=1, max_size=4),
    weights=st.none() | st.lists(st.sampled_from([0, 0.5, 1, 7]), min_size=29, max_size=29),
    scoring=st.sampled_from(["r2", "neg_root_mean_squared_error", "explained_variance"]),
    seed=st.integers(0, 99),
)
def test_drawn_inputs_match_the_plain_computation(form, algorithm, groups, weights, scoring, seed):
    X, y = make_data(n=31, seed=seed)
    X, groups = (X > 0).astype(float), [[0], *groups]
    weights = None if weights is None else np.array([1.0, 1.0, *weights])
    model, given_X, given_y = MODELS[algorithm].fit(X, y), FORMS[form](X.copy()), y.copy()
    result = permutation_importance(
        model,
        given_X,
        given_y,
        scoring=scoring,
        feature_groups=groups,
        sample_weight=weights,
        random_state=seed,
        algorithm=algorithm,
    )
    scorer = metrics.get_scorer(scoring)
    plain = plain_importances(
        lambda X: scorer(model, X, y, sample_weight=weights), X, groups, 5, seed
    )
    assert_same(result, plain, 1e-5)
    assert_array_equal(given_X.toarray() if sparse.issparse(given_X) else given_X, X)
    assert_array_equal(given_y, y)


@pytest.mark.parametrize("form", ["integer", "float32", "object", "csc_array", "coo_matrix"])
def test_the_model_gets_the_container_and_dtype(form):
    X, seen = FORMS[form]((make_data()[0] > 0) * 1.0), set()

    def model(X):
        seen.add((type(X), X.dtype))
        return np.ravel(X @ np.arange(5.0)).astype(float)

    permutation_importance(model, X, model(X), scoring="r2")
    assert seen == {(type(X), X.dtype)}


def test_batched_on_a_large_table_with_varied_and_repetitive_columns():
    X, y = make_data(n=30000, p=9)
    X[:, 1] = X[:, 1] > 1
    assert_like_brute(Ridge().fit(X, y), X, y, "batched", feature_groups=[0, 1, [1, 8]])


def test_a_scattered_group_of_a_wide_sparse_matrix():
    X = sparse.random(60, 80, 0.05, "csr", random_state=0)
    y, groups = X @ np.arange(80.0), [range(0, 80, 2), range(1, 80, 3), [5]]
    model = Ridge().fit(X, y)
    expected = plain_importances(
        lambda X: model.score(X, y), X.toarray(), [*map(list, groups)], 5, 0
    )
    options = {"feature_groups": groups, "algorithm": "brute", "random_state": 0}
    assert_same(permutation_importance(model, X, y, **options), expected)


def test_sparse_duplicates_and_stored_zeros_are_left_alone():
    X = sparse.csr_matrix(([1.0, 2, 0, 4, 5, 6], [1, 1, 0, 1, 0, 0], [0, 2, 3, 5, 5, 6]), (5, 2))
    count = lambda X: np.diff(X.indptr) + X @ [1, 2]  # noqa: E731
    assert_like_brute(count, X, np.arange(5), "batched", scoring="r2", n_repeats=9)
    assert X.indices.tolist() == [1, 1, 0, 1, 0, 0]


def test_memory_map(tmp_path):
    X, y = make_data()
    np.save(tmp_path / "X.npy", X)
    model, mapped = Ridge().fit(X, y), np.load(tmp_path / "X.npy", mmap_mode="r")
    result = permutation_importance(model, mapped, y, random_state=0, algorithm="brute", n_jobs=2)
    assert_same(result, inspection.permutation_importance(model, X, y, random_state=0))


def test_none_nan_and_infinity_move_like_any_value():
    X = np.array(
        [[None, 1], [np.nan, 2], [np.inf, 3], ["a", 4], [1, 5], [True, 6]] * 3, dtype=object
    )
    model = lambda X: np.array([len(repr(a)) * b for a, b in X])  # noqa: E731
    y = model(X)
    result = permutation_importance(model, X, y, scoring="r2", random_state=0)
    assert_same(
        result, plain_importances(lambda X: metrics.r2_score(y, model(X)), X, [[0], [1]], 5, 0)
    )


def test_a_model_that_refuses_nan_still_does():
    X, y = make_data(n=300)
    model = ensemble.GradientBoostingRegressor(n_estimators=3).fit(X, y)
    X[151, 3] = np.nan
    for algorithm in ("auto", "trees"):
        with pytest.raises(ValueError, match="NaN"):
            permutation_importance(model, X, y, n_repeats=500, algorithm=algorithm)


@pytest.mark.parametrize("form", [list, np.array, "pandas", "polars"])
def test_documents_are_one_feature(form):
    form = pytest.importorskip(form).Series if isinstance(form, str) else form
    texts = [f"{word} film {k % 7}x" for k, word in enumerate(["good", "bad"] * 20)]
    y = np.arange(40) % 2
    model = make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(texts, y)
    result = assert_like_brute(model, form(texts), y, "auto", expect="pipeline+linear")
    plain = plain_importances(
        lambda X: model.score(X[:, 0], y), np.array(texts)[:, None], [[0]], 3, 0
    )
    assert_same(result, plain)


@pytest.mark.parametrize("algorithm", ["batched", "brute"])
def test_a_channel_moves_with_its_whole_sequence(algorithm):
    X = np.random.RandomState(0).randn(40, 6, 3)
    model = lambda X: X[:, :, 0].std(axis=1) + X[:, -1, 2]  # noqa: E731
    y, groups = model(X), [[0], [1], [2, 1]]
    options = {"scoring": "r2", "random_state": 0, "feature_groups": groups, "algorithm": algorithm}
    result = permutation_importance(model, X, y, **options)
    assert_same(result, plain_importances(lambda X: metrics.r2_score(y, model(X)), X, groups, 5, 0))


def scribbles(X):
    X *= 2
    return X[:, 0] + X[:, 1]


def locks(X):
    for array in (X, X.base):
        if array is not None:
            array.flags.writeable = False
    return X[:, 0] + X[:, 1]


def repairs(X):
    X[X[:, 0] > X[:, 2], 1] = 0  # which happens only after a shuffle
    return X[:, 0] + X[:, 1]


@pytest.mark.parametrize("n_rows", [120, 6000])  # a large copy is used again and again
@pytest.mark.parametrize("algorithm", ["auto", "brute"])
@pytest.mark.parametrize("model", [scribbles, locks, repairs, lambda X: X[:, 0]])
def test_models_that_write_lock_or_return_a_view(model, algorithm, n_rows):
    X, y = make_data(n=n_rows, p=3)
    X[:, 2] = X[:, 0] + 0.1
    before = X.copy()
    result = permutation_importance(model, X, y, scoring="r2", random_state=0, algorithm=algorithm)
    assert_same(
        result, plain_importances(lambda X: metrics.r2_score(y, model(X)), X, [[0], [1], [2]], 5, 0)
    )
    assert_array_equal(X, before)
    assert X.flags.writeable


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_an_error_passes_through_and_loses_nothing(error):
    X, y = make_data()
    weights, calls = np.ones(len(y)), itertools.count()
    before = [array.copy() for array in (X, y, weights)]

    def scorer(model, X, y, sample_weight):
        X[:], y[:], sample_weight[:] = 0, 0, 0
        if next(calls) > 5:
            raise error
        return 1.0

    with pytest.raises(error):
        permutation_importance(Ridge().fit(X, y), X, y, scoring=scorer, sample_weight=weights)
    for array, copy in zip((X, y, weights), before, strict=True):
        assert_array_equal(array, copy)
        assert array.flags.writeable


class Shifted(Ridge):
    def predict(self, X):
        return super().predict(X) + np.abs(X[:, 2])


class OwnScore(Ridge):
    def score(self, X, y):
        return -np.abs(self.predict(X) - y).max()


MEMBERS = [("a", LogisticRegression()), ("b", GaussianNB())]


@pytest.mark.parametrize(
    ("model", "algorithm"),
    [
        (Shifted(), "batched"),
        (OwnScore(), "brute"),
        (
            TransformedTargetRegressor(Ridge(), func=np.arcsinh, inverse_func=np.sinh),
            "composite(linear)",
        ),
        (CalibratedClassifierCV(LogisticRegression(), cv=2), "composite(linear)"),
        (FixedThresholdClassifier(LogisticRegression(), threshold=0.8), "composite(linear)"),
        (ensemble.StackingClassifier(MEMBERS, cv=2), "composite(linear)"),
        (ensemble.VotingClassifier(MEMBERS), "composite(linear)"),
        (make_pipeline(StandardScaler(copy=False), OwnScore()), "brute"),
        (make_pipeline(StandardScaler(copy=False), Ridge()), "pipeline+linear"),
    ],
)
def test_composed_and_subclassed_models(model, algorithm):
    X, y = make_data("binary")
    model.fit(X.copy(), y)
    plain = plain_importances(lambda X: model.score(X, y), X, np.arange(5)[:, None], 5, 0)
    result = permutation_importance(model, X, y, random_state=0)
    assert result.algorithm == algorithm
    assert_same(result, plain)


def test_imbalanced_learn_pipeline():
    imblearn = pytest.importorskip("imblearn")
    X, y = make_data("binary")
    steps = StandardScaler(), imblearn.over_sampling.SMOTE(random_state=0), LogisticRegression()
    model = imblearn.pipeline.make_pipeline(*steps).fit(X, y)
    result = permutation_importance(model, X, y, random_state=0)
    assert result.algorithm == "pipeline+linear"
    assert_same(result, inspection.permutation_importance(model, X, y, random_state=0))


@pytest.mark.parametrize("where", ["first", "second", "one column"])
@pytest.mark.parametrize(
    "mix",
    [
        lambda X: X + np.roll(X, 1, axis=0) / 9,
        lambda X: stats.rankdata(X, axis=0) / len(X),
        lambda X: X - X.mean(axis=0),
    ],
)
def test_steps_that_mix_rows(mix, where):
    X, y = make_data("binary", n=400)
    step = FunctionTransformer(mix)
    steps = {
        "first": [step],
        "second": [StandardScaler(), step],
        "one column": [make_column_transformer((step, [0]), remainder="passthrough")],
    }[where]
    model = make_pipeline(*steps, LogisticRegression()).fit(X, y)
    result = assert_like_brute(model, X, y, "auto", expect="brute")
    assert any("depends on the other rows" in note for note in result.notes)
    with pytest.raises(ValueError, match="depends on the other rows"):
        permutation_importance(model, X, y, n_repeats="exact")


@pytest.mark.parametrize(
    ("model", "scoring", "supervised"),
    [
        (KMeans(3, n_init=1, random_state=0), None, False),
        (KMeans(3, n_init=1, random_state=0), "homogeneity_score", True),
        (GaussianMixture(2, random_state=0), None, False),
        (
            ensemble.IsolationForest(n_estimators=5, random_state=0),
            lambda m, X, y: m.score_samples(X).mean(),
            False,
        ),
    ],
)
def test_unsupervised_models(model, scoring, supervised):
    X, y = make_data("multiclass")
    y, options = y if supervised else None, {"scoring": scoring, "random_state": 0, "n_repeats": 2}
    assert PermutationImportance(model, cv=2, **options).fit(X, y).result_.importances.shape == (
        5,
        4,
    )
    expected = inspection.permutation_importance(model.fit(X), X, y, **options)
    assert_same(permutation_importance(model, X, y, **options), expected)


@pytest.mark.parametrize(
    "options",
    [
        {"scoring": "neg_log_loss"},
        {"scoring": {"neg_log_loss": "neg_log_loss", "f1": "f1"}, "refit": "neg_log_loss"},
    ],
)
def test_a_finished_search_brings_its_metric(options):
    X, y = make_data("binary")
    pipeline = make_pipeline(StandardScaler(), LogisticRegression())
    search = GridSearchCV(
        pipeline, {"logisticregression__fit_intercept": [True, False]}, cv=2, **options
    ).fit(X, y)
    for model in (search, FrozenEstimator(search)):
        result = permutation_importance(model, X, y, random_state=0)
        assert (result.scoring, result.algorithm) == ("neg_log_loss", "pipeline+linear")
        assert_same(result, inspection.permutation_importance(search, X, y, random_state=0))


@pytest.mark.parametrize("columns", [slice(None), 1, slice(1, 2)])
def test_a_function_gives_probabilities(columns):
    X, y = make_data("binary")
    y = np.array(["a", "b"])[y]
    model = LogisticRegression().fit(X, y)
    options = {"scoring": ["neg_log_loss", "roc_auc", "accuracy"], "random_state": 0}
    results = permutation_importance(lambda X: model.predict_proba(X)[:, columns], X, y, **options)
    for name, expected in inspection.permutation_importance(model, X, y, **options).items():
        assert_same(results[name], expected)


def test_each_output_is_computed_once_for_several_metrics():
    X, y = make_data()
    counts = []
    for scoring in (["r2"], ["r2", "neg_mean_absolute_error", "explained_variance"]):
        counts.append([])
        permutation_importance(
            lambda X: counts[-1].append(len(X)) or X[:, 0], X, y, scoring=scoring
        )
    assert counts[0] == counts[1]


@pytest.mark.parametrize("scoring", ["r2", "explained_variance"])
@pytest.mark.parametrize("algorithm", ["auto", "batched", "brute"])
def test_constant_and_unused_columns_are_exactly_zero(algorithm, scoring):
    X, y = make_data(n=203, p=7)
    X[:, 1] = 0.1
    keep = make_column_transformer(("drop", [2]), remainder="passthrough")
    model = make_pipeline(keep, MLPRegressor(max_iter=9, random_state=0)).fit(X, y)
    options = {"max_samples": 101, "random_state": 0, "scoring": scoring, "algorithm": algorithm}
    result = permutation_importance(model, X, y, **options)
    assert result.importances.any(axis=1).tolist() == [True, False, False, True, True, True, True]


@pytest.mark.parametrize("make", [int, np.random.RandomState, np.random.default_rng])
def test_random_state(make):
    X, y = make_data()
    model, before = Ridge().fit(X, y), np.random.get_state()[1:3]
    first, again, other = (
        permutation_importance(model, X, y, random_state=make(s)) for s in (1, 1, 2)
    )
    assert_array_equal(first.importances, again.importances)
    assert not np.allclose(first.importances, other.importances)
    np.testing.assert_equal(np.random.get_state()[1:3], before)


def test_warnings_point_at_the_caller():
    X, y = make_data()
    with pytest.warns(
        UserWarning, match="held-out rows.*probability metric.*feature_groups"
    ) as seen:
        permutation_importance(lambda X: np.zeros(len(X)), X, y, scoring="r2")
    assert seen[0].filename == __file__
    rng = np.random.RandomState(0)
    with pytest.warns(UserWarning, match="own noise"):
        permutation_importance(lambda X: X[:, 0] + rng.randn(len(X)), X, y, scoring="r2")
    X[:, 2] = X[:, 1]
    with pytest.warns(UserWarning, match="not finite after shuffling 'x1', 'x2',"):
        result = permutation_importance(
            lambda X: np.where(X[:, 1] == X[:, 2], X[:, 0], np.nan), X, y, scoring="r2"
        )
    assert "nan" in repr(result)
