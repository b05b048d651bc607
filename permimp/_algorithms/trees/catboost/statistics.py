"""The reader for CatBoost's categories: its one-hot splits and its category statistics.

CatBoost's trees do not split on a category itself. They split on a *statistic*, such as the share
of positive labels among the training rows that had the same level. A statistic may also belong to
a *combination*, such as the state, the grade and whether the income is above 50,000. The model
holds a table of counts for each combination, under a key that is made from its *parts*.

Two kinds of columns are named here:

- The *inputs* are the columns of X that the model uses, as whole numbers. First come the numeric
  ones, as the count of their borders that a value is above. Then come the categories, as hashes.
- The *values* are what the trees split on: the numeric inputs, and then the statistics.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from struct import unpack_from
from typing import Any, NamedTuple

import numpy as np

from permimp._algorithms.trees.catboost.reader import WORD, FlatTable, SavedModel, find_columns
from permimp._algorithms.trees.inputs import tree_values
from permimp._data import Table, as_table
from permimp._utils.arrays import Array, slices
from permimp._utils.errors import Declined
from permimp._utils.memory import Share, items_per_chunk

# The fields of each kind of table, in the order of CatBoost's schema.
_CATEGORY = ("index", "position", "name", "used")
_ONE_HOT = ("index", "hashes", "texts")
_STATISTIC = ("formula", "borders")
_FORMULA = ("source", "target_class", "prior_sum", "prior_count", "shift", "scale")
_SOURCE = ("combination", "type", "target_grouping")
_COMBINATION = ("categories", "numeric_tests", "one_hot_tests")
_COUNTS = ("source", "slots", "counts", "n_rows", "n_classes")

_NUMERIC_TEST = np.dtype([("index", "<i4"), ("border", "<f4")])
_ONE_HOT_TEST = np.dtype([("index", "<i4"), ("hash", "<i4")])
_SLOT = np.dtype([("key", "<u8"), ("row", "<u4")])
_MEAN = np.dtype([("sum", "<f4"), ("count", "<i4")])
_EMPTY_SLOT = np.uint64(2**64 - 1)

# The types of statistics, by CatBoost's names and numbers.
_BORDERS, _BUCKETS, _BINARIZED_MEAN, _FLOAT_MEAN, _COUNTER, _FEATURE_FREQ = range(6)

# What a part adds to its key: the input, or 1 if the input is above or equal to a constant.
LEVEL, ABOVE, EQUAL = range(3)
_KEY_FACTOR = 0x4906BA494954CB65

# For the hash of a level.
_MASK = 2**64 - 1  # all arithmetic is modulo 2**64
_K0 = 0xC3A5C85C97CB3127
_K1 = 0xB492B66FBE98F273
_K2 = 0x9AE16A3B2F90404F
_K3 = 0xC949D7C7509E6557
_K_JOIN = 0x9DDFEA08EB382D69

_RESULT_BYTES = 8  # a float32 here, and its copy for the compiled code


class Part(NamedTuple):
    input: int
    rule: int
    constant: int = 0


@dataclass
class Combination:
    """Some parts, and the statistics that depend on just them."""

    parts: list[Part]
    keys: Array  # those that were seen in training
    columns: list[int] = field(default_factory=list)  # of its statistics, among the values
    # For each statistic, its value for each key and then for any unseen key.
    results: list[Array] = field(default_factory=list)


def key_weights(n_parts: int) -> list[int]:
    """Return what each part is multiplied by, modulo 2**64.

    CatBoost starts from 0 and takes in each part by ``key = F * (key + F * part)``. Multiplied
    out, that is a weighted sum. So a shuffle changes only the terms of its own columns.
    """
    return [pow(_KEY_FACTOR, n_parts + 1 - k, 2**64) for k in range(n_parts)]


class Features:
    """How a model gets from X to the values, and which tests its trees make on them."""

    def __init__(self, saved: SavedModel, table: Table) -> None:
        listed = saved.trees.tables("categories", _CATEGORY)
        categories = [feature for feature in listed if feature.number("used", "?", default=True)]
        self.columns = find_columns(saved.numbers + categories, table)  # of each input, in X
        self.n_numbers = len(saved.numbers)
        self._borders = [borders.copy() for borders in saved.borders]
        self._nan_is_high = saved.nan_is_high
        # The model numbers its numeric features and its categories separately.
        self._number_input = _by_index(saved.numbers, start=0)
        self._category_input = _by_index(categories, start=self.n_numbers)

        self.combinations: list[Combination] = []
        # For each column of the values. An input is above border k if its count is above k.
        self.thresholds = [np.arange(len(borders), dtype=np.float32) for borders in saved.borders]
        self._read_one_hot(saved)
        self._spare_bytes = items_per_chunk(1, Share.TASK, extra=table.n_bytes)
        self._read_statistics(saved)

    def _reserve(self, n_bytes: int) -> None:
        self._spare_bytes -= n_bytes
        if self._spare_bytes < 0:
            raise Declined("a copy of the model's category statistics would take too much memory")

    def _add(self, combination: Combination, results: Array, thresholds: Array) -> None:
        combination.columns.append(len(self.thresholds))
        combination.results.append(results)
        self.thresholds.append(thresholds)

    def _read_one_hot(self, saved: SavedModel) -> None:
        """Treat each one-hot level as a statistic, which is 1 for that level and else 0."""
        for feature in saved.trees.tables("one_hot", _ONE_HOT):
            hashes = feature.array("hashes", "<i4")
            part = Part(self._category_input[_index(feature)], LEVEL)
            keys = hashes.astype(np.uint64) * np.uint64(key_weights(1)[0])
            combination = Combination([part], keys)
            self.combinations.append(combination)
            for results in np.eye(len(keys), len(keys) + 1, dtype=np.float32):
                self._add(combination, results, thresholds=np.zeros(1, np.float32))

    def _read_statistics(self, saved: SavedModel) -> None:
        statistics = saved.trees.tables("statistics", _STATISTIC)
        if not statistics:
            return
        self._reserve(len(saved.data) - saved.core_end)  # our keys take about as much as these
        # After ``shrink``, a model keeps tables that no tree needs, on features that are gone.
        tables = {
            _read_source(table.table("source", _SOURCE)): table
            for table in _tables_of_counts(saved)
        }
        known = {}
        for statistic in statistics:
            formula = statistic.table("formula", _FORMULA)
            source = _read_source(formula.table("source", _SOURCE))
            if source not in known:
                slots = tables[source].array("slots", np.uint8).view(_SLOT)
                slots = slots[slots["key"] != _EMPTY_SLOT]
                counts = _Counts(tables[source], source.type, rows=slots["row"])
                known[source] = Combination(self._parts(source), slots["key"].copy()), counts
            combination, counts = known[source]
            self._reserve(_RESULT_BYTES * len(combination.keys))
            borders = statistic.array("borders", "<f4").copy()
            self._add(combination, counts.results(formula), borders)
        self.combinations += [combination for combination, _ in known.values()]

    def _parts(self, source: "_Source") -> list[Part]:
        parts = [Part(self._category_input[index], LEVEL) for index in source.categories]
        for index, border in source.numeric_tests:
            number = self._number_input[index]
            parts.append(Part(number, ABOVE, self._borders[number].tolist().index(border)))
        for index, level in source.one_hot_tests:
            parts.append(Part(self._category_input[index], EQUAL, level))
        return parts

    def read_inputs(self, table: Table) -> Array:
        """Return the inputs of a table like X, as inputs × rows."""
        inputs = np.empty((len(self.columns), table.n_rows), dtype=np.int32)
        columns_at_once = items_per_chunk(8 * table.n_rows, Share.BATCH)
        for some in slices(self.n_numbers, columns_at_once):
            values = tree_values(as_table(table.select(self.columns[some])), np.float32)
            for k, column in enumerate(values.T, some.start):
                inputs[k] = self._borders[k].searchsorted(column)  # NaN is above them all
                if not self._nan_is_high[k]:
                    inputs[k, np.isnan(column)] = 0
        for k in range(self.n_numbers, len(inputs)):
            inputs[k] = _hashes(table, self.columns[k])
        return inputs


class _Source(NamedTuple):
    """What tells one table of counts from another."""

    categories: tuple[int, ...]
    numeric_tests: tuple[tuple[int, float], ...]
    one_hot_tests: tuple[tuple[int, int], ...]
    type: int
    target_grouping: int  # a model may cut its target into classes in several ways


def _read_source(source: FlatTable) -> _Source:
    combination = source.table("combination", _COMBINATION)
    return _Source(
        categories=tuple(combination.array("categories", "<i4").tolist()),
        numeric_tests=tuple(combination.array("numeric_tests", _NUMERIC_TEST).tolist()),
        one_hot_tests=tuple(combination.array("one_hot_tests", _ONE_HOT_TEST).tolist()),
        type=source.number("type", "b"),
        target_grouping=source.number("target_grouping", "<i"),
    )


class _Counts:
    """What the training rows of each key added up to."""

    def __init__(self, table: FlatTable, statistic_type: int, rows: Array) -> None:
        self._table = table
        self._type = statistic_type
        self._rows = rows

    def results(self, formula: FlatTable) -> Array:
        """Compute a statistic for each key, and last for an unseen key.

        Each step is in float32, as in CatBoost, because a result may be equal to a border.
        """
        sums, counts = self._sums_and_counts(formula.number("target_class", "<i"))
        sums = sums.astype(np.float32) + np.float32(formula.number("prior_sum", "<f"))
        counts = counts.astype(np.float32) + np.float32(formula.number("prior_count", "<f", 1))
        with np.errstate(divide="ignore", invalid="ignore"):
            shifted = sums / counts + np.float32(formula.number("shift", "<f"))
        results = shifted * np.float32(formula.number("scale", "<f", default=1))
        return np.fmax(results, np.float32(-np.inf))  # NaN is above no border

    def _sums_and_counts(self, target_class: int) -> tuple[Array, Array]:
        if self._type in (_BINARIZED_MEAN, _FLOAT_MEAN):
            means = self._read(_MEAN, width=1)[:, 0]
            return means["sum"], means["count"]
        if self._type in (_COUNTER, _FEATURE_FREQ):
            n_rows = np.array(self._table.number("n_rows", "<i"))
            return self._read("<i4", width=1)[:, 0], n_rows
        if self._type not in (_BORDERS, _BUCKETS):
            raise Declined("the model has a type of category statistic that it does not know")
        by_class = self._read("<i4", width=self._table.number("n_classes", "<i"))
        if self._type == _BUCKETS:
            return by_class[:, target_class], by_class.sum(axis=1)
        return by_class[:, target_class + 1 :].sum(axis=1), by_class.sum(axis=1)

    def _read(self, dtype: Any, width: int) -> Array:
        """Return a row for each key, and a row of zeros for an unseen key."""
        stored = self._table.array("counts", np.uint8).view(dtype).reshape(-1, width)
        found = np.zeros((len(self._rows) + 1, width), dtype)
        found[:-1] = stored.take(self._rows, axis=0)
        return found


def _index(feature: FlatTable) -> int:
    return feature.number("index", "<i", default=-1)


def _by_index(features: list[FlatTable], start: int) -> dict[int, int]:
    return {_index(feature): k for k, feature in enumerate(features, start)}


def _tables_of_counts(saved: SavedModel) -> Iterator[FlatTable]:
    """After the core comes the number of tables, and then each table with its size in front."""
    (n_tables,) = unpack_from("<I", saved.data, saved.core_end)
    start = saved.core_end + WORD
    for _ in range(n_tables):
        (size,) = unpack_from("<I", saved.data, start)
        yield FlatTable(saved.data, start + WORD, _COUNTS)
        start += WORD + size


def _hashes(table: Table, j: int) -> Array:
    """Hash each distinct level of a column once."""
    levels = table.column(j).tolist()
    hashes = {level: level_hash(level) for level in set(levels)}
    return np.array([hashes[level] for level in levels], dtype=np.int32)


def level_hash(level: Any) -> int:
    """Return the number by which CatBoost knows a level. It takes 1, True and "1" as one level.

    That is the low 32 bits of CityHash64, version 1.0, of the level's text, as a signed number. A
    saved model holds only these, and CatBoost has no function that returns them. The steps below
    only stir bits. The tests compare them with CatBoost's export, for texts of every length.
    """
    if isinstance(level, int | np.integer | np.bool_):
        level = str(int(level))
    if isinstance(level, str):
        level = level.encode()
    if not isinstance(level, bytes):
        raise Declined(f"a category column holds {level!r}, which is neither text nor an integer")
    low_bits = _city_hash(level) % 2**32
    return low_bits - 2**32 if low_bits >= 2**31 else low_bits


def _city_hash(text: bytes) -> int:
    if len(text) <= 16:
        return _up_to_16_bytes(text)
    if len(text) <= 32:
        return _up_to_32_bytes(text)
    if len(text) <= 64:
        return _up_to_64_bytes(text)
    return _any_length(text)


def _word(text: bytes, start: int, size: int = 8) -> int:
    """Read bytes as one number. A negative ``start`` counts from the end."""
    start %= len(text)
    return int.from_bytes(text[start : start + size], "little")


def _rotate(value: int, bits: int) -> int:
    value &= _MASK
    return (value >> bits | value << (64 - bits)) & _MASK


def _fold(value: int) -> int:
    value &= _MASK
    return value ^ value >> 47


def _join(first: int, second: int) -> int:
    mixed = _fold((first ^ second) * _K_JOIN)
    return _fold((second ^ mixed) * _K_JOIN) * _K_JOIN


def _up_to_16_bytes(text: bytes) -> int:
    size = len(text)
    if size > 8:
        last = _word(text, -8)
        return _join(_word(text, 0), _rotate(last + size, size)) ^ last
    if size >= 4:
        return _join(size + 8 * _word(text, 0, size=4), _word(text, -4, size=4))
    if size > 0:
        front = text[0] + 256 * text[size // 2]
        back = size + 4 * text[-1]
        return _fold(front * _K2 ^ back * _K3) * _K2
    return _K2


def _up_to_32_bytes(text: bytes) -> int:
    a = _word(text, 0) * _K1
    b = _word(text, 8)
    c = _word(text, -8) * _K2
    d = _word(text, -16) * _K0
    return _join(_rotate(a - b, 43) + _rotate(c, 30) + d, a + _rotate(b ^ _K3, 20) - c + len(text))


def _up_to_64_bytes(text: bytes) -> int:
    def stir(seed: int, start: int) -> tuple[int, int]:
        one_added = seed + _word(text, start)
        two_added = one_added + _word(text, start + 8)
        last = _word(text, start + 16)
        turned = _rotate(seed + last, 52) + _rotate(seed, 37) + _rotate(one_added, 7)
        return two_added + last, turned + _rotate(two_added, 31)

    front = stir(_word(text, 0) + (len(text) + _word(text, -16)) * _K0, start=8)
    back = stir(_word(text, 16) + _word(text, -32), start=-24)
    mixed = _fold((front[0] + back[1]) * _K2 + (back[0] + front[1]) * _K0)
    return _fold(mixed * _K0 + front[1]) * _K2


def _any_length(text: bytes) -> int:
    def stir(start: int, first: int, second: int) -> tuple[int, int]:
        words = [_word(text, start + offset) for offset in (0, 8, 16, 24)]
        first += words[0]
        total = first + words[1] + words[2]
        turned = _rotate(second + first + words[3], 21) + _rotate(total, 44)
        return (total + words[3]) & _MASK, (turned + first) & _MASK

    # The state starts from the end of the text, and then takes in 64 bytes at a time.
    y = _word(text, -16) ^ _K1
    v = stir(-64, len(text), y)
    w = stir(-32, len(text) * _K1, _K0)
    z = (_word(text, -56) ^ _K0) + _fold(v[1]) * _K1
    x = _rotate(z + _word(text, 0), 39) * _K1
    y = _rotate(y, 33) * _K1
    for start in range(0, len(text) - 64, 64):
        x = _rotate(x + y + v[0] + _word(text, start + 16), 37) * _K1 ^ w[1]
        y = _rotate(y + v[1] + _word(text, start + 48), 42) * _K1 ^ v[0]
        z = _rotate(z ^ w[0], 33)
        v = stir(start, v[1] * _K1, x + w[0])
        w = stir(start + 32, z + w[1], y)
        x, z = z, x
    return _join(_join(v[0], w[0]) + _fold(y) * _K1 + z, _join(v[1], w[1]) + x)
