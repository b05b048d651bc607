"""From one label per row to the rows of each label."""

from typing import Any

import numpy as np

from permimp._data import as_array, check_length, label_codes
from permimp._utils.arrays import Array


def split_by_label(labels: Any, n_rows: int, rows: Array | None = None) -> dict[Any, Array]:
    """Return the positions of each label: among all ``n_rows``, or among the chosen ``rows``."""
    check_length("labels", labels, n_rows)
    values = as_array(labels)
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
