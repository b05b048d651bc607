"""Holding columns at one value, for a model that cannot do without them."""

from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse

from permimp._data.arrays import TensorTable, tensor_to_array
from permimp._data.dataset import as_table
from permimp._data.frames import FrameTable, PandasTable
from permimp._data.table import Table
from permimp._utils.arrays import Array


def typical_row(table: Table, columns: Array, rows: Array) -> Table:
    """Return one row like those of X, with values in ``columns`` that any model should take."""
    row = table.take(_donor(table, columns, rows))
    if len(columns) == 1:
        return row
    # That donor was chosen for the first column. Missing values and texts need their own.
    for j in columns:
        if row.is_missing(j).any() or isinstance(row.column(j)[0], str):
            column = np.array([j])
            donor = table.take(_donor(table, column, rows))
            row = as_table(hold_constant(row, column, donor))
    return row


def _donor(table: Table, columns: Array, rows: Array) -> Array:
    """Among the rows with the fewest missing values, pick one with a typical first value."""
    n_missing = np.zeros(table.n_rows, dtype=int)
    for j in columns:
        n_missing += table.is_missing(j).reshape(table.n_rows, -1).any(axis=1)
    rows = rows[n_missing[rows] == n_missing[rows].min()]
    values = table.column(columns[0])[rows]
    place = 0
    if values.dtype.kind in "fiu" and values.ndim == 1:
        place = np.argsort(values, kind="stable")[len(rows) // 2]  # the median
    elif isinstance(values[0], str):  # the longest, since a vectoriser refuses a text with no words
        place = int(np.argmax([len(str(value)) for value in values]))
    return rows[[place]]


def hold_constant(table: Table, columns: Array, row: Table) -> Any:
    """Return a copy of X whose ``columns`` have the values of ``row``, in any container."""
    others = np.setdiff1d(np.arange(table.n_columns), columns)
    copies = np.zeros(table.n_rows, dtype=int)  # takes the one row again and again
    if isinstance(table, FrameTable):
        return _join_frames(table, others, columns, row, table.labels)
    if table.is_sparse:
        X = table.numeric()
        constants = type(X)(row.numeric()[:, columns])[copies]
        joined = sparse.hstack([X[:, others], constants], format="csr")
        order = np.argsort(np.append(others, columns))
        return type(table.native)(joined[:, order].sorted_indices())
    if getattr(table.native, "ndim", 1) == 1:
        return row.rows(copies)
    if isinstance(table, TensorTable):  # the new tensor has the same dtype and device
        array = as_table(tensor_to_array(table.native))
        return table.native.new_tensor(hold_constant(array, columns, row))
    values = [row.column(j) for j in columns]
    dtypes = {table.native.dtype, *(column.dtype for column in values)}
    held = table.native.astype(np.result_type(*dtypes))
    held[..., columns] = np.stack(values, axis=-1)
    return held


def add_constants(table: Table, kept: Array, row: Table) -> Any:
    """Widen a frame that has only the columns ``kept`` of the frame ``row``, with its values."""
    assert isinstance(table, FrameTable)
    assert isinstance(row, FrameTable)
    absent = np.setdiff1d(np.arange(row.n_columns), kept)
    return _join_frames(table, np.arange(table.n_columns), absent, row, row.labels)


def _join_frames(
    table: FrameTable, varying: Array, constant: Array, row: Table, labels: list[Any]
) -> Any:
    """Join the table's columns ``varying`` and the row's columns ``constant``, each in its place.

    The constants keep their dtypes, if the row is a frame of the same library.
    """
    X = table.native
    library = nw.get_native_namespace(X)
    copies = np.zeros(table.n_rows, dtype=int)
    if isinstance(row, FrameTable) and nw.get_native_namespace(row.native) is library:
        constants = as_table(row.select(constant)).rows(copies)
    else:
        values = {str(labels[j]): row.column(j)[copies] for j in constant}
        constants = nw.from_dict(values, backend=library).to_native()

    if not isinstance(table, PandasTable):
        pairs = zip(nw.from_native(constants).iter_columns(), constant, strict=True)
        named = [series.alias(labels[j]) for series, j in pairs]
        joined = nw.from_native(X).with_columns(*named)
        return joined[:, labels].to_native()
    joined = library.concat([table.select(varying), constants.set_axis(X.index)], axis=1)
    places = np.append(np.setdiff1d(np.arange(len(labels)), constant), constant)
    header = X.columns if len(labels) == table.n_columns else labels
    return joined.take(np.argsort(places), axis=1).set_axis(header, axis=1)
