"""Permutation importance of every node of a tree over the columns."""

from dataclasses import replace
from heapq import heappop, heappush
from typing import Any

import numpy as np

from permimp._data import Dataset
from permimp._data.column_tree import ColumnTree, Node, resolve_tree
from permimp._engine.errors import note_on_training_rows, without_errors
from permimp._engine.inputs import CheckedInputs, ShuffleOptions
from permimp._engine.measurement import Series
from permimp._engine.reporting import deliver
from permimp._engine.shuffling import measure_shuffles
from permimp._results.clusters import pick_groups
from permimp._results.importance import ImportanceResult
from permimp._utils.arrays import Array
from permimp._utils.seeds import draw_seed
from permimp._utils.workers import Workers

_MOST_IN_FULL = 200  # columns; in a wider table, only the nodes that matter are opened
_NEGLIGIBLE = 1e-3  # of the importance of all columns together
_LEAST_AT_ONCE = 64  # nodes, since each measurement also checks the model


def cluster_importance(
    estimator: Any,
    X: Any,
    y: Any = None,
    *,
    tree: Any = None,
    scoring: Any = None,
    n_repeats: int | str = 5,
    groups: Any = None,
    sample_weight: Any = None,
    feature_names: Any = None,
    intervals: bool | str = "auto",
    algorithm: str = "auto",
    n_jobs: int | None = None,
    random_state: Any = None,
    verbose: int = 0,
) -> Any:
    """Measure correlated columns together, at every level of a hierarchical clustering.

    Each node of a tree over the columns is shuffled as one group, so there is no threshold to
    choose. With over 200 columns, a node is opened only if the size of its importance is above a
    thousandth of that of all columns. The other arguments are those of ``permutation_importance``.

    Parameters
    ----------
    estimator : estimator or function
        A fitted model.
    tree : linkage matrix or dict, optional
        By default, the tree that ``correlated_groups(X, categories=True)`` cuts. Or a matrix from
        ``scipy.cluster.hierarchy.linkage``, whose heights count as one minus the association. Or
        nested dicts that hold each column once, such as
        ``{"body": ["bmi", "bp"], "blood": {"fats": ["s1", "s2"], "sugar": "s6"}}``.

    Returns
    -------
    ImportanceResult
        One group for each measured node, each before its children. See its ``parents``, ``cut``
        and ``plot(kind="tree")``. For several metrics, a dict of results by name.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Ridge
    >>> from permimp import cluster_importance
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
    >>> model = Ridge(alpha=0.01).fit(X[:300], y[:300])
    >>> result = cluster_importance(model, X[300:], y[300:], random_state=0)
    >>> len(result.names), result.parents["s1"]
    (19, 's1, s2')
    >>> result.cut(0.7).names
    ['age', 'sex', 'bmi', 'bp', 's1, s2', 's3, s4', 's5', 's6']
    """
    options = ShuffleOptions(n_repeats=n_repeats, intervals=intervals, algorithm=algorithm)
    workers = Workers(n_jobs, verbose)
    data = Dataset.check(X, y, sample_weight, feature_names, groups=groups)
    inputs = CheckedInputs.of(estimator, data, scoring, None, workers)
    column_tree = resolve_tree(tree, data.table, data.names)
    nodes, batches = _descend(column_tree, inputs, options, draw_seed(random_state))

    columns = {node.name: column_tree.columns(node) for node in nodes}
    parent_of = {child: node.name for node in nodes for child in node.children}
    heights = {node.name: node.height for node in nodes if node.height is not None}
    results = []
    for parts in zip(*batches, strict=True):
        result = pick_groups(parts, columns)
        result.parents = {node.name: parent_of.get(node) for node in nodes}
        result._meaning = replace(result._meaning, heights=heights)
        results.append(result)
    return deliver(without_errors(results, note_on_training_rows(inputs, options)), scoring)


def _descend(
    tree: ColumnTree, inputs: CheckedInputs, options: ShuffleOptions, seed: int
) -> tuple[list[Node], list[list[ImportanceResult]]]:
    """Return the nodes that were reached, and results as batches × metrics, which hold them all."""
    n_columns = inputs.data.table.n_columns
    opens_all = n_columns <= _MOST_IN_FULL
    batches = []
    sizes: dict[Node, Array] = {}  # of each measured node's importance, by metric
    reached = set()
    waiting = [tree.root]
    while waiting:
        batch = tree.nodes if opens_all else _next_batch(tree, waiting)
        # One walk of a model's trees serves a run of groups that do not overlap.
        batch = sorted(batch, key=tree.levels.__getitem__)
        groups = {node.name: np.array(tree.columns(node)) for node in batch}
        series = Series(length=max(1, n_columns / len(batch)))
        results = measure_shuffles(replace(inputs, groups=groups), options, seed, series)
        batches.append([replace(result, groups={}) for result in results])  # to save memory
        means = np.column_stack([result.importances_mean for result in results])
        sizes.update(zip(batch, np.abs(means), strict=True))

        least = _NEGLIGIBLE * np.nan_to_num(sizes[tree.root], posinf=0)
        to_visit = waiting
        waiting = []
        while to_visit:
            node = to_visit.pop()
            if node not in sizes:
                waiting.append(node)
                continue
            reached.add(node)
            if opens_all or not (sizes[node] <= least).all():
                to_visit += node.children
    return [node for node in tree.nodes if node in reached], batches


def _next_batch(tree: ColumnTree, waiting: list[Node]) -> list[Node]:
    """Take the waiting nodes. If they are few, add the largest ones below them, on the chance."""
    batch: list[Node] = []
    candidates: list[tuple[int, str, Node]] = []
    added = waiting
    while True:
        batch += added
        for node in added:
            if node.children:
                heappush(candidates, (-tree.size(node), node.name, node))
        if not candidates or len(batch) >= _LEAST_AT_ONCE:
            return batch
        added = heappop(candidates)[-1].children
