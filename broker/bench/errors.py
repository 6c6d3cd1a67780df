"""The one way in which a measurement fails."""

from leveret.protocol.methods import decode_method


class BenchError(Exception):
    """The broker could not be reached, refused something, or delivered the wrong thing."""


def unexpected(payload: bytes) -> BenchError:
    """The error for a method that the broker had no reason to send."""
    name, fields = decode_method(payload)
    if name in ("connection.close", "channel.close"):
        return BenchError(f"the broker closed the {name.split('.')[0]}: {fields.reply_text}")
    if name == "basic.nack":
        return BenchError("the broker refused a message with basic.nack")
    if name == "basic.deliver":
        return BenchError("the broker delivered more messages than were published")
    return BenchError(f"the broker sent an unexpected {name}")
