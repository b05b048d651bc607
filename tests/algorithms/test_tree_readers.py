"""What the readers must decline, subclasses, and the rules that differ between releases."""

import numpy as np
import pytest
from helpers import assert_like_brute, make_data
from numpy.lib.recfunctions import append_fields
from numpy.testing import assert_allclose
from sklearn import config_context, ensemble
from sklearn.tree import DecisionTreeRegressor

from permimp import permutation_importance, shapley_values
from permimp._algorithms.trees import xgboost as xgboost_reader
from permimp._models.tree_nodes import category_splits, nodes_of
from permimp._utils.errors import Declined

X, y = make_data()
LIGHT = {"n_estimators": 4, "verbose": -1, "n_jobs": 1, "min_child_samples": 5}


def assert_declined(model, reason):
    with pytest.raises(ValueError, match=reason):
        permutation_importance(model, X, y, algorithm="trees")


def test_a_new_field_or_kind_of_split_in_scikit_learn():
    nodes = nodes_of(DecisionTreeRegressor(max_depth=1).fit(X, y).tree_)

    class Slanted:
        def __getstate__(self):
            return {"nodes": np.zeros(3, [("threshold", float), ("slope", float)])}

    assert len(nodes) == 3
    with pytest.raises(Declined, match="slope"):
        nodes_of(Slanted())
    with pytest.raises(Declined, match="kinds of split"):
        category_splits(np.array([(3,)], [("split_kind", "i1")]))


def test_a_new_field_or_loss_in_boosting():
    model = ensemble.HistGradientBoostingRegressor(max_iter=1).fit(X, y)
    (tree,) = model._predictors[0]
    tree.nodes = append_fields(tree.nodes, "slope", tree.nodes["value"], usemask=False)
    assert_declined(model, "node field slope")
    model = ensemble.GradientBoostingRegressor(n_estimators=1).fit(X, y)
    assert_declined(model.set_params(loss="poisson"), "loss poisson")


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("shrinkage=", "slope=", "field slope"),
        ("version=v4", "version=v5", "format v5"),
        ("objective=regression", "objective=beta", "objective beta"),
        ("objective=regression", "objective=regression cube", "objective cube"),
        ("decision_type=2", "decision_type=18", "kinds of split"),
    ],
)
def test_something_new_in_lightgbm(old, new, reason, monkeypatch):
    model = pytest.importorskip("lightgbm").LGBMRegressor(**LIGHT).fit(X, y)
    text = model.booster_.model_to_string().replace(old, new)
    monkeypatch.setattr(model.booster_, "model_to_string", lambda: text)
    assert_declined(model, reason)


@pytest.mark.parametrize(
    ("path", "value", "reason"),
    [
        (["objective", "name"], "reg:beta", "objective reg:beta"),
        (["learner_model_param", "scale"], "2", "field scale"),
        (["gradient_booster", "model", "tree_scale"], [2], "field tree_scale"),
        (["gradient_booster", "model", "trees", 1, "slopes"], [2], "node field slopes"),
        (["gradient_booster", "model", "trees", 1, "split_type"], [2], "kind of split 2"),
    ],
)
def test_something_new_in_xgboost(path, value, reason, monkeypatch):
    model = pytest.importorskip("xgboost").XGBRegressor(n_estimators=2, n_jobs=1).fit(X, y)
    document = xgboost_reader.load_ubjson(bytes(model.get_booster().save_raw("ubj")))
    part = document["learner"]
    for key in path[:-1]:
        part = part[key]
    part[path[-1]] = value
    monkeypatch.setattr(xgboost_reader, "load_ubjson", lambda _: document)
    assert_declined(model, reason)


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize(
    "options",
    [
        {"booster": "dart", "rate_drop": 0.5},
        {"objective": "reg:quantileerror", "quantile_alpha": [0.45, 0.5, 0.55]},
        {"objective": "reg:quantileerror", "quantile_alpha": 0.3},
        {"objective": "reg:absoluteerror"},
        {"objective": "reg:pseudohubererror", "base_score": 0},
    ],
    ids=str,
)
def test_xgboost_dropout_and_quantiles(options):
    model = pytest.importorskip("xgboost").XGBRegressor(n_estimators=9, n_jobs=1, **options)
    outputs = model.fit(X, y).predict(X)
    assert_like_brute(model, X, outputs + 0.1, "trees", tolerance=1e-5)


@pytest.mark.parametrize(
    "objective", ["l1", "huber", "fair", "quantile", "mape", "gamma", "xentropy", "xentlambda"]
)
def test_lightgbm_objectives(objective):
    model = pytest.importorskip("lightgbm").LGBMRegressor(objective=objective, **LIGHT)
    shares = 1 / (1 + np.exp(-y))
    assert_like_brute(model.fit(X, shares), X, shares, "trees")


@pytest.mark.parametrize("algorithm", ["trees", "brute"])
@pytest.mark.parametrize("task", ["regression", "binary", "multiclass"])
def test_the_shapley_values_of_a_lightgbm_forest_explain_its_prediction(task, algorithm):
    lightgbm = pytest.importorskip("lightgbm")
    X, y = make_data(task, p=3)
    build = lightgbm.LGBMRegressor if task == "regression" else lightgbm.LGBMClassifier
    model = build(boosting_type="rf", subsample=0.6, subsample_freq=1, **LIGHT).fit(X, y)
    loaded = lightgbm.Booster(model_str=model.booster_.model_to_string())
    for given in (model, loaded):
        found = shapley_values(given, X[:4], background=X[4:20], algorithm=algorithm)
        totals = found.base_values + found.values.sum(axis=1)
        if task == "binary":
            totals = 1 / (1 + np.exp(-totals))
        elif task == "multiclass":
            totals = np.exp(totals) / np.exp(totals).sum(axis=1, keepdims=True)
        assert_allclose(totals, loaded.predict(X[:4]))


@pytest.mark.filterwarnings("ignore:.*eval_set")
def test_a_subclass_that_stops_early_is_read():
    lightgbm = pytest.importorskip("lightgbm")

    class StopsEarly(lightgbm.LGBMClassifier):
        def fit(self, X, y):
            stop = [lightgbm.early_stopping(2, verbose=False)]
            return super().fit(X[40:], y[40:], eval_set=[(X[:40], y[:40])], callbacks=stop)

    model = StopsEarly(**LIGHT | {"n_estimators": 50, "learning_rate": 0.7}).fit(X, y > 0)
    assert model.best_iteration_ < 40
    assert_like_brute(model, X, y > 0, "auto", expect="trees", scoring="neg_log_loss")


def test_leaves_of_many_classes_are_copied_only_if_they_fit():
    labels = np.arange(len(X)) % 30
    model = ensemble.RandomForestClassifier(3, max_leaf_nodes=50, random_state=0).fit(X, labels)
    assert_like_brute(model, X, labels, "auto", expect="trees")
    with config_context(working_memory=0.05):
        assert "many classes" in permutation_importance(model, X, labels, n_repeats=1).notes[0]
        assert_like_brute(model, X, labels, "trees", n_repeats=1)
