"""The leader's end of a connection from a standby. `dialling.py` has the protocol."""

import asyncio
import json
import socket
import ssl
from typing import Any, cast

from leveret.broker.cluster.dialling import HANDSHAKE_SECONDS, READY
from leveret.broker.cluster.relay import limit_unsent
from leveret.broker.cluster.tunnel import Tunnel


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
        plain, _ = await asyncio.get_running_loop().connect_accepted_socket(lambda: arrival, sock)
        plain.set_write_buffer_limits(0)  # What waits, waits in the `Tunnel`, where it is counted.
        arrival.transport = plain
        plain.write(READY)  # Bytes that came before this step would not reach TLS.
        await arrival._start_tls(context, HANDSHAKE_SECONDS)
        return arrival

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
        await self._start_tls(context, seconds)
        self._has_client_tls = True

    async def _start_tls(self, context: ssl.SSLContext, seconds: float) -> None:
        inner = await asyncio.get_running_loop().start_tls(
            self.transport, self, context, server_side=True, ssl_handshake_timeout=seconds
        )
        self.transport = cast(asyncio.Transport, inner)

    def hand_to(self, protocol: asyncio.Protocol) -> None:
        self.check_open()
        protocol.connection_made(Tunnel(self.transport, protocol, self._has_client_tls))
        if self._unread:
            protocol.data_received(self._unread)
