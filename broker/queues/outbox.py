"""The messages that the broker itself sends on: dead letters, delayed ones that are due, and
dropped ones that are to be set aside.

Each leaves its lane at once, read or not, and waits here in order. When its turn comes it is
transferred, and settled in the same batch as its copies are stored. What may stand in its way:

    no route, or only a cycle    kept if `at-least-once`, or else set aside; listed as unroutable
    a full queue                 kept for that queue if its `Forwarding` says so, or else set aside

Each source has an outbox of its own, and those take turns, so no backlog holds up another.
"""

from typing import Final, final

from leveret.broker.core.context import Context
from leveret.broker.core.coroutines import called_back
from leveret.broker.core.counters import DELETED, PURGED, REFUSED
from leveret.broker.core.jobs import Job
from leveret.broker.core.message import Message
from leveret.broker.core.turns import Chore, Waiters
from leveret.broker.lanes.dropped import EXCHANGE, QUEUE, DropSource
from leveret.broker.lanes.entry import Entry
from leveret.broker.lanes.lane import Depth, Lane
from leveret.broker.lanes.numbers import KEPT, KEPT_FOR, lane_number
from leveret.broker.lanes.recovered import Recovered
from leveret.broker.lanes.stretch import Stretch
from leveret.broker.queues.deaths import dead_letter_of
from leveret.broker.queues.forwarding import Forward, Forwarding, released
from leveret.broker.queues.handovers import Handover, Label, encode_label, forwarding_of
from leveret.broker.queues.kept import Kept, KeptForRoom, KeptForRoute, kept_for_label, read_label
from leveret.broker.routing import tap
from leveret.broker.routing.exchange import Exchange
from leveret.broker.routing.resources import Resource, Sink
from leveret.broker.routing.router import DEAD_LETTER, DELAY, SET_ASIDE, Router
from leveret.broker.routing.transfer import AS_PUBLISHED, NO_ROUTE, SENT, WAIT, Transfer
from leveret.storage.records import NEVER, Record

# With more than this on its way, those who add to it must wait.
_LONG_COUNT: Final = 4096
_LONG_BYTES: Final = 16 << 20
# With more than this in all outboxes together, one counts as long from `_FEW` messages on.
_CROWDED_COUNT: Final = 16_384
_FEW: Final = 8
_REASONS: Final = 4
_SEND_UNITS: Final = 30


def drop_source(source: Resource) -> DropSource:
    kind = EXCHANGE if isinstance(source, Exchange) else QUEUE
    return DropSource(kind, source.name, source.private_to)


@final
class Outbox:
    """`forwarding` are the source's present ones, under which kept messages are tried again."""

    def __init__(self, context: Context, router: Router, source: Resource, owner: int) -> None:
        self.source = source
        self.forwarding: Forwarding | None = None
        self.keeping: Forwarding | None = None  # For what the source drops, with `keep-dropped`.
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
        # By the queue that they wait for. Those that would not fit it even empty hold up no others.
        self._for_room: dict[str, KeptForRoom] = {}
        self._oversize: dict[str, KeptForRoom] = {}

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
            turns.at_end(self.record)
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

    def record(self) -> None:
        """Note in the log which messages have been added. The end of each turn does that."""
        for handover in self._unrecorded:
            handover.record()
        self._unrecorded = []

    def _drop_handovers(self, count: int) -> None:
        for _ in range(count):
            self._handovers.pop(0).finish()

    def label_for(self, reason: str, forwarding: Forwarding) -> bytes:
        source = self._router.vhost, self.source.name, self._owner
        exchange = None if forwarding.cause == SET_ASIDE else forwarding.exchange
        key, at_least_once, keep = forwarding.key, forwarding.at_least_once, forwarding.keep
        return encode_label(Label(*source, reason, exchange, key, at_least_once, keep))

    def recover_handover(self, label: Label, record: Record, recovered: Recovered) -> None:
        handover = Handover(
            self._context,
            label.reason,
            forwarding_of(label),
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

    async def catch_up(self) -> None:
        """Wait until those that are on their way now have arrived, or cannot."""
        last = self.sent + self.on_its_way.count
        while self.sent < last and self.is_moving():
            await called_back(self.on_progress.add)

    def must_wait(self, callback: Chore) -> bool:
        """For expiry and delays. If so, `callback` is called once there is room for many."""
        if self.is_long():
            self._on_short.add(callback)
        return self.is_long()

    def slows_publisher(self) -> bool:
        """While it is long, the source takes one message for each two that are sent on."""
        if self.is_long():
            self._credit -= 2
        return self.crowding() is not None

    def crowding(self) -> Waiters | None:
        return self.on_progress if self._credit < 0 and self.is_long() else None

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
            if handover.forwarding.cause == SET_ASIDE and self._skips_stretch(handover.lane):
                continue
            entry = handover.lane.peek()
            if entry is None:
                break
            handover.lane.pop(entry)
            entry.settle(context.store)
            self._send_on(entry, handover.reason, handover.forwarding)
            self._count_sent(1)
        else:
            self._drop_handovers(len(self._handovers) - 1)
            self._handovers[0].finish()
        if self._credit >= 0 or not self.is_long():
            self.on_progress.wake()
        if not self.is_long(4):
            self._on_short.wake()

    def _count_sent(self, count: int) -> None:
        self._context.shared.in_outboxes -= count
        self.sent += count
        self._credit = min(self._credit + count, _LONG_COUNT)

    def _skips_stretch(self, lane: Lane) -> bool:
        """Settle the first stretch unread, if those behind it would push it out anyway."""
        room = self._router.dropped.room
        if self.on_its_way.size - lane.stretches[0].size < room.most:
            return False
        if any(each.forwarding.cause != SET_ASIDE for each in self._handovers):
            return False
        stretch = lane.take_stretch(0)
        stretch.settle(self._context.store)
        self._context.turns.spent += _SEND_UNITS + len(stretch.entries or [])
        room.turn_away(stretch.count)
        self._count_sent(stretch.count)
        return True

    def _send_on(self, entry: Entry, reason: str, forwarding: Forwarding) -> None:
        message = entry.loaded()
        if forwarding.cause == SET_ASIDE:
            self.set_aside(message, reason, forwarding.keep)
            return
        if forwarding.cause == DELAY:
            message = released(message)
        else:
            message = dead_letter_of(message, self.source.name, reason, self._context.clock.now)
        was_stored = self.source.may_come_back(entry.durable, self._context)
        self.send(message, self.forward(message, forwarding), forwarding, was_stored)

    def set_aside(self, message: Message, reason: str, keep: int) -> None:
        self._router.dropped.add(drop_source(self.source), reason, message, keep)

    def forward(self, message: Message, forwarding: Forwarding) -> Forward:
        self._context.turns.spend(_SEND_UNITS, len(message.body))
        return Forward(self._router, message, forwarding, self._context.clock.now)

    def send(
        self, message: Message, forward: Forward, forwarding: Forwarding, was_stored: bool
    ) -> None:
        """The caller must settle the original in this turn."""
        router, cause, may_keep = self._router, forwarding.cause, not self.source.deleted
        overflow = forwarding if may_keep else AS_PUBLISHED
        behind = self._for_room if may_keep and self._for_room else None
        transfer = Transfer(forward.message, forward.route, overflow, behind)
        if transfer.outcome == NO_ROUTE:
            is_kept = forwarding.at_least_once and may_keep
            fate = tap.KEPT if is_kept else tap.DROPPED
            router.strand(forward.message, cause, fate, forward.dead_end, self.source.losses)
            if is_kept:
                self._keep(message, [self._kept_for_route()])
                return
            self.set_aside(message, forward.dead_end, forwarding.keep)
        elif transfer.full is not None:
            if router.tap.on:
                router.tap.stranded(forward.message, cause, tap.KEPT, REFUSED)
            message.partly_routed = message.partly_routed or len(forward.route.sinks) > 1
            self._keep(message, [self._kept_for(sink, forward.message) for sink in transfer.full])
        if transfer.refusing() is not None:
            self.set_aside(message, REFUSED, forwarding.keep)
        if transfer.outcome != WAIT:
            transfer.carry_out(router, was_stored)

    # Keeping those that cannot go

    def kept_lanes(self) -> list[Lane]:
        return [kept.lane for kept in self._all_kept()]

    def _all_kept(self) -> list[Kept]:
        kept: list[Kept] = [] if self._for_route is None else [self._for_route]
        return [*kept, *self._for_room.values(), *self._oversize.values()]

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
        kept = self._among(oversize).get(sink.name)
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
        self._among(oversize)[queue] = kept
        return kept

    def _among(self, oversize: bool) -> dict[str, KeptForRoom]:
        return self._oversize if oversize else self._for_room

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
            # A letter that was kept as at-least-once stays so, even if the strategy has changed.
            forwarding = Forwarding(
                DEAD_LETTER, forwarding.exchange, forwarding.key, True, forwarding.keep
            )
        forward = self.forward(message, forwarding)
        if isinstance(kept, KeptForRoom):
            sink = self._router.by_name.get(kept.queue)
            if sink is not None and (message.partly_routed or sink in forward.route.sinks):
                forward.route.sinks = [sink]
                return self._retry_at(
                    kept, entry, Transfer(forward.message, forward.route, forwarding)
                )
            if message.partly_routed:
                # This copy was for that queue alone, and goes with it as its other messages did.
                self._leave(kept, entry)
                losses, cause = self.source.losses, forwarding.cause
                self._router.strand(forward.message, cause, tap.DROPPED, DELETED, losses)
                return True
        elif not forward.route.sinks:
            return False
        self._leave(kept, entry)
        self.send(message, forward, forwarding, entry.durable)
        return True

    def _retry_at(self, kept: KeptForRoom, entry: Entry, transfer: Transfer) -> bool:
        """The transfer is to the one queue that the message is kept for."""
        message = entry.loaded()
        if transfer.outcome == SENT:
            self._leave(kept, entry)
            transfer.carry_out(self._router, entry.durable)
        elif kept.oversize or not transfer.obstacle().always_refuses(transfer.message):
            kept.wait_for(transfer.room())
            return False
        else:
            self._leave(kept, entry)
            self._keep(message, [self._kept_for(transfer.obstacle(), transfer.message)])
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
        if self.keeping is not None:
            self.set_aside(entry.loaded(), PURGED, self.keeping.keep)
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
                del self._among(kept.oversize)[kept.queue]
                self._context.store.settle(kept.label, 1, 0)
            else:
                self._for_route = None

    def drop_kept(self, reason: str, keeping: Forwarding | None) -> int:
        count = self.kept.count
        for lane in self.kept_lanes():
            if keeping is None:
                lane.purge()
            else:
                for stretch in lane.take_all():
                    self.add_stretch(stretch, reason, keeping)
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
        return count + self.drop_kept(reason, None)
