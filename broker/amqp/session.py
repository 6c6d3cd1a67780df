"""A connection's life: its handshake, its channels coming and going, its errors and its end."""

import enum
import logging
from asyncio import Transport
from collections.abc import Callable
from functools import partial
from typing import Protocol

from leveret.broker.access.logins import LoginRefused
from leveret.broker.amqp import requests
from leveret.broker.amqp.channel import Channel
from leveret.broker.amqp.handshake import ACCEPTED_HEADERS, Handshake, login_refusal
from leveret.broker.core.clock import MILLISECOND, SECOND
from leveret.broker.core.settings import Address
from leveret.broker.operations.audit import Actor
from leveret.broker.operations.operations import Operations
from leveret.broker.sessions import pauses
from leveret.broker.sessions.deliveries import Subscription
from leveret.broker.sessions.events import channel_event, connection_facts, socket_facts
from leveret.broker.sessions.wire import Wire
from leveret.broker.state.events import Facts
from leveret.broker.state.node import Node
from leveret.broker.state.vhost import VirtualHost
from leveret.protocol import frames
from leveret.protocol.errors import (
    AmqpError,
    Code,
    StrayFrameError,
    frame_error,
    not_allowed,
    precondition_failed,
    stray_content,
)
from leveret.protocol.methods import Method, decode_method, encode_method, method_name
from leveret.protocol.strings import clip
from leveret.protocol.tables import as_text
from leveret.protocol.writer import HEARTBEAT_FRAME

# How long a peer has to answer our close, or to read what we sent last.
CLOSE_SECONDS = 5

log = logging.getLogger("leveret.connection")


class State(enum.Enum):
    STARTING = "starting"
    RUNNING = "running"
    CLOSING = "closing"  # We have sent `connection.close`, and wait for the answer.
    CLOSED = "closed"


def _address(name: object) -> Address:
    return Address(name[0], name[1]) if isinstance(name, tuple) else Address("unknown", 0)


def _close_method(name: str, error: AmqpError, method_id: int) -> bytes:
    return encode_method(
        name,
        reply_code=error.code,
        reply_text=clip(str(error)),
        class_id=method_id >> 16,
        method_id=method_id & 0xFFFF,
    )


class Host(Protocol):
    """What a session needs of the server that it belongs to."""

    node: Node
    certificate_name: Callable[[Transport], str | None]
    connections_opened: int
    connections_closed: int
    channels_opened: int
    channels_closed: int

    def add(self, session: "Session") -> None: ...

    def remove(self, session: "Session") -> None: ...

    def note_error(self, session: "Session", channel: int, error: AmqpError) -> None: ...


class Session:
    def __init__(self, connection: Wire, server: Host) -> None:
        self.connection = connection
        self.server = server
        self.node = node = server.node
        self.peer = _address(connection.transport.get_extra_info("peername"))
        self.local = _address(connection.transport.get_extra_info("sockname"))
        if connection.origin is not None:
            self.peer, self.local, _ = connection.origin
        self.name = f"{self.peer} -> {self.local}"
        self.state = State.STARTING
        self.handshake = Handshake(node, self.peer.host, self._certificate_name)
        self.operations: Operations | None = None
        self.connected_at = node.clock.real
        now = node.clock.steady
        self._output = connection.output
        self._closing_channels: set[int] = set()
        self._told_blocked = False
        self._give_up_at: int | None = now + node.settings.handshake_timeout_ms * MILLISECOND
        self._heard = self._spoke = (0, now)  # A byte count, and when it last changed.
        server.add(self)

    @property
    def connection_name(self) -> str | None:
        """What the client calls it."""
        return as_text(self.handshake.client_properties.get("connection_name"))

    @property
    def vhost(self) -> VirtualHost | None:
        """The one that it has opened."""
        return self.handshake.vhost

    def _given_name(self) -> str:
        return f" ({clip(given)!r})" if (given := self.connection_name) else ""

    @property
    def label(self) -> str:
        """For the log."""
        return self.name + self._given_name()

    def _certificate_name(self) -> str | None:
        return self.server.certificate_name(self.connection.transport)

    def greet(self) -> bool:
        header = self.connection.framer.take(len(frames.PROTOCOL_HEADER))
        if header in ACCEPTED_HEADERS:
            self.connection.greeted = True
            self._output.method(0, self.handshake.start())
        elif header is not None:
            self._output.send_now(frames.PROTOCOL_HEADER)
            self._log_end(
                logging.WARNING, f"it does not speak AMQP 0-9-1: it began with {header!r}"
            )
            self._hang_up()
        return self.connection.greeted

    # Frames that are not part of a message or an answer to one

    def take_frame(self) -> None:
        framer = self.connection.framer
        if framer.kind == frames.HEARTBEAT and not framer.channel:
            if framer.payload():
                raise frame_error("a heartbeat must be empty")
        elif framer.kind not in (frames.METHOD, frames.HEADER, frames.BODY, frames.HEARTBEAT):
            raise StrayFrameError(Code.FRAME_ERROR, f"unknown frame type {framer.kind}")
        elif self.state is State.CLOSING:
            self._take_while_closing(method_name(framer.method))
        elif framer.channel in self._closing_channels and framer.kind != frames.HEARTBEAT:
            self._take_on_closing_channel(framer.channel, method_name(framer.method))
        elif framer.kind == frames.HEARTBEAT or (
            framer.kind != frames.METHOD and not framer.channel
        ):
            raise StrayFrameError(
                Code.UNEXPECTED_FRAME, f"type {framer.kind}, on channel {framer.channel}"
            )
        elif framer.kind != frames.METHOD:
            raise stray_content()
        elif not framer.channel:
            self._take_connection_method(decode_method(framer.payload()))
        elif self.operations is None:
            raise StrayFrameError(Code.UNEXPECTED_FRAME, "type 1, before the connection is open")
        else:
            self._take_channel_method(self.operations, framer.channel, framer.payload())

    def _take_while_closing(self, name: str) -> None:
        if name == "connection.close":
            self._output.method(0, encode_method("connection.close-ok"))
        if name in ("connection.close", "connection.close-ok"):
            self._hang_up()

    def _take_on_closing_channel(self, number: int, name: str) -> None:
        if name == "channel.close":
            self._output.method(number, encode_method("channel.close-ok"))
        elif name == "channel.close-ok":
            self._closing_channels.remove(number)

    def _take_connection_method(self, method: Method) -> None:
        if method.name == "connection.close":
            reason = f"{method.fields.reply_code} {method.fields.reply_text}".strip()
            self._log_end(logging.INFO, f"the client closed it ({reason})")
            # Hanging up is left to the client: Go's reports an error if we are first.
            self._stop_listening()
            self._output.method(0, encode_method("connection.close-ok"))
        elif self.state is State.STARTING:
            self._shake_hands(method)
        elif method.name == "connection.update-secret":
            # Passwords do not expire, so there is nothing to renew.
            self._output.method(0, encode_method("connection.update-secret-ok"))
        elif method.name not in ("connection.blocked", "connection.unblocked"):
            raise AmqpError(Code.CHANNEL_ERROR, "unexpected method in connection state running")

    def _shake_hands(self, method: Method) -> None:
        handshake = self.handshake
        try:
            reply = handshake.answer(method)
        except LoginRefused as refusal:
            self._announce_login("failure", {"name": refusal.user, "error": str(refusal)})
            self.connection.pause(pauses.WAITING)
            self.node.turns.call_later(refusal.delay_seconds, self._refuse_login, refusal)
            return
        if method.name == "connection.start-ok" and handshake.user:
            self._announce_login("success", {"name": handshake.user.name})
        self.connection.framer.frame_max = self._output.writer.frame_max = handshake.frame_max
        if reply:
            self._output.method(0, reply)
        if handshake.vhost and handshake.user:
            who = f"user {handshake.user.name!r} at {self.peer}{self._given_name()} over AMQP"
            actor = Actor(who, True, handshake.user.name, self.name)
            self.operations = Operations(
                self.node, handshake.vhost.name, handshake.user, self, actor
            )
            self.state = State.RUNNING
            self._give_up_at = None
            self.connection.alarmed = self.node.alarms.blocks(handshake.vhost)
            handshake.vhost.connections += 1
            handshake.user.connections += 1
            self.server.connections_opened += 1
            self._announce("connection.created", handshake.user.name)
            log.info(
                "connection %s: user '%s' opened vhost '%s'",
                self.label,
                handshake.user.name,
                handshake.vhost.name,
            )

    def _socket_facts(self) -> Facts:
        is_tls = self.connection.transport.get_extra_info("ssl_object") is not None
        return socket_facts(self.handshake, self.peer, self.local, is_tls)

    def _announce_login(self, outcome: str, facts: Facts) -> None:
        if (events := self.node.registry.events).are_on:
            facts |= {"connection_name": self.name, "connection_type": "network"}
            events.emit(f"user.authentication.{outcome}", None, facts | self._socket_facts())

    def _announce(self, key: str, user: str) -> None:
        if (events := self.node.registry.events).are_on:
            facts = connection_facts(self.handshake, self.name, self.node.name)
            facts["connected_at"] = self.connected_at // MILLISECOND
            if self.connection_name is not None:
                facts["user_provided_name"] = self.connection_name
            events.emit(key, user, facts | self._socket_facts())

    def _refuse_login(self, refusal: LoginRefused) -> None:
        if self.state is not State.STARTING:
            return
        self._log_end(logging.WARNING, f"{self.handshake.mechanism} login refused: {refusal}")
        if self.handshake.can("authentication_failure_close"):
            self._send_close(login_refusal(self.handshake.mechanism, refusal.hint), 0)
        else:
            self._hang_up()

    def _take_channel_method(self, operations: Operations, number: int, payload: bytes) -> None:
        channel = self.connection.channels.get(number)
        if channel is None:
            if method_name(self.connection.framer.method) != "channel.open":
                raise AmqpError(Code.CHANNEL_ERROR, "expected 'channel.open'")
            decode_method(payload)
            self._open_channel(operations, number)
            return
        method = decode_method(payload)
        if method.name == "channel.open":
            raise AmqpError(Code.CHANNEL_ERROR, "second 'channel.open' seen")
        if method.name == "channel.close":
            self._end_channels([channel])
            self._output.method(number, encode_method("channel.close-ok"))
        elif waiters := requests.handle(channel, method):
            self.connection.pause_until(pauses.WAITING, waiters)

    def _open_channel(self, operations: Operations, number: int) -> None:
        user = operations.user
        assert user is not None
        count = len(self.connection.channels) + len(self._closing_channels)
        if 0 < self.handshake.channel_max <= count:
            reason = (
                f"number of channels opened ({count}) has reached "
                f"the negotiated channel_max ({self.handshake.channel_max})"
            )
            self.close(not_allowed(reason))
        elif 0 <= (limit := user.limits.get("max-channels", -1)) <= user.channels:
            reason = (
                f"number of channels opened for user '{user.name}' has reached "
                f"the maximum allowed user limit of ({limit})"
            )
            self.close(not_allowed(reason))
        else:
            notify = self.handshake.can("consumer_cancel_notify")
            channel = Channel(number, operations, self._output, notify, self.close_channel)
            self.connection.channels[number] = channel
            user.channels += 1
            self.server.channels_opened += 1
            channel_event("channel.created", operations.vhost, channel.deliveries.party)
            self._output.method(number, encode_method("channel.open-ok"))

    # Errors

    def refuse(self, error: AmqpError, framed: bool) -> None:
        """Answer the current frame, or bytes that make no frame, with the right close."""
        framer = self.connection.framer
        if not framed:
            self.close(error)
            self._hang_up()  # With the framing lost, no answer could be recognised.
            return
        channel = self.connection.channels.get(framer.channel)
        method_id = framer.method
        if isinstance(error, StrayFrameError):
            method_id = 0
        elif channel and (framer.kind != frames.METHOD or channel.expects != frames.METHOD):
            method_id = frames.BASIC_PUBLISH
        if channel:
            self.close_channel(channel, error, method_id)
        else:
            self.close(error, method_id)

    def crashed(self, bug: Exception) -> None:
        log.error("connection %s hit a bug in Leveret", self.label, exc_info=bug)
        self.close(AmqpError(Code.INTERNAL_ERROR, "see the broker's log"))
        self._hang_up()

    def close_channel(self, channel: Channel, error: AmqpError, method_id: int = 0) -> None:
        if error.closes_connection:
            self.close(error, method_id)
            return
        during = f" in {method_name(method_id)}" if method_id else ""
        log.warning("closed channel %d of %s%s: %s", channel.number, self.label, during, error)
        self.server.note_error(self, channel.number, error)
        self._end_channels([channel])
        self._closing_channels.add(channel.number)
        self._output.method(channel.number, _close_method("channel.close", error, method_id))

    def close(self, error: AmqpError, method_id: int = 0) -> None:
        if self.state in (State.STARTING, State.RUNNING):
            forced = error.code == Code.CONNECTION_FORCED
            self._log_end(logging.INFO if forced else logging.WARNING, str(error))
            if not forced:
                self.server.note_error(self, 0, error)
            self._send_close(error, method_id)
        elif self.state is State.CLOSED:
            self._output.when_sent(self._shut_socket)

    def _send_close(self, error: AmqpError, method_id: int) -> None:
        self._release()
        self.state = State.CLOSING
        self._give_up_at = self.node.clock.steady + CLOSE_SECONDS * SECOND
        if self.connection.greeted:
            self._output.method(0, _close_method("connection.close", error, method_id))
        else:
            self._hang_up()
        self.node.turns.call_soon(self.connection.resume, pauses.ANY)

    # The end

    def _log_end(self, level: int, why: str) -> None:
        if self.state in (State.STARTING, State.RUNNING):
            log.log(level, "closed connection %s: %s", self.label, why)

    def _end_channels(self, channels: list[Channel]) -> None:
        for channel in channels:
            self.connection.forget_channel(channel)
            channel.end()
            assert channel.operations.user is not None
            channel.operations.user.channels -= 1
            self.server.channels_closed += 1
            channel_event("channel.closed", channel.operations.vhost, channel.deliveries.party)

    def _release(self) -> None:
        """Give up channels and exclusive queues."""
        operations, self.operations = self.operations, None
        if operations and operations.user:
            self._end_channels(list(self.connection.channels.values()))
            operations.vhost.drop_exclusive_queues(self)
            operations.vhost.connections -= 1
            operations.vhost.received_bytes += self.connection.received_bytes
            operations.vhost.sent_bytes += self._output.sent_bytes
            operations.user.connections -= 1
            self.server.connections_closed += 1
            self._announce("connection.closed", operations.user.name)

    def _stop_listening(self) -> None:
        self._release()
        self.state = State.CLOSED
        self.connection.deaf = True
        self._give_up_at = self.node.clock.steady + CLOSE_SECONDS * SECOND

    def _hang_up(self) -> None:
        if self.state is not State.CLOSED:
            self._stop_listening()
            self._output.when_sent(self._shut_socket)

    def _shut_socket(self) -> None:
        transport = self.connection.transport
        if transport.is_closing():
            return
        if transport.can_write_eof():
            # Closing with input unread would reset the connection, and our last words with it.
            transport.write_eof()
            self.node.turns.call_soon(self.connection.resume, pauses.ANY)
        else:
            transport.close()

    def drop(self, why: str) -> None:
        """Cut the socket, with no `connection.close`."""
        self._log_end(logging.WARNING, why)
        self._stop_listening()
        self.connection.transport.abort()

    def lost(self, error: Exception | None) -> None:
        # Health checks open the port and leave, many times a minute.
        level = logging.WARNING if self.connection.greeted else logging.DEBUG
        self._log_end(level, f"the client's socket closed{f': {error}' if error else ''}")
        self._release()
        self.state = State.CLOSED
        self.server.remove(self)

    # What the server tells it

    def blocked(self) -> None:
        if not self._told_blocked and self.handshake.can("connection.blocked"):
            self._told_blocked = True
            reason = self.node.alarms.reason(self.vhost)
            self._output.method(0, encode_method("connection.blocked", reason=reason))

    def unblock(self) -> None:
        if self._told_blocked and self.state is State.RUNNING:
            self._output.method(0, encode_method("connection.unblocked"))
        self._told_blocked = False
        self.node.turns.soon(partial(self.connection.resume, pauses.BLOCKED))

    def check_rights(self) -> None:
        operations = self.operations
        if operations is None or operations.user is None:
            return
        user, vhost = operations.user, operations.vhost
        if self.node.users.get(user.name) is not user:
            self.close(forced(f"user '{user.name}' is deleted"))
        elif self.node.vhosts.get(vhost.name) is not vhost:
            self.close(forced(f"vhost '{vhost.name}' is deleted"))
        elif vhost.name not in user.permissions:
            self.close(forced(f"access to vhost '{vhost.name}' revoked for user '{user.name}'"))
        for channel in list(self.connection.channels.values()):
            try:
                for subscription in channel.deliveries.subscriptions.values():
                    operations.check("read", "queue", subscription.queue.name)
            except AmqpError as error:
                self.close_channel(channel, error)

    def tick(self, now: int) -> None:
        if self._give_up_at is not None:
            if now >= self._give_up_at:
                self.drop("the handshake timed out")
            return
        connection = self.connection
        if period := self.handshake.heartbeat * SECOND:
            # While we do not read, silence proves nothing.
            unheard = connection.pauses & ~pauses.NOT_READING
            if connection.received_bytes != self._heard[0] or unheard:
                self._heard = (connection.received_bytes, now)
            elif now - self._heard[1] > 2 * period:
                self.drop(f"missed heartbeats from client, timeout: {self.handshake.heartbeat}s")
                return
            if self._output.sent_bytes == self._spoke[0] and now - self._spoke[1] >= period // 2:
                self._output.send_now(HEARTBEAT_FRAME)
            if self._output.sent_bytes != self._spoke[0]:
                self._spoke = (self._output.sent_bytes, now)
        for channel in list(connection.channels.values()):
            if late := channel.overdue():
                self.close_channel(channel, _timeout_error(channel, late))


def forced(reason: str) -> AmqpError:
    return AmqpError(Code.CONNECTION_FORCED, reason)


def _timeout_error(channel: Channel, late: Subscription) -> AmqpError:
    rules = late.queue.rules
    setting = "x-consumer-timeout" if rules.has_own_consumer_timeout else "consumer_timeout"
    return precondition_failed(
        f"delivery acknowledgement on channel {channel.number} timed out. "
        f"Timeout value used: {rules.consumer_timeout // MILLISECOND} ms. "
        f"It is set by {setting} for {channel.operations.subject('queue', late.queue.name)}"
    )
