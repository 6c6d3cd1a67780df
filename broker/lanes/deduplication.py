"""Recognises a message by its `x-deduplication-header`.

An id is written in the same batch as its message, so a crash keeps both or neither.
"""

from collections import OrderedDict
from hashlib import blake2b
from typing import Final, final

from leveret.broker.core.clock import MILLISECOND
from leveret.broker.core.commons import SEEN_IDS, WAITING_IDS, Commons, Recovered, lane_number
from leveret.broker.core.message import Message
from leveret.broker.lanes.notes import Notes
from leveret.broker.routing.headers import canonical
from leveret.protocol.errors import precondition_failed
from leveret.protocol.properties import get_headers
from leveret.protocol.tables import VOID, Field, Table, as_int, as_text
from leveret.storage.records import NEVER

DEFAULT_CACHE_SIZE: Final = 100_000


def _id_of(message: Message) -> bytes | None:
    """A digest, so that an id's cost does not depend on what the publisher sent."""
    field = get_headers(message.header).get("x-deduplication-header")
    if field is None or field == VOID:
        return None
    return blake2b(canonical(field), digest_size=20).digest()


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

    def __init__(self, commons: Commons, owner: int, durable: bool, arguments: Table) -> None:
        self._commons = commons
        self._lane = lane_number(owner, SEEN_IDS)
        self._durable = durable
        self._size = _positive(arguments.get("x-cache-size")) or DEFAULT_CACHE_SIZE
        self._ttl_ms = _positive(arguments.get("x-cache-ttl"))
        self._seen: OrderedDict[bytes, tuple[int, int]] = OrderedDict()  # Deadline and position.

    def recover(self, recovered: Recovered) -> None:
        for record in self._commons.store.read_recovered(recovered.pop(SEEN_IDS, [])):
            self._forget(record.envelope)
            self._seen[record.envelope] = (record.deadline, record.position)

    def has(self, message: Message) -> bool:
        return self.has_id(_id_of(message))

    def has_id(self, identity: bytes | None) -> bool:
        seen = None if identity is None else self._seen.get(identity)
        return seen is not None and seen[0] > self._commons.clock.now

    def note(self, message: Message) -> None:
        identity = _id_of(message)
        if identity is not None:
            ttl_ms = _positive(get_headers(message.header).get("x-cache-ttl"))
            self.note_id(identity, ttl_ms, message.persistent)

    def note_id(self, identity: bytes, ttl_ms: int | None, persistent: bool) -> None:
        now = self._commons.clock.now
        self._forget(identity)
        while self._seen:
            oldest = next(iter(self._seen))
            if len(self._seen) < self._size and self._seen[oldest][0] > now:
                break
            self._forget(oldest)
        ttl_ms = ttl_ms or self._ttl_ms
        deadline = NEVER if ttl_ms is None else min(now + ttl_ms * MILLISECOND, NEVER)
        position = 0
        # The id of a message that a restart loses must go too, or it could not be sent again.
        if self._durable and persistent:
            position = self._commons.store.append(self._lane, identity, b"", 0, deadline, True)
        self._seen[identity] = (deadline, position)

    def _forget(self, identity: bytes) -> None:
        position = self._seen.pop(identity, (0, 0))[1]
        if position:
            self._commons.store.settle(position, 1, 0)

    def clear(self) -> None:
        for identity in list(self._seen):
            self._forget(identity)


@final
class WaitingIds:
    """A queue's: the ids of its unsettled messages and, if it asks for it, of recent ones."""

    def __init__(self, commons: Commons, owner: int, durable: bool, arguments: Table) -> None:
        self._notes = Notes(commons, lane_number(owner, WAITING_IDS))
        self._commons = commons
        self._waiting: dict[bytes, tuple[int, bool]] = {}  # Position, and whether it persists.
        self._recent: SeenIds | None = None
        if "x-cache-size" in arguments or "x-cache-ttl" in arguments:
            self._recent = SeenIds(commons, owner, durable, arguments)

    def recover(self, recovered: Recovered) -> None:
        self._notes.recover(recovered.pop(WAITING_IDS, []))
        self._waiting = {identity: (at, True) for at, identity in self._notes.values.items()}
        if self._recent is not None:
            self._recent.recover(recovered)

    def has(self, message: Message) -> bool:
        identity = _id_of(message)
        if identity is None:
            return False
        # A purged message's id may not have been cleared away yet.
        if identity in self._waiting and self._commons.store.is_live(self._waiting[identity][0]):
            return True
        return self._recent is not None and self._recent.has_id(identity)

    def note(self, message: Message, position: int, persistent: bool) -> None:
        identity = _id_of(message)
        if identity is not None:
            self._waiting[identity] = (position, persistent)
            self._notes.put(position, identity, persistent)

    def release(self, position: int, consumed: bool) -> None:
        """Only a consumed message stays known; one that died may come round again for a retry."""
        identity = self._notes.drop(position)
        if identity is not None:
            persistent = self._waiting.pop(identity, (0, False))[1]
            if consumed and self._recent is not None:
                self._recent.note_id(identity, None, persistent)

    def release_purged(self) -> None:
        self._notes.drop_purged(self._forget)

    def _forget(self, position: int, identity: bytes) -> None:
        if identity in self._waiting and self._waiting[identity][0] == position:
            del self._waiting[identity]

    def clear_recent(self) -> None:
        if self._recent is not None:
            self._recent.clear()
            self._recent = None
