"""Store every kind of object that this version pickles: python tests/stored/make_all.py

Run it when a release changes what is stored, and never replace an earlier version's file. Use the
lowest declared dependencies, since NumPy reads only older pickles. It needs pandas, but the file
that it writes does not.
"""

import pickle
from pathlib import Path

import numpy as np
from make import Slopes, data, describe
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.ensemble import RandomForestRegressor
from sklearn.model_selection import GridSearchCV

import permimp
from permimp import samplers

COLUMNS = ["size", "shop_a", "shop_b"]
OPTIONS = {"scoring": "neg_mean_squared_error", "random_state": 0}


class FrameSlopes(Slopes):
    def predict(self, X):
        return np.asarray(X) @ self.coef_


class BaggedSlopes(RegressorMixin, BaseEstimator):
    """A bagged ensemble whose pickle owes nothing to a version of scikit-learn."""

    bootstrap = True

    def fit(self, X, y):
        self.n_rows_, self.n_features_in_ = X.shape
        self.estimators_ = [Slopes().fit(X[rows], y[rows]) for rows in self.estimators_samples_]
        return self

    @property
    def estimators_samples_(self):
        return list(np.random.RandomState(0).randint(self.n_rows_, size=(4, self.n_rows_)))

    def predict(self, X):
        return np.mean([member.predict(X) for member in self.estimators_], axis=0)


def every_sampler():
    return [
        samplers.Shuffle(),
        samplers.Within(np.arange(40) % 4),
        samplers.Blocks(4),
        samplers.Conditional(cell_size=3),
        samplers.Conditional(Slopes()),
    ]


def every_result(X, y):
    model = Slopes().fit(X, y)
    forest = RandomForestRegressor(5, random_state=0).fit(X, y)

    def measure(**options):
        return permimp.permutation_importance(model, X, y, **OPTIONS | options)

    return [
        *(measure(sampler=sampler) for sampler in every_sampler()),
        measure(n_repeats="exact"),
        measure(per_row=True, max_samples=30, sample_weight=1 + np.arange(40) % 3),
        measure(per_row=True).by(np.arange(40) % 2)[1],
        measure(scoring="neg_median_absolute_error"),
        measure(scoring="neg_root_mean_squared_error"),
        measure(scoring="neg_median_absolute_error", intervals=True),
        permimp.corrected_impurity_importance(forest, X, y, random_state=0),
        permimp.drop_column_importance(Slopes(), X, y, cv=2, **OPTIONS),
        permimp.group_only_importance(model, X, y, **OPTIONS),
        permimp.multipass_importance(model, X, y, **OPTIONS),
        permimp.null_importance(Slopes(), X, y, n_permutations=5, random_state=0),
        permimp.oob_importance(forest, X, y, **OPTIONS),
        permimp.partial_dependence_importance(model, X),
        permimp.shapley_importance(model, X, y, **OPTIONS),
        measure().difference("x0", "x1"),
        permimp.segment_importance(model, X, y, np.arange(40) % 2, **OPTIONS)[1],
        permimp.covered_importance(model, X, y, **OPTIONS),
        permimp.feature_dependence(X, estimator=Slopes(), random_state=0)["x0"],
        measure(groups=np.arange(40) // 2),
        permimp.permutation_importance(
            model, X, y > 0, scoring="ndcg@1", groups=np.arange(40) // 2
        ),
        permimp.interaction_importance(forest, X, random_state=0),
        permimp.interaction_importance(forest, X, pairs="rest", random_state=0),
        permimp.partial_dependence_importance(forest, X, grid_resolution=4),
        permimp.partial_dependence_importance(forest, X, feature_groups=[[0, 1]]),
        measure(tol=0.5),
        permimp.cluster_importance(model, X, y, **OPTIONS),
    ]


def every_comparison(X, y):
    search = GridSearchCV(Slopes(), {}, cv=2, scoring=OPTIONS["scoring"]).fit(X, y)
    segments = permimp.segment_importance(search, X, y, np.arange(40) % 2, **OPTIONS)
    return [permimp.search_importance(search, X, y, random_state=0), permimp.compare(segments)]


def every_selector(X, y, frame):
    def fit(model, X=X, **options):
        return permimp.PermutationImportance(model, **OPTIONS | options).fit(X, y)

    return [
        fit(Slopes()),
        fit(Slopes(), cv=2, threshold=0.0, tol=0.5),
        fit(Slopes(), cv=2, refit=False, alpha=0.05),
        fit(Slopes(), cv=[(np.arange(20), np.arange(20, 40))], threshold="mean"),
        fit(Slopes().fit(X, y), cv="prefit", max_features=2),
        fit(BaggedSlopes(), cv="oob", max_features=1),
        fit(Slopes(), cv=2, feature_groups=permimp.correlated_groups),
        fit(FrameSlopes(), frame, cv=2, feature_groups=permimp.prefix_groups, max_features=1),
        fit(Slopes(), cv=2, always_keep=[2], max_features=1),
        *(fit(Slopes(), cv=2, sampler=sampler) for sampler in every_sampler()),
    ]


def every_refitting_selector(X, y):
    selectors = [
        permimp.AllRelevantSelector(Slopes(), cv=2, **OPTIONS),
        permimp.RecursiveSelector(Slopes(), cv=2, **OPTIONS),
        permimp.RecursiveSelector(Slopes(), n_features_to_select=1, refit=False, **OPTIONS),
        permimp.RecursiveSelector(Slopes(), cv=2, always_keep=[2], min_features=2, **OPTIONS),
        permimp.AllRelevantSelector(Slopes(), cv=2, always_keep=[2], **OPTIONS),
    ]
    return [selector.fit(X, y) for selector in selectors]


def every_attribution(X, y):
    model = Slopes().fit(X, y)
    return [
        permimp.shapley_values(model, X[:3], X, coalitions=[["x0", "x1"]]),
        permimp.shapley_values(np.tanh, X[:3], X, feature_groups=[0, [1, 2]]),
        permimp.local_surrogate(model, X[:3], X, n_samples=50, random_state=0),
    ]


def main():
    import pandas as pd

    X, y = data()
    selectors = every_selector(X, y, pd.DataFrame(X, columns=COLUMNS))
    stream = permimp.IncrementalImportance(Slopes().fit(X, y), reservoir_size=9, **OPTIONS)
    results = [*every_result(X, y), stream.partial_fit(X, y).result_]
    results += [selector.result_ for selector in selectors]
    selectors += every_refitting_selector(X, y)
    results += selectors[-1].rounds_
    stored = {
        "attributions": [
            (found, found.values.copy(), found.importance().importances_mean)
            for found in every_attribution(X, y)
        ],
        "comparisons": [(found, found.to_dict()) for found in every_comparison(X, y)],
        "results": [(result, describe(result)) for result in results],
        "selectors": [
            (selector, selector.get_support(), selector.predict(X) if selector.refit else None)
            for selector in selectors
        ],
        "stream": (
            pickle.loads(pickle.dumps(stream)),
            stream.partial_fit(X, y).result_.importances,
        ),
        "samplers": every_sampler(),
    }
    with open(Path(__file__).with_name(f"{permimp.__version__}.pickle"), "xb") as file:
        pickle.dump(stored, file, protocol=4)


if __name__ == "__main__":
    import make_all  # so that the models are stored under a name that the tests can import

    make_all.main()
