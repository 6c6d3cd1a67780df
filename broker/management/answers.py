"""JSON answers and refusals, in the forms that RabbitMQ's API gives them."""

import json
import re
from collections.abc import AsyncIterator, Iterable, Mapping
from itertools import islice

import orjson

from leveret.broker.core.pacing import Pace
from leveret.broker.management.responses import JSON, Response
from leveret.protocol.errors import AmqpError, Code
from leveret.protocol.typed_json import properties_to_json

_LONE_SURROGATE = re.compile("[\ud800-\udfff]")

Row = dict[str, object]


class HttpError(Exception):
    def __init__(
        self, status: int, error: str, reason: str, headers: Mapping[str, str] = {}
    ) -> None:
        super().__init__(reason)
        self.headers = headers
        self.status = status
        self.error = error
        self.reason = reason


def bad_request(reason: str) -> HttpError:
    return HttpError(400, "bad_request", reason)


def unauthorised(reason: str) -> HttpError:
    """RabbitMQ says 401 for too few rights as well, and its clients expect that."""
    return HttpError(401, "not_authorised", reason)


def missing() -> HttpError:
    return HttpError(404, "Object Not Found", "Not Found")


def changed_meanwhile(reason: str) -> HttpError:
    return HttpError(412, "precondition_failed", reason)


def unavailable(reason: str) -> HttpError:
    return HttpError(503, "service_unavailable", reason)


def http_error_of(error: AmqpError) -> HttpError:
    if error.code == Code.NOT_FOUND:
        return HttpError(404, "not_found", error.reason)
    if error.code == Code.ACCESS_REFUSED:
        return unauthorised(error.reason)
    if error.code == Code.RESOURCE_ERROR:
        return unavailable(error.reason)
    if error.code == Code.INTERNAL_ERROR:
        return HttpError(500, "internal_error", error.reason)
    return bad_request(error.reason)


def printable(text: str) -> str:
    """With U+FFFD for each byte of a name that is not UTF-8."""
    return text if text.isascii() else _LONE_SURROGATE.sub("\ufffd", text)


def to_json(value: object, exact: bool = False) -> bytes:
    """`exact` keeps bytes that are not UTF-8 as the escapes \\udc80 to \\udcff, which strict
    parsers refuse.
    """
    try:
        return orjson.dumps(value)
    except orjson.JSONEncodeError:  # It takes no text with such bytes.
        text = json.dumps(value, ensure_ascii=exact, separators=(",", ":"))
        return printable(text).encode()


def properties_row(header: bytes) -> Row:
    """A message's `properties` and, if JSON cannot say all of them, their `property_types`."""
    values, types = properties_to_json(header, readable=True)
    return {"properties": values, **({"property_types": types} if types else {})}


def answer(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(value), status, headers, JSON)


def done(created: bool = False) -> Response:
    return Response(status=201 if created else 204)


def redirect(location: str, status: int) -> Response:
    return Response(status=status, headers={"location": location})


async def json_array(
    pace: Pace, rows: Iterable[object], exact: bool = False, at_once: int = 1
) -> AsyncIterator[bytes]:
    """Rows that are known to be small are cheaper to encode several `at_once`."""
    rest, separator = iter(rows), b""
    yield b"["
    while some := [*islice(rest, at_once)]:
        yield separator + to_json(some, exact)[1:-1]
        separator = b","
        if pace.is_due():
            await pace.pause()
    yield b"]"
