"""The messages that an `x-delayed-message` exchange holds until they are due."""

from typing import final

from leveret.broker.core.clock import MILLISECOND
from leveret.broker.core.context import Context
from leveret.broker.core.message import Message
from leveret.broker.core.turns import Chore, Waiters
from leveret.broker.lanes.deadlines import Deadlines, Expiry
from leveret.broker.lanes.dropped import DEFAULT_KEEP
from leveret.broker.lanes.entry import Entry
from leveret.broker.lanes.lane import Depth, Lane
from leveret.broker.lanes.numbers import lane_number
from leveret.broker.lanes.recovered import Recovered
from leveret.broker.lanes.stretch import Stretch
from leveret.broker.queues.forwarding import Forwarding, released
from leveret.broker.queues.outbox import Outbox
from leveret.broker.routing.exchange import Exchange
from leveret.broker.routing.resources import KEEP, SELF_PERSIST, Sink
from leveret.broker.routing.router import DELAY, Router, delay_ms
from leveret.broker.routing.transfer import NO_ROUTE, SPARING, WAIT, Transfer


@final
class _Releases(Expiry):
    def __init__(self, outbox: Outbox, forwarding: Forwarding) -> None:
        self._outbox = outbox
        self._forwarding = forwarding

    def take_due(self, entry: Entry) -> None:
        self._outbox.add(entry, DELAY, self._forwarding)

    def take_all_due(self, stretch: Stretch) -> None:
        self._outbox.add_stretch(stretch, DELAY, self._forwarding)

    def must_wait(self, callback: Chore) -> bool:
        return self._outbox.must_wait(callback)


@final
class Delays(Sink):
    """A durable exchange keeps what it holds across a restart, whatever the delivery mode."""

    def __init__(self, context: Context, router: Router, exchange: Exchange) -> None:
        super().__init__(exchange.name, exchange.durable, exchange.losses)
        self._context = context
        self._forwarding = Forwarding(DELAY, exchange.name, None, False, DEFAULT_KEEP)
        self._outbox = Outbox(context, router, exchange, exchange.owner)
        self._outbox.forwarding = self._forwarding
        self._lane = Lane(context, lane_number(exchange.owner, 0), 0, Depth(), self._look_again)
        self._deadlines = Deadlines(self._lane, _Releases(self._outbox, self._forwarding))

    def recover(self, recovered: Recovered) -> None:
        recovered.fill(self._lane)
        self._outbox.recover_kept(recovered)
        self._look_again()

    def _look_again(self) -> None:
        self._deadlines.expect_all()

    def total(self) -> int:
        """Those that are due but wait for a full queue count too, once for each such queue."""
        return self._lane.count + self._outbox.on_its_way.count + self._outbox.kept.count

    def lanes(self) -> list[Lane]:
        return [*self._outbox.kept_lanes(), self._lane]

    def admit(self, message: Message, promised: bool) -> int:
        return SELF_PERSIST if self.durable else KEEP

    def lane_for(self, message: Message) -> int:
        return self._lane.number

    def on_room(self) -> Waiters:
        return self._outbox.on_progress

    def put(self, message: Message, position: int) -> bool:
        now, lane = self._context.clock.now, self._lane
        held = message.resent(message.address, message.header, now)
        held.deadline = now + delay_ms(message) * MILLISECOND
        paging = lane.is_paging(False)
        if self.durable or paging:
            position = self._context.store.append(
                lane.number, held.envelope(), held.body, now, held.deadline, self.durable
            )
        lane.push(lane.new_entry(held, position, self.durable), paging)
        self._deadlines.expect(held.deadline)
        return False

    def release(self, lane: Lane, entry: Entry) -> str:
        """Route a message of one of its `lanes` now, or say why it stays."""
        outbox = self._outbox
        if lane is not self._lane:
            return "" if outbox.retry_now(lane, entry) else "the queue that it waits for is full"
        message = released(entry.loaded())
        forward = outbox.forward(message, self._forwarding)
        transfer = Transfer(forward.message, forward.route, SPARING)
        if transfer.outcome == NO_ROUTE:
            return "no queue is bound for it"
        if transfer.outcome == WAIT:
            return f"queue '{transfer.obstacle().name}' is full"
        lane.remove(entry).settle(self._context.store)
        outbox.send(message, forward, self._forwarding, entry.durable)
        return ""

    def cancel(self, lane: Lane, entry: Entry) -> str:
        return self._outbox.purge_one(lane, entry)

    def drop_all(self, reason: str) -> int:
        count = self._lane.count
        self._lane.purge()
        self._deadlines.cancel()
        self.losses.drop(reason, count)
        return count + self._outbox.drop_all(reason)
