"""What every HTTP application here shares: its server, its headers, and how it answers errors."""

import asyncio
import logging
from abc import ABC, abstractmethod
from typing import Any, cast

import uvicorn
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Router
from starlette.types import Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

from leveret.broker.management.answers import HttpError, answer, http_error_of, missing, unavailable
from leveret.broker.management.web import Client
from leveret.protocol.errors import AmqpError
from leveret.storage.errors import Deposed, StorageError

_HEADERS = [
    (
        b"content-security-policy",
        b"default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    ),
    (b"x-content-type-options", b"nosniff"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"cache-control", b"no-store"),
]

log = logging.getLogger("leveret.http")


class _Config(uvicorn.Config):
    def configure_logging(self) -> None:
        """Logging belongs to the program that the broker runs in."""


async def _not_found(scope: Scope, receive: Receive, send: Send) -> None:
    raise missing()


def router(routes: list[BaseRoute]) -> Router:
    return Router(routes, redirect_slashes=False, default=_not_found)


class Asgi(ABC):
    def __init__(self) -> None:
        self._state = ServerState()
        self.requests = self._state.tasks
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

    @abstractmethod
    async def _serve(self, client: Client, request: Request, send: Send) -> None:
        """What this raises is answered as an error."""

    def protocol(self, client: Client) -> asyncio.Protocol:
        protocol = H11Protocol(self._config, self._state, {"client": client})
        protocol.logger = log
        protocol.access_log = False
        if client.amqp_factory is not None:
            protocol.ws_protocol_class = cast(Any, client.upgrade)
        return protocol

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


async def _cut_off(client: Client, receive: Receive) -> None:
    client.transport.abort()
    # Until uvicorn has seen the disconnect, it reports an unfinished answer as our bug.
    while (await receive())["type"] != "http.disconnect":
        pass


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
    elif isinstance(error, Deposed):
        refusal = unavailable(f"{error}; the change may or may not have been made")
    elif isinstance(error, StorageError):
        refusal = HttpError(500, "internal_error", str(error))
    else:
        log.error("%s %s hit a bug", request.method, request.scope["path"], exc_info=error)
        refusal = HttpError(500, "internal_error", "see the broker's log")
    # The header makes a browser show its own login dialog.
    if refusal.status == 401 and request.headers.get("x-requested-with") != "leveret-console":
        headers["www-authenticate"] = 'Basic realm="Leveret"'
    return answer({"error": refusal.error, "reason": refusal.reason}, refusal.status, headers)
