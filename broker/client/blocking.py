"""A blocking client of any AMQP 0-9-1 broker, with one channel, for our own commands."""

import contextlib
import socket
import ssl
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from leveret.protocol.errors import AmqpError
from leveret.protocol.frames import BODY, HEADER, HEARTBEAT, METHOD, PROTOCOL_HEADER, Framer
from leveret.protocol.methods import decode_method, encode_method, method_name
from leveret.protocol.strings import SHORT_STRING_MAX, to_bytes
from leveret.protocol.tables import table_from_python, table_to_python
from leveret.protocol.writer import FrameWriter

CHANNEL = 1
FRAME_MAX = 128 * 1024
PATIENCE_SECONDS = 30.0

_PORTS = {"amqp": 5672, "amqps": 5671}
# Requests sent ahead of their replies: few enough that neither side's socket buffer fills.
_PIPELINE = 100
# Handshakes under way at once: few enough for a listener's default backlog.
_DIALLED_TOGETHER = 50
_GOODBYE_SECONDS = 5
_READ_BYTES = 64 * 1024


class ClientError(Exception):
    """The broker could not be reached, refused something, or sent the wrong thing."""


class Silence(ClientError):
    """The socket's timeout passed."""


def unexpected(payload: bytes) -> ClientError:
    """The error for a method that the broker sent in place of an answer."""
    name, fields = decode_method(payload)
    if name in ("connection.close", "channel.close"):
        return ClientError(f"the broker closed the {name.split('.')[0]}: {fields.reply_text}")
    return ClientError(f"the broker sent an unexpected {name}")


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Turn a broken socket or frame into a `ClientError`, with any notes in its text."""
    try:
        yield
    except (ClientError, OSError, AmqpError) as error:
        reason = str(error)
        if isinstance(error, AmqpError):
            reason = f"the broker sent a malformed frame: {error.reason}"
        elif isinstance(error, OSError):
            reason = f"lost the broker: {error}"
        raise ClientError("; ".join([reason, *getattr(error, "__notes__", [])])) from error


@dataclass(frozen=True)
class Url:
    scheme: str
    host: str
    port: int
    vhost: str
    user: str
    password: str = field(repr=False)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_url(url: str) -> Url:
    """Raises ValueError, which quotes none of the URL: any part may be a misplaced password."""
    try:
        parts = urlsplit(url.strip())
        port = parts.port
    except ValueError:
        raise ValueError(
            "its host or port is malformed; percent-encode any / ? # [ ] in the password"
        ) from None
    if parts.scheme not in _PORTS or not parts.hostname:
        raise ValueError("it must look like amqp://user:password@host:5672/vhost, or amqps://...")
    if parts.query or parts.fragment or "@" in parts.path:
        raise ValueError(
            "it takes no query; percent-encode any / ? # @ in the password or virtual host"
        )
    vhost = unquote(parts.path[1:]) or "/"
    if len(to_bytes(vhost)) > SHORT_STRING_MAX:
        raise ValueError(f"its virtual host is longer than {SHORT_STRING_MAX} bytes")
    return Url(
        parts.scheme,
        parts.hostname,
        _PORTS[parts.scheme] if port is None else port,
        vhost,
        "guest" if parts.username is None else unquote(parts.username),
        "guest" if parts.password is None else unquote(parts.password),
    )


def method_frame(name: str, /, **fields: Any) -> bytes:
    writer = FrameWriter(FRAME_MAX)
    channel = 0 if name.startswith("connection.") else CHANNEL
    writer.frame(METHOD, channel, encode_method(name, **fields))
    return b"".join(writer.take())


_OPEN_CHANNEL = method_frame("channel.open")
_CLOSE = method_frame("connection.close", reply_code=200)


class Received(NamedTuple):
    """A method, with its content if it has any."""

    name: str
    fields: Any
    header: bytes = b""
    body: bytes = b""


class Connection:
    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock
        self.framer = Framer(FRAME_MAX)

    def _advance(self, awaited: str) -> None:
        """Move the framer to the next frame that is no heartbeat."""
        framer = self.framer
        while not (whole := framer.advance()) or framer.kind == HEARTBEAT:
            if not whole:
                framer.feed(self._read(awaited))

    def _read(self, awaited: str) -> bytes:
        try:
            data = self.sock.recv(_READ_BYTES)
        except TimeoutError as error:
            if error.errno is not None:  # The network's, and not ours.
                raise
            raise Silence(f"no {awaited} came within {self.sock.gettimeout():g} s") from None
        if not data:
            raise ClientError(f"the broker hung up before {awaited}")
        if awaited == "connection.start" and not self.framer.data and data[0] != METHOD:
            raise ClientError("the server does not speak AMQP 0-9-1")
        return data

    def _payload(self, kind: int, awaited: str) -> bytes:
        self._advance(awaited)
        if self.framer.kind != kind:
            raise ClientError(f"the broker sent another kind of frame in place of {awaited}")
        return self.framer.payload()

    def expect(self, *names: str) -> bytes:
        """Wait for one of these methods, and return it undecoded, which keeps churn cheap."""
        payload = self._payload(METHOD, names[0])
        if method_name(self.framer.method) not in names:
            raise unexpected(payload)
        return payload

    def receive(self, *names: str) -> Received:
        """Wait for one of these methods, and for its content."""
        name, fields = decode_method(self.expect(*names))
        if name not in ("basic.deliver", "basic.return"):
            return Received(name, fields)
        header = self._payload(HEADER, "a message's header")
        pieces, missing = [], int.from_bytes(header[4:12])
        while missing > 0:
            pieces.append(self._payload(BODY, "a message's body"))
            missing -= len(pieces[-1])
        return Received(name, fields, header, b"".join(pieces))

    def send(self, name: str, /, **fields: Any) -> None:
        self.sock.sendall(method_frame(name, **fields))

    def call(self, name: str, /, **fields: Any) -> Any:
        """Send a request, and return the fields of its reply."""
        self.send(name, **fields)
        return self.receive(f"{name}-ok").fields

    def call_each(self, name: str, requests: Iterable[dict[str, Any]]) -> None:
        """Make many requests of one kind, without a round trip for each."""
        frames = (method_frame(name, **fields) for fields in requests)
        while batch := list(islice(frames, _PIPELINE)):
            self.sock.sendall(b"".join(batch))
            for _ in batch:
                self.expect(f"{name}-ok")

    def depth(self, queue: str) -> int:
        return int(self.call("queue.declare", queue=queue, passive=True).message_count)

    def say_goodbye(self) -> None:
        """Close, passing over deliveries. With any unread, a reset would lose the last acks."""
        self.sock.settimeout(_GOODBYE_SECONDS)
        self.sock.sendall(_CLOSE)
        while True:
            self._advance("connection.close-ok")
            name = method_name(self.framer.method)
            if name == "connection.close-ok":
                return
            if name.endswith(".close"):
                raise unexpected(self.framer.payload())

    def __enter__(self) -> "Connection":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        with self.sock:
            if failure is None and self.sock.fileno() >= 0:
                close_all([self])


def exchange_all(connections: Sequence[Connection], request: bytes, reply: str) -> bytes:
    """Make one request on every connection at once, and return the last reply."""
    for connection in connections:
        connection.sock.sendall(request)
    return [connection.expect(reply) for connection in connections][-1]


def close_all(connections: Sequence[Connection]) -> None:
    try:
        exchange_all(connections, _CLOSE, "connection.close-ok")
    finally:
        for connection in connections:
            connection.sock.close()


class Dialer:
    """Opens connections. `server` and `frame_max` are known once one has been opened."""

    def __init__(
        self, address: Url, patience: float = PATIENCE_SECONDS, product: str = "leveret"
    ) -> None:
        self.address = address
        self.patience = patience
        self.server: dict[str, object] = {}
        self.frame_max = FRAME_MAX
        self._tls = ssl.create_default_context() if address.scheme == "amqps" else None
        capabilities = {"authentication_failure_close": True, "consumer_cancel_notify": True}
        self._login = method_frame(
            "connection.start-ok",
            client_properties=table_from_python({"product": product, "capabilities": capabilities}),
            mechanism="PLAIN",
            response=to_bytes(f"\0{address.user}\0{address.password}"),
            locale="en_US",
        )
        self._tune_and_open = b""

    def open(self) -> Connection:
        return self.open_many(1)[0]

    def open_many(self, count: int) -> list[Connection]:
        opened: list[Connection] = []
        try:
            for first in range(0, count, _DIALLED_TOGETHER):
                for _ in range(min(_DIALLED_TOGETHER, count - first)):
                    opened.append(Connection(self._dial()))
                self._shake_hands(opened[first:])
        except BaseException:
            for connection in opened:
                connection.sock.close()
            raise
        return opened

    def _dial(self) -> socket.socket:
        address = self.address
        try:
            sock = socket.create_connection((address.host, address.port), self.patience)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return self._tls.wrap_socket(sock, server_hostname=address.host) if self._tls else sock
        except (OSError, UnicodeError) as error:
            raise ClientError(f"cannot connect to {address}: {error}") from None

    def _shake_hands(self, connections: list[Connection]) -> None:
        start = exchange_all(connections, PROTOCOL_HEADER, "connection.start")
        tune = exchange_all(connections, self._login, "connection.tune")
        if not self._tune_and_open:
            self.server = table_to_python(decode_method(start).fields.server_properties)
            self.frame_max = min(decode_method(tune).fields.frame_max or FRAME_MAX, FRAME_MAX)
            self._tune_and_open = method_frame(
                "connection.tune-ok", channel_max=CHANNEL, frame_max=self.frame_max
            ) + method_frame("connection.open", virtual_host=self.address.vhost)
        exchange_all(connections, self._tune_and_open, "connection.open-ok")
        exchange_all(connections, _OPEN_CHANNEL, "channel.open-ok")
