"""The two private parts of a result: what its values are, and how sure they are.

In a pickle they are plain data, and the forms of all earlier versions can be read.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self, TypedDict

import numpy as np

from permimp._inference.standard_errors import SamplingVariance, scale_batches
from permimp._utils.arrays import Array


class RowDetails(NamedTuple):
    """What is needed to average ``row_importances`` over some of the rows."""

    n_given: int  # rows in the caller's X
    weights: Array
    losses: Array  # without a shuffle


class CurveDetails(TypedDict, total=False):
    """What the chart of a curve shows beside it. Results from before version 0.3 have none."""

    deciles: Array  # of a number or a date
    central_range: Array  # the two values between which 95% of the rows lie
    shares: Array  # for labels, the share of the rows that have each
    n_values: int  # distinct ones in the column, which may be more than the curve has
    at_missing: Array  # the mean output for a missing value, if the column has any


@dataclass(frozen=True, kw_only=True)
class Meaning:
    """What the values of a result are."""

    # For a loss, {drop} reads "rise" and {gain} reads "fall".
    quantity: str = "{drop} in {metric}"
    column: str = "repeat"  # what a column of ``importances`` is
    metric_title: str = ""  # the plain name of the metric, such as "ROC AUC", if it has one
    is_loss: bool = False  # the score is that metric negated
    from_dict: bool = False  # the scorer returned a dict, in which this metric was an entry
    best: float | None = None  # the score of a perfect model, if the values are drops in score
    outputs: tuple[str, ...] = ()  # the names of what ``curves`` show, such as "class 2"
    fingerprint: str = ""  # of the caller's y. Results with different ones are of different tables
    row_details: RowDetails | None = None
    curve_details: dict[str, CurveDetails] = field(default_factory=dict)
    # By name, the two groups of each interaction, or the two columns of each surface.
    pairs: dict[str, tuple[str, ...]] = field(default_factory=dict)
    # By name, one minus the association at which each node of a tree joins its children.
    heights: dict[str, float] = field(default_factory=dict)

    def in_words(self, scoring: str) -> str:
        """Say what the values are, such as "rise in log loss"."""
        return self.quantity.format(
            metric=self.metric_title or scoring,
            drop="rise" if self.is_loss else "drop",
            gain="fall" if self.is_loss else "gain",
        )


@dataclass(frozen=True, kw_only=True)
class Errors:
    """The sampling errors of a result, or why it has none. Each array has one row per group."""

    standard_error: Array | None = None
    dof: Array | None = None
    skew: Array | None = None  # of each importance; it stretches one end of the interval
    batches: Array | None = None  # sums over batches of rows, for ``difference``
    missing_because: str = ""  # why there is no standard error, and the cure
    takes_mirror: bool = False  # ``p_values(method="mirror")`` applies
    # Folds are pooled from these. They are the fields of a ``SamplingVariance``.
    plain_variance: Array | None = None  # with no allowance for the order of the rows
    plain_dof: Array | None = None
    serial: Array | None = None
    stretches: Array | None = None
    noise: Array | None = None
    bias: Array | None = None

    @classmethod
    def of(
        cls,
        sampling: SamplingVariance,
        takes_mirror: bool = False,
        *,
        widened: SamplingVariance | None = None,
    ) -> Self:
        """``widened`` is the same variance, with an allowance for the order of the rows."""
        final = widened or sampling
        standard_error = final.standard_error
        return cls(
            standard_error=standard_error,
            dof=final.dof,
            skew=final.skew.clip(0),
            batches=scale_batches(sampling.batches, standard_error),
            takes_mirror=takes_mirror,
            plain_variance=sampling.variance,
            plain_dof=sampling.dof,
            serial=sampling.serial,
            stretches=sampling.stretches,
            noise=sampling.noise,
            bias=sampling.bias,
        )

    @classmethod
    def gather(cls, parts: Sequence[Self], places: Iterable[int]) -> Self:
        """Take one group from each part, where it is at the given place."""
        places = list(places)
        joined: dict[str, Any] = {}
        for name in vars(parts[0]):
            values = [getattr(part, name) for part in parts]
            if all(isinstance(value, np.ndarray) for value in values):
                joined[name] = np.array([v[k] for v, k in zip(values, places, strict=True)])
        return cls(
            missing_because=max(part.missing_because for part in parts),
            takes_mirror=parts[0].takes_mirror,
            **joined,
        )

    def withheld(self, reason: str) -> Self:
        """Give no standard error, but keep what folds are pooled from."""
        return replace(self, standard_error=None, dof=None, missing_because=reason)


# Versions 0.1 and 0.2 stored these as attributes of the result itself.
_OLD_MEANING = {
    "_column": "column",
    "_metric_title": "metric_title",
    "_is_loss": "is_loss",
    "_best": "best",
    "_outputs": "outputs",
}
_OLD_ERRORS = {
    "_dof": "dof",
    "_skew": "skew",
    "_batches": "batches",
    "_no_inference": "missing_because",
    "_takes_mirror": "takes_mirror",
}


def to_stored(attributes: dict[str, Any]) -> dict[str, Any]:
    """Turn the records into dicts, so that a pickle names no private class."""
    meaning = dict(vars(attributes["_meaning"]))
    if meaning["row_details"] is not None:
        meaning["row_details"] = meaning["row_details"]._asdict()
    return attributes | {"_meaning": meaning, "_errors": dict(vars(attributes["_errors"]))}


def from_stored(stored: dict[str, Any]) -> dict[str, Any]:
    """Return the attributes. Those that the pickle's version lacked keep their defaults."""
    stored = dict(stored) if "_meaning" in stored else _from_flat(stored)
    meaning = dict(stored["_meaning"])
    if meaning.get("row_details") is not None:
        meaning["row_details"] = RowDetails(**meaning["row_details"])
    return stored | {"_meaning": Meaning(**meaning), "_errors": Errors(**stored["_errors"])}


def _from_flat(old: dict[str, Any]) -> dict[str, Any]:
    stored = {name: value for name, value in old.items() if not name.startswith("_")}
    meaning = {new: old[name] for name, new in _OLD_MEANING.items() if name in old}
    errors = {new: old[name] for name, new in _OLD_ERRORS.items() if name in old}
    errors["standard_error"] = old.get("standard_error")

    # Those versions had one wording for a score and a loss, and changed it when they showed it.
    quantity = old.get("_quantity", "drop in {}").replace("{}", "{metric}")
    meaning["quantity"] = quantity.replace("drop in", "{drop} in").replace("gain in", "{gain} in")
    by_row = old.get("_rows")
    if by_row is not None:
        meaning["row_details"] = {name: by_row[name] for name in RowDetails._fields}
        if stored.get("rows") is None:  # version 0.1 kept the positions here
            stored["rows"] = by_row["positions"]
    return stored | {"_meaning": meaning, "_errors": errors}
