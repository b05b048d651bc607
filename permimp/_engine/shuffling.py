"""Permutation importance of one model on one set of rows: draw, score, and describe."""

from dataclasses import replace
from functools import partial

import numpy as np
from sklearn.utils.random import sample_without_replacement

from permimp._engine.disjoint_parts import DisjointPartErrors
from permimp._engine.inputs import CheckedInputs
from permimp._engine.measurement import Measurement
from permimp._engine.options import ShuffleOptions
from permimp._engine.reporting import meaning_of
from permimp._inference import cautions
from permimp._inference.standard_errors import Evidence, SamplingVariance, has_enough_labels
from permimp._results.importance import ImportanceResult
from permimp._results.records import Errors, RowDetails
from permimp._scoring.metrics.metric import Metric
from permimp._scoring.tallies.base import Summary
from permimp._utils.checks import count_samples
from permimp.samplers import Shuffle
from permimp.samplers._draws import BlockDraws, Draws, TooFewRows

LEAST_ROWS = 5  # for a standard error


def measure_shuffles(
    inputs: CheckedInputs, options: ShuffleOptions, seed: int
) -> tuple[list[ImportanceResult], bool]:
    """Return one result per metric, and whether the caller expects a dict of them."""
    rng = np.random.RandomState(seed)
    n_rows = count_samples(options.max_samples, inputs.data.table.n_rows)
    options.check(inputs.scorers, len(inputs.groups), n_rows)
    if n_rows < inputs.data.table.n_rows:
        inputs = _sample_rows(inputs, n_rows, options, rng)

    n_repeats = n_rows if options.exact else options.n_repeats
    measurement = Measurement(
        inputs,
        len(inputs.groups) * n_repeats * options.n_measurements,
        options.algorithm,
        needs_row_losses=options.exact or options.per_row,
        check_shuffle=options.check_shuffle,
    )
    for metric in measurement.metrics:
        options.check_row_mean(metric.name, metric.by_row is not None)

    sampler = options.sampler or Shuffle()
    groups = list(inputs.groups.values())
    draws = sampler._draw(inputs.data, groups, n_repeats, rng, inputs.workers.quiet)
    summaries = measurement.run(partial(_summarise, measurement, options, draws, seed))
    results = [
        _describe(measurement, options, draws, metric, summary)
        for metric, summary in zip(measurement.metrics, summaries, strict=True)
    ]
    return results, measurement.several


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
    shortages = [_shortage(draws, metric) for metric in measurement.metrics]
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
    shortage = _shortage(draws, metric)
    if summary.sampling is not None and not shortage:
        errors = Errors.of(summary.sampling, takes_mirror=True)
        notes += _cautions(summary.sampling, inputs, draws, metric)
        if draws.units(0) is not None:  # folds pool these scores only if they are of rows
            errors = replace(errors, serial=np.zeros(len(inputs.groups)))
    elif not options.intervals:
        reason = 'It was measured with intervals=False. Use "auto" or True.'
        errors = Errors(missing_because=reason, takes_mirror=True)
    else:
        reason = shortage or (
            f"{metric.name!r} has no intervals by default, since they take extra predictions. "
            "Measure again with intervals=True."
        )
        errors = Errors(missing_because=reason, takes_mirror=True)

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
        notes=notes,
        row_importances=row_importances,
    )


def _cautions(
    sampling: SamplingVariance, inputs: CheckedInputs, draws: Draws, metric: Metric
) -> list[str]:
    names = list(inputs.groups)
    labels = inputs.data.labels
    by_label = has_enough_labels(labels)
    units = draws.units(0)
    notes = cautions.few_rows(draws.n_rows, units, metric.class_sizes, metric.n_events)
    if units is None or by_label:  # if not, the sampler's units are the evidence
        notes += cautions.about_labels(labels)
    notes += cautions.dominant_rows(sampling, names, by_label)
    if isinstance(draws, BlockDraws):
        notes += cautions.short_blocks(sampling.serial, names)
    if units is None:
        notes += cautions.ordered_rows(sampling.serial, names)
    return notes


def _shortage(draws: Draws, metric: Metric) -> str:
    """Say why no standard error can be had, if none can."""
    units = draws.units(0)
    if units is not None and units.max() == 0:
        return (
            "A standard error needs at least two of the sampler's labels, blocks or cells, and "
            "these rows are all in one. Measure more rows, or use smaller units."
        )
    if draws.n_rows < LEAST_ROWS:
        return (
            f"A standard error needs at least {LEAST_ROWS} rows, not {draws.n_rows}. Measure more "
            "rows."
        )
    if (metric.class_sizes == 1).any() and (metric.class_sizes > 1).sum() < 2:
        return (
            f"A standard error for {metric.name!r} needs two rows of each class, and the rarest "
            "class is in 1. Measure more rows."
        )
    return ""
