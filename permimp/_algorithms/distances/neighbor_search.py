"""The compiled search for the nearest training rows after a shuffle.

Without a group's columns, a distance is a lower bound for every donor. The training rows that were
nearest before the shuffle give an upper bound. Only the rows between the two are looked at.
Euclidean distances stay squared.
"""

import numpy as np

from permimp._utils.arrays import LANES, Array
from permimp._utils.compiler import compiled
from permimp._utils.vectors import lanes_below, lowest_bit

U = np.uint64
EPS = 2.0**-52


@compiled()
def mean_of_nearest(
    X: Array,
    stored: Array,
    targets: Array,
    k: int,
    power: int,
    by_distance: bool,
    rounding: float,
    columns: Array,
    starts: Array,
    rows: Array,
    donors: Array,
    raw: Array,
) -> None:
    """Fill ``raw``, which is groups × repeats × rows × targets. NaN marks a tie.

    ``stored`` is columns × training rows. Group g is ``columns[starts[g]:starts[g + 1]]``.
    """
    n_stored, n_repeats = stored.shape[1], donors.shape[1]
    whole, rest, distances = np.empty(n_stored), np.empty(n_stored), np.empty(n_stored)
    narrow = np.empty(n_stored + LANES, np.float32)
    near, hits, kept = np.empty(n_stored, U), np.empty(n_stored, U), np.empty(n_stored)
    values = np.empty((np.diff(starts).max(), n_stored))
    best, who, bounds = np.empty(k + 1), np.zeros(k + 1, U), np.empty(n_repeats)
    own_distances, own = np.empty(3 * (k + 1)), np.zeros(3 * (k + 1), U)
    everyone, unshuffled = np.arange(n_stored).astype(U), np.empty(targets.shape[1])
    n_own = min(len(own), n_stored)

    for i, row in enumerate(rows):
        whole[:], size = 0, 0.0
        for j in range(len(stored)):
            _add_terms(whole, whole, stored[j], X[row, j], power, 1.0, n_stored)
            size += _term(X[row, j], power)
        _select(whole, everyone, everyone, n_stored, own_distances, own)
        _mean(own_distances, own, k, power, by_distance, rounding, size, targets, unshuffled)

        for g in range(len(starts) - 1):
            group, drawn = columns[starts[g] : starts[g + 1]], donors[g if len(donors) > 1 else 0]
            for place, j in enumerate(group):
                _add_terms(
                    rest, rest if place else whole, stored[j], X[row, j], power, -1.0, n_stored
                )
            # The first pass finds the bounds among the row's own neighbours.
            near[:n_own], count = own[:n_own], n_own
            for last_pass in (False, True):
                for t in range(count if len(group) else 0):
                    kept[U(t)] = rest[near[U(t)]]
                for place, j in enumerate(group):
                    for t in range(count):
                        values[place, U(t)] = stored[j, near[U(t)]]
                for r in range(n_repeats):
                    donor, same, shuffled_size = drawn[r, i], True, size
                    for j in group:
                        same &= X[donor, j] == X[row, j]
                        shuffled_size += _term(X[donor, j], power)
                    if same:
                        raw[g, r, i], bounds[r] = unshuffled, -np.inf
                        continue
                    for place, j in enumerate(group):
                        start = distances if place else kept
                        _add_terms(distances, start, values[place], X[donor, j], power, 1.0, count)
                    if last_pass:
                        n_hits = _at_most(distances, count, bounds[r], narrow, hits)
                        _select(distances, near, hits, n_hits, best, who)
                    else:
                        _select(distances, near, everyone, count, best, who)
                    bounds[r] = best[k]
                    if last_pass:
                        out = raw[g, r, i]
                        _mean(
                            best, who, k, power, by_distance, rounding, shuffled_size, targets, out
                        )
                if last_pass or bounds.max() == -np.inf:
                    break
                count = _at_most(rest, n_stored, bounds.max(), narrow, near)


@compiled(inline="always")
def _term(difference: float, power: int) -> float:
    return difference * difference if power == 2 else abs(difference)


@compiled(_nrt=False)
def _add_terms(
    out: Array, start: Array, column: Array, value: float, power: int, sign: float, count: int
) -> None:
    for t in range(count):
        out[U(t)] = start[U(t)] + sign * _term(column[U(t)] - value, power)


@compiled(_nrt=False)
def _select(
    distances: Array, rows: Array, places: Array, count: int, best: Array, who: Array
) -> None:
    """Put the least of the distances at some ``places`` in ``best``, in ascending order."""
    for at in range(len(best)):
        best[U(at)] = np.inf
    for t in range(count):
        distance, at = distances[places[U(t)]], len(best) - 1
        if distance < best[U(at)]:
            while at and best[U(at - 1)] > distance:
                best[U(at)], who[U(at)] = best[U(at - 1)], who[U(at - 1)]
                at -= 1
            best[U(at)], who[U(at)] = distance, rows[places[U(t)]]


@compiled(_nrt=False)
def _at_most(distances: Array, count: int, bound: float, narrow: Array, places: Array) -> int:
    """List the distances within a bound, and perhaps a few just beyond. Rounding keeps order."""
    for t in range(count):
        narrow[U(t)] = distances[U(t)]
    for t in range(LANES):
        narrow[U(count + t)] = np.nan
    found = 0
    for start in range(0, count, 4 * LANES):
        mask = U(0)
        for lane in range(0, min(4 * LANES, count - start), LANES):
            mask |= lanes_below(narrow, U(start + lane), np.float32(bound)) << U(lane)
        while mask:
            places[U(found)] = U(start) + lowest_bit(mask)
            found += 1
            mask &= mask - U(1)
    return found


@compiled(_nrt=False)
def _mean(
    distances: Array,
    who: Array,
    k: int,
    power: int,
    by_distance: bool,
    rounding: float,
    size: float,
    targets: Array,
    out: Array,
) -> None:
    """The model expands the squares, so its rounding grows with the ``size`` of the row."""
    blur = 64 * EPS * (size + distances[k - 1])
    unsure = not distances[k] - distances[k - 1] > blur + 8 * rounding * distances[k - 1]
    unsure |= by_distance and distances[0] <= 1e7 * blur
    total = 0.0
    for s in range(len(out)):
        out[U(s)] = np.nan if unsure else 0.0
    if unsure:
        return
    for t in range(k):
        weight = 1.0
        if by_distance:
            weight = 1 / (np.sqrt(distances[t]) if power == 2 else distances[t])
        total += weight
        for s in range(len(out)):
            out[U(s)] += weight * targets[who[t], U(s)]
    for s in range(len(out)):
        out[U(s)] /= total
