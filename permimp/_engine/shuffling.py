"""One measurement of permutation importance: draws, drops and standard errors."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.utils.random import sample_without_replacement

from permimp._algorithms import ALGORITHMS
from permimp._engine.disjoint_parts import DisjointPartErrors
from permimp._engine.job import Job
from permimp._engine.measurement import CheckedInputs, Measurement
from permimp._inference import cautions
from permimp._inference.standard_errors import scale_batches
from permimp._results.importance import ImportanceResult
from permimp._scoring.binding import may_be_row_mean
from permimp._scoring.metrics.metric import Metric
from permimp._scoring.scorers import Scorer
from permimp._scoring.tallies.base import Summary
from permimp._utils.checks import check_choice, check_count, check_size, count_samples
from permimp.samplers import Shuffle, _Sampler
from permimp.samplers._draws import BlockDraws, Draws, TooFewRows

LEAST_ROWS = 5  # for a standard error


@dataclass(frozen=True)
class ShuffleOptions:
    """The arguments of ``permutation_importance`` that say how to shuffle."""

    n_repeats: Any = 5
    max_samples: Any = 1.0
    sampler: Any = None
    intervals: Any = "auto"
    per_row: bool = False
    algorithm: str = "auto"

    def __post_init__(self) -> None:
        check_count("n_repeats", self.n_repeats, also=["exact"])
        check_choice("intervals", self.intervals, ("auto", True, False))
        check_choice("per_row", self.per_row, (True, False))
        check_choice("algorithm", self.algorithm, ALGORITHMS)
        if not isinstance(self.sampler, _Sampler | None):
            raise TypeError(
                "sampler must be None, or one of Shuffle(), Within(labels), Blocks(length) and "
                f"Conditional() from permimp.samplers; got {self.sampler!r}."
            )
        if not isinstance(self.intervals, str):  # such as np.True_
            object.__setattr__(self, "intervals", bool(self.intervals))

    @property
    def exact(self) -> bool:
        return isinstance(self.n_repeats, str)

    def check(self, scorers: list[Scorer], n_groups: int, n_rows: int) -> None:
        """Refuse what can be refused without a model."""
        check_size("n_repeats", n_groups, 1 if self.exact else self.n_repeats)
        if self.per_row:
            check_size("max_samples, or drop per_row", n_rows, n_groups)
        for scorer in scorers:
            self._check_row_mean(scorer.name, may_be_row_mean(scorer))

    def _check_row_mean(self, name: str, is_row_mean: bool) -> None:
        if (self.exact or self.per_row) and not is_row_mean:
            request = 'n_repeats="exact"' if self.exact else "per_row=True"
            cure = "give n_repeats a count" if self.exact else "drop per_row"
            raise ValueError(
                f"{request} needs a metric that is a mean of per-row losses, such as accuracy, "
                f"neg_log_loss, r2 or neg_mean_squared_error, and {name!r} is not one. Choose "
                f"such a metric, or {cure}."
            )

    def measure(self, inputs: CheckedInputs, seed: int) -> tuple[list[ImportanceResult], bool]:
        """Return one result per metric, and whether the caller expects a dict of them."""
        rng, n_rows = np.random.RandomState(seed), inputs.data.table.n_rows
        count = count_samples(self.max_samples, n_rows)
        self.check(inputs.scorers, len(inputs.groups), count)
        if count < n_rows:
            rows = sample_without_replacement(n_rows, count, random_state=rng)
            inputs = replace(inputs, data=inputs.data.take(rows))
            if inputs.data.weights is not None and not inputs.data.weights.any():
                raise TooFewRows(
                    f"max_samples={self.max_samples!r} drew only rows whose sample_weight is 0. "
                    "Raise it, or leave those rows out."
                )
        n_repeats = count if self.exact else self.n_repeats
        measurement = Measurement(inputs, len(inputs.groups) * n_repeats, self.algorithm)
        for metric in measurement.metrics:
            self._check_row_mean(metric.name, metric.by_row is not None)

        sampler, groups = self.sampler or Shuffle(), list(inputs.groups.values())
        draws = sampler._draw(inputs.data, groups, n_repeats, rng, inputs.workers.quiet)
        shortages = [_shortage(draws, count, metric) for metric in measurement.metrics]
        if any(shortages) and self.intervals is True:
            raise TooFewRows(max(shortages))
        custom = [k for k, metric in enumerate(measurement.metrics) if not metric.has_influence]
        parts = None
        if custom and self.intervals is True:
            parts = DisjointPartErrors(measurement, draws, seed)

        used = draws.all_pairs() if self.exact else draws
        intervals = bool(self.intervals) and not all(shortages)
        job = Job(
            measurement.algorithm, measurement.metrics, groups, used, None, intervals, self.per_row
        )
        summaries = job.run(inputs.workers, "Give n_repeats a count, or lower max_samples.")
        if parts is not None:
            means = np.array([summaries[k].drops.mean(axis=1) for k in custom])
            for k, found in zip(custom, parts.variances(custom, means), strict=True):
                summaries[k].sampling = found
        results = [
            self._result(measurement, metric, summary, draws, shortage)
            for metric, summary, shortage in zip(
                measurement.metrics, summaries, shortages, strict=True
            )
        ]
        return results, measurement.several

    def _result(
        self,
        measurement: Measurement,
        metric: Metric,
        summary: Summary,
        draws: Draws,
        shortage: str,
    ) -> ImportanceResult:
        data, names = measurement.inputs.data, list(measurement.inputs.groups)
        drops = summary.drops.mean(axis=1, keepdims=True) if self.exact else summary.drops
        notes = self.sampler._notes(draws, names) if self.sampler else []
        column = "exact" if self.exact else "repeat"
        result = measurement.result(metric, drops, notes=notes, _column=column, _takes_mirror=True)
        if (sampling := summary.sampling) is not None and not shortage:
            result.standard_error, result._dof = np.sqrt(sampling.variance), sampling.dof
            result._skew = sampling.skew.clip(0)
            result._batches = scale_batches(sampling.batches, result.standard_error)
            result.notes += cautions.few_rows(data.table.n_rows, draws.units(0), metric.class_sizes)
            result.notes += cautions.dominant_rows(sampling, names)
            if isinstance(draws, BlockDraws):
                result.notes += cautions.short_blocks(sampling, names)
        elif not self.intervals:
            result._no_inference = 'It was measured with intervals=False. Use "auto" or True.'
        else:
            result._no_inference = shortage or (
                f"{metric.name!r} has no intervals by default, since they take extra "
                "predictions. Measure again with intervals=True."
            )
        if summary.rises is not None and metric.by_row is not None:
            result.row_importances = summary.rises.T + 0.0
            result._rows = {
                "n_given": data.n_given,
                "weights": metric.by_row.weights,
                "losses": metric.row_losses(),
            }
        return result


def _shortage(draws: Draws, n_rows: int, metric: Metric) -> str:
    """Say why no standard error can be had, if none can."""
    units = draws.units(0)
    if units is not None and units.max() == 0:
        return (
            "A standard error needs at least two of the sampler's labels, blocks or cells, and "
            "these rows are all in one. Measure more rows, or use smaller units."
        )
    if n_rows < LEAST_ROWS:
        return (
            f"A standard error needs at least {LEAST_ROWS} rows, not {n_rows}. Measure more rows."
        )
    if (metric.class_sizes == 1).any() and (metric.class_sizes > 1).sum() < 2:
        return (
            f"A standard error for {metric.name!r} needs two rows of each class, and the rarest "
            "class is in 1. Measure more rows."
        )
    return ""
