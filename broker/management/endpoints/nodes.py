"""The one node: its resources, its memory and its listeners."""

import os
import platform
import ssl

from starlette.responses import Response

from leveret import __version__
from leveret.broker.config.plugins import ALWAYS_ON, MANAGEMENT, PROMETHEUS
from leveret.broker.core.clock import MILLISECOND
from leveret.broker.core.settings import RABBITMQ_VERSION
from leveret.broker.management.answers import Row, missing
from leveret.broker.management.calls import Call, Endpoints
from leveret.broker.management.counts import CHURN, RESOURCES, max_descriptors
from leveret.broker.management.guard import Role
from leveret.broker.management.listing import one, rows
from leveret.broker.management.running import Port
from leveret.broker.management.views import NODE_NAME
from leveret.broker.routing.exchange import EXCHANGE_TYPES
from leveret.broker.state.alarms import DISK, MEMORY

ENDPOINTS = Endpoints()
_MONITOR = Role.MONITORING

_PROTOCOLS = {
    "amqp": ("amqp", "amqp/ssl"),
    "management": ("http", "https"),
    "metrics": ("http/prometheus", "https/prometheus"),
}
_PLUGINS = {"management": MANAGEMENT, "metrics": PROMETHEUS}


def protocol_of(port: Port) -> str:
    """As RabbitMQ names it."""
    return _PROTOCOLS[port.kind][port.secured is not None]


def listener_row(port: Port) -> Row:
    row: Row = {
        "node": NODE_NAME,
        "protocol": protocol_of(port),
        "ip_address": port.address.host,
        "port": port.address.port,
        "tls": port.secured is not None,
    }
    if port.secured:
        end = min(port.secured.files["certfile"].expiries)
        row["certificate_expires_at"] = int(end.timestamp()) * 1000
    return row


def contexts(call: Call) -> list[Row]:
    """The HTTP listeners. RabbitMQ gives their ports as text."""
    prefix = call.node.settings.management_prefix
    return [
        {
            "node": NODE_NAME,
            "description": f"Leveret {port.kind}",
            "path": (port.kind == "management" and prefix) or "/",
            "ip": port.address.host,
            "port": str(port.address.port),
        }
        for port in call.service.ports
        if port.kind != "amqp"
    ]


def _described(names: list[str] | tuple[str, ...]) -> list[Row]:
    return [{"name": name, "description": name, "enabled": True} for name in names]


def common_row() -> Row:
    """What the overview has too."""
    return {
        "rabbitmq_version": RABBITMQ_VERSION,
        "erlang_version": "none",
        "erlang_full_version": f"none (Python {platform.python_version()})",
        "crypto_lib_version": ssl.OPENSSL_VERSION,
        "rates_mode": "basic",
        "exchange_types": _described(EXCHANGE_TYPES),
    }


def _memory_parts(call: Call) -> tuple[int, dict[str, int]]:
    """The total, and its parts. `binary` is where RabbitMQ counts its messages."""
    total = call.node.alarms.memory_used()
    messages = min(call.node.context.memory.used, total)
    return total, {"binary": messages, "other_system": total - messages}


def _memory_row(call: Call) -> Row:
    total, parts = _memory_parts(call)
    return {"memory": {**parts, "strategy": "rss", "total": {"rss": total}}}


async def _node_row(call: Call) -> Row:
    node, server, process = call.node, call.service.server, call.service.process
    totals, _ = await call.rates.totals.of_all()
    plugins = {_PLUGINS[port.kind] for port in call.service.ports if port.kind in _PLUGINS}
    return {
        "name": NODE_NAME,
        "type": "disc" if node.settings.data_dir else "ram",
        "running": True,
        "being_drained": False,
        "partitions": [],
        "cluster_links": [],
        **common_row(),
        "os_pid": str(os.getpid()),
        "uptime": (node.clock.real - node.started_at) // MILLISECOND,
        "processors": os.cpu_count(),
        "db_dir": str(node.settings.data_dir or ""),
        "config_files": [str(path) for path in process.config_files] if process else [],
        "log_files": process.log_files if process else [],
        "applications": [{"name": "leveret", "description": "Leveret", "version": __version__}],
        "enabled_plugins": sorted({*plugins, *ALWAYS_ON}),
        "auth_mechanisms": _described(node.settings.auth_mechanisms),
        "contexts": contexts(call),
        "mem_calculation_strategy": "rss",
        "mem_limit": node.alarms.memory_limit,
        "mem_alarm": MEMORY in node.alarms.raised,
        "disk_free_limit": node.alarms.disk_free_limit,
        "disk_free_alarm": DISK in node.alarms.raised,
        "fd_total": max_descriptors(),
        "sockets_total": server.max_connections,
        **call.rates.total_stats(server, totals, (*RESOURCES, *CHURN), call.span("node_stats")),
        **(_memory_row(call) if call.query("memory", bool, False) else {}),
    }


def _check_name(call: Call) -> None:
    if call.path["node"] != NODE_NAME:
        raise missing()


@ENDPOINTS.on("GET", "/nodes", role=_MONITOR)
async def list_nodes(call: Call) -> Response:
    return await rows(call, [await _node_row(call)])


@ENDPOINTS.on("GET", "/nodes/{node}", role=_MONITOR)
async def show_node(call: Call) -> Response:
    _check_name(call)
    return one(call, await _node_row(call))


@ENDPOINTS.on("GET", "/nodes/{node}/memory", role=_MONITOR)
async def show_memory(call: Call) -> Response:
    _check_name(call)
    return one(call, _memory_row(call))


@ENDPOINTS.on("GET", "/nodes/{node}/memory/relative", role=_MONITOR)
async def show_memory_in_percent(call: Call) -> Response:
    _check_name(call)
    total, parts = _memory_parts(call)
    shares = {name: round(100 * size / max(total, 1)) for name, size in parts.items()}
    return one(call, {"memory": {**shares, "total": 100}})
