"""Recognises a message by its `x-deduplication-header`.

An id is written in the same batch as its message, so a crash keeps both or neither. A transient
message must not stand in for a persistent one, or a restart would lose the two of them.
"""

from collections import deque
from collections.abc import Iterator
from hashlib import blake2b
from typing import Final, final

from leveret.broker.core.clock import MILLISECOND
from leveret.broker.core.context import Context
from leveret.broker.core.jobs import Steps
from leveret.broker.core.message import Message
from leveret.broker.lanes.id_table import ID_SIZE, IdTable, deadline_of, is_persistent, position_of
from leveret.broker.lanes.lane import Lane
from leveret.broker.lanes.numbers import SEEN_IDS, WAITING_IDS, lane_number
from leveret.broker.lanes.packed_map import PackedMap
from leveret.broker.lanes.recovered import Recovered
from leveret.protocol.errors import precondition_failed
from leveret.protocol.properties import get_headers
from leveret.protocol.tables import VOID, Field, Table, as_int, as_text, canonical
from leveret.storage.records import NEVER
from leveret.storage.runs import SLOT_MASK, Run

DEFAULT_CACHE_SIZE: Final = 100_000

_MOST_RUNS_FORGOTTEN_AT_ONCE: Final = 4
_ID_UNITS: Final = 8


def id_of(message: Message) -> bytes | None:
    """A digest, so that an id's cost does not depend on what the publisher sent."""
    field = get_headers(message.header).get("x-deduplication-header")
    if field is None or field == VOID:
        return None
    return blake2b(canonical(field), digest_size=ID_SIZE).digest()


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
    """The latest `x-cache-size` ids, each for `x-cache-ttl`.

    Each is a record, so the log has their order, and to forget one is to settle it.
    """

    def __init__(self, context: Context, owner: int, durable: bool, arguments: Table) -> None:
        self._context = context
        self._store = context.store
        self._lane = lane_number(owner, SEEN_IDS)
        self._durable = durable
        self._size = _positive(arguments.get("x-cache-size")) or DEFAULT_CACHE_SIZE
        self._ttl_ms = _positive(arguments.get("x-cache-ttl"))
        self._table = IdTable(context, owner, durable)
        self._count = 0
        self._runs: deque[tuple[int, int]] = deque()  # Each one's base and latest deadline.
        self._oldest = 0  # No live record has a lower position.

    def recover(self, recovered: Recovered) -> None:
        self._table.recover_pages(recovered)
        for record in recovered.records(self._lane):
            self._count_in(record.position, record.deadline)
            self._table.recover_id(record.envelope, record.deadline, record.position, self._count)
        self._table.end_recovery()

    def has(self, message: Message) -> bool:
        """For an exchange, which cannot tell whether the first message still waits somewhere."""
        identity = id_of(message)
        if identity is None or not self.has_id(identity):
            return False
        return not (message.persistent and self.is_transient(identity))

    def has_id(self, identity: bytes) -> bool:
        row = self._table.find(identity)
        return row is not None and deadline_of(row) > self._context.clock.now

    def is_transient(self, identity: bytes) -> bool:
        row = self._table.find(identity)
        return row is not None and not is_persistent(row)

    def note(self, message: Message) -> None:
        identity = id_of(message)
        if identity is not None:
            ttl_ms = _positive(get_headers(message.header).get("x-cache-ttl"))
            self.note_id(identity, ttl_ms, message.persistent)

    def note_id(self, identity: bytes, ttl_ms: int | None, persistent: bool) -> None:
        now = self._context.clock.now
        self._context.turns.spent += _ID_UNITS
        if (row := self._table.find(identity)) is not None:
            self._forget(position_of(row))
        self._make_room(now)
        ttl_ms = ttl_ms or self._ttl_ms
        deadline = NEVER if ttl_ms is None else min(now + ttl_ms * MILLISECOND, NEVER)
        # The id of a message that a restart loses must go too, or it could not be sent again.
        durable = self._durable and persistent
        position = self._store.append(self._lane, identity, b"", 0, deadline, durable)
        self._count_in(position, deadline)
        self._table.add(identity, deadline, position, persistent, self._count)

    def _count_in(self, position: int, deadline: int) -> None:
        self._count += 1
        runs, base = self._runs, position & ~SLOT_MASK
        if not runs or runs[-1][0] != base:
            runs.append((base, deadline))
        elif deadline > runs[-1][1]:
            runs[-1] = base, deadline

    def _make_room(self, now: int) -> None:
        runs = self._runs
        for _ in range(_MOST_RUNS_FORGOTTEN_AT_ONCE):
            if runs and (runs[0][1] <= now or self._first_run() is None):
                self._forget_first_run()
        while self._count >= self._size:
            run = self._first_run()
            if run is None:
                self._forget_first_run()
                continue
            self._oldest = max(self._oldest, run.base)
            while not run.is_live(self._oldest - run.base):
                self._oldest += 1
            self._forget(self._oldest)

    def _first_run(self) -> Run | None:
        """None if it has no live record."""
        run = self._store.ledger.run_at(self._runs[0][0])
        return run if run is not None and run.live else None

    def _forget(self, position: int) -> None:
        self._count -= 1
        self._store.settle(position, 1, 0)

    def _forget_first_run(self) -> None:
        if (run := self._first_run()) is not None:
            self._count -= run.live
            self._store.settle_slots(run.base, run.live_slots(), 0)
        self._runs.popleft()

    def clear(self) -> None:
        """Forget all ids, over several turns. A restart meanwhile drops the rest."""
        self._table.clear()
        self._store.end_run(self._lane)  # A policy may bring another window meanwhile.
        Steps(self._context.turns, self._forget_all()).run()

    def _forget_all(self) -> Iterator[None]:
        while self._runs:
            self._forget_first_run()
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
        self._positions = PackedMap(context.memory, ID_SIZE, 8)
        # By a message's position: that of its id's record or 0, and then the id.
        self._ids = PackedMap(context.memory, 8, 8 + ID_SIZE)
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
