"""Tree ensembles. A reader for each library fills in one format, which compiled code walks.

Start with ``algorithm.py``, then ``format.py`` and ``compiled.py``.
"""

from permimp._algorithms.base import Algorithm, OutputRequest
from permimp._algorithms.trees.algorithm import READERS, Trees
from permimp._algorithms.trees.catboost.categories import CategoryTrees
from permimp._algorithms.trees.catboost.reader import has_categories

__all__ = ["READERS", "Trees", "tree_algorithm"]


def tree_algorithm(request: OutputRequest) -> Algorithm:
    """CatBoost's trees may split on statistics of categories, which are not columns of X."""
    return CategoryTrees(request) if has_categories(request.model.core) else Trees(request)
