"""The test controls of one broker. They run on its loop."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable

from leveret.broker.access.principal import OPERATOR
from leveret.broker.controls import settling
from leveret.broker.controls.consumers import Answers, holders
from leveret.broker.controls.errors import ClosedWithError, Errors
from leveret.broker.controls.history import History, Message, Routed, show
from leveret.broker.controls.report import QueueState, report, state_of
from leveret.broker.controls.reset import reset
from leveret.broker.controls.scope import Scope
from leveret.broker.controls.vhosts import add_copy, reset_vhost
from leveret.broker.core.clock import SECOND
from leveret.broker.management.running import Running
from leveret.broker.operations.administration import Administration
from leveret.broker.operations.browsing import browse_queue
from leveret.broker.operations.operations import Operations
from leveret.broker.state.alarms import MEMORY
from leveret.broker.state.vhost import VirtualHost

WAIT_SECONDS = 5  # Unless a timeout is given.
QUIET_SECONDS = 0.05  # For what a consumer does after its answer, unless told otherwise.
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

    Where `vhost` may be None, that means the whole broker. Make it before the service starts.
    """

    def __init__(self, service: Running) -> None:
        self._service = service
        self._history = History()
        self._lock = asyncio.Lock()
        self._errors = Errors()
        service.goodbye_seconds = _GOODBYE_SECONDS
        service.settings.keeps_history = True
        service.on_recovered.append(self._attach)

    def _attach(self) -> None:
        """The history and the errors go on across a restart."""
        self._service.node.context.shared.on_sent = self._history.add
        self._service.sessions.on_error = self._errors.add

    def _scope(self, vhost: str | None) -> Scope:
        return Scope(self._service.sessions, vhost)

    @contextlib.asynccontextmanager
    async def _alone(self) -> AsyncIterator[None]:
        async with self._lock:
            if self._service.node.context.stopping:
                raise RuntimeError("the broker has been stopped")
            yield

    @contextlib.asynccontextmanager
    async def _settled(self, vhost: str | None) -> AsyncIterator[Scope]:
        """One control at a time, and after everything that its clients did before it."""
        async with self._alone():
            scope = self._scope(vhost)
            await settling.take_in(scope)
            await settling.finish_due_work(scope)
            yield self._scope(vhost)  # The vhost may have been deleted meanwhile.

    def _vhost(self, name: str) -> VirtualHost:
        [vhost] = self._scope(name).vhosts()
        return vhost

    def _require_queue(self, name: str, vhost: str) -> None:
        if name not in self._vhost(vhost).queues:
            raise LookupError(self._explained(f"there is no queue {name!r}", vhost))

    def _explained(self, problem: str, vhost: str | None) -> str:
        return f"{problem}\n{report(self._scope(vhost), self._history, self._errors)}"

    # The clock

    async def now(self, vhost: str | None) -> float:
        scope = self._scope(vhost)
        with scope.node.turns:
            return scope.clock.now / SECOND

    async def advance(self, seconds: float, vhost: str | None) -> None:
        """The clock stops at every timer, so that each link of a chain starts at its own time."""
        async with self._settled(vhost) as scope:
            left = _span(scope, seconds)
            while left:
                left -= settling.shift(scope, left)
                await settling.finish_due_work(scope)

    async def run_for(
        self, seconds: float, vhost: str | None, timeout: float, quiet: float
    ) -> None:
        """`advance`, but consumers answer at each stop. Other controls work while it waits."""
        _check_seconds("the timeout", timeout)
        _check_seconds("the quiet time", quiet)
        left = whole = _span(self._scope(vhost), seconds)
        answers = Answers(timeout, quiet)
        while True:
            async with self._settled(vhost) as scope:
                if answers.are_in(scope):
                    if not left:
                        return
                    left -= settling.shift(scope, left)
                    await settling.finish_due_work(scope)
                    answers.expect()
                    continue
                if answers.are_late():
                    moved = (whole - left) / SECOND
                    lines = [
                        f"the clock stopped after {moved:.1f} s of {seconds:g} s, "
                        f"since consumers were not done within {timeout:g} s:",
                        *(holders(scope) or ["none holds a message, but deliveries keep coming"]),
                    ]
                    raise TimeoutError(self._explained("\n  ".join(lines), vhost))
            await asyncio.sleep(_POLL_SECONDS)

    # Looking. A look at a queue first lets the whole broker settle, since a link may feed it.

    async def queues(self, vhost: str) -> dict[str, QueueState]:
        async with self._settled(None):
            return {name: state_of(queue) for name, queue in self._vhost(vhost).queues.items()}

    async def messages(self, queue: str, vhost: str, limit: int | None) -> list[Message]:
        if limit is not None and limit < 1:
            raise ValueError(f"the limit must be 1 or more, not {limit}")
        async with self._settled(None):
            self._require_queue(queue, vhost)
            found = []
            async for message in self._ready(queue, vhost):
                found.append(message)
                if len(found) == limit:
                    break
            return found

    async def _ready(self, queue: str, vhost: str) -> AsyncIterator[Message]:
        operations = Operations(self._service.node, vhost, OPERATOR)
        async for _, entries in browse_queue(operations, queue):
            for entry in entries:
                yield show(entry.loaded())

    async def history(self, vhost: str | None) -> list[Routed]:
        async with self._settled(vhost):
            return [record.show() for record in self._history.of(vhost)]

    async def clear_history(self, vhost: str | None) -> None:
        async with self._settled(vhost):
            self._history.clear(vhost)

    async def errors(self, vhost: str | None) -> list[ClosedWithError]:
        async with self._settled(vhost):
            return self._errors.of(vhost)

    async def report(self, vhost: str | None) -> str:
        async with self._settled(vhost) as scope:
            return report(scope, self._history, self._errors)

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
            async with self._settled(None):
                host = self._vhost(vhost)
                records, seen = self._history.since(vhost, seen), self._history.added
                for record in records:
                    if queue in record.queues:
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
                    raise TimeoutError(self._explained(problem, vhost))
            await asyncio.sleep(_POLL_SECONDS)

    async def wait_until_empty(self, queue: str, vhost: str, timeout: float) -> None:
        """Unacknowledged and retrying messages count. A queue deleted meanwhile is empty."""
        _check_seconds("the timeout", timeout)
        give_up_at = time.monotonic() + timeout
        async with self._settled(None):
            self._require_queue(queue, vhost)
        while True:
            async with self._settled(None):
                found = self._vhost(vhost).queues.get(queue)
                if found is None or not (found.waiting_count() or found.unacked):
                    return
                if time.monotonic() >= give_up_at:
                    problem = f"queue {queue!r} was not empty after {timeout:g} s"
                    raise TimeoutError(self._explained(f"{problem}: {state_of(found)}", vhost))
            await asyncio.sleep(_POLL_SECONDS)

    # Faults

    async def drop_connections(self, vhost: str | None) -> int:
        async with self._settled(vhost) as scope:
            sessions = scope.sessions()
            with scope.node.turns:
                for session in sessions:
                    session.drop("a test dropped it")
            return len(sessions)

    async def block_publishers(self, blocked: bool, vhost: str | None) -> None:
        async with self._settled(vhost) as scope:
            _block(scope, blocked)

    async def nack_next(self, count: int, vhost: str | None) -> None:
        if type(count) is not int or not 0 <= count <= _MOST_NACKS:
            raise ValueError(f"the count must be a whole number from 0 to 10^9, not {count!r}")
        async with self._settled(vhost) as scope:
            if scope.vhost is None:
                scope.node.context.shared.nacks_ahead = count
            else:
                scope.vhost.context.nacks_ahead = count

    async def restart(self) -> None:
        async with self._settled(None):
            await self._service.restart()

    async def stop(self) -> None:
        async with self._lock:
            await settling.take_in(self._scope(None))
            await self._service.stop()

    async def reset(self, vhost: str | None) -> None:
        async with self._settled(vhost) as scope:
            _end_faults(scope)
        # What blocked publishers were holding belongs to the state that is being discarded.
        async with self._settled(vhost) as scope:
            if scope.vhost is None:
                reset(scope.node)
            else:
                reset_vhost(scope.node, scope.vhost)
            await self._forget(vhost)

    async def _forget(self, vhost: str | None) -> None:
        await self._service.durable()
        self._history.clear(vhost)
        self._errors.clear(vhost)

    # A vhost for one test

    async def add_vhost(self, like: str | None, user: str | None) -> str:
        """Returns its name."""
        async with self._alone():
            name = add_copy(self._service.node, like, user)
            await self._service.durable()
            return name

    async def delete_vhost(self, vhost: str) -> None:
        async with self._settled(vhost) as scope:
            with scope.node.turns:
                Administration(scope.node).delete_vhost(vhost)
            await self._forget(vhost)


def _span(scope: Scope, seconds: float) -> int:
    """In microseconds."""
    _check_seconds("the span", seconds)
    furthest = max([scope.clock.now, *(each.context.clock.now for each in scope.vhosts())])
    if seconds > _FURTHEST_SECONDS - (furthest - scope.node.clock.real) / SECOND:
        raise ValueError("the clock cannot be moved by more than 1,000 years in all")
    return round(seconds * SECOND)


def _block(scope: Scope, blocked: bool) -> None:
    alarms = scope.node.alarms
    with scope.node.turns:
        if scope.vhost is None:
            alarms.forced = {MEMORY} if blocked else set()
            alarms.check()
        elif scope.vhost.blocked != blocked:
            scope.vhost.blocked = blocked
            alarms.announce()


def _end_faults(scope: Scope) -> None:
    for vhost in scope.vhosts():
        vhost.context.nacks_ahead = 0
        _block(Scope(scope.connections, vhost.name), False)
    if scope.vhost is None:
        scope.node.context.shared.nacks_ahead = 0
        _block(scope, False)
