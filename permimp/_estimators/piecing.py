"""One result for all groups, from results that each speak for some of them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from permimp._data import Groups
from permimp._results.importance import ImportanceResult
from permimp._utils.arrays import Array


def piece_together(
    groups: Groups, parts: Sequence[ImportanceResult], names_by_part: Sequence[Sequence[str]]
) -> ImportanceResult:
    """Take the named groups from each part. The others were in no fit, so their importance is 0.

    The parts must have been measured on the same folds.
    """
    place_of = {name: k for k, name in enumerate(groups)}
    sources = []
    for part, names in zip(parts, names_by_part, strict=True):
        row_of = {name: k for k, name in enumerate(part.names)}
        sources.append([row_of[name] for name in names])
    places = [place_of[name] for names in names_by_part for name in names]

    def gather(field: str, records: Sequence[Any], blank: float = 0) -> Any:
        arrays = [getattr(record, field) for record in records]
        if any(array is None for array in arrays):
            return None
        whole: Array = np.full((len(groups), *arrays[0].shape[1:]), blank, dtype=float)
        whole[places] = np.concatenate([a[rows] for a, rows in zip(arrays, sources, strict=True)])
        return whole

    errors = [part._errors for part in parts]
    standard_error = gather("standard_error", errors)
    by_fold = zip(*(part.folds for part in parts), strict=True)
    return replace(
        parts[0],
        names=list(groups),
        groups={name: columns.tolist() for name, columns in groups.items()},
        importances=gather("importances", parts),
        baseline=float(np.mean([part.baseline for part in parts])),
        notes=list(dict.fromkeys(note for part in parts for note in part.notes)),
        folds=[piece_together(groups, fold, names_by_part) for fold in by_fold],
        standard_error=standard_error,
        _errors=replace(
            errors[0],
            standard_error=standard_error,
            dof=gather("dof", errors, blank=1),
            skew=gather("skew", errors),
            batches=gather("batches", errors),
            serial=gather("serial", errors),
        ),
    )
