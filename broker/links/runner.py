"""What all the links of one broker share."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any
from weakref import WeakSet, WeakValueDictionary

from leveret.broker.client.client import Client
from leveret.broker.core.coroutines import InTurns
from leveret.broker.links.ends import End, LocalEnd, RemoteEnd
from leveret.broker.state.node import Node
from leveret.protocol.uris import Uri

# Handshakes under way with one address. Thousands at once would stall both brokers.
_DIALLED_TOGETHER = 16

log = logging.getLogger("leveret.links")


class Runner:
    """`may_send` says whether this node still leads its cluster."""

    def __init__(self, node: Node, may_send: Callable[[], bool]) -> None:
        self.node = node
        self.tasks: set[asyncio.Task[None]] = set()
        self._may_send = may_send
        self._clients: WeakSet[Client] = WeakSet()
        self._slots: WeakValueDictionary[tuple[str, int], asyncio.Semaphore] = WeakValueDictionary()

    def spawn(
        self, work: Coroutine[Any, Any, None], on_bug: Callable[[], None]
    ) -> asyncio.Task[None]:
        """It runs in turns."""

        async def run() -> None:
            try:
                await InTurns(lambda: self.node.turns, work, ())
            except Exception:
                log.exception("a link hit a bug in Leveret")
                with self.node.turns:
                    on_bug()

        def forget(task: asyncio.Task[None]) -> None:
            self.tasks.discard(task)
            work.close()  # It may have been cancelled before it began.

        task = asyncio.create_task(run())
        self.tasks.add(task)
        task.add_done_callback(forget)
        return task

    async def reach(self, uri: Uri, maker: str | None, name: str) -> End:
        """Raises BrokerError."""
        if not uri.host:
            return LocalEnd(self.node, uri, maker)
        client = Client(uri, self.node.turns, self._may_send, self.node.settings.max_message_size)
        self._clients.add(client)
        try:
            async with self._slots.setdefault(
                (uri.host, uri.port), asyncio.Semaphore(_DIALLED_TOGETHER)
            ):
                await client.open(name)
        except BaseException:
            client.abort()
            raise
        return RemoteEnd(client)

    def release(self) -> None:
        for task in self.tasks:
            task.cancel()
        for client in list(self._clients):
            client.abort()
