"""When each queue is moved, and for how long: once through its backlog, and then perhaps on."""

import asyncio
import contextlib
import time

from leveret.broker.cli.migrate.brokers import Broker, blaming
from leveret.broker.cli.migrate.moving import PREFETCH, Carrier, Signing, Task
from leveret.broker.cli.migrate.streams import StreamCarrier
from leveret.broker.client.errors import BrokerError
from leveret.protocol.errors import Code
from leveret.protocol.tables import long_field

_BACKLOGS_AT_ONCE = 8
_FOLLOWING_PREFETCH = 50
_POLL_SECONDS = 0.25
_POLLS_PER_SECOND = 200  # For all queues together.
_TRIES = 5
# With no progress for this long, a backlog is given up.
_PATIENCE_SECONDS = 3
_BLOCKED_SECONDS = 60
_DRAIN_SECONDS = 30
# A stream's count trails by seconds, so its copy ends at a silence, or late. A short silence is
# enough only once the target has as many as the source had.
_STREAM_SILENCE_SECONDS = 1
_STREAM_SECONDS = 10
# The source's own consumers come first.
_LAST_IN_LINE = {"x-priority": long_field(-1)}


class Mover:
    def __init__(self, source: Broker, target: Broker, signing: Signing, follows: bool) -> None:
        self.tasks: set[Task] = set()
        self.stopping = asyncio.Event()
        self._source = source
        self._target = target
        self._signing = signing
        self._follows = follows
        self._slots = asyncio.Semaphore(_BACKLOGS_AT_ONCE)

    async def run(self, task: Task) -> None:
        """Sets its `problem` if it cannot be seen through."""
        if task.ready or task.is_stream:
            async with self._slots:
                await self._persist(task, False)
        if self._follows and not task.problem:
            await self._persist(task, True)
        task.waits = ""

    async def _rest(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.stopping.wait()

    async def _persist(self, task: Task, endless: bool) -> None:
        """A lost connection is tried again. A refusal is not: each try counts as a delivery."""
        failures = 0
        while not self.stopping.is_set():
            kind = StreamCarrier if task.is_stream else Carrier
            carrier, moved = kind(task, self._source, self._target, self._signing), task.moved
            try:
                await carrier.open()
                await self._carry(carrier, endless)
                return
            except BrokerError as error:
                failures = 1 if task.moved > moved else failures + 1
                is_final = error.code not in (0, Code.CONNECTION_FORCED, Code.INTERNAL_ERROR)
                if is_final or (failures > _TRIES and not self._follows):
                    task.problem, task.is_gone = str(error), error.code == Code.NOT_FOUND
                    return
                task.waits = str(error)
            finally:
                await carrier.close(_DRAIN_SECONDS)
            await self._rest(min(0.25 * 2**failures, 5))

    async def _counts(self, broker: Broker, task: Task) -> tuple[int, int]:
        try:
            return await broker.counts(task.vhost, task.name)
        except BrokerError as error:
            raise blaming(broker, error) from None

    async def _is_served_at_source(self, carrier: Carrier, consumers: int) -> bool:
        """While applications switch over, a queue stays with its consumers."""
        task = carrier.task
        if not self._follows or task.is_stream or consumers <= carrier.is_consuming:
            return False
        return not (await self._counts(self._target, task))[1]

    async def _carry(self, carrier: Carrier, endless: bool) -> None:
        task = carrier.task
        prefetch = task.prefetch(_FOLLOWING_PREFETCH if endless else PREFETCH)
        began = progressed = time.monotonic()
        polled, seen, ready, stays = 0.0, (0, task.moved), 1, False
        while not self.stopping.is_set():
            if carrier.failure is not None:
                raise carrier.failure
            now = time.monotonic()
            if seen != (carrier.received, task.moved):
                seen, progressed = (carrier.received, task.moved), now
            interval = max(_POLL_SECONDS, endless * len(self.tasks) / _POLLS_PER_SECOND)
            if now - polled >= interval:
                ready, consumers = await self._counts(self._source, task)
                stays = await self._is_served_at_source(carrier, consumers)
                polled = time.monotonic()
                task.waits = self._obstacle(carrier, stays)
                if isinstance(carrier, StreamCarrier):
                    await carrier.note_progress()
                if not endless and self._gives_up(carrier, ready, now - progressed):
                    return
                carrier.try_again()
            if isinstance(carrier, StreamCarrier):
                silence = 0 if carrier.held() else now - progressed
                is_through = silence > _STREAM_SECONDS or (
                    carrier.found + carrier.received >= task.ready
                    and (silence > _STREAM_SILENCE_SECONDS or now - began > _STREAM_SECONDS)
                )
                is_through = is_through and (not carrier.is_checking or silence > _STREAM_SECONDS)
                if is_through:
                    carrier.check_end()
            else:
                is_through = carrier.received >= task.ready or not ready
            if stays or (is_through and not endless):
                await carrier.cancel()
                if not endless and not carrier.held():
                    return
            elif task.facts.get("auto_delete"):
                # It would be deleted, with its messages, as soon as a consumer of ours had left.
                if ready and carrier.held() < prefetch:
                    ready = await carrier.get()
                    continue
            else:
                arguments = carrier.start() if isinstance(carrier, StreamCarrier) else _LAST_IN_LINE
                await carrier.consume(prefetch, arguments)
            await carrier.pause(min(interval, 1))

    def _obstacle(self, carrier: Carrier, stays: bool) -> str:
        if carrier.is_refused:
            return "the target's queue is full"
        if self._target.blocked and carrier.held():
            return f"the target blocks publishers: {self._target.blocked}"
        return "its consumers are still on the source" if stays else ""

    def _gives_up(self, carrier: Carrier, ready: int, stalled: float) -> bool:
        """With --follow it keeps the messages it holds: giving one back counts as a delivery."""
        task = carrier.task
        if stalled < _PATIENCE_SECONDS:
            return False
        if carrier.held():
            if self._follows or (not carrier.is_refused and stalled < _BLOCKED_SECONDS):
                return False
            task.problem = task.waits or "the target confirms nothing"
        elif not ready or task.is_stream:
            return False
        elif not self._follows:
            task.problem = "another consumer has it to itself"
        return True
