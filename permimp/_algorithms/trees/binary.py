"""Just enough of two binary formats to read a model's arrays without copying them.

XGBoost saves a model as Universal Binary JSON, and CatBoost as FlatBuffers.
"""

from struct import Struct, unpack_from
from typing import Any

import numpy as np

from permimp._utils.arrays import Array
from permimp._utils.errors import Declined

# In Universal Binary JSON, each value starts with one letter that marks its type.
_CODES = {"i": ">b", "U": ">B", "I": ">h", "l": ">i", "L": ">q", "d": ">f", "D": ">d"}
_NUMBERS = {ord(marker): Struct(code) for marker, code in _CODES.items()}
_DTYPES = {ord(marker): np.dtype(code) for marker, code in _CODES.items()}
_CONSTANTS = {ord("T"): True, ord("F"): False, ord("Z"): None}
_OBJECT = ord("{")
_END_OBJECT = ord("}")
_ARRAY = ord("[")
_STRING = ord("S")
_TYPED = ord("$")
_COUNTED = ord("#")

WORD = 4  # the bytes of a pointer or a length in a FlatBuffer


def load_ubjson(data: bytes) -> Any:
    """Parse Universal Binary JSON whose arrays have counts. Typed arrays become NumPy arrays."""
    return _value(data, 0)[0]


def _number(data: bytes, at: int) -> tuple[Any, int]:
    """Return the number at a position, and the position after it."""
    form = _NUMBERS[data[at]]
    return form.unpack_from(data, at + 1)[0], at + 1 + form.size


def _value(data: bytes, at: int) -> tuple[Any, int]:
    """Return the value at a position, and the position after it."""
    marker = data[at]
    at += 1
    if marker == _ARRAY and data[at] == _TYPED:  # then come the type, "#" and the count
        dtype = _DTYPES[data[at + 1]]
        size, at = _number(data, at + 3)
        return np.frombuffer(data, dtype, size, at), at + size * dtype.itemsize
    if marker == _ARRAY and data[at] == _COUNTED:
        size, at = _number(data, at + 1)
        items = []
        for _ in range(size):
            item, at = _value(data, at)
            items.append(item)
        return items, at
    if marker == _OBJECT:
        fields = {}
        while data[at] != _END_OBJECT:
            size, start = _number(data, at)
            name = data[start : start + size].decode()
            fields[name], at = _value(data, start + size)
        return fields, at + 1
    if marker == _STRING:
        size, at = _number(data, at)
        return data[at : at + size].decode(), at + size
    if marker in _CONSTANTS:
        return _CONSTANTS[marker], at
    return _number(data, at - 1)


class FlatTable:
    """A table in a FlatBuffer, which is a record whose fields may be left out.

    The data hold no names, so ``fields`` must name all the fields in the order of the schema. A
    table that has more of them was written by a newer library, and is declined.
    """

    def __init__(self, data: bytes, pointer: int, fields: tuple[str, ...]) -> None:
        self._data = data
        start = self._follow(pointer)
        # The layout is a list of 16-bit numbers: two sizes, and then the offset of each field.
        layout = start - unpack_from("<i", data, start)[0]
        (n_bytes,) = unpack_from("<H", data, layout)
        offsets = unpack_from(f"<{n_bytes // 2}H", data, layout)[2:]
        if any(offsets[len(fields) :]):
            raise Declined("the saved model has a field that it does not know")
        self._positions = {
            name: start + offset for name, offset in zip(fields, offsets, strict=False) if offset
        }

    def _follow(self, pointer: int) -> int:
        return pointer + unpack_from("<I", self._data, pointer)[0]

    def _vector(self, field: str) -> tuple[int, int]:
        """Return the number of items in a field, and the position of the first."""
        if field not in self._positions:
            return 0, 0
        start = self._follow(self._positions[field])
        return unpack_from("<I", self._data, start)[0], start + WORD

    def size(self, field: str) -> int:
        return self._vector(field)[0]

    def number(self, field: str, code: str, default: float = 0) -> Any:
        """Read a number by its ``struct`` code. One that equals its default is left out."""
        if field not in self._positions:
            return default
        return unpack_from(code, self._data, self._positions[field])[0]

    def array(self, field: str, dtype: Any) -> Array:
        return np.frombuffer(self._data, dtype, *self._vector(field))

    def text(self, field: str) -> str:
        size, start = self._vector(field)
        return self._data[start : start + size].decode()

    def texts(self, field: str) -> list[str]:
        found = []
        for start in map(self._follow, self._pointers(field)):
            (size,) = unpack_from("<I", self._data, start)
            found.append(self._data[start + WORD : start + WORD + size].decode())
        return found

    def table(self, field: str, fields: tuple[str, ...]) -> "FlatTable":
        return FlatTable(self._data, self._positions[field], fields)

    def tables(self, field: str, fields: tuple[str, ...]) -> list["FlatTable"]:
        return [FlatTable(self._data, pointer, fields) for pointer in self._pointers(field)]

    def _pointers(self, field: str) -> range:
        size, start = self._vector(field)
        return range(start, start + WORD * size, WORD)
