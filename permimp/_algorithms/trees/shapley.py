"""Exact interventional Shapley values of a ``Packed`` ensemble.

A row or a donor *fails* a group at a node if one of the group's splits on the way there would send
it the other way. A mix of the two can reach a leaf only if no group is failed by both.

Each tree is walked once, depth first, with a block of rows and of donors side by side. The groups
on the path are numbered by *slot*, in the order in which they are met. At each leaf,
``payouts.py`` shares out its value.
"""

from collections.abc import Sequence

import numpy as np

from permimp._algorithms.trees.compiled import LEAF, LEFT, ONE, RIGHT, WIDE, ZERO, U, goes_right
from permimp._algorithms.trees.format import SPLIT_WORDS, Packed
from permimp._algorithms.trees.payouts import (
    DONORS,
    WORD_BITS,
    WORDS,
    Path,
    Room,
    Teams,
    make_room,
    make_teams,
    pay,
)
from permimp._utils.arrays import LANES, Array, slices
from permimp._utils.compiler import compiled
from permimp._utils.memory import Share, items_per_chunk
from permimp._utils.workers import stop_if_cancelled

_SPLITS_PER_CALL = 2**12  # Python must get control back often enough to notice Ctrl-C
_MOST_ROWS = 512  # in a block


def shapley_values(
    trees: Packed,
    owner: Array,
    n_groups: int,
    coalitions: Sequence[list[int]],
    rows: Array,
    donors: Array,
) -> Array:
    """Return rows × groups × sums. A column's ``owner`` is its group, or ``n_groups`` for none.

    If some coalition has several groups, they are Owen values.
    """
    teams = _team_of_each_group(coalitions, n_groups)
    n_levels = trees.depth + 1
    n_slots = min(n_levels, n_groups)
    splits_per_tree = max(1, len(trees.splits) // SPLIT_WORDS // len(trees.roots))
    trees_per_call = max(1, _SPLITS_PER_CALL // splits_per_tree)
    level_bytes = 2 * (n_slots // LANES + 1) + 4 + 8 * WORDS  # a row's part of a ``Path``
    row_bytes = 4 * len(owner) + n_levels * level_bytes

    found = np.zeros((len(rows), n_groups, len(trees.base)))
    for block in slices(len(rows), min(_MOST_ROWS, items_per_chunk(row_bytes, Share.BUFFER))):
        n_rows = block.stop - block.start
        path = _make_path(n_levels, n_slots, n_rows)
        room = make_room(n_slots, n_rows)
        team_room = None if teams is None else make_teams(teams, n_slots, n_rows)
        for part in slices(len(donors), DONORS):
            present = np.arange(DONORS) < part.stop - part.start
            path.partners[0] = np.packbits(present, bitorder="little").view("<u8")[:, None]
            cases = np.append(np.resize(donors[part], DONORS), rows[block])
            values = trees.values.take(cases, axis=1)
            for some in slices(len(trees.roots), trees_per_call):
                stop_if_cancelled()
                _add_trees(
                    values=values,
                    splits=trees.splits,
                    sets=trees.sets,
                    leaves=trees.leaves,
                    roots=trees.roots[some],
                    first_sum=trees.first_sum[some],
                    leaf_width=trees.leaf_width,
                    owner=owner,
                    teams=team_room,
                    path=path,
                    room=room,
                    found=found[block],
                )
    found /= len(donors)
    return found


def _team_of_each_group(coalitions: Sequence[list[int]], n_groups: int) -> Array | None:
    """Number the coalitions, or return None if every group stands alone."""
    if all(len(coalition) == 1 for coalition in coalitions):
        return None
    teams = np.empty(n_groups, dtype=np.int64)
    for team, coalition in enumerate(coalitions):
        teams[coalition] = team
    return teams


def _make_path(n_levels: int, n_slots: int, n_rows: int) -> Path:
    return Path(
        failed=np.zeros((n_levels, n_slots // LANES + 1, DONORS + n_rows), np.uint16),
        n_failed=np.zeros((n_levels, DONORS + n_rows), np.uint32),
        partners=np.zeros((n_levels, WORDS, n_rows), U),
        n_slots=np.zeros(n_levels, U),
        groups=np.zeros(n_slots + 1, np.uint32),
    )


@compiled()
def _add_trees(
    values: Array,
    splits: Array,
    sets: Array | None,
    leaves: Array,
    roots: Array,
    first_sum: Array,
    leaf_width: int,
    owner: Array,
    teams: Teams | None,
    path: Path,
    room: Room,
    found: Array,
) -> None:
    n_groups = found.shape[1]
    wrong = np.empty(values.shape[1], np.uint16)
    split_at = np.empty(len(path.n_slots), U)  # for each level
    next_side = np.empty(len(path.n_slots), U)  # 0 for the left, 1 for the right, 2 when done
    for tree in range(len(roots)):
        level = 0 if roots[tree] < LEAF else -1
        split_at[0] = roots[tree]
        next_side[0] = 0
        while level >= 0:
            at = split_at[level]
            side = next_side[level]
            if side > ONE:
                level -= 1
                continue
            next_side[level] += ONE
            child = _take_branch(values[splits[at]], splits, sets, at, side, wrong)
            if not _descend(path, level, owner[splits[at]], n_groups, wrong):
                continue
            if child < LEAF:
                level += 1
                split_at[level] = child
                next_side[level] = 0
            else:
                leaf = leaves[child ^ LEAF :][:leaf_width]
                pay(path, level + 1, leaf, first_sum[tree], teams, room, found)


@compiled(_nrt=False)
def _take_branch(
    values: Array, splits: Array, sets: Array | None, at: np.uint64, side: np.uint64, wrong: Array
) -> np.uint64:
    """Mark the cases that go the other way, and return the child.

    A split that was added to lead NaN back to the left child is taken together with its parent.
    Otherwise the walk would cover that child twice.
    """
    left = U(splits[at + LEFT])
    right = U(splits[at + RIGHT])
    for k in range(len(values)):
        wrong[k] = goes_right(values[k], splits, sets, at) ^ side
    if right < LEAF and splits[right + RIGHT] == left:
        right = U(splits[right + LEFT])
        for k in range(len(values)):
            wrong[k] ^= np.isnan(values[k])
    return right if side else left


@compiled(_nrt=False)
def _descend(path: Path, level: int, group: int, n_groups: int, wrong: Array) -> bool:
    """Fill in the next level, and tell whether any row gets there. This writes to ``wrong``."""
    # Find the slot of the group, or give it the next one.
    n_slots = path.n_slots[level]
    path.groups[n_slots] = group
    slot = ZERO
    while path.groups[slot] != group:
        slot += ONE
    grouped = group < n_groups
    path.n_slots[level + 1] = n_slots + U(grouped and slot == n_slots)

    # The cases that go the wrong way fail that slot. ``wrong`` then marks all that fail it.
    before = path.n_failed[level]
    after = path.n_failed[level + 1]
    for run in range(path.failed.shape[1]):
        old = path.failed[level, run]
        new = path.failed[level + 1, run]
        bit = np.uint16(ONE << slot % WIDE if grouped and run == slot // WIDE else ZERO)
        for k in range(len(old)):
            new[k] = old[k] | bit * wrong[k]
        if bit:
            for k in range(len(old)):
                after[k] = before[k] + (new[k] != old[k])
                wrong[k] = new[k] & bit != 0
    if not grouped:  # such a column is always the row's, as if every donor failed it
        for k in range(len(before)):
            after[k] = before[k]
        wrong[:DONORS] = 1

    # A row that fails the slot loses the donors that fail it too.
    reached = ZERO
    failing = wrong[DONORS:]
    for word in range(WORDS):
        barred = ZERO
        for k in range(WORD_BITS):
            barred |= U(wrong[WORD_BITS * word + k]) << U(k)
        old = path.partners[level, word]
        new = path.partners[level + 1, word]
        for i in range(len(old)):
            new[i] = old[i] & ~(barred if failing[i] else ZERO)
            reached |= new[i]
    return reached != ZERO
