"""How a measurement fails although the broker can be reached."""

from leveret.broker.client import blocking as client
from leveret.protocol.methods import decode_method


class BenchError(client.ClientError):
    """The broker lost, refused or held up a message, or delivered the wrong one."""


def unexpected(payload: bytes) -> client.ClientError:
    """The error for a method that has no place in a workload's traffic."""
    name = decode_method(payload).name
    if name == "basic.nack":
        return BenchError("the broker refused a message with basic.nack")
    return client.unexpected(payload)
