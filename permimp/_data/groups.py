"""From ``feature_groups`` in any form to one mapping from name to column positions."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches
from itertools import chain, islice
from typing import Any, TypeAlias

import numpy as np
from sklearn.compose import make_column_selector

from permimp._data.table import Table
from permimp._utils.arrays import Array
from permimp._utils.checks import is_collection, is_integer
from permimp._utils.errors import listing

Groups: TypeAlias = dict[str, Array]

_LONGEST_NAME = 40


def resolve_groups(
    feature_groups: Any, table: Table, names: list[str], *, complete: bool = False
) -> Groups:
    """Check and name the groups. ``complete`` adds each column in no group, on its own."""
    if callable(feature_groups):
        feature_groups = feature_groups(table.rows())
    if feature_groups is None:
        return dict(zip(names, np.arange(len(names))[:, None], strict=True))
    if not is_collection(feature_groups):
        raise TypeError(
            "feature_groups must be a list, a dict or a function that returns one; got "
            f"{feature_groups!r}. For one group, write feature_groups=[{feature_groups!r}]."
        )

    reader = GroupReader(table, names, "feature_groups")
    if isinstance(feature_groups, Mapping):
        named = [(str(name), reader.columns(item, name)) for name, item in feature_groups.items()]
    else:
        groups = [reader.columns(item, item) for item in _ordered(feature_groups)]
        titles = unique_names(name_group([names[j] for j in columns]) for columns in groups)
        named = list(zip(titles, groups, strict=True))
    if not named:
        raise ValueError("feature_groups is empty; list a group, or pass None for every column.")
    if complete:
        rest = np.setdiff1d(np.arange(len(names)), np.concatenate([c for _, c in named]))
        named += [(names[j], np.array([j])) for j in rest]
    check_unique(
        [name for name, _ in named],
        "groups in feature_groups" + (", counting the columns in no group," if complete else ""),
    )
    return dict(named)


class GroupReader:
    """Finds the columns of each group in the caller's ``argument``."""

    def __init__(self, table: Table, names: list[str], argument: str) -> None:
        self._table = table
        self._names = names
        self._argument = argument
        self._positions = column_positions(table, names)

    def columns(self, item: Any, group: Any) -> Array:
        """Return the distinct positions of an item's columns. Errors call it ``group``."""
        where = f"The group {group!r} in {self._argument}"
        found = list(dict.fromkeys(self._find(item, where)))
        if not found:
            raise ValueError(f"{where} is empty; give it a column.")
        return np.array(found)

    def _find(self, item: Any, where: str) -> Iterator[int]:
        n_columns = len(self._names)
        if isinstance(item, slice):
            item = range(n_columns)[item]
        is_label = (
            isinstance(item, tuple)
            and not any(map(is_integer, item))
            and _is_key(item, self._positions)
        )
        rest = iter(_ordered(item) if is_collection(item) and not is_label else [item])
        members = [*islice(rest, n_columns + 1)]  # a huge range is refused before it is written out
        if len(members) == n_columns and all(isinstance(m, bool | np.bool_) for m in members):
            members = np.flatnonzero(members).tolist()
        for member in chain(members, rest):
            if isinstance(member, re.Pattern):
                yield from self._match(member, where)
            elif callable(member) and not _is_key(member, self._positions):
                yield from self._find(self._call(member), where)
            else:
                yield find_column(member, self._positions, n_columns, where)

    def _match(self, pattern: re.Pattern[str], where: str) -> list[int]:
        found = [j for j, name in enumerate(self._names) if pattern.search(name)]
        if not found:
            raise ValueError(
                f"{where} has the pattern {pattern.pattern!r}, which matches no column. The "
                f"columns are {listing(self._names)}."
            )
        return found

    def _call(self, function: Any) -> Any:
        chosen = function(self._table.rows())
        if isinstance(function, make_column_selector):  # its integers are labels, not positions
            return [str(label) if is_integer(label) else label for label in chosen]
        return chosen


def check_disjoint(groups: Groups, names: list[str]) -> None:
    shared = np.flatnonzero(np.bincount(np.concatenate(list(groups.values()))) > 1)
    if len(shared):
        owners = [name for name, columns in groups.items() if shared[0] in columns]
        raise ValueError(
            f"The groups {listing(owners)} in feature_groups overlap in the column "
            f"{names[shared[0]]!r}, and here they may not. Merge them, or give the column to one."
        )


def column_positions(table: Table, names: list[str]) -> dict[Any, int]:
    """Map each way of naming a column to its position."""
    positions: dict[Any, int] = {name: j for j, name in enumerate(names)}
    for j, label in enumerate(table.labels or ()):
        positions.setdefault(str(label) if is_integer(label) else label, j)
    return positions


def _is_key(value: object, positions: dict[Any, int]) -> bool:
    try:
        return value in positions
    except TypeError:  # it cannot be hashed
        return False


def _ordered(items: Any) -> Iterable[Any]:
    return sorted(items, key=str) if isinstance(items, set | frozenset) else items


def column_names(feature_names: Any, table: Table) -> list[str]:
    if feature_names is None:
        return table.names
    if not is_collection(feature_names):
        raise TypeError(f"feature_names must be a list of names; got {feature_names!r}.")
    names = [str(name) for name in feature_names]
    if len(names) != table.n_columns:
        raise ValueError(
            f"feature_names has {len(names)} names but X has {table.n_columns} columns."
        )
    check_unique(names, "entries of feature_names")
    return names


def check_unique(names: list[str], what: str) -> None:
    repeated = [name for name, count in Counter(names).items() if count > 1]
    if repeated:
        raise ValueError(f"Two {what} have the same name: {listing(repeated)}. Rename one.")


def find_column(column: Any, positions: dict[Any, int], n_columns: int, where: str) -> int:
    """Return the position of a column. An integer is always a position."""
    if is_integer(column):
        if not -n_columns <= column < n_columns:
            raise ValueError(
                f"{where} has position {column}, which is out of range: X has {n_columns} "
                f"columns, 0 to {n_columns - 1}."
            )
        return int(column) % n_columns
    if _is_key(column, positions):
        return positions[column]
    names = [name for name in positions if isinstance(name, str)]
    close = get_close_matches(str(column), names)
    hint = f"Did you mean {listing(close)}?" if close else f"The columns are {listing(names)}."
    raise ValueError(f"{where} has the unknown column {column!r}. {hint}")


def name_group(names: list[str]) -> str:
    """Name a group after its columns."""
    joined = ", ".join(names)
    if len(names) == 1 or len(joined) <= _LONGEST_NAME:
        return joined
    return f"{names[0][:_LONGEST_NAME]}, … ({len(names)} columns)"


def unique_names(names: Iterable[str]) -> list[str]:
    """Number the names that come again."""
    unique: dict[str, None] = {}
    for name in names:
        candidate = name
        count = 1
        while candidate in unique:
            count += 1
            candidate = f"{name} ({count})"
        unique[candidate] = None
    return list(unique)
