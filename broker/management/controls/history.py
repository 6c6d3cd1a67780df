"""Messages as a test sees them, and the record of where each one went."""

import json
from collections import deque
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from leveret.broker.core import message as stored
from leveret.broker.core.clock import SECOND
from leveret.broker.core.settings import MIB
from leveret.broker.queues.delays import Delays
from leveret.broker.routing.destinations import Sink
from leveret.broker.routing.router import NACKED, Route
from leveret.protocol.properties import header_to_python
from leveret.protocol.strings import address_exchange, address_key

MAX_RECORDS = 10_000
MAX_BYTES = 64 * MIB


@dataclass(frozen=True)
class Message:
    exchange: str
    routing_key: str
    body: bytes
    properties: dict[str, Any]  # Those that are set, by their AMQP names.
    at: float  # When it was routed, in seconds on the broker's clock.

    @property
    def headers(self) -> dict[str, Any]:
        return dict(self.properties.get("headers", {}))

    def json(self) -> Any:
        return json.loads(self.body)


@dataclass(frozen=True)
class Routed(Message):
    """One pass of a message through the exchanges."""

    vhost: str
    cause: str  # "publish", "dead-letter", "delay" or "move".
    outcome: str  # "routed", "delayed", "unroutable", "duplicate" or "nacked".
    queues: list[str]  # Those that took it.


def _fields(message: stored.Message) -> tuple[str, str, bytes, dict[str, Any], float]:
    return (
        address_exchange(message.address),
        address_key(message.address),
        message.body,
        header_to_python(message.header),
        message.stored_at / SECOND,
    )


def show(message: stored.Message) -> Message:
    return Message(*_fields(message))


class Record(NamedTuple):
    """Properties are decoded only when somebody looks."""

    message: stored.Message
    vhost: str
    cause: str
    outcome: str
    queues: list[str]

    def show(self) -> Routed:
        fields = _fields(self.message)
        return Routed(*fields, self.vhost, self.cause, self.outcome, list(self.queues))


class History:
    """The latest records: `MAX_RECORDS` at most, and `MAX_BYTES` unless one alone is larger."""

    def __init__(self) -> None:
        self.records: deque[Record] = deque()
        self.added = 0
        self._bytes = 0

    def add(
        self,
        vhost: str,
        message: stored.Message,
        route: Route,
        flags: int,
        declined: list[Sink] | None,
    ) -> None:
        takers = [sink for sink in route.sinks if sink not in (declined or ())]
        queues = [sink.name for sink in takers if not isinstance(sink, Delays)]
        if flags & NACKED:
            outcome = "nacked"
        elif takers:
            outcome = "routed" if queues else "delayed"
        else:
            outcome = "duplicate" if route.duplicate or declined else "unroutable"
        self.records.append(Record(message, vhost, route.cause, outcome, queues))
        self.added += 1
        self._bytes += message.cost()
        while len(self.records) > MAX_RECORDS or (
            self._bytes > MAX_BYTES and len(self.records) > 1
        ):
            self._bytes -= self.records.popleft().message.cost()

    def since(self, added: int) -> list[Record]:
        """What has come since `self.added` had this value."""
        return list(islice(reversed(self.records), self.added - added))[::-1]

    def clear(self) -> None:
        self.records.clear()
        self._bytes = 0
