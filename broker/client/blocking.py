"""The client on a blocking socket, with one channel, for commands that must start quickly."""

import contextlib
import socket
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

from leveret.broker.client.channel import Channel, Delivery
from leveret.broker.client.connection import FRAME_MAX, Connection
from leveret.broker.client.errors import BrokerError
from leveret.protocol.errors import AmqpError
from leveret.protocol.methods import Method, encode_method
from leveret.protocol.uris import Uri

if TYPE_CHECKING:
    import ssl

PATIENCE_SECONDS = 30.0

# Requests sent ahead of their replies: few enough that neither side's socket buffer fills.
_PIPELINE = 100
# Handshakes under way at once: few enough for a listener's default backlog.
_DIALLED_TOGETHER = 50
_READ_BYTES = 64 * 1024
_OPEN_CHANNEL = encode_method("channel.open")


class Silence(BrokerError):
    """The socket's timeout passed."""


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Turn a broken socket or frame into a `BrokerError`, with any notes in its text."""
    try:
        yield
    except (BrokerError, OSError, AmqpError) as error:
        reason = str(error)
        if isinstance(error, AmqpError):
            reason = f"the broker sent a malformed frame: {error.reason}"
        elif isinstance(error, OSError):
            reason = f"lost the broker: {error}"
        raise BrokerError("; ".join([reason, *getattr(error, "__notes__", [])])) from error


class Received(NamedTuple):
    tag: int
    redelivered: bool
    address: bytes
    header: bytes
    body: bytes


class BlockingClient:
    """The methods raise BrokerError or OSError.

    No frame is taken beyond the one that is awaited, so a caller can take over `sock` and
    `connection.framer` for a while.
    """

    channel: Channel

    def __init__(self, sock: socket.socket, connection: Connection) -> None:
        self.sock = sock
        self.connection = connection
        self.deliveries: deque[Received] = deque()  # Those that `receive` has not yet returned.
        self._replies: deque[Method | BrokerError] = deque()

    def flush(self) -> None:
        if self.connection.writer.size():
            self.sock.sendall(b"".join(self.connection.writer.take()))

    def _advance(self, awaited: str) -> None:
        """Take one frame."""
        while not self.connection.take_frame():
            self.flush()
            try:
                data = self.sock.recv(_READ_BYTES)
            except TimeoutError as error:
                if error.errno is not None:  # The network's, and not ours.
                    raise
                raise Silence(f"no {awaited} came within {self.sock.gettimeout():g} s") from None
            if not data:
                raise BrokerError(f"the broker hung up, and no {awaited} came")
            self.connection.feed(data)
            if self.connection.is_finished:
                return

    def _check(self, failure: BrokerError | None) -> None:
        if failure is not None:
            with contextlib.suppress(OSError):
                self.flush()
            closed = "channel" if self.connection.failure is None else "connection"
            prefix = f"the broker closed the {closed}: " if failure.code else ""
            raise BrokerError(f"{prefix}{failure}", failure.code)

    def wait(self, is_over: Callable[[], object], awaited: str) -> None:
        while not is_over():
            self._check(self.channel.failure)
            self._advance(awaited)

    def shake_hands(self) -> bool:
        """Take one step, so that many can go side by side. Returns whether the last is taken."""
        connection = self.connection
        self._advance("answer to the handshake")
        self._check(connection.failure)
        if connection.is_open:
            self.channel = connection.new_channel()
            self.channel.on_delivery = self._delivered
            self.channel.request(_OPEN_CHANNEL, self._replies.append)
        self.flush()
        return connection.is_open

    # Requests

    def ask(self, *payloads: bytes) -> None:
        """Each must be followed by a `reply`."""
        for payload in payloads:
            self.channel.request(payload, self._replies.append)
        self.flush()

    def reply(self) -> Any:
        """The fields of the next one."""
        self.wait(self._replies.__len__, "reply")
        reply = self._replies.popleft()
        if isinstance(reply, Method):
            return reply.fields
        self._check(reply)

    def call(self, name: str, /, **fields: Any) -> Any:
        self.ask(encode_method(name, **fields))
        return self.reply()

    def call_each(self, name: str, requests: Iterable[dict[str, Any]]) -> None:
        """Make many requests of one kind, without a round trip for each."""
        payloads = (encode_method(name, **fields) for fields in requests)
        while batch := list(islice(payloads, _PIPELINE)):
            self.ask(*batch)
            for _ in batch:
                self.reply()

    def depth(self, queue: str) -> int:
        return int(self.call("queue.declare", queue=queue, passive=True).message_count)

    # Deliveries

    def _delivered(self, it: Delivery) -> None:
        self.deliveries.append(Received(it.tag, it.redelivered, it.address, it.header, it.body))

    def receive(self) -> Received:
        self.wait(self.deliveries.__len__, "delivery")
        return self.deliveries.popleft()

    def ack(self, tag: int) -> None:
        self.channel.ack(tag)
        self.channel.write_acks()
        self.flush()

    # The end

    def close_channel(self) -> None:
        """Unlike the connection's end, this tells of a refusal or a delivery that came before."""
        self.call("channel.close", reply_code=200)

    def await_close(self) -> None:
        """With input unread, a reset could lose the last acks."""
        while not self.connection.is_finished:
            self._advance("connection.close-ok")

    def __enter__(self) -> "BlockingClient":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        with self.sock:
            if failure is None and self.sock.fileno() >= 0:
                close_all([self])


def ask_all(clients: Sequence[BlockingClient], name: str, /, **fields: Any) -> None:
    """Make one request on every connection at once."""
    payload = encode_method(name, **fields)
    for client in clients:
        client.ask(payload)
    for client in clients:
        client.reply()


def close_all(clients: Sequence[BlockingClient]) -> None:
    try:
        for client in clients:
            client.connection.close()
            client.flush()
        for client in clients:
            client.await_close()
    finally:
        for client in clients:
            client.sock.close()


class Dialer:
    """Opens connections, which the broker lists under `name`."""

    def __init__(self, uri: Uri, patience: float = PATIENCE_SECONDS, name: str = "leveret") -> None:
        self.uri = uri
        self.patience = patience
        self.address = f"[{uri.host}]:{uri.port}" if ":" in uri.host else f"{uri.host}:{uri.port}"
        self.frame_max = FRAME_MAX  # As agreed for the last connection.
        self._name = name
        self._tls: ssl.SSLContext | None = None

    def open(self) -> BlockingClient:
        return self.open_many(1)[0]

    def open_many(self, count: int) -> list[BlockingClient]:
        opened: list[BlockingClient] = []
        try:
            for first in range(0, count, _DIALLED_TOGETHER):
                for _ in range(min(_DIALLED_TOGETHER, count - first)):
                    opened.append(self._dial())
                    opened[-1].flush()
                shaking = opened[first:]
                while shaking:
                    shaking = [client for client in shaking if not client.shake_hands()]
                for client in opened[first:]:
                    client.reply()
                    self.frame_max = client.connection.writer.frame_max
        except BaseException:
            for client in opened:
                client.sock.close()
            raise
        return opened

    def _dial(self) -> BlockingClient:
        uri = self.uri
        seconds = uri.number("connection_timeout", 0) / 1000 or self.patience
        try:
            sock = socket.create_connection((uri.host, uri.port), seconds)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if uri.tls:
                sock = self._secured(sock)
        except (OSError, ValueError) as error:
            raise BrokerError(f"cannot connect to {self.address}: {error}") from None
        if seconds != self.patience:
            sock.settimeout(self.patience)
        connection = Connection(uri, self._name, 0)
        connection.heartbeat = 0  # Whatever the URI says, none could be sent while a pipe blocks.
        return BlockingClient(sock, connection)

    def _secured(self, sock: socket.socket) -> socket.socket:
        from leveret.broker.client import tls  # Loading OpenSSL would slow every start.

        try:
            self._tls = self._tls or tls.context_for(self.uri)
            sock = self._tls.wrap_socket(sock, server_hostname=tls.server_name(self.uri) or None)
            tls.check_depth(self.uri, sock)
        except BaseException:
            sock.close()
            raise
        return sock
