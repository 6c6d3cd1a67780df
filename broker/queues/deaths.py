"""The `x-death` history that a dead letter carries, in RabbitMQ's wire types."""

from typing import Final

from leveret.broker.core.clock import SECOND
from leveret.broker.core.counters import REJECTED
from leveret.broker.core.message import Death, Message
from leveret.protocol.properties import (
    EXPIRATION,
    get_headers,
    get_text,
    with_headers,
    with_property,
)
from leveret.protocol.strings import address_exchange, address_key
from leveret.protocol.tables import (
    array_field,
    as_array,
    as_int,
    as_table,
    long_field,
    table_field,
    text_field,
    timestamp_field,
)

_MAX_COUNT: Final = (1 << 63) - 1


def dead_letter_of(message: Message, queue: str, reason: str, now: int) -> Message:
    """The message with this death on its record, still under its old exchange and key."""
    letter = message.resent(message.address, _header(message, queue, reason, now), now)
    earlier = [] if message.death is None else message.death.trail
    letter.death = Death(queue, message.address, [] if reason == REJECTED else [*earlier, queue])
    return letter


def _header(message: Message, queue: str, reason: str, now: int) -> bytes:
    headers = get_headers(message.header)
    tables = [as_table(item) for item in as_array(headers.get("x-death")) or []]
    deaths = [table for table in tables if table is not None]  # The latest first.
    facts = {
        "reason": text_field(reason),
        "queue": text_field(queue),
        "exchange": text_field(address_exchange(message.address)),
    }
    expiration = get_text(message.header, EXPIRATION)
    for which in range(len(deaths)):
        death = deaths[which]
        if death.get("queue") == facts["queue"] and death.get("reason") == facts["reason"]:
            count = as_int(death.get("count"))
            death["count"] = long_field(min((1 if count is None else count) + 1, _MAX_COUNT))
            del deaths[which]
            break
    else:
        copies = [key for key in as_array(headers.get("CC")) or [] if key.startswith(b"S")]
        death = {
            "count": long_field(1),
            "reason": facts["reason"],
            "queue": facts["queue"],
            "time": timestamp_field(now // SECOND),
            "exchange": facts["exchange"],
            "routing-keys": array_field([text_field(address_key(message.address)), *copies]),
        }
        if expiration is not None:
            death["original-expiration"] = text_field(expiration)
    deaths.insert(0, death)
    is_first = "x-death" not in headers
    headers["x-death"] = array_field([table_field(each) for each in deaths])
    for name, field in facts.items():
        if is_first:
            headers["x-first-death-" + name] = field
        headers["x-last-death-" + name] = field
    header = with_headers(message.header, headers)
    return header if expiration is None else with_property(header, EXPIRATION, b"")
