"""A whole broker on an asyncio loop: starts its parts in order, and stops them."""

import asyncio
import contextlib
import logging
import socket
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from leveret import __version__
from leveret.broker.amqp import connection
from leveret.broker.cluster.membership import check_stands_alone
from leveret.broker.core.clock import Clock
from leveret.broker.core.settings import Address, Origin, Settings
from leveret.broker.core.turns import Halted
from leveret.broker.links.links import Links
from leveret.broker.management.running import HTTP_KINDS, Cluster, Kind, Port, Process
from leveret.broker.operations.administration import Administration
from leveret.broker.runtime.host import total_memory
from leveret.broker.runtime.listeners import BACKLOG, Acceptor
from leveret.broker.runtime.polling import Poller
from leveret.broker.runtime.ports import Caller, Ports
from leveret.broker.runtime.servers import Servers
from leveret.broker.sessions.output import Flusher
from leveret.broker.sessions.session import forced
from leveret.broker.sessions.sessions import Sessions
from leveret.broker.state.alarms import ClusterDatabase
from leveret.broker.state.node import Node
from leveret.protocol.errors import AmqpError, Code
from leveret.storage.copies import claim_backup
from leveret.storage.disk import Disk, LocalDisk
from leveret.storage.errors import Deposed, StorageError
from leveret.storage.memory_disk import MemoryDisk
from leveret.storage.recovery import Recovery

if TYPE_CHECKING:
    from leveret.broker.controls.controls import Controls
    from leveret.broker.management.calls import Endpoint
    from leveret.broker.management.web import Web

COMPILED = not str(connection.__file__).endswith(".py")

_GOODBYE_SECONDS = 1
_LAST_SYNC_SECONDS = 20

log = logging.getLogger("leveret.startup")


def _last_words(failure: Exception | None) -> AmqpError:
    if isinstance(failure, Deposed):
        return forced("another node of the cluster takes over")
    why = "see the broker's log" if isinstance(failure, Halted) else "the broker's disk failed"
    return AmqpError(Code.INTERNAL_ERROR, why)


class Service:
    """`start` raises StorageError, ListenError, SetupError or, for invalid definitions, AmqpError.

    It leaves nothing open if it does.
    """

    node: Node
    sessions: Sessions
    links: Links

    def __init__(
        self,
        settings: Settings,
        disk: Disk | None = None,
        now: Callable[[], float] = time.time,
        ports: Ports | None = None,
    ) -> None:
        self.settings = settings
        self._ports = ports or Ports(settings)
        self.ports = self._ports.all
        self.read_certificates = self._ports.read_certificates
        self.cluster: Cluster | None = None
        self.process: Process | None = None
        self.failure: Exception | None = None  # Of the disk, or of a turn.
        self._awaiting: set[asyncio.Event] = set()  # Each is set at a failure, if not before.
        self.stop_requested = asyncio.Event()
        self._disk = disk
        self._now = now
        self._web: Web | None = None
        self._changing = asyncio.Lock()  # A stop waits for a restart to end.
        self._listeners = contextlib.AsyncExitStack()
        self._running = contextlib.ExitStack()  # The node and its sessions.
        self._resources = contextlib.AsyncExitStack()
        self.goodbye_seconds: float = _GOODBYE_SECONDS
        self.on_recovered: list[Callable[[], None]] = []
        self.controls: Controls | None = None
        if settings.testing:
            from leveret.broker.controls import controls

            self.controls = controls.Controls(self)

    def _control_endpoints(self) -> "list[Endpoint]":
        if self.controls is None:
            return []
        from leveret.broker.controls.endpoints import endpoints_for

        return endpoints_for(self.controls)

    def addresses_of(self, kind: Kind, tls: bool = False) -> list[Address]:
        return [p.address for p in self.ports if p.kind == kind and (p.secured is not None) == tls]

    @property
    def addresses(self) -> list[Address]:
        return self.addresses_of("amqp")

    @property
    def management_addresses(self) -> list[Address]:
        return self.addresses_of("management")

    async def start(self) -> None:
        async with contextlib.AsyncExitStack() as resources:
            await self._start(resources)
            self._resources = resources.pop_all()

    async def _start(self, resources: contextlib.AsyncExitStack) -> None:
        folder = self.settings.data_dir
        self._ports.bind(resources)
        disk = self._disk = self._disk or (LocalDisk(folder) if folder else MemoryDisk())
        resources.callback(disk.close)
        check_stands_alone(disk)
        claim_backup(disk)
        resources.enter_context(self._running)
        await resources.enter_async_context(self._listeners)
        await self._recover(disk, Clock(self._now))
        how = "compiled" if COMPILED else "interpreted, which is several times slower"
        log.info("Leveret %s, running %s", __version__, how)
        log.info("data: %s", disk.path("") if folder else "in memory, lost at exit")
        await self._listen(resources)

    async def _recover(
        self,
        disk: Disk,
        clock: Clock,
        recovery: Recovery | None = None,
        database: ClusterDatabase | None = None,
    ) -> None:
        loop = asyncio.get_running_loop()
        try:
            memory = self.settings.total_memory_bytes or total_memory()
            self.node = node = Node(
                self.settings, loop, clock, disk, memory, self._failed, recovery, database
            )
        except OSError as error:
            raise StorageError(
                f"cannot use data folder {disk.path('')}: {error.strerror}"
            ) from error
        self._running.callback(self.node.release)
        node.logins.chain.start()
        poller = Poller(node.turns, node.store, self.settings.busy_poll_microseconds or 0)
        self.sessions = Sessions(node, Flusher(node.turns, poller, self.may_deliver))
        self.sessions.suspended = "the broker is starting"
        self._running.callback(self.sessions.release)
        self.links = Links(node, self.sessions.flusher)
        self._running.callback(self.links.release)
        self._servers = Servers(self.sessions)
        if any(port.secured for port in self.ports):
            from leveret.broker.runtime.tls import certificate_name

            self.sessions.certificate_name = partial(certificate_name, self.settings)
        for callback in self.on_recovered:
            callback()
        self.seed()
        await self.durable()
        while node.is_finishing_commits():
            await asyncio.sleep(0.01)
            await self.durable()
        self.links.start()
        self._servers.start()
        await self.durable()
        self.sessions.suspended = ""

    def may_deliver(self) -> bool:
        """Whether no other node can be serving this broker's queues. A single node always may."""
        return True

    def connect(self, origin: Origin | None = None) -> connection.Connection:
        return connection.Connection(self.sessions, origin)

    def seed(self) -> None:
        """Add the defaults to a blank node, and import the definitions in the settings."""
        if self.settings.definitions:
            from leveret.broker.definitions.seeding import seed

            seed(self.node)
        else:
            Administration(self.node).seed()

    async def _listen(self, resources: contextlib.AsyncExitStack) -> None:
        """HTTP opens after AMQP, so that an answer there means that clients can connect."""
        loop = asyncio.get_running_loop()
        for port in list(self.ports):
            if not self._ports.listen(port):
                continue
            until = resources if port.kind in HTTP_KINDS else self._listeners
            factory = self._factory(resources, port.kind, None)
            if port.secured or self._ports.is_proxied(port):
                acceptor = Acceptor(port.socket, partial(self._take, resources, port))
                until.push_async_callback(acceptor.close)
            else:
                server = await loop.create_server(factory, sock=port.socket, backlog=BACKLOG)
                until.callback(server.close)
        if control := self._ports.control_socket(resources):
            factory = self._factory(resources, "control", None)
            resources.callback((await loop.create_unix_server(factory, sock=control)).close)

    def protocol_for(self, kind: Kind, origin: Origin | None) -> asyncio.Protocol:
        return self._factory(self._resources, kind, origin)()

    def _factory(
        self,
        resources: contextlib.AsyncExitStack,
        kind: Kind,
        origin: Origin | None,
    ) -> Callable[[], asyncio.Protocol]:
        if kind not in HTTP_KINDS:
            return lambda: self._servers.connect(kind, origin)
        if self._web is None:
            from leveret.broker.management.web import Web

            self._web = Web(self, self._control_endpoints)
            resources.push_async_callback(self._web.close)
        return self._web.protocol_factory(kind, origin)

    async def _take(
        self, resources: contextlib.AsyncExitStack, port: Port, client: socket.socket
    ) -> None:
        if caller := await self._ports.receive(port, client):
            await self._serve(resources, caller)

    async def _serve(self, resources: contextlib.AsyncExitStack, caller: Caller) -> None:
        factory = self._factory(resources, caller.kind, caller.origin)
        if not caller.tls:
            with contextlib.suppress(OSError):
                await asyncio.get_running_loop().connect_accepted_socket(factory, caller.socket)
            return
        from leveret.broker.runtime.tls import shake_hands

        context = self._ports.context(caller.kind)
        assert context is not None
        seconds = self._ports.handshake_seconds(caller.kind)
        await shake_hands(caller.socket, str(caller), factory, context, seconds)

    def _failed(self, error: Exception) -> None:
        self.failure = error
        self.stop_requested.set()
        for woken in self._awaiting:
            woken.set()

    async def durable(self) -> None:
        """Wait until all changes so far are on the disk. Raises StorageError if it has failed."""
        for vhost in list(self.node.vhosts.values()):
            if vhost.policies.is_applying():
                await self._until(vhost.policies.on_applied.add)
        await self._until(self.links.when_settled)
        await self._until(self.node.store.when_durable)

    async def _until(self, register: Callable[[Callable[[], None]], None]) -> None:
        is_done, woken = False, asyncio.Event()

        def done() -> None:
            nonlocal is_done
            is_done = True
            woken.set()

        register(done)
        while not is_done:
            if isinstance(self.failure, Halted | AmqpError | Deposed):
                raise self.failure
            if self.failure:
                raise StorageError(f"the disk failed: {self.failure}")
            woken.clear()
            self._awaiting.add(woken)
            try:
                await woken.wait()
            finally:
                self._awaiting.discard(woken)

    async def stop(self) -> None:
        """Close clients, and sync. Raises StorageError if that could not be done."""
        async with self._changing, self._resources:
            await self._listeners.aclose()
            await self._wind_down()

    async def restart(self) -> None:
        """Stop the node and recover it from its disk, on the same ports."""
        assert self._disk is not None
        async with self._changing:
            try:
                await self._wind_down()
                self.sessions.drop_all("the broker is restarting")
                self._running.close()
                await self._recover(self._disk, self.node.clock.continued())
            except (StorageError, AmqpError) as error:
                self._running.close()  # Otherwise half of an invalid import would be written.
                self._failed(error)
                raise

    async def _wind_down(self) -> None:
        self.node.context.shared.stopping = True
        try:
            async with asyncio.timeout(_LAST_SYNC_SECONDS):
                await self.links.stop(0 if self.failure else _GOODBYE_SECONDS)
                await self.durable()  # So that publishers get the confirms they are owed.
                await self._dismiss(
                    forced("broker forced connection closure with reason 'shutdown'")
                )
                await self._until(self.node.close)
        except TimeoutError:
            raise StorageError("the last changes could not be written in time") from None
        finally:
            for session in self.sessions.all:
                session.wire.output.forget_held()
            await self._dismiss(_last_words(self.failure))

    async def _dismiss(self, error: AmqpError) -> None:
        sessions = self.sessions
        gone = asyncio.Event()
        sessions.on_empty = gone.set
        close, drop = partial(sessions.close_all, error), partial(sessions.drop_all, str(error))
        for send_off in (close, drop):
            if sessions.all:
                send_off()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(self.goodbye_seconds):
                        await gone.wait()
