"""A linear model of the outputs near one row."""

from functools import partial
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from permimp._data import Table, as_table, combine_codes, factorize
from permimp._data.column_values import shown_values
from permimp._data.encoding import column_numbers
from permimp._engine.explaining import ExplainedRows
from permimp._engine.last_word import check_shuffled_outputs
from permimp._engine.output_setup import OutputSetup, check_predictions, for_every_row
from permimp._methods.local_ridge import LocalRidges, Samples
from permimp._results.attribution import Attribution
from permimp._scoring.tallies.outputs import AllOutputs
from permimp._utils.arrays import Array, slices
from permimp._utils.checks import check_count, check_size
from permimp._utils.memory import Share, items_per_chunk
from permimp._utils.seeds import as_random_state
from permimp._utils.workers import Workers

_QUARTILES = (25, 50, 75)
_MISSING_BIN = len(_QUARTILES) + 1
_LEAST_BATCH = 256  # samples; an algorithm is set up for each batch
_MOST_IN_FIRST_BATCH = 5000
_GUESSED_OUTPUTS = 16  # of a model without classes
_MOST_ROWS_AT_ONCE = 64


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
    samples = Samples(codes[:, explained.rows], codes[:, explained.background], picks)

    # The progress bar goes to the slower half, which is the first if each row needs predictions.
    shared = explained.groups_cover_all
    setup, ridges = _sum_samples(
        explained, samples, algorithm, workers.quiet if shared else workers
    )
    solvers = workers if shared else workers.quiet
    with threadpool_limits(1):  # BLAS rounds differently with more threads
        slopes, intercepts, missed, spread = ridges.solve_all(solvers)

    counted = setup.response.columns
    return explained.result(
        setup,
        slopes,
        setup.outputs[explained.rows] + intercepts,
        quantity="local coefficient",
        notes=[],
        fidelity=_r2(missed[:, counted].sum(axis=1), spread[:, counted].sum(axis=1)),
        fidelity_by_output=setup.response.pick(_r2(missed, spread)),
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


def _sum_samples(
    explained: ExplainedRows, samples: Samples, algorithm: str, workers: Workers
) -> tuple[OutputSetup, LocalRidges]:
    """Predict the samples in batches, and add them to the regressions. Also return a set-up."""
    table = explained.table
    n_samples = samples.picks.shape[1]
    n_predictions = n_samples * (1 if explained.groups_cover_all else len(explained.rows))

    def set_up(batch: slice) -> OutputSetup:
        donors = explained.background[samples.picks[:, batch]]
        both = table.append(as_table(table.scramble(explained.columns, donors)))
        return explained.set_up(both, n_predictions=n_predictions, algorithm=algorithm)

    def batch_size(n_outputs: int) -> int:
        sample_bytes = max(table.row_bytes, 8 * len(explained.groups), 8 * n_outputs)
        return max(_LEAST_BATCH, items_per_chunk(sample_bytes, Share.BLOCK))

    # Only the first batch tells how many outputs there are. Until then, guess.
    classes = explained.model.classes
    guess = _GUESSED_OUTPUTS if classes is None else len(classes)
    first = slice(0, min(n_samples, _MOST_IN_FIRST_BATCH, batch_size(guess)))
    setup = set_up(first)
    n_outputs = setup.outputs.shape[1]
    ridges = LocalRidges(samples, n_outputs)
    _add_batch(explained, setup, ridges, first, workers)
    size = batch_size(n_outputs)
    for start in range(first.stop, n_samples, size):
        batch = slice(start, start + size)
        setup = set_up(batch)
        _add_batch(explained, setup, ridges, batch, workers.quiet)
    return setup, ridges


def _add_batch(
    explained: ExplainedRows,
    setup: OutputSetup,
    ridges: LocalRidges,
    batch: slice,
    workers: Workers,
) -> None:
    """The samples of the batch are the last rows of the set-up's table."""
    samples = np.arange(explained.table.n_rows, len(setup.outputs))
    grouped = np.concatenate(explained.columns)
    if not explained.groups_cover_all:
        setup.run(lambda: check_shuffled_outputs(setup.algorithm, grouped))

    def predict_near(rows: Array) -> Array:
        """Return rows × samples × outputs."""
        if explained.groups_cover_all:  # nothing of the row is left, so all rows get the same
            outputs = setup.outputs[samples]
            return np.broadcast_to(outputs, (len(rows), *outputs.shape))
        draws = for_every_row(samples, len(rows))
        return setup.tally(AllOutputs, [grouped], draws, workers.quiet, rows=rows)[0].swapaxes(0, 1)

    size = min(_MOST_ROWS_AT_ONCE, items_per_chunk(setup.outputs[samples].nbytes, Share.BLOCK))
    for part in workers.track(list(slices(len(explained.rows), size))):
        rows = explained.rows[part]
        nearby = setup.run(partial(predict_near, rows))
        with threadpool_limits(1):
            for row, outputs in zip(rows, nearby, strict=True):
                ridges.add(row, batch, outputs - setup.outputs[row])
