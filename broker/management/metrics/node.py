"""The metrics of the broker as a whole."""

from collections import Counter
from itertools import accumulate

from leveret import __version__
from leveret.broker.core.clock import SECOND
from leveret.broker.core.counters import (
    AMQP,
    DEATH_REASONS,
    EXCHANGE_DROP_REASONS,
    MQTT_VERSIONS,
    QUEUE_DROP_REASONS,
    SIZE_BOUNDS,
    STOMP_VERSIONS,
)
from leveret.broker.core.settings import RABBITMQ_VERSION
from leveret.broker.management.calls import Call
from leveret.broker.management.counts import Counts, max_descriptors
from leveret.broker.management.endpoints.connections import open_sessions
from leveret.broker.management.endpoints.nodes import protocol_of
from leveret.broker.management.metrics.exposition import (
    QUEUE_TYPES,
    Collected,
    heading,
    labelled_lines,
)
from leveret.broker.management.metrics.objects import QUEUE_COUNTERS
from leveret.broker.state.alarms import DATABASE, DISK, MEMORY

_VERSIONS = {"mqtt": MQTT_VERSIONS.values(), "stomp": STOMP_VERSIONS.values()}
_STRATEGIES = {
    "classic": ("disabled", "at_most_once"),
    "quorum": ("disabled", "at_most_once", "at_least_once"),
}

# The names that `Totals` has for them, and the help texts.
_PUBLISHES = {
    "received": ("publish", "Messages published"),
    "received_confirm": ("publish_confirm", "Messages published in confirm mode"),
    "confirmed": ("confirm", "Publishes confirmed"),
    "routed": ("routed", "Copies routed to queues"),
    "unroutable_dropped": ("drop_unroutable", "Unroutable messages dropped"),
    "unroutable_returned": ("return_unroutable", "Unroutable messages returned"),
}
_DELIVERIES = {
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
    "channel_messages_published": _PUBLISHES["received"],
    "channel_messages_confirmed": _PUBLISHES["confirmed"],
    "channel_messages_unroutable_dropped": _PUBLISHES["unroutable_dropped"],
    "channel_messages_unroutable_returned": _PUBLISHES["unroutable_returned"],
    "channel_messages_delivered_ack": _DELIVERIES["delivered_consume_manual_ack"],
    "channel_messages_delivered": _DELIVERIES["delivered_consume_auto_ack"],
    "channel_messages_redelivered": _DELIVERIES["redelivered"],
    "channel_messages_acked": _DELIVERIES["acknowledged"],
}


def identity(call: Call, endpoint: str) -> Collected:
    found = Collected()
    versions = {
        "rabbitmq_version": RABBITMQ_VERSION,
        "erlang_version": "none",
        "leveret_version": __version__,
    }
    names = {
        "rabbitmq_node": call.node.name,
        "rabbitmq_cluster": call.node.cluster_name,
        "rabbitmq_cluster_permanent_id": call.node.cluster_id,
        "rabbitmq_endpoint": endpoint,
    }
    found.add("rabbitmq_build_info", "Versions", [(versions, 1)])
    found.add("rabbitmq_identity_info", "The node's and the cluster's names", [(names, 1)])
    return found


def _gauges(call: Call, totals: Counts) -> dict[str, tuple[str, float]]:
    node, connections, alarms = call.node, call.service.sessions, call.node.alarms
    sessions = open_sessions(call)
    uptime = (node.clock.real - node.started_at) // SECOND
    return {
        "erlang_uptime_seconds": ("Time since the start", uptime),
        "connections": ("Open connections", len(sessions)),
        "channels": ("Open channels", sum(len(each.channels) for each in sessions)),
        "consumers": ("Consumers", sum(each.consumer_count() for each in sessions)),
        "queues": ("Queues", sum(len(vhost.queues) for vhost in node.vhosts.values())),
        "process_resident_memory_bytes": ("Memory in use", totals["mem_used"]),
        "resident_memory_limit_bytes": ("Memory that raises the alarm", alarms.memory_limit),
        "disk_space_available_bytes": ("Free disk space", totals["disk_free"]),
        "disk_space_available_limit_bytes": ("Space that raises the alarm", alarms.disk_free_limit),
        "process_open_fds": ("Open file descriptors", totals["fd_used"]),
        "process_max_fds": ("Limit on file descriptors", max_descriptors()),
        "alarms_memory_used_watermark": ("1 during a memory alarm", MEMORY in alarms.raised),
        "alarms_free_disk_space_watermark": ("1 during a disk alarm", DISK in alarms.raised),
        "alarms_database": (
            "1 while a cluster's database takes no commits",
            DATABASE in alarms.raised,
        ),
        "alarms_file_descriptor_limit": (
            "1 while no more connections are taken",
            connections.is_full,
        ),
    }


def collect(call: Call, totals: Counts, per_object: bool) -> Collected:
    found = identity(call, "per-object" if per_object else "aggregated")
    for name, (text, value) in _gauges(call, totals).items():
        found.add(f"rabbitmq_{name}", text, [({}, value)])
    counts = call.service.sessions.by_listener
    kinds = ("amqp", *call.node.settings.plugin_listeners)
    by_protocol = [({"protocol": kind}, counts[kind]) for kind in kinds]
    found.add("leveret_protocol_connections", "Connections, by protocol", by_protocol)
    served = sorted({kind.removeprefix("web_") for kind in kinds} & _VERSIONS.keys())
    protocols = [AMQP, *(version for kind in served for version in _VERSIONS[kind])]
    _add_clients(found, call, protocols)
    _add_messages(found, totals, protocols)
    _add_sizes(found, totals, protocols)
    _add_counters(found, totals, per_object)
    _add_losses(found, totals)
    _add_certificates(found, call)
    _add_waits(found, call)
    return found


def _add_clients(found: Collected, call: Call, protocols: list[str]) -> None:
    publishers, consumers = Counter[str](), Counter[str]()
    for session in open_sessions(call):
        for channel in session.channels.values():
            publishers[channel.protocol] += channel.traffic.publish > 0
            consumers[channel.protocol] += len(channel.deliveries.subscriptions)
    for name, text, counts in (
        ("rabbitmq_global_publishers", "Open channels that have published", publishers),
        ("rabbitmq_global_consumers", "Consumers", consumers),
    ):
        found.add(name, text, [({"protocol": each}, counts[each]) for each in protocols])


def _add_messages(found: Collected, totals: Counts, protocols: list[str]) -> None:
    for name, (count, text) in _PUBLISHES.items():
        samples = [({"protocol": each}, totals[f"{each}.volatile.{count}"]) for each in protocols]
        found.add(f"rabbitmq_global_messages_{name}_total", text, samples)
    for name, (count, text) in _DELIVERIES.items():
        samples = [
            ({"protocol": protocol, "queue_type": label}, totals[f"{protocol}.{kind}.{count}"])
            for protocol in protocols
            for kind, label in QUEUE_TYPES.items()
        ]
        found.add(f"rabbitmq_global_messages_{name}_total", text, samples)


def _add_counters(found: Collected, totals: Counts, per_object: bool) -> None:
    others = dict(_OTHER_COUNTERS)
    if not per_object:
        others |= {f"queue_{name}": described for name, described in QUEUE_COUNTERS.items()}
        others["queue_messages_published"] = _PUBLISHES["routed"]
    for name, (count, text) in others.items():
        found.add(f"rabbitmq_{name}_total", text, [({}, totals[count])])


def _add_sizes(found: Collected, totals: Counts, protocols: list[str]) -> None:
    name = "rabbitmq_message_size_bytes"
    bounds = [*map(str, SIZE_BOUNDS), "+Inf"]
    found.append(heading(name, "Sizes of published bodies", "histogram"))
    for protocol in protocols:
        labels = {"protocol": protocol}
        counts = list(accumulate(totals[f"{protocol}.size_bucket.{n}"] for n in range(len(bounds))))
        buckets = [(labels | {"le": le}, count) for le, count in zip(bounds, counts, strict=True)]
        found += [
            labelled_lines(f"{name}_bucket", buckets),
            labelled_lines(f"{name}_count", [(labels, counts[-1])]),
            labelled_lines(f"{name}_sum", [(labels, totals[f"{protocol}.body_bytes"])]),
        ]


def _add_losses(found: Collected, totals: Counts) -> None:
    dropped = [
        ({"from": kind, "reason": reason}, totals[f"{kind}_dropped.{reason}"])
        for kind, reasons in (("queue", QUEUE_DROP_REASONS), ("exchange", EXCHANGE_DROP_REASONS))
        for reason in reasons
    ]
    found.add("leveret_messages_dropped_total", "Messages dropped, by where and why", dropped)
    dead = [({"reason": reason}, totals[f"dead_lettered.{reason}"]) for reason in DEATH_REASONS]
    found.add("leveret_messages_dead_lettered_total", "Messages dead-lettered, by why", dead)
    for reason in DEATH_REASONS:
        samples = [
            (
                {"queue_type": QUEUE_TYPES[kind], "dead_letter_strategy": strategy},
                totals[f"{kind}.{strategy}.{reason}"],
            )
            for kind, strategies in _STRATEGIES.items()
            for strategy in strategies
        ]
        name = f"rabbitmq_global_messages_dead_lettered_{reason}_total"
        found.add(name, "Messages that died for this reason, with an exchange or not", samples)


def _add_waits(found: Collected, call: Call) -> None:
    causes = [({"cause": cause.kind}, 1) for cause in call.node.alarms.causes.values()]
    found.add("leveret_publishers_blocked", "1 for each cause that blocks publishers", causes)
    ages = {"commit": 0} | call.node.context.waits.oldest()
    samples = [({"kind": kind}, age / SECOND) for kind, age in sorted(ages.items())]
    found.add("leveret_oldest_wait_seconds", "The age of the oldest wait of each kind", samples)


def _add_certificates(found: Collected, call: Call) -> None:
    ends = {
        (protocol_of(port), option, str(file.path)): min(file.expiries).timestamp()
        for port in call.service.ports
        if port.secured
        for option, file in port.secured.files.items()
        if file.expiries
    }
    samples = [
        ({"protocol": protocol, "file": option, "path": path}, end)
        for (protocol, option, path), end in ends.items()
    ]
    text = "When the first certificate in a file expires"
    found.add("leveret_certificate_expiry_timestamp_seconds", text, samples)
