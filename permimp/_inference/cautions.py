"""Notes on the cases in which intervals are known to fall short."""

from collections.abc import Sequence

import numpy as np
from scipy import special

from permimp._data import RowLabels
from permimp._inference.standard_errors import (
    LEAST_LABELS,
    SamplingVariance,
    effective_count,
    has_enough_labels,
)
from permimp._utils.arrays import Array
from permimp._utils.errors import listing

FEW_ROWS = 200
FEW_ROWS_NOTE = f"With under {FEW_ROWS} rows, the intervals tend to be too narrow."
ORDERED_ROWS = "Neighbouring rows are correlated"  # how that note starts
_ABOUT_LABELS = ("groups has", "The labels in groups", "These rows")  # how those notes start
_FEW_UNITS = 20
_FEW_IN_CLASS = 30
_DOMINANT_SHARE = 0.5
_EVEN_SHARE = 0.8  # labels count as even if they are worth this share of as many equal ones
_FEW_IN_FOLD = 10  # labels
_MOST_NAMES = 3  # in one note
# The chance of a needless note, for all groups together.
_ORDERED_ALPHA = 0.02
_BLOCKS_ALPHA = 0.05
_FOLDS_ALPHA = 0.001
_HARMLESS_SPREAD = 4  # the variance over folds, as a multiple of what their errors predict


def _named(names: Sequence[str], chosen: Array) -> str:
    return listing([names[group] for group in np.flatnonzero(chosen).tolist()], _MOST_NAMES)


def few_rows(
    n_rows: int, units: Array | None, class_sizes: Array, n_events: int | None = None
) -> list[str]:
    if n_rows < FEW_ROWS:
        return [FEW_ROWS_NOTE]
    if units is not None and units.max() + 1 < _FEW_UNITS:
        return [f"With under {_FEW_UNITS} labels or blocks, the intervals are rough."]
    if ((class_sizes > 0) & (class_sizes < _FEW_IN_CLASS)).any():
        return [f"With under {_FEW_IN_CLASS} rows in a class, the intervals tend to be too narrow."]
    if n_events is not None and n_events < _FEW_IN_CLASS:
        return [f"With under {_FEW_IN_CLASS} events, the intervals tend to be too narrow."]
    return []


def dominant_rows(sampling: SamplingVariance, names: Sequence[str], by_label: bool) -> list[str]:
    dominated = _named(names, sampling.top_share > _DOMINANT_SHARE)
    if not dominated or sampling.dof.min() < _FEW_UNITS:
        return []
    units = "labels" if by_label else "rows"
    return [f"A few {units} dominate {dominated}, whose intervals may be too narrow."]


def about_labels(labels: RowLabels | None) -> list[str]:
    """Say where the labels of these rows, from ``groups``, cannot give the usual errors."""
    if labels is None:
        return []
    by_row = "so each row counts as independent evidence, and the intervals may be far too narrow."
    if not has_enough_labels(labels):
        return [f"groups has under {LEAST_LABELS} labels (it has {labels.n_labels}), {by_row}"]
    count = len(np.unique(labels.codes))
    if count == 1:
        return [f"These rows all have the same label in groups, {by_row}"]
    worth = effective_count(labels.codes)
    if worth < _EVEN_SHARE * count:
        return [
            f"The labels in groups have uneven sizes: these {count} count as much as {worth:.0f} "
            "of equal size. The intervals may be a little too narrow."
        ]
    if count < LEAST_LABELS:
        return [f"These rows have only {count} of the labels in groups, so intervals are rough."]
    return []


def is_about_labels(note: str) -> bool:
    return note.startswith(_ABOUT_LABELS)


def few_labels_in_folds(by_fold: Sequence[Array]) -> list[str]:
    """Take the labels of each fold's held-out rows. A donor may have the row's own label."""
    own_share = np.mean([1 / effective_count(labels) for labels in by_fold])
    if round(1 / own_share) >= _FEW_IN_FOLD:
        return []
    return [
        f"Each held-out part has few of the labels in groups, so {own_share:.0%} of the donors "
        "have the row's own label. A column that is constant within a label loses about that "
        "share of its importance."
    ]


def ordered_rows(serial: Array, names: Sequence[str]) -> list[str]:
    alike = _named(names, serial > -special.ndtri(_ORDERED_ALPHA / len(names)))
    if not alike:
        return []
    return [
        f"{ORDERED_ROWS} in their effect on {alike}, so the intervals may be far too narrow and "
        "the p-values too small. For a time series, pass sampler=Blocks(length). If a patient, "
        "shop or query has many rows, pass groups."
    ]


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
    most = max(_HARMLESS_SPREAD, special.chdtri(dof, _FOLDS_ALPHA / len(names)) / dof)
    with np.errstate(invalid="ignore"):
        unstable = _named(names, means.var(axis=0, ddof=1) > most * np.square(errors).mean(axis=0))
    if not unstable:
        return []
    return [
        f"The folds disagree on {unstable} far more than their errors allow, so a refitted model "
        "may land outside the interval. If columns are correlated, group them."
    ]
