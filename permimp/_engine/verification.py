"""The last word on scores: they must be those that the caller's own scorer and model give."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from permimp._algorithms import Algorithm
from permimp._data import Move, as_array, factorize
from permimp._data.probe import another_batch
from permimp._engine.inputs import CheckedInputs
from permimp._models.model import Function
from permimp._scoring.binding import Scoring
from permimp._scoring.metrics.metric import Metric
from permimp._scoring.resolve import call_score
from permimp._scoring.scorers import Scorer, apply, as_score
from permimp._utils.arrays import Array, Outputs
from permimp._utils.errors import Declined
from permimp._utils.memory import Share, items_per_chunk
from permimp._utils.rounding import RANK_SCORE_SLACK, SCORE_SLACK, SCORES

_SAMPLED_SHARE = 64  # one row in so many
_LEAST_SAMPLED = 64  # rows


class KeptShuffle(NamedTuple):
    """One shuffle, and the drop that we found for each metric."""

    inputs: CheckedInputs  # with the rows of the move
    metrics: list[Metric]
    move: Move
    drops: list[float]
    real_scores: list[float] | None = None  # if they are known already


def sample_for_scorers(inputs: CheckedInputs) -> Array | None:
    """Pick a few rows that a scorer will take as it takes them all, or None if in doubt.

    They must have weight, and every class, or else amounts that vary. Otherwise a scorer may warn.
    """
    data = inputs.data
    count = data.table.n_rows // _SAMPLED_SHARE
    if count < _LEAST_SAMPLED:
        return None
    rows = np.unique(another_batch(data.table, count))
    counted = rows if data.weights is None else rows[data.weights[rows] > 0]
    if len(counted) < _LEAST_SAMPLED:
        return None
    are_amounts = all(scorer.facts and scorer.facts.needs == "numbers" for scorer in inputs.scorers)
    for target in as_array(data.y).reshape(data.table.n_rows, -1).T:
        n_needed = len(counted) / 2 if are_amounts else factorize(target).max() + 1
        if factorize(target[counted]).max() + 1 < n_needed:
            return None
    return rows


def verify_baselines(
    algorithm: Algorithm, metrics: list[Metric], own: Outputs, rows: Array | None
) -> None:
    """Raise ``Declined`` unless the model's ``own`` outputs, in these rows, score as ours do."""
    known = [metric for metric in metrics if not metric.opaque]
    for metric in known:
        outputs = own[metric.method] if rows is None else own[metric.method][rows]
        if np.array_equal(outputs, metric.outputs):
            continue
        if _differ(algorithm, metric, metric.baseline, replace(metric, outputs=outputs).baseline):
            raise Declined(f"its baseline {metric.name} differs from that of the model's outputs")


def verify_shuffle(algorithm: Algorithm, shuffle: KeptShuffle) -> None:
    """Shuffle and score as scikit-learn does, and compare each metric's drop with ours."""
    inputs, metrics, move, drops, real_scores = shuffle
    found = [pair for pair in zip(metrics, drops, strict=True) if not pair[0].opaque]
    scores = real_scores or score_plainly(algorithm, inputs, move)
    for (metric, drop), score in zip(found, scores, strict=True):
        if _differ(algorithm, metric, metric.baseline - drop, score):
            raise Declined(f"its drop in {metric.name} differs from that of a real shuffle")


def _differ(algorithm: Algorithm, metric: Metric, ours: float, theirs: float) -> bool:
    """Tell whether two scores differ beyond rounding. A score of NaN differs from none."""
    slack = RANK_SCORE_SLACK if algorithm.request.ranked else SCORE_SLACK
    tolerance = SCORES.of(algorithm.hints.is_float32 or metric.outputs.dtype == np.float32)
    return abs(ours - theirs) > slack + tolerance * max(abs(metric.baseline), abs(theirs))


def real_scorers(inputs: CheckedInputs) -> list[Scorer]:
    """Return the scorers as functions that get the caller's object and a whole table."""
    if isinstance(inputs.model, Function):  # no scorer can call a plain function
        return inputs.scorers
    first = inputs.scorers[0]
    # The ``score`` of a wrapper seldom takes weights, and that of a ranker takes no queries.
    if inputs.scoring is None and inputs.data.weights is None and not first.takes_groups:
        return [Scorer(first.name, call_score)]
    return [replace(scorer, recipe=None) for scorer in inputs.scorers]


def score_plainly(algorithm: Algorithm, inputs: CheckedInputs, move: Move) -> list[float]:
    """Return each scorer's score after the move, or NaN where it refuses the shuffled outputs."""
    # The other scorers have seen every shuffle already.
    inputs = replace(inputs, scorers=[scorer for scorer in inputs.scorers if scorer.recipe])
    model = inputs.model
    table = algorithm.request.table
    has_room = len(move.rows) <= items_per_chunk(table.row_bytes, Share.BUFFER)
    whole = has_room or algorithm.mismatch == "mixing"
    if whole and len(inputs.scorers) == 1 and not isinstance(model, Function):
        (scorer,) = real_scorers(inputs)
        with suppress(Exception):  # as for a home-made model without the tags that a scorer reads
            return [as_score(apply(scorer, model.given, table.mix([move]), inputs.data), scorer)]

    # Else the model gives each output once, and the real scorers get it from a stand-in.
    scoring = Scoring(inputs.scorers, model, inputs.data)
    if whole:
        outputs = {method: model.call(method, table.mix([move])) for method in scoring.methods}
    else:
        outputs = algorithm.request.predict([move], scoring.methods)
    return [scoring.replayed_score(scorer, outputs) for scorer in inputs.scorers]
