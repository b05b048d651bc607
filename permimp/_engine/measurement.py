"""One measurement: an algorithm's outputs are scored, and the scores are verified."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from permimp._algorithms import Algorithm, OutputRequest, choose
from permimp._algorithms.base import MODEL_LOCK
from permimp._data import Move, Table
from permimp._data.probe import spaced_rows
from permimp._engine.attempt import attempt, checks_in_background
from permimp._engine.inputs import CheckedInputs
from permimp._engine.loop import run_job
from permimp._engine.planning import Job, with_listed_draws
from permimp._engine.recall import Recall
from permimp._engine.reporting import deliver, make_result, meaning_of, notes_of
from permimp._engine.verification import (
    KeptShuffle,
    real_scorers,
    sample_for_scorers,
    score_plainly,
    verify_baselines,
    verify_shuffle,
)
from permimp._inference.standard_errors import Evidence
from permimp._results.importance import ImportanceResult
from permimp._results.records import Errors
from permimp._scoring.binding import Scoring
from permimp._scoring.metrics.metric import Metric
from permimp._scoring.tallies import tally_for
from permimp._scoring.tallies.base import Summary
from permimp._utils.arrays import Array, Outputs
from permimp._utils.errors import Declined
from permimp._utils.workers import Workers, in_background
from permimp.samplers._draws import Draws, Listed

Outcome = TypeVar("Outcome")

_GUESSING_ROWS = 300  # on fewer, a rank metric asks the model about ties
_FEW_SHUFFLES = 32  # in a job with fewer, a real one on all rows would be much of the time
_NEARLY_TOP = 0.5  # a group with this share of the largest importance tests a fast path as well


@dataclass(frozen=True)
class Series:
    """The like measurements of which this is one, such as those of all the folds."""

    length: float = 1  # many measurements repay a wait for the compiler
    verified: bool = False  # one of them has passed the check by a real shuffle
    brief_probes: bool = False  # they have passed the full probes, on all of these rows
    recall: Recall | None = None  # the outputs of the earlier ones, if these are rounds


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
        brief_probes=series.brief_probes,
    )
    if series.recall is not None and algorithm != "brute":
        request = request.knowing(series.recall.own_outputs(request.outputs_of))

    def work_with(chosen: Algorithm) -> tuple[Measurement, Outcome]:
        measurement = Measurement(inputs, scoring, chosen, rows, series)
        return measurement, work(measurement)

    try:
        return attempt(request, algorithm, work_with, lambda done, own: done[0].verify(own))
    except Declined as reason:
        # Even the model's own outputs get another score than the caller's scorer gives.
        if needs_row_losses:
            raise ValueError(
                f"The score is not the mean of per-row losses that it seemed to be: {reason}. "
                'Name a metric, such as scoring="r2", or give n_repeats a count and drop per_row.'
            ) from None
        note = f"The real scorer got whole tables, since a faster way was declined: {reason}."

    scoring = Scoring(real_scorers(inputs), inputs.model, inputs.data)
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


class Measurement:
    """Checked inputs, with an algorithm for them and their baseline scores.

    ``rows`` are those of the inputs in the algorithm's table, if that has others too. Unless the
    ``series`` is verified, one shuffle of the first job is kept, to be made again for real.
    """

    def __init__(
        self,
        inputs: CheckedInputs,
        scoring: Scoring,
        algorithm: Algorithm,
        rows: Array | None,
        series: Series,
    ) -> None:
        self.inputs = inputs
        self.scoring = scoring
        self.algorithm = algorithm
        self.shuffle: KeptShuffle | None = None
        has_known_scorer = any(scorer.recipe for scorer in scoring.scorers)
        can_verify = has_known_scorer and algorithm.mismatch != "noise"
        self._keeps_shuffle = can_verify and not series.verified
        self._recall = series.recall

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
        if self._recall is not None:
            job = self._recall.complete(job, workers)
        if not self._keeps_shuffle or self.shuffle is not None:
            return run_job(job, workers)
        is_plain = metrics is self.metrics and not (job.meets_every_donor or draws.is_all_pairs)
        if is_plain and job.rows is None and checks_in_background(job.algorithm):
            return self._run_beside_a_real_shuffle(job, workers)
        summaries = run_job(job, workers)
        self.shuffle = self._pick_shuffle(job, summaries, is_plain)
        return summaries

    def _run_beside_a_real_shuffle(self, job: Job, workers: Workers) -> list[Summary]:
        """Start the real shuffle on a guess of the top group, so that no worker waits for it."""
        guess = _guess_top_group(job)
        move = Move(job.groups[guess], np.arange(job.n_rows), job.draws.last_repeat(guess))

        # Without threads the job may be one long task, which two checks at once would slow down.
        lock = self.algorithm.request.lock if self.algorithm.hints.in_threads else MODEL_LOCK

        def score_for_real() -> list[float]:
            with lock:
                return score_plainly(self.algorithm, self.inputs, move)

        with in_background(score_for_real) as real:
            summaries = run_job(job, replace(workers, beside=real))
            real_scores = real.result()
        means = summaries[0].drops.mean(axis=1)
        if means[guess] >= _NEARLY_TOP * means.max():
            drops = [summary.drops[guess, -1] for summary in summaries]
            self.shuffle = KeptShuffle(self.inputs, self.metrics, move, drops, real_scores)
        else:
            self.shuffle = self._pick_shuffle(job, summaries, is_plain=True)
        return summaries

    def _pick_shuffle(self, job: Job, summaries: list[Summary], is_plain: bool) -> KeptShuffle:
        """Take the last repeat of the most important group, or else one plain shuffle of it."""
        top = int(np.nan_to_num(summaries[0].drops.mean(axis=1), nan=-np.inf).argmax())
        rows = np.arange(self.inputs.data.table.n_rows) if self.rows is None else self.rows
        columns = job.groups[top]
        if not is_plain:
            return self._shuffle_once(columns, rows, self.inputs, self.metrics)
        if (sample := self._sample_for_shuffle(job, columns)) is not None:
            metrics = self.scoring.bind(self.algorithm.baseline(sample), sample)
            inputs = replace(self.inputs, data=self.inputs.data.take(sample))
            return self._shuffle_once(columns, sample, inputs, metrics)
        move = Move(columns, rows, job.draws.last_repeat(top))
        drops = [summary.drops[top, -1] for summary in summaries]
        return KeptShuffle(self.inputs, self.metrics, move, drops)

    def _sample_for_shuffle(self, job: Job, columns: Array) -> Array | None:
        """Pick some rows for the real shuffle, if it would be much of a short job.

        That will do only if the model has seen each shuffle whole, as in scikit-learn. Then just
        the way of scoring is left to check.
        """
        is_short = len(job.groups) * job.n_repeats < _FEW_SHUFFLES
        by_row = self.algorithm.mismatch is None and all(metric.by_row for metric in self.metrics)
        may_do = is_short and by_row and job.rows is None
        if may_do and self.algorithm.predicts_whole(columns, job.n_repeats):
            return sample_for_scorers(self.inputs)
        return None

    def _shuffle_once(
        self, columns: Array, rows: Array, inputs: CheckedInputs, metrics: list[Metric]
    ) -> KeptShuffle:
        """Shuffle some rows of the algorithm's table, which are those of the other arguments."""
        move = Move(columns, rows, np.random.RandomState(0).permutation(rows))
        draws = Listed(move.donors[None, None])
        job = Job(
            algorithm=self.algorithm,
            tallies=[tally_for(metric, draws, intervals=False) for metric in metrics],
            groups=[columns],
            draws=draws,
            rows=rows,
        )
        drops = [summary.drops[0, 0] for summary in run_job(job, Workers())]
        return KeptShuffle(inputs, metrics, move, drops)

    def verify(self, own: Outputs) -> None:
        """Raise ``Declined`` unless the baselines and the kept shuffle's drops are real."""
        verify_baselines(self.algorithm, self.metrics, own, self.rows)
        own.clear()  # a tall table needs the room
        if self.shuffle is not None:
            verify_shuffle(self.algorithm, self.shuffle)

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
