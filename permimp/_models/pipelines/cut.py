"""Cutting a Pipeline after its first steps, so that X has to be transformed only once.

For the steps that we know, this tells which input column each output comes from. Any other step is
traced in ``experiments.py``, which takes about ten transforms of X where these need one.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from sklearn.feature_selection import SelectorMixin

from permimp._data import Move, Table, as_table
from permimp._data.comparing import same_values
from permimp._data.probe import another_batch, probes
from permimp._models.wrappers import chain, flatten, is_frozen, is_pipeline, kind_of
from permimp._utils.arrays import Array, ranges
from permimp._utils.errors import Declined
from permimp._utils.memory import Share, items_per_chunk

# In place of the source of an output that does not have exactly one:
CONSTANT = -1
MIXED = -2

_LARGE_BATCH = 2**14  # rows
_MOST_PROBED = 2**12  # rows

_ONE_TO_ONE = {
    f"sklearn.{name}"
    for name in (
        "Binarizer",
        "MaxAbsScaler",
        "MinMaxScaler",
        "OrdinalEncoder",
        "PowerTransformer",
        "QuantileTransformer",
        "RobustScaler",
        "StandardScaler",
    )
}
# The steps that are a matrix product plus a constant.
_PROJECTIONS = {
    f"sklearn.{name}"
    for name in (
        "FastICA",
        "GaussianRandomProjection",
        "IncrementalPCA",
        "PCA",
        "SparseRandomProjection",
        "TruncatedSVD",
    )
}
_DIVIDERS = {f"sklearn.{name}Scaler" for name in ("MaxAbs", "Robust", "Standard")}
_OTHER_AFFINE = {"sklearn.LinearDiscriminantAnalysis", "sklearn.MinMaxScaler"}


class ColumnMap:
    """From columns of X to the columns of another table that come from them."""

    def __init__(self, sources: Array) -> None:
        self._order = np.argsort(sources, kind="stable")
        self._sorted = sources[self._order]
        self._changes_nothing = np.array_equal(sources, np.arange(len(sources)))

    def __call__(self, columns: Array) -> Array:
        if self._changes_nothing and len(columns) == 1 and columns[0] < len(self._order):
            return columns
        starts = self._sorted.searchsorted(columns, "left")
        stops = self._sorted.searchsorted(columns, "right")
        if len(columns) == 1:
            return self._order[starts[0] : stops[0]]
        return np.sort(self._order[ranges(starts, stops)])


@dataclass(frozen=True)
class PipelineCut:
    """A model in two: first steps whose outputs were traced to the columns of X, and the rest."""

    steps: list[Any]
    rest: Any
    table: Table  # X after the first steps
    sources: Array  # for each of its columns, the column of X that it comes from
    unknown_steps: Sequence[Any] = ()  # steps on one column that are not known to keep rows apart
    feeders: Array = field(default_factory=lambda: np.arange(0))  # of the outputs that are MIXED

    @property
    def is_all_mixed(self) -> bool:
        return bool((self.sources == MIXED).all())

    def transform(self, X: Any) -> Any:
        return transform(self.steps, X)

    def outputs_of(self, columns: Array) -> Array:
        """Return the outputs that may change when these columns of X do."""
        if self._count_feeders(columns):
            return self._map(np.append(columns, MIXED))
        return self._map(columns)

    def needs_steps(self, columns: Array) -> bool:
        """Tell whether shuffling these columns gives outputs that are in no row of the table."""
        return 0 < self._count_feeders(columns) < len(self.feeders)

    def _count_feeders(self, columns: Array) -> int:
        return len(self.feeders) and int(np.isin(self.feeders, columns).sum())

    @cached_property
    def _map(self) -> ColumnMap:
        return ColumnMap(self.sources)


def transform(steps: list[Any], X: Any) -> Any:
    """Pass X through the steps, which may write to it."""
    for step in steps:
        X = step.transform(X)
    return X


def rows_at_once(table: Table, row_bytes: float, share: Share) -> int:
    """Count the rows for one call of the steps, which may hold far more than they return."""
    return min(items_per_chunk(row_bytes, share), max(table.n_rows, _LARGE_BATCH))


def cut_pipeline(model: Any, table: Table) -> PipelineCut:
    """Cut after the last step that is known to keep the columns apart.

    The steps may write to ``table``.
    """
    steps = flatten(model)
    sources = np.arange(table.n_columns)
    done: list[Any] = []
    unknown_steps: list[Any] = []
    while len(steps) > 1:
        traced = _trace_step(steps[0], table, sources, unknown_steps)
        if traced is None:
            break
        step = steps.pop(0)
        done.append(step)
        table = as_table(step.transform(table.native))
        sources = np.broadcast_to(traced, table.n_columns)
    return PipelineCut(done, chain(steps), table, sources, unknown_steps)


def _trace_step(step: Any, table: Table, sources: Array, unknown_steps: list[Any]) -> Array | None:
    if not table.is_matrix and table.n_columns > 1:
        return None
    return trace(step, _in_fitted_order(step, table, sources), unknown_steps)


def checked_cut(model: Any, table: Table, brief: bool = False) -> PipelineCut:
    """Cut a model, and check that shuffling before and after its first steps is the same."""
    steps = flatten(model)
    columns = np.arange(table.n_columns)
    if len(steps) == 1 or _trace_step(steps[0], table, columns, unknown_steps=[]) is None:
        return PipelineCut([], chain(steps), table, columns)

    # X and some shuffled rows are transformed together, because each call of a step is costly.
    moves = [move for probe in probes(table, brief=brief) for move in probe.moves]
    rows = np.arange(table.n_rows)
    unmoved = Move(np.arange(0), rows, rows)
    cut = cut_pipeline(model, as_table(table.mix([unmoved, *moves])))

    moves_after = [move._replace(columns=cut.outputs_of(move.columns)) for move in moves]
    expected = as_table(cut.table.mix(moves_after))
    if not same_values(expected, cut.table.take(np.arange(table.n_rows, cut.table.n_rows))):
        raise Declined("one of its steps mixes rows or columns, or adds noise")
    cut = replace(cut, table=cut.table.head(table.n_rows))
    if cut.unknown_steps:
        check_rows_stand_alone(cut, table)
    return cut


def check_rows_stand_alone(cut: PipelineCut, table: Table) -> None:
    """Decline unless the steps give a row the same outputs in another batch."""
    rows = another_batch(table, min(table.n_rows // 2, _MOST_PROBED))
    for half in np.array_split(rows, 2):  # only one of them has a column's greatest value
        if not same_values(cut.table.take(half), as_table(cut.transform(table.rows(half)))):
            raise Declined("one of its steps mixes rows, or adds noise")


def _in_fitted_order(step: Any, table: Table, sources: Array) -> Array:
    """Order the sources as in ``fit``, since a ColumnTransformer finds its columns by name."""
    names = getattr(step, "feature_names_in_", None)
    if kind_of(step) != "sklearn.ColumnTransformer" or names is None or table.labels is None:
        return sources
    by_name = dict(zip(table.names, sources, strict=True))
    # Any source will do for an absent column. If the step uses that column, it raises an error.
    return np.array([by_name.get(name, 0) for name in names])


def count_steps_to_trace(steps: list[Any]) -> int:
    """Count the steps up to the last one about which only an experiment can tell.

    The later ones are known to keep columns apart, or are affine, which suits a linear model.
    """
    unknown = [k for k, step in enumerate(steps) if not (is_affine(step) or _keeps_apart(step))]
    return unknown[-1] + 1 if unknown else 0


def _keeps_apart(step: Any) -> bool:
    if not kind_of(step).startswith(("sklearn.", "permimp.")):
        return False
    n_inputs = getattr(step, "n_features_in_", 0)
    return n_inputs > 0 and trace(step, np.arange(n_inputs), unknown_steps=[]) is not None


def trace(step: Any, sources: Array, unknown_steps: list[Any]) -> Array | None:
    """Turn the ``sources`` of a step's inputs into those of its outputs, or None if it may mix.

    If all inputs have one source, so do all outputs, and only that one is returned. Such a step
    could still mix rows, so it joins ``unknown_steps`` unless we know it.
    """
    kind = kind_of(step)
    if kind != "sklearn.ColumnTransformer" and (sources == sources[0]).all():
        if kind not in _ONE_TO_ONE and kind != "sklearn.OneHotEncoder":
            unknown_steps.append(step)
        return sources[:1]
    if is_pipeline(step) or is_frozen(step):
        traced: Array | None = sources
        for inner in flatten(step):
            traced = None if traced is None else trace(inner, traced, unknown_steps)
        return traced
    if kind == "sklearn.ColumnTransformer":
        return _trace_columns(step, sources, unknown_steps)
    inputs = _inputs_of_outputs(step, len(sources))
    return None if inputs is None else sources[inputs]


def _trace_columns(step: Any, sources: Array, unknown_steps: list[Any]) -> Array | None:
    if len(sources) != step.n_features_in_:
        return None
    traced = np.zeros(max(part.stop for part in step.output_indices_.values()), dtype=int)
    for name, transformer, _ in step.transformers_:
        outputs = step.output_indices_[name]
        if outputs.stop > outputs.start:
            # Only this private field has every way of naming columns resolved to positions.
            inputs = step._transformer_to_input_indices[name]
            part = trace(transformer, sources[inputs], unknown_steps)
            if part is None:
                return None
            traced[outputs] = part
    return traced


def _inputs_of_outputs(step: Any, n_inputs: int) -> Array | None:
    kind = kind_of(step)
    inputs = np.arange(n_inputs)
    if kind in _ONE_TO_ONE or (isinstance(step, str) and step == "passthrough"):
        return inputs
    if kind == "sklearn.FunctionTransformer":
        elementwise = isinstance(step.func, np.ufunc) and step.func.signature is None
        return inputs if step.func is None or elementwise else None
    if kind.startswith(("sklearn.", "permimp.")) and isinstance(step, SelectorMixin):
        return step.get_support(indices=True)
    if kind == "sklearn.MissingIndicator":
        return step.features_
    if kind == "sklearn.SimpleImputer":
        is_empty = step.statistics_ != step.statistics_  # NaN, perhaps among strings
        kept = inputs if step.keep_empty_features else inputs[~is_empty]
        return np.append(kept, step.indicator_.features_) if step.add_indicator else kept
    if kind == "sklearn.OneHotEncoder":
        return np.repeat(inputs, _one_hot_widths(step))
    if kind == "sklearn.KBinsDiscretizer":
        return inputs if step.encode == "ordinal" else np.repeat(inputs, step.n_bins_)
    if kind in ("sklearn.SplineTransformer", "sklearn.TargetEncoder"):
        return np.repeat(inputs, len(step.get_feature_names_out()) // n_inputs)
    return None


def _one_hot_widths(encoder: Any) -> list[int]:
    nothing = [None] * len(encoder.categories_)
    rare = getattr(encoder, "infrequent_categories_", nothing)
    dropped = nothing if encoder.drop_idx_ is None else encoder.drop_idx_
    widths = []
    for levels, rare_levels, dropped_level in zip(encoder.categories_, rare, dropped, strict=True):
        width = len(levels)
        if rare_levels is not None:  # they share one output
            width -= len(rare_levels) - 1
        if dropped_level is not None:
            width -= 1
        widths.append(width)
    return widths


def is_affine(step: Any) -> bool:
    kind = kind_of(step)
    if isinstance(step, SelectorMixin):
        return kind.startswith(("sklearn.", "permimp."))
    return kind in _PROJECTIONS | _DIVIDERS | _OTHER_AFFINE and not getattr(step, "clip", False)


def weights_before(step: Any, weights: Array) -> Array | None:
    """Turn weights on a step's outputs into weights on its inputs, or None if it is not affine."""
    if not is_affine(step):
        return None
    kind = kind_of(step)
    if kind in _PROJECTIONS:
        if kind.endswith("PCA") and step.whiten:
            weights = weights / np.sqrt(step.explained_variance_)[:, None]
        return np.asarray(step.components_.T @ weights)
    if kind == "sklearn.LinearDiscriminantAnalysis":
        return step.scalings_[:, : len(weights)] @ weights
    if kind in _DIVIDERS:
        return weights if step.scale_ is None else weights / step.scale_[:, None]
    if kind == "sklearn.MinMaxScaler":
        return weights * step.scale_[:, None]
    kept = step.get_support()
    on_inputs = np.zeros((len(kept), weights.shape[1]))
    on_inputs[kept] = weights
    return on_inputs
