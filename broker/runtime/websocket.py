"""A WebSocket as the transport of any protocol. wsproto reads and writes its frames.

Part of a frame is passed on as it comes, so a WebSocket never holds more than one read, and the
protocol's own limits apply. The protocol has its session from the first byte, so the connection
limits and the handshake's timeout cover the HTTP request too.
"""

import asyncio
import codecs
import logging
from collections.abc import Iterable, Iterator
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit

from wsproto import ConnectionType, WSConnection, events
from wsproto.connection import Connection, ConnectionState
from wsproto.frame_protocol import CloseReason
from wsproto.utilities import RemoteProtocolError

from leveret.broker.access.logins import is_loopback
from leveret.broker.core.settings import Upgrade, WebSockets
from leveret.broker.sessions.wire import Wire
from leveret.protocol.strings import clip

# One read may hold tens of thousands of frames. After this many, the other sockets go first.
_FRAMES_AT_ONCE = 200
_FRAGMENT_BYTES = 1 << 20
_Utf8Decoder = codecs.getincrementaldecoder("utf-8")

log = logging.getLogger("leveret.connection")

Data = bytes | bytearray | memoryview


def _is_utf8(parts: list[memoryview]) -> bool:
    decoder = _Utf8Decoder()
    try:
        for part in parts:
            decoder.decode(part, part is parts[-1])
    except UnicodeDecodeError:
        return False
    return True


def _by_message(pieces: Iterable[Data], joins_bodies: bool) -> list[list[Data]]:
    """A lent body is a view, and has a piece before and after it."""
    messages: list[list[Data]] = []
    follows_body = False
    for piece in pieces:
        is_body = joins_bodies and isinstance(piece, memoryview)
        if is_body or follows_body:
            messages[-1].append(piece)
        else:
            messages.append([piece])
        follows_body = is_body
    return messages


def _is_local_page(origin: str) -> bool:
    """Only a name that no DNS can point elsewhere counts, which rules out DNS rebinding."""
    try:
        host = urlsplit(origin).hostname or ""
    except ValueError:
        return False
    return host == "localhost" or host.endswith(".localhost") or is_loopback(host)


def _why_not_local(options: WebSockets, origin: str | None, forwarded_for: str) -> str:
    if not all(map(is_loopback, forwarded_for.replace(",", " ").split())):
        return "not through a proxy"
    if origin is None or origin in options.allowed_origins or _is_local_page(origin):
        return ""
    return (
        f"not from a page at {clip(origin)!r}; "
        f"use another user, or add that origin to {options.group}.allow_origins"
    )


class WebSocket(asyncio.Transport):
    """It is the socket's protocol too. uvloop uses `get_buffer` only if it is no `Protocol`."""

    def __init__(self, wire: Wire, options: WebSockets) -> None:
        super().__init__()
        self._wire = wire
        self._options = options
        self._buffers = wire.context.buffers
        self._loop = asyncio.get_running_loop()
        self._frames: WSConnection | Connection = WSConnection(ConnectionType.SERVER)
        self._upgrade: Upgrade | None = None
        self._unread = 0  # The size of the read whose frames have not all been passed on.
        self._request_bytes = 0  # What has come of an HTTP request that is not answered yet.
        self._frame_bytes = 0
        self._goodbye: events.CloseConnection | None = None  # The client's, not yet answered.
        self._is_paused = self._is_full = self._is_due = False
        self._has_heard = False
        self._idle_timer: asyncio.TimerHandle | None = None

    # As the socket's protocol

    def connection_made(self, transport: asyncio.Transport) -> None:
        self._socket = transport
        self._wire.connection_made(self)
        if self._options.idle_timeout_ms is not None:
            self._has_heard = True
            self._end_if_idle(self._options.idle_timeout_ms / 1000)

    def get_buffer(self, hint: int) -> memoryview:
        return self._buffers.read_into

    def buffer_updated(self, size: int) -> None:
        self.data_received(self._buffers.last_read(size))

    def data_received(self, data: bytes) -> None:
        if self._socket.is_closing():
            return
        self._has_heard = True
        if self._upgrade is None:
            self._count_request(len(data))
        try:
            self._frames.receive_data(data)
        except (RemoteProtocolError, UnicodeError) as error:
            self._reject(400, f"this port is for WebSockets ({error})")
            return
        self._pass_on(self._unread + len(data))

    def eof_received(self) -> None:
        pass

    def connection_lost(self, error: Exception | None) -> None:
        if self._idle_timer is not None:
            self._idle_timer.cancel()
        self._count_unread(0)
        self._count_request(-self._request_bytes)
        self._wire.connection_lost(error)

    def pause_writing(self) -> None:
        self._is_full = True
        self._wire.pause_writing()

    def resume_writing(self) -> None:
        self._is_full = False
        self._wire.resume_writing()

    # Input

    def _count_unread(self, size: int) -> None:
        if size != self._unread:
            with self._wire.turns:
                self._buffers.count_unread(size - self._unread)
            self._unread = size

    def _count_request(self, change: int) -> None:
        self._request_bytes += change
        with self._wire.turns:
            self._buffers.count_unread(change)

    def _pass_on(self, unread: int) -> None:
        """The socket is read again only when all the frames of the last read have been served."""
        if not self._is_paused and self._goodbye is None:
            unread = 0 if self._take_frames() else unread
        if self._socket.is_closing():
            return
        self._count_unread(unread)
        if self._is_paused or unread:
            self._socket.pause_reading()
            self._go_on_soon()
        elif self._goodbye is not None:
            self._answer_goodbye(self._goodbye)
        else:
            self._socket.resume_reading()

    def _go_on_soon(self) -> None:
        if not self._is_paused and not self._is_due:
            self._is_due = True
            self._loop.call_soon(self._go_on)

    def _go_on(self) -> None:
        self._is_due = False
        if not self._socket.is_closing():
            self._pass_on(self._unread)

    def _take_frames(self) -> bool:
        """Returns whether there are no more."""
        parts: list[Data] = []
        count, most = 0, self._options.max_frame_bytes
        for event in self._frames.events():
            if isinstance(event, events.Message):
                parts.append(event.data.encode() if isinstance(event.data, str) else event.data)
                size = self._frame_bytes + len(parts[-1])
                self._frame_bytes = 0 if event.frame_finished else size
                if most is not None and size > most:
                    parts.pop()
                    why = f"a frame has more than {most} bytes, the ws_opts.max_frame_size"
                    self._goodbye = events.CloseConnection(CloseReason.MESSAGE_TOO_BIG, why)
            elif isinstance(event, events.Request):
                self._answer_request(event)
            elif isinstance(event, events.CloseConnection):
                self._goodbye = event
            elif isinstance(event, events.Ping) and not self._is_full:
                self._send(event.response())
            count += 1
            if count == _FRAMES_AT_ONCE or self._goodbye or self._socket.is_closing():
                break
        if data := b"".join(parts):
            self._wire.data_received(data)
        return count < _FRAMES_AT_ONCE or self._goodbye is not None

    def _answer_request(self, request: events.Request) -> None:
        options = self._options
        headers: dict[bytes, str] = {}
        for name, value in request.extra_headers:
            text = value.decode("latin-1")
            headers[name] = f"{headers[name]},{text}" if name in headers else text
        origin = headers[b"origin"].lower() if b"origin" in headers else None
        allowed = options.allowed_origins
        if options.path is not None and request.target.partition("?")[0] != options.path:
            self._reject(404, f"the WebSocket is at {options.path}")
        elif origin is not None and allowed and origin not in allowed and "*" not in allowed:
            self._reject(403, f"origin {clip(origin)!r} is not in {options.group}.allow_origins")
        else:
            not_local = _why_not_local(options, origin, headers.get(b"x-forwarded-for", ""))
            self._upgrade = Upgrade(not_local, headers.get(b"authorization"))
            known = (name for name in request.subprotocols if name.lower() in options.subprotocols)
            self._socket.write(self._frames.send(events.AcceptConnection(next(known, None))))
            # The handshake would keep the request's headers for as long as the connection lasts.
            assert isinstance(self._frames, WSConnection) and self._frames.connection is not None
            self._frames = self._frames.connection
            self._count_request(-self._request_bytes)

    def _log_end(self, why: str) -> None:
        origin = self._wire.origin
        peer = origin.peer if origin else self._socket.get_extra_info("peername")
        log.warning("closed the WebSocket of %s: %s", peer[0] if peer else "unknown", why)

    def _reject(self, status: int, why: str) -> None:
        self._log_end(why)
        self._socket.write(
            f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nconnection: close\r\n"
            f"content-type: text/plain\r\nsec-websocket-version: 13\r\n\r\n{why}\n".encode()
        )
        self._socket.close()

    def _answer_goodbye(self, goodbye: events.CloseConnection) -> None:
        """wsproto reports a frame that breaks the rules as a goodbye too."""
        if self._frames.state is ConnectionState.OPEN:
            self._log_end(goodbye.reason or "a bad frame")
        if self._frames.state in (ConnectionState.OPEN, ConnectionState.REMOTE_CLOSING):
            self._socket.write(self._frames.send(goodbye.response()))
        self._socket.close()

    def _end_if_idle(self, seconds: float) -> None:
        if self._has_heard or self._is_paused:
            self._has_heard = False
            self._idle_timer = self._loop.call_later(seconds, self._end_if_idle, seconds)
        else:
            self._log_end("it has been silent for its ws_opts.idle_timeout")
            self._socket.abort()

    # As the protocol's transport

    def _send(self, event: events.Event) -> None:
        if self._frames.state is ConnectionState.OPEN:
            self._socket.write(self._frames.send(event))

    def _message(self, data: bytes) -> events.Event:
        if self._options.sends_text:
            try:
                return events.TextMessage(str(data, "utf-8"))
            except UnicodeDecodeError:
                pass  # A browser would hang up on such a text frame.
        return events.BytesMessage(data)

    def _fragments(self, pieces: list[Data]) -> Iterator[events.Event]:
        """Of a large message, which wsproto would otherwise copy whole several times."""
        parts = [
            memoryview(piece)[at : at + _FRAGMENT_BYTES]
            for piece in pieces
            for at in range(0, len(piece), _FRAGMENT_BYTES)
        ]
        is_text, decoder = self._options.sends_text and _is_utf8(parts), _Utf8Decoder()
        for part in parts:
            is_last = part is parts[-1]
            if is_text:
                yield events.TextMessage(decoder.decode(part), message_finished=is_last)
            else:
                yield events.BytesMessage(bytes(part), message_finished=is_last)

    def write(self, data: Data) -> None:
        self.writelines([data])

    def writelines(self, list_of_data: Iterable[Data]) -> None:
        """Each piece is a message of its own, but see `Wire.keeps_frames_whole`."""
        if self._frames.state is not ConnectionState.OPEN:
            return
        send = self._frames.send
        frames: list[bytes] = []
        for pieces in _by_message(list_of_data, self._wire.keeps_frames_whole):
            size = sum(map(len, pieces))
            if size > _FRAGMENT_BYTES:
                self._socket.writelines([b"".join(frames), *map(send, self._fragments(pieces))])
                frames.clear()
            elif size:
                frames.append(send(self._message(b"".join(pieces))))
        self._socket.write(b"".join(frames))

    def set_write_buffer_limits(self, high: int | None = None, low: int | None = None) -> None:
        self._socket.set_write_buffer_limits(high, low)

    def get_write_buffer_size(self) -> int:
        return self._socket.get_write_buffer_size()

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        own = {"websocket": True, "upgrade": self._upgrade, "unread": self._unread}
        return own[name] if name in own else self._socket.get_extra_info(name, default)

    def pause_reading(self) -> None:
        self._is_paused = True
        self._socket.pause_reading()

    def resume_reading(self) -> None:
        self._is_paused = False
        self._go_on_soon()

    def can_write_eof(self) -> bool:
        return self._frames.state in (ConnectionState.OPEN, ConnectionState.LOCAL_CLOSING)

    def write_eof(self) -> None:
        self._send(events.CloseConnection(CloseReason.NORMAL_CLOSURE))

    def is_closing(self) -> bool:
        return self._socket.is_closing()

    def close(self) -> None:
        self._socket.close()

    def abort(self) -> None:
        self._socket.abort()
