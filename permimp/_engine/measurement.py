"""One measurement: an algorithm's outputs are scored, and the scores are verified."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from permimp._algorithms import Algorithm, OutputRequest, choose
from permimp._algorithms.checked import MODEL_LOCK
from permimp._data import Move, Table
from permimp._data.probe import spaced_rows
from permimp._engine.attempt import attempt, checks_in_background
from permimp._engine.inputs import CheckedInputs
from permimp._engine.loop import run_job
from permimp._engine.planning import Job, with_listed_draws
from permimp._engine.reporting import deliver, make_result, meaning_of, notes_of
from permimp._inference.standard_errors import Evidence
from permimp._models.model import Function
from permimp._results.importance import ImportanceResult
from permimp._results.records import Errors
from permimp._scoring.binding import Scoring
from permimp._scoring.metrics.metric import Metric
from permimp._scoring.resolve import call_score
from permimp._scoring.scorers import Scorer, apply, as_score
from permimp._scoring.tallies import tally_for
from permimp._scoring.tallies.base import Summary
from permimp._utils.arrays import Array, Outputs
from permimp._utils.errors import Declined
from permimp._utils.memory import Share, items_per_chunk
from permimp._utils.rounding import RANK_SCORE_SLACK, SCORE_SLACK, SCORES
from permimp._utils.workers import Workers, in_background
from permimp.samplers._draws import Draws, Listed

Outcome = TypeVar("Outcome")

_GUESSING_ROWS = 300  # on fewer, a rank metric asks the model about ties
_NEARLY_TOP = 0.5  # a group with this share of the largest importance tests a fast path as well


@dataclass(frozen=True)
class Series:
    """The like measurements of which this is one, such as those of all the folds."""

    length: float = 1  # many measurements repay a wait for the compiler
    verified: bool = False  # one of them has passed the check by a real shuffle


ALONE = Series()


def measure(
    inputs: CheckedInputs,
    work: Callable[["Measurement"], Outcome],
    *,
    n_trials: float,
    algorithm: str = "auto",
    series: Series = ALONE,
    stream: Table | None = None,
    donors: Table | None = None,
    needs_row_losses: bool = False,
) -> tuple["Measurement", Outcome]:
    """Do some work with a measurement, in the fastest way whose scores are the real scorer's.

    Parameters
    ----------
    work : callable
        It may be called again with a plainer way, so it must leave nothing behind.
    n_trials : float
        How many groups × repeats the work will run.
    stream : Table, optional
        Earlier rows, which only give values, followed by the rows of the inputs.
    donors : Table, optional
        Rows that only give values, and are numbered after the rows of the inputs.
    needs_row_losses : bool
        The work cannot be done with a scorer that only gives one number.
    """
    scoring = Scoring(inputs.scorers, inputs.model, inputs.data, is_batch=stream is not None)
    table = inputs.data.table
    rows = None  # of the algorithm's table, if it has others too
    if stream is not None and stream.n_rows > table.n_rows:
        rows = np.arange(stream.n_rows - table.n_rows, stream.n_rows)
        table = stream
    elif donors is not None:
        rows = np.arange(table.n_rows)
        table = table.append(donors)
    request = OutputRequest(
        model=inputs.model,
        table=table,
        methods=scoring.methods,
        opaque=_opaque_calls(scoring, table),
        n_predictions=series.length * n_trials * inputs.data.table.n_rows,
        ranked=scoring.ranks,
        n_threads=inputs.workers.local_count,
    )

    def work_with(chosen: Algorithm) -> tuple[Measurement, Outcome]:
        measurement = Measurement(inputs, scoring, chosen, rows, not series.verified)
        return measurement, work(measurement)

    try:
        return attempt(request, algorithm, work_with, lambda done, own: _verify(done[0], own))
    except Declined as reason:
        # Even the model's own outputs get another score than the caller's scorer gives.
        if needs_row_losses:
            raise ValueError(
                f"The score is not the mean of per-row losses that it seemed to be: {reason}. "
                'Name a metric, such as scoring="r2", or give n_repeats a count and drop per_row.'
            ) from None
        note = f"The real scorer got whole tables, since a faster way was declined: {reason}."

    scoring = Scoring(_real_scorers(inputs), inputs.model, inputs.data)
    request = replace(request, methods=scoring.methods, opaque=_opaque_calls(scoring, table))
    brute = choose(request, "brute")
    brute.notes.append(note)
    return work_with(brute)


def _opaque_calls(scoring: Scoring, table: Table) -> dict[str, Callable[[Any, Array], Array]]:
    """Rows that only give values have no y. So the whole table scores as the measured rows do."""
    own = scoring.data.table
    if table.n_rows == own.n_rows:
        return dict(scoring.opaque)

    def score(call: Callable[[Any, Array], Array], X: Any, rows: Array) -> Array:
        is_whole = len(rows) > own.n_rows
        return call(own.rows(), np.arange(own.n_rows)) if is_whole else call(X, rows)

    return {key: partial(score, call) for key, call in scoring.opaque.items()}


class _Shuffle(NamedTuple):
    """One shuffle, and the drop that we found for each metric."""

    move: Move
    drops: list[float]
    real_scores: list[float] | None = None  # if they are known already


class Measurement:
    """Checked inputs, with an algorithm for them and their baseline scores.

    ``rows`` are those of the inputs in the algorithm's table, if that has others too. With
    ``keeps_shuffle``, one shuffle of its first job is kept, to be made again for real.
    """

    def __init__(
        self,
        inputs: CheckedInputs,
        scoring: Scoring,
        algorithm: Algorithm,
        rows: Array | None,
        keeps_shuffle: bool,
    ) -> None:
        self.inputs = inputs
        self.scoring = scoring
        self.algorithm = algorithm
        self.shuffle: _Shuffle | None = None
        has_known_scorer = any(scorer.recipe for scorer in scoring.scorers)
        self._keeps_shuffle = keeps_shuffle and has_known_scorer and algorithm.mismatch != "noise"

        self.rows = rows
        outputs = algorithm.unshuffled if self.rows is None else algorithm.baseline(self.rows)
        self.metrics = check_baselines(scoring.bind(outputs))

    def score(
        self,
        groups: Sequence[Array],
        draws: Draws,
        workers: Workers,
        *,
        metrics: Sequence[Metric] | None = None,
        rows: Array | None = None,
        evidence: Evidence | None = None,
        per_row: bool = False,
    ) -> list[Summary]:
        """Return a summary for each metric. Other ``metrics`` must be bound to the ``rows``."""
        metrics = metrics or self.metrics
        job = Job(
            algorithm=self.algorithm,
            tallies=[tally_for(metric, draws, evidence is not None) for metric in metrics],
            groups=groups,
            draws=draws,
            rows=self.rows if rows is None else rows,
            evidence=evidence,
            per_row=per_row,
            cure="Give n_repeats a count, or lower max_samples.",
        )
        job = with_listed_draws(job)
        if not self._keeps_shuffle or self.shuffle is not None:
            return run_job(job, workers)
        is_plain = metrics is self.metrics and not (job.meets_every_donor or draws.is_all_pairs)
        if is_plain and job.rows is None and checks_in_background(self.algorithm):
            return self._run_beside_a_real_shuffle(job, workers)
        summaries = run_job(job, workers)
        self.shuffle = self._pick_shuffle(job, summaries, is_plain)
        return summaries

    def _run_beside_a_real_shuffle(self, job: Job, workers: Workers) -> list[Summary]:
        """Start the real shuffle on a guess of the top group, so that no worker waits for it."""
        guess = _guess_top_group(job)
        move = Move(job.groups[guess], np.arange(job.n_rows), job.draws.last_repeat(guess))

        def score_for_real() -> list[float]:
            with MODEL_LOCK:
                return _score_plainly(self.algorithm, self.inputs, move)

        with in_background(score_for_real) as real:
            summaries = run_job(job, workers)
            real_scores = real.result()
        means = summaries[0].drops.mean(axis=1)
        if means[guess] >= _NEARLY_TOP * means.max():
            drops = [summary.drops[guess, -1] for summary in summaries]
            self.shuffle = _Shuffle(move, drops, real_scores)
        else:
            self.shuffle = self._pick_shuffle(job, summaries, is_plain=True)
        return summaries

    def _pick_shuffle(self, job: Job, summaries: list[Summary], is_plain: bool) -> _Shuffle:
        """Take the last repeat of the most important group, or else one plain shuffle of it."""
        top = int(np.nan_to_num(summaries[0].drops.mean(axis=1), nan=-np.inf).argmax())
        rows = np.arange(self.inputs.data.table.n_rows) if self.rows is None else self.rows
        if is_plain:
            move = Move(job.groups[top], rows, job.draws.last_repeat(top))
            return _Shuffle(move, [summary.drops[top, -1] for summary in summaries])

        move = Move(job.groups[top], rows, np.random.RandomState(0).permutation(rows))
        draws = Listed(move.donors[None, None])
        plain = Job(
            algorithm=self.algorithm,
            tallies=[tally_for(metric, draws, intervals=False) for metric in self.metrics],
            groups=[move.columns],
            draws=draws,
            rows=self.rows,
        )
        return _Shuffle(move, [summary.drops[0, 0] for summary in run_job(plain, Workers())])

    def drops(self, groups: Sequence[Array], draws: Draws, workers: Workers) -> Array:
        """Return the fall in score, as metrics × groups × repeats."""
        return np.array([summary.drops for summary in self.score(groups, draws, workers)])

    def result(self, metric: Metric, importances: Array, **fields: Any) -> ImportanceResult:
        """Describe one metric's importances. ``fields`` go to ``make_result``."""
        usual: dict[str, Any] = {
            "groups": self.inputs.groups,
            "meaning": meaning_of(metric),
            "baseline": metric.baseline,
            "scoring": metric.name,
            "algorithm": self.algorithm.name,
            "rows": self.inputs.data.positions,
        }
        notes = notes_of(self.algorithm) + fields.pop("notes", [])
        fields = usual | fields
        fields["meaning"] = replace(fields["meaning"], fingerprint=self.inputs.data.fingerprint)
        return make_result(importances=importances, notes=notes, **fields)

    def deliver_without_inference(
        self, importances: Array, method: str, quantity: str, column: str = "repeat", **fields: Any
    ) -> Any:
        """Return the results of a method whose values are not plain drops, one for each metric."""
        errors = Errors(
            missing_because=f"{method} has no standard errors or p-values: its columns show only "
            "the noise of shuffling. Use permutation_importance for them."
        )
        results = []
        for metric, values in zip(self.metrics, importances, strict=True):
            meaning = meaning_of(metric, quantity=quantity, column=column, best=None)
            results.append(self.result(metric, values, meaning=meaning, errors=errors, **fields))
        return deliver(results, self.inputs.scoring)


def _guess_top_group(job: Job) -> int:
    """Return the group whose shuffle changes the outputs of a few rows the most."""
    rows = spaced_rows(job.n_rows, _GUESSING_ROWS)
    donors = np.random.RandomState(0).permutation(rows)
    method, before = next(iter(job.algorithm.baseline(rows).items()))
    changes = np.zeros(len(job.groups))
    for block in job.algorithm.blocks(job.groups, rows, donors[None, None]):
        after = block.dense(method, before)
        own = before[block.rows]
        sizes = np.abs(after - own) if own.dtype.kind == "f" else after != own
        changes[block.groups] += sizes.reshape(len(after), -1).sum(axis=1)
    return int(changes.argmax())


def check_baselines(metrics: list[Metric]) -> list[Metric]:
    for metric in metrics:
        check_baseline(metric.name, metric.baseline)
    return metrics


def check_baseline(name: str, score: float) -> None:
    if not np.isfinite(score):
        raise ValueError(
            f"The baseline score of the metric {name!r} is {score}, which is not finite, so "
            "nothing can drop from it. Check y and the model's outputs on these rows, or choose "
            "another scoring."
        )


def _verify(measurement: Measurement, own: Outputs) -> None:
    """Raise ``Declined`` unless the baselines, and the drops of one shuffle, are the real ones."""
    _check_baselines_against(measurement, own)
    own.clear()  # a tall table needs the room
    if measurement.shuffle is not None:
        check_shuffle(measurement, *measurement.shuffle)


def _check_baselines_against(measurement: Measurement, own: Outputs) -> None:
    algorithm = measurement.algorithm
    known = [metric for metric in measurement.metrics if not metric.opaque]
    for metric in known:
        outputs = own[metric.method]
        if measurement.rows is not None:
            outputs = outputs[measurement.rows]
        if np.array_equal(outputs, metric.outputs):
            continue
        if _differ(algorithm, metric, metric.baseline, replace(metric, outputs=outputs).baseline):
            raise Declined(f"its baseline {metric.name} differs from that of the model's outputs")


def check_shuffle(
    measurement: Measurement, move: Move, drops: list[float], scores: list[float] | None = None
) -> None:
    """Shuffle and score as scikit-learn does, and compare each metric's drop with ours."""
    found = [pair for pair in zip(measurement.metrics, drops, strict=True) if not pair[0].opaque]
    scores = scores or _score_plainly(measurement.algorithm, measurement.inputs, move)
    for (metric, drop), score in zip(found, scores, strict=True):
        if _differ(measurement.algorithm, metric, metric.baseline - drop, score):
            raise Declined(f"its drop in {metric.name} differs from that of a real shuffle")


def _differ(algorithm: Algorithm, metric: Metric, ours: float, theirs: float) -> bool:
    """Tell whether two scores differ beyond rounding. A score of NaN differs from none."""
    slack = RANK_SCORE_SLACK if algorithm.request.ranked else SCORE_SLACK
    tolerance = SCORES.of(algorithm.hints.is_float32 or metric.outputs.dtype == np.float32)
    return abs(ours - theirs) > slack + tolerance * max(abs(metric.baseline), abs(theirs))


def _real_scorers(inputs: CheckedInputs) -> list[Scorer]:
    """Return the scorers as functions that get the caller's object and a whole table."""
    if isinstance(inputs.model, Function):  # no scorer can call a plain function
        return inputs.scorers
    first = inputs.scorers[0]
    # The ``score`` of a wrapper seldom takes weights, and that of a ranker takes no queries.
    if inputs.scoring is None and inputs.data.weights is None and not first.takes_groups:
        return [Scorer(first.name, call_score)]
    return [replace(scorer, recipe=None) for scorer in inputs.scorers]


def _score_plainly(algorithm: Algorithm, inputs: CheckedInputs, move: Move) -> list[float]:
    """Return each scorer's score after the move, or NaN where it refuses the shuffled outputs."""
    # The other scorers have seen every shuffle already.
    inputs = replace(inputs, scorers=[scorer for scorer in inputs.scorers if scorer.recipe])
    model = inputs.model
    table = algorithm.request.table
    has_room = len(move.rows) <= items_per_chunk(table.row_bytes, Share.BUFFER)
    whole = has_room or algorithm.mismatch == "mixing"
    if whole and len(inputs.scorers) == 1 and not isinstance(model, Function):
        (scorer,) = _real_scorers(inputs)
        with suppress(Exception):  # as for a home-made model without the tags that a scorer reads
            return [as_score(apply(scorer, model.given, table.mix([move]), inputs.data), scorer)]

    # Else the model gives each output once, and the real scorers get it from a stand-in.
    scoring = Scoring(inputs.scorers, model, inputs.data)
    if whole:
        outputs = {method: model.call(method, table.mix([move])) for method in scoring.methods}
    else:
        outputs = algorithm.request.predict([move], scoring.methods)
    return [scoring.replayed_score(scorer, outputs) for scorer in inputs.scorers]
