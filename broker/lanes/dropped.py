"""Dropped messages, which are set aside for a while so that a person can find them.

A *pile* has those that left one source for one reason, in a lane of its own and in the log alone.
A record's `stored_at` is when its message was set aside, and its deadline is when it goes for good.
So that a start finds the lane, a record of the broker's own names it: see `PileLabel`.
A pile holds copies, so that the old segments of their queue can be freed.
"""

import heapq
import json
import logging
from typing import Final, NamedTuple, final

from leveret.broker.core.clock import SECOND
from leveret.broker.core.context import Context
from leveret.broker.core.counters import DELETED, EXPIRED
from leveret.broker.core.jobs import Job
from leveret.broker.core.message import Message
from leveret.broker.core.turns import Chore
from leveret.broker.lanes.deadlines import Deadlines, Expiry
from leveret.broker.lanes.entry import Entry
from leveret.broker.lanes.gathering import Gathering
from leveret.broker.lanes.lane import Depth, Lane
from leveret.broker.lanes.numbers import DROPPED_MESSAGES, PILES_LANE, lane_number
from leveret.broker.lanes.recovered import Recovered
from leveret.broker.lanes.stretch import Stretch
from leveret.storage.errors import StorageError
from leveret.storage.records import NEVER, Record, append_size
from leveret.storage.runs import LINE_SIZE, ROW_SIZE, SLOT_MASK, slots_in

# For how long the broker keeps what it gave up on, unless `keep-dropped` says otherwise.
DEFAULT_KEEP: Final = 24 * 3600 * SECOND

# The kinds of source.
QUEUE: Final = "queue"
EXCHANGE: Final = "exchange"
LINK: Final = "link"  # One between two other brokers.

# Why a dropped message is no longer kept, beside `EXPIRED` and `DELETED` with its vhost.
PUT_BACK: Final = "put_back"
DISCARDED: Final = "discarded"
NO_ROOM: Final = "no_room"
END_REASONS: Final = (PUT_BACK, DISCARDED, EXPIRED, NO_ROOM, DELETED)

# Each pile takes about 2 KB of memory, and short-lived queues could make any number of them.
MOST_PILES: Final = 10_000
# Making room frees this fraction more than it must, so that sorting all piles is rare.
_SLACK: Final = 16
# The log frees the disk space of what is settled within about this time.
_FREEING: Final = 3 * SECOND
_NUMBER_BITS: Final = 24
_ADD_UNITS: Final = 12

log: Final = logging.getLogger("leveret.queues")


class DropSource(NamedTuple):
    kind: str
    name: str
    user: str | None = None  # If it was an exclusive queue, whose it was.


class PileLabel(NamedTuple):
    """The envelope of the record that names a pile, as a JSON array."""

    owner: int
    vhost: str
    reason: str
    kind: str
    name: str
    user: str | None


def pile_label(record: Record) -> PileLabel:
    return PileLabel(*json.loads(record.envelope))


@final
class Pile(Expiry):
    """It ends with its last message. `label` is the position of the record that names it."""

    def __init__(
        self, dropped: "DroppedMessages", owner: int, source: DropSource, reason: str, label: int
    ) -> None:
        self.source = source
        self.reason = reason
        self.depth = Depth()
        self.last_dropped_at = 0
        self.disk_bytes = 0  # With the properties and the log's own bytes.
        number = lane_number(owner, DROPPED_MESSAGES)
        self.lane = Lane(dropped.context, number, 0, self.depth, self.expect_all)
        self.lane.on_scattered = _gather
        self._dropped = dropped
        self._label = label
        self._deadlines = Deadlines(self.lane, self)

    def add(self, envelope: bytes, body: bytes, keep: int) -> None:
        lane, now = self.lane, self.lane.context.clock.now
        until = min(now + keep, NEVER - 1)
        position = lane.context.store.append(lane.number, envelope, body, now, until, True)
        entry = Entry(position, lane.next_order, len(body), now, until)
        entry.durable = True
        lane.next_order += 1
        lane.push(entry, True)
        self.last_dropped_at = now
        self._deadlines.expect(until)
        self._grow(_size_in_log(envelope, body))

    def recover(self, recovered: Recovered) -> None:
        lane = self.lane
        recovered.fill(lane)
        if not lane.count:
            self._end()
            return
        lane.fix_positions()  # An operator may have listed them before the restart.
        index = lane.context.store.reader.index_now(lane.run_of(lane.stretches[-1]))
        self.last_dropped_at = index.stored_at(index.count - 1)
        self.expect_all()
        self._grow(sum([self._size_of(each.base, each.slots) for each in lane.stretches]))

    def expect_all(self) -> None:
        self._deadlines.expect_all()

    def _size_of(self, base: int, slots: int) -> int:
        """Of some records of one run. Only the index says how unequal they are."""
        store, count = self.lane.context.store, slots.bit_count()
        run = store.ledger.run_at(base)
        assert run is not None
        if count < run.filed and self.lane.damage is None:
            try:
                index = store.reader.index_now(run)
                return sum([index.record_size(index.find(at)) + ROW_SIZE for at in slots_in(slots)])
            except StorageError as damage:
                self.lane.report(damage)
        return (run.file_share - LINE_SIZE) * count // run.filed

    def _grow(self, size: int) -> None:
        self.disk_bytes += size
        self._dropped.room.note(size)

    def first_dropped_at(self) -> int:
        """By the clock of its vhost."""
        first = self.lane.peek_unread()
        return self.lane.stretches[0].oldest if first is None else first.stored_at

    # The ways out

    def remove(self, entry: Entry, why: str) -> None:
        self._remove_entry(self.lane.remove(entry), why)

    def remove_oldest(self, most_bytes: int, before: int) -> None:
        """Give up its first stretch, if that is within both limits, or else its first message."""
        lane = self.lane
        stretch = lane.stretches[0]
        is_within = lane.run_of(stretch).file_share <= most_bytes and stretch.newest <= before
        entry = None if is_within else lane.peek_unread()
        if entry is None:
            self._remove_stretch(lane.take_stretch(0), NO_ROOM)
        else:
            self.remove(entry, NO_ROOM)

    def clear(self, why: str) -> int:
        count = self.lane.count
        self.lane.purge()
        self._ended(count, why)
        return count

    def take_due(self, entry: Entry) -> None:
        self._remove_entry(entry, EXPIRED)

    def take_all_due(self, stretch: Stretch) -> None:
        self._remove_stretch(stretch, EXPIRED)

    def must_wait(self, callback: Chore) -> bool:
        return False

    def _remove_entry(self, entry: Entry, why: str) -> None:
        slot = entry.position & SLOT_MASK
        self._grow(-self._size_of(entry.position - slot, 1 << slot))
        entry.settle(self.lane.context.store)
        self._ended(1, why)

    def _remove_stretch(self, stretch: Stretch, why: str) -> None:
        self._grow(-self._size_of(stretch.base, stretch.slots))
        stretch.settle(self.lane.context.store)
        self._ended(stretch.count, why)

    def _ended(self, count: int, why: str) -> None:
        self._dropped.room.ended[why] += count
        if self._label and not self.lane.count:
            self._end()

    def _end(self) -> None:
        self._grow(-self.disk_bytes)
        self._deadlines.cancel()
        self.lane.context.store.settle(self._label, 1, 0)
        self._label = 0
        self._dropped.forget(self)


def _size_in_log(envelope: bytes, body: bytes) -> int:
    return append_size(1, len(envelope), len(body)) + ROW_SIZE


def _gather(lane: Lane) -> None:
    Gathering(lane, lambda: True, lambda stretch: None).start()


@final
class DroppedMessages:
    """One virtual host's."""

    def __init__(self, context: Context, vhost: str, room: "DroppedRoom") -> None:
        self.context = context
        self.room = room
        self.by_source: dict[DropSource, dict[str, Pile]] = {}  # And then by reason.
        self._vhost = vhost

    def piles(self) -> list[Pile]:
        return [pile for piles in self.by_source.values() for pile in piles.values()]

    def count_from(self, source: DropSource) -> int:
        piles = self.by_source.get(source)
        return 0 if piles is None else sum([pile.lane.count for pile in piles.values()])

    def add(self, source: DropSource, reason: str, message: Message, keep: int) -> None:
        """Keep a copy for `keep` microseconds. The caller settles the original in this turn."""
        if not keep:
            return
        envelope = message.envelope()
        size = _size_in_log(envelope, message.body)
        if size > self.room.most:
            self.room.turn_away(1)
            return
        self.context.turns.spend(_ADD_UNITS, size)
        piles = self.by_source.get(source)
        pile = None if piles is None else piles.get(reason)
        if pile is None:
            owner = self.context.new_owner()
            label = PileLabel(owner, self._vhost, reason, source.kind, source.name, source.user)
            text = json.dumps(label).encode()
            pile = self._open(
                label, self.context.store.append(PILES_LANE, text, b"", 0, NEVER, True)
            )
        pile.add(envelope, message.body, keep)
        self.room.added += 1

    def _open(self, label: PileLabel, position: int) -> Pile:
        source = DropSource(label.kind, label.name, label.user)
        pile = Pile(self, label.owner, source, label.reason, position)
        self.by_source.setdefault(source, {})[label.reason] = pile
        self.room.piles[pile] = None
        return pile

    def recover(self, label: PileLabel, position: int, recovered: Recovered) -> None:
        source = DropSource(label.kind, label.name, label.user)
        older = self.by_source.get(source, {}).get(label.reason)
        if older is not None:  # It had ended, and a repair has brought it back.
            older.clear(DISCARDED)
        self._open(label, position).recover(recovered)

    def forget(self, pile: Pile) -> None:
        del self.room.piles[pile]
        del self.by_source[pile.source][pile.reason]
        if not self.by_source[pile.source]:
            del self.by_source[pile.source]

    def clear(self) -> None:
        for pile in self.piles():
            pile.clear(DELETED)


@final
class DroppedRoom:
    """Holds the piles of all virtual hosts within one limit. The oldest messages go first."""

    def __init__(self, context: Context) -> None:
        self.limit: int = context.settings.dropped_messages_bytes
        self.most = self.limit  # Less while the disk is short.
        self.piles: dict[Pile, None] = {}
        self.taken = 0  # Bytes of the log.
        self.added = 0
        self.ended = dict.fromkeys(END_REASONS, 0)
        self._context = context
        self._job = Job(context.turns, self._make_room)
        self._lowered_at = -NEVER
        self._is_short = False
        # While it makes room: the piles by the age of their first messages.
        self._order: list[Pile] = []
        self._heap: list[int] = []

    def note(self, size: int) -> None:
        self.taken += size
        if size >= 0 and (self.taken > self.most or len(self.piles) > MOST_PILES):
            self._job.wake()

    def turn_away(self, count: int) -> None:
        """Count messages that would have had to give way at once."""
        self.added += count
        self.ended[NO_ROOM] += count

    def count(self) -> int:
        return sum([pile.lane.count for pile in self.piles])

    def sure_to_stay(self) -> int:
        """So many bytes of the newest messages are left when it has made room."""
        return self.most - self.most // _SLACK

    def follow_space(self, spare: int) -> None:
        """`spare` is how many more bytes the log could take without an alarm, or less than 0.

        They give way early, since their space takes a while to come free. If all of it would not
        clear the alarm, as when an operator raises one to block publishers, they only stop growing.
        """
        short = self._context.settings.segment_bytes - spare
        now = self._context.clock.steady
        if short <= 0:
            self.most, self._is_short = self.limit, False
        elif not self._is_short or now - self._lowered_at > _FREEING:
            taken = self.taken
            if taken + spare > 0:
                self.most = min(max(taken - short, 0), self.most)
            elif not self._is_short:
                self.most = min(taken, self.most)
            if taken > self.most:
                log.warning("space is short: dropped messages give up %d bytes", taken - self.most)
            self._lowered_at, self._is_short = now, True
            self.note(0)

    def _make_room(self) -> None:
        if not self._heap:
            self._plan()
        heap, most_piles = self._heap, MOST_PILES - MOST_PILES // _SLACK
        while heap and (self._excess() > 0 or len(self.piles) > most_piles):
            if self._job.yields(8):
                return
            number = heapq.heappop(heap) & ((1 << _NUMBER_BITS) - 1)
            pile = self._order[number]
            if not pile.lane.count:
                continue
            if self._excess() > 0:
                before = (heap[0] >> _NUMBER_BITS) + self._lead(pile) if heap else NEVER
                pile.remove_oldest(self._excess(), before)
                self._line_up(number)
            else:
                pile.clear(NO_ROOM)
        self._order, self._heap = [], []
        self.note(0)

    def _excess(self) -> int:
        return self.taken - self.sure_to_stay()

    def _plan(self) -> None:
        if self.taken > self.most or len(self.piles) > MOST_PILES:
            self._order = list(self.piles)
            for number in range(len(self._order)):
                self._line_up(number)

    def _lead(self, pile: Pile) -> int:
        """How far a test has moved the clock of the pile's vhost."""
        return pile.lane.context.clock.now - self._context.clock.now

    def _line_up(self, number: int) -> None:
        pile = self._order[number]
        if pile.lane.count:
            at = pile.first_dropped_at() - self._lead(pile)
            heapq.heappush(self._heap, at << _NUMBER_BITS | number)
