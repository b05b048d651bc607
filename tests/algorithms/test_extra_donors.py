"""Donors from outside the table give the outputs that the model gives for the mixed rows."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.naive_bayes import BernoulliNB, CategoricalNB, GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import SVC

from permimp._algorithms import OutputRequest, choose
from permimp._algorithms.base import assemble
from permimp._data import as_table
from permimp._models.model import Model

FOREST = RandomForestClassifier(3, random_state=0)
PRODUCT = FunctionTransformer(lambda X: np.c_[X, X[:, 0] * X[:, 1]])
TOTAL = FunctionTransformer(lambda X: np.c_[X, X.sum(axis=1)])
CASES = [
    (make_pipeline(PRODUCT, StandardScaler(), clone(FOREST)), "pipeline", np.asarray),
    (make_pipeline(TOTAL, StandardScaler(), clone(FOREST)), "pipeline", np.asarray),
    (make_pipeline(PRODUCT, LogisticRegression()), "pipeline", np.asarray),
    (SVC(gamma=3), "kernel", np.asarray),  # too narrow for a power series
    (LogisticRegression(), "brute", np.asarray),
    (LogisticRegression(), "batched", np.asarray),
    (LogisticRegression(), "batched", sparse.csr_array),
    (LogisticRegression(), "linear", np.asarray),
    (RidgeClassifier(), "linear", sparse.csr_array),
    (BernoulliNB(binarize=1.5), "linear", np.asarray),
    (GaussianNB(), "linear", np.asarray),
    (CategoricalNB(), "linear", np.asarray),
    (MLPClassifier((5,), solver="lbfgs", tol=0.1, random_state=0), "linear", np.asarray),
    (SVC(), "kernel", np.asarray),
    (SVC(kernel="poly"), "kernel", np.asarray),
    (KNeighborsClassifier(), "neighbors", np.asarray),  # ties here, so the model is asked
]


@pytest.mark.parametrize(("model", "name", "container"), CASES)
def test_extra_rows_give_their_values(model, name, container):
    rng = np.random.RandomState(0)
    X = rng.randint(4, size=(60, 4)).astype(float)
    extra = rng.uniform(0, 3, size=(90, 4)).round(1)
    model.fit(X, X[:, 0] + X[:, 2] + rng.randn(60) > 3)
    methods = ["predict", Model(model).finest_method()]
    algorithm = choose(OutputRequest(Model(model), as_table(container(X)), methods), name)
    kept = rng.permutation(60)[:50]
    extended = algorithm.with_extra_donors(kept, as_table(container(extra)))
    X = X[kept]

    groups = [np.array([0]), np.array([1, 2])]
    rows = np.arange(5, 50)
    donors = rng.randint(140, size=(2, 3, 45))
    found = assemble(extended.blocks(groups, rows, donors), donors.shape, extended.baseline(rows))
    for group, repeat in np.ndindex(2, 3):
        mixed = X[rows]
        mixed[:, groups[group]] = np.vstack([X, extra])[donors[group, repeat]][:, groups[group]]
        for method in methods:
            expected = getattr(model, method)(container(mixed))
            np.testing.assert_allclose(found[method][group, repeat], expected, atol=1e-9)
    assert algorithm.name.startswith(name)
    assert algorithm.request.table.n_rows == 60
