"""How the rankers of LightGBM, XGBoost and CatBoost are told of their queries."""

from dataclasses import replace
from typing import Any

import numpy as np
from narwhals.dependencies import is_pandas_dataframe

from permimp._data import Dataset, Groups, RowLabels, as_array
from permimp._models.wrappers import final_estimator, layers
from permimp._utils.arrays import Array

# The parameter of fit that describes the queries. "group" takes their sizes, the others a label
# for each row. All need the rows of a query side by side, and XGBoost needs ascending labels.
_QUERY_PARAMETERS = {"LGBMRanker": "group", "XGBRanker": "qid", "CatBoostRanker": "group_id"}

# With these losses CatBoost takes the weights of rows, and then ignores them.
_PAIRWISE_LOSSES = ("YetiRank", "PairLogit")


def query_parameter(estimator: Any) -> str | None:
    """Name that parameter, if the estimator is a ranker or ends in one."""
    for base in type(final_estimator(estimator)).__mro__:
        if base.__name__ in _QUERY_PARAMETERS:
            return _QUERY_PARAMETERS[base.__name__]
    return None


def qid_column(estimator: Any, data: Dataset) -> int | None:
    """Find the column from which an ``XGBRanker`` reads its queries. Only pandas can have one."""
    names = data.table.labels or []
    if query_parameter(estimator) != "qid" or "qid" not in names:
        return None
    # A Pipeline's steps may have made a plain feature of it.
    features = getattr(final_estimator(estimator), "feature_names_in_", ())
    is_feature = any(name.rpartition("__")[2] == "qid" for name in features)
    return names.index("qid") if is_pandas_dataframe(data.table.native) and not is_feature else None


def without_qid(estimator: Any, data: Dataset, groups: Groups) -> Groups:
    """Take the ``qid`` column out of the groups. It is no feature, and so it never moves."""
    qid = qid_column(estimator, data)
    if qid is None:
        return groups
    return {name: columns[columns != qid] for name, columns in groups.items()}


def with_qid_as_labels(estimator: Any, data: Dataset) -> Dataset:
    """Let a ``qid`` column serve as ``groups``, unless that is given."""
    qid = qid_column(estimator, data)
    if qid is None or data.labels is not None:
        return data
    return replace(data, labels=RowLabels.check(data.table.column(qid)))


def with_queries(estimator: Any, data: Dataset, params: dict[str, Any]) -> Dataset:
    """Make sure that a ranker's queries are known, so that it can be fitted in folds."""
    parameter = query_parameter(estimator)
    data = with_qid_as_labels(estimator, data)
    if parameter is None or data.labels is not None:
        return data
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
    ranker: Any, data: Dataset, params: dict[str, Any], rows: Array, routed: bool
) -> dict[str, Any]:
    """Return the parameters with which to fit a clone on ``rows``, which are sorted by query."""
    last, prefix = list(layers(ranker))[-1]
    prefix = "" if routed else prefix
    parameter = str(query_parameter(ranker))
    cut = data.cut(params, rows) | _pairs_among(rows, len(data.positions), params, prefix)

    def add(name: str, value: Array) -> None:
        cut[prefix + name] = value
        if routed and last is not ranker:
            last.set_fit_request(**{name: True})

    queries = queries_of(ranker, data, params)
    of_rows = cut.get(prefix + parameter) if queries is None else queries[rows]
    if of_rows is None:
        return cut
    _, numbers, sizes = np.unique(as_array(of_rows), return_inverse=True, return_counts=True)
    if queries is not None and qid_column(ranker, data) is None:
        add(parameter, sizes if parameter == "group" else numbers)

    # Two libraries weigh only whole queries. A query gets the mean weight of its rows, as in NDCG.
    weights = cut.get(f"{prefix}sample_weight")
    if weights is not None and len(weights) == len(rows):
        query_weights = np.bincount(numbers, as_array(weights)) / sizes
        if parameter == "qid":
            cut[f"{prefix}sample_weight"] = query_weights
        elif parameter == "group_id" and _has_pairwise_loss(last):
            del cut[f"{prefix}sample_weight"]
            add("group_weight", query_weights[numbers] * cut.get(f"{prefix}group_weight", 1))
    return cut


def _has_pairwise_loss(catboost_ranker: Any) -> bool:
    settings = catboost_ranker.get_params()
    loss = settings.get("objective") or settings.get("loss_function", "YetiRank")
    return str(loss).startswith(_PAIRWISE_LOSSES)


def _pairs_among(rows: Array, n_rows: int, params: dict[str, Any], prefix: str) -> dict[str, Array]:
    """CatBoost's pairs hold row numbers. Keep the pairs within ``rows``, and number them anew."""
    new_numbers = np.full(n_rows, -1)
    new_numbers[rows] = np.arange(len(rows))
    found = {}
    for name in (f"{prefix}pairs", f"{prefix}graph"):
        if params.get(name) is not None:
            pairs = new_numbers[as_array(params[name]).astype(int)]
            inside = (pairs >= 0).all(axis=1)
            found[name] = pairs[inside]
            if params.get(f"{name}_weight") is not None:
                found[f"{name}_weight"] = as_array(params[f"{name}_weight"])[inside]
    return found
