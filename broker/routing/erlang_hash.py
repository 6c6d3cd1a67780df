"""What Erlang's `phash2` gives for a list of binaries. It is built on Bob Jenkins's lookup2.

With the same hash as RabbitMQ, a key keeps its queue, and so its order, through a migration.
"""

from typing import Final

_WORD: Final = 0xFFFFFFFF
_GOLDEN: Final = 0x9E3779B9
_BINARY_SALT: Final = 13 * _GOLDEN
_END_SALT: Final = 2 * _GOLDEN
_END_TAG: Final = 2
_RESULT: Final = (1 << 27) - 1
_SHIFTS: Final = [(13, 8, 13), (12, 16, 5), (3, 10, 15)]


def _mix(a: int, b: int, c: int) -> tuple[int, int, int]:
    a, b, c = a & _WORD, b & _WORD, c & _WORD
    for first, second, third in _SHIFTS:
        a = ((a - b - c) ^ (c >> first)) & _WORD
        b = ((b - c - a) ^ (a << second)) & _WORD
        c = ((c - a - b) ^ (b >> third)) & _WORD
    return a, b, c


def _word(data: bytes, at: int) -> int:
    return int.from_bytes(data[at : at + 4], "little")


def _lookup2(data: bytes, c: int) -> int:
    a = b = _GOLDEN
    tail = len(data) - len(data) % 12
    for at in range(0, tail, 12):
        a, b, c = _mix(a + _word(data, at), b + _word(data, at + 4), c + _word(data, at + 8))
    last = len(data) + (_word(data, tail + 8) << 8)
    return _mix(a + _word(data, tail), b + _word(data, tail + 4), c + last)[2]


def hash_of_keys(keys: list[bytes]) -> int:
    state = 0
    for key in keys:
        state = (state + _BINARY_SALT) & _WORD
        if key:
            state = _lookup2(key, state)
    return _mix(_END_SALT + _END_TAG, _END_SALT, state)[2] & _RESULT
