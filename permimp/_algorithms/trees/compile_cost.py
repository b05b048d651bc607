"""Whether a job on trees is worth the seconds that the compiler takes the first time."""

import sys
from typing import Any

from permimp._algorithms.base import OutputRequest
from permimp._utils.compiler_state import compiler_problem, is_ready
from permimp._utils.errors import Declined

# For each shape of trees, the module and the name of a compiled function that they need.
_FUNCTIONS = {
    "shallow": ("shallow", "sweep"),
    "any": ("compiled", "sweep"),
    "symmetric": ("catboost.symmetric", "sweep"),
    "categories": ("catboost.lookup", "look_up"),
}
_SMALL_JOB = 2e6  # visits of a row to a tree; the model makes so many in about a tenth of a second
_USUAL_TREES = 100  # the default of the boosting libraries


def check_compiler(request: OutputRequest, shape: str | None = None) -> None:
    """Decline if compiled code cannot run, or if it is not ready and the job is small.

    Before the model is read its ``shape`` is unknown, and the code for any shape will do.
    """
    n_trees = _rough_tree_count(request.model.core)
    is_small = request.n_predictions * n_trees < _SMALL_JOB and not request.insisted
    if is_small and not _starts_at_once(n_trees, shape):
        raise Declined("the job is too small to wait for the compiler")
    if problem := compiler_problem():
        raise Declined(problem)


def _starts_at_once(n_trees: int, shape: str | None) -> bool:
    if n_trees == 1 and "numba" not in sys.modules:
        return False  # a single tree gains less than the import of numba takes
    functions = [_FUNCTIONS[shape]] if shape else _FUNCTIONS.values()
    return any(is_ready(f"{__package__}.{module}", name) for module, name in functions)


def _rough_tree_count(model: Any) -> int:
    """Count the trees without reading them."""
    for name in ("n_iter_", "tree_count_", "n_estimators"):
        if count := getattr(model, name, None):
            return count
    return 1 if hasattr(model, "tree_") else _USUAL_TREES
