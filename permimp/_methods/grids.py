"""The values of a group at which its partial dependence is read."""

from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from permimp._data import Groups, Table, as_table
from permimp._data.column_values import ColumnValues, is_flat
from permimp._engine.attempt import check_shuffled_outputs
from permimp._engine.outputs import Observation, check_predictions, for_every_row, observe
from permimp._results.records import CurveDetails
from permimp._scoring.tallies.outputs import MeanOverRows, weighted_std
from permimp._utils.arrays import Array, slices
from permimp._utils.checks import check_size
from permimp._utils.memory import Share, items_per_chunk
from permimp._utils.workers import Workers

_MOST_POINTS = 200  # that are kept of an exact curve
_DECILES = np.linspace(0.1, 0.9, 9)
_CENTRAL_RANGE = np.array([0.025, 0.975])

_USUAL_SIZE = 20  # values of each column

Surface = tuple[Array, Array, Array]


@dataclass(frozen=True, kw_only=True)
class Grid:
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


def make_grid(table: Table, columns: Array, weights: Array, size: int | None) -> Grid:
    """Without a ``size`` every value will be used, and the grid is what the result keeps."""
    if len(columns) == 1 and is_flat(table, columns[0]):
        return _column_grid(ColumnValues(table, columns[0], weights), weights, size)
    if size is None:
        return Grid(donors=np.arange(0), shares=np.empty(0))
    return _sampled_grid(table.codes(columns), weights, size**2)


def _column_grid(column: ColumnValues, weights: Array, size: int | None) -> Grid:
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
    return Grid(donors=donors, shares=shares, values=values, details=details, between=between)


def _between_points(numbers: Array, shares: Array, ranks: Array) -> tuple[Array, Array, Array]:
    """Return ``Grid.between`` for the points at these ranks."""
    places = np.interp(numbers, numbers[ranks], np.arange(len(ranks)))
    gaps = np.minimum(places.astype(int), len(ranks) - 2)
    along = places - gaps
    totals = np.bincount(gaps, shares)
    means = np.bincount(gaps, shares * along) / totals
    variances = np.bincount(gaps, shares * (along - means[gaps]) ** 2) / totals
    return totals, means, variances


def _sampled_grid(codes: Array, weights: Array, size: int) -> Grid:
    """For several columns: all their combinations if there are few, and else a fixed sample."""
    if codes.max() >= size:
        rows = np.random.RandomState(0).choice(len(codes), size, p=weights)
        weights = np.bincount(rows, minlength=len(codes)) / size
    shares = np.bincount(codes, weights)
    first_rows = np.unique(codes, return_index=True)[1]
    donors = np.sort(first_rows[shares > 0])  # codes differ between containers, but rows do not
    return Grid(donors=donors, shares=shares[codes[donors]])


# The partial dependence of two columns, at every pair of values from their grids.
#
# No row of X need have such a pair. So rows that do are built and put below X, to serve as donors.


class _Mesh(NamedTuple):
    columns: Array
    values: list[Array]  # of each column
    donors: Array  # 2 × points: the rows that give each column's value


def find_surfaces(
    observation: Observation,
    groups: Groups,
    weights: Array,
    *,
    size: int | None,
    algorithm: str,
    workers: Workers,
) -> tuple[dict[str, Surface], list[str]]:
    """Return the surface of each group of two columns, and the notes of the algorithms."""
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
        notes.extend(extended.algorithm.notes)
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
