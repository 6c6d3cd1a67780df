"""Messages: publishing, getting, browsing, and moving those that wait."""

import base64
import codecs
import contextlib
import re
import time
from collections.abc import AsyncIterator, Callable
from functools import partial

from starlette.responses import Response

from leveret.broker.amqp.session import Session
from leveret.broker.core.clock import MILLISECOND
from leveret.broker.core.coroutines import called_back
from leveret.broker.core.counters import Traffic
from leveret.broker.core.message import Message
from leveret.broker.core.settings import MIB
from leveret.broker.lanes.entry import Entry
from leveret.broker.lanes.lane import Lane
from leveret.broker.management.answers import (
    Row,
    Streamed,
    answer,
    bad_request,
    json_array,
    properties_row,
    to_json,
    unauthorised,
    unavailable,
)
from leveret.broker.management.calls import Call, Endpoints
from leveret.broker.management.listing import with_array
from leveret.broker.management.pacing import paced
from leveret.broker.operations import browsing, moves
from leveret.broker.operations.audit import counted
from leveret.broker.operations.publisher import NO_ROUTE, Publisher
from leveret.broker.queues.consumers import Receiver
from leveret.broker.queues.queue import Queue
from leveret.broker.routing.router import NACKED
from leveret.broker.state.alarms import DISK
from leveret.protocol.properties import NAMES, header_to_python
from leveret.protocol.strings import address_exchange, address_key, make_address, to_bytes
from leveret.protocol.typed_json import properties_from_json
from leveret.storage.records import NEVER

MAX_COUNT = 10_000
# An answer ends with the message that takes its bodies past this.
MAX_ANSWER_BYTES = 64 * MIB
SEARCH_SECONDS = 2

ENDPOINTS = Endpoints()
_QUEUE = "/queues/{vhost}/{queue}"
_EXCHANGE = "/exchanges/{vhost}/{exchange}"
_ACK_MODES = (
    "ack_requeue_true",
    "ack_requeue_false",
    "reject_requeue_true",
    "reject_requeue_false",
)


@ENDPOINTS.on("POST", f"{_EXCHANGE}/publish")
async def publish(call: Call) -> Response:
    operations, exchange = call.operations(), call.exchange().name
    payload, encoding = call.field("payload", str), call.field("payload_encoding", str, "string")
    # RabbitMQ ignores properties that it does not know, and tools rely on that.
    given = call.field("properties", dict, {})
    properties = {name: given[name] for name in NAMES if given.get(name) not in (None, [])}
    if encoding not in ("string", "base64"):
        raise bad_request("'payload_encoding' must be 'string' or 'base64'")
    try:
        body = to_bytes(payload)
        if encoding == "base64":
            body = base64.b64decode(b"".join(body.split()), validate=True)
        address = make_address(exchange, call.field("routing_key", str))
        header = properties_from_json(len(body), properties, call.field("property_types", dict, {}))
    except ValueError as error:
        raise bad_request(f"the message is invalid: {error}") from None
    if len(header) > call.node.settings.frame_max - 8:
        raise bad_request("the properties do not fit in one frame, so no client could read them")
    publisher = Publisher(operations, Traffic(), None)
    publisher.read_header(header)
    message = publisher.message(address, header, body)
    route = publisher.route(message, True)
    if call.node.alarms.raised:
        raise unavailable(f"publishers are blocked: the broker is {call.node.alarms.reason()}")
    outcome = publisher.send(message, route, True)
    if outcome & NACKED:
        await call.service.durable()  # Other queues may have taken it.
        raise bad_request("Unable to publish message. Check queue limits.")
    return answer({"routed": not outcome & NO_ROUTE})


def _payload(body: bytes, limit: int, as_text: bool) -> Row:
    shown = body[:limit]
    fields: Row = {"payload_bytes": len(body), "truncated": len(shown) < len(body)}
    if as_text:
        with contextlib.suppress(UnicodeDecodeError):
            # A cut through the last character does not make text binary.
            text = codecs.getincrementaldecoder("utf-8")().decode(shown, len(shown) == len(body))
            return fields | {"payload": text, "payload_encoding": "string"}
    return fields | {"payload": base64.b64encode(shown).decode(), "payload_encoding": "base64"}


def _message_row(entry: Entry, header: bytes, limit: int, as_text: bool) -> Row:
    message = entry.loaded()
    return {
        "exchange": address_exchange(message.address),
        "routing_key": address_key(message.address),
        "redelivered": entry.redelivered or message.redelivered,
        **properties_row(header),
        **_payload(message.body, limit, as_text),
    }


def _check_amounts(count: int, limit: int, offset: int = 0) -> None:
    if not 0 <= count <= MAX_COUNT:
        raise bad_request(f"'count' must be from 0 to {MAX_COUNT}")
    if limit < 0 or offset < 0:
        raise bad_request("'truncate' and 'offset' must not be negative")


async def _take(queue: Queue) -> Entry | None:
    while (entry := queue.take()) is None and queue.depth.count:
        await called_back(queue.on_advanced().add)
    return entry


@ENDPOINTS.on("POST", f"{_QUEUE}/get")
async def get(call: Call) -> Response:
    operations = call.operations()
    queue = operations.gettable_queue(call.queue().name)
    count, mode = call.field("count", int), call.field("ackmode", str)
    limit = call.field("truncate", int, call.node.settings.max_message_size)
    encoding = call.field("encoding", str, "auto")
    _check_amounts(count, limit)
    if mode not in _ACK_MODES:
        raise bad_request(f"'ackmode' must be one of {', '.join(_ACK_MODES)}")
    if encoding not in ("auto", "base64"):
        raise bad_request("'encoding' must be 'auto' or 'base64'")
    receiver = Receiver()
    taken: list[Entry] = []
    rows: list[Row] = []
    room = MAX_ANSWER_BYTES
    settle: Callable[[Entry], None] = partial(queue.requeue, nacked=True)  # Unless all goes well.
    try:
        async for _ in paced(range(count)):
            if room <= 0 or (entry := await _take(queue)) is None:
                break
            queue.hand_out(receiver, entry, True)
            taken.append(entry)
            row = _message_row(entry, receiver.header, limit, encoding == "auto")
            rows.append(row | {"message_count": queue.depth.count})
            room -= entry.cost
        if count and not taken:
            queue.traffic.get_empty += 1
            queue.totals.get_empty += 1
        if mode == "ack_requeue_false":
            settle = queue.ack
        elif mode == "reject_requeue_false":
            settle = queue.reject
        if taken and mode.endswith("false"):
            operations.did(f"got and removed {counted(len(taken))} from", queue, f" ({mode})")
    finally:
        for entry in taken:
            settle(entry)
    return Streamed(json_array(paced(rows)))


def _mentions(message: Message, text: bytes) -> bool:
    if any(text in part.lower() for part in (message.address, message.header, message.body)):
        return True
    # Only numbers look different on the wire.
    return text.isdigit() and text in to_json(header_to_python(message.header))


def _waiting(lane: Lane, entry: Entry, deadline: str) -> Row:
    """`deadline` is the name for when it leaves by itself."""
    row: Row = {"id": str(lane.identity(entry)), "stored_at": entry.stored_at // MILLISECOND}
    if lane.due(entry) != NEVER:
        row[deadline] = lane.due(entry) // MILLISECOND
    if (death := entry.loaded().death) is not None:
        exchange, key = address_exchange(death.address), address_key(death.address)
        row["died_in"] = {"queue": death.queue, "exchange": exchange, "routing_key": key}
    return row


async def _browse(
    call: Call,
    pages: AsyncIterator[browsing.Page],
    offset: int,
    total: int,
    deadline: str,
    visible: Callable[[Message], bool] = lambda message: True,
) -> Response:
    count, limit = call.query("count", int, 20), call.query("truncate", int, 50_000)
    _check_amounts(count, limit, offset)
    search = to_bytes(call.query("search", str, "")).lower()
    as_text = call.query("encoding", str, "auto") != "base64"
    rows: list[Row] = []
    room = MAX_ANSWER_BYTES
    stop_at = time.monotonic() + SEARCH_SECONDS
    next_offset = None
    place = offset
    async for lane, entry in ((lane, e) async for lane, page in pages async for e in paced(page)):
        late = place > offset and time.monotonic() > stop_at
        if len(rows) >= count or room <= 0 or late:
            next_offset = place
            break
        place += 1
        message = entry.loaded()
        if not visible(message) or (search and not _mentions(message, search)):
            continue
        row = _message_row(entry, message.header, limit, as_text)
        rows.append(row | _waiting(lane, entry, deadline))
        room -= min(entry.size, limit) + len(message.header)
    fields = {"total": total, "next_offset": next_offset}
    return Streamed(with_array(fields, "items", json_array(paced(rows))))


def _browsed_queue(call: Call) -> Queue:
    queue = call.queue()
    # Over AMQP, no permission opens another's exclusive queue, which often holds RPC replies.
    owner = queue.exclusive_to
    if isinstance(owner, Session) and call.user not in (None, owner.handshake.user):
        raise unauthorised(f"queue '{queue.name}' is exclusive to another user's connection")
    return queue


@ENDPOINTS.on("GET", f"{_QUEUE}/messages")
async def browse_queue(call: Call) -> Response:
    queue, offset = _browsed_queue(call), call.query("offset", int, 0)
    pages = browsing.browse_queue(call.operations(), queue.name, offset)
    return await _browse(call, pages, offset, queue.depth.count, "expires_at")


@ENDPOINTS.on("GET", f"{_QUEUE}/dead-letters")
async def browse_kept(call: Call) -> Response:
    queue, offset = _browsed_queue(call), call.query("offset", int, 0)
    pages = browsing.browse_kept(call.operations(), queue.name, offset)
    total = queue.exits.outbox.kept.count if queue.exits.outbox else 0
    return await _browse(call, pages, offset, total, "expires_at")


@ENDPOINTS.on("GET", f"{_EXCHANGE}/delayed")
async def browse_delayed(call: Call) -> Response:
    operations, name, offset = call.operations(), call.exchange().name, call.query("offset", int, 0)
    total = browsing.delays_of(operations, name).count()
    pages = browsing.browse_delayed(operations, name, offset)
    visible = partial(browsing.may_see_delayed, operations, call.exchange())
    return await _browse(call, pages, offset, total, "due_at", visible)


def _selection(call: Call) -> moves.Selection:
    ids, everything = call.optional("ids", list), call.field("all", bool, False)
    if everything == (ids is not None):
        raise bad_request('give either "ids": [...] or "all": true')
    if ids is None:
        return None
    if len(ids) > moves.MAX_SELECTION:
        raise bad_request(f"at most {moves.MAX_SELECTION} messages can be selected at once")
    for each in ids:
        if not re.fullmatch("-?[0-9]{1,40}", str(each)):
            raise bad_request(f"{str(each)[:40]!r} is not the id of a message")
    return [int(each) for each in ids]


def _halt(call: Call) -> moves.Halt:
    """A move writes each message anew, so it must not go on filling a disk that is short."""
    alarms = call.node.alarms
    return lambda: f"the broker is {alarms.reason()}" if DISK in alarms.raised else ""


def _outcome(outcome: moves.Outcome) -> Response:
    skipped = [{"reason": reason, "count": count} for reason, count in outcome.skipped.items()]
    return answer({"done": outcome.done, "skipped": skipped})


@ENDPOINTS.on("POST", f"{_QUEUE}/move")
async def move(call: Call) -> Response:
    source, target = call.queue().name, call.field("destination", str)
    return _outcome(
        await moves.move(call.operations(), source, target, _selection(call), _halt(call))
    )


@ENDPOINTS.on("POST", f"{_QUEUE}/replay")
async def replay(call: Call) -> Response:
    source = call.queue().name
    return _outcome(await moves.replay(call.operations(), source, _selection(call), _halt(call)))


@ENDPOINTS.on("POST", f"{_QUEUE}/dead-letters/purge")
async def purge_kept(call: Call) -> Response:
    return _outcome(await moves.purge_kept(call.operations(), call.queue().name, _selection(call)))


@ENDPOINTS.on("POST", f"{_EXCHANGE}/delayed/release")
async def release_delayed(call: Call) -> Response:
    name = call.exchange().name
    return _outcome(
        await moves.release_delayed(call.operations(), name, _selection(call), _halt(call))
    )


@ENDPOINTS.on("POST", f"{_EXCHANGE}/delayed/cancel")
async def cancel_delayed(call: Call) -> Response:
    name = call.exchange().name
    return _outcome(await moves.cancel_delayed(call.operations(), name, _selection(call)))
