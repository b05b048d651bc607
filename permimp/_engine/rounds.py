"""``tol`` and ``max_time``: measure each group only as much as the answer needs.

The rows are put in a random order. A *step* is a count of the first rows, and of repeats. Each
round is a plain measurement of some groups at one step, so it has the usual errors. A group whose
interval is too wide moves on to the step that should suffice. ``recall.py`` keeps its earlier
outputs, so only the new rows or repeats are predicted.

Once the rows are used up, repeats are added. They only remove the noise of shuffling. If the rows
are too few to reach ``tol`` at all, a group stops when that noise is under ``tol``.
"""

import math
import sys
from collections.abc import Callable
from dataclasses import replace
from time import perf_counter
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from permimp._data import as_array, factorize
from permimp._data.rare_values import column_rarities, concentration, rarity
from permimp._engine.inputs import CheckedInputs, ShuffleOptions
from permimp._engine.recall import Recall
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
_SPARE_ROWS = 1.1  # times those that seem to suffice, to spare a further round
_LEAST_GROWTH = 1.5  # from the first step to the second
_STOPPING_ALLOWANCE = 1.05  # on the error of a group that stops early; tuned by simulation
_NOISE_SHARE = 0.5  # of the variance of one repeat, about so much is the noise of shuffling
_CHECKS = 2  # the most that a round predicts its rows, for the baseline and the checks
_ROUND_COST = 3000  # predictions, which the other work of a round is taken to be worth

_MISSED_TOL = "These groups did not reach tol"
_BY_THE_CLOCK = "It was measured until max_time, so the numbers depend on the clock."

Measure = Callable[[CheckedInputs, ShuffleOptions, Recall], list[ImportanceResult]]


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
    recall = Recall(order, np.unique(progress.sizes).tolist(), seed)
    names = list(inputs.groups)
    columns = list(inputs.groups.values())

    step = 0
    chosen = np.arange(len(names))
    shown = inputs.workers.verbose
    with tqdm(desc="permimp", total=len(names), unit="group", disable=not shown) as bar:
        while len(chosen):
            rows = recall.take_sample(steps[step].n_rows)
            part = replace(
                inputs,
                data=inputs.data if len(rows) == len(order) else inputs.data.take(rows),
                groups={names[group]: columns[group] for group in chosen},
                workers=inputs.workers.quiet,
            )
            plain = replace(options, n_repeats=steps[step].n_repeats, max_samples=1.0)
            n_predictions = progress.count_predictions(step, chosen)
            clock.start_round()
            progress.record(step, chosen, measure(part, plain, recall))
            clock.end_round(n_predictions)

            still_open = [columns[k] for k in np.flatnonzero(progress.is_open())]
            recall.keep_only(still_open)
            bar.n = len(names) - len(still_open)
            bar.set_postfix(open=len(still_open))
            n_left = clock.predictions_left()
            step, chosen = progress.next_round(n_left, recall.count_kept(columns, n_left))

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
    facts = [scorer.facts for scorer in inputs.scorers if scorer.facts is not None]
    of_classes = [fact for fact in facts if fact.needs in ("labels", "probabilities", "ranks")]
    y = inputs.data.y
    has_several = not isinstance(y, dict | None) and as_array(y)[:1].size > 1
    if has_several and any(fact.row_loss is None for fact in of_classes):
        raise ValueError(
            "tol and max_time need a metric that has intervals by default, and with several "
            "labels for each row, this one has none. Save time with max_samples."
        )
    return inputs.data.class_codes(inputs.model.is_classifier or bool(of_classes))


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
    """Double the rows until they are used up, and then let the repeats grow by half."""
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
    repeats = [1]
    while repeats[-1] < options.n_repeats:
        repeats.append(min(max(repeats[-1] + 1, repeats[-1] * 3 // 2), options.n_repeats))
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
    by_column[columns] = column_rarities(data.table, columns, labels)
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

    def count_predictions(self, step: int, groups: Array) -> float:
        """Count the least that a round must predict."""
        if not self.rounds:
            return (len(groups) + _CHECKS) * self.efforts[step]
        new_rows = max(self.sizes[step] - self.sizes[self.step.max()], 0)
        return new_rows + np.sum(self.efforts[step] - self.efforts[self.step[groups]])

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

    def next_round(self, most_predictions: float, kept: Array) -> tuple[int, Array]:
        """Return the next step and its groups, which are none when all is done.

        ``kept`` counts the outputs of each group that need not be predicted again.
        """
        costs = self.efforts - kept[:, None]  # groups × steps
        room = most_predictions - _CHECKS * self.sizes
        fits = (costs <= room) & (np.arange(len(self.sizes)) > self.step[:, None])
        is_open = self.is_open() & fits.any(axis=1)
        if not is_open.any():
            return 0, np.arange(0)

        # The widest interval goes first. It is mostly that of the largest importance, which
        # settles what the other groups need.
        widths = np.where(self.step < self._least_step, np.inf, self._widths())
        groups = np.flatnonzero(is_open)
        groups = groups[np.argsort(-widths[groups], kind="stable")]
        target = self._tol
        if self._is_timed:
            target = max(target, widths[groups[0]] / 2)
            groups = groups[widths[groups] >= target]
        wanted = self._steps_for(target)[groups]
        step = min(wanted[0], np.flatnonzero(fits[groups[0]])[-1])
        groups = groups[self._may_join(wanted, step) & fits[groups, step]]
        return int(step), np.sort(groups[costs[groups, step].cumsum() <= room[step]])

    def _may_join(self, wanted: Array, step: int) -> Array:
        """Mark the groups for which going further than they want costs less than another round."""
        extra = np.bincount(wanted, self.efforts[step] - self.efforts[wanted])
        return extra[wanted] <= _ROUND_COST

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
