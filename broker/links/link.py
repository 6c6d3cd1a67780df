"""A link's life: keeps each of its two ends open, says how it stands, and stops in order."""

import asyncio
import contextlib
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import ClassVar

from leveret.broker.access.makers import name_of
from leveret.broker.client.channel import TOO_LARGE
from leveret.broker.client.errors import BrokerError
from leveret.broker.core.clock import SECOND
from leveret.broker.core.counters import UNROUTABLE
from leveret.broker.core.intake import make_message
from leveret.broker.core.message import Message
from leveret.broker.core.waits import Wait
from leveret.broker.lanes import dropped
from leveret.broker.lanes.dropped import DropSource
from leveret.broker.links.backlog import Backlog
from leveret.broker.links.backoff import Backoff
from leveret.broker.links.ends import End, QueueState
from leveret.broker.links.link_log import LinkLog
from leveret.broker.links.local_end import LocalEnd
from leveret.broker.links.own_names import OwnNames
from leveret.broker.links.pump import Destination, Pump, Source
from leveret.broker.links.rewriting import Rewriter
from leveret.broker.links.runner import Runner, log
from leveret.broker.operations.audit import counted
from leveret.broker.operations.link_rights import LinkRights
from leveret.broker.routing.hops import Stop
from leveret.broker.routing.router import LINK
from leveret.broker.routing.tap import DROPPED
from leveret.broker.state.records import ParameterRecord
from leveret.broker.state.vhost import VirtualHost
from leveret.protocol.errors import AmqpError, Code
from leveret.protocol.properties import Summary
from leveret.protocol.strings import address_exchange
from leveret.protocol.uris import Uri
from leveret.storage.records import NEVER

STARTING = "starting"
RUNNING = "running"
BLOCKED = "blocked"  # Both ends are there, but messages do not move.
DOWN = "down"

# A link that reads an exchange renews its bindings after each `reconnect-delay`, within these.
_TENDING_SECONDS = (1, 60)
_SILENT = "it does not answer"


class Side:
    def __init__(self, role: str, uris: tuple[Uri, ...], rights: LinkRights) -> None:
        self.role = role
        self.uris = uris
        self.rights = rights
        self.uri = uris[0]  # The one in use, or last tried.
        self.tags = rights.tags  # Its makers' tags when it was last opened.
        self.end: End | None = None
        self.is_open = False
        self.problem = ""  # Why it is not open.
        self.notice = ""  # Why nothing can come through it, though it is open.
        self.woken = asyncio.Event()
        self.declares_from = 0  # When it may declare a missing queue. NEVER once it has had one.

    def says(self, what: object) -> str:
        return f"{self.role} {self.uri}: {what}"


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
        parameter: ParameterRecord,
        sides: tuple[Side, Side],
        rewriter: Rewriter,
        prefetch: int,
        reconnect_delay: float,
    ) -> None:
        self.runner = runner
        self.vhost = vhost
        self.label = label
        self.maker = name_of(parameter.user)
        self.own_names = OwnNames(runner.node, vhost, parameter)
        self.source, self.destination = sides
        self.context = context = vhost.context
        self.pump = Pump(context, rewriter, prefetch, reconnect_delay, self.changed)
        self.pump.on_stray = self._set_aside
        self.backlog = Backlog(runner)
        self.reconnects = True
        self.outlasts_restart = True
        self.reads_exchange = False  # Through a queue of its own, at its source.
        self.stopping = False
        self.state = STARTING
        self.reason = ""
        self.since = context.clock.now  # When `state` last changed.
        self._reconnect_delay = reconnect_delay
        self._tasks: list[asyncio.Task[None]] = []
        self._predecessor: asyncio.Task[None] | None = None
        self._replaced: Link | None = None  # An earlier link, whose own queue may be elsewhere.
        self._source_stop: Stop | None = None  # Where its source was last open.
        self._has_left_some = False  # The source may not yet count all that has come back to it.
        self._progress = asyncio.Event()
        self._waits = {side: Wait(context.waits, "link", self.pump.note_change) for side in sides}
        self._log = LinkLog(context, f"{label!r} in vhost {vhost.name!r}")
        self._unroutable = 0

    # What a kind of link decides

    @abstractmethod
    def labels(self) -> dict[str, str]:
        """What tells it from the others of its vhost, in the metrics."""

    def take_up(self) -> None:
        """Called, perhaps twice, once the link that this one replaces has ended."""

    @abstractmethod
    async def open_source(self, end: End) -> Source: ...

    @abstractmethod
    async def open_destination(self, end: End) -> Destination: ...

    async def tend_source(self, end: End, is_routine: bool) -> None:
        """Called whenever the open source's side is woken, and every few seconds as a routine."""

    async def unbind_own_queue(self, end: End) -> str | None:
        """Make its own queue at the source take nothing more, and return that queue's name."""
        return None

    # Keeping the ends open

    def start(self, predecessor: asyncio.Task[None] | None) -> None:
        """The predecessor must have let go first, or messages would overtake each other."""
        self._predecessor = predecessor
        for side, attach in ((self.destination, self._to), (self.source, self._from)):
            self._tasks.append(self.runner.spawn(self._keep(side, attach), self._hit_bug))

    def replace(self, old: "Link") -> None:
        """Both read an exchange. A new URI may lead to the same broker, so only dialling it tells
        whether the old link's queue is this one's, or must be tidied away.
        """
        self.own_names.was_open = old.own_names.was_open
        self._replaced = old if old._source_stop is not None else old._replaced
        if self._replaced is None and str(old.source.uri) not in map(str, self.source.uris):
            log.warning(
                "%r has a new URI, and may have left a queue at %s", self.label, old.source.uri
            )

    async def _outlast_predecessor(self) -> None:
        if self._predecessor is not None:
            await asyncio.wait([self._predecessor])
            self._predecessor = None

    async def _from(self, end: End) -> None:
        self.pump.source = await self.open_source(end)
        self._source_stop = end.stop
        old, self._replaced = self._replaced, None
        if old is not None and old._source_stop and not old._source_stop.is_at(end.stop):
            self.runner.spawn(old._tidy(), lambda: None)

    async def _to(self, end: End) -> None:
        self.pump.set_destination(await self.open_destination(end), "")

    async def _keep(self, side: Side, attach: Callable[[End], Awaitable[None]]) -> None:
        with self._awaiting(side):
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
                while side is self.source and self.pump.held():
                    await self._next_change()
        finally:
            backoff.cancel()

    @contextlib.contextmanager
    def _awaiting(self, side: Side) -> Iterator[None]:
        self._waits[side].begin(side.says(_SILENT))
        try:
            yield
        finally:
            self._waits[side].end()

    async def ensure_queue(
        self, side: Side, name: str, declare: Callable[[], Awaitable[QueueState]]
    ) -> QueueState:
        """Whoever deletes a link's queue gets `reconnect-delay` to declare it in their own way."""
        assert side.end is not None
        if (queue := await side.end.queue_if_any(name)) is None:
            now = self.context.clock.now
            side.declares_from = min(side.declares_from, now + int(self._reconnect_delay * SECOND))
            if self.reconnects and now < side.declares_from:
                raise BrokerError(f"queue '{name}' is gone", Code.NOT_FOUND)
            queue = await declare()
        side.declares_from = NEVER
        return queue

    async def pause(self, side: Side, seconds: float) -> None:
        """While a side is being opened. That time is not its broker's to answer for."""
        self._waits[side].end()
        await asyncio.sleep(seconds)
        self._waits[side].begin(side.says(_SILENT))

    async def _serve(self, side: Side, attach: Callable[[End], Awaitable[None]]) -> BrokerError:
        """Returns why the side is closed again."""
        try:
            with self._awaiting(side):
                side.end = end = await self._reach(side)
        except BrokerError as failure:
            self._lost(side, failure)
            return failure
        end.on_lost = partial(self._lost, side)
        watch = self.runner.spawn(self._watch_tags(side, end), self._hit_bug) if side.tags else None
        try:
            with self._awaiting(side):
                await attach(end)
            if end.failure is not None:
                self._lost(side, end.failure)  # Just before the pump was given it.
                return end.failure
            side.is_open, side.problem = True, ""
            self.pump.note_change()
            await self._tend(side, end)
        except BrokerError as failure:
            # A copy, since the traceback refers to the end: each try would leave a cycle behind.
            end.fail(BrokerError(str(failure), failure.code))
        finally:
            if watch is not None:
                watch.cancel()
        assert end.failure is not None
        return end.failure

    async def _watch_tags(self, side: Side, end: End) -> None:
        """The end is opened anew when they change, which checks all that rests on them."""
        while side.rights.tags == side.tags:
            await asyncio.sleep(self.runner.node.logins.chain.review_period / SECOND)
            await side.rights.confirm_tags()
        end.fail(BrokerError("the tags of a user who made this link have changed"))

    async def _tend(self, side: Side, end: End) -> None:
        """Until the end fails. Nobody is told when an exchange goes with its bindings."""
        is_tended = side is self.source and self.reads_exchange
        seconds = min(max(self._reconnect_delay, _TENDING_SECONDS[0]), _TENDING_SECONDS[1])
        is_routine = False
        while end.failure is None:
            side.woken.clear()
            if is_tended and not self.stopping and not (is_routine and end.is_held()):
                with self._awaiting(side):
                    await self.tend_source(end, is_routine)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds if is_tended else None):
                    await side.woken.wait()
            is_routine = not side.woken.is_set()

    async def _reach(self, side: Side) -> End:
        """The first of its URIs that answers."""
        await side.rights.confirm_tags()
        side.tags = side.rights.tags
        reach = partial(self.runner.reach, rights=side.rights, name=self.label)
        for uri in side.uris[:-1]:
            with contextlib.suppress(BrokerError):
                side.uri = uri
                return await reach(uri, on_unroutable=self._list_unroutable)
        side.uri = side.uris[-1]
        return await reach(side.uri, on_unroutable=self._list_unroutable)

    def _list_unroutable(self, message: Message, size: int) -> None:
        router = self.vhost.router
        router.strand(message, LINK, DROPPED, UNROUTABLE, router.exchange_losses, self.maker or "")
        router.unroutable[-1].size = size

    def _set_aside(self, came: Message) -> None:
        """Under the exchange that had no route for it or, if that is elsewhere, under this link."""
        end, rewriter, summary = self.destination.end, self.pump.rewriter, Summary()
        address, header = rewriter.address(came), rewriter.header(came, False)
        vhost, source = self.vhost, DropSource(dropped.LINK, self.label)
        if isinstance(end, LocalEnd):
            vhost = end.operations.vhost
            source = DropSource(dropped.EXCHANGE, address_exchange(address))
        # A broker checks a message's properties before it finds that there is no route.
        with contextlib.suppress(AmqpError):
            summary.read(header)
            message = make_message(address, header, summary, came.body, came.stored_at)
            if not vhost.is_being_deleted:
                vhost.router.dropped.add(source, UNROUTABLE, message, dropped.DEFAULT_KEEP)

    def _lost(self, side: Side, failure: BrokerError) -> None:
        side.is_open, side.notice = False, ""
        side.woken.set()
        if not self.pump.stopped:
            side.problem = side.says(failure)
        if side is self.destination:
            self.pump.set_destination(None, side.problem)
        elif self.pump.source is not None:
            self.pump.source.close()
        self.pump.note_change()

    def sides(self) -> tuple[Side, Side]:
        return self.source, self.destination

    def check_rights(self) -> None:
        for side in self.sides():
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

    def changed(self) -> None:
        self._progress.set()
        if self.pump.unroutable != self._unroutable:
            self.runner.unroutable += self.pump.unroutable - self._unroutable
            self._unroutable = self.pump.unroutable
            self._log.note_unroutable(self._unroutable)
        sides = self.sides()
        silences = [wait.cause for wait in self._waits.values() if wait.is_overdue]
        causes = [side.problem or side.notice for side in sides] + self.pump.trouble()
        reason = "; ".join(filter(None, dict.fromkeys(causes))) or "; ".join(silences)
        if all(side.is_open for side in sides):
            state = BLOCKED if reason else RUNNING
        else:
            state = DOWN if silences or any(side.problem for side in sides) else STARTING
        if (state, reason) != (self.state, self.reason) and not self.stopping:
            is_news = state != self.state
            if is_news:
                self.since = self.context.clock.now
            self.state, self.reason = state, reason
            self._log.note(state, reason, state == RUNNING)
            if is_news:
                self._announce("status")

    def _announce(self, what: str) -> None:
        """On the event exchange."""
        facts: dict[str, object] = {"vhost": self.vhost.name, **self.labels()}
        if what == "status":
            facts["status"] = self.status
            facts |= {"reason": self.reason} if self.reason else {}
        self.runner.node.registry.events.emit(f"{self.event_prefix}.{what}", None, facts)

    async def _next_change(self) -> None:
        self._progress.clear()
        await self._progress.wait()

    # The end

    def _hit_bug(self) -> None:
        self.source.problem = "it hit a bug in Leveret; see the broker's log"
        self.source.is_open = False
        self._halt()

    def _halt(self) -> None:
        """The link stays as it is until it is restarted."""
        pump = self.pump
        pump.stop()
        if pump.source is not None and (pump.held() or pump.source.is_fetching()):
            self._has_left_some = True
        for task in self._tasks:
            if task is not asyncio.current_task():
                task.cancel()
        for side in (self.destination, self.source):
            if side.end is not None:
                side.end.close()
        if pump.source is not None:
            pump.source.close()
        pump.note_change()

    def stop(self, seconds: float, is_removed: bool, tidies: bool) -> asyncio.Task[None]:
        """What is under way gets this long to be confirmed, so that it does not arrive twice.

        A link `tidies` unless another link will go on with its own queue.
        """
        if is_removed:
            self._announce("removed")
        self.stopping = True
        self._log.close()
        self.pump.prefetch = 0
        self.pump.wake()
        return self.runner.spawn(self._wind_down(seconds, tidies), self._halt)

    async def _wind_down(self, seconds: float, tidies: bool) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.pump.is_draining():
                    await self._next_change()
        self._halt()
        await self._outlast_predecessor()
        for side in (self.destination, self.source):
            if side.end is not None:
                await side.end.closed()
        for link in (self, self._replaced):
            if tidies and link is not None:
                await link._tidy()

    async def _tidy(self) -> None:
        """The link's own queue takes nothing more, and goes only if it is empty."""
        if not self.reads_exchange:
            return
        end = None
        try:
            end = await self._reach(self.source)
            name = await self.unbind_own_queue(end)
            queue = None if name is None else await end.queue_if_any(name)
            if queue is None:
                return
            if queue.ready or queue.unacked or queue.consumers or self._has_left_some:
                left = counted(queue.ready) if queue.ready else "its messages"
                log.warning("%r has left %s in queue %r at %s", self.label, left, name, end.uri)
            else:
                await end.delete_queue(queue.name)
        except BrokerError as error:
            where = self.source.uri
            log.warning("%r may have left its own queue at %s: %r", self.label, where, str(error))
        finally:
            if end is not None:
                end.close()
