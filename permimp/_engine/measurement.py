"""One measurement: a set-up whose outputs are scored."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from permimp._algorithms import OutputRequest, choose
from permimp._data import Move, Table
from permimp._engine.inputs import CheckedInputs
from permimp._engine.job import Job
from permimp._engine.last_word import check_drops, real_scorers
from permimp._engine.loop import run_job
from permimp._engine.planning import with_listed_draws
from permimp._engine.reporting import deliver, make_result, meaning_of, notes_of
from permimp._engine.setup import Setup
from permimp._inference.standard_errors import Evidence
from permimp._results.importance import ImportanceResult
from permimp._results.records import Errors
from permimp._scoring.binding import Scoring
from permimp._scoring.metrics.metric import Metric
from permimp._scoring.tallies import tally_for
from permimp._scoring.tallies.base import Summary
from permimp._utils.arrays import Array, Outputs
from permimp._utils.errors import Declined, warn
from permimp._utils.workers import Workers
from permimp.samplers._draws import Draws, Listed


class Measurement(Setup):
    """Checked inputs, with an algorithm chosen for them and their baseline scores.

    Call ``score`` or ``drops`` inside ``run``. The first such job is checked by a real shuffle.

    Parameters
    ----------
    n_trials : float
        How many groups × repeats the caller means to run, in all.
    stream : Table, optional
        Earlier rows, which only give values, followed by the rows of the inputs.
    needs_row_losses : bool
        The work cannot be done with a scorer that only gives one number.
    check_shuffle : bool
        False if a measurement like this one has passed that check already.
    """

    metrics: list[Metric]

    def __init__(
        self,
        inputs: CheckedInputs,
        n_trials: float,
        algorithm: str = "auto",
        *,
        stream: Table | None = None,
        needs_row_losses: bool = False,
        check_shuffle: bool = True,
    ) -> None:
        self.inputs = inputs
        self.scoring = Scoring(inputs.scorers, inputs.model, inputs.data, stream is not None)
        self._needs_row_losses = needs_row_losses
        self._checks_scores = True  # until the real scorer takes over
        self._shuffle_is_checked = not check_shuffle
        table = stream or inputs.data.table
        n_rows = inputs.data.table.n_rows
        self._rows = np.arange(table.n_rows - n_rows, table.n_rows) if stream else None
        request = OutputRequest(
            model=inputs.model,
            table=table,
            methods=self.scoring.methods,
            opaque=self.scoring.opaque,
            n_predictions=n_trials * n_rows,
            ranked=self.scoring.ranks,
            n_threads=inputs.workers.local_count,
        )
        super().__init__(request, algorithm)

    @property
    def several(self) -> bool:
        """Tell whether the caller expects a dict of results."""
        return self.inputs.several or self.scoring.returns_dict

    def _prepare(self, own: Outputs | None) -> None:
        outputs = self.algorithm.unshuffled
        if self._rows is not None:
            outputs = self.algorithm.baseline(self._rows)
            own = own and {method: values[self._rows] for method, values in own.items()}
        try:
            metrics = self.scoring.bind(outputs, own=own if self._checks_scores else None)
        except Declined as reason:
            self._keep_if_named(reason)
            metrics = self.scoring.bind(outputs)
        self.metrics = check_baselines(metrics)

    def _keep_if_named(self, reason: Declined) -> None:
        """A fast algorithm that the caller named stays, if only a score differs."""
        if self._name == "auto" or self.algorithm.calls_the_model:
            raise reason
        self.algorithm.notes.append(f'The numbers may differ from those of "brute": {reason}.')
        self._checks_scores = False

    def _fall_back(self, reason: Declined) -> None:
        if not self.algorithm.calls_the_model:
            super()._fall_back(reason)
            return
        self._checks_scores = False
        notes = self.algorithm.notes
        if self._needs_row_losses:
            warn(f"The numbers may differ from scikit-learn's: {reason}.")
            notes.append(f"The numbers may differ from scikit-learn's: {reason}.")
            return
        notes.append(
            f'The real scorer got whole tables, in place of "{self.algorithm.name}": {reason}.'
        )
        self.scoring = Scoring(real_scorers(self.inputs), self.inputs.model, self.inputs.data)
        self.request = replace(
            self.request, methods=self.scoring.methods, opaque=self.scoring.opaque
        )
        self._use(choose(self.request, "brute"))
        self.algorithm.notes = notes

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
            rows=self._rows if rows is None else rows,
            evidence=evidence,
            per_row=per_row,
            cure="Give n_repeats a count, or lower max_samples.",
        )
        job = with_listed_draws(job)
        summaries = run_job(job, workers)
        noisy = self.algorithm.mismatch == "noise"
        if self._checks_scores and not (self._shuffle_is_checked or noisy):
            try:
                self._check_shuffle(job, summaries, metrics is self.metrics)
            except Declined as reason:
                self._keep_if_named(reason)
            self._shuffle_is_checked = True
        return summaries

    def _check_shuffle(self, job: Job, summaries: list[Summary], all_metrics: bool) -> None:
        """Check the last repeat of the most important group, or else one plain shuffle of it."""
        inputs = self.inputs
        known = [scorer for scorer in inputs.scorers if scorer.recipe is not None]
        if not known:  # the real scorers have seen every shuffle already
            return
        top = int(np.nan_to_num(summaries[0].drops.mean(axis=1), nan=-np.inf).argmax())
        rows = np.arange(inputs.data.table.n_rows) if self._rows is None else self._rows
        if all_metrics and not (job.meets_every_donor or job.draws.is_all_pairs):
            donors = job.draws.last_repeat(top)
            drops = [summary.drops[top, -1] for summary in summaries]
        else:
            donors = np.random.RandomState(0).permutation(rows)
            draws = Listed(donors[None, None])
            plain = Job(
                algorithm=self.algorithm,
                tallies=[tally_for(metric, draws, intervals=False) for metric in self.metrics],
                groups=[job.groups[top]],
                draws=draws,
                rows=self._rows,
            )
            drops = [summary.drops[0, 0] for summary in run_job(plain, Workers())]
        found = [pair for pair in zip(self.metrics, drops, strict=True) if not pair[0].opaque]
        move = Move(job.groups[top], rows, donors)
        check_drops(self.algorithm, replace(inputs, scorers=known), move, *zip(*found, strict=True))

    def drops(self, groups: Sequence[Array], draws: Draws, workers: Workers) -> Array:
        """Return the fall in score, as metrics × groups × repeats."""
        return np.array([summary.drops for summary in self.score(groups, draws, workers)])

    def checked_drops(self, groups: Sequence[Array], draws: Draws, workers: Workers) -> Array:
        """Return the ``drops``, for a method that has no other work to do."""
        return self.run(partial(self.drops, groups, draws, workers))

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
        return make_result(importances=importances, notes=notes, **usual | fields)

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
        return deliver(results, self.several)


def check_baselines(metrics: list[Metric]) -> list[Metric]:
    for metric in metrics:
        if not np.isfinite(metric.baseline):
            raise ValueError(
                f"The baseline score of the metric {metric.name!r} is {metric.baseline}, which is "
                "not finite, so nothing can drop from it. Check y and the model's outputs on "
                "these rows, or choose another scoring."
            )
    return metrics
