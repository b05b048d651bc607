"""Exact interventional Shapley values of a ``Packed`` ensemble.

A row or a donor *fails* a group at a node if one of the group's splits on the way there would send
it the other way. A mix of the two can reach a leaf only if no group is failed by both.

Each tree is walked once, depth first, with a block of rows and of donors side by side. The groups
on the path are numbered by *slot*, in the order in which they are met. At each leaf,
``pay`` shares out its value.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import beta

from permimp._algorithms.trees.compiled import LEAF, LEFT, ONE, RIGHT, WIDE, ZERO, U, goes_right
from permimp._algorithms.trees.format import SPLIT_WORDS, Packed
from permimp._utils.arrays import LANES, Array, aligned_zeros, slices
from permimp._utils.compiler import compiled
from permimp._utils.memory import Share, items_per_chunk
from permimp._utils.vectors import add_to_lanes, lowest_bit
from permimp._utils.workers import stop_if_cancelled

_SPLITS_PER_CALL = 2**12  # Python must get control back often enough to notice Ctrl-C
_MOST_ROWS = 512  # in a block

WORD_BITS = 64
WORDS = 2
DONORS = WORD_BITS * WORDS  # at once
FEW_SLOTS = 8  # with so few, many rows fail the same ones, and their shares are computed once


class Path(NamedTuple):
    """The state at each level of the walk. A *case* is one of the donors or, after them, a row."""

    failed: Array  # levels × runs of 16 slots × cases: a bit for each slot
    n_failed: Array  # levels × cases
    partners: Array  # levels × words × rows: a bit for each donor with which a row can get here
    n_slots: Array  # for each level
    groups: Array  # for each slot


class Room(NamedTuple):
    """What is worked out for one leaf. With few slots, a row's *key* is the slots that it fails."""

    weights: Array
    active: Array  # the rows that some donor brings to the leaf
    known: Array  # for each key, whether its shares are computed
    shares: Array  # of each slot, from 16 × the key on


class Teams(NamedTuple):
    """The coalitions. On a path, each is known by its first slot, the *leader*."""

    of_group: Array
    leader: Array  # of each slot
    n_members: Array  # leaders × cases: how many of the team's slots the case fails
    failed: Array  # as in ``Path``, with a bit for each leader
    n_failed: Array  # teams, for each case
    portions: Array  # donors × slots: a failed slot's part of its team's gain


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
            values = np.ascontiguousarray(trees.values[:, cases])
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


# How one leaf is shared out among the groups on its path.
#
# A mix of a row and a donor reaches the leaf only if it takes from the row the ``a`` groups that
# the donor fails, and from the donor the ``b`` groups that the row fails. Each of the first gains
# ``(a - 1)! b! / (a + b)!`` of the leaf, and each of the second loses ``a! (b - 1)! / (a + b)!``.
# With the beta function in ``weights``, these are ``weights[a, b + 1]`` and ``weights[a + 1, b]``.


def make_room(n_slots: int, n_rows: int) -> Room:
    weights = np.zeros((n_slots + 2, n_slots + 2))
    weights[1:, 1:] = beta(*np.ogrid[1 : n_slots + 2, 1 : n_slots + 2])
    return Room(
        weights=weights,
        active=np.empty(n_rows + 1, np.uint32),
        known=np.empty(2**FEW_SLOTS, np.bool_),
        shares=aligned_zeros((2**FEW_SLOTS + n_slots // LANES + 1) * LANES),
    )


def make_teams(of_group: Array, n_slots: int, n_rows: int) -> Teams:
    n_cases = DONORS + n_rows
    return Teams(
        of_group=of_group,
        leader=np.zeros(n_slots, U),
        n_members=np.zeros((n_slots, n_cases), np.uint16),
        failed=np.zeros((n_slots // LANES + 1, n_cases), np.uint16),
        n_failed=np.zeros(n_cases, np.uint16),
        portions=np.zeros((DONORS, n_slots)),
    )


@compiled(_nrt=False)
def pay(
    path: Path,
    level: int,
    leaf: Array,
    first_sum: int,
    teams: Teams | None,
    room: Room,
    found: Array,
) -> None:
    """Add each group's share of a leaf to ``found``, which is rows × groups × sums."""
    n_slots = path.n_slots[level]
    partners = path.partners[level]
    n_active = ZERO
    for i in range(len(found)):
        room.active[n_active] = i
        n_active += U(partners[0, i] | partners[1, i] != ZERO)
    in_teams = False
    if teams is not None:
        in_teams = _find_leaders(path, level, teams)
        if in_teams:
            _count_members(path, level, teams)

    few = n_slots <= FEW_SLOTS
    if few:
        room.known[:] = False
    for i in room.active[:n_active]:
        key = U(path.failed[level, 0, U(DONORS) + i]) if few else ZERO
        if not (few and room.known[key]):
            room.known[key] = True
            shares = room.shares[key * WIDE :]
            if teams is not None and in_teams:
                _team_shares(path, level, i, teams, room.weights, shares)
            else:
                _shares(path, level, i, room.weights, shares)
        for s in range(len(leaf)):
            amount = leaf[s]
            column = U(first_sum + s)
            for slot in range(n_slots):
                found[i, path.groups[slot], column] += amount * room.shares[key * WIDE + U(slot)]


@compiled(_nrt=False, forceinline=True)
def _shares(path: Path, level: int, row: int, weights: Array, shares: Array) -> None:
    """Add up each slot's share of the leaf, over the donors that bring a row there."""
    case = U(DONORS) + row
    failed = path.failed[level]
    n_failed = path.n_failed[level]
    gains = weights[n_failed[case] + ONE]  # the beta function is symmetric
    losses = weights[n_failed[case]]
    for run in range((path.n_slots[level] + WIDE - ONE) // WIDE):
        start = U(run) * WIDE
        for k in range(WIDE):
            shares[start + U(k)] = 0
        loss = 0.0
        for word in range(WORDS):
            donors = path.partners[level, word, row]
            while donors:
                donor = U(WORD_BITS * word) + lowest_bit(donors)
                donors &= donors - ONE
                add_to_lanes(shares, start, WIDE, failed[run, donor], gains[n_failed[donor]])
                loss += losses[n_failed[donor] + ONE]
        add_to_lanes(shares, start, WIDE, failed[run, case], -loss)


@compiled(_nrt=False)
def _find_leaders(path: Path, level: int, teams: Teams) -> bool:
    """Tell whether any team has several slots. If none has, the teams change nothing."""
    has_several = False
    for slot in range(path.n_slots[level]):
        leader = ZERO
        while teams.of_group[path.groups[leader]] != teams.of_group[path.groups[slot]]:
            leader += ONE
        teams.leader[slot] = leader
        has_several |= leader != slot
    return has_several


@compiled(_nrt=False)
def _count_members(path: Path, level: int, teams: Teams) -> None:
    """Fill in which teams each case fails, and by how many of their slots."""
    n_slots = path.n_slots[level]
    n_cases = len(teams.n_failed)
    for slot in range(n_slots):
        failed = path.failed[level, slot // WIDE]
        n_members = teams.n_members[teams.leader[slot]]
        bit = np.uint16(ONE << slot % WIDE)
        if teams.leader[slot] == slot:
            n_members[:] = 0
        for case in range(n_cases):
            n_members[case] += failed[case] & bit != 0

    teams.failed[:] = 0
    teams.n_failed[:] = 0
    for slot in range(n_slots):
        failed = path.failed[level, slot // WIDE]
        n_members = teams.n_members[teams.leader[slot]]
        bit = np.uint16(ONE << slot % WIDE)
        for donor in range(DONORS):
            teams.portions[donor, slot] = (failed[donor] & bit != 0) / max(n_members[donor], 1)
        if teams.leader[slot] == slot:
            failed_teams = teams.failed[slot // WIDE]
            for case in range(n_cases):
                failed_teams[case] |= bit * (n_members[case] != 0)
                teams.n_failed[case] += n_members[case] != 0


@compiled(_nrt=False)
def _team_shares(
    path: Path, level: int, row: int, teams: Teams, weights: Array, shares: Array
) -> None:
    """Like ``_shares``, for Owen values: the teams play the game, then the groups inside each.

    A team is *mixed* if the row fails some of its slots and the donor others. Then only the groups
    of that team can tip the leaf. With two mixed teams, no order of the players reaches it.
    """
    n_slots = path.n_slots[level]
    case = U(DONORS) + row
    failed = path.failed[level]
    b = teams.n_failed[case]
    for slot in range(n_slots):
        shares[slot] = 0
    loss = 0.0
    for word in range(WORDS):
        donors = path.partners[level, word, row]
        while donors:
            donor = U(WORD_BITS * word) + lowest_bit(donors)
            donors &= donors - ONE
            a = teams.n_failed[donor]
            n_mixed = 0
            mixed = ZERO
            for run in range(len(teams.failed)):
                both = U(teams.failed[run, donor] & teams.failed[run, case])
                while both:
                    n_mixed += 1
                    mixed = U(run) * WIDE + lowest_bit(both)
                    both &= both - ONE

            if n_mixed == 0:
                gain = weights[a, b + ONE]
                loss += weights[a + ONE, b]
                for slot in range(n_slots):
                    shares[slot] += gain * teams.portions[donor, slot]
            elif n_mixed == 1:
                chance = weights[a, b]  # that the other teams come in the right order
                n_own = teams.n_members[mixed, donor]
                n_given = teams.n_members[mixed, case]
                inner_gain = chance * weights[n_own, n_given + ONE]
                inner_loss = chance * weights[n_own + ONE, n_given]
                for slot in range(mixed, n_slots):
                    if teams.leader[slot] == mixed:
                        shares[slot] += inner_gain * _fails(failed, donor, slot)
                        shares[slot] -= inner_loss * _fails(failed, case, slot)

    for slot in range(n_slots):
        if _fails(failed, case, slot):
            shares[slot] -= loss / teams.n_members[teams.leader[slot], case]


@compiled(inline="always")
def _fails(failed: Array, case: np.uint64, slot: np.uint64) -> np.uint64:
    return failed[slot // WIDE, case] >> slot % WIDE & ONE
