"""How much the mean prediction varies with a group."""

from typing import Any

import numpy as np

from permimp._data import Dataset, Groups, resolve_groups
from permimp._engine.attempt import check_shuffled_outputs
from permimp._engine.outputs import (
    GridDraws,
    Observation,
    check_predictions,
    observe,
    under_one_bar,
)
from permimp._engine.reporting import deliver, make_result, notes_of
from permimp._methods.grids import Grid, find_surfaces, make_grid
from permimp._models.model import as_model
from permimp._models.responses import RESPONSE_METHODS, find_method
from permimp._results.importance import ImportanceResult
from permimp._results.records import Errors, Meaning
from permimp._scoring.tallies.outputs import Curve, Curves, MeanOverRows
from permimp._utils.arrays import Array
from permimp._utils.checks import check_choice, check_count
from permimp._utils.workers import Workers
from permimp.samplers._draws import EveryDonor

_FOR_CLASSIFIERS = ("predict_proba", "decision_function", "predict")
_FOR_OTHERS = ("predict", "decision_function")


def partial_dependence_importance(
    estimator: Any,
    X: Any,
    y: Any = None,
    *,
    response_method: str = "auto",
    grid_resolution: int | None = None,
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
    grid_resolution : int, optional
        Use only this many quantiles of each number, or of the commonest levels. The importance is
        then an estimate. By default every distinct value is used.
    algorithm : str, default="auto"
        As in ``permutation_importance``. ``"brute"`` only ever calls the model.

    Returns
    -------
    ImportanceResult
        With one column, in the units of the response. ``curves`` has the partial dependence of
        each group of one column, and ``surfaces`` that of each group of two. Draw them with
        ``plot(kind="curves")`` and ``plot(kind="surface")``.
    """
    check_choice("response_method", response_method, RESPONSE_METHODS)
    check_count("grid_resolution", grid_resolution, 2, also=[None])
    workers = Workers(n_jobs, verbose)
    data = Dataset.check(X, y, sample_weight, feature_names)
    table = data.table
    groups = resolve_groups(feature_groups, table, data.names)
    model = as_model(estimator, table)
    preferred = _FOR_CLASSIFIERS if model.is_classifier else _FOR_OTHERS
    method = find_method(model, response_method, preferred)

    weights = np.ones(table.n_rows) if data.weights is None else data.weights
    weights = weights / weights.sum()
    grids = [make_grid(table, columns, weights, grid_resolution) for columns in groups.values()]
    exact = grid_resolution is None
    n_donors = len(groups) * table.n_rows if exact else sum(len(grid.donors) for grid in grids)
    n_predictions = n_donors * table.n_rows

    def find_curves(observation: Observation) -> list[Curve]:
        if not (exact or observation.algorithm.hints.cheap_pairs):
            check_predictions(n_predictions, "Lower grid_resolution, or pass a sample of the rows.")
        find = _exact_curves if exact else _curves_on_grids
        curves = find(observation, groups, grids, weights, workers)
        top = np.argmax([curve.std.mean() for curve in curves])
        check_shuffled_outputs(observation.algorithm, list(groups.values())[top])
        return curves

    observation, found = observe(
        model, table, method, find_curves, n_predictions=n_predictions, algorithm=algorithm
    )
    surfaces, surface_notes = find_surfaces(
        observation,
        groups,
        weights,
        size=grid_resolution,
        algorithm=algorithm,
        workers=workers.quiet,
    )

    response = observation.response
    mean_output = weights @ observation.outputs
    curves = {}
    details = {}
    for name, grid, curve in zip(groups, grids, found, strict=True):
        if len(grid.values):
            means = response.pick(mean_output + curve.changes)
            curves[name] = grid.values, means[: len(grid.values)]
            details[name] = grid.details_with(means)

    notes = [] if exact else [f"The values are estimates, from grid_resolution={grid_resolution}."]
    notes += dict.fromkeys(notes_of(observation.algorithm) + surface_notes)
    result = make_result(
        groups,
        np.array([[curve.std[response.columns].mean()] for curve in found]),
        baseline=np.nan,
        scoring=method,
        algorithm=observation.algorithm.name,
        notes=notes,
        rows=data.positions,
        curves=curves,
        surfaces=surfaces,
        meaning=Meaning(
            quantity="standard deviation of the partial dependence of the {metric}",
            column="exact" if exact else "grid",
            metric_title=response.title,
            outputs=tuple(response.names),
            curve_details=details,
            pairs={name: tuple(data.names[j] for j in groups[name]) for name in surfaces},
        ),
        errors=Errors(
            missing_because="Partial dependence describes the model and tests nothing against y. "
            "Use permutation_importance for that."
        ),
    )
    return deliver([result])


def _exact_curves(
    observation: Observation, groups: Groups, grids: list[Grid], weights: Array, workers: Workers
) -> list[Curve]:
    """Let every row meet every distinct value. The grids only say which points to keep."""
    draws = EveryDonor(len(weights))
    points = [grid.donors for grid in grids]
    return observation.tally(
        Curves, [*groups.values()], draws, workers, weights=weights, points=points
    )


def _curves_on_grids(
    observation: Observation, groups: Groups, grids: list[Grid], weights: Array, workers: Workers
) -> list[Curve]:
    """Let every row meet the points of each grid. Grids of one size are one job."""
    columns = list(groups.values())
    by_size: dict[int, list[int]] = {}
    for group, grid in enumerate(grids):
        by_size.setdefault(len(grid.donors), []).append(group)

    curves = {}
    for members, inner in under_one_bar(by_size.values(), len(by_size), workers):
        draws = GridDraws(np.array([grids[group].donors for group in members]), len(weights))
        sets = [columns[group] for group in members]
        found = observation.tally(MeanOverRows, sets, draws, inner, weights=weights)
        for group, changes in zip(members, found, strict=True):
            curves[group] = Curve(grids[group].std_of(changes), changes)
    return [curves[group] for group in range(len(grids))]
