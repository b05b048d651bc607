"""The reader for CatBoost, from its FlatBuffers. Early stopping has already cut the model.

A model lists all the tests that its trees make: first the borders of each numeric feature, then
the levels of each one-hot feature, then the borders of each category statistic. A split in a tree
is a position in that list. Models with categories are read by ``statistics.py``.
"""

from collections.abc import Callable
from functools import partial
from struct import unpack_from
from typing import Any, NamedTuple

import numpy as np

from permimp._algorithms import links
from permimp._algorithms.trees.format import Ensemble
from permimp._algorithms.trees.inputs import check_known, tree_values
from permimp._data import Table
from permimp._models.wrappers import prediction_kind
from permimp._utils.arrays import Array
from permimp._utils.errors import Declined

WORD = 4  # the bytes of a pointer or a length in a FlatBuffer

# A saved model has this mark, the size of its core, the core, and then its other parts.
_MARK = b"CBM1"
_CORE_START = len(_MARK) + WORD
_VERSION = "FlabuffersModel_v1"  # CatBoost's own spelling
_TABLES_OF_COUNTS = "static_provider_v1"  # the only other part that is known

# The fields of each kind of table, in the order of CatBoost's schema.
_CORE = ("version", "trees", "settings", "parts")
_TREES = (
    "width",
    "splits",
    "sizes",
    "starts",
    "categories",
    "numbers",
    "one_hot",
    "statistics",
    "leaves",
    "leaf_weights",
    "steps",
    "leaf_of_node",
    "texts",
    "estimated",
    "scale",
    "bias",
    "biases",
    "repacked_splits",
    "embeddings",
)
_NUMBER = ("has_nan", "index", "position", "borders", "name", "nan_rule")

_NAN_AS_IS, _NAN_IS_LOW, _NAN_IS_HIGH = range(3)  # as it is, NaN is above no border

_TWO_CLASS_LOSSES = ("Logloss", "CrossEntropy")
_MULTICLASS_LOSSES = ("MultiClass", "MultiClassOneVsAll")


class FlatTable:
    """A table in a FlatBuffer, which is a record whose fields may be left out.

    The data hold no names, so ``fields`` must name all the fields in the order of the schema. A
    table that has more of them was written by a newer library, and is declined.
    """

    def __init__(self, data: bytes, pointer: int, fields: tuple[str, ...]) -> None:
        self._data = data
        start = self._follow(pointer)
        # The layout is a list of 16-bit numbers: two sizes, and then the offset of each field.
        layout = start - unpack_from("<i", data, start)[0]
        (n_bytes,) = unpack_from("<H", data, layout)
        offsets = unpack_from(f"<{n_bytes // 2}H", data, layout)[2:]
        if any(offsets[len(fields) :]):
            raise Declined("the saved model has a field that it does not know")
        self._positions = {
            name: start + offset for name, offset in zip(fields, offsets, strict=False) if offset
        }

    def _follow(self, pointer: int) -> int:
        return pointer + unpack_from("<I", self._data, pointer)[0]

    def _vector(self, field: str) -> tuple[int, int]:
        """Return the number of items in a field, and the position of the first."""
        if field not in self._positions:
            return 0, 0
        start = self._follow(self._positions[field])
        return unpack_from("<I", self._data, start)[0], start + WORD

    def size(self, field: str) -> int:
        return self._vector(field)[0]

    def number(self, field: str, code: str, default: float = 0) -> Any:
        """Read a number by its ``struct`` code. One that equals its default is left out."""
        if field not in self._positions:
            return default
        return unpack_from(code, self._data, self._positions[field])[0]

    def array(self, field: str, dtype: Any) -> Array:
        return np.frombuffer(self._data, dtype, *self._vector(field))

    def text(self, field: str) -> str:
        size, start = self._vector(field)
        return self._data[start : start + size].decode()

    def texts(self, field: str) -> list[str]:
        found = []
        for start in map(self._follow, self._pointers(field)):
            (size,) = unpack_from("<I", self._data, start)
            found.append(self._data[start + WORD : start + WORD + size].decode())
        return found

    def table(self, field: str, fields: tuple[str, ...]) -> "FlatTable":
        return FlatTable(self._data, self._positions[field], fields)

    def tables(self, field: str, fields: tuple[str, ...]) -> list["FlatTable"]:
        return [FlatTable(self._data, pointer, fields) for pointer in self._pointers(field)]

    def _pointers(self, field: str) -> range:
        size, start = self._vector(field)
        return range(start, start + WORD * size, WORD)


class SavedModel:
    """A model in CatBoost's binary format, which has been checked to hold nothing unknown."""

    def __init__(self, model: Any) -> None:
        self.data = model._serialize_model()
        if not self.data.startswith(_MARK):
            raise Declined("it does not know this version of CatBoost's format")
        core = FlatTable(self.data, _CORE_START, _CORE)
        if core.text("version") != _VERSION:
            raise Declined("it does not know this version of CatBoost's format")
        self.core_end = _CORE_START + unpack_from("<I", self.data, len(_MARK))[0]
        self.trees = core.table("trees", _TREES)
        if any(self.trees.size(field) for field in ("texts", "embeddings", "estimated")):
            raise Declined("the model has text or embedding features")
        if core.texts("parts") not in ([], [_TABLES_OF_COUNTS]):
            raise Declined("the saved model has a part that it does not know")
        # A numeric feature is in use if it has borders.
        numbers = self.trees.tables("numbers", _NUMBER)
        self.numbers = [feature for feature in numbers if feature.size("borders")]
        self.borders = [feature.array("borders", "<f4") for feature in self.numbers]
        rules = [feature.number("nan_rule", "b") for feature in self.numbers]
        check_known("rule for missing values", rules, (_NAN_AS_IS, _NAN_IS_LOW, _NAN_IS_HIGH))
        self.nan_is_high = np.array(rules, dtype=int) == _NAN_IS_HIGH


class _Nodes(NamedTuple):
    sizes: Array  # of the trees
    test: Array  # each node's position in the model's list of tests
    left: Array
    right: Array
    leaf: Array  # the number of each node's leaf, among the leaves of all trees


def has_categories(model: Any) -> bool:
    return prediction_kind(model) in READERS and bool(model.get_cat_feature_indices())


def read(model: Any, table: Table) -> Ensemble:
    """Read a model that has only numeric features."""
    if has_categories(model):
        raise Declined("the model has category statistics, which plain trees cannot hold")
    saved = SavedModel(model)
    columns = find_columns(saved.numbers, table)
    read_values = partial(_read_values, nan_is_low=columns[~saved.nan_is_high])
    return read_trees(
        model,
        saved,
        column=np.repeat(columns, [len(borders) for borders in saved.borders]),
        threshold=np.concatenate(saved.borders),
        values=read_values(table),
        read_values=read_values,
    )


def _read_values(table: Table, nan_is_low: Array) -> Array:
    """NaN goes right in our trees. So it becomes -inf in the columns where it must go left."""
    values = tree_values(table, np.float32)
    if np.isnan(values).any():
        values = values.copy()
        values[:, nan_is_low] = np.fmax(values[:, nan_is_low], -np.inf)
    return values


def find_columns(features: list[FlatTable], table: Table) -> Array:
    """CatBoost goes by name if X has the name of each feature in use, and else by position."""
    names = [feature.text("name") for feature in features]
    found = {name: j for j, name in enumerate(table.names)} if table.labels is not None else {}
    if all(name and name in found for name in names):
        return np.array([found[name] for name in names], dtype=int)
    positions = np.array([feature.number("position", "<i", default=-1) for feature in features])
    if positions.min() < 0 or positions.max() >= table.n_columns:
        raise Declined("X lacks columns that the model uses")
    return positions


def read_trees(
    model: Any,
    saved: SavedModel,
    *,
    column: Array,
    threshold: Array,
    values: Array,
    read_values: Callable[[Table], Array] | None = None,
) -> Ensemble:
    """Read the trees, given the ``column`` of ``values`` and the ``threshold`` of each test."""
    width = saved.trees.number("width", "<i")
    symmetric = not saved.trees.size("steps")
    nodes = _symmetric(saved.trees) if symmetric else _stepped(saved.trees, width)
    if nodes.test.min() < 0 or nodes.test.max() >= len(column):
        raise Declined("a tree has a kind of split that it does not know")
    scale, bias = model.get_scale_and_bias()
    leaves = saved.trees.array("leaves", "<f8").reshape(-1, width)
    return Ensemble(
        values=values,
        read_values=read_values,
        sizes=nodes.sizes,
        column=column[nodes.test],
        threshold=threshold[nodes.test],
        left=nodes.left,
        right=nodes.right,
        missing_left=np.zeros(len(nodes.left), dtype=bool),
        leaf=scale * leaves[nodes.leaf[nodes.left < 0]],
        base=np.broadcast_to(bias, width).astype(float),
        output_links=_output_links(model),
        symmetric=symmetric,
    )


def _symmetric(trees: FlatTable) -> _Nodes:
    """Spell out trees that are stored as one split for each level.

    Split k of a tree gives bit k of the leaf's number, so the last split is at the root.
    """
    depths = trees.array("sizes", "<i4").astype(int)
    n_leaves = 2**depths
    sizes = 2 * n_leaves - 1
    # Number a tree's nodes from 1, level by level. The children of n are then 2n and 2n + 1.
    number = np.arange(1, sizes.sum() + 1) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    level = np.frexp(number)[1]  # from 1
    split = np.repeat(np.cumsum(depths), sizes) - level
    leaf_in_tree = number - np.repeat(n_leaves, sizes)  # negative for a split
    left = np.where(leaf_in_tree < 0, 2 * number - 1, -1)
    return _Nodes(
        sizes=sizes,
        test=trees.array("splits", "<i4")[split],
        left=left,
        right=left + 1,
        leaf=leaf_in_tree + np.repeat(np.cumsum(n_leaves) - n_leaves, sizes),
    )


def _stepped(trees: FlatTable, width: int) -> _Nodes:
    """Read trees in which each node says how many nodes ahead its two children are.

    A step of 0 ends at the node's own value, so a node can be both a split and a leaf. Each
    therefore becomes two nodes here: the split, and after it a leaf with that value.
    """
    sizes = trees.array("sizes", "<i4")
    steps = trees.array("steps", "<u4").view("<u2").reshape(-1, 2).astype(int)
    is_split = steps.any(axis=1)
    place = 2 * (np.arange(len(steps)) - np.repeat(np.cumsum(sizes) - sizes, sizes))
    children = np.full((2 * len(steps), 2), -1)
    children[::2] = place[:, None] + np.where(steps > 0, 2 * steps, 1)
    children[::2][~is_split] = -1
    first_value = trees.array("leaf_of_node", "<i4").clip(min=0)
    return _Nodes(
        sizes=2 * sizes,
        test=np.repeat(np.where(is_split, trees.array("splits", "<i4"), 0), 2),
        left=children[:, 0],
        right=children[:, 1],
        leaf=np.repeat(first_value // width, 2),
    )


def _output_links(model: Any) -> links.Links:
    kind = prediction_kind(model)
    if kind == "catboost.CatBoostRegressor":
        return _regression_links(model)
    if kind == "catboost.CatBoostClassifier":
        return _classification_links(model)
    return links.for_regression()  # the base class and the ranker give raw sums


def _mean_and_variance(raw: Array) -> Array:
    return np.stack([raw[..., 0], np.exp(2 * raw[..., 1])], axis=-1)


def _regression_links(model: Any) -> links.Links:
    by_name: dict[str, links.Link] = {
        "RawFormulaVal": links.identity,
        "Exponent": np.exp,
        "RMSEWithUncertainty": _mean_and_variance,
    }
    prediction_type = model._get_default_prediction_type()
    check_known("prediction type", [prediction_type], by_name)
    return links.for_regression(by_name[prediction_type])


def _classification_links(model: Any) -> links.Links:
    loss = model.get_all_params()["loss_function"].partition(":")[0]
    check_known("loss", [loss], _TWO_CLASS_LOSSES + _MULTICLASS_LOSSES)
    if loss in _TWO_CLASS_LOSSES and model.get_probability_threshold() != 0.5:
        raise Declined("the classifier has a probability threshold of its own")
    link = links.sigmoid if loss == "MultiClassOneVsAll" else links.logistic
    return links.for_classification(model.classes_, link)


READERS = {f"catboost.CatBoost{task}": read for task in ("", "Classifier", "Regressor", "Ranker")}
