"""Finds a message's key, and the digest that stands for the key in memory and in the log."""

import json
from typing import Final, final

from mypy_extensions import i64

from leveret.broker.core.message import Message
from leveret.protocol.properties import NAMES, get_header, get_property
from leveret.protocol.strings import SHORT_STRING_MAX, to_bytes
from leveret.protocol.tables import VOID, as_int, to_python

_ROUTING_KEY: Final = "routing_key"
_HEADER: Final = "header:"
_PROPERTIES: Final = ("correlation_id", "message_id", "type", "app_id", "user_id")
KEY_SOURCES: Final = (_ROUTING_KEY, f"{_HEADER}NAME", *_PROPERTIES)

# A digest is two halves, and its high half is never 0. That leaves room for these.
UNKNOWN: Final = 0
NO_KEY: Final = 1
HALF_BITS: Final = 31
_PRIME: Final = (1 << 31) - 1
_TEXT: Final = ord("S")
_BINARY: Final = ord("x")
_OTHER_SCALARS: Final = b"tTDfd"  # A boolean, a timestamp, and the three kinds of fraction.


def _header_in(source: str) -> bytes:
    return to_bytes(source[len(_HEADER) :].strip()) if source.startswith(_HEADER) else b""


def is_key_source(source: str) -> bool:
    is_header = 0 < len(_header_in(source)) <= SHORT_STRING_MAX
    return is_header or source == _ROUTING_KEY or source in _PROPERTIES


@final
class Keys:
    """Digests differ from queue to queue, so a publisher cannot prepare keys that share one."""

    def __init__(self, source: str, owner: int) -> None:
        self.source = source
        self._header = _header_in(source)
        self._property = NAMES.index(source) if source in _PROPERTIES else -1
        self._high_factor = pow(7, owner, _PRIME) % (_PRIME - 1024) + 512
        self._low_factor = pow(11, owner, _PRIME) % (_PRIME - 1024) + 512

    def key_of(self, message: Message) -> bytes:
        """Empty if it has none. The number 42 and the text "42" are one key."""
        if self._property >= 0:
            return get_property(message.header, self._property)[1:]
        if not self._header:
            return message.address[message.address[0] + 2 :]
        field = get_header(message.header, self._header)
        if not field or field == VOID:
            return b""
        if field[0] == _TEXT or field[0] == _BINARY:
            return field[5:]
        number = as_int(field)
        if number is not None:
            return str(number).encode()
        return json.dumps(to_python(field)).encode() if field[0] in _OTHER_SCALARS else field

    def digest(self, key: bytes) -> int:
        """Each half is the key's bytes as a polynomial, modulo a prime. No product overflows."""
        if not key:
            return NO_KEY
        high: i64 = 0
        low: i64 = 0
        high_factor: i64 = self._high_factor
        low_factor: i64 = self._low_factor
        for at in range(len(key)):
            byte: i64 = key[at] + 1
            high = (high + byte) * high_factor % _PRIME
            low = (low + byte) * low_factor % _PRIME
        return int((high + 1) << HALF_BITS | low)

    def digest_of(self, message: Message) -> int:
        return self.digest(self.key_of(message))
