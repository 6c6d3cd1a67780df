"""What the HTTP API and the test controls need of the service that runs them."""

import asyncio
import json
import socket
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

from leveret.broker.core.settings import Address, Settings
from leveret.broker.links.links import Links
from leveret.broker.sessions.sessions import Sessions
from leveret.broker.state.node import Node

Kind = Literal["amqp", "management", "metrics"]


class CertificateFile(NamedTuple):
    path: Path
    expiries: list[datetime]  # Of each certificate in it.


class Secured(Protocol):
    @property
    def files(self) -> dict[str, CertificateFile]:
        """Those that a port uses now, by their option: `certfile`, and perhaps `cacertfile`."""


class Port(NamedTuple):
    kind: Kind
    address: Address
    socket: socket.socket
    secured: Secured | None


class ReloadError(Exception):
    pass


class Process(Protocol):
    """What only a broker that is a process of its own has."""

    config_files: list[Path]

    @property
    def log_files(self) -> list[str]: ...

    def set_log_level(self, level: str) -> None: ...

    async def reload(self) -> list[str]: ...


class Standing(NamedTuple):
    """Of a node in a cluster. The lag of one that is not running is unknown."""

    name: str
    role: str  # "leader" or "standby"
    running: bool
    lag_seconds: float | None
    lag_bytes: int | None
    details: dict[str, Any]


def standings_as_metrics(standings: list[Standing]) -> bytes:
    """In Prometheus's text format. A standby writes its own without loading the HTTP libraries."""
    gauges: dict[str, tuple[str, Callable[[Standing], float | None]]] = {
        "up": ("1 if the node is running", lambda each: each.running),
        "leader": (
            "1 if the node leads, and 0 if it stands by",
            lambda each: each.role == "leader",
        ),
        "lag_seconds": ("How old the node's copy is", lambda each: each.lag_seconds),
        "lag_bytes": ("How much the node has still to fetch", lambda each: each.lag_bytes),
    }
    lines = []
    for suffix, (text, measure) in gauges.items():
        name = f"leveret_cluster_node_{suffix}"
        lines += [f"# HELP {name} {text}", f"# TYPE {name} gauge"]
        for each in standings:
            if (value := measure(each)) is not None:
                lines.append(f"{name}{{node={json.dumps(each.name)}}} {float(value)}")
    return "".join(f"{line}\n" for line in lines).encode()


class Cluster(Protocol):
    """What only the leader of a cluster has."""

    def standings(self) -> list[Standing]: ...

    def hand_over(self, heir: str) -> None: ...

    async def look_again(self) -> None:
        """Bring the `standings` up to date."""

    async def forget(self, node: str) -> None: ...


class Running(Protocol):
    settings: Settings
    node: Node  # It, `sessions` and `links` are new after a restart.
    sessions: Sessions
    links: Links
    ports: list[Port]
    process: Process | None
    cluster: Cluster | None
    failure: Exception | None
    stop_requested: asyncio.Event
    goodbye_seconds: float
    # Called whenever `node` and `sessions` are new, before anything has happened in them.
    on_recovered: list[Callable[[], None]]

    async def durable(self) -> None: ...

    async def restart(self) -> None: ...

    async def stop(self) -> None: ...
