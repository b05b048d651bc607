"""One result from the results of several folds."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from permimp._data import RowLabels
from permimp._inference import cautions
from permimp._inference.folds import (
    LEAST_LABELS_IN_FOLD,
    few_labels_factors,
    pool_as_observations,
    pool_separate,
    pool_serial,
    pool_shared_labels,
    training_factor,
)
from permimp._inference.standard_errors import has_enough_labels, moments, scale_batches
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

    The error is for these fitted models on fresh rows, or with ``of_learner`` for a refit.
    ``labels`` are those of all the caller's rows, and ``notes`` are added to the folds' own.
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
        n_rows=None if first.n_rows is None else np.sum(_each(results, "n_rows"), axis=0),
        _meaning=replace(first._meaning, column=column, row_details=row_details),
        _errors=errors,
    )


def _each(records: Sequence[Any], field: str) -> list[Any]:
    return [getattr(record, field) for record in records]


def _join_row_details(results: Sequence[ImportanceResult]) -> RowDetails | None:
    """Give each fold the same total weight, as the mean over folds does."""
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
    held_out = np.concatenate([test for _, test in folds])
    errors = np.array(_each(parts, "standard_error"))
    batches = np.array(_each(parts, "batches"))
    serial = pool_serial(np.array(_each(parts, "serial")), held_out)

    by_fold = []  # the labels that each fold holds out, if labels are the evidence
    if labels is not None and has_enough_labels(labels) and len(folds) > 1:
        by_fold = [np.unique(labels.codes[test]) for _, test in folds]
    counts = np.array([len(own) for own in by_fold])
    if by_fold and not of_learner:  # a refit has no donors
        factors = few_labels_factors(counts)
        errors = errors * factors[:, None]
        batches = batches * factors[:, None, None]
    pooled_batches = batches.sum(axis=0)

    if (counts < LEAST_LABELS_IN_FOLD).any():
        sampling = pool_as_observations(np.array(_each(results, "importances_mean")), held_out)
        variance = sampling.variance
        dof = sampling.dof
        pooled_batches = sampling.batches
        serial = sampling.serial
    elif labels is not None and by_fold and np.bincount(np.concatenate(by_fold)).max() > 1:
        variance, dof = pool_shared_labels(batches, labels.codes[held_out])
    else:
        variance, dof = pool_separate(errors, np.array(_each(parts, "dof")), held_out)

    standard_error = np.sqrt(variance * training_factor(folds, of_learner))
    _, _, skew = moments(pooled_batches)  # it matters where the evidence is a few dozen labels
    return Errors(
        standard_error=standard_error,
        dof=dof,
        skew=skew.clip(0) if has_enough_labels(labels) else None,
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
    notes = [
        note
        for note in common
        if not (cautions.is_about_labels(note) or note.startswith(cautions.ORDERED_ROWS))
        and not (note == cautions.FEW_ROWS_NOTE and len(held_out) >= cautions.FEW_ROWS)
    ]

    if labels is not None:
        notes += cautions.about_labels(labels.take(held_out))
    if labels is not None and not of_learner:  # a refit has no donors
        notes += cautions.few_labels_in_folds([labels.codes[test] for _, test in folds])
    assert errors.serial is not None
    notes += cautions.ordered_rows(errors.serial, names)
    if of_learner or len(folds) > 1:
        notes.append(_SHARED_TRAINING)
    # With labels, a fold has too few of them to judge its own error.
    if not of_learner and not has_enough_labels(labels):
        means = np.array(_each(results, "importances_mean"))
        notes += cautions.unstable_folds(means, np.array(_each(results, "standard_error")), names)
    return notes
