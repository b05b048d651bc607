"""The cells of ``Conditional``: rows for which the other columns predict the same of a group."""

from typing import Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.model_selection import KFold

from permimp._data import Encoding, factorize
from permimp._utils.arrays import Array
from permimp._utils.seeds import seeded_clone
from permimp.samplers._regression import fit_in_sample

_N_FOLDS = 5
# Rounding keeps equal rows tied, in whatever order a matrix product adds its terms.
_PREDICTION_DIGITS = 7
_RESIDUAL_DIGITS = 6

# For the check of the default fit:
_CHECKED_ROWS = 2000
_FEWEST_TEST_ROWS = 20
_TINY_RESIDUAL = 1e-3  # in standard deviations of the group
_N_TREES = 10
_COLUMNS_PER_SPLIT = 20
_CLEAR_SIGN = 3  # standard errors


def similar_rows(
    group: Array, *, encoding: Encoding, model: Any, cell_size: int, seed: int
) -> tuple[Array, bool]:
    """Give each row the number of its cell. The rows that are left over join the last cell.

    Also tell whether the default prediction has missed some of the dependence.
    """
    targets, others = encoding.separate(group)
    order = np.random.RandomState(seed).permutation(len(targets))  # breaks ties
    predicted = np.zeros((len(targets), 1))
    missed = False
    if others.shape[1] and targets.shape[1] and len(targets) >= 2 * cell_size:
        if model is None:
            targets = _unit_spread(targets - targets.mean(axis=0))
            predicted = fit_in_sample(others, targets, order).round(_PREDICTION_DIGITS)
            residuals = (targets - predicted).round(_RESIDUAL_DIGITS)
            missed = _is_predictable(others, residuals, order, seed)
        else:
            predicted = _unit_spread(_predict_in_folds(model, others, targets, seed))
    cells = np.empty(len(order), dtype=np.int32)
    ordered = _order_by_halving(predicted, order, cell_size)
    last_cell = max(len(order) // cell_size - 1, 0)
    cells[ordered] = np.minimum(np.arange(len(order)) // cell_size, last_cell)
    return cells, missed


def _unit_spread(values: Array) -> Array:
    return values / np.where(np.ptp(values, axis=0) > 0, values.std(axis=0), 1)


def _is_predictable(others: Any, residuals: Array, order: Array, seed: int) -> bool:
    """Test whether extra trees, fitted on two thirds of some rows, predict the last third."""
    checked = order[:_CHECKED_ROWS]
    test, train = np.split(checked, [len(checked) // 3])
    if len(test) < _FEWEST_TEST_ROWS or residuals.std(axis=0).max() < _TINY_RESIDUAL:
        return False
    share = min(1.0, _COLUMNS_PER_SPLIT / others.shape[1])
    trees = ExtraTreesRegressor(_N_TREES, min_samples_leaf=3, max_features=share, random_state=seed)
    trees.fit(others[train], residuals[train, 0] if residuals.shape[1] == 1 else residuals[train])
    predicted = trees.predict(others[test]).reshape(len(test), -1)
    # The mean of these is the covariance of the predictions and the residuals.
    products = ((predicted - predicted.mean(axis=0)) * residuals[test]).sum(axis=1)
    return bool(products.sum() > _CLEAR_SIGN * np.sqrt(len(test) * products.var()))


def _predict_in_folds(model: Any, others: Any, targets: Array, seed: int) -> Array:
    if is_classifier(model):
        targets = factorize(targets)
    splitter = KFold(min(_N_FOLDS, len(targets)), shuffle=True, random_state=seed)
    predictions = []
    rows = []
    for train, test in splitter.split(targets):
        predictions.append(_predict(seeded_clone(model, seed), others, targets, train, test))
        rows.append(test)
    return np.concatenate(predictions)[np.argsort(np.concatenate(rows))]


def _predict(model: Any, X: Any, targets: Array, train: Array, test: Array) -> Array:
    X_train = X[train]
    X_test = X[test]
    y = targets[train]
    if is_classifier(model):
        probabilities = np.zeros((X_test.shape[0], targets.max() + 1))
        model.fit(X_train, y)
        probabilities[:, model.classes_] = model.predict_proba(X_test)
        return probabilities
    return np.column_stack([model.fit(X_train, target).predict(X_test) for target in y.T])


def _order_by_halving(points: Array, rows: Array, cell_size: int) -> Array:
    """Order the rows so that the points in each run of ``cell_size`` are near each other.

    Sort them along the direction in which they spread most, and do the same in each half.
    """
    n_cells = len(rows) // cell_size
    if n_cells < 2:
        return rows
    widest = points[rows].var(axis=0).argmax()
    rows = rows[np.argsort(points[rows, widest], kind="stable")]
    if points.shape[1] == 1:
        return rows
    halves = np.split(rows, [n_cells // 2 * cell_size])
    return np.concatenate([_order_by_halving(points, half, cell_size) for half in halves])
