"""Exact interventional Shapley values of a ``Packed`` ensemble.

A row or a donor *fails* a group at a node if one of the group's splits on the way there would send
it the other way. A mix of the two can reach a leaf only if no group is failed by both. It must then
take from the row the ``a`` groups that the donor fails, and from the donor the ``b`` groups that
the row fails. In that game each of the first gains ``(a - 1)! b! / (a + b)!`` of the leaf, and each
of the second loses ``a! (b - 1)! / (a + b)!``.

Each tree is walked once, depth first, with a block of rows and of donors side by side. The groups
on the path are numbered by *slot*, in the order in which they are met.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import beta

from permimp._algorithms.trees.compiled import LEAF, LEFT, ONE, RIGHT, WIDE, ZERO, U, goes_right
from permimp._algorithms.trees.format import Packed
from permimp._utils.arrays import LANES, Array, aligned_zeros, slices
from permimp._utils.compiler import compiled
from permimp._utils.memory import Share, items_per_chunk
from permimp._utils.vectors import add_to_lanes, lowest_bit
from permimp._utils.workers import stop_if_cancelled

WORDS = 2
DONORS = 64 * WORDS  # at once
FEW_SLOTS = 8  # with so few, many rows fail the same ones, and their shares are computed once
_SPLITS_PER_CALL = 2**15  # Python must get control back often enough to notice Ctrl-C


class _Path(NamedTuple):
    """The state at each level of the walk. A *case* is one of the donors or, after them, a row."""

    failed: Array  # levels × runs of 16 slots × cases: a bit for each slot
    n_failed: Array  # levels × cases
    partners: Array  # levels × words × rows: a bit for each donor with which a row can get here
    n_slots: Array  # for each level
    groups: Array  # for each slot


def shapley_values(
    trees: Packed, owner: Array, n_groups: int, teams: Array | None, rows: Array, donors: Array
) -> Array:
    """Return rows × groups × sums. A column's ``owner`` is its group, or ``n_groups`` for none.

    With ``teams``, which give each group's coalition, they are Owen values.
    """
    n_levels = trees.depth + 1
    n_slots = min(n_levels, n_groups)
    n_runs = n_slots // LANES + 1
    weights = np.zeros((n_slots + 2, n_slots + 2))
    weights[1:, 1:] = beta(*np.ogrid[1 : n_slots + 2, 1 : n_slots + 2])
    shares = aligned_zeros((2**FEW_SLOTS + n_runs) * LANES)
    n_trees = max(1, _SPLITS_PER_CALL * 4 * len(trees.roots) // max(len(trees.splits), 1))
    row_bytes = 4 * len(owner) + n_levels * (2 * n_runs + 4 + 8 * WORDS)

    found = np.zeros((len(rows), n_groups, len(trees.base)))
    for block in slices(len(rows), min(512, items_per_chunk(row_bytes, Share.BUFFER))):
        size = block.stop - block.start
        path = _Path(
            np.zeros((n_levels, n_runs, DONORS + size), np.uint16),
            np.zeros((n_levels, DONORS + size), np.uint32),
            np.zeros((n_levels, WORDS, size), U),
            np.zeros(n_levels, U),
            np.zeros(n_slots + 1, np.uint32),
        )
        for part in slices(len(donors), DONORS):
            present = np.arange(DONORS) < part.stop - part.start
            path.partners[0] = np.packbits(present, bitorder="little").view("<u8")[:, None]
            values = trees.values.take(np.append(np.resize(donors[part], DONORS), rows[block]), 1)
            for run in slices(len(trees.roots), n_trees):
                stop_if_cancelled()
                _add_trees(
                    values, trees.splits, trees.sets, trees.leaves, trees.roots[run],
                    trees.first_sum[run], trees.leaf_width, owner, teams, weights, path,
                    shares, found[block],
                )  # fmt: skip
    found /= len(donors)
    return found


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
    teams: Array | None,
    weights: Array,
    path: _Path,
    shares: Array,
    found: Array,
) -> None:
    n_rows, n_groups = found.shape[:2]
    wrong, active = np.empty(values.shape[1], np.uint16), np.empty(n_rows + 1, np.uint32)
    known = np.empty(2**FEW_SLOTS, np.bool_)
    splits_on_path, next_side = np.empty(len(path.n_slots), U), np.empty(len(path.n_slots), U)
    for tree in range(len(roots)):
        level = 0 if roots[tree] < LEAF else -1
        splits_on_path[0], next_side[0] = roots[tree], 0
        while level >= 0:
            at, side = splits_on_path[level], next_side[level]
            if side > ONE:
                level -= 1
                continue
            next_side[level] += ONE
            child = _take_branch(values[splits[at]], splits, sets, at, side, wrong)
            if not _descend(path, level, owner[splits[at]], n_groups, wrong):
                continue
            if child < LEAF:
                level += 1
                splits_on_path[level], next_side[level] = child, 0
            else:
                leaf = leaves[child ^ LEAF :][:leaf_width]
                first = first_sum[tree]
                if teams is None:
                    _pay(path, level + 1, leaf, first, weights, shares, known, active, found)
                else:
                    _pay_teams(path, level + 1, leaf, first, weights, teams, found)


@compiled(_nrt=False)
def _take_branch(
    values: Array, splits: Array, sets: Array | None, at: np.uint64, side: np.uint64, wrong: Array
) -> np.uint64:
    """Mark the cases that go the other way, and return the child.

    The split that leads NaN back to the left child is taken with its parent. Else the walk would
    cover that child twice.
    """
    left, right = U(splits[at + LEFT]), U(splits[at + RIGHT])
    for k in range(len(values)):
        wrong[k] = goes_right(values[k], splits, sets, at) ^ side
    if right < LEAF and splits[right + RIGHT] == left:
        right = U(splits[right + LEFT])
        for k in range(len(values)):
            wrong[k] ^= np.isnan(values[k])
    return right if side else left


@compiled(_nrt=False)
def _descend(path: _Path, level: int, group: int, n_groups: int, wrong: Array) -> bool:
    """Fill in the next level, and tell whether any row gets there. This writes to ``wrong``."""
    n_slots, slot = path.n_slots[level], ZERO
    path.groups[n_slots] = group
    while path.groups[slot] != group:
        slot += ONE
    grouped = group < n_groups
    path.n_slots[level + 1] = n_slots + U(grouped and slot == n_slots)

    before, after = path.n_failed[level], path.n_failed[level + 1]
    for run in range(path.failed.shape[1]):
        old, new = path.failed[level, run], path.failed[level + 1, run]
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

    reached, failing = ZERO, wrong[DONORS:]
    for word in range(WORDS):
        barred = ZERO
        for k in range(64):
            barred |= U(wrong[64 * word + k]) << U(k)
        old, new = path.partners[level, word], path.partners[level + 1, word]
        for i in range(len(old)):
            new[i] = old[i] & ~(barred if failing[i] else ZERO)
            reached |= new[i]
    return reached != ZERO


@compiled(_nrt=False)
def _pay(
    path: _Path,
    level: int,
    leaf: Array,
    first_sum: int,
    weights: Array,
    shares: Array,
    known: Array,
    active: Array,
    found: Array,
) -> None:
    """Share out a leaf among the groups on its path, for each row that some donor brings there."""
    n_slots, partners, n_active = path.n_slots[level], path.partners[level], ZERO
    failed, n_failed = path.failed[level], path.n_failed[level]
    for i in range(len(found)):
        active[n_active] = i
        n_active += U(partners[0, i] | partners[1, i] != ZERO)
    few = n_slots <= FEW_SLOTS
    if few:
        known[:] = False
    for i in active[:n_active]:
        case = U(DONORS) + i
        key = U(failed[0, case]) if few else ZERO
        if not (few and known[key]):
            known[key] = True
            gains, losses = weights[n_failed[case] + ONE], weights[n_failed[case]]
            for run in range((n_slots + WIDE - ONE) // WIDE):
                start, loss = (key + U(run)) * WIDE, 0.0
                for k in range(WIDE):
                    shares[start + U(k)] = 0
                for word in range(WORDS):
                    donors = partners[word, i]
                    while donors:
                        donor = U(64 * word) + lowest_bit(donors)
                        donors &= donors - ONE
                        add_to_lanes(shares, start, failed[run, donor], gains[n_failed[donor]])
                        loss += losses[n_failed[donor] + ONE]
                add_to_lanes(shares, start, failed[run, case], -loss)
        for s in range(len(leaf)):
            amount, column = leaf[s], U(first_sum + s)
            for slot in range(n_slots):
                found[i, path.groups[slot], column] += amount * shares[key * WIDE + U(slot)]


@compiled()
def _pay_teams(
    path: _Path, level: int, leaf: Array, first_sum: int, weights: Array, teams: Array, found: Array
) -> None:
    """The same for Owen values: the coalitions play the game, and then the groups inside each.

    A coalition that has groups of both kinds is the only one that can tip the leaf, and with two
    such coalitions no order reaches it.
    """
    n_slots, failed = int(path.n_slots[level]), path.failed[level]
    team_of = teams[path.groups[:n_slots]]
    leader = np.array([np.argmax(team_of == team) for team in team_of])  # the team's first slot
    kind, members = np.empty(n_slots, np.int64), np.empty((n_slots, 3), np.int64)
    for i in range(len(found)):
        for word in range(WORDS):
            donors = path.partners[level, word, i]
            while donors:
                donor = 64 * word + int(lowest_bit(donors))
                donors &= donors - ONE
                members[:] = 0
                for slot in range(n_slots):  # 1: from the row; 2: from the donor; 0: from either
                    cases, bit = failed[slot // LANES], slot % LANES
                    kind[slot] = (cases[donor] >> bit & 1) + 2 * (cases[DONORS + i] >> bit & 1)
                    members[leader[slot], kind[slot]] += 1
                a = b = n_mixed = 0
                for slot in range(n_slots):
                    n_mixed += members[slot, 1] > 0 and members[slot, 2] > 0
                    a += members[slot, 1] > 0 and members[slot, 2] == 0
                    b += members[slot, 1] == 0 and members[slot, 2] > 0
                for slot in range(n_slots if n_mixed < 2 else 0):
                    own, given = members[leader[slot], 1], members[leader[slot], 2]
                    if not kind[slot] or (n_mixed and not (own and given)):
                        continue
                    if n_mixed:
                        inside = (
                            weights[own, given + 1] if kind[slot] == 1 else -weights[own + 1, given]
                        )
                        share = weights[a + 1, b + 1] * inside
                    else:
                        share = weights[a, b + 1] / own if own else -weights[a + 1, b] / given
                    for s in range(len(leaf)):
                        found[i, path.groups[slot], first_sum + s] += share * leaf[s]
