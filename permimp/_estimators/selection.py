"""The rule by which ``PermutationImportance`` keeps groups."""

import re
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from permimp._results.importance import ImportanceResult
from permimp._utils.arrays import Array
from permimp._utils.checks import check_count, check_share

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"
_RELATIVE = re.compile(rf"\s*(?:(?P<factor>{_NUMBER})\s*\*\s*)?(?P<centre>mean|median)\s*")


@dataclass(frozen=True, kw_only=True)
class Selection:
    threshold: Any
    max_features: int | None
    min_features: int
    alpha: float | None

    def check(self, n_groups: int) -> None:
        threshold = self.threshold
        is_number = isinstance(threshold, Real) and not np.isnan(float(threshold))
        if not (is_number or threshold is None or _RELATIVE.fullmatch(str(threshold))):
            raise ValueError(
                'threshold must be a number, "mean", "median", a multiple such as "1.5*mean", '
                f"or None; got {threshold!r}."
            )
        check_count("max_features", self.max_features, also=[None])
        check_count("min_features", self.min_features, least=0)
        if self.min_features > min(self.max_features or n_groups, n_groups):
            raise ValueError(
                f"min_features={self.min_features} is more than max_features={self.max_features} "
                f"or than the {n_groups} groups. Lower it."
            )
        if self.alpha is not None:
            check_share("alpha", self.alpha)

    def choose(self, result: ImportanceResult) -> tuple[list[str], int]:
        """Return the names of the groups, best first, and how many of them are kept."""
        self.check(len(result.names))
        means = result.importances_mean
        passed = np.ones(len(means), dtype=bool)
        if self.threshold is not None:
            passed &= means > self._limit(means)
        if self.alpha is not None:
            passed &= result.p_values("bh") <= self.alpha
        order = np.lexsort([-means, ~passed])  # those that passed come first, each part best first
        count = min(int(passed.sum()), self.max_features or len(means))
        return [result.names[k] for k in order], max(count, self.min_features)

    def _limit(self, means: Array) -> float:
        relative = _RELATIVE.fullmatch(str(self.threshold))
        if relative is None:
            return self.threshold
        finite = means[np.isfinite(means)]
        centre = np.mean(finite) if relative["centre"] == "mean" else np.median(finite)
        return float(relative["factor"] or 1) * float(centre)


def by_column(result: ImportanceResult, n_columns: int) -> tuple[Array, Array]:
    """Give each column the mean, clipped at 0, and the deviation of its best group."""
    means = result.importances_mean
    # A shuffle that made the score infinitely bad must rank first, and stay finite when squared.
    above_all = 2 * np.abs(means[np.isfinite(means)]).max(initial=0.5)
    means = np.nan_to_num(means, posinf=above_all)
    stds = np.nan_to_num(result.importances_std, posinf=0)

    column_means = np.zeros(n_columns)
    column_stds = np.zeros(n_columns)
    for k in np.argsort(means, kind="stable"):  # a better group overwrites a worse one
        columns = result.groups[result.names[k]]
        column_means[columns] = means[k]
        column_stds[columns] = stds[k]
    return column_means.clip(0), column_stds
