"""Messages as a test sees them, and the record of where each one went."""

import json
from collections import deque
from dataclasses import dataclass
from itertools import chain, takewhile
from typing import Any, NamedTuple

from leveret.broker.core import message as stored
from leveret.broker.core.clock import SECOND
from leveret.broker.core.settings import MIB
from leveret.broker.queues.delays import Delays
from leveret.broker.routing.resources import Sink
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
    cause: str  # "publish", "dead-letter", "delay", "move" or "recent-history".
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

    number: int  # Counts up through all vhosts.
    message: stored.Message
    vhost: str
    cause: str
    outcome: str
    queues: list[str]

    def show(self) -> Routed:
        fields = _fields(self.message)
        return Routed(*fields, self.vhost, self.cause, self.outcome, list(self.queues))


class _Records:
    """One vhost's history."""

    def __init__(self) -> None:
        self.records: deque[Record] = deque()
        self.bytes = 0


class History:
    """The latest `MAX_RECORDS` of each vhost, and `MAX_BYTES` in all unless one alone is larger.

    The vhost that holds the most bytes gives way, so that no test loses a record to its neighbours.
    """

    def __init__(self) -> None:
        self.added = 0
        self._by_vhost: dict[str, _Records] = {}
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
        self.added += 1
        self._keep(Record(self.added, message, vhost, route.cause, outcome, queues))

    def _keep(self, record: Record) -> None:
        if record.vhost not in self._by_vhost:
            self._by_vhost[record.vhost] = _Records()
        own, cost = self._by_vhost[record.vhost], record.message.cost()
        own.records.append(record)
        own.bytes += cost
        self._bytes += cost
        if len(own.records) > MAX_RECORDS:
            self._drop_oldest(own)
        while self._bytes > MAX_BYTES:
            largest = max(self._by_vhost.values(), key=lambda each: each.bytes)
            if largest.records[0] is record:
                break
            self._drop_oldest(largest)

    def _drop_oldest(self, kept: _Records) -> None:
        record = kept.records.popleft()
        cost = record.message.cost()
        kept.bytes -= cost
        self._bytes -= cost
        if not kept.records:
            del self._by_vhost[record.vhost]

    def of(self, vhost: str | None) -> list[Record]:
        """Oldest first. With no vhost, the latest `MAX_RECORDS` of the whole broker."""
        if vhost is not None:
            return self.since(vhost, 0)
        records = chain(*(each.records for each in self._by_vhost.values()))
        return sorted(records, key=lambda record: record.number)[-MAX_RECORDS:]

    def since(self, vhost: str, added: int) -> list[Record]:
        """What has come since `self.added` had this value."""
        newest_first = reversed(self._by_vhost.get(vhost, _Records()).records)
        return list(takewhile(lambda record: record.number > added, newest_first))[::-1]

    def clear(self, vhost: str | None) -> None:
        for name in list(self._by_vhost) if vhost is None else [vhost]:
            self._bytes -= self._by_vhost.pop(name, _Records()).bytes
