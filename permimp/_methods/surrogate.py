"""A linear model of the outputs near one row."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import linalg
from threadpoolctl import threadpool_limits

from permimp._data import Table, as_table, combine_codes, factorize
from permimp._data.association import column_numbers
from permimp._data.column_values import shown_values
from permimp._engine.attempt import check_shuffled_outputs
from permimp._methods.explained_rows import ExplainedRows
from permimp._methods.outputs import Observation, check_predictions, for_every_row
from permimp._results.attribution import Attribution
from permimp._scoring.tallies.outputs import AllOutputs
from permimp._utils.arrays import Array, slices
from permimp._utils.checks import check_count, check_size
from permimp._utils.memory import Share, items_per_chunk
from permimp._utils.seeds import as_random_state
from permimp._utils.workers import Workers, stop_if_cancelled

_QUARTILES = (25, 50, 75)
_MISSING_BIN = len(_QUARTILES) + 1
_LEAST_BATCH = 256  # samples; an algorithm is set up for each batch
_MOST_IN_FIRST_BATCH = 5000
_GUESSED_OUTPUTS = 16  # of a model without classes
_MOST_ROWS_AT_ONCE = 64

_KERNEL_WIDTH = 0.75  # times the root of the number of groups, as in LIME
_PENALTY = 1.0  # of the ridge regressions


def local_surrogate(
    estimator: Any,
    X: Any,
    background: Any = None,
    *,
    n_samples: int = 5000,
    response_method: str = "auto",
    feature_groups: Any = None,
    feature_names: Any = None,
    algorithm: str = "auto",
    n_jobs: int | None = None,
    random_state: Any = None,
    verbose: int = 0,
) -> Attribution:
    """Explain each row by a linear model that is fitted around it, as LIME does.

    In each sample, every group takes real values from a background row of its own. A value says how
    much higher the output is where the group is like the row: in the same quartile of the
    background for a number, and otherwise equal. The other arguments are those of
    ``shapley_values``.

    Parameters
    ----------
    n_samples : int, default=5000
        The samples that each row's model is fitted on. The first is the row itself.
    algorithm : str, default="auto"
        As in ``permutation_importance``. ``"brute"`` only ever calls the model.

    Returns
    -------
    Attribution
        With ``fidelity``, the weighted R² of each row's model, and ``fidelity_by_output``. Where
        it is low, the values say little about the model.

    Examples
    --------
    >>> import numpy as np
    >>> from permimp import local_surrogate
    >>> X = np.random.RandomState(0).randint(2, size=(200, 2))
    >>> def price(X):
    ...     return 3.0 * X[:, 0] - X[:, 1]
    >>> local_surrogate(price, [[1, 1]], background=X, random_state=0).values.round(1)
    array([[ 3., -1.]])
    """
    check_count("n_samples", n_samples, 2)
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
    n_rows = len(explained.rows)
    check_predictions(n_rows * int(n_samples), "Explain fewer rows, or lower n_samples.")
    check_size("n_samples", 8 * n_samples, len(explained.groups))

    # All rows share the samples, which are kept as each group's position in the background.
    picks = _draw_picks(explained, n_samples - 1, rng)
    edges = {j: _bin_edges(explained, j) for j in np.concatenate(explained.columns).tolist()}
    codes = np.array([_bin_codes(explained.table, group, edges) for group in explained.columns])
    samples = _Samples(codes[:, explained.rows], codes[:, explained.background], picks)

    # The progress bar goes to the slower half, which is the first if each row needs predictions.
    shared = explained.groups_cover_all
    observation, ridges = _sum_samples(
        explained, samples, algorithm, workers.quiet if shared else workers
    )
    solvers = workers if shared else workers.quiet
    with threadpool_limits(1):  # BLAS rounds differently with more threads
        slopes, intercepts, missed, spread = ridges.solve_all(solvers)

    counted = observation.response.columns
    return explained.result(
        observation,
        slopes,
        observation.outputs[explained.rows] + intercepts,
        quantity="local coefficient",
        fidelity=_r2(missed[:, counted].sum(axis=1), spread[:, counted].sum(axis=1)),
        fidelity_by_output=observation.response.pick(_r2(missed, spread)),
        _bin_edges=[_shown_edges(explained.table, group, edges) for group in explained.columns],
    )


def _r2(missed: Array, spread: Array) -> Array:
    """An output that never varies is fitted perfectly."""
    return 1 - missed / np.where(spread == 0, 1, spread)


def _draw_picks(explained: ExplainedRows, n_samples: int, rng: np.random.RandomState) -> Array:
    """Return groups × samples, in as few bytes as the size of the background allows."""
    n_choices = len(explained.background)
    picks = np.empty((len(explained.groups), n_samples), np.min_scalar_type(n_choices))
    for of_group in picks:
        of_group[:] = rng.choice(n_choices, n_samples)
    return picks


def _bin_edges(explained: ExplainedRows, j: int) -> Array | None:
    """Return a column's quartiles in the background, or None if only equal values are alike."""
    numbers = column_numbers(explained.table, j)
    if numbers is None or numbers.ndim > 1:
        return None
    known = numbers[explained.background]
    known = known[np.isfinite(known)]
    if len(np.unique(known)) <= 2:  # the quartiles of a flag may put both values in one bin
        return None
    return np.percentile(known, _QUARTILES)


def _shown_edges(table: Table, columns: Array, edges: dict[int, Array | None]) -> Array | None:
    """Return a lone column's edges. For dates, each is the last date that its bin holds."""
    j = columns[0]
    quartiles = edges[j]
    if len(columns) > 1 or quartiles is None:
        return None
    if table.column(j).dtype.kind not in "mM":
        return quartiles
    numbers = column_numbers(table, j)
    assert numbers is not None
    order = np.argsort(numbers)
    return shown_values(table, j, order[numbers[order].searchsorted(quartiles, side="right") - 1])


def _bin_codes(table: Table, columns: Array, edges: dict[int, Array | None]) -> Array:
    """Number the rows, so that those with one number count as alike in these columns."""

    def codes_of(j: int) -> Array:
        numbers = column_numbers(table, j)
        if numbers is None or numbers.ndim > 1:
            return table.codes(np.array([j]))
        quartiles = edges[j]
        if quartiles is None:
            return np.nan_to_num(numbers + 0.0, nan=np.inf)  # all NaN are alike, as are 0 and -0
        return np.where(np.isnan(numbers), _MISSING_BIN, quartiles.searchsorted(numbers))

    by_column = (factorize(codes_of(j)) for j in columns)
    return combine_codes(by_column, table.n_rows).astype(np.int32)


class _Samples(NamedTuple):
    """Which values the samples have. Equal codes of a group mean values that count as alike."""

    own_codes: Array  # groups × explained rows
    background_codes: Array  # groups × background rows
    picks: Array  # groups × samples: the background row that gives each group's values


class _Fit(NamedTuple):
    """The regression of one row, or with one more axis of all. The last axis is the outputs."""

    slopes: Array  # how much higher the output is where each group is like the row
    intercept: Array  # where every group is unlike the row, less the row's own output
    missed: Array  # the weighted sum of squared residuals
    spread: Array  # the same around the mean


class _LocalRidges:
    """A weighted ridge regression for each row, from running sums over the samples.

    An input is 1 where a sample's group is unlike the row's, and a target is the sample's output
    less the row's. So the row itself is a sample of zeros with weight 1, and a group or an output
    that never varies gets a slope of exactly 0.

    Call ``add`` or ``merge`` until each row has seen every sample, and then ``solve_all``.
    """

    def __init__(self, samples: _Samples, n_outputs: int) -> None:
        self._samples = samples
        n_groups, n_rows = samples.own_codes.shape
        self._sums = np.zeros((n_rows, n_outputs))  # of the weighted targets
        self._squares = np.zeros((n_rows, n_outputs))
        self._products = np.zeros((n_rows, n_groups, n_outputs))  # of input and target

    def add(self, row: int, batch: slice, targets: Array) -> None:
        """Take the targets of a batch of samples, as samples × outputs."""
        for part, unlike, weights in self._inputs(row, self._samples.picks[:, batch]):
            weighted = weights[:, None] * targets[part]
            self._sums[row] += weighted.sum(axis=0)
            self._squares[row] += (weighted * targets[part]).sum(axis=0)
            self._products[row] += unlike @ weighted

    def merge(self, other: Self) -> None:
        self._sums += other._sums
        self._squares += other._squares
        self._products += other._products

    def solve_all(self, workers: Workers) -> _Fit:
        """Call this only once: to save memory, each row's fit takes the place of its sums."""
        fits = _Fit(self._products, self._sums, np.empty_like(self._sums), self._squares)
        for row, fit in enumerate(workers.map(self._solve, range(len(self._sums)), threads=True)):
            for of_all, of_row in zip(fits, fit, strict=True):
                of_all[row] = of_row
        return fits

    def _solve(self, row: int) -> _Fit:
        total_weight, centre, gram = self._centred_gram(row)
        level = self._sums[row] / total_weight
        products = self._products[row] - np.outer(centre, self._sums[row])
        spread = self._squares[row] - level * self._sums[row]

        gram[np.diag_indices_from(gram)] += _PENALTY
        factor = linalg.cho_factor(gram, overwrite_a=True, check_finite=False)
        slopes = linalg.cho_solve(factor, products, check_finite=False)
        explained = (slopes * (products + _PENALTY * slopes)).sum(axis=0)
        return _Fit(
            -slopes, level + (1 - centre) @ slopes, missed=spread - explained, spread=spread
        )

    def _centred_gram(self, row: int) -> tuple[float, Array, Array]:
        """Return the total weight, the mean inputs, and the upper half of their Gram matrix."""
        n_groups = len(self._samples.picks)
        total_weight = 1.0  # the row itself
        sums = np.zeros(n_groups)
        gram = np.zeros((n_groups, n_groups), order="F")
        for _, unlike, weights in self._inputs(row, self._samples.picks):
            total_weight += weights.sum()
            sums += unlike @ weights
            scaled = (unlike * np.sqrt(weights)).T
            gram = linalg.blas.dsyrk(1, scaled, beta=1, c=gram, trans=True, overwrite_c=True)
        gram = linalg.blas.dsyr(-1 / total_weight, sums, a=gram, overwrite_a=True)
        return total_weight, sums / total_weight, gram

    def _inputs(self, row: int, picks: Array) -> Iterator[tuple[slice, Array, Array]]:
        """Yield parts of these samples, with their inputs (groups × samples) and weights."""
        n_groups, n_samples = picks.shape
        differs = self._samples.background_codes != self._samples.own_codes[:, [row]]
        starts = differs.shape[1] * np.arange(n_groups)[:, None]
        for part in slices(n_samples, items_per_chunk(8 * n_groups, Share.BATCH)):
            stop_if_cancelled()
            unlike = differs.take(starts + picks[:, part]).astype(float)
            distances = unlike.sum(axis=0) / (_KERNEL_WIDTH**2 * n_groups)
            yield part, unlike, np.sqrt(np.exp(-distances))


def _sum_samples(
    explained: ExplainedRows, samples: _Samples, algorithm: str, workers: Workers
) -> tuple[Observation, _LocalRidges]:
    """Predict the samples in batches, and add them to the regressions."""
    table = explained.table
    n_samples = samples.picks.shape[1]
    n_predictions = n_samples * (1 if explained.groups_cover_all else len(explained.rows))

    def sum_batch(batch: slice, workers: Workers) -> tuple[Observation, _LocalRidges]:
        donors = explained.background[samples.picks[:, batch]]
        both = table.append(as_table(table.scramble(explained.columns, donors)))

        def add_rows(observation: Observation) -> _LocalRidges:
            ridges = _LocalRidges(samples, observation.outputs.shape[1])
            for row, outputs in _outputs_near_rows(explained, observation, workers):
                ridges.add(row, batch, outputs - observation.outputs[row])
            return ridges

        return explained.observe(both, add_rows, n_predictions=n_predictions, algorithm=algorithm)

    def batch_size(n_outputs: int) -> int:
        sample_bytes = max(table.row_bytes, 8 * len(explained.groups), 8 * n_outputs)
        return max(_LEAST_BATCH, items_per_chunk(sample_bytes, Share.BLOCK))

    # Only the first batch tells how many outputs there are. Until then, guess.
    classes = explained.model.classes
    guess = _GUESSED_OUTPUTS if classes is None else len(classes)
    first = slice(0, min(n_samples, _MOST_IN_FIRST_BATCH, batch_size(guess)))
    observation, ridges = sum_batch(first, workers)
    size = batch_size(observation.outputs.shape[1])
    for start in range(first.stop, n_samples, size):
        observation, of_batch = sum_batch(slice(start, start + size), workers.quiet)
        ridges.merge(of_batch)
    return observation, ridges


def _outputs_near_rows(
    explained: ExplainedRows, observation: Observation, workers: Workers
) -> Iterator[tuple[int, Array]]:
    """Yield each row with the outputs of its samples, which end the observed table."""
    samples = np.arange(explained.table.n_rows, len(observation.outputs))
    grouped = np.concatenate(explained.columns)
    if not explained.groups_cover_all:
        check_shuffled_outputs(observation.algorithm, grouped)

    def predict_near(rows: Array) -> Array:
        """Return rows × samples × outputs."""
        if explained.groups_cover_all:  # nothing of the row is left, so all rows get the same
            outputs = observation.outputs[samples]
            return np.broadcast_to(outputs, (len(rows), *outputs.shape))
        draws = for_every_row(samples, len(rows))
        (outputs,) = observation.tally(AllOutputs, [grouped], draws, workers.quiet, rows=rows)
        return outputs.swapaxes(0, 1)

    row_bytes = observation.outputs[samples].nbytes
    size = min(_MOST_ROWS_AT_ONCE, items_per_chunk(row_bytes, Share.BLOCK))
    for part in workers.track(list(slices(len(explained.rows), size))):
        rows = explained.rows[part]
        nearby = predict_near(rows)
        with threadpool_limits(1):
            yield from zip(rows, nearby, strict=True)
