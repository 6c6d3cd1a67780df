"""A blocking AMQP client with one channel, for everything around the per-message loop."""

import socket
import ssl
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any
from urllib.parse import unquote, urlsplit

from leveret.broker.bench.errors import BenchError, unexpected
from leveret.protocol.frames import HEARTBEAT, METHOD, PROTOCOL_HEADER, Framer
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


@dataclass(frozen=True)
class Address:
    scheme: str
    host: str
    port: int
    vhost: str
    user: str
    password: str = field(repr=False)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_url(url: str) -> Address:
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
    return Address(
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


class Connection:
    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock
        self.framer = Framer(FRAME_MAX)

    def expect(self, name: str) -> bytes:
        """Wait for a method, and return its payload undecoded, which keeps churn cheap."""
        framer = self.framer
        while True:
            if not framer.advance():
                framer.feed(self._receive(name))
            elif framer.kind != HEARTBEAT:
                break
        if framer.kind != METHOD:
            raise BenchError(f"the broker sent content in place of {name}")
        if method_name(framer.method) != name:
            raise unexpected(framer.payload())
        return framer.payload()

    def _receive(self, awaited: str) -> bytes:
        try:
            data = self.sock.recv(65536)
        except TimeoutError:
            raise BenchError(f"no {awaited} came within {self.sock.gettimeout():g} s") from None
        if not data:
            raise BenchError(f"the broker hung up before {awaited}")
        if awaited == "connection.start" and not self.framer.data and data[0] != METHOD:
            raise BenchError("the server does not speak AMQP 0-9-1")
        return data

    def call(self, name: str, /, **fields: Any) -> Any:
        """Send a request, and return the fields of its reply."""
        self.sock.sendall(method_frame(name, **fields))
        return decode_method(self.expect(f"{name}-ok")).fields

    def call_each(self, name: str, requests: Iterable[dict[str, Any]]) -> None:
        """Make many requests of one kind, without a round trip for each."""
        frames = (method_frame(name, **fields) for fields in requests)
        while batch := list(islice(frames, _PIPELINE)):
            self.sock.sendall(b"".join(batch))
            for _ in batch:
                self.expect(f"{name}-ok")

    def depth(self, queue: str) -> int:
        return int(self.call("queue.declare", queue=queue, passive=True).message_count)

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
        self, address: Address, patience: float = PATIENCE_SECONDS, product: str = "leveret bench"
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
            raise BenchError(f"cannot connect to {address}: {error}") from None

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
