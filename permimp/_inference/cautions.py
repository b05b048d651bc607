"""Notes on the cases in which intervals are known to fall short."""

from collections.abc import Sequence

import numpy as np
from scipy import special

from permimp._data import Dataset, RowLabels, as_array
from permimp._inference.standard_errors import LEAST_LABELS, SamplingVariance
from permimp._utils.arrays import Array
from permimp._utils.errors import listing

FEW_ROWS = 200
_FEW_UNITS = 20
_FEW_IN_CLASS = 30
FEW_ROWS_NOTE = f"With under {FEW_ROWS} rows, the intervals tend to be too narrow."
ORDERED_ROWS = "Neighbouring rows are correlated"  # how that note starts
_DOMINANT_SHARE = 0.5
_EVEN_SHARE = 0.8  # even labels are worth at least this share of their count
_MANY_LABELS = 200  # from here on, uneven sizes do no harm
_ORDERED_ALPHA = 0.01  # of the test of neighbouring rows, for all groups together
_BLOCKS_ALPHA = 0.05


def _named(names: Sequence[str], chosen: Array) -> str:
    return listing([name for name, is_in in zip(names, chosen, strict=True) if is_in], 3)


def few_rows(n_rows: int, units: Array | None, class_sizes: Array) -> list[str]:
    if n_rows < FEW_ROWS:
        return [FEW_ROWS_NOTE]
    if units is not None and units.max() + 1 < _FEW_UNITS:
        return [f"With under {_FEW_UNITS} labels or blocks, the intervals are rough."]
    if ((class_sizes > 0) & (class_sizes < _FEW_IN_CLASS)).any():
        return [f"With under {_FEW_IN_CLASS} rows in a class, the intervals tend to be too narrow."]
    return []


def dominant_rows(sampling: SamplingVariance, names: Sequence[str]) -> list[str]:
    dominated = _named(names, sampling.top_share > _DOMINANT_SHARE)
    if not dominated or sampling.dof.min() < _FEW_UNITS:
        return []
    return [f"A few rows dominate {dominated}, whose intervals may be too narrow."]


def about_labels(labels: RowLabels | None) -> list[str]:
    """Say where the labels of these rows, from ``groups``, cannot give the usual errors."""
    if labels is None:
        return []
    by_row = "so each row counts as independent evidence, and the intervals may be far too narrow."
    if labels.n_labels < LEAST_LABELS:
        return [f"groups has under {LEAST_LABELS} labels (it has {labels.n_labels}), {by_row}"]
    sizes = np.unique(labels.codes, return_counts=True)[1]
    if len(sizes) == 1:
        return [f"These rows all have the same label in groups, {by_row}"]
    worth = sizes.sum() ** 2 / np.square(sizes).sum()
    if worth < min(_EVEN_SHARE * len(sizes), _MANY_LABELS):
        return [
            f"The labels in groups have uneven sizes: these {len(sizes)} count as much as "
            f"{worth:.0f} of equal size. The intervals may be a little too narrow."
        ]
    return []


def ordered_rows(serial: Array, names: Sequence[str]) -> list[str]:
    alike = _named(names, serial > -special.ndtri(_ORDERED_ALPHA / len(names)))
    if not alike:
        return []
    return [
        f"{ORDERED_ROWS} in their effect on {alike}, so the intervals and p-values may be far too "
        "sure. For a time series, pass sampler=Blocks(length). If a patient, shop or query has "
        "many rows, pass groups."
    ]


def is_sorted_by_target(data: Dataset) -> bool:
    """Rows that are sorted by y are like their neighbours, and may still be independent."""
    y = as_array(data.y)
    if y.shape[:1] != (y.size,) or y.dtype.kind not in "fiubUO":
        return False
    y = y.ravel()[np.argsort(data.positions, kind="stable")]
    if y.dtype.kind in "fiub":
        return bool((y[1:] >= y[:-1]).all() or (y[1:] <= y[:-1]).all())
    first_of_run = y[np.append(True, y[1:] != y[:-1])]
    return len(set(map(str, first_of_run))) == len(first_of_run)


def short_blocks(serial: Array, names: Sequence[str]) -> list[str]:
    alike = _named(names, serial > -special.ndtri(_BLOCKS_ALPHA / len(names)))
    if not alike:
        return []
    return [
        f"Neighbouring blocks are still correlated for {alike}, whose intervals may be too "
        "narrow. Use longer Blocks."
    ]


def unstable_folds(means: Array, errors: Array, names: Sequence[str]) -> list[str]:
    """Compare the spread of the folds' values (folds × groups) with their standard errors."""
    dof = len(means) - 1
    if not dof:
        return []
    ratio = max(4, special.chdtri(dof, 0.001 / len(names)) / dof)
    with np.errstate(invalid="ignore"):
        unstable = _named(names, means.var(axis=0, ddof=1) > ratio * np.square(errors).mean(axis=0))
    if not unstable:
        return []
    return [
        f"The folds disagree on {unstable} far more than their errors allow, so a refitted model "
        "may land outside the interval. If columns are correlated, group them."
    ]
