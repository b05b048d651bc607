"""A Dask DataFrame, with its y and weights. Only samples and sums ever reach the client."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from permimp._data.dataset import Dataset, as_array
from permimp._utils.arrays import Array

_MEASURED_ROWS = 100  # of a partition, for the size of a row


@dataclass(frozen=True)
class Partitions:
    """X, y and the weights, which are cut into the same partitions."""

    X: Any
    y: Any
    weights: Any
    feature_names: Any
    starts: Array  # the position of each partition's first row, and last the number of rows
    row_bytes: float
    y_mean: float  # under the weights; NaN unless y is one number for each row

    @classmethod
    def check(cls, X: Any, y: Any, weights: Any, feature_names: Any, groups: Any) -> Self:
        """Check the arguments, and read every partition once to count its rows."""
        import dask
        import dask.dataframe as dd

        if groups is not None:
            raise ValueError("groups needs the table in memory. Pass X.compute() and y.compute().")
        given = {"y": y} if weights is None else {"y": y, "sample_weight": weights}
        for name, values in given.items():
            is_dask = isinstance(values, dd.Series | dd.DataFrame)
            if not is_dask or values.npartitions != X.npartitions:
                raise ValueError(
                    f"X is a Dask DataFrame, so {name} must be a Dask Series with the same "
                    f"partitions, such as a column of the same frame; got {type(values).__name__}."
                )

        unread = cls(X, y, weights, feature_names, np.arange(0), np.nan, np.nan)
        facts = dask.compute(*(dask.delayed(_describe)(*part) for part in unread.delayed()))
        n_rows, row_bytes, sums_of_weights, sums_of_y = np.transpose(facts)
        if n_rows.sum() < 2 or not sums_of_weights.any():
            raise ValueError("X has under 2 rows, or sample_weight is zero in every row.")
        return replace(
            unread,
            starts=np.append(0, np.cumsum(n_rows)).astype(int),
            row_bytes=row_bytes.max(),
            y_mean=sums_of_y.sum() / sums_of_weights.sum(),
        )

    @property
    def n_rows(self) -> int:
        return int(self.starts[-1])

    def delayed(self) -> list[tuple[Any, Any, Any]]:
        """Return X, y and the weights of each partition, as tasks."""
        # Dask's optimiser joins small files, and would join more of them for y than for X.
        X, y, weights = (
            [None] * self.X.npartitions if part is None else part.to_delayed(optimize_graph=False)
            for part in (self.X, self.y, self.weights)
        )
        return list(zip(X, y, weights, strict=True))

    def take(self, rows: Array) -> Any:
        """Return a task that gives these rows, which must ascend, as a ``Dataset``."""
        import dask

        by_partition = np.split(rows, rows.searchsorted(self.starts[1:-1]))
        pieces = [
            dask.delayed(_take)(own - start, *part)
            for own, start, part in zip(by_partition, self.starts, self.delayed(), strict=False)
            if len(own)
        ]
        return dask.delayed(_join)(pieces, self.feature_names, rows, self.n_rows)


def _describe(X: Any, y: Any, weights: Any) -> tuple[float, float, float, float]:
    """Check one partition. Return its rows, the size of one, and the sums of weights and y."""
    if len(X) == len(y) == 0:
        return 0, 0, 0, 0
    data = Dataset.check(X, y, weights, is_batch=True)
    weights = np.ones(len(X)) if data.weights is None else data.weights
    first = X.iloc[:_MEASURED_ROWS]
    row_bytes = max(data.table.row_bytes, first.memory_usage(deep=True).sum() / len(first))
    values = as_array(y)
    is_one_number = values.ndim == 1 and values.dtype.kind in "fiub"
    return len(X), row_bytes, weights.sum(), weights @ values if is_one_number else np.nan


def _take(rows: Array, *parts: Any) -> list[Any]:
    return [None if part is None else part.take(rows) for part in parts]


def _join(pieces: list[list[Any]], feature_names: Any, rows: Array, n_given: int) -> Dataset:
    from dask.dataframe.dispatch import concat  # it unites the levels of categories

    X, y, weights = (
        None if parts[0] is None else concat(list(parts)) for parts in zip(*pieces, strict=True)
    )
    data = Dataset.check(X, y, weights, feature_names, is_batch=True)
    return replace(data, positions=rows, n_given=n_given)
