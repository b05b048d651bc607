"""One result from the results of several folds."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from scipy import sparse

from permimp._data import Dataset, RowLabels
from permimp._inference.row_order import N_STRETCHES, is_sorted_by_target, stretch_bounds
from permimp._inference.standard_errors import (
    N_BATCHES,
    Evidence,
    SamplingVariance,
    effective_count,
    moments,
    scale_batches,
    why_labels_are_too_few,
    with_outside_donors,
)
from permimp._results.importance import ImportanceResult
from permimp._results.records import Errors, RowDetails
from permimp._utils.arrays import Array, distinct_rows

_Folds: TypeAlias = Sequence[tuple[Array, Array]]  # the training and the held-out rows of each

_SHARED_ROWS_FACTOR = 1.35  # on the variance; tuned by simulation, with 5 folds
_MOST_SKEW = 0.5  # that is inferred, and not seen
_ROWS_PER_UNIT = 2  # with more, the errors count a sampler's units
_LEAST_LABELS_IN_FOLD = 3  # for an error of its own: two labels always get equal sums


def join_folds(
    results: Sequence[ImportanceResult],
    folds: _Folds,
    data: Dataset,
    *,
    of_learner: bool = False,
    outside_donors: Array | None = None,
) -> ImportanceResult:
    """Put the folds' results side by side, with one standard error for their mean.

    The error is for these fitted models on fresh rows, or with ``of_learner`` for a refit.
    ``data`` has all the caller's rows.
    ``outside_donors`` marks the groups whose donors came from all rows, and not from the part.
    """
    first = results[0]
    common = [note for note in first.notes if all(note in fold.notes for fold in results)]
    errors = _join_errors(results, folds, data, of_learner, outside_donors)
    if errors.bias is not None and np.isnan(errors.bias).any():  # perhaps only one fold says why
        common = list(dict.fromkeys(note for fold in results for note in fold.notes))

    row_details = _join_row_details(results)
    column = "fold" if first.importances.shape[1] == 1 else first._meaning.column
    return ImportanceResult(
        first.names,
        first.groups,
        np.hstack(_each(results, "importances")),
        baseline=float(np.mean(_each(results, "baseline"))),
        scoring=first.scoring,
        algorithm=", ".join(dict.fromkeys(_each(results, "algorithm"))),
        notes=common,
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
    folds: _Folds,
    data: Dataset,
    of_learner: bool,
    outside_donors: Array | None,
) -> Errors:
    parts = _each(results, "_errors")
    takes_mirror = parts[0].takes_mirror
    labels = data.labels
    held_out = np.concatenate([test for _, test in folds])
    reason = why_labels_are_too_few(labels and labels.take(held_out))
    lacking = [part.missing_because for part in parts if part.plain_variance is None]
    if reason or lacking:
        return Errors(missing_because=max(lacking, default=reason), takes_mirror=takes_mirror)

    means = np.array(_each(results, "importances_mean"))
    if labels is not None:
        sampling = _pool_labels(parts, means, folds, labels, of_learner)
        n_units: Any = effective_count(labels.codes[held_out])
    else:
        plain = _pool_separate(parts, _reuse(held_out))
        stretches = _join_stretches(parts, means, folds, is_sorted_by_target(data))
        groups = {name: np.array(columns) for name, columns in results[0].groups.items()}
        by_row = bool(plain.dof.min() * _ROWS_PER_UNIT >= len(distinct_rows(held_out)))
        sampling = replace(plain, stretches=stretches).widened_for_order(data, groups, by_row)
        n_units = plain.independent_units(sampling)
        # The fewer rows count, the more skewed is their mean. The folds are too short to show it.
        skew = np.minimum(plain.skew * np.sqrt((plain.dof + 1) / n_units), _MOST_SKEW)
        sampling = replace(sampling, skew=np.maximum(sampling.skew, skew))
    if outside_donors is not None:
        sampling = with_outside_donors(sampling, means.mean(axis=0), n_units, outside_donors)
    variance = sampling.variance * _training_factor(folds, of_learner)
    return Errors.of(replace(sampling, variance=variance), takes_mirror)


def widen_for_training(
    result: ImportanceResult, folds: _Folds, of_learner: bool = False
) -> ImportanceResult:
    """Turn the errors of one measurement of all the folds' held-out rows into those of folds."""
    errors = result._errors
    if errors.standard_error is None or errors.batches is None:
        return result
    reuse = _reuse(np.concatenate([test for _, test in folds]))
    factor = np.sqrt(reuse * _training_factor(folds, of_learner))
    errors = replace(
        errors, standard_error=errors.standard_error * factor, batches=errors.batches * factor
    )
    return replace(result, standard_error=errors.standard_error, _errors=errors)


def _training_factor(folds: _Folds, of_learner: bool) -> float:
    """Return a factor on the variance, since each fold's held-out rows train the other models.

    An interval for the learner, and not for the fitted models, takes the factor of Nadeau and
    Bengio: ``1 + K / (K - 1)`` for K folds.
    """
    if of_learner:
        n_held_out = len(distinct_rows(*(test for _, test in folds)))
        return 1 + n_held_out / float(np.mean([len(train) for train, _ in folds]))
    return _SHARED_ROWS_FACTOR if len(folds) > 1 else 1.0


def _reuse(held_out: Array) -> float:
    """Return how often a row is held out, on average. It is evidence only once."""
    return len(held_out) / len(distinct_rows(held_out))


def _plain_batches(part: Any) -> Array:
    return scale_batches(part.batches, np.sqrt(part.plain_variance))


def _pool_separate(parts: Sequence[Errors], reuse: float) -> SamplingVariance:
    """Pool folds that are separate evidence."""

    def total(field: str) -> Array:
        return np.sum(_each(parts, field), axis=0)

    count = len(parts)
    variance = total("plain_variance") / count**2 * reuse
    with np.errstate(all="ignore"):
        shares = np.array(_each(parts, "plain_variance")) / total("plain_variance")
        skew = np.sum(shares**1.5 * _each(parts, "skew"), axis=0) * np.sqrt(reuse)
    return SamplingVariance(
        variance=variance,
        dof=np.maximum((total("plain_dof") + count) / reuse - 1, 1),
        skew=np.nan_to_num(skew),
        serial=total("serial") / np.sqrt(count * reuse),
        batches=np.sum([_plain_batches(part) for part in parts], axis=0),
        stretches=np.zeros((len(variance), N_STRETCHES)),
        noise=total("noise") / count**2,
        bias=total("bias") / count,
    )


def _join_stretches(parts: Sequence[Any], means: Array, folds: _Folds, is_sorted: bool) -> Array:
    """Put the folds' stretches where they lie among all held-out rows.

    A fold's terms sum to 0, so how its importance differs from the others' is added, unless the
    rows are sorted by y.
    """
    held_out = distinct_rows(*(test for _, test in folds))
    ends = stretch_bounds(len(held_out))[1:]
    joined = np.zeros((N_STRETCHES, means.shape[1]))
    shape = N_STRETCHES, N_STRETCHES
    for part, offsets, (_, test) in zip(parts, means - means.mean(axis=0), folds, strict=True):
        bounds = stretch_bounds(len(test))
        middles = np.sort(test)[((bounds[:-1] + bounds[1:]) // 2).clip(max=len(test) - 1)]
        shares = np.diff(bounds) / len(test) * (not is_sorted)
        places = ends.searchsorted(held_out.searchsorted(middles), side="right")
        gather = sparse.csr_array((np.ones(N_STRETCHES), (places, np.arange(N_STRETCHES))), shape)
        joined += gather @ part.stretches.T + np.outer(gather @ shares, offsets)
    return joined.T / len(folds)


def _pool_labels(
    parts: Sequence[Any], means: Array, folds: _Folds, labels: RowLabels, of_learner: bool
) -> SamplingVariance:
    """Pool folds in which each label of ``groups`` is one piece of evidence."""
    held_out = np.concatenate([test for _, test in folds])
    reuse = _reuse(held_out)
    by_fold = [np.unique(labels.codes[test]) for _, test in folds]
    counts = np.array([len(own) for own in by_fold])

    if counts.min() < _LEAST_LABELS_IN_FOLD:  # each fold counts once
        sampling = SamplingVariance.of((means - means.mean(axis=0)).T, len(means), Evidence())
        dof = np.clip((sampling.dof + 1) / reuse - 1, 1, labels.n_labels - 1)
        bias = np.mean(_each(parts, "bias"), axis=0)
        return replace(sampling, variance=sampling.variance * reuse, dof=dof, bias=bias)

    # The k labels of a fold are also its donors, which costs a second degree of freedom. For a
    # useless column that is constant within a label, the variance is too low by (k - 2) / (k - 1).
    if not of_learner and len(folds) > 1:  # a refit has no donors
        parts = [
            replace(part, plain_variance=part.plain_variance * (count - 1) / (count - 2))
            for part, count in zip(parts, counts, strict=True)
        ]
    sampling = _pool_separate(parts, reuse)
    sums_of_squares, skew = moments(sampling.batches)
    if np.bincount(np.concatenate(by_fold)).max() == 1:
        return replace(sampling, skew=skew)

    # Folds that hold out rows of the same label err in the same direction.
    count = effective_count(labels.codes[held_out] % N_BATCHES)
    if sampling.batches.any():  # a custom metric has only one batch for each of its few parts
        count = min(count, int(sampling.batches.any(axis=0).sum()))
    dof = np.full(len(skew), max(count - 1, 1.0))
    return replace(sampling, variance=sums_of_squares / len(folds) ** 2, dof=dof, skew=skew)
