"""One measurement for each member of an ensemble, on its out-of-bag rows."""

from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
from sklearn.metrics import roc_auc_score

from permimp._data import as_array
from permimp._engine.inputs import CheckedInputs
from permimp._engine.measurement import Measurement
from permimp._engine.reporting import make_result, meaning_of, notes_of
from permimp._engine.tree_grids import associated_columns, grid_cells
from permimp._models.bagging import Bag, Member, MemberModel
from permimp._results.importance import ImportanceResult
from permimp._results.records import Errors, Meaning
from permimp._utils.arrays import Array
from permimp._utils.checks import check_size
from permimp._utils.errors import warn
from permimp._utils.seeds import draw_seed
from permimp._utils.workers import Workers
from permimp.samplers._draws import Draws, WithinCellDraws, shuffles

_MOST_ALONE = 0.5  # the share of rows with a cell to themselves, above which we warn
_NO_INFERENCE = (
    "Members of an ensemble share their training rows, so they are not independent evidence. "
    "Use permutation_importance on held-out rows, or PermutationImportance with folds."
)


@dataclass(frozen=True)
class _Outcome:
    """What was measured on one member. The first four have an entry for each metric."""

    names: list[str]
    meanings: list[Meaning]
    baselines: list[float]
    importances: Array  # metrics × groups
    algorithm: str
    notes: list[str]
    share_alone: float  # of the rows, in the grid of the group that has most such rows
    passed_checks: bool


def measure_out_of_bag(
    inputs: CheckedInputs,
    n_repeats: int,
    rng: Any,
    conditional: float | None,
    algorithm: str = "auto",
) -> list[ImportanceResult]:
    check_size("n_repeats", len(inputs.groups), n_repeats)
    bag = Bag(inputs.model.core, inputs.data)
    members = list(bag.members())
    notes = [] if bag.check_rows(members) else ["X is taken on trust as the training rows."]
    job = _MemberJob(
        inputs=inputs,
        bag=bag,
        n_repeats=n_repeats,
        n_trials=len(members) * len(inputs.groups) * n_repeats,
        associated=None
        if conditional is None
        else associated_columns(bag, members[0], conditional),
        algorithm=algorithm,
    )
    outcomes = _measure_members(job, [(member, draw_seed(rng)) for member in members])
    if n_skipped := len(members) - len(outcomes):
        notes.append(f"{n_skipped} members were skipped, as their out-of-bag score is undefined.")
    alone = np.mean([outcome.share_alone for outcome in outcomes])
    if alone > _MOST_ALONE:
        warn(
            f"For some groups, {alone:.0%} of the rows are alone in their cell of the grid, so the "
            "conditional values collapse towards 0. Grow smaller trees: raise min_samples_leaf."
        )
    return _pool(inputs, outcomes, notes)


def _measure_members(job: "_MemberJob", tasks: list[tuple[Member, int]]) -> list[_Outcome]:
    """Leave out the members that have no score.

    The first that has one is checked by a real shuffle. If it passes, the others need not be.
    """
    remaining = iter(tasks)
    reasons = []
    for first in map(job.measure, remaining):
        if isinstance(first, _Outcome):
            job = replace(job, check_shuffle=not first.passed_checks)
            others = job.inputs.workers.map(job.measure, list(remaining))
            return [first, *(other for other in others if isinstance(other, _Outcome))]
        reasons.append(first)
    raise reasons[0]


def _pool(
    inputs: CheckedInputs, outcomes: list[_Outcome], notes: list[str]
) -> list[ImportanceResult]:
    """Return a result for each metric, with a column for each member."""
    first = outcomes[0]
    algorithms = dict.fromkeys(outcome.algorithm for outcome in outcomes)
    member_notes = dict.fromkeys(chain(*(outcome.notes for outcome in outcomes)))
    return [
        make_result(
            inputs.groups,
            np.column_stack([outcome.importances[k] for outcome in outcomes]),
            meaning=replace(meaning, quantity="out-of-bag {drop} in {metric}", column="member"),
            errors=Errors(missing_because=_NO_INFERENCE),
            baseline=float(np.mean([outcome.baselines[k] for outcome in outcomes])),
            scoring=name,
            algorithm=", ".join(algorithms),
            notes=[*member_notes, *notes],
            rows=inputs.data.positions,
        )
        for k, (name, meaning) in enumerate(zip(first.names, first.meanings, strict=True))
    ]


def _needs_two_classes(inputs: CheckedInputs) -> bool:
    """Tell it beforehand, or scikit-learn would warn for each member that is skipped."""
    return any(s.recipe and s.recipe.metric is roc_auc_score for s in inputs.scorers)


@dataclass(frozen=True)
class _MemberJob:
    inputs: CheckedInputs
    bag: Bag
    n_repeats: int
    n_trials: int
    associated: Array | None
    algorithm: str
    check_shuffle: bool = True

    def measure(self, task: tuple[Member, int]) -> _Outcome | ValueError:
        """Measure a member with a seed, or return why it has no score."""
        member, seed = task
        rows = self.bag.out_of_bag(member)
        weights = self.bag.data.weights
        if len(rows) < 2 or (weights is not None and not weights[rows].any()):
            return ValueError("No member has two out-of-bag rows with weight. Lower max_samples.")
        estimator, table, sources = self.bag.view(member, rows)
        data = self.bag.data.take(rows, table=table)
        inputs = replace(self.inputs, model=MemberModel(estimator, self.bag.ensemble), data=data)
        if _needs_two_classes(inputs) and len(np.unique(as_array(data.y))) < 2:
            return ValueError("ROC AUC is not finite, since no member has two classes out of bag.")
        try:
            measurement = Measurement(
                inputs, self.n_trials, self.algorithm, check_shuffle=self.check_shuffle
            )
        except ValueError as undefined:
            return undefined

        groups = [np.flatnonzero(np.isin(sources, group)) for group in inputs.groups.values()]
        draws: Draws = shuffles(len(rows), self.n_repeats, seed)
        share_alone = 0.0
        if self.associated is not None:
            cells = grid_cells(member, table, groups, self.associated)
            draws = WithinCellDraws(cells, self.n_repeats, seed)
            share_alone = max((np.bincount(grid) == 1).sum() for grid in cells) / len(rows)
        notes_before = notes_of(measurement.algorithm)
        drops = measurement.checked_drops(groups, draws, Workers())
        notes = notes_of(measurement.algorithm)
        return _Outcome(
            names=[metric.name for metric in measurement.metrics],
            meanings=[meaning_of(metric) for metric in measurement.metrics],
            baselines=[metric.baseline for metric in measurement.metrics],
            importances=drops.mean(axis=2),
            algorithm=measurement.algorithm.name,
            notes=notes,
            share_alone=share_alone,
            passed_checks=notes == notes_before,  # a check that fails leaves a note
        )
