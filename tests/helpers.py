"""Data and plain reference computations for the tests."""

import warnings
from unittest import mock

import numpy as np
from hypothesis import currently_in_test_context, reject
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import BaseEstimator, RegressorMixin

from permimp import permutation_importance, samplers


def make_data(task="regression", n=120, p=5, seed=0):
    rng = np.random.RandomState(seed)
    X = rng.randn(n, p)
    signal = 2 * X[:, 0] + X[:, 1] * (1 + X[:, -1] / 2) + 0.5 * rng.randn(n)
    rank = signal.argsort().argsort() / n
    y = {
        "regression": signal,
        "positive": np.exp(signal / 3),
        "binary": (rank > 0.55).astype(int),
        "multiclass": (rank * 3).astype(int),
        "multioutput": np.c_[signal, 100 * X[:, 1] + signal],
        "multilabel": np.c_[rank > 0.5, X[:, 1] > 0].astype(int),
    }[task]
    return X, y


def named(X):
    return {f"c{j}": X[:, j] for j in range(X.shape[1])}


def plain_importances(score, X, groups, n_repeats, seed):
    """Shuffle a NumPy array as scikit-learn does, with no cleverness at all."""
    values = np.empty((len(groups), n_repeats))
    for g, columns in enumerate(groups):
        rng = np.random.RandomState(np.random.RandomState(seed).randint(2**31, dtype=np.int64))
        shuffled, order = X.copy(), np.arange(len(X))
        for r in range(n_repeats):
            rng.shuffle(order)
            shuffled[..., columns] = shuffled[order][..., columns]
            values[g, r] = score(X.copy()) - score(shuffled.copy())
    return values


def assert_same(result, expected, tolerance=1e-9):
    """Compare importances, and make sure that they are not all alike."""
    expected = getattr(expected, "importances", expected)
    assert expected.size == 1 or np.ptp(expected) > 0
    scale = max(1, np.abs(expected).max())
    assert_allclose(result.importances, expected, rtol=0, atol=tolerance * scale)


def assert_like_brute(model, X, y, algorithm, *, expect=None, tolerance=1e-9, **options):
    """The contract of every algorithm: the numbers of "brute", and their standard errors."""
    options = {"random_state": 0, "n_repeats": 3} | options
    # Most tests measure the training rows, whose errors would else be withheld.
    any_rows = mock.patch("permimp._engine.errors.note_on_training_rows", return_value="")
    with warnings.catch_warnings(), any_rows:
        warnings.filterwarnings("ignore", "Every importance is 0")
        fast = permutation_importance(model, X, y, algorithm=algorithm, **options)
        slow = permutation_importance(model, X, y, algorithm="brute", **options)
    pairs = [(fast[k], slow[k]) for k in slow] if isinstance(slow, dict) else [(fast, slow)]
    if not any(theirs.importances.any() for _, theirs in pairs):
        assert currently_in_test_context(), "this would compare zeros with zeros"
        reject()
    for ours, theirs in pairs:
        assert ours.algorithm == (expect or algorithm), ours.notes
        close = {"rtol": 0, "atol": tolerance * max(1, np.abs(theirs.importances).max())}
        assert_allclose(ours.importances, theirs.importances, **close)
        assert_allclose(ours.baseline, theirs.baseline, rtol=tolerance, atol=tolerance)
        if theirs.standard_error is not None:
            assert_allclose(ours.standard_error, theirs.standard_error, **close)
    return fast


def donors_of(sampler, X, group=(0,), **options):
    """Watch which row each row's values in the group come from, in each repeat."""
    seen, (first, *others) = [], group

    def scorer(model, shuffled, y):
        rest = np.setdiff1d(range(X.shape[1]), group)
        assert_array_equal(shuffled[:, rest], X[:, rest])
        donors = (shuffled[:, first, None] == X[:, first]).argmax(axis=1)
        assert_array_equal(shuffled[:, others], X[donors][:, others])
        seen.append(donors)
        return float(np.sum(donors == np.arange(len(X))))

    options = {"scoring": scorer, "feature_groups": [group], "random_state": 0} | options
    permutation_importance(lambda X: X, X, sampler=sampler, n_repeats=4, **options)
    return np.array(seen[-4:])


def one_of(*values):
    return st.sampled_from(values)


GROUPS = one_of(None, [[0, 1], 2, [3, 4]], [[0, 2], [2, 3], 0, 2, 1], [[1, 0]])


def draw_options(data, n_rows):
    repeats = data.draw(one_of(1, 3, 18, "exact"))
    rng = np.random.RandomState(0)
    return {
        "n_repeats": repeats,
        "feature_groups": data.draw(GROUPS),
        "sample_weight": rng.randint(0, 3, n_rows) if data.draw(st.booleans()) else None,
        "sampler": data.draw(
            one_of(None, None, samplers.Within(rng.randint(0, 9, n_rows)), samplers.Blocks(7))
        ),
    }


STROBL = np.array([5, 5, 2, 0, -5, -5, -2, 0, 0, 0, 0, 0.0])


def strobl(n, seed=0):
    """Twelve normal columns, of which the first four are correlated at 0.9."""
    rng = np.random.RandomState(seed)
    X = rng.randn(n, 12)
    X[:, :4] = np.sqrt(0.9) * rng.randn(n, 1) + np.sqrt(0.1) * X[:, :4]
    return X, X @ STROBL + 0.5 * rng.randn(n)


class Recorder(RegressorMixin, BaseEstimator):
    """Keeps what ``fit`` was given, and predicts the first column."""

    def fit(self, X, y, sample_weight=None, extra=None):
        self.seen_ = {"X": X, "sample_weight": sample_weight, "extra": extra}
        type(self).fits.append(self.seen_)
        return self

    def predict(self, X):
        return np.asarray(X)[:, 0]


Recorder.fits = []
