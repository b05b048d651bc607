"""One measurement for each member of an ensemble, on its out-of-bag rows."""

from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
from scipy import stats
from sklearn.metrics import roc_auc_score

from permimp._data import as_array, combine_codes, factorize, rank_correlations
from permimp._engine.inputs import CheckedInputs
from permimp._engine.measurement import Measurement
from permimp._models.bagging import Bag, Member, MemberModel
from permimp._results.importance import ImportanceResult
from permimp._results.records import Errors
from permimp._utils.arrays import Array
from permimp._utils.checks import check_size
from permimp._utils.errors import warn
from permimp._utils.seeds import draw_seed
from permimp._utils.workers import Workers
from permimp.samplers._draws import Draws, WithinCellDraws, shuffles

_NO_INFERENCE = (
    "Members of an ensemble share their training rows, so they are not independent evidence. "
    "Use permutation_importance on held-out rows, or PermutationImportance with folds."
)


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
    notes = [] if bag.check_rows(members[0]) else ["X is taken on trust as the training rows."]
    associated = None if conditional is None else _associations(bag, members[0], conditional)
    n_trials = len(members) * len(inputs.groups) * n_repeats
    job = _MemberJob(inputs, bag, n_repeats, n_trials, associated, algorithm)
    seeds = [draw_seed(rng) for _ in members]
    outcomes = list(inputs.workers.map(job.measure, [*zip(members, seeds, strict=True)]))
    measured = [outcome for outcome in outcomes if not isinstance(outcome, Exception)]
    if not measured:
        raise outcomes[0]
    if skipped := len(members) - len(measured):
        notes.append(f"{skipped} members were skipped, as their out-of-bag score is undefined.")
    if (alone := np.mean([share for _, share in measured])) > 0.5:
        warn(
            f"For some groups, {alone:.0%} of the rows are alone in their cell of the grid, so the "
            "conditional values collapse towards 0. Grow smaller trees: raise min_samples_leaf."
        )
    return [
        replace(
            results[0],
            importances=np.column_stack([result.importances_mean for result in results]),
            baseline=float(np.mean([result.baseline for result in results])),
            algorithm=", ".join(dict.fromkeys(result.algorithm for result in results)),
            notes=[*dict.fromkeys(chain(*(result.notes for result in results))), *notes],
            rows=inputs.data.positions,
            _meaning=replace(
                results[0]._meaning, quantity="out-of-bag {drop} in {metric}", column="member"
            ),
            _errors=Errors(missing_because=_NO_INFERENCE),
        )
        for results in zip(*(results for results, _ in measured), strict=True)
    ]


def _associations(bag: Bag, member: Member, level: float) -> Array:
    """Mark the pairs of the ensemble's input columns whose Spearman test has 1 - p > level."""
    if bag.mixing or not hasattr(member.estimator, "tree_"):
        raise ValueError(
            f"conditional={level} needs members that are trees, with no Pipeline step before them "
            "that mixes columns. Use permutation_importance with samplers.Conditional()."
        )
    dof = bag.table.n_rows - 2
    t = stats.t.ppf((1 + level) / 2, dof)
    return np.abs(rank_correlations(bag.table)) > t / np.sqrt(dof + t**2)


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

    def measure(self, task: tuple[Member, int]) -> Any:
        """Return a member's results and its largest share of lone rows, or why it has none."""
        (member, seed), bag = task, self.bag
        rows = bag.out_of_bag(member)
        weights = bag.data.weights
        if len(rows) < 2 or (weights is not None and not weights[rows].any()):
            return ValueError("No member has two out-of-bag rows with weight. Lower max_samples.")
        estimator, table, sources = bag.view(member, rows)
        model, data = MemberModel(estimator, bag.ensemble), bag.data.take(rows, table=table)
        inputs = replace(self.inputs, model=model, data=data)
        if _needs_two_classes(inputs) and len(np.unique(as_array(data.y))) < 2:
            return ValueError("ROC AUC is not finite, since no member has two classes out of bag.")
        try:
            measurement = Measurement(inputs, self.n_trials, self.algorithm, check_shuffle=False)
        except ValueError as undefined:
            return undefined
        groups = [np.flatnonzero(np.isin(sources, group)) for group in inputs.groups.values()]
        draws: Draws = shuffles(len(rows), self.n_repeats, seed)
        alone = 0.0
        if self.associated is not None:
            cells = self._grids(member, table.native, groups)
            draws = WithinCellDraws(cells, self.n_repeats, seed)
            alone = max((np.bincount(grid) == 1).sum() for grid in cells) / len(rows)
        drops = measurement.checked_drops(groups, draws, Workers())
        return [
            measurement.result(*pair) for pair in zip(measurement.metrics, drops, strict=True)
        ], alone

    def _grids(self, member: Member, X: Any, groups: list[Array]) -> Array:
        """For each group, number the cells that the tree cuts on the associated columns."""
        assert self.associated is not None
        tree, intervals = member.estimator.tree_, {}
        for j in np.unique(tree.feature[tree.feature >= 0]):
            values = np.ravel(X[:, [j]] if isinstance(X, np.ndarray) else X[:, [j]].toarray())
            cuts = np.sort(tree.threshold[tree.feature == j])
            intervals[j] = factorize(cuts.searchsorted(values.astype(np.float32)))
        associated = self.associated[np.ix_(member.features, member.features)]
        grids = []
        for group in groups:
            given = [j for j in intervals if j not in group and associated[j, group].any()]
            grids.append(combine_codes((intervals[j] for j in given), X.shape[0]))
        return np.array(grids)
