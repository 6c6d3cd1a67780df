"""Turns an MQTT client's PUBLISH packets into messages, and sends them on."""

from typing import Final, final

from leveret.broker.core.clock import SECOND
from leveret.broker.core.counters import REFUSED
from leveret.broker.core.message import Message
from leveret.broker.core.turns import Waiters
from leveret.broker.mqtt.channel import MqttChannel
from leveret.broker.mqtt.messages import Mapping, flags_of, mqtt_field, signed
from leveret.broker.routing.router import AWAITS_SYNC, CROWDED, NACKED, UNROUTED, Route, Router
from leveret.broker.routing.transfer import WAIT, WHOLE, Transfer
from leveret.broker.state.retained import Retained
from leveret.protocol.mqtt.codes import (
    BAD_ALIAS,
    NO_SUBSCRIBERS,
    NOT_AUTHORIZED,
    QUOTA_EXCEEDED,
    RECEIVE_MAXIMUM_EXCEEDED,
    RETAIN,
    SUCCESS,
    V5,
)
from leveret.protocol.mqtt.errors import MqttError, malformed, protocol_error
from leveret.protocol.mqtt.fields import Fields
from leveret.protocol.mqtt.properties import (
    ALIAS,
    IN_PUBLISH,
    MESSAGE_EXPIRY,
    decode_properties,
)
from leveret.protocol.properties import with_body_size
from leveret.storage.records import NEVER

# How many publishes with QoS 2 a client of version 5 may leave unreleased.
MOST_RECEIVED: Final = 8192


@final
class Publishing:
    """A connection has one from its first publish on."""

    def __init__(self, channel: MqttChannel, mapping: Mapping, version: int) -> None:
        channel.open_publisher()
        self._channel = channel
        self._context = channel.context
        self._retained: Retained = channel.operations.vhost.retained
        self._router: Router = channel.operations.vhost.router
        self._mapping = mapping
        self._is_v5 = version == V5
        # The last publish, which the next is mostly like.
        self._flags = -1
        self._size = 0
        self._holds_until = NEVER  # The header of a message that expires has the time in it.
        self._block = self._header = self._mqtt = self._topic = self._address = b""
        self._alias = 0
        self._aliases: dict[int, bytes] | None = None

    def take(self, head: int, fields: Fields) -> Waiters | None:
        """Returns as `Channel.publish` does. If it raises AmqpError, nothing has been sent."""
        channel, qos = self._channel, head >> 1 & 3
        topic = fields.binary()
        packet_id = fields.packet_id() if qos else 0
        block = fields.block() if self._is_v5 else b""
        body = fields.rest()
        if (
            head & 7 != self._flags
            or block != self._block
            or (block and self._context.clock.now >= self._holds_until)
        ):
            self._describe(head & 7, block, len(body))
        elif len(body) != self._size:
            self._set_header(with_body_size(self._header, len(body)), len(body))
        if self._alias:
            topic = self._resolve_alias(topic)
        if topic != self._topic or not topic:
            self._address = self._mapping.address_of(topic)
            self._topic = topic
        channel.stored = False
        if qos == 2 and self._is_repeat(packet_id):
            channel.owe(qos, packet_id, SUCCESS, AWAITS_SYNC)
            return None
        message = channel.publisher.message(self._address, self._header, body)
        message.mqtt = self._mqtt
        route = channel.publisher.route(message, False)
        if channel.has_no_local():
            self._leave_out_own(message, route)
        if qos == 2 or head & RETAIN:
            outcome = self._offer_with_care(message, route, qos, packet_id)
        else:
            outcome = channel.offer(message, route, False, qos != 0)
        if qos:
            reason = NO_SUBSCRIBERS if outcome & UNROUTED else SUCCESS
            channel.owe(qos, packet_id, QUOTA_EXCEEDED if outcome & NACKED else reason, outcome)
        return route.crowding() if outcome & CROWDED else None

    def _describe(self, flags: int, block: bytes, size: int) -> None:
        if flags >> 1 == 3:
            raise malformed("there is no QoS 3")
        self._mapping.check_size(block)
        properties = decode_properties(block, IN_PUBLISH)
        alias, most = properties.numbers.get(ALIAS, -1), self._context.settings.mqtt_max_aliases
        if alias == 0 or alias > most:
            raise MqttError(BAD_ALIAS, f"topic alias {alias} is not between 1 and {most}")
        second = self._context.clock.now // SECOND
        header = self._mapping.header_of(flags, size, properties, second)
        if alias > 0 or MESSAGE_EXPIRY in properties.numbers:
            self._mqtt = mqtt_field(flags, properties)
        else:
            self._mqtt = flags.to_bytes(1, "big") + block
        self._holds_until = (second + 1) * SECOND if MESSAGE_EXPIRY in properties.numbers else NEVER
        self._set_header(header, size)
        self._flags, self._block, self._alias = flags, block, max(alias, 0)
        self._context.turns.spent += 10 + (len(block) >> 2)

    def _set_header(self, header: bytes, size: int) -> None:
        self._channel.publisher.read_header(header)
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
        received = self._channel.open_flights().received
        if packet_id in received:
            return True
        if len(received) >= MOST_RECEIVED and self._is_v5:
            text = f"more than {MOST_RECEIVED} publishes with QoS 2 are not released"
            raise MqttError(RECEIVE_MAXIMUM_EXCEEDED, text)
        return False

    def _leave_out_own(self, message: Message, route: Route) -> None:
        """The route is remembered, which is right until the bindings change."""
        matched = self._channel.filters().matching(message) or []
        refusing = len([options for options in matched if options.no_local])
        if 0 < refusing < len(matched):
            message.mqtt = signed(self._mqtt, self._channel.client.id)
        elif refusing:
            own = self._channel.own_queues()
            route.sinks = [sink for sink in route.sinks if sink not in own]

    def _offer_with_care(self, message: Message, route: Route, qos: int, packet_id: int) -> int:
        """For a message that is retained, or must arrive exactly once."""
        retained = self._retained if flags_of(message) & RETAIN else None
        if qos and retained is not None and not retained.has_room_for(message):
            return NACKED
        # The client may send a refused message again, so no queue may have had it.
        if qos == 2 and (transfer := Transfer(message, route, WHOLE)).outcome == WAIT:
            transfer.obstacle().losses.drop(REFUSED)
            return NACKED
        is_noted = qos == 2 and self._channel.open_flights().is_lasting
        if is_noted:
            self._router.hold_deliveries(route)  # Until the note is there to stop a repeat.
        outcome = self._channel.offer(message, route, False, qos != 0)
        if outcome & NACKED and qos:
            return outcome
        if retained is not None:
            retained.offer(message)
        if qos == 2:
            self._channel.open_flights().receive(packet_id)
        if is_noted or retained is not None:
            self._channel.stored = True
            outcome |= AWAITS_SYNC
        return outcome

    def refuse(self, head: int, fields: Fields) -> None:
        """Answer one that the client has no right to."""
        self._channel.stored = False
        if head & 6:
            fields.binary()
            self._channel.owe(head >> 1 & 3, fields.packet_id(), NOT_AUTHORIZED, 0)
