"""One node of a cluster on an asyncio loop. It listens all its life, whichever node leads."""

import asyncio
import contextlib
import logging
import os
import socket
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from leveret import __version__
from leveret.broker.cluster.database import ClusterError, NodeStatus
from leveret.broker.cluster.member import Member, is_running
from leveret.broker.core.settings import Address, Settings
from leveret.broker.management.running import STANDBY_REQUESTS, Port, Process, Standing
from leveret.broker.management.web import StandbyWeb
from leveret.broker.runtime import listeners
from leveret.broker.runtime.dispatcher import Dispatcher
from leveret.broker.runtime.listeners import Acceptor, first_request
from leveret.broker.runtime.ports import Ports
from leveret.broker.runtime.term import TermService
from leveret.storage.copies import claim_backup
from leveret.storage.disk import MEMBERSHIP, Disk, LocalDisk
from leveret.storage.errors import StorageError
from leveret.storage.recovery import Recovery

if TYPE_CHECKING:
    from leveret.broker.cluster.postgres import Postgres

# Unlike the monotonic clock, this one goes on while the machine is suspended.
_LEASE_CLOCK = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)

log = logging.getLogger("leveret.cluster")


def connector(url: str, cluster: str) -> "Callable[[], Postgres]":
    try:
        from leveret.broker.cluster.postgres import Postgres
    except ImportError:
        raise ClusterError("a cluster needs psycopg: pip install 'leveret[cluster]'") from None
    return partial(Postgres, url, cluster)


class ClusterNode:
    """`start` and `stop` raise as those of `Service` do."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.process: Process | None = None
        self.stop_requested = asyncio.Event()
        self.on_recovered: list[Callable[[], None]] = []
        self._ports = Ports(settings)
        self.read_certificates = self._ports.read_certificates
        self._resources = contextlib.AsyncExitStack()
        self._acceptors: list[Acceptor] = []
        self._life: asyncio.Task[None] | None = None
        self._started_at = time.time()

    @property
    def service(self) -> TermService | None:
        return self._dispatcher.service

    async def start(self) -> None:
        """It has joined by then, unless it was told to stop first."""
        async with contextlib.AsyncExitStack() as resources:
            try:
                await self._start(resources)
            except OSError as error:
                raise StorageError(f"cannot use {error.filename}: {error.strerror}") from error
            self._resources = resources.pop_all()

    async def _start(self, resources: contextlib.AsyncExitStack) -> None:
        settings = self.settings
        assert settings.cluster_url is not None and settings.data_dir is not None
        connect = connector(settings.cluster_url, settings.cluster_name)
        self._ports.bind(resources)
        disk = self._disk = resources.enter_context(
            contextlib.closing(LocalDisk(settings.data_dir))
        )
        claim_backup(disk)
        log.info(
            "Leveret %s, as node '%s' of cluster '%s'; data: %s",
            *(__version__, settings.node_name, settings.cluster_name, disk.path("")),
        )
        clock = partial(time.clock_gettime, _LEASE_CLOCK)
        member = self._member = Member(
            settings.cluster_name, settings.node_name, disk, connect, clock, self._make_service
        )
        resources.push_async_callback(member.close)
        self._web = StandbyWeb(self)
        resources.push_async_callback(self._web.close)
        self._dispatcher = Dispatcher(member, self._ports)
        resources.push_async_callback(self._dispatcher.close)
        member.on_change = self._dispatcher.follow_member
        member.on_current = self._note_current
        member.report = self._report
        stopper = asyncio.create_task(self.stop_requested.wait())
        stopper.add_done_callback(lambda _: self._begin_to_stop())
        resources.callback(stopper.cancel)
        await member.join()
        host = settings.cluster_host or await member.ask(lambda database: database.own_host())
        if self.stop_requested.is_set():
            return
        self._listen_to_nodes(resources, host)
        self._life = asyncio.create_task(member.run())
        self._life.add_done_callback(lambda _: self.stop_requested.set())
        await self._await_a_leader()
        if self._life.done():
            await self._life
        self._listen(resources)

    async def _await_a_leader(self) -> None:
        """So that an open port means that clients are served, as with a single node."""
        while not self.stop_requested.is_set():
            leader = self._member.leader
            if self.service or (leader and leader.name != self.settings.node_name):
                return
            await asyncio.sleep(0.01)

    def _listen_to_nodes(self, resources: contextlib.AsyncExitStack, host: str) -> None:
        for sock in listeners.bind(Address(host, self.settings.cluster_port)):
            listeners.listen(resources.enter_context(sock))
            resources.push_async_callback(Acceptor(sock, self._dispatcher.take_node).close)
            self._member.address = str(Address(host, listeners.address_of(sock).port))
        log.info("started cluster listener on %s", self._member.address)

    def _listen(self, resources: contextlib.AsyncExitStack) -> None:
        for port in list(self._ports.all):
            if self._ports.listen(port):
                self._acceptors.append(Acceptor(port.socket, partial(self._take_client, port)))
                resources.push_async_callback(self._acceptors[-1].close)
        if control := self._ports.control_socket(resources):
            listeners.listen(control)
            resources.push_async_callback(Acceptor(control, self._take_operator).close)

    def _begin_to_stop(self) -> None:
        for acceptor in self._acceptors:
            acceptor.stop_accepting()
        self._member.stop()

    async def stop(self) -> None:
        async with self._resources:
            self.stop_requested.set()
            if self._life is not None:
                await self._life

    def _make_service(
        self, disk: Disk, recovery: Recovery, has_lease: Callable[[], bool]
    ) -> TermService:
        service = TermService(self.settings, self._ports, disk, recovery, has_lease)
        service.process, service.cluster = self.process, self
        service.on_recovered += self.on_recovered
        return service

    def _note_current(self, seconds_ago: float) -> None:
        """A backup reads from the file's time how recent the folder is."""
        with contextlib.suppress(OSError):
            os.utime(self._disk.path(MEMBERSHIP), (time.time() - seconds_ago,) * 2)

    # Clients

    async def _take_client(self, port: Port, client: socket.socket) -> None:
        if port.kind != "metrics" or self.service:
            await self._dispatcher.take_client(port.kind, port.secured is not None, client)
            return
        factory = self._web.protocol_factory(port.kind, None)
        context = self._ports.context(port.kind) if port.secured else None
        with contextlib.suppress(OSError):
            await asyncio.get_running_loop().connect_accepted_socket(factory, client, ssl=context)

    async def _take_operator(self, client: socket.socket) -> None:
        with contextlib.suppress(OSError):
            if self.service or await first_request(client) not in STANDBY_REQUESTS:
                await self._dispatcher.take_client("control", False, client)
            else:
                factory = self._web.protocol_factory("control", None)
                await asyncio.get_running_loop().connect_accepted_socket(factory, client)

    def own_standing(self) -> Standing:
        member = self._member
        return Standing(
            member.name, "standby", True, member.behind_seconds(), member.behind_bytes, "", {}
        )

    # What the HTTP API asks

    def _report(self) -> dict[str, Any]:
        uptime = round(1000 * (time.time() - self._started_at))
        return {"leveret_version": __version__, "os_pid": str(os.getpid()), "uptime": uptime}

    def standings(self) -> list[Standing]:
        view, name = self._member.view, self._member.name
        others = [_standing(node) for node in (view.nodes if view else []) if node.name != name]
        return sorted([Standing(name, "leader", True, 0, 0, "", self._report()), *others])

    def hand_over(self, heir: str) -> None:
        self._member.hand_over(heir)

    async def look_again(self) -> None:
        await self._member.look_again()

    async def forget(self, node: str) -> None:
        await self._member.forget(node)


def _standing(node: NodeStatus) -> Standing:
    report = dict(node.report)
    seconds, size = report.pop("behind_seconds"), report.pop("behind_bytes")
    if not is_running(node):
        return Standing(node.name, "standby", False, None, None, "", {})
    return Standing(node.name, "standby", True, seconds, size, "", report)
