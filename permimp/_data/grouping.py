"""Ready-made ``feature_groups``."""

from typing import Any

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform

from permimp._data.association import MOST_COLUMNS, associations, rank_correlations
from permimp._data.dataset import Dataset, as_table
from permimp._utils.checks import check_choice, check_share

_ROUNDING = 1e-12  # so that a correlation of exactly the threshold counts


def correlated_groups(
    X: Any, threshold: float = 0.7, *, categories: bool = False
) -> list[list[Any]]:
    """Gather the columns that rise and fall together.

    Columns are clustered by average linkage on one minus the absolute Spearman correlation.
    Pass the outcome as ``feature_groups``, or pass this function itself.

    Parameters
    ----------
    X : array, data frame or sparse matrix
        Constant columns stay alone.
    threshold : float, default=0.7
        The least mean correlation at which two clusters join.
    categories : bool, default=False
        Let columns of text or categories join groups too, as a label joins its code. Two of them
        are compared by Cramér's V, and one with a number by the correlation ratio of the number's
        ranks. Both are corrected for the number of levels, and a column with under two rows for
        each level, such as an identifier, joins nothing. X may then have at most 2,000 columns.

    Returns
    -------
    list of lists
        Every column once: by name for a frame, and else by position.

    Examples
    --------
    >>> from permimp import correlated_groups
    >>> correlated_groups([[1, 9, 2], [2, 1, 4], [3, 8, 5], [4, 5, 9]])
    [[0, 2], [1]]
    """
    check_share("threshold", threshold, ends=True)
    check_choice("categories", categories, (True, False))
    table = Dataset.check(X).table
    if categories and table.n_columns > MOST_COLUMNS:
        raise ValueError(
            f"categories=True compares every pair of at most {MOST_COLUMNS:,} columns, and X has "
            f"{table.n_columns:,}. Pass fewer columns, or use categories=False or prefix_groups."
        )
    clusters = np.zeros(1)
    if table.n_columns > 1:
        closeness = associations(table) if categories else np.abs(rank_correlations(table))
        distances = squareform(1 - closeness, checks=False)
        clusters = fcluster(linkage(distances, "average"), 1 - threshold + _ROUNDING, "distance")
    groups: dict[Any, list[Any]] = {}
    columns = range(table.n_columns) if table.labels is None else table.names
    for cluster, column in zip(clusters, columns, strict=True):
        groups.setdefault(cluster, []).append(column)
    return list(groups.values())


def prefix_groups(X: Any, separator: str = "_") -> dict[str, list[str]]:
    """Gather dummy columns by the part of their name before the last separator.

    Pass the outcome as ``feature_groups``, or pass this function itself.

    Parameters
    ----------
    X : data frame
    separator : str, default="_"

    Returns
    -------
    dict
        From prefix to column names. A column that shares its prefix with none keeps its name.

    Examples
    --------
    >>> import pandas as pd
    >>> from permimp import prefix_groups
    >>> prefix_groups(pd.DataFrame(columns=["body_mass", "sex_f", "sex_m"]))
    {'body_mass': ['body_mass'], 'sex': ['sex_f', 'sex_m']}
    """
    if not isinstance(separator, str) or not separator:
        raise ValueError(f"separator must be a string that is not empty; got {separator!r}.")
    table = as_table(X)
    if table.labels is None:
        raise TypeError(
            f"prefix_groups needs column names, and X is a {type(X).__name__}. Pass a data frame."
        )
    by_prefix: dict[str, list[str]] = {}
    for name in table.names:
        by_prefix.setdefault(name.rpartition(separator)[0] or name, []).append(name)
    groups: dict[str, list[str]] = {}
    for prefix, names in by_prefix.items():
        groups.setdefault(prefix if len(names) > 1 else names[0], []).extend(names)
    return groups


correlated_groups.__module__ = prefix_groups.__module__ = "permimp"
