"""The way of every request: guards, login, routing, the body, and the wait for the disk."""

import asyncio
import logging
import re
from collections.abc import Awaitable, Iterable
from functools import partial
from typing import TypeVar

import uvicorn
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import BaseRoute, Route, Router
from starlette.types import Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

from leveret.broker import console
from leveret.broker.access.principal import OPERATOR, Principal
from leveret.broker.core.coroutines import InTurns
from leveret.broker.core.settings import MIB
from leveret.broker.management import guard, metrics
from leveret.broker.management.answers import HttpError, answer, http_error_of, missing, unavailable
from leveret.broker.management.calls import Call, Endpoint
from leveret.broker.management.endpoints import API
from leveret.broker.management.guard import Role
from leveret.broker.management.web import Client, Web
from leveret.broker.state.node import Node
from leveret.protocol.errors import AmqpError
from leveret.storage.errors import StorageError

MAX_BODY_BYTES = 64 * MIB
_ALL_BODIES_BYTES = 4 * MAX_BODY_BYTES

_HEADERS = [
    (
        b"content-security-policy",
        b"default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    ),
    (b"x-content-type-options", b"nosniff"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"cache-control", b"no-store"),
]

_REFUSALS = (HttpError, AmqpError, StorageError)

T = TypeVar("T")

log = logging.getLogger("leveret.http")


class _Config(uvicorn.Config):
    def configure_logging(self) -> None:
        """Logging belongs to the program that the broker runs in."""


def _routed_path(path: str) -> str:
    return re.sub(r"^(/api/exchanges/[^/]+)//", r"\1/amq.default/", path.removesuffix("/"))


async def _not_found(scope: Scope, receive: Receive, send: Send) -> None:
    raise missing()


def _router(routes: list[BaseRoute]) -> Router:
    return Router(routes, redirect_slashes=False, default=_not_found)


class Application:
    def __init__(self, web: Web) -> None:
        self._web = web
        self._state = ServerState()
        self.requests = self._state.tasks
        self._body_bytes = 0
        self._console = console.read_files()
        scrapes = self._routes("", metrics.ENDPOINTS)
        api = self._routes("/api", [*API, *web.more_endpoints()]) + scrapes
        self._api = _router(api)
        self._metrics = _router(scrapes)
        self._config = _Config(
            self,
            http="h11",
            ws="none",
            lifespan="off",
            interface="asgi3",
            workers=1,
            proxy_headers=False,
            timeout_keep_alive=3600,  # `Client` has the timeouts.
        )
        self._config.load()

    @property
    def _node(self) -> Node:
        return self._web.service.node

    def _in_turns(self, work: Awaitable[T]) -> InTurns[T]:
        return InTurns(lambda: self._node.turns, work, _REFUSALS)

    def protocol(self, client: Client) -> asyncio.Protocol:
        protocol = H11Protocol(self._config, self._state, {"client": client})
        protocol.logger = log
        protocol.access_log = False
        return protocol

    def _routes(self, prefix: str, endpoints: Iterable[Endpoint]) -> list[BaseRoute]:
        by_path: dict[str, dict[str, Endpoint]] = {}
        for endpoint in endpoints:
            by_path.setdefault(prefix + endpoint.path, {})[endpoint.method] = endpoint
        return [
            Route(path, partial(self._call, methods), methods=list(methods))
            for path, methods in by_path.items()
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        client: Client = scope["state"]["client"]
        started = False
        if client.origin is not None:
            scope["client"], scope["server"] = client.origin[:2]

        async def send_guarded(message: Message) -> None:
            nonlocal started
            if message["type"] == "http.response.start":
                started = True
                message["headers"] = [*message.get("headers", ()), *_HEADERS]
            await send(message)

        # With `app` set, Starlette raises its 405 for `_failure` to answer.
        scope["app"] = self
        request = Request(scope, receive)
        client.set_busy(False)
        try:
            await self._serve(client, request, send_guarded)
        except (ClientDisconnect, asyncio.CancelledError):
            await _cut_off(client, receive)
        except Exception as error:
            response = _failure(request, error)
            if started:
                await _cut_off(client, receive)
            else:
                await response(scope, receive, send_guarded)
        finally:
            client.set_busy(False)

    async def _serve(self, client: Client, request: Request, send: Send) -> None:
        scope = request.scope
        # Still percent-encoded, since a name may hold a slash.
        path = scope["raw_path"].decode("latin-1")
        prefix = self._node.settings.management_prefix if client.kind == "management" else ""
        if prefix and path in ("/", prefix):
            # The console's links are relative, and need the last slash.
            await RedirectResponse(f"{prefix}/", 302)(scope, request.receive, send)
            return
        if not path.startswith(f"{prefix}/"):
            raise missing()
        path = scope["path"] = _routed_path(path.removeprefix(prefix))
        scope["user"], scope["auth"] = OPERATOR, None
        if client.kind == "management":
            if not path.startswith(("/api/", "/metrics")):
                await self._console_file(request)(scope, request.receive, send)
                return
            guard.check_same_site(self._node, request)
            login = guard.log_in(self._node, self._web.sessions, request)
            scope["user"], scope["auth"] = await self._in_turns(login)
            Role.MANAGEMENT.check(scope["user"])
        client.set_busy(True)
        held = 0

        async def receive() -> Message:
            nonlocal held
            async with asyncio.timeout_at(deadline):
                message = await request.receive()
            held += len(message.get("body", b""))
            self._body_bytes += len(message.get("body", b""))
            _check_size(held)
            if self._body_bytes > _ALL_BODIES_BYTES:
                raise unavailable("too many large requests at once; try again")
            return message

        _check_size(int(request.headers.get("content-length", 0)))
        deadline = asyncio.get_running_loop().time() + client.patience_seconds
        try:
            await (self._metrics if client.kind == "metrics" else self._api)(scope, receive, send)
        finally:
            self._body_bytes -= held

    def _console_file(self, request: Request) -> Response:
        path = request.scope["path"] or "/index.html"
        if path not in self._console or request.method not in ("GET", "HEAD"):
            raise missing()
        content, media_type = self._console[path]
        return Response(content, media_type=media_type)

    async def _call(self, methods: dict[str, Endpoint], request: Request) -> Response:
        endpoint = methods["GET" if request.method == "HEAD" else request.method]
        changes = endpoint.method != "GET"
        principal: Principal = request.scope["user"]
        endpoint.role.check(principal)
        data = await request.body() if changes else b""
        # A body can take long enough for its sender to lose the right.
        if not principal.is_current(self._node.users):
            raise guard.login_failure()
        if request.auth is not None and not self._web.sessions.is_open(request.auth):
            raise guard.login_failure()
        endpoint.role.check(principal)
        if changes and self._node.context.stopping:
            raise unavailable("the broker is stopping")
        if changes and not self._web.service.sessions.flusher.may_deliver():
            raise unavailable("the cluster's database cannot be reached")
        response = await self._in_turns(endpoint.handler(Call(self._web, request, principal, data)))
        if changes:
            await self._web.service.durable()
        return response


async def _cut_off(client: Client, receive: Receive) -> None:
    client.transport.abort()
    # Until uvicorn has heard of it, it takes an unfinished answer for our bug.
    while (await receive())["type"] != "http.disconnect":
        pass


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        reason = f"the body is larger than {MAX_BODY_BYTES // MIB} MiB"
        raise HttpError(413, "payload_too_large", reason)


def _failure(request: Request, error: Exception) -> Response:
    headers: dict[str, str] = {}
    if isinstance(error, HttpError):
        refusal = error
    elif isinstance(error, AmqpError):
        refusal = http_error_of(error)
    elif isinstance(error, HTTPException):
        refusal = HttpError(error.status_code, "bad_request", error.detail)
        headers.update(error.headers or {})
    elif isinstance(error, TimeoutError):
        refusal = HttpError(408, "request_timeout", "the body did not arrive in time")
        headers["connection"] = "close"
    elif isinstance(error, StorageError):
        refusal = HttpError(500, "internal_error", str(error))
    else:
        log.error("%s %s hit a bug", request.method, request.scope["path"], exc_info=error)
        refusal = HttpError(500, "internal_error", "see the broker's log")
    # The header makes a browser show its own login dialog.
    if refusal.status == 401 and request.headers.get("x-requested-with") != "leveret-console":
        headers["www-authenticate"] = 'Basic realm="Leveret"'
    return answer({"error": refusal.error, "reason": refusal.reason}, refusal.status, headers)
