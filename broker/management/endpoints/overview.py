"""The broker as a whole: its overview, its one node, and what it can do."""

import contextlib
import os
import platform
import resource
from typing import NamedTuple

from starlette.responses import Response

from leveret import __version__
from leveret.broker.core.clock import MILLISECOND
from leveret.broker.core.settings import RABBITMQ_VERSION, Address
from leveret.broker.management.answers import Row, answer, done, missing
from leveret.broker.management.calls import Call, Endpoints
from leveret.broker.management.endpoints.connections import visible_sessions
from leveret.broker.management.guard import Role
from leveret.broker.management.listing import one, rows
from leveret.broker.management.pacing import paced
from leveret.broker.management.rates import CHANNEL_STATS, DEPTHS
from leveret.broker.management.views import NODE_NAME, losses_row
from leveret.broker.routing.exchange import EXCHANGE_TYPES
from leveret.broker.state.alarms import DISK, MEMORY
from leveret.broker.state.vhost import VirtualHost

ENDPOINTS = Endpoints()

_CHURN = (
    "connection_created",
    "connection_closed",
    "channel_created",
    "channel_closed",
    "queue_declared",
    "queue_created",
    "queue_deleted",
)
_FEATURE_FLAGS = {
    "quorum_queue": "Queues of type quorum, on one node",
    "implicit_default_bindings": "Every queue is bound to the default exchange",
    "virtual_host_metadata": "Descriptions and tags on virtual hosts",
    "user_limits": "Limits on a user's connections and channels",
    # NServiceBus does not start without it, though it declares no stream.
    "stream_queue": "Listed for clients that check it. Declaring a stream is refused",
}
_PROTOCOLS = {
    "amqp": ("amqp", "amqp/ssl"),
    "management": ("http", "https"),
    "metrics": ("http/prometheus", "https/prometheus"),
}


class Listener(NamedTuple):
    protocol: str  # As RabbitMQ names it.
    address: Address


def listeners(call: Call) -> list[Listener]:
    return [
        Listener(_PROTOCOLS[port.kind][port.secured is not None], port.address)
        for port in call.service.ports
    ]


def open_descriptors() -> int:
    with contextlib.suppress(OSError):
        return len(os.listdir("/dev/fd")) - 1
    return max_descriptors()  # None was left for looking.


def max_descriptors() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


async def queue_totals(call: Call, vhosts: list[VirtualHost]) -> Row:
    total = ready = unacked = 0
    rates = dict.fromkeys(DEPTHS, 0.0)
    async for queue in paced([queue for vhost in vhosts for queue in vhost.queues.values()]):
        total += queue.total()
        ready += queue.depth.count
        unacked += queue.unacked
        if queue.active:
            for name, rate in call.rates.rates(queue, DEPTHS).items():
                rates[name] += rate
    totals: Row = dict(zip(DEPTHS, (total, ready, unacked), strict=True))
    return totals | {f"{name}_details": {"rate": round(rates[name], 1)} for name in DEPTHS}


def _message_stats(call: Call, vhosts: list[VirtualHost]) -> Row:
    if call.has(Role.MONITORING):
        return call.rates.stats(call.service.server, CHANNEL_STATS)
    counts = [call.rates.counts(vhost) for vhost in vhosts]
    rates = [call.rates.rates(vhost, CHANNEL_STATS) for vhost in vhosts]
    stats: Row = {}
    for name in CHANNEL_STATS:
        stats[name] = sum(each[name] for each in counts)
        stats[f"{name}_details"] = {"rate": round(sum((each[name] for each in rates), 0.0), 1)}
    return stats


def _exchange_types() -> list[Row]:
    return [{"name": name, "description": name, "enabled": True} for name in EXCHANGE_TYPES]


@ENDPOINTS.on("GET", "/overview")
async def overview(call: Call) -> Response:
    vhosts, sessions = call.vhosts(Role.MONITORING), visible_sessions(call)
    channels = [channel for each in sessions for channel in each.connection.channels.values()]
    row: Row = {
        "product_name": "Leveret",
        "product_version": __version__,
        "leveret_version": __version__,
        "rabbitmq_version": RABBITMQ_VERSION,
        "management_version": RABBITMQ_VERSION,
        "erlang_version": "none",
        "erlang_full_version": f"none (Python {platform.python_version()})",
        "cluster_name": call.node.cluster_name,
        "node": NODE_NAME,
        "rates_mode": "basic",
        "disable_stats": False,
        "enable_queue_totals": False,
        "is_op_policy_updating_enabled": True,
        "default_queue_type": call.node.settings.default_queue_type,
        "exchange_types": _exchange_types(),
        "alarms": sorted(call.node.alarms.raised, reverse=True),
        "message_stats": _message_stats(call, vhosts),
        **losses_row(vhosts),
        "object_totals": {
            "connections": len(sessions),
            "channels": len(channels),
            "consumers": sum(len(channel.deliveries.subscriptions) for channel in channels),
            "exchanges": sum(len(vhost.exchanges) for vhost in vhosts),
            "queues": sum(len(vhost.queues) for vhost in vhosts),
        },
        "queue_totals": await queue_totals(call, vhosts),
    }
    if call.has(Role.MONITORING):
        row["churn_rates"] = call.rates.stats(call.service.server, _CHURN)
        row["statistics_db_event_queue"] = 0
        row["contexts"] = []
        row["listeners"] = [
            {"node": NODE_NAME, "protocol": protocol, "ip_address": host, "port": port}
            for protocol, (host, port) in listeners(call)
        ]
    return one(call, row)


def _node_row(call: Call) -> Row:
    node, server = call.node, call.service.server
    return {
        "name": NODE_NAME,
        "type": "disc" if node.settings.data_dir else "ram",
        "running": True,
        "being_drained": False,
        "partitions": [],
        "os_pid": str(os.getpid()),
        "uptime": (node.clock.real - node.started_at) // MILLISECOND,
        "processors": os.cpu_count(),
        "db_dir": str(node.settings.data_dir or ""),
        "mem_used": node.alarms.memory_used(),
        "mem_limit": node.alarms.memory_limit,
        "mem_alarm": MEMORY in node.alarms.raised,
        "disk_free": node.store.free_bytes(),
        "disk_free_limit": node.alarms.disk_free_limit,
        "disk_free_alarm": DISK in node.alarms.raised,
        "fd_used": open_descriptors(),
        "fd_total": max_descriptors(),
        "sockets_used": len(server.sessions),
        "sockets_total": server.max_connections,
        "rates_mode": "basic",
        "exchange_types": _exchange_types(),
        "auth_mechanisms": [
            {"name": name, "description": name, "enabled": True}
            for name in node.settings.auth_mechanisms
        ],
        "cluster_links": [],
        **call.rates.stats(server, _CHURN),
    }


@ENDPOINTS.on("GET", "/nodes", role=Role.MONITORING)
async def list_nodes(call: Call) -> Response:
    return await rows(call, [_node_row(call)])


@ENDPOINTS.on("GET", "/nodes/{node}", role=Role.MONITORING)
async def show_node(call: Call) -> Response:
    if call.path["node"] != NODE_NAME:
        raise missing()
    return one(call, _node_row(call))


@ENDPOINTS.on("GET", "/cluster-name")
async def show_cluster_name(call: Call) -> Response:
    return one(call, {"name": call.node.cluster_name})


@ENDPOINTS.on("PUT", "/cluster-name", role=Role.ADMINISTRATOR)
async def set_cluster_name(call: Call) -> Response:
    call.admin.set_global_parameter("cluster_name", call.field("name", str))
    return done()


@ENDPOINTS.on("GET", "/version")
async def version(call: Call) -> Response:
    return answer(RABBITMQ_VERSION)


@ENDPOINTS.on("GET", "/extensions", "/deprecated-features", "/deprecated-features/used")
async def list_nothing(call: Call) -> Response:
    """The console has no plugins, and no feature is deprecated."""
    return await rows(call, [])


@ENDPOINTS.on("GET", "/feature-flags")
async def list_feature_flags(call: Call) -> Response:
    common = {"doc_url": "", "state": "enabled", "stability": "required", "provided_by": "leveret"}
    return await rows(call, [{"name": n, "desc": d, **common} for n, d in _FEATURE_FLAGS.items()])
