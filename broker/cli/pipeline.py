"""What the commands that speak AMQP share: a URL, a connection, and a message as a JSON line."""

import base64
import contextlib
import json
import socket
from collections.abc import Iterator

import click

from leveret.broker.cli.terminal import printable
from leveret.broker.client.blocking import BlockingClient, Dialer, Received, close_all, explained
from leveret.broker.client.errors import BrokerError
from leveret.protocol.strings import address_exchange, address_key, short_string
from leveret.protocol.typed_json import properties_from_json, properties_to_json
from leveret.protocol.uris import Uri, parse_uri

_GOODBYE_SECONDS = 5


def to_uri(_context: click.Context, _parameter: click.Parameter, url: str) -> Uri:
    try:
        uri = parse_uri(url)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None
    if not uri.host:
        raise click.BadParameter("it needs a host")
    return uri


def short_name(
    _context: click.Context, _parameter: click.Parameter, name: str | None
) -> str | None:
    try:
        short_string(name or "")
    except ValueError as error:
        raise click.BadParameter(printable(str(error))) from None
    return name


url_option = click.option(
    "--url",
    "uri",
    metavar="URL",
    default="amqp://localhost",
    envvar="LEVERET_AMQP_URL",
    callback=to_uri,
    help="amqp[s]://user:password@host:port/vhost, or set LEVERET_AMQP_URL. "
    "The default is guest on localhost.",
)


@contextlib.contextmanager
def connected(dialer: Dialer) -> Iterator[BlockingClient]:
    """Whatever goes wrong with the broker becomes a one-line error."""
    try:
        with explained():
            client = dialer.open()
            with client.sock:
                client.sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                try:
                    yield client
                except (KeyboardInterrupt, click.ClickException):
                    with contextlib.suppress(BrokerError), explained():
                        _say_goodbye(client)
                    raise
                _say_goodbye(client)
    except BrokerError as error:
        raise click.ClickException(printable(str(error))) from None


def _say_goodbye(client: BlockingClient) -> None:
    client.sock.settimeout(_GOODBYE_SECONDS)
    client.channel.on_delivery = None
    client.close_channel()
    close_all([client])


def to_json(delivery: Received) -> bytes:
    """In the shape that the HTTP API gives a message."""
    try:
        payload, encoding = delivery.body.decode(), "string"
    except UnicodeDecodeError:
        payload, encoding = base64.b64encode(delivery.body).decode(), "base64"
    properties, types = properties_to_json(delivery.header)
    message = {
        "exchange": address_exchange(delivery.address),
        "routing_key": address_key(delivery.address),
        "redelivered": delivery.redelivered,
        "properties": properties,
        **({"property_types": types} if types else {}),
        "payload": payload,
        "payload_encoding": encoding,
    }
    return json.dumps(message, separators=(",", ":")).encode()


def from_json(line: bytes) -> tuple[str | None, bytes, bytes]:
    """The routing key, a content header for an empty body, and the body. Raises ValueError."""
    message = json.loads(line)
    if not isinstance(message, dict) or not isinstance(message.get("payload"), str):
        raise ValueError("it must be an object with a string as 'payload'")
    key, properties = message.get("routing_key"), message.get("properties") or {}
    if not isinstance(key, str | None) or not isinstance(properties, dict):
        raise ValueError("'routing_key' must be a string, and 'properties' an object")
    if not isinstance(types := message.get("property_types") or {}, dict):
        raise ValueError("'property_types' must be an object")
    header = properties_from_json(0, properties, types)
    if message.get("truncated"):
        raise ValueError("its payload is truncated")
    match message.get("payload_encoding", "string"):
        case "string":
            return key, header, message["payload"].encode()
        case "base64":
            return key, header, base64.b64decode(message["payload"], validate=True)
    raise ValueError("'payload_encoding' must be string or base64")
