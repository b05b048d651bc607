"""What every view shows: a result's numbers, best first."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from permimp._utils.arrays import Array


@dataclass(frozen=True)
class Ranking:
    label: str  # what the values are
    facts: list[str]  # the baseline, and how much was measured
    column: str  # what a column of ``values`` is
    notes: list[str]
    names: list[str]
    means: Array
    values: Array
    intervals: Array | None
    p_values: Array | None
    null: Array | None  # the values with y shuffled
    origin: float = 0  # the value of a group that does not matter

    @property
    def stds(self) -> Array | None:
        return self.values.std(axis=1) if self.values.shape[1] > 1 else None

    @property
    def heading(self) -> str:
        return ", ".join([self.label, *self.facts])

    @property
    def whiskers(self) -> tuple[Array, str]:
        """The lower and upper ends for a chart, and what they mean."""
        if self.intervals is not None:
            return self.intervals, "95% interval"
        if self.stds is None:
            return np.column_stack([self.means, self.means]), ""
        ends = self.means[:, None] + np.outer(self.stds, [-1, 1])
        return ends, f"±1 standard deviation over {self.column}s"

    def columns(self) -> dict[str, Any]:
        unknown = np.full(len(self.names), np.nan)
        return {
            "feature": self.names,
            "importance": self.means,
            "std": self.values.std(axis=1),
            "lower": unknown if self.intervals is None else self.intervals[:, 0],
            "upper": unknown if self.intervals is None else self.intervals[:, 1],
            "p_value": unknown if self.p_values is None else self.p_values,
        }
