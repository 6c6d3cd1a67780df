"""What the HTTP API and the test controls need of the service that runs them."""

import asyncio
import socket
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

from leveret.broker.amqp.server import Server
from leveret.broker.core.settings import Address, Settings
from leveret.broker.state.node import Node

if TYPE_CHECKING:
    from ssl import SSLContext

Kind = Literal["amqp", "management", "metrics"]


class Port(NamedTuple):
    kind: Kind
    address: Address
    socket: socket.socket
    context: "SSLContext | None"


class Running(Protocol):
    settings: Settings
    node: Node  # It and `server` are new after a restart.
    server: Server
    ports: list[Port]
    failure: Exception | None
    stop_requested: asyncio.Event
    goodbye_seconds: float
    # Called whenever `node` and `server` are new, before anything has happened in them.
    on_recovered: list[Callable[[], None]]

    async def durable(self) -> None: ...

    async def restart(self) -> None: ...

    async def stop(self) -> None: ...
