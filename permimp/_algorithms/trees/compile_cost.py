"""Whether a job on trees is worth the seconds that the compiler takes the first time."""

import sys
from itertools import count
from typing import Any

from permimp._algorithms.base import OutputRequest
from permimp._utils.compiler_state import compiler_problem, is_ready
from permimp._utils.errors import Declined

_MODULES = {"shallow": "shallow", "any": "compiled", "symmetric": "symmetric"}  # by shape
_SMALL_JOB = 2e6  # visits of a row to a tree; the model makes so many in about a tenth of a second
_MOST_SMALL_JOBS = 30  # in one process; together they have then taken about as long as compiling

_small_jobs = count()


def check_compiler(request: OutputRequest, shape: str | None = None) -> None:
    """Decline if compiled code cannot run, or if it is not ready and the job is small.

    Before the model is read its ``shape`` is unknown, and the code for any shape will do.
    """
    n_trees = _rough_tree_count(request.model.core)
    small = request.n_predictions * n_trees < _SMALL_JOB and not request.insisted
    if small and not _is_worth_it(n_trees, shape):
        raise Declined("the job is too small to wait for the compiler")
    if problem := compiler_problem():
        raise Declined(problem)


def _is_worth_it(n_trees: int, shape: str | None) -> bool:
    """For a small job. A lone tree, as out of bag, gains too little to repay even the import."""
    if n_trees == 1:
        return "numba" in sys.modules and _is_compiled(shape)
    return _is_compiled(shape) or next(_small_jobs) >= _MOST_SMALL_JOBS


def _is_compiled(shape: str | None) -> bool:
    modules = [_MODULES[shape]] if shape else _MODULES.values()
    return any(is_ready(f"{__package__}.{module}", "sweep") for module in modules)


def _rough_tree_count(model: Any) -> int:
    """Count the trees without reading them. Boosters make 100 by default."""
    counts = (getattr(model, name, None) for name in ("n_iter_", "tree_count_", "n_estimators"))
    return next(filter(None, counts), 1 if hasattr(model, "tree_") else 100)
