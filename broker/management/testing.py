"""The test controls under /api/testing, which exist only when `testing` is set."""

import base64
import dataclasses
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from starlette.responses import Response

from leveret.broker.management.answers import (
    HttpError,
    Row,
    Streamed,
    answer,
    bad_request,
    done,
    json_array,
    unavailable,
)
from leveret.broker.management.calls import Call, Endpoints
from leveret.broker.management.controls.controls import WAIT_SECONDS, Controls
from leveret.broker.management.controls.history import Message
from leveret.broker.management.guard import Role
from leveret.broker.management.pacing import paced
from leveret.protocol.strings import to_bytes

MAX_MESSAGES = 10_000
MAX_WAIT_SECONDS = 300

ENDPOINTS = Endpoints()
_QUEUE = "/queues/{vhost}/{queue}"

Control = Callable[[Call, Controls], Awaitable[Response | None]]


def _on(method: str, path: str, *fields: str) -> Callable[[Control], None]:
    """`fields` are all that the body may have: a misspelt one would make a test prove nothing."""

    def register(control: Control) -> None:
        @ENDPOINTS.on(method, path, role=Role.ADMINISTRATOR)
        async def handle(call: Call) -> Response:
            assert call.web.controls is not None
            if unknown := call.body.keys() - set(fields):
                raise bad_request(f"unknown field '{min(unknown)}'; known are {list(fields)}")
            try:
                response = await control(call, call.web.controls)
                if method != "GET" and "/wait-" not in path:
                    call.actor.did(f"used the test control {method} {path[1:]}")
                return response or done()
            except ValueError as error:
                raise bad_request(str(error)) from None
            except LookupError as error:
                raise HttpError(404, "not_found", str(error)) from None
            except RuntimeError as error:
                raise unavailable(str(error)) from None
            except TimeoutError as error:
                # Not 408, which HTTP clients retry by themselves.
                raise HttpError(417, "timeout", str(error)) from None

    return register


def _row(message: Message) -> Row:
    row: Row = dict(vars(message))
    del row["body"]
    try:
        payload, encoding = message.body.decode(), "string"
    except UnicodeDecodeError:
        payload, encoding = base64.b64encode(message.body).decode(), "base64"
    return row | {"payload": payload, "payload_encoding": encoding}


def _listed(messages: Iterable[Message]) -> Response:
    return Streamed(json_array(paced(map(_row, messages))))


def _timeout(call: Call) -> Any:
    timeout = call.body.get("timeout", WAIT_SECONDS)
    if isinstance(timeout, int | float) and timeout > MAX_WAIT_SECONDS:
        raise bad_request(f"the timeout must be {MAX_WAIT_SECONDS} seconds at most")
    return timeout


@_on("GET", "/clock")
async def now(call: Call, controls: Controls) -> Response:
    return answer({"now": await controls.now()})


@_on("POST", "/clock/advance", "seconds")
async def advance(call: Call, controls: Controls) -> None:
    if "seconds" not in call.body:
        raise bad_request("the body lacks 'seconds'")
    await controls.advance(call.body["seconds"])


@_on("GET", "/queues/{vhost}")
async def queues(call: Call, controls: Controls) -> Response:
    states = await controls.queues(call.path["vhost"])
    return answer({name: dataclasses.asdict(state) for name, state in states.items()})


@_on("GET", f"{_QUEUE}/messages")
async def messages(call: Call, controls: Controls) -> Response:
    limit = call.query("limit", int, 100)
    if limit > MAX_MESSAGES:
        raise bad_request(f"the limit must be {MAX_MESSAGES} at most")
    return _listed(await controls.messages(call.path["queue"], call.path["vhost"], limit))


@_on("POST", f"{_QUEUE}/wait-for-message", "timeout", "routing_key", "contains")
async def wait_for_message(call: Call, controls: Controls) -> Response:
    key, part = call.optional("routing_key", str), to_bytes(call.field("contains", str, ""))

    def match(message: Message) -> bool:
        return key in (None, message.routing_key) and part in message.body

    wanted = match if part or key is not None else None
    queue, vhost = call.path["queue"], call.path["vhost"]
    return answer(_row(await controls.wait_for_message(queue, vhost, wanted, _timeout(call))))


@_on("POST", f"{_QUEUE}/wait-until-empty", "timeout")
async def wait_until_empty(call: Call, controls: Controls) -> None:
    await controls.wait_until_empty(call.path["queue"], call.path["vhost"], _timeout(call))


@_on("GET", "/history")
async def history(call: Call, controls: Controls) -> Response:
    return _listed(await controls.history())


@_on("DELETE", "/history")
async def clear_history(call: Call, controls: Controls) -> None:
    await controls.clear_history()


@_on("GET", "/errors")
async def errors(call: Call, controls: Controls) -> Response:
    return answer([error._asdict() for error in await controls.errors()])


@_on("GET", "/report")
async def report(call: Call, controls: Controls) -> Response:
    return answer({"report": await controls.report()})


@_on("POST", "/drop-connections")
async def drop_connections(call: Call, controls: Controls) -> Response:
    return answer({"dropped": await controls.drop_connections()})


@_on("POST", "/block-publishers")
async def block_publishers(call: Call, controls: Controls) -> None:
    await controls.block_publishers(True)


@_on("POST", "/unblock-publishers")
async def unblock_publishers(call: Call, controls: Controls) -> None:
    await controls.block_publishers(False)


@_on("POST", "/nack-next", "count")
async def nack_next(call: Call, controls: Controls) -> None:
    await controls.nack_next(call.field("count", int, 1))


@_on("POST", "/restart")
async def restart(call: Call, controls: Controls) -> None:
    await controls.restart()


@_on("POST", "/reset")
async def reset(call: Call, controls: Controls) -> None:
    await controls.reset()
