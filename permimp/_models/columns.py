"""How a model finds its columns: by name or by position."""

import re
from collections.abc import Callable, Sized
from contextlib import suppress
from typing import Any

import numpy as np

from permimp._data import Table
from permimp._models.wrappers import first_step, kind_of, prediction_kind
from permimp._utils.arrays import Array
from permimp._utils.checks import is_integer
from permimp._utils.errors import listing
from permimp._utils.rounding import agree

_TOLERANCE = 1e-6

_PICKS_COLUMNS = re.compile(
    r"(transformers|kw_args|cols|columns|variables|interaction_\w+"
    r"|(cat|categorical|ignored|text)_features?)$"
)


class ColumnsChanged(ValueError):
    """X has other columns than the model was fitted on."""


def check_columns(estimator: Any, table: Table, predict: Callable[[Any], Array]) -> None:
    """Refuse other columns than at fit, unless the model finds its own by name.

    Some models would take them by position, and give wrong outputs without an error.
    """
    first = first_step(estimator)
    names = _fitted_names(first) if table.labels is not None else None
    if names is not None and kind_of(first) == "sklearn.ColumnTransformer":
        return  # it finds its columns wherever they are, and says which are missing
    count = getattr(first, "n_features_in_", None)
    if table.is_matrix and count and count != table.n_columns:
        change = f"the model was fitted on {count} columns, but X has {table.n_columns}"
    elif names is not None and not _same_names(names, table.names):
        change = f"the model was fitted on {listing(names)}, but X has {listing(table.names)}"
    else:
        return
    if names is None or not _goes_by_name(names, table, predict):
        raise ColumnsChanged(
            f"The columns changed: {change}. Pass the same columns in the same order."
        )


def _fitted_names(estimator: Any) -> list[str] | None:
    names = getattr(estimator, "feature_names_in_", None)
    if kind_of(estimator) == "lightgbm.Booster":
        names = estimator.feature_name()
    elif prediction_kind(estimator).startswith("catboost."):
        names = estimator.feature_names_
    return None if names is None else [*map(str, names)]


def _goes_by_name(names: list[str], table: Table, predict: Callable[[Any], Array]) -> bool:
    """Tell whether X gives the same outputs with its columns in the fitted order, or reversed.

    The second is for a model whose names are those of the columns that it derives from X.
    """
    positions = {name: j for j, name in enumerate(table.names)}
    fitted_order = np.array([positions[name] for name in names if name in positions])
    given_order = np.arange(table.n_columns)
    for order in (fitted_order, given_order[::-1]):
        if not np.array_equal(order, given_order):
            with suppress(Exception):  # the model refuses X, or this order
                if agree(predict(table.rows()), predict(table.select(order)), _TOLERANCE):
                    return True
    return False


def _same_names(fitted: Any, given: list[str]) -> bool:
    # Boosting libraries rewrite spaces and tuples, and invent names for an array's columns.
    def plain(names: Any) -> list[str]:
        return [re.sub(r"[\W_]", "", str(name)) for name in names]

    invented = ([f"{prefix}{j}" for j in range(len(given))] for prefix in ("Column", ""))
    return plain(fitted) in (plain(given), *invented)


_BOOSTERS = ("lightgbm.LGBM", "xgboost.XGB", "catboost.CatBoost")
# The parameters of tree models, with many aliases, that name columns or hold a value for each.
_ABOUT_COLUMNS = re.compile(
    r"constr|_cst$|monoton|^mc$|^f[cps]$|column|forced|penalt|callbacks|_features$|_by_feature"
    r"|^per_|^(cat|categorical|ignore)_feature|^feature_(types|weights|contri|name)|blacklist"
)
_LIBRARIES = ("sklearn.", "numpy")


def may_name_columns(value: Any, parameter: str = "") -> bool:
    """Tell whether any parameter of an estimator could refer to a column, as unknown code can."""
    if parameter.endswith("kw_args"):  # of a FunctionTransformer, such as the places for np.delete
        return bool(value)
    if isinstance(value, dict):
        return any(may_name_columns(item, str(key)) for key, item in value.items())
    if parameter.endswith(("categorical_features", "interaction_cst")):
        return not isinstance(value, str | None)
    if isinstance(value, list | tuple):
        return any(map(may_name_columns, value))
    if kind_of(value).startswith(_BOOSTERS):
        given = [name for name, setting in value.get_params().items() if setting is not None]
        return any(_ABOUT_COLUMNS.search(name) for name in given)
    if hasattr(value, "get_params"):
        known = kind_of(value).startswith("sklearn.") and not hasattr(value, "transformers")
        return not known or may_name_columns(value.get_params(deep=False))
    return callable(value) and not str(getattr(value, "__module__", "")).startswith(_LIBRARIES)


def column_options(model: Any) -> list[str]:
    """Name the parameters of a tree model that are set for single columns."""
    settings = model.get_params().items()
    return [name for name, value in settings if _is_column_option(name.rpartition("__")[2], value)]


def _is_column_option(name: str, value: Any) -> bool:
    if name in ("callbacks", "max_features") or not _ABOUT_COLUMNS.search(name):
        return False
    if isinstance(value, str):  # the boosters read text such as "(1,0,-1)" or "name:shop"
        return bool(re.search(r"[\d:]", value))
    if is_integer(value):  # LightGBM takes the position of one category column without a list
        return name.startswith("cat")
    return isinstance(value, Sized) and len(value) > 0


def picks_by_position(estimator: Any, fit_params: dict[str, Any]) -> bool:
    """If so, removing a column would make it pick the wrong ones without any error."""
    return any(
        _PICKS_COLUMNS.search(name) and _holds_positions(value)
        for name, value in (estimator.get_params() | fit_params).items()
    )


def _holds_positions(value: Any) -> bool:
    if isinstance(value, dict):
        return _holds_positions(list(value.values()))
    if isinstance(value, slice):
        return _holds_positions([value.start, value.stop])
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "iu"
    if isinstance(value, list | tuple | set | range):
        return any(_holds_positions(item) for item in value)
    return is_integer(value)
