"""Export and import of definitions."""

import asyncio
import email
import email.policy
import re
from collections.abc import AsyncIterator, Iterator
from typing import Any

from starlette.responses import Response

from leveret.broker.definitions.exporting import export_lazily
from leveret.broker.definitions.importing import Import
from leveret.broker.management.answers import (
    Streamed,
    answer,
    bad_request,
    json_array,
    to_json,
)
from leveret.broker.management.calls import Call, Endpoints, parse_object
from leveret.broker.management.guard import Role
from leveret.broker.management.web_sessions import surviving_a_new_password

ENDPOINTS = Endpoints()
_PATHS = ("/definitions", "/definitions/{vhost}")


def _vhost_name(call: Call) -> str | None:
    return call.vhost().name if "vhost" in call.path else None


def _scope(call: Call) -> str:
    return f"vhost {call.path['vhost']!r}" if "vhost" in call.path else "the broker"


async def _pieces(call: Call, document: dict[str, Any]) -> AsyncIterator[bytes]:
    opening = b"{"
    for name, part in document.items():
        yield opening + to_json(name) + b":"
        opening = b","
        if isinstance(part, Iterator | list):
            async for piece in json_array(call.pace.over(part), exact=True):
                yield piece
        else:
            yield to_json(part, exact=True)
    yield b"}"


@ENDPOINTS.on("GET", *_PATHS, role=Role.ADMINISTRATOR)
async def export(call: Call) -> Response:
    response = Streamed(_pieces(call, export_lazily(call.node, _vhost_name(call))))
    call.actor.did(f"exported the definitions of {_scope(call)}")
    if name := re.sub(r"[^A-Za-z0-9_.@-]", "_", call.query("download", str, "")):
        response.headers["content-disposition"] = f'attachment; filename="{name}"'
    return response


def _uploaded(call: Call) -> bytes:
    """The body, or its field `file` if it is a form, as from `curl -F file=@definitions.json`."""
    content_type = call.request.headers.get("content-type", "")
    if not content_type.lower().startswith("multipart/form-data"):
        return call.data
    heading = f"Content-Type: {content_type}\r\n\r\n".encode("latin-1")
    for part in email.message_from_bytes(heading + call.data, policy=email.policy.HTTP).walk():
        content = part.get_payload(decode=True)
        if part.get_param("name", header="content-disposition") == "file" and content:
            assert isinstance(content, bytes)
            return content
    raise bad_request("the form has no field 'file'")


def _document(call: Call) -> dict[str, Any]:
    data = _uploaded(call)
    if not data.strip():
        raise bad_request("the body is empty")
    return parse_object(data)


async def given_import(call: Call) -> Import:
    # Reading a large document takes longer than a turn may.
    document = await asyncio.to_thread(_document, call)
    return Import(call.node, document, _vhost_name(call), call.principal)


@ENDPOINTS.on("POST", *_PATHS, role=Role.ADMINISTRATOR)
@ENDPOINTS.on("PUT", *_PATHS, role=Role.ADMINISTRATOR)
async def import_(call: Call) -> Response:
    given = await given_import(call)
    with surviving_a_new_password(call.web_session):
        imported = await given.in_turns()
    counts = ", ".join(f"{section} {count}" for section, count in imported.counts.items() if count)
    call.actor.did(f"imported definitions into {_scope(call)}: {counts or 'none'}")
    return answer({"imported": imported.counts, "notes": imported.notes})
