"""The sampling variance of an importance, from sums over rows, labels, units or parts.

A *term* is one row's part in the error of an importance. The terms of a group sum to 0.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np

from permimp._data import Dataset, RowLabels
from permimp._inference.row_order import RowOrder, serial_score_of_blocks
from permimp._utils.arrays import Array, slices

N_BATCHES = 97  # a prime, so that no common period of the rows lines up with the batches
LEAST_LABELS = 20  # with fewer in all, each row counts as evidence instead
_AT_ONCE = 2**15  # terms, so that they stay in the cache


def has_enough_labels(labels: RowLabels | None) -> bool:
    """Tell whether ``groups`` was given, with enough labels for each to be a unit of evidence."""
    return labels is not None and labels.n_labels >= LEAST_LABELS


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """Which of the measured rows belong together, and which were neighbours in the caller's X."""

    labels: Array | None = None  # the number of each row's label, if labels are the evidence
    row_order: RowOrder | None = None  # if neighbouring rows are to be tested

    @classmethod
    def of(cls, data: Dataset) -> Self:
        labels = data.labels
        if labels is not None and has_enough_labels(labels) and np.ptp(labels.codes) > 0:
            return cls(labels=labels.codes)
        return cls(row_order=RowOrder.of(data))


@dataclass(frozen=True)
class SamplingVariance:
    """The sampling variance of each group's importance, and the shape of the terms behind it."""

    variance: Array
    dof: Array
    top_share: Array  # the share of the variance that comes from the most extreme row or unit
    skew: Array  # of the importance
    serial: Array  # how alike neighbouring rows or units are, as a standard normal score
    batches: Array  # groups × N_BATCHES: sums of the terms, which show how the groups covary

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
        sums_of_squares, top_share, skew = moments(terms)
        serial = np.zeros(n_groups)
        if evidence.row_order is not None:
            serial = evidence.row_order.serial_scores(terms, sums_of_squares)
        return cls(
            variance=sums_of_squares * n_rows / max(n_rows - 1, 1) / divisor**2,
            dof=np.full(n_groups, n_rows - 1.0),
            top_share=top_share,
            skew=skew,
            serial=serial,
            batches=_batch_sums(terms),
        )

    @classmethod
    def _of_labels(cls, terms: Array, divisor: int, label_of_row: Array, numbers: Array) -> Self:
        """Count each label once.

        A large label pulls the mean towards itself, so its sum looks too small. Dividing by the
        root of the other labels' share of the rows makes up for that.
        """
        shares = np.bincount(label_of_row) / len(label_of_row)
        sums = np.array([np.bincount(label_of_row, values) for values in terms])
        _, top_share, skew = moments(sums)
        sums /= np.sqrt(1 - shares)
        # A label is in the same batch in every fold, which shows how the folds covary.
        batches = [np.bincount(numbers % N_BATCHES, values, N_BATCHES) for values in sums]
        return cls(
            variance=np.square(sums).sum(axis=1) / divisor**2,
            dof=np.full(len(terms), max(effective_count(label_of_row) - 1, 1)),
            top_share=top_share,
            skew=skew,
            serial=np.zeros(len(terms)),
            batches=np.array(batches),
        )

    @classmethod
    def of_units(cls, terms: Array, units: Iterable[Any], divisor: int, shared: bool) -> Self:
        """Count each of a sampler's cells or blocks once.

        Unless all groups have the same units (``shared``), batches are made of rows.
        """
        found = []
        for values, unit_of_row in zip(terms, units, strict=True):
            sums = np.bincount(unit_of_row, values)
            sampling = cls._of_rows(sums[None], divisor, Evidence())
            batches = sampling.batches if shared else _batch_sums(values[None])
            serial = np.array([serial_score_of_blocks(sums)])
            found.append(replace(sampling, serial=serial, batches=batches))
        return cls.stack(found)

    def or_larger(self, other: Self) -> Self:
        """For each group, take the larger of two variances. The batches stay those of the first."""
        larger = other.variance > self.variance
        return replace(
            self,
            variance=np.where(larger, other.variance, self.variance),
            dof=np.where(larger, other.dof, self.dof),
            top_share=np.where(larger, other.top_share, self.top_share),
            skew=np.where(larger, other.skew, self.skew),
            serial=np.where(larger, other.serial, self.serial),
        )


def effective_count(labels: Array) -> float:
    """Return how many labels of equal size would be as much evidence as those of these rows."""
    shares = np.bincount(labels) / len(labels)
    return 1 / np.square(shares).sum()


def moments(terms: Array) -> tuple[Array, Array, Array]:
    """Return each group's sum of squares, the largest square's share, and the skew of its sum."""
    squares = np.square(terms)
    totals = squares.sum(axis=1)
    with np.errstate(all="ignore"):
        squares *= 1 / totals[:, None]  # so that the cubes do not overflow
        top_share = squares.max(axis=1)
        skew = np.einsum("gi,gi->g", squares, terms) / np.sqrt(totals)
    known = np.isfinite(totals) & np.isfinite(top_share) & np.isfinite(skew)
    return totals, np.where(known, top_share, 0), np.where(known, skew, 0)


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
    sums_of_squares, _, skew = moments(batches[:1] - batches[1:])
    return np.sqrt(sums_of_squares[0]), min(dofs.min(), N_BATCHES - 1.0), skew[0]


def without_double_noise(sampling: SamplingVariance, noise: Array) -> SamplingVariance:
    """Each pair of row and donor is in two rows' terms, so they show the shuffle noise twice."""
    return replace(sampling, variance=np.maximum(sampling.variance - noise, noise))


def part_variance(drops: Array, means: Array) -> SamplingVariance:
    """Take the drops (groups × parts) of disjoint parts of the rows."""
    terms = drops - drops.mean(axis=1, keepdims=True)
    sampling = SamplingVariance.of(terms, drops.shape[1], Evidence())
    # If only the whole shows a drop and no part does, the drop is as uncertain as it is large.
    variance = np.where(drops.any(axis=1), sampling.variance, means**2)
    unknown = np.zeros(len(drops))  # so few parts tell nothing of the shape
    return replace(sampling, variance=variance, top_share=unknown, skew=unknown)
