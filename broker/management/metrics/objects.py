"""The metrics of single queues and exchanges."""

from collections.abc import AsyncIterator, Callable, Iterable
from operator import attrgetter
from typing import Any, NamedTuple

from leveret.broker.management.breakdowns import by_exchange
from leveret.broker.management.calls import Call
from leveret.broker.management.metrics.exposition import QUEUE_TYPES, Collected, Labels, Samples
from leveret.broker.management.views import consumer_capacity, has_been_used, head_age, paged_out
from leveret.broker.queues.delays import Delays
from leveret.broker.queues.queue import Queue
from leveret.broker.routing.exchange import Exchange
from leveret.broker.state.vhost import VirtualHost

# An object's value, or None for no sample, or several samples, each with more labels.
Read = Callable[[Call, Any], float | list[tuple[Labels, float]] | None]

# RabbitMQ's name for each counter of a queue, ours, and the help text.
QUEUE_COUNTERS = {
    "messages_published": ("publish", "Messages that queues took"),
    "messages_delivered_ack": ("deliver", "Deliveries to consumers that acknowledge"),
    "messages_delivered": ("deliver_no_ack", "Deliveries to consumers that do not"),
    "get_ack": ("get", "Messages fetched, to be acknowledged"),
    "get": ("get_no_ack", "Messages fetched with no acknowledgement"),
    "get_empty": ("get_empty", "Fetches from an empty queue"),
    "messages_redelivered": ("redeliver", "Messages delivered again"),
    "messages_acked": ("ack", "Messages acknowledged"),
}


class Measure(NamedTuple):
    name: str
    text: str
    families: str
    read: Read
    # What makes one sample of all. A sum of counters would fall whenever a queue is deleted.
    combine: Callable[[Iterable[float]], float] | None = None
    kind: str = "queue"


def _gauge(name: str, text: str, families: str, read: Callable[[Queue], float]) -> Measure:
    return Measure(f"rabbitmq_queue_{name}", text, families, lambda _, queue: read(queue), sum)


def _counter(name: str, ours: str, text: str) -> Measure:
    def read(_: Call, queue: Queue) -> float | None:
        return getattr(queue.traffic, ours) if has_been_used(queue) else None

    return Measure(f"rabbitmq_queue_{name}_total", text, "queue_delivery_metrics", read)


def _losses(kind: str, what: str) -> Measure:
    """Only for the reasons that have come up, or most series would stay at zero for ever."""

    def read(_: Call, each: Queue | Exchange) -> list[tuple[Labels, float]]:
        return [({"reason": reason}, count) for reason, count in getattr(each.losses, what).items()]

    name, text = f"leveret_{kind}_messages_{what}_total", f"Messages {what.replace('_', '-')}"
    return Measure(name, text, f"{kind}_metrics", read, kind=kind)


def _info(_: Call, queue: Queue) -> list[tuple[Labels, float]]:
    return [({"queue_type": QUEUE_TYPES[queue.kind], "membership": "leader"}, 1)]


def _head_age(call: Call, queue: Queue) -> float:
    return head_age(queue, head) if (head := call.web.heads.of(queue)) else 0


def _head_timestamp(call: Call, queue: Queue) -> float | None:
    return head.timestamp if (head := call.web.heads.of(queue)) else None


def _from_exchanges(_: Call, queue: Queue) -> list[tuple[Labels, float]]:
    return [
        ({"exchange": name}, sum(tally.count for tally in tallies))
        for name, tallies in by_exchange(queue).items()
    ]


def _delayed(_: Call, exchange: Exchange) -> float | None:
    return exchange.delays.count() if isinstance(exchange.delays, Delays) else None


_COARSE, _FINE = "queue_coarse_metrics", "queue_metrics"
_COUNTING = f"queue_consumer_count {_FINE}"
MEASURES = [
    Measure("rabbitmq_queue_info", "A queue's type", f"{_COARSE} {_COUNTING}", _info),
    _gauge("messages_ready", "Messages waiting", _COARSE, attrgetter("depth.count")),
    _gauge("messages_unacked", "Messages delivered and unanswered", _COARSE, attrgetter("unacked")),
    _gauge("messages", "Those, and kept dead letters", _COARSE, lambda queue: queue.total()),
    _gauge("consumers", "Consumers", _COUNTING, lambda queue: len(queue.consumers.all)),
    _gauge("consumer_utilisation", "1 while the consumers keep up", _FINE, consumer_capacity),
    _gauge("messages_ready_bytes", "Bytes of waiting bodies", _FINE, attrgetter("depth.size")),
    _gauge("messages_unacked_bytes", "Bytes unanswered", _FINE, attrgetter("unacked_size")),
    _gauge("messages_bytes", "Bytes of both", _FINE, lambda q: q.depth.size + q.unacked_size),
    _gauge("messages_paged_out", "Messages waiting on disk", _FINE, lambda q: paged_out(q)[0]),
    Measure(
        "rabbitmq_queue_head_message_timestamp",
        "The timestamp property of the first message",
        _FINE,
        _head_timestamp,
    ),
    Measure(
        "leveret_queue_head_message_age_seconds",
        "How long the first message has waited",
        _FINE,
        _head_age,
        max,
    ),
    Measure(
        "leveret_queue_dead_letters_kept",
        "Dead letters that wait",
        _FINE,
        lambda _, queue: queue.removals.held_count(),
        sum,
    ),
    *(_counter(name, *described) for name, described in QUEUE_COUNTERS.items()),
    Measure(
        "rabbitmq_queue_exchange_messages_published_total",
        "Messages routed from an exchange to a queue",
        "queue_exchange_metrics",
        _from_exchanges,
    ),
    _losses("queue", "dropped"),
    _losses("queue", "dead_lettered"),
    _losses("exchange", "dropped"),
    Measure(
        "rabbitmq_exchange_messages_published_total",
        "Messages published to an exchange",
        "exchange_metrics",
        lambda _, exchange: exchange.publish_in or None,
        kind="exchange",
    ),
    Measure(
        "leveret_exchange_messages_delayed",
        "Messages that delayed exchanges hold",
        "exchange_metrics",
        _delayed,
        sum,
        "exchange",
    ),
]


def _samples(call: Call, measure: Measure, vhost: str, members: list[Any]) -> Samples:
    for each in members:
        value = measure.read(call, each)
        if value is not None:
            labels = {"vhost": vhost, measure.kind: each.name}
            if isinstance(value, list):
                yield from ((labels | more, number) for more, number in value)
            else:
                yield labels, value


async def pieces(
    call: Call, measures: list[Measure], vhosts: list[VirtualHost], labelled: bool
) -> AsyncIterator[bytes]:
    """One sample for each object or, if not `labelled`, one for all."""
    homes: dict[str, list[tuple[str, list[Any]]]] = {"queue": [], "exchange": []}
    for vhost in vhosts:
        for kind, members in (("queue", vhost.queues), ("exchange", vhost.exchanges)):
            every: list[Any] = list(members.values())
            homes[kind] += [(vhost.name, every[at : at + 64]) for at in range(0, len(every), 64)]
    for measure in measures:
        if measure.read is _head_timestamp:
            await call.web.heads.read(queue for _, queues in homes["queue"] for queue in queues)
        heading = Collected().add(measure.name, measure.text, ()).text()
        yield heading
        parts: list[float] = [0]
        async for name, chunk in call.pace.over(homes[measure.kind]):
            if labelled:
                samples = _samples(call, measure, name, chunk)
                yield Collected().add(measure.name, measure.text, samples).text()[len(heading) :]
            elif measure.combine:
                values: list[Any] = [measure.read(call, each) or 0 for each in chunk]
                parts.append(measure.combine(values))
        if not labelled and measure.combine:
            whole = Collected().add(measure.name, measure.text, [({}, measure.combine(parts))])
            yield whole.text()[len(heading) :]
