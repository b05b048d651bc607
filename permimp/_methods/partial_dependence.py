"""Partial dependence: how the mean output varies with a group, as a curve or a surface."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from permimp._data import Dataset, Groups, Table, as_table, resolve_groups
from permimp._data.column_values import ColumnValues, is_flat
from permimp._engine.attempt import check_shuffled_outputs
from permimp._engine.reporting import deliver, make_result
from permimp._methods.outputs import (
    RESPONSE_METHODS,
    Observation,
    check_predictions,
    find_method,
    for_every_row,
    observe,
    under_one_bar,
    with_numbers,
)
from permimp._models.model import as_model
from permimp._results.importance import ImportanceResult
from permimp._results.records import CurveDetails, Errors, Meaning
from permimp._scoring.tallies.outputs import Curve, Curves, MeanOverRows, weighted_std
from permimp._utils.arrays import Array, slices
from permimp._utils.checks import check_choice, check_count, check_size
from permimp._utils.memory import Share, items_per_chunk
from permimp._utils.workers import Workers
from permimp.samplers._draws import Draws, EveryDonor

_FOR_CLASSIFIERS = ("predict_proba", "decision_function", "predict")
_FOR_OTHERS = ("predict", "decision_function")

_MOST_POINTS = 200  # that are kept of an exact curve
_DECILES = np.linspace(0.1, 0.9, 9)
_CENTRAL_RANGE = np.array([0.025, 0.975])

_USUAL_SIZE = 20  # values of each column

Surface = tuple[Array, Array, Array]


def partial_dependence_importance(
    estimator: Any,
    X: Any,
    y: Any = None,
    *,
    response_method: str = "auto",
    grid_resolution: int | None = None,
    sample_weight: Any = None,
    feature_groups: Any = None,
    feature_names: Any = None,
    algorithm: str = "auto",
    n_jobs: int | None = None,
    verbose: int = 0,
) -> ImportanceResult:
    """Measure the standard deviation of each group's partial dependence, over the rows' values.

    With several classes or targets, it is averaged over them. ``y`` is not used. The other
    arguments are those of ``permutation_importance``.

    Parameters
    ----------
    response_method : {"auto", "predict_proba", "decision_function", "predict"}
        ``"auto"`` takes the first of these that a classifier has, and else ``predict``. Labels
        become an indicator for each class.
    grid_resolution : int, optional
        Use only this many quantiles of each number, or of the commonest levels. The importance is
        then an estimate. By default every distinct value is used.
    algorithm : str, default="auto"
        As in ``permutation_importance``. ``"brute"`` only ever calls the model.

    Returns
    -------
    ImportanceResult
        With one column, in the units of the response. ``curves`` has the partial dependence of
        each group of one column, and ``surfaces`` that of each group of two. Draw them with
        ``plot(kind="curves")`` and ``plot(kind="surface")``.

    Examples
    --------
    >>> from permimp import partial_dependence_importance
    >>> def price(X):
    ...     return 3.0 * X[:, 0] + X[:, 1]
    >>> result = partial_dependence_importance(price, [[0, 0], [0, 2], [2, 0], [2, 2]])
    >>> result.importances_mean
    array([3., 1.])
    >>> result.curves["x0"]
    (array([0, 2]), array([1., 7.]))
    """
    check_choice("response_method", response_method, RESPONSE_METHODS)
    check_count("grid_resolution", grid_resolution, 2, also=[None])
    workers = Workers(n_jobs, verbose)
    data = Dataset.check(X, y, sample_weight, feature_names)
    table = data.table
    groups = resolve_groups(feature_groups, table, data.names)
    model = as_model(estimator, table)
    preferred = _FOR_CLASSIFIERS if model.is_classifier else _FOR_OTHERS
    model, method = with_numbers(model, find_method(model, response_method, preferred), table)

    weights = np.ones(table.n_rows) if data.weights is None else data.weights
    weights = weights / weights.sum()
    grids = [_make_grid(table, columns, weights, grid_resolution) for columns in groups.values()]
    exact = grid_resolution is None
    n_donors = len(groups) * table.n_rows if exact else sum(len(grid.donors) for grid in grids)
    n_predictions = n_donors * table.n_rows

    def find_curves(observation: Observation) -> list[Curve]:
        if not (exact or observation.algorithm.hints.cheap_pairs):
            check_predictions(n_predictions, "Lower grid_resolution, or pass a sample of the rows.")
        find = _exact_curves if exact else _curves_on_grids
        curves = find(observation, groups, grids, weights, workers)
        top = np.argmax([curve.std.mean() for curve in curves])
        check_shuffled_outputs(observation.algorithm, list(groups.values())[top])
        return curves

    observation, found = observe(
        model, table, method, find_curves, n_predictions=n_predictions, algorithm=algorithm
    )
    surfaces, surface_notes = _find_surfaces(
        observation,
        groups,
        weights,
        size=grid_resolution,
        algorithm=algorithm,
        workers=workers.quiet,
    )

    response = observation.response
    mean_output = weights @ observation.outputs
    curves = {}
    details = {}
    for name, grid, curve in zip(groups, grids, found, strict=True):
        if len(grid.values):
            means = response.pick(mean_output + curve.changes)
            curves[name] = grid.values, means[: len(grid.values)]
            details[name] = grid.details_with(means)

    result = make_result(
        groups,
        np.array([[curve.std[response.columns].mean()] for curve in found]),
        baseline=np.nan,
        scoring=method,
        algorithm=observation.algorithm.name,
        notes=list(dict.fromkeys(observation.notes + surface_notes)),
        rows=data.positions,
        curves=curves,
        surfaces=surfaces,
        meaning=Meaning(
            quantity="standard deviation of the partial dependence of the {metric}",
            column="exact" if exact else "grid",
            metric_title=response.title,
            outputs=tuple(response.names),
            curve_details=details,
            pairs={name: tuple(data.names[j] for j in groups[name]) for name in surfaces},
        ),
        errors=Errors(
            missing_because="Partial dependence describes the model and tests nothing against y. "
            "Use permutation_importance for that."
        ),
    )
    return deliver([result])


@dataclass(frozen=True, kw_only=True)
class _Grid:
    """Rows that have the values of the grid. For one column, the last may have a missing value."""

    donors: Array
    shares: Array  # the weight of the rows that each donor stands for
    values: Array = field(default_factory=lambda: np.empty(0))  # of a curve; none is missing
    details: CurveDetails = field(default_factory=CurveDetails)
    # For numbers: the weight of the rows between each point and the next, and the mean and
    # the variance of how far along they are, from 0 to 1.
    between: tuple[Array, Array, Array] | None = None

    def details_with(self, means: Array) -> CurveDetails:
        """Add the mean output at a missing value, if there is one, to the details."""
        has_missing = len(self.donors) > len(self.values)
        return self.details | {"at_missing": means[-1]} if has_missing else self.details

    def std_of(self, means: Array) -> Array:
        """Estimate the standard deviation over the rows, from the means (donors × outputs).

        A number between two points is put on the line that joins them.
        """
        if self.between is None:
            return weighted_std(means, self.shares)
        shares, along, variance = self.between
        steps = np.diff(means[: len(self.values)], axis=0)
        middles = means[: len(steps)] + along[:, None] * steps
        all_shares = np.append(shares, self.shares[len(self.values) :])
        across = weighted_std(np.vstack([middles, means[len(self.values) :]]), all_shares) ** 2
        within = (shares * variance) @ steps**2 / all_shares.sum()
        return np.sqrt(across + within)


def _make_grid(table: Table, columns: Array, weights: Array, size: int | None) -> _Grid:
    """Without a ``size`` every value will be used, and the grid is what the result keeps."""
    if len(columns) == 1 and is_flat(table, columns[0]):
        return _column_grid(ColumnValues(table, columns[0], weights), weights, size)
    if size is None:
        return _Grid(donors=np.arange(0), shares=np.empty(0))
    return _sampled_grid(table.codes(columns), weights, size**2)


def _column_grid(column: ColumnValues, weights: Array, size: int | None) -> _Grid:
    n_values = len(column.rows)
    if size is None and column.numbers is not None:
        ranks = np.linspace(0, n_values - 1, min(n_values, _MOST_POINTS)).round().astype(int)
    else:
        ranks = column.grid(size or _MOST_POINTS)

    donors = column.rows[ranks]
    shares = column.shares[ranks]
    if len(column.missing_rows):
        donors = np.append(donors, column.missing_rows[0])
        shares = np.append(shares, weights[column.missing_rows].sum())

    between = None
    if column.numbers is None:
        details = CurveDetails(shares=column.shares[ranks], n_values=n_values)
    else:
        details = CurveDetails(
            n_values=n_values,
            deciles=column.values_at(column.quantiles(_DECILES)),
            central_range=column.values_at(column.quantiles(_CENTRAL_RANGE)),
        )
        if size is not None and 1 < len(ranks) < n_values:
            between = _between_points(column.numbers, column.shares, ranks)
    values = column.values_at(ranks)
    return _Grid(donors=donors, shares=shares, values=values, details=details, between=between)


def _between_points(numbers: Array, shares: Array, ranks: Array) -> tuple[Array, Array, Array]:
    """Return ``_Grid.between`` for the points at these ranks."""
    places = np.interp(numbers, numbers[ranks], np.arange(len(ranks)))
    intervals = np.minimum(places.astype(int), len(ranks) - 2)
    along = places - intervals
    totals = np.bincount(intervals, shares)
    means = np.bincount(intervals, shares * along) / totals
    variances = np.bincount(intervals, shares * (along - means[intervals]) ** 2) / totals
    return totals, means, variances


def _sampled_grid(codes: Array, weights: Array, size: int) -> _Grid:
    """For several columns: all their combinations if there are few, and else a fixed sample."""
    if codes.max() >= size:
        rows = np.random.RandomState(0).choice(len(codes), size, p=weights)
        weights = np.bincount(rows, minlength=len(codes)) / size
    shares = np.bincount(codes, weights)
    first_rows = np.unique(codes, return_index=True)[1]
    donors = np.sort(first_rows[shares > 0])  # codes differ between containers, but rows do not
    return _Grid(donors=donors, shares=shares[codes[donors]])


def _exact_curves(
    observation: Observation, groups: Groups, grids: list[_Grid], weights: Array, workers: Workers
) -> list[Curve]:
    """Let every row meet every distinct value. The grids only say which points to keep."""
    draws = EveryDonor(len(weights))
    points = [grid.donors for grid in grids]
    return observation.tally(
        Curves, [*groups.values()], draws, workers, weights=weights, points=points
    )


class _GridDraws(Draws):
    """In repeat k of a group, every row takes from ``donors[group, k]``."""

    shared = False

    def __init__(self, donors: Array, n_rows: int) -> None:
        self.donors = donors
        self.n_rows = n_rows
        self.n_repeats = donors.shape[1]

    def stream(self, group: int) -> Iterator[Array]:
        return (np.full(self.n_rows, donor) for donor in self.donors[group])


def _curves_on_grids(
    observation: Observation, groups: Groups, grids: list[_Grid], weights: Array, workers: Workers
) -> list[Curve]:
    """Let every row meet the points of each grid. Grids of one size are one job."""
    columns = list(groups.values())
    by_size: dict[int, list[int]] = {}
    for group, grid in enumerate(grids):
        by_size.setdefault(len(grid.donors), []).append(group)

    curves = {}
    for members, inner in under_one_bar(by_size.values(), len(by_size), workers):
        draws = _GridDraws(np.array([grids[group].donors for group in members]), len(weights))
        sets = [columns[group] for group in members]
        found = observation.tally(MeanOverRows, sets, draws, inner, weights=weights)
        for group, changes in zip(members, found, strict=True):
            curves[group] = Curve(grids[group].std_of(changes), changes)
    return [curves[group] for group in range(len(grids))]


class _Mesh(NamedTuple):
    columns: Array
    values: list[Array]  # of each column
    donors: Array  # 2 × points: the rows that give each column's value


def _find_surfaces(
    observation: Observation,
    groups: Groups,
    weights: Array,
    *,
    size: int | None,
    algorithm: str,
    workers: Workers,
) -> tuple[dict[str, Surface], list[str]]:
    """Return the surface of each group of two columns, and the notes of the algorithms.

    No row of X need have a pair of values from the two grids. So rows that do are built and put
    below X, to serve as donors.
    """
    table = observation.algorithm.request.table
    meshes = {
        name: _make_mesh(table, columns, weights, size or _USUAL_SIZE)
        for name, columns in groups.items()
        if len(columns) == 2 and all(is_flat(table, j) for j in columns)
    }
    n_predictions = table.n_rows * sum(mesh.donors.shape[1] for mesh in meshes.values())
    if size is not None:
        check_predictions(n_predictions, "Lower grid_resolution, or pass a sample of the rows.")

    def mean_outputs(mesh: _Mesh, points: slice) -> Array:
        built = table.scramble(list(mesh.columns[:, None]), mesh.donors[:, points])
        both = table.append(as_table(built))
        extended, means = observe(
            observation.algorithm.request.model,
            both,
            observation.method,
            partial(_mean_outputs, columns=mesh.columns, weights=weights, workers=workers),
            n_predictions=n_predictions,
            algorithm=algorithm,
        )
        notes.extend(extended.notes)
        return means

    surfaces = {}
    notes: list[str] = []
    points_at_once = items_per_chunk(
        max(table.row_bytes, observation.outputs[0].nbytes), Share.BUFFER
    )
    for name, mesh in meshes.items():
        first, second = mesh.values
        parts = list(slices(mesh.donors.shape[1], points_at_once))
        if parts:  # none if a column has only missing values
            means = np.concatenate([mean_outputs(mesh, points) for points in parts])
            means = means.reshape(len(first), len(second), -1)
            surfaces[name] = first, second, observation.response.pick(means)
    return surfaces, notes


def _make_mesh(table: Table, columns: Array, weights: Array, size: int) -> _Mesh:
    values = []
    rows = []
    for j in columns:
        column = ColumnValues(table, j, weights)
        ranks = column.grid(size)
        values.append(column.values_at(ranks))
        rows.append(column.rows[ranks])
    check_size("grid_resolution", *map(len, rows))
    return _Mesh(columns, values, np.array(np.meshgrid(*rows, indexing="ij")).reshape(2, -1))


def _mean_outputs(
    observation: Observation, columns: Array, weights: Array, workers: Workers
) -> Array:
    """Give the rows of X the values of each row that was put below them, in turn."""
    rows = np.arange(len(weights))
    draws = for_every_row(np.arange(len(rows), len(observation.outputs)), len(rows))
    changes = observation.tally(MeanOverRows, [columns], draws, workers, rows=rows, weights=weights)
    check_shuffled_outputs(observation.algorithm, columns)
    return weights @ observation.outputs[rows] + changes[0]
