"""The packets of an MQTT connection that are no part of a message, and its errors."""

import logging
from functools import partial
from typing import Protocol

from leveret.broker.access.logins import LoginRefused
from leveret.broker.core.clock import SECOND
from leveret.broker.core.intake import MAX_TTL_MS
from leveret.broker.mqtt.channel import MqttChannel
from leveret.broker.mqtt.clients import Client, Clients
from leveret.broker.mqtt.filter_requests import FilterRequest
from leveret.broker.mqtt.login import client_id_of, credentials_of
from leveret.broker.mqtt.messages import Mapping
from leveret.broker.mqtt.publishing import MOST_RECEIVED
from leveret.broker.mqtt.subscribing import Subscribing, check_session
from leveret.broker.mqtt.wills import KeptWill, may_publish
from leveret.broker.sessions.channel import Channel
from leveret.broker.sessions.logging_in import attempt, log_in
from leveret.broker.sessions.session import Session, log
from leveret.broker.sessions.sessions import Sessions
from leveret.broker.sessions.wire import Wire
from leveret.broker.state.vhost import VirtualHost
from leveret.protocol.errors import AmqpError, Code
from leveret.protocol.mqtt import codes, properties
from leveret.protocol.mqtt.errors import MqttError, malformed, protocol_error, reason_of
from leveret.protocol.mqtt.fields import Fields
from leveret.protocol.mqtt.reader import PacketReader
from leveret.protocol.mqtt.requests import (
    Connect,
    decode_connect,
    decode_disconnect,
    decode_subscribe,
    decode_unsubscribe,
    decode_version,
)
from leveret.protocol.mqtt.writer import PINGRESP_PACKET, PacketWriter
from leveret.protocol.tables import Table, text_field

# As the HTTP API and the events name each version, on TCP and on a WebSocket.
_NAMES = {
    (version, web): (f"{web}MQTT {name}", f"{{'{web}MQTT',{{{name.replace('-', ',')}}}}}")
    for version, name in ((codes.V3_1, "3-1"), (codes.V3_1_1, "3-1-1"), (codes.V5, "5-0"))
    for web in ("", "Web ")
}
_WIDEST_WINDOW = 0x7FFF  # Half of all packet ids, so that a free one is soon found.
# The other packets are decoded in one go, while all other clients wait.
_LARGEST_REQUEST = 256 << 10
# From this many seconds of keep-alive on, a look every two seconds is precise enough.
_LONG_KEEP_ALIVE, _SLOW_ROUNDS = 30, 8


class Plugin(Protocol):
    """What a session needs of the server."""

    sessions: Sessions
    mapping: Mapping

    def clients_of(self, vhost: VirtualHost) -> Clients: ...


class MqttSession(Session):
    __slots__ = (
        "_client_id",
        "_has_warned",
        "_is_bridge",
        "_plugin",
        "_reader",
        "_writer",
        "client",
        "rounds_per_tick",
    )
    channel_weight = 0

    def __init__(
        self, wire: Wire, plugin: Plugin, reader: PacketReader, writer: PacketWriter
    ) -> None:
        self._plugin = plugin
        self._reader = reader
        self._writer = writer
        self.client: Client | None = None
        self._client_id = ""
        self.rounds_per_tick = 1
        self._is_bridge = self._has_warned = False
        super().__init__(wire, plugin.sessions)
        self._name_protocol()

    def _name_protocol(self) -> None:
        web = "Web " if self.wire.listener.startswith("web_") else ""
        self.protocol, self.protocol_term = _NAMES[self._writer.version, web]

    @property
    def connection_name(self) -> str | None:
        return self._client_id or None

    def properties(self) -> Table:
        return {"client_id": text_field(self._client_id)}

    def channel(self) -> MqttChannel | None:
        """It has one from its CONNACK on."""
        channel = self.channels.get(1)
        return channel if isinstance(channel, MqttChannel) and self.client else None

    def take_packet(self, head: int, fields: Fields, channel: MqttChannel | None) -> None:
        kind, version = head >> 4, self._writer.version
        # Version 3.1 sets DUP on a request that it repeats.
        flags = head & (7 if version == codes.V3_1 else 0xF)
        if head == codes.CONNECT << 4 and not self.greeted:
            self._take_connect(fields)
        elif channel is None:
            raise protocol_error(f"it does not speak MQTT: it began with {head:#04x}")
        elif flags != (2 if kind in (codes.SUBSCRIBE, codes.UNSUBSCRIBE) else 0):
            raise malformed(f"no packet begins with {head:#04x}")
        elif fields.end - fields.at > _LARGEST_REQUEST:
            raise MqttError(codes.TOO_LARGE, f"only PUBLISH may have over {_LARGEST_REQUEST} bytes")
        elif kind == codes.PINGREQ:
            fields.finish()
            self._answer_ping()
        elif kind == codes.SUBSCRIBE:
            packet_id, filters = decode_subscribe(fields, version)
            request = FilterRequest(self, channel, packet_id, self.warn_once)
            request.subscribe(filters, self._is_bridge)
        elif kind == codes.UNSUBSCRIBE:
            packet_id, texts = decode_unsubscribe(fields, version)
            FilterRequest(self, channel, packet_id, self.warn_once).unsubscribe(texts)
        elif kind == codes.DISCONNECT:
            self._take_disconnect(*decode_disconnect(fields, version))
        else:
            raise protocol_error(f"a connected client sends no packet of type {kind}")

    def _answer_ping(self) -> None:
        """Ahead of output that waits for the disk, unless its CONNACK is among that."""
        output = self.wire.output
        if output.sent_bytes and not output.congested:
            output.flush()
            output.send_now(PINGRESP_PACKET)
        else:
            self._writer.pingresp()
            output.wrote()

    # CONNECT

    def _take_connect(self, fields: Fields) -> None:
        writer = self._writer
        writer.version, self._is_bridge = decode_version(fields)
        self.greeted = True
        self._name_protocol()
        connect = decode_connect(fields, writer.version)
        given = connect.properties
        writer.limit = given.numbers.get(properties.MAXIMUM_PACKET_SIZE, writer.limit)
        if properties.AUTHENTICATION_METHOD in given.strings:
            text = "Leveret has no enhanced authentication; give a user name and a password"
            raise MqttError(codes.BAD_AUTHENTICATION_METHOD, text)
        client_id = client_id_of(self, connect, writer.version)
        self._client_id = client_id
        self.heartbeat = connect.keep_alive
        credentials, vhost = credentials_of(self, connect, client_id)
        enter = partial(self._enter_vhost, vhost, connect, client_id)
        log_in(self, credentials, partial(attempt, self, enter, self.close), self._tell_refusal)

    def _tell_refusal(self, refusal: LoginRefused) -> None:
        reason = codes.NOT_AUTHORIZED if refusal.hint else codes.BAD_LOGIN
        self._writer.refuse_connect(
            codes.UNAVAILABLE if refusal.is_outage else reason, refusal.hint
        )
        self.hang_up()

    def _enter_vhost(self, name: str, connect: Connect, client_id: str) -> None:
        if name not in self.node.vhosts:
            raise MqttError(codes.BAD_LOGIN, f"vhost {name!r} not found")
        self.open(name)
        attempt(self, partial(self._join, connect, client_id, set()), self.close)

    def _allowed_expiry(self, seconds: int) -> int:
        most, old_ms = self.node.settings.mqtt_max_session_seconds, self.node.settings.mqtt_ttl_ms
        if old_ms != 0:
            most = None if old_ms is None else -(-old_ms // 1000)
        if most is None:
            return seconds if seconds <= MAX_TTL_MS // 1000 else codes.FOREVER
        return min(seconds, most)

    def _will_of(self, connect: Connect) -> KeptWill | None:
        if connect.will is None:
            return None
        message = self._plugin.mapping.will_message(connect.will, self.node.clock.now)
        delay = connect.will.properties.numbers.get(properties.WILL_DELAY, 0)
        return KeptWill(message, delay, self._writer.version)

    def _join(self, connect: Connect, client_id: str, passed: set[str]) -> None:
        operations, plugin, numbers = self.operations, self._plugin, connect.properties.numbers
        assert operations is not None
        clients, settings = plugin.clients_of(operations.vhost), self.node.settings
        old_wish = 0 if connect.clean_start or self._writer.version == codes.V5 else codes.FOREVER
        wish = numbers.get(properties.SESSION_EXPIRY, old_wish)
        expiry, old = wish and self._allowed_expiry(wish), clients.by_id.get(client_id)
        topics = plugin.mapping.topics
        check_session(operations, clients, topics, client_id, connect.clean_start, passed)
        will = self._will_of(connect)
        if will is not None and not may_publish(operations, will, client_id):
            will = None
        if expiry and old is None and not operations.vhost.notes.has_room():
            text = "sessions and retained topics take an eighth of vm_memory_high_watermark"
            raise MqttError(codes.QUOTA_EXCEEDED, text)
        window = numbers.get(properties.RECEIVE_MAXIMUM, _WIDEST_WINDOW)
        channel = MqttChannel(
            operations,
            self.wire.output,
            self.close_channel,
            self._writer,
            plugin.mapping,
            min(window, settings.mqtt_prefetch or window, _WIDEST_WINDOW),
            min(numbers.get(properties.ALIAS_MAXIMUM, 0), settings.mqtt_max_aliases),
        )
        self.add_channel(channel)
        changes = self.node.store.changes
        if old is not None and old.connection is not None:
            text = f"{self.peer} has taken over its client id"
            old.connection.close(MqttError(codes.TAKEN_OVER, text, Code.CONNECTION_FORCED))
        user = operations.principal
        imported = [] if connect.clean_start else clients.imported_shares(client_id)
        client, is_present = clients.attach(client_id, self, user, expiry, connect.clean_start)
        self.client = client
        if will is not None:
            clients.wills.put(client_id, will)
        self.rounds_per_tick = 1 if 0 < self.heartbeat < _LONG_KEEP_ALIVE else _SLOW_ROUNDS
        channel.attach(clients, client)
        self._hold_for_changes(changes)
        self._reader.limit, terms = settings.mqtt_max_packet_bytes, b""
        if self._writer.version == codes.V5:
            terms = self._terms(None if connect.client_id else client_id, expiry, wish)
        self._writer.connack(is_present, codes.SUCCESS, terms)
        self.wire.output.wrote()
        channel.resume()
        if client.queues or client.shares:
            Subscribing(channel).resume()
        if imported:
            FilterRequest(self, channel, 0, self.warn_once).subscribe(imported, False)

    def _hold_for_changes(self, since: int) -> None:
        """If the log has changed, the client hears no more until that is durable."""
        if self.node.store.changes != since:
            self.wire.output.hold_for(self.node.store.latest_batch())

    def _terms(self, assigned_id: str | None, expiry: int, wish: int) -> bytes:
        """The properties of its CONNACK."""
        settings, told = self.node.settings, properties.Properties()
        told.numbers = {
            properties.RECEIVE_MAXIMUM: MOST_RECEIVED,
            properties.ALIAS_MAXIMUM: settings.mqtt_max_aliases,
            properties.MAXIMUM_PACKET_SIZE: settings.mqtt_max_packet_bytes,
        }
        if expiry != wish:
            told.numbers[properties.SESSION_EXPIRY] = expiry
        if assigned_id is not None:
            told.strings[properties.ASSIGNED_CLIENT_ID] = assigned_id.encode()
        return told.encode()

    # Rights

    def warn_once(self, error: AmqpError) -> None:
        """Of a refusal that leaves the connection open, and so may come with every packet."""
        level = logging.DEBUG if self._has_warned else logging.WARNING
        self._has_warned = True
        log.log(level, "connection %s is refused: %s", self.label, error.reason)

    def check_all_rights(self, afresh: bool = False) -> None:
        """After a crash nobody could say what its will's client was allowed."""
        super().check_all_rights(afresh)
        if self.operations is not None and self.client is not None:
            wills = self._plugin.clients_of(self.operations.vhost).wills
            wills.check_right(self.client.id, self.operations)

    # The end

    def _take_disconnect(self, reason: int, expiry: int | None) -> None:
        assert self.client is not None and self.vhost is not None
        clients, changes = self._plugin.clients_of(self.vhost), self.node.store.changes
        if expiry is not None:
            if expiry and not self.client.expiry:
                raise protocol_error("a session that was to end with its connection cannot last")
            clients.set_expiry(self.client, self._allowed_expiry(expiry))
        if reason == codes.SUCCESS:
            clients.wills.drop(self.client.id)
        self._hold_for_changes(changes)
        self.log_end(logging.INFO, f"the client closed it{f' (reason {reason})' if reason else ''}")
        self.hang_up()

    def _release(self) -> None:
        operations, client, self.client = self.operations, self.client, None
        super()._release()
        if operations is not None and client is not None:
            self._plugin.clients_of(operations.vhost).detach(client, operations)

    def close(self, error: AmqpError) -> None:
        if self.is_open():
            self.report(error)
            reason, was_accepted = reason_of(error), self.client is not None
            if error.code == Code.CONNECTION_FORCED and self.node.context.stopping:
                reason = codes.SHUTTING_DOWN
            self.stop_listening()
            self.wire.output.catch_up()
            if was_accepted:
                self._writer.disconnect(reason, error.reason)
            elif reason == codes.UNSUPPORTED_VERSION or self._may_refuse(reason):
                self._writer.refuse_connect(_connack_reason(reason), error.reason)
        self.hang_up()

    def _may_refuse(self, reason: int) -> bool:
        """Before version 5, a CONNECT that breaks the protocol gets no CONNACK."""
        is_broken = reason in (codes.MALFORMED, codes.PROTOCOL_ERROR, codes.BAD_TOPIC)
        return self.greeted and (self._writer.version == codes.V5 or not is_broken)

    def close_channel(self, channel: Channel, error: AmqpError) -> None:
        self.close(error)

    def expired(self) -> None:
        error = MqttError(codes.MAXIMUM_CONNECT_TIME, "credential expired", Code.CONNECTION_FORCED)
        self.close(error)

    def handshake_timeout_ms(self) -> int:
        return self.node.settings.mqtt_login_timeout_ms

    def heartbeat_limits(self) -> tuple[int, int]:
        return 3 * self.heartbeat * SECOND // 2, 0

    def missed_heartbeats(self) -> None:
        text = f"it has been silent for one and a half times its keep-alive of {self.heartbeat} s"
        self.close(MqttError(codes.KEEP_ALIVE_TIMEOUT, text))

    # MQTT has no packet for these.

    def tell_blocked(self, reason: str) -> None:
        pass

    def send_heartbeat(self) -> None:
        pass


def _connack_reason(reason: int) -> int:
    """Some reasons are for DISCONNECT only."""
    is_fit = reason not in (codes.SHUTTING_DOWN, codes.ADMINISTRATIVE_ACTION)
    return reason if is_fit and reason != codes.MAXIMUM_CONNECT_TIME else codes.UNAVAILABLE
