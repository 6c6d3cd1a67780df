"""Prometheus metrics, under the names that RabbitMQ's dashboards and alerts use."""

from collections.abc import AsyncIterator, Callable, Iterable
from itertools import accumulate
from operator import attrgetter
from typing import Any, NamedTuple, cast

from prometheus_client.exposition import generate_latest
from prometheus_client.metrics_core import Metric
from starlette.responses import Response

from leveret import __version__
from leveret.broker.core.clock import SECOND
from leveret.broker.core.counters import (
    DEATH_REASONS,
    EXCHANGE_DROP_REASONS,
    QUEUE_DROP_REASONS,
    SIZE_BOUNDS,
)
from leveret.broker.core.settings import RABBITMQ_VERSION
from leveret.broker.management.answers import Streamed, bad_request, printable
from leveret.broker.management.calls import Call, Endpoints
from leveret.broker.management.endpoints.connections import open_sessions
from leveret.broker.management.endpoints.overview import max_descriptors, open_descriptors
from leveret.broker.management.guard import Role
from leveret.broker.management.pacing import paced
from leveret.broker.management.views import NODE_NAME
from leveret.broker.queues.delays import Delays
from leveret.broker.queues.queue import Queue
from leveret.broker.state.alarms import DISK, MEMORY
from leveret.broker.state.vhost import VirtualHost

ENDPOINTS = Endpoints()

_MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_SAMPLES_AT_ONCE = 200
_AMQP = {"protocol": "amqp091"}

Labels = dict[str, str]

# The names that `Rates` has for them, and the help texts.
_MESSAGE_COUNTERS = {
    "received": ("publish", "Messages published"),
    "received_confirm": ("publish_confirm", "Messages published in confirm mode"),
    "confirmed": ("confirm", "Publishes confirmed"),
    "routed": ("routed", "Copies routed to queues"),
    "unroutable_dropped": ("drop_unroutable", "Unroutable messages dropped"),
    "unroutable_returned": ("return_unroutable", "Unroutable messages returned"),
    "delivered": ("deliver_get", "Messages delivered in any way"),
    "delivered_consume_manual_ack": ("deliver", "Deliveries to consumers that acknowledge"),
    "delivered_consume_auto_ack": ("deliver_no_ack", "Deliveries to consumers that do not"),
    "delivered_get_manual_ack": ("get", "Messages fetched, to be acknowledged"),
    "delivered_get_auto_ack": ("get_no_ack", "Messages fetched with no acknowledgement"),
    "get_empty": ("get_empty", "Fetches from an empty queue"),
    "redelivered": ("redeliver", "Messages delivered again"),
    "acknowledged": ("ack", "Messages acknowledged"),
}
_OTHER_COUNTERS = {
    "connections_opened": ("connection_created", "Connections opened"),
    "connections_closed": ("connection_closed", "Connections closed"),
    "channels_opened": ("channel_created", "Channels opened"),
    "channels_closed": ("channel_closed", "Channels closed"),
    "queues_declared": ("queue_declared", "Queue declarations"),
    "queues_created": ("queue_created", "Queues created"),
    "queues_deleted": ("queue_deleted", "Queues deleted"),
    "channel_messages_published": _MESSAGE_COUNTERS["received"],
    "channel_messages_confirmed": _MESSAGE_COUNTERS["confirmed"],
    "channel_messages_unroutable_dropped": _MESSAGE_COUNTERS["unroutable_dropped"],
    "channel_messages_unroutable_returned": _MESSAGE_COUNTERS["unroutable_returned"],
    "channel_messages_delivered_ack": _MESSAGE_COUNTERS["delivered_consume_manual_ack"],
    "channel_messages_delivered": _MESSAGE_COUNTERS["delivered_consume_auto_ack"],
    "channel_messages_redelivered": _MESSAGE_COUNTERS["redelivered"],
    "channel_messages_acked": _MESSAGE_COUNTERS["acknowledged"],
}


class _Measure(NamedTuple):
    name: str
    text: str
    read: Callable[[Queue], int]


_CONSUMERS = _Measure("queue_consumers", "Consumers", lambda queue: len(queue.consumers.all))
_KEPT = _Measure(
    "queue_dead_letters_kept", "Dead letters that wait", lambda q: q.exits.held_count()
)
_DEPTHS = (
    _Measure("queue_messages_ready", "Messages waiting", lambda queue: queue.depth.count),
    _Measure("queue_messages_unacked", "Messages delivered and unanswered", attrgetter("unacked")),
    _Measure("queue_messages", "Those, and kept dead letters", lambda queue: queue.total()),
)
_SIZES = (
    _Measure("queue_messages_ready_bytes", "Bytes of waiting bodies", attrgetter("depth.size")),
    _Measure("queue_messages_unacked_bytes", "Bytes unanswered", attrgetter("unacked_size")),
    _Measure("queue_messages_bytes", "Bytes of both", lambda q: q.depth.size + q.unacked_size),
)
_FAMILIES = {
    "queue_coarse_metrics": _DEPTHS,
    "queue_consumer_count": (_CONSUMERS,),
    "queue_metrics": (_CONSUMERS, *_SIZES),
}


def _metric(name: str, text: str) -> Metric:
    kind = "counter" if name.endswith("_total") else "gauge"
    return Metric(name.removesuffix("_total"), text, kind)


class _Collected(list[Metric]):
    """All that the library asks of a registry."""

    def collect(self) -> Iterable[Metric]:
        return self

    def add(self, name: str, text: str, value: float, labels: Labels | None = None) -> None:
        metric = _metric(name, text)
        metric.add_sample(name, labels or {}, value)
        self.append(metric)

    def text(self) -> bytes:
        return generate_latest(cast(Any, self))


def _identity(call: Call, endpoint: str) -> _Collected:
    found = _Collected()
    versions = {
        "rabbitmq_version": RABBITMQ_VERSION,
        "erlang_version": "none",
        "leveret_version": __version__,
    }
    names = {
        "rabbitmq_node": NODE_NAME,
        "rabbitmq_cluster": printable(call.node.cluster_name),
        "rabbitmq_endpoint": endpoint,
    }
    found.add("rabbitmq_build_info", "Versions", 1, versions)
    found.add("rabbitmq_identity_info", "The node's and the cluster's names", 1, names)
    return found


def _gauges(call: Call) -> dict[str, tuple[str, float]]:
    node, server, alarms = call.node, call.service.server, call.node.alarms
    sessions = open_sessions(call)
    channels = [channel for each in sessions for channel in each.connection.channels.values()]
    uptime = (node.clock.real - node.started_at) // SECOND
    return {
        "erlang_uptime_seconds": ("Time since the start", uptime),
        "connections": ("Open connections", len(sessions)),
        "channels": ("Open channels", len(channels)),
        "consumers": ("Consumers", sum(len(c.deliveries.subscriptions) for c in channels)),
        "global_publishers": (
            "Open channels that have published",
            sum(channel.traffic.publish > 0 for channel in channels),
        ),
        "queues": ("Queues", sum(len(vhost.queues) for vhost in node.vhosts.values())),
        "process_resident_memory_bytes": ("Memory in use", alarms.memory_used()),
        "resident_memory_limit_bytes": ("Memory that raises the alarm", alarms.memory_limit),
        "disk_space_available_bytes": ("Free disk space", node.store.free_bytes()),
        "disk_space_available_limit_bytes": ("Space that raises the alarm", alarms.disk_free_limit),
        "process_open_fds": ("Open file descriptors", open_descriptors()),
        "process_max_fds": ("Limit on file descriptors", max_descriptors()),
        "alarms_memory_used_watermark": ("1 during a memory alarm", MEMORY in alarms.raised),
        "alarms_free_disk_space_watermark": ("1 during a disk alarm", DISK in alarms.raised),
        "alarms_file_descriptor_limit": (
            "1 while no more connections are taken",
            server.is_full,
        ),
    }


def _of_the_node(call: Call, endpoint: str) -> _Collected:
    found = _identity(call, endpoint)
    gauges = _gauges(call)
    gauges["global_consumers"] = gauges["consumers"]
    for name, (text, value) in gauges.items():
        found.add(f"rabbitmq_{name}", text, value, _AMQP if name.startswith("global_") else None)
    totals = call.rates.counts(call.service.server)
    for name, (count, text) in _MESSAGE_COUNTERS.items():
        found.add(f"rabbitmq_global_messages_{name}_total", text, totals[count], _AMQP)
    for name, (count, text) in _OTHER_COUNTERS.items():
        found.add(f"rabbitmq_{name}_total", text, totals[count])
    sizes = Metric("rabbitmq_message_size_bytes", "Sizes of published bodies", "histogram")
    bounds = [*map(str, SIZE_BOUNDS), "+Inf"]
    counts = list(accumulate(totals[f"size_bucket_{n}"] for n in range(len(bounds))))
    for bound, at_most in zip(bounds, counts, strict=True):
        sizes.add_sample(f"{sizes.name}_bucket", _AMQP | {"le": bound}, at_most)
    sizes.add_sample(f"{sizes.name}_count", _AMQP, counts[-1])
    sizes.add_sample(f"{sizes.name}_sum", _AMQP, totals["body_bytes"])
    found.append(sizes)
    dropped = Metric("leveret_messages_dropped", "Messages dropped, by where and why", "counter")
    for kind, reasons in (("queue", QUEUE_DROP_REASONS), ("exchange", EXCHANGE_DROP_REASONS)):
        for reason in reasons:
            labels = {"from": kind, "reason": reason}
            dropped.add_sample(f"{dropped.name}_total", labels, totals[f"{kind}_dropped_{reason}"])
    dead = Metric("leveret_messages_dead_lettered", "Messages dead-lettered, by why", "counter")
    for reason in DEATH_REASONS:
        dead.add_sample(f"{dead.name}_total", {"reason": reason}, totals[f"dead_lettered_{reason}"])
    found += [dropped, dead]
    return found


def _label(name: str) -> str:
    """Two names that differ only in bytes that are not UTF-8 must not become one series."""
    return name if name.isascii() else name.encode(errors="backslashreplace").decode()


async def _series(
    name: str, text: str, samples: Iterable[tuple[Labels, int]], labelled: bool
) -> AsyncIterator[bytes]:
    """One sample for each object or, if not `labelled`, their sum."""
    metric = _metric(name, text)
    found = _Collected([metric])
    heading = found.text()
    yield heading
    if not labelled:
        metric.add_sample(name, {}, sum([value async for _, value in paced(samples)]))
    else:
        async for labels, value in paced(samples):
            metric.add_sample(name, {key: _label(each) for key, each in labels.items()}, value)
            if len(metric.samples) >= _SAMPLES_AT_ONCE:
                yield found.text().removeprefix(heading)
                metric.samples.clear()
    yield found.text().removeprefix(heading)


async def _of_queues(
    prefix: str, measures: Iterable[_Measure], vhosts: list[VirtualHost], labelled: bool
) -> AsyncIterator[bytes]:
    homes = [(vhost.name, list(vhost.queues.values())) for vhost in vhosts]
    for name, text, read in measures:
        samples = (
            ({"vhost": vhost, "queue": queue.name}, read(queue))
            for vhost, queues in homes
            for queue in queues
        )
        async for piece in _series(prefix + name, text, samples, labelled):
            yield piece


async def _losses(vhosts: list[VirtualHost]) -> AsyncIterator[bytes]:
    """Only for the reasons that have come up, or most series would stay at zero for ever."""
    for kind, what in (("queue", "dropped"), ("queue", "dead_lettered"), ("exchange", "dropped")):
        homes = [(vhost.name, list(getattr(vhost, f"{kind}s").values())) for vhost in vhosts]
        samples = (
            ({"vhost": vhost, kind: each.name, "reason": reason}, count)
            for vhost, members in homes
            for each in members
            for reason, count in list(getattr(each.losses, what).items())
        )
        name, text = f"leveret_{kind}_messages_{what}_total", f"Messages {what.replace('_', '-')}"
        async for piece in _series(name, text, samples, True):
            yield piece


async def _everything(call: Call, per_object: bool) -> AsyncIterator[bytes]:
    yield _of_the_node(call, "per-object" if per_object else "aggregated").text()
    vhosts = call.vhosts(Role.MONITORING)
    async for piece in _of_queues("rabbitmq_", (*_DEPTHS, _CONSUMERS, *_SIZES), vhosts, per_object):
        yield piece
    async for piece in _of_queues("leveret_", [_KEPT], vhosts, per_object):
        yield piece
    if per_object:
        async for piece in _losses(vhosts):
            yield piece
    delayed = [
        ({"vhost": vhost.name, "exchange": exchange.name}, exchange.delays.count())
        for vhost in vhosts
        for exchange in vhost.exchanges.values()
        if isinstance(exchange.delays, Delays)
    ]
    text = "Messages that delayed exchanges hold"
    async for piece in _series("leveret_exchange_messages_delayed", text, delayed, per_object):
        yield piece


@ENDPOINTS.on("GET", "/metrics", role=Role.MONITORING)
async def scrape(call: Call) -> Response:
    return Streamed(_everything(call, call.node.settings.per_object_metrics), _MEDIA_TYPE)


@ENDPOINTS.on("GET", "/metrics/per-object", role=Role.MONITORING)
async def scrape_per_object(call: Call) -> Response:
    return Streamed(_everything(call, True), _MEDIA_TYPE)


@ENDPOINTS.on("GET", "/metrics/detailed", role=Role.MONITORING)
async def scrape_detailed(call: Call) -> Response:
    query = call.request.query_params
    families, wanted = query.getlist("family"), query.getlist("vhost")
    for family in families:
        if family not in _FAMILIES:
            raise bad_request(f"Leveret has no family '{family}'; it has {', '.join(_FAMILIES)}")
    measures = dict.fromkeys(measure for family in families for measure in _FAMILIES[family])
    vhosts = [vhost for vhost in call.vhosts(Role.MONITORING) if not wanted or vhost.name in wanted]

    async def pieces() -> AsyncIterator[bytes]:
        yield _identity(call, "detailed").text()
        async for piece in _of_queues("rabbitmq_detailed_", measures, vhosts, True):
            yield piece

    return Streamed(pieces(), _MEDIA_TYPE)
