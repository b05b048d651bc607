"""Other columns than at fit: a model that goes by name decides, and any other is refused."""

import numpy as np
import pytest
from helpers import assert_same, make_data, named
from numpy.testing import assert_allclose
from sklearn import inspection
from sklearn.base import BaseEstimator
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline

from permimp import permutation_importance, shapley_values

pd = pytest.importorskip("pandas")
X, y = make_data()
X = pd.DataFrame(named(X))
SHOPS = np.resize(["a", "b", "c"], len(X))
OPTIONS = {"feature_groups": list(X.columns), "random_state": 0}


def by_name(library):
    if library == "catboost":
        kind = pytest.importorskip("catboost").CatBoostRegressor
        return kind(5, verbose=0, allow_writing_files=False, thread_count=1)
    picked = make_column_transformer(("passthrough", list(X.columns)))
    return TransformedTargetRegressor(make_pipeline(picked, Ridge()))


@pytest.mark.parametrize("library", ["catboost", "sklearn"])
@pytest.mark.parametrize(
    "given", [X.iloc[:, ::-1], X.assign(more=1.0), X.assign(more=y).iloc[:, ::-1]]
)
def test_a_model_that_finds_its_columns_by_name(library, given):
    model = by_name(library).fit(X, y)
    expected = permutation_importance(model, X, y, **OPTIONS)
    assert_same(permutation_importance(model, given, y, **OPTIONS), expected)
    with pytest.raises(ValueError, match="columns changed"):
        permutation_importance(model, X.drop(columns="c0"), y)


def test_a_ranker_may_get_its_queries_in_the_frame():
    given = X.assign(qid=np.arange(len(X)) // 10)
    model = pytest.importorskip("xgboost").XGBRanker(n_estimators=3, n_jobs=1).fit(given, y > 0)
    expected = permutation_importance(model, X, y, scoring="r2", **OPTIONS)
    assert_same(permutation_importance(model, given, y, scoring="r2", **OPTIONS), expected)
    assert not permutation_importance(model, given, y, scoring="r2").importances[-1].any()


def test_a_model_that_would_silently_go_by_position_is_refused():
    model = pytest.importorskip("lightgbm").LGBMRegressor(verbose=-1, n_jobs=1).fit(X, y)
    with pytest.raises(ValueError, match="columns changed"):
        permutation_importance(model, X.iloc[:, ::-1], y)


class LikeAutoML(BaseEstimator):
    """Lists the columns that it derives, in its own order, and has a classifier's methods."""

    def _derived(self, X):
        return X[["c3", "c1"]].assign(square=X["c0"] ** 2, plain=X["c0"])

    def fit(self, X, y):
        self.model_ = Ridge().fit(self._derived(X), y)
        self.feature_names_in_ = self.model_.feature_names_in_
        self.n_features_in_ = self.model_.n_features_in_
        return self

    def predict(self, X):
        return self.model_.predict(self._derived(X))

    def predict_proba(self, X):
        raise AssertionError("predict_proba() only for classification.")


def automl(kind):
    if kind == "home-made":
        return LikeAutoML().fit(X, y)
    model = pytest.importorskip("flaml").AutoML()
    settings = {"estimator_list": ["lgbm"], "max_iter": 2, "n_jobs": 1, "verbose": 0}
    model.fit(X.assign(c4=SHOPS), y, task="regression", eval_method="holdout", **settings)
    return model


@pytest.mark.parametrize("kind", ["home-made", "flaml"])
def test_an_automl_regressor_is_measured_on_its_training_frame(kind):
    model = automl(kind)
    given = X.assign(c4=SHOPS)
    options = {"scoring": "r2", "n_repeats": 2, "random_state": 0}
    result = permutation_importance(model, given, y, **options)
    assert result.algorithm == "batched"
    assert_same(result, inspection.permutation_importance(model, given, y, **options))
    shares = shapley_values(model, given[:2], given[:5])
    assert_allclose(shares.base_values + shares.values.sum(axis=1), model.predict(given[:2]))
