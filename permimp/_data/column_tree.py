"""From ``tree`` in any form to one tree of named nodes, whose leaves are the columns."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.cluster.hierarchy import is_valid_linkage, maxdists

from permimp._data.grouping import association_tree
from permimp._data.groups import GroupReader, check_unique, name_group, unique_names
from permimp._data.table import Table
from permimp._utils.arrays import Array
from permimp._utils.errors import listing


@dataclass(eq=False, repr=False)
class Node:
    name: str
    children: list["Node"] = field(default_factory=list)
    column: int | None = None  # of a leaf
    height: float | None = None  # one minus the association of its children, if that is known

    def walk(self) -> Iterator["Node"]:
        """Yield each node before its children. A tree may be too deep for recursion."""
        waiting = [self]
        while waiting:
            node = waiting.pop()
            yield node
            waiting += reversed(node.children)


class ColumnTree:
    """The nodes, and the columns under each."""

    def __init__(self, root: Node) -> None:
        self.root = root
        self.nodes = list(root.walk())
        # A node's columns are a stretch of the leaves. Lists for all could take much memory.
        self._leaves = [node.column for node in self.nodes if node.column is not None]
        self._stretches: dict[Node, slice] = {}
        self.levels: dict[Node, int] = {}  # above the leaves; the nodes of one share no column
        n_left = len(self._leaves)
        for node in reversed(self.nodes):
            stop = self._stretches[node.children[-1]].stop if node.children else n_left
            n_left -= not node.children
            self._stretches[node] = slice(n_left, stop)
            self.levels[node] = 1 + max(map(self.levels.__getitem__, node.children), default=-1)

    def columns(self, node: Node) -> list[int]:
        return sorted(self._leaves[self._stretches[node]])

    def size(self, node: Node) -> int:
        stretch = self._stretches[node]
        return stretch.stop - stretch.start


def resolve_tree(tree: Any, table: Table, names: list[str]) -> ColumnTree:
    """Check the caller's tree against the columns, or build the default one."""
    if isinstance(tree, Mapping):
        return _read_dicts(tree, table, names)
    linkage = association_tree(table) if tree is None else _check_linkage(tree, len(names))
    return _read_linkage(linkage, names)


def _check_linkage(tree: Any, n_columns: int) -> Array:
    try:
        linkage = np.array(tree, dtype=float)
        is_valid_linkage(linkage, throw=True, name="tree")
        joined = np.sort(linkage[:, :2], axis=None)
        if not np.array_equal(joined, np.arange(len(joined))) or not np.isfinite(linkage).all():
            raise ValueError("It must join each node once, at a finite height.")
    except (TypeError, ValueError) as error:
        raise ValueError(
            "tree must be None, a linkage matrix from scipy.cluster.hierarchy.linkage, or nested "
            f"dicts such as {{'body': ['bmi', 'bp'], 'blood': {{...}}}}. {error}"
        ) from None
    if len(linkage) + 1 != n_columns:
        raise ValueError(
            f"The linkage matrix in tree has {len(linkage) + 1} leaves, but X has {n_columns} "
            "columns. Cluster the columns, not the rows: for example, pass X.T to linkage."
        )
    return linkage


def _read_linkage(linkage: Array, names: list[str]) -> ColumnTree:
    nodes = [Node(name, column=j, height=0.0) for j, name in enumerate(names)]
    firsts = list(range(len(names)))  # each node's first column, by which siblings are ordered
    heights = maxdists(linkage) if len(linkage) else []  # so that none is below its children
    for pair, height in zip(linkage[:, :2].astype(int), heights, strict=True):
        left, right = sorted(pair, key=firsts.__getitem__)
        nodes.append(Node("", [nodes[left], nodes[right]], height=float(height)))
        firsts.append(firsts[left])
    tree = ColumnTree(nodes[-1])
    titles = (name_group([names[j] for j in tree.columns(node)]) for node in nodes)
    for node, title in zip(nodes, unique_names(titles), strict=True):
        node.name = title
    return tree


def _read_dicts(given: Mapping[Any, Any], table: Table, names: list[str]) -> ColumnTree:
    reader = GroupReader(table, names, "tree")

    def read(item: Any, name: Any) -> list[Node]:
        if isinstance(item, Mapping) and item:
            return [_join(str(key), read(value, key)) for key, value in item.items()]
        if isinstance(item, list) and any(isinstance(part, Mapping) for part in item):
            return [node for part in item for node in read(part, name)]
        return [Node(names[j], column=j) for j in reader.columns(item, name).tolist()]

    top = read(given, "{}")
    tree = ColumnTree(top[0] if len(top) == 1 else Node(name_group(names), top))
    counts = np.bincount(tree.columns(tree.root), minlength=len(names))
    if repeated := [names[j] for j in np.flatnonzero(counts > 1)]:
        raise ValueError(f"tree has {listing(repeated)} more than once. Give a column one place.")
    if missing := [names[j] for j in np.flatnonzero(counts == 0)]:
        raise ValueError(
            f"tree lacks the columns {listing(missing)}. Add them, for example as 'other': [...]. "
            "To measure only some groups, use permutation_importance with feature_groups."
        )
    check_unique([node.name for node in tree.nodes], "nodes or columns in tree")
    return tree


def _join(name: str, children: list[Node]) -> Node:
    """A node with one child would repeat it, so the two become one."""
    if len(children) == 1:
        return Node(name, children[0].children, children[0].column)
    return Node(name, children)
