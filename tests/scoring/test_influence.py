"""Influence values are the slopes of scikit-learn's metrics in the weight of each row."""

import numpy as np
import pytest
from helpers import donors_of, make_data
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn import metrics
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge
from sklearn.metrics import get_scorer, get_scorer_names, make_scorer
from sklearn.neighbors import KNeighborsClassifier

from permimp import drop_column_importance, permutation_importance
from permimp._data import Dataset
from permimp._models.model import as_model
from permimp._scoring.binding import Scoring
from permimp._scoring.metrics.ranking import Sorted
from permimp._scoring.scorers import as_scorer
from permimp.samplers import Shuffle

COUNTS = ["f1", "precision", "recall"]
AVERAGED = [f"{name}_{way}" for name in COUNTS for way in ("macro", "micro", "weighted")]
CASES = [
    *(
        ("binary", model, scoring)
        for model in (LogisticRegression(), KNeighborsClassifier())  # the second has many ties
        for scoring in ("roc_auc", "average_precision")
    ),
    *(("binary", LogisticRegression(), s) for s in [*COUNTS, "matthews_corrcoef", "neg_log_loss"]),
    ("binary", LogisticRegression(), make_scorer(metrics.fbeta_score, beta=2, pos_label=0)),
    *(
        ("multiclass", KNeighborsClassifier(), scoring)
        for scoring in [*AVERAGED, "matthews_corrcoef", "roc_auc_ovr", "roc_auc_ovr_weighted"]
    ),
    ("multiclass", LogisticRegression(), "average_precision"),
    ("regression", Ridge(), "neg_root_mean_squared_error"),
    ("regression", Ridge(), "r2"),
    ("multioutput", Ridge(), "neg_root_mean_squared_error"),
    ("positive", PoissonRegressor(), "neg_root_mean_squared_log_error"),
]


def influence(model, X, y, scoring, weights=None):
    data = Dataset.check(X, y, weights)
    (metric,) = Scoring(
        [as_scorer(scoring)], as_model(model, data.table, y), data
    ).bind_unshuffled()
    return metric.row_influence()


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("task", "model", "scoring"), CASES)
def test_against_a_finite_difference(task, model, scoring, weighted):
    """A step in random directions tests the values of all rows at once."""
    (X, y), rng = make_data(task, n=100), np.random.RandomState(0)
    model, X, y = model.fit(X[60:], y[60:]), X[:60], y[:60]
    weights = rng.randint(0, 5, 60) / 2 if weighted else np.ones(60)
    values = influence(model, X, y, scoring, weights if weighted else None)
    assert values.std() > 0.01
    for step in 1e-5 * rng.randn(3, 60):
        up, down = (
            get_scorer(scoring)(model, X, y, sample_weight=weights * (1 + s)) for s in (step, -step)
        )
        assert values @ step / 60 == pytest.approx((up - down) / 2, rel=1e-5)


@pytest.mark.parametrize("scoring", ["roc_auc_ovo", "roc_auc_ovo_weighted"])
def test_one_against_one(scoring):
    """scikit-learn takes no weights here, so a row's weight is changed by its number of copies."""
    X, y = make_data("multiclass", n=50)
    model, X, y = KNeighborsClassifier().fit(X, y), X[:30], y[:30]
    values, everyone = influence(model, X, y, scoring), np.tile(np.arange(30), 20)
    for row in np.argsort(-abs(values))[:3]:
        up, down = (
            get_scorer(scoring)(model, X[rows], y[rows])
            for rows in (np.append(everyone, row), np.delete(everyone, row))
        )
        assert values[row] == pytest.approx(600 * (up - down) / 2, rel=1e-3)


@pytest.mark.parametrize("algorithm", ["brute", "linear"])
@pytest.mark.parametrize("scoring", ["roc_auc", "f1"])
def test_the_standard_error_counts_each_row_twice(scoring, algorithm):
    X, y = make_data("binary", n=90)
    model, donors = LogisticRegression().fit(X, y), donors_of(Shuffle(), X)
    h = influence(model, X, y, scoring) - np.array(
        [influence(model, np.c_[X[drawn, 0], X[:, 1:]], y, scoring) for drawn in donors]
    )
    both, noise = h.mean(0) + np.bincount(donors.ravel(), h.ravel()) / 4, h.var() / h.size
    options = {"scoring": scoring, "n_repeats": 4, "random_state": 0, "algorithm": algorithm}
    result = permutation_importance(model, X, y, **options)
    assert result.standard_error[0] ** 2 == pytest.approx(both.var(ddof=1) / 90 - noise)


@given(seed=st.integers(0, 999), n=st.integers(1, 40), step=st.sampled_from([1e-16, 1e-15, 1.0]))
def test_sorting_tells_ties_from_near_ties(seed, n, step):
    rng = np.random.RandomState(seed)
    scores = rng.choice([-1, 0, 1], (3, n)) * (0.5 + step * rng.randint(0, 9, (3, n)))
    rows, ones = Sorted(scores), np.ones((3, n))
    highest, lowest = (stats.rankdata(-scores, way, axis=1) for way in ("max", "min"))
    assert_array_equal(rows.unsort(rows.down_to(ones)), highest)
    assert_array_equal(rows.unsort(rows.up_to(ones)), n + 1 - lowest)
    assert_array_equal(rows.unsort(rows.twice_ahead(ones)), highest + lowest - 1)


@given(
    seed=st.integers(0, 999),
    n_true=st.integers(2, 4),
    n_said=st.integers(1, 5),
    metric=st.sampled_from([metrics.f1_score, metrics.precision_score, metrics.recall_score]),
    average=st.sampled_from(["macro", "micro", "weighted"]),
    empty=st.sampled_from([0, 1]),
)
def test_classes_that_are_never_true_or_never_predicted(
    seed, n_true, n_said, metric, average, empty
):
    rng, names = np.random.RandomState(seed), np.array(list("cadbe"))
    y, weights = names[np.arange(30) % n_true], rng.randint(0, 3, 30)
    X = np.c_[rng.randint(0, n_said, 30), rng.rand(30) < 0.3, np.arange(30) % n_true]
    predict = lambda X: names[np.where(X[:, 1], X[:, 2], X[:, 0])]  # noqa: E731
    options = {"average": average, "zero_division": empty}
    ours, theirs = (
        permutation_importance(
            predict, X, y, scoring=scoring, sample_weight=weights, random_state=0, n_repeats=2
        )
        for scoring in (
            make_scorer(metric, **options),
            make_scorer(lambda *args, **given: metric(*args, **given), **options),
        )
    )
    assert (ours.standard_error is None, theirs.standard_error is None) == (False, True)
    assert_allclose(ours.importances, theirs.importances, atol=1e-12)


@pytest.mark.filterwarnings("ignore:Every importance is 0")
def test_rounding_is_not_significant():
    X = np.random.RandomState(0).rand(300, 9)
    result = permutation_importance(
        lambda X: ((X[:, 0] > 0.5) + X[:, 1:].mean(axis=1) / 2) / 2,
        X,
        X[:, 0] > 0.5,
        scoring="average_precision",
        sample_weight=X[:, 1],
        random_state=0,
    )
    assert result.p_values()[0] < 1e-9
    assert result.p_values()[1:].min() > 0.4


def test_drop_column_has_intervals_for_roc_auc():
    result = drop_column_importance(LogisticRegression(), *make_data("binary"), scoring="roc_auc")
    assert (result.p_values() < 0.01).tolist() == [True, False, False, False, False]


def test_the_table_knows_every_named_scorer():
    for name in get_scorer_names():
        assert as_scorer(name).title, name
        assert as_scorer(name).is_loss == name.startswith("neg_"), name


def test_results_carry_the_plain_name_of_the_metric():
    X, y = make_data("binary")
    scoring = {
        "auc": "roc_auc",
        "loss": "neg_log_loss",
        "f1": "f1_macro",
        "part": make_scorer(metrics.roc_auc_score, response_method="predict_proba", max_fpr=0.2),
    }
    results = permutation_importance(LogisticRegression().fit(X, y), X, y, scoring=scoring)
    found = [(result._meaning.metric_title, result._meaning.is_loss) for result in results.values()]
    assert found == [("ROC AUC", False), ("log loss", True), ("F1 (macro)", False), ("", False)]
