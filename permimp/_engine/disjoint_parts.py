"""Standard errors for metrics that have no influence values, from disjoint parts of the rows."""

from collections.abc import Sequence

import numpy as np

from permimp._data import as_array, factorize
from permimp._engine.measurement import Measurement
from permimp._inference.standard_errors import Evidence, SamplingVariance, part_variance
from permimp._utils.arrays import Array
from permimp.samplers._draws import BlockDraws, Draws, TooFewRows

_MOST_PARTS = 10
_LEAST_ROWS = 5  # of a part


class DisjointPartErrors:
    """Cuts the rows at construction, so that too few of them are refused before any long work."""

    def __init__(self, measurement: Measurement, draws: Draws, seed: int) -> None:
        self._measurement, self._draws, self._seed = measurement, draws, seed
        n_groups = len(measurement.inputs.groups)
        self._sets = [range(n_groups)] if draws.shared else [[g] for g in range(n_groups)]
        self._labels = [self._cut(draws.units(groups[0])) for groups in self._sets]

    def _cut(self, units: Array | None) -> Array:
        """Deal whole units to the parts in turn, sorted by class so that each gets its share."""
        inputs, n_rows = self._measurement.inputs, self._measurement.inputs.data.table.n_rows
        labels = Evidence.of(inputs.data).labels
        if labels is not None:
            units = factorize(labels)
        elif units is None:
            units = np.arange(n_rows)
        classes = np.zeros(n_rows, dtype=int)
        if inputs.model.classes is not None and as_array(inputs.data.y).size == n_rows:
            classes = factorize(as_array(inputs.data.y).ravel())
        counted = np.ones(n_rows, bool) if inputs.data.weights is None else inputs.data.weights > 0
        n_units, present = units.max() + 1, np.unique(classes[counted])
        fewest = min(len(np.unique(units[counted & (classes == c)])) for c in present)
        swaps_blocks = isinstance(self._draws, BlockDraws)
        most = min(_MOST_PARTS, fewest // (1 + swaps_blocks), counted.sum() // _LEAST_ROWS)
        # A unit is filed under its rarest class.
        rarity = np.where(counted, np.bincount(classes)[classes] * n_rows + classes, n_rows**2 * 2)
        strata = np.full(n_units, rarity.max())
        np.minimum.at(strata, units, rarity)
        order = np.lexsort([np.random.RandomState(self._seed).permutation(n_units), strata])
        for count in range(most, 1, -1):
            parts = (np.argsort(order) % count)[units]
            if len(np.unique((classes * count + parts)[counted])) == count * len(present):
                return parts
        raise TooFewRows(
            f"intervals=True needs enough rows for two parts with every class in each, but "
            f"there are {counted.sum()} rows, and the rarest class is in {fewest} of the rows "
            "or of the sampler's units. Measure more rows, or use a metric that has intervals "
            'by default, such as "neg_log_loss".'
        )

    def variances(self, chosen: Sequence[int], means: Array) -> list[SamplingVariance]:
        """Return the variances of the ``chosen`` metrics, whose importances are ``means``."""
        found = [
            self._measure(chosen, groups, labels, means[:, groups])
            for groups, labels in zip(self._sets, self._labels, strict=True)
        ]
        return [SamplingVariance.stack(variances) for variances in zip(*found, strict=True)]

    def _measure(
        self, chosen: Sequence[int], groups: Sequence[int], labels: Array, means: Array
    ) -> list[SamplingVariance]:
        measurement, drops, baselines = self._measurement, [], []
        columns = list(measurement.inputs.groups.values())
        for part in range(labels.max() + 1):
            rows = np.flatnonzero(labels == part)
            bound = measurement.scoring.bind(measurement.algorithm.baseline(rows), rows)
            metrics = [bound[k] for k in chosen]
            draws = self._draws.within(rows, groups[0], self._seed + 1 + part)
            summaries = measurement.score(
                [columns[g] for g in groups],
                draws,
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
        summed = (wholes != 0) & np.isclose(np.sum(baselines, axis=0), wholes, rtol=1e-6, atol=0)
        scaled = np.transpose(drops, (1, 2, 0)) * np.where(summed, len(drops), 1)[:, None, None]
        return [part_variance(*pair) for pair in zip(scaled, means, strict=True)]
