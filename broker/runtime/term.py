"""The broker that a cluster's leader runs for one term."""

import asyncio
import contextlib
import socket
import time
from collections.abc import Callable
from typing import Literal

from leveret.broker.core.clock import Clock
from leveret.broker.core.settings import Origin, Settings
from leveret.broker.management.running import Kind
from leveret.broker.runtime.ports import Ports
from leveret.broker.runtime.service import Service
from leveret.broker.state.alarms import Cause
from leveret.storage.disk import Disk
from leveret.storage.recovery import Recovery


class TermService(Service):
    """The node listens for it, and gives it each client's socket."""

    def __init__(
        self,
        settings: Settings,
        ports: Ports,
        disk: Disk,
        recovery: Recovery,
        has_lease: Callable[[], bool],
        now: Callable[[], float] = time.time,
    ) -> None:
        super().__init__(settings, disk, now, ports)
        self._recovery = recovery
        self._has_lease = has_lease

    def may_deliver(self) -> bool:
        return self._has_lease()

    async def _start(self, resources: contextlib.AsyncExitStack) -> None:
        assert self._disk is not None
        resources.enter_context(self._running)
        await self._recover(self._disk, Clock(self._now), self._recovery, self)

    def follow_lease(self) -> None:
        """Without it another node may be leading, so nothing is taken in or delivered."""
        if hasattr(self, "sessions"):
            with self.node.turns:
                self.sessions.flusher.release_deliveries()

    def outage(self) -> Cause | None:
        lapse = Cause("database_unreachable", "the cluster's database cannot be reached")
        return None if self._has_lease() else lapse

    def commit_delay(self) -> Cause | None:
        return None

    def fail(self, error: Exception) -> None:
        self.node.store.fail(error) if hasattr(self, "node") else self._failed(error)

    async def serve(
        self,
        client: socket.socket,
        kind: Kind | Literal["control"],
        tls: bool,
        origin: Origin | None,
    ) -> None:
        factory = self._factory(self._resources, kind, origin)
        if tls and kind != "control":
            await self._serve_tls(kind, factory, client, origin)
        else:
            await asyncio.get_running_loop().connect_accepted_socket(factory, client)
