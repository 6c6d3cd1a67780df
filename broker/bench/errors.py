"""How a measurement fails although the broker can be reached."""

from leveret.broker.client.errors import BrokerError
from leveret.protocol.methods import decode_method


class BenchError(BrokerError):
    """The broker lost, refused or held up a message, or delivered the wrong one."""


def unexpected(payload: bytes) -> BrokerError:
    """The error for a method that has no place in a workload's traffic."""
    name, fields = decode_method(payload)
    if name == "basic.nack":
        return BenchError("the broker refused a message with basic.nack")
    if name in ("connection.close", "channel.close"):
        return BrokerError(f"the broker closed the {name.split('.')[0]}: {fields.reply_text}")
    return BrokerError(f"the broker sent an unexpected {name}")
