"""Store what this version pickles: python tests/stored/make.py

Run it when a release changes what is stored, and never replace an earlier version's file.
Use the lowest declared dependencies, since NumPy reads only older pickles.
"""

import pickle
from operator import itemgetter
from pathlib import Path

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin

import permimp
from permimp import samplers


class Slopes(RegressorMixin, BaseEstimator):
    """A learner whose pickle owes nothing to a version of scikit-learn."""

    def fit(self, X, y):
        self.coef_ = np.linalg.lstsq(X, y, rcond=None)[0]
        return self

    def predict(self, X):
        return X @ self.coef_


def data():
    X = np.random.RandomState(0).randn(40, 3)
    return X, X[:, 0] + X[:, 1] / 2 + np.sin(np.arange(40))


def describe(result):
    """What a stored result must still answer."""
    facts = {"names": result.names, "groups": result.groups, "means": result.importances_mean}
    if result.standard_error is not None:
        facts["interval"] = result.confidence_interval()
    if result.standard_error is not None or result.null_importances is not None:
        facts["p"] = result.p_values()
    if result.row_importances is not None:
        facts["segment"] = result.by(np.arange(40) % 2)[0].importances_mean
    return facts | {"folds": [describe(fold) for fold in result.folds]}


def main():
    (X, y), first = data(), itemgetter((..., 0))
    options = {"scoring": "neg_mean_squared_error", "random_state": 0}
    grouped = {"feature_groups": {"pair": [0, 1]}, "sampler": samplers.Within(np.arange(40) % 4)}
    selector = permimp.PermutationImportance(Slopes(), cv=2, max_features=1, **grouped, **options)
    stream = permimp.IncrementalImportance(first, reservoir_size=9, **options).partial_fit(X, y)
    results = [
        permimp.permutation_importance(first, X, y, per_row=True, **options),
        permimp.null_importance(Slopes(), X, y, n_permutations=5, random_state=0),
        permimp.multipass_importance(first, X, y, **options),
        selector.fit(X, y).result_,
    ]
    stored = {
        "results": [(result, describe(result)) for result in results],
        "selector": (selector, selector.transform(X), selector.predict(X)),
        "stream": (
            pickle.loads(pickle.dumps(stream)),
            stream.partial_fit(X, y).result_.importances,
        ),
        "samplers": [samplers.Shuffle(), samplers.Blocks(4), samplers.Conditional(cell_size=3)],
    }
    with open(Path(__file__).with_name(f"{permimp.__version__}.pickle"), "xb") as file:
        pickle.dump(stored, file, protocol=4)


if __name__ == "__main__":
    import make  # so that Slopes is stored under a name that the tests can import

    make.main()
