"""The slopes of transformers that are a matrix product plus a constant."""

from typing import Any

import numpy as np
from sklearn.feature_selection import SelectorMixin

from permimp._models.wrappers import kind_of
from permimp._utils.arrays import Array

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
_OTHERS = {"sklearn.LinearDiscriminantAnalysis", "sklearn.MinMaxScaler"}


def is_affine(step: Any) -> bool:
    kind = kind_of(step)
    if isinstance(step, SelectorMixin):
        return kind.startswith(("sklearn.", "permimp."))
    return kind in _PROJECTIONS | _DIVIDERS | _OTHERS and not getattr(step, "clip", False)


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
