"""The sampling variance of an importance, from sums over rows, labels, units or parts.

A *term* is one row's part in the error of an importance. The terms of a group sum to 0.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np

from permimp._data import Dataset, Groups, RowLabels
from permimp._inference.row_order import (
    N_STRETCHES,
    RowOrder,
    coarser,
    depends_on_order,
    long_run_variance,
    serial_score_of_blocks,
    stretch_sums,
)
from permimp._utils.arrays import Array, slices

N_BATCHES = 97  # a prime, so that no common period of the rows lines up with the batches
LEAST_LABELS = 5  # of ``groups``, for a standard error
_SIGNIFICANT = 1.645  # standard errors, at the level 5%
_AT_ONCE = 2**16  # terms, so that they stay in the cache


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """Which of the measured rows belong together, and which were neighbours in the caller's X."""

    labels: Array | None = None  # the number of each row's label, if labels are the evidence
    row_order: RowOrder | None = None  # if neighbouring rows are to be tested

    @classmethod
    def of(cls, data: Dataset) -> Self:
        labels = data.labels
        if labels is not None and np.ptp(labels.codes) > 0:
            return cls(labels=labels.codes)
        return cls(row_order=RowOrder.of(data))


@dataclass(frozen=True)
class SamplingVariance:
    """The sampling variance of each group's importance, and the shape of the terms behind it."""

    variance: Array
    dof: Array
    skew: Array  # of the importance
    serial: Array  # how alike neighbouring rows or units are, as a standard normal score
    batches: Array  # groups × N_BATCHES: sums of the terms, which show how the groups covary
    stretches: Array  # groups × N_STRETCHES: the importance's error, by stretch of the rows
    noise: Array  # of shuffling, which the terms show once more than the variance has it
    bias: (
        Array  # how much too high the importance may be, since donors do not match; NaN if unknown
    )

    @property
    def standard_error(self) -> Array:
        """It is so wide that a significant importance is still so without its bias."""
        return np.sqrt(self.variance) + self.bias.clip(0) / _SIGNIFICANT

    @classmethod
    def stack(cls, parts: Sequence[Self]) -> Self:
        """Join the variances of successive groups."""
        return cls(*(np.concatenate([getattr(p, f.name) for p in parts]) for f in fields(cls)))

    @classmethod
    def of(cls, terms: Array, divisor: int, evidence: Evidence) -> Self:
        """Take terms as groups × rows. An importance is a sum over rows, over ``divisor``."""
        parts = [terms[part] for part in slices(len(terms), max(1, _AT_ONCE // terms.shape[1]))]
        if evidence.labels is None:
            return cls.stack([cls._of_rows(part, divisor, evidence) for part in parts])
        numbers, label_of_row = np.unique(evidence.labels, return_inverse=True)
        return cls.stack([cls._of_labels(part, divisor, label_of_row, numbers) for part in parts])

    @classmethod
    def _of_rows(cls, terms: Array, divisor: int, evidence: Evidence) -> Self:
        n_groups, n_rows = terms.shape
        sums_of_squares, skew = moments(terms)
        serial = np.zeros(n_groups)
        stretches = np.zeros((n_groups, N_STRETCHES))
        if evidence.row_order is not None:
            arranged = evidence.row_order.arrange(terms)
            serial = evidence.row_order.serial_scores(arranged, sums_of_squares)
            stretches = stretch_sums(arranged) / divisor
        return cls(
            variance=sums_of_squares * n_rows / max(n_rows - 1, 1) / divisor**2,
            dof=np.full(n_groups, n_rows - 1.0),
            skew=skew,
            serial=serial,
            batches=_batch_sums(terms),
            stretches=stretches,
            noise=np.zeros(n_groups),
            bias=np.zeros(n_groups),
        )

    @classmethod
    def _of_labels(cls, terms: Array, divisor: int, label_of_row: Array, numbers: Array) -> Self:
        """Count each label once.

        A large label pulls the mean towards itself, so its sum looks too small. Dividing by the
        root of the other labels' share of the rows makes up for that.
        """
        shares = np.bincount(label_of_row) / len(label_of_row)
        sums = np.array([np.bincount(label_of_row, values) for values in terms])
        _, skew = moments(sums)
        sums /= np.sqrt(1 - shares)
        # A label is in the same batch in every fold, which shows how the folds covary.
        batches = [np.bincount(numbers % N_BATCHES, values, N_BATCHES) for values in sums]
        return cls(
            variance=np.square(sums).sum(axis=1) / divisor**2,
            dof=np.full(len(terms), max(effective_count(label_of_row) - 1, 1)),
            skew=skew,
            serial=np.zeros(len(terms)),
            batches=np.array(batches),
            stretches=np.zeros((len(terms), N_STRETCHES)),
            noise=np.zeros(len(terms)),
            bias=np.zeros(len(terms)),
        )

    @classmethod
    def of_units(
        cls,
        terms: Array,
        units: Iterable[Any],
        divisor: int,
        shared: bool,
        evidence: Evidence,
    ) -> Self:
        """Count each of a sampler's cells or blocks once.

        Unless all groups have the same units (``shared``), batches and neighbours are rows.
        """
        found = []
        for values, unit_of_row in zip(terms, units, strict=True):
            sums = np.bincount(unit_of_row, values)
            by_unit = cls._of_rows(sums[None], divisor, Evidence())
            by_row = cls._of_rows(values[None], divisor, evidence)
            serial = np.array([serial_score_of_blocks(sums)]) if shared else by_row.serial
            batches = by_unit.batches if shared else by_row.batches
            found.append(
                replace(by_unit, serial=serial, batches=batches, stretches=by_row.stretches)
            )
        return cls.stack(found)

    def widened_for_order(self, data: Dataset, groups: Groups, by_row: bool = True) -> Self:
        """Allow for rows that are like their neighbours, in the groups where they are.

        Without ``by_row``, the variance counts a sampler's units, which may allow for it already.
        """
        if not self.stretches.any():
            return self
        plain = self.variance + self.noise
        variance, n_waves, is_inflated = long_run_variance(self.stretches, plain, self.dof + 1)
        ordered = depends_on_order(data, groups, self.serial, is_inflated, by_row=by_row)
        if not ordered.any():
            return self
        skew = self.skew.copy()
        _, slow_skew = moments(coarser(self.stretches[ordered], n_waves[ordered] + 1))
        skew[ordered] = np.maximum(slow_skew, skew[ordered])
        return replace(
            self,
            variance=np.where(
                ordered, np.fmax(variance - self.noise, self.variance), self.variance
            ),
            dof=np.where(ordered, np.minimum(n_waves, self.dof), self.dof),
            skew=skew,
        )

    def independent_units(self, widened: Self) -> Array:
        """Return how many independent rows or labels would give the ``widened`` variance."""
        with np.errstate(invalid="ignore"):
            return (self.dof + 1) * np.nan_to_num(self.variance / widened.variance, nan=1)

    def or_larger(self, other: Self) -> Self:
        """For each group, take the larger of two variances. The second is that of the sampler."""
        larger = other.variance > self.variance
        return replace(
            self,
            variance=np.where(larger, other.variance, self.variance),
            dof=np.where(larger, other.dof, self.dof),
            skew=np.where(larger, other.skew, self.skew),
            bias=other.bias,
        )


def why_labels_are_too_few(labels: RowLabels | None) -> str:
    """Say why the labels of these rows, from ``groups``, give no standard error, if so."""
    count = LEAST_LABELS if labels is None else np.count_nonzero(np.bincount(labels.codes))
    if count >= LEAST_LABELS:
        return ""
    return (
        f"Each label in groups is one piece of evidence, and these rows have {count}. A standard "
        f"error needs at least {LEAST_LABELS}. For errors that hold only within these labels, "
        "leave groups out."
    )


def effective_count(labels: Array) -> float:
    """Return how many labels of equal size would be as much evidence as those of these rows."""
    shares = np.bincount(labels) / len(labels)
    return 1 / np.square(shares).sum()


def moments(terms: Array) -> tuple[Array, Array]:
    """Return each group's sum of squares, and the skew of its sum."""
    totals = np.zeros(len(terms))
    cubes = np.zeros(len(terms))
    with np.errstate(all="ignore"):
        for rows in slices(terms.shape[1], _AT_ONCE):
            squares = np.square(terms[:, rows])
            totals += squares.sum(axis=1)
            cubes += np.einsum("gi,gi->g", squares, terms[:, rows])
        skew = cubes / totals**1.5
    return totals, np.where(np.isfinite(skew), skew, 0)


def _batch_sums(terms: Array) -> Array:
    """Deal the terms to the batches in turn, so that sorted rows are spread over all of them."""
    n_rounds, rest = divmod(terms.shape[1], N_BATCHES)
    whole = n_rounds * N_BATCHES
    sums = terms[:, :whole].reshape(len(terms), n_rounds, N_BATCHES).sum(axis=1)
    sums[:, :rest] += terms[:, whole:]
    return sums


def scale_batches(batches: Array, errors: Array) -> Array:
    """Scale each group's batches, as a vector, to the length of its standard error.

    The distance between two groups' vectors is then the standard error of their difference.
    """
    lengths = np.sqrt(np.square(batches).sum(axis=1))
    with np.errstate(invalid="ignore"):
        return batches * (errors / np.where(lengths > 0, lengths, 1))[:, None]


def difference_error(batches: Array, dofs: Array) -> tuple[float, float, float]:
    """Return the standard error, degrees of freedom and skew of one group minus another."""
    sums_of_squares, skew = moments(batches[:1] - batches[1:])
    return np.sqrt(sums_of_squares[0]), min(dofs.min(), N_BATCHES - 1.0), skew[0]


def without_double_noise(sampling: SamplingVariance, noise: Array) -> SamplingVariance:
    """Each pair of row and donor is in two rows' terms, so they show the shuffle noise twice."""
    return replace(sampling, variance=np.maximum(sampling.variance - noise, noise), noise=noise)


def with_rare_classes(sampling: SamplingVariance, class_sizes: Array) -> SamplingVariance:
    """If two classes count alike, a rare one leaves few degrees of freedom, as in Welch's test."""
    if len(class_sizes) != 2 or class_sizes.min() < 2:
        return sampling
    sizes = class_sizes.astype(float)
    dof = np.sum(1 / sizes) ** 2 / np.sum(1 / (sizes**2 * (sizes - 1)))
    return replace(sampling, dof=np.minimum(sampling.dof, max(dof, LEAST_LABELS - 1)))


def with_bias(
    sampling: SamplingVariance, terms: Array, divisor: int, means: Array, mismatches: Array | None
) -> SamplingVariance:
    """Count as bias the part of each row's rise that its mismatch (groups × rows) may explain."""
    if mismatches is None:
        return sampling
    bias = np.einsum("gi,gi->g", terms, mismatches) / divisor + means * mismatches.mean(axis=1)
    return replace(sampling, bias=bias)


def with_outside_donors(
    sampling: SamplingVariance, means: Array, n_units: Any, share: Any
) -> SamplingVariance:
    """Add what rows do as donors, where the terms only show what they do as themselves.

    A row does at most as much in the one role as in the other, which doubles its term. For a
    normal column in a linear model, it adds 1.5 times the squared importance, over the number of
    independent units. ``share`` is how many of the donors are among the measured rows, from 0 to 1.
    """
    added = np.fmin(3 * sampling.variance, 1.5 * np.square(means.clip(0)) / n_units)
    return replace(sampling, variance=sampling.variance + share * added)


def part_variance(drops: Array, means: Array) -> SamplingVariance:
    """Take the drops (groups × parts) of disjoint parts of the rows."""
    terms = drops - drops.mean(axis=1, keepdims=True)
    sampling = SamplingVariance.of(terms, drops.shape[1], Evidence())
    # If only the whole shows a drop and no part does, the drop is as uncertain as it is large.
    variance = np.where(drops.any(axis=1), sampling.variance, means**2)
    unknown = np.zeros(len(drops))  # so few parts tell nothing of the shape
    return replace(sampling, variance=variance, skew=unknown)
