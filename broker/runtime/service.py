"""A whole broker on an asyncio loop: starts its parts in order, and stops them."""

import asyncio
import contextlib
import logging
import socket
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, cast

from leveret import __version__
from leveret.broker.amqp import connection
from leveret.broker.amqp.server import Server
from leveret.broker.amqp.session import forced
from leveret.broker.config.places import CONTROL_SOCKET
from leveret.broker.core.clock import Clock
from leveret.broker.core.settings import Address, Listener, Settings, Tls
from leveret.broker.core.turns import Halted
from leveret.broker.management.running import Kind, Port, Process
from leveret.broker.operations.administration import Administration
from leveret.broker.runtime import listeners
from leveret.broker.runtime.host import total_memory
from leveret.broker.runtime.listeners import ListenError
from leveret.broker.runtime.polling import Poller
from leveret.broker.state.node import Node
from leveret.protocol.errors import AmqpError, Code
from leveret.storage.disk import Disk, LocalDisk
from leveret.storage.errors import StorageError
from leveret.storage.memory_disk import MemoryDisk

if TYPE_CHECKING:
    from leveret.broker.management.controls.controls import Controls
    from leveret.broker.runtime.certificates import Renewable

COMPILED = not str(connection.__file__).endswith(".py")

_GOODBYE_SECONDS = 1
_LAST_SYNC_SECONDS = 20

log = logging.getLogger("leveret.startup")


def _listeners_in(settings: Settings) -> list[tuple[Kind, list[Address], list[Listener]]]:
    return [
        ("amqp", settings.listeners, settings.tls_listeners),
        ("management", settings.management_listeners, settings.management_tls_listeners),
        ("metrics", settings.metrics_listeners, settings.metrics_tls_listeners),
    ]


class Service:
    """`start` raises StorageError, ListenError or, for invalid definitions, AmqpError.

    It leaves nothing open if it does.
    """

    node: Node
    server: Server

    def __init__(
        self, settings: Settings, disk: Disk | None = None, now: Callable[[], float] = time.time
    ) -> None:
        self.settings = settings
        self.ports: list[Port] = []
        self.process: Process | None = None
        self.failure: Exception | None = None  # Of the disk, or of a turn.
        self.stop_requested = asyncio.Event()
        self._disk = disk
        self._now = now
        self._certificates: dict[Kind, Renewable] = {}  # The listeners of one kind share theirs.
        self._changing = asyncio.Lock()  # A stop waits for a restart to end.
        self._listeners = contextlib.AsyncExitStack()
        self._running = contextlib.ExitStack()  # The node and the server.
        self._resources = contextlib.AsyncExitStack()
        self.goodbye_seconds: float = _GOODBYE_SECONDS
        self.on_recovered: list[Callable[[], None]] = []
        self.controls: Controls | None = None
        if settings.testing:
            from leveret.broker.management.controls import controls

            self.controls = controls.Controls(self)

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
        self._bind_all(resources)
        disk = self._disk = self._disk or (LocalDisk(folder) if folder else MemoryDisk())
        resources.callback(disk.close)
        resources.enter_context(self._running)
        await resources.enter_async_context(self._listeners)
        await self._recover(disk, Clock(self._now))
        how = "compiled" if COMPILED else "interpreted, which is several times slower"
        log.info("Leveret %s, running %s", __version__, how)
        log.info("data: %s", disk.path("") if folder else "in memory, lost at exit")
        await self._listen(resources)

    def _bind_all(self, resources: contextlib.AsyncExitStack) -> None:
        for kind, plain, secured in _listeners_in(self.settings):
            for address, tls in secured:
                self._bind(resources, kind, address, self._watched(resources, kind, tls))
            for address in plain:
                try:
                    self._bind(resources, kind, address, None)
                except ListenError as error:
                    self._do_without(kind, error)

    def _do_without(self, kind: Kind, error: ListenError) -> None:
        if kind != "management" or not self.settings.management_is_optional:
            raise error
        log.warning("%s; going on without the HTTP API: set --management-port", error)

    def _bind(
        self,
        resources: contextlib.AsyncExitStack,
        kind: Kind,
        address: Address,
        secured: "Renewable | None",
    ) -> None:
        for bound in listeners.bind(address):
            resources.enter_context(bound)
            self.ports.append(Port(kind, listeners.address_of(bound), bound, secured))

    def _watched(self, resources: contextlib.AsyncExitStack, kind: Kind, tls: Tls) -> "Renewable":
        if kind not in self._certificates:
            from leveret.broker.runtime.certificates import Renewable

            self._certificates[kind] = Renewable(tls)
            resources.callback(asyncio.create_task(self._certificates[kind].watch()).cancel)
        return self._certificates[kind]

    async def read_certificates(self, settings: Settings) -> Callable[[], None]:
        """Raises ListenError. What it returns puts them to use on the ports that are open."""
        from leveret.broker.runtime.certificates import Certificates

        named = {kind: secured[0].tls for kind, _, secured in _listeners_in(settings) if secured}
        fresh = [
            (held, await asyncio.to_thread(Certificates, named.get(kind, held.current.tls)))
            for kind, held in self._certificates.items()
        ]

        def use() -> None:
            for held, certificates in fresh:
                held.current = certificates

        return use

    async def _recover(self, disk: Disk, clock: Clock) -> None:
        loop = asyncio.get_running_loop()
        try:
            memory = self.settings.total_memory_bytes or total_memory()
            self.node = node = Node(self.settings, loop, clock, disk, memory, self._failed)
        except OSError as error:
            raise StorageError(
                f"cannot use data folder {disk.path('')}: {error.strerror}"
            ) from error
        self._running.callback(self.node.release)
        poller = Poller(node.turns, node.store, self.settings.busy_poll_microseconds or 0)
        self.server = Server(node, poller)
        self.server.suspended = "the broker is starting"
        self._running.callback(self.server.release)
        if self.settings.tls_listeners:
            from leveret.broker.runtime.tls import certificate_name

            self.server.certificate_name = partial(certificate_name, self.settings)
        for callback in self.on_recovered:
            callback()
        self.seed()
        await self.durable()
        while node.is_finishing_commits():
            await asyncio.sleep(0.01)
            await self.durable()
        self.server.suspended = ""

    def seed(self) -> None:
        """Add the defaults to a blank node, and import the definitions in the settings."""
        if self.settings.definitions:
            from leveret.broker.definitions.seeding import seed

            seed(self.node)
        else:
            Administration(self.node).seed()

    async def _listen(self, resources: contextlib.AsyncExitStack) -> None:
        """HTTP opens after AMQP, so that an answer there means that clients can connect."""
        for port in self.ports:
            if port.kind == "amqp":
                listeners.listen(port.socket)
                await self._serve_amqp(port)
                kind = "TLS (SSL)" if port.secured else "TCP"
                log.info("started %s listener on %s", kind, port.address)
        http_ports = [(port.kind, port) for port in self.ports if port.kind != "amqp"]
        if not http_ports and not self.settings.data_dir:
            return
        from leveret.broker.management.web import Web

        control = self._control_socket(resources)
        web = Web(self, self.controls)
        resources.push_async_callback(web.close)
        for http_kind, port in http_ports:
            try:
                listeners.listen(port.socket)
            except ListenError as error:
                self._do_without(port.kind, error)
                self.ports.remove(port)
                continue
            if port.secured:
                factory = web.protocol_factory(http_kind)
                self._serve_tls(resources, port, factory, self.settings.handshake_timeout_ms)
            else:
                await web.serve(port.socket, http_kind)
            kind = f"{port.kind} TLS" if port.secured else port.kind
            log.info("started %s listener on %s", kind, port.address)
        if control:
            await web.serve(control, "control")

    def _control_socket(self, resources: contextlib.AsyncExitStack) -> socket.socket | None:
        if not self.settings.data_dir:
            return None
        path = self.settings.data_dir.absolute() / CONTROL_SOCKET
        try:
            return resources.enter_context(listeners.private_socket(path))
        except OSError as error:
            # Folders that are shared with a virtual machine often cannot hold a socket.
            log.warning("cannot make %s (%s): 'leveret ctl' needs --url", path, error.strerror)
            return None

    def _connect(self) -> asyncio.Protocol:
        return cast(asyncio.Protocol, self.server.connect())

    async def _serve_amqp(self, port: Port) -> None:
        if port.secured is None:
            listener = await asyncio.get_running_loop().create_server(
                self._connect, sock=port.socket, backlog=listeners.BACKLOG
            )
            self._listeners.callback(listener.close)
        else:
            timeout_ms = self.settings.tls_handshake_timeout_ms
            self._serve_tls(self._listeners, port, self._connect, timeout_ms)

    def _serve_tls(
        self,
        until: contextlib.AsyncExitStack,
        port: Port,
        factory: Callable[[], asyncio.Protocol],
        timeout_ms: int,
    ) -> None:
        from leveret.broker.runtime.tls import TlsListener

        held = self._certificates[port.kind]
        listener = TlsListener(
            port.socket, lambda: held.current.context, factory, timeout_ms / 1000
        )
        until.push_async_callback(listener.close)

    def _failed(self, error: Exception) -> None:
        self.failure = error
        self.stop_requested.set()

    async def durable(self) -> None:
        """Wait until all changes so far are on the disk. Raises StorageError if it has failed."""
        for vhost in list(self.node.vhosts.values()):
            if vhost.is_applying_policies():
                await self._until(vhost.on_policies_applied.add)
        await self._until(self.node.store.when_durable)

    async def _until(self, register: Callable[[Callable[[], None]], None]) -> None:
        done = asyncio.Event()
        register(done.set)
        while not done.is_set():
            if isinstance(self.failure, Halted | AmqpError):
                raise self.failure
            if self.failure:
                raise StorageError(f"the disk failed: {self.failure}")
            # A failure calls nobody back, and is rare enough to be looked for.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(done.wait(), 0.1)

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
                self.server.drop_all("the broker is restarting")
                self._running.close()
                clock = Clock(self._now)
                clock.shift(self.node.clock.now - self.node.clock.real)
                await self._recover(self._disk, clock)
            except (StorageError, AmqpError) as error:
                self._running.close()  # Or half of an invalid import would be written.
                self._failed(error)
                raise

    async def _wind_down(self) -> None:
        self.node.context.stopping = True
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
            why = (
                "see the broker's log"
                if isinstance(self.failure, Halted)
                else "the broker's disk failed"
            )
            await self._dismiss(AmqpError(Code.INTERNAL_ERROR, why))

    async def _dismiss(self, error: AmqpError) -> None:
        server = self.server
        gone = asyncio.Event()
        server.on_empty = gone.set
        for send_off in (partial(server.close_all, error), partial(server.drop_all, str(error))):
            if server.sessions:
                send_off()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(gone.wait(), self.goodbye_seconds)
