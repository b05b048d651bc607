"""Which columns can be predicted from which others."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse
from scipy.stats import rankdata
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

from permimp._algorithms import ALGORITHMS
from permimp._data import Dataset, Groups, Table, as_table, resolve_groups
from permimp._data.association import column_numbers
from permimp._data.groups import check_disjoint
from permimp._engine.inputs import CheckedInputs
from permimp._engine.measurement import measure
from permimp._engine.reporting import make_result
from permimp._refitting.fitting import Trainer, check_refittable, is_classifier
from permimp._refitting.folds import default_folds
from permimp._refitting.loop import fit_subset
from permimp._results.importance import ImportanceResult
from permimp._results.records import Errors, Meaning
from permimp._utils.arrays import Array
from permimp._utils.checks import check_choice, check_count, check_size
from permimp._utils.memory import budget
from permimp._utils.seeds import draw_seed
from permimp._utils.workers import Workers
from permimp.samplers._draws import shuffles

_LEAST_ROWS = 10
_N_FOLDS = 3  # of which one is held out
_N_TREES = 30
_FLOAT32_BYTES = 4
_FAR_FROM_ZERO = 100  # times the range of a column
_SPREAD_EXPONENT = 20  # a predicted column gets a range of about 2 to this power
_MOST_CLASSES = 30  # the rarer levels of a predicted column count as one
_MOST_TREE_ROWS = 5000


def feature_dependence(
    X: Any,
    *,
    estimator: Any = None,
    n_repeats: int = 5,
    groups: Any = None,
    feature_groups: Any = None,
    feature_names: Any = None,
    algorithm: str = "auto",
    n_jobs: int | None = None,
    random_state: Any = None,
    verbose: int = 0,
) -> dict[str, ImportanceResult]:
    """Predict each column from the others, and measure which of those the prediction needs.

    Unlike a correlation matrix, this finds dependence that is not monotonic, that takes several
    columns, or that involves text. The score, on a held-out third of the rows, is R² for a
    number. For a category it is the accuracy above that of the commonest level, scaled to at most
    1. A group's score is the mean over its columns. The other arguments are those of
    ``permutation_importance``.

    Parameters
    ----------
    estimator : estimator, optional
        A regressor to predict the numeric columns with, or a classifier for the others. It gets
        the columns as they are in X. The default is a small random forest, which takes text and
        missing values.
    groups : array-like, optional
        A label for each row, such as a patient. Each label is held out whole. Without labels, runs
        of neighbouring rows are, as in the default folds of ``PermutationImportance``.

    Returns
    -------
    dict
        From each group's name to the importance of the other groups for predicting it.
        ``baseline`` says how well it can be predicted, and is NaN for a constant column.
        ``plot_comparison(results, kind="heatmap")`` draws the matrix.

    Examples
    --------
    >>> import numpy as np
    >>> from permimp import feature_dependence
    >>> X = np.random.RandomState(0).randn(300, 3)
    >>> X[:, 2] = X[:, 0] ** 2  # it is not correlated with x0
    >>> result = feature_dependence(X, random_state=0)["x2"]
    >>> result.baseline > 0.5, result.names[result.importances_mean.argmax()]
    (True, 'x0')
    """
    check_count("n_repeats", n_repeats)
    check_choice("algorithm", algorithm, ALGORITHMS)
    if estimator is not None:
        check_refittable(estimator)
    data = Dataset.check(X, feature_names=feature_names, groups=groups)
    workers = Workers(n_jobs, verbose)
    measured = resolve_groups(feature_groups, data.table, data.names)
    check_disjoint(measured, data.names)
    check_size("n_repeats", len(measured), len(measured), n_repeats)
    if len(measured) < 2 or data.table.n_rows < _LEAST_ROWS or not data.table.is_matrix:
        raise ValueError(
            f"feature_dependence needs a table with at least 2 columns or groups and {_LEAST_ROWS} "
            f"rows; got {len(measured)} and {data.table.n_rows}."
        )
    seed = draw_seed(random_state)
    encoded = replace(data, table=_encoded(data.table, seed))
    dependence = _Dependence(data, encoded, measured, estimator, n_repeats, seed, algorithm)
    return dict(zip(measured, workers.map(dependence.result, [*measured]), strict=True))


def _levels(table: Table, j: int, seed: int) -> Array:
    """Number a column's labels from the commonest, in the same way for any container.

    Ties are broken at random. Otherwise the number of an identifier would follow the row's
    position, and so predict any column by which the table is sorted.
    """
    codes = table.codes(np.array([j]))
    lots = np.random.default_rng(seed).random(len(codes))[np.unique(codes, return_index=True)[1]]
    return np.argsort(np.lexsort([lots, -np.bincount(codes)]))[codes]


def _encoded(table: Table, seed: int) -> Table:
    """Return X as trees take it. Ranks lose nothing, and are never too large for float32."""
    columns = (_encoded_column(table, j, seed) for j in range(table.n_columns))
    if table.is_sparse and _FLOAT32_BYTES * table.n_rows * table.n_columns > budget():
        # Counted from the rank of 0, the ranks are as sparse as X.
        zeros = (np.argmax(table.column(j) == 0) for j in range(table.n_columns))
        shifted = (ranks - ranks[zero] for ranks, zero in zip(columns, zeros, strict=True))
        return as_table(sparse.vstack([sparse.csr_matrix(ranks) for ranks in shifted]).T.tocsr())
    encoded = np.empty((table.n_rows, table.n_columns), dtype=np.float32)
    for j, column in enumerate(columns):
        encoded[:, j] = column
    return as_table(encoded)


def _encoded_column(table: Table, j: int, seed: int) -> Array:
    numbers = column_numbers(table, j)
    return _levels(table, j, seed) if numbers is None else rankdata(numbers, nan_policy="omit")


def _near_unit_size(y: Array, rows: Array) -> Array:
    """A tree takes a tiny variance for none, and loses the variance of numbers far from 0.

    Dividing by a power of two changes no digit, so it changes no split in an ordinary column.
    """
    spread = np.ptp(y[rows])
    if np.abs(y[rows]).min() > _FAR_FROM_ZERO * spread:
        y = y - np.median(y[rows])
    return np.ldexp(y, _SPREAD_EXPONENT - np.frexp(spread)[1])


@dataclass(frozen=True)
class _Dependence:
    data: Dataset
    encoded: Dataset
    groups: Groups
    estimator: Any
    n_repeats: int
    seed: int
    algorithm: str

    def result(self, name: str) -> ImportanceResult:
        others = {key: columns for key, columns in self.groups.items() if key != name}
        found = [*filter(None, (self._measure(j, name, others) for j in self.groups[name]))]
        notes = [] if found else [f"{name!r} is constant or nearly empty, so nothing predicts it."]
        nothing = np.nan, np.zeros((len(others), self.n_repeats)), "none"
        scores, drops, algorithms = zip(*found or [nothing], strict=True)
        return make_result(
            others,
            np.mean(drops, axis=0),
            baseline=float(np.mean(scores)),
            scoring="predictability",
            algorithm=", ".join(dict.fromkeys(algorithms)),
            notes=notes,
            meaning=Meaning(best=1.0),
            errors=Errors(
                missing_because="It comes from one fit on one split. For intervals, use "
                "PermutationImportance with the column as y."
            ),
        )

    def _split(self, y: Array, rows: Array, is_category: bool) -> tuple[Array, Array] | None:
        """Return the first of the default folds in both of whose parts y varies, if any."""
        if len(rows) < _LEAST_ROWS:
            return None
        target = replace(self.data, y=y).take(rows, table=as_table(y[rows, None]))
        kind = RandomForestClassifier() if is_category else None
        for train, test in default_folds(kind, target, _N_FOLDS, np.random.RandomState(self.seed)):
            if np.ptp(y[rows[train]]) and np.ptp(y[rows[test]]):
                return rows[train], rows[test]
        return None

    def _measure(self, j: int, name: str, others: Groups) -> tuple[float, Array, str] | None:
        """Return the score and the drops for column j, unless it does not vary."""
        table = self.data.table
        numbers = column_numbers(table, j)
        is_category = numbers is None
        y = _levels(table, j, self.seed).clip(max=_MOST_CLASSES) if numbers is None else numbers
        rows = np.flatnonzero(np.isfinite(y) & ~table.is_missing(j))
        split = self._split(y, rows, is_category)
        if split is None:
            return None
        train, test = split

        model = self.estimator
        data = self.data
        if model is None or is_classifier(model) != is_category:
            forest = RandomForestClassifier if is_category else RandomForestRegressor
            most = min(len(train), _MOST_TREE_ROWS)
            model = forest(_N_TREES, min_samples_leaf=3, max_features=0.5, max_samples=most)
            data = self.encoded
            y = y if is_category else _near_unit_size(y, rows)
        trainer = Trainer(model, replace(data, y=y), {}).seeded(self.seed)
        kept = np.setdiff1d(np.arange(table.n_columns), self.groups[name])
        fitted, subset = fit_subset(trainer, kept, train)

        scoring = "accuracy" if is_category else "r2"
        placed = subset.place(others)
        inputs = CheckedInputs.of_groups(
            fitted, subset.take(trainer.data, test), scoring, placed, Workers()
        )
        draws = shuffles(len(test), self.n_repeats, self.seed)
        measurement, drops = measure(
            inputs,
            lambda each: each.drops([*placed.values()], draws, Workers())[0],
            n_trials=len(placed) * self.n_repeats,
            algorithm=self.algorithm,
        )
        chance = np.bincount(y[test]).max() / len(test) if is_category else 0
        score = (measurement.metrics[0].baseline - chance) / (1 - chance)
        return score, drops / (1 - chance), measurement.algorithm.name
