"""Fitting clones of the caller's estimator, on all rows or on folds."""

from collections.abc import Sequence
from inspect import isclass
from typing import Any, TypeAlias

import numpy as np
from sklearn.base import clone
from sklearn.model_selection import check_cv

from permimp._common import Array, warn
from permimp._data import Dataset, as_array, check_length
from permimp._inference import FEW_ROWS, FEW_ROWS_NOTE, pool_folds
from permimp._model import Model, check_not_pairwise, is_frozen, is_pipeline, is_search, tags_of
from permimp._options import is_integer
from permimp._result import ImportanceResult
from permimp._scoring.scorers import Scorer, accepts, resolve_scorers

Splits: TypeAlias = list[tuple[Array, Array]]


def check_refittable(estimator: Any) -> None:
    if is_frozen(estimator):
        raise ValueError(
            "A FrozenEstimator cannot be fitted again, so no rows would be held out from it. "
            'Pass the estimator that it wraps, or measure it as it is with cv="prefit".'
        )
    if isclass(estimator) or not hasattr(estimator, "fit"):
        raise TypeError(
            f"estimator must be an object with a fit method; got {estimator!r}. For a function or "
            'a native booster, use permutation_importance or cv="prefit".'
        )
    check_not_pairwise(estimator)


def scorers_before_fit(estimator: Any, scoring: Any, data: Dataset) -> list[Scorer]:
    """Check ``scoring`` before anything is fitted. A search's own is known only afterwards."""
    last = estimator
    while is_pipeline(last):
        last = last.steps[-1][1]
    if is_search(last) and not last.refit:
        raise ValueError(
            "The search has refit=False, so it will have no best model to measure. "
            "Set refit=True, or the name of a metric."
        )
    if scoring is None and is_search(last):
        return []
    return resolve_scorers(Model(estimator), scoring, weighted=data.weights is not None)


def weight_params(estimator: Any, data: Dataset) -> dict[str, Any]:
    """Return the fit parameter that takes the weights to the estimator's last step."""
    if data.weights is None:
        return {}
    last, prefix = estimator, ""
    while is_pipeline(last) or is_search(last):
        if is_search(last):
            last = last.estimator
        else:
            name, last = last.steps[-1]
            prefix += f"{name}__"
    if not accepts(last.fit):
        warn(f"{type(last).__name__}.fit takes no sample_weight, so only the scores are weighted.")
        return {}
    return {f"{prefix}sample_weight": data.weights}


def group_params(estimator: Any, groups: Any) -> dict[str, Any]:
    """Return the fit parameter for a search whose own splitter needs the rows' labels."""
    needed = is_search(estimator) and "Group" in type(estimator.cv).__name__
    return {"groups": groups} if needed else {}


def fit_clone(
    estimator: Any, data: Dataset, params: dict[str, Any], rows: Array | None = None, X: Any = None
) -> Any:
    """Fit on copies of some or all rows. ``X`` stands in for those rows of the table."""
    rows = np.arange(data.table.n_rows) if rows is None else rows
    X = data.table.rows(rows) if X is None else X
    y = data.take(rows, table=data.table).y
    fitted = clone(estimator)
    fitted.fit(X, y, **data.cut(params, rows))
    return fitted


def make_splits(cv: Any, estimator: Any, data: Dataset, params: dict[str, Any]) -> Splits:
    """Split the rows, and refuse a part that cannot be measured."""
    if params.get("groups") is not None:
        check_length("groups", params["groups"], data.table.n_rows)
    tags, y = tags_of(estimator), None if data.y is None else as_array(data.y)
    if np.isscalar(cv) and not (is_integer(cv) and cv >= 2):  # type: ignore[operator]
        raise ValueError(
            "cv must be None, a count of at least 2, a splitter or an iterable of splits, or "
            f'for PermutationImportance "prefit" or "oob"; got {cv!r}.'
        )
    splitter = check_cv(cv, y, classifier=bool(tags and tags.estimator_type == "classifier"))
    everyone, splits = np.arange(data.table.n_rows), []
    name = f"cv={cv!r}" if cv is None or np.isscalar(cv) else f"cv ({type(cv).__name__})"
    for train, test in splitter.split(data.table.native, y, **params):
        train, test = everyone[train], everyone[test]
        if len(test) < 2 or (data.weights is not None and not data.weights[test].any()):
            lack = f"has {len(test)} row" if len(test) < 2 else "has only weights of zero"
            raise ValueError(
                f"A held-out part of {name} {lack}, so it cannot be measured. Use a splitter with "
                "larger or shuffled parts, such as KFold(5, shuffle=True)."
            )
        splits.append((train, test))
    if not splits:
        raise ValueError(f"{name} gave no splits. If it is a generator, pass a list of them.")
    return splits


def join_folds(folds: Sequence[ImportanceResult], splits: Splits) -> ImportanceResult:
    """Put the folds' results side by side, with one standard error for their mean."""
    first = folds[0]
    result = ImportanceResult(
        first.names,
        first.groups,
        np.hstack([fold.importances for fold in folds]),
        baseline=float(np.mean([fold.baseline for fold in folds])),
        scoring=first.scoring,
        algorithm=", ".join(dict.fromkeys(fold.algorithm for fold in folds)),
        notes=[note for note in first.notes if all(note in fold.notes for fold in folds)],
        folds=list(folds),
        _no_inference=next((fold._no_inference for fold in folds if fold._no_inference), ""),
        _takes_mirror=first._takes_mirror,
        _best=first._best,
        _quantity=first._quantity,
        _column="fold" if first.importances.shape[1] == 1 else first._column,
    )
    if all(fold.standard_error is not None for fold in folds):
        errors, dofs = np.array([(fold.standard_error, fold._dof) for fold in folds]).swapaxes(0, 1)
        result.standard_error, result._dof = pool_folds(errors, dofs, splits)
        if len(np.unique(np.concatenate([test for _, test in splits]))) >= FEW_ROWS:
            result.notes = [note for note in result.notes if note != FEW_ROWS_NOTE]
        result.notes.append(
            "The folds share training rows, so the intervals are widened by a heuristic factor."
        )
    return result
