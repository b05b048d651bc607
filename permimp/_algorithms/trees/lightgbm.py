"""The reader for LightGBM, from its text format, which stops at the best iteration."""

from collections import defaultdict
from typing import Any

import numpy as np

from permimp._algorithms import links
from permimp._algorithms.trees.format import Ensemble, listed_categories
from permimp._algorithms.trees.inputs import (
    category_columns,
    check_known,
    numbered,
    set_bits,
    tree_values,
)
from permimp._data import Table
from permimp._models.model import RAW_SCORE
from permimp._utils.arrays import Array
from permimp._utils.errors import Declined

_FIELDS = (
    "tree version num_class num_tree_per_iteration label_index max_feature_idx objective "
    "average_output feature_names monotone_constraints feature_infos tree_sizes "
    "Tree num_leaves num_cat split_feature split_gain threshold decision_type left_child "
    "right_child leaf_value leaf_weight leaf_count internal_value internal_weight internal_count "
    "cat_boundaries cat_threshold is_linear shrinkage"
)
_VERSIONS = ("v3", "v4")

# A split's ``decision_type`` has two flags, and above them what counts as missing.
_BY_CATEGORY = 1
_DEFAULT_LEFT = 2
_TO_MISSING = 2  # a shift
_NONE_IS_MISSING, _ZERO_IS_MISSING, _NAN_IS_MISSING = range(3)
_ZERO = float(np.float32(1e-35))  # LightGBM takes anything this small as 0

_LOGISTIC = ("binary", "multiclassova", "cross_entropy")
_LOGGED = ("poisson", "gamma", "tweedie")
_PLAIN = (
    *("regression", "regression_l1", "huber", "fair", "quantile", "mape"),
    *("lambdarank", "rank_xendcg", "custom"),
)
_OBJECTIVE_OPTIONS = ("sigmoid", "num_class", "sqrt")


def read(model: Any, table: Table) -> Ensemble:
    booster = getattr(model, "booster_", model)
    options = booster.params if model is booster else booster.params | model.get_params()
    if options.get("pred_early_stop"):
        raise Declined("the model stops its predictions early (pred_early_stop)")
    lines = _read_lines(booster)

    def numbers(key: str, dtype: Any = int) -> Array:
        return np.fromstring(" ".join(filter(None, lines[key])), dtype=dtype, sep=" ")

    # A tree lists its splits and its leaves apart; here its leaves follow its splits.
    n_splits = numbers("num_leaves") - 1
    n_trees = len(n_splits)
    is_split = np.repeat(np.tile([True, False], n_trees), np.c_[n_splits, n_splits + 1].ravel())

    def by_node(values: Array, fill: int = 0) -> Array:
        filled = np.full(len(is_split), fill, dtype=values.dtype)
        filled[is_split] = values
        return filled

    def children(key: str) -> Array:
        child = numbers(key)  # -1 is the tree's first leaf, -2 its second, and so on
        first_leaf = np.repeat(n_splits, n_splits)
        return by_node(np.where(child < 0, first_leaf + ~child, child), fill=-1)

    column = by_node(numbers("split_feature"))
    threshold = by_node(numbers("threshold", float))
    rule = by_node(numbers("decision_type"))
    by_category = rule & _BY_CATEGORY != 0
    missing = rule >> _TO_MISSING
    if missing.min() < _NONE_IS_MISSING or missing.max() > _NAN_IS_MISSING:
        raise Declined("it does not know one of the trees' kinds of split")
    # Where training saw nothing missing, NaN counts as 0. In a category split it goes right.
    missing_left = np.where(missing == _NONE_IS_MISSING, threshold >= 0, rule & _DEFAULT_LEFT != 0)
    missing_left &= ~by_category

    coded = np.unique(column[by_category])
    zeroed = np.unique(column[(missing == _ZERO_IS_MISSING) & ~by_category])

    def read_values(table: Table) -> Array:
        values = _values(model, booster, table)
        if len(coded) or len(zeroed):
            values = values.copy(order="K")
            values[:, coded] = np.trunc(values[:, coded])
            is_zero = np.abs(values[:, zeroed]) <= _ZERO
            values[:, zeroed] = np.where(is_zero, np.nan, values[:, zeroed])
        return values

    n_sums = int(lines["num_tree_per_iteration"][0])
    output_links = _output_links(model, "".join(lines["objective"]))
    if "average_output" in lines:
        output_links = _averaged(output_links, n_trees // n_sums)
    return Ensemble(
        values=read_values(table),
        read_values=read_values,
        sizes=2 * n_splits + 1,
        column=column,
        threshold=threshold,
        left=children("left_child"),
        right=children("right_child"),
        missing_left=missing_left,
        leaf=numbers("leaf_value", float)[:, None],
        base=np.zeros(n_sums),
        output_links=output_links,
        first_sum=np.arange(n_trees) % n_sums,
        categories=listed_categories(_left_codes(lines, by_category, threshold)),
    )


def _read_lines(booster: Any) -> dict[str, list[str]]:
    """Collect the values of the lines ``key=value``, for each key, over all the trees."""
    text = booster.model_to_string().partition("end of trees")[0]
    lines = defaultdict(list)
    for line in filter(None, text.split("\n")):
        key, _, value = line.partition("=")
        lines[key].append(value)
    if "1" in lines["is_linear"]:
        raise Declined("the model has linear leaves (linear_tree)")
    check_known("field", lines, _FIELDS.split())
    check_known("version of the format", lines["version"], _VERSIONS)
    return lines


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


def _left_codes(
    lines: dict[str, list[str]], by_category: Array, threshold: Array
) -> dict[int, Array]:
    """A category split's threshold is the number of its bit set within its tree."""
    nodes = iter(np.flatnonzero(by_category).tolist())
    left_codes = {}
    for bounds, words in zip(lines["cat_boundaries"], lines["cat_threshold"], strict=True):
        edges = [int(bound) for bound in bounds.split()]
        sets = np.split(np.array(words.split(), dtype=np.uint32), edges[1:-1])
        for _ in sets:  # the tree has one split for each set
            node = next(nodes)
            left_codes[node] = set_bits(sets[int(threshold[node])])
    return left_codes


def _output_links(model: Any, objective: str) -> links.Links:
    """``objective`` is a name with options, such as "binary sigmoid:1"."""
    name, *words = objective.split() or ["custom"]
    options = dict(word.partition(":")[::2] for word in words)
    check_known("option of the objective", options, _OBJECTIVE_OPTIONS)
    link = _link(name, options)
    if not hasattr(model, "classes_"):
        return links.for_regression(link)
    if name not in (*_LOGISTIC, "multiclass"):
        raise Declined("the classifier's objective gives no probabilities")
    return links.for_classification(model.classes_, links.with_both_classes(link))


def _link(objective: str, options: dict[str, str]) -> links.Link:
    if objective in _LOGISTIC:
        slope = float(options.get("sigmoid", 1))
        return lambda raw: links.sigmoid(slope * raw)
    if objective in _LOGGED:
        return np.exp
    if objective == "multiclass":
        return links.softmax
    if objective == "cross_entropy_lambda":
        return lambda raw: np.logaddexp(0, raw)
    check_known("objective", [objective], _PLAIN)
    if "sqrt" in options:
        return lambda raw: raw * np.abs(raw)
    return links.identity


def _averaged(output_links: links.Links, n_iterations: int) -> links.Links:
    """In random forest mode, all but ``decision_function`` comes from the mean of the trees."""

    def mean(sums: Array) -> Array:
        return sums / n_iterations

    averaged = output_links.on(mean)
    by_name = averaged.by_method | {RAW_SCORE: mean}
    if "decision_function" in by_name:
        by_name["decision_function"] = links.identity
    return links.Links(by_name, averaged.to_boundary)


READERS = {
    f"lightgbm.{name}": read
    for name in ("Booster", "LGBMClassifier", "LGBMRegressor", "LGBMRanker")
}
