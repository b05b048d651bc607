"""The compiled look-up of CatBoost's category statistics. ``statistics.py`` has the words.

Each combination gets a hash table. A key is sought from the slot that its top bits name, onwards
to the first free slot. The tables are kept nearly empty, so that the first slot nearly always
settles it.
"""

from typing import NamedTuple

import numpy as np

from permimp._algorithms.trees.catboost.statistics import ABOVE, LEVEL, Combination, key_weights
from permimp._utils.arrays import Array
from permimp._utils.compiler import compiled
from permimp._utils.memory import Share, items_per_chunk

_MOST_SLOTS_PER_KEY = 16
_LEAST_SLOTS_PER_KEY = 2
_SPREAD = np.uint64(0x9E3779B97F4A7C15)  # multiplying by it mixes all of a key into its top bits


class Lookup(NamedTuple):
    """All combinations, end to end. Those of number c lie from ``edges[c]`` to ``edges[c + 1]``."""

    part_edges: Array
    parts: Array  # parts × 3: the input, the rule and the constant
    weights: Array  # of the parts
    key_edges: Array
    keys: Array  # each combination ends with a spare one, which stands for any unseen key
    slot_edges: Array
    slots: Array  # the position of a key in its combination; a free slot points to the spare one
    shifts: Array  # for each combination, by how many bits a key is shortened to name a slot
    statistic_edges: Array
    columns: Array  # of the statistics, among the values
    result_starts: Array  # of the statistics
    results: Array


def make_lookup(combinations: list[Combination]) -> Lookup:
    n_keys = np.array([len(combination.keys) + 1 for combination in combinations], dtype=int)
    # Rounding a size up to a power of two may double it.
    affordable = items_per_chunk(2 * np.uint32().itemsize * n_keys.sum(), Share.BUFFER)
    slots_per_key = np.clip(affordable, _LEAST_SLOTS_PER_KEY, _MOST_SLOTS_PER_KEY)
    slot_bits = np.ceil(np.log2(slots_per_key * n_keys)).astype(int)
    n_parts = [len(combination.parts) for combination in combinations]
    spare = np.zeros(1, np.uint64)
    results = [result for combination in combinations for result in combination.results]
    lookup = Lookup(
        part_edges=_edges(n_parts),
        parts=np.array([part for c in combinations for part in c.parts], np.int32).reshape(-1, 3),
        weights=np.array([weight for n in n_parts for weight in key_weights(n)], np.uint64),
        key_edges=_edges(n_keys),
        keys=np.concatenate([spare[:0], *(keys for c in combinations for keys in (c.keys, spare))]),
        slot_edges=_edges(2**slot_bits),
        slots=np.repeat((n_keys - 1).astype(np.uint32), 2**slot_bits),
        shifts=(64 - slot_bits).astype(np.uint64),
        statistic_edges=_edges([len(combination.columns) for combination in combinations]),
        columns=np.array([column for c in combinations for column in c.columns], np.int64),
        result_starts=_edges([len(result) for result in results]),
        results=np.concatenate([np.zeros(0, np.float32), *results]),
    )
    _fill_slots(lookup)
    return lookup


def _edges(sizes: Array | list[int]) -> Array:
    return np.cumsum([0, *sizes], dtype=np.int64)


@compiled()
def _fill_slots(lookup: Lookup) -> None:
    for c in range(len(lookup.shifts)):
        keys = lookup.keys[lookup.key_edges[c] : lookup.key_edges[c + 1]]
        slots = lookup.slots[lookup.slot_edges[c] : lookup.slot_edges[c + 1]]
        for k in range(len(keys) - 1):
            slots[_find_slot(keys[k], keys, slots, lookup.shifts[c])] = k


@compiled(inline="always")
def _find_slot(key: np.uint64, keys: Array, slots: Array, shift: np.uint64) -> np.uint64:
    """Return the slot of a key, or else the free slot where it would go."""
    unseen = np.uint32(len(keys) - 1)
    slot = key * _SPREAD >> shift
    # The processor cannot guess whether a key is known, so one test covers both ways to stop.
    while min(keys[slots[slot]] ^ key, np.uint64(slots[slot] ^ unseen)):
        slot = (slot + np.uint64(1)) & np.uint64(len(slots) - 1)
    return slot


@compiled(_nrt=False)
def _add_part(lookup: Lookup, part: int, inputs: Array, keys: Array) -> None:
    rule = lookup.parts[part, 1]
    constant = lookup.parts[part, 2]
    weight = lookup.weights[part]
    if rule == LEVEL:
        for i in range(len(keys)):
            keys[i] += weight * np.uint64(inputs[i])
    elif rule == ABOVE:
        for i in range(len(keys)):
            keys[i] += weight if inputs[i] > constant else np.uint64(0)
    else:
        for i in range(len(keys)):
            keys[i] += weight if inputs[i] == constant else np.uint64(0)


@compiled(_nrt=False)
def _write_results(lookup: Lookup, c: int, sought: Array, values: Array, repeat: int) -> None:
    """Write the statistics of one combination for the keys in ``sought``, which is overwritten."""
    keys = lookup.keys[lookup.key_edges[c] : lookup.key_edges[c + 1]]
    slots = lookup.slots[lookup.slot_edges[c] : lookup.slot_edges[c + 1]]
    shift = lookup.shifts[c]
    for i in range(len(sought)):
        sought[i] = slots[_find_slot(sought[i], keys, slots, shift)]
    for statistic in range(lookup.statistic_edges[c], lookup.statistic_edges[c + 1]):
        results = lookup.results[lookup.result_starts[statistic] :]
        target = values[lookup.columns[statistic], repeat]
        for i in range(len(sought)):
            target[i] = results[sought[i]]


@compiled()
def look_up(
    lookup: Lookup,
    combinations: Array,
    own: Array,
    given: Array,
    place: Array,
    values: Array,
    first_repeat: int,
) -> None:
    """Write the statistics of some combinations to ``values``, which is columns × repeats × rows.

    The rows have their ``own`` inputs (inputs × rows), except those that the donors have ``given``
    (some inputs × repeats × rows). ``place`` is each input's position in ``given``, or else -1.
    """
    n_rows = own.shape[1]
    kept = np.empty(n_rows, np.uint64)
    keys = np.empty(n_rows, np.uint64)
    for c in combinations:
        parts = range(lookup.part_edges[c], lookup.part_edges[c + 1])
        kept[:] = 0
        for part in parts:
            if place[lookup.parts[part, 0]] < 0:
                _add_part(lookup, part, own[lookup.parts[part, 0]], kept)
        for repeat in range(given.shape[1]):
            for i in range(n_rows):
                keys[i] = kept[i]
            for part in parts:
                if place[lookup.parts[part, 0]] >= 0:
                    _add_part(lookup, part, given[place[lookup.parts[part, 0]], repeat], keys)
            _write_results(lookup, c, keys, values, first_repeat + repeat)
