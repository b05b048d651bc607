"""Permutation importance of one model on one set of rows: draw, score, and describe."""

from dataclasses import replace
from functools import partial

import numpy as np
from sklearn.utils.random import sample_without_replacement

from permimp._engine.errors import DisjointPartErrors, describe_errors, why_no_errors
from permimp._engine.inputs import CheckedInputs, ShuffleOptions
from permimp._engine.measurement import ALONE, Measurement, Series, measure
from permimp._engine.reporting import meaning_of
from permimp._engine.rounds import measure_in_rounds
from permimp._inference.standard_errors import Evidence
from permimp._results.importance import ImportanceResult
from permimp._results.records import RowDetails
from permimp._scoring.metrics.metric import Metric
from permimp._scoring.tallies.base import Summary
from permimp._utils.checks import count_samples
from permimp.samplers import Shuffle
from permimp.samplers._draws import Draws, TooFewRows


def measure_shuffles(
    inputs: CheckedInputs, options: ShuffleOptions, seed: int, series: Series = ALONE
) -> list[ImportanceResult]:
    """Return one result per metric."""
    n_rows = count_samples(options.max_samples, inputs.data.table.n_rows)
    options.check(inputs.scorers, len(inputs.groups), n_rows)
    if not options.stops_early:
        return _measure_once(inputs, options, seed, series)

    def measure_round(part: CheckedInputs, plain: ShuffleOptions) -> list[ImportanceResult]:
        nonlocal series
        # The algorithm is chosen for the whole job, unless the compiler might outlast the time.
        share = part.data.table.n_rows * len(part.groups) / (n_rows * len(inputs.groups))
        whole = series if options.max_time else replace(series, length=series.length / share)
        results = _measure_once(part, plain, seed, whole)
        if results[0].algorithm == "batched":  # a slow model pays for one real shuffle only
            series = replace(series, verified=True)
        return results

    return measure_in_rounds(inputs, options, n_rows, seed, measure_round)


def _measure_once(
    inputs: CheckedInputs, options: ShuffleOptions, seed: int, series: Series
) -> list[ImportanceResult]:
    rng = np.random.RandomState(seed)
    n_rows = count_samples(options.max_samples, inputs.data.table.n_rows)
    if n_rows < inputs.data.table.n_rows:
        inputs = _sample_rows(inputs, n_rows, options, rng)

    sampler = options.sampler or Shuffle()
    groups = list(inputs.groups.values())
    n_repeats = n_rows if options.exact else options.n_repeats
    draws = sampler._draw(inputs.data, groups, n_repeats, rng, inputs.workers.quiet)

    measurement, summaries = measure(
        inputs,
        partial(_summarise, options=options, draws=draws, seed=seed),
        n_trials=len(groups) * n_repeats,
        algorithm=options.algorithm,
        series=series,
        needs_row_losses=options.exact or options.per_row,
    )
    return [
        _describe(measurement, options, draws, metric, summary)
        for metric, summary in zip(measurement.metrics, summaries, strict=True)
    ]


def _sample_rows(
    inputs: CheckedInputs, count: int, options: ShuffleOptions, rng: np.random.RandomState
) -> CheckedInputs:
    rows = sample_without_replacement(inputs.data.table.n_rows, count, random_state=rng)
    data = inputs.data.take(rows)
    if data.weights is not None and not data.weights.any():
        raise TooFewRows(
            f"max_samples={options.max_samples!r} drew only rows whose sample_weight is 0. "
            "Raise it, or leave those rows out."
        )
    return replace(inputs, data=data)


def _summarise(
    measurement: Measurement, options: ShuffleOptions, draws: Draws, seed: int
) -> list[Summary]:
    """Return each metric's drops, and their sampling variance where it is wanted."""
    inputs = measurement.inputs
    if options.stops_early:
        options.check_rows_stand_alone(measurement.algorithm.mismatch, "tol or max_time")
    for metric in measurement.metrics:
        options.check_row_mean(metric.name, metric.by_row is not None)
    shortages = [why_no_errors(draws, metric) for metric in measurement.metrics]
    if options.intervals is True and any(shortages):
        raise TooFewRows(max(shortages))

    # A metric without influence values gets its errors from disjoint parts of the rows.
    custom = [k for k, metric in enumerate(measurement.metrics) if not metric.has_influence]
    parts = None
    if custom and options.intervals is True:
        parts = DisjointPartErrors(measurement, draws, seed)

    wants_errors = options.intervals and not all(shortages)
    summaries = measurement.score(
        list(inputs.groups.values()),
        draws.all_pairs() if options.exact else draws,
        inputs.workers,
        evidence=Evidence.of(inputs.data) if wants_errors else None,
        per_row=options.per_row,
    )
    if parts is not None:
        means = np.array([summaries[k].drops.mean(axis=1) for k in custom])
        for k, sampling in zip(custom, parts.variances(custom, means), strict=True):
            summaries[k] = replace(summaries[k], sampling=sampling)
    return summaries


def _describe(
    measurement: Measurement,
    options: ShuffleOptions,
    draws: Draws,
    metric: Metric,
    summary: Summary,
) -> ImportanceResult:
    inputs = measurement.inputs
    notes = options.sampler._notes(draws, list(inputs.groups)) if options.sampler else []
    errors, cautions = describe_errors(inputs, options, draws, metric, summary.sampling)

    row_importances = None
    row_details = None
    if summary.rises is not None and metric.by_row is not None:
        row_importances = summary.rises.T + 0.0  # turns -0.0 into 0.0
        row_details = RowDetails(inputs.data.n_given, metric.by_row.weights, metric.row_losses())
    column = "exact" if options.exact else "repeat"
    return measurement.result(
        metric,
        summary.drops.mean(axis=1, keepdims=True) if options.exact else summary.drops,
        meaning=meaning_of(metric, column=column, row_details=row_details),
        errors=errors,
        notes=notes + cautions,
        row_importances=row_importances,
    )
