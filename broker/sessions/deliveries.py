"""One channel's consumers, its prefetch limits, and the deliveries that await an answer."""

from collections.abc import Callable
from typing import Final, final

from mypy_extensions import i64

from leveret.broker.core.buffers import LARGE_BYTES
from leveret.broker.core.clock import SECOND
from leveret.broker.core.context import Context
from leveret.broker.core.counters import Tally, Traffic
from leveret.broker.core.message import Message
from leveret.broker.core.party import NOBODY
from leveret.broker.core.turns import Waiters
from leveret.broker.lanes.entry import Entry
from leveret.broker.queues.consumers import CHANNEL_LOST, NACKED, Consumer
from leveret.broker.queues.queue import Queue
from leveret.broker.sessions.encoder import Encoder
from leveret.broker.sessions.output import Output
from leveret.broker.sessions.statistics import ConsumerStatistics
from leveret.broker.sessions.unacked import Unacked
from leveret.protocol.errors import AmqpError, precondition_failed
from leveret.protocol.strings import short_string
from leveret.protocol.tables import Table
from leveret.storage.records import NEVER

ACK: Final = 0
REJECT: Final = 1
REQUEUE: Final = NACKED  # The other ways to come back are higher.

# A tag, whether all before it are meant too, and the verdict.
Answer = tuple[int, bool, int]

# While memory is short, a consumer that set no limit is held to the largest that it could have set.
_LARGEST_PREFETCH: Final = 65535
# While all unacknowledged deliveries together take too much memory, no prefetch counts for more.
_ASSURED_PREFETCH: Final = 1000
_REQUEUE_UNITS: Final = 8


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
        super().__init__(arguments, exclusive, no_ack, deliveries.prefetch)
        self.queue = queue
        self.queue_owner = queue.owner
        self.party = deliveries.party
        self.totals = deliveries.tally.from_queues(queue.kind)
        self.tag = tag
        self.wire_tag = short_string(tag)
        self.pulled = not tag
        self.deliveries = deliveries

    def room(self) -> int:
        deliveries = self.deliveries
        shared: i64 = (
            deliveries.shared_prefetch - deliveries.pushed if deliveries.shared_prefetch else NEVER
        )
        if deliveries.output.congested or shared <= 0:
            return 0
        if self.no_ack:
            return NEVER
        if deliveries.is_window_full:
            return 0
        if self.prefetch:
            if self.unacked >= _ASSURED_PREFETCH and deliveries.context.memory.has_many_packed:
                deliveries.context.memory.on_fewer_packed.add(deliveries.output.on_room)
                return 0
            return max(min(self.prefetch - self.unacked, shared), 0)
        return (
            0 if self.unacked >= _LARGEST_PREFETCH and deliveries.context.memory.short else shared
        )

    def listed_tag(self) -> str | None:
        return self.tag

    def held_back_by(self) -> str | None:
        """Why it would get no message now, if so."""
        deliveries = self.deliveries
        if self.room() > 0:
            return None
        if deliveries.output.congested:
            return "socket"
        if 0 < self.prefetch <= self.unacked or deliveries.is_window_full:
            return "prefetch"
        shared = deliveries.shared_prefetch
        return "global_prefetch" if 0 < shared <= deliveries.pushed else "memory"

    def statistics(self) -> ConsumerStatistics:
        queue, status = self.queue, "up"
        if queue.consumers.single_active:
            status = "single_active" if queue.consumers.active is self else "waiting"
        offset, offsets = queue.offset_of(self), queue.offset_range()
        timeout = queue.rules.consumer_timeout
        return ConsumerStatistics(
            status=status,
            held_back_by=self.held_back_by(),
            unacked=self.unacked,
            shared_prefetch=self.deliveries.shared_prefetch,
            timeout=None if timeout == NEVER else timeout,
            offset=offset,
            offset_lag=0 if offset is None or offsets is None else max(offsets[1] - offset, 0),
        )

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
        encoder: Encoder,
        context: Context,
        output: Output,
        traffic: Traffic,
        tally: Tally,
        on_dismissed: Callable[[Subscription, AmqpError | None], None],
    ) -> None:
        self.output = output
        self.on_dismissed = on_dismissed
        self.party = NOBODY
        self.subscriptions: dict[str, Subscription] = {}
        self.unacked = Unacked(context)
        # For each consumer that starts from now on.
        self.prefetch: int = context.settings.default_consumer_prefetch
        self.shared_prefetch: i64 = (
            self.prefetch if context.settings.default_prefetch_is_global else 0
        )
        self.pushed: i64 = 0  # Unacknowledged deliveries that did not come from `basic.get`.
        self.stored_answers: i64 = (
            0  # How many answers have been for messages that outlive a restart.
        )
        self.encoder = encoder
        self.context = context
        self._traffic = traffic
        self.tally = tally
        self.last_tag = 0
        self.last_position = 0  # Where the log has the message that is being delivered.
        # A protocol with a limit of its own on what awaits an answer sets this, and wakes them.
        self.is_window_full = False
        self._next_timeout = NEVER
        self._answers: list[Answer] = []  # Those left for later turns, in reverse order.
        self._held: dict[Queue, None] = {}  # Queues that deliver nothing until `_answers` is empty.
        self._on_answered: Waiters | None = None
        # A consumer with room, whose waking waits for the acks that are still coming.
        self._unwoken: Subscription | None = None

    def send(self, subscription: Subscription, entry: Entry, header: bytes) -> None:
        if subscription.queue.moved_in > self.context.store.durable:
            # A crash could undo the move, which would then deliver it again, as if it were new.
            self.output.hold_for(subscription.queue.moved_in)
        self.last_tag += 1
        tag: i64 = self.last_tag
        self.last_position = entry.position
        message = entry.loaded()
        self.output.delivers = True
        again = entry.redelivered
        if subscription.pulled:
            self.encoder.write_fetched(tag, again, message, header, subscription.queue.depth.count)
        else:
            self.encoder.write_delivery(subscription.wire_tag, tag, again, message, header)
        if entry.size >= LARGE_BYTES:
            self.output.count_body(message.body)
        self._traffic.count_delivery(subscription.pulled, subscription.no_ack, again)
        if not subscription.no_ack:
            self._await_answer(tag, subscription, entry)
        self.output.wrote()

    def send_reply(self, wire_tag: bytes, message: Message) -> None:
        """A direct reply, which comes from no queue."""
        self.last_tag += 1
        self.encoder.write_delivery(wire_tag, self.last_tag, False, message, message.header)
        self._traffic.count_delivery(False, True, False)
        self.tally.traffic.count_delivery(False, True, False)
        self.output.wrote()

    def _await_answer(self, tag: i64, subscription: Subscription, entry: Entry) -> None:
        context = self.context
        entry.tag = tag
        entry.consumer = subscription
        subscription.unacked += 1
        if not subscription.pulled:
            self.pushed += 1
        timeout = subscription.queue.rules.consumer_timeout
        entry.ack_by = (
            NEVER if timeout >= NEVER - context.clock.steady else context.clock.steady + timeout
        )
        if entry.ack_by < self._next_timeout:
            self._next_timeout = entry.ack_by
        # Unlimited prefetch must not pull a deep queue back into memory.
        if entry.position and context.memory.used >= context.memory.budget:
            entry.evict(context.store)
        self.unacked.add(entry)

    def last_named(self, tag: int, multiple: bool) -> int:
        """The highest tag that an answer names. Raises AmqpError if it is not awaited."""
        if multiple and tag == 0:
            return self.last_tag
        if self.unacked.get(tag) is None:
            raise unknown_tag(tag)
        return tag

    def answer(self, tag: int, multiple: bool, verdict: int) -> Waiters | None:
        """If it names too many for one turn, the channel must wait for what this returns."""
        if multiple:
            return self.answer_all([(self.last_named(tag, True), True, verdict)], False)
        self._wake(self._resolve(self._take(tag), verdict))
        return None

    def _take(self, tag: int) -> Entry:
        entry = self.unacked.take(tag)
        if entry is None:
            raise unknown_tag(tag)
        return entry

    def ack(self, tag: int, more_follow: bool) -> None:
        """Acknowledge one delivery.

        While more acks follow, its consumer is not woken: filling the room at once is cheaper.
        """
        earlier, subscription = self._unwoken, self._resolve(self._take(tag), ACK)
        if earlier is not None and earlier is not subscription:
            self._wake(earlier)
        self._unwoken = subscription if more_follow else None
        if not more_follow:
            self._wake(subscription)

    def give_back(self) -> None:
        """Requeue everything as the channel ends, with its consumers cancelled."""
        if self.unacked.count:
            self.answer_all([(self.last_tag, True, CHANNEL_LOST)], False)

    def answer_all(self, answers: list[Answer], at_once: bool) -> Waiters | None:
        behind = bool(self._answers)
        self._answers[:0] = answers[::-1]
        if not behind:
            self._take_answers(at_once)
        if not self._answers:
            return None
        self._on_answered = self._on_answered or Waiters(self.context.turns)
        return self._on_answered

    def _take_answers(self, at_once: bool = False) -> None:
        answers, turns = self._answers, self.context.turns
        served: dict[Subscription, int] = {}
        while answers and (at_once or not served or not turns.is_spent()):
            tag, multiple, verdict = answers[-1]
            single = None if multiple else self.unacked.take(tag)
            entries = (
                self.unacked.take_through(tag) if multiple else [] if single is None else [single]
            )
            if not multiple or not entries or entries[-1].tag == tag:
                answers.pop()
            turns.spent += len(entries) * (1 if verdict == ACK else _REQUEUE_UNITS)
            for entry in entries:
                served[self._resolve(entry, verdict)] = verdict
        for subscription, verdict in served.items():
            if answers and verdict >= REQUEUE and subscription.queue not in self._held:
                self._held[subscription.queue] = None
                subscription.queue.hold(True)
        if answers:
            turns.soon(self._take_answers)
        else:
            held, self._held = self._held, {}
            for queue in held:
                queue.hold(False)
            if self._on_answered is not None:
                self._on_answered.wake()
        for subscription in served:
            self._wake(subscription)

    def _resolve(self, entry: Entry, verdict: int) -> Subscription:
        subscription = subscription_of(entry)
        entry.consumer = None
        subscription.unacked -= 1
        if not subscription.pulled:
            self.pushed -= 1
        if entry.durable:
            self.stored_answers += 1
        if verdict == ACK:
            self._traffic.ack += 1
        resolve(subscription.queue, entry, verdict, subscription.totals)
        return subscription

    def _wake(self, subscription: Subscription) -> None:
        if self.shared_prefetch:
            self.wake_all()
        elif subscription.parked:
            subscription.queue.wake(subscription)

    def wake_all(self) -> None:
        for subscription in list(self.subscriptions.values()):
            last_tag = self.last_tag
            subscription.queue.wake(subscription)
            # Whoever got the room goes last next time, so that one deep queue starves no other.
            if self.last_tag != last_tag and subscription.tag in self.subscriptions:
                self.subscriptions[subscription.tag] = self.subscriptions.pop(subscription.tag)

    def overdue(self, answered_through: int, answered: set[int]) -> Subscription | None:
        """Whose delivery has gone unanswered for too long, if anyone's.

        The arguments are the tags that an open transaction has answered.
        """
        now = self.context.clock.steady
        if self._next_timeout > now:
            return None
        due, following = self.unacked.due_by(now, answered_through)
        self._next_timeout = now + SECOND if answered_through or answered else following
        late = [
            entry for entry in due if entry.tag > answered_through and entry.tag not in answered
        ]
        return subscription_of(late[0]) if late else None


def resolve(queue: Queue, entry: Entry, verdict: int, totals: Traffic | None = None) -> None:
    if verdict == ACK:
        queue.ack(entry, queue.totals if totals is None else totals)
    elif verdict == REJECT:
        queue.reject(entry)
    else:
        queue.requeue(entry, verdict)


def unknown_tag(tag: int) -> AmqpError:
    return precondition_failed(f"unknown delivery tag {tag}")
