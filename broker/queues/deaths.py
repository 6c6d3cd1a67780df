"""The `x-death` history that a dead letter carries, in RabbitMQ's wire types."""

from functools import lru_cache
from typing import Final, final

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
from leveret.protocol.strings import address_exchange, address_key, short_string
from leveret.protocol.tables import (
    Field,
    Table,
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
_X_DEATH: Final = short_string("x-death")
_ORIGINAL_EXPIRATION: Final = short_string("original-expiration")
_HISTORY: Final = [b"x-death"] + [
    b"x-%s-death-%s" % (which, fact)
    for which in (b"first", b"last")
    for fact in (b"reason", b"queue", b"exchange")
]


@final
class _History:
    """Encoded, but for the message's own TTL, which often differs from one message to the next.

    `latest` is the table of this death, `earlier` the other items of `x-death`, and `rest` the
    headers that follow it. Only a death that `is_new` there records the TTL.
    """

    def __init__(self, latest: bytes, is_new: bool, earlier: bytes, rest: bytes) -> None:
        self._latest = latest
        self._is_new = is_new
        self._earlier = earlier
        self._rest = rest
        # The last that were asked for. Brokers in other threads share them, so each is read once.
        self._encoded = (b"", b"")  # A TTL, and the headers with it.
        self._death: Death | None = None

    def encoded(self, expiration: bytes) -> bytes:
        known, encoded = self._encoded
        if not encoded or (self._is_new and expiration != known):
            latest = self._latest
            if expiration and self._is_new:
                latest += _ORIGINAL_EXPIRATION + b"S" + sized(expiration[1:])
            encoded = _X_DEATH + b"A" + sized(b"F" + sized(latest) + self._earlier) + self._rest
            self._encoded = expiration, encoded
        return encoded

    def death(self, queue: str, address: bytes, trail: list[str]) -> Death:
        death = self._death
        if death is None or death.trail != trail:
            death = self._death = Death(queue, address, trail)
        return death


def dead_letter_of(message: Message, queue: str, reason: str, now: int) -> Message:
    """The message with this death on its record, still under its old exchange and key."""
    header, address = message.header, message.address
    others, before = split_headers(header, _HISTORY)
    copies = None if message.copies is None else get_headers(header).get("CC")
    extend = _extend_cached if copies is None and len(before) < _MOST_CACHED_BYTES else _extend
    history = extend(before, queue, reason, now // SECOND, address, copies)
    if expiration := get_property(header, EXPIRATION):  # Before the header grows.
        header = with_property(header, EXPIRATION, b"")
    header = with_property(header, HEADERS, sized(others + history.encoded(expiration)))
    letter = message.resent(address, header, now)
    earlier = [] if message.death is None else message.death.trail
    letter.death = history.death(queue, address, [] if reason == REJECTED else [*earlier, queue])
    return letter


def _merged(items: list[Field]) -> dict[tuple[Field, Field], Table]:
    """By queue and reason, the latest first. Old RabbitMQs wrote an entry each time, uncounted."""
    alike: dict[tuple[Field, Field], list[Table]] = {}
    for item in items:
        death = as_table(item)
        if death is not None:
            alike.setdefault((death.get("queue", b""), death.get("reason", b"")), []).append(death)
    for deaths in alike.values():
        deaths[0].setdefault("count", long_field(len(deaths)))
    return {key: deaths[0] for key, deaths in alike.items()}


def _extend(
    history: bytes,
    queue: str,
    reason: str,
    time: int,
    address: bytes,
    copies: Field | None,
) -> _History:
    """The headers that tell of a message's deaths, with one more."""
    headers = decode_table(history)
    deaths = _merged(as_array(headers.get("x-death")) or [])
    facts = {
        "reason": text_field(reason),
        "queue": text_field(queue),
        "exchange": text_field(address_exchange(address)),
    }
    death = deaths.pop((facts["queue"], facts["reason"]), None)
    is_new = death is None
    if death is not None:
        count = as_int(death["count"])
        death["count"] = long_field(min((1 if count is None else count) + 1, _MAX_COUNT))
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
    is_first = headers.pop("x-death", None) is None
    for name, field in facts.items():
        if is_first:
            headers["x-first-death-" + name] = field
        headers["x-last-death-" + name] = field
    earlier = b"".join([table_field(each) for each in deaths.values()])
    return _History(encode_table(death), is_new, earlier, encode_table(headers))


# Messages mostly die in runs, and all that do so alike within a second get the same history.
_extend_cached: Final = lru_cache(256)(_extend)
