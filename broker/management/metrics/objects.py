"""The metrics of single queues and exchanges."""

from collections.abc import AsyncIterator, Callable, Iterable
from operator import attrgetter
from typing import Any, NamedTuple

from leveret.broker.management.breakdowns import by_exchange
from leveret.broker.management.calls import Call
from leveret.broker.management.metrics.exposition import QUEUE_TYPES, Collected, Labels, Samples
from leveret.broker.management.views import head_age
from leveret.broker.queues.queue import Queue
from leveret.broker.queues.statistics import QueueStatistics
from leveret.broker.state.vhost import VirtualHost

# From an object and its statistics: a value, None for no sample, or several with more labels.
Read = Callable[[Call, Any, Any], float | list[tuple[Labels, float]] | None]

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


def _gauge(name: str, text: str, families: str, read: Callable[[Any], float]) -> Measure:
    return Measure(f"rabbitmq_queue_{name}", text, families, lambda _, __, stats: read(stats), sum)


def _counter(name: str, ours: str, text: str) -> Measure:
    def read(_: Call, __: Queue, stats: QueueStatistics) -> float | None:
        return getattr(stats.traffic, ours) if stats.has_been_used else None

    return Measure(f"rabbitmq_queue_{name}_total", text, "queue_delivery_metrics", read)


def _losses(kind: str, what: str) -> Measure:
    """Only for the reasons that have come up, or most series would stay at zero for ever."""

    def read(_: Call, __: object, stats: object) -> list[tuple[Labels, float]]:
        return [({"reason": reason}, count) for reason, count in getattr(stats, what).items()]

    name, text = f"leveret_{kind}_messages_{what}_total", f"Messages {what.replace('_', '-')}"
    return Measure(name, text, f"{kind}_metrics", read, kind=kind)


def _info(_: Call, queue: Queue, __: object) -> list[tuple[Labels, float]]:
    return [({"queue_type": QUEUE_TYPES[queue.kind], "membership": "leader"}, 1)]


def _head_age(call: Call, queue: Queue, __: object) -> float:
    return head_age(queue, head) if (head := call.web.heads.of(queue)) else 0


def _head_timestamp(call: Call, queue: Queue, __: object) -> float | None:
    return head.timestamp if (head := call.web.heads.of(queue)) else None


def _from_exchanges(_: Call, queue: Queue, __: object) -> list[tuple[Labels, float]]:
    return [
        ({"exchange": name}, sum(tally.count for tally in tallies))
        for name, tallies in by_exchange(queue).items()
    ]


_COARSE, _FINE = "queue_coarse_metrics", "queue_metrics"
_COUNTING = f"queue_consumer_count {_FINE}"
MEASURES = [
    Measure("rabbitmq_queue_info", "A queue's type", f"{_COARSE} {_COUNTING}", _info),
    _gauge("messages_ready", "Messages waiting", _COARSE, attrgetter("ready")),
    _gauge("messages_unacked", "Messages delivered and unanswered", _COARSE, attrgetter("unacked")),
    _gauge("messages", "Those, and kept dead letters", _COARSE, attrgetter("total")),
    _gauge("consumers", "Consumers", _COUNTING, attrgetter("consumers")),
    _gauge("consumer_utilisation", "1 while the consumers keep up", _FINE, attrgetter("keeps_up")),
    _gauge("messages_ready_bytes", "Bytes of waiting bodies", _FINE, attrgetter("ready_size")),
    _gauge("messages_unacked_bytes", "Bytes unanswered", _FINE, attrgetter("unacked_size")),
    _gauge("messages_bytes", "Bytes of both", _FINE, lambda s: s.ready_size + s.unacked_size),
    _gauge("messages_paged_out", "Messages waiting on disk", _FINE, attrgetter("paged_out")),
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
        lambda _, __, stats: stats.held,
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
        lambda _, __, stats: stats.publish_in or None,
        kind="exchange",
    ),
    Measure(
        "leveret_exchange_messages_delayed",
        "Messages that delayed exchanges hold",
        "exchange_metrics",
        lambda _, __, stats: stats.delayed,
        sum,
        "exchange",
    ),
]


class _Chunk(NamedTuple):
    """Some queues or exchanges of one vhost, each with its statistics."""

    kind: str
    vhost: str
    members: list[tuple[Any, Any]]


async def _chunks(call: Call, vhosts: list[VirtualHost], kinds: set[str]) -> AsyncIterator[_Chunk]:
    for vhost in vhosts:
        for kind in kinds:
            every: list[Any] = [*(vhost.queues if kind == "queue" else vhost.exchanges).values()]
            async for some in call.pace.chunks(every, 64):
                yield _Chunk(kind, vhost.name, [(each, each.statistics()) for each in some])


def _samples(call: Call, measure: Measure, chunk: _Chunk) -> Samples:
    for each, stats in chunk.members:
        value = measure.read(call, each, stats)
        if value is not None:
            labels = {"vhost": chunk.vhost, measure.kind: each.name}
            if isinstance(value, list):
                yield from ((labels | more, number) for more, number in value)
            else:
                yield labels, value


async def _for_each(
    call: Call, measures: list[Measure], vhosts: list[VirtualHost]
) -> AsyncIterator[bytes]:
    chunks = [each async for each in _chunks(call, vhosts, {each.kind for each in measures})]
    for measure in measures:
        own = [chunk for chunk in chunks if chunk.kind == measure.kind]
        if measure.read is _head_timestamp:
            await call.web.heads.read(queue for chunk in own for queue, _ in chunk.members)
        yield (heading := Collected().add(measure.name, measure.text, ()).text())
        async for chunk in call.pace.over(own):
            samples = _samples(call, measure, chunk)
            yield Collected().add(measure.name, measure.text, samples).text()[len(heading) :]


async def _for_all(
    call: Call, measures: list[Measure], vhosts: list[VirtualHost]
) -> AsyncIterator[bytes]:
    parts: dict[Measure, list[float]] = {measure: [0] for measure in measures}
    async for chunk in _chunks(call, vhosts, {each.kind for each in measures}):
        for measure in measures:
            if measure.combine and measure.kind == chunk.kind:
                read = measure.read
                values: list[Any] = [read(call, each, stats) or 0 for each, stats in chunk.members]
                parts[measure].append(measure.combine(values))
    for measure in measures:
        samples: Samples = [({}, measure.combine(parts[measure]))] if measure.combine else []
        yield Collected().add(measure.name, measure.text, samples).text()


def pieces(
    call: Call, measures: list[Measure], vhosts: list[VirtualHost], labelled: bool
) -> AsyncIterator[bytes]:
    """One sample for each object or, if not `labelled`, one for all."""
    return (_for_each if labelled else _for_all)(call, measures, vhosts)
