"""How much the mean prediction varies with a group."""

from typing import Any

import numpy as np

from permimp._algorithms import OutputRequest, choose
from permimp._data import Dataset, Table, resolve_groups
from permimp._engine.job import Job
from permimp._engine.reporting import deliver, make_result, notes_of
from permimp._models.model import as_model
from permimp._models.responses import RESPONSE_METHODS, Response, find_method
from permimp._results.importance import ImportanceResult
from permimp._scoring.tallies.outputs import MOST_POINTS, Curves, RawOutputs
from permimp._utils.arrays import Array
from permimp._utils.checks import check_choice
from permimp._utils.workers import Workers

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
    algorithm = choose(OutputRequest(model, table, [method], n_predictions=n_predictions))
    outputs = algorithm.unshuffled[method]
    response = Response.of(model, method, outputs)
    metric = RawOutputs.of(method, outputs, data.weights)
    metric.points, grids = map(list, zip(*(_grid(table, c) for c in groups.values()), strict=True))
    job = Job(algorithm, [metric], list(groups.values()), None, tally=Curves)
    found = job.run(workers, "Pass a sample of the rows.")[0].drops
    level = np.average(outputs.reshape(table.n_rows, -1), axis=0, weights=data.weights)
    result = make_result(
        groups,
        found[:, :1].mean(axis=2),
        baseline=np.nan,
        scoring=method,
        algorithm=algorithm.name,
        notes=notes_of(algorithm),
        rows=data.positions,
        curves={
            name: (grid, response.pick(level + changes[1 : 1 + len(grid)]))
            for name, grid, changes in zip(groups, grids, found, strict=True)
            if len(grid)
        },
        _outputs=tuple(response.names),
        _metric_title=response.title,
        _quantity="standard deviation of the partial dependence of the {}",
        _column="exact",
        _no_inference="Partial dependence describes the model and tests nothing against y. "
        "Use permutation_importance for that.",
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
    rows = rows[np.linspace(0, len(rows) - 1, min(len(rows), MOST_POINTS)).round().astype(int)]
    return rows, values[rows]
