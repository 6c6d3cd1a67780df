"""What the HTTP API and the test controls need of the service that runs them."""

import asyncio
import socket
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from leveret.broker.core.settings import Address, Origin, Settings
from leveret.broker.links.links import Links
from leveret.broker.sessions.sessions import Sessions
from leveret.broker.state.node import Node

# What a port is for: one of these, `amqp`, or the kind of a plugin's listener, such as `web_stomp`.
Kind = str
HTTP_KINDS = ("management", "metrics", "control")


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
    problem: str  # What keeps a standby from copying, from relaying, or from leading if it must.
    details: dict[str, Any]


class Cluster(Protocol):
    """What only the leader of a cluster has."""

    @property
    def is_drained(self) -> bool: ...

    def set_drained(self, is_drained: bool) -> None: ...

    def standings(self) -> list[Standing]: ...

    def hand_over(self, heir: str) -> None: ...

    async def look_again(self) -> None:
        """Bring the `standings` up to date."""

    async def forget(self, node: str) -> None: ...


class Standby(Protocol):
    """A node of a cluster while another node leads, or none."""

    settings: Settings
    process: Process | None
    stop_requested: asyncio.Event

    @property
    def is_drained(self) -> bool: ...

    def set_drained(self, is_drained: bool) -> None: ...

    def own_standing(self) -> Standing: ...


# What a standby does itself at its control socket, since it is about the standby's own process.
STANDBY_REQUESTS = (
    ("POST", "/api/stop"),
    ("POST", "/api/reload"),
    ("PUT", "/api/maintenance"),
    ("DELETE", "/api/maintenance"),
    ("PUT", "/api/settings/log.default.level"),
)


class Running(Protocol):
    settings: Settings
    node: Node  # `node`, `sessions` and `links` are new after a restart.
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

    def protocol_for(self, kind: Kind, origin: Origin | None) -> asyncio.Protocol: ...

    async def durable(self) -> None: ...

    async def restart(self) -> None: ...

    async def stop(self) -> None: ...
