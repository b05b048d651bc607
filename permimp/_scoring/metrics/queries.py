"""NDCG as a mean over queries: once through scikit-learn, and once for many trials together.

Queries of about the same size are laid out as the rows of one table. A short query is filled up
with irrelevant rows that are ranked last, which leaves its NDCG as it is.
"""

from typing import Any, NamedTuple

import numpy as np
from sklearn.metrics import ndcg_score

from permimp._data import as_array, label_codes
from permimp._scoring.metrics.metric import Statistic, Target
from permimp._scoring.metrics.ranking import Sorted
from permimp._utils.arrays import Array
from permimp._utils.errors import Declined

_FILLER = -1  # in a table of rows; it picks a value that was appended to those of the real rows
_LEAST_WIDTH = 2  # scikit-learn refuses a query of one row


class _QueryTable(NamedTuple):
    queries: Array
    rows: Array  # queries × places


def _lay_out(query_of_row: Array) -> list[_QueryTable]:
    """Make one table for each power of two, so that at most half of it is filled up."""
    sizes = np.bincount(query_of_row)
    by_query = np.argsort(query_of_row, kind="stable")
    starts = np.cumsum(sizes) - sizes
    powers = np.ceil(np.log2(sizes))
    tables = []
    for power in np.unique(powers):
        queries = np.flatnonzero(powers == power)
        places = np.arange(sizes[queries].max(initial=_LEAST_WIDTH))
        rows = by_query.take(starts[queries, None] + places, mode="clip")
        rows[places >= sizes[queries, None]] = _FILLER
        tables.append(_QueryTable(queries, rows))
    return tables


def _query_means(query_of_row: Array, values: Array) -> Array:
    return np.bincount(query_of_row, values) / np.bincount(query_of_row)


def mean_ndcg(
    y_true: Any, y_score: Any, *, groups: Any, k: int | None = None, sample_weight: Any = None
) -> float:
    """Average scikit-learn's ``ndcg_score`` over the queries, which ``groups`` labels.

    A query's weight is the mean weight of its rows.
    """
    query_of_row = label_codes(as_array(groups))
    relevance = _one_number_per_row(y_true, "y")
    scores = _one_number_per_row(y_score, "the model's output")
    if relevance.min() < 0:
        raise ValueError(f"NDCG needs grades of 0 or more, but y has {relevance.min():g}.")
    if not np.isfinite(scores).all():
        return np.nan
    row_weights = np.ones(len(scores)) if sample_weight is None else sample_weight
    weights = _query_means(query_of_row, row_weights)

    relevance = np.append(relevance, 0)
    ranks = np.append(np.unique(scores, return_inverse=True)[1], -1)
    total = 0.0
    for queries, rows in _lay_out(query_of_row):
        if weights[queries].any():
            mean = ndcg_score(relevance[rows], ranks[rows], k=k, sample_weight=weights[queries])
            total += mean * weights[queries].sum()
    return float(total / weights.sum())


def _one_number_per_row(values: Any, name: str) -> Array:
    array = as_array(values)
    if array.size != len(array):
        raise ValueError(
            f"NDCG by query needs one number per row, but {name} has the shape {array.shape}. "
            "Use a ranker, a regressor or a classifier of two classes."
        )
    return array.ravel().astype(float)


class MeanNdcg(Statistic):
    """The same as ``mean_ndcg``.

    A query's NDCG is the sum over its rows of a gain times a discount. The gain is the row's grade
    over the best possible DCG. The discount falls with the rank, and tied rows share theirs.
    """

    def __init__(self, target: Target, k: int | None = None) -> None:
        if target.queries is None:
            raise Declined("there are no queries")
        if target.width != 1 and not (target.width == 2 and target.response == "predict_proba"):
            raise Declined("it needs one score for each row")
        self._k = k
        self._query_of_row = np.unique(target.queries, return_inverse=True)[1]
        self._tables = _lay_out(self._query_of_row)

        relevance = target.labels.astype(float)
        best = np.bincount(self._query_of_row, relevance * self._discounts(relevance[None])[0])
        weights = _query_means(self._query_of_row, target.weights)
        shares = weights / weights.sum()
        self._gains = relevance * (shares / np.where(best > 0, best, np.inf))[self._query_of_row]
        self._row_shares = (shares / np.bincount(self._query_of_row))[self._query_of_row]

        # A query's influence may be split among its rows in any way. Each row gets what its own
        # rank adds to an average row's, since that is the part which its donor changes.
        mean_gains = _query_means(self._query_of_row, self._gains)[self._query_of_row]
        self._own_gains = self._gains - mean_gains
        discounts = self._discounts(np.zeros((1, len(relevance))))[0]
        self._average_parts = mean_gains * discounts

    def _discounts(self, scores: Array) -> Array:
        """Return the discount of each row in each trial."""
        n_trials = len(scores)
        last = np.full((n_trials, 1), np.finfo(float).min)
        scores = np.hstack([scores, last])
        discounts = np.empty(scores.shape)
        for _, rows in self._tables:
            width = rows.shape[1]
            by_rank = 1 / np.log2(np.arange(width) + 2)
            by_rank[self._k or width :] = 0
            ranked = Sorted(scores.take(rows, axis=1).reshape(-1, width))
            shared = ranked.mean_over_ties(np.tile(by_rank, (n_trials * len(rows), 1)))
            discounts[:, rows.ravel()] = ranked.unsort(shared).reshape(n_trials, -1)
        return discounts[:, :-1]

    def evaluate(self, responses: Array, influence: bool) -> tuple[Array, Array | None]:
        outputs = responses[..., -1]
        discounts = self._discounts(outputs)
        scores = (discounts * self._gains).sum(axis=1)
        scores[~np.isfinite(outputs).all(axis=1)] = np.nan
        if not influence:
            return scores, None
        values = discounts * self._own_gains
        values += self._average_parts
        values -= np.outer(scores, self._row_shares)
        values *= outputs.shape[1]
        return scores, values
