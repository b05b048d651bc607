"""The ``groups`` argument: a label for each row, such as a patient, a shop or a query."""

from dataclasses import dataclass

import numpy as np

from permimp._data.table import factorize
from permimp._utils.arrays import Array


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
