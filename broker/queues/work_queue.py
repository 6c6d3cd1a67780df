"""A queue whose consumers share the work: each message goes to one, and leaves when it is answered.

Its length limit and its counts hold at every moment, paged or not. What its two types do
differently is in `classic.py` and `quorum.py`.
"""

from abc import abstractmethod
from typing import Final

from leveret.broker.core.buffers import SMALL_BYTES
from leveret.broker.core.clock import SECOND
from leveret.broker.core.counters import (
    DELETED,
    DUPLICATE,
    EXPIRED,
    MAXLEN,
    REFUSED,
    REJECTED,
)
from leveret.broker.core.message import Message
from leveret.broker.core.turns import Waiters
from leveret.broker.lanes.deduplication import id_of
from leveret.broker.lanes.entry import Entry
from leveret.broker.lanes.lane import Depth, Lane
from leveret.broker.lanes.recovered import Recovered
from leveret.broker.queues.consumers import Consumer
from leveret.broker.queues.queue import Queue
from leveret.broker.routing.resources import (
    DISPLACES,
    IGNORE,
    KEEP,
    OVERFLOWS,
    PERSIST,
    QUEUED,
    REFUSE,
    SPILL,
)
from leveret.broker.routing.tap import ACKNOWLEDGED, MOVED
from leveret.protocol.tables import Table
from leveret.storage.records import NEVER

_DELIVERY_UNITS: Final = 12
_ENTRY_BYTES: Final = 300


class WorkQueue(Queue):
    def set_up(self) -> None:
        self._reserved = Depth()  # For transactions that commit over several turns.
        self._returning = 0  # Channels that are still giving its messages back.
        self._on_advanced: Waiters | None = None

    # What its type decides

    @abstractmethod
    def persists(self, message: Message) -> bool: ...

    def pop(self, lane: Lane, entry: Entry) -> None:
        """Remove the front lane's first entry, for delivery."""
        lane.pop(entry)

    def header_for(self, entry: Entry) -> bytes:
        """The content header for a message that is delivered again."""
        return entry.loaded().header

    @abstractmethod
    def put_back(self, lane: Lane, entry: Entry, nacked: bool) -> None: ...

    def check_get(self, subject: str) -> None:
        """Whether `basic.get` may be used."""

    # The queue's rules

    def recover(self, recovered: Recovered, delivered_through: dict[int, int] | None) -> None:
        self.levels.recover(recovered, delivered_through)
        self.removals.recover(recovered)
        self._advance_later()

    def apply(self, arguments: Table) -> None:
        rules = self.rules_for(arguments)
        if rules.expires != self.rules.expires:
            self._used_at = self.context.clock.now
        self._trim()  # What is over the old limit goes under the old rules.
        self.rules = rules
        self.removals.set_forwarding(rules.dead_letters, rules.keeping)
        self.removals.set_deduplication(arguments)
        self.levels.set_ttl(rules.ttl)
        self._watch_idleness()
        self._advance_later()

    # Taking messages in

    def admit(self, message: Message, promised: bool) -> int:
        ids = self.removals.ids
        identity = None if ids is None else id_of(message)
        if ids is not None and identity is not None and ids.has(identity):
            if self.persists(message):
                ids.make_durable(identity, message, self.lane_of(message))
            self.losses.drop(DUPLICATE)
            return IGNORE
        if self.rules.refuses and self.refuses(message) and not promised:
            if self.dead_letters_refused():
                # The message may be a dead letter already, of which the log has no other copy.
                entry = self.lane_of(message).aside(message, self.persists(message))
                self.removals.dead_letter(entry, MAXLEN)
                self.removals.slows_publisher()
            else:
                self.losses.drop(REFUSED)
            return REFUSE
        if self.persists(message):
            return PERSIST
        # Ids are noted by position, so those messages need one. One that is likely to be evicted
        # while unacknowledged is better stored now, once for all its queues.
        held = self.unacked_size + self.unacked * _ENTRY_BYTES
        if identity is not None or held > self.context.memory.budget >> 2:
            return SPILL
        return SPILL if self.lane_of(message).is_paging(bool(self.consumers.all)) else KEEP

    def refuses(self, message: Message) -> bool:
        return self.rules.refuses and self.is_full_for(1, len(message.body))

    def is_full_for(self, count: int, size: int) -> bool:
        count += self.depth.count + self.removals.held_count() + self._reserved.count
        size += self.depth.size + self.removals.held_size() + self._reserved.size
        return self.rules.exceeded_by(count, size)

    def is_overbooked(self) -> bool:
        return self.rules.refuses and self.is_full_for(0, 0)

    def reserve(self, count: int, size: int) -> None:
        self._reserved.count += count
        self._reserved.size += size
        if count < 0 and self.depth.on_fall is not None:
            self.depth.on_fall.wake()

    def always_refuses(self, message: Message) -> bool:
        return self.rules.refuses and self.rules.exceeded_by(1, len(message.body))

    def takes_all(self, messages: list[Message]) -> bool:
        if not self.rules.refuses:
            return True
        ids, now = self.removals.ids, self.context.clock.now
        identities: set[bytes] = set()
        passing = 0 if self.depth.count else self.consumers.room()
        count = size = 0
        for message in messages:
            identity = None if ids is None else id_of(message)
            if ids is not None and identity is not None:
                if identity in identities or ids.has(identity):
                    continue
                identities.add(identity)
            if self.is_full_for(count + 1, size + len(message.body)):
                return False
            passing -= 1
            if passing < 0 and self.rules.ttl and message.deadline > now:
                count += 1
                size += len(message.body)
        return True

    def dead_letters_refused(self) -> bool:
        return self.rules.dead_letters_refused and self.rules.dead_letters is not None

    def crowding(self) -> Waiters | None:
        if (waiters := self.removals.crowding()) is not None:
            return waiters
        return self.on_advanced() if self._is_reading_for_consumer() else None

    def _is_reading_for_consumer(self) -> bool:
        return self.front().loading and self.consumers.next() is not None

    def foresee(self, message: Message) -> str:
        ids = self.removals.ids
        if ids is not None and (identity := id_of(message)) is not None and ids.has(identity):
            return DUPLICATE
        if self.refuses(message):
            return REFUSED
        rules, depth, size = self.rules, self.depth, len(message.body)
        is_over = rules.sheds(depth.count + 1, depth.size + size)
        expires = not rules.ttl or message.deadline <= message.stored_at
        if not (is_over or expires) or (not depth.count and self.consumers.room() > 0):
            return QUEUED
        if expires:
            return EXPIRED
        # The limit drops from the front, where this message would stand if it outranks all.
        if rules.exceeded_by(1, size) or self.lane_of(message).level > self.front().level:
            return OVERFLOWS
        return DISPLACES

    def put(self, message: Message, position: int) -> bool:
        context = self.context
        if not self.active:
            self.activate(context)
        self.traffic.publish += 1
        lane = self.lane_of(message)
        entry = lane.new_entry(message, position, position != 0 and self.persists(message))
        is_crowded = False
        if self.removals.ids is not None and (identity := id_of(message)) is not None:
            self.removals.ids.note(identity, position, entry.durable)
            is_crowded = context.memory.is_overpinned()
        consumer = (
            None
            if self.depth.count or self._returning or context.stopping
            else self.consumers.next()
        )
        if (
            consumer is not None
            and (entry.size <= SMALL_BYTES or context.buffers.takes(message.body))
            and not (context.turns.is_spent() and self._may_wait(lane, entry))
        ):
            context.turns.spend(0, entry.size)
            self.consumers.served(consumer)
            self.hand_out(consumer, entry, False)
            return is_crowded
        due = lane.due(entry)
        if due <= context.clock.now and not (self.levels.head_only and self.depth.count):
            self.removals.take_due(entry)
        else:
            lane.push(entry, position != 0 and lane.is_paging(bool(self.consumers.all)))
            self.levels.expect(lane, due)
            if consumer is not None:
                self._advance_later()
            if self._trim() and self._is_reading_for_consumer():
                # The publisher waits for the read. Otherwise the limit would drop the messages that
                # are being read for the consumers before they arrive.
                is_crowded = True
        return self.removals.slows_publisher() or is_crowded

    def _may_wait(self, lane: Lane, entry: Entry) -> bool:
        """Whether its delivery can be left to a later turn with no limit or TTL dropping it."""
        is_unlimited = self.rules.max_length == NEVER and self.rules.max_bytes == NEVER
        return is_unlimited and lane.due(entry) > self.context.clock.now + 60 * SECOND

    # What leaves by itself

    def _trim(self) -> bool:
        """Drop what is over the limit, unread. Returns whether there was any."""
        rules, depth, head_only = self.rules, self.depth, self.levels.head_only
        trimmed = False
        while depth.count:
            over = rules.sheds(depth.count, depth.size)
            if not over and not head_only:
                break
            trimmed = trimmed or over
            lane = self.front()
            first, now = lane.stretches[0], self.context.clock.now
            left, left_size = depth.count - first.count, depth.size - first.size
            if over and first.due > now and rules.exceeded_by(left, left_size):
                self.removals.dead_letter_stretch(lane.take_stretch(0), MAXLEN)
                continue
            if not over and (first.due > now or self.context.turns.is_spent()):
                self._wake_by(first.due)
                break
            entry = lane.peek_unread()
            if entry is None:
                break
            if not over and lane.due(entry) > now:
                self._wake_by(lane.due(entry))
                break
            lane.pop(entry)
            self.removals.dead_letter(entry, EXPIRED if lane.due(entry) <= now else MAXLEN)
        return trimmed

    # Handing messages out

    def _advance_later(self) -> None:
        if self.depth.count:
            self._job.wake()

    def _loaded(self) -> None:
        if self.depth.count and self.front().damage is not None:
            for consumer in list(self.consumers.all):
                consumer.dismiss(self._unreadable(self.front().damage))
        self._resume()

    def _resume(self) -> None:
        self._advance()
        if self._on_advanced is not None:
            self._on_advanced.wake()

    def _advance(self) -> None:
        if self.context.stopping:
            return
        if self.levels.head_only or self.rules.exceeded_by(self.depth.count, self.depth.size):
            self._trim()
        while self.depth.count and not self._returning:
            consumer = self.consumers.next()
            entry = None if consumer is None else self._take()
            if consumer is None or entry is None:
                break
            self.consumers.served(consumer)
            self.hand_out(consumer, entry, False)
        if self.levels.head_only:
            self._trim()

    def _take(self) -> Entry | None:
        """The next message to deliver. With none, the queue is empty or will resume by itself."""
        turns = self.context.turns
        while self.depth.count:
            if self._job.yields(0):
                return None
            lane = self.front()
            entry = lane.peek()
            if entry is None:
                return None
            turns.spend(_DELIVERY_UNITS, entry.size)
            if lane.due(entry) > self.context.clock.now:
                if entry.size > SMALL_BYTES and not self.context.buffers.takes(entry.loaded().body):
                    self.context.buffers.when_room(self._job.wake_soon)
                    return None
                self.pop(lane, entry)
                return entry
            lane.pop(entry)
            self.removals.take_due(entry)
        return None

    def hand_out(self, consumer: Consumer, entry: Entry, pulled: bool) -> None:
        """Deliver an entry that is no longer in its lane, such as one that `take` gave."""
        header = self.header_for(entry) if entry.redelivered else entry.loaded().header
        self._deliver(consumer, entry, header, pulled)
        if consumer.no_ack:
            self.removals.settle(entry, True)
        else:
            self._count_unacked(entry, 1)

    def _count_unacked(self, entry: Entry, change: int) -> None:
        size = entry.size if change > 0 else -entry.size
        self.unacked += change
        self.unacked_size += size
        if entry.durable:
            self.unacked_durable += change
            self.unacked_durable_size += size

    def take(self) -> Entry | None:
        """For `basic.get`. If it gives none though the queue has some, ask again `on_advanced`."""
        if not self.active:
            self.activate(self.context)
        self.touch()
        entry = self._take()
        if entry is None and self.depth.count and self.front().damage is not None:
            raise self._unreadable(self.front().damage)
        if self.levels.head_only:
            self._advance_later()
        return entry

    def count_empty_get(self) -> None:
        self.traffic.get_empty += 1
        self.totals.get_empty += 1

    def on_advanced(self) -> Waiters:
        """Waiters that are woken when it goes on after a read from the disk or a used-up turn."""
        if self._on_advanced is None:
            self._on_advanced = Waiters(self.context.turns)
        return self._on_advanced

    # What consumers answer

    def ack(self, entry: Entry) -> None:
        self._answered(entry)
        self.traffic.ack += 1
        self.totals.ack += 1
        if self.tap.on:
            self.tap.left(self, entry, ACKNOWLEDGED, "")
        self.removals.settle(entry, True)

    def reject(self, entry: Entry) -> None:
        self._answered(entry)
        if self.deleted:
            self.removals.drop(entry, DELETED)
        else:
            self.removals.dead_letter(entry, REJECTED)

    def requeue(self, entry: Entry, nacked: bool) -> None:
        self._answered(entry)
        if self.deleted:
            self.removals.drop(entry, DELETED)
            return
        lane = self.levels.lane(entry.level)
        entry.redelivered = True
        if entry.durable:
            lane.delivered_through = max(lane.delivered_through, entry.position)
        due = lane.due(entry)
        order, waiting = entry.order, self.depth.count
        self.put_back(lane, entry, nacked)
        if self.tap.on and self.depth.count > waiting:
            self.tap.requeued(self, entry, order, nacked)
        self.levels.expect(lane, due)
        self._advance_later()

    def give_back(self, entry: Entry, consumer: Consumer) -> None:
        self._answered(entry)
        if self.deleted:
            self.removals.drop(entry, DELETED)
            return
        lane = self.levels.lane(entry.level)
        lane.put_back(entry)
        if self.tap.on:
            self.tap.requeued(self, entry, entry.order, True)
        self.levels.expect(lane, lane.due(entry))
        self._advance_later()

    def hold(self, holding: bool) -> None:
        self._returning += 1 if holding else -1
        self._advance_later()

    def _answered(self, entry: Entry) -> None:
        if not self.active:
            self.activate(self.context)
        self._count_unacked(entry, -1)

    def remove(self, lane: Lane, copy: Entry) -> None:
        """Settle a waiting message, which the caller puts somewhere else in this turn."""
        if self.tap.on:
            self.tap.left(self, copy, MOVED, "")
        self.removals.settle(lane.remove(copy), False)
        self._advance_later()

    # Consumers, and the queue's own end

    def add_consumer(self, consumer: Consumer) -> None:
        if self.depth.count and self.front().damage is not None:
            raise self._unreadable(self.front().damage)
        self.consumers.add(consumer)
        self._advance_later()

    def remove_consumer(self, consumer: Consumer) -> None:
        self.consumers.remove(consumer)
        self.touch()
        self._advance_later()
        if self.auto_delete and not (self.consumers.all or self.deleted or self.context.stopping):
            self._on_unused(self)

    def wake(self, consumer: Consumer) -> None:
        if consumer.parked:
            self.consumers.wake(consumer)
            if self.depth.count:
                self._advance()

    def destroy(self) -> int:
        self._trim()  # What is over the limit is still dead-lettered.
        return super().destroy()
