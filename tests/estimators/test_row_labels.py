"""In folds too, each label in ``groups`` is one unit of evidence."""

import numpy as np
import pytest
from helpers import assert_same
from numpy.testing import assert_allclose
from sklearn import config_context
from sklearn.linear_model import Ridge
from sklearn.model_selection import GroupKFold, cross_validate

from permimp import (
    PermutationImportance,
    RecursiveSelector,
    drop_column_importance,
    permutation_importance,
)
from permimp._data import RowLabels
from permimp._estimators.recursive import FoldCurve, choose_size

PATIENTS = np.random.RandomState(0).permutation(np.repeat(np.arange(40), 25))
FOLDS = list(GroupKFold(5).split(PATIENTS, groups=PATIENTS))


def panel(seed, n_noise=20):
    """Two real columns, and then noise columns that are constant for each patient."""
    rng = np.random.RandomState(seed)
    X = rng.randn(40, 2 + n_noise)[PATIENTS]
    X[:, 1] = rng.randn(len(X))
    return X, 2 * X[:, 0] + X[:, 1] + rng.randn(40)[PATIENTS] + rng.randn(len(X))


def test_a_panel_keeps_almost_no_noise():
    selector = PermutationImportance(Ridge(), cv=FOLDS, alpha=0.05, n_repeats=3, random_state=0)
    by_row = np.array([selector.fit(*panel(seed)).support_ for seed in range(4)])
    by_label = np.array([selector.fit(*panel(seed), groups=PATIENTS).support_ for seed in range(4)])
    assert by_label[:, :2].mean() > 0.9
    assert by_label[:, 2:].sum(axis=1).mean() < 0.5
    assert by_row[:, 2:].sum(axis=1).mean() > 2


def by_selector(X, y, **labels):
    return PermutationImportance(Ridge(), cv=FOLDS, random_state=0).fit(X, y, **labels).result_


def by_refits(X, y, **labels):
    return drop_column_importance(Ridge(), X, y, cv=FOLDS, **labels)


def by_given_folds(X, y, **labels):
    returned = {"return_estimator": True, "return_indices": True}
    # With routing on, scikit-learn 1.6.0 fails if ``params`` is None.
    folds = cross_validate(Ridge(), X, y, cv=FOLDS, params={}, **returned)
    return permutation_importance(folds, X, y, random_state=0, **labels)


def by_prefit_model(X, y, **labels):
    selector = PermutationImportance(Ridge().fit(X, y), cv="prefit", random_state=0)
    return selector.fit(X, y, **labels).result_


@pytest.mark.parametrize("measure", [by_selector, by_refits, by_given_folds, by_prefit_model])
def test_labels_widen_the_errors_and_change_no_importance(measure):
    X, y = panel(0, n_noise=2)
    by_row = measure(X, y)
    by_label = measure(X, y, groups=PATIENTS)
    assert_same(by_label, by_row)
    assert (by_label.standard_error > 2 * by_row.standard_error)[[0, 2, 3]].all()
    with config_context(enable_metadata_routing=True):
        assert_allclose(measure(X, y, groups=PATIENTS).standard_error, by_label.standard_error)


def test_the_size_is_chosen_with_one_error_over_the_labels():
    """A gain of 0.1 that varies by patient is clear among rows, and in doubt among patients."""
    gains = 0.1 + np.tile([-1.0, 1.0], 20)[PATIENTS]
    losses = np.array([5 + gains, np.full(len(gains), 5.0)])
    curves = [
        FoldCurve("loss", -losses[:, test].mean(axis=1), test, losses[:, test], np.ones(len(test)))
        for _, test in FOLDS
    ]
    assert choose_size(curves, "smallest") == 1
    assert choose_size(curves, "smallest", RowLabels.check(PATIENTS)) == 0


def test_recursive_elimination_on_a_panel():
    selector = RecursiveSelector(Ridge(), cv=GroupKFold(4), step=0.5, n_repeats=2, random_state=0)
    selector.fit(*panel(0, n_noise=6), groups=PATIENTS)
    assert selector.get_support(indices=True).tolist() == [0, 1]


@pytest.mark.parametrize("make", [PermutationImportance, RecursiveSelector])
@pytest.mark.parametrize(
    ("labels", "message"),
    [(PATIENTS[1:], "groups has 999"), (np.where(PATIENTS, PATIENTS, np.nan), "groups.*missing")],
)
def test_bad_labels(make, labels, message):
    with pytest.raises(ValueError, match=message):
        make(Ridge()).fit(*panel(0), groups=labels)
