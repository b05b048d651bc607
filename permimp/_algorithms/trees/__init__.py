"""Tree ensembles. A reader for each library fills in one format, which compiled code walks.

Start with ``algorithm.py``, then ``format.py`` and ``compiled.py``.
"""

from permimp._algorithms.trees.algorithm import READERS, Trees

__all__ = ["READERS", "Trees"]
