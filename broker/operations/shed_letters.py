"""What would become of the messages that new rules shed, all the way. Nothing here changes state.

Each goes through the `Forward` and the `Transfer` that the outbox would make for it. In place of a
queue, those meet an empty one that has its coming rules, and has reserved what it would hold.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import NamedTuple

from leveret.broker.core.counters import CYCLE, MAXLEN
from leveret.broker.core.message import Message
from leveret.broker.core.pacing import Pace
from leveret.broker.operations.browsing import pages_from
from leveret.broker.operations.dead_ends import dead_end_of
from leveret.broker.operations.selecting import cursors_at
from leveret.broker.operations.shedding import Shed, count_shed, lanes_in_order
from leveret.broker.queues.classic import ClassicQueue
from leveret.broker.queues.deaths import dead_letter_of
from leveret.broker.queues.forwarding import Forward, Forwarding
from leveret.broker.queues.queue import Queue
from leveret.broker.queues.rules import Rules
from leveret.broker.routing.router import Router
from leveret.broker.routing.transfer import NO_ROUTE, Transfer
from leveret.broker.state.vhost import VirtualHost

# So much is read for one preview. Further messages are taken to be like their queue's last.
MOST_READ, _MOST_READ_BYTES = 5000, 32 << 20

# Gives the virtual host that has the coming routes of this dead letter.
Routes = Callable[[Forwarding, Message], Awaitable[VirtualHost]]


@dataclass
class Fates:
    """What follows from one queue's new rules, in that queue and in others."""

    dead_lettered: int  # Its messages that would wait somewhere else afterwards.
    dropped: int = 0
    set_aside: int = 0  # Those of the dropped that could be put back, as far as there is room.
    dead_end: str | None = None  # Why the first of its dead letters to be dropped is.
    is_estimate: bool = False


class _Alike(NamedTuple):
    message: Message
    many: int
    is_own: bool  # They began in the queue whose `Fates` are being counted.


class _Future:
    """A queue as it would be, after its own new rules and the dead letters so far."""

    def __init__(self, queue: Queue, rules: Rules, shed: Shed, nowhere: Router) -> None:
        self.queue = queue
        self.rules = rules
        self.own = self.shed = shed  # What its own rules shed, and what has gone in all.
        self.arrivals: deque[_Alike] = deque()
        self.arrived = self.arrived_size = 0
        # Its consumers would take so many at once.
        self.passing = 0 if queue.depth.count or queue.schedule else queue.consumers.room()
        self.stand_in = ClassicQueue(
            queue.context, nowhere, lambda _: None, queue.name, 0, False, False, None, {}
        )
        self.stand_in.rules = rules
        self.stand_in.reserve(
            queue.waiting_count() + queue.removals.held_count() - shed.many,
            queue.waiting_size() + queue.removals.held_size() - shed.size,
        )

    def room_for(self, most: int, size: int) -> int:
        """How many of so many messages it would take before it refuses one."""
        if not self.rules.refuses:
            return most
        is_full_for = self.stand_in.is_full_for
        counts = range(1 - self.passing, most + 1 - self.passing)
        return bisect_left(counts, True, key=lambda n: n > 0 and is_full_for(n, n * size))

    def count_in(self, many: int, size: int) -> None:
        self.arrived += many
        self.arrived_size += many * size
        self.stand_in.reserve(many, many * size)

    def push_out_arrivals(self) -> list[_Alike]:
        """Those that its limit drops, once all that it held before have gone."""
        pushed_out = []
        while self.arrivals and self.rules.sheds(self.arrived, self.arrived_size):
            first = self.arrivals.popleft()
            size = len(first.message.body)
            many = 1 + bisect_left(
                range(1, first.many),
                True,
                key=lambda n: not self.rules.sheds(self.arrived - n, self.arrived_size - n * size),
            )
            self.count_in(-many, size)
            pushed_out.append(first._replace(many=many))
            if many < first.many:
                self.arrivals.appendleft(first._replace(many=first.many - many))
        return pushed_out


class ShedLetters:
    """For one virtual host. The queues that it is asked about share the room of their targets."""

    def __init__(
        self, pace: Pace, vhost: VirtualHost, rules_of: Callable[[Queue], Rules], routes: Routes
    ) -> None:
        self._pace = pace
        self._vhost = vhost
        self._rules_of = rules_of
        self._routes = routes
        self._nowhere = Router(vhost.context, vhost.name, vhost.router.dropped.room)
        self._futures: dict[str, _Future] = {}
        self._read = self._read_bytes = 0
        self._fates = Fates(0)
        self._dying: deque[tuple[_Future, _Alike]] = deque()
        self._crowded: dict[_Future, None] = {}

    async def _future_of(self, queue: Queue) -> _Future:
        """The queue may be one that only the coming routes have."""
        if queue.name not in self._futures:
            real = self._vhost.queues.get(queue.name)
            queue, rules = (queue, queue.rules) if real is None else (real, self._rules_of(real))
            shed = await count_shed(queue, rules)
            self._futures[queue.name] = _Future(queue, rules, shed, self._nowhere)
        return self._futures[queue.name]

    async def fates_of(self, queue: Queue) -> Fates:
        if not queue.waiting_count():
            return Fates(0)
        source = await self._future_of(queue)
        self._fates = Fates(source.own.many)
        await self._shed(source, Shed(0, 0), source.own, True)
        while self._dying or self._crowded:
            if self._dying:
                await self._die(*self._dying.popleft())
            else:
                await self._make_room(self._crowded.popitem()[0])
            if self._pace.is_due():
                await self._pace.pause()
        self._fates.dead_lettered = max(self._fates.dead_lettered, 0)
        return self._fates

    def _drop(self, many: int, is_own: bool, is_kept: bool, why: str | None) -> None:
        fates = self._fates
        fates.dropped += many
        fates.dead_lettered -= many * is_own
        fates.set_aside += many * (is_kept and self._vhost.router.dropped.room.most > 0)
        fates.dead_end = fates.dead_end or why

    def _drop_unrouted(self, future: _Future, many: int, is_own: bool, is_target: bool) -> None:
        """The queue has no dead-letter exchange."""
        why = f"queue '{future.queue.name}' would drop what it cannot hold" if is_target else None
        self._drop(many, is_own, future.rules.keeping is not None, why)

    async def _shed(self, future: _Future, before: Shed, after: Shed, is_own: bool) -> None:
        """Messages that really wait in the queue."""
        many, size = after.many - before.many, after.size - before.size
        if many <= 0:
            return
        if future.rules.dead_letters is None:
            self._drop_unrouted(future, many, is_own, not is_own)
            return
        last = None
        async for last in self._messages(future.queue, before.many, after):
            self._dying.append((future, _Alike(last, 1, is_own)))
            many, size = many - 1, size - len(last.body)
            self._read, self._read_bytes = self._read + 1, self._read_bytes + last.cost()
            if not many or self._read >= MOST_READ or self._read_bytes >= _MOST_READ_BYTES:
                break
        if many and last is not None:
            usual = last.resent(last.address, last.header, last.stored_at)
            usual.body = bytes(max(size // many, 0))
            self._dying.append((future, _Alike(usual, many, is_own)))
            self._fates.is_estimate = True

    async def _messages(self, queue: Queue, place: int, shed: Shed) -> AsyncIterator[Message]:
        """Those that are shed, from this place in the queue on."""
        for cursor in cursors_at(lanes_in_order(queue), place, ""):
            async for _, entries in pages_from([cursor]):
                for entry in entries:
                    if place >= shed.over_limit and entry.stored_at > shed.too_old:
                        cursor.narrow(0, 0)
                        break
                    place += 1
                    yield entry.loaded()

    async def _make_room(self, future: _Future) -> None:
        queue, before = future.queue, future.shed
        if before.many < queue.waiting_count():
            future.shed = await count_shed(queue, future.rules, future.arrived, future.arrived_size)
            await self._shed(future, before, future.shed, False)
        self._dying += [(future, each) for each in future.push_out_arrivals()]

    async def _die(self, source: _Future, alike: _Alike) -> None:
        forwarding, now = source.rules.dead_letters, self._vhost.context.clock.now
        if forwarding is None:
            self._drop_unrouted(source, alike.many, alike.is_own, True)
            return
        letter = dead_letter_of(alike.message, source.queue.name, MAXLEN, now)
        routes = await self._routes(forwarding, letter)
        forward = Forward(routes.router, letter, forwarding, now)
        message, route, targets = forward.message, forward.route, list[_Future]()
        async for at, sink in self._pace.over(list(enumerate(route.sinks))):
            if isinstance(sink, Queue) and not sink.is_replayable():
                targets.append(await self._future_of(sink))
                route.sinks[at] = targets[-1].stand_in
        left, is_kept = alike.many, forwarding.keep > 0
        while left:  # Each round ends where another queue gets full.
            transfer = Transfer(message, route, forwarding)
            if transfer.outcome == NO_ROUTE:
                if not forwarding.at_least_once:
                    why = self._fates.dead_end or _why_no_route(routes, source, forward)
                    self._drop(left, alike.is_own, is_kept, why)
                return
            rooms = [target.room_for(left, len(message.body)) for target in targets]
            step = _Alike(message, min(filter(None, rooms), default=left), alike.is_own)
            if (full := transfer.refusing()) is not None:
                self._drop(step.many, step.is_own, is_kept, f"queue '{full.name}' would be full")
            async for target, room in self._pace.over(zip(targets, rooms, strict=True)):
                if room:
                    self._arrive(target, step)
                elif target.stand_in.dead_letters_refused() and not forwarding.at_least_once:
                    self._dying.append((target, step))
            left -= step.many

    def _arrive(self, target: _Future, alike: _Alike) -> None:
        passing = min(target.passing, alike.many)
        target.passing -= passing
        if not (staying := alike._replace(many=alike.many - passing)).many:
            return
        if not target.rules.ttl:
            self._dying.append((target, staying))
            return
        target.arrivals.append(staying)
        target.count_in(staying.many, len(alike.message.body))
        self._crowded[target] = None


def _why_no_route(routes: VirtualHost, source: _Future, forward: Forward) -> str:
    """It names no message's key, since reading that takes a permission."""
    if forward.dead_end == CYCLE:
        return "they would come back to a queue in which they have died"
    assert source.rules.dead_letters is not None
    known = dead_end_of(routes, source.queue, source.rules.dead_letters)
    return "no binding matches some of them" if known is None else known.text
