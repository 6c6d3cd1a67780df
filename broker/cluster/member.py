"""One node's life in a cluster: it joins, stands by, leads for a term, and stands by again.

It knows nothing of sockets, so the crash simulation runs it as it is.
"""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Callable
from typing import Any, Protocol

from leveret.broker.cluster import joining
from leveret.broker.cluster.database import (
    LEASE_SECONDS,
    ClusterError,
    Database,
    Deposed,
    Fence,
    Leader,
    NodeStatus,
    Term,
    Unavailable,
    View,
)
from leveret.broker.cluster.follower import Follower
from leveret.broker.cluster.lease import Lease
from leveret.broker.cluster.membership import write_membership
from leveret.broker.cluster.mirror import Mirror
from leveret.broker.cluster.work import pause, work
from leveret.storage.disk import Disk
from leveret.storage.errors import is_disk_full
from leveret.storage.recovery import Recovery, recover

_LOOK_SECONDS = 0.1
_LEADER_LOOKS_SECONDS = 0.25
# A node that has not been heard of for this long counts as down.
SILENT_SECONDS = 1.5
# How long the leader, or its heir, is given before others try: after the database was away, and
# after a handover.
_GRACE_SECONDS = 1.5
# A leader that has hung up on us, and has missed this much of its renewals, is dead.
_MISSED_SECONDS = 0.5
_GOODBYE_SECONDS = 2

log = logging.getLogger("leveret.cluster")


class Broker(Protocol):
    """What serves clients for one term."""

    stop_requested: asyncio.Event  # Also set when it has failed.

    async def start(self) -> None: ...

    def follow_lease(self) -> None:
        """The lease may have lapsed, or have been renewed."""

    def fail(self, error: Exception) -> None: ...

    async def stop(self) -> None:
        """Raises what it has failed with."""


class Member:
    """`make_broker` gets the term's disk, its recovered log, and whether the lease is held."""

    def __init__(
        self,
        cluster: str,
        name: str,
        disk: Disk,
        connect: Callable[[], Database],
        clock: Callable[[], float],
        make_broker: Callable[[Disk, Recovery, Callable[[], bool]], Broker],
    ) -> None:
        self.name = name
        self.address = ""
        self.report: Callable[[], dict[str, Any]] = dict  # What the other nodes are told of it.
        self.view: View | None = None  # The latest.
        self.leader: Leader | None = None  # As far as this node knows. It may be this one.
        self.broker: Broker | None = None  # While it serves.
        self.on_change: Callable[[], None] = lambda: None  # Of `leader` or `broker`.
        # Told how long ago the folder was as the database had it.
        self.on_current: Callable[[float], None] = lambda seconds_ago: None
        self.behind_bytes = 0
        self._cluster = cluster
        self._disk = disk
        self._connect = connect
        self._clock = clock
        self._make_broker = make_broker
        self._process = secrets.randbits(62)
        self._database = connect()
        self._worker = disk.worker(asyncio.get_running_loop(), "cluster")
        self._wake = asyncio.Event()
        self._current_at = clock()
        self._in_touch_since: float | None = None
        self._trouble = ""
        self._own_token = 0  # Of the last term that it asked for.
        self._hung_up: tuple[Term, bool] | None = None
        self._heir: str | None = None
        self._recovering: Mirror | None = None
        self._stopping = False

    # What others tell it

    def stop(self) -> None:
        """A leader hands over first."""
        self._stopping = True
        self._wake.set()
        asyncio.get_running_loop().call_later(_GOODBYE_SECONDS, self._stop_waiting)

    def _stop_waiting(self) -> None:
        self._database.abort()
        if self._recovering is not None:
            self._recovering.end()

    def hand_over(self, heir: str) -> None:
        self._heir = heir
        self._wake.set()

    def leader_hung_up(self, term: Term, is_gone: bool) -> None:
        """It `is_gone` if its machine says that nothing listens there any more."""
        self._hung_up = term, is_gone
        self._wake.set()

    def leader_answers(self) -> None:
        self._hung_up = None

    def hear_of(self, leader: Leader) -> None:
        """From another node, since this one may be cut off from the database."""
        if self.leader is not None and leader.term.epoch > self.leader.term.epoch:
            self._set_leader(leader)
            self._wake.set()

    async def forget(self, node: str) -> None:
        await work(self._worker, self._database.forget, node)
        await self.look_again()

    async def look_again(self) -> None:
        self.view = await work(self._worker, self._database.look, self._status()) or self.view

    def behind_seconds(self) -> float:
        return 0 if self.broker else self._clock() - self._current_at

    # Its life

    async def ask(self, job: Callable[..., Any], *arguments: Any) -> Any:
        """Run `job(database, *arguments)` until the database answers. None if stopped first."""
        while not self._stopping:
            try:
                return await work(self._worker, job, self._database, *arguments)
            except Unavailable as error:
                self._note_trouble(f"cannot reach the database: {error}")
                await pause(self._wake, 5 * _LOOK_SECONDS)
        return None

    async def join(self) -> None:
        """Raises ClusterError."""
        for warning in await self.ask(lambda database: database.set_up()) or []:
            log.warning("%s", warning)
        while not self._stopping and not await self.ask(self._join):
            self._note_trouble("another node is still seeding the cluster")
            await pause(self._wake, 5 * _LOOK_SECONDS)
        await self._await_namesake()

    def _join(self, database: Database) -> bool:
        if membership := joining.join(self._disk, database, self._cluster):
            self._follower = Follower(self._disk, membership)
            self._check(database.look(None))
        return membership is not None

    async def _await_namesake(self) -> None:
        """A node with this node's name may be its last run, which has died a moment ago."""
        for _ in range(round(3 * SILENT_SECONDS / _LOOK_SECONDS)):
            view = await self.ask(lambda database: database.look(None))
            if not (
                view and any(node.name == self.name and is_running(node) for node in view.nodes)
            ):
                return
            await pause(self._wake, _LOOK_SECONDS)
        raise ClusterError(f"a node named '{self.name}' is running in this cluster already")

    async def run(self) -> None:
        """After `join`, until `stop`. Raises StorageError, or AmqpError for invalid definitions."""
        while not self._stopping:
            try:
                is_current = await self._follow()
                if is_current and (asked_at := await self._acquire()) is not None:
                    await self._lead(asked_at)
                elif is_current:
                    await pause(self._wake, _LOOK_SECONDS)
            except (Unavailable, OSError) as error:
                if isinstance(error, OSError) and not is_disk_full(error):
                    raise
                self._in_touch_since = None
                what = (
                    "write the data folder" if isinstance(error, OSError) else "reach the database"
                )
                self._note_trouble(f"cannot {what}: {error}")
                await pause(self._wake, _LOOK_SECONDS)

    async def close(self) -> None:
        with contextlib.suppress(Unavailable, ClusterError, TimeoutError):
            if self.view is not None:
                goodbye = work(self._worker, self._database.look, self._status(running=False))
                await asyncio.wait_for(goodbye, _GOODBYE_SECONDS)
        self._database.abort()
        self._worker.stop()

    def _note_trouble(self, trouble: str) -> None:
        if bool(trouble) != bool(self._trouble):
            log.log(logging.WARNING if trouble else logging.INFO, "%s", trouble or "in touch again")
        self._trouble = trouble

    def _set_leader(self, leader: Leader | None) -> None:
        if leader != self.leader:
            self.leader = leader
            if leader and leader.name != self.name:
                log.info("standing by; node '%s' leads", leader.name)
            self.on_change()

    def _status(self, running: bool = True) -> NodeStatus:
        lag = {"behind_seconds": round(self.behind_seconds(), 3), "behind_bytes": self.behind_bytes}
        return NodeStatus(self.name, self._process, 0 if running else None, self.report() | lag)

    def _check(self, view: View | None) -> View:
        return joining.check(self._disk, self._database, self._follower, view)

    # Standing by

    async def _follow(self) -> bool:
        """Returns whether the folder is as the database had it a moment ago."""
        began = self._clock()
        view = await work(self._worker, self._database.look, self._status())
        if self._in_touch_since is None or self._clock() - began > _GRACE_SECONDS:
            self._in_touch_since = self._clock()
        self.view = view = await work(self._worker, self._check, view)
        self._note_trouble("")
        # A leader with this node's name is left over from a term that has ended.
        self._set_leader(None if view.leader.name in ("", self.name) else view.leader)
        if not view.is_seeded:
            return True
        is_current = await work(self._worker, self._follower.follow, self._database, view)
        self.behind_bytes = self._follower.behind_bytes
        if is_current:
            self._current_at = began
            self.on_current(self._clock() - began)
        return is_current

    async def _acquire(self) -> float | None:
        """Returns when it asked for the lease, if it has got it."""
        view, hung_up = self.view, self._hung_up
        assert view is not None and self._in_touch_since is not None
        last = view.leader.term
        early = last.token == self._own_token
        if hung_up and hung_up[0] == last:
            early = hung_up[1] or view.silent_seconds > _MISSED_SECONDS
        if not view.leader.name:
            is_free = view.heir in ("", self.name) or view.silent_seconds > _GRACE_SECONDS
        else:
            is_patient = self._clock() - self._in_touch_since < _GRACE_SECONDS
            is_free = early or (view.silent_seconds > LEASE_SECONDS and not is_patient)
        if self._stopping or not is_free:
            return None
        new = Leader(Term(last.epoch + 1, secrets.randbits(62) + 1), self.name, self.address)
        self._own_token, asked_at = new.term.token, self._clock()
        if not await work(self._worker, self._database.acquire, last, new, early):
            await pause(self._wake, _LOOK_SECONDS / 5)
            return None
        self._set_leader(new)
        return asked_at

    # Leading

    async def _lead(self, asked_at: float) -> None:
        assert self.leader is not None
        own, loop = self.leader, asyncio.get_running_loop()
        async with contextlib.AsyncExitStack() as ending:
            ending.push_async_callback(self._step_down, own)
            worker, database = self._disk.worker(loop, "lease"), self._connect()
            ending.callback(worker.stop)
            ending.callback(database.abort)
            lease = Lease(database, worker, self._clock, Fence(own.term.token, 0), asked_at)
            keeper = loop.create_task(lease.keep())
            ending.callback(_discard, keeper)
            keeper.add_done_callback(lambda _: self._wake.set())
            try:
                mirror = await work(self._worker, self._mirror, own)
                ending.callback(mirror.end)
                self._recovering = mirror
                recovery = await work(self._worker, recover, mirror)
                self._recovering = None
                broker = self._make_broker(mirror, recovery, lease.is_held)
                await self._serve(own, broker, mirror, lease, keeper)
                self._stopping |= self._heir is None  # It was the broker that was told to stop.
                keeper.cancel()
                resigning = work(worker, database.resign, mirror.fence, self._heir or "")
                await asyncio.wait_for(resigning, _GOODBYE_SECONDS)
                self._own_token = 0
                log.info("handed over%s", f" to node '{self._heir}'" if self._heir else "")
            except Deposed:
                log.warning("this node no longer leads")
            except TimeoutError:
                log.warning("cannot reach the database to hand over; the lease will lapse")

    def _mirror(self, own: Leader) -> Mirror:
        """With the folder as the last leader left the database."""
        follower = self._follower
        while (view := self._check(self._database.look(self._status()))).leader == own:
            if not view.is_seeded:
                log.info("seeding the cluster from %s", self._disk.path(""))
                follower.membership = follower.membership._replace(term=own.term)
                write_membership(self._disk, follower.membership)
                recover(self._disk).writer.file.close()
                mirror = self._recovering = Mirror(self._disk, self._connect, view)
                mirror.seed()
                return mirror
            if follower.follow(self._database, view):
                return Mirror(self._disk, self._connect, view)
        raise Deposed("this node no longer leads")

    async def _serve(
        self, own: Leader, broker: Broker, mirror: Mirror, lease: Lease, keeper: asyncio.Task[None]
    ) -> None:
        """Returns once the broker has stopped cleanly."""
        loop = asyncio.get_running_loop()
        chores = loop.create_task(self._do_chores(mirror, lease))
        guard = loop.create_task(self._guard(own, broker, mirror, [keeper, chores]))
        try:
            lease.keep_through_this_step()
            await broker.start()
            try:
                self.broker, self._heir, self.behind_bytes = broker, None, 0
                log.info("this node leads, in term %d", own.term.epoch)
                self.on_change()
                await broker.stop_requested.wait()
            finally:
                self.broker = None
                await broker.stop()
        finally:
            _discard(guard)
            _discard(chores)

    async def _guard(
        self, own: Leader, broker: Broker, mirror: Mirror, tasks: list[asyncio.Task[None]]
    ) -> None:
        """It waits for nothing but the clock, since the database may never answer."""
        while self.leader == own and not any(task.done() for task in tasks):
            broker.follow_lease()
            if self.broker and (self._stopping or self._heir is not None):
                broker.stop_requested.set()
            await pause(self._wake, _LOOK_SECONDS / 2)
        errors = [task.exception() for task in tasks if task.done()]
        broker.fail(errors[0] if errors and isinstance(errors[0], Exception) else Deposed())
        mirror.end()

    async def _do_chores(self, mirror: Mirror, lease: Lease) -> None:
        while True:
            await asyncio.sleep(_LEADER_LOOKS_SECONDS)
            position, lease.fence, began = mirror.position, mirror.fence, self._clock()
            try:
                view = await work(self._worker, self._database.look, self._status())
                if view is None or view.position < position:
                    raise Deposed("the database has gone back in time")
                self.view = view
                if lease.is_held():
                    self._current_at = began
                    self.on_current(self._clock() - began)
                await work(self._worker, mirror.tidy)
                self._note_trouble("")
            except Unavailable as error:
                self._note_trouble(f"cannot reach the database: {error}")

    async def _step_down(self, own: Leader) -> None:
        self._heir = self._in_touch_since = None
        if self.leader == own:
            self._set_leader(None)
        if not self._stopping:
            self._follower = await work(
                self._worker, Follower, self._disk, self._follower.membership
            )


def is_running(node: NodeStatus) -> bool:
    return node.silent_seconds is not None and node.silent_seconds < SILENT_SECONDS


def _discard(task: asyncio.Task[None]) -> None:
    if not task.cancel() and not task.cancelled():
        task.exception()
