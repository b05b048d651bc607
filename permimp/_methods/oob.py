"""Permutation importance on each member's out-of-bag rows."""

from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
from scipy import stats
from sklearn.metrics import roc_auc_score

from permimp._algorithms import ALGORITHMS
from permimp._data import (
    Dataset,
    Table,
    as_array,
    as_table,
    combine_codes,
    factorize,
    rank_correlations,
)
from permimp._data.association import column_ranks
from permimp._engine.inputs import CheckedInputs
from permimp._engine.measurement import ALONE, Measurement, Series, measure
from permimp._engine.reporting import deliver, make_result, meaning_of, notes_of
from permimp._models.bagging import Bag, Member, MemberModel, check_bagged
from permimp._models.tree_nodes import category_splits, nodes_of, sends_left, tree_input
from permimp._results.importance import ImportanceResult
from permimp._results.records import Errors, Meaning
from permimp._utils.arrays import Array
from permimp._utils.checks import check_choice, check_count, check_share, check_size
from permimp._utils.errors import Declined
from permimp._utils.seeds import as_random_state, draw_seed
from permimp._utils.workers import Workers
from permimp.samplers._draws import Draws, WithinCellDraws, shuffles

_MOST_ALONE = 0.5  # the share of rows with a cell to themselves, that is still measured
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
    algorithm: str = "auto",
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
        The rows that it was trained on, in the same order. For trees, other rows are refused.
    conditional : float, optional
        Shuffle only within the grid that each tree makes on the columns associated with the group:
        those whose test has 1 - p above this number, such as 0.95. The test is Spearman's. For a
        column that the trees take as categories, it is Kruskal and Wallis's or chi-squared.

    Returns
    -------
    ImportanceResult
        With one column per member, and no p-values. For several metrics, a dict of them.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.ensemble import RandomForestRegressor
    >>> from permimp import oob_importance
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
    >>> forest = RandomForestRegressor(10, min_samples_leaf=20, random_state=0).fit(X, y)
    >>> result = oob_importance(forest, X, y, feature_groups=["age", "bmi"], random_state=0)
    >>> (result.importances_mean > 0.1).tolist()
    [False, True]
    """
    check_count("n_repeats", n_repeats)
    check_choice("algorithm", algorithm, ALGORITHMS)
    if conditional is not None:
        check_share("conditional", conditional)
    data = Dataset.check(X, y, sample_weight, feature_names)
    inputs = CheckedInputs.of(estimator, data, scoring, feature_groups, Workers(n_jobs, verbose))
    check_bagged(inputs.model.core)
    rng = as_random_state(random_state)
    results = measure_out_of_bag(inputs, n_repeats, rng, conditional, algorithm)
    return deliver(results, scoring)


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
    bag.check_rows(members)
    job = _MemberJob(
        inputs=inputs,
        bag=bag,
        n_repeats=n_repeats,
        n_trials=len(members) * len(inputs.groups) * n_repeats,
        associated=None
        if conditional is None
        else _associated_columns(bag, members[0], conditional),
        algorithm=algorithm,
    )
    outcomes = _measure_members(job, [(member, draw_seed(rng)) for member in members])
    notes = []
    if n_skipped := len(members) - len(outcomes):
        notes.append(f"{n_skipped} members were skipped, as their out-of-bag score is undefined.")
    alone = np.mean([outcome.share_alone for outcome in outcomes])
    if alone > _MOST_ALONE:
        raise ValueError(
            f"conditional={conditional} leaves {alone:.0%} of the rows alone in their cell of the "
            "trees' grid for some group, so its importance would collapse towards 0. Grow smaller "
            "trees, with a larger min_samples_leaf, or use permutation_importance with "
            "samplers.Conditional()."
        )
    return _pool(inputs, outcomes, notes)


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
    was_fast: bool  # the algorithm did not call the model


@dataclass(frozen=True)
class _MemberJob:
    inputs: CheckedInputs
    bag: Bag
    n_repeats: int
    n_trials: int
    associated: Array | None
    algorithm: str
    series: Series = ALONE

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

        groups = [np.flatnonzero(np.isin(sources, group)) for group in inputs.groups.values()]
        draws: Draws = shuffles(len(rows), self.n_repeats, seed)
        share_alone = 0.0
        if self.associated is not None:
            cells = _grid_cells(member, table, groups, self.associated)
            draws = WithinCellDraws(cells, self.n_repeats, seed)
            share_alone = max((np.bincount(grid) == 1).sum() for grid in cells) / len(rows)
        has_baseline = False

        def find_drops(measurement: Measurement) -> Array:
            nonlocal has_baseline
            has_baseline = True
            return measurement.drops(groups, draws, Workers())

        try:
            measurement, drops = measure(
                inputs,
                find_drops,
                n_trials=self.n_trials,
                algorithm=self.algorithm,
                series=self.series,
            )
        except ValueError as error:
            if has_baseline:
                raise
            return error
        return _Outcome(
            names=[metric.name for metric in measurement.metrics],
            meanings=[meaning_of(metric) for metric in measurement.metrics],
            baselines=[metric.baseline for metric in measurement.metrics],
            importances=drops.mean(axis=2),
            algorithm=measurement.algorithm.name,
            notes=notes_of(measurement.algorithm),
            share_alone=share_alone,
            was_fast=not measurement.algorithm.calls_the_model,
        )


def _needs_two_classes(inputs: CheckedInputs) -> bool:
    """Tell it beforehand, or scikit-learn would warn for each member that is skipped."""
    return any(s.recipe and s.recipe.metric is roc_auc_score for s in inputs.scorers)


def _measure_members(job: "_MemberJob", tasks: list[tuple[Member, int]]) -> list[_Outcome]:
    """Leave out the members that have no score.

    The first that has one is checked by a real shuffle. If a fast algorithm passes that, the
    others need not be.
    """
    remaining = iter(tasks)
    reasons = []
    for first in map(job.measure, remaining):
        if isinstance(first, _Outcome):
            job = replace(job, series=Series(verified=first.was_fast))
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


def _associated_columns(bag: Bag, member: Member, level: float) -> Array:
    """Mark the pairs of the ensemble's input columns whose test has 1 - p > level."""
    if bag.mixing or not hasattr(member.estimator, "tree_"):
        raise ValueError(
            f"conditional={level} needs members that are trees, with no Pipeline step before them "
            "that mixes columns. Use permutation_importance with samplers.Conditional()."
        )
    try:
        category_splits(nodes_of(member.estimator.tree_))
    except Declined as reason:
        raise ValueError(f"conditional={level} cannot read these trees: {reason}.") from None
    dof = bag.table.n_rows - 2
    t = stats.t.ppf((1 + level) / 2, dof)
    associated = np.abs(rank_correlations(bag.table)) > t / np.sqrt(dof + t**2)
    categories = bag.category_columns()
    if len(categories):
        found = 1 - _category_p_values(bag.table, categories) > level
        associated[categories] = found
        associated[:, categories] = found.T
    return associated


def _category_p_values(table: Table, categories: Array) -> Array:
    """Test some columns, whose levels have no order, against all the columns.

    Against numbers this is the test of Kruskal and Wallis, and against categories Pearson's.
    """
    ranks = column_ranks(table)
    codes = {j: table.codes(np.array([j])) for j in categories}
    p_values = np.ones((len(categories), table.n_columns))
    for found, own in zip(p_values, codes.values(), strict=True):
        counts = np.bincount(own)
        if len(counts) == 1:
            continue
        totals = np.array([np.bincount(own, weights=column) for column in ranks.T])
        explained = (totals**2 / counts).sum(axis=1) / table.n_rows
        found[:] = stats.chi2.sf((table.n_rows - 1) * explained, len(counts) - 1)
        for j, other in codes.items():
            found[j] = _pearson_p_value(own, other)
    return p_values


def _pearson_p_value(first: Array, second: Array) -> float:
    """Each row adds its cell's share, so no table of all pairs of levels is needed."""
    dof = int(first.max()) * int(second.max())
    if not dof:
        return 1.0
    cell = combine_codes([first, second], len(first))
    expected = np.bincount(first)[first] * np.bincount(second)[second]
    statistic = len(first) * (np.sum(np.bincount(cell)[cell] / expected) - 1)
    return float(stats.chi2.sf(statistic, dof))


def _grid_cells(member: Member, table: Table, groups: list[Array], associated: Array) -> Array:
    """Number the cells within which each group is shuffled, as groups × rows of ``table``.

    They are the grid that the member's splits make on the columns associated with the group.
    """
    nodes = nodes_of(member.estimator.tree_)
    values = as_table(tree_input(member.estimator, table.native))
    splits = nodes[nodes["left_child"] >= 0]
    parts = {
        j: _parts(splits[splits["feature"] == j], values.column(j))
        for j in np.unique(splits["feature"]).tolist()
    }
    associated = associated[np.ix_(member.features, member.features)]
    grids = []
    for group in groups:
        given = [j for j in parts if j not in group and associated[j, group].any()]
        grids.append(combine_codes((parts[j] for j in given), table.n_rows))
    return np.array(grids)


def _parts(splits: Array, values: Array) -> Array:
    """Give one number to the values of a column that none of its splits tells apart."""
    if not len(category_splits(splits)):
        return factorize(np.sort(splits["threshold"]).searchsorted(values))
    codes, code_of_row = np.unique(np.nan_to_num(values, nan=-1).astype(int), return_inverse=True)
    return factorize(sends_left(splits, codes).T)[code_of_row]
