"""How much the mean prediction varies with a group."""

from typing import Any

import numpy as np

from permimp._algorithms import OutputRequest
from permimp._data import Dataset, Table, resolve_groups
from permimp._engine.job import Job
from permimp._engine.last_word import check_shuffled_outputs
from permimp._engine.loop import run_job
from permimp._engine.reporting import deliver, make_result, notes_of
from permimp._engine.setup import Setup
from permimp._models.model import as_model
from permimp._models.responses import RESPONSE_METHODS, Response, find_method
from permimp._results.importance import ImportanceResult
from permimp._results.records import Errors, Meaning
from permimp._scoring.tallies.base import TallySpec
from permimp._scoring.tallies.outputs import Curve, Curves, WatchedCurves
from permimp._utils.arrays import Array
from permimp._utils.checks import check_choice
from permimp._utils.workers import Workers
from permimp.samplers._draws import EveryDonor

_MOST_POINTS = 200  # of a curve
_FOR_CLASSIFIERS = ("predict_proba", "decision_function", "predict")


def partial_dependence_importance(
    estimator: Any,
    X: Any,
    y: Any = None,
    *,
    response_method: str = "auto",
    sample_weight: Any = None,
    feature_groups: Any = None,
    feature_names: Any = None,
    algorithm: str = "auto",
    n_jobs: int | None = None,
    verbose: int = 0,
) -> ImportanceResult:
    """Measure the standard deviation of each group's partial dependence, over the rows' values.

    With several classes or targets, it is averaged over them. ``y`` is not used. The other
    arguments are those of ``permutation_importance``.

    Parameters
    ----------
    response_method : {"auto", "predict_proba", "decision_function", "predict"}
        ``"auto"`` takes the first of these that a classifier has, and else ``predict``.

    Returns
    -------
    ImportanceResult
        With one column, in the units of the response. ``curves`` has the partial dependence of
        each group of one column, and ``plot(kind="curves")`` draws it.
    """
    check_choice("response_method", response_method, RESPONSE_METHODS)
    workers, data = Workers(n_jobs, verbose), Dataset.check(X, y, sample_weight, feature_names)
    table, groups = data.table, resolve_groups(feature_groups, data.table, data.names)
    model = as_model(estimator, table)
    preferred = _FOR_CLASSIFIERS if model.is_classifier else ("predict", "decision_function")
    method = find_method(model, response_method, preferred)
    n_predictions = len(groups) * table.n_rows**2
    request = OutputRequest(model, table, [method], n_predictions=n_predictions)
    setup = Setup(request, algorithm)
    response = Response.of(model, method, setup.algorithm.unshuffled[method])
    columns = list(groups.values())
    points, grids = zip(*(_grid(table, group) for group in columns), strict=True)
    weights = np.ones(table.n_rows) if data.weights is None else data.weights / data.weights.mean()

    def find_curves() -> list[Curve]:
        watched = WatchedCurves(method, setup.algorithm.unshuffled[method], weights, list(points))
        job = Job(
            algorithm=setup.algorithm,
            tallies=[TallySpec(Curves, watched)],
            groups=columns,
            draws=EveryDonor(table.n_rows),
            cure="Pass a sample of the rows.",
        )
        return run_job(job, workers)[0]

    def check(curves: list[Curve]) -> None:
        top = np.argmax([curve.std.mean() for curve in curves])
        check_shuffled_outputs(setup.algorithm, columns[top])

    curves = setup.run(find_curves, check)
    outputs = setup.algorithm.unshuffled[method]
    level = np.average(outputs.reshape(table.n_rows, -1), axis=0, weights=data.weights)
    result = make_result(
        groups,
        np.array([[curve.std.mean()] for curve in curves]),
        baseline=np.nan,
        scoring=method,
        algorithm=setup.algorithm.name,
        notes=notes_of(setup.algorithm),
        rows=data.positions,
        curves={
            name: (grid, response.pick(level + curve.changes))
            for name, grid, curve in zip(groups, grids, curves, strict=True)
            if len(grid)
        },
        meaning=Meaning(
            quantity="standard deviation of the partial dependence of the {metric}",
            column="exact",
            metric_title=response.title,
            outputs=tuple(response.names),
        ),
        errors=Errors(
            missing_because="Partial dependence describes the model and tests nothing against y. "
            "Use permutation_importance for that."
        ),
    )
    return deliver([result], several=False)


def _grid(table: Table, columns: Array) -> tuple[Array, Array]:
    """Return rows with a column's distinct values, thinned and in order, and those values."""
    values = table.labelled_column(columns[0]) if len(columns) == 1 else None
    if values is None:
        return columns[:0], columns[:0]
    present = np.flatnonzero(~table.is_missing(columns[0]))
    try:
        rows = present[np.unique(values[present], return_index=True)[1]]
    except TypeError:  # labels of several types have no order
        rows = present[np.unique([*map(str, values[present])], return_index=True)[1]]
    rows = rows[np.linspace(0, len(rows) - 1, min(len(rows), _MOST_POINTS)).round().astype(int)]
    return rows, values[rows]
