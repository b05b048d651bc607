"""Readers for the trees, forests and boosting of scikit-learn, and of libraries built on it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from permimp._algorithms import links
from permimp._algorithms.trees.format import CategorySplits, Ensemble, listed_categories
from permimp._algorithms.trees.inputs import check_known, numbered, set_bits, tree_values
from permimp._data import Table
from permimp._models.tree_nodes import category_levels, category_splits, nodes_of, sends_left
from permimp._models.wrappers import flatten, kind_of, prediction_kind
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
# Cox's loss gives a risk. The others fit the logarithm of the time.
_SURVIVAL_LINKS: dict[str, links.Link] = {
    "coxph": links.identity,
    "squared": np.exp,
    "ipcwls": np.exp,
}

_TREES = {
    f"sklearn.{family}Tree{task}"
    for family in ("Decision", "Extra")
    for task in ("Classifier", "Regressor")
}

_Levels = dict[int, list[Any]]  # of each column of X that is taken as categories


def read_forest(model: Any, table: Table) -> Ensemble:
    """A single tree is a forest of one."""
    members = getattr(model, "estimators_", [model])
    classes = getattr(model, "classes_", None)
    if classes is None:
        return _mean_of_values(members, table, forest=model)
    if isinstance(classes, list):
        return _several_targets(members, table, model)

    def shares(position: int, leaves: Array) -> Array:
        return members[position].tree_.value[:, 0].take(leaves, axis=0)

    return _mean_of_shares(members, table, shares, classes, forest=model)


def _mean_of_values(members: Sequence[Any], table: Table, **options: Any) -> Ensemble:
    """Join regression trees whose mean is the prediction. ``options`` go to ``_join_trees``."""

    def values(position: int, leaves: Array) -> Array:
        return members[position].tree_.value[:, :, 0].take(leaves, axis=0)

    return _join_trees(members, table, values, _mean_links(len(members)), **options)


def _mean_links(n_trees: int) -> links.Links:
    return links.for_regression(lambda sums: sums / n_trees)


def _mean_of_shares(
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
        return _join_trees(members, table, shares, output_links, **options)

    # Of two classes, the first has whatever the second leaves. That halves the sums.
    def second_share(position: int, leaves: Array) -> Array:
        return shares(position, leaves)[:, 1:]

    output_links = output_links.on(
        lambda second: np.concatenate([n_trees - second, second], axis=-1)
    )
    return _join_trees(members, table, second_share, output_links, **options)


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
    return _join_trees(members, table, shares, output_links, forest=model)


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
    return _join_trees(members, table, depths, output_links, columns=columns)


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
    return _sum_of_stages(model, table, output_links, np.ones(len(model.estimators_)))


def _sum_of_stages(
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
    return _join_trees(
        members, table, steps, output_links, forest=model, base=base, first_sum=first_sum
    )


def plain_trees(model: Any) -> list[Any]:
    """Return the members without the samplers before them, or nothing unless all are trees."""
    members = [flatten(member) for member in model.estimators_]
    plain = all(len(steps) == 1 and prediction_kind(steps[0]) in _TREES for steps in members)
    return [steps[0] for steps in members] if plain else []


def read_bagging(model: Any, table: Table) -> Ensemble:
    members = plain_trees(model)
    columns = model.estimators_features_
    if not hasattr(model, "classes_"):
        return _mean_of_values(members, table, columns=columns)

    def shares(position: int, leaves: Array) -> Array:
        """A member's classes are positions among the ensemble's, and it may have met only some."""
        member = members[position]
        found = np.zeros((len(leaves), len(model.classes_)))
        found[:, member.classes_.astype(int)] = member.tree_.value[leaves, 0]
        return found

    return _mean_of_shares(members, table, shares, model.classes_, columns=columns)


def read_adaboost(model: Any, table: Table) -> Ensemble:
    """A member adds its weight to the class that it predicts, and takes it from the others."""
    members = plain_trees(model)
    classes = model.classes_
    n_others = len(classes) - 1
    if not n_others:
        raise Declined("the model has only one class")
    weights = model.estimator_weights_ / model.estimator_weights_.sum()

    def votes(position: int, leaves: Array) -> Array:
        member = members[position]
        predicted = member.classes_[member.tree_.value[leaves, 0].argmax(axis=1)]
        found = weights[position] * np.where(predicted[:, None] == classes, 1, -1 / n_others)
        # Two classes have one sum: the second's minus the first's.
        return found[:, 1:] - found[:, :1] if n_others == 1 else found

    output_links = links.for_classification(classes, lambda raw: links.logistic(raw / n_others))
    return _join_trees(members, table, votes, output_links)


def read_survival_forest(model: Any, table: Table) -> Ensemble:
    """A leaf's risk is its cumulative hazard, added up over the times of all the events."""
    members = getattr(model, "estimators_", [model])

    def risks(position: int, leaves: Array) -> Array:
        member = members[position]
        hazards = member.tree_.value[leaves, :, 0]
        if member.low_memory:  # the tree keeps only the risk
            return hazards
        return hazards[:, member.is_event_time_].sum(axis=1, keepdims=True)

    return _join_trees(members, table, risks, _mean_links(len(members)), forest=model)


def read_survival_boosting(model: Any, table: Table) -> Ensemble:
    check_known("loss", [model.loss], _SURVIVAL_LINKS)
    weights = getattr(model, "_scale", np.ones(len(model.estimators_)))  # dropout sets them
    return _sum_of_stages(model, table, links.for_regression(_SURVIVAL_LINKS[model.loss]), weights)


def _join_trees(
    estimators: Sequence[Any],
    table: Table,
    leaf_values: Callable[[int, Array], Array],
    output_links: links.Links,
    *,
    forest: Any = None,
    columns: Sequence[Array] | None = None,
    base: Array | None = None,
    first_sum: Array | None = None,
) -> Ensemble:
    """Lay the trees of some estimators end to end.

    Parameters
    ----------
    leaf_values : callable
        From a tree's position, and the positions of its leaves, to leaves × sums.
    forest : estimator, optional
        What encodes the categories for all the trees. By default each tree does so itself.
    columns : list of arrays, optional
        The columns of X that each tree sees, if not all.
    """
    nodes = [nodes_of(estimator.tree_) for estimator in estimators]
    sizes = np.array([*map(len, nodes)])

    def joined(field: str, dtype: Any) -> Array:
        return np.concatenate([own[field] for own in nodes], dtype=dtype, casting="unsafe")

    left = joined("left_child", np.int32)
    leaf = _join_leaves(left < 0, sizes, leaf_values)
    column = joined("feature", np.int32)
    if columns is not None:
        tree_of = np.repeat(np.arange(len(nodes)), sizes)
        column = np.array(columns)[tree_of, column.clip(min=0)]

    levels = [category_levels(each) for each in (estimators if forest is None else [forest])]
    if columns is not None and any(levels):
        pairs = zip(levels, columns, strict=True)
        levels = [_by_column_of_table(own, seen) for own, seen in pairs]
    codes = _common_codes(levels)
    categories = _categories(nodes, column, levels, codes)
    n_category_splits = len(categories.nodes) if categories else 0
    if codes and np.isin(column[left >= 0], [*codes]).sum() > n_category_splits:
        raise Declined("a column is a category for some trees and a number for others")

    read_values = partial(tree_values, dtype=np.float32, levels=codes)
    return Ensemble(
        values=read_values(table),
        read_values=read_values,
        sizes=sizes,
        column=column,
        threshold=joined("threshold", float),
        left=left,
        right=joined("right_child", np.int32),
        missing_left=joined("missing_go_to_left", bool),
        leaf=leaf,
        base=np.zeros(leaf.shape[1]) if base is None else base,
        output_links=output_links,
        first_sum=first_sum,
        categories=categories,
    )


def _join_leaves(is_leaf: Array, sizes: Array, leaf_values: Callable[[int, Array], Array]) -> Array:
    """Fill one array, tree by tree. With many classes, a second copy would be large."""
    joined = np.empty(0)
    n_filled = 0
    for position, own in enumerate(np.split(is_leaf, np.cumsum(sizes)[:-1])):
        values = leaf_values(position, np.flatnonzero(own))
        if position == 0:
            joined = np.empty((np.count_nonzero(is_leaf), values.shape[1]))
        joined[n_filled : n_filled + len(values)] = values
        n_filled += len(values)
    return joined


def _by_column_of_table(levels: _Levels, seen: Array) -> _Levels:
    return {int(seen[j]): own for j, own in levels.items()}


def _common_codes(levels: list[_Levels]) -> dict[int, dict[Any, int]]:
    """Number all the levels that any tree knows, column by column."""
    known: dict[int, dict[Any, None]] = {}
    for own in levels:
        for j, column_levels in own.items():
            known.setdefault(j, {}).update(dict.fromkeys(column_levels))
    return {j: numbered(column_levels) for j, column_levels in known.items()}


def _categories(
    nodes: list[Array], column: Array, levels: list[_Levels], codes: dict[int, dict[Any, int]]
) -> CategorySplits | None:
    """``levels`` has one entry for each tree, or one for all. ``codes`` are the common ones."""
    found = [category_splits(own) for own in nodes]
    counts = [*map(len, found)]
    if not sum(counts):
        return None
    splits = np.concatenate([own[at] for own, at in zip(nodes, found, strict=True)])
    tree_of = np.repeat(np.arange(len(nodes)), counts)
    roots = np.cumsum([0, *map(len, nodes)])
    positions = roots[tree_of] + np.concatenate(found)
    split_column = column[positions]

    # Trees that met other levels in training have other codes. An unknown level is missing.
    own_codes = {}
    for j, code_of in codes.items() if len(levels) > 1 else ():
        own_codes[j] = np.full((len(levels), len(code_of)), -1)
        for tree, own in enumerate(levels):
            common = [code_of[level] for level in own.get(j, ())]
            own_codes[j][tree, common] = np.arange(len(common))

    def goes_left(some: Array, given: Array) -> Array:
        if own_codes:
            given = own_codes[split_column[some[0]]][np.ix_(tree_of[some], given)]
        return sends_left(splits[some], given)

    return CategorySplits(positions, goes_left)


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


# The members of these may be any model. They are read if all are plain trees.
OF_MEMBERS = {
    "sklearn.BaggingClassifier": read_bagging,
    "sklearn.BaggingRegressor": read_bagging,
    "imblearn.BalancedBaggingClassifier": read_bagging,
    "sklearn.AdaBoostClassifier": read_adaboost,
    "imblearn.RUSBoostClassifier": read_adaboost,
}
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
    "sksurv.SurvivalTree": read_survival_forest,
    "sksurv.ExtraSurvivalTree": read_survival_forest,
    "sksurv.RandomSurvivalForest": read_survival_forest,
    "sksurv.ExtraSurvivalTrees": read_survival_forest,
    "sksurv.GradientBoostingSurvivalAnalysis": read_survival_boosting,
    **OF_MEMBERS,
}
