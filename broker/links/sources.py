"""Where a link's messages come from: a queue of this broker, or of another."""

from collections.abc import Callable
from typing import Final, final

from leveret.broker.client.channel import Channel, Delivery
from leveret.broker.client.dialled import Dialled
from leveret.broker.client.streams import STREAM_OFFSET, offset_in
from leveret.broker.core.memory import Holder
from leveret.broker.core.message import Message
from leveret.broker.lanes.entry import Entry
from leveret.broker.lanes.lane import FIRST_ORDER, Depth, Lane
from leveret.broker.lanes.numbers import EVICTED_LANE
from leveret.broker.links.pump import Pump, Source
from leveret.broker.queues.consumers import Consumer
from leveret.broker.queues.queue import Queue
from leveret.broker.queues.stream import Stream
from leveret.protocol.errors import AmqpError
from leveret.protocol.methods import encode_method
from leveret.protocol.tables import Table

# Taken from a queue in one go. What the pump then leaves has to be put back.
_HANDFUL: Final = 64
_HANDFUL_BYTES: Final = 64 * 1024


@final
class _Intake(Consumer):
    """It holds what it is delivered only until the end of the step."""

    def __init__(self, pump: Pump, arguments: Table, on_lost: Callable[[str], None]) -> None:
        super().__init__(arguments, False, False, _HANDFUL)
        self.needs_message = True
        self.entries: list[Entry] = []
        self.taken = 0
        self.size = 0
        self.reads_stream = False
        self._pump = pump
        self._on_lost = on_lost

    def room(self) -> int:
        if self.size >= _HANDFUL_BYTES:
            return 0
        pump = self._pump
        room = min(pump.room(), _HANDFUL) - len(self.entries)
        return max(min(room, pump.prefetch - self.unacked), 0)

    def deliver(self, entry: Entry, header: bytes) -> None:
        self.unacked += 1
        self.size += entry.size
        self.entries.append(entry)
        if self.reads_stream:
            self._pump.bookmark.delivered(entry.order, entry.order - FIRST_ORDER)
        self._pump.wake()

    def dismiss(self, error: AmqpError | None) -> None:
        if error is None:
            self._pump.bookmark.move_to(None)  # Another stream of this name begins at 0.
        self._on_lost("its queue was deleted" if error is None else error.reason)


@final
class LocalSource(Source):
    """`on_lost` must close it."""

    def __init__(
        self, pump: Pump, queue: Queue, arguments: Table, on_lost: Callable[[str], None]
    ) -> None:
        super().__init__(True)
        self._pump = pump
        self._queue = queue
        self._intake = _Intake(pump, arguments, on_lost)
        self._on_lost = on_lost
        self._consuming = False

    def take(self) -> Entry | None:
        intake = self._intake
        if intake.taken == len(intake.entries):
            return None
        intake.taken += 1
        return intake.entries[intake.taken - 1]

    def follow_pump(self) -> None:
        self._put_back_rest()
        wanted = self._pump.prefetch > 0 and not self.closed
        if wanted and not self._consuming:
            try:
                self._queue.check_consumer(f"queue '{self._queue.name}'", self._intake, False)
                self._queue.add_consumer(self._intake)
            except AmqpError as error:
                self._on_lost(error.reason)
                return
            self._consuming = True
            if isinstance(self._queue, Stream):
                self._intake.reads_stream = True
                self._pump.bookmark.move_to(self._queue.offset_of(self._intake))
                self._pump.note_change()
        elif not wanted:
            self._stop_consuming()
        else:
            self._queue.wake(self._intake)

    def _put_back_rest(self) -> None:
        intake = self._intake
        if intake.entries:
            for at in range(intake.taken, len(intake.entries)):
                self.give_back(intake.entries[at])
            intake.entries = []
            intake.taken = intake.size = 0

    def _stop_consuming(self) -> None:
        if self._consuming:
            self._consuming = False
            self._queue.remove_consumer(self._intake)

    def is_empty(self) -> bool:
        queue, intake = self._queue, self._intake
        if isinstance(queue, Stream) and self._consuming:
            return queue.offset_of(intake) >= queue.offset_range()[1] and not intake.unacked
        return not queue.depth.count and not intake.unacked

    def settle(self, entry: Entry) -> None:
        self._intake.unacked -= 1
        self._queue.ack(entry)
        self._pump.bookmark.settled(entry.order)

    def give_back(self, entry: Entry) -> None:
        self._intake.unacked -= 1
        entry.consumer = None
        self._queue.give_back(entry, self._intake)

    def held(self) -> int:
        return self._intake.unacked

    def close(self) -> None:
        """What is in flight is still settled, or given back."""
        self.closed = True
        self._put_back_rest()
        self._stop_consuming()


@final
class _Gathering(Holder):
    """A body that has come in part."""

    def evict(self) -> bool:
        return False


@final
class RemoteSource(Source):
    """Deliveries wait in a lane until they are confirmed, within the memory budget like any other.

    A quorum queue counts each delivery that comes back, even with a closed channel, and a broker
    closes a channel that holds one for long. So if the channel is lost while a message is being
    refused, a copy of that one is kept, and the link consumes again only once it has gone through.
    """

    def __init__(
        self, pump: Pump, dialled: Dialled, channel: Channel, queue: str, tag: str, arguments: Table
    ) -> None:
        super().__init__(False)
        self._pump = pump
        self._context = pump.context
        self._dialled = dialled
        self._channel = channel
        self._consume = encode_method(
            "basic.consume", queue=queue, consumer_tag=tag, arguments=arguments
        )
        self._cancel = encode_method("basic.cancel", consumer_tag=tag)
        # Any message may have such a header, but only a stream takes such an argument.
        self._reads_stream = STREAM_OFFSET in arguments
        self._prefetch = 0  # Of the consumer, while there is one.
        self._lane = Lane(pump.context, EVICTED_LANE, 0, Depth(), pump.wake)
        self._held = 0
        self._gathering = _Gathering()
        channel.on_delivery = self._delivered
        channel.on_gathering = self._gather

    def _gather(self, size: int) -> None:
        self._context.memory.release(self._gathering, self._gathering.resident)
        self._context.memory.charge(self._gathering, size)

    def _delivered(self, delivery: Delivery) -> None:
        context, lane = self._context, self._lane
        message = Message(delivery.address, delivery.header, delivery.body, context.clock.now)
        # An entry's order stands for its delivery tag, since that survives an eviction.
        lane.next_order = FIRST_ORDER + delivery.tag
        entry = lane.new_entry(message, 0, False)
        entry.redelivered = delivery.redelivered
        if self._reads_stream:
            self._pump.bookmark.delivered(entry.order, offset_in(delivery.header))
        lane.push(entry, False)
        self._held += 1
        if self._held >= self._pump.remaining:
            self._set_prefetch(0)
        if context.memory.used > context.memory.budget and not self._dialled.pauses:
            self._dialled.pause()  # So that eviction keeps up.
            context.turns.when_room(self._dialled.resume)
        self._pump.wake()

    def take(self) -> Entry | None:
        entry = self._lane.peek() if self._lane.count else None
        if entry is not None:
            self._lane.pop(entry)
        return entry

    def follow_pump(self) -> None:
        pump = self._pump
        wanted = min(pump.prefetch, pump.remaining) if pump.remaining > self._held else 0
        if not wanted or (pump.is_passable() and wanted >= 2 * self._prefetch):
            self._set_prefetch(wanted)

    def _set_prefetch(self, prefetch: int) -> None:
        if self._prefetch:
            self._channel.request(self._cancel, None)
        if prefetch:
            self._channel.request(encode_method("basic.qos", prefetch_count=prefetch), None)
            self._channel.request(self._consume, None)
        self._prefetch = prefetch

    def is_empty(self) -> bool:
        return not self._held

    def settle(self, entry: Entry) -> None:
        self._held -= 1
        entry.settle(self._context.store)
        self._pump.bookmark.settled(entry.order)
        self._channel.ack(entry.order - FIRST_ORDER)

    def give_back(self, entry: Entry) -> None:
        entry.consumer = None
        self._lane.put_back(entry)
        if self.closed:
            self._thin_out()

    def held(self) -> int:
        return self._held

    def close(self) -> None:
        """Its channel has closed, so the other broker has taken everything back."""
        self.closed = True
        self._thin_out()

    def _thin_out(self) -> None:
        lane, pump = self._lane, self._pump
        first = lane.peek_unread() if lane.count and pump.refusal and not pump.stopped else None
        if first is not None:
            lane.pop(first)
        self._held -= lane.count
        lane.purge()
        if first is not None:
            lane.put_back(first)
