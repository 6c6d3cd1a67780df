"""What every HTTP application here shares: how it answers errors."""

import logging
from abc import ABC, abstractmethod

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from leveret.broker.management.answers import HttpError, answer, http_error_of, unavailable
from leveret.broker.management.client import Client
from leveret.protocol.errors import AmqpError
from leveret.storage.errors import Deposed, StorageError

log = logging.getLogger("leveret.http")


class Asgi(ABC):
    @abstractmethod
    async def _serve(self, client: Client, request: Request, send: Send) -> None:
        """What this raises is answered as an error."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The client is cut off if this leaves its answer unfinished."""
        client: Client = scope["state"]["client"]
        request = Request(scope, receive)
        client.set_busy(False)
        try:
            await self._serve(client, request, send)
        except ClientDisconnect:
            pass
        except Exception as error:
            response = _failure(request, error)
            if not client.has_sent_head:
                await response(scope, receive, send)
        finally:
            client.set_busy(False)


def _failure(request: Request, error: Exception) -> Response:
    if isinstance(error, HttpError):
        refusal = error
    elif isinstance(error, AmqpError):
        refusal = http_error_of(error)
    elif isinstance(error, TimeoutError):
        reason = "the body did not arrive in time"
        refusal = HttpError(408, "request_timeout", reason, {"connection": "close"})
    elif isinstance(error, Deposed):
        refusal = unavailable(f"{error}; the change may or may not have been made")
    elif isinstance(error, StorageError):
        refusal = HttpError(500, "internal_error", str(error))
    else:
        log.error("%s %s hit a bug", request.method, request.scope["path"], exc_info=error)
        refusal = HttpError(500, "internal_error", "see the broker's log")
    headers = dict(refusal.headers)
    # The header makes a browser show its own login dialog.
    if refusal.status == 401 and request.headers.get("x-requested-with") != "leveret-console":
        headers["www-authenticate"] = 'Basic realm="Leveret"'
    return answer({"error": refusal.error, "reason": refusal.reason}, refusal.status, headers)
