"""A whole broker on an asyncio loop: starts its parts in order, and stops them."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from functools import partial
from typing import cast

from leveret import __version__
from leveret.broker.clock import Clock
from leveret.broker.node import Node
from leveret.broker.server import connection, listeners
from leveret.broker.server.server import Server
from leveret.broker.server.session import forced
from leveret.broker.settings import Address, Settings
from leveret.protocol.errors import AmqpError, Code
from leveret.storage.disk import Disk, LocalDisk
from leveret.storage.errors import StorageError
from leveret.storage.memory_disk import MemoryDisk

COMPILED = not str(connection.__file__).endswith(".py")

_GOODBYE_SECONDS = 1
_LAST_SYNC_SECONDS = 20

log = logging.getLogger("leveret")


class Service:
    """`start` raises StorageError or ListenError, and leaves nothing open if it does."""

    node: Node
    server: Server

    def __init__(self, settings: Settings, disk: Disk | None = None) -> None:
        self.settings = settings
        self.addresses: list[Address] = []
        self.failure: Exception | None = None  # Of the disk.
        self.stop_requested = asyncio.Event()
        self._disk = disk
        self._listeners: list[asyncio.Server] = []
        self._resources = contextlib.AsyncExitStack()

    async def start(self) -> None:
        async with contextlib.AsyncExitStack() as resources:
            await self._start(resources)
            self._resources = resources.pop_all()

    async def _start(self, resources: contextlib.AsyncExitStack) -> None:
        settings = self.settings
        loop = asyncio.get_running_loop()
        sockets = [
            resources.enter_context(bound)
            for address in settings.listeners
            for bound in listeners.bind(address)
        ]
        disk = self._disk or (LocalDisk(settings.data_dir) if settings.data_dir else MemoryDisk())
        resources.callback(disk.close)
        try:
            self.node = Node(settings, Clock(loop), disk, self._failed)
        except OSError as error:
            raise StorageError(
                f"cannot use data folder {disk.path('')}: {error.strerror}"
            ) from error
        resources.callback(self.node.release)
        self.server = Server(self.node)
        resources.callback(self.server.release)
        self.node.seed()
        await self.durable()

        how = "compiled" if COMPILED else "interpreted, which is several times slower"
        log.info("Leveret %s, running %s", __version__, how)
        log.info("data: %s", disk.path("") if settings.data_dir else "in memory, lost at exit")
        factory = cast(Callable[[], asyncio.Protocol], self.server.connect)
        for bound in sockets:
            address = listeners.address_of(bound)
            try:
                listener = await loop.create_server(factory, sock=bound, backlog=listeners.BACKLOG)
            except OSError as error:
                raise listeners.ListenError(
                    f"cannot listen on {address}: {error.strerror}"
                ) from error
            resources.callback(listener.close)
            self._listeners.append(listener)
            self.addresses.append(address)
            log.info("started TCP listener on %s", address)

    def _failed(self, error: Exception) -> None:
        self.failure = error
        self.stop_requested.set()

    async def durable(self) -> None:
        """Wait until all changes so far are on the disk. Raises StorageError if it has failed."""
        await self._until(self.node.store.when_durable)

    async def _until(self, register: Callable[[Callable[[], None]], None]) -> None:
        done = asyncio.Event()
        register(done.set)
        while not done.is_set():
            if self.failure:
                raise StorageError(f"the disk failed: {self.failure}")
            # A failure calls nobody back, and is rare enough to be looked for.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(done.wait(), 0.1)

    async def stop(self) -> None:
        """Close clients, and sync. Raises StorageError if that could not be done."""
        async with self._resources:
            for listener in self._listeners:
                listener.close()
            self.node.commons.stopping = True
            try:
                async with asyncio.timeout(_LAST_SYNC_SECONDS):
                    await self.durable()  # So that publishers get the confirms they are owed.
                    await self._dismiss(
                        forced("broker forced connection closure with reason 'shutdown'")
                    )
                    await self._until(self.node.close)
            except TimeoutError:
                raise StorageError("the last changes could not be written in time") from None
            finally:
                for session in self.server.sessions:
                    session.connection.output.forget_held()
                await self._dismiss(AmqpError(Code.INTERNAL_ERROR, "the broker's disk failed"))

    async def _dismiss(self, error: AmqpError) -> None:
        server = self.server
        gone = asyncio.Event()
        server.on_empty = gone.set
        for send_off in (partial(server.close_all, error), partial(server.drop_all, str(error))):
            if server.sessions:
                send_off()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(gone.wait(), _GOODBYE_SECONDS)
