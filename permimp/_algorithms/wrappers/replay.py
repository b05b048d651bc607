"""A wrapper's own code, run on outputs that its members' algorithms have computed.

Those outputs may differ from the members' own in the last bits. So this also finds the rows in
which such a difference could matter, and which only the real model can tell.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from permimp._algorithms.base import OutputRequest
from permimp._algorithms.checked import MODEL_LOCK
from permimp._algorithms.heads import lead
from permimp._models.composites import Answer, Wrapper
from permimp._models.model import Model
from permimp._utils.arrays import Array, Outputs
from permimp._utils.rounding import precision_of, scale_of

# How far a member's outputs may be from its own, relative to their size.
_FLOAT32_TOLERANCE = 1e-5
_FLOAT64_TOLERANCE = 1e-9


class Replay:
    """``members`` has each member's outputs on all rows, from which the wrapper's are computed."""

    def __init__(self, request: OutputRequest, wrapper: Wrapper, members: list[Outputs]) -> None:
        self._wrapper = wrapper
        self._methods = list(request.methods)
        self._member_scales = [_scales(outputs) for outputs in members]
        self.rough = any(
            precision_of(outputs[method]) > _FLOAT64_TOLERANCE
            for outputs, scales in zip(members, self._member_scales, strict=True)
            for method in scales
        )
        self._tolerance = _FLOAT32_TOLERANCE if self.rough else _FLOAT64_TOLERANCE

        X = request.table.native if wrapper.reads_columns else None
        self._score_method: str | None = None  # gives the scores from which the labels come
        wants_labels = "predict" in request.methods and request.model.is_classifier
        if wants_labels and any(outputs.keys() != {"predict"} for outputs in members):
            self._score_method = self._find_score_method(members, X)
        self._all_methods = list(dict.fromkeys(filter(None, [*self._methods, self._score_method])))

        outputs = self._call(members, X, self._all_methods)
        self._scales = _scales(outputs)
        self.unshuffled = {method: outputs[method] for method in self._methods}
        self.unsure = self._find_unsure(members, X, outputs)

    def run(self, members: list[Outputs], X: Any) -> tuple[Outputs, list[tuple[str, Array]]]:
        """Return the wrapper's outputs, and for some methods a mask of the rows that are unsure.

        X is None, unless the wrapper reads the columns itself.
        """
        outputs = self._call(members, X, self._all_methods)
        wanted = {method: outputs[method] for method in self._methods}
        return wanted, self._find_unsure(members, X, outputs)

    def _call(self, members: list[Outputs], X: Any, methods: Sequence[str]) -> Outputs:
        answers: list[Answer] = [partial(_look_up, outputs) for outputs in members]
        with MODEL_LOCK:
            replica = Model(self._wrapper.with_answers(answers, needs_columns=X is not None))
            if X is None:
                any_outputs = next(iter(members[0].values()))
                X = np.zeros((len(any_outputs), 1))
            return {method: replica.call(method, X) for method in methods}

    def _find_score_method(self, members: list[Outputs], X: Any) -> str | None:
        for method in ("decision_function", "predict_proba"):
            try:
                self._call(members, X, [method])
            except (AttributeError, KeyError):  # it has none, or its labels do not come from it
                continue
            return method
        return None

    def _find_unsure(
        self, members: list[Outputs], X: Any, outputs: Outputs
    ) -> list[tuple[str, Array]]:
        masks = self._near_a_jump(members, X, outputs) if self._wrapper.may_jump else {}
        if self._score_method is not None:
            near = self._near_a_boundary(self._score_method, outputs[self._score_method])
            masks["predict"] = near | masks.get("predict", False)
        return list(masks.items())

    def _near_a_boundary(self, method: str, scores: Array) -> Array:
        """Mark the rows whose label is within rounding of being another."""
        scores = scores.reshape(len(scores), -1)
        boundary = self._wrapper.boundary(method)
        if boundary is None:
            margins = lead(scores)
        elif scores.shape[1] == 1:  # either class may be the positive one
            margins = np.abs(np.abs(scores[:, 0]) - abs(boundary))
        else:
            margins = np.minimum.reduce([np.abs(column - boundary) for column in scores.T])
        return margins < self._tolerance * max(1, self._scales.get(method, 0))

    def _near_a_jump(self, members: list[Outputs], X: Any, outputs: Outputs) -> dict[str, Array]:
        """Nudge the members' outputs down and up. Smooth code then lands midway between the two.

        A rounding of 2.5 does not: it gives 2 for the lower value and 3 for the higher.
        """
        try:
            with np.errstate(all="ignore"):
                lower = self._call(self._nudged(members, -1), X, self._methods)
                higher = self._call(self._nudged(members, 1), X, self._methods)
        except ValueError:  # such as for a probability that was nudged below 0
            return {method: np.ones(len(outputs[method]), bool) for method in self._methods}
        masks = {}
        for method in self._methods:
            values = outputs[method]
            if method in self._scales:
                bend = np.abs(lower[method] + higher[method] - 2 * values)
                smooth = bend <= self._tolerance * (self._scales[method] + np.abs(values))
            else:
                smooth = (lower[method] == values) & (higher[method] == values)
            masks[method] = ~smooth.reshape(len(values), -1).all(axis=1)
        return masks

    def _nudged(self, members: list[Outputs], sign: int) -> list[Outputs]:
        nudged = [dict(outputs) for outputs in members]
        for outputs, scales in zip(nudged, self._member_scales, strict=True):
            for method, scale in scales.items():
                values = outputs[method]
                outputs[method] = values + sign * self._tolerance * (scale + np.abs(values))
        return nudged


def _look_up(outputs: Outputs, method: str, X: Any) -> Array:
    return outputs[method]


def _scales(outputs: Outputs) -> dict[str, float]:
    """Return the size of the outputs, for each method that gives floats."""
    return {method: scale_of(out) for method, out in outputs.items() if out.dtype.kind == "f"}
