"""The number by which CatBoost knows a level. A saved model holds only these, and no text.

It is the low 32 bits of CityHash64, version 1.0, of the level's text. CatBoost has no function
that returns it. The steps below only stir bits, so neither they nor their numbers mean anything
on their own. The tests compare them with CatBoost's export, for texts of every length.
"""

from typing import Any

import numpy as np

from permimp._utils.errors import Declined

_MASK = 2**64 - 1  # all arithmetic is modulo 2**64
_K0 = 0xC3A5C85C97CB3127
_K1 = 0xB492B66FBE98F273
_K2 = 0x9AE16A3B2F90404F
_K3 = 0xC949D7C7509E6557
_K_JOIN = 0x9DDFEA08EB382D69


def level_hash(level: Any) -> int:
    """Return the hash as a signed 32-bit number. CatBoost takes 1, True and "1" as one level."""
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
