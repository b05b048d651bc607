"""X as a data frame. Rows are taken by position, and dtypes and levels stay as they are."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import narwhals.stable.v2 as nw
import numpy as np

from permimp._data.arrays import ArrayTable
from permimp._data.table import Move, Table, combine_codes, factorize
from permimp._utils.arrays import Array


class FrameTable(Table):
    labels: list[Any]

    def __init__(self, native: Any) -> None:
        self.native = native
        self.n_rows, self.n_columns = native.shape
        self.labels = list(self._frame.columns)

    @cached_property
    def _frame(self) -> Any:
        return nw.from_native(self.native, eager_only=True)

    @cached_property
    def n_bytes(self) -> int:
        return self._frame.estimated_size()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.native,)

    def _series(self, j: int) -> Any:
        return self._frame[:, int(j)]

    def mix(self, moves: Sequence[Move]) -> Any:
        rows = np.concatenate([move.rows for move in moves])
        starts = np.cumsum([0] + [len(move.rows) for move in moves]).tolist()
        patches: dict[int, list[tuple[int, Array]]] = {}
        for start, move in zip(starts, moves, strict=False):
            for j in move.columns.tolist():
                patches.setdefault(j, []).append((start, move.donors))
        sources = {}
        for j, column_patches in patches.items():
            sources[j] = rows.copy()
            for start, donors in column_patches:
                sources[j][start : start + len(donors)] = donors
        return self._assemble(rows, sources)

    def scramble(self, groups: Sequence[Array], donors: Array) -> Any:
        pairs = zip(groups, donors, strict=True)
        return self._assemble(donors[0], {j: drawn for c, drawn in pairs for j in c.tolist()})

    def _assemble(self, rows: Array, sources: dict[int, Array]) -> Any:
        """Take ``rows``, but ``sources[j]`` in column j."""
        moved = [self._series(j)[source] for j, source in sources.items()]
        return self._frame[rows].with_columns(*moved).to_native()

    def select(self, columns: Array) -> Any:
        return self._frame[:, columns.tolist()].to_native()

    def append(self, other: Self) -> Self:
        # Batches of a stream may differ in dtype, as when only one holds a fraction.
        pairs = zip(self._frame.schema.items(), other._frame.schema.dtypes(), strict=True)
        widened = [
            nw.col(name).cast(nw.Float64)
            for (name, old), new in pairs
            if old != new and old.is_numeric() and new.is_numeric()
        ]
        frames = [table._frame.with_columns(*widened) for table in (self, other)]
        return type(self)(nw.concat(frames).to_native())

    def with_shadows(self, donors: Array) -> Any:
        if all(self.levels(j) is None for j in range(self.n_columns)):
            return super().with_shadows(donors)
        sides = np.arange(self.n_rows), donors
        columns = [self._series(j)[rows] for rows in sides for j in range(self.n_columns)]
        named = {f"x{j}": nw.maybe_reset_index(column) for j, column in enumerate(columns)}
        return nw.from_dict(named).to_native()

    def column(self, j: int) -> Array:
        series = self._series(j)
        if series.dtype == nw.Categorical and series.null_count():  # pyarrow gives them a level
            return np.where(series.is_null().to_numpy(), np.array(None), series.to_numpy())
        return series.to_numpy()

    def is_missing(self, j: int) -> Array:
        values = self.column(j)
        missing = self._series(j).is_null().to_numpy()
        return missing | np.isnan(values) if values.dtype.kind == "f" else missing

    def levels(self, j: int) -> list[Any] | None:
        series = self._series(j)
        if series.dtype not in (nw.Categorical, nw.Enum):
            return None
        return series.cat.get_categories().to_list()

    def holds_numbers(self, j: int) -> bool:
        dtype = self._series(j).dtype
        return dtype.is_numeric() or dtype in (nw.Boolean, nw.Object)

    def codes(self, columns: Array) -> Array:
        return combine_codes(map(self._column_codes, columns), self.n_rows)

    def _column_codes(self, j: int) -> Array:
        # On the way to NumPy a null becomes NaN, and large integers beside it are rounded.
        series = self._series(j)
        values = (series.fill_null(0) if series.dtype.is_integer() else series).to_numpy()
        codes = factorize(values)
        missing = series.is_null().to_numpy()
        return factorize(2 * codes + missing) if missing.any() else codes

    def numeric(self) -> Array:
        values = np.empty((self.n_rows, self.n_columns), order="F")
        for j in range(self.n_columns):
            column = self.column(j)
            if column.dtype.kind not in "fiubO":
                raise ValueError(f"column {self.labels[j]!r} does not hold numbers")
            if column.dtype == object:
                column = np.where(self.is_missing(j), np.nan, column)
            values[:, j] = column
        return values


class PandasTable(FrameTable):
    """A pandas frame, whose column labels may be of any type. narwhals would need strings."""

    @cached_property
    def n_bytes(self) -> int:
        return self.n_rows * sum(getattr(dtype, "itemsize", 1) for dtype in self.native.dtypes)

    @cached_property
    def _array(self) -> ArrayTable | None:
        """The same values, if they share one numeric dtype. pandas is slow column by column."""
        X = self.native
        dtypes = set(self.native.dtypes)
        plain = type(X) is nw.get_native_namespace(self._frame).DataFrame and not X.attrs
        numeric = all(isinstance(dtype, np.dtype) and dtype.kind in "fiub" for dtype in dtypes)
        return ArrayTable(X.to_numpy()) if plain and numeric and len(dtypes) == 1 else None

    @cached_property
    def _columns(self) -> list[Any]:
        return [column for _, column in self.native.items()]

    @cached_property
    def is_numeric(self) -> bool:
        return all(isinstance(kind, np.dtype) and kind.kind in "fiu" for kind in self.native.dtypes)

    def _series(self, j: int) -> Any:
        return nw.from_native(self._columns[j].rename("values"), series_only=True)

    # narwhals takes a fraction of a millisecond for each column, so the usual ones go without it.

    def holds_numbers(self, j: int) -> bool:
        column = self._columns[j]
        return _is_numbers(column) or (not _is_text(column) and super().holds_numbers(j))

    def column(self, j: int) -> Array:
        if self._array is not None:
            return self._array.column(j)
        column = self._columns[j]
        return column.to_numpy() if _is_array(column) else super().column(j)

    def is_missing(self, j: int) -> Array:
        if self._array is not None:
            return self._array.is_missing(j)
        column = self._columns[j]
        is_usual = _is_array(column) or _is_text(column)
        return np.asarray(column.array.isna()) if is_usual else super().is_missing(j)

    def levels(self, j: int) -> list[Any] | None:
        if self._array is not None or _is_array(self._columns[j]) or _is_text(self._columns[j]):
            return None
        return super().levels(j)

    def _column_codes(self, j: int) -> Array:
        if self._array is not None or _is_array(self._columns[j]):
            return factorize(self.column(j))
        column = self._columns[j]
        if _is_text(column):
            return column.array.factorize(use_na_sentinel=False)[0].astype(np.intp)
        return super()._column_codes(j)

    def mix(self, moves: Sequence[Move]) -> Any:
        if self._array is None:
            return super().mix(moves)
        X = self.native
        rows = np.concatenate([move.rows for move in moves])
        return type(X)(self._array.mix(moves), X.index.take(rows), X.columns, copy=False)

    def _assemble(self, rows: Array, sources: dict[int, Array]) -> Any:
        X = self.native
        pandas = nw.get_native_namespace(self._frame)
        if type(X) is pandas.DataFrame and 2 * len(sources) > self.n_columns and not X.attrs:
            # Building a frame is faster than replacing most of its columns.
            moved = {
                j: _moved(column, sources.get(j, rows)) for j, column in enumerate(self._columns)
            }
            mixed = pandas.DataFrame(moved, copy=False)
            mixed.index = X.index.take(rows)
            mixed.columns = X.columns
            return mixed
        whole = len(rows) == self.n_rows and (rows == np.arange(len(rows))).all()
        # From pandas 3 on, writing to a shallow copy does not change the original.
        mixed = X.copy(deep=pandas.__version__.startswith(("1.", "2."))) if whole else X.take(rows)
        for j, source in sources.items():
            mixed.isetitem(j, _moved(self._columns[j], source, mixed.index))
        return mixed

    def select(self, columns: Array) -> Any:
        return self.native.take(columns, axis=1)

    def append(self, other: Self) -> Self:
        joined = nw.get_native_namespace(self._frame).concat([self.native, other.native])
        for j in range(self.n_columns):
            known = [table for table in (self, other) if table.levels(j) is not None]
            if known and joined.iloc[:, j].dtype != "category":  # their levels differ
                column = joined.iloc[:, j]
                dtype = known[0].native.dtypes.iloc[j]
                levels = [
                    *dtype.categories,
                    *(known[-1].levels(j) or ()),
                    *column.dropna().unique(),
                ]
                dtype = type(dtype)([*dict.fromkeys(levels)], dtype.ordered)
                joined.isetitem(j, column.astype(dtype))
        return type(self)(joined)

    def numeric(self) -> Array:
        return self.native.to_numpy() if self.is_numeric else super().numeric()


def _is_numbers(column: Any) -> bool:
    return isinstance(column.dtype, np.dtype) and column.dtype.kind in "fiub"


def _is_array(column: Any) -> bool:
    return _is_numbers(column) or column.dtype == object


def _is_text(column: Any) -> bool:
    return str(column.dtype) in ("str", "string")


def _moved(column: Any, rows: Array, index: Any = None) -> Any:
    """Take rows of a pandas column. Naming its dtype stops pandas from guessing another."""
    if index is None and _is_numbers(column):
        return column.to_numpy().take(rows)
    if index is None and _is_text(column):
        return column.array.take(rows)
    return type(column)(column.array.take(rows), index, column.dtype, copy=False)
