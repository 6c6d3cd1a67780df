"""One HTTP connection. It gives its requests to an ASGI application, one at a time."""

import asyncio
import math
from collections.abc import Awaitable, Callable, MutableMapping
from http import HTTPStatus
from typing import Any, Protocol, cast

from leveret.broker.core.settings import Origin, Settings
from leveret.broker.management.http_requests import Headers, Incoming, Malformed, Requests
from leveret.broker.management.running import Kind

Message = MutableMapping[str, Any]
Application = Callable[
    [Message, Callable[[], Awaitable[Message]], Callable[[Message], Awaitable[None]]],
    Awaitable[None],
]

MAX_CLIENTS = 256  # Of each kind.
# A client has the handshake's timeout for its first request. It has this many times as long for
# each later one, for sending a body, and for going on reading an answer.
PATIENCE = 6

_STATUS_LINES = {each.value: f"HTTP/1.1 {each.value} {each.phrase}".encode() for each in HTTPStatus}
_GUARDS = (
    b"content-security-policy: "
    b"default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    b"x-content-type-options: nosniff",
    b"cross-origin-resource-policy: same-origin",
    b"cache-control: no-store",
)
_CLOSE = (b"connection", b"close")


class Server(Protocol):
    settings: Settings
    application: Application | None
    clients: dict[Kind, dict["Client", None]]
    tasks: set[asyncio.Task[None]]

    def load(self) -> None:
        """Sets `application` soon, and then calls each client's `go_on`."""

    def amqp_factory(self, client: "Client") -> Callable[[], asyncio.Protocol] | None:
        """For a client that asks for a WebSocket, if it may have one."""


def _head(status: int, headers: Headers) -> bytes:
    lines = [_STATUS_LINES[status], *map(b": ".join, headers), *_GUARDS, b"", b""]
    head = b"\r\n".join(lines)
    if not head.count(b"\r") == head.count(b"\n") == len(lines) - 1:
        raise ValueError("a header has a line break in it")
    return head


class Client(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, server: Server, kind: Kind, origin: Origin | None) -> None:
        self.kind = kind
        self.origin = origin
        self.busy = False  # With a request that has logged in.
        self.has_sent_head = False  # Of the answer to the request being served.
        self.patience_seconds = PATIENCE * server.settings.handshake_timeout_ms / 1000
        self._server = server
        self._loop = asyncio.get_running_loop()
        self._peers = server.clients.setdefault(kind, {})
        self._amqp_factory = server.amqp_factory(self)
        self._requests = Requests(offers_websockets=self._amqp_factory is not None)
        self._is_reading = True
        self._keeps_up = True  # Whether the client reads what we send.
        self._is_last = False  # No more requests are served after the present one.
        self._deadline = self._loop.time() + self.patience_seconds / PATIENCE
        self._timer: asyncio.TimerHandle | None = None
        self._change: asyncio.Future[None] | None = None
        self._start: Message | None = None  # Of an answer. It leaves with the first of its body.
        self._is_chunked = False
        self._has_asked_for_body = False

    # The transport's calls

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._peers[self] = None
        if len(self._peers) > MAX_CLIENTS:
            # Silent connections must not shut the operator out. If all are busy, this one goes.
            idlest = next(client for client in self._peers if not client.busy)
            del self._peers[idlest]
            idlest.transport.abort()
            if idlest is self:
                return
        self._check_deadline()
        task = self._loop.create_task(self._serve_all(self._scope()))
        self._server.tasks.add(task)
        task.add_done_callback(self._server.tasks.discard)
        if self._server.application is None:
            self._server.load()

    def data_received(self, data: bytes) -> None:
        self._requests.unparsed += data
        self.go_on()

    def pause_writing(self) -> None:
        self._keeps_up = False
        self._deadline = self._loop.time() + self.patience_seconds

    def resume_writing(self) -> None:
        self._keeps_up = True
        self.set_busy(self.busy)
        self._wake()

    def connection_lost(self, error: Exception | None) -> None:
        self._peers.pop(self, None)
        if self._timer:
            self._timer.cancel()
        self._wake()

    # The server's and the application's

    def is_open(self) -> bool:
        return self in self._peers and not self.transport.is_closing()

    def go_on(self) -> None:
        if self._server.application is not None and self.is_open():
            self._parse()
            self._wake()
        if self._is_reading == bool(self._requests.unparsed) and self.is_open():
            self._is_reading = not self._is_reading
            (self.transport.resume_reading if self._is_reading else self.transport.pause_reading)()
        if self._requests.for_websocket and self.is_open():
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
        if self in self._peers:
            self._peers[self] = self._peers.pop(self)
            is_patient = busy and self._keeps_up
            self._deadline = math.inf if is_patient else self._loop.time() + self.patience_seconds

    # Waiting

    def _check_deadline(self) -> None:
        """The deadline moves with each request, and the timer only catches up with it."""
        left = min(self._deadline - self._loop.time(), self.patience_seconds)
        if left > 0:
            self._timer = self._loop.call_later(left + 0.001, self._check_deadline)
        else:
            self.transport.abort()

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
            if not self.has_sent_head:
                text = str(error).encode()
                headers = [(b"content-type", b"text/plain"), (b"content-length", b"%d" % len(text))]
                self.transport.write(_head(error.status, [*headers, _CLOSE]) + text)
            self.transport.close()

    def _scope(self) -> Message:
        """The part that all of its requests share."""
        info = self.transport.get_extra_info
        peer, own = self.origin[:2] if self.origin else (info("peername"), info("sockname"))
        return {
            "type": "http",
            "scheme": "https" if info("sslcontext") else "http",
            "client": peer[:2] if isinstance(peer, tuple) else None,
            "server": own[:2] if isinstance(own, tuple) else None,
            "state": {"client": self},
        }

    async def _serve_all(self, shared: Message) -> None:
        waiting = self._requests.waiting
        try:
            while self.is_open():
                if waiting:
                    await self._serve(waiting[0], shared)
                    waiting.popleft()
                    if self._requests.unparsed and not self._is_last:
                        self.go_on()
                    if waiting:  # A flood of pipelined requests must not hold up others.
                        await asyncio.sleep(0)
                if self._is_last:
                    break
                if not waiting:
                    await self._next_change()
        finally:
            if self.is_open():
                self.transport.close()

    async def _serve(self, request: Incoming, shared: Message) -> None:
        # The path stays percent-encoded, since a name may hold a slash.
        path, _, query = request.target.partition(b"?")
        scope = {**shared, "method": request.method, "headers": request.headers}
        scope["path"], scope["query_string"] = path.decode("latin-1"), query
        self._is_last |= not request.keeps_alive
        self._has_asked_for_body = False
        assert self._server.application is not None
        await self._server.application(scope, self._receive, self._send)
        if not request.is_answered and self.is_open():
            self.transport.abort()
        self.has_sent_head = False

    def _awaits_continue(self, request: Incoming) -> bool:
        """Whether the client waits for `100 Continue` before it sends the body."""
        if request.is_complete or self._has_asked_for_body:
            return False
        return any(
            n == b"expect" and value.lower() == b"100-continue" for n, value in request.headers
        )

    async def _receive(self) -> Message:
        request = self._requests.waiting[0]
        if self._awaits_continue(request) and self.is_open():
            self.transport.write(_STATUS_LINES[100] + b"\r\n\r\n")
        self._has_asked_for_body = True
        while not request.body and not request.is_complete:
            if not self.is_open():
                return {"type": "http.disconnect"}
            await self._next_change()
        body, request.body, is_complete = request.body, b"", request.is_complete
        if self._requests.unparsed:
            self.go_on()
        return {"type": "http.request", "body": body, "more_body": not is_complete}

    async def _send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._start = message
            return
        while not self._keeps_up and self.is_open():
            await self._next_change()
        request = self._requests.waiting[0]
        body, has_more = message.get("body", b""), message.get("more_body", False)
        head = b"" if self.has_sent_head else self._begin_answer(request, has_more)
        if request.method == "HEAD":
            body = b""
        elif self._is_chunked:
            body = b"%x\r\n%s\r\n" % (len(body), body) if body else b""
            body += b"" if has_more else b"0\r\n\r\n"
        if self.is_open():
            self.transport.write(head + body)
        if not has_more:
            request.is_answered, request.body = True, b""

    def _begin_answer(self, request: Incoming, is_streamed: bool) -> bytes:
        """An answer in one piece has its length among its headers."""
        assert self._start is not None
        headers: Headers = self._start["headers"]
        if _CLOSE in headers:
            self._is_last = True
        elif self._is_last or self._awaits_continue(request):
            self._is_last, headers = True, [*headers, _CLOSE]
        self._is_chunked = is_streamed and not request.is_http_1_0
        if self._is_chunked:
            headers = [*headers, (b"transfer-encoding", b"chunked")]
        head = _head(self._start["status"], headers)
        self.has_sent_head = True
        return head
