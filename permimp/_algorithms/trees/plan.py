"""Small trees, laid out for the walks in ``shallow.py``. Read the example there first.

The walks fill a table that has one column for each row of the block. Each *line* of the table holds
a node's number, as one byte, for every row. The first ``SMALL_TREE`` = 256 lines are constant: line
k holds k. Each further line is made by a *choice*: for each row, a split's test picks the entry of
one of two earlier lines. Children come before their parents. For the tree of the example::

    line   test of split   if it holds   if not     so the line tells              age 50, pay 12
    256    3: age <= 30    line 6        line 5     the leaf below split 3         5
    257    2: pay <= 9     line 4        line 256   the leaf below split 2         5
    258    0: age <= 40    line 257      line 1     the row's own leaf             1
    259    2: pay <= 9     line 4        line 3     where a donor of age stops     3

Each split has one choice that leads to leaves, as in the first three lines. Split 2 lies between
two splits on age, so it has one more choice for that group. It differs from line 257 in that it
stops at split 3, and does not go on with the row's own age.

Split 0 then gets 259 as its ``left_line``, and 1 as its ``right_line``. These lines tell where its
donors stop next. Pay has only one split, so it needs no more choices.
"""

from typing import NamedTuple

import numpy as np

from permimp._algorithms.trees.compiled import LEAF, LEFT, RIGHT, THRESHOLD, U
from permimp._algorithms.trees.format import SMALL_TREE, SPLIT_WORDS, Packed
from permimp._utils.arrays import LANES, Array
from permimp._utils.compiler import compiled

_NODE = np.dtype(
    [
        ("link", np.uint32),
        ("column", np.uint32),
        ("threshold", np.float32),
        ("group", np.uint32),  # the number of groups, for a leaf or a column in no group
        ("left", np.uint16),
        ("right", np.uint16),
        ("left_line", np.uint32),  # tells where a donor stops next after going left
        ("right_line", np.uint32),
        ("is_first", np.bool_),  # no split above it is on its group
        ("is_last", np.bool_),  # no split below it is on its group
    ],
    align=True,
)
_CHOICE_WORDS = 3
_ALL_DONORS = np.uint16(2**LANES - 1)


class Plan(NamedTuple):
    nodes: Array
    choices: Array  # for each: the split, the line for the left, and the line for the right
    first_node: Array  # of each tree, and then the end
    first_choice: Array
    n_splits: Array  # of each tree; so many of its choices come first, and lead to leaves
    amounts: Array  # sums that a tree adds to × nodes
    onward: Array  # for each node, a full mask of donors if it is a split, and else 0
    first_sum: Array
    n_lines: int


def make_plan(trees: Packed, owner: Array, n_groups: int) -> Plan:
    """A column's ``owner`` is its group, or ``n_groups`` if it has none."""
    n_trees = len(trees.roots)
    nodes = np.zeros(2 * len(trees.splits) // SPLIT_WORDS + n_trees, _NODE)
    first_node = np.zeros(n_trees + 1, dtype=np.int64)
    first_choice = np.zeros(n_trees + 1, dtype=np.int64)
    choices = _lay_out(trees.splits, trees.roots, owner, n_groups, nodes, first_node, first_choice)
    links = nodes["link"][: first_node[-1]]
    is_split = links < LEAF
    leaf = np.where(is_split, 0, links ^ np.uint32(LEAF))
    return Plan(
        nodes=nodes,
        choices=choices.reshape(-1, _CHOICE_WORDS).copy(),
        first_node=first_node,
        first_choice=first_choice,
        n_splits=np.add.reduceat(is_split, first_node[:-1], dtype=np.int64),
        amounts=trees.leaves[leaf + np.arange(trees.leaf_width)[:, None]],
        onward=is_split * _ALL_DONORS,
        first_sum=trees.first_sum,
        n_lines=SMALL_TREE + int(np.diff(first_choice).max()),
    )


@compiled()
def _lay_out(
    splits: Array,
    roots: Array,
    owner: Array,
    n_groups: int,
    nodes: Array,
    first_node: Array,
    first_choice: Array,
) -> Array:
    """Fill in the last three arguments, and return the choices, flattened."""
    choices = np.empty(0, np.uint32)
    to_leaf = np.empty(SMALL_TREE, np.int64)  # for each node, the line that tells the leaf below
    to_stop = np.empty(SMALL_TREE, np.int64)
    below = np.empty(SMALL_TREE, np.bool_)
    last_tree = np.full(n_groups, -1)  # for which each group was planned
    for t in range(len(roots)):
        tree = nodes[first_node[t] :]
        size = _number_nodes(splits, roots[t], owner, n_groups, tree)
        # A group adds choices only if it has two splits, and half of the nodes are splits.
        most_choices = size * (1 + min(n_groups, size // 4))
        needed = _CHOICE_WORDS * (first_choice[t] + most_choices)
        if len(choices) < needed:
            choices = np.concatenate((choices, np.empty(needed, np.uint32)))
        own = choices[_CHOICE_WORDS * first_choice[t] :]

        count = 0
        for k in range(size - 1, -1, -1):
            to_leaf[k] = k
            if tree[k].link < LEAF:
                left = to_leaf[tree[k].left]
                right = to_leaf[tree[k].right]
                to_leaf[k] = _write_choice(own, count, k, left, right)
                count += 1
        for top in range(size):
            if tree[top].group < n_groups and last_tree[tree[top].group] != t:
                last_tree[tree[top].group] = t
                count = _plan_group(tree[:size], top, to_leaf, to_stop, below, own, count)
        first_node[t + 1] = first_node[t] + size
        first_choice[t + 1] = first_choice[t] + count
    return choices[: _CHOICE_WORDS * first_choice[-1]]


@compiled(inline="always")
def _write_choice(choices: Array, position: int, split: int, left: int, right: int) -> int:
    """Return the line that the choice makes."""
    choices[_CHOICE_WORDS * position] = split
    choices[_CHOICE_WORDS * position + 1] = left
    choices[_CHOICE_WORDS * position + 2] = right
    return SMALL_TREE + position


@compiled(_nrt=False)
def _number_nodes(splits: Array, root: int, owner: Array, n_groups: int, tree: Array) -> int:
    """Copy one tree's nodes, level by level, and return how many there are.

    A split that was added for NaN shares a child with its parent. Each level goes from the right,
    so that this child comes just after that split.
    """
    tree[0].link = root
    size = 1
    k = 0
    while k < size:
        node = tree[k]
        at = U(node.link)
        node.group = n_groups
        if at < LEAF:
            node.column = splits[at]
            node.group = owner[splits[at]]
            node.threshold = np.uint32(splits[at + THRESHOLD]).view(np.float32)
            if k + 1 < size and tree[k + 1].link == splits[at + RIGHT]:  # the shared child
                node.right = k + 1
            else:
                node.right = size
                tree[size].link = splits[at + RIGHT]
                size += 1
            node.left = size
            tree[size].link = splits[at + LEFT]
            size += 1
        k += 1
    return size


@compiled(_nrt=False)
def _plan_group(
    tree: Array, top: int, to_leaf: Array, to_stop: Array, below: Array, choices: Array, count: int
) -> int:
    """Join up the splits on the group whose first is ``top``. Return the new count of choices.

    ``to_stop`` gets, for each node, the line that tells where a donor that comes there stops.
    """
    group = tree[top].group
    # Mark the nodes that are below a split on the group. Only those can be reached by donors.
    for k in range(top, len(tree)):
        below[k] = False
    for k in range(top, len(tree)):
        if tree[k].link < LEAF and (below[k] or tree[k].group == group):
            below[tree[k].left] = True
            below[tree[k].right] = True

    for k in range(len(tree) - 1, top - 1, -1):
        node = tree[k]
        to_stop[k] = to_leaf[k]
        if node.link < LEAF and (below[k] or node.group == group):
            left = to_stop[node.left]
            right = to_stop[node.right]
            is_last = left == to_leaf[node.left] and right == to_leaf[node.right]
            if node.group == group:
                to_stop[k] = k
                node.left_line = left
                node.right_line = right
                node.is_first = not below[k]
                node.is_last = is_last
            elif not is_last:
                to_stop[k] = _write_choice(choices, count, k, left, right)
                count += 1
    return count
