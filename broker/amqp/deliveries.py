"""One channel's consumers, its prefetch limits, and the deliveries that await an answer."""

from collections.abc import Callable
from typing import Final, final

from leveret.broker.amqp.output import Output
from leveret.broker.amqp.unacked import Unacked
from leveret.broker.core.commons import Commons
from leveret.broker.core.message import Message
from leveret.broker.core.traffic import Traffic
from leveret.broker.lanes.entry import Consumer, Entry
from leveret.broker.queues.queue import Queue
from leveret.protocol.errors import AmqpError, precondition_failed
from leveret.protocol.strings import short_string
from leveret.protocol.tables import Table, as_int
from leveret.storage.records import NEVER

ACK: Final = 0
REJECT: Final = 1
REQUEUE: Final = 2

# While memory is short, a consumer that set no limit is held to the largest that it could have set.
_LARGEST_PREFETCH: Final = 65535


@final
class Subscription(Consumer):
    """A consumer or, with no tag, the receiver of one `basic.get`."""

    def __init__(
        self,
        deliveries: "Deliveries",
        queue: Queue,
        tag: str,
        no_ack: bool,
        exclusive: bool,
        arguments: Table,
    ) -> None:
        super().__init__(as_int(arguments.get("x-priority")) or 0, exclusive, no_ack)
        self.queue = queue
        self.tag = tag
        self.wire_tag = short_string(tag)
        self.pulled = not tag
        self.arguments = arguments
        self.prefetch = deliveries.prefetch
        self.unacked = 0
        self.deliveries = deliveries

    def has_room(self) -> bool:
        deliveries = self.deliveries
        if deliveries.output.congested:
            return False
        if self.no_ack:
            return True
        if 0 < self.prefetch <= self.unacked:
            return False
        if self.unacked >= _LARGEST_PREFETCH and deliveries.commons.memory_short:
            return False
        return not 0 < deliveries.shared_prefetch <= deliveries.pushed

    def deliver(self, entry: Entry, header: bytes) -> None:
        self.deliveries.send(self, entry, header)

    def dismiss(self, error: AmqpError | None) -> None:
        self.deliveries.on_dismissed(self, error)


def subscription_of(entry: Entry) -> Subscription:
    consumer = entry.consumer
    assert isinstance(consumer, Subscription)
    return consumer


@final
class Deliveries:
    def __init__(
        self,
        channel: int,
        commons: Commons,
        output: Output,
        traffic: Traffic,
        totals: Traffic,
        on_dismissed: Callable[[Subscription, AmqpError | None], None],
    ) -> None:
        self.output = output
        self.on_dismissed = on_dismissed
        self.subscriptions: dict[str, Subscription] = {}
        self.unacked = Unacked()
        self.prefetch = 0  # For each consumer that starts from now on.
        self.shared_prefetch = 0
        self.pushed = 0  # Unacknowledged deliveries that did not come from `basic.get`.
        self._channel = channel
        self.commons = commons
        self._traffic = traffic
        self._totals = totals
        self._last_tag = 0
        self._next_timeout = NEVER

    def send(self, subscription: Subscription, entry: Entry, header: bytes) -> None:
        if subscription.queue.moved_in > self.commons.store.durable:
            # A crash could undo the move, which would then deliver it again, as if it were new.
            self.output.hold_for(subscription.queue.moved_in)
        self._last_tag += 1
        tag = self._last_tag
        message = entry.loaded()
        writer = self.output.writer
        again = entry.redelivered
        if subscription.pulled:
            left = min(subscription.queue.ready(), 0xFFFFFFFF)
            writer.get_ok(self._channel, tag, again, message.address, left)
        else:
            writer.deliver(self._channel, subscription.wire_tag, tag, again, message.address)
        writer.content(self._channel, header, message.body)
        self._traffic.count_delivery(subscription.pulled, subscription.no_ack, again)
        self._totals.count_delivery(subscription.pulled, subscription.no_ack, again)
        if not subscription.no_ack:
            self._await_answer(tag, subscription, entry)
        self.output.wrote()

    def send_reply(self, wire_tag: bytes, message: Message) -> None:
        """A direct reply, which comes from no queue."""
        self._last_tag += 1
        self.output.writer.deliver(self._channel, wire_tag, self._last_tag, False, message.address)
        self.output.writer.content(self._channel, message.header, message.body)
        self._traffic.count_delivery(False, True, False)
        self._totals.count_delivery(False, True, False)
        self.output.wrote()

    def _await_answer(self, tag: int, subscription: Subscription, entry: Entry) -> None:
        commons = self.commons
        entry.tag = tag
        self.unacked.add(entry)
        entry.consumer = subscription
        subscription.unacked += 1
        if not subscription.pulled:
            self.pushed += 1
        timeout = subscription.queue.rules.consumer_timeout
        entry.ack_by = (
            NEVER if timeout >= NEVER - commons.clock.steady else commons.clock.steady + timeout
        )
        if entry.ack_by < self._next_timeout:
            self._next_timeout = entry.ack_by
        # Unlimited prefetch must not pull a deep queue back into memory.
        if entry.position and commons.unacked_bytes > commons.memory_budget >> 1:
            entry.let_go()
        commons.unacked_bytes += entry.cost

    def answer(self, tag: int, multiple: bool, verdict: int) -> int:
        if multiple or verdict != ACK:
            claimed = self.claim(tag, multiple)
            self.resolve(claimed, verdict)
            return len(claimed)
        self._wake(self._resolve(self._take(tag), ACK))
        return 1

    def _take(self, tag: int) -> Entry:
        entry = self.unacked.take(tag)
        if entry is None:
            raise precondition_failed(f"unknown delivery tag {tag}")
        return entry

    def claim(self, tag: int, multiple: bool) -> list[Entry]:
        """Take the deliveries that an answer names off the list, to be resolved or restored."""
        if multiple and tag == 0:
            return self.unacked.take_before(NEVER)
        last = self._take(tag)
        claimed = self.unacked.take_before(tag) if multiple else []
        claimed.append(last)
        return claimed

    def restore(self, claimed: list[Entry]) -> None:
        self.unacked.restore(claimed)
        self._next_timeout = 0

    def resolve(self, entries: list[Entry], verdict: int) -> None:
        """Nothing is delivered again until all are back, so that their order holds."""
        subscriptions = {self._resolve(entry, verdict): None for entry in entries}
        for subscription in subscriptions:
            self._wake(subscription)
            if verdict == REQUEUE:
                subscription.queue.advance()

    def give_back(self, queues: dict[Queue, None]) -> None:
        """Requeue everything as the channel ends. The caller must advance `queues`."""
        for entry in self.claim(0, True):
            queues[self._resolve(entry, REQUEUE).queue] = None

    def _resolve(self, entry: Entry, verdict: int) -> Subscription:
        subscription = subscription_of(entry)
        entry.consumer = None
        subscription.unacked -= 1
        if not subscription.pulled:
            self.pushed -= 1
        self.commons.unacked_bytes -= entry.cost
        if verdict == ACK:
            self._traffic.ack += 1
            self._totals.ack += 1
            subscription.queue.ack(entry)
        elif verdict == REJECT:
            subscription.queue.reject(entry)
        else:
            subscription.queue.requeue(entry)
        return subscription

    def _wake(self, subscription: Subscription) -> None:
        if self.shared_prefetch:
            self.wake_all()
        elif subscription.parked:
            subscription.queue.wake(subscription)

    def wake_all(self) -> None:
        for subscription in list(self.subscriptions.values()):
            last_tag = self._last_tag
            subscription.queue.wake(subscription)
            # Whoever got the room goes last next time, so that one deep queue starves no other.
            if self._last_tag != last_tag and subscription.tag in self.subscriptions:
                self.subscriptions[subscription.tag] = self.subscriptions.pop(subscription.tag)

    def overdue(self) -> Subscription | None:
        """Whose delivery has gone unanswered for too long, if anyone's."""
        now = self.commons.clock.steady
        if self._next_timeout > now:
            return None
        self._next_timeout = NEVER
        for entry in self.unacked.entries():
            if entry.ack_by <= now:
                return subscription_of(entry)
            self._next_timeout = min(self._next_timeout, entry.ack_by)
        return None
