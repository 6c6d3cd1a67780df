"""The leader's end of a connection from a standby. `dialling.py` has the protocol."""

import asyncio
import json
import socket
import ssl
from typing import Any, cast

from leveret.broker.cluster.dialling import HANDSHAKE_SECONDS
from leveret.broker.cluster.relay import limit_unsent


class Arrival(asyncio.Protocol):
    """Holds the connection until the protocol of the standby's client takes it over."""

    transport: asyncio.Transport

    def __init__(self) -> None:
        self._unread = b""
        self._is_lost = False
        self._has_client_tls = False
        self._changed = asyncio.Event()

    @classmethod
    async def accept(cls, sock: socket.socket, context: ssl.SSLContext) -> "Arrival":
        """Raises OSError, such as an SSLError for anyone who is no node of this cluster."""
        limit_unsent(sock)
        arrival = cls()
        await asyncio.get_running_loop().connect_accepted_socket(
            lambda: arrival, sock, ssl=context, ssl_handshake_timeout=HANDSHAKE_SECONDS
        )
        return arrival

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._unread += data
        self._changed.set()

    def connection_lost(self, error: Exception | None) -> None:
        self._is_lost = True
        self._changed.set()

    async def read_line(self) -> Any:
        """As JSON. Raises OSError."""
        while b"\n" not in self._unread:
            self.check_open()
            self._changed.clear()
            await self._changed.wait()
        line, _, self._unread = self._unread.partition(b"\n")
        return json.loads(line)

    def check_open(self) -> None:
        if self._is_lost:
            raise ConnectionResetError("the other node has hung up")

    async def start_client_tls(self, context: ssl.SSLContext, seconds: float) -> None:
        """Within the nodes' own. Raises OSError."""
        inner = await asyncio.get_running_loop().start_tls(
            self.transport, self, context, server_side=True, ssl_handshake_timeout=seconds
        )
        self.transport, self._has_client_tls = cast(asyncio.Transport, inner), True

    def hand_to(self, protocol: asyncio.Protocol) -> None:
        self.check_open()
        transport = self.transport
        transport.set_protocol(protocol)
        seen = transport if self._has_client_tls else cast(asyncio.Transport, _Plain(transport))
        protocol.connection_made(seen)
        if self._unread:
            protocol.data_received(self._unread)


class _Plain:
    """A transport that hides the nodes' TLS, whose certificate must never log a client in."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self.write, self.writelines = transport.write, transport.writelines
        self.is_closing = transport.is_closing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def get_extra_info(self, name: str, default: object = None) -> Any:
        is_shown = name in ("socket", "sockname", "peername")
        return self._transport.get_extra_info(name, default) if is_shown else default
