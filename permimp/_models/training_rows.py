"""Recognising the rows that a model was fitted on, from what it has stored of them.

Trees store how many rows each leaf got, neighbours and SVMs store rows, and a scaler stores means.
A false alarm is worse than a miss, so each sign must be far beyond chance, also in a designed or
stratified table, whose parts look alike. Private fields are read, and any failure is a miss.
"""

import json
import re
import sys
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse, special
from sklearn.preprocessing import StandardScaler
from sklearn.utils import _safe_indexing

from permimp._data import Dataset, Table, as_array, as_table, factorize
from permimp._models.composites import LAYOUTS, Wrapper, cut_forwarder, is_forwarder
from permimp._models.tree_nodes import tree_input
from permimp._models.wrappers import flatten, kind_of, prediction_kind, unwrap, wrapper_kind
from permimp._utils.arrays import Array
from permimp._utils.rounding import STORED_ROWS

_UNROUNDED = STORED_ROWS**2  # the tolerance where no step is in float32
_MOST_MEMBERS = 4  # of a wrapper, that are asked
_KEEP_Y = ("Voting", "Stacking", "Threshold")  # these wrappers fit their members on the same y

# Leaves
_MOST_TREES = 16
_MOST_ROWS_PER_COUNTED = 2.5  # with more, the rows that a tree has counted are lost among the rest
_CHANCE = 1e-8  # that new rows fit the counts so well
_LONE_SHARE = 0.1  # of the combinations of leaves must hold one row. A design repeats each.
_LEAST_MIXED_LEAVES = 6  # whose means of y prove something
_MOST_MISFIT = 0.1  # of the leaves' values to those means. A new y has about 2.
_MEAN_LOSSES = re.compile(  # under these, a leaf's value follows the mean of its y
    r"gini|entropy|log_loss|squared_error|friedman_mse|RMSE|regression|binary sigmoid:1"
    r"|multiclass num_class:\d+|reg:squarederror|binary:logistic|multi:soft\w+"
)

# Stored rows and means
_MOST_ROWS = 1000  # that are looked for
_LEAST_FOUND = 10  # distinct rows
_DISTINCT_SHARE = 0.9  # of a column's values, if a row is unlikely to come again
_AGREEING_SHARE = 0.98  # of the rows found must have their stored y
_LEAST_VALUES = 20  # in a column whose mean is no accident
_CENTRED_MODELS = ("LinearRegression", "Ridge", "RidgeCV", "Lasso", "LassoCV", "ElasticNet")


@dataclass(frozen=True)
class _Rows:
    """The caller's rows on their way into a model. They are transformed only when asked for."""

    table: Table
    y: Array | None  # if it is one column, and is what this model was fitted to
    steps: tuple[Callable[[Any], Any], ...] = ()

    def after(self, *steps: Callable[[Any], Any]) -> "_Rows":
        return replace(self, steps=self.steps + steps)

    def get(self, rows: Array | None = None) -> Any:
        is_untouched = rows is None and not self.steps
        X = self.table.native if is_untouched else self.table.rows(rows)  # a step may write to it
        for step in self.steps:
            X = step(X)
        return X


def was_fitted_on(estimator: Any, data: Dataset) -> bool:
    """Tell whether the model shows that many of these rows were its training rows."""
    y = data.single_target
    try:
        return bool(_ask(getattr(estimator, "__self__", estimator), _Rows(data.table, y)))
    except Exception:
        return False


def _ask(estimator: Any, rows: _Rows) -> bool | None:
    """Return True for training rows, False for their X with another y, or None if nothing shows."""
    *steps, last = flatten(unwrap(estimator))
    at_last = rows.after(*(step.transform for step in steps))
    if unwrap(last) is not last:
        found = _ask(last, at_last)
    elif is_forwarder(last):
        found = _ask(last.estimator_, at_last.after(partial(_forwarded, last)))
    else:
        found = _ask_trees(last, at_last)
        found = _ask_stored_rows(last, at_last) if found is None else found
        found = _ask_members(last, at_last) if found is None else found
    if found is None and _has_scaled(steps, rows):
        return _fits_intercept(steps[-1], last, rows.y)
    return found


def _forwarded(selector: Any, X: Any) -> Any:
    return cut_forwarder(selector, as_table(X)).table.native


def _ask_members(model: Any, rows: _Rows) -> bool | None:
    kind = wrapper_kind(model)
    if kind not in LAYOUTS or hasattr(model, "estimators_features_"):
        return None
    if not any(word in kind for word in _KEEP_Y):
        rows = replace(rows, y=None)
    answers = (_ask(member, rows) for member in Wrapper(model).members[:_MOST_MEMBERS])
    return next((answer for answer in answers if answer is not None), None)


# Trees


class _Trees(NamedTuple):
    """The first trees of a model."""

    counts: list[Array]  # for each tree, the training rows in each leaf, and 0 for other nodes
    leaves: Callable[[Any], Array]  # from X to its leaves, as rows × trees
    values: Array  # of the first tree's nodes
    loss: str
    samples: list[Array] | None = None  # for each tree, the rows that were drawn for it
    are_exact: bool = True  # if not, some trees saw a row in training otherwise than they do now


def _ask_trees(model: Any, rows: _Rows) -> bool | None:
    """Compare the rows in each leaf with the stored counts: in one tree, and if need be more."""
    n_rows = rows.table.n_rows
    n_classes = len(getattr(model, "classes_", ()))
    X = None
    for n_trees in (1, _MOST_TREES):
        trees = _read_trees(model, n_trees, n_rows)
        if trees is None or not trees.counts:
            return None
        samples = trees.samples
        is_in_order = samples is not None and n_rows / 2 <= max(map(np.max, samples)) < n_rows
        if not (is_in_order or 1 <= n_rows / trees.counts[0].sum() <= _MOST_ROWS_PER_COUNTED):
            return None
        X = rows.get() if X is None else X
        leaves = list(trees.leaves(X).astype(np.intp).T[: len(trees.counts)])
        found = [
            np.bincount(at, minlength=len(c)) for at, c in zip(leaves, trees.counts, strict=True)
        ]
        if trees.are_exact and any((f < c).any() for f, c in zip(found, trees.counts, strict=True)):
            return None

        drawn = np.arange(n_rows)
        if samples is not None and is_in_order:
            in_bag = [
                np.bincount(at[np.bincount(sample, minlength=n_rows) > 0], minlength=len(c))
                for at, sample, c in zip(leaves, samples, trees.counts, strict=True)
            ]
            if all(map(np.array_equal, in_bag, trees.counts)):
                found, drawn = in_bag, samples[0]
        is_equal = list(map(np.array_equal, found, trees.counts))
        follows_y = _MEAN_LOSSES.fullmatch(trees.loss) and (n_classes or "multi" not in trees.loss)
        if is_equal[0] and rows.y is not None and follows_y:
            y = rows.y == np.unique(rows.y)[0] if n_classes else rows.y
            answer = _fits_values(leaves[0][drawn], y[drawn].astype(float), trees.values)
            if answer is not None:
                return answer

        kept = [k for k, equal in enumerate(is_equal) if equal or trees.are_exact]
        parts = ([items[k] for k in kept] for items in (trees.counts, found, leaves))
        if kept and _is_beyond_chance(*parts, n_classes=max(n_classes, 1)):
            return True
    return None


def _fits_values(leaves: Array, y: Array, values: Array) -> bool | None:
    """Tell whether the leaves' values come from this y, from another one, or None if in doubt."""
    sizes = np.bincount(leaves, minlength=len(values))
    means = np.bincount(leaves, y, len(values)) / sizes.clip(1)
    squares = np.bincount(leaves, np.square(y - means[leaves]), len(values))
    tiny = _UNROUNDED * y.var()
    within = squares.sum() / max(len(y) - np.count_nonzero(sizes), 1)
    values, means, sizes = (array[sizes > 0] for array in (values, means, sizes))

    # A penalty shrinks small leaves, and weights for the classes bend the line.
    centred = (values - values.mean()) / (values.std() or 1)
    curve = [centred**2, centred**3] if len(values) >= 2 * _LEAST_MIXED_LEAVES else []
    design = np.column_stack([np.ones(len(values)), centred, values / sizes, *curve])
    dof = len(values) - design.shape[1]
    if dof < 1:
        return None
    roots = np.sqrt(sizes)
    slopes = np.linalg.lstsq(design * roots[:, None], means * roots, rcond=None)[0]
    misfit = sizes @ np.square(means - design @ slopes) / dof
    if misfit > _MOST_MISFIT * within + tiny:
        return False
    is_proof = misfit < STORED_ROWS * within and (squares > tiny).sum() >= _LEAST_MIXED_LEAVES
    return True if is_proof else None


def _is_beyond_chance(
    counts: list[Array], found: list[Array], leaves: list[Array], *, n_classes: int
) -> bool:
    """Test whether the rows found are nearer to the stored counts than new rows would be."""
    statistics = []
    dofs = []
    for stored, own in zip(counts, found, strict=True):
        ratio = own.sum() / stored.sum()
        expected = stored[stored > 0] * ratio
        squares = np.square(own[stored > 0] - expected) + 1 / 12  # since counts are whole numbers
        statistics.append((squares / expected).sum() / (1 + ratio / 2))  # both samples are random
        dofs.append(len(expected) - n_classes)  # a stratified split fixes the size of each class

    # The trees tell much the same, unless they cut the rows in different ways.
    sizes = np.bincount(factorize(np.transpose(leaves)))
    worth = min(np.sqrt(len(counts)), len(sizes) / (max(dofs) + n_classes))
    if np.mean(dofs) < 1 or np.mean(sizes == 1) < _LONE_SHARE:
        return False
    return special.chdtr(worth * np.mean(dofs), worth * np.mean(statistics)) < _CHANCE


def _read_trees(model: Any, n_trees: int, n_rows: int) -> _Trees | None:
    library, _, name = prediction_kind(model).partition(".")
    if library == "lightgbm":
        return _lightgbm_trees(model, n_trees)
    if library == "xgboost":
        return _xgboost_trees(model, n_trees, n_rows)
    if library == "catboost":
        return _catboost_trees(model, n_trees)
    if name.startswith("HistGradientBoosting"):
        return _histogram_trees(model, n_trees)
    return _scikit_trees(model, n_trees) if library in ("sklearn", "sksurv", "imblearn") else None


def _scikit_trees(model: Any, n_trees: int) -> _Trees | None:
    members = getattr(model, "estimators_", [model])[:n_trees]
    members = list(members[:, 0] if isinstance(members, np.ndarray) else members)
    is_mixed = wrapper_kind(model) in LAYOUTS and not hasattr(model, "estimator_")
    if is_mixed or not all(hasattr(member, "tree_") for member in members):
        return None
    trees = [member.tree_ for member in members]
    columns = getattr(model, "estimators_features_", [slice(None)] * len(trees))

    def leaves(X: Any) -> Array:
        X = tree_input(model, X)
        return np.transpose(
            [tree.apply(X[:, own]) for tree, own in zip(trees, columns, strict=False)]
        )

    samples = None
    if hasattr(type(model), "estimators_samples_"):
        few = copy(model)  # the samples are drawn anew for every member
        few.estimators_ = members
        if hasattr(few, "_seeds"):
            few._seeds = few._seeds[:n_trees]
        samples = few.estimators_samples_
    counts = [np.where(tree.children_left < 0, tree.n_node_samples, 0) for tree in trees]
    loss = getattr(model, "loss", getattr(members[0], "criterion", ""))
    return _Trees(counts, leaves, trees[0].value[:, 0, 0], str(loss), samples)


def _histogram_trees(model: Any, n_trees: int) -> _Trees:
    trees = [of_round[0] for of_round in model._predictors[:n_trees]]

    def leaves(X: Any) -> Array:
        X = model._preprocess_X(X, reset=False)
        known, positions = model._bin_mapper.make_known_categories_bitsets()
        found = []
        for tree in map(copy, trees):
            tree.nodes = tree.nodes.copy()
            tree.nodes["value"] = np.arange(len(tree.nodes))
            found.append(tree.predict(X, known, positions, n_threads=1))
        return np.transpose(found)

    counts = [np.where(tree.nodes["is_leaf"], tree.nodes["count"], 0).astype(int) for tree in trees]
    return _Trees(counts, leaves, trees[0].nodes["value"], str(model.loss))


def _lightgbm_trees(model: Any, n_rounds: int) -> _Trees:
    booster = getattr(model, "booster_", model)
    text = booster.model_to_string(num_iteration=n_rounds)
    step = booster.num_model_per_iteration()

    def lines(key: str) -> list[str]:
        return re.findall(f"^{key}=(.*)", text, re.MULTILINE)

    def leaves(X: Any) -> Array:
        found = model.predict(X, pred_leaf=True, num_iteration=n_rounds)
        return found.reshape(len(found), -1)[:, ::step]

    counts = [np.array(line.split(), dtype=int) for line in lines("leaf_count")[::step]]
    values = np.array(lines("leaf_value")[0].split(), dtype=float)
    return _Trees(counts, leaves, values, "".join(lines("objective")))


def _xgboost_trees(model: Any, n_rounds: int, n_rows: int) -> _Trees | None:
    """A leaf has a sum of hessians. Where all rows have the same, that gives their count."""
    booster = model.get_booster() if hasattr(model, "get_booster") else model
    if json.loads(booster.save_config())["learner"]["gradient_booster"]["name"] != "gbtree":
        return None
    n_rounds = min(n_rounds, booster.num_boosted_rounds())
    learner = json.loads(booster[:n_rounds].save_raw("json"))["learner"]
    trees = learner["gradient_booster"]["model"]["trees"][:_MOST_TREES]
    start = np.ravel(json.loads(learner["learner_model_param"]["base_score"]))[0]

    counts = []
    for tree in trees:
        sums = np.where(np.less(tree["left_children"], 0), tree["sum_hessian"], 0)
        guesses = (
            sums / size for size in (1, start * (1 - start), sums.sum() / n_rows) if size > 0
        )
        whole = [c for c in guesses if np.allclose(c, c.round(), rtol=STORED_ROWS, atol=0)]
        if not whole:
            break
        counts.append(min(whole, key=lambda c: abs(c.sum() - n_rows)).round().astype(int))

    def leaves(X: Any) -> Array:
        rounds = (0, n_rounds)
        if model is booster:
            X = sys.modules["xgboost"].DMatrix(X, enable_categorical=True)
            found = booster.predict(X, pred_leaf=True, iteration_range=rounds)
        else:
            found = model.apply(X, iteration_range=rounds)
        return found.reshape(len(found), -1)

    values = np.array(trees[0]["split_conditions"])
    return _Trees(counts, leaves, values, learner["objective"]["name"])


def _catboost_trees(model: Any, n_trees: int) -> _Trees | None:
    """In training, a row's code for a category is made from the rows before it."""
    sizes = model.get_tree_leaf_counts()[:n_trees]
    weights = model.get_leaf_weights()[: sizes.sum()]
    if (weights != weights.round()).any():
        return None
    return _Trees(
        np.split(weights.astype(int), sizes.cumsum()[:-1].astype(int)),
        partial(model.calc_leaf_indexes, ntree_end=len(sizes), thread_count=1),
        model.get_leaf_values()[: sizes[0]],
        model.get_all_params()["loss_function"],
        are_exact=not model.get_cat_feature_indices(),
    )


# Stored rows


class _Stored(NamedTuple):
    X: Any
    positions: Array  # among the training rows
    n_fitted: int
    agrees: Callable[[Array, Array], Array]  # whether some of the stored rows had the given y


def _read_stored(model: Any, y: Array | None) -> _Stored | None:
    name = prediction_kind(model).removeprefix("sklearn.")
    is_classifier = hasattr(model, "classes_")

    def has_targets(targets: Array, stored: Array, rows: Array) -> Array:
        if y is None or targets.size != len(targets):
            return np.ones(len(rows), dtype=bool)
        if is_classifier:  # a wrapper may have numbered the classes
            return targets.ravel()[stored] == np.unique(y, return_inverse=True)[1][rows]
        return np.isclose(targets.ravel()[stored], y[rows].astype(float), rtol=STORED_ROWS, atol=0)

    def has_signs(stored: Array, rows: Array) -> Array:
        """The fit of an SVR passes each of its support vectors on a known side."""
        if y is None:
            return np.ones(len(rows), dtype=bool)
        bare = copy(model)
        vars(bare).pop("feature_names_in_", None)
        residuals = y[rows] - bare.predict(model.support_vectors_[stored])
        signs = np.sign(as_array(model.dual_coef_)[0, stored])
        return residuals * signs > getattr(model, "epsilon", 0) - 2 * model.tol

    if name.startswith(("KNeighbors", "RadiusNeighbors")) and hasattr(model, "_y"):
        count = model.n_samples_fit_
        return _Stored(model._fit_X, np.arange(count), count, partial(has_targets, model._y))
    if name in ("SVC", "NuSVC"):
        classes = np.repeat(np.arange(len(model.classes_)), model.n_support_)
        agrees: Any = partial(has_targets, classes)
    elif name in ("SVR", "NuSVR"):
        agrees = has_signs
    else:
        return None
    return _Stored(model.support_vectors_, model.support_, model.shape_fit_[0], agrees)


def _ask_stored_rows(model: Any, rows: _Rows) -> bool | None:
    """Look for the stored rows in their old places, and then anywhere."""
    stored = _read_stored(model, rows.y)
    if stored is None or not len(stored.positions):
        return None
    keys_of = _key_maker(stored.X)
    keys = keys_of(stored.X)
    tolerance = _UNROUNDED * keys.std()
    n_rows = rows.table.n_rows

    if n_rows == stored.n_fitted:
        some = _spread(len(keys), _MOST_ROWS // 10)
        places = stored.positions[some]
        is_same = np.abs(keys_of(rows.get(places)) - keys[some]) <= tolerance
        if is_same.all() and len(np.unique(keys[some])) >= _LEAST_FOUND:
            return bool(stored.agrees(some, places).mean() >= _AGREEING_SHARE)

    some = _spread(n_rows, _MOST_ROWS)
    X = rows.get(some)
    wanted = keys_of(X)
    order = np.argsort(keys)
    nearest = order[keys[order].searchsorted(wanted - tolerance).clip(max=len(keys) - 1)]
    is_found = np.abs(keys[nearest] - wanted) <= tolerance
    share = is_found.mean() * stored.n_fitted / len(keys)  # of these rows, that were fitted on
    if is_found.sum() < _LEAST_FOUND or not 1 / 2 <= share <= 2 or not _are_unlike(stored.X, X):
        return None
    return bool(stored.agrees(nearest[is_found], some[is_found]).mean() >= _AGREEING_SHARE)


def _spread(count: int, most: int) -> Array:
    return np.arange(0, count, 1 + count // most)


def _key_maker(stored: Any) -> Callable[[Any], Array]:
    """Return a function that gives each row a number which other rows do not have."""
    weights = np.random.RandomState(0).randn(stored.shape[1])
    if not sparse.issparse(stored):
        spreads = np.ptp(stored[_spread(len(stored), _MOST_ROWS)].astype(float), axis=0)
        weights /= np.where(spreads > 0, spreads, 1)
    return lambda X: (X if sparse.issparse(X) else as_array(X).astype(float, copy=False)) @ weights


def _are_unlike(*tables: Any) -> bool:
    """Tell whether some column has so many values that a new row would not equal an old one."""
    if any(map(sparse.issparse, tables)):
        return False
    shares = []
    for X in map(as_array, tables):
        ordered = np.sort(X[_spread(len(X), _MOST_ROWS // 10)], axis=0)
        shares.append(np.mean(ordered[1:] != ordered[:-1], axis=0))
    return bool(np.min(shares, axis=0).max() >= _DISTINCT_SHARE)


# Scalers


def _has_scaled(steps: list[Any], rows: _Rows) -> bool:
    """Tell whether one of the steps is or holds a scaler that was fitted on just these rows."""
    for step in steps:
        if isinstance(step, StandardScaler) and _has_same_means(step, rows):
            return True
        if kind_of(step) == "sklearn.ColumnTransformer":
            for _, inner, columns in step.transformers_:
                own = rows.after(partial(_safe_indexing, indices=columns, axis=1))
                if not isinstance(inner, str) and _has_scaled(flatten(inner), own):
                    return True
        rows = rows.after(step.transform)
    return False


def _has_same_means(scaler: Any, rows: _Rows) -> bool:
    if getattr(scaler, "var_", None) is None or np.max(scaler.n_samples_seen_) != rows.table.n_rows:
        return False
    X = rows.get()
    if sparse.issparse(X):
        return False
    X = as_array(X)
    tolerance = _UNROUNDED * (scaler.scale_ + np.abs(scaler.mean_))
    if not (np.abs(X.mean(axis=0, dtype=float) - scaler.mean_) <= tolerance).all():
        return False
    # Two tables also have the same means if they repeat a design, are grids, or were standardised.
    first = X[:_MOST_ROWS].astype(float)
    if len(np.unique(_key_maker(first)(first))) < _DISTINCT_SHARE * len(first):
        return False
    for j in np.flatnonzero(np.abs(scaler.var_ - 1) > 2 / len(X))[:_MOST_ROWS]:
        values = np.unique(first[:, j])
        places = (values - values[0]) / np.diff(values).min(initial=np.inf)
        is_grid = np.allclose(places, np.arange(len(values)))
        if len(values) >= _LEAST_VALUES and not is_grid:
            return bool(np.isclose(X[:, j].var(dtype=float), scaler.var_[j], STORED_ROWS, atol=0))
    return False


def _fits_intercept(step: Any, model: Any, y: Array | None) -> bool:
    """After a scaler, the intercept of least squares is the mean of the y that it was fitted to."""
    is_centred = isinstance(step, StandardScaler) and step.with_mean
    is_known = prediction_kind(model).removeprefix("sklearn.") in _CENTRED_MODELS
    if y is None or not (is_centred and is_known and model.fit_intercept):
        return True
    return bool(np.abs(y.mean() - model.intercept_) <= STORED_ROWS * y.std())
