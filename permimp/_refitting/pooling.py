"""One result from the results of several folds."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from permimp._data import RowLabels
from permimp._inference import cautions
from permimp._inference.folds import fold_terms, pool_separate, pool_shared_labels, training_factor
from permimp._inference.standard_errors import (
    LEAST_LABELS,
    Evidence,
    SamplingVariance,
    scale_batches,
)
from permimp._results.importance import ImportanceResult
from permimp._results.records import Errors, RowDetails
from permimp._utils.arrays import Array

_SHARED_TRAINING = (
    "The folds share training rows, so the intervals are widened by a heuristic factor."
)


def join_folds(
    results: Sequence[ImportanceResult],
    folds: Sequence[tuple[Array, Array]],
    labels: RowLabels | None = None,
    *,
    of_learner: bool = False,
    notes: Sequence[str] = (),
) -> ImportanceResult:
    """Put the folds' results side by side, with one standard error for their mean.

    It is for these fitted models on fresh rows, or with ``of_learner`` for a refit. ``labels``
    are those of all the caller's rows, and ``notes`` are added to the folds' own.
    """
    first = results[0]
    common = [note for note in first.notes if all(note in fold.notes for fold in results)]
    if all(fold.standard_error is not None for fold in results):
        errors = _join_errors(results, folds, labels, of_learner)
        common = _error_notes(common, results, errors, folds, labels, of_learner)
    else:
        reason = max(fold._errors.missing_because for fold in results)
        errors = Errors(missing_because=reason, takes_mirror=first._errors.takes_mirror)

    row_details = _join_row_details(results)
    column = "fold" if first.importances.shape[1] == 1 else first._meaning.column
    return ImportanceResult(
        first.names,
        first.groups,
        np.hstack(_each(results, "importances")),
        baseline=float(np.mean(_each(results, "baseline"))),
        scoring=first.scoring,
        algorithm=", ".join(dict.fromkeys(_each(results, "algorithm"))),
        notes=[*common, *notes],
        folds=list(results),
        standard_error=errors.standard_error,
        row_importances=row_details and np.concatenate(_each(results, "row_importances")),
        rows=None if first.rows is None else np.concatenate(_each(results, "rows")),
        _meaning=replace(first._meaning, column=column, row_details=row_details),
        _errors=errors,
    )


def _each(records: Sequence[Any], field: str) -> list[Any]:
    return [getattr(record, field) for record in records]


def _join_row_details(results: Sequence[ImportanceResult]) -> RowDetails | None:
    """Each fold gets the same weight in all, as in the mean."""
    parts = _each(_each(results, "_meaning"), "row_details")
    if any(part is None for part in parts):
        return None
    weights = np.concatenate([part.weights / len(part.weights) for part in parts])
    return RowDetails(parts[0].n_given, weights, np.concatenate(_each(parts, "losses")))


def _join_errors(
    results: Sequence[ImportanceResult],
    folds: Sequence[tuple[Array, Array]],
    labels: RowLabels | None,
    of_learner: bool,
) -> Errors:
    parts = _each(results, "_errors")
    batches = np.array(_each(parts, "batches"))
    pooled_batches = batches.sum(axis=0)
    serial = np.sum(_each(parts, "serial"), axis=0) / np.sqrt(len(parts))
    held_out = np.concatenate([test for _, test in folds])

    by_fold = []  # the labels that each fold holds out
    if labels is not None and labels.n_labels >= LEAST_LABELS and len(folds) > 1:
        by_fold = [np.unique(labels.codes[test]) for _, test in folds]
    if any(len(own) == 1 for own in by_fold):
        terms = fold_terms(np.array(_each(results, "importances_mean")))
        sampling = SamplingVariance.of(terms, len(folds), Evidence())
        variance = sampling.variance
        dof = sampling.dof
        pooled_batches = sampling.batches
        serial = np.zeros(len(serial))
    elif labels is not None and by_fold and np.bincount(np.concatenate(by_fold)).max() > 1:
        variance, dof = pool_shared_labels(batches, labels.codes[held_out])
    else:
        errors = np.array(_each(parts, "standard_error"))
        variance, dof = pool_separate(errors, np.array(_each(parts, "dof")), held_out)

    standard_error = np.sqrt(variance * training_factor(folds, of_learner))
    return Errors(
        standard_error=standard_error,
        dof=dof,
        batches=scale_batches(pooled_batches, standard_error),
        serial=serial,
        takes_mirror=parts[0].takes_mirror,
    )


def _error_notes(
    common: list[str],
    results: Sequence[ImportanceResult],
    errors: Errors,
    folds: Sequence[tuple[Array, Array]],
    labels: RowLabels | None,
    of_learner: bool,
) -> list[str]:
    """Replace the notes that hold for one fold's rows by those that hold for all of them."""
    names = results[0].names
    held_out = np.unique(np.concatenate([test for _, test in folds]))
    outdated = cautions.about_labels(labels and labels.take(folds[0][1]))
    if len(held_out) >= cautions.FEW_ROWS:
        outdated.append(cautions.FEW_ROWS_NOTE)
    notes = [n for n in common if n not in outdated and not n.startswith(cautions.ORDERED_ROWS)]

    notes += cautions.about_labels(labels and labels.take(held_out))
    assert errors.serial is not None
    notes += cautions.ordered_rows(errors.serial, names)
    if of_learner or len(folds) > 1:
        notes.append(_SHARED_TRAINING)
    if not of_learner and labels is None:  # a fold has too few labels to judge its own error
        means = np.array(_each(results, "importances_mean"))
        notes += cautions.unstable_folds(means, np.array(_each(results, "standard_error")), names)
    return notes
