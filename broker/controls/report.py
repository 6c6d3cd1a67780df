"""Says in plain text what state a broker is in, for a failed test or a wait that timed out."""

from collections.abc import Sequence
from dataclasses import dataclass

from leveret.broker.controls.errors import Errors
from leveret.broker.controls.history import History, Record
from leveret.broker.controls.scope import Scope
from leveret.broker.queues.queue import Queue
from leveret.broker.state.vhost import VirtualHost

_MOST_LINES = 20
_BODY_BYTES = 60


@dataclass(frozen=True)
class QueueState:
    ready: int
    unacked: int
    consumers: int
    retrying: int = 0

    def __str__(self) -> str:
        retrying = f"{self.retrying} retrying, " if self.retrying else ""
        return f"{self.ready} ready, {self.unacked} unacked, {retrying}{self.consumers} consumers"


def state_of(queue: Queue) -> QueueState:
    ready, consumers = queue.depth.count, len(queue.consumers.all)
    return QueueState(ready, queue.unacked, consumers, queue.waiting_count() - ready)


def _where(vhost: str) -> str:
    return "" if vhost == "/" else f" in vhost {vhost!r}"


def _section(title: str, lines: Sequence[str], total: int | None = None) -> list[str]:
    shown = [f"  {line}" for line in lines[:_MOST_LINES]]
    more = (len(lines) if total is None else total) - len(shown)
    if not shown:
        return [f"{title}: none"]
    return [f"{title}:", *shown, *([f"  and {more} more"] if more else [])]


def brief(body: bytes) -> str:
    return f"{body[:_BODY_BYTES]!r}{'...' if len(body) > _BODY_BYTES else ''}"


def _describe(record: Record) -> str:
    message = record.show()
    fate = f"to {', '.join(map(repr, record.queues))}" if record.queues else record.outcome
    return (
        f"{record.cause} to exchange {message.exchange!r}{_where(record.vhost)} "
        f"with key {message.routing_key!r}, {brief(message.body)}: {fate}"
    )


def _messages(title: str, records: list[Record]) -> list[str]:
    return _section(title, [_describe(each) for each in records[-_MOST_LINES:]], len(records))


def _delayed(vhost: VirtualHost) -> list[str]:
    return [
        f"{exchange.name!r}{_where(vhost.name)}: {exchange.statistics().delayed}"
        for exchange in vhost.exchanges.values()
        if exchange.statistics().delayed
    ]


def report(scope: Scope, history: History, errors: Errors) -> str:
    vhosts, records = scope.vhosts(), history.of(scope.name)
    queues = [(vhost, queue) for vhost in vhosts for queue in vhost.queues.values()]
    queues.sort(key=lambda pair: not (pair[1].waiting_count() or pair[1].unacked))
    lines = _section("queues", [f"{q.name!r}{_where(v.name)}: {state_of(q)}" for v, q in queues])
    if delayed := [line for vhost in vhosts for line in _delayed(vhost)]:
        lines += _section("messages held by delayed exchanges", delayed)
    lost = [record for record in records if record.outcome == "unroutable"]
    lines += _messages("unroutable messages", lost)
    closes = [
        f"{f'channel {error.channel}' if error.channel else 'connection'} "
        f"closed with {error.code}: {error.text!r}"
        for error in reversed(errors.of(scope.name))
    ]
    lines += _section("channel errors", closes)
    others = [record for record in records if record.outcome != "unroutable"]
    lines += _messages("latest other messages", others)
    if reason := scope.node.alarms.reason(scope.vhost):
        lines.append(f"publishers are blocked: {reason}")
    elif blocked := [repr(vhost.name) for vhost in vhosts if vhost.blocked]:
        lines += _section("vhosts whose publishers are blocked", blocked)
    return "\n".join(lines)
