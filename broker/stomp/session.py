"""The frames of a STOMP connection that are no part of a message, and its errors."""

import base64
import logging
from functools import partial

from leveret.broker.access.backend import Credentials
from leveret.broker.access.logins import LoginRefused
from leveret.broker.core.clock import MILLISECOND
from leveret.broker.core.settings import RABBITMQ_VERSION
from leveret.broker.operations.names import generated_name
from leveret.broker.sessions import pauses
from leveret.broker.sessions.channel import Channel
from leveret.broker.sessions.logging_in import attempt, log_in
from leveret.broker.sessions.session import Host, Session, State, log
from leveret.broker.sessions.wire import Wire
from leveret.broker.stomp.channel import StompChannel
from leveret.broker.stomp.subscribing import DuplicateId, Subscribing
from leveret.protocol.errors import AmqpError, precondition_failed
from leveret.protocol.stomp.frames import (
    HEARTBEAT,
    VERSIONS,
    Headers,
    Parser,
    StompError,
    Writer,
    number_in,
    shown,
)
from leveret.protocol.strings import to_bytes, to_text
from leveret.protocol.tables import text_field

_VERSIONS = b",".join(VERSIONS)
_LONGEST_BEAT_MS = (1 << 31) - 1


def _agreed_version(headers: Headers) -> bytes:
    offered = [each.strip() for each in headers.get(b"accept-version", b"1.0").split(b",")]
    if not (common := set(offered).intersection(VERSIONS)):
        raise StompError("Version mismatch", f"Supported versions are {_VERSIONS.decode()}\n")
    return max(common)


def _beats_ms(headers: Headers) -> tuple[int, int]:
    """How often the client sends, and how often it wants to hear. No beat is under a second."""
    own, _, wanted = headers.get(b"heart-beat", b"0,0").partition(b",")
    first, second = (number_in(b"heart-beat", each, _LONGEST_BEAT_MS) for each in (own, wanted))
    return first and max(first, 1000), second and max(second, 1000)


def _basic_credentials(authorization: str) -> Credentials:
    """What cannot be read gives a name that no user has."""
    scheme, _, token = authorization.partition(" ")
    try:
        name, _, password = base64.b64decode(token).partition(b":")
    except ValueError:
        return Credentials("", b"")
    return (
        Credentials(to_text(name), password) if scheme.lower() == "basic" else Credentials("", b"")
    )


class StompSession(Session):
    def __init__(self, wire: Wire, host: Host, parser: Parser, writer: Writer) -> None:
        self._parser = parser
        self._writer = writer
        self._settings = settings = host.node.settings
        self._name_protocol(wire, b"1.2")
        super().__init__(wire, host)
        self.channel: StompChannel | None = None
        self.channel_max, self.frame_max = 1, 0
        self.client_properties = {"product": text_field("STOMP client")}
        self._logged: set[str] = set()
        parser.most_bytes = min(settings.stomp_initial_frame_bytes, settings.stomp_frame_bytes)
        parser.limit_name = "stomp.max_frame_size_unauthenticated"

    def _name_protocol(self, wire: Wire, version: bytes) -> None:
        name = "Web STOMP" if wire.listener == "web_stomp" else "STOMP"
        self.protocol = f"{name} {version.decode()}"
        self.protocol_term = f"{{'{name}',\"{version.decode()}\"}}"

    def handshake_timeout_ms(self) -> int:
        return self._settings.stomp_login_timeout_ms

    def _send(self, command: bytes, headers: Headers, body: bytes = b"") -> None:
        self._writer.frame(command, headers, body)
        self.wire.output.wrote()

    def take_frame(self) -> None:
        command, headers, channel = self._parser.command, self._parser.headers, self.channel
        if channel is None:
            self._connect(headers, True)
            return
        if command == b"SUBSCRIBE":
            self._subscribing.subscribe(headers)
        elif command == b"UNSUBSCRIBE":
            self._subscribing.unsubscribe(headers)
        elif command == b"BEGIN":
            channel.begin(self._transaction_name())
        elif command == b"ABORT":
            channel.abort(self._transaction_name())
        elif command == b"COMMIT":
            channel.commit_named(self._transaction_name(), headers)
            return
        elif command == b"DISCONNECT":
            self._disconnect(channel, headers)
            return
        elif self.is_connect():
            raise StompError("Bad CONNECT", "This connection has logged in already\n")
        else:
            raise StompError("Bad command", f'Could not interpret command "{shown(command)}"\n')
        channel.acknowledge(headers)

    def _transaction_name(self) -> bytes:
        if (name := self._parser.headers.get(b"transaction")) is None:
            detail = f"\"{shown(self._parser.command)}\" must include a 'transaction' header\n"
            raise StompError("Missing transaction", detail)
        return name

    # Coming and going

    def is_connect(self) -> bool:
        return self._parser.command in (b"CONNECT", b"STOMP")

    def connect_unasked(self) -> None:
        """The first frame is no CONNECT. It is taken again if this logs the client in."""
        # A page of any site can make a browser send an HTTP request here, with frames as its body.
        is_stomp = self._parser.command.isalpha()
        if not (is_stomp and self._settings.stomp_implicit_connect) or self.wire.upgrade():
            raise StompError("Illegal command", "You must log in using CONNECT first")
        self._connect({}, False)

    def _connect(self, headers: Headers, is_asked: bool) -> None:
        self.greeted = True
        version = _agreed_version(headers)
        if version == b"1.0":
            headers = {name: value.lstrip(b" ") for name, value in headers.items()}
        self._name_protocol(self.wire, version)
        vhost = to_text(headers[b"host"]) if b"host" in headers else self._settings.stomp_vhost
        enter = partial(self._enter_vhost, vhost, version, _beats_ms(headers), is_asked)
        admitted = partial(attempt, self, enter, partial(self._refuse_vhost, vhost))
        credentials = self._credentials(headers)
        log_in(self, credentials, admitted, partial(self._refuse_login, credentials.name))

    def _credentials(self, headers: Headers) -> Credentials:
        settings, upgrade = self._settings, self.wire.upgrade()
        self.mechanism = "PLAIN"
        if upgrade is not None and settings.stomp_uses_http_auth:
            if upgrade.authorization is not None:
                return _basic_credentials(upgrade.authorization)
            headers = {}
        if b"login" not in headers and settings.stomp_certificate_login:  # noqa: SIM102
            if name := self.certificate_name():
                self.mechanism = "EXTERNAL"
                return Credentials(name, None)
        name = to_text(headers[b"login"]) if b"login" in headers else settings.stomp_user
        return Credentials(name, headers.get(b"passcode", to_bytes(settings.stomp_pass)))

    def _refuse_login(self, name: str, refusal: LoginRefused) -> None:
        detail = refusal.hint or f"Access refused for user '{shown(to_bytes(name))}'"
        self._say_last(StompError("Bad CONNECT", detail), {})

    def _refuse_vhost(self, vhost: str, error: AmqpError) -> None:
        self.report(error)
        denied = f"Virtual host '{shown(to_bytes(vhost))}' access denied"
        self._say_last(
            StompError("Bad CONNECT", error.reason if "limit (" in error.reason else denied), {}
        )

    def _enter_vhost(
        self, vhost: str, version: bytes, beats_ms: tuple[int, int], is_asked: bool
    ) -> None:
        self.heartbeat = max(beats_ms) // 1000
        self.open(vhost)
        assert self.operations is not None
        parser, session_id = self._parser, generated_name("session-").encode()
        channel = StompChannel(
            self.operations,
            self.wire,
            self._writer,
            session_id,
            version,
            self.close_channel,
            self._tell,
        )
        self.add_channel(channel)
        self.channel, self._subscribing = channel, Subscribing(channel, session_id, version)
        self._beats_ms = beats_ms
        parser.most_bytes, parser.limit_name = (
            self._settings.stomp_frame_bytes,
            "stomp.max_frame_size",
        )
        parser.trims, parser.is_strict = version == b"1.0", version != b"1.0"
        if is_asked:
            # Clients choose their behaviour by it, as by AMQP's `product` and `version`.
            server = {b"server": f"RabbitMQ/{RABBITMQ_VERSION}".encode()}
            headers = {} if self._settings.stomp_hides_server else server
            beats = b",".join(b"%d" % (each - each % 1000) for each in reversed(beats_ms))
            headers |= {b"session": session_id, b"heart-beat": beats, b"version": version}
            self._send(b"CONNECTED", headers)

    def _disconnect(self, channel: StompChannel, headers: Headers) -> None:
        """Its receipt says that all that the client has sent and acknowledged is on the disk."""

        def leave() -> None:
            if self.is_open():
                self.log_end(logging.INFO, "the client closed it")
                self.stop_listening()
                channel.acknowledge(headers)
                self.hang_up()

        if b"receipt" not in headers and not channel.receipts.are_awaited():
            leave()
            return
        for tag in list(channel.deliveries.subscriptions):
            channel.cancel(tag)
        self.wire.pause(pauses.WAITING)
        # A NACK's wait or dead letter reaches the log only as this turn ends.
        soon = self.node.turns.soon
        soon(partial(self.node.store.when_durable, partial(soon, leave)))

    def heartbeat_limits(self) -> tuple[int, int]:
        sends, hears = self._beats_ms if self.channel is not None else (0, 0)
        return 2 * sends * MILLISECOND, hears * MILLISECOND // 2

    def send_heartbeat(self) -> None:
        self.wire.output.send_now(HEARTBEAT)

    def tell_blocked(self, reason: str) -> None:
        """STOMP has no frame for that."""

    # Errors

    def _write_error(self, error: StompError, more: Headers) -> None:
        headers = {b"message": error.title.encode(), b"content-type": b"text/plain"}
        body = error.detail.encode(errors="replace").replace(b"\0", b"")
        self._send(b"ERROR", headers | {b"version": _VERSIONS} | more, body)

    def _tell(self, error: StompError, more: Headers) -> None:
        """The connection stays open, so the log has each kind of error only once."""
        if error.title not in self._logged:
            self._logged.add(error.title)
            log.warning("connection %s got an ERROR frame: %r", self.label, str(error))
        self.host.note_error(self, 1, precondition_failed(str(error)))
        self._write_error(error, more)

    def _receipt_of_frame(self) -> Headers:
        receipt = self._parser.headers.get(b"receipt")
        return {} if receipt is None else {b"receipt-id": receipt}

    def refuse(self, error: StompError) -> None:
        """The current frame."""
        if self.channel is None or isinstance(error, DuplicateId):
            self.log_end(logging.WARNING, repr(str(error)))
            self._say_last(error, self._receipt_of_frame())
        else:
            self._tell(error, self._receipt_of_frame())

    def _say_last(self, error: StompError, more: Headers) -> None:
        self.stop_listening()
        self._write_error(error, more)
        self.hang_up()

    def _close(self, error: AmqpError, more: Headers) -> None:
        if self.state is State.CLOSED:
            self.hang_up()
        else:
            self.report(error)
            self._say_last(StompError(error.code.name.lower(), str(error)), more)

    def close_over_frame(self, error: AmqpError) -> None:
        self._close(error, self._receipt_of_frame())

    def close(self, error: AmqpError) -> None:
        self._close(error, {})

    def close_channel(self, channel: Channel, error: AmqpError) -> None:
        self._close(error, {})
