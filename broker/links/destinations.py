"""Where a link's messages go: into this broker, or to another."""

from collections.abc import Callable
from functools import partial
from typing import Final, final

from leveret.broker.client.channel import Channel
from leveret.broker.client.client import Client
from leveret.broker.client.receipts import NACKED, TAKEN, Receipts
from leveret.broker.core.counters import Traffic
from leveret.broker.core.intake import make_message
from leveret.broker.core.message import Message
from leveret.broker.core.turns import Waiters
from leveret.broker.lanes.entry import Entry
from leveret.broker.links.pump import ALONE, DONE, PENDING, REFUSED, Destination, Pump
from leveret.broker.operations.operations import Operations
from leveret.broker.operations.publisher import Publisher
from leveret.broker.routing.router import AWAITS_SYNC, CROWDED, Route
from leveret.broker.state.alarms import Alarms
from leveret.protocol.errors import AmqpError
from leveret.protocol.properties import USER_ID, get_headers, get_text
from leveret.protocol.strings import address_exchange, address_key

# After a nack, as many messages go one by one, since a queue that was full may soon be again.
_SINGLY_AFTER_NACK: Final = 1000
_STORED_UNITS: Final = 40


def no_route(address: bytes) -> str:
    return f"exchange '{address_exchange(address)}' has no route for key '{address_key(address)}'"


@final
class LocalDestination(Destination):
    """A message from a queue of this broker leaves that in the turn in which it arrives here.

    `on_unroutable` is asked about a message with no route, and says whether to keep it.
    """

    def __init__(
        self,
        pump: Pump,
        operations: Operations,
        alarms: Alarms,
        confirms: bool,
        on_unroutable: Callable[[], bool],
    ) -> None:
        super().__init__(True)
        self.to_one_queue = False  # So a `CC` header must not add others.
        self.trusts_user_id = False
        self._pump = pump
        self._vhost = operations.vhost
        self._context = operations.vhost.context
        self._operations = operations
        self._publisher = Publisher(operations, Traffic(), None)
        self._alarms = alarms
        self._confirms = confirms
        self._on_unroutable = on_unroutable
        self._paused = False
        self._last_tags: dict[int, int] = {}  # By the batch that they wait for.
        self._confirmed_tag = pump.last_tag

    def obstacle(self) -> str:
        reason = self._alarms.reason(self._vhost)
        return f"this broker blocks publishers: {reason}" if reason else ""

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

    def send(self, entry: Entry, address: bytes, header: bytes, is_local: bool) -> int:
        context, publisher = self._context, self._publisher
        try:
            message = self._message(address, header, entry.loaded().body)
            route = publisher.route(message, True)
        except AmqpError as error:
            self._pump.refuse(error.reason, 0)
            return REFUSED
        if self._refuses(message, route):
            return REFUSED
        if is_local:
            # A consumer may have had it already, and must be told so wherever it goes.
            message.redelivered = entry.redelivered
            for sink in route.sinks:
                if sink.durable and entry.durable:
                    sink.moved_in = context.store.batch
        outcome = publisher.send(message, route, False)
        awaits_sync = outcome & AWAITS_SYNC != 0
        self._wait_for(route.crowding() if outcome & CROWDED else None)
        if awaits_sync:
            context.turns.spent += _STORED_UNITS
        if is_local or not self._confirms or not (awaits_sync or self._last_tags):
            return DONE
        return self._after_sync(entry.tag)

    def _message(self, address: bytes, header: bytes, body: bytes) -> Message:
        publisher = self._publisher
        publisher.read_header(header)
        user = self._operations.principal
        # An administrator could give anyone the tag that this otherwise takes.
        if self.trusts_user_id and user.is_administrator():
            message = make_message(
                address, header, publisher.summary, body, self._context.clock.now
            )
        else:
            message = publisher.message(address, header, body)
        if self.to_one_queue:
            message.copies = None
        return message

    def _refuses(self, message: Message, route: Route) -> bool:
        """If one queue would, none gets it, so trying again makes no second copy."""
        if not route.sinks and route.duplicate is None and self._on_unroutable():
            self._pump.refuse(no_route(message.address), 0)
            return True
        for sink in route.sinks:
            if sink.refuses(message):
                self._pump.refuse(f"{self._operations.subject('queue', sink.name)} is full", 0)
                sink.on_room().add(self._pump.retry)
                return True
        return False

    def _wait_for(self, crowded: Waiters | None) -> None:
        if crowded is not None:
            self._paused = True
            crowded.add(self._resume)

    def _after_sync(self, tag: int) -> int:
        store = self._context.store
        batch = store.latest_batch()
        if batch <= store.durable:
            return DONE
        if batch not in self._last_tags:
            store.after_batch(batch, partial(self._synced, batch))
        self._last_tags[batch] = tag
        return PENDING

    def _synced(self, batch: int) -> None:
        last = self._last_tags.pop(batch)
        while self._confirmed_tag < last:
            self._confirmed_tag += 1
            self._pump.confirmed(self._confirmed_tag)


@final
class RemoteDestination(Destination):
    """`on_unroutable` is told of each message that comes back."""

    def __init__(
        self,
        pump: Pump,
        client: Client,
        channel: Channel,
        confirms: bool,
        on_unroutable: Callable[[], bool],
    ) -> None:
        super().__init__(not confirms)
        self._pump = pump
        self._channel = channel
        self._outgoing = channel.outgoing
        self._on_unroutable = on_unroutable
        self._tag_before = pump.last_tag
        self._addresses: dict[int, bytes] = {}  # Of those in flight, by their number.
        self._signers: set[str] = {"guest" if client.uri.user is None else client.uri.user}
        self._on_trial: str | None = None  # The `user_id` of the one message in flight.
        self._clearing = False  # The next message waits until none is in flight.
        self._blocked = ""
        self._is_leveret: bool = client.told("product") == "Leveret"
        client.on_blocked = self._set_blocked
        if confirms:
            channel.receipts = Receipts(self._answered)

    def _set_blocked(self, reason: str) -> None:
        self._blocked = reason
        self._pump.note_change()

    def obstacle(self) -> str:
        return f"the destination blocks publishers: {self._blocked}" if self._blocked else ""

    def has_room(self) -> bool:
        if self._outgoing.congested:
            self._outgoing.on_room.add(self._pump.wake)
            return False
        self._clearing = self._clearing and self._pump.flight.count > 0
        if self._clearing:
            return False
        return not self._blocked and self._on_trial is None and self._channel.failure is None

    def send(self, entry: Entry, address: bytes, header: bytes, is_local: bool) -> int:
        body = entry.loaded().body
        if self._channel.receipts is None:
            self._channel.publish(address, header, body, False)
            return DONE
        signer = get_text(header, USER_ID)
        if signer is not None and signer not in self._signers:
            # A refusal closes the channel, and all that was in flight would arrive twice.
            if self._pump.flight.count:
                self._clearing = True
                return ALONE
            self._on_trial = signer
        number = self._channel.publish(
            address, header, body, self._may_be_returned(address, header)
        )
        self._addresses[number] = address
        return PENDING

    def _may_be_returned(self, address: bytes, header: bytes) -> bool:
        """RabbitMQ's delayed exchange returns even the messages that it keeps."""
        if self._is_leveret or not address[0] or b"x-delay" not in header:
            return True
        return "x-delay" not in get_headers(header)

    def _answered(self, number: int, outcome: int) -> None:
        pump, tag = self._pump, self._tag_before + number
        address = self._addresses.pop(number)
        if self._on_trial is not None:
            self._signers.add(self._on_trial)
            self._on_trial = None
        if outcome == TAKEN:
            pump.confirmed(tag)
        elif outcome == NACKED:
            pump.refuse(
                "the destination refuses a message, as a full queue does", _SINGLY_AFTER_NACK
            )
            pump.give_back(tag)
        else:
            pump.refuse(no_route(address), 0)
            pump.give_back(tag)
            self._on_unroutable()
