"""The values of a group at which its partial dependence is read."""

from dataclasses import dataclass, field

import numpy as np

from permimp._data import Table
from permimp._data.column_values import ColumnValues, is_flat
from permimp._results.records import CurveDetails
from permimp._scoring.tallies.outputs import weighted_std
from permimp._utils.arrays import Array

_MOST_POINTS = 200  # that are kept of an exact curve
_DECILES = np.linspace(0.1, 0.9, 9)
_CENTRAL_RANGE = np.array([0.025, 0.975])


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
