"""Naming what was measured, and warning about what the caller should not miss."""

from dataclasses import replace
from typing import Any

import numpy as np

from permimp._algorithms import Algorithm
from permimp._data import Groups
from permimp._results.importance import ImportanceResult
from permimp._results.records import Errors, Meaning
from permimp._scoring.metrics.metric import Metric
from permimp._scoring.resolve import is_several
from permimp._utils.arrays import Array
from permimp._utils.errors import listing, warn

NOISE = (
    "The model gives different outputs for the same input, so the importances include the "
    "model's own noise. Seed it, or switch off dropout and sampling."
)


def notes_of(algorithm: Algorithm) -> list[str]:
    return [*algorithm.notes, *([NOISE] if algorithm.mismatch == "noise" else [])]


def meaning_of(metric: Metric, **changes: Any) -> Meaning:
    """Describe drops in a metric. ``changes`` are fields of ``Meaning``."""
    usual = Meaning(
        metric_title=metric.title,
        is_loss=metric.is_loss,
        best=metric.best,
        from_dict=metric.from_dict,
    )
    return replace(usual, **changes)


def make_result(
    groups: Groups,
    importances: Array,
    *,
    meaning: Meaning,
    errors: Errors | None = None,
    **fields: Any,
) -> ImportanceResult:
    """Build a result. ``fields`` are its other public attributes."""
    errors = errors or Errors()
    return ImportanceResult(
        list(groups),
        {name: columns.tolist() for name, columns in groups.items()},
        importances + 0.0,  # turns -0.0 into 0.0
        standard_error=errors.standard_error,
        _meaning=meaning,
        _errors=errors,
        **fields,
    )


def come_by_name(results: list[ImportanceResult], scoring: Any) -> bool:
    """Tell whether the caller gets a dict of results, as from scikit-learn."""
    return is_several(scoring) or results[0]._meaning.from_dict


def deliver(results: list[ImportanceResult], scoring: Any = None) -> Any:
    """Warn about what the caller should not miss, and return one result or a dict of them."""
    if any(NOISE in result.notes for result in results):
        warn(NOISE)
    for result in results:
        broken: Any = ~np.isfinite(result.importances).all(axis=1)
        if broken.any():
            names = [name for name, bad in zip(result.names, broken, strict=True) if bad]
            warn(
                f"The score {result.scoring!r} is not finite after shuffling {listing(names)}, so "
                "neither are their importances."
            )
        elif not result.importances.any():
            warn(
                f"Every importance is 0 for {result.scoring!r}. The model may have memorised these "
                "rows: measure held-out rows. The metric may be too coarse: try a probability "
                'metric such as scoring="neg_log_loss". Correlated columns may stand in for each '
                "other: shuffle them together with feature_groups."
            )
    if come_by_name(results, scoring):
        return {result.scoring: result for result in results}
    return results[0]
