"""The partial dependence of two columns, at every pair of values from their grids.

No row of X need have such a pair. So rows that do are built and put below X, to serve as donors.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from permimp._data import Groups, Table, as_table
from permimp._data.column_values import ColumnValues, is_flat
from permimp._engine.last_word import check_shuffled_outputs
from permimp._engine.output_setup import OutputSetup, check_predictions, for_every_row
from permimp._scoring.tallies.outputs import MeanOverRows
from permimp._utils.arrays import Array, slices
from permimp._utils.checks import check_size
from permimp._utils.memory import Share, items_per_chunk
from permimp._utils.workers import Workers

_USUAL_SIZE = 20  # values of each column

Surface = tuple[Array, Array, Array]


class _Mesh(NamedTuple):
    columns: Array
    values: list[Array]  # of each column
    donors: Array  # 2 × points: the rows that give each column's value


def find_surfaces(
    setup: OutputSetup,
    groups: Groups,
    weights: Array,
    *,
    size: int | None,
    algorithm: str,
    workers: Workers,
) -> tuple[dict[str, Surface], list[str]]:
    """Return the surface of each group of two columns, and the notes of the algorithms."""
    table = setup.request.table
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
        extended = OutputSetup(
            setup.request.model,
            both,
            setup.method,
            n_predictions=n_predictions,
            algorithm=algorithm,
        )
        work = partial(_mean_outputs, extended, mesh.columns, weights, workers)
        means = extended.run(
            work, lambda _: check_shuffled_outputs(extended.algorithm, mesh.columns)
        )
        notes.extend(extended.algorithm.notes)
        return means

    surfaces = {}
    notes: list[str] = []
    points_at_once = items_per_chunk(max(table.row_bytes, setup.outputs[0].nbytes), Share.BUFFER)
    for name, mesh in meshes.items():
        first, second = mesh.values
        parts = list(slices(mesh.donors.shape[1], points_at_once))
        if parts:  # none if a column has only missing values
            means = np.concatenate([mean_outputs(mesh, points) for points in parts])
            means = means.reshape(len(first), len(second), -1)
            surfaces[name] = first, second, setup.response.pick(means)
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


def _mean_outputs(setup: OutputSetup, columns: Array, weights: Array, workers: Workers) -> Array:
    """Give the rows of X the values of each row that was put below them, in turn."""
    rows = np.arange(len(weights))
    draws = for_every_row(np.arange(len(rows), len(setup.outputs)), len(rows))
    changes = setup.tally(MeanOverRows, [columns], draws, workers, rows=rows, weights=weights)
    return weights @ setup.outputs[rows] + changes[0]
