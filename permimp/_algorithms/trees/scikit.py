"""Readers for scikit-learn's trees, forests and boosting."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from permimp._algorithms import links
from permimp._algorithms.checked import MODEL_LOCK
from permimp._algorithms.trees.categories import listed_categories
from permimp._algorithms.trees.format import Ensemble
from permimp._algorithms.trees.inputs import check_known, set_bits, tree_values
from permimp._algorithms.trees.scikit_nodes import join_trees
from permimp._data import Table
from permimp._models.wrappers import kind_of
from permimp._utils.arrays import Array
from permimp._utils.errors import Declined

_REGRESSION_LOSSES = ("squared_error", "absolute_error", "huber", "quantile")
_LOG_ODDS_SCALE = {"log_loss": 1, "exponential": 2}  # by the classifier's loss

_HISTOGRAM_FIELDS = (
    "value count feature_idx num_threshold missing_go_to_left left right gain depth is_leaf "
    "bin_threshold is_categorical bitset_idx"
)
_REGRESSION_LINKS: dict[str, links.Link] = {
    "sklearn.IdentityLink": links.identity,
    "sklearn.LogLink": np.exp,
}
_CLASSIFICATION_LINKS = ("sklearn.LogitLink", "sklearn.MultinomialLogit")


def read_forest(model: Any, table: Table) -> Ensemble:
    """A single tree is a forest of one."""
    members = getattr(model, "estimators_", [model])
    classes = getattr(model, "classes_", None)
    if classes is None:
        return mean_of_values(members, table, forest=model)
    if isinstance(classes, list):
        return _several_targets(members, table, model)

    def shares(position: int, leaves: Array) -> Array:
        return members[position].tree_.value[:, 0].take(leaves, axis=0)

    return mean_of_shares(members, table, shares, classes, forest=model)


def mean_of_values(members: Sequence[Any], table: Table, **options: Any) -> Ensemble:
    """Join regression trees whose mean is the prediction. ``options`` go to ``join_trees``."""

    def values(position: int, leaves: Array) -> Array:
        return members[position].tree_.value[:, :, 0].take(leaves, axis=0)

    return join_trees(members, table, values, mean_links(len(members)), **options)


def mean_links(n_trees: int) -> links.Links:
    return links.for_regression(lambda sums: sums / n_trees)


def mean_of_shares(
    members: Sequence[Any],
    table: Table,
    shares: Callable[[int, Array], Array],
    classes: Array,
    **options: Any,
) -> Ensemble:
    """Join trees that vote. ``shares`` gives the leaves × classes of one of them."""
    n_trees = len(members)
    by_name = {
        "predict": lambda sums: classes.take(sums.argmax(axis=-1)),
        "predict_proba": lambda sums: sums / n_trees,
    }
    output_links = links.Links(by_name, {"predict": links.lead})
    if len(classes) != 2:
        return join_trees(members, table, shares, output_links, **options)

    # Of two classes, the first has whatever the second leaves. That halves the sums.
    def second_share(position: int, leaves: Array) -> Array:
        return shares(position, leaves)[:, 1:]

    output_links = output_links.on(
        lambda second: np.concatenate([n_trees - second, second], axis=-1)
    )
    return join_trees(members, table, second_share, output_links, **options)


def _several_targets(members: Sequence[Any], table: Table, model: Any) -> Ensemble:
    """The sums are the votes for each target's classes, side by side."""
    classes = model.classes_
    counts = np.array([*map(len, classes)])
    edges = np.cumsum(counts)[:-1]
    is_class = np.arange(counts.max()) < counts[:, None]  # a tree pads all targets to one length

    def shares(position: int, leaves: Array) -> Array:
        return members[position].tree_.value[leaves][:, is_class]

    def predict(sums: Array) -> Array:
        parts = zip(classes, np.split(sums, edges, axis=-1), strict=True)
        return np.stack([labels[part.argmax(axis=-1)] for labels, part in parts], axis=-1)

    def least_lead(sums: Array) -> Array:
        return np.min([links.lead(part) for part in np.split(sums, edges, axis=-1)], axis=0)

    n_trees = len(members)
    by_name = {"predict": predict, "predict_proba": lambda sums: sums / n_trees}
    output_links = links.Links(by_name, {"predict": least_lead})
    return join_trees(members, table, shares, output_links, forest=model)


def read_isolation_forest(model: Any, table: Table) -> Ensemble:
    """The sum is a row's depth in all the trees, and a shallow row is an outlier."""
    from sklearn.ensemble._iforest import _average_path_length

    members = model.estimators_
    offset = model.offset_
    expected_depth = len(members) * _average_path_length([model.max_samples_])[0]
    if not expected_depth:
        raise Declined("each tree was grown on one row")

    def depths(position: int, leaves: Array) -> Array:
        above = model._decision_path_lengths[position]
        below = model._average_path_length_per_tree[position]  # had the tree been grown further
        return (above + below - 1.0)[leaves, None]

    def score(sums: Array) -> Array:
        return -(2 ** (-sums[..., 0] / expected_depth))

    by_name = {
        "score_samples": score,
        "decision_function": lambda sums: score(sums) - offset,
        "predict": lambda sums: np.where(score(sums) < offset, -1, 1),
    }
    boundary = -expected_depth * np.log2(-offset)
    output_links = links.Links(by_name, {"predict": lambda sums: np.abs(sums[..., 0] - boundary)})
    sees_all = members[0].tree_.n_features == table.n_columns
    columns = None if sees_all else model.estimators_features_
    return join_trees(members, table, depths, output_links, columns=columns)


def read_boosting(model: Any, table: Table) -> Ensemble:
    if hasattr(model, "classes_"):
        check_known("loss", [model.loss], _LOG_ODDS_SCALE)
        scale = _LOG_ODDS_SCALE[model.loss]
        output_links = links.for_classification(
            model.classes_, lambda raw: links.logistic(scale * raw)
        )
    else:
        check_known("loss", [model.loss], _REGRESSION_LOSSES)
        output_links = links.for_regression()
    return sum_of_stages(model, table, output_links, np.ones(len(model.estimators_)))


def sum_of_stages(
    model: Any, table: Table, output_links: links.Links, stage_weights: Array
) -> Ensemble:
    """Join the trees of gradient boosting, which has one for each sum in each stage."""
    if model.init not in (None, "zero"):
        raise Declined("the boosting starts from a model of its own (init)")
    members = model.estimators_.ravel()
    n_sums = model.estimators_.shape[1]

    def steps(position: int, leaves: Array) -> Array:
        weight = model.learning_rate * stage_weights[position // n_sums]
        return weight * members[position].tree_.value[leaves, 0]

    base = model._raw_predict_init(np.zeros((1, table.n_columns), dtype=np.float32))[0]
    first_sum = np.arange(len(members)) % n_sums
    return join_trees(
        members, table, steps, output_links, forest=model, base=base, first_sum=first_sum
    )


def read_histogram_boosting(model: Any, table: Table) -> Ensemble:
    trees = [tree for stage in model._predictors for tree in stage]
    record = trees[0].nodes.dtype
    check_known("node field", record.names, _HISTOGRAM_FIELDS.split())
    sizes = np.array([len(tree.nodes) for tree in trees])
    nodes = np.frombuffer(b"".join(tree.nodes.tobytes() for tree in trees), record)
    is_leaf = nodes["is_leaf"] != 0

    def read_values(table: Table) -> Array:
        if model.is_categorical_ is None:
            return tree_values(table, float)
        # The model codes its categories, makes unknown ones NaN, and puts those columns first.
        with MODEL_LOCK:
            return model._preprocess_X(table.rows(), reset=False)

    sources = None
    left_codes = {}
    if model.is_categorical_ is not None:
        sources = np.argsort(~model.is_categorical_, kind="stable")
        tree_of = np.repeat(np.arange(len(trees)), sizes)
        for k in np.flatnonzero((nodes["is_categorical"] != 0) & ~is_leaf).tolist():
            left_codes[k] = set_bits(trees[tree_of[k]].raw_left_cat_bitsets[nodes["bitset_idx"][k]])
    return Ensemble(
        values=read_values(table),
        read_values=read_values,
        sizes=sizes,
        column=nodes["feature_idx"],
        threshold=nodes["num_threshold"],
        left=np.where(is_leaf, -1, nodes["left"].astype(int)),
        right=nodes["right"].astype(int),
        missing_left=nodes["missing_go_to_left"],
        leaf=nodes["value"][is_leaf, None],
        base=model._baseline_prediction.ravel(),
        output_links=_histogram_links(model),
        first_sum=np.arange(len(trees)) % model.n_trees_per_iteration_,
        categories=listed_categories(left_codes),
        sources=sources,
    )


def _histogram_links(model: Any) -> links.Links:
    link = kind_of(model._loss.link)
    if hasattr(model, "classes_"):
        check_known("link", [link], _CLASSIFICATION_LINKS)
        return links.for_classification(model.classes_)
    check_known("link", [link], _REGRESSION_LINKS)
    return links.for_regression(_REGRESSION_LINKS[link])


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
