"""The `x-death` history that a dead letter carries, in RabbitMQ's wire types."""

from functools import lru_cache
from typing import Final

from leveret.broker.core.clock import SECOND
from leveret.broker.core.counters import REJECTED
from leveret.broker.core.message import Death, Message
from leveret.protocol.properties import (
    EXPIRATION,
    HEADERS,
    get_headers,
    get_property,
    split_headers,
    with_property,
)
from leveret.protocol.strings import address_exchange, address_key, short_string_at
from leveret.protocol.tables import (
    Field,
    array_field,
    as_array,
    as_int,
    as_table,
    decode_table,
    encode_table,
    long_field,
    sized,
    table_field,
    text_field,
    timestamp_field,
)

_MAX_COUNT: Final = (1 << 63) - 1
_MOST_CACHED_BYTES: Final = 2048
_HISTORY: Final = frozenset(
    [b"x-death"]
    + [
        b"x-%s-death-%s" % (which, fact)
        for which in (b"first", b"last")
        for fact in (b"reason", b"queue", b"exchange")
    ]
)


def dead_letter_of(message: Message, queue: str, reason: str, now: int) -> Message:
    """The message with this death on its record, still under its old exchange and key."""
    letter = message.resent(message.address, _header(message, queue, reason, now), now)
    earlier = [] if message.death is None else message.death.trail
    letter.death = Death(queue, message.address, [] if reason == REJECTED else [*earlier, queue])
    return letter


def _header(message: Message, queue: str, reason: str, now: int) -> bytes:
    header = message.header
    others, history = split_headers(header, _HISTORY)
    copies = None if message.copies is None else get_headers(header).get("CC")
    expiration = get_property(header, EXPIRATION)
    extend = _extend_cached if copies is None and len(history) < _MOST_CACHED_BYTES else _extend
    history = extend(history, queue, reason, now // SECOND, message.address, copies, expiration)
    header = with_property(header, HEADERS, sized(others + history))
    return with_property(header, EXPIRATION, b"") if expiration else header


def _extend(
    history: bytes,
    queue: str,
    reason: str,
    time: int,
    address: bytes,
    copies: Field | None,
    expiration: bytes,
) -> bytes:
    """The headers that tell of a message's deaths, with one more."""
    headers = decode_table(history)
    tables = [as_table(item) for item in as_array(headers.get("x-death")) or []]
    deaths = [table for table in tables if table is not None]  # The latest first.
    facts = {
        "reason": text_field(reason),
        "queue": text_field(queue),
        "exchange": text_field(address_exchange(address)),
    }
    for which in range(len(deaths)):
        death = deaths[which]
        if death.get("queue") == facts["queue"] and death.get("reason") == facts["reason"]:
            count = as_int(death.get("count"))
            death["count"] = long_field(min((1 if count is None else count) + 1, _MAX_COUNT))
            del deaths[which]
            break
    else:
        keys = [key for key in as_array(copies) or [] if key.startswith(b"S")]
        death = {
            "count": long_field(1),
            "reason": facts["reason"],
            "queue": facts["queue"],
            "time": timestamp_field(time),
            "exchange": facts["exchange"],
            "routing-keys": array_field([text_field(address_key(address)), *keys]),
        }
        if expiration:
            death["original-expiration"] = text_field(short_string_at(expiration, 0))
    deaths.insert(0, death)
    is_first = "x-death" not in headers
    headers["x-death"] = array_field([table_field(each) for each in deaths])
    for name, field in facts.items():
        if is_first:
            headers["x-first-death-" + name] = field
        headers["x-last-death-" + name] = field
    return encode_table(headers)


# Messages mostly die in runs, and all that do so alike within a second get the same history.
_extend_cached: Final = lru_cache(256)(_extend)
