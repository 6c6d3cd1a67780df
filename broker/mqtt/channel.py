"""What an MQTT client is sent for each message: deliveries, and the answers to its publishes."""

from collections.abc import Callable
from typing import Final, final

from mypy_extensions import i64

from leveret.broker.core.counters import MQTT_VERSIONS, REFUSED
from leveret.broker.core.message import Message
from leveret.broker.mqtt.clients import Client, Clients
from leveret.broker.mqtt.filters import FEW, Filters, hides_dollars, needs_filters
from leveret.broker.mqtt.flights import Flights
from leveret.broker.mqtt.messages import COPY, SIGNED, Mapping, flags_of, is_signed_by, seconds_left
from leveret.broker.operations.operations import Operations
from leveret.broker.queues.queue import Queue
from leveret.broker.routing.resources import Binding
from leveret.broker.sessions.channel import Channel
from leveret.broker.sessions.deliveries import ACK, REJECT
from leveret.broker.sessions.output import Output
from leveret.broker.state.retained import key_in
from leveret.broker.state.vhost import VirtualHost
from leveret.protocol.errors import AmqpError, Code
from leveret.protocol.mqtt.codes import (
    ADMINISTRATIVE_ACTION,
    DUP,
    FAILED,
    PUBACK,
    PUBCOMP,
    PUBREC,
    PUBREL,
    RETAIN,
    SUCCESS,
    UNKNOWN_PACKET_ID,
    V5,
)
from leveret.protocol.mqtt.errors import MqttError
from leveret.protocol.mqtt.properties import (
    ALIAS,
    MESSAGE_EXPIRY,
    SUBSCRIPTION_ID,
    encode_number,
)
from leveret.protocol.mqtt.requests import Options
from leveret.protocol.mqtt.writer import PacketWriter
from leveret.storage.records import NEVER

# The consumers of a client's own two queues. That of a shared one has the queue's name.
TAGS: Final = ("mqtt-qos0", "mqtt-qos1")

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
        self.mapping = mapping
        self._window = window
        self._flights: Flights | None = None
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
        self.clients = clients
        self.client = client

    def resume(self) -> None:
        """After the CONNACK."""
        flights = self._flights = self.client.flights
        if flights is not None:
            flights.resume(self.context.store)
            for packet_id in flights.released:
                self._answer_durably(PUBREL, packet_id, SUCCESS)
            self._measure_window(flights)

    def _bindings(self) -> list[Binding]:
        exchange = self.context.settings.mqtt_exchange
        queues = self.own_queues()
        return [each for queue in queues for each in queue.inbound if each.source.name == exchange]

    def subscribed_keys(self) -> dict[str, list[str]]:
        keys = [binding.key for binding in self._bindings()]
        keys += [key for key, _ in (self.shares or {}).values()]
        return {self.context.settings.mqtt_exchange: keys} if keys else {}

    def filters(self) -> Filters:
        if self._filters is None:
            self._filters = Filters()
            for binding in self._bindings():
                self._filters.put(binding)
        return self._filters

    def subscription_to(self, key: str) -> Binding | None:
        if self._filters is not None or len(bindings := self._bindings()) > FEW:
            return self.filters().by_key.get(key)
        for binding in reversed(bindings):
            if binding.key == key:
                return binding
        return None

    def note_subscription(self, binding: Binding, options: Options) -> None:
        if self._filters is not None or needs_filters(options):
            self.filters().put(binding)

    def forget_subscription(self, key: str) -> None:
        if self._filters is not None:
            self._filters.remove(key)

    def spare_filters(self) -> None:
        """A few plain ones are quickly found again, and most clients have no others."""
        if self._filters is not None and self._filters.is_little():
            self._filters = None

    def _has_marks(self) -> bool:
        return self._filters is not None and self._filters.marking > 0

    def has_no_local(self) -> bool:
        return self._filters is not None and self._filters.not_local > 0

    def own_queues(self) -> list[Queue]:
        return self.clients.queues_of(self.client.id)

    def open_flights(self) -> Flights:
        if self._flights is None:
            self._flights = self.clients.flights_of(self.client)
        return self._flights

    def _answer_durably(self, kind: int, packet_id: int, reason: int) -> None:
        if self.open_flights().is_lasting:
            self.output.hold_for(self.context.store.latest_batch())
        self._writer.answer(kind, packet_id, reason)
        self.output.wrote()

    def write_verdicts(self, kind: int, packet_id: int, reasons: list[int]) -> None:
        if self.client.is_lasting:
            self.output.hold_for(self.context.store.latest_batch())
        self._writer.verdicts(kind, packet_id, reasons)
        self.output.wrote()

    # Answers to the client's publishes

    def owe(self, qos: int, packet_id: int, reason: int, outcome: int) -> None:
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
        is_known = self.open_flights().forget_received(packet_id)
        self._answer_durably(PUBCOMP, packet_id, SUCCESS if is_known else UNKNOWN_PACKET_ID)

    # Deliveries

    def write_delivery(
        self, consumer: bytes, tag: i64, redelivered: bool, message: Message, header: bytes
    ) -> None:
        if message.address is not self._sent_address:
            if message.address != self._sent_address:
                self._sent_topic = self.mapping.topics.topic_of(key_in(message))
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
        elif self._has_marks() or is_dollar or (qos == 2 and is_awaited) or flags & SIGNED:
            matched = self.filters().matching(message)
            if matched and is_signed_by(message, self.client.id):
                matched = [each for each in matched if not each.no_local] or None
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
        flights = self.open_flights()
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
            properties = self.mapping.properties_of(message, header) + properties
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
        flights = self.open_flights()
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
