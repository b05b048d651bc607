"""The reader for XGBoost, which saves a model as Universal Binary JSON."""

import json
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from struct import Struct
from typing import Any

import numpy as np
from scipy.special import logit

from permimp._algorithms import links
from permimp._algorithms.trees.format import Ensemble, listed_categories
from permimp._algorithms.trees.inputs import category_columns, check_known, numbered, tree_values
from permimp._data import Table
from permimp._models.wrappers import prediction_kind
from permimp._utils.arrays import Array
from permimp._utils.errors import Declined

_LOGISTIC = ("binary:logistic", "reg:logistic")
_LOGGED = ("count:poisson", "reg:gamma", "reg:tweedie", "survival:cox", "survival:aft")
_MULTICLASS = ("multi:softmax", "multi:softprob")
_PLAIN = (
    *("reg:squarederror", "reg:linear", "reg:squaredlogerror", "reg:pseudohubererror"),
    *("reg:absoluteerror", "reg:quantileerror", "reg:expectileerror"),
    *("rank:ndcg", "rank:pairwise", "rank:map"),
)
_SORTS_QUANTILES = [3, 4]  # from this version on

# The fields of each part of the model.
_LEARNER = "attributes feature_names feature_types gradient_booster learner_model_param objective"
_SETTINGS = "base_score boost_from_average num_class num_feature num_target"
_BOOSTER = "name model gbtree weight_drop"
_FOREST = "cats gbtree_model_param iteration_indptr tree_info trees weight_drop"
_TREE = (
    "base_weights categories categories_nodes categories_segments categories_sizes default_left id "
    "left_children loss_changes parents right_children split_conditions split_indices split_type "
    "sum_hessian tree_param"
)
_SPLIT_TYPES = (0, 1)  # by a threshold, and by categories

# In Universal Binary JSON, each value starts with one letter that marks its type.
_CODES = {"i": ">b", "U": ">B", "I": ">h", "l": ">i", "L": ">q", "d": ">f", "D": ">d"}
_NUMBERS = {ord(marker): Struct(code) for marker, code in _CODES.items()}
_DTYPES = {ord(marker): np.dtype(code) for marker, code in _CODES.items()}
_CONSTANTS = {ord("T"): True, ord("F"): False, ord("Z"): None}
_OBJECT = ord("{")
_END_OBJECT = ord("}")
_ARRAY = ord("[")
_STRING = ord("S")
_TYPED = ord("$")
_COUNTED = ord("#")


def read(model: Any, table: Table) -> Ensemble:
    booster = model.get_booster() if hasattr(model, "get_booster") else model
    document = load_ubjson(bytes(booster.save_raw("ubj")))
    learner = document["learner"]
    forest = _checked_forest(learner)
    trees = forest["trees"]
    # The scikit-learn classes stop at the best iteration, and Booster.predict does not.
    if booster is not model and "best_iteration" in learner["attributes"]:
        trees = trees[: forest["iteration_indptr"][model.best_iteration + 1]]

    def joined(key: str, dtype: Any = int) -> Array:
        return np.concatenate([tree[key] for tree in trees], dtype=dtype, casting="unsafe")

    check_known("kind of split", np.flatnonzero(np.bincount(joined("split_type"))), _SPLIT_TYPES)
    sizes = np.array([len(tree["left_children"]) for tree in trees])
    left = joined("left_children")
    right = joined("right_children")
    missing_left = joined("default_left", bool)
    condition = joined("split_conditions", np.float32)  # a split's threshold, or a leaf's value
    columns = _find_columns(model, table)
    column = columns.take(joined("split_indices"), mode="clip")  # a pruned node has none

    # XGBoost sends the listed categories to the right, so those splits are mirrored.
    listed = _listed_codes(trees, sizes)
    mirrored = [*listed]
    left[mirrored], right[mirrored] = right[mirrored], left[mirrored]
    missing_left[mirrored] = ~missing_left[mirrored]

    # Dropout gives each tree a weight. Older versions keep them outside the forest.
    weights = forest.get("weight_drop", learner["gradient_booster"].get("weight_drop", ()))
    weights = np.array(weights[: len(trees)] if len(weights) else np.ones(len(trees)), float)
    leaf = (condition * np.repeat(weights, sizes))[left < 0]

    objective = learner["objective"]["name"]
    base = _base(learner["learner_model_param"], objective)
    read_values = partial(
        _values,
        model,
        stored=forest.get("cats", {}),  # since 3.1, the training levels set the codes
        columns=columns,
        coded=np.unique(column[mirrored]),
    )
    return Ensemble(
        values=read_values(table),
        read_values=read_values,
        sizes=sizes,
        column=column,
        threshold=np.nextafter(condition, np.float32(-np.inf)),  # left means strictly below
        left=left,
        right=right,
        missing_left=missing_left,
        leaf=leaf[:, None],
        base=base,
        output_links=_output_links(model, objective, len(base), version=list(document["version"])),
        first_sum=np.array(forest["tree_info"][: len(trees)]),
        categories=listed_categories(listed),
        rounding=float(np.finfo(np.float32).eps),
    )


def _checked_forest(learner: dict[str, Any]) -> dict[str, Any]:
    """Return the part that holds the trees, or decline a model of another form."""
    body = learner["gradient_booster"]
    if body["name"] == "gblinear":
        raise Declined("the booster is linear")
    check_known("booster", [body["name"]], ("gbtree", "dart"))
    forest = body.get("gbtree", body)["model"]
    trees = forest["trees"]
    if any(int(tree["tree_param"]["size_leaf_vector"]) > 1 for tree in trees):
        raise Declined("the model has vector leaves (multi_output_tree)")
    check_known("field", learner, _LEARNER.split())
    check_known("field", learner["learner_model_param"], _SETTINGS.split())
    check_known("field", body, _BOOSTER.split())
    check_known("field", forest, _FOREST.split())
    check_known("node field", set().union(*trees), _TREE.split())
    return forest


def _base(settings: dict[str, str], objective: str) -> Array:
    """The model stores its starting point as a prediction, so the link is undone."""
    n_sums = max(int(settings["num_class"]), int(settings.get("num_target", 1)))
    base = np.broadcast_to(json.loads(settings["base_score"]), n_sums).astype(float)
    if objective in _LOGISTIC:
        return logit(base)
    return np.log(base) if objective in _LOGGED else base


def _listed_codes(trees: list[dict[str, Any]], sizes: Array) -> dict[int, Array]:
    listed = {}
    for tree, root in zip(trees, np.cumsum(sizes) - sizes, strict=True):
        parts = tree["categories_nodes"], tree["categories_segments"], tree["categories_sizes"]
        for node, start, size in zip(*parts, strict=True):
            if tree["left_children"][node] >= 0:  # it was not pruned
                listed[int(root + node)] = tree["categories"][start : start + size]
    return listed


def _find_columns(model: Any, table: Table) -> Array:
    """Return each feature's position in X. The ranker drops a pandas frame's column of queries."""
    if prediction_kind(model) == "xgboost.XGBRanker" and _is_pandas(table):
        return np.flatnonzero([name != "qid" for name in table.names])
    return np.arange(table.n_columns)


def _is_pandas(table: Table) -> bool:
    return hasattr(table.native, "iloc")


def _values(
    model: Any, table: Table, stored: dict[str, Any], columns: Array, coded: Array
) -> Array:
    """What a sparse matrix does not store is missing, as is the model's own marker."""
    unused = {*range(table.n_columns)} - {*columns.tolist()}
    levels: dict[int, dict[Any, int]] = {j: {} for j in unused}  # they may hold text
    for j, given in category_columns(table).items():
        if j in unused:
            continue
        if stored.get("enc"):
            levels[j] = _recode(given, stored, int(columns.searchsorted(j)), _is_pandas(table))
        else:
            levels[j] = numbered(given)
    values = tree_values(table, np.float32, levels, absent=np.nan)
    marker = getattr(model, "missing", None)
    if len(coded) or (marker is not None and not np.isnan(marker)):
        values = np.where(values == np.float32(marker), np.float32(np.nan), values)
        values[:, coded] = np.floor(values[:, coded])  # a negative code is in no set
    return values


def _recode(
    levels: Sequence[Any], stored: dict[str, Any], feature: int, is_pandas: bool
) -> dict[Any, int]:
    """Give each level the code of the training level that XGBoost takes it for.

    Before version 3.4, XGBoost joins the names of pandas levels as UTF-8 bytes, but cuts them
    apart by their lengths in characters. So all names from the first one that is not ASCII are cut
    in the wrong places, and two may come out equal. It then finds the first in its sorted order.
    """
    known = stored["enc"][feature]
    if "offsets" not in known:
        return numbered(np.asarray(known["values"]).tolist())
    joined_names = known["utf8_bytes" if "utf8_bytes" in known else "values"]  # renamed in 3.5
    text = np.asarray(joined_names).astype(np.uint8).tobytes()
    names = [text[start:stop] for start, stop in pairwise(known["offsets"])]
    order = stored["sorted_idx"][stored["feature_segments"][feature] :][: len(names)]
    code_of = {names[code]: int(code) for code in order[::-1]}
    keys = [level if isinstance(level, bytes) else str(level).encode() for level in levels]
    if is_pandas and not code_of.keys() >= {*keys}:
        text = b"".join(keys)
        keys = [text[start:stop] for start, stop in pairwise([0, *accumulate(map(len, levels))])]
    return {level: code_of[key] for level, key in zip(levels, keys, strict=True) if key in code_of}


def _output_links(model: Any, objective: str, n_sums: int, version: list[int]) -> links.Links:
    check_known("objective", [objective], (*_LOGISTIC, *_LOGGED, *_MULTICLASS, *_PLAIN))
    if hasattr(model, "classes_"):
        if objective not in _MULTICLASS and (n_sums > 1 or objective not in _LOGISTIC):
            raise Declined("it does not know this classifier's objective, or its several labels")
        return links.for_classification(model.classes_)
    if objective == "multi:softmax":
        return links.for_classification(np.arange(n_sums, dtype=np.float32), probabilities=None)
    if objective == "multi:softprob":
        return links.for_regression(links.softmax)
    if objective in _LOGISTIC:
        return links.for_regression(links.sigmoid)
    if objective in _LOGGED:
        return links.for_regression(np.exp)
    if objective == "reg:expectileerror" and n_sums > 1:
        raise Declined("it does not know how the model combines several expectiles")
    if objective == "reg:quantileerror" and version >= _SORTS_QUANTILES:
        return links.for_regression(np.sort)  # so that a row's quantiles cannot cross
    return links.for_regression()


def load_ubjson(data: bytes) -> Any:
    """Parse Universal Binary JSON whose arrays have counts. Typed arrays become NumPy arrays."""
    return _value(data, 0)[0]


def _number(data: bytes, at: int) -> tuple[Any, int]:
    """Return the number at a position, and the position after it."""
    form = _NUMBERS[data[at]]
    return form.unpack_from(data, at + 1)[0], at + 1 + form.size


def _value(data: bytes, at: int) -> tuple[Any, int]:
    """Return the value at a position, and the position after it."""
    marker = data[at]
    at += 1
    if marker == _ARRAY and data[at] == _TYPED:  # then come the type, "#" and the count
        dtype = _DTYPES[data[at + 1]]
        size, at = _number(data, at + 3)
        return np.frombuffer(data, dtype, size, at), at + size * dtype.itemsize
    if marker == _ARRAY and data[at] == _COUNTED:
        size, at = _number(data, at + 1)
        items = []
        for _ in range(size):
            item, at = _value(data, at)
            items.append(item)
        return items, at
    if marker == _OBJECT:
        fields = {}
        while data[at] != _END_OBJECT:
            size, start = _number(data, at)
            name = data[start : start + size].decode()
            fields[name], at = _value(data, start + size)
        return fields, at + 1
    if marker == _STRING:
        size, at = _number(data, at)
        return data[at : at + size].decode(), at + size
    if marker in _CONSTANTS:
        return _CONSTANTS[marker], at
    return _number(data, at - 1)


READERS = {
    f"xgboost.{name}": read
    for name in (
        "Booster",
        "XGBClassifier",
        "XGBRegressor",
        "XGBRFClassifier",
        "XGBRFRegressor",
        "XGBRanker",
    )
}
