"""Whatever blocks publishers: too little memory or disk space, and commits that do not end.

Consumers go on meanwhile. Statuses, health checks, metrics and the log all read the causes here.
"""

import logging
from collections.abc import Callable
from typing import NamedTuple, Protocol

from leveret.broker.core.memory import Memory
from leveret.broker.core.resident import ResidentMemory, return_freed_memory
from leveret.broker.core.settings import MIB, Settings
from leveret.broker.core.waits import Wait, Waits
from leveret.broker.lanes.dropped import DroppedRoom
from leveret.broker.state.vhost import VirtualHost
from leveret.storage.store import Store

MEMORY = "memory"
DISK = "disk"
STALL = "stall"  # The disk has room, but a write to it does not end.
DATABASE = "database"

_TRIM_STEP = 16 * MIB

log = logging.getLogger("leveret.alarms")


class Cause(NamedTuple):
    """Why an alarm is raised."""

    kind: str  # One of a few words, for a metric's label.
    summary: str  # For any client.
    detail: str = ""  # For operators only, since it may name hosts and files.

    def __str__(self) -> str:
        return f"{self.summary}: {self.detail}" if self.detail else self.summary


class ClusterDatabase(Protocol):
    """What the leader of a cluster knows of its database."""

    def outage(self) -> Cause | None:
        """Why publishers must be blocked at once."""

    def commit_delay(self) -> Cause | None:
        """Why the commit that is under way waits for the database, if it does."""


_LOW_MEMORY = Cause("memory", f"low on {MEMORY}")
_LOW_DISK = Cause("disk_space", f"low on {DISK}")
_FULL_DISK = Cause("disk_full", "the disk is full")
_STALLED_DISK = Cause("disk_stalled", "a write to the disk does not end")


def disk_free_limit(settings: Settings, total_memory: int) -> int:
    ratio = settings.disk_free_limit_ratio
    return settings.disk_free_limit_bytes if ratio is None else int(ratio * total_memory)


class Alarms:
    def __init__(
        self,
        settings: Settings,
        store: Store,
        memory: Memory,
        waits: Waits,
        dropped: DroppedRoom,
        total_memory: int,
        database: ClusterDatabase | None,
    ) -> None:
        self.total_memory = total_memory
        self.memory_limit = settings.memory_limit_bytes or int(
            settings.memory_limit_ratio * total_memory
        )
        self.disk_free_limit = disk_free_limit(settings, total_memory)
        self.raised: set[str] = set()
        self.causes: dict[str, Cause] = {}  # Of each alarm that is raised.
        self.forced: set[str] = set()  # Raised whatever the measurements say, for tests.
        self.on_change: list[Callable[[], None]] = []
        self._store = store
        self._memory = memory
        self._dropped = dropped
        self._log_is_in_memory = settings.data_dir is None
        self._database = database
        self._commit = Wait(waits, "commit", lambda: None)  # `check` looks at it.
        self._durable = store.durable
        self._resident = ResidentMemory()
        self._trimmed_at = self.memory_used() + 2 * _TRIM_STEP

    def memory_used(self) -> int:
        """Resident memory on Linux. Elsewhere only messages are counted."""
        return self._resident.read() or self._memory.used

    def blocks(self, vhost: VirtualHost) -> bool:
        return bool(self.raised) or vhost.blocked

    def reason(self, vhost: VirtualHost | None = None) -> str:
        """As `connection.blocked` gives it."""
        if not self.raised and vhost is not None and vhost.blocked:
            return f"low on {MEMORY}"
        for alarm in (DATABASE, STALL):
            if alarm in self.causes:
                return self.causes[alarm].summary
        return f"low on {' & '.join(sorted(self.raised))}" if self.raised else ""

    def unconfirmed_because(self) -> Cause | None:
        """Why even the messages that have been taken in already get no confirm."""
        full = _FULL_DISK if self.causes.get(DISK) == _FULL_DISK else None
        return self.causes.get(DATABASE) or self.causes.get(STALL) or full

    def check(self) -> None:
        if self.memory_used() > min(self.memory_limit, self._trimmed_at + _TRIM_STEP):
            return_freed_memory()
            self._trimmed_at = self.memory_used() + _TRIM_STEP // 2
        used, free = self.memory_used(), self._store.free_bytes()
        spare = free - self.disk_free_limit
        if self._log_is_in_memory:
            spare = min(spare, self.memory_limit - used)
        self._dropped.follow_space(spare)
        causes = self._stalls()
        if used > self.memory_limit or MEMORY in self.forced:
            causes[MEMORY] = _LOW_MEMORY
        if self._store.is_disk_full():
            causes[DISK] = _FULL_DISK
        elif free < self.disk_free_limit or DISK in self.forced:
            causes[DISK] = _LOW_DISK
        self._memory.follow_alarm(self.memory_limit, MEMORY in causes)
        if causes == self.causes:
            return
        figures = {
            MEMORY: f"{used // MIB} MiB used, limit {self.memory_limit // MIB} MiB",
            DISK: f"{free // MIB} MiB free, limit {self.disk_free_limit // MIB} MiB",
        }
        for alarm, cause in sorted(causes.items() - self.causes.items()):
            why = figures.get(alarm, cause)
            log.warning("%s alarm raised (%s): publishers are blocked", alarm, why)
        for alarm in sorted(self.causes.keys() - causes.keys()):
            log.info("%s alarm cleared (%s)", alarm, figures.get(alarm, "commits go on"))
        self.causes, self.raised = causes, set(causes)
        self.announce()

    def _stalls(self) -> dict[str, Cause]:
        """Sampled here, so that a batch costs nothing for being watched."""
        store, database, wait = self._store, self._database, self._commit
        if store.durable != self._durable:
            self._durable = store.durable
            wait.end()
        stalls: dict[str, Cause] = {}
        if store.is_writing():
            delay = database.commit_delay() if database else None
            cause = delay or _STALLED_DISK._replace(detail=store.last_failure())
            wait.begin(cause.summary)
            if wait.is_overdue and not store.is_disk_full():
                stalls[DATABASE if delay else STALL] = cause
        if database and (outage := database.outage()):
            stalls[DATABASE] = outage
        return stalls

    def announce(self) -> None:
        """Which publishers are blocked has changed."""
        for callback in self.on_change:
            callback()

    def close(self) -> None:
        self._commit.end()
        self._resident.close()
