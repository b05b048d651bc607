"""The reader for LightGBM, from its text format, which stops at the best iteration."""

import re
from collections import defaultdict
from typing import Any

import numpy as np

from permimp._algorithms import heads
from permimp._algorithms.trees.format import Ensemble
from permimp._algorithms.trees.inputs import (
    as_codes,
    category_columns,
    numbered,
    set_bits,
    tree_values,
)
from permimp._data import Table
from permimp._utils.arrays import Array
from permimp._utils.errors import Declined

_ZERO = float(np.float32(1e-35))  # LightGBM takes anything this small as 0
_NONE_IS_MISSING, _ZERO_IS_MISSING = 0, 1


def read(model: Any, table: Table) -> Ensemble:
    booster = getattr(model, "booster_", model)
    if booster.params.get("pred_early_stop"):
        raise Declined("the model stops its predictions early (pred_early_stop)")
    text = booster.model_to_string().partition("end of trees")[0]
    lines = defaultdict(list)
    for line in text.split("\n"):
        key, _, value = line.partition("=")
        lines[key].append(value)
    if "1" in lines["is_linear"]:
        raise Declined("the model has linear leaves (linear_tree)")

    def numbers(key: str, dtype: Any = int) -> Array:
        return np.fromstring(" ".join(filter(None, lines[key])), dtype=dtype, sep=" ")

    # A tree lists its splits and its leaves apart; here its leaves follow its splits.
    n_splits = numbers("num_leaves") - 1
    sizes = 2 * n_splits + 1
    is_split = np.repeat(np.tile([True, False], len(sizes)), np.c_[n_splits, n_splits + 1].ravel())

    def by_node(values: Array, fill: int = 0) -> Array:
        filled = np.full(len(is_split), fill, dtype=values.dtype)
        filled[is_split] = values
        return filled

    def children(key: str) -> Array:
        child = numbers(key)
        return by_node(np.where(child < 0, np.repeat(n_splits, n_splits) + ~child, child), -1)

    column, threshold = by_node(numbers("split_feature")), by_node(numbers("threshold", float))
    rule = by_node(numbers("decision_type"))
    by_category, default_left, missing = rule & 1 == 1, rule & 2 == 2, rule >> 2 & 3
    leaf = np.zeros((len(is_split), 1))
    leaf[~is_split, 0] = numbers("leaf_value", float)

    coded = np.unique(column[by_category])
    zeroed = np.unique(column[(missing == _ZERO_IS_MISSING) & ~by_category])

    def read_values(table: Table) -> Array:
        values = as_codes(_values(model, booster, table), coded)
        if len(zeroed):
            values = values.copy()
            is_zero = np.abs(values[:, zeroed]) <= _ZERO
            values[:, zeroed] = np.where(is_zero, np.nan, values[:, zeroed])
        return values

    width = int(lines["num_tree_per_iteration"][0])
    head = _head(model, "".join(lines["objective"]))
    if "average_output" in lines:
        head = _averaged(head, len(sizes) // width)
    return Ensemble(
        values=read_values(table),
        read_values=read_values,
        sizes=sizes,
        column=column,
        threshold=threshold,
        left=children("left_child"),
        right=children("right_child"),
        # Where training saw nothing missing, NaN counts as 0. In a category split it goes right.
        missing_left=np.where(missing == _NONE_IS_MISSING, threshold >= 0, default_left)
        & ~by_category,
        leaf=leaf,
        base=np.zeros(width),
        head=head,
        first_sum=np.arange(len(sizes)) % width,
        categories=_categories(lines, by_category, threshold),
    )


def _values(model: Any, booster: Any, table: Table) -> Array:
    """Category columns are coded by the levels of the training frame, in order of appearance."""
    levels = category_columns(table)
    if booster.pandas_categorical:
        levels = dict(zip(levels, booster.pandas_categorical, strict=True))
    # The Booster casts any array but one of float64 to float32. Before that, the estimators cast
    # an array of objects to float64. Frames and sparse matrices lose nothing.
    kept = (np.float64,) if model is booster else (np.float64, object)
    narrowed = isinstance(table.native, np.ndarray) and table.native.dtype not in kept
    codes = {j: numbered(known) for j, known in levels.items()}
    return tree_values(table, np.float32 if narrowed else float, codes)


def _categories(
    lines: dict[str, list[str]], by_category: Array, threshold: Array
) -> dict[int, Array]:
    """A category split's threshold is the number of its bit set within its tree."""
    nodes, categories = iter(np.flatnonzero(by_category).tolist()), {}
    for bounds, words in zip(lines["cat_boundaries"], lines["cat_threshold"], strict=True):
        sets = np.split(np.array(words.split(), dtype=np.uint32), [*map(int, bounds.split())][1:-1])
        for _, node in zip(sets, nodes, strict=False):
            categories[node] = set_bits(sets[int(threshold[node])])
    return categories


def _head(model: Any, objective: str) -> heads.Head:
    name, *options = objective.split() or [""]
    slope = float(match[1]) if (match := re.search(r"sigmoid:(\S+)", objective)) else 1.0
    link: heads.Link = heads.identity
    if name in ("binary", "multiclassova", "cross_entropy"):
        link = lambda raw: heads.sigmoid(slope * raw)  # noqa: E731
    elif name in ("poisson", "gamma", "tweedie"):
        link = np.exp
    elif name == "multiclass":
        link = heads.softmax
    elif "sqrt" in options:
        link = lambda raw: raw * np.abs(raw)  # noqa: E731
    if not hasattr(model, "classes_"):
        return heads.regression_head(link)
    if link is heads.identity:
        raise Declined("the classifier's objective gives no probabilities")
    return heads.classification_head(model.classes_, heads.with_both_classes(link))


def _averaged(head: heads.Head, count: int) -> heads.Head:
    """In random forest mode, all but the raw score is taken from the mean of the trees."""
    averaged = head.on(lambda sums: sums / count)
    raw_score = {name: link for name, link in head.links.items() if name == "decision_function"}
    return heads.Head(averaged.links | raw_score, averaged.margins)


READERS = {
    f"lightgbm.{name}": read
    for name in ("Booster", "LGBMClassifier", "LGBMRegressor", "LGBMRanker")
}
