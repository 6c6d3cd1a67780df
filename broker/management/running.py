"""What the HTTP API and the test controls need of the service that runs them."""

import asyncio
import socket
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

from leveret.broker.amqp.server import Server
from leveret.broker.core.settings import Address, Settings, Tls
from leveret.broker.state.node import Node

Kind = Literal["amqp", "management", "metrics"]


class Secured(Protocol):
    """The certificates that a port uses now."""

    @property
    def tls(self) -> Tls: ...

    @property
    def expiries(self) -> dict[Path, list[datetime]]: ...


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


class Running(Protocol):
    settings: Settings
    node: Node  # It and `server` are new after a restart.
    server: Server
    ports: list[Port]
    process: Process | None
    failure: Exception | None
    stop_requested: asyncio.Event
    goodbye_seconds: float
    # Called whenever `node` and `server` are new, before anything has happened in them.
    on_recovered: list[Callable[[], None]]

    async def durable(self) -> None: ...

    async def restart(self) -> None: ...

    async def stop(self) -> None: ...
