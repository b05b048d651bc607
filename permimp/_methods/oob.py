"""Permutation importance on each member's out-of-bag rows."""

import warnings
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
from scipy import stats

from permimp._algorithms.steps import flatten
from permimp._common import Array, warn
from permimp._data import Dataset, combine_codes, factorize, rank_correlations
from permimp._draws import Cycles, Draws, shuffles
from permimp._methods._members import Bag, Member, MemberModel
from permimp._model import is_search, unwrap
from permimp._options import as_random_state, check_count, check_share, check_size, draw_seed
from permimp._parallel import Workers
from permimp._result import ImportanceResult
from permimp._study import Bench, Study, deliver

_NO_INFERENCE = (
    "Members of an ensemble share their training rows, so they are not independent evidence. "
    "Use permutation_importance on held-out rows, or PermutationImportance with folds."
)


def oob_importance(
    estimator: Any,
    X: Any,
    y: Any,
    *,
    scoring: Any = None,
    n_repeats: int = 1,
    conditional: float | None = None,
    sample_weight: Any = None,
    feature_groups: Any = None,
    feature_names: Any = None,
    n_jobs: int | None = None,
    random_state: Any = None,
    verbose: int = 0,
) -> Any:
    """Shuffle within each member's out-of-bag rows, and score that member there.

    A member whose score is undefined on its rows is skipped. ``scoring="roc_auc"`` suits
    unbalanced classes. The other arguments are those of ``permutation_importance``.

    Parameters
    ----------
    estimator : estimator
        A fitted forest or bagging ensemble, alone or last in a Pipeline.
    X, y : array-like
        The rows that it was trained on, in the same order.
    conditional : float, optional
        Shuffle only within the grid that each tree makes on the columns associated with the group:
        those whose Spearman test has 1 - p above this number, such as 0.95.

    Returns
    -------
    ImportanceResult
        With one column per member, and no p-values. For several metrics, a dict of them.
    """
    check_count("n_repeats", n_repeats)
    if conditional is not None:
        check_share("conditional", conditional)
    data = Dataset.check(X, y, sample_weight, feature_names)
    study = Study.of(estimator, data, scoring, feature_groups, Workers(n_jobs, verbose))
    check_bagged(study.model.core)
    results = measure_out_of_bag(study, n_repeats, as_random_state(random_state), conditional)
    return deliver(results, study.several or len(results) > 1)


def check_bagged(estimator: Any) -> None:
    last = unwrap(flatten(estimator)[-1])
    if is_search(last):
        return check_bagged(last.estimator)
    name = type(last).__name__
    if not hasattr(type(last), "estimators_samples_") or name == "IsolationForest":
        raise TypeError(
            f"Out-of-bag importance needs a forest or a bagging ensemble; got {name}. Use "
            "permutation_importance on held-out rows, or folds."
        )
    if not last.bootstrap and not (
        hasattr(last, "bootstrap_features") and last.max_samples not in (None, 1.0)
    ):
        raise ValueError(
            f"This {name} has bootstrap=False, so no rows are out of bag. Set bootstrap=True."
        )
    return None


def measure_out_of_bag(
    study: Study, n_repeats: int, rng: Any, conditional: float | None, algorithm: str = "auto"
) -> list[ImportanceResult]:
    check_size("n_repeats", len(study.groups), n_repeats)
    bag = Bag(study.model.core, study.data)
    members = list(bag.members())
    notes = [] if bag.check_rows(members[0]) else ["X is taken on trust as the training rows."]
    associated = None if conditional is None else _associations(bag, members[0], conditional)
    n_trials = len(members) * len(study.groups) * n_repeats
    job = _MemberJob(study, bag, n_repeats, n_trials, associated, algorithm)
    seeds = [draw_seed(rng) for _ in members]
    outcomes = list(study.workers.map(job.measure, [*zip(members, seeds, strict=True)]))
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
            _quantity="out-of-bag drop in {}",
            _column="member",
            _no_inference=_NO_INFERENCE,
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


@dataclass(frozen=True)
class _MemberJob:
    study: Study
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
        try:
            with warnings.catch_warnings(action="ignore"):
                study = replace(self.study, model=model, data=data)
                bench = Bench(study, self.n_trials, self.algorithm)
        except ValueError as undefined:
            return undefined
        groups = [np.flatnonzero(np.isin(sources, group)) for group in study.groups.values()]
        draws: Draws = shuffles(len(rows), self.n_repeats, seed)
        alone = 0.0
        if self.associated is not None:
            cells = self._grids(member, table.native, groups)
            draws = Cycles(cells, self.n_repeats, seed)
            alone = max((np.bincount(grid) == 1).sum() for grid in cells) / len(rows)
        drops = bench.drops(groups, draws, Workers())
        return [bench.result(*pair) for pair in zip(bench.metrics, drops, strict=True)], alone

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
