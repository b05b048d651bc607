"""How the rankers of LightGBM, XGBoost and CatBoost are told of their queries."""

from dataclasses import replace
from typing import Any

import numpy as np

from permimp._data import Dataset, RowLabels
from permimp._models.wrappers import final_estimator, layers
from permimp._utils.arrays import Array

# The parameter of fit that describes the queries. "group" takes their sizes, the others a label
# for each row. All need the rows of a query side by side, and XGBoost needs ascending labels.
_QUERY_PARAMETERS = {"LGBMRanker": "group", "XGBRanker": "qid", "CatBoostRanker": "group_id"}


def query_parameter(estimator: Any) -> str | None:
    """Name that parameter, if the estimator is a ranker or ends in one."""
    for base in type(final_estimator(estimator)).__mro__:
        if base.__name__ in _QUERY_PARAMETERS:
            return _QUERY_PARAMETERS[base.__name__]
    return None


def qid_column(estimator: Any, data: Dataset) -> int | None:
    """Find the column from which an ``XGBRanker`` reads its queries, if X has it."""
    names = data.table.labels or []
    if query_parameter(estimator) == "qid" and "qid" in names:
        return names.index("qid")
    return None


def with_queries(estimator: Any, data: Dataset, params: dict[str, Any]) -> Dataset:
    """Make sure that a ranker's queries are known. A ``qid`` column serves as ``groups``."""
    parameter = query_parameter(estimator)
    if parameter is None or data.labels is not None:
        return data
    column = qid_column(estimator, data)
    if column is not None:
        return replace(data, labels=RowLabels.check(data.table.column(column)))
    if parameter == "group" or not _caller_gave_queries(params):
        raise ValueError(
            f"{type(final_estimator(estimator)).__name__} needs the queries of each fold. Pass "
            "groups, with the label of its query for each row."
        )
    return data


def queries_of(estimator: Any, data: Dataset, params: dict[str, Any]) -> Array | None:
    """Return the query of each row, or None if it is not for us to arrange the rows."""
    if query_parameter(estimator) is None or _caller_gave_queries(params):
        return None
    column = qid_column(estimator, data)
    if column is not None:
        return data.table.column(column)
    return None if data.labels is None else data.labels.codes


def _caller_gave_queries(params: dict[str, Any]) -> bool:
    names = {name.rpartition("__")[2] for name in params}
    return not names.isdisjoint(["qid", "group_id", "pairs"])


def ranker_params(
    ranker: Any, data: Dataset, queries: Array, params: dict[str, Any], routed: bool
) -> dict[str, Any]:
    """Add sorted ``queries`` to the parameters of one fit. ``ranker`` is the clone to be fitted."""
    last, prefix = list(layers(ranker))[-1]
    prefix = "" if routed else prefix
    parameter = query_parameter(ranker)
    _, numbers, sizes = np.unique(queries, return_inverse=True, return_counts=True)

    params = dict(params)
    weights = params.get(f"{prefix}sample_weight")
    if parameter == "qid" and weights is not None:  # XGBoost takes one weight for each query
        params[f"{prefix}sample_weight"] = np.bincount(numbers, weights) / sizes
    if qid_column(ranker, data) is None:
        params[f"{prefix}{parameter}"] = sizes if parameter == "group" else numbers
        if routed and last is not ranker:
            last.set_fit_request(**{str(parameter): True})
    return params
