"""Turns what a publisher sent into a message, or refuses it."""

import re
from typing import Final

from leveret.broker.core.clock import MILLISECOND
from leveret.broker.core.message import Message
from leveret.protocol.errors import precondition_failed
from leveret.protocol.properties import EXPIRATION, Summary, get_headers, get_text, with_headers
from leveret.protocol.strings import short_string_at
from leveret.protocol.tables import as_array, as_text, type_name

MAX_TTL_MS: Final = 315_360_000_000  # Ten years.

_LEADING_NUMBER: Final = re.compile(r"[+-]?[0-9]+")


def _expiration_ms(text: str) -> int:
    if text.isascii() and text.isdigit() and (number := int(text)) <= MAX_TTL_MS:
        return number
    match = _LEADING_NUMBER.match(text)
    if match is None:
        problem = "no_integer"
    elif match.end() < len(text):
        problem = f'{{leftover_string,"{text[match.end() :]}"}}'
    elif int(text) < 0:
        problem = f"{{value_negative,{int(text)}}}"
    elif int(text) > MAX_TTL_MS:
        problem = f"{{value_too_large,{int(text)}}}"
    else:
        return int(text)
    raise precondition_failed(f"invalid expiration '{text}': {problem}")


def restart_expiry(message: Message, now: int) -> None:
    """Count the message's age and its own TTL from now."""
    message.stored_at = now
    expiration = get_text(message.header, EXPIRATION)
    if expiration is not None:
        message.deadline = now + _expiration_ms(expiration) * MILLISECOND


def _take_copies(message: Message) -> None:
    headers = get_headers(message.header)
    copies: list[str] = []
    for name in ("CC", "BCC"):
        if name in headers:
            keys = as_array(headers[name])
            if keys is None:
                raise precondition_failed(
                    f'invalid message: {{unacceptable_type_in_header,"{name}",'
                    f"{type_name(headers[name])}}}"
                )
            texts = [as_text(key) for key in keys]
            copies += [text for text in texts if text is not None]
    message.copies = list(dict.fromkeys(copies))
    if headers.pop("BCC", None) is not None:
        message.header = with_headers(message.header, headers)


def make_message(address: bytes, header: bytes, summary: Summary, body: bytes, now: int) -> Message:
    """`summary` has read `header`."""
    message = Message(address, header, body, now)
    message.persistent = summary.delivery_mode == 2
    message.priority = summary.priority
    if summary.expiration_at:
        ttl_ms = _expiration_ms(short_string_at(header, summary.expiration_at))
        message.deadline = now + ttl_ms * MILLISECOND
    if summary.has_copies:
        _take_copies(message)
    return message
