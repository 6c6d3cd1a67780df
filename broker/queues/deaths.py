"""The `x-death` history that a dead letter carries, in RabbitMQ's wire types."""

from typing import Final

from leveret.broker.core.clock import SECOND
from leveret.broker.core.message import Message
from leveret.protocol.properties import (
    EXPIRATION,
    get_headers,
    get_text,
    with_headers,
    with_property,
)
from leveret.protocol.strings import address_exchange, address_key
from leveret.protocol.tables import (
    Table,
    array_field,
    as_array,
    as_int,
    as_table,
    as_text,
    long_field,
    table_field,
    text_field,
    timestamp_field,
)

REJECTED: Final = "rejected"
EXPIRED: Final = "expired"
MAXLEN: Final = "maxlen"
DELIVERY_LIMIT: Final = "delivery_limit"

_MAX_COUNT: Final = (1 << 63) - 1


def history(headers: Table) -> list[Table]:
    """The deaths so far, the latest first."""
    tables = [as_table(item) for item in as_array(headers.get("x-death")) or []]
    return [table for table in tables if table is not None]


def record_death(message: Message, queue: str, reason: str, now: int) -> tuple[bytes, list[Table]]:
    """The header for the dead letter, and its history."""
    headers = get_headers(message.header)
    deaths = history(headers)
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
    return header if expiration is None else with_property(header, EXPIRATION, b""), deaths


def is_cycle(deaths: list[Table], queue: str) -> bool:
    """Whether it would come back to a queue that it died in, with no consumer having a say."""
    for death in deaths:
        if as_text(death.get("reason")) == REJECTED:
            return False
        if as_text(death.get("queue")) == queue:
            return True
    return False
