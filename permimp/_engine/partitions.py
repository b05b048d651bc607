"""Tables larger than one machine: each partition is measured on the worker that holds it.

The donors are one random sample of all partitions, since files are usually sorted. Only sums come
back. For the errors they are kept by *bin*. Each row is in two bins, both as itself and as a donor:
the batch ``i % N_BATCHES`` of its number i, and its stretch of consecutive rows.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from sklearn.metrics import r2_score

from permimp._data import Dataset, as_array
from permimp._data.partitions import Partitions
from permimp._engine.errors import NOT_ASKED_FOR, note_on_training_rows, without_errors
from permimp._engine.inputs import CheckedInputs, ShuffleOptions
from permimp._engine.measurement import Measurement, check_baselines, measure
from permimp._engine.reporting import make_result, meaning_of, notes_of
from permimp._engine.shuffling import measure_shuffles
from permimp._inference.row_order import N_STRETCHES
from permimp._inference.standard_errors import (
    N_BATCHES,
    Evidence,
    SamplingVariance,
    without_double_noise,
)
from permimp._results.importance import ImportanceResult
from permimp._results.records import Errors
from permimp._scoring.binding import Scoring
from permimp._scoring.metrics.metric import Metric
from permimp._scoring.scorers import Scorer, as_scorer
from permimp._utils.arrays import Array
from permimp._utils.checks import count_samples
from permimp._utils.memory import Share, items_per_chunk
from permimp._utils.workers import Workers
from permimp.samplers import Shuffle
from permimp.samplers._draws import Listed

_MOST_DONORS = 100_000
_LEAST_ROWS = 10 * N_BATCHES  # a smaller table is gathered whole


class PartitionedRows:
    """A Dask DataFrame, and the sample of its rows that gives the donors.

    The ``sample`` stands for the table wherever the model, groups and scorers are checked.
    """

    def __init__(self, partitions: Partitions, options: ShuffleOptions, seed: int) -> None:
        if options.exact or options.per_row or not isinstance(options.sampler, Shuffle | None):
            raise ValueError(
                'n_repeats="exact", per_row and sampler need the table in memory. Drop them, or '
                "pass X.compute() and y.compute()."
            )
        self._partitions = partitions
        self._options = options
        self._seed = seed
        self._n_wanted = count_samples(options.max_samples, partitions.n_rows)
        self._n_fitting = items_per_chunk(partitions.row_bytes, Share.TASK)  # on one machine
        # The sample stays on the workers too. If one is lost, its part is drawn again.
        self._donors = partitions.take(self._draw_donors()).persist()
        self.sample: Dataset = self._donors.compute()

    def _draw_donors(self) -> Array:
        """Draw equally many rows from each batch."""
        n_rows = self._partitions.n_rows
        if n_rows < _LEAST_ROWS:
            return np.arange(n_rows)
        most = min(n_rows, _MOST_DONORS, items_per_chunk(self._partitions.row_bytes, Share.BUFFER))
        rng = np.random.default_rng(self._seed)
        count = max(1, most // N_BATCHES)
        turns = [rng.choice(n_rows // N_BATCHES, count, replace=False) for _ in range(N_BATCHES)]
        return np.sort(np.transpose(turns) * N_BATCHES + np.arange(N_BATCHES), axis=None)

    def measure(self, inputs: CheckedInputs) -> list[ImportanceResult]:
        """Return one result per metric. ``inputs`` has the rows of the sample."""
        self._options.check(inputs.scorers, len(inputs.groups), self._partitions.n_rows)
        return without_errors(self._measure(inputs), self._note_on_training_rows(inputs))

    def _note_on_training_rows(self, inputs: CheckedInputs) -> str:
        """Let a worker look at all the rows if they fit in its memory, and else at the sample."""
        import dask

        n_rows = self._partitions.n_rows
        rows = (
            self._donors if n_rows > self._n_fitting else self._partitions.take(np.arange(n_rows))
        )
        without_rows = dask.delayed(
            replace(inputs, data=self.sample.take(np.arange(1))), traverse=False
        )
        with_rows = dask.delayed(replace)(without_rows, data=rows)
        options = dask.delayed(self._options, traverse=False)
        return dask.delayed(note_on_training_rows)(with_rows, options).compute()

    def _measure(self, inputs: CheckedInputs) -> list[ImportanceResult]:
        options = self._options
        n_rows = self._partitions.n_rows
        if options.stops_early or self._n_wanted < n_rows or n_rows < _LEAST_ROWS:
            return self._measure_gathered(inputs)

        classes = inputs.model.classes
        inputs = replace(inputs, scorers=[scorer.for_classes(classes) for scorer in inputs.scorers])
        metrics = check_baselines(
            Scoring(inputs.scorers, inputs.model, self.sample).bind_unshuffled()
        )
        is_r2 = [self._is_plain_r2(scorer) for scorer in inputs.scorers]
        for metric, r2 in zip(metrics, is_r2, strict=False):
            if metric.by_row is None or not (metric.by_row.standalone or r2):
                return self._measure_gathered(inputs)
        return self._measure_each(inputs, metrics, is_r2)

    def _is_plain_r2(self, scorer: Scorer) -> bool:
        recipe = scorer.recipe
        is_r2 = recipe is not None and recipe.metric is r2_score
        return is_r2 and bool(np.isfinite(self._partitions.y_mean))

    def _measure_gathered(self, inputs: CheckedInputs) -> list[ImportanceResult]:
        """Bring a random sample to the client: ``max_samples`` rows, or as many as fit."""
        n_rows = self._partitions.n_rows
        count = self._n_wanted
        notes = []
        if count == n_rows and n_rows > self._n_fitting:
            count = self._n_fitting
            notes = [f"It was measured on a random sample of {count:,} of the {n_rows:,} rows."]
        rows = np.sort(np.random.default_rng(self._seed).choice(n_rows, count, replace=False))
        gathered = replace(inputs, data=self._partitions.take(rows).compute())
        results = measure_shuffles(gathered, replace(self._options, max_samples=1.0), self._seed)
        return [replace(result, notes=result.notes + notes) for result in results]

    def _measure_each(
        self, inputs: CheckedInputs, metrics: list[Metric], is_r2: list[bool]
    ) -> list[ImportanceResult]:
        import dask

        partitions = self._partitions
        # R² is a squared error over the variation of all of y, which no partition knows.
        scorers = [
            as_scorer("neg_mean_squared_error", scorer.name) if r2 else scorer
            for scorer, r2 in zip(inputs.scorers, is_r2, strict=True)
        ]
        job = _PartitionJob(
            inputs=replace(
                inputs,
                data=self.sample.take(np.arange(1)),
                scorers=scorers,
                scoring={scorer.name: scorer.function for scorer in scorers},
                workers=Workers(),
            ),
            options=self._options,
            centres=[partitions.y_mean if r2 else None for r2 in is_r2],
            n_rows=partitions.n_rows,
            seed=self._seed,
        )
        shared = dask.delayed(job, traverse=False)
        tasks = [
            dask.delayed(_PartitionJob.run)(shared, self._donors, start, *part)
            for start, stop, part in zip(
                partitions.starts, partitions.starts[1:], partitions.delayed(), strict=False
            )
            if stop > start
        ]
        found = dask.compute(*tasks)
        return [self._describe(inputs, metric, found, k) for k, metric in enumerate(metrics)]

    def _describe(
        self, inputs: CheckedInputs, metric: Metric, found: tuple["_Found", ...], k: int
    ) -> ImportanceResult:
        sums = _Sums(*map(sum, zip(*(part.sums[k] for part in found), strict=True)))
        total_mass = sums.mass[:N_BATCHES].sum() / 2  # each pair is in two batches
        means = sums.rises[:, :N_BATCHES].sum(axis=1) / 2 / total_mass
        errors = Errors(missing_because=NOT_ASKED_FOR)
        if self._options.intervals:
            terms = (sums.rises - np.outer(means, sums.mass)) / total_mass
            squares = sums.squares - 2 * means * sums.cross + means**2 * sums.mass_squares
            errors = self._errors(inputs, terms, squares.clip(0) / total_mass**2)
        assert metric.by_row is not None
        return make_result(
            inputs.groups,
            means[:, None],
            meaning=meaning_of(metric, column="estimate"),
            errors=errors,
            baseline=float(metric.by_row.best - sums.loss / total_mass),
            scoring=metric.name,
            algorithm=", ".join(dict.fromkeys(part.algorithm for part in found)),
            notes=list(dict.fromkeys(note for part in found for note in part.notes)),
        )

    def _errors(self, inputs: CheckedInputs, terms: Array, noise: Array) -> Errors:
        """Take the terms as groups × bins."""
        by_batch = SamplingVariance.of(terms[:, :N_BATCHES], 1, Evidence())
        sampling = replace(
            without_double_noise(by_batch, noise),
            stretches=terms[:, N_BATCHES:],
            dof=np.full(len(terms), self._partitions.n_rows - 1.0),
        )
        widened = sampling.widened_for_order(self.sample, inputs.groups)
        widened = replace(widened, dof=np.minimum(widened.dof, by_batch.dof))
        return Errors.of(sampling, widened=widened)


class _Sums(NamedTuple):
    """Over some rows, for one metric. An importance is the sum of rises over the sum of mass."""

    rises: Any  # groups × bins, weighted
    mass: Any  # by bin
    loss: Any  # without a shuffle
    # For the noise of shuffling: the sums of each row's rise squared, rise × mass, and mass squared
    squares: Any
    cross: Any
    mass_squares: Any


class _Found(NamedTuple):
    sums: list[_Sums]  # for each metric
    algorithm: str
    notes: list[str]


@dataclass(frozen=True, kw_only=True)
class _PartitionJob:
    inputs: CheckedInputs  # each partition puts in its own rows
    options: ShuffleOptions
    centres: list[float | None]  # for each metric, the mean of y if it is R²
    n_rows: int
    seed: int

    def run(self, sample: Dataset, start: int, X: Any, y: Any, weights: Any) -> _Found:
        """Measure one partition. Its draws depend only on where it starts, so it can run twice."""
        data = Dataset.check(X, y, feature_names=sample.names, is_batch=True)
        n_rows = data.table.n_rows
        n_repeats = self.options.n_repeats
        rng = np.random.default_rng([self.seed, start])

        chosen, donors = _draw_from_sample(sample.positions, n_rows, n_repeats, rng)
        groups = list(self.inputs.groups.values())

        def find_rises(measurement: Measurement) -> list[Any]:
            self.options.check_rows_stand_alone(measurement.algorithm.mismatch, "A Dask DataFrame")
            summaries = measurement.score(groups, Listed(donors[None]), Workers(), per_row=True)
            return [summary.rises for summary in summaries]

        measurement, rises = measure(
            replace(self.inputs, data=data),
            find_rises,
            n_trials=len(groups) * n_repeats * self.n_rows / n_rows,
            algorithm=self.options.algorithm,
            stream=sample.table.take(chosen).append(data.table),
            needs_row_losses=True,
        )

        middle_donors = sample.positions[chosen[donors[n_repeats // 2]]]
        positions = np.array([start + np.arange(n_rows), middle_donors])
        bins = [*positions % N_BATCHES, *(N_BATCHES + positions * N_STRETCHES // self.n_rows)]

        def sum_by_bin(values: Array) -> Array:
            return np.sum([np.bincount(each, values, N_BATCHES + N_STRETCHES) for each in bins], 0)

        weights = np.ones(n_rows) if weights is None else as_array(weights).astype(float)
        sums = []
        for metric, by_row, centre in zip(measurement.metrics, rises, self.centres, strict=True):
            mass = weights if centre is None else weights * np.square(as_array(y) - centre)
            by_row *= weights
            sums.append(
                _Sums(
                    rises=np.array([sum_by_bin(values) for values in by_row]),
                    mass=sum_by_bin(mass),
                    loss=weights @ metric.row_losses(),
                    squares=np.einsum("gi,gi->g", by_row, by_row),
                    cross=by_row @ mass,
                    mass_squares=mass @ mass,
                )
            )
        return _Found(sums, measurement.algorithm.name, notes_of(measurement.algorithm))


def _draw_from_sample(
    positions: Array, n_rows: int, n_repeats: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return the sample's rows that a partition needs, and its donors among them, by repeat.

    The donors of one row follow one another in one batch, so they are in about the same bins.
    """
    by_batch = np.argsort(positions % N_BATCHES, kind="stable").reshape(N_BATCHES, -1)
    chosen = np.sort(rng.permuted(by_batch, axis=1)[:, : n_repeats + n_rows // N_BATCHES], axis=1)
    per_batch = chosen.shape[1]
    places = rng.integers(per_batch, size=n_rows) + np.arange(n_repeats)[:, None]
    return chosen.ravel(), rng.integers(N_BATCHES, size=n_rows) * per_batch + places % per_batch
