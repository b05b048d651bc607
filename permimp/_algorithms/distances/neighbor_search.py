"""The compiled search for the nearest training rows after a shuffle.

Say a row's nearest neighbour is at a distance of 4, and at 6 once the row has its donor's value.
A training row that is at 9 without the shuffled column cannot be nearer, whatever that value is.
So the old neighbours give a bound, and only the training rows within it are looked at again.

Euclidean distances stay squared. Indices are cast to ``U``, which spares numba a test for
negative ones, so that it can use vector instructions.
"""

from typing import NamedTuple

import numpy as np

from permimp._utils.arrays import LANES, Array
from permimp._utils.compiler import compiled
from permimp._utils.vectors import lanes_below, lowest_bit

U = np.uint64

_SUM_ERROR = 64 * 2.0**-52  # of the model's distances, relative to the squares that it expands
_TERM_ERROR = 8  # rounding errors of the model's own dtype, in one distance
_LEAST_WEIGHED = 1e7  # errors; 1 / distance is too inexact for a neighbour that is nearer
_OLD_NEIGHBORS = 3  # times as many as are needed are kept, which gives a closer bound
_ROWS_AT_ONCE = 8  # that share one pass over the training rows
_STORED_AT_ONCE = 256  # so that their distances stay in the cache
_MASK_BITS = 64


class Rule(NamedTuple):
    """How the model finds and weighs its neighbours."""

    k: int
    power: int  # 2 for Euclidean distances, and 1 for Manhattan
    by_distance: bool
    rounding: float


@compiled()
def mean_of_nearest(
    X: Array,
    stored: Array,
    targets: Array,
    rule: Rule,
    columns: Array,
    starts: Array,
    rows: Array,
    donors: Array,
    raw: Array,
) -> None:
    """Fill ``raw``, which is groups × repeats × rows × targets. NaN marks a tie.

    ``stored`` is columns × training rows. Group g is ``columns[starts[g]:starts[g + 1]]``.
    """
    power = rule.power
    n_stored = stored.shape[1]
    n_repeats = donors.shape[1]
    everyone = np.arange(n_stored).astype(U)

    # Distances to all training rows: of some whole rows, and of one without a group's columns.
    wholes = np.empty((_ROWS_AT_ONCE, n_stored))
    rest = np.empty(n_stored)
    # A row's nearest training rows, and their mean target, before the shuffle.
    old_distances = np.empty(_OLD_NEIGHBORS * (rule.k + 1))
    old = np.zeros(len(old_distances), U)
    n_old = min(len(old), n_stored)
    unshuffled = np.empty(targets.shape[1])
    # The training rows that may be nearest after it: their ``rest``, values and new distances.
    candidates = np.empty(n_stored, U)
    kept = np.empty(n_stored)
    values = np.empty((np.diff(starts).max(), n_stored))
    distances = np.empty(n_stored)
    # The nearest after it. One more than k shows whether the last one ties.
    new_distances = np.empty(rule.k + 1)
    new = np.zeros(rule.k + 1, U)
    bounds = np.empty(n_repeats)
    hits = np.empty(n_stored, U)
    scratch = np.empty(n_stored + LANES, np.float32)

    for i, row in enumerate(rows):
        if i % _ROWS_AT_ONCE == 0:
            _fill_distances(wholes, X, rows[i : i + _ROWS_AT_ONCE], stored, power)
        whole = wholes[i % _ROWS_AT_ONCE]
        size = 0.0
        for value in X[row]:
            size += _term(value, power)
        _select(whole, everyone, everyone, n_stored, old_distances, old)
        _mean(old_distances, old, rule, size, targets, unshuffled)

        for g in range(len(starts) - 1):
            group = columns[starts[g] : starts[g + 1]]
            drawn = donors[g if len(donors) > 1 else 0]
            for place, j in enumerate(group):
                start = rest if place else whole
                _add_terms(rest, start, stored[j], X[row, j], power, -1.0, n_stored)
            # The first pass finds the bounds among the old neighbours. The second is the search.
            candidates[:n_old] = old[:n_old]
            count = n_old
            for has_bounds in (False, True):
                for t in range(count):
                    kept[U(t)] = rest[candidates[U(t)]]
                for place, j in enumerate(group):
                    for t in range(count):
                        values[place, U(t)] = stored[j, candidates[U(t)]]
                for r in range(n_repeats):
                    donor = drawn[r, i]
                    unchanged = True
                    new_size = size
                    for j in group:
                        unchanged &= X[donor, j] == X[row, j]
                        new_size += _term(X[donor, j], power)
                    if unchanged:
                        raw[g, r, i] = unshuffled
                        bounds[r] = -np.inf
                        continue
                    for place, j in enumerate(group):
                        start = distances if place else kept
                        _add_terms(distances, start, values[place], X[donor, j], power, 1.0, count)
                    if has_bounds:
                        n_hits = _at_most(distances, count, bounds[r], scratch, hits)
                        _select(distances, candidates, hits, n_hits, new_distances, new)
                        _mean(new_distances, new, rule, new_size, targets, raw[g, r, i])
                    else:
                        _select(distances, candidates, everyone, count, new_distances, new)
                        bounds[r] = new_distances[rule.k]
                if has_bounds or bounds.max() == -np.inf:
                    break
                count = _at_most(rest, n_stored, bounds.max(), scratch, candidates)


@compiled(inline="always")
def _term(difference: float, power: int) -> float:
    return difference * difference if power == 2 else abs(difference)


@compiled(_nrt=False)
def _fill_distances(out: Array, X: Array, rows: Array, stored: Array, power: int) -> None:
    """Fill ``out`` with the distances from some rows to all training rows."""
    for first in range(0, stored.shape[1], _STORED_AT_ONCE):
        count = min(_STORED_AT_ONCE, stored.shape[1] - first)
        for i, row in enumerate(rows):
            for t in range(count):
                out[U(i), U(first + t)] = 0
            for j in range(len(stored)):
                value = X[row, j]
                for t in range(count):
                    out[U(i), U(first + t)] += _term(stored[U(j), U(first + t)] - value, power)


@compiled(_nrt=False)
def _add_terms(
    out: Array, start: Array, column: Array, value: float, power: int, sign: float, count: int
) -> None:
    """Add one column's terms to the distances ``start``, or with a ``sign`` of -1 take them out."""
    for t in range(count):
        out[U(t)] = start[U(t)] + sign * _term(column[U(t)] - value, power)


@compiled(_nrt=False)
def _select(
    distances: Array, rows: Array, places: Array, count: int, least: Array, nearest: Array
) -> None:
    """Sort the least distances at ``places`` into ``least``, and their rows into ``nearest``."""
    for at in range(len(least)):
        least[U(at)] = np.inf
    for t in range(count):
        distance = distances[places[U(t)]]
        at = len(least) - 1
        if distance < least[U(at)]:
            while at and least[U(at - 1)] > distance:
                least[U(at)] = least[U(at - 1)]
                nearest[U(at)] = nearest[U(at - 1)]
                at -= 1
            least[U(at)] = distance
            nearest[U(at)] = rows[places[U(t)]]


@compiled(_nrt=False)
def _at_most(distances: Array, count: int, bound: float, scratch: Array, places: Array) -> int:
    """List the ``places`` of the distances within a bound, and return how many there are.

    They are compared in float32, which may let in a few that are just beyond, but loses none.
    """
    for t in range(count):
        scratch[U(t)] = distances[U(t)]
    for t in range(LANES):
        scratch[U(count + t)] = np.nan
    found = 0
    for start in range(0, count, _MASK_BITS):
        mask = U(0)
        for lane in range(0, min(_MASK_BITS, count - start), LANES):
            mask |= lanes_below(scratch, U(start + lane), np.float32(bound)) << U(lane)
        while mask:
            places[U(found)] = U(start) + lowest_bit(mask)
            found += 1
            mask &= mask - U(1)
    return found


@compiled(_nrt=False)
def _mean(
    distances: Array, nearest: Array, rule: Rule, size: float, targets: Array, out: Array
) -> None:
    """Put the mean target of the nearest in ``out``, or NaN if the model's rounding decides it.

    The model expands the squares, so its error grows with the ``size`` of the row.
    """
    last = distances[rule.k - 1]
    error = _SUM_ERROR * (size + last)
    unsure = not distances[rule.k] - last > error + _TERM_ERROR * rule.rounding * last
    unsure |= rule.by_distance and distances[0] <= _LEAST_WEIGHED * error
    for s in range(len(out)):
        out[U(s)] = np.nan if unsure else 0.0
    if unsure:
        return
    total = 0.0
    for t in range(rule.k):
        weight = 1.0
        if rule.by_distance:
            weight = 1 / (np.sqrt(distances[t]) if rule.power == 2 else distances[t])
        total += weight
        for s in range(len(out)):
            out[U(s)] += weight * targets[nearest[t], U(s)]
    for s in range(len(out)):
        out[U(s)] /= total
