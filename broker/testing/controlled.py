"""The controls that a `Broker` and each of its virtual hosts have."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError, Future
from datetime import timedelta
from typing import Any, TypeVar

from leveret.broker.controls.controls import QUIET_SECONDS, WAIT_SECONDS, Controls, Match
from leveret.broker.controls.errors import ClosedWithError
from leveret.broker.controls.history import Message, Routed
from leveret.broker.controls.report import QueueState

T = TypeVar("T")
Action = Callable[[Controls], Coroutine[Any, Any, T]]


class Controlled(ABC):
    """Every method may be called from any thread, and acts after what clients have already sent."""

    def __init__(self, vhost: str | None) -> None:
        self.clock = Clock(self)
        self._vhost = vhost  # None for the whole broker.

    @abstractmethod
    def _submit(self, action: Action[T]) -> Future[T]:
        """Start it on the broker's thread."""

    def _call(self, action: Action[T]) -> T:
        future = self._submit(action)
        try:
            return future.result()
        except CancelledError:
            raise RuntimeError("the broker has been stopped") from None
        finally:
            future.cancel()  # The caller may have been interrupted.

    async def _call_async(self, action: Action[T]) -> T:
        future = self._submit(action)
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            caller = asyncio.current_task()
            if caller is None or caller.cancelling():
                raise
            raise RuntimeError("the broker has been stopped") from None

    def _or_own(self, vhost: str | None) -> str:
        if self._vhost is not None and vhost not in (None, self._vhost):
            raise ValueError(f"these are the controls of vhost {self._vhost!r}, not of {vhost!r}")
        return (self._vhost or "/") if vhost is None else vhost

    # Looking

    def queues(self, *, vhost: str | None = None) -> dict[str, QueueState]:
        return self._call(lambda controls: controls.queues(self._or_own(vhost)))

    def messages(
        self, queue: str, *, limit: int | None = None, vhost: str | None = None
    ) -> list[Message]:
        """A queue's ready messages, in the order of delivery. They stay in the queue."""
        return self._call(lambda controls: controls.messages(queue, self._or_own(vhost), limit))

    def history(self) -> list[Routed]:
        """What was published, dead-lettered or released, and where it went. Oldest first."""
        return self._call(lambda controls: controls.history(self._vhost))

    def clear_history(self) -> None:
        self._call(lambda controls: controls.clear_history(self._vhost))

    def errors(self) -> list[ClosedWithError]:
        """The latest errors with which the broker closed a channel or a connection."""
        return self._call(lambda controls: controls.errors(self._vhost))

    def report(self) -> str:
        """The queues, the unroutable messages and the channel errors, for a person to read."""
        return self._call(lambda controls: controls.report(self._vhost))

    # Waiting

    def wait_for_message(
        self,
        queue: str,
        match: Match | None = None,
        *,
        timeout: float = WAIT_SECONDS,
        vhost: str | None = None,
    ) -> Message:
        """The first message that has reached the queue, even if it has been consumed since."""
        return self._wait(lambda c: c.wait_for_message(queue, self._or_own(vhost), match, timeout))

    async def wait_for_message_async(
        self,
        queue: str,
        match: Match | None = None,
        *,
        timeout: float = WAIT_SECONDS,
        vhost: str | None = None,
    ) -> Message:
        """`wait_for_message`, while the caller's event loop goes on."""
        return await self._call_async(
            lambda c: c.wait_for_message(queue, self._or_own(vhost), match, timeout)
        )

    def wait_until_empty(
        self, queue: str, *, timeout: float = WAIT_SECONDS, vhost: str | None = None
    ) -> None:
        """Until the queue has no message, ready or unacknowledged."""
        self._wait(lambda controls: controls.wait_until_empty(queue, self._or_own(vhost), timeout))

    async def wait_until_empty_async(
        self, queue: str, *, timeout: float = WAIT_SECONDS, vhost: str | None = None
    ) -> None:
        """`wait_until_empty`, while the caller's event loop goes on."""
        await self._call_async(
            lambda controls: controls.wait_until_empty(queue, self._or_own(vhost), timeout)
        )

    def _wait(self, action: Action[T]) -> T:
        try:
            return self._call(action)
        except TimeoutError as error:
            # The frames of the broker's thread would only bury the explanation.
            raise TimeoutError(f"{error}{_blocking_hint()}") from None

    # Faults

    def drop_connections(self) -> int:
        """Cut every client's socket, as a network failure does. Returns how many there were."""
        return self._call(lambda controls: controls.drop_connections(self._vhost))

    def block_publishers(self) -> None:
        """Block them as a memory alarm does, until `unblock_publishers`."""
        self._call(lambda controls: controls.block_publishers(True, self._vhost))

    def unblock_publishers(self) -> None:
        self._call(lambda controls: controls.block_publishers(False, self._vhost))

    def nack_next(self, count: int = 1) -> None:
        """Discard and nack the next publishes on channels in confirm mode."""
        self._call(lambda controls: controls.nack_next(count, self._vhost))

    def reset(self) -> None:
        """Discard all but the loaded definitions. Connections stay open."""
        self._call(lambda controls: controls.reset(self._vhost))


class Clock:
    """The time that TTLs, delays and queue expiry go by. It also runs on with real time."""

    def __init__(self, owner: Controlled) -> None:
        self._owner = owner

    def now(self) -> float:
        """In seconds since the epoch."""
        return self._owner._call(lambda controls: controls.now(self._owner._vhost))

    def advance(self, seconds: float | timedelta) -> None:
        """Move forward, and return when all that this makes due has happened in the broker."""
        self._owner._call(lambda controls: controls.advance(_span(seconds), self._owner._vhost))

    def run_for(
        self,
        seconds: float | timedelta,
        *,
        timeout: float = WAIT_SECONDS,
        quiet: float = QUIET_SECONDS,
    ) -> None:
        """Move forward, and at each deadline on the way let the connected consumers answer.

        Args:
            timeout: The real seconds that they have at each deadline. Then TimeoutError says who
                holds what.
            quiet: The real seconds that it still waits after a delivery or an answer, for a
                consumer that acknowledges first and publishes afterwards, or acknowledges nothing.
        """
        self._owner._wait(self._running_for(seconds, timeout, quiet))

    async def run_for_async(
        self,
        seconds: float | timedelta,
        *,
        timeout: float = WAIT_SECONDS,
        quiet: float = QUIET_SECONDS,
    ) -> None:
        """`run_for`, while the caller's event loop goes on."""
        await self._owner._call_async(self._running_for(seconds, timeout, quiet))

    def _running_for(
        self, seconds: float | timedelta, timeout: float, quiet: float
    ) -> Action[None]:
        return lambda controls: controls.run_for(_span(seconds), self._owner._vhost, timeout, quiet)


def _span(seconds: float | timedelta) -> float:
    return seconds.total_seconds() if isinstance(seconds, timedelta) else seconds


def _blocking_hint() -> str:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return ""
    return (
        "\nThis wait blocked the running event loop, so async clients could do nothing meanwhile. "
        "Await its _async form instead."
    )
