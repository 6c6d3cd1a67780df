"""RabbitMQ's STOMP destinations, and the exchange and key that each stands for."""

import base64
import hashlib
import re
from typing import Final, NamedTuple

from leveret.protocol.stomp import StompError, shown
from leveret.protocol.strings import SHORT_STRING_MAX, to_bytes, to_text

QUEUE: Final = "queue"
EXISTING_QUEUE: Final = "amqqueue"
REPLY_QUEUE: Final = "reply_queue"
TEMP_QUEUE: Final = "temp_queue"
TOPIC: Final = "topic"
EXCHANGE: Final = "exchange"
TOPIC_EXCHANGE: Final = "amq.topic"
TEMP_PREFIX: Final = b"/temp-queue/"

_KINDS: Final = {
    b"/temp-queue": TEMP_QUEUE,
    b"/exchange": EXCHANGE,
    b"/topic": TOPIC,
    b"/queue": QUEUE,
    b"/amq/queue": EXISTING_QUEUE,
    b"/reply-queue": REPLY_QUEUE,
}
_PREFIXES: Final = tuple(prefix for prefix, kind in _KINDS.items() if kind != TEMP_QUEUE)
_UNSAFE: Final = re.compile(rb"[/%\x00-\x1f\x80-\xff]")


class Destination(NamedTuple):
    kind: str
    exchange: str
    key: str  # Or the queue's name.


def _invalid(detail: str) -> StompError:
    return StompError("Invalid destination", detail)


def _names(parts: list[bytes]) -> list[str]:
    if any(len(part) > SHORT_STRING_MAX for part in parts):
        raise _invalid(f"A name in a destination is longer than {SHORT_STRING_MAX} bytes\n")
    return [to_text(part) for part in parts]


def parse_destination(text: bytes) -> Destination:
    """Raises StompError. Only `%2F` is decoded, as in RabbitMQ."""
    if b"/" not in text:
        if not text:
            raise _invalid("Destination cannot be blank")
        return Destination(QUEUE, "", _names([text.replace(b"%2F", b"/")])[0])
    prefix = next((each for each in _KINDS if (text + b"/").startswith(each + b"/")), None)
    if prefix is None:
        known = b", ".join(_KINDS).decode()
        raise StompError(
            "Unknown destination",
            f"'{shown(text)}' is not a valid destination.\nValid destination types are: {known}.\n",
        )
    kind, rest = _KINDS[prefix], text[len(prefix) :]
    parts = [rest[1:]] if kind == REPLY_QUEUE else rest[1:].split(b"/")
    if not parts[0] or len(parts) > (2 if kind == EXCHANGE else 1):
        raise _invalid(f"'{shown(rest)}' is not a valid {kind} destination\n")
    names = _names([part.replace(b"%2F", b"/") for part in parts])
    if kind == EXCHANGE:
        return Destination(kind, names[0], "".join(names[1:]))
    return Destination(kind, TOPIC_EXCHANGE if kind == TOPIC else "", names[0])


def _quoted(name: bytes) -> bytes:
    return _UNSAFE.sub(lambda found: b"%%%02X" % found[0][0], name)


def destination_of(address: bytes) -> bytes:
    """For a MESSAGE."""
    exchange, key = address[1 : 1 + address[0]], _quoted(address[2 + address[0] :])
    if not exchange:
        return b"/queue/" + key
    if exchange == b"amq.topic":
        return b"/topic/" + key
    return b"/exchange/" + _quoted(exchange) + (b"/" + key if key else b"")


def reply_destination(reply_to: bytes) -> bytes:
    return reply_to if reply_to.startswith(_PREFIXES) else b"/reply-queue/" + reply_to


def subscription_queue(key: str, identity: bytes) -> str:
    """RabbitMQ's name for it, so that a durable subscription finds its queue after a migration.

    That is a digest of the pair in Erlang's external term format.
    """
    term = b"\x83h\x02"
    for text in (to_bytes(key), identity):
        term += b"k" + len(text).to_bytes(2, "big") + text if text else b"j"
    digest = hashlib.md5(term, usedforsecurity=False).digest()
    return "stomp-subscription-" + base64.urlsafe_b64encode(digest).decode().rstrip("=")
