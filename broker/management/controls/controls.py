"""The test controls of one broker. They run on its loop."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import AsyncIterator, Callable

from leveret.broker.amqp.server import ClosedWithError
from leveret.broker.core.clock import SECOND
from leveret.broker.management.controls import settling
from leveret.broker.management.controls.history import History, Message, Routed, show
from leveret.broker.management.controls.report import QueueState, report, state_of
from leveret.broker.management.controls.reset import reset
from leveret.broker.management.running import Running
from leveret.broker.operations.browsing import browse_queue
from leveret.broker.operations.operations import Operations
from leveret.broker.state.alarms import MEMORY
from leveret.broker.state.vhost import VirtualHost

WAIT_SECONDS = 5  # Unless a timeout is given.
# A thousand years, which leaves every deadline within what the log can hold.
_FURTHEST_SECONDS = 1000 * 365 * 86400
_MOST_NACKS = 10**9
_POLL_SECONDS = 0.002
# The test that stops the broker is often what keeps its client from answering.
_GOODBYE_SECONDS = 0.01

Match = Callable[[Message], object]


def _check_seconds(name: str, seconds: float) -> None:
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not seconds >= 0:
        raise ValueError(f"{name} must be a number of seconds, 0 or more, not {seconds!r}")


class Controls:
    """A bad value raises ValueError, an unknown name LookupError, and a wait TimeoutError.

    Make it before the service starts.
    """

    def __init__(self, service: Running) -> None:
        self._service = service
        self._history = History()
        self._lock = asyncio.Lock()
        self._errors: deque[ClosedWithError] | None = None
        service.goodbye_seconds = _GOODBYE_SECONDS
        service.on_recovered.append(self._attach)

    def _attach(self) -> None:
        """The history and the errors go on across a restart."""
        self._service.node.context.shared.on_sent = self._history.add
        if self._errors is None:
            self._errors = self._service.server.recent_errors
        self._service.server.recent_errors = self._errors

    @contextlib.asynccontextmanager
    async def _settled(self) -> AsyncIterator[None]:
        """One control at a time, and after everything that clients did before it."""
        async with self._lock:
            if self._service.node.context.stopping:
                raise RuntimeError("the broker has been stopped")
            await settling.take_in(self._service.server)
            await settling.finish_due_work(self._service.node)
            yield

    def _vhost(self, name: str) -> VirtualHost:
        vhosts = self._service.node.vhosts
        if name not in vhosts:
            raise LookupError(f"no vhost {name!r}; there are {sorted(vhosts)}")
        return vhosts[name]

    def _require_queue(self, name: str, vhost: str) -> None:
        if name not in self._vhost(vhost).queues:
            raise LookupError(self._explained(f"there is no queue {name!r}"))

    def _explained(self, problem: str) -> str:
        return f"{problem}\n{report(self._service.server, self._history)}"

    # The clock

    async def now(self) -> float:
        node = self._service.node
        with node.turns:
            return node.clock.now / SECOND

    async def advance(self, seconds: float) -> None:
        _check_seconds("the span", seconds)
        async with self._settled():
            node = self._service.node
            if seconds > _FURTHEST_SECONDS - (node.clock.now - node.clock.real) / SECOND:
                raise ValueError("the clock cannot be moved by more than 1,000 years in all")
            await settling.advance(node, round(seconds * SECOND))

    # Looking

    async def queues(self, vhost: str) -> dict[str, QueueState]:
        async with self._settled():
            return {name: state_of(queue) for name, queue in self._vhost(vhost).queues.items()}

    async def messages(self, queue: str, vhost: str, limit: int | None) -> list[Message]:
        if limit is not None and limit < 1:
            raise ValueError(f"the limit must be 1 or more, not {limit}")
        async with self._settled():
            self._require_queue(queue, vhost)
            found = []
            async for message in self._ready(queue, vhost):
                found.append(message)
                if len(found) == limit:
                    break
            return found

    async def _ready(self, queue: str, vhost: str) -> AsyncIterator[Message]:
        operations = Operations(self._service.node, vhost, None)
        async for _, entries in browse_queue(operations, queue):
            for entry in entries:
                yield show(entry.loaded())

    async def history(self) -> list[Routed]:
        async with self._settled():
            return [record.show() for record in self._history.records]

    async def clear_history(self) -> None:
        async with self._settled():
            self._history.clear()

    async def errors(self) -> list[ClosedWithError]:
        async with self._settled():
            return list(self._service.server.recent_errors)

    async def report(self) -> str:
        async with self._settled():
            return report(self._service.server, self._history)

    # Waiting

    async def wait_for_message(
        self, queue: str, vhost: str, match: Match | None, timeout: float
    ) -> Message:
        """The history counts too, or a quick consumer would make the wait miss its message."""
        _check_seconds("the timeout", timeout)
        give_up_at = time.monotonic() + timeout
        seen = mismatches = 0
        searched_queue = False
        while True:
            async with self._settled():
                host = self._vhost(vhost)
                records, seen = self._history.since(seen), self._history.added
                for record in records:
                    if record.vhost == host.name and queue in record.queues:
                        message = show(record.message)
                        if match is None or match(message):
                            return message
                        mismatches += 1
                if not searched_queue and queue in host.queues:
                    searched_queue = True
                    async for message in self._ready(queue, vhost):
                        if match is None or match(message):
                            return message
                if time.monotonic() >= give_up_at:
                    if queue not in host.queues:
                        why = ": there is no such queue"
                    else:
                        why = f": {mismatches} did, but none matched" if mismatches else ""
                    wanted = "message" if match is None else "matching message"
                    problem = f"no {wanted} reached queue {queue!r} in {timeout:g} s{why}"
                    raise TimeoutError(self._explained(problem))
            await asyncio.sleep(_POLL_SECONDS)

    async def wait_until_empty(self, queue: str, vhost: str, timeout: float) -> None:
        """Unacknowledged messages count. A queue that is deleted meanwhile is empty."""
        _check_seconds("the timeout", timeout)
        give_up_at = time.monotonic() + timeout
        async with self._settled():
            self._require_queue(queue, vhost)
        while True:
            async with self._settled():
                found = self._vhost(vhost).queues.get(queue)
                if found is None or not (found.depth.count or found.unacked):
                    return
                if time.monotonic() >= give_up_at:
                    problem = f"queue {queue!r} was not empty after {timeout:g} s"
                    raise TimeoutError(self._explained(f"{problem}: {state_of(found)}"))
            await asyncio.sleep(_POLL_SECONDS)

    # Faults

    async def drop_connections(self) -> int:
        async with self._settled():
            server = self._service.server
            count = len(server.sessions)
            server.drop_all("a test dropped it")
            return count

    async def block_publishers(self, blocked: bool) -> None:
        async with self._settled():
            self._block(blocked)

    def _block(self, blocked: bool) -> None:
        alarms = self._service.node.alarms
        alarms.forced = {MEMORY} if blocked else set()
        with self._service.node.turns:
            alarms.check()

    async def nack_next(self, count: int) -> None:
        if type(count) is not int or not 0 <= count <= _MOST_NACKS:
            raise ValueError(f"the count must be a whole number from 0 to 10^9, not {count!r}")
        async with self._settled():
            self._service.node.context.shared.nacks_ahead = count

    async def restart(self) -> None:
        async with self._settled():
            await self._service.restart()

    async def stop(self) -> None:
        async with self._lock:
            await settling.take_in(self._service.server)
            await self._service.stop()

    async def reset(self) -> None:
        async with self._settled():
            self._block(False)
        # What blocked publishers were holding belongs to the state that is being discarded.
        async with self._settled():
            service = self._service
            service.node.context.shared.nacks_ahead = 0
            with service.node.turns:
                reset(service.node)
            await service.durable()
            self._history.clear()
            service.server.recent_errors.clear()
