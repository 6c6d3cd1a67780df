"""The way of every request: guards, login, routing, the body, and the wait for the disk."""

import asyncio
import re
from collections.abc import Awaitable
from typing import TypeVar

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.types import Send

from leveret.broker import console
from leveret.broker.access.principal import OPERATOR, STRANGER, Principal, Undecided
from leveret.broker.core.coroutines import InTurns, called_back
from leveret.broker.core.settings import MIB
from leveret.broker.management import guard, metrics
from leveret.broker.management.allowances import SMALL_BODY_BYTES, Allowance, Uploads
from leveret.broker.management.answers import HttpError, missing, unavailable
from leveret.broker.management.asgi import Asgi
from leveret.broker.management.calls import Call, Endpoint
from leveret.broker.management.client import Client
from leveret.broker.management.endpoints import API
from leveret.broker.management.guard import Role
from leveret.broker.management.routes import Routes
from leveret.broker.management.web import Web
from leveret.broker.state.node import Node
from leveret.protocol.errors import AmqpError
from leveret.storage.errors import StorageError

MAX_BODY_BYTES = 64 * MIB

_PROBES = {f"/api{each.path}" for each in API if each.role is Role.NONE}
_NAMELESS_EXCHANGE = re.compile("^(/api/exchanges/[^/]+)//")
_REFUSALS = (HttpError, AmqpError, StorageError)

T = TypeVar("T")


def _routed_path(path: str) -> str:
    return _NAMELESS_EXCHANGE.sub(r"\1/amq.default/", path) if "//" in path else path


class Application(Asgi):
    def __init__(self, web: Web) -> None:
        self._web = web
        self._uploads = Uploads()
        self._console = console.read_files()
        api = [each._replace(path=f"/api{each.path}") for each in (*API, *web.more_endpoints())]
        self._api = Routes([*api, *metrics.ENDPOINTS])
        self._metrics = Routes(metrics.ENDPOINTS)

    @property
    def _node(self) -> Node:
        return self._web.service.node

    def _in_turns(self, work: Awaitable[T]) -> InTurns[T]:
        return InTurns(lambda: self._node.turns, work, _REFUSALS)

    async def _serve(self, client: Client, request: Request, send: Send) -> None:
        scope = request.scope
        path: str = scope["path"]
        prefix = self._node.settings.management_prefix if client.kind == "management" else ""
        if prefix and path in ("/", prefix):
            # The console's links are relative, and need the last slash.
            await RedirectResponse(f"{prefix}/", 302)(scope, request.receive, send)
            return
        if not path.startswith(f"{prefix}/"):
            raise missing()
        path = scope["path"] = _routed_path(path.removeprefix(prefix).removesuffix("/"))
        scope["user"], scope["auth"] = OPERATOR, None
        if client.kind == "management":
            if path == "/login" and self._node.settings.oauth:  # Where RabbitMQ has it.
                target = "api/login" if request.method == "POST" else "./"
                await RedirectResponse(target, 307)(scope, request.receive, send)
                return
            if not path.startswith(("/api/", "/metrics")):
                await self._console_file(request)(scope, request.receive, send)
                return
            guard.check_same_site(self._node, request)
            await self._log_in(request)
        # Whoever has not logged in must not hold a place by sending a body slowly.
        client.set_busy(scope["user"] is not STRANGER or request.method == "GET")
        routes = self._metrics if client.kind == "metrics" else self._api
        endpoint, scope["path_params"] = routes.find(request.method, path)
        allowance = scope["allowance"] = Allowance(self._uploads, self._node.context.buffers)
        try:
            response = await self._call(endpoint, request)
            await response(scope, request.receive, send)
        finally:
            allowance.release()

    async def _body(self, request: Request) -> bytes:
        allowance: Allowance = request.scope["allowance"]
        seconds, now = (
            request.scope["state"]["client"].patience_seconds,
            asyncio.get_running_loop().time,
        )
        announced, body = int(request.headers.get("content-length", 0)), bytearray()

        async def make_room(size: int) -> None:
            if size > SMALL_BODY_BYTES and request.scope["user"] is STRANGER:
                raise HttpError(413, "payload_too_large", "the body is too large for a login")
            if size > MAX_BODY_BYTES:
                reason = f"the body is larger than {MAX_BODY_BYTES // MIB} MiB"
                raise HttpError(413, "payload_too_large", reason)
            if size > SMALL_BODY_BYTES and not allowance.upload_bytes:
                deadline.reschedule(None)
                limit = self._node.alarms.memory_limit
                try:
                    async with asyncio.timeout(seconds):
                        await allowance.admit_upload(announced or MAX_BODY_BYTES, limit)
                except TimeoutError:
                    raise unavailable("too many large requests at once; try again") from None
                deadline.reschedule(now() + seconds)

        async with asyncio.timeout(seconds) as deadline:
            await make_room(announced)
            async for piece in request.stream():
                body += piece
                await make_room(len(body))
        return bytes(body)

    async def _log_in(self, request: Request) -> None:
        """A probe is answered whoever asks, but only a management user learns the details."""
        scope, is_probe = request.scope, request.scope["path"] in _PROBES
        try:
            login = guard.log_in(self._node, self._web.sessions, request)
            scope["user"], scope["auth"] = await self._in_turns(login)
            Role.MANAGEMENT.check(scope["user"])
        except HttpError:
            if not is_probe:
                raise
            scope["user"], scope["auth"] = STRANGER, None

    def _console_file(self, request: Request) -> Response:
        path = request.scope["path"] or "/index.html"
        if path in self._console and request.method == "OPTIONS":  # HAProxy's default check.
            return Response(headers={"allow": "HEAD, GET, OPTIONS"})
        if path not in self._console or request.method not in ("GET", "HEAD"):
            raise missing()
        content, media_type = self._console[path]
        return Response(content, media_type=media_type)

    async def _call(self, endpoint: Endpoint, request: Request) -> Response:
        changes = endpoint.method != "GET"
        principal: Principal = request.scope["user"]
        endpoint.role.check(principal)
        data = await self._body(request) if changes else b""
        self._check_may_go_on(endpoint, request, principal)
        response = await self._in_turns(self._handle(endpoint, request, principal, data))
        if changes:
            await self._web.service.durable()
        return response

    async def _handle(
        self, endpoint: Endpoint, request: Request, principal: Principal, data: bytes
    ) -> Response:
        """A handler changes nothing until it knows its rights, so it can begin again."""
        principal = principal.afresh(is_brief=True)
        while True:
            try:
                return await endpoint.handler(Call(self._web, request, principal, data))
            except Undecided as undecided:
                await called_back(undecided.when_decided)
            self._check_may_go_on(endpoint, request, principal)

    def _check_may_go_on(self, endpoint: Endpoint, request: Request, principal: Principal) -> None:
        """A body or a login back end can take long enough for the user to lose the right."""
        changes = endpoint.method != "GET"
        if not principal.is_current(self._node.users):
            raise guard.login_failure()
        if request.auth is not None and not self._web.sessions.is_open(request.auth):
            raise guard.login_failure()
        endpoint.role.check(principal)
        if changes and self._node.context.stopping:
            raise unavailable("the broker is stopping")
        if changes and not self._web.service.sessions.flusher.may_deliver():
            raise unavailable("the cluster's database cannot be reached")
