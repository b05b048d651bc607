"""Which compiled walks suit some trees, and how much work to give them at once."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from permimp._algorithms.base import OutputRequest
from permimp._algorithms.trees.format import SPLIT_WORDS, Packed
from permimp._utils.arrays import Array
from permimp._utils.compiler_check import check_compiler

_STEPS_PER_CALL = 1.5e7  # of a row or its donors, down one split
_ROW_BLOCK = 64  # the walks take rows in blocks of this size, or of a multiple
FEWEST_ROWS = 16
_VISIT_SECONDS = 5e-8  # about what a model takes for one row and one tree
_USUAL_TREES = 100  # the default of the boosting libraries


def check_job_size(request: OutputRequest) -> None:
    n_visits = request.n_predictions * _rough_tree_count(request.model.core)
    check_compiler(n_visits * _VISIT_SECONDS, request.insisted)


def _rough_tree_count(model: Any) -> int:
    """Count the trees without reading them."""
    for name in ("n_iter_", "tree_count_", "n_estimators"):
        if count := getattr(model, name, None):
            return count
    return 1 if hasattr(model, "tree_") else _USUAL_TREES


def walker_for(trees: Packed) -> Any:
    # These modules import numba.
    from permimp._algorithms.trees.catboost.symmetric import SymmetricWalker
    from permimp._algorithms.trees.compiled import Walker
    from permimp._algorithms.trees.shallow import ShallowWalker

    walkers = {"any": Walker, "shallow": ShallowWalker, "symmetric": SymmetricWalker}
    return walkers[trees.shape](trees)


def rows_per_call(trees: Packed) -> int:
    """Keep each call of compiled code to a fraction of a second, so that Ctrl-C gets through."""
    n_trees = len(trees.roots)
    depth = np.log2(2 + len(trees.splits) / SPLIT_WORDS / n_trees)
    # At each level of a row's path, some donors leave it and walk down to another leaf.
    steps_per_row = n_trees * depth * (depth + trees.leaf_width)
    n_rows = int(_STEPS_PER_CALL / steps_per_row)
    if n_rows > _ROW_BLOCK:
        n_rows -= n_rows % _ROW_BLOCK
    return max(FEWEST_ROWS, n_rows)


def owners(groups: Sequence[Array], n_columns: int) -> Array:
    """Give each column the position of its group, or the number of groups if it has none."""
    owner = np.full(n_columns, len(groups), dtype=np.uint32)
    columns = np.concatenate([*groups, []]).astype(int)
    owner[columns] = np.repeat(np.arange(len(groups)), [*map(len, groups)])
    return owner


def disjoint_layers(groups: Sequence[Array], n_columns: int, most: int) -> Iterator[Array]:
    """Cut the groups into runs in which no two share a column, so that one sweep serves a run.

    A run has at ``most`` so many groups.
    """
    if 0 < len(groups) <= most and np.bincount(np.concatenate(groups)).max(initial=0) <= 1:
        yield np.arange(len(groups))
        return
    start = 0
    taken = np.zeros(n_columns, dtype=bool)
    for position, columns in enumerate(groups):
        if position - start == most or taken[columns].any():
            yield np.arange(start, position)
            start = position
            taken[:] = False
        taken[columns] = True
    if groups:
        yield np.arange(start, len(groups))
