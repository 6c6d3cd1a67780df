"""The few HTTP requests that a standby answers itself, since they are about its own process."""

import asyncio
import json
import re
import socket
from collections.abc import Callable
from typing import cast

from leveret.broker.config.keys import KEYS
from leveret.broker.management.running import Process, ReloadError

_MOST_BYTES = 1 << 16
_PATIENCE_SECONDS = 10
_OWN = re.compile(rb"(POST /api/stop|POST /api/reload|PUT /api/settings/log\.default\.level) ")


def _answer(status: str, body: bytes, media_type: str = "application/json") -> bytes:
    head = f"HTTP/1.1 {status}\r\ncontent-type: {media_type}\r\ncontent-length: {len(body)}\r\n"
    return head.encode() + b"connection: close\r\n\r\n" + body


def _lacks_more(data: bytes) -> bool:
    head, end, body = data.partition(b"\r\n\r\n")
    length = re.search(rb"(?im)^content-length: *(\d{1,9})", head)
    return not end or (_OWN.match(head) is not None and len(body) < int(length[1] if length else 0))


async def read_start(client: socket.socket) -> bytes:
    """All of a request if it `is_own`, and otherwise its head at least. Raises OSError."""
    data = b""
    async with asyncio.timeout(_PATIENCE_SECONDS):
        while _lacks_more(data) and len(data) < _MOST_BYTES:
            if not (more := await asyncio.get_running_loop().sock_recv(client, _MOST_BYTES)):
                raise ConnectionResetError
            data += more
    return data


def is_own(request: bytes) -> bool:
    return _OWN.match(request) is not None


def _log_level(request: bytes) -> str:
    """Raises ValueError."""
    body = json.loads(request.partition(b"\r\n\r\n")[2])
    if not isinstance(body, dict) or body.get("value") is None:
        raise ValueError("the body lacks 'value'")
    try:
        return str(KEYS["log.default.level"].parse(str(body["value"])))
    except ValueError as expected:
        raise ValueError(f"log.default.level must be {expected}") from None


async def carry_out(request: bytes, process: Process, stop: Callable[[], None]) -> bytes:
    """For the control socket. Returns the answer."""
    result: dict[str, object] = {}
    try:
        if request.startswith(b"POST /api/stop"):
            stop()
        elif request.startswith(b"POST /api/reload"):
            result["needs_restart"] = await process.reload()
        else:
            process.set_log_level(_log_level(request))
    except (ReloadError, ValueError) as error:
        refusal = {"error": "bad_request", "reason": str(error)}
        return _answer("400 Bad Request", json.dumps(refusal).encode())
    return _answer("200 OK", json.dumps(result).encode())


class Metrics(asyncio.Protocol):
    """Its own few. The leader's would be counted once more for each standby that is scraped."""

    def __init__(self, text: Callable[[], bytes]) -> None:
        self._text = text
        self._request = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._timer = asyncio.get_running_loop().call_later(
            _PATIENCE_SECONDS, self._transport.abort
        )

    def data_received(self, data: bytes) -> None:
        self._request += data
        if b"\r\n\r\n" in self._request or len(self._request) > _MOST_BYTES:
            if self._request.startswith(b"GET /metrics"):
                answer = _answer("200 OK", self._text(), "text/plain; version=0.0.4; charset=utf-8")
            else:
                answer = _answer("404 Not Found", b"{}")
            self._transport.write(answer)
            self._transport.close()

    def connection_lost(self, error: Exception | None) -> None:
        self._timer.cancel()
