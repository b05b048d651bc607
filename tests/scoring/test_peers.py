"""The reference algorithm and the scoring give the numbers of scikit-learn and mlxtend."""

import numpy as np
import pytest
from helpers import assert_same, make_data, plain_importances
from numpy.testing import assert_allclose
from sklearn import inspection, metrics
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge
from sklearn.metrics import make_scorer
from sklearn.neighbors import KNeighborsClassifier

from permimp import feature_importance_permutation, permutation_importance
from permimp._scoring import binding

ERRORS = [f"neg_{name}_error" for name in ("mean_squared", "root_mean_squared", "mean_absolute")]
VECTORISED = [
    ("regression", Ridge(), ["r2", *ERRORS, "neg_mean_absolute_percentage_error"]),
    ("multioutput", Ridge(), ["r2", *ERRORS]),
    (
        "positive",
        PoissonRegressor(),
        ["neg_mean_poisson_deviance", "neg_mean_gamma_deviance", "neg_mean_squared_log_error"],
    ),
    *(
        (
            "binary",
            model,
            [
                "accuracy",
                "balanced_accuracy",
                "f1",
                "precision",
                "recall",
                "matthews_corrcoef",
                "neg_log_loss",
                "neg_brier_score",
                "roc_auc",
                "average_precision",
            ],
        )
        for model in (LogisticRegression(), KNeighborsClassifier())  # the second has many ties
    ),
    (
        "multiclass",
        LogisticRegression(),
        [
            "balanced_accuracy",
            "f1_macro",
            "f1_micro",
            "f1_weighted",
            "precision_macro",
            "recall_weighted",
            "matthews_corrcoef",
            "average_precision",
            "neg_log_loss",
            "roc_auc_ovr",
            "roc_auc_ovr_weighted",
        ],
    ),
    ("multilabel", KNeighborsClassifier(), ["accuracy"]),
]
REPLAYED = [
    ("regression", Ridge(), ["explained_variance", "neg_median_absolute_error"]),
    ("binary", LogisticRegression(), ["jaccard"]),
    ("multiclass", LogisticRegression(), ["top_k_accuracy", "jaccard_macro"]),
    ("multilabel", RandomForestClassifier(5, random_state=0), ["roc_auc", "f1_micro"]),
]


def compare(model, X, y, **options):
    options |= {"random_state": 3, "n_repeats": 2}
    theirs = inspection.permutation_importance(model, X, y, **options)
    for algorithm in ("brute", "auto"):
        ours = permutation_importance(model, X, y, algorithm=algorithm, **options)
        assert isinstance(ours, dict) == ("importances" not in theirs)
        for name in ours if isinstance(ours, dict) else ():
            assert_same(ours[name], theirs[name])
        if not isinstance(ours, dict):
            assert_same(ours, theirs)
            assert_allclose(ours["importances_std"], theirs["importances_std"], atol=1e-9)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("task", "model", "scoring"), VECTORISED + REPLAYED)
def test_metrics_match_scikit_learn(task, model, scoring, weighted):
    X, y = make_data(task, n=160, p=3)
    weights = np.random.RandomState(0).randint(0, 4, 80) / 2 if weighted else None
    compare(model.fit(X[80:], y[80:]), X[:80], y[:80], scoring=scoring, sample_weight=weights)


@pytest.mark.parametrize(("task", "model", "scoring"), VECTORISED)
def test_common_metrics_are_vectorised(task, model, scoring, monkeypatch):
    calls = []
    replay = binding.replay

    def counted(*args):
        return lambda trials: calls.append(len(trials)) or replay(*args)(trials)

    monkeypatch.setattr(binding, "replay", counted)
    X, y = make_data(task)
    permutation_importance(model.fit(X, y), X, y, scoring=scoring, sample_weight=X[:, 2] ** 2)
    # Only the checks use the real scorer: on each baseline, and on one shuffle.
    assert set(calls) == {1}
    assert len(calls) <= 2 * len(scoring)


@pytest.mark.parametrize(
    "scoring",
    [
        None,
        make_scorer(metrics.f1_score, pos_label="no"),
        make_scorer(metrics.fbeta_score, beta=2, pos_label="yes"),
        make_scorer(
            metrics.average_precision_score, response_method="decision_function", pos_label="no"
        ),
        make_scorer(
            metrics.average_precision_score, response_method="predict_proba", pos_label="no"
        ),
        make_scorer(
            metrics.brier_score_loss,
            response_method="predict_proba",
            greater_is_better=False,
            pos_label="no",
        ),
        make_scorer(metrics.log_loss, response_method="predict_proba"),  # the wrong sign
        make_scorer(metrics.accuracy_score, normalize=False),
        make_scorer(metrics.roc_auc_score, response_method="predict_proba", max_fpr=0.2),
        lambda model, X, y: model.predict_proba(X)[:, 0] @ X[:, 0],
        lambda model, X, y: {"a": model.score(X, y), "b": model.decision_function(X) @ X[:, 1]},
        {"mine": lambda model, X, y: model.score(X, y), "auc": "roc_auc"},
    ],
)
def test_scorers_with_options_and_string_labels(scoring):
    X, y = make_data("binary", p=3)
    y = np.array(["no", "yes"])[y]
    compare(LogisticRegression().fit(X, y), X, y, scoring=scoring)


def test_default_score_of_a_generalised_linear_model():
    X, y = make_data("positive")
    model = PoissonRegressor().fit(X, y)
    compare(model, X, y)
    assert permutation_importance(model, X, y).algorithm == "linear"


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
def test_a_class_is_absent_from_the_measured_rows():
    X, y = make_data("multiclass")
    model = LogisticRegression().fit(X, y)
    compare(model, X[y != 1], y[y != 1], scoring=["accuracy", "balanced_accuracy", "f1_macro"])


def test_max_samples_draws_the_same_rows_but_scores_the_baseline_on_them():
    X, y = make_data()
    model, options = Ridge().fit(X, y), {"max_samples": 0.5, "random_state": 0}
    ours = permutation_importance(model, X, y, **options)
    theirs = inspection.permutation_importance(model, X, y, **options)
    assert_allclose(ours.baseline - ours.importances, model.score(X, y) - theirs.importances)
    assert ours.baseline != pytest.approx(model.score(X, y))


def test_groups_move_together_and_owe_nothing_to_each_other():
    X, y = make_data()
    model, groups = Ridge().fit(X, y), [[3], [0, 1], [1, 2, 4]]
    result = permutation_importance(model, X, y, feature_groups=groups, random_state=0)
    assert_same(result, plain_importances(lambda X: model.score(X, y), X, groups, 5, 0))
    assert result.groups == {"x3": [3], "x0, x1": [0, 1], "x1, x2, x4": [1, 2, 4]}
    alone = permutation_importance(model, X, y, feature_groups={"a": ["x0", 1]}, random_state=0)
    assert_allclose(alone.importances[0], result.importances[1])


@pytest.mark.parametrize("metric", ["r2", lambda y, predicted: np.abs(y - predicted).max()])
def test_mlxtend_draws(metric):
    peer = pytest.importorskip("mlxtend.evaluate").feature_importance_permutation
    X, y = make_data()
    arguments = y, Ridge().fit(X, y).predict, metric, 4
    ours, theirs = (
        feature_importance_permutation(X, *arguments, seed=5),
        peer(X.copy(), *arguments, seed=5),
    )
    assert_allclose(ours[0], theirs[0], atol=1e-12)
    assert_allclose(ours[1], theirs[1], atol=1e-12)


def test_mlxtend_groups_move_together():
    X = np.random.RandomState(0).randn(50, 3)
    X[:, 2], before = X[:, 1], X[:, 0].copy()
    mean, rounds = feature_importance_permutation(
        X, X[:, 0], lambda X: X[:, 0] + X[:, 1] - X[:, 2], "r2", 3, [0, range(1, 3), 1], seed=0
    )
    assert rounds.shape == (3, 3)
    assert mean[1] == pytest.approx(0, abs=1e-12)
    assert min(mean[0], mean[2]) > 1
    assert (X[:, 0] == before).all()


def test_a_loss_of_the_callers_keeps_its_name():
    def cost(y_true, y_pred):
        return np.abs(y_true - y_pred).mean()

    X, y = make_data()
    scoring = make_scorer(cost, greater_is_better=False)
    result = permutation_importance(Ridge().fit(X, y), X, y, scoring=scoring)
    assert repr(result).startswith("Rise in cost,")
