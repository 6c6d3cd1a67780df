"""Messages that have left their lane for one reason, and the log's record that they have.

Most are sent on within the turn, and need no record. For the rest, it is what makes them leave at
once, unread and durably: after a crash they are in the outbox again, whatever became of the queue.

A record's envelope is a `Label` as a JSON array. Its body is ranges: a position u64, a count u16.
"""

import json
from collections.abc import Callable
from json.encoder import encode_basestring_ascii as quoted
from typing import Final, NamedTuple, final

from librt.strings import BytesWriter, read_i64_be, read_u16_be, write_i64_be, write_u16_be

from leveret.broker.core.context import Context
from leveret.broker.lanes.dropped import DEFAULT_KEEP
from leveret.broker.lanes.entry import Entry
from leveret.broker.lanes.lane import Depth, Lane
from leveret.broker.lanes.numbers import HANDOVER_LANE
from leveret.broker.lanes.recovered import Recovered
from leveret.broker.lanes.stretch import Stretch
from leveret.broker.queues.forwarding import Forwarding
from leveret.broker.routing.router import DEAD_LETTER, SET_ASIDE
from leveret.storage.records import NEVER, Record
from leveret.storage.runs import SLOT_MASK, ranges_in

_RANGE_SIZE: Final = 10
_LABEL_FIELDS: Final = 8
# A handover's records are settled only when all its messages are gone. After this many it takes no
# more messages, or under steady traffic they would never be settled.
_MOST_RECORDS: Final = 64


class Label(NamedTuple):
    vhost: str
    queue: str
    owner: int
    reason: str
    exchange: str | None  # None if the messages are only to be set aside.
    key: str | None
    at_least_once: bool
    keep: int


def encode_label(label: Label) -> bytes:
    """As `json.dumps` would, which is too slow when one message overflows thousands of queues."""
    exchange = "null" if label.exchange is None else quoted(label.exchange)
    key = "null" if label.key is None else quoted(label.key)
    at_least_once = "true" if label.at_least_once else "false"
    source = f"{quoted(label.vhost)}, {quoted(label.queue)}, {label.owner}"
    forwarding = f"{exchange}, {key}, {at_least_once}, {label.keep}"
    return f"[{source}, {quoted(label.reason)}, {forwarding}]".encode()


def label_of(record: Record) -> Label:
    fields = json.loads(record.envelope)
    if len(fields) < _LABEL_FIELDS:  # Format 3 has no time to keep them.
        fields.append(DEFAULT_KEEP)
    return Label(*fields)


def forwarding_of(label: Label) -> Forwarding:
    cause = SET_ASIDE if label.exchange is None else DEAD_LETTER
    return Forwarding(cause, label.exchange or "", label.key, label.at_least_once, label.keep)


def ranges_of(record: Record) -> list[tuple[int, int]]:
    """Each as the base of a run and some of its slots."""
    ranges: list[tuple[int, int]] = []
    for at in range(0, len(record.body), _RANGE_SIZE):
        position, count = int(read_i64_be(record.body, at)), int(read_u16_be(record.body, at + 8))
        ranges.append((position & ~SLOT_MASK, ((1 << count) - 1) << (position & SLOT_MASK)))
    return ranges


@final
class Ranges:
    """Gathers the positions of durable messages, for a record's body."""

    def __init__(self) -> None:
        self.ranges: list[tuple[int, int]] = []  # A first position and a count.

    def add(self, entry: Entry) -> None:
        if not entry.durable:
            return
        first, count = self.ranges[-1] if self.ranges else (0, 0)
        if entry.position == first + count and entry.position & SLOT_MASK:
            self.ranges[-1] = first, count + 1
        else:
            self.ranges.append((entry.position, 1))

    def encode(self) -> bytes:
        out = BytesWriter()
        for position, count in self.ranges:
            write_i64_be(out, position)
            write_u16_be(out, count)
        return out.getvalue()


@final
class Handover:
    """With no `label` it writes no record, and a restart finds the messages where they were."""

    def __init__(
        self,
        context: Context,
        reason: str,
        forwarding: Forwarding,
        label: bytes,
        depth: Depth,
        on_loaded: Callable[[], None],
    ) -> None:
        self.reason = reason
        self.forwarding = forwarding
        self.lane = Lane(context, 0, 0, depth, on_loaded)
        self._label = label
        self._store = context.store
        self._unrecorded = Ranges()
        self._records: list[tuple[int, int]] = []  # A position and the size of the body.

    def takes(self, reason: str, forwarding: Forwarding) -> bool:
        return (
            reason == self.reason
            and forwarding is self.forwarding
            and len(self._records) < _MOST_RECORDS
        )

    def add(self, entry: Entry) -> None:
        self._unrecorded.add(entry)
        self.lane.append(entry)

    def add_stretch(self, stretch: Stretch) -> None:
        for entry in stretch.entries or []:
            self._unrecorded.add(entry)
        for at, count in ranges_in(stretch.slots):
            self._unrecorded.ranges.append((stretch.base + at, count))
        self.lane.adopt(stretch)

    def record(self) -> None:
        """Write a record for the messages that this turn has added. Call it as the turn ends."""
        if self._label and self._unrecorded.ranges:
            body = self._unrecorded.encode()
            position = self._store.append(HANDOVER_LANE, self._label, body, 0, NEVER, True)
            self._records.append((position, len(body)))
        self._unrecorded.ranges = []

    def recover(self, record: Record, recovered: Recovered) -> None:
        self._records.append((record.position, len(record.body)))
        for base, slots in ranges_of(record):
            stretch = recovered.claim(base, slots)
            if stretch is not None:
                self.lane.adopt(stretch)

    def finish(self) -> None:
        """Settle its records. Its lane must be empty."""
        self._unrecorded.ranges = []
        for position, size in self._records:
            self._store.settle(position, 1, size)
        self._records = []
