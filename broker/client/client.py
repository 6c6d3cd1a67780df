"""Another broker, dialled on the loop: TLS, the handshake, heartbeats, requests and the goodbye."""

import asyncio
import functools
import os
import ssl
from collections.abc import Callable
from typing import Any, cast

from leveret import __version__
from leveret.broker.client.channel import Channel
from leveret.broker.client.dialled import FRAME_MAX, Dialled
from leveret.broker.client.errors import BrokerError
from leveret.broker.core.turns import Turns
from leveret.protocol.frames import FRAME_MIN, PROTOCOL_HEADER
from leveret.protocol.methods import Method, encode_method
from leveret.protocol.strings import to_bytes
from leveret.protocol.tables import Table, as_text, encode_table, table_from_python
from leveret.protocol.uris import Uri
from leveret.protocol.writer import HEARTBEAT_FRAME
from leveret.storage.worker import Cancellable

_CONNECT_MS = 15_000
_HEARTBEAT_SECONDS = 10
_REPLY_SECONDS = 60
_GOODBYE_SECONDS = 5
# Half periods of silence after which the broker is given up.
_MISSED_BEATS = 5
_CAPABILITIES = ("authentication_failure_close", "connection.blocked", "consumer_cancel_notify")


@functools.cache
def _system_context() -> ssl.SSLContext:
    """Reading the system's authorities takes tens of milliseconds."""
    return ssl.create_default_context()


def _tls_context(options: dict[str, str]) -> ssl.SSLContext:
    verifies = options.get("verify") != "verify_none"
    checks_name = verifies and options.get("server_name_indication") != "disable"
    if checks_name and options.keys().isdisjoint(("cacertfile", "certfile")):
        return _system_context()
    context = ssl.create_default_context(cafile=options.get("cacertfile"))
    context.check_hostname = checks_name
    context.verify_mode = ssl.CERT_REQUIRED if verifies else ssl.CERT_NONE
    if "certfile" in options:
        # With no password at all, OpenSSL would ask for one on the terminal.
        password = options.get("password", "")
        context.load_cert_chain(options["certfile"], options.get("keyfile"), password)
    return context


def _login(uri: Uri) -> dict[str, Any]:
    mechanism = uri.options.get("auth_mechanism", "plain").upper()
    user, password = ("guest" if part is None else part for part in (uri.user, uri.password))
    responses = {
        "PLAIN": to_bytes(f"\0{user}\0{password}"),
        "AMQPLAIN": encode_table(table_from_python({"LOGIN": user, "PASSWORD": password})),
        "EXTERNAL": b"",
    }
    return {"mechanism": mechanism, "response": responses[mechanism], "locale": "en_US"}


def _explained(error: Exception) -> str:
    if isinstance(error, ssl.SSLError):
        return getattr(error, "verify_message", None) or error.reason or str(error)
    if isinstance(error, OSError) and error.errno and error.errno > 0:
        return os.strerror(error.errno)
    return "it did not answer in time" if isinstance(error, TimeoutError) else str(error)


class Client:
    """Its coroutines raise BrokerError. Whoever calls `open` must call `close` or `abort`."""

    def __init__(
        self,
        uri: Uri,
        turns: Turns,
        may_write: Callable[[], bool] = lambda: True,
        max_message_size: int = 1 << 31,
    ) -> None:
        self.uri = uri
        self.properties: Table = {}  # The server's.
        self.failure: BrokerError | None = None
        self.channel_max = 0
        # Gets why the broker takes no publishes, or nothing once it takes them again.
        self.on_blocked: Callable[[str], None] = lambda _: None
        self.on_lost: Callable[[BrokerError], None] = lambda _: None
        self.dialled = Dialled(turns, may_write, max_message_size, self._take_method, self._lost)
        self._turns = turns
        self._transport: asyncio.Transport | None = None
        self._handshake: asyncio.Queue[Method | BrokerError] = asyncio.Queue()
        self._timer: Cancellable | None = None
        self._gone = asyncio.Event()

    def told(self, name: str) -> str:
        """One of the server's properties."""
        return as_text(self.properties.get(name)) or ""

    async def open(self, name: str) -> None:
        """`name` is what the other broker lists the connection as."""
        try:
            async with asyncio.timeout(self.uri.number("connection_timeout", _CONNECT_MS) / 1000):
                await self._connect()
                await self._shake_hands(name)
        except (OSError, ValueError) as error:
            raise BrokerError(f"cannot connect: {_explained(error)}") from None

    async def _connect(self) -> None:
        uri = self.uri
        secured: dict[str, Any] = {}
        if uri.tls:
            try:
                secured["ssl"] = await asyncio.to_thread(_tls_context, uri.options)
            except OSError as error:
                raise BrokerError(f"cannot use the TLS files: {_explained(error)}") from None
            name = uri.options.get("server_name_indication", uri.host)
            secured["server_hostname"] = "" if name == "disable" else name
        self._transport, _ = await asyncio.get_running_loop().create_connection(
            lambda: cast(asyncio.Protocol, self.dialled), uri.host, uri.port, **secured
        )
        if self.failure is None:
            self._transport.write(PROTOCOL_HEADER)

    async def _shake_hands(self, name: str) -> None:
        uri = self.uri
        self.properties = (await self._expect("connection.start")).server_properties
        ours: dict[str, object] = {
            "product": "Leveret",
            "version": __version__,
            "connection_name": name,
            "capabilities": dict.fromkeys(_CAPABILITIES, True),
        }
        self._send("connection.start-ok", client_properties=table_from_python(ours), **_login(uri))
        tune = await self._expect("connection.tune")
        frame_max = min(filter(None, (tune.frame_max, uri.number("frame_max", 0), FRAME_MAX)))
        self.channel_max = min(filter(None, (tune.channel_max, uri.number("channel_max", 0), 2047)))
        heartbeat = uri.number("heartbeat", _HEARTBEAT_SECONDS)
        self.dialled.outgoing.writer.frame_max = max(frame_max, FRAME_MIN)
        limits = {"channel_max": self.channel_max, "frame_max": frame_max}
        self._send("connection.tune-ok", heartbeat=heartbeat, **limits)
        self._send("connection.open", virtual_host=uri.vhost)
        await self._expect("connection.open-ok")
        if heartbeat:
            self._beat(heartbeat / 2, 0, 0)

    def _send(self, name: str, /, **fields: Any) -> None:
        self.dialled.outgoing.method(0, encode_method(name, **fields))

    async def _expect(self, name: str) -> Any:
        method = await self._handshake.get()
        if isinstance(method, BrokerError):
            raise method
        if method.name != name:
            raise BrokerError(f"the broker sent {method.name} in place of {name}")
        return method.fields

    def _beat(self, seconds: float, reads: int, missed: int) -> None:
        dialled = self.dialled
        if self.failure is not None or dialled.transport.is_closing():
            return
        # While we do not read, silence proves nothing.
        missed = missed + 1 if dialled.reads == reads and not dialled.pauses else 0
        if missed > _MISSED_BEATS:
            self.abort("the broker has missed its heartbeats")
            return
        if not dialled.transport.get_write_buffer_size():
            dialled.transport.write(HEARTBEAT_FRAME)
        self._timer = self._turns.call_later(seconds, self._beat, seconds, dialled.reads, missed)

    def _take_method(self, method: Method) -> None:
        if method.name == "connection.blocked":
            self.on_blocked(method.fields.reason or "it gives no reason")
        elif method.name == "connection.unblocked":
            self.on_blocked("")
        elif method.name == "connection.close":
            self._fail(BrokerError(method.fields.reply_text, method.fields.reply_code))
            self._send("connection.close-ok")
            self.dialled.outgoing.flush()
            self.dialled.transport.close()
        elif method.name == "connection.close-ok":
            self.dialled.transport.close()
        elif self._handshake.empty():
            self._handshake.put_nowait(method)

    # Channels

    async def channel(self) -> Channel:
        if self.failure is not None:
            raise self.failure
        channels = self.dialled.channels
        number = next((n for n in range(1, self.channel_max + 1) if n not in channels), 0)
        if not number:
            raise BrokerError(f"all of its {self.channel_max} channels are in use")
        channel = channels[number] = Channel(number, self.dialled.outgoing, self._free)
        await call(channel, "channel.open")
        return channel

    def _free(self, number: int) -> None:
        del self.dialled.channels[number]

    # The end

    def _fail(self, failure: BrokerError) -> None:
        if self.failure is None:
            self.failure = failure
            self._handshake.put_nowait(failure)
            for channel in list(self.dialled.channels.values()):
                channel.end(failure)
            self.on_lost(failure)

    def _lost(self, failure: BrokerError) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._gone.set()
        self._fail(failure)

    def close(self) -> None:
        """With unread input, simply closing the socket could lose the last acknowledgements."""
        if self._transport is None or self._gone.is_set():
            return
        if self._timer is not None:
            self._timer.cancel()
        if self.failure is None:
            for channel in self.dialled.channels.values():
                channel.write_acks()
            self._send("connection.close", reply_code=200)
            self._fail(BrokerError("the connection was closed"))
        self._timer = self._turns.call_later(_GOODBYE_SECONDS, self.abort)

    async def closed(self) -> None:
        if self._transport is not None:
            await self._gone.wait()

    def abort(self, reason: str = "the connection was closed") -> None:
        self._lost(BrokerError(reason))
        if self._transport is not None:
            self._transport.abort()


async def call_each(channel: Channel, payloads: list[bytes]) -> Method:
    """Make requests without a round trip for each, and return the last reply."""
    replies: asyncio.Queue[Method | BrokerError] = asyncio.Queue()
    for payload in payloads[:-1]:
        channel.request(payload, None)
    channel.request(payloads[-1], replies.put_nowait)
    try:
        async with asyncio.timeout(_REPLY_SECONDS):
            reply = await replies.get()
    except TimeoutError:
        reply = BrokerError(f"the broker did not answer within {_REPLY_SECONDS} s")
        channel.close(reply)
    if isinstance(reply, BrokerError):
        raise BrokerError(str(reply), reply.code)
    return reply


async def call(channel: Channel, name: str, /, **fields: Any) -> Any:
    """Make a request, and return the fields of its reply."""
    return (await call_each(channel, [encode_method(name, **fields)])).fields
