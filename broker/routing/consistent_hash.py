"""`x-consistent-hash`: each message goes to one destination, picked by a hash of its key.

A binding's key is its weight. A new binding only takes keys for itself, and a restart moves none.
"""

import bisect
import re
from hashlib import blake2b
from typing import Final, final

from leveret.broker.core.message import Message
from leveret.broker.routing.matchers import Matcher
from leveret.broker.routing.resources import Binding, Resource
from leveret.protocol.errors import precondition_failed
from leveret.protocol.properties import NAMES, get_headers, get_property
from leveret.protocol.strings import address_key, to_bytes
from leveret.protocol.tables import Table, as_text, canonical

_PROPERTIES: Final = ("correlation_id", "message_id", "timestamp")
_MAX_WEIGHT: Final = 1 << 31


def _jump(seed: bytes, buckets: int) -> int:
    """Lamping and Veach's jump hash: one more bucket takes its share from all the others."""
    state = int.from_bytes(blake2b(seed, digest_size=8).digest(), "big")
    bucket = following = 0
    while following < buckets:
        bucket = following
        state = (state * 2862933555777941757 + 1) & 0xFFFFFFFFFFFFFFFF
        following = ((bucket + 1) << 31) // ((state >> 33) + 1)
    return bucket


def _text_argument(arguments: Table, name: str) -> str | None:
    text = as_text(arguments.get(name))
    if text is None and name in arguments:
        raise precondition_failed(f"{name} must be a string")
    return text


@final
class ConsistentHashMatcher(Matcher):
    def __init__(self, arguments: Table) -> None:
        super().__init__(True)
        self._header = _text_argument(arguments, "hash-header")
        self._property = _text_argument(arguments, "hash-property")
        if self._header is not None and self._property is not None:
            raise precondition_failed("hash-header and hash-property are mutually exclusive")
        if self._property is not None and self._property not in _PROPERTIES:
            raise precondition_failed(f"Unsupported property: {self._property}")
        self._bindings: dict[Binding, None] = {}
        self._ring: list[Binding] = []
        self._ends: list[int] = []

    def check(self, binding: Binding) -> None:
        if not re.fullmatch(r"[+-]?[0-9]+", binding.key):
            shown = f'"{binding.key}"' if binding.key else ""
            raise precondition_failed(f"The binding key must be an integer: <<{shown}>>")
        if int(binding.key) <= 0:
            raise precondition_failed("The binding key must be greater than 0")
        if int(binding.key) > _MAX_WEIGHT:
            raise precondition_failed(f"The binding key must be at most {_MAX_WEIGHT}")

    def add(self, binding: Binding) -> None:
        self._bindings[binding] = None
        self._ring = []

    def remove(self, binding: Binding) -> None:
        del self._bindings[binding]
        self._ring = []

    def match(self, key: str, message: Message, found: list[Binding]) -> None:
        if not self._ring:
            # Only a destination's first binding gives it weight. The ring depends on nothing but
            # the order of the bindings that there are now, which is all that a restart knows.
            firsts: dict[Resource, Binding] = {}
            for binding in self._bindings:
                firsts.setdefault(binding.destination, binding)
            self._ring = list(firsts.values())
            self._ends = []
            total = 0
            for binding in self._ring:
                total += int(binding.key)
                self._ends.append(total)
        if self._ring:
            bucket = _jump(self._seed(message), self._ends[-1])
            found.append(self._ring[bisect.bisect_right(self._ends, bucket)])

    def _seed(self, message: Message) -> bytes:
        if self._header is not None:
            field = get_headers(message.header).get(self._header)
            return b"" if field is None else canonical(field)
        if self._property is not None:
            return get_property(message.header, NAMES.index(self._property))
        return to_bytes(address_key(message.address))
