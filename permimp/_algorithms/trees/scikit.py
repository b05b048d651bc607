"""Readers for scikit-learn's trees, forests and boosting."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from permimp._algorithms import heads
from permimp._algorithms.checked import MODEL_LOCK
from permimp._algorithms.trees.format import Ensemble
from permimp._algorithms.trees.inputs import set_bits, tree_values
from permimp._data import Table
from permimp._utils.arrays import Array
from permimp._utils.errors import Declined


def join_trees(
    trees: Sequence[Any],
    table: Table,
    leaf: Array,
    head: heads.Head,
    columns: Sequence[Array] | None = None,
    **fields: Any,
) -> Ensemble:
    """Lay ``tree_`` objects end to end. ``columns`` are those that each tree sees, if not all."""

    def joined(name: str, dtype: Any) -> Array:
        parts = [getattr(tree, name) for tree in trees]
        return np.concatenate(parts, dtype=dtype, casting="unsafe")

    values, sizes = tree_values(table, np.float32), np.array([tree.node_count for tree in trees])
    column = joined("feature", np.int32)
    if columns is not None:
        column = np.array(columns)[np.repeat(np.arange(len(trees)), sizes), column.clip(min=0)]
    return Ensemble(
        values=values,
        sizes=sizes,
        column=column,
        threshold=joined("threshold", float),
        left=joined("children_left", np.int32),
        right=joined("children_right", np.int32),
        missing_left=joined("missing_go_to_left", bool),
        read_values=partial(tree_values, dtype=np.float32),
        leaf=leaf,
        head=head,
        **{"base": np.zeros(leaf.shape[1]), **fields},
    )


def read_forest(model: Any, table: Table) -> Ensemble:
    trees = [tree.tree_ for tree in getattr(model, "estimators_", [model])]
    count, classes = len(trees), getattr(model, "classes_", None)
    if classes is None:
        leaf, head = np.concatenate([tree.value[:, :, 0] for tree in trees]), mean_head(count)
    elif isinstance(classes, list):
        real = np.arange(trees[0].max_n_classes) < np.array([*map(len, classes)])[:, None]
        leaf = np.concatenate([tree.value[:, real] for tree in trees])
        head = _several_votes(classes, count)
    else:
        leaf, head = mean_of_shares([tree.value[:, 0] for tree in trees], classes)
    return join_trees(trees, table, leaf, head)


def mean_head(count: int) -> heads.Head:
    return heads.regression_head(lambda sums: sums / count)


def mean_of_shares(shares: list[Array], classes: Array) -> tuple[Array, heads.Head]:
    """Return the leaves and the head of trees that vote, each with its nodes × classes."""
    count = len(shares)
    if len(classes) != 2:
        return np.concatenate(shares), _vote(classes, count)
    head = _vote(classes, count).on(lambda second: np.concatenate([count - second, second], -1))
    return np.concatenate([share[:, 1:] for share in shares]), head


def _vote(classes: Array, count: int) -> heads.Head:
    links = {
        "predict": lambda sums: classes.take(sums.argmax(axis=-1)),
        "predict_proba": lambda sums: sums / count,
    }
    return heads.Head(links, {"predict": heads.lead})


def _several_votes(classes: list[Array], count: int) -> heads.Head:
    edges = np.cumsum([*map(len, classes)])[:-1]

    def predict(sums: Array) -> Array:
        parts = zip(classes, np.split(sums, edges, axis=-1), strict=True)
        return np.stack([labels[part.argmax(axis=-1)] for labels, part in parts], axis=-1)

    def margin(sums: Array) -> Array:
        return np.min([heads.lead(part) for part in np.split(sums, edges, axis=-1)], axis=0)

    links = {"predict": predict, "predict_proba": lambda sums: sums / count}
    return heads.Head(links, {"predict": margin})


def read_isolation_forest(model: Any, table: Table) -> Ensemble:
    """The sum is a row's depth in all the trees, and a shallow row is an outlier."""
    from sklearn.ensemble._iforest import _average_path_length

    trees, offset = [tree.tree_ for tree in model.estimators_], model.offset_
    usual = len(trees) * _average_path_length([model.max_samples_])[0]
    if not usual:
        raise Declined("each tree was grown on one row")
    depth = np.concatenate(model._decision_path_lengths)
    depth = depth + np.concatenate(model._average_path_length_per_tree) - 1.0

    def score(sums: Array) -> Array:
        return -(2 ** (-sums[..., 0] / usual))

    links = {
        "score_samples": score,
        "decision_function": lambda sums: score(sums) - offset,
        "predict": lambda sums: np.where(score(sums) < offset, -1, 1),
    }
    margins = {"predict": lambda sums: np.abs(sums[..., 0] + usual * np.log2(-offset))}
    columns = model.estimators_features_ if trees[0].n_features < table.n_columns else None
    return join_trees(trees, table, depth[:, None], heads.Head(links, margins), columns)


def read_boosting(model: Any, table: Table) -> Ensemble:
    if model.init not in (None, "zero"):
        raise Declined("the boosting starts from a model of its own (init)")
    trees = [tree.tree_ for tree in model.estimators_.ravel()]
    head = heads.regression_head()
    if hasattr(model, "classes_"):
        scale = 2 if model.loss == "exponential" else 1
        head = heads.classification_head(model.classes_, lambda raw: heads.logistic(scale * raw))
    return join_trees(
        trees,
        table,
        model.learning_rate * np.concatenate([tree.value[:, 0] for tree in trees]),
        head,
        base=model._raw_predict_init(np.zeros((1, table.n_columns), dtype=np.float32))[0],
        first_sum=np.arange(len(trees)) % model.estimators_.shape[1],
    )


def read_histogram_boosting(model: Any, table: Table) -> Ensemble:
    trees = [tree for stage in model._predictors for tree in stage]
    sizes = np.array([len(tree.nodes) for tree in trees])
    nodes = np.frombuffer(b"".join(tree.nodes.tobytes() for tree in trees), trees[0].nodes.dtype)
    sources, categories = None, {}

    def read_values(table: Table) -> Array:
        if model.is_categorical_ is None:
            return tree_values(table, float)
        # The model codes its categories, makes unknown ones NaN, and puts those columns first.
        with MODEL_LOCK:
            return model._preprocess_X(table.rows(), reset=False)

    if model.is_categorical_ is not None:
        sources = np.argsort(~model.is_categorical_, kind="stable")
        tree_of = np.repeat(np.arange(len(trees)), sizes)
        for k in np.flatnonzero(nodes["is_categorical"] & (nodes["is_leaf"] == 0)).tolist():
            categories[k] = set_bits(trees[tree_of[k]].raw_left_cat_bitsets[nodes["bitset_idx"][k]])
    if hasattr(model, "classes_"):
        head = heads.classification_head(model.classes_)
    else:
        head = heads.regression_head(
            np.exp if model.loss in ("poisson", "gamma") else heads.identity
        )
    return Ensemble(
        values=read_values(table),
        read_values=read_values,
        sizes=sizes,
        column=nodes["feature_idx"],
        threshold=nodes["num_threshold"],
        left=np.where(nodes["is_leaf"], -1, nodes["left"].astype(int)),
        right=nodes["right"].astype(int),
        missing_left=nodes["missing_go_to_left"],
        leaf=nodes["value"][:, None],
        base=model._baseline_prediction.ravel(),
        head=head,
        first_sum=np.arange(len(trees)) % model.n_trees_per_iteration_,
        categories=categories,
        sources=sources,
    )


READERS = {
    f"sklearn.{family}{task}": reader
    for family, reader in (
        ("DecisionTree", read_forest),
        ("ExtraTree", read_forest),
        ("RandomForest", read_forest),
        ("ExtraTrees", read_forest),
        ("GradientBoosting", read_boosting),
        ("HistGradientBoosting", read_histogram_boosting),
    )
    for task in ("Classifier", "Regressor")
} | {
    "sklearn.IsolationForest": read_isolation_forest,
    "imblearn.BalancedRandomForestClassifier": read_forest,
}
