"""Which groups act together in the model.

For a row x and its donor, let f(a) be the output with group a taken from the donor. Then

    D = f(x) - f(a) - f(b) + f(a and b)

Against the rest, b is every other column. So f(a and b) is the donor's own output, and f(b) is the
donor with group a from x. If rows are drawn as couples that swap, f(b) is just the donor's f(a),
and one job over the groups gives all four outputs.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from functools import reduce
from itertools import combinations, product
from math import ceil, comb
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils.random import sample_without_replacement

from permimp._algorithms.base import tiles
from permimp._data import Dataset, Groups, resolve_groups
from permimp._data.groups import unique_names
from permimp._engine.attempt import check_shuffled_outputs
from permimp._engine.reporting import make_result
from permimp._methods.outputs import (
    LOG_ODDS,
    RAW_SCORE_FIRST,
    RESPONSE_METHODS,
    Link,
    Observation,
    find_link,
    find_method,
    observe,
    under_one_bar,
    with_numbers,
)
from permimp._models.model import as_model
from permimp._results.importance import ImportanceResult
from permimp._results.records import Errors, Meaning
from permimp._scoring.tallies.outputs import AllOutputs
from permimp._utils.arrays import Array
from permimp._utils.checks import (
    check_choice,
    check_count,
    check_size,
    count_samples,
    is_collection,
    is_integer,
)
from permimp._utils.errors import listing
from permimp._utils.memory import Share, items_per_chunk
from permimp._utils.rounding import precision_of, scale_of
from permimp._utils.seeds import as_random_state, draw_seed
from permimp._utils.workers import Workers
from permimp.samplers._draws import Listed

_FORMS = 'a count of at least 2, a list of pairs such as [("a", "b")], or "rest"'

Pair = tuple[int, int]  # the positions of two groups

# A row's donor comes from its own random batch, so that their outputs are at hand together.
_MOST_BATCH_ROWS = 2**13
_MOST_BATCH_OUTPUTS = 2**19
_LEAST_BATCH_ROWS = 4  # so that cutting the rows evenly leaves at least 2 in each
# A D below this share of the outputs is only rounding, and counts as 0.
_FLOAT64_ROUNDING = 1e-10
_ROUNDING_STEPS = 16  # of a narrower float

_OVERLAP = "Pairs of groups that share a column are left out."


def interaction_importance(
    estimator: Any,
    X: Any,
    y: Any = None,
    *,
    pairs: Any = 10,
    response_method: str = "auto",
    n_repeats: int = 5,
    max_samples: int | float = 1.0,
    sample_weight: Any = None,
    feature_groups: Any = None,
    feature_names: Any = None,
    algorithm: str = "auto",
    n_jobs: int | None = None,
    random_state: Any = None,
    verbose: int = 0,
) -> ImportanceResult:
    """Measure how strongly pairs of groups interact in the model.

    A row takes group a, group b, and then both from one donor. D is the change in the output for
    both, less the changes for each alone, so it is 0 unless the model joins a and b. The strength
    is ``sqrt(mean(D²)) / 2``, over the rows and the outputs. ``y`` is not used. The other
    arguments are those of ``permutation_importance``.

    Parameters
    ----------
    pairs : int, list of pairs or "rest", default=10
        A count measures all pairs among that many groups, those that interact most with the other
        columns. A list names each pair's groups, or gives their positions. ``"rest"`` measures
        each group against all other columns.
    response_method : {"auto", "decision_function", "predict_proba", "predict"}
        ``"auto"`` takes the raw score, so that a link is not taken for an interaction. For a
        regressor with a log link, that is the log of its prediction. For probabilities it is the
        log-odds, unless they are shares of votes, as in a forest.
    sample_weight : array-like, optional
        A row and its donor count as much as the product of their weights.
    algorithm : str, default="auto"
        As in ``permutation_importance``. ``"brute"`` only ever calls the model.

    Returns
    -------
    ImportanceResult
        In the units of the response, with names such as ``"a × b"`` or ``"a × rest"``. A column of
        ``importances`` is one repeat's strength. ``plot(kind="heatmap")`` draws the pairs.

    Examples
    --------
    >>> import numpy as np
    >>> from permimp import interaction_importance
    >>> X = np.random.RandomState(0).randn(5000, 3)
    >>> def price(X):
    ...     return 3 * X[:, 0] * X[:, 1] + X[:, 2] ** 2
    >>> result = interaction_importance(price, X, random_state=0)
    >>> dict(zip(result.names, result.importances_mean.round().tolist()))
    {'x0 × x1': 3.0, 'x0 × x2': 0.0, 'x1 × x2': 0.0}
    """
    check_choice("response_method", response_method, RESPONSE_METHODS)
    check_count("n_repeats", n_repeats)
    workers = Workers(n_jobs, verbose)
    rng = as_random_state(random_state)
    seed = draw_seed(rng)
    data = Dataset.check(X, y, sample_weight, feature_names)
    groups = resolve_groups(feature_groups, data.table, data.names)
    columns = list(groups.values())
    wanted = _check_pairs(pairs, groups)
    n_sets = _count_sets(wanted, len(groups))
    check_size("n_repeats or pairs", n_sets, n_repeats)

    model = as_model(estimator, data.table)
    method = find_method(model, response_method, RAW_SCORE_FIRST)
    data = _sample_rows(data, max_samples, rng)
    model, method = with_numbers(model, method, data.table)
    n_predictions = n_sets * n_repeats * data.table.n_rows

    def measure(observation: Observation) -> tuple[list[Pair] | None, Array, Link | None]:
        link = find_link(observation) if response_method == "auto" else None
        interactions = _Interactions(
            observation=observation,
            groups=columns,
            weights=data.weights,
            link=link,
            n_repeats=n_repeats,
            seed=seed,
            workers=workers,
        )
        if wanted == "rest":
            chosen = None
            strengths = interactions.with_rest()
        else:
            chosen = wanted if isinstance(wanted, list) else _screen(interactions, wanted)
            strengths = interactions.of_pairs(chosen)
        top = int(strengths.mean(axis=1).argmax())
        moved = columns[top] if chosen is None else _columns_of_pair(columns, chosen[top])
        check_shuffled_outputs(observation.algorithm, moved)
        return chosen, strengths, link

    observation, (chosen, strengths, link) = observe(
        model, data.table, method, measure, n_predictions=n_predictions, algorithm=algorithm
    )
    observation.warn_of_doubts(strengths)

    measured, members = _name_pairs(groups, chosen)
    lacks_pairs = is_integer(wanted) and len(measured) < comb(wanted, 2)
    return make_result(
        measured,
        strengths,
        baseline=np.nan,
        scoring=method,
        algorithm=observation.algorithm.name,
        notes=observation.notes + ([_OVERLAP] if lacks_pairs else []),
        rows=data.positions,
        meaning=Meaning(
            quantity="strength of interaction in the {metric}",
            metric_title=link.title if link else observation.response.title,
            pairs=members,
        ),
        errors=Errors(
            missing_because="_Interactions describe the model and test nothing against y. Use "
            "permutation_importance for that."
        ),
    )


def _name_pairs(
    groups: Groups, pairs: list[Pair] | None
) -> tuple[Groups, dict[str, tuple[str, ...]]]:
    """Return the columns and the two groups of each pair. None means each against the rest."""
    if pairs is None:
        return {f"{name} × rest": columns for name, columns in groups.items()}, {}
    names = list(groups)
    named = [(names[a], names[b]) for a, b in pairs]
    members: dict[str, tuple[str, ...]] = dict(
        zip(unique_names(f"{a} × {b}" for a, b in named), named, strict=True)
    )
    columns = {title: np.concatenate([groups[a], groups[b]]) for title, (a, b) in members.items()}
    return columns, members


def _check_pairs(pairs: Any, groups: Groups) -> Any:
    """Return "rest", a count of groups, or a list of pairs of positions."""
    if isinstance(pairs, str) and pairs == "rest":
        return pairs
    if is_integer(pairs) and pairs >= 2:
        if len(groups) < 2:
            raise ValueError(
                f"A pair needs two groups, and there is only {listing(list(groups))}. Give more "
                'columns or feature_groups, or use pairs="rest".'
            )
        return min(int(pairs), len(groups))
    items = list(pairs) if is_collection(pairs) else []
    listed = [list(item) if is_collection(item) else [] for item in items]
    if not listed or any(len(pair) != 2 for pair in listed):
        raise ValueError(f"pairs must be {_FORMS}; got {pairs!r}.")

    names = list(groups)
    positions = {name: k for k, name in enumerate(names)}
    found: dict[frozenset[int], Pair] = {}
    for first, second in listed:
        a = _position(first, positions)
        b = _position(second, positions)
        if _overlap(groups[names[a]], groups[names[b]]):
            raise ValueError(
                f"pairs has {names[a]!r} with {names[b]!r}, which share a column. The two groups "
                "of a pair must not overlap."
            )
        if frozenset((a, b)) in found:
            raise ValueError(f"pairs has {names[a]!r} with {names[b]!r} twice. List it once.")
        found[frozenset((a, b))] = a, b
    return list(found.values())


def _position(group: Any, positions: dict[str, int]) -> int:
    """Return the position of a group. An integer is always a position."""
    n_groups = len(positions)
    if is_integer(group):
        if not -n_groups <= group < n_groups:
            raise ValueError(
                f"pairs has position {group}, which is out of range: there are {n_groups} groups, "
                f"0 to {n_groups - 1}."
            )
        return int(group) % n_groups
    if str(group) not in positions:
        close = get_close_matches(str(group), positions)
        hint = f"Did you mean {listing(close)}?" if close else f"There are {listing([*positions])}."
        raise ValueError(f"pairs has the unknown group {group!r}. {hint}")
    return positions[str(group)]


def _overlap(first: Array, second: Array) -> bool:
    return not set(first.tolist()).isdisjoint(second.tolist())


def _columns_of_pair(groups: list[Array], pair: Pair) -> Array:
    return np.concatenate([groups[group] for group in pair])


def _count_sets(wanted: Any, n_groups: int) -> int:
    """Count, at most, the sets of columns that each row takes from its donor."""
    if wanted == "rest":
        return n_groups
    if isinstance(wanted, list):
        return len(wanted) + min(2 * len(wanted), n_groups)
    screened = n_groups if wanted < n_groups else 0
    return screened + wanted + comb(wanted, 2)


def _sample_rows(data: Dataset, max_samples: Any, rng: np.random.RandomState) -> Dataset:
    n_rows = data.table.n_rows
    count = count_samples(max_samples, n_rows)
    if count < n_rows:
        data = data.take(sample_without_replacement(n_rows, count, random_state=rng))
    if data.weights is not None and np.count_nonzero(data.weights) < 2:
        raise ValueError(
            f"A row needs a donor, but sample_weight is above 0 in fewer than 2 of the {count} "
            "rows that are measured. Give more rows a weight, or raise max_samples."
        )
    return data


class _Corners(NamedTuple):
    """The four outputs of D, as repeats × rows × outputs. ``own`` is the same in all repeats."""

    own: Array
    first: Array
    second: Array
    both: Array


class _Trial(NamedTuple):
    """Some repeats on one batch of rows."""

    rows: Array
    donors: Array  # repeats × rows, as positions in ``rows``
    own: Array  # rows × outputs, without a shuffle
    workers: Workers


@dataclass(frozen=True, kw_only=True)
class _Interactions:
    """Both public methods return strengths, with one column for each repeat."""

    observation: Observation
    groups: list[Array]
    weights: Array | None
    link: Link | None
    n_repeats: int
    seed: int
    workers: Workers

    def with_rest(self) -> Array:
        """Measure each group against all other columns."""

        def corners(trial: _Trial, part: slice) -> Iterator[_Corners]:
            repeats = np.arange(len(trial.donors))[:, None]
            for alone in self._outputs(trial, self.groups[part]):
                rest = alone[repeats, trial.donors]
                yield _Corners(trial.own, alone, rest, trial.own[trial.donors])

        return self._strengths(corners, len(self.groups), draw=_couples, sets_per_item=1)

    def of_pairs(self, pairs: list[Pair]) -> Array:
        """Measure each pair of groups."""
        order = _in_rounds(pairs)
        pairs = [pairs[k] for k in order]

        def corners(trial: _Trial, part: slice) -> Iterator[_Corners]:
            singles = sorted({group for pair in pairs[part] for group in pair})
            sets = [self.groups[group] for group in singles]
            sets += [_columns_of_pair(self.groups, pair) for pair in pairs[part]]
            outputs = self._outputs(trial, sets)
            alone = dict(zip(singles, outputs, strict=False))
            for (a, b), both in zip(pairs[part], outputs[len(singles) :], strict=True):
                yield _Corners(trial.own, alone[a], alone[b], both)

        strengths = self._strengths(corners, len(pairs), draw=_ring, sets_per_item=3)
        return strengths[np.argsort(order)]

    def _strengths(
        self,
        corners: Callable[[_Trial, slice], Iterator[_Corners]],
        n_items: int,
        *,
        draw: Callable[[Array], Array],
        sets_per_item: int,
    ) -> Array:
        """Average D² for some items: groups or pairs. ``corners`` yields each item's outputs."""
        batches = self._batches()
        item_bytes = sets_per_item * len(batches[0]) * self.observation.outputs[0].nbytes
        parts = list(tiles(self.n_repeats, n_items, items_per_chunk(item_bytes, Share.BUFFER)))
        tasks = product(enumerate(batches), parts)
        n_tasks = len(batches) * len(parts)

        own = self._on_scale(self.observation.outputs)
        size = scale_of(own) + (1 if self.link else 0)  # a log's rounding does not shrink with it
        precision = self._precision()
        squares = np.zeros((n_items, self.n_repeats))
        total_weights = np.zeros(self.n_repeats)
        for ((batch, rows), (repeats, part)), workers in under_one_bar(
            tasks, n_tasks, self.workers
        ):
            seeds = [[self.seed, batch, repeat] for repeat in range(self.n_repeats)[repeats]]
            orders = (np.random.RandomState(seed).permutation(len(rows)) for seed in seeds)
            trial = _Trial(rows, np.array([draw(order) for order in orders]), own[rows], workers)
            weights = self._weights_of(trial)
            if part.start == 0:
                total_weights[repeats] += weights.sum(axis=1)
            for item, outputs in enumerate(corners(trial, part), part.start):
                squared = self._difference(outputs, size, precision) ** 2
                squares[item, repeats] += (weights * squared.mean(axis=2)).sum(axis=1)
        return np.sqrt(squares / total_weights) / 2

    def _batches(self) -> list[Array]:
        """Cut the rows that have a weight into random batches, the largest first."""
        n_rows, n_outputs = self.observation.outputs.shape
        rows = np.arange(n_rows) if self.weights is None else np.flatnonzero(self.weights)
        size = np.clip(_MOST_BATCH_OUTPUTS // n_outputs, _LEAST_BATCH_ROWS, _MOST_BATCH_ROWS)
        shuffled = np.random.RandomState(self.seed).permutation(rows)
        return [np.sort(batch) for batch in np.array_split(shuffled, ceil(len(rows) / size))]

    def _weights_of(self, trial: _Trial) -> Array:
        """Return the weight of each row with its donor. A row that is its own donor has none."""
        has_donor = trial.donors != np.arange(len(trial.rows))
        if self.weights is None:
            return has_donor
        weights = self.weights[trial.rows] / self.weights.max()
        return has_donor * weights * weights[trial.donors]

    def _outputs(self, trial: _Trial, sets: list[Array]) -> Array:
        """Take each set from the donors, and return sets × repeats × rows × outputs."""
        draws = Listed(trial.rows[trial.donors][None])
        outputs = self.observation.tally(AllOutputs, sets, draws, trial.workers, rows=trial.rows)
        return self._on_scale(outputs)

    def _on_scale(self, outputs: Array) -> Array:
        """Keep the outputs that count, and apply the link."""
        outputs = outputs[..., self.observation.response.columns]
        return outputs if self.link is None else self.link.function(outputs)

    def _precision(self) -> float:
        """Return the relative step between the floats in which the model computes."""
        algorithm = self.observation.algorithm
        outputs = algorithm.unshuffled[self.observation.method]
        step = precision_of(outputs) if outputs.dtype.kind == "f" else 0.0
        if algorithm.hints.is_float32:
            step = max(step, float(np.finfo(np.float32).eps))
        return step

    def _difference(self, outputs: _Corners, size: float, precision: float) -> Array:
        """Return D, with 0 where it is only the rounding of outputs of about this ``size``."""
        largest = reduce(np.maximum, map(np.abs, outputs))
        with np.errstate(invalid="ignore", over="ignore"):
            difference = (outputs.own - outputs.first) - (outputs.second - outputs.both)
            rounding = max(_FLOAT64_ROUNDING, _ROUNDING_STEPS * precision) * (size + largest)
            if self.link is LOG_ODDS:  # a probability near 1 has few digits left for its odds
                rounding += _ROUNDING_STEPS * precision * np.exp(largest)
        is_rounding = np.abs(difference) < rounding
        if self.link is not None:  # a probability was rounded all the way to 0 or 1
            is_rounding |= np.isinf(largest)
        return np.where(is_rounding, 0, difference)


def _screen(interactions: _Interactions, count: int) -> list[Pair]:
    """Return the pairs among the ``count`` groups that interact most with the other columns."""
    groups = interactions.groups
    chosen = list(range(len(groups)))
    if count < len(groups):
        strengths = interactions.with_rest().mean(axis=1)
        chosen = sorted(np.argsort(-strengths, kind="stable")[:count].tolist())
    pairs = [(a, b) for a, b in combinations(chosen, 2) if not _overlap(groups[a], groups[b])]
    if not pairs:
        raise ValueError(
            f"The {count} groups all overlap each other, and the two of a pair must not. Change "
            'feature_groups, raise pairs, or use pairs="rest".'
        )
    return pairs


def _couples(order: Array) -> Array:
    """Return donors by which the first row of the order swaps with the last, and so on inwards."""
    donors = np.empty_like(order)
    donors[order] = order[::-1]
    return donors


def _ring(order: Array) -> Array:
    """Return donors by which each row takes from the one before it in the order."""
    donors = np.empty_like(order)
    donors[order] = np.roll(order, 1)
    return donors


def _in_rounds(pairs: list[Pair]) -> Array:
    """Return an order of the pairs in which long runs share no group, as in a tournament.

    One walk of the trees serves a whole run. Among four groups, 01 02 03 12 13 23 takes five
    walks, and 13, 01 23, 02, 03 12 takes four. Among ten it is 10 walks in place of 37.
    """
    _, ranks = np.unique(pairs, return_inverse=True)
    rounds = ranks.reshape(-1, 2).sum(axis=1) % (ranks.max() + 1)
    return np.argsort(rounds, kind="stable")
