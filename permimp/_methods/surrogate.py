"""A linear model of the outputs near one row."""

from functools import partial
from typing import Any

import numpy as np
from scipy import linalg
from threadpoolctl import threadpool_limits

from permimp._data import Table, as_table, combine_codes, factorize
from permimp._data.encoding import column_numbers
from permimp._engine.explaining import ExplainedRows, Explanation, check_predictions
from permimp._results.attribution import Attribution
from permimp._scoring.tallies.outputs import AllChanges
from permimp._utils.arrays import Array, slices
from permimp._utils.checks import check_count, check_size
from permimp._utils.memory import Share, items_per_chunk
from permimp._utils.seeds import as_random_state
from permimp._utils.workers import Workers

_KERNEL_WIDTH = 0.75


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

    Returns
    -------
    Attribution
        With ``fidelity``, the weighted R² of each row's model. Where it is low, the values say
        little about the model.
    """
    check_count("n_samples", n_samples, 2)
    workers, rng = Workers(n_jobs, verbose), as_random_state(random_state)
    explained = ExplainedRows.check(
        estimator, X, background, response_method, feature_groups, feature_names, rng
    )
    table, groups, rows = explained.table, [*explained.groups.values()], np.arange(explained.n_rows)
    check_predictions(len(rows) * int(n_samples), "Explain fewer rows, or lower n_samples.")
    check_size("n_samples", 8 * n_samples, len(groups))
    donors = rng.choice(explained.background, (len(groups), n_samples - 1))
    codes = np.array([_likeness(table, columns, explained.background) for columns in groups])
    drawn = np.take_along_axis(codes, donors, axis=1).T.copy()

    # All rows share the samples. Their outputs too, unless some columns stay the row's own.
    both = table.append(as_table(table.scramble(groups, donors)))
    samples, grouped = np.arange(table.n_rows, both.n_rows), np.concatenate(groups)
    shared = len(grouped) == table.n_columns
    explanation = Explanation(explained, both, n_samples * (1 if shared else len(rows)), algorithm)

    def fit_all() -> list[Array]:
        outputs = explanation.outputs
        fits: list[tuple[Array, Array, float]] = []
        n_rows = min(64, items_per_chunk(outputs[samples].nbytes, Share.BLOCK))
        for part in workers.track(list(slices(len(rows), n_rows))):
            nearby = np.broadcast_to(outputs[samples], (len(rows[part]), *outputs[samples].shape))
            if not shared:
                changes = explanation.changes(
                    AllChanges, [grouped], rows[part], samples, workers.quiet
                )
                nearby = changes[0].swapaxes(0, 1) + outputs[part, None]
            tasks = [*zip(codes.T[part], outputs[part], nearby, strict=True)]
            fit = partial(_fit, drawn, explanation.response.columns)
            with threadpool_limits(1):  # BLAS rounds differently with more threads
                fits += workers.quiet.map(fit, tasks, threads=True)
        return [np.array(field) for field in zip(*fits, strict=True)]

    values, intercepts, fidelity = explanation.run(
        fit_all, lambda found: explanation.check_top_group(found[0])
    )
    return explanation.result(values, intercepts, "local coefficient", [], fidelity=fidelity)


def _likeness(table: Table, columns: Array, background: Array) -> Array:
    """Number the rows, so that those with one number count as alike in these columns."""

    def codes(j: int) -> Array:
        numbers = column_numbers(table, j)
        if numbers is None or numbers.ndim > 1:
            return table.codes(np.array([j]))
        known = numbers[background][np.isfinite(numbers[background])]
        if len(np.unique(known)) <= 2:  # the quartiles of a flag need not part its two values
            return factorize(np.nan_to_num(numbers + 0.0, nan=np.inf))
        quartiles = np.percentile(known, [25, 50, 75]).searchsorted(numbers)
        return np.where(np.isnan(numbers), 4, quartiles)

    return combine_codes((factorize(codes(j)) for j in columns), table.n_rows).astype(np.int32)


def _fit(
    drawn: Array, counted: slice, task: tuple[Array, Array, Array]
) -> tuple[Array, Array, float]:
    """Fit weighted ridge regression with α = 1. Return its slopes, its intercept and its R²."""
    own, output, nearby = task
    alike = np.vstack([np.ones(len(own), dtype=bool), drawn == own])
    unlike = len(own) - np.count_nonzero(alike, axis=1)
    weights = np.sqrt(np.exp(-unlike / (_KERNEL_WIDTH**2 * len(own))))
    # Both are counted from the row, so that what never varies is exactly 0.
    inputs, targets = alike - 1.0, np.vstack([output, nearby]) - output
    centre, level = (weights @ values / weights.sum() for values in (inputs, targets))
    inputs, targets = (np.sqrt(weights)[:, None] * v for v in (inputs - centre, targets - level))
    slopes = linalg.solve(
        inputs.T @ inputs + np.eye(len(own)), inputs.T @ targets, check_finite=False
    )
    missed, total = (np.square(v[:, counted]).sum() for v in (inputs @ slopes - targets, targets))
    return slopes, output + level - (centre + 1) @ slopes, 1 - missed / (total or 1)
