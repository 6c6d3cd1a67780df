"""What every type of queue has: its lanes, consumers, rules and counts, and its own end.

`work_queue.py` hands each message to one consumer, and `stream.py` to all of them.
"""

from abc import abstractmethod
from collections.abc import Callable

from mypy_extensions import i64

from leveret.broker.core.context import Context
from leveret.broker.core.counters import AMQP, DELETED, PURGED, Traffic
from leveret.broker.core.jobs import Job
from leveret.broker.core.message import Message
from leveret.broker.core.timers import Timer
from leveret.broker.core.turns import Waiters
from leveret.broker.lanes.entry import Entry, place
from leveret.broker.lanes.gathering import Gathering
from leveret.broker.lanes.lane import FIRST_ORDER, Lane
from leveret.broker.lanes.levels import Levels
from leveret.broker.lanes.recovered import Recovered
from leveret.broker.lanes.stretch import Stretch
from leveret.broker.queues.consumers import Consumer, Consumers
from leveret.broker.queues.removals import Removals
from leveret.broker.queues.rules import Rules
from leveret.broker.queues.scheduling.schedule import Schedule
from leveret.broker.queues.statistics import QueueStatistics
from leveret.broker.routing.resources import Sink
from leveret.broker.routing.router import Router
from leveret.broker.routing.tap import DROPPED
from leveret.protocol.errors import AmqpError, Code, precondition_failed
from leveret.protocol.tables import Table, as_bool
from leveret.storage.errors import StorageError
from leveret.storage.records import NEVER


class Queue(Sink):
    """`on_unused` is asked to delete a queue that `auto_delete` or `x-expires` has ended."""

    def __init__(
        self,
        context: Context,
        router: Router,
        on_unused: Callable[["Queue"], object],
        name: str,
        owner: int,
        durable: bool,
        auto_delete: bool,
        exclusive_to: object,
        arguments: Table,
    ) -> None:
        super().__init__(name, durable and exclusive_to is None, router.queue_losses)
        self.is_queue = True
        self.context = context
        self.vhost = router.vhost
        self.tap = router.tap
        self.declared_durable = durable
        self.owner = owner
        self.auto_delete = auto_delete
        self.exclusive_to = exclusive_to
        self.arguments = arguments
        # An AMQP declaration that was found to fit it, and `Shared.version` at that time.
        self.fitting_request = b""
        self.fitting_version = -1
        self.rules = Rules({}, None)
        self.consumers = Consumers(as_bool(arguments.get("x-single-active-consumer")) is True)
        self.removals = Removals(context, router, self, owner)
        self.levels = Levels(context, owner, self._loaded, self._gather, self.removals)
        self.depth = self.levels.depth
        self.schedule: Schedule | None = None  # Only a work queue can have one.
        self.unacked: i64 = 0
        self.unacked_size: i64 = 0
        self.unacked_durable: i64 = 0
        self.unacked_durable_size: i64 = 0
        self.traffic = Traffic()
        self.totals = router.tallies[AMQP].from_queues(self.kind)
        self._on_unused = on_unused
        self._job = Job(context.turns, self._resume)
        self._timer: Timer | None = None
        self._used_at = context.clock.now
        self.set_up()

    # What a type of queue decides

    @property
    @abstractmethod
    def kind(self) -> str: ...

    @staticmethod
    def check_flags(
        subject: str, named: bool, durable: bool, exclusive: bool, auto_delete: bool
    ) -> None:
        """Refuse flags that a new queue of this type cannot have. Errors call it `subject`."""

    def set_up(self) -> None:
        """The rest of the constructor."""

    def rules_for(self, arguments: Table) -> Rules:
        return Rules(arguments, self.context.settings.consumer_timeout_ms)

    def delivery_limit(self) -> int | None:
        """None if it does not count deliveries."""
        return None

    @abstractmethod
    def lane_of(self, message: Message) -> Lane: ...

    def front(self) -> Lane:
        """The lane that is served next."""
        return self.levels.highest()

    @abstractmethod
    def check_consumer(self, subject: str, consumer: Consumer, shared_prefetch: bool) -> None:
        """Refuse a consumer that it cannot serve. It may also clear the consumer's `exclusive`."""

    def check_delete(self, subject: str, if_unused: bool, if_empty: bool) -> None:
        if if_empty and self.waiting_count():
            raise precondition_failed(f"{subject} not empty")
        if if_unused and self.consumers.all:
            raise precondition_failed(f"{subject} in use")

    @abstractmethod
    def recover(self, recovered: Recovered, delivered_through: dict[int, int] | None) -> None: ...

    @abstractmethod
    def apply(self, arguments: Table) -> None:
        """Put its arguments into effect. The caller has merged its policies into them."""

    @abstractmethod
    def add_consumer(self, consumer: Consumer) -> None: ...

    @abstractmethod
    def remove_consumer(self, consumer: Consumer) -> None: ...

    @abstractmethod
    def wake(self, consumer: Consumer) -> None:
        """A consumer may have room again."""

    @abstractmethod
    def ack(self, entry: Entry, totals: Traffic) -> None: ...

    @abstractmethod
    def reject(self, entry: Entry) -> None: ...

    @abstractmethod
    def requeue(self, entry: Entry, how: int) -> None:
        """`how` is one of the ways in `consumers.py`."""

    @abstractmethod
    def give_back(self, entry: Entry, consumer: Consumer) -> None:
        """It could not be passed on. That is no fault of the message's, so it is not counted."""

    def hold(self, holding: bool) -> None:
        """Nothing is delivered while many messages come back, so that their order holds."""

    def _loaded(self) -> None:
        """A lane has read what it was asked for, or has failed to."""

    @abstractmethod
    def _resume(self) -> None:
        """Go on with whatever it had to wait for."""

    def _moved(self, first: Stretch) -> None:
        """The messages from this stretch on have new positions."""

    # The queue's messages

    def _gather(self, lane: Lane) -> None:
        Gathering(lane, self._may_move, self._moved).start()

    def _may_move(self) -> bool:
        return self.removals.ids is None  # Ids name their messages by position.

    def offset_range(self) -> tuple[int, int] | None:
        """The oldest message's offset and the next one's, if it leaves its messages in place."""
        return None

    def offset_of(self, consumer: Consumer) -> int | None:
        """The offset of the message that this consumer gets next, if its messages have offsets."""
        return None

    def is_replayable(self) -> bool:
        """Whether messages stay after they are acknowledged, and leave only at its limits."""
        return self.offset_range() is not None

    def on_room(self) -> Waiters:
        if self.depth.on_fall is None:
            self.depth.on_fall = Waiters(self.context.turns)
        self.removals.report_room(self.depth.on_fall)
        if (retrying := self.retrying()) is not None:
            retrying.depth.on_fall = self.depth.on_fall
        return self.depth.on_fall

    def retrying(self) -> Levels | None:
        """The messages that wait for a retry."""
        retries = None if self.schedule is None else self.schedule.retries
        return None if retries is None else retries.waiting

    def waiting_count(self) -> int:
        """Ready, or waiting for a retry. A length limit counts both."""
        retrying = self.retrying()
        return self.depth.count + (0 if retrying is None else retrying.depth.count)

    def waiting_size(self) -> int:
        retrying = self.retrying()
        return self.depth.size + (0 if retrying is None else retrying.depth.size)

    def waiting_lanes(self) -> list[Lane]:
        retrying = self.retrying()
        return self.levels.lanes if retrying is None else self.levels.lanes + retrying.lanes

    def has_turn(self) -> bool:
        """Whether a consumer with room would get a message, once that has been read."""
        return self.depth.count > 0 and (self.schedule is None or self.schedule.has_turn())

    def total(self) -> int:
        """Waiting, unacknowledged, or dead letters that it still answers for."""
        return self.waiting_count() + self.unacked + self.removals.held_count()

    def next_place(self, message: Message) -> int:
        lane = self.lane_of(message)
        return place(lane.level, lane.next_order)

    def lane_for(self, message: Message) -> int:
        return self.lane_of(message).number

    def _deliver(self, consumer: Consumer, entry: Entry, header: bytes, pulled: bool) -> None:
        if entry.loaded().redelivered:
            entry.redelivered = True
        if not self.active:
            self.activate(self.context)
        self.traffic.count_delivery(pulled, consumer.no_ack, entry.redelivered)
        totals = self.totals if consumer.totals is None else consumer.totals
        totals.count_delivery(pulled, consumer.no_ack, entry.redelivered)
        if self.tap.on:
            self.tap.delivered(self, entry, header, consumer.party, consumer.tag, consumer.no_ack)
        consumer.deliver(entry, header)

    def _unreadable(self, damage: StorageError | None) -> AmqpError:
        return AmqpError(Code.INTERNAL_ERROR, f"{damage} (queue '{self.name}')")

    def purge(self, reason: str = PURGED, keep: int | None = None) -> int:
        """The kept dead letters go too, since they count towards its limit.

        `keep` is for how long to set them all aside, in place of what `keep-dropped` says.
        """
        count = self.waiting_count()
        self.losses.drop(reason, count)
        retrying = self.retrying()
        stretches = ([] if retrying is None else retrying.take_all()) + self.levels.take_all()
        if self.tap.on and count:
            self.tap.left_together(self, stretches, DROPPED, reason)
        return count + self.removals.purge(stretches, reason, keep)

    # What it reports

    def depths(self) -> tuple[int, int, int]:
        """The total, the ready and the unacknowledged, for a pass over all queues."""
        return self.total(), self.depth.count, self.unacked

    def statistics(self) -> QueueStatistics:
        """Takes a look at each stretch."""
        held, held_size = self.removals.held_count(), self.removals.held_size()
        persistent = self.unacked_durable + (held if self.durable else 0)
        persistent_size = self.unacked_durable_size + (held_size if self.durable else 0)
        paged_out = paged_out_size = memory = 0
        for lane in self.waiting_lanes():
            memory += lane.resident
            for stretch in lane.stretches:
                persistent += stretch.durable_count
                persistent_size += stretch.durable_size
                if stretch.entries is None:
                    paged_out += stretch.count
                    paged_out_size += stretch.size
        traffic, consumers = self.traffic, len(self.consumers.all)
        keeps_up = consumers > 0 and not (self.has_turn() and self.consumers.room() <= 0)
        return QueueStatistics(
            self.depth.count,
            self.depth.size,
            self.unacked,
            self.unacked_size,
            self.waiting_count() - self.depth.count,
            self.waiting_size() - self.depth.size,
            held,
            held_size,
            self.removals.on_their_way(),
            paged_out,
            paged_out_size,
            persistent,
            persistent_size,
            memory,
            consumers,
            keeps_up,
            self.active or traffic.publish + traffic.get_empty + traffic.delivered() > 0,
            traffic,
            self.losses.dropped,
            self.losses.dead_lettered,
        )

    def publisher_count(self) -> int:
        """The open channels that have sent it a message."""
        inlets = self.inflow.tallies if self.inflow is not None else {}
        return len([inlet for inlet in inlets if inlet.sender is not None])

    def ready_by_kind(self) -> dict[str, int]:
        """As a quorum queue tells its ready messages apart."""
        counts = {"normal": 0, "high": 0, "returned": 0}
        for lane in self.levels.lanes:
            returned = lane.count_before(FIRST_ORDER)
            counts["returned"] += returned
            counts["high" if lane.level else "normal"] += lane.count - returned
        return counts

    # The queue's own end

    def touch(self) -> None:
        self._used_at = self.context.clock.now
        self._watch_idleness()

    def _watch_idleness(self) -> None:
        if self.rules.expires != NEVER and not self.consumers.all:
            self._wake_by(self._used_at + self.rules.expires)

    def _wake_by(self, due: int) -> None:
        if self._timer is None:
            self._timer = Timer(self.context.timers, self._on_timer)
        self._timer.fire_by(due)

    def _on_timer(self) -> None:
        if self.deleted or self.context.stopping:
            return
        if not self.consumers.all and self.context.clock.now - self._used_at >= self.rules.expires:
            self._on_unused(self)
        else:
            self._watch_idleness()
            self._resume()

    def destroy(self) -> int:
        """Returns how many messages went with it. Unacknowledged ones go when they are answered.

        The dead letters that are on their way still arrive.
        """
        self.deleted = True
        if self.inflow is not None:
            self.inflow.close(self.context.flows)
        for consumer in list(self.consumers.all):
            consumer.dismiss(None)
        if self._timer is not None:
            self._timer.cancel()
        count = self.purge(DELETED, 0)
        self.removals.end_deduplication()
        return count


def sum_depths(queues: list[Queue]) -> tuple[int, int, int]:
    total = ready = unacked = 0
    for queue in queues:
        its_total, its_ready, its_unacked = queue.depths()
        total, ready, unacked = total + its_total, ready + its_ready, unacked + its_unacked
    return total, ready, unacked


def in_use(queues: list[Queue]) -> list[Queue]:
    """Those that have a message, a consumer or a schedule."""
    return [
        queue
        for queue in queues
        if queue.depths() != (0, 0, 0) or queue.consumers.all or queue.schedule is not None
    ]


def stirring_among(queues: list[Queue]) -> list[int]:
    """The places of those that have a message or a schedule, or are `active`."""
    return [
        at
        for at, queue in enumerate(queues)
        if queue.active or queue.depths() != (0, 0, 0) or queue.schedule is not None
    ]


def check_replicable(
    kind: str, subject: str, named: bool, durable: bool, exclusive: bool, auto_delete: bool
) -> None:
    """Refuse the flags that RabbitMQ refuses for the types that it keeps on several nodes."""
    if not named:
        raise precondition_failed(
            f"Cannot declare a server-named queue for type rabbit_{kind}_queue"
        )
    flaws = {"auto-delete": auto_delete, "exclusive-owner": exclusive, "non-durable": not durable}
    for flaw, present in flaws.items():
        if present:
            raise precondition_failed(f"invalid property '{flaw}' for {subject}")
