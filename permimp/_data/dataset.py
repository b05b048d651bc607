"""X, y and the weights of one measurement, checked once."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import Any, Self

import narwhals.stable.v2 as nw
import numpy as np
from narwhals.dependencies import is_dask_dataframe, is_pandas_dataframe
from scipy import sparse

from permimp._data.arrays import ArrayTable, TensorTable, is_tensor, tensor_to_array
from permimp._data.frames import FrameTable, PandasTable
from permimp._data.groups import column_names, column_positions, find_column
from permimp._data.sparse import SparseTable
from permimp._data.table import Move, Table, factorize
from permimp._utils.arrays import Array
from permimp._utils.errors import listing

_HEAVIEST = 1e300  # sum of weights
_HASHED_ROWS = 256
_LEAST_ROUNDED = 2**53  # from here on, a float cannot hold every integer
_DOCUMENT_BYTES = 4096  # a guess at what a model makes of one document


@dataclass(frozen=True)
class RowLabels:
    """The labels of some or all of the caller's rows."""

    values: Array  # as the caller gave them
    codes: Array  # numbered over all the caller's rows, so a part of them may skip numbers
    n_labels: int  # in all the caller's rows

    @classmethod
    def check(cls, values: Array) -> "RowLabels":
        if values.size != len(values):
            raise ValueError(f"groups must hold one label per row; got shape {values.shape}.")
        values = values.ravel().copy()
        codes = label_codes(values)
        first_rows = np.unique(codes, return_index=True)[1]
        for row in first_rows:
            if _is_missing(values[row]):
                raise ValueError(
                    f"groups has a missing label in row {row}. Give each such row a label of its "
                    "own, or leave it out."
                )
        return cls(values, codes, len(first_rows))

    def take(self, rows: Array) -> "RowLabels":
        return RowLabels(self.values[rows], self.codes[rows], self.n_labels)


def as_labels(labels: Any) -> Array:
    """Like ``as_array``, but keep huge integers exact where a missing label makes them floats."""
    array = as_array(labels)
    if array.dtype != np.float64 or not (np.abs(array) >= _LEAST_ROUNDED).any():
        return array
    wrapped = _wrapped(labels)
    if isinstance(wrapped, nw.DataFrame):
        labels = wrapped.rows()
    elif isinstance(wrapped, nw.Series):
        labels = wrapped.to_list()
    elif hasattr(labels, "to_pylist"):  # an array of pyarrow
        labels = labels.to_pylist()
    return np.array(list(labels), dtype=object)


def label_codes(labels: Array) -> Array:
    """Number labels from 0, so that equal ones share a number, as 0.0 and -0.0 do.

    All missing labels share a number too.
    """
    if labels.dtype.kind == "f":
        return factorize(np.where(np.isnan(labels), np.nan, labels + 0.0))
    codes = factorize(labels)
    if labels.dtype != object or labels.ndim > 1:
        return codes
    first_rows = np.unique(codes, return_index=True)[1]
    numbers: dict[object, int] = {}
    keys = (None if _is_missing(label) else label for label in labels[first_rows])
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys])[codes]


def _is_missing(label: object) -> bool:
    """NaN and NaT differ from themselves, and the comparison of pandas' NA is NA again."""
    differs = label != label
    return label is None or not isinstance(differs, bool | np.bool_) or bool(differs)


def _wrapped(values: Any) -> Any:
    if isinstance(values, np.ndarray):
        return values
    return nw.from_native(values, allow_series=True, pass_through=True)


def take_rows(values: Any, rows: Array) -> Any:
    """Copy rows of any container, by position, into one of the same kind."""
    if hasattr(values, "iloc"):
        return values.take(rows)
    if sparse.issparse(values):
        return values.tocsr()[rows]
    if isinstance(values, list | tuple):
        taken = [values[i] for i in rows]
        return tuple(taken) if isinstance(values, tuple) else taken
    if isinstance(values, Mapping):
        return {key: take_rows(value, rows) for key, value in values.items()}
    if isinstance(wrapped := _wrapped(values), nw.Series | nw.DataFrame):
        return wrapped[rows].to_native()
    return as_array(values)[rows]


def as_array(values: Any) -> Array:
    """Turn y, weights, labels or a model's output into a NumPy array."""
    if isinstance(values, np.ndarray):
        return np.asarray(values)
    if sparse.issparse(values):
        return values.toarray()
    if is_tensor(values):
        return tensor_to_array(values)
    if isinstance(wrapped := _wrapped(values), nw.Series | nw.DataFrame):
        return wrapped.to_numpy()
    try:
        array = np.asarray(values)
    except ValueError:  # rows of unequal length
        return np.fromiter(values, dtype=object)
    if array.dtype.kind in "US" and isinstance(values, list | tuple):
        objects = np.array(values, dtype=object)  # so that numbers beside text stay numbers
        return array if all(isinstance(item, str | bytes) for item in objects.flat) else objects
    return array


class DocumentTable(Table):
    """X as a list, series or array with one item per row, such as a text. It is one feature."""

    n_columns = 1
    is_matrix = False

    def __init__(self, native: Any) -> None:
        self.native = native
        self.n_rows = len(native)

    @property
    def row_bytes(self) -> float:
        return _DOCUMENT_BYTES

    def mix(self, moves: Sequence[Move]) -> Any:
        sources = [move.donors if len(move.columns) else move.rows for move in moves]
        mixed = take_rows(self.native, np.concatenate(sources))
        if hasattr(mixed, "iloc"):
            mixed.index = self.native.index.take(np.concatenate([move.rows for move in moves]))
        return mixed

    def select(self, columns: Array) -> Any:
        return self.rows() if len(columns) else np.empty((self.n_rows, 0))

    def append(self, other: Self) -> Self:
        if isinstance(series := _wrapped(other.native), nw.Series):
            frames = [_wrapped(table.native).alias("x").to_frame() for table in (self, other)]
            return type(self)(nw.concat(frames)["x"].alias(series.name).to_native())
        if isinstance(other.native, np.ndarray):
            return type(self)(np.concatenate([self.native, other.native]))
        return type(self)([*self.native, *other.native])

    def column(self, j: int) -> Array:
        if isinstance(self.native, list | tuple):
            return np.fromiter(self.native, dtype=object)
        return as_array(self.native)

    def numeric(self) -> Any:
        raise ValueError("X has one dimension")


def as_table(X: Any, name: str = "X") -> Table:
    """Wrap X without copying it. ``name`` is that of the argument, for the errors."""
    if sparse.issparse(X):
        return SparseTable(X)
    if is_tensor(X) and X.ndim > 0:
        return TensorTable(X)
    if is_pandas_dataframe(X):
        _check_labels(list(X.columns), name)
        return PandasTable(X)
    if is_dask_dataframe(X):
        raise TypeError(
            f"{name} is a Dask DataFrame, which only permutation_importance and "
            f'PermutationImportance(cv="prefit") take. Pass {name}.compute(), or a sample of it.'
        )
    _check_labels(getattr(X, "column_names", []), name)
    wrapped = _wrapped(X)
    if isinstance(wrapped, nw.LazyFrame):
        raise TypeError(f"{name} is a lazy frame ({type(X).__name__}); pass {name}.collect().")
    if isinstance(wrapped, nw.DataFrame):
        return FrameTable(X)
    if isinstance(wrapped, nw.Series):
        return DocumentTable(X)
    if isinstance(X, list | tuple):
        if _holds_documents(X):
            return DocumentTable(X)
        array = np.asarray(X)
        return ArrayTable(np.array(X, dtype=object) if array.dtype.kind in "US" else array)
    array = X if np.ma.isMaskedArray(X) else np.asarray(X)
    if array.ndim == 0:
        raise TypeError(
            f"{name} must be an array, a data frame, a sparse matrix or a list; "
            f"got {type(X).__name__}."
        )
    return DocumentTable(array) if array.ndim == 1 else ArrayTable(array)


def _holds_documents(rows: Sequence[Any]) -> bool:
    if any(isinstance(row, str | bytes | Mapping | set) for row in rows):
        return True
    lengths = {len(row) if hasattr(row, "__len__") else None for row in rows}
    return len(lengths) != 1 or None in lengths


def _check_labels(labels: list[Any], name: str) -> None:
    repeated = [label for label, count in Counter(map(str, labels)).items() if count > 1]
    if repeated:
        raise ValueError(f"{name} has duplicate column names: {listing(repeated)}. Rename them.")


@dataclass(frozen=True)
class Dataset:
    """The rows to measure. ``y`` and ``weights`` are copies of the caller's."""

    table: Table
    names: list[str]  # of the columns
    y: Any
    weights: Array | None
    params: dict[str, Any]  # other metadata that is routed to the scorer
    positions: Array  # of these rows in the caller's X
    n_given: int  # rows in the caller's X
    labels: RowLabels | None = None  # from the argument ``groups``
    fingerprint: str = ""  # of the caller's y, which tells one table from another

    @classmethod
    def check(
        cls,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        feature_names: Any = None,
        *,
        groups: Any = None,
        is_batch: bool = False,
    ) -> "Dataset":
        """Check the arguments. A batch of a stream may have one row, or only weights of 0."""
        table = as_table(X)
        n = table.n_rows
        least = 1 if is_batch else 2
        if n < least:
            raise ValueError(
                f"X has {n} row{'' if n == 1 else 's'} (n_samples={n}); at least {least} are "
                "needed for rows to exchange values."
            )
        if table.n_columns == 0:
            raise ValueError(
                f"X has no columns: 0 feature(s) (shape=({n}, 0)) while a minimum of 1 is required."
            )
        positions = np.arange(n)
        if y is not None:
            for part in y.values() if isinstance(y, Mapping) else [y]:
                check_length("y", part, n)
            y = take_rows(y, positions)
        names = column_names(feature_names, table)
        weights = _check_weights(sample_weight, n)
        if weights is not None and not weights.any() and not is_batch:
            raise ValueError("sample_weight is zero in every row; at least one weight must not be.")
        labels = None
        if groups is not None:
            check_length("groups", groups, n)
            labels = RowLabels.check(as_labels(groups))
        return cls(table, names, y, weights, {}, positions, n, labels, _fingerprint(y, n))

    def take(self, rows: Array, *, table: Table | None = None) -> "Dataset":
        """Keep some rows. Pass a ``table`` to use it in place of a copy of those rows of X."""
        return Dataset(
            self.table.take(rows) if table is None else table,
            self.names,
            None if self.y is None else take_rows(self.y, rows),
            None if self.weights is None else self.weights[rows],
            self.cut(self.params, rows),
            self.positions[rows],
            self.n_given,
            None if self.labels is None else self.labels.take(rows),
            self.fingerprint,
        )

    @property
    def single_target(self) -> Array | None:
        """y, if it is one plain value for each row."""
        y = None if isinstance(self.y, Mapping | None) else as_array(self.y)
        return None if y is None or y.size != len(y) or y.dtype.names else y.ravel()

    def class_codes(self, has_classes: bool) -> Array:
        """Number the class of each row. Without one class for each row, all get 0."""
        y = self.single_target if has_classes else None
        return np.zeros(len(self.positions), dtype=int) if y is None else factorize(y)

    def cut(self, params: dict[str, Any], rows: Array) -> dict[str, Any]:
        """Take ``rows`` of each parameter that has one entry per row."""
        n = len(self.positions)
        return {
            key: take_rows(value, rows) if _length(value) == n else value
            for key, value in params.items()
        }


def _fingerprint(y: Any, n_rows: int) -> str:
    """Hash some of y. X is left out, since two models may take the same rows in different forms."""
    rows = np.arange(0, n_rows, max(1, n_rows // _HASHED_ROWS))
    parts = y.values() if isinstance(y, Mapping) else [y]
    values = [as_array(take_rows(part, rows)).tolist() for part in parts if part is not None]
    return sha256(repr((n_rows, values)).encode()).hexdigest()


def _length(values: Any) -> int | None:
    if hasattr(values, "shape"):
        return values.shape[0] if len(values.shape) else None
    if hasattr(values, "__len__") and not isinstance(values, str | bytes | Mapping | set):
        return len(values)
    return len(np.asarray(values)) if hasattr(values, "__array__") else None


def check_length(name: str, values: Any, n_rows: int) -> None:
    length = _length(values)
    if length is None:
        raise TypeError(f"{name} must have one entry per row of X; got {type(values).__name__}.")
    if length != n_rows:
        raise ValueError(f"X has {n_rows} rows but {name} has {length}; they must be equal.")


def _check_weights(sample_weight: Any, n_rows: int) -> Array | None:
    if sample_weight is None:
        return None
    check_length("sample_weight", sample_weight, n_rows)
    weights = as_array(sample_weight)
    if weights.ndim != 1 or weights.dtype.kind not in "fiubO":
        raise ValueError(
            "sample_weight must hold one number per row; "
            f"got shape {weights.shape} and dtype {weights.dtype}."
        )
    weights = weights.astype(float)
    bad = np.flatnonzero(~np.isfinite(weights) | (weights < 0))
    if len(bad):
        raise ValueError(
            f"sample_weight must be finite and not negative; row {bad[0]} has {weights[bad[0]]}."
        )
    if weights.max() > _HEAVIEST / n_rows:
        raise ValueError(
            f"sample_weight has the value {weights.max():g}, so weighted sums would overflow. "
            "Divide the weights by their largest: only their ratios matter to a score."
        )
    return weights


def find_named_column(column: Any, data: Dataset, where: str) -> int:
    return find_column(column, column_positions(data.table, data.names), len(data.names), where)


def split_by_label(labels: Any, n_rows: int, rows: Array | None = None) -> dict[Any, Array]:
    """Return the positions of each label: among all ``n_rows``, or among the chosen ``rows``."""
    check_length("labels", labels, n_rows)
    values = as_labels(labels)
    if values.size != len(values):
        raise ValueError(f"labels must hold one label per row; got shape {values.shape}.")
    values = values.ravel() if rows is None else values.ravel()[rows]
    codes = label_codes(values)
    order = np.argsort(codes, kind="stable")
    parts = np.split(order, np.flatnonzero(np.diff(codes[order])) + 1)
    return {_plain(values[members[0]]): members for members in parts}


def _plain(label: Any) -> Any:
    """Turn a NumPy scalar into Python's, except a date, which might become an integer."""
    return label.item() if isinstance(label, np.generic) and label.dtype.kind not in "mM" else label
