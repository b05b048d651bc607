"""The reader for XGBoost, from its binary JSON format."""

import json
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from scipy.special import logit

from permimp._algorithms import heads
from permimp._algorithms.trees.binary import load_ubjson
from permimp._algorithms.trees.format import Ensemble
from permimp._algorithms.trees.inputs import category_columns, numbered, tree_values
from permimp._data import Table
from permimp._models.kinds import prediction_kind
from permimp._utils.arrays import Array
from permimp._utils.errors import Declined

_LOGISTIC = ("binary:logistic", "reg:logistic")
_LOGGED = ("count:poisson", "reg:gamma", "reg:tweedie", "survival:cox", "survival:aft")


def read(model: Any, table: Table) -> Ensemble:
    booster = model.get_booster() if hasattr(model, "get_booster") else model
    learner = load_ubjson(bytes(booster.save_raw("ubj")))["learner"]
    body = learner["gradient_booster"]
    if body["name"] == "gblinear":
        raise Declined("the booster is linear")
    forest = body.get("gbtree", body)["model"]
    trees = forest["trees"]
    # The scikit-learn classes stop at the best iteration, and Booster.predict does not.
    if booster is not model and "best_iteration" in learner["attributes"]:
        trees = trees[: forest["iteration_indptr"][model.best_iteration + 1]]
    if any(int(tree["tree_param"]["size_leaf_vector"]) > 1 for tree in trees):
        raise Declined("the model has vector leaves (multi_output_tree)")

    def joined(key: str, dtype: Any = int) -> Array:
        return np.concatenate([tree[key] for tree in trees], dtype=dtype, casting="unsafe")

    sizes = np.array([len(tree["left_children"]) for tree in trees])
    left, right = joined("left_children"), joined("right_children")
    columns = _find_columns(model, table)
    column = columns.take(joined("split_indices"), mode="clip")  # a pruned node has none
    condition = joined("split_conditions", np.float32)
    missing_left, categories = joined("default_left", bool), _categories(trees, sizes)
    listed = [*categories]  # XGBoost sends a set's members to the right
    left[listed], right[listed] = right[listed], left[listed]
    missing_left[listed] = ~missing_left[listed]
    dart = np.repeat(body.get("weight_drop", [1.0] * len(trees))[: len(trees)], sizes)

    objective, settings = learner["objective"]["name"], learner["learner_model_param"]
    width = max(int(settings["num_class"]), int(settings.get("num_target", 1)))
    base = np.broadcast_to(json.loads(settings["base_score"]), width).astype(float)
    base = logit(base) if objective in _LOGISTIC else np.log(base) if objective in _LOGGED else base
    read_values = partial(
        _values,
        model,
        stored=forest.get("cats", {}),  # since 3.1, the training levels set the codes
        columns=columns,
        coded=np.unique(column[listed]),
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
        leaf=np.where(left < 0, condition * dart, 0)[:, None],
        base=base,
        head=_head(model, objective, width),
        first_sum=np.array(forest["tree_info"][: len(trees)]),
        categories=categories,
        rounding=float(np.finfo(np.float32).eps),
    )


def _categories(trees: list[dict[str, Any]], sizes: Array) -> dict[int, Array]:
    return {
        int(root + node): tree["categories"][start : start + size]
        for tree, root in zip(trees, np.cumsum(sizes) - sizes, strict=True)
        for node, start, size in zip(
            *(tree[f"categories_{part}"] for part in ("nodes", "segments", "sizes")), strict=True
        )
        if tree["left_children"][node] >= 0
    }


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
    levels = {j: numbered(()) for j in {*range(table.n_columns)} - {*columns.tolist()}}
    for j, given in category_columns(table).items():
        if j not in levels and stored.get("enc"):
            levels[j] = _recode(given, stored, int(columns.searchsorted(j)), _is_pandas(table))
        elif j not in levels:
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

    It joins the names of pandas levels as UTF-8, but cuts them apart by their lengths in
    characters. Past a character that is not ASCII, a name is then a stretch of other names' bytes,
    and two may be equal. The first in XGBoost's sorted order is the one that it finds.
    """
    known = stored["enc"][feature]
    if "offsets" not in known:
        return numbered(np.asarray(known["values"]).tolist())
    text = np.asarray(known["values"]).astype(np.uint8).tobytes()
    names = [text[start:stop] for start, stop in pairwise(known["offsets"])]
    order = stored["sorted_idx"][stored["feature_segments"][feature] :][: len(names)]
    code_of = {names[code]: int(code) for code in order[::-1]}
    keys = [level if isinstance(level, bytes) else str(level).encode() for level in levels]
    if is_pandas and not code_of.keys() >= {*keys}:
        text = b"".join(keys)
        keys = [text[start:stop] for start, stop in pairwise([0, *accumulate(map(len, levels))])]
    return {level: code_of[key] for level, key in zip(levels, keys, strict=True) if key in code_of}


def _head(model: Any, objective: str, width: int) -> heads.Head:
    if objective in ("binary:hinge", "binary:logitraw"):
        raise Declined(f"it does not know the objective {objective}")
    multiclass = objective.startswith("multi:")
    if hasattr(model, "classes_"):
        if not multiclass and (width > 1 or objective not in _LOGISTIC):
            raise Declined("it does not know this classifier's objective, or its several labels")
        return heads.classification_head(model.classes_)
    if objective == "multi:softmax":
        return heads.classification_head(np.arange(width, dtype=np.float32), None)
    if objective in _LOGISTIC or multiclass:
        return heads.regression_head(heads.softmax if multiclass else heads.sigmoid)
    return heads.regression_head(np.exp if objective in _LOGGED else heads.identity)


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
