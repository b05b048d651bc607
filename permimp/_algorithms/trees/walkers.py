"""Which compiled walks suit some trees, and how much work to give them at once."""

from typing import Any

import numpy as np

from permimp._algorithms.trees.format import SPLIT_WORDS, Packed

_STEPS_PER_CALL = 1.5e7  # of a row or its donors, down one split
_ROW_BLOCK = 64  # the walks take rows in blocks of this size, or of a multiple
FEWEST_ROWS = 16


def walker_for(trees: Packed) -> Any:
    # These modules import numba.
    from permimp._algorithms.trees.compiled import Walker
    from permimp._algorithms.trees.shallow import ShallowWalker
    from permimp._algorithms.trees.symmetric import SymmetricWalker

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
