"""`leveret publish`: messages from a pipe, each confirmed by the broker."""

import codecs
import io
import os
import sys
from collections.abc import Iterable, Iterator
from typing import cast

import click

from leveret.broker.cli.pipeline import connected, from_json, short_name, url_option
from leveret.broker.cli.terminal import printable
from leveret.broker.client.blocking import BlockingClient, Dialer, Silence
from leveret.broker.client.errors import BrokerError
from leveret.broker.client.receipts import NACKED, TAKEN, Receipts
from leveret.protocol.properties import (
    DELIVERY_MODE,
    NAMES,
    get_headers,
    get_property,
    header_from_python,
    with_headers,
    with_property,
)
from leveret.protocol.strings import address_key, make_address
from leveret.protocol.tables import table_from_python
from leveret.protocol.uris import Uri

# What is sent before waiting for confirms: little enough that returns cannot fill the socket.
_BATCH_BYTES = 128 * 1024
_READ_BYTES = 64 * 1024
_LARGEST_BODY = 512 << 20  # No broker can be set to take more.
_PERSISTENT = b"\x02"
_NUMERIC = ("delivery_mode", "priority", "timestamp")


def _pairs(_context: click.Context, _parameter: click.Parameter, given: Iterable[str]) -> object:
    if not all("=" in pair for pair in given):
        raise click.BadParameter("it must look like NAME=VALUE")
    return dict(pair.split("=", 1) for pair in given)


@click.command()
@click.argument("key", required=False, callback=short_name)
@click.argument("bodies", metavar="[BODY]...", nargs=-1)
@url_option
@click.option(
    "-e",
    "--exchange",
    default="",
    callback=short_name,
    help="Without it, KEY is the name of a queue.",
)
@click.option(
    "-H",
    "--header",
    "headers",
    metavar="NAME=VALUE",
    multiple=True,
    callback=_pairs,
    help="A header; may be repeated. A whole number is sent as a number.",
)
@click.option(
    "-P",
    "--property",
    "named",
    metavar="NAME=VALUE",
    multiple=True,
    callback=_pairs,
    help="A property such as content_type; may be repeated.",
)
@click.option("--transient", is_flag=True, help="The messages need not survive a restart.")
@click.option("--allow-unroutable", is_flag=True, help="Do not fail if no queue gets a message.")
@click.option("-0", "--null", is_flag=True, help="Bodies end with a NUL byte, not a line break.")
@click.option("--whole", is_flag=True, help="All of the input is one body.")
@click.option("--json", "as_json", is_flag=True, help="Lines are as `consume --json` writes them.")
@click.option(
    "--timeout",
    type=click.IntRange(1, 10**6),
    default=60,
    metavar="SECONDS",
    help="How long to wait for the broker: 60.",
)
def publish(
    key: str | None,
    bodies: tuple[str, ...],
    uri: Uri,
    exchange: str,
    headers: dict[str, str],
    named: dict[str, str],
    transient: bool,
    allow_unroutable: bool,
    null: bool,
    whole: bool,
    as_json: bool,
    timeout: int,
) -> None:
    """Publish the lines of standard input, or each BODY.

    KEY is the routing key. The exit status is 0 only if the broker confirmed every message and
    a queue took each.
    """
    if null + whole + as_json + bool(bodies) > 1:
        raise click.UsageError("BODY, --null, --whole and --json exclude each other")
    if key is None and not (exchange or as_json):
        raise click.UsageError("name a queue, or an exchange with --exchange")
    properties: dict[str, object] = {
        name: _number_or_text(value) if name in _NUMERIC else value for name, value in named.items()
    }
    if transient:
        properties["delivery_mode"] = 1
    try:
        options = _Options(properties, {n: _number_or_text(text) for n, text in headers.items()})
    except ValueError as error:
        raise click.UsageError(printable(str(error))) from None

    if bodies:
        reads: Iterable[list[bytes]] = [[os.fsencode(body) for body in bodies]]
    elif whole:
        reads = [[_everything()]]
    else:
        reads = _records(b"\0") if null else _lines()
    with connected(Dialer(uri, timeout, "leveret publish")) as client:
        sender = _Sender(client, exchange, mandatory=not allow_unroutable)
        try:
            _send_all(sender, reads, as_json, key, options)
        except (BrokerError, OSError) as error:
            error.add_note(f"{sender.confirmed} messages were confirmed")
            raise


def _number_or_text(value: str) -> int | str:
    """Only what reads back the same is a number, so `007` stays text."""
    digits = value.removeprefix("-")
    numeric = digits.isdecimal() and len(digits) < 19 and str(int(value)) == value
    return int(value) if numeric else value


class _Options:
    """The properties and headers on the command line. Raises ValueError."""

    def __init__(self, properties: dict[str, object], headers: dict[str, object]) -> None:
        given = header_from_python(0, properties)
        self._properties = {n: get_property(given, n) for n in map(NAMES.index, properties)}
        self._headers = table_from_python(headers)

    def applied_to(self, header: bytes) -> bytes:
        """These properties replace a message's own. The rest of its content header stays."""
        if not get_property(header, DELIVERY_MODE):
            header = with_property(header, DELIVERY_MODE, _PERSISTENT)
        for which, value in self._properties.items():
            header = with_property(header, which, value)
        return (
            with_headers(header, get_headers(header) | self._headers) if self._headers else header
        )


def _send_all(
    sender: "_Sender",
    reads: Iterable[list[bytes]],
    as_json: bool,
    key: str | None,
    options: _Options,
) -> None:
    address, header = sender.address(key or ""), options.applied_to(header_from_python(0, {}))
    for records in reads:
        for body in records:
            if as_json:
                try:
                    own_key, own, body = from_json(body)
                    address = sender.address((own_key or "") if key is None else key)
                    header = options.applied_to(own)
                except (ValueError, RecursionError) as error:
                    sender.flush()
                    raise click.ClickException(
                        printable(f"message {sender.sent + 1} is malformed: {error}; ")
                        + f"the {sender.confirmed} before it were confirmed"
                    ) from None
            sender.add(address, header, body)
        # The next read may take long, as after `tail -f`.
        sender.flush()


def _everything() -> bytes:
    body = bytearray()
    while data := sys.stdin.buffer.read(_READ_BYTES):
        body += data
        _check_size(len(body))
    return bytes(body)


def _check_size(size: int) -> None:
    if size > _LARGEST_BODY:
        raise click.ClickException(f"a message is larger than {_LARGEST_BODY >> 20} MiB")


def _records(separator: bytes) -> Iterator[list[bytes]]:
    """The records that each read of standard input completes."""
    unfinished = bytearray()
    while data := cast(io.BufferedReader, sys.stdin.buffer).read1(_READ_BYTES):
        *finished, rest = data.split(separator)
        if finished:
            finished[0] = bytes(unfinished) + finished[0]
            unfinished.clear()
            yield finished
        unfinished += rest
        _check_size(len(unfinished))
    if unfinished:
        yield [bytes(unfinished)]


def _lines() -> Iterator[list[bytes]]:
    for number, lines in enumerate(_records(b"\n")):
        if number == 0:
            lines[0] = lines[0].removeprefix(codecs.BOM_UTF8)
        yield [line.removesuffix(b"\r") for line in lines if line.strip()]


class _Sender:
    def __init__(self, client: BlockingClient, exchange: str, mandatory: bool) -> None:
        self.sent = 0
        self.confirmed = 0
        self._client = client
        self._exchange = exchange
        self._mandatory = mandatory
        self._addresses: list[bytes] = []  # Of this batch.
        self._refused = 0
        self._returned: list[int] = []
        self._is_count_exact = True
        client.call("confirm.select")
        client.channel.receipts = Receipts(self._answered)

    def address(self, key: str) -> bytes:
        return make_address(self._exchange, key)

    def add(self, address: bytes, header: bytes, body: bytes) -> None:
        header = header[:4] + len(body).to_bytes(8) + header[12:]
        self.sent = self._client.channel.publish(address, header, body, self._mandatory)
        self._addresses.append(address)
        if self._client.connection.writer.size() >= _BATCH_BYTES:
            self.flush()

    def _answered(self, number: int, outcome: int, returned: bytes) -> None:
        if outcome == TAKEN:
            self.confirmed += 1
        elif outcome == NACKED:
            self._refused += 1
        else:
            self._returned.append(number)
            self._is_count_exact = self._is_count_exact and bool(returned)

    def _has_all_answers(self) -> bool:
        return self.confirmed + self._refused + len(self._returned) == self.sent

    def flush(self) -> None:
        """Send what was added, and wait for the broker's answer to each."""
        try:
            self._client.wait(self._has_all_answers, "confirm")
        except (Silence, TimeoutError):
            raise BrokerError("no confirm came in time; the broker may have an alarm") from None
        of_all = f"of {self.sent} messages"
        if self._refused:
            problem = f"the broker refused {self._refused} {of_all}, as a full queue does"
        elif self._returned and self._is_count_exact:
            key = address_key(self._addresses[self._returned[0] - self.sent - 1])
            problem = f"no queue took {len(self._returned)} {of_all} (key '{key}')"
        elif self._returned:
            problem = f"no queue took some of the last {len(self._addresses)} {of_all}"
        else:
            self._addresses.clear()
            return
        raise click.ClickException(printable(f"{problem}; stopped there"))
