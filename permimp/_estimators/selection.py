"""The rule by which ``PermutationImportance`` keeps groups."""

import math
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from permimp._data import Dataset, Groups
from permimp._data.grouping import find_clusters
from permimp._refitting.loop import columns_of
from permimp._results.importance import ImportanceResult
from permimp._results.noise import above_noise, clusters_above_noise
from permimp._utils.arrays import Array
from permimp._utils.checks import check_count, check_share

ROUNDING = 1e-9  # so that 0.29 * 100 counts as 29

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"
_RELATIVE = re.compile(rf"\s*(?:(?P<factor>{_NUMBER})\s*\*\s*)?(?P<centre>mean|median)\s*")


def count_of(name: str, size: Any, n_groups: int, also: Collection[Any] = ()) -> Any:
    """Check a count of groups or a share of them, and return a count or one of ``also``."""
    if isinstance(size, float | np.floating) and 0 < size <= 1:
        return max(1, math.floor(size * n_groups + ROUNDING))
    try:
        check_count(name, size, also=also)
    except ValueError:
        others = "".join(f", or {other!r}" for other in also)
        raise ValueError(
            f"{name} must be an integer of at least 1, a share in (0, 1]{others}; got {size!r}."
        ) from None
    return size


@dataclass(frozen=True, kw_only=True)
class Selection:
    threshold: Any
    max_features: float | None
    min_features: int
    alpha: float | None
    # The best group of each cluster that matters as a whole, though none of its groups stands out
    stand_ins: Collection[str] = ()

    @property
    def is_auto(self) -> bool:
        return isinstance(self.threshold, str) and self.threshold == "auto"

    def check(self, n_groups: int) -> None:
        threshold = self.threshold
        is_number = isinstance(threshold, Real) and not np.isnan(float(threshold))
        is_word = threshold is None or self.is_auto or _RELATIVE.fullmatch(str(threshold))
        if not (is_number or is_word):
            raise ValueError(
                'threshold must be "auto", a number, "mean", "median", a multiple such as '
                f'"1.5*mean", or None; got {threshold!r}.'
            )
        check_count("min_features", self.min_features, least=0)
        if self.min_features > min(self._most(n_groups), n_groups):
            raise ValueError(
                f"min_features={self.min_features} is more than max_features={self.max_features} "
                f"or than the {n_groups} groups. Lower it."
            )
        if self.alpha is not None:
            check_share("alpha", self.alpha)

    def _most(self, n_groups: int) -> int:
        return count_of("max_features", self.max_features, n_groups, also=[None]) or n_groups

    def choose(self, result: ImportanceResult) -> tuple[list[str], int]:
        """Return the names of the groups, best first, and how many of them are kept."""
        self.check(len(result.names))
        means = result.importances_mean
        passed = np.ones(len(means), dtype=bool)
        if self.is_auto:
            passed = above_noise(result) | [name in self.stand_ins for name in result.names]
        elif self.threshold is not None:
            passed = means > self._limit(means)
        if self.alpha is not None:
            passed &= result.p_values("bh") <= self.alpha
        order = np.lexsort([-means, ~passed])  # those that passed come first, each part best first
        count = min(int(passed.sum()), self._most(len(means)))
        return [result.names[k] for k in order], max(count, self.min_features)

    def _limit(self, means: Array) -> float:
        relative = _RELATIVE.fullmatch(str(self.threshold))
        if relative is None:
            return self.threshold
        finite = means[np.isfinite(means)]
        centre = np.mean(finite) if relative["centre"] == "mean" else np.median(finite)
        return float(relative["factor"] or 1) * float(centre)


def clusters_of(data: Dataset, groups: Groups) -> list[list[str]]:
    """Name the members of each cluster of two or more correlated groups."""
    n_labels = None if data.labels is None else data.labels.n_labels
    found = find_clusters(data.table, groups, n_labels=n_labels)
    return [names for names in found if len(names) > 1]


def find_stand_ins(
    result: ImportanceResult,
    groups: Groups,
    clusters: list[list[str]],
    measure: Callable[[Groups], ImportanceResult],
) -> list[str]:
    """Near copies hide each other. So measure as a whole each cluster that would be lost."""
    means = dict(zip(result.names, result.importances_mean, strict=True))
    is_kept = dict(zip(result.names, above_noise(result), strict=True))
    lost = {
        max(cluster, key=means.__getitem__): columns_of({name: groups[name] for name in cluster})
        for cluster in clusters
        if not any(is_kept[name] for name in cluster)
    }
    if not lost:
        return []
    matters = clusters_above_noise(measure(lost), result)
    return [name for name, passes in zip(lost, matters, strict=True) if passes]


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
