"""Logging in to the console, and out of it."""

from starlette.responses import Response

from leveret.broker.access.principal import OPERATOR
from leveret.broker.management.answers import answer, bad_request, done
from leveret.broker.management.calls import Call, Endpoints
from leveret.broker.management.guard import cookie_name
from leveret.broker.management.web_sessions import IDLE_SECONDS

ENDPOINTS = Endpoints()


def _with_cookie(call: Call, response: Response, value: str) -> Response:
    """With no path, it goes to wherever the browser sees the API, behind any proxy."""
    request = call.request
    secure = request.scope["scheme"] == "https" or "https:" in request.headers.get("origin", "")
    response.set_cookie(
        cookie_name(request),
        value,
        max_age=None if value else 0,
        path=None,
        secure=secure,
        httponly=True,
        samesite="strict",
    )
    return response


@ENDPOINTS.on("POST", "/session")
async def open_session(call: Call) -> Response:
    # One session must not open another, which would outlive a logout.
    if call.principal is OPERATOR or call.web_session is not None:
        raise bad_request("a session begins with a user's name and password")
    cookie, key = call.web.sessions.open(call.principal)
    call.actor.did("logged in to the console")
    return _with_cookie(call, answer({"key": key, "idle_seconds": IDLE_SECONDS}), cookie)


@ENDPOINTS.on("DELETE", "/session")
async def close_session(call: Call) -> Response:
    if call.web_session is None:
        raise bad_request("this request has no session")
    call.web.sessions.close(call.web_session)
    call.actor.did("logged out of the console")
    return _with_cookie(call, done(), "")
