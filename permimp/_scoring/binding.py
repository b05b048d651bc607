"""From scorers, rows and unshuffled outputs to metrics.

A metric is vectorised if the table has a formula for it that agrees with the real scorer. If not,
it is *replayed*: the real scorer gets the outputs of one shuffle at a time.
"""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from permimp._data import Dataset, as_array
from permimp._models.model import Function, Model
from permimp._scoring.metrics.metric import Metric, Scores, Target
from permimp._scoring.scorers import Scorer, apply, as_score, replay
from permimp._utils.arrays import Array, Outputs
from permimp._utils.errors import Declined
from permimp._utils.rounding import SCORE_SLACK, SCORES


def may_be_row_mean(scorer: Scorer) -> bool:
    """Tell, before there is a model to call, whether a metric is a mean of per-row losses."""
    return scorer.upright_facts is not None and scorer.upright_facts.row_loss is not None


class Scoring:
    """The scorers of one measurement, and the calls of the model that they need.

    ``methods`` are the model's own. ``opaque`` holds a function of X and row positions for each
    scorer that must see the model and the data.
    """

    def __init__(
        self, scorers: Sequence[Scorer], model: Model, data: Dataset, is_batch: bool = False
    ) -> None:
        self.scorers = scorers
        self.model = model
        self.data = data
        self._is_batch = is_batch  # of a stream; the real scorer may refuse so few rows
        responses = [scorer.response(model) for scorer in scorers if scorer.recipe]
        if responses and data.y is None:
            name = next(scorer.name for scorer in scorers if scorer.recipe)
            raise ValueError(
                f"The metric {name!r} requires y to be passed, but the target y is None."
            )
        self.methods = list(dict.fromkeys(filter(None, map(model.method_for, responses))))
        self.opaque = {
            _key(scorer): partial(self._call, scorer) for scorer in scorers if not scorer.recipe
        }
        self._dict_keys: dict[str, list[str]] = {}  # for each scorer that returns a dict

    @property
    def ranks(self) -> bool:
        """Tell whether a metric may depend on the order of the outputs."""
        return any(s.facts is None or s.facts.needs == "ranks" for s in self.scorers)

    def _data_of(self, rows: Array | None) -> Dataset:
        if rows is None or len(rows) == self.data.table.n_rows:
            return self.data
        return self.data.take(rows, table=self.data.table)

    def _call(self, scorer: Scorer, X: Any, rows: Array) -> Array:
        value = apply(scorer, self.model.given, X, self._data_of(rows))
        if not isinstance(value, Mapping):
            return np.array([as_score(value, scorer)])
        names = self._dict_keys.setdefault(scorer.name, list(value))
        return np.array([as_score(value[name], scorer) for name in names])

    def bind(self, outputs: Outputs, rows: Array | None = None) -> list[Metric]:
        """Return the metrics on some or all rows, given the outputs there."""
        data = self._data_of(rows)
        metrics = []
        for scorer in self.scorers:
            if scorer.recipe is not None:
                metrics.append(self._bind(scorer, data, outputs))
            else:
                metrics += self._bind_opaque(scorer, outputs)
        return metrics

    def bind_unshuffled(self) -> list[Metric]:
        """Call the model once for each output, and return the metrics."""
        table = self.data.table
        rows = np.arange(table.n_rows)
        outputs = {method: self.model.call(method, table.rows()) for method in self.methods}
        outputs |= {key: call(table.rows(), rows) for key, call in self.opaque.items()}
        return self.bind(outputs)

    def replayed_score(self, scorer: Scorer, outputs: Outputs) -> float:
        """Return what the real scorer makes of the outputs on all rows, or NaN if it refuses."""
        response = scorer.response(self.model)
        own = outputs[self.model.method_for(response) or ""]
        responses = self.model.respond(self._wanted(scorer, own), own)
        score = replay(scorer, self.model, response, self.data, responses.shape)
        try:
            return float(score(responses[None])[0])
        except ValueError:
            return np.nan

    def _wanted(self, scorer: Scorer, outputs: Array) -> str:
        """Name the response into which to turn the outputs."""
        response = scorer.response(self.model)
        from_function = isinstance(self.model, Function) and response == "predict"
        if from_function and _wants_labels(scorer, outputs, self.data):
            return "labels"
        return response

    def _bind_opaque(self, scorer: Scorer, outputs: Outputs) -> list[Metric]:
        key = _key(scorer)
        return [
            Metric(
                name=name,
                method=key,
                prepare=np.asarray,
                scores=itemgetter((..., k)),
                outputs=outputs[key],
                opaque=True,
                from_dict=scorer.name in self._dict_keys,
            )
            for k, name in enumerate(self._dict_keys.get(scorer.name, [scorer.name]))
        ]

    def _bind(self, scorer: Scorer, data: Dataset, all_outputs: Outputs) -> Metric:
        model = self.model
        response = scorer.response(model)
        method = model.method_for(response)
        assert method is not None
        outputs = all_outputs[method]
        wanted = self._wanted(scorer, outputs)
        if wanted != "predict" or model.is_classifier:
            model.find_classes(wanted, outputs)
        responses = model.respond(wanted, outputs)
        row_shape = outputs.shape[1:]
        width = responses[:1].size
        converts = responses is not outputs

        def prepare(block: Array) -> Array:
            leading_shape = block.shape[: block.ndim - len(row_shape)]
            if converts:
                block = model.respond(wanted, block.reshape(-1, *row_shape))
            return block.reshape(*leading_shape, width)

        make_metric = partial(
            Metric,
            name=scorer.name,
            method=method,
            prepare=prepare,
            best=scorer.best,
            title=scorer.title,
            is_loss=scorer.is_loss,
        )
        replayed = replay(scorer, model, response, data, responses.shape)
        slow = None
        # The scorer's own errors come from here.
        with suppress(ValueError) if self._is_batch else nullcontext():
            slow = make_metric(scores=replayed, outputs=outputs)

        with suppress(Declined, TypeError):  # the latter for an option that the formula lacks
            fast = make_metric(scores=_vectorise(scorer, data, model, responses), outputs=outputs)
            agrees = slow is None or _has_baseline(fast, slow.baseline)
            if agrees and _agrees_on_mistakes(fast, replayed):
                return fast
        return slow or make_metric(scores=replayed, outputs=outputs)


def _key(scorer: Scorer) -> str:
    return f"scorer {scorer.name}"


def _vectorise(scorer: Scorer, data: Dataset, model: Model, responses: Array) -> Scores:
    facts = scorer.upright_facts
    build = None if facts is None else facts.row_loss or facts.influence
    if build is None or scorer.recipe is None:
        raise Declined("the table has no formula for it")
    if data.params.keys() - {"groups"}:
        raise Declined("the formula takes no metadata")
    target = Target.of(data, model, scorer.response(model), responses)
    return build(target, **scorer.recipe.options)


def _has_baseline(metric: Metric, expected: float) -> bool:
    tolerance = SCORES.of(metric.outputs.dtype == np.float32)
    return np.allclose(metric.baseline, expected, rtol=tolerance, atol=SCORE_SLACK, equal_nan=True)


def _agrees_on_mistakes(fast: Metric, replayed: Scores) -> bool:
    """All formulas agree on a perfect fit. For one, compare them with half of the rows mixed up."""
    if fast.best is None or not _has_baseline(fast, fast.best):
        return True
    rows = np.arange(len(fast.outputs))
    rows[::2] = np.random.RandomState(0).permutation(rows[::2])
    mixed = replace(fast, outputs=fast.outputs[rows])
    try:
        return _has_baseline(mixed, replace(mixed, scores=replayed).baseline)
    except ValueError:  # the real scorer refuses these rows
        return True


def _wants_labels(scorer: Scorer, outputs: Array, data: Dataset) -> bool:
    """Tell whether a function gave probabilities to a metric that counts predicted classes."""
    counts_labels = scorer.facts is not None and scorer.facts.needs == "labels"
    if not counts_labels or outputs.dtype.kind != "f" or as_array(data.y).size != len(outputs):
        return False
    has_fractions = bool(((outputs > 0) & (outputs < 1)).any())
    return has_fractions and outputs.min() >= 0 and outputs.max() <= 1
