"""The caller's data. No other package knows one container from another."""

from permimp._data.association import Encoding, rank_correlations
from permimp._data.dataset import (
    Dataset,
    RowLabels,
    as_array,
    as_table,
    check_length,
    find_named_column,
    label_codes,
    take_rows,
)
from permimp._data.groups import Groups, resolve_groups
from permimp._data.table import Mixer, Move, Table, combine_codes, factorize, one_row_per_code

__all__ = [
    "Dataset",
    "Encoding",
    "Groups",
    "Mixer",
    "Move",
    "RowLabels",
    "Table",
    "as_array",
    "as_table",
    "check_length",
    "combine_codes",
    "factorize",
    "find_named_column",
    "label_codes",
    "one_row_per_code",
    "rank_correlations",
    "resolve_groups",
    "take_rows",
]
