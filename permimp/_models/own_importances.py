"""A fitted model's own importances, traced back to the caller's columns."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from permimp._data import Groups, Table, as_table
from permimp._models.pipelines.cut import PipelineCut, cut_pipeline
from permimp._models.wrappers import flatten, unwrap
from permimp._utils.arrays import Array


def cut_at_last_step(fitted: Any, table: Table, cure: str) -> PipelineCut:
    """Cut a model before its last step. If that cannot be done, the error ends with ``cure``."""
    cut = cut_pipeline(unwrap(fitted), as_table(table.rows()))
    steps = flatten(cut.rest)
    if len(steps) > 1:
        raise ValueError(
            f"The Pipeline's step {type(steps[0]).__name__} may mix columns, so the last step's "
            f"own importances cannot be traced to the columns of X. {cure}"
        )
    return replace(cut, rest=unwrap(cut.rest))


def own_importances(model: Any) -> Array | None:
    """Return ``feature_importances_``, or the absolute ``coef_`` summed over classes."""
    importances = getattr(model, "feature_importances_", None)
    if importances is not None:
        return np.asarray(importances, dtype=float)
    coef = getattr(model, "coef_", None)
    if coef is None:
        return None
    if sparse.issparse(coef):
        coef = coef.toarray()
    return np.abs(np.atleast_2d(coef)).sum(axis=0)


def sum_by_group(values: Array, sources: Array, groups: Groups, n_columns: int) -> Array:
    """Add up the values of the last step's inputs, by the group that each comes from."""
    by_column = np.bincount(sources, weights=values, minlength=n_columns)
    return np.array([by_column[columns].sum() for columns in groups.values()])
