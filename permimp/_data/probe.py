"""Small shuffles on which to compare a fast path with the model."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from permimp._data.table import Move, Table
from permimp._utils.arrays import Array, slices

_ORDINARY_ROWS = 32


class Probe(NamedTuple):
    """Each group in turn takes its values in ``rows`` from ``donors``."""

    groups: list[Array]
    rows: Array
    donors: Array

    @property
    def moves(self) -> list[Move]:
        return [Move(columns, self.rows, self.donors) for columns in self.groups]


def probes(table: Table, extra_rows: Sequence[int] = ()) -> list[Probe]:
    """Return one probe for columns that are mixed up, and one for values that are misread."""
    odd_rows = np.union1d(table.odd_rows, extra_rows).astype(int)
    if not len(odd_rows):
        return [_probe_of_columns(table)]
    return [_probe_of_columns(table), _probe_of_values(table, odd_rows)]


def _probe_of_columns(table: Table) -> Probe:
    """Number the columns from 1, and move those whose number has a bit set, for each bit.

    So for any two columns, some group has the one without the other.
    """
    rows = np.linspace(0, table.n_rows - 1, min(table.n_rows, _ORDINARY_ROWS)).astype(int)
    numbers = np.arange(1, table.n_columns + 1)
    groups = [np.flatnonzero(numbers >> bit & 1) for bit in range(table.n_columns.bit_length())]
    return Probe(groups, rows, np.roll(rows, len(rows) // 2))


def _probe_of_values(table: Table, odd_rows: Array) -> Probe:
    """Swap every other column between each odd row and an ordinary one.

    So each odd value is once kept, once replaced, and once given to an ordinary row.
    """
    partners = (odd_rows + table.n_rows // 2) % table.n_rows
    halves = [np.arange(first, table.n_columns, 2) for first in range(min(2, table.n_columns))]
    return Probe(halves, np.append(odd_rows, partners), np.append(partners, odd_rows))


def batches_of(samples: list[Probe], most_outputs: int) -> Iterator[list[Probe]]:
    """Yield all the probes together, or in pieces if they have too many outputs."""
    if sum(len(probe.groups) * len(probe.rows) for probe in samples) <= most_outputs:
        yield samples
        return
    for groups, rows, donors in samples:
        for part in slices(len(rows), max(1, most_outputs // len(groups))):
            yield [Probe(groups, rows[part], donors[part])]
