"""The final checks, in which the object that the caller passed has the last word.

An algorithm checks itself against the model that it found inside the wrappers. That cannot show
a mistake in how the model was found, or in which metric was recognised. So these checks shuffle
and score as scikit-learn does, and raise ``Declined`` on a difference beyond rounding.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from permimp._algorithms import Algorithm
from permimp._algorithms.block import assemble
from permimp._algorithms.checked import compare_outputs
from permimp._data import Move
from permimp._engine.inputs import CheckedInputs
from permimp._models.model import Function
from permimp._scoring.binding import TIE_SLACK, Scoring
from permimp._scoring.metrics.metric import Metric
from permimp._scoring.own_score import call_score
from permimp._scoring.replay import apply, as_score
from permimp._scoring.scorers import Scorer
from permimp._utils.arrays import Array, Outputs
from permimp._utils.errors import Declined
from permimp._utils.memory import Share, items_per_chunk

_FLOAT32_TOLERANCE = 1e-4  # relative to the score
_FLOAT64_TOLERANCE = 1e-6
_LEAST_SLACK = 1e-7


def check_unshuffled_outputs(algorithm: Algorithm, own: Outputs) -> None:
    """Compare the outputs on all rows with the model's ``own``."""
    for method, theirs in own.items():
        compare_outputs(method, algorithm.unshuffled[method], theirs, algorithm.hints.rough)


def check_shuffled_outputs(algorithm: Algorithm, columns: Array) -> None:
    """Shuffle some columns once, and compare the outputs with the model's own."""
    if algorithm.calls_the_model:
        return
    request = algorithm.request
    rows = np.arange(request.table.n_rows)
    donors = np.random.RandomState(0).permutation(rows)
    blocks = algorithm.blocks([columns], rows, donors[None, None])
    ours = assemble(blocks, (1, 1, len(rows)), algorithm.unshuffled)
    for method, theirs in request.predict([Move(columns, rows, donors)]).items():
        compare_outputs(method, ours[method][0, 0], theirs, algorithm.hints.rough)


def check_drops(
    algorithm: Algorithm,
    inputs: CheckedInputs,
    move: Move,
    metrics: Sequence[Metric],
    drops: Sequence[float],
) -> None:
    """Really make one shuffle, and compare each metric's drop with the one that we found.

    ``inputs`` has the rows of the move, and the scorers of the metrics.
    """
    scores = _score_plainly(algorithm, inputs, move)
    slack = TIE_SLACK if algorithm.request.ranked else _LEAST_SLACK
    for metric, drop, score in zip(metrics, drops, scores, strict=True):
        single = algorithm.hints.rough or metric.outputs.dtype == np.float32
        tolerance = _FLOAT32_TOLERANCE if single else _FLOAT64_TOLERANCE
        allowed = slack + tolerance * max(abs(metric.baseline), abs(score))
        if abs(metric.baseline - score - drop) > allowed:  # False if there is no score
            raise Declined(f"its drop in {metric.name} differs from that of a real shuffle")


def real_scorers(inputs: CheckedInputs) -> list[Scorer]:
    """Return the scorers as functions that get the caller's object and a whole table."""
    if isinstance(inputs.model, Function):  # no scorer can call a plain function
        return inputs.scorers
    first = inputs.scorers[0]
    # The ``score`` of a wrapper seldom takes weights, and that of a ranker takes no queries.
    if inputs.own_score and inputs.data.weights is None and not first.takes_groups:
        return [Scorer(first.name, call_score)]
    return [replace(scorer, recipe=None) for scorer in inputs.scorers]


def _score_plainly(algorithm: Algorithm, inputs: CheckedInputs, move: Move) -> list[float]:
    """Return each scorer's score after the move, or NaN where it refuses the shuffled outputs."""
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
