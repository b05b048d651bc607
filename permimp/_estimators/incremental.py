"""Permutation importance on a stream."""

import copy
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator

from permimp._algorithms import ALGORITHMS
from permimp._data import Dataset, Table, as_array, as_table, resolve_groups
from permimp._engine.inputs import CheckedInputs
from permimp._engine.measurement import Measurement, measure
from permimp._engine.reporting import meaning_of
from permimp._results.records import Errors
from permimp._scoring.binding import may_be_row_mean
from permimp._scoring.resolve import is_several
from permimp._utils.arrays import Array
from permimp._utils.checks import check_choice, check_count, check_share
from permimp._utils.errors import listing
from permimp._utils.seeds import draw_seed
from permimp._utils.workers import Workers
from permimp.samplers._draws import Listed

_NOT_PER_ROW = (
    "scoring must be one per-row loss, such as accuracy, neg_log_loss or neg_mean_squared_error; "
    "got {!r}. R² cannot be used here, because it divides by the variance of all the rows."
)
_NO_ERRORS = (
    "A smoothed value follows a moving target, so there is no fixed value for an interval to "
    "cover. Use permutation_importance on a window of rows."
)


class IncrementalImportance(BaseEstimator):
    """Follow a model's permutation importances along a stream, in constant memory.

    Each row takes a donor from a reservoir of earlier rows, and then replaces a random one of
    them. The rises in loss are smoothed exponentially. How the stream is cut into batches changes
    nothing. The other arguments are those of ``permutation_importance``.

    Parameters
    ----------
    estimator : estimator or function
        The model, which is measured as it stands at each call and is never trained here.
    scoring : str or scorer
        A per-row loss, such as ``"accuracy"``, ``"neg_log_loss"`` or ``"neg_mean_squared_error"``.
    smoothing : float, default=0.001
        The weight of the newest row. The values reflect about the last ``1 / smoothing`` rows.
    reservoir_size : int, default=1000
        How many rows are kept as donors.

    Attributes
    ----------
    result_ : ImportanceResult
        The current values, as one column. It exists once a row with weight has had a donor.
    n_samples_seen_ : int

    Examples
    --------
    >>> import numpy as np
    >>> from permimp import IncrementalImportance
    >>> X = np.random.RandomState(0).randn(2000, 2)
    >>> stream = IncrementalImportance(
    ...     lambda X: X[:, 0], scoring="neg_mean_squared_error", random_state=0
    ... )
    >>> for batch in np.split(X, 4):
    ...     stream = stream.partial_fit(batch, batch[:, 0])
    >>> stream.result_.importances_mean.round().tolist()
    [2.0, 0.0]
    """

    _state: dict[str, Any]  # plain data, for the sake of pickles
    algorithm = "auto"  # for pickles from before this argument

    def __init__(
        self,
        estimator: Any,
        *,
        scoring: Any,
        smoothing: float = 0.001,
        reservoir_size: int = 1000,
        feature_groups: Any = None,
        feature_names: Any = None,
        algorithm: str = "auto",
        n_jobs: int | None = None,
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        self.estimator = estimator
        self.scoring = scoring
        self.smoothing = smoothing
        self.reservoir_size = reservoir_size
        self.feature_groups = feature_groups
        self.feature_names = feature_names
        self.algorithm = algorithm
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Measure the next rows of the stream. After an error, nothing has changed.

        ``sample_weight`` is each row's weight in the smoothed mean.
        """
        check_share("smoothing", self.smoothing)
        check_count("reservoir_size", self.reservoir_size)
        check_choice("algorithm", self.algorithm, ALGORITHMS)
        data = Dataset.check(X, y, sample_weight, self.feature_names, is_batch=True)
        weights = data.weights
        data = replace(data, weights=None)  # the weights only enter the smoothing
        if hasattr(self, "_state"):
            state = dict(self._state, rng=copy.deepcopy(self._state["rng"]))
            table = _extended(as_table(state["reservoir"]), data.table)
        else:
            groups = resolve_groups(self.feature_groups, data.table, data.names)
            rng = np.random.RandomState(draw_seed(self.random_state))
            table = data.table
            state = {"groups": groups, "rng": rng, "sums": np.zeros(len(groups) + 2)}
        workers = Workers(self.n_jobs, self.verbose)
        inputs = CheckedInputs.of_groups(
            self.estimator, data, self.scoring, state["groups"], workers
        )
        if is_several(self.scoring) or not may_be_row_mean(inputs.scorers[0]):
            raise ValueError(_NOT_PER_ROW.format(self.scoring))

        rows = np.arange(table.n_rows - data.table.n_rows, table.n_rows)
        donors, kept = self._draw(rows, state["rng"])
        if table.n_rows > 1:
            self._measure(inputs, table, rows, donors, weights, state)
        self._state = state | {"reservoir": table.rows(kept)}
        self.n_samples_seen_ = getattr(self, "n_samples_seen_", 0) + len(rows)
        return self

    def __sklearn_clone__(self) -> Self:
        """Share the model, which is fitted and may be trained further by its owner."""
        without_model = copy.copy(self)
        without_model.estimator = None
        clone = BaseEstimator.__sklearn_clone__(without_model)
        clone.estimator = self.estimator
        return clone

    def _draw(self, rows: Array, rng: np.random.RandomState) -> tuple[Array, Array]:
        """Return each new row's donor, and the rows that the reservoir holds afterwards."""
        slots = list(range(rows[0]))
        donors = []
        for row, (take, put) in zip(rows.tolist(), rng.rand(len(rows), 2).tolist(), strict=True):
            donors.append(slots[int(take * len(slots))] if slots else row)
            if len(slots) < self.reservoir_size:
                slots.append(row)
            else:
                slots[int(put * len(slots))] = row
        return np.array(donors), np.array(slots)

    def _measure(
        self,
        inputs: CheckedInputs,
        table: Table,
        rows: Array,
        donors: Array,
        sample_weight: Array | None,
        state: dict[str, Any],
    ) -> None:
        groups = list(inputs.groups.values())
        model = inputs.model
        nameless = model.classes is None
        model.earlier_labels = state.get("labels")
        # A batch may lack a class, which scikit-learn's own metrics would refuse.
        inputs = replace(inputs, scorers=[inputs.scorers[0].for_classes(model.classes)])

        def find_rises(measurement: Measurement) -> Array | None:
            rule = measurement.metrics[0].by_row
            if rule is None or not rule.standalone:
                raise ValueError(_NOT_PER_ROW.format(self.scoring))
            draws = Listed(donors[None, None])
            return measurement.score(groups, draws, inputs.workers, per_row=True)[0].rises

        measurement, rises = measure(
            inputs,
            find_rises,
            n_trials=len(groups),
            algorithm=self.algorithm,
            stream=table,
            needs_row_losses=True,
        )
        if nameless and model.classes is not None:
            _remember_classes(state, as_array(inputs.data.y), model.classes)
        (metric,) = measurement.metrics
        rule = metric.by_row
        assert rule is not None
        assert rises is not None

        keep = 1 - self.smoothing
        weights = self.smoothing * keep ** np.arange(len(rows))[::-1] * (donors != rows)
        weights *= 1 if sample_weight is None else sample_weight
        # The sums are each group's rise in loss, the loss itself, and last the weight of the rows.
        terms = np.vstack([rises, metric.row_losses(), np.ones(len(rows))])
        state["sums"] = keep ** len(rows) * state["sums"] + terms @ weights
        if not state["sums"][-1]:
            return
        *means, loss = state["sums"][:-1] / state["sums"][-1]
        self.result_ = measurement.result(
            metric,
            np.array(means)[:, None],
            baseline=float(rule.best - loss),
            rows=None,
            meaning=meaning_of(metric, quantity="smoothed {drop} in {metric}"),
            errors=Errors(missing_because=_NO_ERRORS),
        )


def _remember_classes(state: dict[str, Any], y: Array, classes: Array) -> None:
    """Keep the labels seen so far, and refuse any that show earlier batches were misread."""
    earlier = state.get("classes", classes)
    if len(earlier) == len(classes) and not np.array_equal(earlier, classes):
        raise ValueError(
            f"A class was absent from the earlier batches, so the model's columns were taken as "
            f"the classes {listing(earlier.tolist())}, but they are {listing(classes.tolist())}. "
            "Start again with an estimator that has classes_, or with a batch of every class."
        )
    state["classes"] = classes
    state["labels"] = np.union1d(state.get("labels", y), y)


def _extended(reservoir: Table, batch: Table) -> Table:
    if type(batch) is not type(reservoir) or batch.names != reservoir.names:
        raise ValueError(
            f"The columns changed: earlier batches were a {type(reservoir.native).__name__} with "
            f"{listing(reservoir.names)}, but X is a {type(batch.native).__name__} with "
            f"{listing(batch.names)}. Pass every batch in the same form."
        )
    return reservoir.append(batch)


IncrementalImportance.__module__ = "permimp"
