"""What comes once per message on an MQTT connection: publishes, deliveries and their answers."""

from collections.abc import Callable
from typing import Final, final

from leveret.broker.core.clock import SECOND
from leveret.broker.core.counters import MQTT_VERSIONS, REFUSED
from leveret.broker.core.message import Message
from leveret.broker.core.turns import Waiters
from leveret.broker.mqtt.clients import Client, Clients
from leveret.broker.mqtt.filters import Filters, hides_dollars
from leveret.broker.mqtt.flights import Flights
from leveret.broker.mqtt.messages import COPY, Mapping, flags_of, seconds_left
from leveret.broker.operations.operations import Operations
from leveret.broker.routing.router import AWAITS_SYNC, CROWDED, NACKED, UNROUTED, Route
from leveret.broker.routing.transfer import WAIT, WHOLE, Transfer
from leveret.broker.sessions.channel import Channel
from leveret.broker.sessions.deliveries import ACK, REJECT
from leveret.broker.sessions.output import Output
from leveret.broker.state.retained import key_in
from leveret.broker.state.vhost import VirtualHost
from leveret.protocol.errors import AmqpError, Code
from leveret.protocol.mqtt.codes import (
    ADMINISTRATIVE_ACTION,
    BAD_ALIAS,
    DUP,
    FAILED,
    NO_SUBSCRIBERS,
    NOT_AUTHORIZED,
    PUBACK,
    PUBCOMP,
    PUBREC,
    PUBREL,
    QUOTA_EXCEEDED,
    RECEIVE_MAXIMUM_EXCEEDED,
    RETAIN,
    SUCCESS,
    UNKNOWN_PACKET_ID,
    V5,
)
from leveret.protocol.mqtt.errors import MqttError, malformed, protocol_error
from leveret.protocol.mqtt.fields import Fields
from leveret.protocol.mqtt.properties import (
    ALIAS,
    IN_PUBLISH,
    MESSAGE_EXPIRY,
    SUBSCRIPTION_ID,
    decode_properties,
    encode_number,
)
from leveret.protocol.mqtt.requests import Options
from leveret.protocol.mqtt.writer import PacketWriter
from leveret.protocol.properties import with_body_size
from leveret.storage.records import NEVER

# The consumers of a client's own two queues. That of a shared one has the queue's name.
TAGS: Final = ("mqtt-qos0", "mqtt-qos1")
# How many publishes with QoS 2 a client of version 5 may leave unreleased.
MOST_RECEIVED: Final = 8192

_QOS_0_TAG: Final = b"\x09mqtt-qos0"
_QOS_1_TAG: Final = b"\x09mqtt-qos1"
_DOLLAR: Final = 0x24
_NOTHING_OWED: Final[list[int]] = []  # Shared by all that have not published yet.


@final
class MqttChannel(Channel):
    """`window` is how many deliveries may await an answer."""

    def __init__(
        self,
        operations: Operations,
        output: Output,
        on_error: Callable[[Channel, AmqpError], None],
        writer: PacketWriter,
        mapping: Mapping,
        window: int,
        most_aliases: int,
    ) -> None:
        super().__init__(1, operations, output, on_error, MQTT_VERSIONS[writer.version], False)
        self.deliveries.prefetch, self.deliveries.shared_prefetch = window, 0
        self._filters: Filters | None = None
        self.shares: dict[bytes, tuple[str, Options]] | None = None  # Their keys, by consumer.
        self._vhost: VirtualHost = operations.vhost
        self._writer = writer
        self._mapping = mapping
        self._window = window
        self._flights: Flights | None = None
        # The last publish, which the next is mostly like.
        self._flags = -1
        self._size = 0
        self._holds_until = NEVER  # The header of a message that expires has the time in it.
        self._block = self._header = self._mqtt = self._topic = self._address = b""
        self._alias = 0
        self._aliases: dict[int, bytes] | None = None
        # Of each publish that awaits its answer: the reason, the kind of answer and the packet id.
        self._owed: list[int] = _NOTHING_OWED
        self._answered = 0
        # The last delivery.
        self._sent_address = self._sent_topic = b""
        self._most_aliases = most_aliases
        self._sent_aliases: dict[bytes, int] | None = None
        self._has_answers = False
        # Deliveries that the client will not answer, each with its verdict in the two low bits.
        self._finished: list[int] | None = None

    def attach(self, clients: Clients, client: Client) -> None:
        self._clients = clients
        self._client = client
        client.protocol = self.protocol

    def resume(self) -> None:
        """After the CONNACK."""
        flights = self._flights = self._client.flights
        if flights is not None:
            flights.resume(self.context.store)
            for packet_id in flights.released:
                self._answer_durably(PUBREL, packet_id, SUCCESS)
            self._measure_window(flights)

    def filters(self) -> Filters:
        if self._filters is None:
            self._filters = Filters()
            for queue in self._clients.queues_of(self._client.id):
                for binding in queue.inbound:
                    if binding.source.name == self.context.settings.mqtt_exchange:
                        self._filters.put(binding)
        return self._filters

    def spare_filters(self) -> None:
        """A few plain ones are quickly found again, and most clients have no others."""
        if self._filters is not None and self._filters.is_little():
            self._filters = None

    def _has_marks(self) -> bool:
        return self._filters is not None and self._filters.marking > 0

    def _open_flights(self) -> Flights:
        if self._flights is None:
            self._flights = self._clients.flights_of(self._client)
        return self._flights

    def _answer_durably(self, kind: int, packet_id: int, reason: int) -> None:
        if self._open_flights().is_lasting:
            self.output.hold_for(self.context.store.latest_batch())
        self._writer.answer(kind, packet_id, reason)
        self.output.wrote()

    # The client's publishes

    def take_publish(self, head: int, fields: Fields) -> Waiters | None:
        """Returns as `Channel.publish` does. If it raises AmqpError, nothing has been sent."""
        qos = head >> 1 & 3
        topic = fields.binary()
        packet_id = fields.packet_id() if qos else 0
        block = fields.block() if self._writer.version == V5 else b""
        body = fields.rest()
        if (
            head & 7 != self._flags
            or block != self._block
            or (block and self.context.clock.now >= self._holds_until)
        ):
            self._describe(head & 7, block, len(body))
        elif len(body) != self._size:
            self._set_header(with_body_size(self._header, len(body)), len(body))
        if self._alias:
            topic = self._resolve_alias(topic)
        if topic != self._topic or not topic:
            self._address = self._mapping.address_of(topic)
            self._topic = topic
        self.stored = False
        if qos == 2 and self._is_repeat(packet_id):
            self._owe(qos, packet_id, SUCCESS, AWAITS_SYNC)
            return None
        message = self.publisher.message(self._address, self._header, body)
        message.mqtt = self._mqtt
        route = self.publisher.route(message, False)
        if self._filters is not None and self._filters.not_local:
            self._leave_out_own(message, route)
        if qos == 2 or head & RETAIN:
            outcome = self._offer_with_care(message, route, qos, packet_id)
        else:
            outcome = self.offer(message, route, False, qos != 0)
        if qos:
            reason = NO_SUBSCRIBERS if outcome & UNROUTED else SUCCESS
            self._owe(qos, packet_id, QUOTA_EXCEEDED if outcome & NACKED else reason, outcome)
        return route.crowding() if outcome & CROWDED else None

    def _describe(self, flags: int, block: bytes, size: int) -> None:
        if flags >> 1 == 3:
            raise malformed("there is no QoS 3")
        self._mapping.check_size(block)
        properties = decode_properties(block, IN_PUBLISH)
        alias, most = properties.numbers.get(ALIAS, -1), self.context.settings.mqtt_max_aliases
        if alias == 0 or alias > most:
            raise MqttError(BAD_ALIAS, f"topic alias {alias} is not between 1 and {most}")
        second = self.context.clock.now // SECOND
        header, self._mqtt = self._mapping.describe(flags, size, properties, second)
        self._holds_until = (second + 1) * SECOND if MESSAGE_EXPIRY in properties.numbers else NEVER
        if self._flags < 0:
            self.open_publisher()
        self._set_header(header, size)
        self._flags, self._block, self._alias = flags, block, max(alias, 0)
        self.context.turns.spent += 10 + (len(block) >> 2)

    def _set_header(self, header: bytes, size: int) -> None:
        self.publisher.read_header(header)
        self._header, self._size = header, size

    def _resolve_alias(self, topic: bytes) -> bytes:
        aliases = self._aliases = self._aliases or {}
        if topic:
            self._mapping.address_of(topic)
            aliases[self._alias] = topic
        elif self._alias not in aliases:
            raise protocol_error(f"topic alias {self._alias} has not been set")
        return aliases[self._alias]

    def _is_repeat(self, packet_id: int) -> bool:
        received = self._open_flights().received
        if packet_id in received:
            return True
        if len(received) >= MOST_RECEIVED and self._writer.version == V5:
            text = f"more than {MOST_RECEIVED} publishes with QoS 2 are not released"
            raise MqttError(RECEIVE_MAXIMUM_EXCEEDED, text)
        return False

    def _leave_out_own(self, message: Message, route: Route) -> None:
        """The route is remembered, which is right until the bindings change."""
        matched = self.filters().matching(message)
        if matched and all(options.no_local for options in matched):
            own = self._clients.queues_of(self._client.id)
            route.sinks = [sink for sink in route.sinks if sink not in own]

    def _offer_with_care(self, message: Message, route: Route, qos: int, packet_id: int) -> int:
        """For a message that is retained, or must arrive exactly once."""
        retained = self._vhost.retained if flags_of(message) & RETAIN else None
        if qos and retained is not None and not retained.has_room_for(message):
            return NACKED
        # The client may send a refused message again, so no queue may have had it.
        if qos == 2 and (transfer := Transfer(message, route, WHOLE)).outcome == WAIT:
            transfer.obstacle().losses.drop(REFUSED)
            return NACKED
        is_noted = qos == 2 and self._open_flights().is_lasting
        if is_noted:
            self._vhost.router.hold_deliveries(route)  # Until the note is there to stop a repeat.
        outcome = self.offer(message, route, False, qos != 0)
        if outcome & NACKED and qos:
            return outcome
        if retained is not None:
            retained.offer(message)
        if qos == 2:
            self._open_flights().receive(packet_id)
        if is_noted or retained is not None:
            self.stored = True
            outcome |= AWAITS_SYNC
        return outcome

    def refuse_publish(self, head: int, fields: Fields) -> None:
        """Answer one that the client has no right to."""
        self.stored = False
        if head & 6:
            fields.binary()
            self._owe(head >> 1 & 3, fields.packet_id(), NOT_AUTHORIZED, 0)

    def _owe(self, qos: int, packet_id: int, reason: int, outcome: int) -> None:
        if self.confirms is None:
            self.use_confirms()
            self._owed = []
        assert self.confirms is not None
        self._owed.append(reason << 20 | (PUBACK if qos == 1 else PUBREC) << 16 | packet_id)
        self.confirms.add(outcome)

    def write_confirm(self, tag: int, accepted: bool, multiple: bool) -> None:
        count, self._answered = tag - self._answered, tag
        # Before version 5 an answer can only say yes.
        if accepted or self._writer.version == V5:
            for at in range(count):
                owed = self._owed[at]
                self._writer.answer(owed >> 16 & 0xF, owed & 0xFFFF, owed >> 20)
        del self._owed[:count]

    def take_release(self, packet_id: int) -> None:
        is_known = self._open_flights().forget_received(packet_id)
        self._answer_durably(PUBCOMP, packet_id, SUCCESS if is_known else UNKNOWN_PACKET_ID)

    # Deliveries

    def write_delivery(
        self, consumer: bytes, tag: int, redelivered: bool, message: Message, header: bytes
    ) -> None:
        if message.address is not self._sent_address:
            if message.address != self._sent_address:
                self._sent_topic = self._mapping.topics.topic_of(key_in(message))
            self._sent_address = message.address
        flags = flags_of(message)
        qos = flags >> 1 & 3
        is_dollar = self._sent_topic[0] == _DOLLAR
        is_shared = False
        is_awaited = consumer != _QOS_0_TAG
        if is_awaited and consumer != _QOS_1_TAG and self.shares is not None:
            key, options = self.shares[consumer]
            is_shared, is_awaited = True, options.qos > 0
            matched = None if is_dollar and hides_dollars(key) else [options]
        elif flags & COPY:
            self._send_out(tag, is_awaited, False, flags & 7, redelivered, message, header, b"")
            return
        elif self._has_marks() or is_dollar or (qos == 2 and is_awaited):
            matched = self.filters().matching(message)
        else:
            self._send_out(tag, is_awaited, False, flags & 6, redelivered, message, header, b"")
            return
        if matched is None:
            self._finish_later(tag, is_awaited, ACK)
            return
        granted, retain, identifiers = 0 if matched else 1, 0, b""
        for each in matched:
            granted = max(granted, each.qos)
            retain |= flags & RETAIN if each.retain_as_published else 0
            if each.identifier:
                identifiers += encode_number(SUBSCRIPTION_ID, each.identifier)
        flags = min(qos, granted) << 1 | retain
        self._send_out(tag, is_awaited, is_shared, flags, redelivered, message, header, identifiers)

    def _send_out(
        self,
        tag: int,
        is_awaited: bool,
        is_shared: bool,
        flags: int,
        redelivered: bool,
        message: Message,
        header: bytes,
        properties: bytes,
    ) -> None:
        """`is_awaited` says whether its queue awaits an answer."""
        if not is_awaited or not flags & 6:
            is_sent = self._write(flags & RETAIN, 0, message, header, properties)
            self._finish_later(tag, is_awaited, ACK if is_sent else REJECT)
            return
        flights = self._open_flights()
        # What a member of a group has not answered goes to any member.
        position = 0 if is_shared else self.deliveries.last_position
        packet_id = flights.earlier_id(position)
        if packet_id:
            flags = flags & RETAIN | flights.qos_of(packet_id) << 1
        else:
            packet_id = flights.free_id()
        qos = flags >> 1
        if qos == 2 and flights.is_lasting:
            self.output.hold_for(self.context.store.batch)
        if not self._write(
            flags | (DUP if redelivered else 0), packet_id, message, header, properties
        ):
            self._finish_later(tag, True, REJECT)
            return
        flights.send(packet_id, tag, qos, position)
        self._measure_window(flights)

    def _write(
        self, flags: int, packet_id: int, message: Message, header: bytes, properties: bytes
    ) -> bool:
        """Returns False if the packet is larger than the client takes."""
        writer, topic = self._writer, self._sent_topic
        if writer.version == V5:
            properties = self._mapping.properties_of(message, header) + properties
            if message.deadline != NEVER:
                left = seconds_left(message, self.context.clock.now)
                properties += encode_number(MESSAGE_EXPIRY, left)
            if self._most_aliases and self._write_aliased(flags, packet_id, message, properties):
                return True
        return writer.publish(flags, topic, packet_id, properties, message.body)

    def _write_aliased(
        self, flags: int, packet_id: int, message: Message, properties: bytes
    ) -> bool:
        aliases = self._sent_aliases = self._sent_aliases or {}
        topic = self._sent_topic
        alias = aliases.get(topic, len(aliases) + 1)
        if alias > self._most_aliases:
            return False
        properties += encode_number(ALIAS, alias)
        named = topic if alias > len(aliases) else b""
        if not self._writer.publish(flags, named, packet_id, properties, message.body):
            return False
        aliases[topic] = alias
        return True

    def _finish_later(self, tag: int, is_awaited: bool, verdict: int) -> None:
        """Its queue is still handing the message out."""
        if not is_awaited:
            if verdict == REJECT:
                self._vhost.router.queue_losses.drop(REFUSED)
        elif self._finished is None:
            self._finished = [tag << 2 | verdict]
            self.context.turns.defer(self._finish)
        else:
            self._finished.append(tag << 2 | verdict)

    def _finish(self) -> None:
        finished, self._finished = self._finished, None
        for each in finished or []:
            self._resolve(each >> 2, each & 3)
        self.refill()

    def _resolve(self, tag: int, verdict: int) -> None:
        self._has_answers = True
        if verdict == ACK:
            self.deliveries.ack(tag, True)
        else:
            self.deliveries.answer(tag, False, verdict)

    def _measure_window(self, flights: Flights) -> None:
        is_full = flights.count() >= self._window or not flights.has_free_id()
        self.deliveries.is_window_full = is_full

    def take_answer(self, kind: int, packet_id: int, reason: int) -> None:
        """A PUBACK, PUBREC or PUBCOMP. Call `refill` after the last of those that came together."""
        flights = self._open_flights()
        if kind == PUBCOMP:
            if packet_id in flights.released:
                flights.finish(packet_id)
                self._has_answers = True
            return
        tag = flights.take_tag(packet_id, 1 if kind == PUBACK else 2)
        if tag:
            self._resolve(tag, ACK if reason < FAILED else REJECT)
        if kind == PUBACK:
            return
        if reason >= FAILED:
            if tag:
                flights.finish(packet_id)
        elif tag or packet_id in flights.released:
            flights.release(packet_id)
            self._answer_durably(PUBREL, packet_id, SUCCESS)
        elif not flights.qos_of(packet_id):  # Otherwise it is about to be sent again.
            self._answer_durably(PUBREL, packet_id, UNKNOWN_PACKET_ID)

    def refill(self) -> None:
        if self._has_answers and not self.closing:
            self._has_answers = False
            if self._flights is not None:
                self._measure_window(self._flights)
            self.deliveries.wake_all()

    def write_cancel(self, consumer: str) -> None:
        text = "the queue of a subscription was deleted"
        self._on_error(self, MqttError(ADMINISTRATIVE_ACTION, text, Code.CONNECTION_FORCED))

    def end(self) -> None:
        self.closing = True
        # First, or the room that finishing makes would bring more deliveries.
        for tag in list(self.deliveries.subscriptions):
            self.cancel(tag)
        self._finish()
        super().end()

    # MQTT has no way to fetch a message, and no mandatory ones.

    def write_fetched(
        self, tag: int, redelivered: bool, message: Message, header: bytes, left: int
    ) -> None:
        raise AssertionError

    def write_return(self, message: Message, is_ruled_out: bool) -> None:
        raise AssertionError
