"""Permutation importance of one model on one set of rows: draw, score, and describe."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from sklearn.utils.random import sample_without_replacement

from permimp._data import Table
from permimp._engine.errors import DisjointPartErrors, describe_errors, why_no_errors
from permimp._engine.inputs import CheckedInputs, ShuffleOptions
from permimp._engine.measurement import ALONE, Measurement, Series, measure
from permimp._engine.recall import Recall
from permimp._engine.reporting import meaning_of
from permimp._engine.rounds import measure_in_rounds
from permimp._inference.standard_errors import Evidence
from permimp._results.importance import ImportanceResult
from permimp._results.records import RowDetails
from permimp._scoring.metrics.metric import Metric
from permimp._scoring.tallies.base import Summary
from permimp._utils.arrays import Array
from permimp._utils.checks import count_samples
from permimp._utils.seeds import draw_seed
from permimp.samplers import Shuffle
from permimp.samplers._draws import Draws, TooFewRows

_LEAST_OF_CLASS = 2  # rows in a sample, for a standard error
_WELL_CHECKED_ROWS = 2000
_MOST_PAIRS = 10**9  # of row and donor, over all groups


def measure_shuffles(
    inputs: CheckedInputs,
    options: ShuffleOptions,
    seed: int,
    series: Series = ALONE,
    donors: Table | None = None,
) -> list[ImportanceResult]:
    """Return one result per metric. ``donors`` give the values, in place of the rows themselves."""
    n_rows = _count_rows(inputs, options)
    options.check(inputs.scorers, len(inputs.groups), n_rows)
    if not options.stops_early:
        return _measure_once(inputs, options, seed, series, donors)

    is_batched = False

    def measure_round(
        part: CheckedInputs, plain: ShuffleOptions, recall: Recall
    ) -> list[ImportanceResult]:
        nonlocal series, is_batched
        # A fast algorithm is chosen for the whole job, unless the compiler might outlast the time.
        share = part.data.table.n_rows * len(part.groups) / (n_rows * len(inputs.groups))
        is_settled = is_batched or options.max_time is not None
        whole = series if is_settled else replace(series, length=series.length / share)
        if donors is None:  # else a row's donors change with the sample
            is_probed = is_batched and not recall.has_new_rows
            whole = replace(whole, brief_probes=is_probed, recall=recall)
        results = _measure_once(part, plain, seed, whole, donors)

        # One real shuffle is enough: any one of a slow model, and one on many rows of a fast one.
        used = results[0].algorithm
        is_batched = used == "batched"
        if is_batched or (used != "brute" and part.data.table.n_rows >= _WELL_CHECKED_ROWS):
            series = replace(series, verified=True)
        return results

    return measure_in_rounds(inputs, options, n_rows, seed, measure_round)


def _measure_once(
    inputs: CheckedInputs, options: ShuffleOptions, seed: int, series: Series, donors: Table | None
) -> list[ImportanceResult]:
    rng = np.random.RandomState(seed)
    n_rows = _count_rows(inputs, options)
    if n_rows < inputs.data.table.n_rows:
        inputs = _sample_rows(inputs, n_rows, options, rng)

    sampler = options.sampler or Shuffle()
    groups = list(inputs.groups.values())
    n_repeats = n_rows if options.exact else options.n_repeats
    if series.recall is not None:
        draws = series.recall.draws(n_repeats)
    elif donors is None:
        draws = sampler._draw(inputs.data, groups, n_repeats, rng, inputs.workers.quiet)
    else:
        donors, draws = _draw_from(donors, n_rows, len(groups), options, rng)
        n_repeats = draws.n_repeats

    measurement, summaries = measure(
        inputs,
        partial(_summarise, options=options, draws=draws, seed=seed),
        n_trials=len(groups) * n_repeats,
        algorithm=options.algorithm,
        series=series,
        donors=donors,
        needs_row_losses=options.exact or options.per_row,
    )
    return [
        _describe(measurement, options, draws, metric, summary)
        for metric, summary in zip(measurement.metrics, summaries, strict=True)
    ]


def _count_rows(inputs: CheckedInputs, options: ShuffleOptions) -> int:
    n_rows = inputs.data.table.n_rows
    return 1 if n_rows == 1 else count_samples(options.max_samples, n_rows)


def with_every_class(
    inputs: CheckedInputs, options: ShuffleOptions, seed: int
) -> tuple[CheckedInputs, ShuffleOptions]:
    """Draw a classifier's ``max_samples`` rows now, so that even a rare class is among them."""
    data = inputs.data
    count = _count_rows(inputs, options)
    if count == data.table.n_rows or not inputs.model.is_classifier or data.single_target is None:
        return inputs, options
    order = np.random.default_rng(seed).permutation(data.table.n_rows)
    classes = data.class_codes(has_classes=True)[order]
    is_needed = np.zeros(len(order), dtype=bool)
    for code in range(classes.max() + 1):
        is_needed[np.flatnonzero(classes == code)[:_LEAST_OF_CLASS]] = True
    rows = order[np.argsort(~is_needed, kind="stable")[: max(count, is_needed.sum())]]
    return replace(inputs, data=data.take(np.sort(rows))), replace(options, max_samples=1.0)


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


class _OutsideDraws(Draws):
    """Each row takes from rows that only give values, which are numbered from ``first``."""

    crosses_units = False  # a donor is no measured row, so it has no part in the errors

    def __init__(
        self, n_rows: int, first: int, n_donors: int, n_repeats: int | None, seed: int
    ) -> None:
        self.n_rows = n_rows
        self.n_repeats = n_repeats or n_donors  # None lets each row meet every donor
        self._arguments = (first, n_donors, n_repeats)
        self._seed = seed

    def stream(self, group: int) -> Iterator[Array]:
        first, n_donors, n_repeats = self._arguments
        if n_repeats is None:
            return (np.full(self.n_rows, first + donor) for donor in range(n_donors))
        rng = np.random.default_rng(self._seed)
        return (first + np.resize(rng.permutation(n_donors), self.n_rows) for _ in range(n_repeats))

    def all_pairs(self) -> Draws:
        return self

    def within(self, rows: Array, group: int, seed: int) -> Draws:
        return _OutsideDraws(len(rows), *self._arguments, seed)


def _draw_from(
    donors: Table, n_rows: int, n_groups: int, options: ShuffleOptions, rng: np.random.RandomState
) -> tuple[Table, Draws]:
    """Return as many of the donors as are needed, and the draws among them."""
    if options.exact and n_rows * donors.n_rows * n_groups > _MOST_PAIRS:
        raise ValueError(
            f"All pairs of row and donor would take over {_MOST_PAIRS:,} predictions. Give "
            "n_repeats a count, or lower max_samples."
        )
    n_repeats = None if options.exact else options.n_repeats
    if n_repeats is not None and n_rows * n_repeats < donors.n_rows:
        rows = sample_without_replacement(donors.n_rows, n_rows * n_repeats, random_state=rng)
        donors = donors.take(np.sort(rows))
    return donors, _OutsideDraws(n_rows, n_rows, donors.n_rows, n_repeats, draw_seed(rng))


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
    means = summary.drops.mean(axis=1)
    errors = describe_errors(inputs, options, draws, metric, summary.sampling, means)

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
