"""From scorers, rows and unshuffled outputs to metrics: vectorised if possible, else replayed."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from permimp._data import Dataset, as_array
from permimp._models.model import Function, Model
from permimp._scoring.metrics.metric import Metric, Scores, Target
from permimp._scoring.replay import apply, as_score, replay
from permimp._scoring.scorers import Scorer
from permimp._utils.arrays import Array, Outputs
from permimp._utils.errors import Declined

TIE_SLACK = 5e-4  # by which a rank metric moves where the model's own rounding splits ties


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
        self._entries: dict[str, list[str]] = {}  # of the scorers that return a dict

    @property
    def returns_dict(self) -> bool:
        return bool(self._entries)

    @property
    def ranks(self) -> bool:
        """Tell whether a metric may depend on the order of the outputs."""
        return any(s.facts is None or s.facts.needs == "ranks" for s in self.scorers)

    def _on(self, rows: Array | None) -> Dataset:
        whole = rows is None or len(rows) == self.data.table.n_rows
        return self.data if rows is None or whole else self.data.take(rows, table=self.data.table)

    def _call(self, scorer: Scorer, X: Any, rows: Array) -> Array:
        value = apply(scorer, self.model.given, X, self._on(rows))
        if not isinstance(value, Mapping):
            return np.array([as_score(value, scorer)])
        names = self._entries.setdefault(scorer.name, list(value))
        return np.array([as_score(value[name], scorer) for name in names])

    def bind(
        self,
        outputs: Outputs,
        rows: Array | None = None,
        own: Outputs | None = None,
    ) -> list[Metric]:
        """Return the metrics on some or all rows, given the outputs there.

        If those are not the model's ``own``, and the real scorer tells the two apart, it declines.
        """
        data, metrics = self._on(rows), []
        for scorer in self.scorers:
            if scorer.recipe is not None:
                metrics.append(self._bind(scorer, data, outputs, own))
                continue
            key = _key(scorer)
            for k, name in enumerate(self._entries.get(scorer.name, [scorer.name])):
                pick = itemgetter((..., k))
                metrics.append(Metric(name, key, np.asarray, pick, outputs[key], opaque=True))
        return metrics

    def bind_unshuffled(self) -> list[Metric]:
        """Call the model once for each output, and return the metrics."""
        table, rows = self.data.table, np.arange(self.data.table.n_rows)
        outputs = {method: self.model.call(method, table.rows()) for method in self.methods}
        return self.bind(
            outputs | {key: call(table.rows(), rows) for key, call in self.opaque.items()}
        )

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
        plain = isinstance(self.model, Function) and response == "predict"
        return "labels" if plain and _wants_labels(scorer, outputs, self.data) else response

    def _bind(
        self, scorer: Scorer, data: Dataset, all_outputs: Outputs, own: Outputs | None
    ) -> Metric:
        model, recipe = self.model, scorer.recipe
        response = scorer.response(model)
        method = model.method_for(response)
        assert method is not None
        assert recipe is not None
        outputs = all_outputs[method]
        wanted = self._wanted(scorer, outputs)
        if wanted != "predict" or model.is_classifier:
            model.find_classes(wanted, outputs)
        responses = model.respond(wanted, outputs)
        row_shape, width = outputs.shape[1:], responses[:1].size

        def prepare(block: Array) -> Array:
            lead = block.shape[: block.ndim - len(row_shape)]
            if responses is not outputs:
                block = model.respond(wanted, block.reshape(-1, *row_shape))
            return block.reshape(*lead, width)

        def metric(scores: Scores, outputs: Array = outputs) -> Metric:
            best, title, is_loss = scorer.best, scorer.title, scorer.is_loss
            return Metric(
                scorer.name, method, prepare, scores, outputs, best, False, title, is_loss
            )

        replayed = replay(scorer, model, response, data, responses.shape)
        expected = None
        # The scorer's own errors come from here.
        with suppress(ValueError) if self._is_batch else nullcontext():
            expected = metric(replayed, outputs=(own or all_outputs)[method]).baseline
        tolerance = 1e-4 if outputs.dtype == np.float32 else 1e-6

        def matches(found: Metric, baseline: float | None, slack: float = 1e-7) -> bool:
            return baseline is None or np.allclose(found.baseline, baseline, tolerance, slack, True)

        fast = None
        build = (facts.row_loss or facts.influence) if (facts := scorer.upright_facts) else None
        if build is not None and not data.params:
            with suppress(Declined, TypeError):  # the latter for an option that it lacks
                fast = metric(build(Target.of(data, model, response, responses), **recipe.options))
                if matches(fast, expected):
                    return fast
        slow = metric(replayed)
        if own is not None and not matches(slow, expected, TIE_SLACK if self.ranks else 1e-7):
            raise Declined(f"its baseline {scorer.name} differs from that of the model's outputs")
        return fast if fast is not None and matches(fast, slow.baseline) else slow


def _key(scorer: Scorer) -> str:
    return f"scorer {scorer.name}"


def _wants_labels(scorer: Scorer, outputs: Array, data: Dataset) -> bool:
    """Tell whether a function gave probabilities to a metric that counts predicted classes."""
    counts = scorer.facts is not None and scorer.facts.needs == "labels"
    if not counts or outputs.dtype.kind != "f" or as_array(data.y).size != len(outputs):
        return False
    fractions = bool(((outputs > 0) & (outputs < 1)).any())
    return fractions and outputs.min() >= 0 and outputs.max() <= 1
