"""Each group's share of one row's output."""

from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from functools import partial
from itertools import permutations, product
from typing import Any, NamedTuple

import numpy as np

from permimp._algorithms import ALGORITHMS
from permimp._engine.attempt import check_shuffled_outputs
from permimp._methods.explained_rows import ExplainedRows
from permimp._methods.outputs import (
    Observation,
    check_predictions,
    for_every_row,
    under_one_bar,
)
from permimp._results.attribution import Attribution
from permimp._scoring.tallies.outputs import MeanOverDonors
from permimp._utils.arrays import Array, slices
from permimp._utils.checks import check_choice, check_count
from permimp._utils.errors import Declined, listing
from permimp._utils.memory import Share, items_per_chunk
from permimp._utils.rounding import scale_of
from permimp._utils.seeds import as_random_state
from permimp._utils.workers import Workers

_MOST_ENUMERATED = 6  # groups, for which all the orders are walked
_SUM_TOLERANCE = 1e-4  # leaves room for a model in float32
_MOST_EXACT_ROWS = 512  # in one task
_BYTES_PER_MEMBER = 32  # for each group of each set along an order, in the algorithm's copies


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
        The rows to compare with, which are all used. By default 100 rows of X, which must then
        have at least 50.
    response_method : {"auto", "decision_function", "predict_proba", "predict"}
        ``"auto"`` takes the raw score (``decision_function``, or a booster's sum of trees), else
        the probabilities, else ``predict``. Labels become an indicator for each class. Two classes
        give one output, that of the second.
    feature_groups : list, dict or function, optional
        They must not overlap. Columns in no group keep the row's values.
    coalitions : list of lists of str, optional
        Names of groups that stay together in every order, which gives Owen values.
    n_orders : int, default=10
        How many orders of the groups to sample. Each is walked forwards and backwards.
    algorithm : str, default="auto"
        As in ``permutation_importance``. ``"brute"`` only ever calls the model, so with more than
        6 groups its values are sampled.

    Returns
    -------
    Attribution

    Examples
    --------
    >>> from permimp import shapley_values
    >>> def price(X):
    ...     return 3.0 * X[:, 0] + X[:, 1] * X[:, 2]
    >>> shapley_values(price, [[1, 2, 2]], background=[[0, 0, 0]]).values
    array([[3., 2., 2.]])
    """
    check_count("n_orders", n_orders)
    check_choice("algorithm", algorithm, ALGORITHMS)
    workers = Workers(n_jobs, verbose)
    rng = as_random_state(random_state)
    explained = ExplainedRows.check(
        estimator,
        X,
        background,
        response_method=response_method,
        feature_groups=feature_groups,
        feature_names=feature_names,
        rng=rng,
    )
    coalitions = _check_coalitions(coalitions, list(explained.groups))
    n_groups = len(explained.groups)
    enumerated = n_groups <= _MOST_ENUMERATED
    n_sets = 2**n_groups - 1 if enumerated else 2 * int(n_orders) * (n_groups - 1) + 1
    n_predictions = n_sets * len(explained.rows) * len(explained.background)

    def explain(observation: Observation) -> tuple[Array, bool]:
        """Return the values, and whether they are exact."""
        exact = observation.algorithm.exact_shapley(explained.method, explained.columns, coalitions)
        if exact is not None:
            return _from_structure(explained, observation, exact, workers), True
        cure = "Explain fewer rows, or lower n_orders or the background's size."
        check_predictions(n_predictions, cure)
        if enumerated:
            return _along_orders(explained, observation, _all_orders(coalitions), workers), True
        orders = _sampled_orders(coalitions, n_orders, deepcopy(rng))  # the same in each attempt
        return _along_orders(explained, observation, orders, workers), False

    def explain_and_check(observation: Observation) -> tuple[Array, bool]:
        values, is_exact = explain(observation)
        _check_values(explained, observation, values)
        return values, is_exact

    observation, (values, is_exact) = explained.observe(
        explained.table,
        explain_and_check,
        # Trees give exact values in place of sampled ones, which is worth the compiler for any job.
        n_predictions=n_predictions if enumerated else np.inf,
        algorithm=algorithm,
    )
    base_values = observation.outputs[explained.rows] - values.sum(axis=1)
    quantity = "Shapley value" if len(coalitions) == n_groups else "Owen value"
    quantity = quantity if is_exact else f"estimated {quantity}"
    return explained.result(observation, values, base_values, quantity=quantity)


def _check_coalitions(coalitions: Any, names: list[str]) -> list[list[int]]:
    """Return the positions of each coalition's groups. A group in none stands alone."""
    positions = {name: k for k, name in enumerate(names)}
    alone = dict(positions)
    found = []
    for coalition in [] if coalitions is None else _as_list(coalitions, names):
        members = []
        for name in _as_list(coalition, names):
            if not isinstance(name, str) or name not in positions:
                raise ValueError(
                    f"coalitions has the unknown group {name!r}. The groups are {listing(names)}."
                )
            if name not in alone:
                raise ValueError(f"coalitions must not overlap, but {name!r} is listed twice.")
            members.append(alone.pop(name))
        if members:
            found.append(members)
    return found + [[position] for position in alone.values()]


def _as_list(items: Any, names: list[str]) -> list[Any]:
    if isinstance(items, str) or not isinstance(items, Iterable):
        raise TypeError(
            f"coalitions must be a list of lists of group names, such as {[names[:2]]}; "
            f"got {items!r} in place of a list."
        )
    return list(items)


def _from_structure(
    explained: ExplainedRows,
    observation: Observation,
    exact: Callable[..., Array],
    workers: Workers,
) -> Array:
    """Return the values that an algorithm reads off the model, as rows × groups × outputs."""
    values = np.empty((len(explained.rows), len(explained.groups), observation.outputs.shape[1]))
    size = min(_MOST_EXACT_ROWS, items_per_chunk(values[0].nbytes, Share.BLOCK))
    parts = [explained.rows[part] for part in slices(len(values), size)]
    found = workers.map(partial(exact, donors=explained.background), parts, threads=True)
    for rows, part_values in zip(parts, found, strict=True):
        values[rows] = part_values
    return values


class _Orders(NamedTuple):
    """Orders of the groups, in batches that are made when they are needed."""

    batches: Iterable[list[Array]]
    n_batches: int
    n_orders: int  # in all
    most_sets: int  # that the orders of one batch can start with


def _all_orders(coalitions: list[list[int]]) -> _Orders:
    """Return every order that keeps each coalition together."""
    orders = [
        np.concatenate(inside)
        for outside in permutations(coalitions)
        for inside in product(*map(permutations, outside))
    ]
    return _Orders([orders], n_batches=1, n_orders=len(orders), most_sets=2 ** len(orders[0]))


def _sampled_orders(
    coalitions: list[list[int]], n_orders: int, rng: np.random.RandomState
) -> _Orders:
    """Return random orders that keep each coalition together, and the reverse of each."""
    n_groups = sum(map(len, coalitions))
    size = min(n_orders, items_per_chunk(_BYTES_PER_MEMBER * n_groups**2, Share.BLOCK))

    def draw_order() -> Array:
        outside = rng.permutation(len(coalitions))
        return np.concatenate([rng.permutation(coalitions[k]) for k in outside])

    def draw_batches() -> Iterator[list[Array]]:
        for batch in slices(n_orders, size):
            forwards = [draw_order() for _ in range(batch.start, batch.stop)]
            yield forwards + [order[::-1] for order in forwards]

    return _Orders(
        draw_batches(),
        n_batches=len(range(0, n_orders, size)),
        n_orders=2 * n_orders,
        most_sets=2 * size * n_groups,
    )


def _along_orders(
    explained: ExplainedRows, observation: Observation, orders: _Orders, workers: Workers
) -> Array:
    """Walk along each order. At each step one more group takes the background's values.

    The change in the mean output at that step is the group's part, for that order.
    """
    n_outputs = observation.outputs.shape[1]
    values = np.zeros((len(explained.rows), len(explained.groups), n_outputs))
    size = items_per_chunk(8 * n_outputs * orders.most_sets, Share.BUFFER)
    parts = list(slices(len(values), size))

    def make_tasks() -> Iterator[tuple[list[Array], _Steps, slice]]:
        for batch in orders.batches:
            steps = _steps_of(batch, explained.columns)
            for part in parts:
                yield batch, steps, part

    n_tasks = orders.n_batches * len(parts)
    for (batch, steps, part), inner in under_one_bar(make_tasks(), n_tasks, workers):
        changes = _mean_changes(explained, observation, steps.sets, explained.rows[part], inner)
        by_group = values[part].swapaxes(0, 1)
        for order, path in zip(batch, steps.paths, strict=True):
            by_group[order] -= np.diff(changes[path], axis=0, prepend=0)
    values /= orders.n_orders
    return values


class _Steps(NamedTuple):
    sets: list[Array]  # the columns of each distinct set of groups that some order starts with
    paths: list[list[int]]  # for each order, the position in ``sets`` after each step


def _steps_of(orders: list[Array], groups: list[Array]) -> _Steps:
    """Find the sets along the orders. With few groups most come again, and are predicted once."""
    steps = _Steps(sets=[], paths=[])
    positions: dict[bytes, int] = {}
    for order in orders:
        columns = np.concatenate([groups[group] for group in order])
        members = bytearray(len(groups) // 8 + 1)  # one bit for each group
        n_columns = 0
        path = []
        for group in order.tolist():
            members[group // 8] |= 1 << group % 8
            n_columns += len(groups[group])
            position = positions.setdefault(bytes(members), len(steps.sets))
            if position == len(steps.sets):
                steps.sets.append(columns[:n_columns])
            path.append(position)
        steps.paths.append(path)
    return steps


def _mean_changes(
    explained: ExplainedRows,
    observation: Observation,
    sets: list[Array],
    rows: Array,
    workers: Workers,
) -> Array:
    """Return how the background's values move the outputs, as sets × rows × outputs."""
    draws = for_every_row(explained.background, len(rows))
    return observation.tally(MeanOverDonors, sets, draws, workers, rows=rows)


def _check_values(explained: ExplainedRows, observation: Observation, values: Array) -> None:
    """Check the sum of the values, and a shuffle of the largest group, against the model.

    ``observe`` has compared the unshuffled outputs with the model's own already.
    """
    if observation.algorithm.calls_the_model:
        return
    outputs = observation.outputs[explained.rows]
    if explained.groups_cover_all:
        bases = observation.outputs[explained.background].mean(axis=0)
    else:
        grouped = np.concatenate(explained.columns)
        bases = (
            outputs + _mean_changes(explained, observation, [grouped], explained.rows, Workers())[0]
        )

    # Large values may cancel in the sum, which is then only as exact as they are.
    lengths = np.sqrt(np.einsum("igc,igc->ic", values, values))
    allowed = _SUM_TOLERANCE * (lengths + np.abs(bases) + scale_of(observation.outputs))
    if (np.abs(bases + values.sum(axis=1) - outputs) > allowed).any():
        raise Declined("its Shapley values do not add up to the model's output")

    sizes = np.einsum("igc,igc->g", values, values)
    check_shuffled_outputs(observation.algorithm, explained.columns[sizes.argmax()])
