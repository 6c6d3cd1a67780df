"""One HTTP connection. It gives its requests to an application, one at a time."""

import asyncio
import logging
import math
from collections.abc import Callable
from typing import Protocol, cast

from leveret.broker.access.logins import is_loopback
from leveret.broker.core.settings import Origin, Settings
from leveret.broker.management.http_requests import Malformed, Peer, Request, Requests
from leveret.broker.management.outgoing import UNACKNOWLEDGED, UNSENT, bytes_waiting, is_reset
from leveret.broker.management.responses import Response
from leveret.broker.management.running import Kind

MAX_CLIENTS = 256  # Of each kind.
# A client has the handshake's timeout for its first request. It has this many times as long for
# each later one, for sending a body, and for going on reading an answer.
PATIENCE = 6
_LONGEST_POLL_SECONDS = 0.05

log = logging.getLogger("leveret.http")


class ClientGone(Exception):
    pass


class Application(Protocol):
    async def serve(self, client: "Client", request: Request) -> None:
        """Sends the answer. The client is cut off if that is left unfinished."""

    def failure(self, request: Request, error: Exception) -> Response:
        """The answer to a request whose `serve` has raised this."""


class Server(Protocol):
    settings: Settings
    application: Application | None
    clients: dict[Kind, dict["Client", None]]
    tasks: set[asyncio.Task[None]]

    def load(self) -> None:
        """Sets `application` soon, and then calls each client's `go_on`."""

    def amqp_factory(self, client: "Client") -> Callable[[], asyncio.Protocol] | None:
        """For a client that asks for a WebSocket, if it may have one."""


class Client(asyncio.Protocol):
    transport: asyncio.Transport
    _requests: Requests

    def __init__(self, server: Server, kind: Kind, origin: Origin | None) -> None:
        self.kind = kind
        self.origin = origin
        self.busy = False  # With a request that has logged in.
        self.patience_seconds = PATIENCE * server.settings.handshake_timeout_ms / 1000
        self._server = server
        self._loop = asyncio.get_running_loop()
        self._siblings = server.clients.setdefault(kind, {})  # With itself, the idlest first.
        self._amqp_factory = server.amqp_factory(self)
        self._is_reading = True
        self._keeps_up = True  # Whether the client reads what we send.
        self._is_last = False  # No more requests are served after the present one.
        self._has_said_all = False  # It has closed its half, and may still read.
        self._untaken = 0  # The bytes that waited for it when it last fell behind.
        self._deadline = self._loop.time() + self.patience_seconds / PATIENCE
        self._timer: asyncio.TimerHandle | None = None
        self._change: asyncio.Future[None] | None = None
        self._has_sent_head = False  # Of the answer to the request being served.
        self._is_chunked = False
        self._has_asked_for_body = False

    # The transport's calls

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        peer = Peer(self.transport, self.origin)
        self._requests = Requests(peer, offers_websockets=self._amqp_factory is not None)
        self._siblings[self] = None
        if len(self._siblings) > MAX_CLIENTS:
            # Silent connections must not shut the operator out. If all are busy, this one goes.
            idlest = next(client for client in self._siblings if not client.busy)
            del self._siblings[idlest]
            idlest.transport.abort()
            if idlest is self:
                return
        self._check_deadline()
        task = self._loop.create_task(self._serve_all())
        self._server.tasks.add(task)
        task.add_done_callback(self._server.tasks.discard)
        if self._server.application is None:
            self._server.load()

    def data_received(self, data: bytes) -> None:
        self._requests.unparsed += data
        self.go_on()

    def eof_received(self) -> bool:
        """Returns whether the connection stays open for the answers, which TLS cannot."""
        self._has_said_all = True
        self._wake()
        waiting = self._requests.waiting
        return bool(waiting) and not waiting[0].peer.uses_tls and not waiting[0].is_endless

    def pause_writing(self) -> None:
        self._keeps_up = False
        self._untaken = bytes_waiting(self.transport, UNSENT)
        self._deadline = self._loop.time() + self.patience_seconds

    def resume_writing(self) -> None:
        self._keeps_up = True
        self.set_busy(self.busy)
        self._wake()

    def connection_lost(self, error: Exception | None) -> None:
        self._siblings.pop(self, None)
        if self._timer:
            self._timer.cancel()
        self._wake()

    # The server's and the application's

    def is_open(self) -> bool:
        return self in self._siblings and not self.transport.is_closing()

    def go_on(self) -> None:
        requests = self._requests
        if self._server.application is not None and self.is_open():
            self._parse()
            self._wake()
        if self._is_reading == bool(requests.unparsed) and self.is_open():
            self._is_reading = not self._is_reading
            (self.transport.resume_reading if self._is_reading else self.transport.pause_reading)()
        if requests.for_websocket and self.is_open():
            self._hand_over()

    def _hand_over(self) -> None:
        assert self._amqp_factory is not None
        self.connection_lost(None)
        protocol = self._amqp_factory()
        self.transport.set_protocol(protocol)
        protocol.connection_made(self.transport)
        protocol.data_received(self._requests.for_websocket)

    def finish(self) -> None:
        """Close once the request under way has been answered."""
        self._is_last = True
        self._wake()

    def set_busy(self, busy: bool) -> None:
        self.busy = busy
        if self in self._siblings:
            self._siblings[self] = self._siblings.pop(self)
            is_patient = busy and self._keeps_up
            self._deadline = math.inf if is_patient else self._loop.time() + self.patience_seconds

    # Waiting

    def _check_deadline(self) -> None:
        """The deadline moves with each request, and the timer only catches up with it."""
        if self._server.application is None:  # The client waits for us.
            self._deadline = self._loop.time() + self.patience_seconds / PATIENCE
        left = min(self._deadline - self._loop.time(), self.patience_seconds)
        if left <= 0:
            # The system holds megabytes, so a slow reader takes long to make room for a write.
            before, self._untaken = self._untaken, bytes_waiting(self.transport, UNSENT)
            if self._untaken in (0, before):
                if self._untaken:
                    peer = self._requests.peer.address or "the control socket"
                    log.warning("closing HTTP connection from %s: it has stopped reading", peer)
                self.transport.abort()
                return
            left = self.patience_seconds
            self._deadline = self._loop.time() + left
        self._timer = self._loop.call_later(left + 0.001, self._check_deadline)

    async def wait_until_taken(self) -> None:
        """Until the client's system has all that was sent. Raises ClientGone."""
        peer, pause = self._requests.peer, 0.0
        # An acknowledgement may be delayed by 40 ms. On this machine, what is sent has arrived.
        is_near = peer.address is None or is_loopback(peer.address.host)
        was_empty = False  # TLS hides a buffer, which empties into the system's between two looks.
        while True:
            await asyncio.sleep(pause)
            if not self.is_open() or is_reset(self.transport):
                self.transport.abort()
                raise ClientGone
            which = UNSENT if is_near and not self._has_said_all else UNACKNOWLEDGED
            is_empty = not bytes_waiting(self.transport, which)
            if is_empty and was_empty:
                break
            was_empty = is_empty
            pause = 0 if is_empty else min(pause * 1.5 + 0.001, _LONGEST_POLL_SECONDS)
            self._deadline = min(self._deadline, self._loop.time() + self.patience_seconds)
        self.set_busy(self.busy)

    def _next_change(self) -> asyncio.Future[None]:
        if self._change is None or self._change.done():
            self._change = self._loop.create_future()
        return self._change

    def _wake(self) -> None:
        if self._change is not None and not self._change.done():
            self._change.set_result(None)

    # Requests

    def _parse(self) -> None:
        requests = self._requests
        try:
            requests.parse()
        except Malformed as error:
            self._is_last, requests.unparsed = True, b""
            # Whole requests that came before it still get their answers.
            if requests.waiting and requests.waiting[0].is_complete:
                return
            if not self._has_sent_head:
                text = str(error).encode()
                refusal = Response(text, error.status, media_type="text/plain")
                self.transport.write(refusal.head(self._framing(refusal, text)) + text)
            self.transport.close()

    async def _serve_all(self) -> None:
        waiting = self._requests.waiting
        try:
            while self.is_open():
                if waiting:
                    await self._serve(waiting[0])
                    waiting.popleft()
                    if self._requests.unparsed and not self._is_last:
                        self.go_on()
                    if waiting:  # A flood of pipelined requests must not hold up others.
                        await asyncio.sleep(0)
                if self._is_last:
                    break
                if not waiting:
                    if self._has_said_all:
                        break
                    await self._next_change()
        except ClientGone:
            pass
        finally:
            if self.is_open():
                self.transport.close()

    async def _serve(self, request: Request) -> None:
        application = self._server.application
        assert application is not None
        self._is_last |= not request.keeps_alive
        self._has_asked_for_body = False
        self.set_busy(False)  # Its login gets the whole of the patience.
        try:
            await application.serve(self, request)
        except ClientGone:
            raise
        except Exception as error:
            response = application.failure(request, error)
            if not self._has_sent_head:
                await response.send(self)
        finally:
            for chore in request.at_end:
                chore()
            request.at_end.clear()
        self.set_busy(False)
        if not request.is_answered and self.is_open():
            self.transport.abort()
        self._has_sent_head = False

    def _awaits_continue(self, request: Request) -> bool:
        """Whether the client waits for `100 Continue` before it sends the body."""
        if request.is_complete or self._has_asked_for_body:
            return False
        return request.headers.get("expect", "").lower() == "100-continue"

    async def receive(self) -> bytes:
        """More of the request's body, or nothing at its end. Raises ClientGone."""
        request = self._requests.waiting[0]
        if self._awaits_continue(request) and self.is_open():
            self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        self._has_asked_for_body = True
        while not request.body and not request.is_complete:
            if not self.is_open() or self._has_said_all:
                raise ClientGone
            await self._next_change()
        body, request.body = request.body, b""
        if self._requests.unparsed:
            self.go_on()
        return body

    async def send(self, response: Response, data: bytes, is_end: bool) -> None:
        """The head leaves with the first data. Raises ClientGone."""
        while not self._keeps_up and self.is_open():
            await self._next_change()
        if not self.is_open():
            raise ClientGone
        request, head = self._requests.waiting[0], b""
        if not self._has_sent_head:
            if response.headers.pop("connection", "") == "close" or self._awaits_continue(request):
                self._is_last = True
            self._is_chunked = not is_end and not request.is_http_1_0
            head = response.head(self._framing(response, data if is_end else None))
            self._has_sent_head = True
        if request.method == "HEAD":
            data = b""
        elif self._is_chunked:
            data = b"".join((b"%x\r\n" % len(data), data, b"\r\n")) if data else b""
            data += b"0\r\n\r\n" if is_end else b""
        self.transport.write(head + data)
        if is_end:
            request.is_answered, request.body = True, b""

    def _framing(self, response: Response, whole_body: bytes | None) -> str:
        closing = "connection: close\r\n" if self._is_last else ""
        if whole_body is None:
            return f"{closing}transfer-encoding: chunked\r\n" if self._is_chunked else closing
        if response.status == 204:
            return closing
        return f"{closing}content-length: {len(whole_body)}\r\n"
