"""One node's life in a cluster: it joins, stands by, leads for a term, and stands by again.

Nothing here knows of sockets, so the crash simulation runs this code as it is.
"""

import asyncio
import contextlib
import logging
import math
import secrets
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

from leveret.broker.cluster import joining, succession
from leveret.broker.cluster.database import (
    SILENT_SECONDS,
    ClusterError,
    Database,
    Fault,
    Fence,
    Leader,
    NameTaken,
    NodeStatus,
    Term,
    Unavailable,
    View,
)
from leveret.broker.cluster.follower import Follower
from leveret.broker.cluster.lease import Lease
from leveret.broker.cluster.membership import write_membership
from leveret.broker.cluster.mirror import Mirror
from leveret.broker.cluster.succession import GRACE_SECONDS, HangUp
from leveret.broker.cluster.work import pause, work
from leveret.broker.core.clock import SECOND
from leveret.broker.core.settings import DRAINED
from leveret.broker.core.waits import PATIENCE
from leveret.storage.disk import Disk
from leveret.storage.errors import Deposed, will_pass
from leveret.storage.recovery import Recovery, recover
from leveret.storage.retries import Retries

_LOOK_SECONDS = 0.1
_LEADER_LOOKS_SECONDS = 0.25
_RESERVE_SECONDS = 5
_PROBE_SECONDS = 2
_GOODBYE_SECONDS = 2
# A namesake may be this node's last run, which has died a moment ago.
_NAMESAKE_SECONDS = 3 * SILENT_SECONDS
# A node that could not lead lets the others go first for this long.
_UNFIT_SECONDS = 60

T = TypeVar("T")

log = logging.getLogger("leveret.cluster")


class Broker(Protocol):
    """What serves clients for one term."""

    stop_requested: asyncio.Event  # Also set when the broker has failed.

    async def start(self) -> None: ...

    def follow_lease(self) -> None:
        """The lease may have lapsed, or have been renewed."""

    def disk_problem(self) -> str:
        """Why this node's own disk blocks publishers, if it does."""

    def fail(self, error: Exception) -> None: ...

    async def stop(self) -> None:
        """Raises what the broker has failed with."""


class Host(Protocol):
    """The process that a member runs in."""

    def make_broker(self, mirror: Mirror, recovery: Recovery, lease: Lease) -> Broker: ...

    def details(self) -> dict[str, Any]:
        """For the other nodes to show."""

    def relay_problem(self) -> str:
        """Why this node's clients do not get through to the leader."""

    def member_changed(self) -> None:
        """`Member.leader` or `Member.broker` is another."""

    def folder_was_current(self, seconds_ago: float) -> None: ...


class Space(NamedTuple):
    to_lead: int  # With fewer bytes free on its disk, a node lets others lead.
    database_reserve: int


class Member:
    """Each call of `open_database` gives a handle that can be aborted by itself."""

    def __init__(
        self,
        cluster: str,
        name: str,
        disk: Disk,
        open_database: Callable[[], Database],
        clock: Callable[[], float],
        space: Space,
        host: Host,
    ) -> None:
        self.name = name
        self.view: View | None = None  # The latest.
        self.leader: Leader | None = None  # As far as this node knows. May be this node.
        self.broker: Broker | None = None  # While this node serves.
        self.behind_bytes = 0
        self.is_drained = False  # It then leads only if no other node can.
        self._cluster = cluster
        self._disk = disk
        self._open_database = open_database
        self._clock = clock
        self._space = space
        self._host = host
        self._process = secrets.randbits(62)
        self._database = open_database()
        self._worker = disk.worker(asyncio.get_running_loop(), "cluster")
        self._wake = asyncio.Event()
        self._retries = Retries(log, "this node is in step with the database again", 0.5)
        self._starts = Retries(log, "this node could start to lead after all", 4)
        self._current_at = self._viewed_at = self._in_touch_since = clock()
        self._name_taken_since = math.inf
        self._unfit_until = self._next_start_at = self._probe_due_at = -math.inf
        self._has_room = True
        self._has_caught_up = False
        self._own_token = 0  # Of the last term that this node asked for.
        self._hang_up: HangUp | None = None
        self._heir: str | None = None
        self._recovering: Mirror | None = None
        self._stopping = False

    # What the host tells and asks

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

    def leader_hung_up(self, hang_up: HangUp) -> None:
        self._hang_up = hang_up
        self._wake.set()

    def leader_answers(self) -> None:
        self._hang_up = None

    def hear_of(self, leader: Leader) -> None:
        """From another node, since this one may be cut off from the database."""
        if self.leader is not None and leader.term.epoch > self.leader.term.epoch:
            self._set_leader(leader)
            self._wake.set()

    async def forget(self, node: str) -> None:
        await work(self._worker, self._database.forget, node)
        await self.look()

    def behind_seconds(self) -> float:
        return 0 if self.broker else self._clock() - self._current_at

    def view_age_seconds(self) -> float:
        return self._clock() - self._viewed_at

    def problem(self) -> str:
        """What keeps a standby from copying, from relaying, or from leading if it must."""
        if self.is_drained:
            return DRAINED
        if problem := self._retries.cause or self._host.relay_problem():
            return problem
        if not self._has_caught_up:
            return "the folder has not caught up since the node started"
        return "" if self._has_room else "too little disk space is free to lead"

    # Its life

    async def ask(self, job: Callable[[Database], T]) -> T | None:
        """Run the job until the database answers. Returns None if the node is stopped first."""
        while not self._stopping:
            try:
                return await work(self._worker, job, self._database)
            except Unavailable as error:
                await self._bear(error)
        return None

    async def join(self) -> None:
        """Raises ClusterError."""
        for warning in await self.ask(lambda database: database.set_up()) or []:
            log.warning("%s", warning)
        while not self._stopping and not await self.ask(self._join):
            await pause(self._wake, self._retries.failed("another node is seeding the cluster"))
        while not self._stopping and self.view is None:
            try:
                await self.look()
            except (Unavailable, NameTaken) as error:
                await self._bear(error)
        self._retries.succeeded()

    def _join(self, database: Database) -> bool:
        if membership := joining.join(self._disk, database, self._cluster):
            self._follower = Follower(self._disk, membership)
            self._check(database.look(None))
        return membership is not None

    async def run(self, address: str) -> None:
        """After `join`, until `stop`. Raises StorageError, or AmqpError for invalid definitions."""
        while not self._stopping:
            try:
                is_current = await self._follow()
                self._retries.succeeded()
                if is_current and (asked_at := await self._acquire(address)) is not None:
                    await self._lead(asked_at)
                elif is_current:
                    await pause(self._wake, _LOOK_SECONDS)
            except (Unavailable, NameTaken, OSError) as error:
                await self._bear(error)

    async def _bear(self, error: Exception) -> None:
        """Pause before the next try. Raises the error if it will not pass."""
        if isinstance(error, NameTaken):
            self._name_taken_since = min(self._name_taken_since, self._clock())
            if self._clock() - self._name_taken_since > _NAMESAKE_SECONDS:
                raise error
            await pause(self._wake, _LOOK_SECONDS)
        elif will_pass(error):
            await pause(self._wake, self._retries.failed(_words_for(error)))
        else:
            raise error
        self._in_touch_since = math.inf

    async def close(self) -> None:
        with contextlib.suppress(Unavailable, ClusterError, TimeoutError):
            if self.view is not None:
                goodbye = work(self._worker, self._database.look, self._status(running=False))
                await asyncio.wait_for(goodbye, _GOODBYE_SECONDS)
        self._database.abort()
        self._worker.stop()

    def _set_leader(self, leader: Leader | None) -> None:
        if leader != self.leader:
            self.leader = leader
            if leader and leader.name != self.name:
                log.info("standing by; node '%s' leads", leader.name)
            self._host.member_changed()

    def _is_fit(self) -> bool:
        is_ready = self._has_caught_up and self._has_room and not self._retries.cause
        return is_ready and not self.is_drained and self._clock() > self._unfit_until

    def _status(self, running: bool = True) -> NodeStatus:
        report = self._host.details() | {
            "behind_seconds": round(self.behind_seconds(), 3),
            "behind_bytes": self.behind_bytes,
            "is_fit": self._is_fit(),
            # Any encoding of the database can hold ASCII.
            "problem": self.problem().encode("ascii", "backslashreplace").decode(),
        }
        return NodeStatus(self.name, self._process, 0 if running else None, report)

    async def look(self) -> View:
        """Check in, and bring `view` up to date."""
        began = self._clock()
        view = await work(self._worker, self._look, self._status())
        self.view, self._viewed_at, self._name_taken_since = view, began, math.inf
        return view

    def _look(self, own: NodeStatus) -> View:
        if (view := self._database.look(own)) is None:
            # The cluster was there when this node joined, so a restore may be under way.
            raise Unavailable(Fault.MISSING, f"there is no cluster '{self._cluster}'")
        return view

    def _check(self, view: View | None) -> View:
        return joining.check(self._disk, self._database, self._follower, view)

    def _note_current(self, at: float) -> None:
        self._current_at, self._has_caught_up = at, True
        self._host.folder_was_current(self._clock() - at)

    # Standing by

    async def _follow(self) -> bool:
        """Returns whether the folder is as the database had it a moment ago."""
        view = await self.look()
        if self._in_touch_since == math.inf or self.view_age_seconds() > GRACE_SECONDS:
            self._in_touch_since = self._clock()
        await work(self._worker, self._check, view)
        # A leader with this node's name is left over from a term that has ended.
        self._set_leader(None if view.leader.name in ("", self.name) else view.leader)
        if not view.is_seeded:
            return True
        viewed_at = self._viewed_at
        if is_current := await work(self._worker, self._copy, view):
            self._note_current(viewed_at)
        return is_current

    def _copy(self, view: View) -> bool:
        try:
            self._has_room = self._disk.free_bytes() >= self._space.to_lead
            is_current = self._follower.follow(self._database, view)
            if self._clock() >= self._probe_due_at:
                self._follower.probe_disk()
                self._probe_due_at = self._clock() + _PROBE_SECONDS
            return is_current
        finally:
            self.behind_bytes = self._follower.behind_bytes

    async def _acquire(self, address: str) -> float | None:
        """Returns when the lease was asked for, if this node has got it."""
        view, now = self.view, self._clock()
        assert view is not None
        last = view.leader.term
        early = last.token == self._own_token or succession.leader_is_dead(view, self._hang_up)
        in_touch_seconds = now - self._in_touch_since
        is_free = succession.may_take_over(view, self.name, self._is_fit(), early, in_touch_seconds)
        if self._stopping or not is_free or now < self._next_start_at:
            return None
        new = Leader(Term(last.epoch + 1, secrets.randbits(62) + 1), self.name, address)
        self._own_token, asked_at = new.term.token, self._clock()
        if not await work(self._worker, self._database.acquire, last, new, early):
            return None
        self._set_leader(new)
        return asked_at

    # Leading

    async def _lead(self, asked_at: float) -> None:
        assert self.leader is not None
        own, loop = self.leader, asyncio.get_running_loop()
        worker, fence = self._disk.worker(loop, "lease"), Fence(own.term.token, 0)
        lease = Lease(self._open_database(), worker, self._clock, fence, asked_at)
        async with contextlib.AsyncExitStack() as ending:
            ending.push_async_callback(self._step_down, own)
            ending.callback(lease.close)
            keeper = loop.create_task(lease.keep())
            ending.callback(_discard, keeper)
            keeper.add_done_callback(lambda _: self._wake.set())
            try:
                mirror = await work(self._worker, self._mirror, own)
                ending.callback(mirror.end)
                self._recovering = mirror
                recovery = await work(self._worker, recover, mirror)
                self._recovering = None
                await self._serve(own, mirror, recovery, lease, keeper)
                self._stopping |= self._heir is None  # The broker itself was told to stop.
                lease.resign(self._heir or "")
            except (Deposed, NameTaken):
                log.warning("this node no longer leads")
            except (Unavailable, OSError) as error:
                if not will_pass(error):
                    raise
                seconds = self._starts.failed(f"cannot start to lead: {_words_for(error)}")
                self._next_start_at = self._clock() + seconds
                self._give_way(lease, "")
            if lease.resignation is not None:
                await self._await_resignation(lease.resignation)

    def _give_way(self, lease: Lease, heir: str) -> None:
        self._unfit_until, self._heir = self._clock() + _UNFIT_SECONDS, heir
        lease.resign(heir)

    async def _await_resignation(self, resignation: asyncio.Future[None]) -> None:
        try:
            await asyncio.wait_for(resignation, _GOODBYE_SECONDS)
        except (TimeoutError, Unavailable):
            log.warning("cannot reach the database to hand over; the lease will lapse")
        else:
            log.info("handed over%s", f" to node '{self._heir}'" if self._heir else "")
        self._own_token = 0

    def _mirror(self, own: Leader) -> Mirror:
        """With the folder as the last leader left the database."""
        follower = self._follower
        while (view := self._check(self._look(self._status()))).leader == own:
            if not view.is_seeded:
                log.info("seeding the cluster from %s", self._disk.path(""))
                follower.membership = follower.membership._replace(term=own.term)
                write_membership(self._disk, follower.membership)
                recover(self._disk).writer.file.close()
                mirror = self._recovering = Mirror(self._disk, self._open_database(), view)
                mirror.seed()
                return mirror
            if follower.follow(self._database, view):
                return Mirror(self._disk, self._open_database(), view)
        raise Deposed

    async def _serve(
        self,
        own: Leader,
        mirror: Mirror,
        recovery: Recovery,
        lease: Lease,
        keeper: asyncio.Task[None],
    ) -> None:
        """Returns once the broker has stopped cleanly."""
        loop, broker = asyncio.get_running_loop(), self._host.make_broker(mirror, recovery, lease)
        chores = loop.create_task(self._do_chores(mirror, lease))
        guard = loop.create_task(self._guard(own, broker, mirror, lease, [keeper, chores]))
        try:
            lease.keep_through_this_step()
            await broker.start()
            try:
                self.broker, self._heir, self.behind_bytes = broker, None, 0
                self._starts.succeeded()
                log.info("this node leads, in term %d", own.term.epoch)
                self._host.member_changed()
                await broker.stop_requested.wait()
            finally:
                self.broker = None
                await broker.stop()
        finally:
            _discard(guard)
            _discard(chores)

    async def _guard(
        self,
        own: Leader,
        broker: Broker,
        mirror: Mirror,
        lease: Lease,
        tasks: list[asyncio.Task[None]],
    ) -> None:
        """Ends the term when it must end. Waits only for the clock, never for the database."""
        best_at = self._clock()  # When no other node could last have done better.
        while self.leader == own and not any(task.done() for task in tasks):
            broker.follow_lease()
            if self.broker and (self._stopping or self._heir is not None):
                broker.stop_requested.set()
            failure = mirror.failure
            is_cut_off = failure is not None and failure.fault.may_spare_others
            problem = broker.disk_problem() or (str(failure) if is_cut_off else "")
            if not problem or (heir := self._able_standby()) is None:
                best_at = self._clock()
            elif self._clock() - best_at > PATIENCE / SECOND:
                log.warning("node '%s' takes over, since here %s", heir.name, problem)
                self._give_way(lease, heir.name)
                break
            await pause(self._wake, _LOOK_SECONDS / 2)
        errors = [task.exception() for task in tasks if task.done()]
        broker.fail(errors[0] if errors and isinstance(errors[0], Exception) else Deposed())
        mirror.end()

    def _able_standby(self) -> NodeStatus | None:
        if self.view is None or self.view_age_seconds() > SILENT_SECONDS:
            return None
        return succession.able_standby(self.view, self.name)

    async def _do_chores(self, mirror: Mirror, lease: Lease) -> None:
        reserve_due_at, seconds = self._clock(), 0.0
        while True:
            await asyncio.sleep(max(seconds, _LEADER_LOOKS_SECONDS))
            position, lease.fence = mirror.position, mirror.fence
            try:
                if (await self.look()).position < position:
                    raise Deposed("the database has gone back in time")
                if lease.is_held():
                    self._note_current(self._viewed_at)
                has_freed = await work(self._worker, mirror.tidy)
                if self._clock() >= reserve_due_at or (has_freed and mirror.shortage):
                    reserve_due_at = self._clock() + _RESERVE_SECONDS
                    if not await work(
                        self._worker, mirror.grow_reserve, self._space.database_reserve
                    ):
                        reserve_due_at = self._clock()
            except Unavailable as error:
                seconds = self._retries.failed(str(error))
            except NameTaken:
                raise Deposed from None
            else:
                seconds = 0
                if not mirror.shortage:
                    self._retries.succeeded()

    async def _step_down(self, own: Leader) -> None:
        self._heir, self._recovering, self._in_touch_since = None, None, math.inf
        if self.leader == own:
            self._set_leader(None)
        while not self._stopping:
            try:
                membership = self._follower.membership
                self._follower = await work(self._worker, Follower, self._disk, membership)
                return
            except OSError as error:
                await self._bear(error)


def _words_for(error: Exception) -> str:
    if isinstance(error, OSError):
        return f"cannot write the data folder: {error.strerror}"
    return str(error)


def _discard(task: asyncio.Task[None]) -> None:
    if not task.cancel() and not task.cancelled():
        task.exception()
