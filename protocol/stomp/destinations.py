"""RabbitMQ's STOMP destinations, and the exchange and key that each stands for."""

import base64
import hashlib
from typing import Final, final

from librt.strings import BytesWriter

from leveret.protocol.stomp.frames import StompError, shown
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
_HEX: Final = b"0123456789ABCDEF"
_SLASH: Final = ord("/")
_PERCENT: Final = ord("%")


@final
class Destination:
    def __init__(self, kind: str, exchange: str, key: str) -> None:
        self.kind = kind
        self.exchange = exchange
        self.key = key  # Or the queue's name.


def _invalid(detail: str) -> StompError:
    return StompError("Invalid destination", detail)


def _name(part: bytes) -> str:
    """Only `%2F` is decoded, as in RabbitMQ."""
    if part.find(b"%") >= 0:
        part = part.replace(b"%2F", b"/")
    if len(part) > SHORT_STRING_MAX:
        raise _invalid(f"A name in a destination is longer than {SHORT_STRING_MAX} bytes\n")
    return to_text(part)


def _slash_from(text: bytes, start: int) -> int:
    found = text.find(b"/", start)
    return len(text) if found < 0 else found


def parse_destination(text: bytes) -> Destination:
    """Raises StompError."""
    if not text:
        raise _invalid("Destination cannot be blank")
    if text.find(b"/") < 0:
        return Destination(QUEUE, "", _name(text))
    start = _slash_from(text, len(b"/amq/") if text.startswith(b"/amq/") else 1)
    kind = _KINDS.get(text[:start])
    if kind is None:
        known = b", ".join(_KINDS).decode()
        raise StompError(
            "Unknown destination",
            f"'{shown(text)}' is not a valid destination.\nValid destination types are: {known}.\n",
        )
    end = len(text) if kind == REPLY_QUEUE else _slash_from(text, start + 1)
    last = _slash_from(text, end + 1) if kind == EXCHANGE else end
    if end <= start + 1 or last < len(text):
        raise _invalid(f"'{shown(text[start:])}' is not a valid {kind} destination\n")
    name = _name(text[start + 1 : end])
    if kind == EXCHANGE:
        return Destination(kind, name, _name(text[end + 1 :]))
    return Destination(kind, TOPIC_EXCHANGE if kind == TOPIC else "", name)


def _write_quoted(out: BytesWriter, data: bytes, start: int, end: int) -> None:
    for at in range(start, end):
        byte = data[at]
        if 32 <= byte < 128 and byte != _SLASH and byte != _PERCENT:
            out.append(byte)
        else:
            out.append(_PERCENT)
            out.append(_HEX[byte >> 4])
            out.append(_HEX[byte & 15])


def destination_of(address: bytes) -> bytes:
    """For a MESSAGE."""
    out, key_at = BytesWriter(), 2 + address[0]
    if not address[0]:
        out.write(b"/queue/")
    elif address.startswith(b"\x09amq.topic"):
        out.write(b"/topic/")
    else:
        out.write(b"/exchange/")
        _write_quoted(out, address, 1, key_at - 1)
        if key_at < len(address):
            out.append(_SLASH)
    _write_quoted(out, address, key_at, len(address))
    return out.getvalue()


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
