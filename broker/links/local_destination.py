"""A link's messages as they enter this broker."""

from collections.abc import Callable
from typing import Final, final

from leveret.broker.access.principal import Undecided
from leveret.broker.core.counters import Traffic
from leveret.broker.core.turns import Waiters
from leveret.broker.lanes.entry import Entry
from leveret.broker.links.pump import DONE, PENDING, REFUSED, UNROUTABLE, Destination, Pump, Source
from leveret.broker.links.rewriting import no_route
from leveret.broker.operations.operations import Operations
from leveret.broker.operations.publisher import Publisher
from leveret.broker.routing.router import AWAITS_SYNC, CROWDED, UNROUTED, Route
from leveret.broker.routing.transfer import NO_ROUTE, WAIT, WHOLE, Transfer
from leveret.broker.sessions.confirms import Confirms
from leveret.broker.state.alarms import Alarms
from leveret.protocol.errors import AmqpError
from leveret.storage.records import NEVER

_STORED_UNITS: Final = 40


@final
class LocalDestination(Destination):
    """A message from a queue of this broker leaves that in the turn in which it arrives here.

    `on_missing` is told when a message waits because it has nowhere to go.
    """

    def __init__(
        self,
        pump: Pump,
        operations: Operations,
        alarms: Alarms,
        confirms: bool,
        on_missing: Callable[[], None],
    ) -> None:
        super().__init__(True)
        self._pump = pump
        self._vhost = operations.vhost
        self._context = context = operations.vhost.context
        self._operations = operations
        self._publisher = Publisher(operations, Traffic(), None)
        self._alarms = alarms
        self._on_missing = on_missing
        self._paused = False
        self._confirms: Confirms | None = None
        if confirms:
            later = context.turns.defer
            self._confirms = Confirms(context.store, Traffic(), Traffic(), later, self._confirmed)
        self._confirmed_tag = pump.last_tag

    def obstacle(self) -> str:
        reason = self._alarms.reason(self._vhost)
        return f"this broker blocks publishers: {reason}" if reason else ""

    def awaited(self) -> str:
        return "this broker's disk, a crowded queue or a login back end does not keep up"

    def has_room(self) -> bool:
        if self._paused or self._alarms.raised or self._vhost.blocked:
            return False
        if self._context.store.is_backlogged():
            self._paused = True
            self._context.turns.when_room(self._resume)
        return not self._paused

    def _resume(self) -> None:
        self._paused = False
        self._pump.wake()

    def send(self, source: Source, entry: Entry, address: bytes, header: bytes) -> int:
        pump, publisher = self._pump, self._publisher
        try:
            publisher.read_header(header)
            if publisher.summary.user_id_at:
                # An administrator could give anyone the tag that this otherwise takes.
                publisher.trusts_user_id = self._operations.principal.is_administrator()
            message = publisher.message(address, header, entry.loaded().body)
            if pump.rewriter.names_queue:
                message.copies = None  # A `CC` header must not add other queues.
            route = publisher.route(message, True)
        except Undecided as undecided:
            self._paused = True
            undecided.when_decided(self._resume)
            return REFUSED
        except AmqpError as error:
            pump.refuse(error.reason)
            return REFUSED
        if pump.remaining == NEVER and source.is_fed_by(route):
            pump.refuse("a message would return to the queue that it came from, for ever")
            return REFUSED
        transfer = Transfer(message, route, WHOLE)
        if transfer.outcome == WAIT:
            pump.refuse(f"{self._operations.subject('queue', transfer.obstacle().name)} is full")
            transfer.room().add(pump.retry)
            return REFUSED
        if transfer.outcome == NO_ROUTE and self._is_missing(route, address):
            pump.refuse(no_route(address))
            self._on_missing()
            return REFUSED
        if source.is_local:
            # A consumer may have had it already, and must be told so wherever it goes.
            message.redelivered = entry.redelivered
            if source.is_stored(entry):
                self._vhost.router.hold_deliveries(route)
        outcome = publisher.send(message, route, False)
        if outcome & CROWDED:
            self._wait_for(route.crowding())
        if outcome & AWAITS_SYNC:
            self._context.turns.spent += _STORED_UNITS
        confirms = self._confirms
        if outcome & UNROUTED:
            return UNROUTABLE
        if source.is_local or confirms is None or not (outcome & AWAITS_SYNC or pump.in_flight()):
            return DONE
        confirms.add(outcome)
        return PENDING

    def _is_missing(self, route: Route, address: bytes) -> bool:
        """Whether it is the destination that is not there, and not a message that fits nowhere."""
        all_go_this_way = self._pump.rewriter.is_fixed() and route.by_key_alone
        return all_go_this_way or not route.exchange.rules_out(address)

    def _wait_for(self, crowded: Waiters | None) -> None:
        if crowded is not None:
            self._paused = True
            crowded.add(self._resume)

    def _confirmed(self, number: int, accepted: bool, count: int) -> None:
        for _ in range(count):
            self._confirmed_tag += 1
            self._pump.confirmed(self._confirmed_tag)
