"""A queue whose consumers share the work: each message goes to one, and leaves when it is answered.

Its length limit is in `limited.py`, and what its two types do differently is in `classic.py` and
`quorum.py`. Retries, groups, a rate and a pause are its `Schedule`.
"""

from abc import abstractmethod
from typing import Final

from mypy_extensions import i64

from leveret.broker.core.buffers import SMALL_BYTES
from leveret.broker.core.clock import SECOND
from leveret.broker.core.counters import (
    DELETED,
    DELIVERY_LIMIT,
    DUPLICATE,
    MAXLEN,
    REFUSED,
    REJECTED,
    Traffic,
)
from leveret.broker.core.message import Message
from leveret.broker.core.turns import Waiters
from leveret.broker.lanes.deduplication import id_of
from leveret.broker.lanes.entry import Entry
from leveret.broker.lanes.lane import Lane
from leveret.broker.lanes.numbers import PAUSE
from leveret.broker.lanes.recovered import Recovered
from leveret.broker.queues.consumers import CHANNEL_LOST, Consumer
from leveret.broker.queues.limited import LimitedQueue
from leveret.broker.queues.scheduling.rules import ScheduleRules
from leveret.broker.queues.scheduling.schedule import Schedule
from leveret.broker.routing.resources import (
    IGNORE,
    KEEP,
    PERSIST,
    REFUSE,
    SPILL,
)
from leveret.broker.routing.tap import ACKNOWLEDGED, MOVED
from leveret.protocol.tables import Table
from leveret.storage.records import NEVER

_DELIVERY_UNITS: Final = 12
_ENTRY_BYTES: Final = 300


class WorkQueue(LimitedQueue):
    def set_up(self) -> None:
        super().set_up()
        self._returning: i64 = 0  # Channels that are still giving its messages back.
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

    def count_return(self, entry: Entry) -> bool:
        """A delivery has come back. Returns whether its delivery limit allows another."""
        return True

    @abstractmethod
    def put_back(self, lane: Lane, entry: Entry, nacked: bool) -> None: ...

    def check_get(self, subject: str) -> None:
        """Whether `basic.get` may be used."""

    # The queue's rules

    def recover(self, recovered: Recovered, delivered_through: dict[int, int] | None) -> None:
        self.levels.recover(recovered, delivered_through)
        self.removals.recover(recovered)
        if self.schedule is not None or PAUSE in recovered.uses(self.owner):
            self._open_schedule().recover(recovered)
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
        if rules.schedule is not None or self.schedule is not None:
            self._open_schedule().apply(rules.schedule or ScheduleRules({}), self.unacked > 0)
            self._close_unneeded_schedule()
        self._watch_idleness()
        self._advance_later()

    def set_paused(self, paused: bool) -> None:
        self._open_schedule().set_paused(paused)
        self._close_unneeded_schedule()
        self._job.wake()

    def _open_schedule(self) -> Schedule:
        if self.schedule is None:
            self.schedule = self.removals.departures = Schedule(
                self.context, self, self.owner, self.levels, self.removals, self.tap, self._loaded
            )
        return self.schedule

    def _close_unneeded_schedule(self) -> None:
        if self.schedule is not None and (self.deleted or not self.schedule.is_needed()):
            self.schedule.end()
            self.schedule = self.removals.departures = None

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

    def crowding(self) -> Waiters | None:
        if (waiters := self.removals.crowding()) is not None:
            return waiters
        if self.schedule is not None and self.schedule.is_crowded():
            return self.context.memory.wait_for_unpinning()
        return self.on_advanced() if self._is_reading_for_consumer() else None

    def _is_reading_for_consumer(self) -> bool:
        return self.front().loading and self.consumers.next() is not None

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
        if self.schedule is None:
            is_next = not self.depth.count
        else:
            is_next = self.schedule.arrive(entry)
            is_crowded = is_crowded or self.schedule.is_crowded()
        consumer = (
            None if not is_next or self._returning or context.stopping else self.consumers.next()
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
            if self.schedule is not None:
                self.schedule.pushed(entry, message)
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

    # Handing messages out

    def _advance_later(self) -> None:
        if self.depth.count or self.schedule is not None:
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
        """The next message to deliver. With none, a queue that `has_turn` resumes by itself."""
        turns = self.context.turns
        grouping = None if self.schedule is None else self.schedule.grouping
        while self.has_turn():
            if self._job.yields(0) or (self.tap.on and self.tap.is_behind(self._job.wake_soon)):
                return None
            lane = self.front()
            entry = lane.peek() if grouping is None else grouping.peek()
            if entry is None:
                return None
            if grouping is not None:
                lane = self.levels.lane(entry.level)
            turns.spend(_DELIVERY_UNITS, entry.size)
            if lane.due(entry) > self.context.clock.now:
                if entry.size > SMALL_BYTES and not self.context.buffers.takes(entry.loaded().body):
                    self.context.buffers.when_room(self._job.wake_soon)
                    return None
                if grouping is not None:
                    return lane.remove(entry)
                self.pop(lane, entry)
                return entry
            self.removals.take_due(lane.remove(entry))
        return None

    def hand_out(self, consumer: Consumer, entry: Entry, pulled: bool) -> None:
        """Deliver an entry that is no longer in its lane, such as one that `take` gave."""
        header = self.header_for(entry) if entry.redelivered else entry.loaded().header
        if self.schedule is not None:
            header = self.schedule.serve(entry, header)
        self._deliver(consumer, entry, header, pulled)
        if consumer.no_ack:
            self.removals.settle(entry, True)
        else:
            self._count_unacked(entry, 1)

    def _count_unacked(self, entry: Entry, change: i64) -> None:
        size = entry.size if change > 0 else -entry.size
        self.unacked += change
        self.unacked_size += size
        if entry.durable:
            self.unacked_durable += change
            self.unacked_durable_size += size

    def take(self) -> Entry | None:
        """For `basic.get`. With none, though the queue `has_turn`, ask again `on_advanced`."""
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

    def ack(self, entry: Entry, totals: Traffic) -> None:
        self._answered(entry)
        self.traffic.ack += 1
        totals.ack += 1
        if self.tap.on:
            self.tap.left(self, entry, ACKNOWLEDGED, "")
        self.removals.settle(entry, True)

    def reject(self, entry: Entry) -> None:
        self._answered(entry)
        if self.deleted:
            self.removals.drop(entry, DELETED)
        else:
            self.removals.dead_letter(entry, REJECTED)

    def requeue(self, entry: Entry, how: int) -> None:
        self._answered(entry)
        if self.deleted:
            self.removals.drop(entry, DELETED)
            return
        lane = self.levels.lane(entry.level)
        entry.redelivered = True
        if entry.durable:
            lane.delivered_through = max(lane.delivered_through, entry.position)
        schedule = self.schedule
        if not self.count_return(entry):
            self.removals.dead_letter(entry, DELIVERY_LIMIT)
        elif schedule is None or schedule.requeue(entry, how):
            keeps_place = schedule is not None and schedule.keeps_places()
            self._wait_again(entry, how != CHANNEL_LOST, keeps_place)
        self._advance_later()

    def give_back(self, entry: Entry, consumer: Consumer) -> None:
        self._answered(entry)
        if self.deleted:
            self.removals.drop(entry, DELETED)
            return
        self._wait_again(entry, True, True)
        self._advance_later()

    def _wait_again(self, entry: Entry, nacked: bool, keeps_place: bool) -> None:
        lane, order = self.levels.lane(entry.level), entry.order
        if keeps_place:
            lane.put_back(entry)
            if self.schedule is not None:
                self.schedule.take_back(entry)
        else:
            self.put_back(lane, entry, nacked)
        if self.tap.on:
            self.tap.requeued(self, entry, order, nacked)
        self.levels.expect(lane, lane.due(entry))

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

    def purge_one(self, lane: Lane, copy: Entry) -> None:
        self.removals.purge_one(lane.remove(copy))

    def release_retry(self, lane: Lane, copy: Entry) -> None:
        assert self.schedule is not None and self.schedule.retries is not None
        self.schedule.retries.release(lane, copy)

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
        count = super().destroy()
        self._close_unneeded_schedule()
        return count
