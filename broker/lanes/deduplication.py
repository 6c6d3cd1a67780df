"""Recognises a message by its `x-deduplication-header`.

An id is written in the same batch as its message, so a crash keeps both or neither. A transient
message must not stand in for a persistent one, or a restart would lose the two of them.
"""

import struct
from collections.abc import Iterator
from hashlib import blake2b
from typing import Final, final

from leveret.broker.core.clock import MILLISECOND
from leveret.broker.core.context import Context
from leveret.broker.core.jobs import Steps
from leveret.broker.core.message import Message
from leveret.broker.lanes.lane import Lane
from leveret.broker.lanes.numbers import SEEN_IDS, WAITING_IDS, lane_number
from leveret.broker.lanes.packed_map import PackedMap
from leveret.broker.lanes.recovered import Recovered
from leveret.protocol.errors import precondition_failed
from leveret.protocol.properties import get_headers
from leveret.protocol.tables import VOID, Field, Table, as_int, as_text, canonical
from leveret.storage.records import NEVER

DEFAULT_CACHE_SIZE: Final = 100_000

# In place of the position of an id that is not in the log.
_TRANSIENT: Final = 0
_UNSTORED: Final = -1

_ID_SIZE: Final = 20
_SEEN: Final = struct.Struct(">qqq")  # A deadline, a position and a serial number.
_MOST_FORGOTTEN_AT_ONCE: Final = 4096
_ID_UNITS: Final = 8
_SEEN_BYTES: Final = 88
# A window keeps this many, however much memory the others take.
_FEWEST_KEPT: Final = 1000


def id_of(message: Message) -> bytes | None:
    """A digest, so that an id's cost does not depend on what the publisher sent."""
    field = get_headers(message.header).get("x-deduplication-header")
    if field is None or field == VOID:
        return None
    return blake2b(canonical(field), digest_size=_ID_SIZE).digest()


def _packed(number: int) -> bytes:
    return number.to_bytes(8, "big")


def _unpacked(data: bytes | None) -> int:
    return 0 if data is None else int.from_bytes(data[:8], "big")


def _positive(field: Field | None) -> int | None:
    text = as_text(field)
    number = int(text) if text and text.isascii() and text.isdigit() and len(text) < 19 else None
    number = number or as_int(field)
    return number if number is not None and number > 0 else None


def check_cache_arguments(arguments: Table, size_required: bool) -> None:
    if (size_required or "x-cache-size" in arguments) and not _positive(
        arguments.get("x-cache-size")
    ):
        raise precondition_failed(
            "Missing or invalid argument, 'x-cache-size' must be an integer greater than 0"
        )
    if "x-cache-ttl" in arguments and not _positive(arguments["x-cache-ttl"]):
        raise precondition_failed(
            "Invalid argument, 'x-cache-ttl' must be an integer greater than 0"
        )
    persistence = arguments.get("x-cache-persistence")
    if persistence is not None and as_text(persistence) not in ("disk", "memory"):
        raise precondition_failed(
            "Invalid argument, 'x-cache-persistence' must be either 'disk' or 'memory'"
        )


@final
class SeenIds:
    """The latest `x-cache-size` ids, each for `x-cache-ttl`."""

    def __init__(self, context: Context, owner: int, durable: bool, arguments: Table) -> None:
        self._context = context
        self._lane = lane_number(owner, SEEN_IDS)
        self._durable = durable
        self._size = _positive(arguments.get("x-cache-size")) or DEFAULT_CACHE_SIZE
        self._ttl_ms = _positive(arguments.get("x-cache-ttl"))
        self._seen = PackedMap(context.memory, _ID_SIZE, _SEEN.size)
        self._by_serial = PackedMap(context.memory, 8, _ID_SIZE)
        self._oldest = 0  # No serial number in use is lower.
        self._next_serial = 0

    def recover(self, recovered: Recovered) -> None:
        for record in recovered.records(self._lane):
            self._add(record.envelope, record.deadline, record.position)

    def has(self, message: Message) -> bool:
        """For an exchange, which cannot tell whether the first message still waits somewhere."""
        identity = id_of(message)
        if identity is None or not self.has_id(identity):
            return False
        return not (message.persistent and self.is_transient(identity))

    def has_id(self, identity: bytes) -> bool:
        return _unpacked(self._seen.get(identity)) > self._context.clock.now

    def is_transient(self, identity: bytes) -> bool:
        seen = self._seen.get(identity)
        return seen is not None and _SEEN.unpack(seen)[1] == _TRANSIENT

    def note(self, message: Message) -> None:
        identity = id_of(message)
        if identity is not None:
            ttl_ms = _positive(get_headers(message.header).get("x-cache-ttl"))
            self.note_id(identity, ttl_ms, message.persistent)

    def note_id(self, identity: bytes, ttl_ms: int | None, persistent: bool) -> None:
        now = self._context.clock.now
        self._forget(identity)
        self._make_room()
        ttl_ms = ttl_ms or self._ttl_ms
        deadline = NEVER if ttl_ms is None else min(now + ttl_ms * MILLISECOND, NEVER)
        position = _UNSTORED if persistent else _TRANSIENT
        # The id of a message that a restart loses must go too, or it could not be sent again.
        if self._durable and persistent:
            position = self._context.store.append(self._lane, identity, b"", 0, deadline, True)
        self._add(identity, deadline, position)

    def _add(self, identity: bytes, deadline: int, position: int) -> None:
        self._forget(identity)
        self._seen.add(identity, _SEEN.pack(deadline, position, self._next_serial))
        self._by_serial.add(_packed(self._next_serial), identity)
        self._next_serial += 1
        self._context.memory.remembered += _SEEN_BYTES

    def _has_room(self) -> bool:
        count = self._seen.count
        return count < self._size and (
            count < _FEWEST_KEPT or not self._context.memory.remembers_too_much()
        )

    def _make_room(self) -> None:
        end = min(self._next_serial, self._oldest + _MOST_FORGOTTEN_AT_ONCE)
        while self._oldest < end:
            oldest = self._by_serial.get(_packed(self._oldest))
            if oldest is not None:
                if self._has_room() and self.has_id(oldest):
                    break
                self._forget(oldest)
            self._oldest += 1

    def _forget(self, identity: bytes) -> None:
        seen = self._seen.pop(identity)
        if seen is not None:
            self._context.turns.spent += _ID_UNITS
            _, position, serial = _SEEN.unpack(seen)
            self._by_serial.pop(_packed(serial))
            self._context.memory.remembered -= _SEEN_BYTES
            if position > 0:
                self._context.store.settle(position, 1, 0)

    def clear(self) -> None:
        """Forget all ids, over several turns. A restart meanwhile drops the rest."""
        Steps(self._context.turns, self._forget_all()).run()

    def _forget_all(self) -> Iterator[None]:
        while self._seen.count:
            self._forget(self._seen.any_key())
            yield None


@final
class WaitingIds:
    """A queue's: the ids of its unsettled messages and, if it asks for it, of recent ones.

    An id's record is its message's position (u64) and then the id.
    """

    def __init__(self, context: Context, owner: int, durable: bool, arguments: Table) -> None:
        self._context = context
        self._store = context.store
        self._lane = lane_number(owner, WAITING_IDS)
        self._positions = PackedMap(context.memory, _ID_SIZE, 8)
        # By a message's position: that of its id's record or 0, and then the id.
        self._ids = PackedMap(context.memory, 8, 8 + _ID_SIZE)
        # By a transient message's position: that of its persistent duplicate, and the size. The
        # duplicate is in the log but not in the queue, so only a restart brings it out.
        self._spares: dict[int, tuple[int, int]] = {}
        self._recent: SeenIds | None = None
        if "x-cache-size" in arguments or "x-cache-ttl" in arguments:
            self._recent = SeenIds(context, owner, durable, arguments)

    def recover(self, recovered: Recovered) -> None:
        for record in recovered.records(self._lane):
            position, identity = _unpacked(record.envelope), record.envelope[8:]
            if self._store.is_live(position):
                self._add(identity, position, record.position)
            else:
                self._store.settle(record.position, 1, 0)
        if self._recent is not None:
            self._recent.recover(recovered)

    def has(self, identity: bytes) -> bool:
        return self._waiting_at(identity) != 0 or (
            self._recent is not None and self._recent.has_id(identity)
        )

    def _waiting_at(self, identity: bytes) -> int:
        position = _unpacked(self._positions.get(identity))
        # A purged message's id may not have been cleared away yet.
        return position if self._store.is_live(position) else 0

    def note(self, identity: bytes, position: int, durable: bool) -> None:
        self._add(identity, position, self._record(identity, position) if durable else 0)

    def _add(self, identity: bytes, position: int, record: int) -> None:
        self._context.turns.spent += _ID_UNITS
        self._positions.pop(identity)
        self._positions.add(identity, _packed(position))
        self._ids.add(_packed(position), _packed(record) + identity)

    def _record(self, identity: bytes, position: int) -> int:
        return self._store.append(self._lane, _packed(position) + identity, b"", 0, NEVER, True)

    def make_durable(self, identity: bytes, duplicate: Message, lane: Lane) -> None:
        """A duplicate's confirm promises that it or its original outlives a restart."""
        position = self._waiting_at(identity)
        if not position:
            if self._recent is not None and self._recent.is_transient(identity):
                self._recent.note_id(identity, None, True)
        elif not _unpacked(self._ids.get(_packed(position))):
            spare = lane.aside(duplicate, True)
            self._spares[position] = spare.position, spare.size
            self._ids.pop(_packed(position))
            self._add(identity, position, self._record(identity, spare.position))

    def forget(self, position: int, consumed: bool) -> None:
        """Only a consumed message stays known; one that died may come round again for a retry."""
        noted = self._ids.pop(_packed(position))
        if noted is None:
            return
        self._context.turns.spent += _ID_UNITS
        record, identity = _unpacked(noted), noted[8:]
        if _unpacked(self._positions.get(identity)) == position:
            self._positions.pop(identity)
        self._store.settle(record, 1, 0)
        if position in self._spares:
            spare, size = self._spares.pop(position)
            self._store.settle(spare, 1, size)
        if consumed and self._recent is not None:
            self._recent.note_id(identity, None, record != 0)

    def forget_spares(self) -> None:
        """Purged messages' spare duplicates must go in the same batch, or a crash revives them."""
        for position in [each for each in self._spares if not self._store.is_live(each)]:
            self.forget(position, False)

    def clear(self) -> None:
        """Forget all ids, over several turns. The object is not used afterwards."""
        if self._recent is not None:
            self._recent.clear()
            self._recent = None
        Steps(self._context.turns, self._forget_all()).run()

    def _forget_all(self) -> Iterator[None]:
        while self._ids.count:
            self.forget(_unpacked(self._ids.any_key()), False)
            yield None
