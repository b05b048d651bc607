"""The sampling variance of an importance, from sums over rows, labels, units or parts."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np

from permimp._data import Dataset
from permimp._utils.arrays import Array, slices

N_BATCHES = 97  # a prime, so that no common period of the rows lines up with the batches
LEAST_LABELS = 20  # with fewer in all, each row counts as evidence instead
_AT_ONCE = 2**15  # terms, which stay in the cache
_HARMLESS_CORRELATION = 0.05  # of neighbouring rows


@dataclass(frozen=True)
class Evidence:
    """Which of the measured rows belong together, and which were neighbours in the caller's X."""

    labels: Array | None = None  # each row's number, if a label is one unit of evidence
    order: Array | None = None  # restores the caller's order, if the rows are in another

    @classmethod
    def of(cls, data: Dataset) -> Self:
        labels = data.labels
        if labels is not None and labels.n_labels >= LEAST_LABELS and np.ptp(labels.codes):
            return cls(labels=labels.codes)
        if (data.positions[1:] > data.positions[:-1]).all():
            return cls()
        return cls(order=np.argsort(data.positions))


@dataclass(frozen=True)
class SamplingVariance:
    """The sampling variance of each group's importance, and the shape of the terms behind it.

    A *term* is one row's part in an importance. The terms of a group sum to 0.
    """

    variance: Array
    dof: Array
    top_share: Array  # of the variance, that the most extreme row or unit gives
    skew: Array  # of the importance
    serial: Array  # how alike neighbouring rows or units are, as a standard normal score
    batches: Array  # groups × N_BATCHES: sums of the terms, which show how the groups covary

    @classmethod
    def stack(cls, parts: Sequence[Self]) -> Self:
        return cls(*(np.concatenate([getattr(p, f.name) for p in parts]) for f in fields(cls)))

    @classmethod
    def of(cls, terms: Array, divisor: int, evidence: Evidence) -> Self:
        """Take terms as groups × rows. A group's sum over ``divisor`` is its error."""
        if evidence.labels is not None:
            return cls._of_labels(terms, divisor, evidence.labels)
        parts = slices(len(terms), max(1, _AT_ONCE // terms.shape[1]))
        return cls.stack([cls._of_rows(terms[part], divisor, evidence.order) for part in parts])

    @classmethod
    def _of_rows(cls, terms: Array, divisor: int, order: Array | None) -> Self:
        serial = _serial_score(terms if order is None else terms[:, order])
        return cls(*_moments(terms, divisor), serial, _batch_sums(terms))

    @classmethod
    def _of_labels(cls, terms: Array, divisor: int, labels: Array) -> Self:
        """Count each label once.

        A large label pulls the mean towards itself, so its sum looks too small. Dividing by the
        root of the other labels' share of the rows makes up for that.
        """
        numbers, label_of_row, sizes = np.unique(labels, return_inverse=True, return_counts=True)
        shares = sizes / len(labels)
        dof = np.array([1 / np.square(shares).sum() - 1]).clip(1)
        found = []
        for values in terms:
            sums = np.bincount(label_of_row, values)
            _, _, top_share, skew = _moments(sums[None], divisor)
            sums /= np.sqrt(1 - shares)
            variance = np.array([np.square(sums).sum() / divisor**2])
            # A label is in the same batch in every fold, which shows how the folds covary.
            batches = np.bincount(numbers % N_BATCHES, sums, N_BATCHES)
            found.append(cls(variance, dof, top_share, skew, np.zeros(1), batches[None]))
        return cls.stack(found)

    @classmethod
    def of_units(cls, terms: Array, units: Iterable[Any], divisor: int, shared: bool) -> Self:
        """Count each of a sampler's cells or blocks once.

        Unless all groups share the units, batches are made of rows.
        """
        found = []
        for values, unit in zip(terms, units, strict=True):
            sums = np.bincount(unit, values)
            correlation = np.sum(sums[1:] * sums[:-1]) / (np.square(sums).sum() or 1)
            serial = np.array([(correlation + 1 / len(sums)) * np.sqrt(len(sums))])
            batches = _batch_sums((sums if shared else values)[None])
            found.append(cls(*_moments(sums[None], divisor), serial, batches))
        return cls.stack(found)

    def or_larger(self, other: Self) -> Self:
        """For each group, take the larger of two variances. The batches stay those of the first."""
        larger = other.variance > self.variance
        return replace(
            self,
            variance=np.where(larger, other.variance, self.variance),
            dof=np.where(larger, other.dof, self.dof),
            skew=np.where(larger, other.skew, self.skew),
        )


def _moments(terms: Array, divisor: int) -> tuple[Array, Array, Array, Array]:
    """Return the first four fields of ``SamplingVariance``, for independent terms."""
    count = terms.shape[1]
    squares = np.square(terms)
    totals = squares.sum(axis=1)
    with np.errstate(all="ignore"):
        squares *= 1 / totals[:, None]
        shape = squares.max(axis=1), np.einsum("gi,gi->g", squares, terms) / np.sqrt(totals)
    top_share, skew = np.where(np.isfinite(totals) & np.isfinite(shape), shape, 0)
    variance = totals * count / max(count - 1, 1) / divisor**2
    return variance, np.full(len(terms), count - 1.0), top_share, skew


def _serial_score(terms: Array) -> Array:
    """Score the products of neighbouring terms, whose mean is 0 for independent rows.

    Their sum is divided by their own length, so that one huge pair cannot give a high score.
    """
    with np.errstate(all="ignore"):
        totals = np.einsum("gi,gi->g", terms[:, 1:], terms[:, :-1])
        squares = np.square(terms)
        scores = totals / np.sqrt(np.einsum("gi,gi->g", squares[:, 1:], squares[:, :-1]))
        harmless = totals < _HARMLESS_CORRELATION * squares.sum(axis=1)
    scores[~np.isfinite(scores)] = 0
    return np.where(harmless, scores.clip(max=0), scores)


def _batch_sums(terms: Array) -> Array:
    """Deal the terms to the batches in turn, so that sorted rows are spread over all of them."""
    n_rounds, rest = divmod(terms.shape[1], N_BATCHES)
    whole = n_rounds * N_BATCHES
    sums = terms[:, :whole].reshape(len(terms), n_rounds, N_BATCHES).sum(axis=1)
    sums[:, :rest] += terms[:, whole:]
    return sums


def scale_batches(batches: Array, errors: Array) -> Array:
    """Give each group's batches the length of its standard error.

    The length of the difference of two groups is then the standard error of their difference.
    """
    lengths = np.sqrt(np.square(batches).sum(axis=1))
    with np.errstate(invalid="ignore"):
        return batches * (errors / np.where(lengths > 0, lengths, 1))[:, None]


def difference_error(batches: Array, dofs: Array) -> tuple[float, float, float]:
    """Return the standard error, degrees of freedom and skew of one group less another."""
    terms = batches[0] - batches[1]
    (skew,) = _moments(terms[None], 1)[3]
    return np.sqrt(np.square(terms).sum()), min(dofs.min(), N_BATCHES - 1.0), skew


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
    return replace(sampling, variance=variance, top_share=unknown, skew=unknown, serial=unknown)
