"""Finds a message's queues, through any number of exchanges, and puts it in them."""

from collections import defaultdict, deque
from typing import Final, final

from leveret.broker.core.context import Context
from leveret.broker.core.counters import DUPLICATE, Losses, Tally
from leveret.broker.core.flows import Inflow
from leveret.broker.core.intake import restart_expiry
from leveret.broker.core.message import Message
from leveret.broker.core.party import NOBODY
from leveret.broker.core.turns import Waiters
from leveret.broker.lanes.deduplication import SeenIds
from leveret.broker.lanes.dropped import DroppedMessages, DroppedRoom
from leveret.broker.routing.exchange import Exchange
from leveret.broker.routing.matchers import FanoutMatcher, Matcher
from leveret.broker.routing.recent_history import RecentHistory
from leveret.broker.routing.resources import (
    IGNORE,
    KEEP,
    PERSIST,
    REFUSE,
    SELF_PERSIST,
    SPILL,
    Binding,
    Resource,
    Sink,
)
from leveret.broker.routing.tap import DROPPED, KEPT, RETURNED, Tap
from leveret.protocol.properties import get_headers
from leveret.protocol.strings import address_key, clip
from leveret.protocol.tables import to_python

# What `Router.send` reports, as flags.
NACKED: Final = 1
AWAITS_SYNC: Final = 2
UNROUTED: Final = 4
CROWDED: Final = 8  # The sender may have to wait for `Route.crowding`.

# Why a message is routed, in the words of the history that tests read.
PUBLISH: Final = "publish"
DEAD_LETTER: Final = "dead-letter"
DELAY: Final = "delay"
MOVE: Final = "move"
LINK: Final = "link"
HISTORY: Final = "recent-history"
RETAINED: Final = "retained"
TRACE: Final = "trace"
EVENT: Final = "event"
SET_ASIDE: Final = "set-aside"  # Such a message is not routed, but kept among the dropped ones.

# Later than this, a due time would not fit the log's 62 bits. It is over 30,000 years.
_LONGEST_DELAY_MS: Final = 10**15

RECENT_UNROUTABLE: Final = 100
_SHARED_COPY_UNITS: Final = 3


@final
class Unroutable:
    """A message that reached no queue. Its body is not kept."""

    def __init__(
        self, at: int, message: Message, cause: str, fate: str, reason: str, user: str
    ) -> None:
        self.at = at
        self.address = message.address
        self.header = message.header
        self.size = len(message.body)
        self.cause = cause
        self.returned = fate == RETURNED
        self.user = user
        self.reason = reason
        self.is_kept = fate == KEPT  # In its outbox, until it has a route.
        # For a dead letter, the queues that it may not return to.
        death = message.death
        self.trail = death.trail if death is not None and cause == DEAD_LETTER else []


def delay_ms(message: Message) -> int:
    """What the `x-delay` header asks for, or 0."""
    field = get_headers(message.header).get("x-delay")
    value = None if field is None else to_python(field)
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return 0
    try:
        return min(max(int(value), 0), _LONGEST_DELAY_MS)
    except (ValueError, OverflowError):
        return 0


@final
class Route:
    def __init__(self, exchange: Exchange, cause: str) -> None:
        self.exchange = exchange
        self.inlet = exchange.inlet
        self.cause = cause
        self.sender = NOBODY
        self.sinks: list[Sink] = []
        # If so, the route holds for the next message with this address too.
        self.by_key_alone = True
        self.duplicate: Exchange | None = None  # One on the way that has seen the message before.
        self.promised = False  # The sinks have said that they take the message.
        # If it is from the log: the names of its queues that have been declared again since.
        self.replaced: list[str] | None = None
        # Of the exchanges on the way that keep the message, or its id, once it is sent.
        self.recorders: list[SeenIds | RecentHistory] | None = None

    def add_recorder(self, recorder: SeenIds | RecentHistory) -> None:
        self.recorders = [*(self.recorders or []), recorder]

    def crowding(self) -> Waiters | None:
        for sink in self.sinks:
            if (waiters := sink.crowding()) is not None:
                return waiters
        return None

    def may_be_duplicate_at(self, exchange: Exchange) -> bool:
        """A dead letter is no duplicate of what it was, nor is a message that ends its delay."""
        return self.cause != DEAD_LETTER and not (self.cause == DELAY and exchange is self.exchange)


@final
class Router:
    """One virtual host's router. Finding a route changes nothing."""

    def __init__(self, context: Context, vhost: str, room: DroppedRoom) -> None:
        self.vhost = vhost
        self.exchanges: dict[str, Exchange] = {}
        # What the default exchange reaches: queues, and consumers of direct replies.
        self.by_name: dict[str, Sink] = {}
        self.unroutable: deque[Unroutable] = deque(maxlen=RECENT_UNROUTABLE)
        self.dropped = DroppedMessages(context, vhost, room)
        # Of all its queues and of all its exchanges, the deleted ones too.
        self.queue_losses = Losses()
        self.exchange_losses = Losses()
        self.tallies: defaultdict[str, Tally] = defaultdict(Tally)  # By protocol.
        self.tap = Tap(context.settings.keeps_history)
        self._context = context
        self._stamp = 0
        self._has_ranks = False

    def set_name(self, name: str, sink: Sink | None) -> None:
        """Let the default exchange reach a sink by this name, or no longer."""
        if sink is None:
            del self.by_name[name]
        else:
            self.by_name[name] = sink
        self._context.changed()

    def rank(self, higher: Sink, lower: Sink) -> None:
        """From now on a message that is routed to both goes only to the higher."""
        if lower.outranked_by is not higher:
            lower.outranked_by, self._has_ranks = higher, True
            self._context.changed()

    def _is_outranked(self, sink: Sink) -> bool:
        return sink.outranked_by is not None and sink.outranked_by.stamp == self._stamp

    def exchange_or_dead_end(self, name: str) -> Exchange:
        """One that does not exist routes like one with no bindings."""
        return self.exchanges.get(name) or Exchange(
            clip(name), "fanout", False, False, False, {}, 0, self.exchange_losses
        )

    def strand(
        self, message: Message, cause: str, fate: str, reason: str, loser: Losses, user: str = ""
    ) -> None:
        """List a message that reaches no queue. If it is dropped, `loser` counts that."""
        now = self._context.clock.now
        self.unroutable.append(Unroutable(now, message, cause, fate, reason, user))
        if fate == DROPPED:
            loser.drop(reason)
        if self.tap.on:
            self.tap.stranded(message, cause, fate, reason)

    def route(self, exchange: Exchange, message: Message, mandatory: bool, cause: str) -> Route:
        route = self.trace(exchange, message, cause, True, None)
        if mandatory and not route.by_key_alone:
            # A delayed message is worth holding only if it has somewhere to go.
            held = [sink for sink in route.sinks if self._is_holder(sink)]
            if held and not self.trace(exchange, message, cause, False, None).sinks:
                route.sinks = []
        return route

    def _is_holder(self, sink: Sink) -> bool:
        exchange = self.exchanges.get(sink.name)
        return exchange is not None and exchange.delays is sink

    def trace(
        self,
        exchange: Exchange,
        message: Message,
        cause: str,
        delaying: bool,
        steps: list[tuple[Exchange, list[Binding]]] | None,
    ) -> Route:
        """`steps` gets each exchange that was asked, and its bindings that matched."""
        route = Route(exchange, cause)
        key = address_key(message.address)
        copies = message.copies
        route.by_key_alone = copies is None
        self._stamp += 1
        if not exchange.name:
            self._reach_by_name(key, route)
            for copy in copies or []:
                self._reach_by_name(copy, route)
            return route
        exchange.stamp = self._stamp
        pending: list[Exchange] = []
        while True:
            if self._passes(exchange, message, delaying, route):
                found = _matching(exchange.matcher, key, message)
                if exchange.matcher.reads_message:
                    route.by_key_alone = False
                    if exchange.history is not None:
                        route.add_recorder(exchange.history)
                for binding in found:
                    self._reach(binding.destination, route, pending)
                if not found and exchange.alternate:
                    self._reach(self.exchanges.get(exchange.alternate), route, pending)
                if steps is not None:
                    steps.append((exchange, found))
            if not pending:
                if self._has_ranks and len(route.sinks) > 1:
                    route.sinks = [sink for sink in route.sinks if not self._is_outranked(sink)]
                return route
            exchange = pending.pop()

    def _passes(self, exchange: Exchange, message: Message, delaying: bool, route: Route) -> bool:
        """Whether the message gets as far as this exchange's bindings now."""
        if exchange.seen is not None and route.may_be_duplicate_at(exchange):
            route.by_key_alone = False
            if exchange.seen.has(message):
                route.duplicate = exchange
                return False
            route.add_recorder(exchange.seen)
        if exchange.delays is not None:
            route.by_key_alone = False
            if delaying and delay_ms(message):
                route.sinks.append(exchange.delays)
                return False
        return True

    def _reach_by_name(self, name: str, route: Route) -> None:
        sink = self.by_name.get(name)
        if sink is not None and sink.stamp != self._stamp:
            sink.stamp = self._stamp
            route.sinks.append(sink)

    def _reach(self, found: Resource | None, route: Route, pending: list[Exchange]) -> None:
        if found is not None and found.stamp != self._stamp:
            found.stamp = self._stamp
            if isinstance(found, Exchange):
                pending.append(found)
            elif isinstance(found, Sink):
                route.sinks.append(found)

    def send(self, message: Message, route: Route) -> int:
        """Put the message in its sinks, and in the log once for all that need it there."""
        self._context.turns.spent += len(route.sinks)
        is_tapped = self.tap.on
        if is_tapped:
            self.tap.sending(message, route.cause, route.sinks, route.sender)
        outcome = 0
        if route.duplicate is not None:
            route.duplicate.losses.drop(DUPLICATE)
            # The confirm also stands for the first copy, which may still be on its way to the disk.
            outcome = AWAITS_SYNC
        elif not route.sinks:
            outcome = UNROUTED
        persisted: list[Sink] | None = None
        spilled: list[Sink] | None = None
        declined: list[Sink] | None = None
        # Copies that are likely to be evicted are better stored now, once for all their queues.
        is_heavy = len(route.sinks) > 1 and not self._context.memory.has_ample_room(
            len(route.sinks) * message.cost()
        )
        for sink in route.sinks:
            if sink.inflow is None and sink.is_queue:
                sink.inflow = Inflow(sink.name)
            if sink.inflow is not None:
                sink.inflow.add(route.inlet, self._context.flows)
            verdict = sink.admit(message, route.promised)
            if is_heavy and verdict == KEEP and sink.is_queue:
                verdict = SPILL
            if verdict == KEEP:
                if sink.put(message, 0):
                    outcome |= CROWDED
            elif verdict == PERSIST:
                persisted = _with(persisted, sink)
            elif verdict == SPILL:
                spilled = _with(spilled, sink)
            elif verdict == REFUSE:
                outcome |= NACKED | CROWDED
                declined = _with(declined, sink)
            elif verdict == IGNORE:
                outcome |= AWAITS_SYNC
                declined = _with(declined, sink)
            elif verdict == SELF_PERSIST:
                sink.put(message, 0)
                outcome |= AWAITS_SYNC
        if persisted is not None:
            outcome |= self._store(message, persisted, True) | AWAITS_SYNC
        if spilled is not None:
            outcome |= self._store(message, spilled, False)
        # A message that was refused or had no route may be sent again, and is no duplicate then.
        if route.recorders is not None and not outcome & NACKED:
            for recorder in route.recorders:
                if isinstance(recorder, RecentHistory):
                    outcome |= AWAITS_SYNC if recorder.note(message) else 0
                elif route.sinks:
                    recorder.note(message)
        if is_tapped:
            if self._context.shared.on_sent is not None:
                self._context.shared.on_sent(self.vhost, message, route, outcome, declined)
            self.tap.sent(message, declined, route.duplicate is not None)
        return outcome

    def replay(self, source: Exchange, history: RecentHistory, destination: Resource) -> None:
        """Send the history to what has just been bound. Each message's TTL begins anew."""
        now = self._context.clock.now
        # The way on may lead back to this history.
        for old in list(history.messages):
            message = old.resent(old.address, old.header, now)
            restart_expiry(message, now)
            route = Route(source, HISTORY)
            if isinstance(destination, Exchange):
                route = self.route(destination, message, False, HISTORY)
            elif isinstance(destination, Sink):
                route.sinks.append(destination)
            self.send(message, route)

    def hold_deliveries(self, route: Route) -> None:
        """For a message whose stored original is settled in this turn.

        Its queues deliver only once that is durable. Or a crash would bring the original back, and
        the message would be delivered again as if it were new.
        """
        for sink in route.sinks:
            sink.moved_in = self._context.store.batch

    def _store(self, message: Message, sinks: list[Sink], persistent: bool) -> int:
        """Returns `CROWDED` or 0."""
        store = self._context.store
        envelope, body = message.envelope(), message.body
        stored_at, deadline = message.stored_at, message.deadline
        if len(sinks) == 1:
            sink = sinks[0]
            lane = sink.lane_for(message)
            position = store.append(lane, envelope, body, stored_at, deadline, persistent)
            return CROWDED if sink.put(message, position) else 0
        lanes = [sink.lane_for(message) for sink in sinks]
        self._context.turns.spent += _SHARED_COPY_UNITS * len(sinks)
        positions = store.append_shared(lanes, envelope, body, stored_at, deadline, persistent)
        outcome = 0
        for which in range(len(sinks)):
            if sinks[which].put(message, positions[which]):
                outcome = CROWDED
        return outcome


def _matching(matcher: Matcher, key: str, message: Message) -> list[Binding]:
    found: list[Binding] = []
    matcher.match(key, message, found)
    if message.copies is None or matcher.reads_message or isinstance(matcher, FanoutMatcher):
        return found
    distinct = set(found)
    for copy in message.copies:
        more: list[Binding] = []
        matcher.match(copy, message, more)
        if not distinct.issuperset(more):
            found += [binding for binding in more if binding not in distinct]
            distinct.update(more)
    return found


def _with(sinks: list[Sink] | None, sink: Sink) -> list[Sink]:
    if sinks is None:
        return [sink]
    sinks.append(sink)
    return sinks
