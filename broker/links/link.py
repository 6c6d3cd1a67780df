"""A link's life: keeps each of its two ends open, says how it stands, and stops in order."""

import asyncio
import contextlib
import hashlib
from collections.abc import Awaitable, Callable
from functools import partial
from typing import ClassVar

from leveret.broker.client.channel import TOO_LARGE
from leveret.broker.client.errors import BrokerError
from leveret.broker.core.clock import SECOND
from leveret.broker.core.timers import Timer
from leveret.broker.links.backoff import Backoff
from leveret.broker.links.ends import End
from leveret.broker.links.pump import Destination, Pump, Source
from leveret.broker.links.rewriting import Rewriter
from leveret.broker.links.runner import Runner, log
from leveret.broker.state.vhost import VirtualHost
from leveret.protocol.strings import SHORT_STRING_MAX, to_bytes
from leveret.protocol.uris import Uri

STARTING = "starting"
RUNNING = "running"
BLOCKED = "blocked"  # Both ends are there, but the destination takes nothing.
DOWN = "down"

# A link that keeps failing and recovering logs one recovery in this time, and the failure after it.
_LOG_INTERVAL = 60 * SECOND


def fitted(name: str, room: int = SHORT_STRING_MAX) -> str:
    """A name that a link makes up of others, cut to a length that AMQP can carry."""
    data = to_bytes(name)
    if len(data) <= room:
        return name
    return f"{data[: room - 17].decode(errors='ignore')} {hashlib.sha256(data).hexdigest()[:16]}"


class Side:
    def __init__(self, role: str, uris: tuple[Uri, ...]) -> None:
        self.role = role
        self.uris = uris
        self.uri = uris[0]  # The one in use, or last tried.
        self.end: End | None = None
        self.is_open = False
        self.problem = ""
        self.woken = asyncio.Event()


class Link:
    """A subclass says how each end is set up. `label` names it in the log and at other brokers."""

    # RabbitMQ's words for this kind of link.
    event_prefix: ClassVar[str]
    down_status: ClassVar[str]

    def __init__(
        self,
        runner: Runner,
        vhost: VirtualHost,
        label: str,
        maker: str | None,
        sides: tuple[Side, Side],
        rewriter: Rewriter,
        prefetch: int,
        reconnect_delay: float,
    ) -> None:
        self.runner = runner
        self.vhost = vhost
        self.label = label
        self.maker = maker
        self.source, self.destination = sides
        self.context = vhost.context
        self.pump = Pump(self.context, rewriter, prefetch, reconnect_delay, self.changed)
        self.reconnects = True
        self.outlasts_restart = True
        self.stopping = False
        self.state = STARTING
        self.reason = ""
        self.since = self.context.clock.now  # When `state` last changed.
        self._reconnect_delay = reconnect_delay
        self._tasks: list[asyncio.Task[None]] = []
        self._predecessor: asyncio.Task[None] | None = None
        self._progress = asyncio.Event()
        self._logged = ("", 0)  # The last reason that was logged, and when.
        self._owes_good_news = False
        self._good_news_from = 0  # No recovery is logged before this time.
        self._log_timer = Timer(self.context.timers, self._log)

    # What a kind of link decides

    def labels(self) -> dict[str, str]:
        """What tells it from the others of its vhost, in the metrics."""
        raise NotImplementedError

    def take_up(self) -> None:
        """Its predecessor has ended. It may be called twice."""

    async def open_source(self, end: End) -> Source:
        raise NotImplementedError

    async def open_destination(self, end: End) -> Destination:
        raise NotImplementedError

    async def tend_source(self, end: End) -> None:
        """Called when the source is open, and whenever its side is woken."""

    async def tidy(self) -> None:
        """Remove what the link has made at another broker, now that it is gone for good."""

    # Keeping the ends open

    def start(self, predecessor: asyncio.Task[None] | None) -> None:
        """Its predecessor must have let go first, or messages would overtake each other."""
        self._predecessor = predecessor
        for side, attach in ((self.destination, self._to), (self.source, self._from)):
            self._tasks.append(self.runner.spawn(self._keep(side, attach), self._hit_bug))

    async def _outlast_predecessor(self) -> None:
        if self._predecessor is not None:
            await asyncio.wait([self._predecessor])
            self._predecessor = None

    async def _from(self, end: End) -> None:
        self.pump.source = await self.open_source(end)

    async def _to(self, end: End) -> None:
        self.pump.set_destination(await self.open_destination(end), "")

    async def _keep(self, side: Side, attach: Callable[[End], Awaitable[None]]) -> None:
        await self._outlast_predecessor()
        self.take_up()
        due = asyncio.Event()
        backoff = Backoff(self.context, self._reconnect_delay, due.set)
        try:
            while not self.stopping:
                forwarded, began = self.pump.forwarded, self.context.clock.now
                failure = await self._serve(side, attach)
                if failure.code == TOO_LARGE or not self.reconnects:
                    # Each new try at a message that is too large would use up its delivery limit.
                    self._halt()
                    return
                lasted = self.context.clock.now - began > self._reconnect_delay * SECOND
                if lasted or self.pump.forwarded > forwarded:
                    backoff.reset()
                due.clear()
                backoff.start()
                await due.wait()
                while side is self.source and self.pending():
                    await self._next_change()
        finally:
            backoff.cancel()

    async def _serve(self, side: Side, attach: Callable[[End], Awaitable[None]]) -> BrokerError:
        """Returns why the side is closed again."""
        try:
            side.end = end = await self.reach(side)
        except BrokerError as failure:
            self._lost(side, failure)
            return failure
        end.on_lost = partial(self._lost, side)
        try:
            await attach(end)
            if end.failure is not None:
                self._lost(side, end.failure)  # Just before the pump was given it.
                return end.failure
            side.is_open, side.problem = True, ""
            self.pump.note_change()
            while end.failure is None:
                side.woken.clear()
                if side is self.source:
                    await self.tend_source(end)
                await side.woken.wait()
        except BrokerError as failure:
            # A copy, since the traceback refers to the end: each try would leave a cycle behind.
            end.fail(BrokerError(str(failure), failure.code))
        assert end.failure is not None
        return end.failure

    async def reach(self, side: Side) -> End:
        """The first of its URIs that answers."""
        for uri in side.uris[:-1]:
            with contextlib.suppress(BrokerError):
                side.uri = uri
                return await self.runner.reach(uri, self.maker, self.label)
        side.uri = side.uris[-1]
        return await self.runner.reach(side.uri, self.maker, self.label)

    def _lost(self, side: Side, failure: BrokerError) -> None:
        side.is_open = False
        side.woken.set()
        if not self.pump.stopped:
            side.problem = f"{side.role} {side.uri}: {failure}"
        if side is self.destination:
            self.pump.set_destination(None, side.problem)
        elif self.pump.source is not None:
            self.pump.source.close()
        self.pump.note_change()

    def check_rights(self) -> None:
        for side in (self.source, self.destination):
            if side.end is not None:
                side.end.check_rights()

    # How it stands

    @property
    def status(self) -> str:
        """`state`, as the HTTP API and the events name it."""
        return self.down_status if self.state == DOWN else self.state

    @property
    def is_stuck(self) -> bool:
        return self.state in (BLOCKED, DOWN)

    def pending(self) -> int:
        """The messages that it has taken from its source, and not yet settled there."""
        return self.pump.source.held() if self.pump.source else 0

    def changed(self) -> None:
        self._progress.set()
        pump = self.pump
        problems = [self.source.problem, self.destination.problem]
        obstacle = "" if pump.destination is None else pump.destination.obstacle()
        reason = "; ".join(filter(None, dict.fromkeys((*problems, obstacle, pump.refusal))))
        if any(problems):
            state = DOWN
        elif not (self.source.is_open and self.destination.is_open):
            state = STARTING
        else:
            state = BLOCKED if reason else RUNNING
        if (state, reason) != (self.state, self.reason) and not self.stopping:
            is_news = state != self.state
            if is_news:
                self.since = self.context.clock.now
            self.state, self.reason = state, reason
            self._log()
            if is_news:
                self._announce("status")

    def _announce(self, what: str) -> None:
        """On the event exchange."""
        facts: dict[str, object] = {"vhost": self.vhost.name, **self.labels()}
        if what == "status":
            facts["status"] = self.status
            facts |= {"reason": self.reason} if self.reason else {}
        self.home.node.registry.events.emit(f"{self.event_prefix}.{what}", None, facts)

    def _log(self) -> None:
        now, where = self.context.clock.steady, f"{self.label!r} in vhost {self.vhost.name!r}"
        last, at = self._logged
        is_news = not self._owes_good_news or now - at > _LOG_INTERVAL or not self._is_alike(last)
        if self.reason and is_news:
            self._logged, self._owes_good_news = (self.reason, now), True
            log.warning("%s is %s: %r", where, self.state, self.reason)
        elif self.state == RUNNING and (self._owes_good_news or not at):
            if now < self._good_news_from:
                self._log_timer.fire_by(self.context.clock.now + self._good_news_from - now)
                return
            self._good_news_from = now + _LOG_INTERVAL if self._owes_good_news else 0
            self._logged, self._owes_good_news = (last, at or now or 1), False
            log.info("%s is running", where)

    def _is_alike(self, logged: str) -> bool:
        """A refusal can name another routing key each time."""
        return self.reason.partition("'")[0] == logged.partition("'")[0]

    async def _next_change(self) -> None:
        self._progress.clear()
        await self._progress.wait()

    # The end

    def _hit_bug(self) -> None:
        self.source.problem = "it hit a bug in Leveret; see the broker's log"
        self._halt()

    def _halt(self) -> None:
        """It stays as it is until it is restarted."""
        self.pump.stop()
        for task in self._tasks:
            if task is not asyncio.current_task():
                task.cancel()
        for side in (self.destination, self.source):
            if side.end is not None:
                side.end.close()
        if self.pump.source is not None:
            self.pump.source.close()
        self.pump.note_change()

    def stop(self, seconds: float, for_good: bool) -> asyncio.Task[None]:
        """What is under way gets this long to be confirmed, so that it does not arrive twice."""
        if for_good:
            self._announce("removed")
        self.stopping = True
        self._log_timer.cancel()
        self.pump.prefetch = 0
        self.pump.wake()
        return self.runner.spawn(self._wind_down(seconds, for_good), self._halt)

    async def _wind_down(self, seconds: float, for_good: bool) -> None:
        pump = self.pump
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while pump.flight.count or (self.pending() and pump.room()):
                    await self._next_change()
        self._halt()
        await self._outlast_predecessor()
        if for_good:
            await self.tidy()
        for side in (self.destination, self.source):
            if side.end is not None:
                await side.end.closed()
