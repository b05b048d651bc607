"""The cells of ``Conditional``: rows for which the other columns predict the same of a group.

The default prediction is by least squares on terms that are chosen for the group. A term is a
column, a hinge of a column, a product of two of these, or a product of three columns. A *hinge* is
0 on one side of a knot and rises with the column on the other, so that a few can follow a curve.

That fit is not cross-validated. This makes its residuals uncorrelated with every term on exactly
the rows that are shuffled.
"""

from itertools import product
from math import comb
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse, stats
from sklearn.base import is_classifier
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.model_selection import KFold

from permimp._data import Encoding, factorize
from permimp._utils.arrays import Array, slices
from permimp._utils.seeds import seeded_clone

_N_FOLDS = 5
# Rounding keeps equal rows tied, in whatever order a matrix product adds its terms.
_PREDICTION_DIGITS = 7
_RESIDUAL_DIGITS = 6

# For the check of the prediction:
_CHECKED_ROWS = 2000
_FEWEST_TEST_ROWS = 20
_TINY_RESIDUAL = 1e-3  # in standard deviations of the group
_N_TREES = 10
_ROWS_PER_LEAF = 8
_COLUMNS_PER_SPLIT = 20
_CLEAR_SIGN = 2.5  # standard errors

# For least squares:
_MOST_ROWS = 10_000  # the terms are chosen on so many rows, and computed for so many at a time
_MOST_COLUMNS = 200
_MOST_TERMS = 20  # that are chosen, besides the columns themselves
_ROWS_PER_COLUMN = 5  # with fewer, using all the columns would fit the noise
_ROWS_PER_TERM = 10  # at least, for each term that is chosen
_MOST_IN_TRIPLES = 25  # columns, of which all products of three are tried
_SHORTLIST = 60  # candidates that are compared in one round
_DECILES = range(9)  # from 10% to 90%
_MEDIAN = 4
_KNOTS = _DECILES[::2]  # the deciles at which hinges are tried first
_ROUNDING = 1e-9  # a smaller sum of squares counts as 0
_TIE_DIGITS = 9  # candidates that agree to so many digits count as equal


def similar_rows(
    group: Array, *, encoding: Encoding, model: Any, cell_size: int, seed: int
) -> tuple[Array, Array]:
    """Give each row the number of its cell. The rows that are left over join the last cell.

    Also return each cell's mismatch: the share of the group's variance in it that the other columns
    predict. It is NaN if the prediction has missed some of the dependence.
    """
    targets, others = encoding.separate(group)
    order = np.random.RandomState(seed).permutation(len(targets))  # breaks ties
    if not (others.shape[1] and targets.shape[1] and len(targets) >= 2 * cell_size):
        cells = _cut_into_cells(np.zeros((len(targets), 1)), order, cell_size)
        return cells, np.zeros(cells.max() + 1)

    checked = order[:_CHECKED_ROWS]
    standardised = _unit_spread(targets - targets.mean(axis=0))
    if model is None:
        fitted, products = _fit_in_sample(others, standardised, order)
        predicted = fitted = fitted.round(_PREDICTION_DIGITS)
    else:
        predicted = _unit_spread(_predict_in_folds(model, others, targets, seed))
        products = np.zeros((len(checked), 0))
        centred = predicted - predicted.mean(axis=0)
        fitted = centred @ _inverse(centred.T @ centred) @ (centred.T @ standardised)
    cells = _cut_into_cells(predicted, order, cell_size)

    # What a shuffle moves is how a row differs from its cell, so that must be unpredictable.
    residuals = standardised - fitted
    stack = sparse.hstack if sparse.issparse(others) else np.hstack
    unexplained = _less_cell_means(residuals, cells)[checked].round(_RESIDUAL_DIGITS)
    if _is_predictable(stack([others[checked], products]), unexplained, seed):
        return cells, np.full(cells.max() + 1, np.nan)
    squares = np.square(_less_cell_means(fitted, cells)).sum(axis=1)
    spreads = np.bincount(cells, squares) / (np.bincount(cells) - 1)
    return cells, spreads / (spreads + residuals.var(axis=0).sum() + _ROUNDING)


def _less_cell_means(values: Array, cells: Array) -> Array:
    means = np.transpose([np.bincount(cells, column) for column in values.T])
    return values - (means / np.bincount(cells)[:, None])[cells]


def _cut_into_cells(predicted: Array, order: Array, cell_size: int) -> Array:
    cells = np.empty(len(order), dtype=np.int32)
    last_cell = max(len(order) // cell_size - 1, 0)
    ordered = _order_by_halving(predicted, order, cell_size)
    cells[ordered] = np.minimum(np.arange(len(order)) // cell_size, last_cell)
    return cells


def _unit_spread(values: Array) -> Array:
    return values / np.where(np.ptp(values, axis=0) > 0, values.std(axis=0), 1)


def _is_predictable(others: Any, residuals: Array, seed: int) -> bool:
    """Test whether extra trees, fitted on two thirds of these rows, predict the last third."""
    others = sparse.csr_matrix(others) if sparse.issparse(others) else others
    test, train = np.split(np.arange(len(residuals)), [len(residuals) // 3])
    if len(test) < _FEWEST_TEST_ROWS or residuals.std(axis=0).max() < _TINY_RESIDUAL:
        return False
    share = min(1.0, _COLUMNS_PER_SPLIT / others.shape[1])
    trees = ExtraTreesRegressor(
        _N_TREES, min_samples_leaf=_ROWS_PER_LEAF, max_features=share, random_state=seed
    )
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


class Factor(NamedTuple):
    """A column, or its hinge at one of its deciles."""

    column: int
    decile: int | None = None


Term = tuple[Factor, ...]  # the product of its factors; with none, it is the intercept


def _fit_in_sample(others: Any, targets: Array, order: Array) -> tuple[Array, Array]:
    """Return the fitted values of standardised ``targets``. ``order`` shuffles the rows.

    Also return the ranks of the chosen products in the checked rows, since trees seldom find one.
    """
    sample = np.sort(order[:_MOST_ROWS])
    columns = _screen(others[sample], targets[sample])
    basis = _Basis(_dense(others[sample][:, columns]))
    chosen = basis.choose(targets[sample])
    terms = _widen(chosen)
    parts = list(slices(len(targets), _MOST_ROWS))

    def design(rows: slice | Array, terms: list[Term] = terms) -> Array:
        return basis.design(terms, basis.standardise(_dense(others[rows][:, columns])))

    gram = np.zeros((len(terms), len(terms)))
    moments = np.zeros((len(terms), targets.shape[1]))
    for rows in parts:
        values = design(rows)
        gram += values.T @ values
        moments += values.T @ targets[rows]
    coefficients = _inverse(gram) @ moments
    products = design(order[:_CHECKED_ROWS], [term for term in chosen if len(term) > 1])
    return np.concatenate([design(rows) @ coefficients for rows in parts]), stats.rankdata(
        products, axis=0
    )


def _dense(values: Any) -> Array:
    return np.asarray(values.toarray() if sparse.issparse(values) else values, dtype=float)


def _inverse(gram: Array) -> Array:
    return np.linalg.pinv(gram, rcond=_ROUNDING / 100, hermitian=True)


def _screen(others: Any, targets: Array) -> Array:
    """Keep the columns that correlate most with the targets, as they are or squared."""
    if others.shape[1] <= _MOST_COLUMNS:
        return np.arange(others.shape[1])
    others = sparse.csc_array(others, dtype=float) if sparse.issparse(others) else others
    signals = np.hstack([targets, targets**2])
    signals = (signals - signals.mean(axis=0)) / np.maximum(signals.std(axis=0), _ROUNDING)
    scores = np.maximum(_gains(others, signals), _gains(others * others, signals))
    return np.sort(np.argsort(-scores, kind="stable")[:_MOST_COLUMNS])


def _gains(candidates: Any, residuals: Array) -> Array:
    """Return how much each candidate alone would lower a centred residual's sum of squares."""
    spread = (candidates * candidates).sum(axis=0) - candidates.sum(axis=0) ** 2 / len(residuals)
    return np.square(candidates.T @ residuals).max(axis=1) / np.maximum(spread, _ROUNDING)


def _widen(chosen: list[Term]) -> list[Term]:
    """Beside each product or hinge, add the other hinges of its columns.

    Each of those gains too little to be chosen, but together they follow a smooth curve.
    """
    terms = list(chosen)
    for term in chosen:
        columns = sorted({factor.column for factor in term})
        if len(columns) == 2:
            for (j, k), knot in product([columns, columns[::-1]], _KNOTS):
                terms += [(Factor(j),), (Factor(j, knot), Factor(k))]
        elif len(columns) == 1 and term != (Factor(columns[0]),):  # a square or a hinge
            plain = Factor(columns[0])
            terms += [(plain,), (plain, plain)]
            terms += [(Factor(plain.column, decile),) for decile in _DECILES]
    return list(dict.fromkeys(terms))


class _Basis:
    """Columns, their products and their hinges, on the scale of a sample of the rows."""

    def __init__(self, sample: Array) -> None:
        self._means = sample.mean(axis=0)
        self._scales = np.where(np.ptp(sample, axis=0) > 0, sample.std(axis=0), np.inf)
        self._sample = self.standardise(sample)
        places = len(sample) * np.arange(1, 10) // 10
        self._deciles = np.sort(self._sample, axis=0)[places]

    def standardise(self, values: Array) -> Array:
        return np.asfortranarray((values - self._means) / self._scales)

    def _hinge(self, values: Array, columns: Any, decile: int) -> Array:
        """Keep the side of the knot with fewer rows. The other is too like the column itself."""
        beyond = values[:, columns] - self._deciles[decile, columns]
        return np.maximum(beyond, 0) if decile >= _MEDIAN else np.minimum(beyond, 0)

    def design(self, terms: list[Term], values: Array) -> Array:
        design = np.ones((len(terms), len(values)))
        for row, term in zip(design, terms, strict=True):
            for column, decile in term:
                row *= values[:, column] if decile is None else self._hinge(values, column, decile)
        return design.T

    def _shortlist(self, residuals: Array) -> list[Term]:
        """Return the candidates that would each explain the most."""
        Z = self._sample
        width = Z.shape[1]
        singles = [Factor(j, knot) for knot in (None, *_KNOTS) for j in range(width)]
        gains = [_gains(Z, residuals)]
        gains += [_gains(self._hinge(Z, slice(None), knot), residuals) for knot in _KNOTS]

        # The same for the product of each pair of columns, without building all those products.
        first, second = np.triu_indices(width)
        spread = (Z * Z).T @ (Z * Z) - np.square(Z.T @ Z) / len(Z)
        fits = np.max([np.square((Z.T * residual) @ Z) for residual in residuals.T], axis=0)
        gains.append((fits / np.maximum(spread, _ROUNDING))[first, second])

        shortlist: list[Term] = []
        for k in np.argsort(-np.concatenate(gains), kind="stable")[:_SHORTLIST]:
            if k < len(singles):
                shortlist.append((singles[k],))
            else:
                pair = k - len(singles)
                shortlist.append((Factor(first[pair]), Factor(second[pair])))
        return shortlist + self._triples(residuals)

    def _triples(self, residuals: Array) -> list[Term]:
        """Return the product of three columns that would explain the most, if there is one.

        No part of such a product shows in the residuals, but their size follows that of each part.
        """
        sizes = np.abs(residuals) - np.abs(residuals).mean(axis=0)
        columns = np.argsort(-_gains(np.abs(self._sample), sizes), kind="stable")[:_MOST_IN_TRIPLES]
        Z = self._sample[:, np.sort(columns)]
        residual = residuals[:, np.square(residuals).sum(axis=0).argmax()]
        best: list[Term] = []
        most = 0.0
        for j in range(Z.shape[1] - 2):
            later = Z[:, j + 1 :]
            fits = np.square((later.T * (Z[:, j] * residual)) @ later)
            spread = np.square(later.T * Z[:, j]) @ np.square(later)
            gains = np.triu(fits / np.maximum(spread, _ROUNDING), 1).round(_TIE_DIGITS)
            if gains.max() > most:
                most = gains.max()
                pair = np.add(j + 1, np.unravel_index(gains.argmax(), gains.shape))
                best = [tuple(Factor(int(k)) for k in np.sort(columns)[[j, *pair]])]
        return best

    def choose(self, targets: Array) -> list[Term]:
        """Add the best terms in rounds, until none explains more than noise would.

        The columns themselves are all in from the start, unless they would fit the noise.
        """
        n_rows, width = self._sample.shape
        terms: list[Term] = [()]
        if _ROWS_PER_COLUMN * width <= n_rows:
            terms += [(Factor(j),) for j in range(width)]
        n_candidates = width * (width + 1) / 2 + len(_KNOTS) * width
        n_candidates += comb(min(width, _MOST_IN_TRIPLES), 3)
        # The best of so many useless candidates explains about this share by chance.
        least_share = 2 * np.log(n_candidates * targets.shape[1]) / n_rows
        most = len(terms) + min(n_rows // _ROWS_PER_TERM, _MOST_TERMS)
        while len(terms) < most:
            design = self.design(terms, self._sample)
            solve = _inverse(design.T @ design)
            residuals = targets - design @ (solve @ (design.T @ targets))
            shortlist = self._shortlist(residuals)
            # Only the part of a candidate that the terms so far do not explain can add anything.
            candidates = self.design(shortlist, self._sample)
            candidates -= design @ (solve @ (design.T @ candidates))
            picked = _forward(candidates, residuals, least_share)
            if not picked:
                break
            terms += [shortlist[k] for k in picked[: most - len(terms)]]
        return terms


def _forward(candidates: Array, residuals: Array, least_share: float) -> list[int]:
    """Pick candidates in turn, while one explains ``least_share`` of what is left of a target."""
    gram = candidates.T @ candidates
    moments = candidates.T @ residuals
    left = np.square(residuals).sum(axis=0)
    tiny = _ROUNDING * len(residuals)
    picked: list[int] = []
    while True:
        sizes = np.where(gram.diagonal() > tiny, gram.diagonal(), np.inf)
        falls = moments**2 / sizes[:, None]
        shares = (falls / np.where(left > tiny, left, np.inf)).max(axis=1)
        best = int(shares.round(_TIE_DIGITS).argmax())  # of equal candidates, the first
        if shares[best] < least_share:
            return picked
        picked.append(best)
        # Take the picked candidate out of the targets and out of the other candidates.
        left = left - falls[best]
        slopes = gram[:, best, None] / sizes[best]
        gram = gram - slopes * gram[best]
        moments = moments - slopes * moments[best]
