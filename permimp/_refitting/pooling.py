"""One result from the results of several folds."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from permimp._inference.cautions import FEW_ROWS, FEW_ROWS_NOTE, unstable_folds
from permimp._inference.standard_errors import pool_folds, scale_batches
from permimp._results.importance import ImportanceResult
from permimp._utils.arrays import Array


def join_folds(
    results: Sequence[ImportanceResult],
    folds: Sequence[tuple[Array, Array]],
    of_learner: bool = False,
) -> ImportanceResult:
    """Put the folds' results side by side, with one standard error for their mean.

    It is for these fitted models on fresh rows, or with ``of_learner`` for a refit.
    """
    first = results[0]
    result = ImportanceResult(
        first.names,
        first.groups,
        np.hstack([fold.importances for fold in results]),
        baseline=float(np.mean([fold.baseline for fold in results])),
        scoring=first.scoring,
        algorithm=", ".join(dict.fromkeys(fold.algorithm for fold in results)),
        notes=[note for note in first.notes if all(note in fold.notes for fold in results)],
        folds=list(results),
        _no_inference=next((fold._no_inference for fold in results if fold._no_inference), ""),
        _takes_mirror=first._takes_mirror,
        _best=first._best,
        _metric_title=first._metric_title,
        _is_loss=first._is_loss,
        _quantity=first._quantity,
        _column="fold" if first.importances.shape[1] == 1 else first._column,
    )
    if first.rows is not None:
        result.rows = np.concatenate(_each(results, "rows"))
    if all(fold._rows is not None for fold in results):
        _join_rows(result)
    if all(fold.standard_error is not None for fold in results):
        _join_errors(result, folds, of_learner)
    return result


def _each(results: Sequence[ImportanceResult], field: str) -> list[Any]:
    return [getattr(fold, field) for fold in results]


def _join_rows(result: ImportanceResult) -> None:
    """Stack the rows' own importances. Each fold gets the same weight in all, as in the mean."""
    parts = _each(result.folds, "_rows")
    result.row_importances = np.concatenate(_each(result.folds, "row_importances"))
    result._rows = {
        "n_given": parts[0]["n_given"],
        "weights": np.concatenate([part["weights"] / len(part["weights"]) for part in parts]),
        "losses": np.concatenate([part["losses"] for part in parts]),
    }


def _join_errors(
    result: ImportanceResult, folds: Sequence[tuple[Array, Array]], of_learner: bool
) -> None:
    errors, dofs = (np.array(_each(result.folds, name)) for name in ("standard_error", "_dof"))
    result.standard_error, result._dof = pool_folds(errors, dofs, folds, of_learner)
    if all(fold._batches is not None for fold in result.folds):
        batches = np.sum(_each(result.folds, "_batches"), axis=0)
        result._batches = scale_batches(batches, result.standard_error)
    if len(np.unique(np.concatenate([test for _, test in folds]))) >= FEW_ROWS:
        result.notes = [note for note in result.notes if note != FEW_ROWS_NOTE]
    if of_learner or len(folds) > 1:
        result.notes.append(
            "The folds share training rows, so the intervals are widened by a heuristic factor."
        )
    if not of_learner:
        means = np.array(_each(result.folds, "importances_mean"))
        result.notes += unstable_folds(means, errors, result.names)
