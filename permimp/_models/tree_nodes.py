"""The private fields of scikit-learn's trees: their nodes, and how they split on categories."""

from copy import copy
from typing import Any

import numpy as np
from sklearn.utils import check_array

from permimp._utils.arrays import Array
from permimp._utils.errors import Declined

_KNOWN_FIELDS = {
    "left_child",
    "right_child",
    "feature",
    "threshold",
    "impurity",
    "n_node_samples",
    "weighted_n_node_samples",
    "missing_go_to_left",
    "left_cat_bitset",
    "split_kind",
}
_LEAF, _BY_THRESHOLD, _BY_BIT_SET, _BY_HASH = range(-1, 3)  # the values of ``split_kind``
_SET_SIZE = 256  # bits


def nodes_of(tree: Any) -> Array:
    """Return the records of a ``tree_``, without a copy, or decline if they have a new field."""
    nodes = tree.__getstate__()["nodes"]
    if unknown := set(nodes.dtype.names) - _KNOWN_FIELDS:
        raise Declined(f"it does not know the field {min(unknown)} of the trees' nodes")
    return nodes


def category_splits(nodes: Array) -> Array:
    """Return the positions of the nodes that split on categories."""
    if "split_kind" not in (nodes.dtype.names or ()):  # before scikit-learn 1.10
        return np.arange(0)
    kind = nodes["split_kind"]
    if kind.min() < _LEAF or kind.max() > _BY_HASH:
        raise Declined("it does not know one of the trees' kinds of split")
    return np.flatnonzero(kind > _BY_THRESHOLD)


def sends_left(splits: Array, codes: Array) -> Array:
    """Tell where some splits on categories send some codes, as splits × codes.

    ``codes`` has one row, or one for each split. A negative code is a missing value.
    """
    words = np.ascontiguousarray(splits["left_cat_bitset"], dtype="<u4")
    by_hash = splits["split_kind"] == _BY_HASH
    codes = np.broadcast_to(codes, (len(splits), codes.shape[-1]))
    left = np.empty(codes.shape, dtype=bool)
    # A random split keeps no set. Its first word is a seed, and a hash tosses a coin for each code.
    left[by_hash] = _hash(words[by_hash, :1] ^ codes[by_hash].astype(np.uint32)) & 1
    bits = np.unpackbits(words[~by_hash].view(np.uint8), axis=1, bitorder="little")
    left[~by_hash] = np.take_along_axis(bits, codes[~by_hash] % _SET_SIZE, axis=1)
    return np.where(codes < 0, splits["missing_go_to_left"][:, None] != 0, left)


def _hash(keys: Array) -> Array:
    """The "lowbias32" hash of 32-bit numbers, which scikit-learn's random splits use."""
    for shift, factor in [(16, 0x7FEB352D), (15, 0x846CA68B), (16, 1)]:
        keys = (keys ^ keys >> np.uint32(shift)) * np.uint32(factor)
    return keys


def category_features(model: Any) -> Array:
    """Return the positions of the inputs that a tree or forest takes as categories."""
    mask = getattr(model, "is_categorical_", None)
    return np.arange(0) if mask is None else np.flatnonzero(mask)


def encodes_categories(model: Any) -> bool:
    """A forest encodes the categories for all its trees. A tree on its own does so itself."""
    return getattr(model, "_categorical_encoder", None) is not None


def category_levels(model: Any) -> dict[int, list[Any]]:
    """Return, for each input that the model encodes, its levels in the order of their codes."""
    if not encodes_categories(model):
        return {}
    features = category_features(model).tolist()
    pairs = zip(features, model._categorical_encoder.categories_, strict=True)
    # NaN is listed last if training met it, but it gets no code.
    return {j: [level for level in levels.tolist() if level == level] for j, levels in pairs}


def encoded(model: Any, X: Any) -> Any:
    """Replace the categories in X by the model's codes, if it has any."""
    return model._preprocess_X(X, reset=False) if encodes_categories(model) else X


def standing_alone(member: Any) -> Any:
    """Return a member of an ensemble that can predict from the ensemble's ``encoded`` input."""
    if not hasattr(member, "tree_") or encodes_categories(member):
        return member
    if len(category_features(member)):
        member = copy(member)
        member.is_categorical_ = None  # or it would ask for an encoder that only the forest has
    return member


def tree_input(estimator: Any, X: Any) -> Any:
    """Return X as the nodes of a single tree see it."""
    X = encoded(estimator, X)
    return check_array(X, accept_sparse="csr", dtype=np.float32, ensure_all_finite=False)
