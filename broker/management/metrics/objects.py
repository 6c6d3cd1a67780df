"""The metrics of single queues and exchanges."""

from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from leveret.broker.core.clock import SECOND
from leveret.broker.management.breakdowns import by_exchange
from leveret.broker.management.calls import Call
from leveret.broker.management.metrics.exposition import (
    QUEUE_TYPES,
    Collected,
    Samples,
    heading,
    label,
    label_each,
    lines,
)
from leveret.broker.management.statuses import IDLE
from leveret.broker.management.views import head_age, hold_age
from leveret.broker.queues.queue import Queue, in_use, stirring_among
from leveret.broker.queues.scheduling.schedule import Schedule
from leveret.broker.state.vhost import VirtualHost
from leveret.storage.records import NEVER

# No sample, one, or one for each value of the measure's own label.
Value = float | Mapping[str, float] | None

_USED = "used"
_STIRRING = "stirring"  # A queue that has a message or a schedule, or is `active`.
_INFOS = {kind: {name: 1} for kind, name in QUEUE_TYPES.items()}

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
    """An object's value is what `pick` takes from its statistics, or what `read` finds in it."""

    name: str
    text: str
    families: str
    pick: Callable[[Any], Any] | None
    # What makes one sample of all, for a value that is 0 unless the queue is `in_use`. A sum of
    # counters would fall whenever a queue is deleted.
    combine: Callable[[Iterable[float]], float] | None = None
    kind: str = "queue"
    read: Callable[[Call, Any], Value] | None = None
    own_label: str = ""  # Its name, after any labels that never vary.
    # With these, only the queues of `_Chunk.places[among]` are looked at, and the rest have this.
    among: str = ""
    otherwise: Value = None


def _gauge(name: str, text: str, families: str, pick: Callable[[Any], float]) -> Measure:
    return Measure(f"rabbitmq_queue_{name}", text, families, pick, sum)


def _counter(name: str, ours: str, text: str) -> Measure:
    name, pick = f"rabbitmq_queue_{name}_total", attrgetter(f"traffic.{ours}")
    return Measure(name, text, "queue_delivery_metrics", pick, among=_USED)


def _losses(kind: str, what: str) -> Measure:
    """Only for the reasons that have come up, or most series would stay at zero for ever."""
    name, text = f"leveret_{kind}_messages_{what}_total", f"Messages {what.replace('_', '-')}"
    return Measure(name, text, f"{kind}_metrics", attrgetter(what), kind=kind, own_label="reason")


def _info(_: Call, queue: Queue) -> Value:
    return _INFOS[queue.kind]


def _head_age(call: Call, queue: Queue) -> float:
    # A stream's first message waits for nobody.
    head = None if not queue.depth.count or queue.is_replayable() else call.web.heads.of(queue)
    return head_age(queue, head) if head else 0


def _hold_age(call: Call, queue: Queue) -> float:
    return hold_age(call, call.web.statuses.holds.oldest_of(queue)) or 0


def _is_stuck(call: Call, queue: Queue) -> float:
    return int(queue.total() > 0 and call.web.statuses.of(queue).cause != "")


def _status(call: Call, queue: Queue) -> Value:
    return {call.web.statuses.of(queue).name: 1}


def _head_timestamp(call: Call, queue: Queue) -> float | None:
    return head.timestamp if (head := call.web.heads.of(queue)) else None


def _from_exchanges(_: Call, queue: Queue) -> Value:
    if queue.inflow is None:
        return None
    return {
        name: sum(each.count for each in tallies) for name, tallies in by_exchange(queue).items()
    }


def _of_schedule(
    name: str,
    text: str,
    value: Callable[[Queue, Schedule], float | None],
    combine: Callable[[Iterable[float]], float] | None,
) -> Measure:
    """Only for queues that have a schedule."""

    def read(_: Call, queue: Queue) -> float | None:
        return None if queue.schedule is None else value(queue, queue.schedule)

    name = f"leveret_queue_{name}"
    return Measure(name, text, "queue_metrics", None, combine, read=read, among=_STIRRING)


def _next_retry(queue: Queue, schedule: Schedule) -> float | None:
    due = NEVER if schedule.retries is None else schedule.retries.next_due()
    return None if due == NEVER else max(due - queue.context.clock.now, 0) / SECOND


_COARSE, _FINE = "queue_coarse_metrics", "queue_metrics"
_COUNTING = f"queue_consumer_count {_FINE}"
MEASURES = [
    Measure(
        "rabbitmq_queue_info",
        "A queue's type",
        f"{_COARSE} {_COUNTING}",
        None,
        read=_info,
        own_label='membership="leader",queue_type',
    ),
    _gauge("messages_ready", "Messages waiting", _COARSE, attrgetter("ready")),
    _gauge(
        "messages_unacked", "Messages delivered and unanswered", _COARSE, attrgetter("unanswered")
    ),
    _gauge("messages", "Those, retrying ones and kept dead letters", _COARSE, attrgetter("total")),
    _gauge("consumers", "Consumers", _COUNTING, attrgetter("consumers")),
    _gauge("consumer_utilisation", "1 while the consumers keep up", _FINE, attrgetter("keeps_up")),
    _gauge("messages_ready_bytes", "Bytes of waiting bodies", _FINE, attrgetter("ready_size")),
    _gauge("messages_unacked_bytes", "Bytes unanswered", _FINE, attrgetter("unacked_size")),
    _gauge(
        "messages_bytes",
        "Bytes of those and of retrying ones",
        _FINE,
        lambda s: s.ready_size + s.retrying_size + s.unacked_size,
    ),
    _gauge("messages_paged_out", "Messages waiting on disk", _FINE, attrgetter("paged_out")),
    Measure(
        "rabbitmq_queue_head_message_timestamp",
        "The timestamp property of the first message",
        _FINE,
        None,
        read=_head_timestamp,
        among=_STIRRING,
    ),
    Measure(
        "leveret_queue_head_message_age_seconds",
        "How long the first message has waited",
        _FINE,
        None,
        max,
        read=_head_age,
        among=_STIRRING,
        otherwise=0,
    ),
    Measure(
        "leveret_queue_unacknowledged_age_seconds",
        "How long a consumer has left its oldest delivery unanswered",
        _FINE,
        None,
        max,
        read=_hold_age,
        among=_STIRRING,
        otherwise=0,
    ),
    Measure(
        "leveret_queue_stuck",
        "1 if the queue's status is one of those that are stuck",
        _FINE,
        None,
        sum,
        read=_is_stuck,
        among=_STIRRING,
        otherwise=0,
    ),
    Measure(
        "leveret_queue_status",
        "A queue's status",
        _FINE,
        None,
        read=_status,
        own_label="status",
        among=_STIRRING,
        otherwise={IDLE.name: 1},
    ),
    Measure(
        "leveret_queue_dead_letters_kept",
        "Dead letters that wait",
        _FINE,
        attrgetter("held"),
        sum,
    ),
    _of_schedule("paused", "1 while it is paused", lambda _, s: int(s.paused_at > 0), sum),
    _of_schedule("messages_retrying", "Waiting for a retry", lambda _, s: s.waiting_count(), sum),
    _of_schedule("retries_total", "Waits for a retry begun", lambda _, s: s.postponed, None),
    _of_schedule("next_retry_seconds", "Until the next retry is due", _next_retry, None),
    _of_schedule(
        "groups",
        "Keys that have messages",
        lambda _, s: None if s.grouping is None else s.grouping.groups.count,
        sum,
    ),
    _of_schedule(
        "deepest_group_messages",
        "The most messages that one key has",
        lambda _, s: None if s.grouping is None else s.grouping.groups.deepest(),
        max,
    ),
    *(_counter(name, *described) for name, described in QUEUE_COUNTERS.items()),
    Measure(
        "rabbitmq_queue_exchange_messages_published_total",
        "Messages routed from an exchange to a queue",
        "queue_exchange_metrics",
        None,
        read=_from_exchanges,
        own_label="exchange",
    ),
    _losses("queue", "dropped"),
    _losses("queue", "dead_lettered"),
    _losses("exchange", "dropped"),
    Measure(
        "rabbitmq_exchange_messages_published_total",
        "Messages published to an exchange",
        "exchange_metrics",
        lambda stats: stats.publish_in or None,
        kind="exchange",
    ),
    Measure(
        "leveret_exchange_messages_delayed",
        "Messages that delayed exchanges hold",
        "exchange_metrics",
        attrgetter("delayed"),
        sum,
        "exchange",
    ),
]


class _Chunk:
    """Some queues or exchanges of one vhost, and what each measure has picked for them.

    Their statistics are not kept, since so many objects would bring on a full garbage collection.
    """

    def __init__(self, vhost: str, kind: str, members: list[Any], measures: list[Measure]) -> None:
        self.vhost = vhost
        self.kind = kind
        self.members = members
        stats = [each.statistics() for each in members]
        self.places: dict[str, Sequence[int]] = {"": range(len(members))}
        if kind == "queue":
            self.places[_USED] = [at for at, each in enumerate(stats) if each.has_been_used]
            self.places[_STIRRING] = stirring_among(members)
        subsets = {among: [stats[at] for at in places] for among, places in self.places.items()}
        self._picked = {m.name: [*map(m.pick, subsets[m.among])] for m in measures if m.pick}

    def labels(self) -> list[str]:
        name = f"{label('vhost', self.vhost)},{self.kind}"
        return label_each(name, [each.name for each in self.members])

    def values(self, call: Call, measure: Measure) -> list[Any]:
        places, members, read = self.places[measure.among], self.members, measure.read
        found = [read(call, members[at]) for at in places] if read else self._picked[measure.name]
        if len(found) == len(members):
            return found
        values = [measure.otherwise] * len(members)
        for at, value in zip(places, found, strict=True):
            values[at] = value
        return values


async def _chunks(
    call: Call, measures: list[Measure], vhosts: list[VirtualHost], is_summed: bool = False
) -> AsyncIterator[_Chunk]:
    for kind in {measure.kind for measure in measures}:
        own = [measure for measure in measures if measure.kind == kind]
        for vhost in vhosts:
            every: list[Any] = [*(vhost.queues if kind == "queue" else vhost.exchanges).values()]
            async for some in call.pace.chunks(every, 128):
                if is_summed:  # The others would add nothing.
                    some = (
                        in_use(some)
                        if kind == "queue"
                        else [e for e in some if e.delays is not None]
                    )
                if some:
                    yield _Chunk(vhost.name, kind, some, own)


def _lines(measure: Measure, labels: list[str], values: list[Any]) -> str:
    name, own = measure.name, measure.own_label
    if not own:
        return lines(name, labels, values)
    if values.count(values[0]) == len(values):
        shared = (values[0] or {}).items()
        return "".join(
            [lines(name, labels, [n] * len(labels), f",{label(own, key)}") for key, n in shared]
        )
    texts = [
        f"{text},{label(own, key)}"
        for text, numbers in zip(labels, values, strict=True)
        if numbers
        for key in numbers
    ]
    return lines(name, texts, [n for numbers in values if numbers for n in numbers.values()])


async def _for_each(
    call: Call, measures: list[Measure], vhosts: list[VirtualHost]
) -> AsyncIterator[bytes]:
    chunks = [(chunk, chunk.labels()) async for chunk in _chunks(call, measures, vhosts)]
    for measure in measures:
        own = [(chunk, labels) for chunk, labels in chunks if chunk.kind == measure.kind]
        if measure.read is _head_timestamp:
            await call.web.heads.read(
                chunk.members[at] for chunk, _ in own for at in chunk.places[_STIRRING]
            )
        yield heading(measure.name, measure.text).encode()
        for chunk, labels in own:
            if text := _lines(measure, labels, chunk.values(call, measure)):
                yield text.encode()
            if call.pace.is_due():
                await call.pace.pause()


async def _for_all(
    call: Call, measures: list[Measure], vhosts: list[VirtualHost]
) -> AsyncIterator[bytes]:
    parts: dict[str, list[float]] = {measure.name: [0] for measure in measures}
    async for chunk in _chunks(call, measures, vhosts, is_summed=True):
        for measure in measures:
            if measure.combine and measure.kind == chunk.kind:
                values = [value or 0 for value in chunk.values(call, measure)]
                parts[measure.name].append(measure.combine(values))
    found = Collected()
    for measure in measures:
        samples: Samples = [({}, measure.combine(parts[measure.name]))] if measure.combine else []
        found.add(measure.name, measure.text, samples)
    yield found.text()


def pieces(
    call: Call, measures: list[Measure], vhosts: list[VirtualHost], labelled: bool
) -> AsyncIterator[bytes]:
    """One sample for each object or, if not `labelled`, one for all."""
    return (_for_each if labelled else _for_all)(call, measures, vhosts)
