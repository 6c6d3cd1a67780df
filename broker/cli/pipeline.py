"""What `publish` and `consume` share: their AMQP connection, and a message as a line of JSON."""

import base64
import contextlib
import json
import socket
from collections.abc import Iterator
from typing import Any, NamedTuple

import click

from leveret.broker.bench.client import Address, Connection, Dialer, method_frame, parse_url
from leveret.broker.bench.errors import BenchError, unexpected
from leveret.broker.cli.terminal import printable
from leveret.protocol.errors import AmqpError
from leveret.protocol.frames import BODY, HEADER, HEARTBEAT, METHOD
from leveret.protocol.methods import decode_method
from leveret.protocol.properties import header_to_python
from leveret.protocol.strings import short_string

_GOODBYE_SECONDS = 5


def _address(_context: click.Context, _parameter: click.Parameter, url: str) -> Address:
    try:
        return parse_url(url)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def short_name(_context: click.Context, _parameter: click.Parameter, name: str | None) -> Any:
    try:
        short_string(name or "")
    except ValueError as error:
        raise click.BadParameter(printable(str(error))) from None
    return name


url_option = click.option(
    "--url",
    "address",
    metavar="URL",
    default="amqp://localhost",
    envvar="LEVERET_AMQP_URL",
    callback=_address,
    help="amqp[s]://user:password@host:port/vhost, or set LEVERET_AMQP_URL. "
    "The default is guest on localhost.",
)


class Received(NamedTuple):
    """A method, with its content if it has any."""

    name: str
    fields: Any
    header: bytes = b""
    body: bytes = b""


class Link:
    """One connection with one channel."""

    def __init__(self, connection: Connection, frame_max: int) -> None:
        self.connection = connection
        self.sock = connection.sock
        self.frame_max = frame_max

    def send(self, name: str, /, **fields: Any) -> None:
        self.sock.sendall(method_frame(name, **fields))

    def receive(self, *expected: str) -> Received:
        """Raises TimeoutError when the socket's timeout passes in silence."""
        payload = self._frame(METHOD)
        name, fields = decode_method(payload)
        if name not in expected:
            raise unexpected(payload)
        if name not in ("basic.deliver", "basic.return"):
            return Received(name, fields)
        header = self._frame(HEADER)
        pieces, missing = [], int.from_bytes(header[4:12])
        while missing > 0:
            pieces.append(self._frame(BODY))
            missing -= len(pieces[-1])
        return Received(name, fields, header, b"".join(pieces))

    def _frame(self, kind: int | None) -> bytes:
        framer = self.connection.framer
        while not (whole := framer.advance()) or framer.kind == HEARTBEAT:
            if not whole:
                if not (data := self.sock.recv(1 << 18)):
                    raise ConnectionError("it hung up")
                framer.feed(data)
        if kind is not None and framer.kind != kind:
            raise BenchError("the broker sent frames out of order")
        return framer.payload()

    def close(self) -> None:
        """Hanging up with deliveries unread would reset the socket, and lose the last acks."""
        self.sock.settimeout(_GOODBYE_SECONDS)
        self.send("connection.close", reply_code=200)
        while True:
            payload = self._frame(None)
            if self.connection.framer.kind == METHOD:
                name = decode_method(payload).name
                if name == "connection.close-ok":
                    return
                if name.endswith(".close"):
                    raise unexpected(payload)


@contextlib.contextmanager
def linked(address: Address, product: str, patience: float) -> Iterator[Link]:
    """Whatever goes wrong with the broker becomes a one-line error."""
    try:
        dialer = Dialer(address, patience, product)
        link = Link(dialer.open(), dialer.frame_max)
        with link.sock:
            link.sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            try:
                yield link
            except (KeyboardInterrupt, click.ClickException):
                with contextlib.suppress(BenchError, OSError, AmqpError):
                    link.close()
                raise
            link.close()
    except (BenchError, OSError, AmqpError) as error:
        reason = f"lost the broker: {error}" if isinstance(error, OSError) else str(error)
        notes = getattr(error, "__notes__", [])
        raise click.ClickException(printable("; ".join([reason, *notes]))) from None


def to_json(delivery: Received) -> bytes:
    """In the shape that the HTTP API gives a message."""
    try:
        payload, encoding = delivery.body.decode(), "string"
    except UnicodeDecodeError:
        payload, encoding = base64.b64encode(delivery.body).decode(), "base64"
    message = {
        "exchange": delivery.fields.exchange,
        "routing_key": delivery.fields.routing_key,
        "redelivered": delivery.fields.redelivered,
        "properties": header_to_python(delivery.header),
        "payload": payload,
        "payload_encoding": encoding,
    }
    return json.dumps(message, separators=(",", ":")).encode()


def from_json(line: bytes) -> tuple[str | None, dict[str, object], bytes]:
    """The routing key, properties and body. Raises ValueError."""
    message = json.loads(line)
    if not isinstance(message, dict) or not isinstance(message.get("payload"), str):
        raise ValueError("it must be an object with a string as 'payload'")
    key, properties = message.get("routing_key"), message.get("properties") or {}
    if not isinstance(key, str | None) or not isinstance(properties, dict):
        raise ValueError("'routing_key' must be a string, and 'properties' an object")
    if message.get("truncated"):
        raise ValueError("its payload is truncated")
    match message.get("payload_encoding", "string"):
        case "string":
            return key, properties, message["payload"].encode()
        case "base64":
            return key, properties, base64.b64decode(message["payload"], validate=True)
    raise ValueError("'payload_encoding' must be string or base64")
