"""Which input column each output comes from, for the steps that we know.

Any other step is traced in ``experiments.py``. That takes about ten transforms of X, where these
need one, and a rare dependence may escape it.
"""

from typing import Any

import numpy as np
from sklearn.feature_selection import SelectorMixin

from permimp._data import Table
from permimp._models.pipelines.affine import is_affine
from permimp._models.wrappers import flatten, is_frozen, is_pipeline, kind_of
from permimp._utils.arrays import Array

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


def in_fitted_order(step: Any, table: Table, sources: Array) -> Array:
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
