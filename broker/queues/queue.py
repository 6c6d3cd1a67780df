"""A queue: takes messages, hands them to consumers in turn, and applies its limits."""

from collections.abc import Callable
from typing import Final, final

from leveret.broker.core.clock import Timer
from leveret.broker.core.commons import Commons, Recovered
from leveret.broker.core.message import Message
from leveret.broker.core.traffic import Traffic
from leveret.broker.lanes.deadlines import Deadlines
from leveret.broker.lanes.deduplication import WaitingIds
from leveret.broker.lanes.entry import Consumer, Entry
from leveret.broker.lanes.lane import Lane
from leveret.broker.lanes.levels import Levels
from leveret.broker.queues.dead_letters import DeadLetters
from leveret.broker.queues.deaths import EXPIRED, MAXLEN, REJECTED
from leveret.broker.queues.exits import Exits
from leveret.broker.queues.rota import Rota
from leveret.broker.queues.rules import Rules
from leveret.broker.routing.destinations import DUPLICATE, KEEP, PERSIST, REFUSE, SPILL, Sink
from leveret.protocol.errors import AmqpError, Code
from leveret.protocol.properties import get_headers, with_headers
from leveret.protocol.tables import Table, as_bool, as_int, long_field
from leveret.storage.records import NEVER

# As many deliveries, and as many deaths, as one turn of the loop takes on.
_STEP_COUNT: Final = 1024


@final
class Queue(Sink):
    """`on_unused` is asked to delete a queue that `auto_delete` or `x-expires` has ended."""

    def __init__(
        self,
        commons: Commons,
        dead_letters: DeadLetters,
        on_unused: Callable[["Queue"], object],
        name: str,
        owner: int,
        quorum: bool,
        durable: bool,
        auto_delete: bool,
        exclusive_to: object,
        arguments: Table,
    ) -> None:
        super().__init__(name, durable and exclusive_to is None)
        self.declared_durable = durable
        self.owner = owner  # Of its lanes in the log.
        self.quorum = quorum
        self.auto_delete = auto_delete
        self.exclusive_to = exclusive_to
        self.arguments = arguments
        self.rota = Rota(as_bool(arguments.get("x-single-active-consumer")) is True)
        max_priority = as_int(arguments.get("x-max-priority")) or 0
        self.levels = Levels(commons, owner, max_priority, quorum, self._resume)
        self.depth = self.levels.depth
        self.unacked = 0
        self.unacked_size = 0
        self.traffic = Traffic()
        self._commons = commons
        self._dead_letters = dead_letters
        self._on_unused = on_unused
        self._head_only: bool = commons.settings.expire_at_head_only
        self._deadlines: dict[int, Deadlines] = {}
        self._timer: Timer | None = None
        self._used_at = commons.clock.now
        self._resuming = False
        self._steps = 0
        self._waiters: list[Callable[[], None]] = []
        self._ids: WaitingIds | None = None
        if as_bool(arguments.get("x-message-deduplication")):
            self._ids = WaitingIds(commons, owner, self.durable, arguments)
        self.exits = Exits(commons, dead_letters, name, owner, quorum, self._ids)
        self.rules = self.exits.rules

    def recover(self, recovered: Recovered, delivered_through: dict[int, int] | None) -> None:
        for lane in self.levels.recover(recovered, delivered_through):
            self._expect(lane, min([stretch.earliest for stretch in lane.stretches()]))
        self.exits.recover(recovered)
        if self.depth.count:
            self._resume_soon()

    def apply(self, rules: Rules) -> None:
        had_exchange = self.rules.dead_letter_exchange is not None
        if had_exchange and self._must_drop() and not rules.buries_as(self.rules):
            self.exits.owe(self.depth.count, self.depth.size)
        if rules.expires != self.rules.expires:
            self._used_at = self._commons.clock.now
        self.rules = self.exits.rules = rules
        self._watch_idleness()
        if self.depth.count:
            self._resume_soon()

    # Taking messages in

    def admit(self, message: Message) -> int:
        if self._ids is not None and self._ids.has(message):
            return DUPLICATE
        if self.refuses(message):
            if self.rules.buries_refused:
                self.exits.bury(Entry(message, 0, 0, 0), MAXLEN)
            return REFUSE
        if self._persists(message):
            return PERSIST
        # Ids are noted by position, so those messages need one.
        if self._ids is not None:
            return SPILL
        # Only a message that is in the log can be let go while it is unacknowledged.
        if self.unacked and self._hoards():
            return SPILL
        if self._pages(self.levels.lane_of(message), message):
            return SPILL
        return KEEP

    def _pages(self, lane: Lane, message: Message) -> bool:
        """One that must leave at once stays in memory, or its successor would wait behind it."""
        if not lane.is_paging(bool(self.rota.all)):
            return False
        rules = self.rules
        fits = rules.max_length > 0 and len(message.body) <= rules.max_bytes
        return fits and rules.ttl > 0 and message.deadline > message.stored_at

    def _hoards(self) -> bool:
        """One queue's unacknowledged messages should not send every other's through the disk."""
        budget = self._commons.memory_budget
        unacked_bytes = self._commons.unacked_bytes
        if unacked_bytes <= budget >> 1:
            return False
        return unacked_bytes > 2 * budget or self.unacked_size > budget >> 6

    def refuses(self, message: Message) -> bool:
        return self.rules.refuses and self.is_full_for(message)

    def is_full_for(self, message: Message) -> bool:
        return self._exceeds(1, len(message.body))

    def _persists(self, message: Message) -> bool:
        return self.durable and (message.persistent or self.quorum)

    def _exceeds(self, count: int, size: int) -> bool:
        return self.rules.exceeded_by(self.depth.count + count, self.depth.size + size)

    def lane_for(self, message: Message) -> int:
        return self.levels.lane_of(message).number

    def put(self, message: Message, position: int) -> None:
        if not self.stirred:
            self.stir(self._commons)
        self.traffic.publish += 1
        if self._ids is not None:
            self._ids.note(message, position, self._persists(message))
        lane = self.levels.lane_of(message)
        consumer = None if self.depth.count or self._commons.stopping else self.rota.next()
        if consumer is not None:
            self._hand_to(
                consumer, Entry(message, position, self._commons.take_orders(1), lane.level)
            )
            return
        lane.push(message, position, position != 0 and self._pages(lane, message))
        self._expect(lane, message.deadline)
        if self._watches_head():
            self.advance()

    def _expect(self, lane: Lane, deadline: int) -> None:
        if deadline != NEVER and not self._head_only:
            if lane.level not in self._deadlines:
                self._deadlines[lane.level] = Deadlines(self._commons, lane, self._expire)
            self._deadlines[lane.level].expect(deadline)

    # Handing them out

    def _watches_head(self) -> bool:
        """Whether the first message matters even when nobody wants it."""
        return self.rules.ttl != NEVER or self._head_only or self._must_drop()

    def _must_drop(self) -> bool:
        return not self.rules.refuses and self._exceeds(0, 0)

    def advance(self) -> None:
        """Drop, expire and deliver whatever can be now."""
        if self._commons.stopping:
            return
        self._steps = _STEP_COUNT
        while self.depth.count:
            consumer = self.rota.next()
            entry = self._head() if consumer is not None or self._watches_head() else None
            if entry is None or consumer is None:
                break
            if not self._take_step():
                break
            self.levels.pop(entry)
            self._hand_to(consumer, entry)
        if self.rules.ttl != NEVER and not self._head_only and len(self.levels.lanes) > 1:
            for lane in self.levels.lanes:
                while lane.count and self._expires_first(lane, lane.peek()):
                    pass

    def _head(self) -> Entry | None:
        """The next message to deliver. With none, the queue is empty or will resume by itself."""
        while self.depth.count:
            lane = self.levels.front()
            entry = lane.peek()
            if entry is None:
                return None
            if self._expires_first(lane, entry):
                continue
            if self._steps <= 0:
                self._resume_soon()
                return None
            if not self._must_drop():
                return entry
            self._steps -= 1
            lane.pop()
            self.exits.drop(entry)
        return None

    def _expires_first(self, lane: Lane, entry: Entry | None) -> bool:
        """Expire a lane's first entry if its time has come, or else come back when it has."""
        if entry is None:
            return False
        deadline = entry.deadline
        if self.rules.ttl != NEVER:
            deadline = min(deadline, entry.loaded().stored_at + self.rules.ttl)
        if deadline > self._commons.clock.now:
            if deadline != NEVER and self._watches_head():
                self._wake_by(deadline)
            return False
        if self._commons.store.is_backlogged() and self.rules.dead_letter_exchange is not None:
            self._steps = 0
        if not self._take_step():
            return False
        lane.pop()
        self.exits.bury(entry, EXPIRED)
        return True

    def _take_step(self) -> bool:
        if self._steps <= 0:
            self._resume_soon()
            return False
        self._steps -= 1
        return True

    def _resume_soon(self) -> None:
        if self._resuming:
            return
        self._resuming = True
        commons = self._commons
        if commons.store.is_backlogged() and self.exits.buries_dropped():
            commons.when_room(self._resume)
        else:
            commons.clock.soon(self._resume)

    def _resume(self) -> None:
        self._resuming = False
        waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            self._commons.clock.soon(waiter)
        if self.depth.count and self.levels.front().damage is not None:
            for consumer in list(self.rota.all):
                consumer.dismiss(self._unreadable())
        self.advance()
        if not self._is_dropping():
            self.exits.forgive()
        self._dead_letters.flush()

    def _unreadable(self) -> AmqpError:
        return AmqpError(Code.INTERNAL_ERROR, f"{self.levels.front().damage} (queue '{self.name}')")

    def _hand_to(self, consumer: Consumer, entry: Entry) -> None:
        self.rota.served(consumer)
        self.hand_out(consumer, entry, False)

    def hand_out(self, consumer: Consumer, entry: Entry, pulled: bool) -> None:
        header = entry.loaded().header
        if entry.redelivered and (count := self.exits.delivery_count(entry)):
            header = with_headers(
                header, get_headers(header) | {"x-delivery-count": long_field(count)}
            )
        if not self.stirred:
            self.stir(self._commons)
        self.traffic.count_delivery(pulled, consumer.no_ack, entry.redelivered)
        consumer.deliver(entry, header)
        if consumer.no_ack:
            self.exits.settle(entry, True)
        else:
            self.unacked += 1
            self.unacked_size += entry.size

    def take(self) -> Entry | None:
        """For `basic.get`. If it gives none though the queue has some, `wait` and ask again."""
        if not self.stirred:
            self.stir(self._commons)
        self.touch()
        self._steps = _STEP_COUNT
        entry = self._head()
        if entry is not None:
            self.levels.pop(entry)
            if self._watches_head():
                self._resume_soon()
        elif self.depth.count and self.levels.front().damage is not None:
            raise self._unreadable()
        return entry

    def owes_dead_letters(self) -> bool:
        """Whether messages over its limit are still being read. If so, `wait` before a purge."""
        return self._is_dropping() and self.exits.buries_dropped()

    def _is_dropping(self) -> bool:
        return self._must_drop() and self.levels.front().damage is None

    def wait(self, callback: Callable[[], None]) -> None:
        self._waiters.append(callback)

    def ready(self) -> int:
        """The count to report, which leaves out what is about to be dropped."""
        count = self.depth.count
        return count if self.rules.refuses else min(count, self.rules.max_length)

    # What consumers answer. After a requeue, the caller must `advance`.

    def ack(self, entry: Entry) -> None:
        self._answered(entry)
        self.traffic.ack += 1
        self.exits.settle(entry, True)

    def reject(self, entry: Entry) -> None:
        self._answered(entry)
        if self.deleted:
            self.exits.settle(entry, False)
        else:
            self.exits.bury(entry, REJECTED)

    def requeue(self, entry: Entry) -> None:
        self._answered(entry)
        if self.deleted:
            self.exits.settle(entry, False)
            return
        if not self.exits.survives_requeue(entry):
            return
        entry.redelivered = True
        lane = self.levels.lane(entry.level)
        lane.delivered_through = max(lane.delivered_through, entry.position)
        if self.quorum and self.rules.delivery_limit == NEVER:
            lane.push_entry(entry)  # With no limit, a poison message must not block the rest.
        else:
            lane.put_back(entry, not self.quorum)
        self._expect(lane, entry.deadline)

    def _answered(self, entry: Entry) -> None:
        if not self.stirred:
            self.stir(self._commons)
        self.unacked -= 1
        self.unacked_size -= entry.size

    def _expire(self, entries: list[Entry]) -> None:
        for entry in entries:
            self.exits.bury(entry, EXPIRED)
        self._dead_letters.flush()
        self._resume()

    def purge(self) -> int:
        count = self.ready()
        for lane in self.levels.lanes:
            lane.purge()
        self.exits.purged()
        return count

    # Consumers, and the queue's own end

    def add_consumer(self, consumer: Consumer) -> None:
        """The caller must `advance` once it has told the client."""
        if self.depth.count and self.levels.front().damage is not None:
            raise self._unreadable()
        self.rota.add(consumer)

    def remove_consumer(self, consumer: Consumer) -> None:
        """The caller must `advance`, after any requeues, in case a standby took over."""
        self.rota.remove(consumer)
        self.touch()
        if self.auto_delete and not self.rota.all and not (self.deleted or self._commons.stopping):
            self._on_unused(self)

    def wake(self, consumer: Consumer) -> None:
        """A consumer may have room again."""
        if consumer.parked:
            self.rota.wake(consumer)
            if self.depth.count:
                self.advance()

    def touch(self) -> None:
        self._used_at = self._commons.clock.now
        self._watch_idleness()

    def _watch_idleness(self) -> None:
        if self.rules.expires != NEVER and not self.rota.all:
            self._wake_by(self._used_at + self.rules.expires)

    def _wake_by(self, due: int) -> None:
        if self._timer is None:
            self._timer = Timer(self._commons.clock, self._on_timer)
        self._timer.fire_by(due)

    def _on_timer(self) -> None:
        if self.deleted or self._commons.stopping:
            return
        if not self.rota.all and self._commons.clock.now - self._used_at >= self.rules.expires:
            self._on_unused(self)
        else:
            self._watch_idleness()
            self._resume()

    def destroy(self) -> int:
        """Returns how many messages were waiting. Unacknowledged ones go when they are answered."""
        self.deleted = True
        for consumer in list(self.rota.all):
            consumer.dismiss(None)
        count = self.ready()
        self._dismantle()
        return count

    def _dismantle(self) -> None:
        if self.owes_dead_letters():
            self._commons.owing.add(self)
            self.wait(self._dismantle)
            return
        self._commons.owing.discard(self)
        self.purge()
        self.exits.destroy()
        if self._timer is not None:
            self._timer.cancel()
        for deadlines in self._deadlines.values():
            deadlines.cancel()
