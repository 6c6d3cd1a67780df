"""The names that clients give to queues and exchanges, and those that the broker makes up."""

import base64
import os

from leveret.protocol.errors import (
    access_refused,
    precondition_failed,
)
from leveret.protocol.strings import SHORT_STRING_MAX, to_bytes


def generated_name(prefix: str) -> str:
    return prefix + base64.urlsafe_b64encode(os.urandom(16)).decode().rstrip("=")


def one_line(name: str) -> str:
    return name.replace("\r", "").replace("\n", "")


def not_default(exchange: str) -> str:
    exchange = one_line(exchange)
    if not exchange:
        raise access_refused("operation not permitted on the default exchange")
    return exchange


def check_length(what: str, name: str) -> None:
    """AMQP cannot carry a longer name, but HTTP and files can."""
    try:
        fits = len(to_bytes(name)) <= SHORT_STRING_MAX
    except UnicodeError:
        raise precondition_failed(f"the {what} is not valid Unicode") from None
    if not fits:
        raise precondition_failed(f"the {what} is longer than {SHORT_STRING_MAX} bytes")
