"""The errors of one measurement: which it gets, why it has none, and those from disjoint parts."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

from permimp._data import factorize
from permimp._engine.inputs import CheckedInputs, ShuffleOptions
from permimp._engine.measurement import Measurement
from permimp._inference.row_order import runs_of_alike_targets
from permimp._inference.standard_errors import (
    Evidence,
    SamplingVariance,
    part_variance,
    why_labels_are_too_few,
    with_outside_donors,
    with_rare_classes,
)
from permimp._models.training_rows import was_fitted_on
from permimp._models.wrappers import is_thread_safe, outermost_search
from permimp._results.importance import ImportanceResult
from permimp._results.records import Errors
from permimp._scoring.metrics.metric import Metric
from permimp._utils.arrays import Array
from permimp._utils.workers import in_background
from permimp.samplers._draws import BlockDraws, Draws, TooFewRows

_MOST_PARTS = 10
_RUNS_PER_PART = 2  # if neighbouring rows are alike, and so must stay together
LEAST_ROWS = 5  # for a standard error, and in each part
_SUM_TOLERANCE = 1e-6
NOT_ASKED_FOR = 'It was measured with intervals=False. Use "auto" or True.'
_TRAINING_ROWS = (
    "The model was fitted on these rows, where even noise looks important, so there are no "
    "intervals or p-values."
)


def describe_errors(
    inputs: CheckedInputs,
    options: ShuffleOptions,
    draws: Draws,
    metric: Metric,
    sampling: SamplingVariance | None,
    means: Array,
) -> Errors:
    """Return the errors of one metric, or why it has none. ``means`` are its importances."""
    shortage = why_no_errors(draws, metric)
    if sampling is not None and not shortage:
        is_unmatched = np.isin(np.arange(len(inputs.groups)), draws.unmatched)
        sampling = replace(sampling, bias=np.where(is_unmatched, np.nan, sampling.bias))
        by_row = draws.units(0) is None or draws.mismatches([0]) is not None
        widened = sampling.widened_for_order(inputs.data, inputs.groups, by_row)
        if not draws.crosses_units and draws.units(0) is None:
            share = draws.n_rows / inputs.data.n_given
            widened = with_outside_donors(
                widened, means, sampling.independent_units(widened), share
            )
        sizes = metric.class_sizes if metric.n_events is None else [metric.n_events, draws.n_rows]
        widened = with_rare_classes(widened, np.array(sizes))
        errors = Errors.of(sampling, takes_mirror=True, widened=widened)
        reason = why_labels_are_too_few(inputs.data.labels)
        return errors.withheld(reason) if reason else errors

    if not options.intervals:
        reason = NOT_ASKED_FOR
    else:
        reason = shortage or (
            f"{metric.name!r} has no intervals by default, since they take extra predictions. "
            "Measure again with intervals=True."
        )
    return Errors(missing_because=reason, takes_mirror=True)


def note_on_training_rows(inputs: CheckedInputs, options: ShuffleOptions) -> str:
    """If the model shows that it was fitted on these rows, say why they get no errors.

    Ask once, with all the caller's rows, and pass the answer to ``without_errors``.
    """
    estimator = inputs.model.given
    if options.intervals != "auto" or not was_fitted_on(estimator, inputs.data):
        return ""
    if outermost_search(estimator) is not None:
        return f"{_TRAINING_ROWS} Measure held-out rows, or call search_importance(search, X, y)."
    return f"{_TRAINING_ROWS} Measure held-out rows, or use PermutationImportance(model).fit(X, y)."


@contextmanager
def asking_about_training_rows(
    inputs: CheckedInputs, options: ShuffleOptions
) -> Iterator[Callable[[], str]]:
    """Yield a function that gives that note. With several workers, it is found meanwhile."""
    ask = partial(note_on_training_rows, inputs, options)
    if inputs.workers.local_count > 1 and is_thread_safe(inputs.model.given):
        with in_background(ask) as note:
            yield note.result
    else:
        yield ask


def without_errors(results: list[ImportanceResult], note: str) -> list[ImportanceResult]:
    """Withhold the errors for the reason in the note, unless that is empty."""
    if not note:
        return results
    errors = Errors(missing_because=f"{note} intervals=True gives them all the same.")
    return [
        replace(result, standard_error=None, notes=[*result.notes, note], _errors=errors)
        for result in results
    ]


def why_no_errors(draws: Draws, metric: Metric) -> str:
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


class DisjointPartErrors:
    """Standard errors for metrics that have no influence values.

    Each part of the rows is shuffled and scored on its own, and the error comes from how the parts
    differ. The rows are cut at construction, so that too few are refused before any long work.
    """

    def __init__(self, measurement: Measurement, draws: Draws, seed: int) -> None:
        self._measurement = measurement
        self._draws = draws
        self._seed = seed
        # Groups that have the same donors share one cut.
        groups = range(len(measurement.inputs.groups))
        self._sets = [groups] if draws.shared else [[group] for group in groups]
        self._cuts = [self._cut(draws.units(members[0])) for members in self._sets]

    def _cut(self, units: Array | None) -> Array:
        """Return each row's part. Units stay whole, and each part gets its share of each class."""
        data = self._measurement.inputs.data
        n_rows = data.table.n_rows
        labels = Evidence.of(data).labels
        if labels is None and units is None:
            labels = runs_of_alike_targets(data, _RUNS_PER_PART * _MOST_PARTS)
        units = np.arange(n_rows) if units is None else units
        if labels is not None and len(np.unique(labels)) <= units.max() + 1:
            units = factorize(labels)
        else:
            labels = None

        classes = data.class_codes(self._measurement.inputs.model.classes is not None)
        counted = np.ones(n_rows, bool) if data.weights is None else data.weights > 0
        present = np.unique(classes[counted])
        fewest = min(len(np.unique(units[counted & (classes == c)])) for c in present)
        least_units = 2 if isinstance(self._draws, BlockDraws) else 1  # blocks swap places
        most = min(_MOST_PARTS, fewest // least_units, counted.sum() // LEAST_ROWS)

        strata = _rarest_classes(units, classes, counted)
        for count in range(most, 1, -1):
            if labels is None:
                parts = _deal_units(strata, count, self._seed)[units]
            else:
                parts = _deal_labels(strata, count, np.unique(labels))[units]
            if len(np.unique((classes * count + parts)[counted])) == count * len(present):
                return parts
        raise TooFewRows(
            f"intervals=True needs enough rows for two parts with every class in each, but "
            f"there are {counted.sum()} rows, and the rarest class is in {fewest} of the rows, "
            "labels or units. Measure more rows, or use a metric that has intervals "
            'by default, such as "neg_log_loss".'
        )

    def variances(self, chosen: Sequence[int], means: Array) -> list[SamplingVariance]:
        """Return the variances of the ``chosen`` metrics, whose importances are ``means``."""
        found = [
            self._measure(chosen, groups, parts, means[:, groups])
            for groups, parts in zip(self._sets, self._cuts, strict=True)
        ]
        return [SamplingVariance.stack(variances) for variances in zip(*found, strict=True)]

    def _measure(
        self, chosen: Sequence[int], groups: Sequence[int], parts: Array, means: Array
    ) -> list[SamplingVariance]:
        measurement = self._measurement
        columns = list(measurement.inputs.groups.values())
        drops = []  # parts × metrics × groups
        baselines = []  # parts × metrics
        for part in range(parts.max() + 1):
            rows = np.flatnonzero(parts == part)
            bound = measurement.scoring.bind(measurement.algorithm.baseline(rows), rows)
            metrics = [bound[k] for k in chosen]
            summaries = measurement.score(
                [columns[group] for group in groups],
                self._draws.within(rows, groups[0], self._seed + 1 + part),
                measurement.inputs.workers.quiet,
                metrics=metrics,
                rows=rows,
            )
            drops.append([summary.drops.mean(axis=1) for summary in summaries])
            baselines.append([metric.baseline for metric in metrics])
        if not np.isfinite(baselines).all():
            raise TooFewRows(
                "intervals=True needs a finite score on each part of the rows, and one has none. "
                "Measure more rows, or use a metric that has intervals by default."
            )

        # A score such as that of KMeans is a sum over rows, of which each part has only a share.
        wholes = np.array([measurement.metrics[k].baseline for k in chosen])
        adds_up = np.isclose(np.sum(baselines, axis=0), wholes, rtol=_SUM_TOLERANCE, atol=0)
        factors = np.where(adds_up & (wholes != 0), len(drops), 1)
        scaled = np.transpose(drops, (1, 2, 0)) * factors[:, None, None]
        return [part_variance(*pair) for pair in zip(scaled, means, strict=True)]


def _rarest_classes(units: Array, classes: Array, counted: Array) -> Array:
    """Number the classes from the rarest, and return the lowest number in each unit."""
    by_size = np.argsort(np.bincount(classes), kind="stable")
    no_class = len(by_size)
    numbers = np.where(counted, np.argsort(by_size)[classes], no_class)
    strata = np.full(units.max() + 1, no_class)
    np.minimum.at(strata, units, numbers)
    return strata


def _deal_units(strata: Array, n_parts: int, seed: int) -> Array:
    """Deal the units to the parts in turn: class after class, each in a random order."""
    order = np.lexsort([np.random.RandomState(seed).permutation(len(strata)), strata])
    return np.argsort(order) % n_parts


def _deal_labels(strata: Array, n_parts: int, labels: Array) -> Array:
    """Cut each class's labels into equal runs, in a random order that is the same in every call.

    A label then falls into about the same part in every fold, which shows how the folds covary.
    """
    keys = np.random.RandomState(0).rand(labels.max() + 1)[labels]
    sizes = np.bincount(strata)
    starts = np.cumsum(sizes) - sizes
    places = np.argsort(np.lexsort([keys, strata])) - starts[strata]
    return places * n_parts // sizes[strata]
