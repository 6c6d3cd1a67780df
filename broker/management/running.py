"""What the HTTP API and the test controls need of the service that runs them."""

import asyncio
import socket
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

from leveret.broker.amqp.server import Server
from leveret.broker.core.settings import Address, Settings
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
