"""Dropped messages that are set aside, and finding a message by its id."""

import math
from collections.abc import Iterator

from leveret.broker.cli.ctl.call import Call, Topic, chosen_columns
from leveret.broker.cli.ctl.failure import USAGE, Failure
from leveret.broker.cli.ctl.messages import (
    BROWSING,
    DETAILS,
    SELECTING,
    act_on,
    browsed,
    exchange_segment,
    given_selection,
    message_columns,
    with_times,
)
from leveret.broker.cli.ctl.tables import Row

topic = Topic("Dropped messages")
command = topic.command

_WHICH = "[--kind KIND] [--reason REASON]"


def _source(call: Call, name: str) -> tuple[str, tuple[str, ...]]:
    """Its words for a banner, and its path."""
    kind = call.options.get("kind", "queue")
    if kind not in ("queue", "exchange", "link"):
        raise Failure(USAGE, "--kind must be one of queue, exchange, link")
    segment = exchange_segment(name) if kind == "exchange" else name
    return f"{kind} '{name}' in vhost '{call.vhost}'", ("dropped", call.vhost, kind, segment)


@command(
    "list_dropped [COLUMN...] [--vhost VHOST]",
    "Count the dropped messages that are set aside, by where they were and why",
)
def list_dropped(call: Call, *asked: str) -> None:
    usual = "kind name reason messages last_dropped_at"
    columns = chosen_columns(asked, usual, "message_bytes exists")
    call.banner(f"Listing dropped messages in vhost '{call.vhost}' ...")
    call.table(columns, (with_times(call, row) for row in call.api.get("dropped", call.vhost)))


@command(
    f"list_dropped_messages NAME [COLUMN...] {_WHICH} {BROWSING}",
    "Browse or search what a queue, or else an exchange or a link, has dropped",
)
def list_dropped_messages(call: Call, name: str, *asked: str) -> None:
    usual = "id dropped_at reason routing_key payload"
    columns = message_columns(call, asked, usual, f"exchange {DETAILS} kept_until died_in")
    subject, where = _source(call, name)
    call.banner(f"Listing dropped messages of {subject} ...")
    call.table(columns, browsed(call, *where, reason=call.options.get("reason")))


@command(
    f"put_back_dropped NAME {SELECTING} {_WHICH} [--to QUEUE]",
    "Put dropped messages back where they were, or in another queue",
    timeout=math.inf,
)
def put_back_dropped(call: Call, name: str, *ids: str) -> None:
    fields = {"destination": call.options.get("to"), "reason": call.options.get("reason")}
    selection, (subject, where) = given_selection(call, ids) | fields, _source(call, name)
    call.banner(f"Putting back dropped messages of {subject} ...")
    act_on(call, "Put back", selection, *where, "put-back")


@command(
    f"discard_dropped NAME {SELECTING} {_WHICH}",
    "Delete dropped messages for good",
    timeout=math.inf,
)
def discard_dropped(call: Call, name: str, *ids: str) -> None:
    selection = given_selection(call, ids) | {"reason": call.options.get("reason")}
    subject, where = _source(call, name)
    call.banner(f"Discarding dropped messages of {subject} ...")
    act_on(call, "Discarded", selection, *where, "discard")


def _found(call: Call, identity: str) -> Iterator[Row]:
    query = {"message_id": identity, "truncate": call.number("truncate", 50_000)}
    absent = dict.fromkeys(
        ("reason", "died_in", "offset", "property_types"), None if call.arguments.as_json else ""
    )
    page: Row = {"next": ""}
    while page["next"] is not None:
        page = call.api.get("find", call.vhost, **query, **{"from": page["next"]})
        yield from (with_times(call, absent | message) for message in page["items"])
    if page["unacknowledged"]:
        call.banner(f"Consumers hold {page['unacknowledged']} messages, which were not searched")


@command(
    "find_message MESSAGE_ID [COLUMN...] [--vhost VHOST] [--truncate BYTES]",
    "Find a message by its message_id, wherever it is in the vhost",
    timeout=math.inf,
)
def find_message(call: Call, identity: str, *asked: str) -> None:
    others = (
        f"exchange routing_key {DETAILS} due_at expires_at dropped_at kept_until died_in offset"
    )
    columns = message_columns(call, asked, "state kind name reason id payload", others)
    call.banner(f"Looking for message '{identity}' in vhost '{call.vhost}' ...")
    call.table(columns, _found(call, identity))
