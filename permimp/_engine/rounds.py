"""``tol`` and ``max_time``: measure each group only as much as the answer needs.

The rows are put in a random order. A *step* is a count of the first rows, and of repeats. Each
round is a plain measurement of some groups at one step, so it has the usual errors. A group whose
interval is too wide moves on to the step that should suffice, and its earlier values are dropped.

Once the rows are used up, repeats are added. They only remove the noise of shuffling. If the rows
are too few to reach ``tol`` at all, a group stops when that noise is under ``tol``.
"""

import math
import sys
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from time import perf_counter
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from permimp._data import as_array, factorize
from permimp._data.rare_values import column_rarity, concentration, rarity
from permimp._engine.inputs import CheckedInputs, ShuffleOptions
from permimp._results.importance import ImportanceResult
from permimp._results.records import Errors
from permimp._utils.arrays import Array
from permimp._utils.errors import listing

_FIRST_ROWS = 256
_FIRST_ROWS_IN_TIME = 32  # with max_time, since the first round cannot be cut short
_LEAST_LABELS = 30  # of ``groups``, in a step
_LEAST_OF_CLASS = 2  # rows, for a standard error
_SIGHTINGS = 8  # a group stops only once its rare values should have been seen so often
_LEAST_SIGHTINGS = 3  # with fewer, its interval has no bounds
_LONGEST_JUMP = 8  # times the rows; an estimate from far fewer is not trusted
_SPARE_ROWS = 1.1  # times those that seem to suffice, since a second try costs more
_LEAST_GROWTH = 1.5  # from the first step to the second
_STOPPING_ALLOWANCE = 1.05  # on the error of a group that stops early; tuned by simulation
_NOISE_SHARE = 0.5  # of the variance of one repeat, about so much is the noise of shuffling
_CHECKS = 2  # a round also predicts its rows so often for the baseline and the checks

_MISSED_TOL = "These groups did not reach tol"
_BY_THE_CLOCK = "It was measured until max_time, so the numbers depend on the clock."

Measure = Callable[[CheckedInputs, ShuffleOptions], list[ImportanceResult]]


class _Step(NamedTuple):
    n_rows: int
    n_repeats: int


def measure_in_rounds(
    inputs: CheckedInputs, options: ShuffleOptions, n_rows: int, seed: int, measure: Measure
) -> list[ImportanceResult]:
    """Return one result per metric, from at most ``n_rows`` rows."""
    clock = _Clock(options.max_time)
    labels = _whole_labels(inputs, options, n_rows)
    classes = _classes(inputs)
    order = _random_order(labels, classes, np.random.RandomState(seed))
    steps = _make_steps(inputs, options, order[:n_rows], labels, classes)
    rarities = _rarities(inputs, labels)
    progress = _Progress(steps, rarities, options)
    names = list(inputs.groups)

    step = 0
    chosen = np.arange(len(names))
    shown = inputs.workers.verbose
    with tqdm(desc="permimp", total=len(names), unit="group", disable=not shown) as bar:
        while len(chosen):
            rows = np.sort(order[: steps[step].n_rows])
            part = replace(
                inputs,
                data=inputs.data if len(rows) == len(order) else inputs.data.take(rows),
                groups={names[group]: inputs.groups[names[group]] for group in chosen},
                workers=inputs.workers.quiet,
            )
            plain = replace(options, n_repeats=steps[step].n_repeats, max_samples=1.0)
            clock.start_round()
            progress.record(step, chosen, measure(part, plain))
            clock.end_round((len(chosen) + _CHECKS) * progress.efforts[step])

            n_open = int(progress.is_open().sum())
            bar.n = len(names) - n_open
            bar.set_postfix(open=n_open)
            step, chosen = progress.next_round(clock.predictions_left())

    results = [_join(inputs, progress, metric) for metric in range(len(progress.means))]
    if options.max_time is not None:
        for result in results:
            result.notes.append(_BY_THE_CLOCK)
    return [with_note_on_tol(result, options.tol) for result in results]


def with_note_on_tol(result: ImportanceResult, tol: float | None) -> ImportanceResult:
    """Name the groups that did not reach ``tol``, in place of any such note of a fold."""
    if tol is None:
        return result
    notes = [note for note in result.notes if not note.startswith(_MISSED_TOL)]
    missed = _half_widths(result) > tol * _largest(result.importances_mean)
    if missed.any():
        names = [name for name, is_wide in zip(result.names, missed, strict=True) if is_wide]
        notes.append(f"{_MISSED_TOL}={tol:g}: {listing(names)}. They need more rows or more time.")
    return replace(result, notes=notes)


def _half_widths(result: ImportanceResult) -> Array:
    if result.standard_error is None:
        return np.full(len(result.names), np.inf)
    return np.nan_to_num(np.diff(result.confidence_interval()).ravel() / 2, nan=np.inf)


def _largest(means: Array) -> Array:
    return np.where(np.isfinite(means), means, 0).max(axis=-1, keepdims=True).clip(0)


def _whole_labels(inputs: CheckedInputs, options: ShuffleOptions, n_rows: int) -> Array | None:
    """Return the label of each row, unless the labels are too large to be drawn whole.

    Rows are then drawn from all the labels, and each label still counts once in the errors.
    """
    labels = inputs.data.labels
    if labels is None:
        return None
    codes = factorize(labels.codes)
    if any(scorer.takes_groups for scorer in inputs.scorers):  # as for the rows of a query
        return codes
    least_rows = min(_LEAST_LABELS / (codes.max() + 1), 1) * len(codes)
    most_rows = n_rows if options.max_time is None else min(n_rows, _FIRST_ROWS)
    return codes if least_rows <= most_rows else None


def _classes(inputs: CheckedInputs) -> Array:
    """Number the class of each row. Without classes, all rows get 0."""
    data = inputs.data
    no_classes = np.zeros(data.table.n_rows, dtype=int)
    if isinstance(data.y, dict | None):
        return no_classes
    y = as_array(data.y)
    facts = [scorer.facts for scorer in inputs.scorers if scorer.facts is not None]
    of_classes = [fact for fact in facts if fact.needs in ("labels", "probabilities", "ranks")]
    if y.size != len(y):
        if any(fact.row_loss is None for fact in of_classes):
            raise ValueError(
                "tol and max_time need a metric that has intervals by default, and with several "
                "labels for each row, this one has none. Save time with max_samples."
            )
        return no_classes
    has_classes = (inputs.model.is_classifier or of_classes) and not y.dtype.names
    return factorize(y.ravel()) if has_classes else no_classes


def _random_order(labels: Array | None, classes: Array, rng: np.random.RandomState) -> Array:
    """Order the rows so that the first ones hold whole labels, or else each class's share."""
    if labels is not None:
        return np.argsort(rng.permutation(labels.max() + 1)[labels], kind="stable")
    order = rng.permutation(len(classes))
    classes = classes[order]
    if not classes.any():
        return order
    # Spread the rows of each class evenly between 0 and 1.
    by_class = np.argsort(classes, kind="stable")
    counts = np.bincount(classes)
    ranks = np.arange(len(order)) - np.repeat(np.cumsum(counts) - counts, counts)
    places = (ranks + rng.rand(len(order))) / np.repeat(counts, counts)
    return order[by_class[np.argsort(places)]]


def _make_steps(
    inputs: CheckedInputs,
    options: ShuffleOptions,
    order: Array,
    labels: Array | None,
    classes: Array,
) -> list[_Step]:
    """Double the rows until they are used up, and then the repeats."""
    is_timed = options.max_time is not None
    least = _FIRST_ROWS_IN_TIME if is_timed else _FIRST_ROWS
    of_each_class = _LEAST_OF_CLASS if is_timed else _SIGHTINGS
    weights = inputs.data.weights
    counted = np.ones(len(order), bool) if weights is None else weights[order] > 0
    classes = classes[order]
    for code in np.unique(classes[counted]):
        least = max(least, 1 + np.flatnonzero(counted & (classes == code))[:of_each_class][-1])

    ends = np.arange(1, len(order) + 1)  # where a step may end
    if labels is not None:
        ends = 1 + np.flatnonzero(np.diff(labels[order], append=-1))
        least = max(least, ends[:_LEAST_LABELS][-1])

    counts = [len(order)]
    while counts[0] / 2 >= _LEAST_GROWTH * least:
        counts.insert(0, math.ceil(counts[0] / 2))
    if len(order) >= _LEAST_GROWTH * least:
        counts.insert(0, least)
    repeats = [2**k for k in range(int(options.n_repeats).bit_length() - 1)] + [options.n_repeats]
    steps = [_Step(int(ends[ends.searchsorted(count)]), 1) for count in counts]
    steps += [_Step(len(order), n_repeats) for n_repeats in repeats]
    return list(dict.fromkeys(steps))


class _Rarities(NamedTuple):
    """One row in so many holds the rare values."""

    of_groups: Array
    of_y: float  # they bear on every group


def _rarities(inputs: CheckedInputs, labels: Array | None) -> _Rarities:
    data = inputs.data
    columns = np.unique(np.concatenate(list(inputs.groups.values())))
    by_column = np.ones(data.table.n_columns)
    by_column[columns] = [column_rarity(data.table, j, labels) for j in columns]
    of_groups = np.array([by_column[group].max(initial=1) for group in inputs.groups.values()])
    targets = data.y.values() if isinstance(data.y, dict) else [data.y]
    of_y = max((rarity(as_array(y), labels) for y in targets if y is not None), default=1.0)
    # A rare value must also fall on a row that has weight.
    factor = 1 if data.weights is None else concentration(data.weights)
    return _Rarities(factor * of_groups, factor * of_y)


class _Clock:
    """Tells how much more can be predicted before ``max_time``, at the pace of the last round."""

    def __init__(self, max_time: float | None) -> None:
        self._deadline = perf_counter() + (max_time or np.inf)
        self._started = 0.0
        self._pace = 0.0  # predictions in a second

    def start_round(self) -> None:
        self._started = perf_counter()

    def end_round(self, n_predictions: float) -> None:
        seconds = max(perf_counter() - self._started, sys.float_info.epsilon)
        self._pace = n_predictions / seconds

    def predictions_left(self) -> float:
        return self._pace * (self._deadline - perf_counter())


class _Progress:
    """What is known of each group so far, and what to measure next."""

    def __init__(self, steps: list[_Step], rarities: _Rarities, options: ShuffleOptions) -> None:
        self.sizes, self.repeats = np.transpose(steps)
        self.efforts = self.sizes * self.repeats
        self.rarities = rarities
        self._tol = options.tol or 0.0
        self._is_timed = options.max_time is not None
        least_rows = _SIGHTINGS * np.maximum(rarities.of_groups, rarities.of_y)
        self._least_step = self.sizes.searchsorted(np.minimum(least_rows, self.sizes[-1]))

        n_groups = len(rarities.of_groups)
        self.rounds: list[list[ImportanceResult]] = []  # each has one result per metric
        self.last_round = np.zeros(n_groups, dtype=int)
        self.place = np.zeros(n_groups, dtype=int)  # in that round
        self.step = np.zeros(n_groups, dtype=int)  # of that round

    def record(self, step: int, groups: Array, results: list[ImportanceResult]) -> None:
        if self.sizes[step] < self.sizes[-1]:
            results = [_widened(result) for result in results]
        if not self.rounds:
            self.means = np.empty((len(results), len(groups)))
            self._half_widths = np.empty_like(self.means)
        self.means[:, groups] = [result.importances_mean for result in results]
        self._half_widths[:, groups] = [_half_widths(result) for result in results]
        self.last_round[groups] = len(self.rounds)
        self.place[groups] = np.arange(len(groups))
        self.step[groups] = step
        self.rounds.append(results)

    def _widths(self) -> Array:
        """Return half of each group's interval over the largest importance, at its widest."""
        with np.errstate(divide="ignore", invalid="ignore"):
            widths = self._half_widths / _largest(self.means)
        return np.where(self._half_widths > 0, widths, 0).max(axis=0)

    def _suffices(self, target: float) -> Array:
        """Tell, as groups × steps, which steps should be enough for the target."""
        noise = _NOISE_SHARE / self.efforts
        variance = noise + (1 - _NOISE_SHARE) / self.sizes
        scale = np.square(self._widths()) / variance[self.step]
        is_later = np.arange(len(self.sizes)) > self.step[:, None]
        most = np.where(is_later, target**2 / _SPARE_ROWS, target**2)
        suffices = scale[:, None] * variance <= most

        # If the rows are too few for the target, it is enough that the noise is under it.
        is_quiet = (scale[:, None] * noise <= most) & (self.sizes == self.sizes[-1])
        suffices = np.where(suffices.any(axis=1, keepdims=True), suffices, is_quiet)
        suffices[:, -1] = True
        return suffices & (np.arange(len(self.sizes)) >= self._least_step[:, None])

    def is_open(self) -> Array:
        if not self._tol:
            return self.step < len(self.sizes) - 1
        return ~self._suffices(self._tol)[np.arange(len(self.step)), self.step]

    def next_round(self, most_predictions: float) -> tuple[int, Array]:
        """Return the next step and its groups, which are none when all is done."""
        is_open = self.is_open()
        if not is_open.any():
            return 0, np.arange(0)

        widths = np.where(self.step < self._least_step, np.inf, self._widths())
        target = self._tol
        if self._is_timed:  # the widest go first
            target = max(target, widths[is_open].max() / 2)
            is_open &= widths >= target
        wanted = self._steps_for(target)
        step = self._lowest_step(wanted[is_open])
        groups = np.flatnonzero(is_open & (wanted <= step))

        # If time is short, take a smaller step or fewer groups.
        while step > 0 and most_predictions < (1 + _CHECKS) * self.efforts[step]:
            step -= 1
        groups = groups[self.step[groups] < step]
        room = min(most_predictions / self.efforts[step] - _CHECKS, len(groups))
        widest_first = groups[np.argsort(-widths[groups], kind="stable")]
        return step, np.sort(widest_first[: max(int(room), 0)])

    def _lowest_step(self, wanted: Array) -> int:
        """Return the lowest wanted step, or a later one if joining it saves more than it costs."""
        steps = np.unique(wanted)
        for step, later in pairwise(steps):
            extra = np.sum(wanted <= step) * (self.efforts[later] - self.efforts[step])
            if extra > _CHECKS * self.sizes[step]:
                return int(step)
        return int(steps[-1])

    def _steps_for(self, target: float) -> Array:
        """Return the next step of each group: the first that suffices, or the longest jump."""
        last = len(self.sizes) - 1
        most_rows = _LONGEST_JUMP * self.sizes[self.step]
        all_rows = self.sizes.argmax()  # the first step that has them
        furthest = self.sizes.searchsorted(most_rows)
        furthest[most_rows >= self.sizes[-1]] = all_rows + 1
        # Only all the rows show well enough whether more than two repeats would help.
        furthest[self.step >= all_rows] = last
        if not self._is_timed:  # with a clock, the pace of a much smaller round says too little
            furthest = np.maximum(furthest, self._least_step)
        wanted = np.minimum(self._suffices(target).argmax(axis=1), furthest)
        return wanted.clip(self.step + 1, last)


def _widened(result: ImportanceResult) -> ImportanceResult:
    """Allow for stopping early: rows that happen to show a small error are likelier to stop."""
    if result.standard_error is None:
        return result
    wider = _STOPPING_ALLOWANCE * result.standard_error
    errors = replace(result._errors, standard_error=wider)
    return replace(result, standard_error=wider, _errors=errors)


def _join(inputs: CheckedInputs, progress: _Progress, metric: int) -> ImportanceResult:
    """Take each group from its last round. The baseline is that of the round with most rows."""
    parts = [progress.rounds[number][metric] for number in progress.last_round]
    used = [progress.rounds[number][metric] for number in np.unique(progress.last_round)]
    n_rows = progress.sizes[progress.step]
    largest = parts[n_rows.argmax()]

    errors = Errors.gather([part._errors for part in parts], progress.place)
    rarities = progress.rarities
    enough_rows = np.maximum(_LEAST_SIGHTINGS * rarities.of_groups, rarities.of_y)
    enough_rows = np.minimum(enough_rows, progress.sizes[-1])
    if errors.standard_error is not None:  # time ran out before the rare values of these
        unbounded = np.where(n_rows < enough_rows, np.inf, errors.standard_error)
        errors = replace(errors, standard_error=unbounded)
    return replace(
        largest,
        names=list(inputs.groups),
        groups={name: columns.tolist() for name, columns in inputs.groups.items()},
        importances=progress.means[metric, :, None],
        algorithm=", ".join(dict.fromkeys(result.algorithm for result in used)),
        notes=list(largest.notes),
        standard_error=errors.standard_error,
        n_rows=n_rows,
        _meaning=replace(largest._meaning, column="estimate"),
        _errors=errors,
    )
