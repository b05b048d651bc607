"""The caller's model, rows, groups and scorers, checked against each other."""

from dataclasses import dataclass
from typing import Any

from permimp._data import Dataset, Groups, resolve_groups
from permimp._models.model import Model, as_model
from permimp._scoring.resolve import is_several, resolve_scorers
from permimp._scoring.scorers import Scorer
from permimp._utils.workers import Workers


@dataclass(frozen=True)
class CheckedInputs:
    """A fitted model, and the rows, groups and scorers to measure it with."""

    model: Model
    data: Dataset
    groups: Groups
    scorers: list[Scorer]
    workers: Workers
    several: bool = False  # the caller expects a dict of results
    own_score: bool = False  # the scorer stands for the model's own ``score`` method

    @classmethod
    def of(
        cls, estimator: Any, data: Dataset, scoring: Any, feature_groups: Any, workers: Workers
    ) -> "CheckedInputs":
        groups = resolve_groups(feature_groups, data.table, data.names)
        return cls.of_groups(estimator, data, scoring, groups, workers)

    @classmethod
    def of_groups(
        cls, estimator: Any, data: Dataset, scoring: Any, groups: Groups, workers: Workers
    ) -> "CheckedInputs":
        model = as_model(estimator, data.table, data.y)
        scorers = resolve_scorers(model, scoring, data)
        return cls(model, data, groups, scorers, workers, is_several(scoring), scoring is None)
