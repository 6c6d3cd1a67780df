"""The way of every request: guards, login, routing, and the wait for the disk."""

import re
from functools import partial
from urllib.parse import quote

from leveret.broker import console
from leveret.broker.access.principal import OPERATOR, STRANGER, Principal, Undecided
from leveret.broker.core.coroutines import InTurns, called_back
from leveret.broker.core.turns import Turns
from leveret.broker.management import guard, metrics
from leveret.broker.management.answers import HttpError, missing, redirect, unavailable
from leveret.broker.management.calls import Call, Endpoint
from leveret.broker.management.client import Client, ClientGone
from leveret.broker.management.endpoints import API
from leveret.broker.management.failures import failure
from leveret.broker.management.guard import Role
from leveret.broker.management.http_requests import Request
from leveret.broker.management.responses import Response, Streamed
from leveret.broker.management.routes import Routes
from leveret.broker.management.uploads import Uploads
from leveret.broker.management.web import Web
from leveret.broker.management.web_sessions import WebSession
from leveret.protocol.errors import AmqpError
from leveret.storage.errors import StorageError

_PROBES = {f"/api{each.path}" for each in API if each.role is Role.NONE}
_NAMELESS_EXCHANGE = re.compile("^(/api/exchanges/[^/]+)//")
_REFUSALS = (HttpError, AmqpError, StorageError, ClientGone)


class Application:
    failure = staticmethod(failure)

    def __init__(self, web: Web) -> None:
        self._web = web
        self._service = web.service
        self._uploads = Uploads()
        self._console = console.read_files()
        api = [each._replace(path=f"/api{each.path}") for each in (*API, *web.more_endpoints())]
        self._api = Routes([*api, *metrics.ENDPOINTS])
        self._metrics = Routes(metrics.ENDPOINTS)

    def _turns(self) -> Turns:
        return self._service.node.turns

    async def serve(self, client: Client, request: Request) -> None:
        response = self._outside_the_api(client, request)
        if response is None:
            response = await InTurns(self._turns, self._call(client, request), _REFUSALS)
            if request.method not in ("GET", "HEAD"):
                await self._service.durable()
        await response.send(client)

    def _outside_the_api(self, client: Client, request: Request) -> Response | None:
        """A redirect or a file of the console. Takes the prefix off the request's path."""
        settings, path = self._service.node.settings, request.path
        prefix = settings.management_prefix if client.kind == "management" else ""
        if prefix and path in ("/", prefix):
            # The console's links are relative, and need the last slash.
            return redirect(quote(f"{prefix}/", safe="/%"), 302)
        if not path.startswith(f"{prefix}/"):
            raise missing()
        path = path.removeprefix(prefix).removesuffix("/")
        request.path = _NAMELESS_EXCHANGE.sub(r"\1/amq.default/", path) if "//" in path else path
        if client.kind != "management" or path.startswith(("/api/", "/metrics")):
            return None
        if path == "/login" and settings.oauth:  # Where RabbitMQ has it.
            return redirect("api/login" if request.method == "POST" else "./", 307)
        return self._console_file(request.method, path or "/index.html")

    def _console_file(self, method: str, path: str) -> Response:
        if path in self._console and method == "OPTIONS":  # HAProxy's default check.
            return Response(headers={"allow": "HEAD, GET, OPTIONS"})
        if path not in self._console or method not in ("GET", "HEAD"):
            raise missing()
        file = self._console[path]
        headers = {"cache-control": "max-age=31536000, immutable"} if file.never_changes else None
        return Response(file.content, headers=headers, media_type=file.media_type)

    async def _call(self, client: Client, request: Request) -> Response:
        principal: Principal = OPERATOR
        session = None
        if client.kind == "management":
            node = self._service.node
            guard.check_same_site(node, request)
            try:
                principal, session = await guard.log_in(node, self._web.sessions, request)
                Role.MANAGEMENT.check(principal)
            except HttpError:
                # A probe is answered whoever asks, but only a management user learns the details.
                if request.path not in _PROBES:
                    raise
                principal, session = STRANGER, None
            self._turns().end_step()
        # Whoever has not logged in must not hold a place by sending a body slowly.
        client.set_busy(principal is not STRANGER or request.method == "GET")
        routes = self._metrics if client.kind == "metrics" else self._api
        endpoint, names = routes.find(request.method, request.path)
        data = b""
        if endpoint.method != "GET":
            endpoint.role.check(principal)
            data = await self._uploads.read(client, request, principal, self._service.node)
        principal = principal.afresh(is_brief=True)
        call = Call(self._web, request, principal, session, names, data)
        del data  # The call may drop it.
        # A handler changes nothing until it knows its rights, so it can begin again.
        while True:
            self._check_may_go_on(endpoint, principal, session)
            try:
                response = await endpoint.handler(call)
                break
            except Undecided as undecided:
                await called_back(undecided.when_decided)
        if isinstance(response, Streamed):
            is_allowed = partial(self._may_read_on, endpoint, principal, request)
            if request.check_right and not is_allowed():  # Reading them took time.
                raise guard.login_failure()
            self._web.long_answers.watch(client, request, is_allowed)
        return response

    def _may_read_on(self, endpoint: Endpoint, principal: Principal, request: Request) -> bool:
        try:
            endpoint.role.check(principal)
            if request.check_right:
                request.check_right()
        except Undecided:
            pass  # A back end that has not answered takes nothing away.
        except (HttpError, AmqpError):
            return False
        return principal.is_current(self._service.node.users)

    def _check_may_go_on(
        self, endpoint: Endpoint, principal: Principal, session: WebSession | None
    ) -> None:
        """A body or a login back end can take long enough for the user to lose the right."""
        node = self._service.node
        if not principal.is_current(node.users):
            raise guard.login_failure()
        if session is not None and not self._web.sessions.is_open(session):
            raise guard.login_failure()
        endpoint.role.check(principal)
        if endpoint.method != "GET":
            if node.context.stopping:
                raise unavailable("the broker is stopping")
            if not self._service.sessions.flusher.may_deliver():
                raise unavailable("the cluster's database cannot be reached")
