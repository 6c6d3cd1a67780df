"""The one road for a message that the broker itself sends on: a dead letter or a delayed one.

It leaves its lane at once, read or not, and waits here in order. When its turn comes it is routed,
and settled in the same batch as its copies are stored. One rule covers what may stand in its way:

    no route, or only a cycle    kept if `at-least-once`, or else dropped; listed as unroutable
    a full queue                 kept for that queue if `Forwarding.waits_for` it, or else dropped there

Each source has an outbox of its own, and those take turns, so no backlog holds up another.
"""

from typing import Final, final

from leveret.broker.core.context import Context
from leveret.broker.core.counters import PURGED, REFUSED
from leveret.broker.core.jobs import Job
from leveret.broker.core.message import Message
from leveret.broker.core.turns import Chore, Waiters
from leveret.broker.lanes.entry import Entry
from leveret.broker.lanes.lane import Depth, Lane
from leveret.broker.lanes.numbers import KEPT, KEPT_FOR, lane_number
from leveret.broker.lanes.recovered import Recovered
from leveret.broker.lanes.stretch import Stretch
from leveret.broker.queues.deaths import dead_letter_of
from leveret.broker.queues.forwarding import Forward, Forwarding, released
from leveret.broker.queues.handovers import Handover, Label, encode_label
from leveret.broker.queues.kept import Kept, KeptForRoom, KeptForRoute, kept_for_label, read_label
from leveret.broker.routing import tap
from leveret.broker.routing.destinations import Destination, Sink
from leveret.broker.routing.router import DEAD_LETTER, DELAY, Router
from leveret.storage.records import NEVER, Record

# With more than this on its way, those who add to it must wait.
_LONG_COUNT: Final = 4096
_LONG_BYTES: Final = 16 << 20
# With more than this in all outboxes together, one counts as long from `_FEW` messages on.
_CROWDED_COUNT: Final = 16_384
_FEW: Final = 8
_REASONS: Final = 4
_SEND_UNITS: Final = 30


@final
class Outbox:
    """`forwarding` are the source's present ones, under which kept messages are tried again."""

    def __init__(self, context: Context, router: Router, source: Destination, owner: int) -> None:
        self.source = source
        self.forwarding: Forwarding | None = None
        self.on_its_way = Depth()
        self.kept = Depth()
        self._context = context
        self._router = router
        self._owner = owner
        self._handovers: list[Handover] = []  # The last stays when it is empty, for the next one.
        self._unrecorded: list[Handover] = []
        self._job = Job(context.turns, self._work, True)
        self.on_progress = Waiters(context.turns)
        self._on_short = Waiters(context.turns)
        self.sent = 0
        self._credit = 0
        self._for_route: KeptForRoute | None = None
        self._for_room: dict[tuple[str, bool], KeptForRoom] = {}

    # Taking messages

    def add(self, entry: Entry, reason: str, forwarding: Forwarding) -> None:
        self._context.shared.in_outboxes += 1
        self._handover(reason, forwarding).add(entry)

    def add_stretch(self, stretch: Stretch, reason: str, forwarding: Forwarding) -> None:
        self._context.shared.in_outboxes += stretch.count
        self._handover(reason, forwarding).add_stretch(stretch)

    def _handover(self, reason: str, forwarding: Forwarding) -> Handover:
        turns = self._context.turns
        handover = self._open_handover(reason, forwarding)
        if handover is None:
            # A message that was due before a restart is due after it, and is found again.
            label = b"" if forwarding.cause == DELAY else self.label_for(reason, forwarding)
            if not self.on_its_way.count:
                self._drop_handovers(len(self._handovers))
            handover = Handover(
                self._context, reason, forwarding, label, self.on_its_way, self._job.wake
            )
            self._handovers.append(handover)
        if not self._unrecorded:
            turns.at_end(self._record)
        if not self._unrecorded or self._unrecorded[-1] is not handover:
            self._unrecorded.append(handover)
        self._job.wake()
        return handover

    def _open_handover(self, reason: str, forwarding: Forwarding) -> Handover | None:
        """A recent handover that takes this message, if there is one.

        In a backlog, order holds only within each reason. Otherwise messages whose reasons
        alternate would need a handover each.
        """
        count = len(self._handovers)
        for at in range(count - 1, max(count - (_REASONS if count > _FEW else 1), 0) - 1, -1):
            if self._handovers[at].takes(reason, forwarding):
                return self._handovers[at]
        return None

    def _record(self) -> None:
        for handover in self._unrecorded:
            handover.record()
        self._unrecorded = []

    def _drop_handovers(self, count: int) -> None:
        for _ in range(count):
            self._handovers.pop(0).finish()

    def label_for(self, reason: str, forwarding: Forwarding) -> bytes:
        source = self._router.vhost, self.source.name, self._owner
        return encode_label(
            Label(*source, reason, forwarding.exchange, forwarding.key, forwarding.at_least_once)
        )

    def recover_handover(self, label: Label, record: Record, recovered: Recovered) -> None:
        forwarding = Forwarding(DEAD_LETTER, label.exchange, label.key, label.at_least_once)
        handover = Handover(
            self._context,
            label.reason,
            forwarding,
            record.envelope,
            self.on_its_way,
            self._job.wake,
        )
        handover.recover(record, recovered)
        self._context.shared.in_outboxes += handover.lane.count
        self._handovers.append(handover)
        self._job.wake()

    # Holding back those who add faster than it sends

    def is_long(self, factor: int = 1) -> bool:
        """Whether those who add to it must wait, or would have to with `factor` times as much."""
        count, size = factor * self.on_its_way.count, factor * self.on_its_way.size
        most = _FEW if self._context.shared.in_outboxes > _CROWDED_COUNT else _LONG_COUNT
        return (count > most or size > _LONG_BYTES) and self.is_moving()

    def is_moving(self) -> bool:
        """Whether it has messages on their way, and can read the first."""
        return self.on_its_way.count > 0 and self._handovers[0].lane.damage is None

    def must_wait(self, callback: Chore) -> bool:
        """For expiry and delays. If so, `callback` is called once there is room for many."""
        if self.is_long():
            self._on_short.add(callback)
        return self.is_long()

    def slow_publisher(self) -> None:
        """While it is long, the source takes one message for each two that are sent on."""
        if self.is_long():
            self._credit -= 2
            if self._credit < 0:
                self._context.crowded = self.on_progress

    # Sending them on

    def _work(self) -> None:
        context = self._context
        while self.on_its_way.count:
            handover = self._handovers[0]
            if not handover.lane.count:
                self._drop_handovers(1)
                continue
            if self._job.yields(0):
                break
            entry = handover.lane.peek()
            if entry is None:
                break
            handover.lane.pop(entry)
            entry.settle(context.store)
            context.shared.in_outboxes -= 1
            if handover.forwarding.cause == DELAY:
                message = released(entry.loaded())
            else:
                now = context.clock.now
                message = dead_letter_of(entry.loaded(), self.source.name, handover.reason, now)
            self.send(message, self.forward(message, handover.forwarding), handover.forwarding)
            self.sent += 1
            self._credit = min(self._credit + 1, _LONG_COUNT)
        else:
            self._drop_handovers(len(self._handovers) - 1)
            self._handovers[0].finish()
        if self._credit >= 0 or not self.is_long():
            self.on_progress.wake()
        if not self.is_long(4):
            self._on_short.wake()

    def forward(self, message: Message, forwarding: Forwarding) -> Forward:
        self._context.turns.spend(_SEND_UNITS, len(message.body))
        return Forward(self._router, message, forwarding, self._context.clock.now)

    def send(self, message: Message, forward: Forward, forwarding: Forwarding) -> None:
        """Its original must be settled in this turn."""
        route = forward.route
        if not route.sinks and route.duplicate is None:
            self._router.note_unroutable(forward.message, forwarding.cause, False, "")
            if forwarding.at_least_once and not self.source.deleted:
                self._report(forward, tap.KEPT, forward.dead_end)
                self._keep(message, [self._kept_for_route()])
                return
            self.source.losses.drop(forward.dead_end)
            self._report(forward, tap.DROPPED, forward.dead_end)
        full = [sink for sink in route.sinks if self._waits_for(sink, forward.message, forwarding)]
        if full and not self.source.deleted:
            self._report(forward, tap.KEPT, REFUSED)
            message.partly_routed = len(route.sinks) > 1
            self._keep(message, [self._kept_for(sink, forward.message) for sink in full])
            held = set(full)
            route.sinks = [sink for sink in route.sinks if sink not in held]
            if not route.sinks:
                return
        self._router.move(forward.message, route)

    def _report(self, forward: Forward, fate: str, reason: str) -> None:
        if self._router.tap.on:
            self._router.tap.stranded(forward.message, forward.route.cause, fate, reason)

    def _waits_for(self, sink: Sink, message: Message, forwarding: Forwarding) -> bool:
        if sink.refuses(message):
            return sink.is_queue and forwarding.waits_for(sink)
        return bool(self._for_room) and sink.is_queue and (sink.name, False) in self._for_room

    # Keeping those that cannot go

    def kept_lanes(self) -> list[Lane]:
        return [kept.lane for kept in self._all_kept()]

    def _all_kept(self) -> list[Kept]:
        kept: list[Kept] = [] if self._for_route is None else [self._for_route]
        return kept + list(self._for_room.values())

    def _keep(self, message: Message, places: list[Kept]) -> None:
        lanes = [kept.lane for kept in places]
        durable = self.source.durable
        positions = self._context.store.append_shared(
            [lane.number for lane in lanes],
            message.envelope(),
            message.body,
            message.stored_at,
            message.deadline,
            durable,
        )
        self._context.turns.spend(8 * len(lanes), 0)
        for lane, position in zip(lanes, positions):  # noqa: B905
            lane.push(lane.new_entry(message, position, durable), lane.is_paging(False))

    def _kept_for_route(self) -> KeptForRoute:
        if self._for_route is None:
            number = lane_number(self._owner, KEPT)
            self._for_route = KeptForRoute(self._context, number, self.kept, self._retry)
        self._for_route.watch_definitions()
        return self._for_route

    def _kept_for(self, sink: Sink, message: Message) -> KeptForRoom:
        """The messages that are kept for this full queue.

        Their lane has an owner of its own. So that a restart finds it, a record in one of the
        source's lanes names that owner and the queue.
        """
        oversize = sink.always_refuses(message)
        kept = self._for_room.get((sink.name, oversize))
        if kept is None:
            owner = self._context.new_owner()
            kept = self._add_kept_for(owner, sink.name, oversize)
            if self.source.durable:
                label = kept_for_label(owner, sink.name, oversize)
                lane = lane_number(self._owner, KEPT_FOR)
                kept.label = self._context.store.append(lane, label, b"", 0, NEVER, True)
            kept.wait_for(sink.on_room())
        return kept

    def _add_kept_for(self, owner: int, queue: str, oversize: bool) -> KeptForRoom:
        number = lane_number(owner, KEPT)
        kept = KeptForRoom(self._context, number, self.kept, self._retry, queue, oversize)
        self._for_room[queue, oversize] = kept
        return kept

    def recover_kept(self, recovered: Recovered) -> None:
        if KEPT in recovered.uses(self._owner):
            self._kept_for_route()
        for record in recovered.records(lane_number(self._owner, KEPT_FOR)):
            owner, queue, oversize = read_label(record)
            self._add_kept_for(owner, queue, oversize).label = record.position
        for kept in self._all_kept():
            recovered.fill(kept.lane)
            kept.job.wake_soon()
        self._close_empty()

    def _retry(self, kept: Kept, entry: Entry) -> bool:
        """Returns whether the message has left."""
        message, forwarding = entry.loaded(), self.forwarding
        if forwarding is None:  # With no dead-letter exchange there is nothing to try.
            kept.watch_definitions()
            return False
        if forwarding.cause == DEAD_LETTER:
            # It was kept as an at-least-once letter, and stays one if the strategy has changed.
            forwarding = Forwarding(DEAD_LETTER, forwarding.exchange, forwarding.key, True)
        forward = self.forward(message, forwarding)
        route = forward.route
        if isinstance(kept, KeptForRoom):
            sink = self._router.by_name.get(kept.queue)
            by_name = message.partly_routed and forwarding.cause == DELAY
            if sink is not None and (by_name or sink in route.sinks):
                if sink.refuses(forward.message) and forwarding.waits_for(sink):
                    if kept.oversize or not sink.always_refuses(forward.message):
                        kept.wait_for(sink.on_room())
                        return False
                    self._leave(kept, entry)
                    self._keep(message, [self._kept_for(sink, forward.message)])
                    return True
                route.sinks = [sink]
                self._leave(kept, entry)
                self._router.move(forward.message, route)
                return True
        elif not route.sinks:
            return False
        self._leave(kept, entry)
        self.send(message, forward, forwarding)
        return True

    def retry_now(self, lane: Lane, entry: Entry) -> bool:
        return any(kept.lane is lane and self._retry(kept, entry) for kept in self._all_kept())

    def _leave(self, kept: Kept, entry: Entry) -> None:
        kept.lane.remove(entry).settle(self._context.store)
        self._close_if_empty(kept)

    def purge_one(self, lane: Lane, entry: Entry) -> str:
        """Drop a message of a kept lane or of the source's own.

        Its callers expect the reason why a message stays, which here is always empty.
        """
        lane.remove(entry).settle(self._context.store)
        self.source.losses.drop(PURGED)
        self._close_empty()
        return ""

    def _close_empty(self) -> None:
        for kept in self._all_kept():
            self._close_if_empty(kept)

    def _close_if_empty(self, kept: Kept) -> None:
        if not kept.lane.count:
            kept.close()
            if isinstance(kept, KeptForRoom):
                del self._for_room[kept.queue, kept.oversize]
                self._context.store.settle(kept.label, 1, 0)
            else:
                self._for_route = None

    def drop_kept(self, reason: str) -> int:
        count = self.kept.count
        for lane in self.kept_lanes():
            lane.purge()
        self._close_empty()
        self.source.losses.drop(reason, count)
        return count

    def drop_all(self, reason: str) -> int:
        count = self.on_its_way.count
        for handover in self._handovers:
            handover.lane.purge()
            self._job.wake()
        self._context.shared.in_outboxes -= count
        self.source.losses.drop(reason, count)
        return count + self.drop_kept(reason)
