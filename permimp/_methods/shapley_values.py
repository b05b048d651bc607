"""Each group's share of one row's output."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, permutations, product
from typing import Any

import numpy as np

from permimp._algorithms import ALGORITHMS
from permimp._engine.explaining import ExplainedRows, Explanation, check_predictions
from permimp._results.attribution import Attribution
from permimp._scoring.tallies.outputs import MeanChanges
from permimp._utils.arrays import Array, slices
from permimp._utils.checks import check_choice, check_count
from permimp._utils.errors import Declined, listing
from permimp._utils.memory import Share, items_per_chunk
from permimp._utils.rounding import scale_of
from permimp._utils.seeds import as_random_state
from permimp._utils.workers import Workers

_MOST_ENUMERATED = 6
_SUM_TOLERANCE = 1e-4  # leaves room for a model in float32
_EXACT_ROWS = 512  # in one task


def shapley_values(
    estimator: Any,
    X: Any,
    background: Any = None,
    *,
    response_method: str = "auto",
    feature_groups: Any = None,
    coalitions: Any = None,
    n_orders: int = 10,
    feature_names: Any = None,
    algorithm: str = "auto",
    n_jobs: int | None = None,
    random_state: Any = None,
    verbose: int = 0,
) -> Attribution:
    """Explain each row's output by the Shapley values of its features (interventional SHAP).

    A set of groups is worth the mean output over the background rows, with that set taken from
    the row. The values are exact for the raw score of trees and linear models, and for any model
    with up to 6 groups. They always sum to the output less the base value. The other arguments are
    those of ``permutation_importance``.

    Parameters
    ----------
    X : array, data frame, sparse matrix or list
        The rows to explain.
    background : like X, optional
        The rows to compare with, which are all used. By default 100 rows of X.
    response_method : {"auto", "decision_function", "predict_proba", "predict"}
        ``"auto"`` takes the raw score (``decision_function`` or a booster's margin), else the
        probabilities, else ``predict``. Two classes give one output, that of the second.
    feature_groups : list, dict or function, optional
        They must not overlap. Columns in no group keep the row's values.
    coalitions : list of lists of str, optional
        Names of groups that stay together in every order, which gives Owen values.
    n_orders : int, default=10
        How many orders of the groups to sample. Each is walked forwards and backwards.

    Returns
    -------
    Attribution

    Examples
    --------
    >>> from permimp import shapley_values
    >>> def price(X):
    ...     return 3 * X[:, 0] + X[:, 1] * X[:, 2]
    >>> shapley_values(price, [[1, 2, 2]], background=[[0, 0, 0]]).values
    array([[3., 2., 2.]])
    """
    check_count("n_orders", n_orders)
    check_choice("algorithm", algorithm, ALGORITHMS)
    workers, rng = Workers(n_jobs, verbose), as_random_state(random_state)
    explained = ExplainedRows.check(
        estimator, X, background, response_method, feature_groups, feature_names, rng
    )
    groups, rows = [*explained.groups.values()], np.arange(explained.n_rows)
    teams = _check_coalitions(coalitions, [*explained.groups])
    few = len(groups) <= _MOST_ENUMERATED
    n_sets = 2 ** len(groups) - 1 if few else 2 * int(n_orders) * (len(groups) - 1) + 1
    count = n_sets * len(rows) * len(explained.background)
    # However small the job, exact values are worth the compiler where the others would be sampled.
    explanation = Explanation(explained, explained.table, count if few else np.inf, algorithm)

    state = rng.get_state()

    def explain() -> tuple[Array, list[str]]:
        if exact := explanation.algorithm.exact_shapley(explained.method, groups, teams):
            parts = [rows[part] for part in slices(len(rows), _EXACT_ROWS)]
            found = workers.map(partial(exact, donors=explained.background), parts, threads=True)
            values = np.concatenate(list(found))
            _check_sum(explanation, values)
            return values, []
        check_predictions(count, "Explain fewer rows, or lower n_orders or the background's size.")
        if few:
            return _along_orders(explanation, _all_orders(teams), workers), []
        rng.set_state(state)  # a second attempt samples the same orders
        values = _along_orders(explanation, _sampled_orders(teams, n_orders, rng), workers)
        return values, [f"The values are estimates from {n_orders} sampled orders."]

    values, notes = explanation.run(explain, lambda found: explanation.check_top_group(found[0]))
    base_values = explanation.outputs[rows] - values.sum(axis=1)
    quantity = "Shapley value" if len(teams) == len(groups) else "Owen value"
    return explanation.result(values, base_values, quantity, notes)


def _check_sum(explanation: Explanation, values: Array) -> None:
    """Decline unless the base value and the values add up to each row's output."""
    explained = explanation.explained
    rows = np.arange(explained.n_rows)
    outputs = explanation.outputs[rows]
    grouped = np.concatenate(list(explained.groups.values()))
    if len(grouped) == explained.table.n_columns:
        bases = explanation.outputs[explained.background].mean(axis=0)
    else:  # the other columns keep the row's values
        changes = explanation.changes(MeanChanges, [grouped], rows, explained.background, Workers())
        bases = outputs + changes[0]
    # The sum may cancel much larger values, and is only as exact as they are.
    scale = np.abs(values).sum(axis=1) + np.abs(bases) + scale_of(outputs)
    if (np.abs(bases + values.sum(axis=1) - outputs) > _SUM_TOLERANCE * scale).any():
        raise Declined("its Shapley values do not add up to the model's output")


def _check_coalitions(coalitions: Any, names: list[str]) -> list[list[int]]:
    """Return the positions of each coalition's groups. A group in none stands alone."""
    left = {name: k for k, name in enumerate(names)}
    teams: list[list[int]] = []
    for coalition in coalitions if isinstance(coalitions, Iterable) else filter(None, [coalitions]):
        if isinstance(coalition, str) or not isinstance(coalition, Iterable):
            raise TypeError(
                f"coalitions must be a list of lists of group names, such as {[names[:2]]}; "
                f"got {coalitions!r}."
            )
        teams.append([])
        for name in coalition:
            if name not in names:
                raise ValueError(
                    f"coalitions has the unknown group {name!r}. The groups are {listing(names)}."
                )
            if name not in left:
                raise ValueError(f"coalitions must not overlap, but {name!r} is listed twice.")
            teams[-1].append(left.pop(name))
    return [*filter(None, teams), *([k] for k in left.values())]


def _all_orders(teams: list[list[int]]) -> Iterator[list[Array]]:
    """Yield one batch, with every order that keeps each coalition together."""
    yield [
        np.concatenate(inside)
        for outside in permutations(teams)
        for inside in product(*map(permutations, outside))
    ]


def _sampled_orders(teams: list[list[int]], n_orders: int, rng: Any) -> Iterator[list[Array]]:
    """Yield batches of orders, each order with its reverse."""
    n_groups = sum(map(len, teams))
    for batch in slices(n_orders, items_per_chunk(32 * n_groups**2, Share.BLOCK)):
        orders = [
            np.concatenate([rng.permutation(teams[k]) for k in rng.permutation(len(teams))])
            for _ in range(batch.start, batch.stop)
        ]
        yield [*chain(orders, (order[::-1] for order in orders))]


def _along_orders(
    explanation: Explanation, batches: Iterable[list[Array]], workers: Workers
) -> Array:
    """Give one more group to the donors at each step, and charge it with the change."""
    explained, width = explanation.explained, explanation.outputs.shape[1]
    groups, rows = [*explained.groups.values()], np.arange(explained.n_rows)
    values, n_orders = np.zeros((len(groups), len(rows), width)), 0
    tasks = [
        (orders, part)
        for orders in batches
        for part in slices(
            len(rows), items_per_chunk(8 * width * len(orders) * len(groups), Share.BUFFER)
        )
    ]
    alone = len(tasks) == 1  # then the job shows the progress
    for orders, part in tasks if alone else workers.track(tasks, len(tasks)):
        sets, steps = _prefixes(orders, groups)
        changes = explanation.changes(
            MeanChanges, sets, rows[part], explained.background, workers if alone else workers.quiet
        )
        for order, step in zip(orders, steps, strict=True):
            values[order, part] -= np.diff(changes[step], axis=0, prepend=0)
        n_orders += len(orders) * (part.start == 0)
    return values.swapaxes(0, 1) / n_orders


def _prefixes(orders: list[Array], groups: list[Array]) -> tuple[list[Array], list[list[int]]]:
    """Return the columns of each distinct start of an order, and each order's steps among them."""
    numbers: dict[int, int] = {}
    sets: list[Array] = []
    steps: list[list[int]] = []
    for order in orders:
        columns, members, end = np.concatenate([groups[g] for g in order]), 0, 0
        steps.append([])
        for g in order.tolist():
            members, end = members | 1 << g, end + len(groups[g])
            if numbers.setdefault(members, len(sets)) == len(sets):
                sets.append(columns[:end])
            steps[-1].append(numbers[members])
    return sets, steps
