"""A metric that is bound to the measured rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from permimp._data import Dataset, as_array
from permimp._models.model import Model
from permimp._utils.arrays import Array
from permimp._utils.errors import Declined


@dataclass(frozen=True)
class Target:
    """What a vectorised metric is built from."""

    y: Array  # rows × targets
    weights: Array  # with mean 1
    classes: Any
    response: str
    width: int  # of the response, for one row
    queries: Array | None = None  # the number of each row's label in ``groups``

    @classmethod
    def of(cls, data: Dataset, model: Model, response: str, responses: Array) -> "Target":
        if data.y is None:
            raise Declined("there is no y")
        y = as_array(data.y).reshape(len(responses), -1)
        if y.dtype == object and not isinstance(y.flat[0], str):
            y = np.array(y.tolist())  # numbers or booleans from a nullable column
        ones = np.broadcast_to(1.0, len(y))  # these take no memory
        return cls(
            y=y,
            weights=ones if data.weights is None else data.weights / data.weights.mean(),
            classes=model.classes,
            response=response,
            width=responses[:1].size,
            queries=None if data.labels is None else data.labels.codes,
        )

    def need(self, response: str, width: int | None = None) -> None:
        """Decline unless the model gives this response, by default with a value for each target."""
        if self.response != response or self.width != (width or self.y.shape[1]):
            raise Declined(f"it needs {response}")

    @property
    def weighted(self) -> bool:
        return bool((self.weights != 1).any())

    @property
    def labels(self) -> Array:
        if self.y.shape[1] != 1:
            raise Declined("it needs a single target")
        return self.y[:, 0]

    @property
    def numbers(self) -> Array:
        self.need("predict")
        return self.y.astype(float, copy=False)


@dataclass(frozen=True)
class RowLoss:
    """A score that is ``best - mean(weights * loss)``.

    ``loss(responses, rows)`` takes responses of shape (..., rows, width). The score is a ratio
    of two means, and ``mass`` is each row's share of the denominator, with mean 1.
    """

    loss: Callable[[Array, Any], Array]
    weights: Array
    best: float = 0.0
    mass: Array | None = None  # by default, the weights
    square: tuple[Array, float] | None = None  # (y, c), if the loss is c * (response - y) ** 2
    form: str = "smooth"  # "labels" if it counts wrong labels, or "kinked" if it has a corner
    standalone: bool = True  # a row's loss and weight do not depend on the other rows

    def __call__(self, responses: Array) -> Array:
        return self.best - (self.loss(responses, slice(None)) * self.weights).mean(axis=-1)


class Statistic(ABC):
    """A score that needs all the rows at once, and can tell each row's influence on it.

    If a row's weight grows by 1%, the score grows by 1% of the row's influence over the number of
    rows. So influence values sum to 0, and vary as the rows' scores do where the score is a mean.
    """

    class_sizes: Array = np.arange(0)  # the rows in each class, if the score compares classes
    n_events: int | None = None  # if the score compares survival times

    @abstractmethod
    def evaluate(self, responses: Array, influence: bool) -> tuple[Array, Array | None]:
        """Return each trial's score and, if wanted, the influence values as trials × rows."""

    def __call__(self, responses: Array) -> Array:
        return self.evaluate(responses, influence=False)[0]


Scores = Callable[[Array], Array]  # from (trials, rows, width) to (trials,)


@dataclass(kw_only=True)
class Metric:
    """Scores the outputs of one of the model's methods, for many trials at once."""

    name: str
    method: str
    prepare: Callable[[Array], Array]  # from outputs to what ``scores`` takes
    scores: Scores
    outputs: Array  # without any shuffle
    best: float | None = None
    opaque: bool = False  # the outputs are scores already, and have no axis for the rows
    from_dict: bool = False  # the scorer returns a dict, in which the name is a key
    title: str = ""  # the plain name, such as "ROC AUC", if it has one
    is_loss: bool = False  # the score is a loss, negated
    baseline: float = field(init=False)

    def __post_init__(self) -> None:
        self.baseline = float(self.scores(self.prepare(self.outputs[None]))[0])

    @property
    def by_row(self) -> RowLoss | None:
        return self.scores if isinstance(self.scores, RowLoss) else None

    def row_losses(self, rows: slice = slice(None)) -> Array:
        assert self.by_row is not None
        return self.by_row.loss(self.prepare(self.outputs[rows]), rows)

    @property
    def has_influence(self) -> bool:
        return isinstance(self.scores, RowLoss | Statistic)

    @property
    def class_sizes(self) -> Array:
        return self.scores.class_sizes if isinstance(self.scores, Statistic) else np.arange(0)

    @property
    def n_events(self) -> int | None:
        return self.scores.n_events if isinstance(self.scores, Statistic) else None

    def row_influence(self) -> Array:
        """Return each row's influence on the baseline, as ``Statistic`` defines it."""
        if (rule := self.by_row) is not None:
            mass = rule.weights if rule.mass is None else rule.mass
            return (rule.best - self.baseline) * mass - rule.weights * self.row_losses()
        assert isinstance(self.scores, Statistic)
        values = self.scores.evaluate(self.prepare(self.outputs[None]), influence=True)[1]
        assert values is not None
        return values[0]
