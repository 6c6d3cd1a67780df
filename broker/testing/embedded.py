"""`leveret.Broker`."""

import asyncio
import logging
import os
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError
from datetime import timedelta
from pathlib import Path
from typing import Any, Self, TypeVar
from urllib.parse import quote

from leveret.broker.amqp.server import ClosedWithError
from leveret.broker.core.settings import Address, Settings
from leveret.broker.management.controls.controls import WAIT_SECONDS, Controls, Match
from leveret.broker.management.controls.history import Message, Routed
from leveret.broker.management.controls.report import QueueState
from leveret.broker.runtime.service import Service
from leveret.broker.testing.thread import LoopThread

T = TypeVar("T")
Action = Callable[[Controls], Coroutine[Any, Any, T]]

_HOST = "127.0.0.1"

# Without any handler, Python prints warnings to stderr.
logging.getLogger("leveret").addHandler(logging.NullHandler())


class Broker:
    """The real broker on a free loopback port, for `with` or `async with`.

    It always runs on a thread of its own, so a blocking client or call cannot deadlock with it.
    Every method may be called from any thread, and acts after what clients have already sent.

    Args:
        data_dir: Keeps durable state in this folder, not in memory.
        definitions: A RabbitMQ definitions file or its contents, to load at the start.
        management: Also serves the HTTP API and the console, at `management_url`.
        events: Whether it has RabbitMQ's event exchange, `amq.rabbitmq.event`.
        port: The AMQP port, if not any free one.
        username: With `password`, the administrator that is created and that `url` names.
    """

    def __init__(
        self,
        *,
        data_dir: str | os.PathLike[str] | None = None,
        definitions: str | os.PathLike[str] | dict[str, Any] | None = None,
        management: bool = False,
        events: bool = False,
        port: int = 0,
        username: str = "guest",
        password: str = "guest",
    ) -> None:
        if not 0 <= port <= 65535:
            raise ValueError(f"the port must be from 0 to 65535, not {port}")
        self.clock = Clock(self)
        self._settings = Settings(
            listeners=[Address(_HOST, port)],
            management_listeners=[Address(_HOST, 0)] if management else [],
            data_dir=None if data_dir is None else Path(data_dir),
            default_user=username,
            default_pass=password,
            keep_default_user=True,
            event_exchange=events,
        )
        if definitions:
            document = definitions if isinstance(definitions, dict) else Path(definitions)
            self._settings.definitions = [document]
        self._thread: LoopThread | None = None
        self._service: Service | None = None

    # Starting and stopping

    def start(self) -> Self:
        if self._thread is not None:
            raise RuntimeError("the broker is already running")
        thread = LoopThread()
        try:
            thread.submit(self._start()).result()
        except BaseException:
            thread.close()
            raise
        self._thread = thread
        return self

    async def _start(self) -> None:
        service = Service(self._settings)
        self._controls = Controls(service)
        await service.start()
        self._service = service

    def stop(self) -> None:
        """Close the clients' connections and free everything. It does nothing if not running."""
        thread = self._thread
        if thread is not None:
            stopped = thread.submit(self._controls.stop())
            self._thread = None
            try:
                stopped.result()
            finally:
                thread.close()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    # Both take milliseconds and need nothing of the caller's loop. Having no await, they cannot be
    # cancelled halfway.

    async def __aenter__(self) -> Self:
        return self.start()

    async def __aexit__(self, *_: object) -> None:
        self.stop()

    def _running(self) -> LoopThread:
        if self._thread is None:
            raise RuntimeError("the broker is not running; use it inside 'with Broker() as broker'")
        return self._thread

    def _call(self, action: Action[T]) -> T:
        future = self._running().submit(action(self._controls))
        try:
            return future.result()
        except CancelledError:
            raise RuntimeError("the broker has been stopped") from None
        finally:
            future.cancel()  # The caller may have been interrupted.

    async def _call_async(self, action: Action[T]) -> T:
        future = self._running().submit(action(self._controls))
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            caller = asyncio.current_task()
            if caller is None or caller.cancelling():
                raise
            raise RuntimeError("the broker has been stopped") from None

    # Where it is

    def _started(self) -> Service:
        if self._service is None:
            raise RuntimeError("the broker has no address until it has been started")
        return self._service

    @property
    def host(self) -> str:
        return _HOST

    @property
    def port(self) -> int:
        return self._started().addresses[0].port

    @property
    def url(self) -> str:
        user, password = self._settings.default_user, self._settings.default_pass
        return f"amqp://{quote(user, safe='')}:{quote(password, safe='')}@{_HOST}:{self.port}/%2F"

    @property
    def management_url(self) -> str:
        if not self._settings.management_listeners:
            raise RuntimeError("the HTTP API is off; turn it on with Broker(management=True)")
        return f"http://{self._started().management_addresses[0]}"

    # Looking

    def queues(self, *, vhost: str = "/") -> dict[str, QueueState]:
        return self._call(lambda controls: controls.queues(vhost))

    def messages(self, queue: str, *, limit: int | None = None, vhost: str = "/") -> list[Message]:
        """A queue's ready messages, in the order of delivery. They stay in the queue."""
        return self._call(lambda controls: controls.messages(queue, vhost, limit))

    def history(self) -> list[Routed]:
        """What was published, dead-lettered or released, and where it went. Oldest first."""
        return self._call(Controls.history)

    def clear_history(self) -> None:
        self._call(Controls.clear_history)

    def errors(self) -> list[ClosedWithError]:
        """The latest errors with which the broker closed a channel or a connection."""
        return self._call(Controls.errors)

    def report(self) -> str:
        """The queues, the unroutable messages and the channel errors, for a person to read."""
        return self._call(Controls.report)

    # Waiting

    def wait_for_message(
        self,
        queue: str,
        match: Match | None = None,
        *,
        timeout: float = WAIT_SECONDS,
        vhost: str = "/",
    ) -> Message:
        """The first message that has reached the queue, even if it has been consumed since."""
        return self._wait(lambda c: c.wait_for_message(queue, vhost, match, timeout))

    async def wait_for_message_async(
        self,
        queue: str,
        match: Match | None = None,
        *,
        timeout: float = WAIT_SECONDS,
        vhost: str = "/",
    ) -> Message:
        """`wait_for_message`, while the caller's event loop goes on."""
        return await self._call_async(lambda c: c.wait_for_message(queue, vhost, match, timeout))

    def wait_until_empty(
        self, queue: str, *, timeout: float = WAIT_SECONDS, vhost: str = "/"
    ) -> None:
        """Until the queue has no message, ready or unacknowledged."""
        self._wait(lambda controls: controls.wait_until_empty(queue, vhost, timeout))

    async def wait_until_empty_async(
        self, queue: str, *, timeout: float = WAIT_SECONDS, vhost: str = "/"
    ) -> None:
        """`wait_until_empty`, while the caller's event loop goes on."""
        await self._call_async(lambda controls: controls.wait_until_empty(queue, vhost, timeout))

    def _wait(self, action: Action[T]) -> T:
        try:
            return self._call(action)
        except TimeoutError as error:
            # The frames of the broker's thread would only bury the explanation.
            raise TimeoutError(f"{error}{_blocking_hint()}") from None

    # Faults

    def drop_connections(self) -> int:
        """Cut every client's socket, as a network failure does. Returns how many there were."""
        return self._call(Controls.drop_connections)

    def block_publishers(self) -> None:
        """Raise a memory alarm, until `unblock_publishers`."""
        self._call(lambda controls: controls.block_publishers(True))

    def unblock_publishers(self) -> None:
        self._call(lambda controls: controls.block_publishers(False))

    def nack_next(self, count: int = 1) -> None:
        """Discard and nack the next publishes on channels in confirm mode."""
        self._call(lambda controls: controls.nack_next(count))

    def restart(self) -> None:
        """Close all connections, and come back on the same port with only what is durable."""
        self._call(Controls.restart)

    def reset(self) -> None:
        """Discard all but the loaded definitions. Connections stay open."""
        self._call(Controls.reset)


class Clock:
    """The time that TTLs, delays and queue expiry go by. It also runs on with real time."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker

    def now(self) -> float:
        """In seconds since the epoch."""
        return self._broker._call(Controls.now)

    def advance(self, seconds: float | timedelta) -> None:
        """Move forward, and return when all that this makes due has happened."""
        span = seconds.total_seconds() if isinstance(seconds, timedelta) else seconds
        self._broker._call(lambda controls: controls.advance(span))


def _blocking_hint() -> str:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return ""
    return (
        "\nThis wait blocked the running event loop, so async clients could do nothing meanwhile. "
        "Await its _async form instead."
    )
