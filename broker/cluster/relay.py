"""Passes bytes between a standby's clients and the leader, within one budget for them all.

Each direction reads only when what it read before is sent, so a client that stops reading holds up
the leader's socket, and not the standby's memory.
"""

import asyncio
import contextlib
import select
import socket
import ssl
from collections.abc import Callable

_BUDGET_BYTES = 16 << 20
_READ_BYTES = 256 << 10
# A read of this size takes a whole TLS record, and so leaves nothing hidden from the event loop.
_RECORD_BYTES = 16 << 10
_UNSENT_BYTES = 64 << 10
_LINGER_SECONDS = 5
_CORK: int | None = getattr(socket, "TCP_CORK", None)
_NOT_NOW = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


def limit_unsent(sock: socket.socket) -> None:
    """Or the system holds megabytes for each client that does not read."""
    with contextlib.suppress(AttributeError, OSError):
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)


class Relays:
    """All of one node's. Past the budget, each reads one record, and only what it can send on."""

    def __init__(self) -> None:
        self.held_bytes = 0

    def is_short(self) -> bool:
        return self.held_bytes > _BUDGET_BYTES

    async def relay(self, client: socket.socket, leader: socket.socket) -> None:
        """Until the leader has no more to say, or this is cancelled. Closes both sockets."""
        with client, leader:
            for sock in (client, leader):
                limit_unsent(sock)
            with contextlib.suppress(OSError):  # The control socket is not TCP.
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            over = asyncio.Event()

            def client_ended(error: OSError | None) -> None:
                if error is not None:
                    over.set()
                else:
                    _say_no_more(leader)

            up = _Flow(self, client, leader, client_ended, lambda: None)
            down = _Flow(self, leader, client, lambda _: over.set(), over.set)
            try:
                await over.wait()
            finally:
                up.stop()
                down.stop()
            leader.close()
            await _linger(client)


def _say_no_more(leader: socket.socket) -> None:
    with contextlib.suppress(OSError, ValueError):
        leader.unwrap() if isinstance(leader, ssl.SSLSocket) else leader.shutdown(socket.SHUT_WR)


async def _linger(client: socket.socket) -> None:
    """Closing with input unread would reset the connection, and the leader's last words with it."""
    with contextlib.suppress(OSError):
        client.shutdown(socket.SHUT_WR)
        async with asyncio.timeout(_LINGER_SECONDS):
            while await asyncio.get_running_loop().sock_recv(client, _RECORD_BYTES):
                await asyncio.sleep(0)


class _Flow:
    """One direction. `source_ended` is called once all that came from the source is sent."""

    def __init__(
        self,
        relays: Relays,
        source: socket.socket,
        sink: socket.socket,
        source_ended: Callable[[OSError | None], None],
        sink_failed: Callable[[], None],
    ) -> None:
        self._relays = relays
        self._source, self._sink = source, sink
        self._source_ended, self._sink_failed = source_ended, sink_failed
        self._loop = asyncio.get_running_loop()
        self._unsent = memoryview(b"")
        self._held_bytes = 0
        self._has_ended = False
        self._error: OSError | None = None
        self._awaits_sink = False
        self._failure = select.poll()
        self._failure.register(source, 0)  # With no event asked for, it tells only of a failure.
        self._loop.add_reader(source.fileno(), self._read)

    def stop(self) -> None:
        self._loop.remove_reader(self._source.fileno())
        self._loop.remove_writer(self._sink.fileno())
        self._hold(b"")

    def _hold(self, data: bytes) -> None:
        self._relays.held_bytes += len(data) - self._held_bytes
        self._unsent, self._held_bytes = memoryview(data), len(data)

    def _read(self) -> None:
        is_short = self._relays.is_short()
        room = _RECORD_BYTES if is_short else _READ_BYTES
        parts = []
        try:
            while room >= _RECORD_BYTES:
                parts.append(part := self._source.recv(room))
                room -= len(part)
                self._has_ended = not part
                # TLS gives one record at a time. After a short one, there is rarely more.
                if len(part) != _RECORD_BYTES:
                    break
        except _NOT_NOW:
            pass
        except OSError as error:
            self._has_ended, self._error = True, error
        self._hold(b"".join(parts))
        # When a socket fails, uvloop calls its reader once more and then silently forgets it.
        # What came before a reset can still be read, so that watch must be ended and begun anew.
        if is_short or self._has_ended or self._failure.poll(0):
            self._await_sink()
        else:
            self._write()

    def _await_sink(self) -> None:
        if not self._awaits_sink:
            self._awaits_sink = True
            self._loop.remove_reader(self._source.fileno())
            self._loop.add_writer(self._sink.fileno(), self._write)

    def _send(self) -> None:
        """TLS sends one record at a time, and each would wake the leader."""
        gathers = len(self._unsent) > _RECORD_BYTES and isinstance(self._sink, ssl.SSLSocket)
        if gathers and _CORK:
            self._sink.setsockopt(socket.IPPROTO_TCP, _CORK, True)
        try:
            while self._unsent:
                self._unsent = self._unsent[self._sink.send(self._unsent) :]
        finally:
            if gathers and _CORK:
                self._sink.setsockopt(socket.IPPROTO_TCP, _CORK, False)

    def _write(self) -> None:
        try:
            self._send()
        except _NOT_NOW:
            self._await_sink()
            return
        except OSError:
            self.stop()
            self._sink_failed()
            return
        has_sent = self._held_bytes > 0
        self._hold(b"")
        if has_sent and (self._has_ended or self._relays.is_short()):
            self._await_sink()  # The next step must find room in it.
        elif self._has_ended:
            self.stop()
            self._source_ended(self._error)
        elif self._awaits_sink:
            self._awaits_sink = False
            self._loop.remove_writer(self._sink.fileno())
            self._loop.add_reader(self._source.fileno(), self._read)
