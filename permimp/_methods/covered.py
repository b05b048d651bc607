"""Permutation importance, with the part that other columns cover added back."""

from functools import partial
from itertools import product
from typing import Any

import numpy as np
from scipy import optimize, stats
from sklearn.covariance import ledoit_wolf

from permimp._data import Dataset, as_array, factorize
from permimp._data.association import column_numbers
from permimp._engine.inputs import CheckedInputs
from permimp._engine.measurement import Measurement, check_baselines, measure
from permimp._engine.reporting import deliver, meaning_of
from permimp._results.records import Errors
from permimp._utils.arrays import Array
from permimp._utils.checks import check_count, check_size
from permimp._utils.seeds import as_random_state
from permimp._utils.workers import Workers
from permimp.samplers._draws import Listed

_QUANTITY = "{drop} in {metric}, with the covered part added back"
_NO_ERRORS = (
    "Covered importance is a heuristic. Use permutation_importance with "
    "feature_groups=correlated_groups for intervals and p-values."
)
_POOR_FIT = (
    "The importances follow the information in each group only loosely (R² {:.2f}), so the part "
    "that was added back is rough."
)
_LEAST_FIT = 0.5
_N_PARTS = 8
_LEAST_ROWS = 5  # of a part
_MOST_COLUMNS = 2000


def covered_importance(
    estimator: Any,
    X: Any,
    y: Any,
    *,
    scoring: Any = None,
    n_repeats: int = 5,
    sample_weight: Any = None,
    feature_groups: Any = None,
    feature_names: Any = None,
    algorithm: str = "auto",
    n_jobs: int | None = None,
    random_state: Any = None,
    verbose: int = 0,
) -> Any:
    """Measure permutation importance, and add back what correlated columns hide.

    A Gaussian model of the ranks tells how much of a group's information about y the other columns
    cover. A fit over all groups turns that into the units of the metric. It is a heuristic, for
    numeric columns and a numeric or binary y. The arguments are those of
    ``permutation_importance``.

    Returns
    -------
    ImportanceResult
        With one column for each of 8 parts of the rows, and no p-values. For several metrics, a
        dict of them.

    Examples
    --------
    >>> import numpy as np
    >>> from permimp import covered_importance
    >>> X = np.random.RandomState(0).randn(2000, 3)
    >>> X[:, 1] = X[:, 0] + 0.1 * X[:, 1]  # a near copy, which the model does not use
    >>> def price(X):
    ...     return X[:, 0] + X[:, 2]
    >>> y = price(X) + np.random.RandomState(1).randn(2000)
    >>> result = covered_importance(price, X, y, scoring="r2", random_state=0)
    >>> (result.importances_mean > 0.1).tolist()
    [True, True, True]
    """
    check_count("n_repeats", n_repeats)
    data = Dataset.check(X, y, sample_weight, feature_names)
    rng = as_random_state(random_state)
    inputs = CheckedInputs.of(estimator, data, scoring, feature_groups, Workers(n_jobs, verbose))
    groups = list(inputs.groups.values())
    check_size("n_repeats", max(len(groups), data.table.n_rows), n_repeats)
    scores = _normal_scores(data, inputs.model.is_classifier)
    parts = _parts(data, scores[:, -1], rng)
    information = _Information(scores)
    weights = np.ones(len(scores)) if data.weights is None else data.weights
    means = np.array([information.means(columns, parts, weights) for columns in groups])

    donors = np.tile(np.arange(len(scores), dtype=np.int32), (1, n_repeats, 1))
    for rows, drawn in product(parts, donors[0]):
        drawn[rows] = rng.permutation(rows)
    measurement, plain_drops = measure(
        inputs,
        partial(_drops_by_part, parts=parts, donors=donors),
        n_trials=len(groups) * n_repeats,
        algorithm=algorithm,
    )
    results = []
    for metric, plain in zip(measurement.metrics, plain_drops, strict=True):
        covered, fit = _add_back(plain, means)
        notes = [_POOR_FIT.format(fit)] if fit < _LEAST_FIT else []
        meaning = meaning_of(metric, quantity=_QUANTITY, column="part", best=None)
        errors = Errors(missing_because=_NO_ERRORS)
        results.append(
            measurement.result(metric, covered, notes=notes, meaning=meaning, errors=errors)
        )
    return deliver(results, scoring)


def _drops_by_part(measurement: Measurement, parts: list[Array], donors: Array) -> list[Array]:
    """Return each metric's drops, as groups × parts."""
    return [
        (_from_row_losses if metric.by_row else _from_scores)(measurement, k, parts, donors)
        for k, metric in enumerate(measurement.metrics)
    ]


def _from_row_losses(measurement: Measurement, k: int, parts: list[Array], donors: Array) -> Array:
    """Return metric k's drops as groups × parts. R² keeps the variance of all the rows."""
    metric = measurement.metrics[k]
    inputs = measurement.inputs
    groups = list(inputs.groups.values())
    (summary,) = measurement.score(
        groups, Listed(donors), inputs.workers, metrics=[metric], per_row=True
    )
    rises = summary.rises
    assert rises is not None
    assert metric.by_row is not None
    weighted = rises * metric.by_row.weights * len(parts) / rises.shape[1]
    return np.column_stack([weighted[:, rows].sum(axis=1) for rows in parts])


def _from_scores(measurement: Measurement, k: int, parts: list[Array], donors: Array) -> Array:
    """The same for a metric that needs all the rows of a part at once."""
    algorithm = measurement.algorithm
    inputs = measurement.inputs
    drops = []
    y = as_array(inputs.data.y).ravel()
    if any(len(np.unique(y[rows])) < 2 for rows in parts):
        raise ValueError(
            f"covered_importance scores {measurement.metrics[k].name!r} on {_N_PARTS} parts of the "
            "rows, and y is constant in one. Pass more rows of the rare class, or use an average "
            'of per-row losses, such as "neg_log_loss".'
        )
    for rows in inputs.workers.track(parts, len(parts)):
        metrics = check_baselines([measurement.scoring.bind(algorithm.baseline(rows), rows)[k]])
        (summary,) = measurement.score(
            list(inputs.groups.values()),
            Listed(donors[..., rows]),
            inputs.workers.quiet,
            metrics=metrics,
            rows=rows,
        )
        drops.append(summary.drops.mean(axis=1))
    return np.column_stack(drops)


def _normal_scores(data: Dataset, classifies: bool) -> Array:
    """Return the ranks of X, and last of y, as standard normal values. A missing value is 0."""
    table = data.table
    y = as_array(data.y).ravel()
    if table.n_columns > _MOST_COLUMNS:
        raise ValueError(
            f"covered_importance takes at most {_MOST_COLUMNS:,} columns, and X has "
            f"{table.n_columns:,}. Select some first."
        )
    two_valued = len(y) == table.n_rows and factorize(y).max() == 1
    numeric = len(y) == table.n_rows and y.dtype.kind in "fiu" and not classifies
    if not (two_valued or numeric):
        raise ValueError("covered_importance needs y to be one numeric or binary target.")
    target = factorize(y) if two_valued else y
    scores = np.empty((table.n_rows, table.n_columns + 1))
    for j, name in enumerate([*data.names, "y"]):
        numbers = column_numbers(table, j) if j < table.n_columns else target
        if numbers is None or numbers.ndim > 1:
            raise ValueError(
                f"covered_importance needs numeric columns, and {name!r} is not. Encode it, or "
                "use permutation_importance with correlated_groups(X, categories=True)."
            )
        ranks = stats.rankdata(numbers, nan_policy="omit")
        scores[:, j] = np.nan_to_num(stats.norm.ppf(ranks / (np.isfinite(ranks).sum() + 1)))
    return scores - scores.mean(axis=0)


def _parts(data: Dataset, target: Array, rng: np.random.RandomState) -> list[Array]:
    """Deal out the rows that have weight, so that each part gets its share of both classes."""
    rows = rng.permutation(len(target))
    rows = rows if data.weights is None else rows[data.weights[rows] > 0]
    if len(rows) < _N_PARTS * _LEAST_ROWS:
        raise ValueError(
            f"covered_importance needs at least {_N_PARTS * _LEAST_ROWS} rows; got {len(rows)}."
        )
    if len(np.unique(target)) == 2:
        rows = rows[np.argsort(target[rows], kind="stable")]
    return [np.sort(rows[part::_N_PARTS]) for part in range(_N_PARTS)]


class _Information:
    """What some columns tell about the last one, row by row, in a Gaussian fit."""

    def __init__(self, scores: Array) -> None:
        self._scores = scores
        self._covariance = ledoit_wolf(scores, assume_centered=True)[0]
        self._precision = np.linalg.pinv(self._covariance, hermitian=True)
        self._solved = scores @ self._precision

    def means(self, group: Array, parts: list[Array], weights: Array) -> Array:
        """Return four means for each part of the rows.

        The first two are the positive and the negative part of what the group tells about y. The
        last two are the same for the share of that which the other columns cover, negated.
        """
        y = self._scores[:, -1]
        covariance = self._covariance
        precision = self._precision
        inside = np.ix_(group, group)
        errors = self._solved[:, -1]

        # The log density of y, given no column, the group, all other columns, and all columns.
        given_none = _log_density(y, covariance[-1, -1])
        slopes = np.linalg.lstsq(covariance[inside], covariance[group, -1], rcond=None)[0]
        variance = covariance[-1, -1] - covariance[-1, group] @ slopes
        given_group = _log_density(y - self._scores[:, group] @ slopes, variance)
        shift = np.linalg.lstsq(precision[inside], precision[group, -1], rcond=None)[0]
        rest = precision[-1, -1] - precision[-1, group] @ shift
        given_others = _log_density((errors - self._solved[:, group] @ shift) / rest, 1 / rest)
        given_all = _log_density(errors / precision[-1, -1], 1 / precision[-1, -1])

        own = given_group - given_none
        covered = own - (given_all - given_others)
        terms = np.c_[own.clip(0), own.clip(max=0), -covered.clip(0), -covered.clip(max=0)]
        return np.array([np.average(terms[rows], axis=0, weights=weights[rows]) for rows in parts])


def _log_density(errors: Array, variance: float) -> Array:
    return -(errors**2 / variance + np.log(variance)) / 2


def _add_back(plain: Array, means: Array) -> tuple[Array, float]:
    """Return the covered importances, as groups × parts, and the R² of the fit behind them."""
    finite = np.isfinite(plain)
    factors, missed = optimize.nnls(means[finite], plain[finite])
    total = plain[finite].var() * finite.sum()
    return plain - factors[2] * means[..., 2], 1 - missed**2 / total if total else 0.0
